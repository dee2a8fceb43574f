"""Samples to and from JSON lines. docs/snapshots.md describes the format.

A line holds only the parts that changed since the line before. Each minute opens with a line that holds them all.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from gputop import __version__
from gputop.plausible import plausible
from gputop.redact import printable
from gputop.samples import (
    Device,
    Event,
    Gpu,
    Health,
    Host,
    HostLoad,
    MigInstance,
    Origin,
    Placement,
    Process,
    Reading,
    Sample,
    Usage,
)

SCHEMA = "gputop.snapshot/1"
FULL_LINE = b'{"full":true,"t":'
TRAILER_LINE = b'{"end":true,'
_ROWS: dict[str, Any] = {
    "readings": Reading,
    "health": Health,
    "usage": Usage,
    "placements": Placement,
    "load": HostLoad,
}

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def line_of(record: dict[str, Any]) -> bytes:
    return _dumps(record).encode() + b"\n"


def header_line(origin: Origin) -> bytes:
    columns = {part: kind._fields for part, kind in _ROWS.items()}
    return line_of(
        {"schema": SCHEMA, "gputop": __version__, "simulated": origin.simulated, **_object(origin), "columns": columns}
    )


def trailer_line(samples: int, sha256: str) -> bytes:
    return line_of({"end": True, "samples": samples, "sha256": sha256})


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
}


class Encoder:
    """For one minute's lines: the first is full."""

    def __init__(self) -> None:
        self._parts: dict[str, Any] = {}
        self._processes: tuple[Process, ...] = ()

    def encode(self, sample: Sample) -> bytes:
        line: dict[str, Any] = {"t": sample.time_s} if self._parts else {"full": True, "t": sample.time_s}
        for name, (part_of, encoded) in _PARTS.items():
            if (part := part_of(sample)) != self._parts.get(name):
                self._parts[name], line[name] = part, encoded(part)
        if sample.processes != self._processes:
            known, self._processes = set(self._processes), sample.processes
            line["processes"] = _objects(process for process in sample.processes if process not in known)
        if sample.events:
            line["events"] = _objects(sample.events)
        return line_of(line)


def _checker(name: str, hint: Any) -> Callable[[Any], Any]:
    """Files come from other people, so each value is held to its field's type and range, and text is made safe."""
    options = get_args(hint) or (hint,)
    if get_origin(hint) is Literal:
        return lambda value: options[options.index(value)]
    if get_origin(hint) is tuple:
        return lambda values: tuple(bytes(values)) if name.endswith("_pct") else tuple(map(int, values))
    types = {*options, int} if float in options else set(options)
    ranged = not name.endswith(("_s", "cpu_pct"))

    def check(value: Any) -> Any:
        kind = type(value)
        if kind not in types or (ranged and kind in (int, float) and not plausible(name, value)):
            raise ValueError(f"{name} cannot be {value!r:.40}")
        return printable(value) if kind is str else value

    return check


@cache
def _checkers(kind: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: _checker(name, hint) for name, hint in get_type_hints(kind).items()}


def _record(kind: Any, items: Iterable[tuple[str, Any]]) -> Any:
    """Fields that this version does not know are ignored."""
    checkers = _checkers(kind)
    return kind(**{name: checkers[name](value) for name, value in items if value is not None and name in checkers})


class Decoder:
    def __init__(self, header: dict[str, Any]) -> None:
        self.origin: Origin = _record(Origin, header.items())
        self._columns: dict[str, list[str]] = header["columns"]
        self._parts: dict[str, Any] = {}
        self._processes: dict[int, Process] = {}

    def decode(self, text: bytes) -> Sample:
        line, parts = json.loads(text), self._parts
        for name, value in line.items():
            if name in _PARTS:
                parts[name] = self._part(name, value)
        if "processes" in line or "usage" in line:
            known = self._processes | {
                entry["pid"]: _record(Process, entry.items()) for entry in line.get("processes", ())
            }
            self._processes = {usage.pid: known[usage.pid] for usage in parts["usage"]}
            parts["processes"] = tuple(self._processes.values())
        gpus = zip(parts["devices"], parts["readings"], parts["health"], parts["status"], parts["mig"], strict=True)
        if not 0 <= line["t"] < 2**36:
            raise ValueError(f"{line['t']} is not a time")
        return Sample(
            line["t"],
            parts["host"],
            tuple(map(Gpu._make, gpus)),
            parts["processes"],
            parts["usage"],
            parts["placements"],
            parts["load"],
            tuple(_record(Event, entry.items()) for entry in line.get("events", ())),
        )

    def _part(self, name: str, value: Any) -> Any:
        if name == "host":
            return _record(Host, value.items())
        if name == "devices":
            return [_record(Device, entry.items()) for entry in value]
        if name == "status":
            return list(map(_checkers(Gpu)["status"], value))
        if name == "mig":
            return [tuple(_record(MigInstance, entry.items()) for entry in entries) for entries in value]
        kind, columns = _ROWS[name], self._columns[name]
        if name == "load":
            return _record(kind, zip(columns, value))
        return tuple(None if row is None and kind is Reading else _record(kind, zip(columns, row)) for row in value)
