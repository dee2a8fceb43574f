"""Open a snapshot, a log or a bundled demo, telling them apart by content."""

import json
from pathlib import Path

from gputop.bundled import bundled
from gputop.errors import GputopError
from gputop.snapshot.importers.nvidia_smi_csv import CsvLog
from gputop.snapshot.reader import Snapshot, snapshot_header
from gputop.snapshot.recording import LogHints, Recording


def open_recording(path: Path, hints: LogHints | None = None) -> Recording:
    header = snapshot_header(path)
    return CsvLog(path, hints or LogHints()) if header is None else Snapshot(path, header)


def demo_path(name: str) -> Path:
    """The first demo, if `name` is empty."""
    demos = {entry["name"]: entry for entry in json.loads((bundled("snapshots") / "manifest.json").read_bytes())}
    if name and name not in demos:
        raise GputopError("unknown-demo", f"There is no demo called {name!r}. There are: {', '.join(demos)}.")
    return bundled("snapshots") / str(demos[name or next(iter(demos))]["file"])
