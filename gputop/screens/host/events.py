"""The page that lists the events in order of time."""

from collections.abc import Sequence
from typing import ClassVar, cast

from textual.binding import BindingType

from gputop import units
from gputop.advisor.session.marks import Mark, marks, merge_marks
from gputop.render.event_symbols import symbol
from gputop.render.lines import Block, Line, MouseTarget, fit_to_width, section_title, with_style
from gputop.screens import replay
from gputop.screens.host.page import HostPage
from gputop.screens.keys import REPLAY, bind
from gputop.screens.page import clamp_index, first_row_to_centre
from gputop.screens.state import MonitorState

MAX_GPUS_WIDTH = 12


class EventsPage(HostPage):
    """Jobs that started or ended, faults and advice. In a replay, Enter goes to the selected event."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter", "go_to_event", "On the list of events, go to the selected one", REPLAY, "go there")
    ]
    FOOTER_KEYS = ("escape", "down", "enter", "a", "s")
    WHEEL_ROWS = 1

    def __init__(self, state: MonitorState, name: str) -> None:
        super().__init__(state, name)
        state.selected_mark = None

    def _events(self) -> Sequence[Mark]:
        """Return the events so far. A replay also knows those that are still to come."""
        return self.state.player.marks if self.state.player else merge_marks(marks(self.session))

    def _selected_position(self, events: Sequence[Mark]) -> int:
        """Return the index of the selected event, or of the last one before it if it is not listed.

        With no selection, return that of the latest event that has happened.
        """
        selected = self.state.selected_mark
        if selected in events:
            return events.index(selected)
        time_s = selected.time_s if selected else self.session.time_s
        return max(sum(event.time_s <= time_s for event in events) - 1, 0)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable going to an event, unless this is a replay."""
        return action != "go_to_event" or self.state.player is not None

    def action_move(self, rows: int) -> None:
        """Select the event that many rows further down, or up."""
        if events := self._events():
            self.state.selected_mark = events[clamp_index(self._selected_position(events) + rows, len(events))]

    def action_go_to_event(self) -> None:
        """Seek to the selected event, and return to the previous page."""
        if events := self._events():
            replay.go_to_event(self.state, events[self._selected_position(events)])
            self.navigation.back()

    def handle_click(self, target: MouseTarget) -> None:
        """Select the clicked event. A second click is the same as Enter."""
        if target.action != "mark":
            super().handle_click(target)
        elif target.argument == self.state.selected_mark:
            self.app.simulate_key("enter")
        else:
            self.state.selected_mark = cast(Mark, target.argument)

    def draw_body(self, width: int, height: int) -> Block:
        """Return a line for each of the events around the selected one."""
        events = self._events()
        selected = self._selected_position(events)
        body = Block([section_title("Events", width, self._position_note(selected, len(events)))])
        if not events:
            return body.add([[("None so far. Jobs that start or end, faults and advice are listed here.", "dim")]])
        rows = max(height - 1, 1)
        first = first_row_to_centre(selected, rows, len(events))
        shown = events[first : first + rows]
        gpus_width = min(max(len(_gpus_text(event)) for event in shown), MAX_GPUS_WIDTH)
        for position, event in enumerate(shown, first):
            line = fit_to_width(self._event_line(event, gpus_width), width)
            body.targets.append(MouseTarget(0, len(body), width, 1, "mark", event))
            body.add([with_style(line, "selected") if position == selected else line])
        return body

    def _position_note(self, selected: int, count: int) -> str:
        """Return "3 of 7", and how much of a recording has been searched for events if that is not all."""
        notes = [f"{selected + 1} of {count}"] if count else []
        player = self.state.player
        if player and player.surveyed_share < 1:
            notes.append(f"{units.percent(100 * player.surveyed_share)} searched")
        return ", ".join(notes)

    def _event_line(self, event: Mark, gpus_width: int) -> Line:
        """Return an event's symbol, time, GPUs and text."""
        return [
            (" ", ""),
            symbol(event),
            (f" {replay.event_time(self.state, event)}  ", ""),
            *fit_to_width([(_gpus_text(event), "dim")], gpus_width + 2),
            (event.text, event.severity if event.severity in ("critical", "warning") else ""),
        ]


def _gpus_text(event: Mark) -> str:
    """Return an event's GPUs, such as "GPU 0-3", or "" if it is about none."""
    return f"GPU {units.index_ranges(list(event.gpus))}" if event.gpus else ""


PAGE = EventsPage
