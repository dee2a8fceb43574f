"""Encode samples as JSON lines. docs/reference/snapshots.md describes the format.

A line holds only the parts of a sample that changed since the line before. Each minute opens with a full line.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gputop import __version__
from gputop.advisor.evidence import EVIDENCE_KINDS
from gputop.samples import Health, HostLoad, Origin, Placement, Process, Reading, Sample, Usage

SCHEMA = "gputop.snapshot/1"
FLEET_SCHEMA = "gputop.fleet/1"  # a name of its own, so that a reader of one host refuses it
MINUTE_S = 60
FULL_LINE = b'{"full":true,"t":'  # how the first line of a minute starts
ROWS: dict[str, Any] = {  # the parts that are stored as arrays; the header names their columns
    "readings": Reading,
    "health": Health,
    "usage": Usage,
    "placements": Placement,
    "load": HostLoad,
}
# The parts that hold evidence, each with its record type. A full line leaves out those that are empty.
OPTIONAL_PARTS = {name: part_type for kind in EVIDENCE_KINDS for name, part_type in kind.snapshot_parts.items()}
_CRC_KEY = b',"crc":'

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def line_of(record: dict[str, Any]) -> bytes:
    """Return the record as a line of JSON whose last key is a CRC of the text before it.

    gzip's own CRC tells that a minute is damaged but not where, and a minute that was cut short has none.
    """
    text = _dumps(record)[:-1].encode()  # without the closing brace
    return b"%s%s%d}\n" % (text, _CRC_KEY, zlib.crc32(text))


def is_intact(line: bytes) -> bool:
    """Return whether a line that `line_of` wrote still matches its CRC."""
    text, _, crc = line.rpartition(_CRC_KEY)
    return crc == b"%d}\n" % zlib.crc32(text)


def header_line(origin: Origin) -> bytes:
    """Return a snapshot's first line: the versions, how it was recorded, and the column names of each kind of row."""
    columns = {part: record_type._fields for part, record_type in ROWS.items()}
    versions = {"schema": FLEET_SCHEMA if origin.fleet else SCHEMA, "gputop": __version__}
    return line_of({**versions, "simulated": origin.simulated, **_as_object(origin), "columns": columns})


class Tally:
    """The sample count, size and SHA-256 of a snapshot's lines so far, which go into its last line."""

    def __init__(self, header: bytes) -> None:
        self.samples = 0
        self._size_bytes, self._digest = len(header), hashlib.sha256(header)

    def add(self, lines: bytes, samples: int = 1) -> None:
        """Count `lines`, which hold that many samples."""
        self.samples += samples
        self._size_bytes += len(lines)
        self._digest.update(lines)

    def totals(self) -> dict[str, Any]:
        return {"samples": self.samples, "bytes": self._size_bytes, "sha256": self._digest.hexdigest()}

    def trailer_line(self) -> bytes:
        """Return the snapshot's last line, which marks it as complete and holds the totals."""
        return line_of({"end": True, **self.totals()})


def _as_object(record: Any) -> dict[str, Any]:
    """Return a NamedTuple as a dict, without the fields that have their default value."""
    defaults = record._field_defaults
    return {
        name: value for name, value in zip(record._fields, record) if name not in defaults or value != defaults[name]
    }


def _as_row(record: Sequence[Any] | None) -> Sequence[Any] | None:
    """Return the record's values without the Nones at its end."""
    if record is None:
        return None
    end = len(record)
    while end and record[end - 1] is None:
        end -= 1
    return record[:end]


def _as_objects(records: Iterable[Any]) -> list[dict[str, Any]]:
    return list(map(_as_object, records))


def _as_rows(records: Iterable[Any]) -> list[Any]:
    return list(map(_as_row, records))


class _Part(NamedTuple):
    """One key of a sample's line: how to take its value from the sample, and how to turn that into JSON."""

    value_in: Callable[[Sample], Any]
    to_json: Callable[[Any], Any]


_PARTS = {
    "host": _Part(lambda sample: sample.host, _as_object),
    "devices": _Part(lambda sample: [gpu.device for gpu in sample.gpus], _as_objects),
    "status": _Part(lambda sample: [gpu.status for gpu in sample.gpus], list),
    "health": _Part(lambda sample: [gpu.health for gpu in sample.gpus], _as_rows),
    "mig": _Part(lambda sample: [gpu.mig for gpu in sample.gpus], lambda gpus: list(map(_as_objects, gpus))),
    "readings": _Part(lambda sample: [gpu.reading for gpu in sample.gpus], _as_rows),
    "usage": _Part(lambda sample: sample.usage, _as_rows),
    "placements": _Part(lambda sample: sample.placements, _as_rows),
    "load": _Part(lambda sample: sample.load, _as_row),
}


class Encoder:
    """Turns one host's samples into JSON lines that hold only what changed.

    Once a minute it writes a line with everything, at which a reader can start.
    """

    def __init__(self, header: bytes) -> None:
        self._header_crc = zlib.crc32(header)  # in concatenated files, it shows which snapshot a line is from
        self._last_written: dict[str, Any] = {}  # by part
        self._last_evidence: dict[str, Any] = {}  # by field of Sample
        self._last_processes: tuple[Process, ...] = ()
        self._minute_ends_s = 0.0

    def encode(self, sample: Sample) -> bytes:
        return line_of(self.changes(sample))

    def changes(self, sample: Sample) -> dict[str, Any]:
        """Return the sample's JSON line as a dict: its time, and the parts that changed since the last line.

        Once a minute all parts are written and the line is marked "full", so that a reader can start there.
        """
        line: dict[str, Any] = {"t": sample.time_s}
        if sample.time_s >= self._minute_ends_s:
            self._last_written, self._last_evidence, self._last_processes = {}, {}, ()
            self._minute_ends_s = sample.time_s + MINUTE_S
            line = {"full": True, **line, "header": self._header_crc}
        for name, (value_in, to_json) in _PARTS.items():
            if (value := value_in(sample)) != self._last_written.get(name):
                self._last_written[name], line[name] = value, to_json(value)
        self._add_changed_evidence(sample, line)
        if sample.processes != self._last_processes:
            written, self._last_processes = set(self._last_processes), sample.processes
            line["processes"] = _as_objects(process for process in sample.processes if process not in written)
        if sample.events:
            line["events"] = _as_objects(sample.events)
        return line

    def _add_changed_evidence(self, sample: Sample, line: dict[str, Any]) -> None:
        """Add to `line` the parts of the sample's optional data that changed since they were last written.

        This "evidence" is what comes from beyond the driver, such as a job's step timings or an inference server's
        metrics.
        """
        for kind in EVIDENCE_KINDS:
            evidence = getattr(sample, kind.field)
            if evidence == self._last_evidence.get(kind.field, ()):  # the usual case is none at all
                continue
            self._last_evidence[kind.field] = evidence
            for name, records in zip(kind.snapshot_parts, kind.split(evidence)):
                if records != self._last_written.get(name, ()):
                    self._last_written[name], line[name] = records, _as_objects(records)
