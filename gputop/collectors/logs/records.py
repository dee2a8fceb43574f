"""The base class of the log formats, and the builder that turns a log's values into the records of a sample."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

from gputop.collectors.logs.cells import MEMORY, BoundedCache, Row, integer_column
from gputop.collectors.logs.columns import SLOWDOWN
from gputop.collectors.logs.lines import Batch, Diagnostics, batches
from gputop.collectors.logs.times import TimeParser
from gputop.errors import GputopError
from gputop.privacy.redact import mask_command
from gputop.recording.recording import LogHints
from gputop.recording.snapshot.fleet import MAX_HOSTS
from gputop.recording.source import Source
from gputop.samples import (
    Device,
    Event,
    Gpu,
    Health,
    Host,
    MigInstance,
    Origin,
    Placement,
    Process,
    Reading,
    Status,
    Usage,
)
from gputop.samples.progress import JobProgress
from gputop.samples.settings import JobSettings

MAX_GPUS = 256  # of one host, as in a snapshot
# If one index changes its card this often, and in this share of its rows, the log mixes the rows of several hosts.
MAX_CARD_CHANGES, MAX_CARD_CHANGE_SHARE = 8, 0.25
MAX_PROCESSES = 4096  # of one sample
MAX_COMMAND_CHARS = 8192
MEASUREMENTS = frozenset(Reading._fields)
Block = dict[str, Sequence[Any]]  # consecutive rows, as a column of values for each field
FieldNames = tuple[str, ...]
_KIND_BY_PROCESS_TYPE = {"G": "graphics", "C+G": "compute+graphics", "M": "mps", "M+C": "mps"}
_new_reading, _new_gpu = partial(tuple.__new__, Reading), partial(tuple.__new__, Gpu)  # no call in Python for each

PID, GPU_INSTANCE, PROCESS_MEMORY = (
    integer_column("pid"),
    integer_column("gpu_instance"),
    integer_column("memory_bytes", MEMORY),
)


class ProcessRecords(NamedTuple):
    """The processes and events of one raw sample, and what the log says of its jobs."""

    processes: tuple[Process, ...] = ()
    usage: tuple[Usage, ...] = ()
    placements: tuple[Placement, ...] = ()
    events: tuple[Event, ...] = ()
    settings: tuple[JobSettings, ...] = ()
    progress: tuple[JobProgress, ...] = ()


# One reading of all of a host's GPUs, with the log's timestamp if it has one. It is a plain tuple for speed.
RawSample = tuple[float | None, Host, tuple[Gpu, ...], ProcessRecords]
NO_PROCESSES = ProcessRecords()


class LogFormat(ABC):
    """One log file in one format. It holds only what is true of the whole file, so several passes can run at once."""

    name: ClassVar[str]
    signature: ClassVar[re.Pattern[str]]  # text that the beginning of every such log contains
    host_pattern: ClassVar[re.Pattern[str] | None] = None  # its first group is a host's name

    def __init__(self, source: Source, hints: LogHints, head: Sequence[Batch]) -> None:
        self.source, self.hints, self.times = source, hints, TimeParser(source, hints.date_order)
        self.origin = Origin(log_format=self.name)
        self.notes: list[str] = []

    @abstractmethod
    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield the raw samples of every host, each host's in the log's order."""

    def host_names(self) -> Iterator[str | None]:
        """Yield the names that the whole log gives to hosts, with repeats. This is much quicker than parsing it."""
        if self.host_pattern:
            for batch in batches(self.source, Diagnostics(self.source.name), wait=False):
                yield from set(self.host_pattern.findall("\n".join(batch.lines)))


class BuildersByHost:
    """The record builder of each host, during one pass over a log."""

    def __init__(self, log: LogFormat, diagnostics: Diagnostics) -> None:
        self._log, self._diagnostics = log, diagnostics
        self._by_host: dict[str | None, RecordBuilder] = {}

    def of(self, host_name: str | None) -> "RecordBuilder":
        """Return the host's builder, creating it on first use. Refuse a log with too many hosts."""
        if host_name not in self._by_host:
            if len(self._by_host) >= MAX_HOSTS:
                raise GputopError("too-large", f"{self._diagnostics.name} has over {MAX_HOSTS:,} hosts.")
            self._by_host[host_name] = RecordBuilder(self._log, self._diagnostics, host_name)
        return self._by_host[host_name]


