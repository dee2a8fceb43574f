"""Start a child process that ends when gputop does, and describe how one ended."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import IO, Any, ClassVar

from gputop.children.watchdog import Watchdog

KILL_TIMEOUT_S = 5  # a process that is stuck in the GPU driver cannot be killed, so it is not waited for any longer
_WATCHDOG = Watchdog()


class ChildProcess(subprocess.Popen[bytes]):
    """A `Popen` whose process group is ended by `end()`, at the end of a `with` block, or when gputop dies.

    It runs in a session of its own, so it cannot prompt on the terminal, and Ctrl-C reaches gputop alone.
    """

    uses_watchdog: ClassVar[bool] = True

    def __init__(self, argv: Sequence[str], **popen_options: Any) -> None:
        super().__init__(argv, start_new_session=True, **popen_options)
        if self.uses_watchdog:
            _WATCHDOG.add(self.pid)

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def has_ended(self) -> bool:
        return self.poll() is not None

    def signal_group(self, number: int) -> None:
        """Send a signal to the process and to the children that are still in its process group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def close_pipes(self) -> None:
        """Close gputop's ends of the child's standard input, output and error."""
        for pipe in (self.stdin, self.stdout, self.stderr):
            if pipe:
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()

    def end(self) -> None:
        """Kill the process group if the process is still running, and release it. It is safe to call this again."""
        if not self.has_ended:
            self.signal_group(signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(KILL_TIMEOUT_S)
        self.close_pipes()
        _WATCHDOG.discard(self.pid)


def describe_exit(status: int) -> str:
    """Return words such as "exit status 1", or for a negative status the signal's name, as "Segmentation fault"."""
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"exit status {status}"


def last_line_of(log: IO[bytes]) -> str:
    """Return the last line of a child's output file. After a Python traceback, that is the error."""
    log.seek(0)
    return log.read().decode(errors="replace").strip().rpartition("\n")[2]
