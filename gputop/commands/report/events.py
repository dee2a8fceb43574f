"""The events of a whole session, for the page's timeline and its list."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.advice import SEVERITIES, Severity
from gputop.advisor.session.marks import Mark, marks
from gputop.advisor.session.session import Session
from gputop.commands.report.advice import MAX_TEXT_CHARS
from gputop.commands.report.time_axis import TimeAxis
from gputop.render.event_symbols import symbol
from gputop.render.lines import truncate

MAX_EVENTS = 100
# Marks that are closer than this many seconds, or this share of the session, would be drawn on top of each other.
JOIN_WITHIN_S, JOIN_WITHIN_SHARE = 15, 0.005
_TEXTS_WITHOUT_JOB = {"job-start": "Work began", "job-end": "Work ended"}  # they name no GPU, so they can be joined


class Event(NamedTuple):
    """One event as the page shows it."""

    left: float  # its position on the time axis, in percent
    when: str
    severity: Severity
    symbol: str
    gpus: Sequence[int]
    text: str

    @property
    def place(self) -> str:
        """Its GPUs as text, such as "0-3"."""
        return units.index_ranges(list(self.gpus))

    @property
    def rank(self) -> int:
        """Its order for drawing: the most severe has rank 0, and is drawn on top."""
        return SEVERITIES.index(self.severity)

    def is_urgent_on(self, gpu: int | None) -> bool:
        """Return whether the event is drawn across this GPU's plots: a warning or worse, on that GPU or the host."""
        return self.severity in ("critical", "warning") and (gpu in self.gpus or not self.gpus)


def _join_key(mark: Mark) -> Hashable:
    """Return a key that is equal for timeline events that report the same thing on different GPUs."""
    # Advice is matched by its rule, since the numbers in its text may differ, unless that text names particular GPUs.
    what = mark.rule if mark.rule and not mark.names_gpus else mark.text
    return mark.kind, mark.job, mark.severity, what


def _joined_across_gpus(all_marks: Sequence[Mark], within_s: float) -> list[Mark]:
    """Merge timeline events that report the same thing on different GPUs within `within_s` of each other.

    A log that lists no jobs gives each GPU its own events, which would be drawn on top of each other.
    """
    joined: list[Mark] = []
    latest_position: dict[Hashable, int] = {}  # in `joined`, by key
    for mark in all_marks:
        if mark.job is None and mark.kind in _TEXTS_WITHOUT_JOB:
            mark = mark._replace(text=_TEXTS_WITHOUT_JOB[mark.kind])
        key = _join_key(mark)
        if key in latest_position:
            earlier = joined[latest_position[key]]
            if mark.time_s - earlier.time_s <= within_s and set(mark.gpus).isdisjoint(earlier.gpus):
                joined[latest_position[key]] = earlier._replace(gpus=earlier.gpus + mark.gpus)
                continue
        latest_position[key] = len(joined)
        joined.append(mark)
    return joined


def _event(mark: Mark, axis: TimeAxis) -> Event:
    """Convert an event on the session's timeline to the form in which the page shows it."""
    character, _ = symbol(mark)
    text = truncate(mark.text, MAX_TEXT_CHARS)
    return Event(axis.pct(mark.time_s), axis.words(mark.time_s), mark.severity, character, mark.gpus, text)


def events_of(session: Session, axis: TimeAxis) -> tuple[list[Event], int]:
    """Return the most severe `MAX_EVENTS` events in the order of time, and how many events there were in all."""
    all_marks = _joined_across_gpus(marks(session), max(JOIN_WITHIN_S, JOIN_WITHIN_SHARE * session.duration_s))
    most_severe = sorted(all_marks, key=lambda mark: SEVERITIES.index(mark.severity))[:MAX_EVENTS]
    return [_event(mark, axis) for mark in sorted(most_severe, key=lambda mark: mark.time_s)], len(all_marks)
