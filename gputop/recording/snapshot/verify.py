"""Whether a snapshot is whole: against its trailer, and against a manifest.json beside it."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.recording.snapshot.reader import Flaw, Pass, Snapshot, snapshot_header
from gputop.recording.source import Source
from gputop.samples import Host, Origin, Process, Sample
from gputop.units import natural_order

MAX_MANIFEST_BYTES = 2**20
_WORST_FIRST = ("damaged", "changed", "joined", "unfinished")


class Verdict(NamedTuple):
    flaws: list[Flaw]
    size_bytes: int
    sha256: str  # of the file as it lies on disk
    matches_manifest: bool | None
    origin: Origin
    host: Host
    commits: dict[str, str]  # by job
    samples: int
    began_s: float | None
    ended_s: float | None
    hosts: list[str]

    @property
    def status(self) -> str:
        return min((flaw.kind for flaw in self.flaws), key=_WORST_FIRST.index, default="ok")


def verify(path: Path, show_share: Callable[[float], None]) -> Verdict:
    source = Source(path)
    header = snapshot_header(file := source.whole_file())
    if header is None:
        problem = "is not a snapshot, or its first line is damaged. A log has no checksum."
        raise GputopError("bad-file", f"{source.name} {problem}")
    origin, reading = Snapshot(file, header).origin, Pass(file, header)
    first: Sample | None = None
    processes: tuple[Process, ...] = ()
    commits, samples, names = {}, 0, set()
    for sample in reading.samples():
        first, samples = first or sample, samples + 1
        names.add(sample.host.name)
        show_share(reading.share)
        if sample.processes != processes:
            processes = sample.processes
            commits.update({process.job: process.git_commit for process in processes if process.git_commit})
    size_bytes, sha256 = _size_and_digest(file)
    listed, flaws, last = _manifest_entry(path), reading.flaws, reading.last
    found = {"size": ("bytes", size_bytes), "checksum": ("sha256", sha256)}
    if wrong := [name for name, (key, value) in found.items() if listed and listed.get(key, value) != value]:
        flaws.append(Flaw("changed", f"The file does not have the {' and '.join(wrong)} that manifest.json gives."))
    host, times = last.host if last else Host(), (first.time_s if first else None, last.time_s if last else None)
    if len(hosts := sorted(filter(None, names), key=natural_order)) > 1 and origin.fleet:
        host = Host(utc_offset_s=host.utc_offset_s)
    matches = not wrong if listed else None
    return Verdict(flaws, size_bytes, sha256, matches, origin, host, commits, samples, *times, hosts)


def _size_and_digest(path: Path) -> tuple[int, str]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
        return file.tell(), digest.hexdigest()


def _manifest_entry(path: Path) -> dict[str, Any] | None:
    """Many programs write a manifest.json, so one of another shape is not an error."""
    manifest = path.with_name("manifest.json")
    try:
        if not manifest.is_file() or manifest.stat().st_size > MAX_MANIFEST_BYTES:
            return None
        entries = json.loads(manifest.read_bytes())
        return next((entry for entry in entries if entry["file"] == path.name and "sha256" in entry), None)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
