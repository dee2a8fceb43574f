"""A host's help page."""

from gputop.render.lines import Block
from gputop.screens.help import COMMON_SYMBOLS, UTILIZATION, Section, draw_help
from gputop.screens.host.page import HostPage
from gputop.screens.page_list import HOST_PAGES

NOTES: dict[str, Section] = {
    "Mouse": [
        ("Click", "Select a row, and click again to open it"),
        ("", "Click a heading to sort by it, or ▸ to unfold a job"),
        ("Point", "On a graph, show the values at that time"),
    ],
    "Marks": [*COMMON_SYMBOLS, ("▸ ▪", "On a replay's bar, a job's start and its end")],
    "Figures": [UTILIZATION, ("Tensor", "The share of time with active tensor cores (Hopper or later)")],
    "Phases": [
        ("steady", "An even load"),
        ("periodic", "A load that repeats. Only these two get sizing advice"),
        ("warming", "A new load that has not settled"),
        ("drifting", "The load or its memory keeps moving one way"),
        ("erratic", "The load keeps changing, with no direction"),
        ("stalled", "100% utilization at low power, as in waiting for another rank"),
        ("‖ ▲ └w", "Under a graph: a checkpoint or evaluation; a short stall; a short phase, by its initial"),
    ],
}


class HelpPage(HostPage):
    """The keys of a host's pages, and what their symbols and words mean."""

    def draw_body(self, width: int, height: int) -> Block:
        return draw_help(HOST_PAGES, NOTES, width)


PAGE = HelpPage
