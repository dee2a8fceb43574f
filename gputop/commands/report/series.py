"""A whole session's readings, summed into a few hundred buckets for each GPU while the recording is read.

The time axis is divided into equal slots, each with one bucket. When the slots run out, their width doubles.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from gputop.advisor.accounting.categories import PhaseOrPause, PhaseStretch
from gputop.advisor.session.session import Session
from gputop.advisor.session.step_history import StepHistory
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Reading

FIELDS = (
    "util_pct",
    "memory_used_bytes",
    "power_w",
    "sm_active_pct",
    "tensor_pct",
    "temperature_c",
    "sm_clock_mhz",
)
MAX_BUCKETS = 480  # a long session ends with between half of this and all
FIRST_SLOT_S = 2**-4
MAX_PENDING = 256  # readings are summed in batches, which is several times quicker than one by one
HOLE_INTERVALS = 5  # fewer missed readings than this are not worth a gap in the line


class Stats(NamedTuple):
    """The minimum, maximum, sum and number of some readings of one field."""

    least: float
    most: float
    total: float
    readings: int

    @property
    def mean(self) -> float:
        return self.total / self.readings

    def plus(self, other: "Stats") -> "Stats":
        """Return the statistics of both sets of readings together."""
        least, most = min(self.least, other.least), max(self.most, other.most)
        return Stats(least, most, self.total + other.total, self.readings + other.readings)


class Bucket(NamedTuple):
    """The readings from `first_s` to `last_s`, which were taken `interval_s` apart, as statistics by field."""

    first_s: float
    last_s: float
    interval_s: float
    stats: dict[str, Stats]  # without the fields that were not read

    def plus(self, later: "Bucket") -> "Bucket":
        """Return one bucket that covers this one and a later one."""
        in_both = {field: stats.plus(later.stats[field]) for field, stats in self.stats.items() if field in later.stats}
        return Bucket(self.first_s, later.last_s, later.interval_s, self.stats | later.stats | in_both)


def _stats_by_field(readings: list[Reading]) -> dict[str, Stats]:
    """Sum up each of `FIELDS` over the readings. A field that none of them has is left out."""
    columns = dict(zip(Reading._fields, zip(*readings)))
    if any(columns["util_samples_pct"]):  # the driver's own samples between readings give a truer mean
        columns["util_pct"] = tuple(reading.mean_util_pct for reading in readings)
    stats = {}
    for field in FIELDS:
        column = columns[field]
        unknown_count = column.count(None)
        if unknown_count < len(column):
            values = [value for value in column if value is not None] if unknown_count else column
            stats[field] = Stats(min(values), max(values), sum(values), len(values))
    return stats


class GpuSeries:
    """One GPU's readings summed into buckets, and its seconds in each phase of work, by slot of the time axis."""

    def __init__(self, track: GpuTrack) -> None:
        """Start the chart data of one GPU. The chart's time axis is cut into equal slots, numbered from 0."""
        self.track = track
        self.buckets: dict[int, Bucket] = {}  # for each slot, the statistics of the readings in it
        self.phase_seconds: dict[tuple[int, PhaseOrPause], float] = defaultdict(float)  # by slot and phase
        self._pending: list[Reading] = []  # not yet in a bucket
        self._pending_first_s = self._pending_last_s = 0.0
        self._samples_seen = 0

    def add_latest(self, time_s: float, slot: int) -> None:
        """Queue the GPU's latest reading for this time slot, unless it has not been read since the last call."""
        if self.track.samples == self._samples_seen:
            return
        if not self._pending:
            self._pending_first_s = time_s
        self._pending.append(self.track.last_reading)
        self._samples_seen, self._pending_last_s = self.track.samples, time_s
        if len(self._pending) >= MAX_PENDING:
            self.flush(slot)

    def flush(self, slot: int) -> None:
        """Sum the queued readings into the bucket of statistics for this slot of the time axis."""
        if self._pending:
            interval_s, stats = self.track.history.interval_s, _stats_by_field(self._pending)
            self._add_bucket(slot, Bucket(self._pending_first_s, self._pending_last_s, interval_s, stats))
            self._pending.clear()

    def _add_bucket(self, slot: int, bucket: Bucket) -> None:
        """Store the statistics for a slot of the time axis, merged with those that it has already, if any."""
        self.buckets[slot] = self.buckets[slot].plus(bucket) if slot in self.buckets else bucket

    def merge_slot_pairs(self) -> None:
        """Halve the time resolution, by merging each two neighbouring slots of the time axis into one."""
        old_buckets, self.buckets = self.buckets, {}
        for slot, bucket in old_buckets.items():
            self._add_bucket(slot // 2, bucket)
        old_seconds, self.phase_seconds = self.phase_seconds, defaultdict(float)
        for (slot, phase), seconds in old_seconds.items():
            self.phase_seconds[slot // 2, phase] += seconds


class HostSeries:
    """The data for one host's charts: a time series for each GPU, and the training steps of its jobs."""

    def __init__(self) -> None:
        self.gpus: dict[int, GpuSeries] = {}
        self.steps = StepHistory()
        self._began_s, self._slot_s = 0.0, FIRST_SLOT_S
        self._slot = 0  # the one that is being filled

    def add(self, session: Session) -> None:
        """Add each GPU's latest reading to the current slot of the time axis. Call this after each sample."""
        self.steps.add(session)
        time_s, self._began_s = session.time_s, session.began_s
        if time_s - self._began_s >= (self._slot + 1) * self._slot_s:
            self._move_to_slot_of(time_s)
        for track in session.tracks:
            if track.index not in self.gpus:
                self.gpus[track.index] = GpuSeries(track)
            self.gpus[track.index].add_latest(time_s, self._slot)

    def _move_to_slot_of(self, time_s: float) -> None:
        """Finish the current slot of the time axis, and start the one that holds `time_s`.

        The number of slots is fixed, so their width is doubled until the axis reaches that time.
        """
        self.flush()
        while time_s - self._began_s >= MAX_BUCKETS * self._slot_s:
            self._slot_s *= 2
            for gpu in self.gpus.values():
                gpu.merge_slot_pairs()
        self._slot = self._slot_of(time_s)

    def flush(self) -> None:
        """Sum every GPU's queued readings into the current time slot's bucket. Call this before reading the buckets."""
        for gpu in self.gpus.values():
            gpu.flush(self._slot)

    def _slot_of(self, time_s: float) -> int:
        """Return the index of the time axis's slot in which a time lies. A time off the axis gets the nearest slot."""
        return min(max(int((time_s - self._began_s) / self._slot_s), 0), MAX_BUCKETS - 1)

    def _start_of(self, slot: int) -> float:
        return self._began_s + slot * self._slot_s

    def add_phase(self, index: int, period: PhaseStretch) -> None:
        """Record that the GPU with this index spent a period in one phase of work, such as idle or steady.

        The period's seconds are divided among the slots of the time axis that it overlaps.
        """
        for slot in range(self._slot_of(period.start_s), self._slot_of(period.end_s) + 1):
            slot_start_s = self._start_of(slot)
            overlap_s = min(period.end_s, slot_start_s + self._slot_s) - max(period.start_s, slot_start_s)
            if overlap_s > 0:
                self.gpus[index].phase_seconds[slot, period.doing] += overlap_s

    def stretches(self, index: int, field: str) -> list[list[Bucket]]:
        """Return a GPU's time buckets that have this field, split into one list for each unbroken line of a chart."""
        stretches: list[list[Bucket]] = []
        previous = None
        for bucket in self.gpus[index].buckets.values():
            if field in bucket.stats:
                if previous is None or self._has_hole_between(previous, bucket):
                    stretches.append([])
                stretches[-1].append(bucket)
                previous = bucket
        return stretches

    def _has_hole_between(self, earlier: Bucket, later: Bucket) -> bool:
        """Return whether a chart's line should break between two time buckets, because readings are missing there.

        The gap must be longer than one slot of the time axis, and than several intervals between readings.
        """
        interval_s = max(earlier.interval_s, later.interval_s)
        return later.first_s - earlier.last_s > max(self._slot_s, HOLE_INTERVALS * interval_s)

    def phases(self, index: int) -> Iterator[PhaseStretch]:
        """Yield the periods that a GPU spent in each phase of work, such as idle or steady, in order.

        They are rounded to whole slots of the time axis: each slot counts for the phase that filled the most of it.
        """
        phase_seconds = self.gpus[index].phase_seconds
        shortest_first = sorted(phase_seconds, key=phase_seconds.__getitem__)
        main_phase = dict(shortest_first)  # by slot: a longer phase replaces a shorter one
        for phase, group in groupby(range(MAX_BUCKETS), key=main_phase.get):
            if phase:
                slots = list(group)
                yield PhaseStretch(self._start_of(slots[0]), self._start_of(slots[-1] + 1), phase)
