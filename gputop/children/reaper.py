"""The parent of one trial: python -I -S warden.py FOLDER COMMAND...

Orphans become its children, so it can end every descendant, even one with a session of its own. It takes orders on
standard input, which closes if gputop is killed. It prints the command's exit status, and leaves last.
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

INTERRUPT, KILL = b"i", b"k"
PR_SET_CHILD_SUBREAPER = 36
POLL_S = 0.02
LINGER_S = 0.5  # for what the command leaves running, as multiprocessing's tracker, which removes shared memory
CANNOT_RUN = 127


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found


def _reap(statuses: dict[int, int]) -> bool:
    """Whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def main(folder: str, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # unlike SIG_IGN, a handler is not inherited
        signal.signal(number, lambda *_: None)
    try:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        print(CANNOT_RUN)
        return
    statuses: dict[int, int] = {}
    order, leave_s = None, float("inf")
    while order not in (KILL, b"") and _reap(statuses) and time.monotonic() < leave_s:
        if job.pid in statuses:
            leave_s = min(leave_s, time.monotonic() + LINGER_S)
        if select.select([0], [], [], POLL_S)[0] and (order := os.read(0, 1)) == INTERRUPT:
            with contextlib.suppress(OSError):
                os.killpg(job.pid, signal.SIGINT)
    while _reap(statuses):
        for pid in _children():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(POLL_S / 4)
    job.returncode = statuses[job.pid]
    if order == b"":
        shutil.rmtree(folder, ignore_errors=True)
    else:
        print(job.returncode)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
