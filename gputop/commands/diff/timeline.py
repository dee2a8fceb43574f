"""Hold a whole run in a bounded number of time slots. The longer the run, the more samples each slot averages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gputop.advisor.session.session import Session
from gputop.advisor.session.step_history import StepHistory
from gputop.commands.diff.logged_speed import LoggedSteps
from gputop.commands.diff.metrics import LOAD_METRICS, MEMORY, Metric
from gputop.samples import Reading

MAX_SLOTS = 4096  # an hour at 1 s in full; when they are used up, each two become one
MAX_PENDING = 256  # samples whose readings are held as they came, to be averaged in bulk
_READERS = [metric.read for metric in LOAD_METRICS]
_MEMORY_POSITION = LOAD_METRICS.index(MEMORY)

Series = list[float | None]  # a value for each slot


class GpuSlot(NamedTuple):
    """One GPU's readings, averaged over one short time slot of a run."""

    means: tuple[float | None, ...]  # in the order of LOAD_METRICS
    peak_bytes: float | None
    job_ids: frozenset[str]
    power_limit_w: float | None


class Slot(NamedTuple):
    """A short period of a run. Its times are those of its first and last sample, since the run's start."""

    from_s: float
    until_s: float
    gpus: dict[int, GpuSlot]  # by index

    def on_gpus(self, indices: Iterable[int]) -> list[GpuSlot]:
        """Return this time slot's figures for each of these GPUs that has readings in it."""
        return [self.gpus[index] for index in indices if index in self.gpus]


def mean_of_known(values: Sequence[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known_count = len(values) - values.count(None)
    return sum(filter(None, values)) / known_count if known_count else None


def series_of(slots: Sequence[Slot], gpus: Sequence[int], metric: Metric) -> Series:
    """Return a metric's mean over these GPUs, for each time slot."""
    position = LOAD_METRICS.index(metric)
    return [mean_of_known([gpu.means[position] for gpu in slot.on_gpus(gpus)]) for slot in slots]


def known_values(series: Series, positions: Iterable[int]) -> list[float]:
    """Return the values of a series at these positions, without those that are None."""
    return [value for position in positions if (value := series[position]) is not None]


def _merge_slots(slots: Sequence[Slot]) -> Slot:
    """Merge consecutive time slots into one, with their mean readings, their peak memory, and the middle one's jobs."""
    by_gpu = defaultdict(list)
    for slot in slots:
        for index, gpu in slot.gpus.items():
            by_gpu[index].append(gpu)
    gpus = {
        index: parts[len(parts) // 2]._replace(
            means=tuple(map(mean_of_known, zip(*(part.means for part in parts)))),
            peak_bytes=max((part.peak_bytes for part in parts if part.peak_bytes is not None), default=None),
        )
        for index, parts in by_gpu.items()
    }
    return Slot(slots[0].from_s, slots[-1].until_s, gpus)


def _means_and_peak(readings: Sequence[Reading]) -> tuple[tuple[float | None, ...], float | None]:
    """Return the mean of each load metric over one GPU's readings, and their peak memory."""
    if len(readings) == 1:  # the usual case, which is worth a faster way
        means = tuple([read(readings[0]) for read in _READERS])
        return means, means[_MEMORY_POSITION]
    means = tuple(mean_of_known([*map(read, readings)]) for read in _READERS)
    return means, max(filter(None, map(MEMORY.read, readings)), default=None)


class Timeline:
    """The GPUs' readings and the jobs' training steps over a whole run. Call `add` after each sample."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.steps, self.logged_steps = StepHistory(), LoggedSteps()
        self._samples_per_slot = 1
        self._partial_slots: list[Slot] = []  # the parts so far of a slot that takes more than MAX_PENDING samples
        self._pending: dict[int, list[Reading]] = defaultdict(list)  # by GPU index
        self._pending_count, self._pending_from_s = 0, 0.0

    def add(self, session: Session) -> None:
        """Queue the GPU readings of the latest sample, and average them into a time slot once there are enough."""
        self.steps.add(session)
        self.logged_steps.add(session)
        time_s, pending = session.time_s, self._pending
        for track in session.tracks:
            gpu = track.gpu
            if track.read_at_s == time_s and gpu.reading:
                pending[gpu.device.index].append(gpu.reading)
        if not pending:
            return
        if not self._pending_count:
            self._pending_from_s = session.duration_s
        self._pending_count += 1
        if self._pending_count >= min(self._samples_per_slot, MAX_PENDING):
            self._add_partial_slot(self._take_pending(session))

    def _take_pending(self, session: Session) -> Slot:
        """Average the queued readings into one time slot, and clear the queue."""
        gpus = {}
        for track in session.tracks:
            if readings := self._pending.get(track.index):
                means, peak_bytes = _means_and_peak(readings)
                gpus[track.index] = GpuSlot(means, peak_bytes, track.tenants, track.gpu.health.power_limit_w)
        self._pending.clear()
        self._pending_count = 0
        return Slot(self._pending_from_s, session.duration_s, gpus)

    def _add_partial_slot(self, part: Slot) -> None:
        """Add the average of up to MAX_PENDING samples to the timeline, and halve its resolution once it is full.

        In a long run a time slot covers more samples than that, so the parts are collected until they fill one.
        """
        self._partial_slots.append(part)
        if len(self._partial_slots) * MAX_PENDING >= self._samples_per_slot:
            self.slots.append(_merge_slots(self._partial_slots) if len(self._partial_slots) > 1 else part)
            self._partial_slots = []
        if len(self.slots) == MAX_SLOTS:
            self.slots = [_merge_slots(self.slots[first : first + 2]) for first in range(0, MAX_SLOTS, 2)]
            self._samples_per_slot *= 2
