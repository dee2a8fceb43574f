"""The parent process of a `ProcessTree`'s command: python -I -S reaper.py SCRATCH_FOLDER COMMAND...

It is a subreaper: orphans become its children, so it can end every descendant, even one with a session of its own. It
reads one-byte orders on standard input, which closes if gputop is killed. It prints the command's exit status, and is
the last to exit. It runs without site-packages, so it imports only the standard library.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

INTERRUPT, KILL = b"i", b"k"  # the orders
END_OF_INPUT = b""
PR_SET_CHILD_SUBREAPER = 36
POLL_S = 0.02
LINGER_S = 0.5  # for what the command leaves running, such as multiprocessing's tracker, which removes shared memory
CANNOT_RUN = 127  # the exit status that a shell gives


def _child_pids() -> list[int]:
    """Return the pids of this process's children, including the orphans that it has adopted."""
    pids = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            fields_after_name = (path / "stat").read_bytes().rpartition(b")")[2].split()
            parent_pid = int(fields_after_name[1])
            if parent_pid == os.getpid():
                pids.append(int(path.name))
    return pids


def _reap(statuses: dict[int, int]) -> bool:
    """Add the exit status of each child that has ended to `statuses`, by pid. Return whether any child is left."""
    while True:
        try:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        statuses.setdefault(pid, os.waitstatus_to_exitcode(wait_status))


def _follow_orders(command_pid: int, statuses: dict[int, int]) -> bytes | None:
    """Obey gputop's one-byte orders on standard input until the command is over, and return the last order, if any.

    An order to kill ends the wait, and so does the end of input, which means that gputop is gone. Once the command has
    exited, what it left running gets `LINGER_S` to finish. Exit statuses are added to `statuses`, by pid.
    """
    order, deadline_s = None, float("inf")
    while order not in (KILL, END_OF_INPUT) and _reap(statuses) and time.monotonic() < deadline_s:
        if command_pid in statuses:
            deadline_s = min(deadline_s, time.monotonic() + LINGER_S)
        readable, _, _ = select.select([0], [], [], POLL_S)
        if readable:
            order = os.read(0, 1)
            if order == INTERRUPT:
                with contextlib.suppress(OSError):
                    os.killpg(command_pid, signal.SIGINT)
    return order


def _kill_descendants(statuses: dict[int, int]) -> None:
    """Kill children until none is left. The children of each one killed become this process's, and are next."""
    while _reap(statuses):
        for pid in _child_pids():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_S / 4)


def main(scratch_folder: str, command: list[str]) -> None:
    """Run the command, end all its descendants, and print its exit status. If gputop is gone, remove the folder."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Ignore these by a handler, since the command would inherit SIG_IGN.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        print(CANNOT_RUN)
        return
    statuses: dict[int, int] = {}
    last_order = _follow_orders(job.pid, statuses)
    _kill_descendants(statuses)
    job.returncode = statuses[job.pid]  # tells Popen that the process has been reaped
    if last_order == END_OF_INPUT:
        shutil.rmtree(scratch_folder, ignore_errors=True)
    else:
        print(job.returncode)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
