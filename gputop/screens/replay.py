"""What only a replay has: its keys, its bar, and going from event to event. Without a player, these do nothing."""

from typing import TYPE_CHECKING, Any

from textual.binding import Binding

from gputop import units
from gputop.advisor.advice import SEVERITIES
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.session import Session
from gputop.render.event_symbols import symbol
from gputop.render.lines import Block, Line, MouseTarget, truncate, width_of
from gputop.render.meters import bar
from gputop.render.view import Row
from gputop.screens.footer import Hint
from gputop.screens.keys import REPLAY, bind
from gputop.screens.state import MonitorState
from gputop.when import local_time

if TYPE_CHECKING:
    from gputop.recording.playback.player import Player

# These belong to the app, so in a replay they win over a page's use of Space and the arrows.
REPLAY_KEYS = [
    bind("n", "replay_next_event(1)", "Go to the next event, and pause", REPLAY, "events", "n N"),
    bind("N", "replay_next_event(-1)", "Go to the previous event, and pause", REPLAY),
    bind("p,space", "replay_pause", "Pause or resume", REPLAY, "pause"),
    bind("left", "replay_skip_share(-0.05)", "Seek back by a twentieth", REPLAY, "seek", "←→"),
    bind("right", "replay_skip_share(0.05)", "Seek forward by a twentieth", REPLAY),
    bind("shift+left", "replay_skip_seconds(-10)", "Seek back by 10 s", REPLAY),
    bind("shift+right", "replay_skip_seconds(10)", "Seek forward by 10 s", REPLAY),
    bind("0", "replay_seek_tenths(0)", "Go to the start; 1 to 9 go to that tenth", REPLAY),
    *(bind(str(tenths), f"replay_seek_tenths({tenths})", group=REPLAY) for tenths in range(1, 10)),
    bind("left_square_bracket", "replay_change_speed(-1)", "Play slower", REPLAY, "speed", "[]"),
    bind("right_square_bracket", "replay_change_speed(1)", "Play faster", REPLAY),
]
REPLAY_BINDINGS = {binding.key: binding for binding in Binding.make_bindings(REPLAY_KEYS)}  # one for each key
_BAR_HINTS = [Hint.of(REPLAY_BINDINGS[key]) for key in ("n", "p", "left", "left_square_bracket")]  # as many as fit

STATUS_WIDTH, MIN_BAR_WIDTH = 9, 26
MIN_LENGTH_FOR_DATES_S = 6 * 3600  # in a shorter session the time of day is enough
MAX_EVENT_TEXT = 110  # characters in the message about an event: two lines of a small terminal


def _shows_date(session: Session, length_s: float) -> bool:
    """Return whether to show dates with times: the recording is long, and its log has real, unambiguous dates."""
    return length_s >= MIN_LENGTH_FOR_DATES_S and not (
        session.origin.clock_assumed or session.origin.date_order_unknown
    )


def event_time(state: MonitorState, event: Mark) -> str:
    """Return an event's time of day. If the log has no timestamps, return the time since its start."""
    session, player = state.session, state.player
    began_s, length_s = (player.began_s, player.length_s) if player else (session.began_s, session.duration_s)
    if session.origin.clock_assumed:
        return f"~{units.elapsed(event.time_s - began_s)}".rjust(6)
    pattern = "%a %d %b %H:%M:%S" if _shows_date(session, length_s) else "%H:%M:%S"
    return local_time(event.time_s, session.host.utc_offset_s).strftime(pattern)


def partial_history_note(state: MonitorState) -> Line:
    """Return a note such as "last 10 min read" if a long seek skipped the start of the recording.

    It warns that the totals on screen cover only the part that was read.
    """
    if state.player is None or state.session.began_s <= state.player.began_s:
        return []
    return [(f"last {units.duration(state.session.duration_s)} read", "dim")]


def _status(player: "Player[Any]") -> str:
    """Return the word or the speed that stands at the left of a replay's bar."""
    if player.seeking:
        return "seeking…"
    if player.ended:
        return "‖ end"
    return "‖ paused" if player.paused else f"▶ {player.speed:g}×"


def _bar_with_events(player: "Player[Any]", width: int) -> Line:
    """Return the progress bar with a symbol at each event. Of those in one cell, the most severe is shown."""
    length_s = player.length_s or 1
    cells = [(char, style) for text, style in bar(player.position_s, length_s, width, "suggestion") for char in text]
    for event in sorted(player.marks, key=lambda event: -SEVERITIES.index(event.severity)):
        column = int((event.time_s - player.began_s) / length_s * width)
        cells[max(min(column, width - 1), 0)] = symbol(event)
    return cells


def playback_bar(state: MonitorState, width: int) -> Block:
    """Return the line with the replay's status, its progress, its position and as many key hints as fit."""
    player, session = state.player, state.session
    if player is None:
        return Block()
    position = f" {units.elapsed(player.position_s):>5} / {units.elapsed(player.length_s)}"
    if _shows_date(session, player.length_s):
        position += f"  {local_time(session.time_s, session.host.utc_offset_s):%a %d %b}"
    right: Line = [(position, "")]
    for hint in _BAR_HINTS:
        with_hint = [*right, ("  ", ""), *hint.spans]
        if STATUS_WIDTH + MIN_BAR_WIDTH + width_of(with_hint) > width:
            break
        right = with_hint
    bar_width = max(width - STATUS_WIDTH - width_of(right), 1)
    line = [(_status(player).ljust(STATUS_WIDTH), "bold"), *_bar_with_events(player, bar_width), *right]
    targets = [
        MouseTarget(0, 0, STATUS_WIDTH - 1, 1, "press", "p"),
        MouseTarget(STATUS_WIDTH, 0, bar_width, 1, "timeline"),
    ]
    return Block([line], targets)


def seek_to_click(state: MonitorState, share: float, bar_width: int) -> None:
    """Seek to a click at that share of the bar's width. If the clicked cell has an event, go exactly to it."""
    player = state.player
    if player is None:
        return
    half_a_cell = 0.5 / bar_width
    if event := player.mark_at(share, half_a_cell):
        go_to_event(state, event)
    else:
        player.seek(share * player.length_s)


def go_to_next_event(state: MonitorState, step: int) -> None:
    """Go to the next event, or to the previous one with a step of -1. Say so if there is none."""
    player = state.player
    if player is None:
        return
    if event := player.mark_after(step):
        go_to_event(state, event)
        return
    text = "There is no later event" if step > 0 else "There is no earlier event"
    if player.surveyed_share < 1:
        text += f" in the {units.percent(100 * player.surveyed_share)} that has been searched so far"
    state.show_message(f"{text}.")


def go_to_event(state: MonitorState, event: Mark) -> None:
    """Pause at an event, select its GPU, and describe it in the footer."""
    player = state.player
    if player is None:
        return
    player.go_to(event)
    state.selected_mark = event
    if event.gpus:
        state.view.selected = Row(gpu=event.gpus[0])
    sign, _style = symbol(event)
    number = f"{player.marks.index(event) + 1} of {len(player.marks)}"
    text = f"{sign} {event_time(state, event).strip()}, event {number}: {truncate(event.text, MAX_EVENT_TEXT)}"
    state.show_message(text, "" if event.severity == "info" else event.severity)
