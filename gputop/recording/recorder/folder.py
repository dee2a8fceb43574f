"""The recorder's folder: what its files are called, and who holds it."""

import contextlib
import fcntl
import math
import os
import re
import socket
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import platformdirs

from gputop.errors import GputopError

SEGMENT_S = 3600  # no segment spans more, which lets a reader place most of them by name alone
BLOCK_BYTES = 4096
LOCK_NAME = "recorder.lock"
LOCK_TRIES, LOCK_RETRY_S = 5, 0.02  # `gputop doctor` holds the lock for an instant, to see whether it is free
PID_BYTES = 10  # the lock file begins with the holder's pid, padded so that it overwrites a longer one
_SNAPSHOT_SUFFIX, _JOURNAL_SUFFIX = ".jsonl.gz", ".events.jsonl"
_NAME = re.compile(r"(?P<stem>gputop-(?P<number>\d{6,12})-(?P<start>\d{8}T\d{6}\.\d{3}Z))\.(?:jsonl\.gz|events\.jsonl)")


class Segment(NamedTuple):
    """Up to an hour of the recorder's history: a snapshot, and the journal beside it."""

    number: int  # gives the order, which the time cannot once a clock has been set back
    start_s: float
    stem: Path  # the path of both files, without their suffixes

    @classmethod
    def of(cls, folder: Path, number: int, start_s: float) -> "Segment":
        """Return the segment with that number and start, named after both. Its files are not created."""
        stamp = datetime.fromtimestamp(start_s, timezone.utc).strftime("%Y%m%dT%H%M%S.%f")[:-3]  # to the millisecond
        return cls(number, start_s, folder / f"gputop-{number:06}-{stamp}Z")

    @property
    def path(self) -> Path:
        return Path(f"{self.stem}{_SNAPSHOT_SUFFIX}")

    @property
    def journal(self) -> Path:
        return Path(f"{self.stem}{_JOURNAL_SUFFIX}")

    def disk_bytes(self) -> int:
        """Return the size of both files, each rounded up to whole blocks, as `du` and quotas count it."""
        total = 0
        for suffix in (_SNAPSHOT_SUFFIX, _JOURNAL_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                total += math.ceil(os.stat(f"{self.stem}{suffix}").st_size / BLOCK_BYTES) * BLOCK_BYTES
        return total


def default_folder() -> Path:
    """Return the recorder's default folder. It is named after the host, since a cluster's machines share homes."""
    try:
        state = platformdirs.user_state_path("gputop")
    except RuntimeError:
        raise GputopError(
            "no-home", "This account has no home folder to keep a history in. Give --folder DIR."
        ) from None
    safe_host_name = re.sub(r"^\.|[^\w.-]", "_", socket.gethostname())
    return state / (safe_host_name or "_")


def segments_in(folder: Path) -> list[Segment]:
    """Return the folder's segments in the order in which they were written. Files with other names are ignored."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise GputopError("cannot-read", f"Cannot read {folder}: {error.strerror}.") from None
    segments = set()
    for match in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(ValueError):
            start_s = datetime.strptime(match["start"], "%Y%m%dT%H%M%S.%f%z").timestamp()
            segments.add(Segment(int(match["number"]), start_s, folder / match["stem"]))
    return sorted(segments)


def make_private_folder(folder: Path) -> None:
    """Create the folder and its missing parents, for this user only. Folders that exist already keep their mode."""
    for path in (*reversed(folder.parents), folder):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)
            path.chmod(0o700)  # whatever the umask


def open_private(path: Path, flags: int) -> int:
    """Open or create a file that only this user can read, without following a link, and return its descriptor."""
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with contextlib.suppress(PermissionError):  # some mounts have no modes
        os.fchmod(descriptor, 0o600)
    return descriptor


def lock(folder: Path) -> int:
    """Lock the folder for this recorder, and return the descriptor that holds the lock until it is closed.

    Raise GputopError if another recorder holds it.
    """
    make_private_folder(folder)
    descriptor = open_private(folder / LOCK_NAME, os.O_RDWR)
    for _ in range(LOCK_TRIES):
        if _try_lock(descriptor, fcntl.LOCK_EX):
            with contextlib.suppress(OSError):  # a full disk is reported as the recording begins
                os.pwrite(descriptor, f"{os.getpid():<{PID_BYTES - 1}}\n".encode(), 0)
            return descriptor
        time.sleep(LOCK_RETRY_S)
    problem = f"A recorder is writing to {folder} already{_pid_suffix(descriptor)}."
    os.close(descriptor)
    raise GputopError("already-recording", f"{problem} Stop it, or give this one another --folder.")


def recorder_in(folder: Path) -> str | None:
    """Return a phrase such as "a recorder is running (pid 12)" if one holds the folder's lock, or else None."""
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            if _try_lock(file.fileno(), fcntl.LOCK_SH):
                return None
            return f"a recorder is running{_pid_suffix(file.fileno())}"
    except OSError:
        return None


def _try_lock(descriptor: int, kind: int) -> bool:
    """Try to take a lock without waiting. Return False only if another process holds it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Lustre is often mounted without locks. Go on: a second recorder still overwrites no file
        pass
    return True


def _pid_suffix(descriptor: int) -> str:
    """Return " (pid 12)" for the pid in the lock file, or an empty string if it holds none."""
    pid = os.pread(descriptor, PID_BYTES, 0).strip()
    return f" (pid {int(pid)})" if pid.isdigit() else ""
