"""What happened, in order of time."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.session.marks import Mark, joined, marks
from gputop.advisor.session.session import Session
from gputop.render.lines import Block, Line, Target, fit, rule, with_style
from gputop.render.pages.page import Page, host_page
from gputop.render.playback import symbol, time_of
from gputop.render.view import View


def marks_in_view(session: Session, view: View) -> Sequence[Mark]:
    """A replay knows those that are still to come."""
    return view.playback.marks if view.playback else joined(marks(session))


def selected_mark(found: Sequence[Mark], session: Session, view: View) -> int:
    """The place of the chosen one, or else of the latest so far."""
    time_s = session.time_s if view.mark is None else view.mark.time_s
    return found.index(view.mark) if view.mark in found else max(sum(m.time_s <= time_s for m in found) - 1, 0)


def events_page(session: Session, view: View, width: int, height: int) -> Page:
    found, playback = marks_in_view(session, view), view.playback
    position, share = selected_mark(found, session, view), playback.surveyed_share if playback else 1
    notes = [f"{position + 1} of {len(found)}"] * bool(found) + [f"{units.percent(100 * share)} searched"] * (share < 1)
    body = Block([rule("Events", width, ", ".join(notes))])
    if not found:
        body.add([[("None so far. Jobs that start or end, faults and advice are listed here.", "dim")]])
    rows = max(height - 1, 1)
    top = max(min(position - rows // 2, len(found) - rows), 0)
    shown = found[top : top + rows]
    gpus = [f"GPU {units.index_ranges(list(mark.gpus))}" if mark.gpus else "" for mark in shown]
    gpus_width = min(max(map(len, gpus), default=0), 12)
    for place, (mark, where) in enumerate(zip(shown, gpus), top):
        line: Line = [
            (" ", ""),
            symbol(mark),
            (f" {time_of(mark.time_s, session, playback)}  ", ""),
            *fit([(where, "dim")], gpus_width + 2),
            (mark.text, mark.severity if mark.severity in ("critical", "warning") else ""),
        ]
        body.targets.append(Target(0, len(body), width, 1, "mark", mark))
        body.add([with_style(fit(line, width), "selected") if place == position else fit(line, width)])
    return host_page(session, body)
