"""Decode JSON lines into samples. Files come from other people, so each value is checked for type and range."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from gputop import __version__
from gputop.advisor.evidence import EVIDENCE_KINDS
from gputop.commandline import PRECISIONS
from gputop.plausible import range_of
from gputop.privacy.redact import printable
from gputop.recording.snapshot.codec import OPTIONAL_PARTS, ROWS
from gputop.samples import Device, Event, Gpu, Host, MigInstance, Origin, Process, Reading, Sample, Status

MAX_GPUS = 256  # a session keeps a history for each index that it sees
MAX_ITEMS = 4096  # in any one list: processes, placements, events, a process's workers
MAX_NESTED_RECORDS = 64  # in a field of another record
MAX_VALUES = 250_000  # in a line, counted before it is parsed, as each takes some 100 bytes in memory
MAX_TIME_S = 2**36
_MAX_NUMBER = 2**64
_RANGES = {  # where the range differs from that in plausible.py
    "index": (0, MAX_GPUS - 1),
    "gpu": (0, MAX_GPUS - 1),
    "pid": (-_MAX_NUMBER, _MAX_NUMBER),  # see Process.name
    "utc_offset_s": (-86_399, 86_399),
    "started_s": (-MAX_TIME_S, MAX_TIME_S),
    "slurm_ends_s": (0, MAX_TIME_S),
    **dict.fromkeys(("cpu_pct", "workers_cpu_pct", "compiler_cpu_pct"), (-_MAX_NUMBER, _MAX_NUMBER)),  # of one core
}
# A later version may write a choice that this one does not know. It is read as the choice that claims the least.
_FALLBACK_CHOICES = {
    "kind": "compute",
    "attribution": "candidate",
    "status": "stale",
    "activity": "framework",
    "refusal": "unreadable",
}
_STATUSES = get_args(Status)
_PER_GPU_PARTS = ("devices", "readings", "health", "status", "mig")
_REQUIRED_PARTS = frozenset({"host", *ROWS, *_PER_GPU_PARTS})


def limits(name: str) -> tuple[float, float]:
    """Return the lowest and highest number that a snapshot may hold in a field of that name."""
    low, high = _RANGES.get(name) or range_of(name)
    return low, min(high, _MAX_NUMBER)


def parse(text: bytes) -> dict[str, Any]:
    """Parse one line as a JSON object. Raise ValueError if it is anything else, or too large to hold in memory."""
    if len(text) > MAX_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"a line holds over {MAX_VALUES:,} values")
    try:
        line = json.loads(text.decode())
    except RecursionError:
        raise ValueError("a line is nested too deeply") from None
    if type(line) is not dict:
        raise ValueError("a line is not a JSON object")
    return line


def _require_list(name: str, value: Any, max_length: int = MAX_ITEMS) -> list[Any]:
    """Return `value` if it is a list of at most `max_length` items, and otherwise raise ValueError."""
    if type(value) is not list or len(value) > max_length:
        raise ValueError(f"{name} is not a list of at most {max_length:,}")
    return value


def _read_text_or_bool(name: str, allowed_types: tuple[Any, ...], value: Any) -> Any:
    """Return a bool, or a string made printable, if the field allows its type. Otherwise raise ValueError."""
    if type(value) not in (str, bool) or type(value) not in allowed_types:
        raise ValueError(f"{name} cannot be {value!r:.40}")
    return printable(value) if type(value) is str else value


def _read_choice(name: str, choices: tuple[str, ...], value: Any) -> Any:
    """Return `value` if it is one of the choices, or the field's fallback if it is a word from a later gputop."""
    if type(value) is not str:
        raise ValueError(f"{name} cannot be {value!r:.40}")
    return value if value in choices else _FALLBACK_CHOICES[name]


def _read_integers(name: str, low: float, high: float, values: Any) -> tuple[int, ...]:
    """Return a list of integers as a tuple. Raise ValueError if any item is not an integer in the range."""
    for value in _require_list(name, values):
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"{name} cannot hold {value!r:.40}")
    return tuple(values)


def _read_nested_records(name: str, record_type: Any, entries: Any) -> tuple[Any, ...]:
    """Return the records in a field of another record.

    A snapshot stores each as a JSON list, whereas the report from gputop's probe inside a job stores it as an object.
    """
    return tuple(
        _record_reader(record_type, record_type._fields)(entry)
        if type(entry) is list
        else record_of(record_type, entry)
        for entry in _require_list(name, entries, MAX_NESTED_RECORDS)
    )


class _FieldCheck(NamedTuple):
    """How to check one field. Numbers make up nearly all of a file, so they are checked without a function call."""

    position: int  # in the record
    number_types: tuple[type, ...]
    low: float
    high: float
    read_other: Callable[[Any], Any]  # converts or refuses any value that is not such a number


_UNKNOWN_FIELD = _FieldCheck(-1, (), 0, 0, lambda _: None)


