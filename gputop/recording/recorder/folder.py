"""The recorder's folder: what its files are called, and who holds it."""

import contextlib
import fcntl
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
LOCK_TRIES = 5  # `gputop doctor` holds the lock for an instant, to see whether it is free
_SNAPSHOT, _JOURNAL = ".jsonl.gz", ".events.jsonl"
_NAME = re.compile(r"(gputop-(\d{6,12})-(\d{8}T\d{6}\.\d{3}Z))\.(?:jsonl\.gz|events\.jsonl)")


class Segment(NamedTuple):
    """A snapshot and its journal. The number gives the order, which the time cannot once a clock has been set back."""

    number: int
    start_s: float
    stem: Path

    @classmethod
    def of(cls, folder: Path, number: int, start_s: float) -> "Segment":
        stamp = datetime.fromtimestamp(start_s, timezone.utc).strftime("%Y%m%dT%H%M%S.%f")[:-3]
        return cls(number, start_s, folder / f"gputop-{number:06}-{stamp}Z")

    @property
    def path(self) -> Path:
        return Path(f"{self.stem}{_SNAPSHOT}")

    @property
    def journal(self) -> Path:
        return Path(f"{self.stem}{_JOURNAL}")

    def disk_bytes(self) -> int:
        """In whole blocks, as `du` and quotas count."""
        total = 0
        for suffix in (_SNAPSHOT, _JOURNAL):
            with contextlib.suppress(FileNotFoundError):
                total += -(-os.stat(f"{self.stem}{suffix}").st_size // BLOCK_BYTES) * BLOCK_BYTES
        return total


def default_folder() -> Path:
    """One for each host, since the machines of a cluster share their homes."""
    try:
        state = platformdirs.user_state_path("gputop")
    except RuntimeError:
        raise GputopError(
            "no-home", "This account has no home folder to keep a history in. Give --folder DIR."
        ) from None
    return state / (re.sub(r"^\.|[^\w.-]", "_", socket.gethostname()) or "_")


def segments_in(folder: Path) -> list[Segment]:
    """Oldest first. Files with other names are someone else's."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise GputopError("cannot-read", f"Cannot read {folder}: {error.strerror}.") from None
    segments = set()
    for found in filter(None, map(_NAME.fullmatch, names)):
        with contextlib.suppress(ValueError):
            start_s = datetime.strptime(found[3], "%Y%m%dT%H%M%S.%f%z").timestamp()
            segments.add(Segment(int(found[2]), start_s, folder / found[1]))
    return sorted(segments)


def make_private_folder(folder: Path) -> None:
    """One that is there already keeps its mode: it may be the user's, and hold other things."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)
            each.chmod(0o700)


def open_private(path: Path, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with contextlib.suppress(PermissionError):  # some mounts have no modes
        os.fchmod(descriptor, 0o600)
    return descriptor


def lock(folder: Path) -> int:
    """One recorder at a time holds it, until it closes the descriptor or ends in whatever way."""
    make_private_folder(folder)
    descriptor = open_private(folder / LOCK_NAME, os.O_RDWR)
    for _ in range(LOCK_TRIES):
        if _take(descriptor, fcntl.LOCK_EX):
            with contextlib.suppress(OSError):  # a full disk is reported as the recording begins
                os.pwrite(descriptor, f"{os.getpid():<9}\n".encode(), 0)
            return descriptor
        time.sleep(0.02)
    problem = f"A recorder is writing to {folder} already{_holder(descriptor)}."
    os.close(descriptor)
    raise GputopError("already-recording", f"{problem} Stop it, or give this one another --folder.")


def recorder_in(folder: Path) -> str | None:
    """Words for the recorder that holds the folder, if one does."""
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            return None if _take(file.fileno(), fcntl.LOCK_SH) else f"a recorder is running{_holder(file.fileno())}"
    except OSError:
        return None


def _take(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Lustre is often mounted without locks; no file is overwritten even so
        pass
    return True


def _holder(descriptor: int) -> str:
    pid = os.pread(descriptor, 10, 0).strip()
    return f" (pid {int(pid)})" if pid.isdigit() else ""