class RecordBuilder:
    """Builds one host's records. An unchanged record is the same object each time, so it is quick to compare."""

    def __init__(self, log: LogFormat, diagnostics: Diagnostics, host_name: str | None) -> None:
        self._log, self._diagnostics = log, diagnostics
        self._host_name = host_name or log.hints.host
        self._devices: dict[int, Device] = {}
        # Each of these two has a cache for each set of fields, which gives the record for a tuple of their values.
        self._device_caches = BoundedCache[FieldNames](lambda fields: BoundedCache(partial(self._device, fields)))
        self._health_caches = BoundedCache[FieldNames](lambda fields: BoundedCache(partial(_health, fields)))
        self._hosts: dict[tuple[str | None, str | None], Host] = BoundedCache(self._new_host)
        self._masked_commands = BoundedCache(mask_command)
        self._energy_totals_j: dict[int, float] = {}
        self._card_id_field: str | None = None  # uuid, bus_id or name, once an index has had two values of it
        self._latest_cards: dict[int, object] = {}
        self._card_changes: Counter[int] = Counter()
        self._rows_since_first_change: Counter[int] = Counter()

    def host(self, driver: str | None = None, cuda: str | None = None) -> Host:
        """Return the host's record with these driver and CUDA versions."""
        return self._hosts[driver, cuda]

    def _new_host(self, versions: tuple[str | None, str | None]) -> Host:
        driver, cuda = versions
        return Host(self._host_name, driver, cuda, utc_offset_s=self._log.times.utc_offset_s or 0)

    def gpus(self, block: Block) -> Iterable[Gpu]:
        """Return a GPU record for each row of `block`, which has a column of values for each field.

        The records are built from whole columns rather than row by row, for speed.
        """
        self._add_derived_columns(block)
        reading_columns = [block.get(field) or repeat(default) for field, default in Reading._field_defaults.items()]
        readings = map(_new_reading, zip(*reading_columns))
        devices = _cached_records(block, Device._fields, self._device_caches)
        has_health = not block.keys().isdisjoint(Health._fields)
        healths = _cached_records(block, Health._fields, self._health_caches) if has_health else repeat(Health())
        gpus = list(map(_new_gpu, zip(devices, readings, healths, repeat("ok"), block.get("mig") or repeat(()))))
        if self._card_id_field in block:
            self._count_card_changes(block["index"], block[self._card_id_field])
        statuses = block.get("status", ())  # None for a GPU that is ok
        if not any(statuses):
            return gpus
        return (_unreadable(gpu, status) if status else gpu for gpu, status in zip(gpus, statuses))

    def raw_sample(
        self, timestamp_s: float | None, host: Host, rows: Mapping[int, Row], processes: Sequence[Row] = ()
    ) -> RawSample:
        """Build a raw sample from a row for each GPU index and a row for each process."""
        self._diagnostics.skipped_in_a_row = 0
        indices = sorted(rows)
        fields = {field for row in rows.values() for field in row}
        block: Block = {field: [rows[index].get(field) for index in indices] for field in fields}
        block["index"] = indices
        block["mig"] = [_instances(rows[index].get("mig", ())) for index in indices]
        on_listed_gpus = [process for process in processes if process["gpu"] in rows]
        return timestamp_s, host, tuple(self.gpus(block)), self._process_records(on_listed_gpus)

    def _count_card_changes(self, indices: Sequence[int], cards: Sequence[object]) -> None:
        """Count how often each GPU index changes to another physical card, and refuse a log where it keeps doing so.

        `cards` has each row's UUID, bus id or name. A few changes are normal, as when a job is restarted on another
        host. Constant changes mean that the log mixes the rows of several hosts.
        """
        for index, card in zip(indices, cards):
            self._rows_since_first_change[index] += 1
            if card and card != self._latest_cards.setdefault(index, card):
                self._latest_cards[index] = card
                self._card_changes[index] += 1
                if self._card_changes[index] > max(
                    MAX_CARD_CHANGES, MAX_CARD_CHANGE_SHARE * self._rows_since_first_change[index]
                ):
                    problem = f"Several cards take turns as GPU {index} in {self._diagnostics.name}."
                    raise GputopError("mixed-cards", f"{problem} Give each host its own file, or a hostname column.")

    def _add_derived_columns(self, block: Block) -> None:
        """Add the throttle mask if the log has a column for each reason, and the energy if it has a running total."""
        reason_bits = {field: int(field.removeprefix(SLOWDOWN)) for field in block if field.startswith(SLOWDOWN)}
        if reason_bits and "throttle_mask" not in block:
            flags_by_row = zip(*(block[field] for field in reason_bits))
            block["throttle_mask"] = [_throttle_mask(reason_bits.values(), flags) for flags in flags_by_row]
        if "energy_total_j" in block:
            block["energy_j"] = list(map(self._energy_since, block["index"], block["energy_total_j"]))

    def _energy_since(self, index: int, total_j: float | None) -> float | None:
        """Return how much a GPU's energy counter grew since its last row, or None if unknown or reset."""
        before_j = self._energy_totals_j.pop(index, None)
        if not total_j:
            return None
        self._energy_totals_j[index] = total_j
        return round(total_j - before_j, 2) if before_j is not None and total_j >= before_j else None

    def _device(self, fields: FieldNames, values: tuple[Any, ...]) -> Device:
        """Return the record of a GPU's fixed facts, such as its name, given one row's `values` of those `fields`.

        A row may fill in facts that were unknown, but does not change known ones.
        """
        facts = {field: value for field, value in zip(fields, values) if value is not None}
        index = facts["index"]
        if index >= MAX_GPUS:
            problem = f"{self._diagnostics.name} has GPU {index}; gputop reads up to {MAX_GPUS} GPUs a host."
            raise GputopError("too-large", problem)
        if self._log.hints.gpu_name:
            facts["name"] = self._log.hints.gpu_name
        device = self._devices.setdefault(index, Device(**facts))
        self._note_other_card(device, facts)
        new_facts = {field: value for field, value in facts.items() if getattr(device, field) is None}
        if new_facts:
            device = self._devices[index] = device._replace(**new_facts)
            for cache in self._device_caches.values():  # they hold the older record
                cache.clear()
        return device

    def _note_other_card(self, device: Device, facts: Row) -> None:
        """Add a note if a row gives a GPU another UUID, bus id or name than it had before."""
        for field in ("uuid", "bus_id", "name"):
            earlier, later = getattr(device, field), facts.get(field)
            if earlier is not None and later is not None and earlier != later:
                self._card_id_field = self._card_id_field or field
                self._diagnostics.note(
                    f"GPU {device.index} is more than one card in this log ({earlier}, then {later}), as when a job is "
                    "restarted on another host. Their figures are taken together.",
                    "cards",
                )

    def _process_records(self, rows: Sequence[Row]) -> ProcessRecords:
        """Build the records of the processes that a sample lists.

        A log does not show parent processes. So processes form one job only if they have the same user and arguments.
        """
        processes: dict[int, Process] = {}
        usages: dict[int, Usage] = {}
        job_ids: dict[object, str] = {}
        placements = []
        for row in sorted((row for row in rows[:MAX_PROCESSES] if row.get("pid")), key=lambda row: row["pid"]):
            pid, argv, user = row["pid"], row.get("argv") or (), row.get("user")
            job_key = (argv, user) if len(argv) > 1 else pid
            job_id = job_ids.setdefault(job_key, f"{pid}@log")
            command = self._masked_commands[argv] if 0 < sum(map(len, argv)) <= MAX_COMMAND_CHARS else None
            processes[pid] = Process(pid, job_id, command, user)
            usages[pid] = Usage(pid, row.get("cpu"), row.get("rss_bytes"))
            kind: Any = _KIND_BY_PROCESS_TYPE.get(row.get("type") or "", "compute")
            memory_bytes, instance = row.get("memory_bytes"), row.get("gpu_instance")
            placements.append(Placement(pid, row["gpu"], memory_bytes, kind=kind, gpu_instance=instance))
        return ProcessRecords(tuple(processes.values()), tuple(usages.values()), tuple(placements))


