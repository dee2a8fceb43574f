"""From a log's values to sweeps: what each format yields, and the records that it builds them from."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

from gputop.collectors.logs.cells import MEMORY, Memo, Row, whole
from gputop.collectors.logs.columns import SLOWDOWN
from gputop.collectors.logs.lines import Batch, Ledger, batches
from gputop.collectors.logs.times import Times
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

MAX_GPUS = 256  # of one host, as in a snapshot
# An index that changes its card this often, and in this share of its rows, is of several hosts whose rows are mixed.
MIXED_CHANGES, MIXED_SHARE = 8, 0.25
MAX_PROCESSES = 4096  # of one sweep
MAX_COMMAND_CHARS = 8192
MEASURES = frozenset(Reading._fields)
Block = dict[str, Sequence[Any]]  # consecutive rows, as a column of values for each field
Names = tuple[str, ...]
_KINDS = {"G": "graphics", "C+G": "compute+graphics", "M": "mps", "M+C": "mps"}
_new_reading, _new_gpu = partial(tuple.__new__, Reading), partial(tuple.__new__, Gpu)  # no call in Python for each

PID, GPU_INSTANCE, PROCESS_MEMORY = whole("pid"), whole("gpu_instance"), whole("memory_bytes", MEMORY)


class Census(NamedTuple):
    processes: tuple[Process, ...] = ()
    usage: tuple[Usage, ...] = ()
    placements: tuple[Placement, ...] = ()
    events: tuple[Event, ...] = ()


# One look at every GPU of a host, with the time that the log gives for it, if any.
Sweep = tuple[float | None, Host, tuple[Gpu, ...], Census]
NO_CENSUS = Census()


class Format(ABC):
    """One log in one format. It holds what is true of the whole file, so that passes over it can overlap."""

    name: ClassVar[str]
    mark: ClassVar[re.Pattern[str]]  # what the head of such a log has somewhere
    host_mark: ClassVar[re.Pattern[str] | None] = None  # its first group is a host's name

    def __init__(self, source: Source, hints: LogHints, head: Sequence[Batch]) -> None:
        self.source, self.hints, self.times = source, hints, Times(source, hints.date_order)
        self.origin = Origin(log_format=self.name)
        self.notes: list[str] = []

    @abstractmethod
    def sweeps(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        """Yield the sweeps of every host, each host's in the log's order."""

    def host_names(self) -> Iterator[str | None]:
        """Yield the names that the whole log gives to hosts, with repeats. This is much quicker than `sweeps`."""
        if self.host_mark:
            for batch in batches(self.source, Ledger(self.source.name), wait=False):
                yield from set(self.host_mark.findall("\n".join(batch.lines)))


class Builders:
    """One pass's builder for each host."""

    def __init__(self, log: Format, ledger: Ledger) -> None:
        self._log, self._ledger = log, ledger
        self._by_host: dict[str | None, Builder] = {}

    def of(self, host_name: str | None) -> "Builder":
        if host_name not in self._by_host:
            if len(self._by_host) >= MAX_HOSTS:
                raise GputopError("too-large", f"{self._ledger.name} has over {MAX_HOSTS:,} hosts.")
            self._by_host[host_name] = Builder(self._log, self._ledger, host_name)
        return self._by_host[host_name]


