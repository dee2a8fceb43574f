"""End a run of `fit --check` or `plan --check` whose verdict is unknown."""

import sys

from gputop.errors import NOT_JUDGED
from gputop.privacy.redact import printable


def not_judged(reason: str) -> int:
    """Say why --check has no verdict, and return the exit status for that."""
    print(f"gputop: The check has no verdict. {printable(reason)}", file=sys.stderr)
    return NOT_JUDGED
