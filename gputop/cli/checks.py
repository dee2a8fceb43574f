"""The exit status of a session: a check passes only what it judged, and an export only if it is whole."""

import sys
from collections.abc import Sequence

from gputop.advisor.advice import Severity, at_least
from gputop.advisor.session.session import Session
from gputop.advisor.session.unjudged import unjudged
from gputop.errors import CHECK_FAILED, ERROR, NOT_JUDGED
from gputop.privacy.redact import printable
from gputop.recording.live_export import LiveExport
from gputop.recording.recording import PartialNote

REASONS_SHOWN = 20


def check_status(floor: Severity | None, sessions: Sequence[Session], notes: Sequence[str] = ()) -> int:
    """Return the exit status for `--fail-on floor`. If it is 3, the reasons go to standard error."""
    if floor is None:
        return 0
    found = (finding.advice for session in sessions for finding in session.findings.all)
    if any(at_least(advice.severity, floor) and not advice.waiting for advice in found):
        return CHECK_FAILED
    reasons = [*(note for note in notes if isinstance(note, PartialNote)), *unjudged(sessions, floor)]
    for reason in reasons[:REASONS_SHOWN]:
        print(f"gputop: --fail-on could not judge everything. {printable(reason)}", file=sys.stderr)
    if len(reasons) > REASONS_SHOWN:
        print(f"gputop: There are {len(reasons) - REASONS_SHOWN:,} more such reasons.", file=sys.stderr)
    return NOT_JUDGED if reasons else 0


def worst_status(statuses: Sequence[int]) -> int:
    """Of several checks, one that matched outweighs one that could not judge."""
    return CHECK_FAILED if CHECK_FAILED in statuses else max(statuses)


def with_export(status: int, live_export: LiveExport) -> int:
    """Return 2 in place of `status` if the export failed on the way. The session's notes have said why."""
    return ERROR if live_export.has_failed else status