def _health(fields: FieldNames, values: tuple[Any, ...]) -> Health:
    return Health(**dict(zip(fields, values)))


def _cached_records(block: Block, record_fields: FieldNames, caches: BoundedCache[FieldNames]) -> Iterator[Any]:
    """Look up a record for each row of the block, by the row's values of those record fields that the block has."""
    fields = tuple(field for field in record_fields if field in block)
    values_by_row = zip(*(block[field] for field in fields))
    return map(caches[fields].__getitem__, values_by_row)


def _throttle_mask(bits: Iterable[int], flags: Sequence[bool | None]) -> int | None:
    """Return the sum of the bits whose flag is on, or None if every flag is unknown."""
    if flags.count(None) == len(flags):
        return None
    return sum(bit for bit, is_on in zip(bits, flags) if is_on)


def _unreadable(gpu: Gpu, status: Status) -> Gpu:
    """Return a lost or stale GPU without its readings, keeping only the driver's recovery action, such as a reset."""
    return Gpu(gpu.device, health=Health(recovery_action=gpu.health.recovery_action), status=status)


def _instances(rows: Iterable[Row]) -> tuple[MigInstance, ...]:
    """Return a record for each row that describes a MIG instance."""
    return tuple(MigInstance(**row) for row in rows if row.get("gpu_instance") is not None)[:MAX_GPUS]
