"""One shell process that ends the process groups of gputop's children if gputop dies without ending them.

It is one shared shell because a fleet has hundreds of ssh children, and a Python process for each would cost too much.
"""

import contextlib
import subprocess
import threading

# Each line of input lists all the groups that are running. The end of input means that gputop is gone.
# SIGCONT lets a stopped process act on the SIGTERM.
_SCRIPT = """
while read -r line; do groups=$line; done
[ -n "$groups" ] || exit
kill -s TERM -- $groups
kill -s CONT -- $groups
sleep 2
kill -s KILL -- $groups
"""


class Watchdog:
    """Runs a shell that kills the listed process groups if gputop dies, while there are any. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: set[int] = set()
        self._shell: subprocess.Popen[bytes] | None = None

    def add(self, group: int) -> None:
        """Have this process group ended if gputop dies."""
        with self._lock:
            self._groups.add(group)
            self._send_groups()

    def discard(self, group: int) -> None:
        """Forget a process group, so that a later group with the same id is safe."""
        with self._lock:
            self._groups.discard(group)
            if self._groups:
                self._send_groups()
            else:
                self._stop_shell()

    def _send_groups(self) -> None:
        """Send the current process groups to the shell that kills them if gputop dies. Start it first if need be."""
        line = " ".join(f"-{group}" for group in self._groups) + "\n"
        with contextlib.suppress(OSError):  # without a watchdog the children still work, and end in the usual way
            if self._shell is None:
                self._shell = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # so that it survives a signal to gputop's whole process group
                )
            assert self._shell.stdin
            self._shell.stdin.write(line.encode())

    def _stop_shell(self) -> None:
        """Kill the shell, if it is running, before it can signal anything."""
        if self._shell is not None:
            with self._shell:  # closes its pipe and waits for it
                self._shell.kill()
            self._shell = None
