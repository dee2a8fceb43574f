"""What the supervisor of `gputop run` tells the watcher about the command: how it started, and how it ended."""

import argparse
import signal
from typing import NamedTuple

from gputop import units

FINISH_TIMEOUT_S = 15  # for the summary and the files, once the command has ended
WATCHER_CRASHED = 70  # the watcher exits with this, or else with what gputop is to exit with if the command succeeded


class Launch(NamedTuple):
    """A command that has just been started."""

    args: argparse.Namespace
    pid: int
    began_s: float  # since the epoch
    probe_problem: str | None  # why it runs without the probe, if it does


class Outcome(NamedTuple):
    """How the command ended."""

    status: int  # its exit status, or minus the signal that ended it
    took_s: float

    def encode(self) -> bytes:
        """Return the message that goes through the pipe to the watcher."""
        return f"{self.status} {self.took_s}".encode()

    @classmethod
    def decode(cls, message: bytes) -> "Outcome":
        status, took_s = message.split()
        return cls(int(status), float(took_s))

    @property
    def exit_status(self) -> int:
        """The status as a shell gives it: 128 plus the number, for a signal."""
        return self.status if self.status >= 0 else 128 - self.status

    @property
    def signal_name(self) -> str | None:
        """The name of the signal that ended the command, if one did."""
        if self.status >= 0:
            return None
        try:
            return signal.Signals(-self.status).name
        except ValueError:  # most real-time signals have no name
            return f"signal {-self.status}"

    def __str__(self) -> str:
        took = units.duration(self.took_s) if self.took_s >= 10 else f"{self.took_s:.1f} s"
        if self.signal_name:
            return f"Ended by {self.signal_name} after {took}"
        return f"Exit status {self.status} after {took}" if self.status else f"Done after {took}"


def not_judged_message(reason: str) -> str:
    return f"--fail-on cannot pass: {reason}."
