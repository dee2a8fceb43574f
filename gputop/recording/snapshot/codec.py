"""Samples as JSON lines. docs/snapshots.md describes the format.

A line holds only the parts that changed since the line before. Each minute opens with a line that holds them all.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gputop import __version__
from gputop.samples import (
    Health,
    HostLoad,
    Origin,
    Placement,
    ProbeCounts,
    ProbeFacts,
    Process,
    Reading,
    Sample,
    ServerCounts,
    ServerFacts,
    Usage,
)

SCHEMA = "gputop.snapshot/1"
FLEET_SCHEMA = "gputop.fleet/1"  # its own name, so that a reader of one host refuses it
MINUTE_S = 60
FULL_LINE = b'{"full":true,"t":'
ROWS: dict[str, Any] = {
    "readings": Reading,
    "health": Health,
    "usage": Usage,
    "placements": Placement,
    "load": HostLoad,
}
_CRC = b',"crc":'

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def line_of(record: dict[str, Any]) -> bytes:
    """With a CRC of its own, as gzip's tells that a minute is damaged but not where, and a cut minute has none."""
    text = _dumps(record)[:-1].encode()
    return b"%s%s%d}\n" % (text, _CRC, zlib.crc32(text))


def is_intact(line: bytes) -> bool:
    text, _, crc = line.rpartition(_CRC)
    return crc == b"%d}\n" % zlib.crc32(text)


def header_line(origin: Origin) -> bytes:
    columns = {part: kind._fields for part, kind in ROWS.items()}
    versions = {"schema": FLEET_SCHEMA if origin.fleet else SCHEMA, "gputop": __version__}
    return line_of({**versions, "simulated": origin.simulated, **_object(origin), "columns": columns})


class Tally:
    """What the trailer says of the lines before it."""

    def __init__(self, header: bytes) -> None:
        self.samples, self._bytes, self._digest = 0, len(header), hashlib.sha256(header)

    def add(self, lines: bytes, samples: int = 1) -> None:
        self.samples += samples
        self._bytes += len(lines)
        self._digest.update(lines)

    def totals(self) -> dict[str, Any]:
        return {"samples": self.samples, "bytes": self._bytes, "sha256": self._digest.hexdigest()}

    def trailer_line(self) -> bytes:
        return line_of({"end": True, **self.totals()})


def _object(record: Any) -> dict[str, Any]:
    defaults = record._field_defaults
    return {
        name: value for name, value in zip(record._fields, record) if name not in defaults or value != defaults[name]
    }


def _row(record: Sequence[Any] | None) -> Sequence[Any] | None:
    """Without the unknowns at its end."""
    if record is None:
        return None
    end = len(record)
    while end and record[end - 1] is None:
        end -= 1
    return record[:end]


def _objects(records: Iterable[Any]) -> list[dict[str, Any]]:
    return list(map(_object, records))


def _rows(records: Iterable[Any]) -> list[Any]:
    return list(map(_row, records))


_PARTS: dict[str, tuple[Callable[[Sample], Any], Callable[[Any], Any]]] = {
    "host": (lambda sample: sample.host, _object),
    "devices": (lambda sample: [gpu.device for gpu in sample.gpus], _objects),
    "status": (lambda sample: [gpu.status for gpu in sample.gpus], list),
    "health": (lambda sample: [gpu.health for gpu in sample.gpus], _rows),
    "mig": (lambda sample: [gpu.mig for gpu in sample.gpus], lambda gpus: list(map(_objects, gpus))),
    "readings": (lambda sample: [gpu.reading for gpu in sample.gpus], _rows),
    "usage": (lambda sample: sample.usage, _rows),
    "placements": (lambda sample: sample.placements, _rows),
    "load": (lambda sample: sample.load, _row),
    "probe_facts": (lambda sample: [probe.facts for probe in sample.probes], _objects),
    "probe_counts": (lambda sample: [probe.counts for probe in sample.probes], _objects),
    "server_facts": (lambda sample: [server.facts for server in sample.servers], _objects),
    "server_counts": (lambda sample: [server.counts for server in sample.servers], _objects),
}
OPTIONAL_PARTS = {  # a full line without them has no probes, or no servers
    "probe_facts": ProbeFacts,
    "probe_counts": ProbeCounts,
    "server_facts": ServerFacts,
    "server_counts": ServerCounts,
}


class Encoder:
    """Cuts the session into minutes: a line that starts with FULL_LINE opens one."""

    def __init__(self, header: bytes) -> None:
        self._header_crc = zlib.crc32(header)  # tells a reader that seeks in joined files whose minute this is
        self._parts: dict[str, Any] = {}
        self._processes: tuple[Process, ...] = ()
        self._minute_ends_s = 0.0

    def encode(self, sample: Sample) -> bytes:
        return line_of(self.changes(sample))

    def changes(self, sample: Sample) -> dict[str, Any]:
        line: dict[str, Any] = {"t": sample.time_s}
        if sample.time_s >= self._minute_ends_s:
            self._parts, self._processes, self._minute_ends_s = {}, (), sample.time_s + MINUTE_S
            self._parts |= {name: [] for name in OPTIONAL_PARTS}
            line = {"full": True, **line, "header": self._header_crc}
        for name, (part_of, encoded) in _PARTS.items():
            if (part := part_of(sample)) != self._parts.get(name):
                self._parts[name], line[name] = part, encoded(part)
        if sample.processes != self._processes:
            known, self._processes = set(self._processes), sample.processes
            line["processes"] = _objects(process for process in sample.processes if process not in known)
        if sample.events:
            line["events"] = _objects(sample.events)
        return line
