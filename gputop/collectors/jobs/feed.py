"""What the probes inside jobs report. Each replaces a small file of its own, so no reader can hold a job up.

Each `gputop run` has a folder inside the feed's, with a note of its command: that is all there is to know of a
process that ends before anyone has seen it.
"""

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import NamedTuple

from gputop.errors import GputopError
from gputop.samples import Probe, ProbeCounts, ProbeFacts

SCHEMA = "gputop.feed/1"
MAX_REPORT_BYTES = 2**16
HOST_PID_NAMESPACE = 4026531836  # the kernel gives the first namespace this fixed number
RUN_PREFIX, RUN_NOTE = "gputop-run-", "command"


class RunFolder(NamedTuple):
    pid: int  # of the command
    started_s: float
    command: str  # masked
    ancestors: tuple[int, ...]
    pid_space: str


def pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return HOST_PID_NAMESPACE


def pid_space() -> str:
    """Where a pid means what it does here. Containers may share a folder, and so may hosts."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{pid_namespace()}"
    return f"{os.uname().nodename}/{pid_namespace()}"


def usual_folder() -> Path:
    """The same in every terminal and Slurm step of the user's, as TMPDIR and XDG_RUNTIME_DIR are not."""
    container = "" if pid_namespace() == HOST_PID_NAMESPACE else f"-{pid_namespace()}"
    return Path(f"/tmp/gputop-{os.getuid()}{container}")


def feed_folder() -> Path:
    folder = Path(os.environ.get("GPUTOP_FEED") or usual_folder())
    return folder.parent if folder.name.startswith(RUN_PREFIX) else folder


def is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def make_feed_folder() -> Path:
    folder = feed_folder().absolute()
    try:
        folder.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise GputopError("no-feed", f"Cannot make {folder}: {error.strerror}. GPUTOP_FEED names another.") from None
    if not is_private(folder):
        raise GputopError("no-feed", f"{folder} is not a folder that is yours alone. GPUTOP_FEED names another.")
    return folder


def make_run_folder() -> Path:
    folder = make_feed_folder() / f"{RUN_PREFIX}{os.urandom(6).hex()}"
    try:
        folder.mkdir(0o700)
    except OSError as error:
        raise GputopError("no-feed", f"Cannot make {folder}: {error.strerror}. GPUTOP_FEED names another.") from None
    return folder


def write_run(folder: Path, run: RunFolder) -> None:
    with contextlib.suppress(OSError):
        (folder / RUN_NOTE).write_text(json.dumps(run._asdict()))


def read_run(folder: Path) -> RunFolder | None:
    from gputop.recording.snapshot.decoder import parse, record_of  # most machines have no feed

    try:
        run: RunFolder = record_of(RunFolder, parse((folder / RUN_NOTE).read_bytes()))
    except (OSError, ValueError):
        return None
    return run


def read_feed(folder: Path) -> list[Probe]:
    """In order of pid. Some may be of processes that have ended."""
    reports = map(read_report, folder.glob("*.json")) if is_private(folder) else ()
    return sorted(filter(None, reports), key=lambda probe: probe.facts.pid)


def read_report(path: Path) -> Probe | None:
    from gputop.recording.snapshot.decoder import parse, record_of

    try:
        with path.open("rb") as file:
            report = parse(file.read(MAX_REPORT_BYTES))
        if report["schema"] == SCHEMA:
            return Probe(record_of(ProbeFacts, report["facts"]), record_of(ProbeCounts, report["counts"]))
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None
