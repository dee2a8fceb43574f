"""A job's profile: where the main thread of each of its ranks spends its time, and what the GPU does meanwhile."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import NamedTuple

from gputop.advisor.session.place_times import PlaceTimes, Utilization
from gputop.samples import Reading, Sample
from gputop.samples.stacks import JobStacks, Place, Refusal

RECENT_S = 120
UTIL_SAMPLES_KEPT = 600  # two minutes of a driver's samples, since a record of stacks arrives late
SLICE_S = 0.02  # a span is joined with the GPU's samples in slices of this length, well below that of a sample
MAX_SLICES = 500  # of one span, so that a damaged record cannot take long


class _UtilizationLog:
    """One GPU's latest samples of utilization. Each covers the time from the end of the one before."""

    def __init__(self) -> None:
        self._ends_s: list[float] = []
        self._samples: list[Utilization] = []

    def add(self, time_s: float, reading: Reading) -> None:
        """Add the driver's samples from a reading or, if their times are unknown, the reading's mean."""
        is_timed = reading.util_samples_age_ms is not None
        levels_pct = reading.util_samples_pct if is_timed else [reading.mean_util_pct]
        end_s = time_s - (reading.util_samples_age_ms or 0) / 1000
        start_s = self._ends_s[-1] if self._ends_s else end_s
        for number, level_pct in enumerate(levels_pct, 1):
            if level_pct is not None and end_s >= start_s:
                self._ends_s.append(start_s + (end_s - start_s) * number / len(levels_pct))
                self._samples.append(Utilization(level_pct, is_timed))
        del self._ends_s[:-UTIL_SAMPLES_KEPT], self._samples[:-UTIL_SAMPLES_KEPT]

    def at(self, time_s: float) -> Utilization | None:
        """Return the sample that covers a moment, or None if there is none."""
        index = bisect_left(self._ends_s, time_s)
        return self._samples[index] if 0 < index < len(self._samples) else None


class Period(NamedTuple):
    """A few seconds in which a thread was sampled."""

    end_s: float
    times: PlaceTimes
    has_work: bool  # the model ran, or the GPU worked


class Standstill(NamedTuple):
    """A thread has been seen in only one function for some time."""

    place: Place  # where it spends most of that time
    since_s: float
    asleep_since_s: float  # since when it is known not to have woken at all
    wakeups: int | None


class ThreadProfile:
    """The samples of one rank's main thread, or of the main threads of its DataLoader workers together."""

    def __init__(self) -> None:
        self.overall = PlaceTimes()
        self.periods: deque[Period] = deque()  # the recent ones
        self.standstill: Standstill | None = None
        self.longest_standstill_s = 0.0  # of those that have ended
        self._has_worked = False
        self._recent: PlaceTimes | None = None

    @property
    def recent(self) -> PlaceTimes:
        """The sums over the recent periods."""
        if self._recent is None:
            self._recent = PlaceTimes()
            for period in self.periods:
                self._recent.include(period.times)
        return self._recent

    def add(self, period: Period, wakeups: int | None) -> None:
        """Add a period. The first one with work discards those before it, which were the job's start-up."""
        self._update_standstill(period, wakeups)
        if period.has_work and not self._has_worked:
            self._has_worked, self.overall = True, PlaceTimes()
            self.periods.clear()
        self.overall.include(period.times)
        self.periods.append(period)
        while self.periods[0].end_s < period.end_s - RECENT_S:
            self.periods.popleft()
        self._recent = None

    def _update_standstill(self, period: Period, wakeups: int | None) -> None:
        """Begin, extend or end the time for which the thread has stayed in one function."""
        seconds, earlier = period.times.seconds, self.standstill
        place = max(seconds, key=seconds.__getitem__)
        is_still = all(place.is_in_same_function(other) for other in seconds)
        if earlier and is_still and place.is_in_same_function(earlier.place):
            has_slept_on = wakeups is not None and wakeups == earlier.wakeups
            asleep_since_s = earlier.asleep_since_s if has_slept_on else period.end_s
            self.standstill = Standstill(place, earlier.since_s, asleep_since_s, wakeups)
            return
        if earlier:
            self.longest_standstill_s = max(self.longest_standstill_s, self.periods[-1].end_s - earlier.since_s)
        start_s = period.end_s - period.times.sampled_s
        self.standstill = Standstill(place, start_s, period.end_s, wakeups) if is_still else None


class Profile:
    """All that is known of one job's stacks."""

    def __init__(self) -> None:
        self.ranks: dict[int, ThreadProfile] = {}  # by pid
        self.main: ThreadProfile | None = None  # that of the lowest rank, once a stack has been read
        self.workers = ThreadProfile()
        self.refusal: Refusal | None = None
        self._utilization: dict[int, _UtilizationLog] = defaultdict(_UtilizationLog)  # by GPU index
        self._last_records: Sequence[JobStacks] = ()

    def add(self, job_id: str, gpus_by_pid: Mapping[int, Sequence[int]], sample: Sample) -> None:
        """Add a sample's readings of the job's GPUs, and its records of the job's stacks unless they are repeats."""
        job_gpus = {gpu for gpus in gpus_by_pid.values() for gpu in gpus}
        for gpu in sample.gpus:
            if gpu.reading and gpu.device.index in job_gpus:
                self._utilization[gpu.device.index].add(sample.time_s, gpu.reading)
        records = [record for record in sample.stacks if record.job == job_id]
        for record in records:
            if record not in self._last_records:
                self._add_record(record, gpus_by_pid.get(record.pid or 0, ()), sample.time_s)
        self._last_records = records
        sampled = [process for process in sample.processes if process.pid in self.ranks]
        if sampled:
            self.main = self.ranks[min(sampled, key=lambda process: process.rank or 0).pid]

    def _add_record(self, record: JobStacks, gpus: Sequence[int], time_s: float) -> None:
        """Join a record's spans with the utilization of its rank's GPUs, and add them to its thread's profile."""
        self.refusal = record.refusal
        if record.pid is None:
            return
        times, start_s = PlaceTimes(record.samples), time_s - record.age_ms / 1000
        for place, middle_s, slice_s in _slices(record, start_s):
            known = filter(None, (self._utilization[gpu].at(middle_s) for gpu in gpus))
            times.add(place, slice_s, max(known, default=None))  # a process on several GPUs works if any of them does
        if not times.sampled_s:
            return
        period = Period(start_s + times.sampled_s, times, record.model_ran or times.has_work)
        thread = self.workers if record.is_worker else self.ranks.setdefault(record.pid, ThreadProfile())
        thread.add(period, record.wakeups)


def _slices(record: JobStacks, start_s: float) -> Iterator[tuple[Place, float, float]]:
    """Cut a record's spans into short slices, and yield the place, the middle moment and the length of each."""
    for place, span_s in record.spans:
        count = min(ceil(span_s / SLICE_S), MAX_SLICES)
        for number in range(count):
            yield place, start_s + span_s * (number + 0.5) / count, span_s / count
        start_s += span_s
