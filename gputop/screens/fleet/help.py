"""A fleet's help page."""

from gputop.advisor.accounting.waste import WASTE_DEFINITION
from gputop.render.fleet.heat_cells import BARS, UNUSED
from gputop.render.lines import Block
from gputop.screens.fleet.page import FleetPage
from gputop.screens.help import COMMON_SYMBOLS, UTILIZATION, Section, draw_help
from gputop.screens.page_list import FLEET_PAGES

NOTES: dict[str, Section] = {
    "Mouse": [
        ("Click", "Select a row, and click again to open it"),
        ("", "Click the legend for the next metric, or a heading for the next sort order"),
    ],
    "Map": [
        ("Metrics", "Utilization, waste, memory, power, tensor cores, temperature"),
        ("Sort orders", "Hosts by trouble, waste or name. Jobs and users by waste now or so far"),
        ("← →", "In a replay these seek; g and G still move between columns"),
    ],
    "Marks": [
        (BARS, "A GPU's metric in fifths, where there is no room for its figure"),
        (UNUSED, "A GPU that nobody uses"),
        *COMMON_SYMBOLS,
    ],
    "Figures": [
        ("Waste", WASTE_DEFINITION),
        ("Wasting", "Waste as a number of GPUs, where there is no price or the cards are your own"),
        UTILIZATION,
    ],
    "Hosts": [
        ("stale", "It has stopped answering. That time counts neither as work nor as waste"),
        ("lost", "Its connection is gone. That time does not count either"),
        ("I T K e", "Signals and the environment are for this machine's processes only"),
    ],
}


class FleetHelpPage(FleetPage):
    """The keys of a fleet's pages, and what their symbols and words mean."""

    SCROLLS_BODY = True
    WHEEL_ROWS = 3

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable the keys that need a list of rows."""
        return action not in ("filter", "open_selected", "next_sort")

    def draw_body(self, width: int, height: int) -> Block:
        return draw_help(FLEET_PAGES, NOTES, width)


PAGE = FleetHelpPage
