"""A replay's bar, and the marks on it."""

from gputop import units
from gputop.advisor.advice import SEVERITIES
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.session import Session
from gputop.render.advice import SYMBOLS
from gputop.render.lines import Block, Line, Span, Target, width_of
from gputop.render.meters import bar
from gputop.render.view import Playback
from gputop.when import local_time

_JOB_SYMBOLS = {"job-start": "▸", "job-end": "▪"}
_KEYS = (("n N", "events"), ("p", "pause"), ("←→", "seek"), ("[]", "speed"))  # the last are dropped first
STATE_WIDTH, LEAST_BAR_WIDTH = 9, 26
DATED_FROM_S = 6 * 3600


def symbol(mark: Mark) -> Span:
    return (_JOB_SYMBOLS[mark.kind], "bold") if mark.kind in _JOB_SYMBOLS else (SYMBOLS[mark.severity], mark.severity)


def time_of(time_s: float, session: Session, playback: Playback | None = None) -> str:
    began_s, length_s = (playback.began_s, playback.length_s) if playback else (session.began_s, session.duration_s)
    if session.origin.clock_assumed:
        return f"~{units.elapsed(time_s - began_s)}".rjust(6)
    is_dated = length_s >= DATED_FROM_S and not session.origin.date_order_unknown
    return f"{local_time(time_s, session.host.utc_offset_s):{'%a %d %b ' * is_dated}%H:%M:%S}"


def partial_note(session: Session, playback: Playback | None) -> Line:
    """After a far seek, durations and totals may reach back only so far."""
    if playback is None or session.began_s <= playback.began_s:
        return []
    return [(f"last {units.duration(session.duration_s)} read", "dim")]


def _marked_bar(playback: Playback, width: int) -> Line:
    """Of the marks that fall on one cell, the most severe is shown."""
    length_s = playback.length_s or 1
    cells = [(char, style) for text, style in bar(playback.position_s, length_s, width, "suggestion") for char in text]
    for mark in sorted(playback.marks, key=lambda mark: -SEVERITIES.index(mark.severity)):
        cells[max(min(int((mark.time_s - playback.began_s) / length_s * width), width - 1), 0)] = symbol(mark)
    return cells


def playback_bar(session: Session, playback: Playback, width: int) -> Block:
    states = {"playing": f"▶ {playback.speed:g}×", "paused": "‖ paused", "seeking": "seeking…", "ended": "‖ end"}
    times = f" {units.elapsed(playback.position_s):>5} / {units.elapsed(playback.length_s)}"
    if playback.length_s >= DATED_FROM_S and not (session.origin.clock_assumed or session.origin.date_order_unknown):
        times += f"  {local_time(session.time_s, session.host.utc_offset_s):%a %d %b}"
    right: Line = [(times, "")]
    for key, label in _KEYS:
        hint: Line = [(f"  {key}", "key"), (f" {label}", "dim")]
        if STATE_WIDTH + LEAST_BAR_WIDTH + width_of(right + hint) > width:
            break
        right += hint
    bar_width = max(width - STATE_WIDTH - width_of(right), 1)
    line = [(states[playback.state].ljust(STATE_WIDTH), "bold"), *_marked_bar(playback, bar_width), *right]
    targets = [Target(0, 0, STATE_WIDTH - 1, 1, "press", "p"), Target(STATE_WIDTH, 0, bar_width, 1, "timeline")]
    return Block([line], targets)
