"""Check that a snapshot is whole: against its trailer, and against a manifest.json beside it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.recording.snapshot.reader import Flaw, Snapshot, SnapshotPass, snapshot_header
from gputop.recording.source import Source
from gputop.samples import Host, Origin, Process, Sample
from gputop.units import natural_order

MAX_MANIFEST_BYTES = 2**20
READ_BYTES = 2**20
_WORST_FIRST = ("damaged", "changed", "joined", "unfinished")


class Verdict(NamedTuple):
    """The result of verifying one snapshot: its flaws, its checksum, and where and when it was recorded."""

    flaws: list[Flaw]
    size_bytes: int
    sha256: str  # of the file as it lies on disk
    matches_manifest: bool | None  # None if no manifest lists it
    origin: Origin
    host: Host
    commits: dict[str, str]  # by job
    samples: int
    began_s: float | None
    ended_s: float | None
    hosts: list[str]

    @property
    def status(self) -> str:
        """The kind of the worst flaw, or "ok"."""
        return min((flaw.kind for flaw in self.flaws), key=_WORST_FIRST.index, default="ok")


@dataclass
class _Contents:
    """A summary of the samples read so far."""

    samples: int = 0
    began_s: float | None = None
    host_names: set[str] = field(default_factory=set)
    commits: dict[str, str] = field(default_factory=dict)  # by job
    _processes: tuple[Process, ...] = ()

    def add(self, sample: Sample) -> None:
        """Count the sample, and note its host and the git commits of its jobs."""
        self.samples += 1
        if self.began_s is None:
            self.began_s = sample.time_s
        if sample.host.name:
            self.host_names.add(sample.host.name)
        if sample.processes != self._processes:
            self._processes = sample.processes
            self.commits |= {process.job: process.git_commit for process in sample.processes if process.git_commit}


def verify(path: Path, show_share: Callable[[float], None]) -> Verdict:
    """Decode every sample of a snapshot and check its totals. `show_share` is told the progress, from 0 to 1."""
    source = Source(path)
    file = source.whole_file()
    header = snapshot_header(file)
    if header is None:
        problem = "is not a snapshot, or its first line is damaged. A log has no checksum."
        raise GputopError("bad-file", f"{source.name} {problem}")
    origin, file_pass, contents = Snapshot(file, header).origin, SnapshotPass(file, header), _Contents()
    for sample in file_pass.samples():
        contents.add(sample)
        show_share(file_pass.share)
    size_bytes, sha256 = _size_and_sha256(file)
    manifest_entry = _manifest_entry(path)
    manifest_flaws = _manifest_flaws(manifest_entry, size_bytes, sha256) if manifest_entry else []
    host = file_pass.last.host if file_pass.last else Host()
    if origin.fleet and len(contents.host_names) > 1:  # no one host stands for the file
        host = Host(utc_offset_s=host.utc_offset_s)
    return Verdict(
        flaws=file_pass.flaws + manifest_flaws,
        size_bytes=size_bytes,
        sha256=sha256,
        matches_manifest=not manifest_flaws if manifest_entry else None,
        origin=origin,
        host=host,
        commits=contents.commits,
        samples=contents.samples,
        began_s=contents.began_s,
        ended_s=file_pass.last.time_s if file_pass.last else None,
        hosts=sorted(contents.host_names, key=natural_order),
    )


def _size_and_sha256(path: Path) -> tuple[int, str]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(READ_BYTES):
            digest.update(piece)
        return file.tell(), digest.hexdigest()


def _manifest_entry(path: Path) -> dict[str, Any] | None:
    """Return the file's entry in the manifest.json beside it, if there is one.

    Many programs write a manifest.json, so one of another shape is not an error.
    """
    manifest = path.with_name("manifest.json")
    try:
        if not manifest.is_file() or manifest.stat().st_size > MAX_MANIFEST_BYTES:
            return None
        entries = json.loads(manifest.read_bytes())
        return next((entry for entry in entries if entry["file"] == path.name and "sha256" in entry), None)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _manifest_flaws(entry: dict[str, Any], size_bytes: int, sha256: str) -> list[Flaw]:
    """Return a flaw if the file's size or checksum differs from its entry in the manifest, or else none."""
    wrong = []
    if entry.get("bytes", size_bytes) != size_bytes:
        wrong.append("size")
    if entry["sha256"] != sha256:
        wrong.append("checksum")
    if not wrong:
        return []
    return [Flaw("changed", f"The file does not have the {' and '.join(wrong)} that manifest.json gives.")]
