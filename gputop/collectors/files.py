"""Open a snapshot, a log or a bundled demo, telling them apart by content."""

import json
import os
from pathlib import Path

from gputop.bundled import bundled
from gputop.errors import GputopError
from gputop.recording.recording import LogHints, Recording
from gputop.recording.snapshot.reader import Snapshot, snapshot_header
from gputop.recording.source import Source


def open_recording(path: Path, hints: LogHints | None = None) -> Recording:
    """Open a file as a snapshot if it has a snapshot's header, and otherwise as a log. `-` is standard input.

    A folder stands for the W&B run in it.
    """
    if os.path.isdir(path) and str(path) != "-":
        from gputop.collectors.logs.wandb_file import run_file_in

        path = run_file_in(path)
    source = Source(path)
    if b'"schema"' in source.first_bytes():
        try:
            if (header := snapshot_header(source.whole_file())) is not None:
                return Snapshot(source.whole_file(), header)
        except GputopError as error:  # its message may name the temporary copy of a pipe
            raise GputopError(error.code, str(error).replace(str(source.whole_file()), source.name)) from None
    from gputop.collectors.logs.detect import open_log

    return open_log(source, hints or LogHints())


def demo_path(name: str) -> Path:
    """Return the file of the bundled demo with this name, or of the first demo if `name` is empty."""
    demos = {entry["name"]: entry for entry in json.loads((bundled("snapshots") / "manifest.json").read_bytes())}
    if name and name not in demos:
        raise GputopError("unknown-demo", f"There is no demo called {name!r}. There are: {', '.join(demos)}.")
    return bundled("snapshots") / str(demos[name or next(iter(demos))]["file"])
