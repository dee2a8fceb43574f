"""The feed: a private folder in which the probes inside jobs leave their reports.

Each probe keeps replacing a small file of its own, so no reader can hold a job up. Each `gputop run` has a subfolder,
with a file that describes its command. That file is all that is known of a process which ends before it is seen.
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
RUN_PREFIX = "gputop-run-"  # starts the name of the subfolder of a `gputop run`
RUN_FILE = "command"  # in that subfolder


class RunCommand(NamedTuple):
    """The command that a `gputop run` started, as it is saved in that run's subfolder."""

    pid: int
    started_s: float
    command: str  # masked
    ancestors: tuple[int, ...]
    pid_space: str  # where the pids are valid: see `pid_space`


def pid_namespace() -> int:
    """Return the number of gputop's pid namespace, or that of the host's if it cannot be read."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return HOST_PID_NAMESPACE


def pid_space() -> str:
    """Return an id of this boot and pid namespace, which together say where a pid is valid.

    Several containers or hosts may write their jobs' reports to one shared folder, and this id tells them apart.
    """
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{pid_namespace()}"
    return f"{os.uname().nodename}/{pid_namespace()}"


def default_feed_folder() -> Path:
    """Return the default folder to which gputop's probes inside jobs write their reports.

    It is in /tmp, because TMPDIR and XDG_RUNTIME_DIR differ between Slurm steps.
    """
    container = "" if pid_namespace() == HOST_PID_NAMESPACE else f"-{pid_namespace()}"
    return Path(f"/tmp/gputop-{os.getuid()}{container}")


def feed_folder() -> Path:
    """Return the folder to which gputop's probes inside jobs write their reports: GPUTOP_FEED, or else the default.

    Inside a `gputop run`, GPUTOP_FEED names that run's own subfolder, so its parent is returned.
    """
    folder = Path(os.environ.get("GPUTOP_FEED") or default_feed_folder())
    return folder.parent if folder.name.startswith(RUN_PREFIX) else folder


def is_private(folder: Path) -> bool:
    """Return whether the path is a real folder that this user owns, and that no other user can access."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not is_open_to_others


def make_feed_folder() -> Path:
    """Create the folder to which gputop's probes inside jobs write their reports, if need be, and return it.

    Raise a GputopError unless it is private to this user.
    """
    folder = feed_folder().absolute()
    _make_folder(folder, exist_ok=True)
    if not is_private(folder):
        raise GputopError("no-feed", f"{folder} is not a folder that is yours alone. GPUTOP_FEED names another.")
    return folder


def make_run_folder() -> Path:
    """Create and return a new subfolder, for the reports from the processes of one `gputop run`."""
    folder = make_feed_folder() / f"{RUN_PREFIX}{os.urandom(6).hex()}"
    _make_folder(folder, exist_ok=False)
    return folder


def _make_folder(folder: Path, exist_ok: bool) -> None:
    """Create a folder that only this user can access, or raise a GputopError."""
    try:
        folder.mkdir(0o700, exist_ok=exist_ok)
    except OSError as error:
        raise GputopError("no-feed", f"Cannot make {folder}: {error.strerror}. GPUTOP_FEED names another.") from None


def write_run(folder: Path, run: RunCommand) -> None:
    """Save the command that a `gputop run` started in that run's subfolder. A failure to write is ignored."""
    with contextlib.suppress(OSError):
        (folder / RUN_FILE).write_text(json.dumps(run._asdict()))


def read_run(folder: Path) -> RunCommand | None:
    """Return the command saved in the subfolder of a `gputop run`, or None if the file is missing or damaged."""
    from gputop.recording.snapshot.decoder import parse, record_of  # late, as it is seldom needed

    try:
        run: RunCommand = record_of(RunCommand, parse((folder / RUN_FILE).read_bytes()))
    except (OSError, ValueError):
        return None
    return run


def read_feed(folder: Path) -> list[Probe]:
    """Return the reports that gputop's probes inside jobs have written to a folder, in order of pid.

    Some may be from processes that have ended. A folder that is not private to this user gives none.
    """
    reports = map(read_report, folder.glob("*.json")) if is_private(folder) else ()
    return sorted(filter(None, reports), key=lambda probe: probe.facts.pid)


def read_report(path: Path) -> Probe | None:
    """Return the report that gputop's probe inside a job wrote to a file, or None if it is not a valid report."""
    from gputop.recording.snapshot.decoder import parse, record_of

    try:
        with path.open("rb") as file:
            report = parse(file.read(MAX_REPORT_BYTES))
        if report["schema"] == SCHEMA:
            return Probe(record_of(ProbeFacts, report["facts"]), record_of(ProbeCounts, report["counts"]))
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None
