"""Programs whose output is read without waiting for it, and which end with gputop, however that ends."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

READ_BYTES = 2**16  # of one program at one look, so that a flood holds up no other
ERRORS_KEPT_BYTES = 4096
END_WITHIN_S = 2
# Each line lists the groups that run. When the pipe closes, gputop is gone.
_WARDEN = 'while read -r now; do last=$now; done; [ -z "$last" ] || { kill -s TERM -- $last; kill -s CONT -- $last; }'


class Child:
    def __init__(self, argv: Sequence[str], environment: Mapping[str, str], text: bytes) -> None:
        """In a session of its own it has no terminal to prompt on."""
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
        self._pipes = [each for each in (self.process.stdin, self.process.stdout, self.process.stderr) if each]
        self._in, self._out, self._err = self._pipes
        for each in self._pipes:
            os.set_blocking(each.fileno(), False)
        self._unsent, self.errors = text, b""

    def send(self, text: bytes) -> None:
        self._unsent += text

    def read(self) -> bytes | None:
        """What has come, or None once it has ended. The end of its standard error is kept in `errors`."""
        if self._unsent:
            with contextlib.suppress(BrokenPipeError):
                self._unsent = self._unsent[self._in.write(self._unsent) or 0 :]
        has_ended = self.process.poll() is not None
        output = self._out.read(READ_BYTES) or b""
        if errors := self._err.read(READ_BYTES):
            self.errors = (self.errors + errors)[-ERRORS_KEPT_BYTES:]
        return None if has_ended and not output else output

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)


class Children:
    def __init__(self) -> None:
        self._running: set[Child] = set()
        self._ending: dict[Child, float] = {}  # with the time to insist
        self._warden = subprocess.Popen(
            ["/bin/sh", "-c", _WARDEN],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def start(self, argv: Sequence[str], environment: Mapping[str, str], text: bytes) -> Child:
        self._running.add(child := Child(argv, environment, text))
        self._tell_warden()
        return child

    def end(self, child: Child) -> None:
        child.end()
        self._running.remove(child)
        self._ending[child] = time.monotonic() + END_WITHIN_S
        self._tell_warden()

    def reap(self) -> None:
        for child, due_s in list(self._ending.items()):
            if child.process.poll() is not None:
                del self._ending[child]
            elif time.monotonic() > due_s:
                child.signal(signal.SIGKILL)

    def close(self) -> None:
        for child in list(self._running):
            self.end(child)
        give_up_s = time.monotonic() + 2 * END_WITHIN_S
        while self._ending and time.monotonic() < give_up_s:
            time.sleep(0.005)
            self.reap()
        self._warden.communicate()

    def _tell_warden(self) -> None:
        groups = " ".join(f"-{child.process.pid}" for child in self._running)
        with contextlib.suppress(BrokenPipeError):
            if self._warden.stdin:
                self._warden.stdin.write(f"{groups}\n".encode())
