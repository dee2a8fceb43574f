"""JSON lines as samples. Files come from other people: each value is held to its field's type and range."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import repeat
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from gputop import __version__
from gputop.commandline import PRECISIONS
from gputop.plausible import range_of
from gputop.privacy.redact import printable
from gputop.recording.snapshot.codec import OPTIONAL_PARTS, ROWS
from gputop.samples import Device, Event, Gpu, Host, MigInstance, Origin, Probe, Process, Sample, Server, Status

MAX_GPUS = 256  # a session keeps a history for each index that it sees
MAX_ITEMS = 4096  # in any one list: processes, placements, events, a process's workers
MAX_NESTED_RECORDS = 64  # in a field of another record
MAX_VALUES = 250_000  # in a line, counted before it is parsed, as each takes some 100 bytes in memory
MAX_TIME_S = 2**36
_MAX_NUMBER = 2**64
_RANGES = {
    "index": (0, MAX_GPUS - 1),
    "gpu": (0, MAX_GPUS - 1),
    "pid": (-_MAX_NUMBER, _MAX_NUMBER),  # see Process.name
    "utc_offset_s": (-86_399, 86_399),
    "started_s": (-MAX_TIME_S, MAX_TIME_S),
    "slurm_ends_s": (0, MAX_TIME_S),
    **dict.fromkeys(("cpu_pct", "workers_cpu_pct", "compiler_cpu_pct"), (-_MAX_NUMBER, _MAX_NUMBER)),  # of one core
}
# For a word from a later version: what claims the least.
_IF_NEWER = {"kind": "compute", "attribution": "candidate", "status": "stale"}
_STATUSES = get_args(Status)
_PER_GPU = ("devices", "readings", "health", "status", "mig")


def limits(name: str) -> tuple[float, float]:
    low, high = _RANGES.get(name) or range_of(name)
    return low, min(high, _MAX_NUMBER)


def parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"a line holds over {MAX_VALUES:,} values")
    try:
        line = json.loads(text.decode())
    except RecursionError:
        raise ValueError("a line is nested too deeply") from None
    if type(line) is not dict:
        raise ValueError("a line is not a JSON object")
    return line


def _listed(name: str, value: Any, most: int = MAX_ITEMS) -> list[Any]:
    if type(value) is not list or len(value) > most:
        raise ValueError(f"{name} is not a list of at most {most:,}")
    return value


class _Field(NamedTuple):
    """Numbers are nearly all of a file, so they are checked in line. `other` takes whatever else comes."""

    at: int
    numbers: tuple[type, ...]
    low: float
    high: float
    other: Callable[[Any], Any]


_IGNORED = _Field(-1, (), 0, 0, lambda _: None)


def _field(at: int, name: str, hint: Any) -> _Field:
    options, (low, high) = get_args(hint) or (hint,), limits(name)

    def scalar(value: Any) -> Any:
        if type(value) not in (str, bool) or type(value) not in options:
            raise ValueError(f"{name} cannot be {value!r:.40}")
        return printable(value) if type(value) is str else value

    def word(value: Any) -> Any:
        return value if value in options else _IF_NEWER[name] if type(value) is str else scalar(value)

    def integers(values: Any) -> tuple[int, ...]:
        for value in _listed(name, values):
            if type(value) is not int or not low <= value <= high:
                raise ValueError(f"{name} cannot hold {value!r:.40}")
        return tuple(values)

    def records(entries: Any) -> tuple[Any, ...]:
        return tuple(_nested_record(options[0], entry) for entry in _listed(name, entries, MAX_NESTED_RECORDS))

    if get_origin(hint) is tuple and options[0] is not int:
        return _Field(at, (), low, high, records)
    if get_origin(hint) in (Literal, tuple):
        return _Field(at, (), low, high, word if get_origin(hint) is Literal else integers)
    return _Field(at, (float, int) if float in options else (int,) if int in options else (), low, high, scalar)


@cache
def _fields(kind: Any) -> dict[str, _Field]:
    return {name: _field(at, name, hint) for at, (name, hint) in enumerate(get_type_hints(kind).items())}


def _reader(kind: Any, names: Iterable[str]) -> Callable[[Iterable[Any]], Any]:
    """A function from the values of those names to a record. Names that this version does not know are ignored."""
    fields: list[tuple[Any, ...]] = [tuple(_fields(kind).get(name, _IGNORED)) for name in names]
    blank = [*map(kind._field_defaults.get, kind._fields), None]  # the last place takes what is ignored
    required = len(kind._fields) - len(kind._field_defaults)

    def read(values: Iterable[Any]) -> Any:
        record = blank.copy()
        for value, (at, numbers, low, high, other) in zip(values, fields):
            if type(value) in numbers and low <= value <= high:
                record[at] = value
            elif value is not None:
                record[at] = other(value)
        if required and None in record[:required]:
            raise ValueError(f"{kind._fields[record.index(None)]} is missing")
        del record[-1]
        return tuple.__new__(kind, record)

    return read


def record_of(kind: Any, entry: Any) -> Any:
    if type(entry) is not dict:
        raise ValueError(f"{entry!r:.40} is not an object")
    return _reader(kind, entry)(entry.values())


def _nested_record(kind: Any, entry: Any) -> Any:
    """Read a record that is a field of another. A snapshot has it as a row, and a probe's report as an object."""
    return _reader(kind, kind._fields)(entry) if type(entry) is list else record_of(kind, entry)


