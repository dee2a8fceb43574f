"""The exit status of a session: a check passes only what it judged, and an export only if it is complete."""

import sys
from collections.abc import Sequence

from gputop.advisor.advice import Severity, at_least
from gputop.advisor.session.session import Session
from gputop.advisor.session.unjudged import unjudged
from gputop.errors import CHECK_FAILED, ERROR, NOT_JUDGED
from gputop.privacy.redact import printable
from gputop.recording.live_export import LiveExport
from gputop.recording.recording import PartialNote

MAX_REASONS_SHOWN = 20  # a large fleet can have thousands


def check_status(fail_on: Severity | None, sessions: Sequence[Session], notes: Sequence[str] = ()) -> int:
    """Return the exit status for `--fail-on`: whether any host has advice that is at least that severe.

    Advice whose rule is still waiting for more readings does not count.

    If no host has such advice, but part of the input was skipped or some GPU could not be assessed, the check does not
    pass either. The reasons are then printed to standard error.
    """
    if fail_on is None:
        return 0
    all_advice = (finding.advice for session in sessions for finding in session.findings.all)
    if any(at_least(advice.severity, fail_on) and not advice.waiting for advice in all_advice):
        return CHECK_FAILED
    reasons = [*(note for note in notes if isinstance(note, PartialNote)), *unjudged(sessions, fail_on)]
    for reason in reasons[:MAX_REASONS_SHOWN]:
        print(f"gputop: --fail-on could not judge everything. {printable(reason)}", file=sys.stderr)
    if len(reasons) > MAX_REASONS_SHOWN:
        print(f"gputop: There are {len(reasons) - MAX_REASONS_SHOWN:,} more such reasons.", file=sys.stderr)
    return NOT_JUDGED if reasons else 0


def worst_status(statuses: Sequence[int]) -> int:
    """Return one exit status for several checks. A check that failed outweighs one that could not reach a verdict."""
    return CHECK_FAILED if CHECK_FAILED in statuses else max(statuses)


def status_after_export(status: int, live_export: LiveExport) -> int:
    """Return `status`, or the status of an error if the export failed. The session's notes have already said why."""
    return ERROR if live_export.has_failed else status
