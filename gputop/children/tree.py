"""Run a user's job so that all its descendants end with it, even those that start a session of their own."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from gputop.children import reaper
from gputop.children.process import ChildProcess

KILL_TIMEOUT_S = 20  # a process that is stuck in the GPU driver cannot be killed; the reaper goes on waiting for it
POLL_S = 0.02


class ProcessTree(ChildProcess):
    """A command that runs under reaper.py. That costs a Python process, so it is for one job at a time.

    `pid` is the reaper's, and `has_ended` is true once no descendant is left. The command's standard output and error
    both go to `output`, or else to gputop's standard error. If gputop dies, the reaper also removes `scratch_folder`.
    """

    uses_watchdog = False  # the reaper notices gputop's death itself, and must be left to finish its work

    def __init__(
        self,
        command: Sequence[str],
        scratch_folder: Path,
        environment: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
    ) -> None:
        argv = [sys.executable, "-I", "-S", reaper.__file__, str(scratch_folder), *command]
        super().__init__(argv, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output, bufsize=0)
        self.command_status: int | None = None  # set by `end`; minus the signal's number if one ended the command

    def interrupt(self, grace_s: float, is_hurried: Callable[[], bool]) -> None:
        """Send the command SIGINT, as Ctrl-C would, and wait until it ends, `grace_s` passes or `is_hurried()`."""
        self._send_order(reaper.INTERRUPT)
        deadline_s = time.monotonic() + grace_s
        while not self.has_ended and time.monotonic() < deadline_s and not is_hurried():
            time.sleep(POLL_S)

    def end(self) -> None:
        """Kill whatever is left of the command and its descendants, and set `command_status`."""
        assert self.stdout
        if self.stdout.closed:
            return
        self._send_order(reaper.KILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            reaper_status = self.wait(KILL_TIMEOUT_S)
            self.command_status = int(self.stdout.read() or reaper_status)  # the reaper prints the command's status
        self.close_pipes()

    def _send_order(self, order: bytes) -> None:
        """Write a one-byte order to reaper.py, the helper process that runs the command, unless that has exited."""
        if self.stdin and not self.stdin.closed:
            with contextlib.suppress(OSError):
                self.stdin.write(order)
