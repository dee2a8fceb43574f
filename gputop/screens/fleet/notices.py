"""The page with all of a fleet's advice."""

from gputop.render.all_advice import MAX_WIDTH
from gputop.render.fleet.notices import Notice
from gputop.render.fleet.summary import filtered_notices, no_notices_line
from gputop.render.lines import Block, Line, MouseTarget, section_title, with_style
from gputop.render.view import Row
from gputop.screens.fleet.page import FleetPage


class NoticesPage(FleetPage):
    """Lists the problems across all hosts, with their evidence. Enter opens the host of the selected one."""

    FOOTER_KEYS = ("escape", "down", "enter", "c", "tab", "slash", "s")

    _first_shown = 0  # the position of the notice at the top of the page

    def selected_notice(self) -> Notice | None:
        """Return the notice that is selected in this page's list."""
        key = self.selected_key
        return next((notice for notice in self.tick.notices if notice.key == key), None)

    def open_row(self, key: str) -> None:
        """Open the notice's first host, with its first GPU selected."""
        if notice := self.selected_notice():
            gpus = notice.finding.gpus if notice.finding else ()
            self.open_host(notice.members[0].name, Row(gpu=gpus[0]) if gpus else Row())

    def draw_body(self, width: int, height: int) -> Block:
        """Return the problems around the selected one, each with its evidence. Drawing them all would be too slow."""
        view, width = self.fleet_view, min(width, MAX_WIDTH)
        notices = {notice.key: notice for notice in filtered_notices(self.tick, view)}
        order = view.stable_order(self.short_name, list(notices))
        if not order:
            return Block([section_title("Advice", width), no_notices_line(self.tick)])
        selected = view.position(self.short_name)
        most_cards = height // 2  # a card takes at least a line and a blank one
        first = max(min(self._first_shown, selected), selected - most_cards)
        cards = [
            _clickable_card(key, notices[key].lines(width), width, is_selected=key == order[selected])
            for key in order[first : selected + most_cards]
        ]
        while first < selected and sum(map(len, cards[: selected - first + 1])) > height:
            del cards[0]  # scroll down until the whole of the selected card is in sight
            first += 1
        self._first_shown = first
        body = Block([section_title("Advice", width, f"{selected + 1} of {len(order)}")])
        for card in cards:
            body.add(card)
        return body


def _clickable_card(key: str, lines: list[Line], width: int, is_selected: bool) -> Block:
    """Return a notice's lines and a blank one. The first line of the selected notice is highlighted."""
    title, *rest = lines
    target = MouseTarget(0, 0, width, len(lines), "notice", key)
    return Block([with_style(title, "selected") if is_selected else title, *rest, []], [target])


PAGE = NoticesPage
