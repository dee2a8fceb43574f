"""The page that ranks a fleet's users by their waste."""

from typing import ClassVar

from textual.binding import BindingType

from gputop.render.fleet.tables import NO_JOB, NO_USER, user_table
from gputop.render.lines import Block
from gputop.screens.fleet.page import FleetPage
from gputop.screens.keys import PAGES, bind

_FILTER_FOR_ROW = {NO_JOB: "unused", NO_USER: ""}  # for the rows that are not a user's name


class UsersPage(FleetPage):
    """What each user's jobs waste. Enter filters the map to the selected user's hosts."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter", "open_selected", "On a user, show their hosts", PAGES, "their hosts")
    ]
    FOOTER_KEYS = ("escape", "enter", "full_stop", "tab", "slash", "s")

    def draw_body(self, width: int, height: int) -> Block:
        return user_table(self.tick, self.fleet_view, width, height)

    def open_row(self, key: str) -> None:
        """Go to the map, filtered to the hosts of the user with that name."""
        self.view.filter = _FILTER_FOR_ROW.get(key, key)
        self.fleet_view.sort_from_scratch("hosts")
        self.navigation.open("fleet.hosts")


PAGE = UsersPage
