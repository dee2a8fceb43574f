"""The symbols of events, as a replay's bar and the lists of events show them."""

from gputop.advisor.session.marks import Mark
from gputop.render.advice import SYMBOLS
from gputop.render.lines import Span

_JOB_SYMBOLS = {"job-start": "▸", "job-end": "▪"}


def symbol(event: Mark) -> Span:
    """Return an event's symbol and its style. A job's start and end have their own; the rest go by severity."""
    if event.kind in _JOB_SYMBOLS:
        return _JOB_SYMBOLS[event.kind], "bold"
    return SYMBOLS[event.severity], event.severity