def _field_check(position: int, name: str, hint: Any) -> _FieldCheck:
    """Return the check for a field with that name and type hint."""
    options, (low, high) = get_args(hint) or (hint,), limits(name)
    number_types: tuple[type, ...] = ()
    if get_origin(hint) is Literal:
        read_other = partial(_read_choice, name, options)
    elif get_origin(options[0]) is Literal:  # a choice or None
        read_other = partial(_read_choice, name, get_args(options[0]))
    elif get_origin(hint) is tuple and options[0] is int:
        read_other = partial(_read_integers, name, low, high)
    elif get_origin(hint) is tuple:
        read_other = partial(_read_nested_records, name, options[0])
    else:
        read_other = partial(_read_text_or_bool, name, options)
        if float in options:
            number_types = (float, int)
        elif int in options:
            number_types = (int,)
    return _FieldCheck(position, number_types, low, high, read_other)


@cache
def _field_checks(record_type: Any) -> dict[str, _FieldCheck]:
    """Return the check for each field of a record type, by the field's name."""
    hints = get_type_hints(record_type).items()
    return {name: _field_check(position, name, hint) for position, (name, hint) in enumerate(hints)}


def _record_reader(record_type: Any, names: Iterable[str]) -> Callable[[Iterable[Any]], Any]:
    """Return a function that builds a checked record from values in the order of `names`. Unknown names are ignored."""
    # Plain tuples unpack faster than NamedTuples.
    checks: list[tuple[Any, ...]] = [tuple(_field_checks(record_type).get(name, _UNKNOWN_FIELD)) for name in names]
    defaults = [*map(record_type._field_defaults.get, record_type._fields), None]  # the last slot takes unknown fields
    # A NamedTuple's fields without defaults come first.
    required_count = len(record_type._fields) - len(record_type._field_defaults)

    def read(values: Iterable[Any]) -> Any:
        """Return the record with these values. Raise ValueError if one is invalid, or a required one is missing."""
        record = defaults.copy()
        for value, (position, number_types, low, high, read_other) in zip(values, checks):
            if type(value) in number_types and low <= value <= high:
                record[position] = value
            elif value is not None:
                record[position] = read_other(value)
        if required_count and None in record[:required_count]:
            raise ValueError(f"{record_type._fields[record.index(None)]} is missing")
        del record[-1]
        return tuple.__new__(record_type, record)  # faster than the NamedTuple's own constructor

    return read


def record_of(record_type: Any, entry: Any) -> Any:
    """Return the NamedTuple that a JSON object describes. Raise ValueError if a value is invalid or missing."""
    if type(entry) is not dict:
        raise ValueError(f"{entry!r:.40} is not an object")
    return _record_reader(record_type, entry)(entry.values())


def _records_of(record_type: Any, name: str, entries: Any, max_length: int = MAX_ITEMS) -> tuple[Any, ...]:
    """Return the NamedTuples that a JSON list of objects describes. `name` is for error messages."""
    return tuple(record_of(record_type, entry) for entry in _require_list(name, entries, max_length))


def _reuse_equal(records: Iterable[Any], earlier: Sequence[Any]) -> list[Any]:
    """Return `records` with each replaced by an equal one from `earlier`, so that `is` shows that nothing changed."""
    earlier_by_value = {record: record for record in earlier}
    return [earlier_by_value.get(record, record) for record in records]


def _migrate_host(host: Host) -> Host:
    """Set `work_has_left`, which says that the watched job no longer runs on the host, for an old snapshot.

    Such a file lacks the field, and says so only in the text of the host's `reason`.
    """
    if host.reason and host.reason.endswith("has left it."):
        return host._replace(work_has_left=True)
    return host


def _known_status(status: Any, reading: Reading | None) -> Any:
    """Return a GPU's status. An unknown one, from a later gputop, is "ok" if there is a reading and else "stale"."""
    if status in _STATUSES:
        return status
    return "ok" if reading else "stale"