class Builder:
    """Makes one host's records. What has not changed is the very same object, which is quick to compare."""

    def __init__(self, log: Format, ledger: Ledger, host_name: str | None) -> None:
        self._log, self._ledger = log, ledger
        self._devices: dict[int, Device] = {}
        self._device_memos = Memo[Names](lambda fields: Memo(partial(self._device, fields)))
        self._health_memos = Memo[Names](lambda fields: Memo(lambda values: Health(**dict(zip(fields, values)))))
        self._hosts = Memo[tuple[Any, ...]](
            lambda facts: Host(*facts)._replace(utc_offset_s=log.times.utc_offset_s or 0)
        )
        self._commands = Memo(mask_command)
        self._energy_j: dict[int, float] = {}
        self._host_name = host_name or log.hints.host
        self._changing_field: str | None = None  # uuid, bus_id or name, once an index has had two of them
        self._latest_cards: dict[int, object] = {}
        self._card_changes: Counter[int] = Counter()
        self._rows_since_change: Counter[int] = Counter()  # since the first one

    def host(self, driver: str | None = None, cuda: str | None = None) -> Host:
        host: Host = self._hosts[self._host_name, driver, cuda]
        return host

    def gpus(self, block: Block) -> Iterable[Gpu]:
        """One for each row."""
        self._derive(block)
        readings = map(
            _new_reading, zip(*(block.get(field) or repeat(none) for field, none in Reading._field_defaults.items()))
        )
        devices, healths = (
            map(memos[fields].__getitem__, zip(*map(block.__getitem__, fields))) if fields else repeat(Health())
            for memos, record in ((self._device_memos, Device), (self._health_memos, Health))
            for fields in [tuple(field for field in record._fields if field in block)]
        )
        gpus = list(map(_new_gpu, zip(devices, readings, healths, repeat("ok"), block.get("mig") or repeat(()))))
        if self._changing_field in block:
            self._count_card_changes(block["index"], block[self._changing_field])
        if not any(block.get("absence", ())):  # None, or a status other than ok
            return gpus
        return (_unreadable(gpu, status) if status else gpu for gpu, status in zip(gpus, block["absence"]))

    def sweep(self, stamp_s: float | None, host: Host, rows: Mapping[int, Row], processes: Sequence[Row] = ()) -> Sweep:
        """For the formats that give all GPUs at once."""
        indices, self._ledger.barren_lines = sorted(rows), 0
        fields = {field for row in rows.values() for field in row}
        block: Block = {field: [rows[index].get(field) for index in indices] for field in fields}
        block |= {"index": indices, "mig": [_instances(rows[index].get("mig", ())) for index in indices]}
        return stamp_s, host, tuple(self.gpus(block)), self._census([row for row in processes if row["gpu"] in rows])

    def _count_card_changes(self, indices: Sequence[int], cards: Sequence[object]) -> None:
        """Runs that follow one another change the card seldom, and so do torn lines."""
        for index, card in zip(indices, cards):
            self._rows_since_change[index] += 1
            if card and card != self._latest_cards.setdefault(index, card):
                self._latest_cards[index] = card
                self._card_changes[index] += 1
                if self._card_changes[index] > max(MIXED_CHANGES, MIXED_SHARE * self._rows_since_change[index]):
                    problem = f"Several cards take turns as GPU {index} in {self._ledger.name}."
                    raise GputopError("mixed-cards", f"{problem} Give each host its own file, or a hostname column.")

    def _derive(self, block: Block) -> None:
        bits = {field: int(field.removeprefix(SLOWDOWN)) for field in block if field.startswith(SLOWDOWN)}
        if bits and "throttle_mask" not in block:
            block["throttle_mask"] = [
                sum(bit for bit, is_on in zip(bits.values(), row) if is_on) if row.count(None) < len(row) else None
                for row in zip(*map(block.__getitem__, bits))
            ]
        if "energy_total_j" in block:
            block["energy_j"] = list(map(self._energy_since, block["index"], block["energy_total_j"]))

    def _energy_since(self, index: int, total_j: float | None) -> float | None:
        before_j = self._energy_j.pop(index, None)
        if not total_j:
            return None
        self._energy_j[index] = total_j
        return round(total_j - before_j, 2) if before_j is not None and total_j >= before_j else None

    def _device(self, fields: Names, values: tuple[Any, ...]) -> Device:
        """What is first known of a GPU stands."""
        given = {field: value for field, value in zip(fields, values) if value is not None}
        index = given["index"]
        if index >= MAX_GPUS:
            raise GputopError(
                "too-large", f"{self._ledger.name} has GPU {index}; gputop reads up to {MAX_GPUS} GPUs a host."
            )
        if self._log.hints.gpu_name:
            given["name"] = self._log.hints.gpu_name
        known = self._devices.setdefault(index, Device(**given))
        for field in ("uuid", "bus_id", "name"):
            if (first := getattr(known, field)) not in (None, given.get(field, first)):
                self._changing_field = self._changing_field or field
                self._ledger.say(
                    f"GPU {index} is more than one card in this log ({first}, then {given[field]}), as when a job is "
                    "restarted on another host. Their figures are taken together.",
                    "cards",
                )
        if news := {field: value for field, value in given.items() if getattr(known, field) is None}:
            known = self._devices[index] = known._replace(**news)
            for memo in self._device_memos.values():
                memo.clear()
        return known

    def _census(self, rows: Sequence[Row]) -> Census:
        """A log does not show who started whom. Only the same whole command of the same user is taken for one job."""
        processes: dict[int, tuple[Process, Usage]] = {}
        jobs: dict[object, str] = {}
        placements = []
        for row in sorted((row for row in rows[:MAX_PROCESSES] if row.get("pid")), key=lambda row: row["pid"]):
            pid, argv = row["pid"], row.get("argv") or ()
            job = jobs.setdefault((argv, row.get("user")) if len(argv) > 1 else pid, f"{pid}@log")
            command = self._commands[argv] if 0 < sum(map(len, argv)) <= MAX_COMMAND_CHARS else None
            processes[pid] = (
                Process(pid, job, command, row.get("user")),
                Usage(pid, row.get("cpu"), row.get("rss_bytes")),
            )
            kind: Any = _KINDS.get(row.get("type") or "", "compute")
            memory_bytes, instance = row.get("memory_bytes"), row.get("gpu_instance")
            placements.append(Placement(pid, row["gpu"], memory_bytes, kind=kind, gpu_instance=instance))
        found = processes.values()
        return Census(tuple(each[0] for each in found), tuple(each[1] for each in found), tuple(placements))


def _unreadable(gpu: Gpu, status: Status) -> Gpu:
    """Return the GPU without its figures, but with what the driver says that it needs."""
    return Gpu(gpu.device, health=Health(recovery_action=gpu.health.recovery_action), status=status)


def _instances(rows: Iterable[Row]) -> tuple[MigInstance, ...]:
    return tuple(MigInstance(**row) for row in rows if row.get("gpu_instance") is not None)[:MAX_GPUS]
