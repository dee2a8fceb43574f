"""The ssh and srun processes of a fleet. One loop serves hundreds of them, so nothing here waits for any one."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping, Sequence
from subprocess import PIPE

from gputop.children.process import ChildProcess

READ_BYTES = 2**16  # from one process at a time, so that a flood of output holds up no other
ERRORS_KEPT_BYTES = 4096
GRACE_S = 2  # between SIGTERM and SIGKILL
POLL_S = 0.005


class Child:
    """A child process with non-blocking pipes. `errors` holds the end of its standard error."""

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str], first_input: bytes) -> None:
        self.process = process = ChildProcess(argv, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        for pipe in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(pipe.fileno(), False)
        self._unsent = first_input
        self.errors = b""

    def send(self, text: bytes) -> None:
        """Queue text for the child's standard input. The next `read` writes it."""
        self._unsent += text

    def read(self) -> bytes | None:
        """Write any queued input, and return the new output. Return None once the child has ended and all is read."""
        if self._unsent:
            with contextlib.suppress(BrokenPipeError):
                written = self._stdin.write(self._unsent) or 0
                self._unsent = self._unsent[written:]
        has_ended = self.process.has_ended  # asked before reading, so that its last output is not missed
        output = self._stdout.read(READ_BYTES) or b""
        if errors := self._stderr.read(READ_BYTES):
            self.errors = (self.errors + errors)[-ERRORS_KEPT_BYTES:]
        return None if has_ended and not output else output


class Children:
    """Starts children, and ends them gently and without waiting. Call `reap` regularly, and `close` at the end."""

    def __init__(self) -> None:
        self._running: set[Child] = set()
        self._kill_at_s: dict[Child, float] = {}  # for those that have been asked to end, on the monotonic clock

    def start(self, argv: Sequence[str], environment: Mapping[str, str], first_input: bytes) -> Child:
        """Start a child, with `first_input` queued for its standard input."""
        child = Child(argv, environment, first_input)
        self._running.add(child)
        return child

    def end(self, child: Child) -> None:
        """Ask a child to end. SIGTERM comes first, so that srun can cancel its step on the nodes."""
        child.process.close_pipes()
        child.process.signal_group(signal.SIGTERM)
        child.process.signal_group(signal.SIGCONT)  # a stopped process would not act on the SIGTERM
        self._running.remove(child)
        self._kill_at_s[child] = time.monotonic() + GRACE_S

    def reap(self) -> None:
        """Of the children that were asked to end, release those that have, and kill those that are overdue."""
        for child, kill_at_s in list(self._kill_at_s.items()):
            if child.process.has_ended:
                child.process.end()
                del self._kill_at_s[child]
            elif time.monotonic() > kill_at_s:
                child.process.signal_group(signal.SIGKILL)

    def close(self) -> None:
        """End all the children, and wait a few seconds at most for them to go."""
        for child in list(self._running):
            self.end(child)
        deadline_s = time.monotonic() + 2 * GRACE_S
        while self._kill_at_s and time.monotonic() < deadline_s:
            time.sleep(POLL_S)
            self.reap()