class Decoder:
    """Turns one host's lines into samples. It remembers each part, since a line holds only those that changed."""

    def __init__(self, header: dict[str, Any]) -> None:
        """Start from a snapshot's header line, which says how it was recorded and names the columns of its rows."""
        origin: Origin = record_of(Origin, {"recorded_by": header.get("gputop"), **header})
        if origin.recorded_by == __version__:  # the version is kept only if it is not this one
            origin = origin._replace(recorded_by=None)
        self.origin = origin if origin.precision in PRECISIONS else origin._replace(precision=None)
        columns = {part: _require_list("columns", header["columns"][part]) for part in ROWS}
        self._row_readers = {part: _record_reader(record_type, columns[part]) for part, record_type in ROWS.items()}
        self._parts: dict[str, Any] = dict.fromkeys(OPTIONAL_PARTS, ())
        self._processes: dict[int, Process] = {}  # by pid
        self._evidence: list[tuple[Any, ...]] = [()] * len(EVIDENCE_KINDS)

    def decode(self, line: dict[str, Any]) -> Sample:
        """Return the sample for a parsed line. A damaged line raises ValueError, LookupError or TypeError."""
        parts, time_s = self._parts, line["t"]
        if type(time_s) not in (float, int) or not 0 <= time_s < MAX_TIME_S:
            raise ValueError(f"{time_s!r:.40} is not a time")
        for name, value in line.items():
            if name in _REQUIRED_PARTS:
                parts[name] = self._read_part(name, value)
        if "processes" in line or "usage" in line or "placements" in line:
            self._update_processes(line.get("processes", []))
        gpus = self._gpus(line)
        has_optional_parts = not line.keys().isdisjoint(OPTIONAL_PARTS)
        if "full" in line or has_optional_parts:  # a full line, written once a minute, replaces all earlier parts
            self._update_evidence(line)
        return Sample(
            time_s,
            parts["host"],
            gpus,
            parts["processes"],
            parts["usage"],
            parts["placements"],
            parts["load"],
            _records_of(Event, "events", line["events"]) if "events" in line else (),
            *self._evidence,
        )

    def _gpus(self, line: dict[str, Any]) -> tuple[Gpu, ...]:
        """Put the GPUs together from their separate parts, which are already up to date with `line`."""
        parts = self._parts
        if len({len(parts[name]) for name in _PER_GPU_PARTS}) > 1:
            raise ValueError("its parts differ in their number of GPUs")
        if "status" in line or "readings" in line:
            parts["known_status"] = list(map(_known_status, parts["status"], parts["readings"]))
        fields = zip(parts["devices"], parts["readings"], parts["health"], parts["known_status"], parts["mig"])
        return tuple(map(tuple.__new__, repeat(Gpu), fields))  # faster than calling Gpu()

    def _update_evidence(self, line: dict[str, Any]) -> None:
        """Read the line's optional parts, such as a job's step timings or an inference server's metrics.

        An ordinary line leaves out the parts that have not changed. A line marked "full" leaves out those that are
        empty.
        """
        for name, part_type in OPTIONAL_PARTS.items():
            if name in line or "full" in line:
                self._parts[name] = _records_of(part_type, name, line.get(name, []))
        self._evidence = [kind.join([self._parts[name] for name in kind.snapshot_parts]) for kind in EVIDENCE_KINDS]

    def _update_processes(self, entries: Any) -> None:
        """Add the new or changed processes in `entries`, and drop those that no longer have a usage row."""
        parts, by_pid = self._parts, self._processes
        if entries:
            changed = _reuse_equal(_records_of(Process, "processes", entries), parts.get("processes", ()))
            by_pid = by_pid | {process.pid: process for process in changed}
        self._processes = {usage.pid: by_pid[usage.pid] for usage in parts["usage"]}
        parts["processes"] = tuple(self._processes.values())

    def _read_part(self, name: str, value: Any) -> Any:
        """Return the checked records of one part of a line, such as "host" or "readings"."""
        if name == "host":
            return self._read_host(value)
        if name == "load":
            return self._row_readers[name](_require_list(name, value))
        entries = _require_list(name, value, MAX_GPUS if name in _PER_GPU_PARTS else MAX_ITEMS)
        if name in ROWS:
            return self._read_rows(name, entries)
        if name == "devices":
            return self._read_devices(entries)
        if name == "mig":
            return [_records_of(MigInstance, name, instances, MAX_GPUS) for instances in entries]
        if not all(type(status) is str for status in entries):
            raise ValueError(f"status cannot be {entries!r:.40}")
        return entries

    def _read_host(self, entry: Any) -> Any:
        """Return the Host that a JSON object describes, as the same object as before if nothing changed."""
        host, earlier = _migrate_host(record_of(Host, entry)), self._parts.get("host")
        return earlier if host == earlier else host

    def _read_devices(self, entries: list[Any]) -> list[Device]:
        """Return the Devices that the JSON objects describe. Raise ValueError if two have the same index."""
        devices = _reuse_equal(_records_of(Device, "devices", entries), self._parts.get("devices", ()))
        if len({device.index for device in devices}) < len(devices):
            raise ValueError("two GPUs have the same index")
        return devices

    def _read_rows(self, name: str, rows: list[Any]) -> tuple[Any, ...]:
        """Return the records of a part that is stored as arrays. Only a reading may be null."""
        read_row = self._row_readers[name]
        records = []
        for row in rows:
            if type(row) is list:
                records.append(read_row(row))
            elif row is None and name == "readings":
                records.append(None)
            else:
                raise ValueError(f"{name} is not a list of at most {MAX_ITEMS:,}")
        if name == "health":
            records = _reuse_equal(records, self._parts.get(name, ()))
        return tuple(records)
