"""What the two processes of `gputop run` tell each other, and the user, about the command."""

import argparse
import signal
from typing import NamedTuple

from gputop import units

FINISH_S = 15  # for the summary and the files, once the command has ended
CRASHED = 70  # the watcher exits with this, or else with what gputop is to exit with if the command succeeded


class Launch(NamedTuple):
    args: argparse.Namespace
    pid: int
    began_s: float
    feed_problem: str | None


class Outcome(NamedTuple):
    status: int  # or minus the signal that ended it
    took_s: float

    @property
    def exit_status(self) -> int:
        """As a shell gives it."""
        return self.status if self.status >= 0 else 128 - self.status

    @property
    def signal_name(self) -> str | None:
        names = {-each.value: each.name for each in signal.Signals}
        return names.get(self.status, f"signal {-self.status}") if self.status < 0 else None

    def __str__(self) -> str:
        how = f"Ended by {self.signal_name}" if self.signal_name else f"Exit status {self.status}"
        took = units.duration(self.took_s) if self.took_s >= 10 else f"{self.took_s:.1f} s"
        return f"{how if self.status else 'Done'} after {took}"


def not_judged(reason: str) -> str:
    return f"--fail-on cannot pass: {reason}."
