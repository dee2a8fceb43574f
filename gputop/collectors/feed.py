"""What the probes inside jobs report. Each replaces a small file of its own, so no reader can hold a job up."""

import os
import stat
from pathlib import Path

from gputop.errors import GputopError
from gputop.samples import Probe, ProbeCounts, ProbeFacts
from gputop.snapshot.decoder import parse, record_of

SCHEMA = "gputop.feed/1"
MAX_REPORT_BYTES = 2**16


def feed_folder() -> Path:
    """The same in every terminal and Slurm step of the user's, as TMPDIR and XDG_RUNTIME_DIR are not."""
    return Path(os.environ.get("GPUTOP_FEED") or f"/tmp/gputop-{os.getuid()}")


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


def read_feed(folder: Path) -> list[Probe]:
    """In order of pid. Some may be of processes that have ended."""
    reports = map(_read, folder.glob("*.json")) if is_private(folder) else ()
    return sorted(filter(None, reports), key=lambda probe: probe.facts.pid)


def _read(path: Path) -> Probe | None:
    try:
        with path.open("rb") as file:
            report = parse(file.read(MAX_REPORT_BYTES))
        if report["schema"] == SCHEMA:
            return Probe(record_of(ProbeFacts, report["facts"]), record_of(ProbeCounts, report["counts"]))
    except (OSError, ValueError, KeyError):
        pass
    return None
