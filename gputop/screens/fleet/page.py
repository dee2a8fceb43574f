"""The base of the pages that show a fleet."""

from typing import ClassVar, cast

from textual.binding import BindingType

from gputop.advisor.advice import Advice
from gputop.render import chrome
from gputop.render.fleet.figures import FleetTick
from gputop.render.fleet.notices import Notice
from gputop.render.fleet.summary import title, verdict
from gputop.render.fleet.view import SORTS
from gputop.render.lines import Line, MouseTarget
from gputop.render.view import Row
from gputop.screens.fleet.state import FleetState
from gputop.screens.host.page import REMOTE_PROCESS
from gputop.screens.keys import HEAT_MAP, PAGES, bind
from gputop.screens.page import Page, clamp_index
from gputop.screens.page_list import FLEET_PAGES, opening_keys
from gputop.screens.state import MonitorState

MIN_ROWS_FOR_BLANK_LINES = 30  # a shorter page has none between its parts
_PAGE_OF_ROW = {"host": "hosts", "job": "jobs", "user": "users", "notice": "notices"}  # by the action of its target


class FleetPage(Page):
    """A page about several hosts, under a title and a status line. Most are lists with a selected row."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *opening_keys(FLEET_PAGES),
        bind("enter", "open_selected", "Open the selected host or job", PAGES, "open"),
        bind("comma,less_than_sign", "next_sort(-1)", "Use the previous sort order", HEAT_MAP),
        bind("full_stop,greater_than_sign", "next_sort(1)", "Use the next sort order", HEAT_MAP, "sort", ",."),
        bind("slash", "filter", "Filter by host, user, command, Slurm job, card or state", HEAT_MAP, "filter"),
        bind("I,T,K,e", "refuse_remote_process"),
    ]
    SCROLLS_BODY = False
    WHEEL_ROWS = 1

    def __init__(self, state: MonitorState, name: str) -> None:
        super().__init__(state, name)
        self.fleet_state = cast(FleetState, state.fleet)
        self.fleet_view = self.fleet_state.view

    @property
    def tick(self) -> FleetTick:
        """The hosts' wasted GPU time and list of problems, as computed for the current frame."""
        return self.fleet_state.tick

    @property
    def selected_key(self) -> str | None:
        """The key of the selected row, such as a host's name. It is None if the page has no rows."""
        return self.fleet_view.selected_key(self.short_name)

    def prepare(self) -> None:
        """Tell the tables which page they are on, and freeze their order while the user is choosing a row."""
        self.fleet_view.page = self.short_name
        self.fleet_view.is_order_frozen = self.fleet_state.user_is_choosing

    def draw_header(self, width: int, terminal_height: int) -> list[Line]:
        """Return the banner for simulated data, the title and the status line. They are cached until new data comes."""
        tick, cache_key = self.tick, ("header", width)
        if cache_key not in tick.drawn:
            banner = chrome.banner(tick.fleet.first, self.view, width)
            tick.drawn[cache_key] = [*banner, title(tick, width), verdict(tick, width)]
        lines = list(tick.drawn[cache_key])
        return [*lines, []] if terminal_height >= MIN_ROWS_FOR_BLANK_LINES else lines

    def action_move(self, rows: int) -> None:
        """Move the selection down by that many rows, or up. A page with no rows scrolls."""
        order = self.fleet_view.orders.get(self.short_name)
        if order:
            position = clamp_index(self.fleet_view.position(self.short_name) + rows, len(order))
            self.fleet_state.select(self.short_name, order[position])
        else:
            super().action_move(rows)

    def open_row(self, key: str) -> None:
        """Show more about the row with that key."""

    def action_open_selected(self) -> None:
        """Open the selected row, if the page has any."""
        key = self.selected_key
        if key is not None:
            self.fleet_state.select(self.short_name, key)  # so that it is still selected on the way back
            self.open_row(key)

    def open_host(self, name: str, selected: Row, page_name: str = "host.overview") -> None:
        """Open one of a host's own pages, with a row selected."""
        self.fleet_state.enter_host(name, selected)
        self.navigation.open(page_name)

    def action_next_sort(self, step: int) -> None:
        """Use the page's next sort order, or its previous one with a step of -1."""
        if names := SORTS.get(self.short_name):
            sorts = self.fleet_view.sorts
            sorts[self.short_name] = names[(names.index(sorts[self.short_name]) + step) % len(names)]
            self.fleet_view.sort_from_scratch(self.short_name)

    def action_filter(self) -> None:
        """Prompt for a filter. Each edit sorts the rows again, so that none keeps its old position."""
        self.prompt_for_filter(on_change=self.fleet_view.orders.clear)

    def action_refuse_remote_process(self) -> None:
        """Explain why the keys for signals and the environment do nothing in a fleet."""
        self.state.show_message(REMOTE_PROCESS, "warning")

    def selected_notice(self) -> Notice | None:
        """Return the most urgent problem of the host that is selected on the heat map, if it has any."""
        host = self.fleet_view.selected_key("hosts")
        for notice in self.tick.notices:
            if any(member.name == host for member in notice.members):
                return notice
        return None

    def advice_to_copy(self) -> Advice | None:
        """Return the advice for the selected problem. There is none for a host that does not answer."""
        notice = self.selected_notice()
        return notice.finding.advice if notice and notice.finding else None

    def handle_click(self, target: MouseTarget) -> None:
        """Act on a click on a table's heading or on a row.

        A click on this page's own heading changes the sort order. The home page also shows excerpts of other pages, and
        a click on one of those opens that page.
        """
        if target.action == "page" and target.argument == self.short_name:
            self.action_next_sort(1)
        elif target.action == "page":
            self.navigation.open(f"fleet.{target.argument}")
        elif target.action in _PAGE_OF_ROW:
            self._click_row(_PAGE_OF_ROW[target.action], str(target.argument))
        else:
            super().handle_click(target)

    def _click_row(self, page: str, key: str) -> None:
        """Select a row on its own page. If it is selected already, open it."""
        if page == self.short_name and key == self.selected_key:
            self.action_open_selected()
        else:
            self.fleet_state.select(page, key)
            self.navigation.open(f"fleet.{page}")