def _same(records: Iterable[Any], before: Sequence[Any]) -> list[Any]:
    """The objects of before where they are equal: consumers can then tell by identity that nothing changed."""
    kept = {record: record for record in before}
    return [kept.get(record, record) for record in records]


class Decoder:
    def __init__(self, header: dict[str, Any]) -> None:
        origin: Origin = record_of(Origin, {"recorded_by": header.get("gputop"), **header})
        if origin.recorded_by == __version__:
            origin = origin._replace(recorded_by=None)
        self.origin = origin if origin.precision in PRECISIONS else origin._replace(precision=None)
        columns = {part: _listed("columns", header["columns"][part]) for part in ROWS}
        self._rows = {part: _reader(kind, columns[part]) for part, kind in ROWS.items()}
        self._parts: dict[str, Any] = {}
        self._processes: dict[int, Process] = {}
        self._optional: dict[str, list[Any]] = {name: [] for name in OPTIONAL_PARTS}

    def decode(self, line: dict[str, Any]) -> Sample:
        parts, time_s = self._parts, line["t"]
        if type(time_s) not in (float, int) or not 0 <= time_s < MAX_TIME_S:
            raise ValueError(f"{time_s!r:.40} is not a time")
        for name, value in line.items():
            if name in ROWS or name in _PER_GPU or name == "host":
                parts[name] = self._part(name, value)
        if "processes" in line or "usage" in line or "placements" in line:
            self._follow_processes(line.get("processes", []))
        if len({len(parts[name]) for name in _PER_GPU}) > 1:
            raise ValueError("its parts differ in their number of GPUs")
        if "status" in line or "readings" in line:
            parts["known_status"] = [
                status if status in _STATUSES else "ok" if reading else "stale"
                for status, reading in zip(parts["status"], parts["readings"])
            ]
        gpus = zip(parts["devices"], parts["readings"], parts["health"], parts["known_status"], parts["mig"])
        return Sample(
            time_s,
            parts["host"],
            tuple(map(tuple.__new__, repeat(Gpu), gpus)),
            parts["processes"],
            parts["usage"],
            parts["placements"],
            parts["load"],
            tuple(record_of(Event, entry) for entry in _listed("events", line["events"])) if "events" in line else (),
            *self._follow_optional(line),
        )

    def _follow_optional(self, line: dict[str, Any]) -> tuple[tuple[Probe, ...], tuple[Server, ...]]:
        for name, kind in OPTIONAL_PARTS.items():
            if name in line or "full" in line:
                self._optional[name] = [record_of(kind, entry) for entry in _listed(name, line.get(name, []))]
        facts, counts, server_facts, server_counts = self._optional.values()
        if len(facts) != len(counts):
            raise ValueError("its parts differ in their number of probes")
        if not len(server_facts) == len(server_counts) <= MAX_GPUS:
            raise ValueError("its parts differ in their number of servers, or have too many")
        return tuple(map(Probe, facts, counts)), tuple(map(Server, server_facts, server_counts))

    def _follow_processes(self, entries: Any) -> None:
        parts, known = self._parts, self._processes
        if entries:
            given = (record_of(Process, entry) for entry in _listed("processes", entries))
            known = known | {process.pid: process for process in _same(given, parts.get("processes", ()))}
        self._processes = {usage.pid: known[usage.pid] for usage in parts["usage"]}
        parts["processes"] = tuple(self._processes.values())

    def _part(self, name: str, value: Any) -> Any:
        before = self._parts.get(name, ())
        if name == "host":
            return _same([record_of(Host, value)], [before])[0]
        if name == "load":
            return self._rows[name](_listed(name, value))
        entries = _listed(name, value, MAX_GPUS if name in _PER_GPU else MAX_ITEMS)
        if name == "devices":
            devices = _same((record_of(Device, entry) for entry in entries), before)
            if len({device.index for device in devices}) < len(devices):
                raise ValueError("two GPUs have the same index")
            return devices
        if name == "status":
            if not all(type(status) is str for status in entries):
                raise ValueError(f"status cannot be {entries!r:.40}")
            return entries
        if name == "mig":
            return [tuple(record_of(MigInstance, entry) for entry in _listed(name, each, MAX_GPUS)) for each in entries]
        read = self._rows[name]
        rows = [
            read(row) if type(row) is list else None if row is None and name == "readings" else _listed(name, row)
            for row in entries
        ]
        return tuple(_same(rows, before) if name == "health" else rows)
