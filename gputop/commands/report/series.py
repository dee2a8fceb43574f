"""A whole session in a few hundred buckets for each GPU, gathered as it is folded. Buckets double when they run out."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from gputop.advisor.accounting.goodput import Doing, Step
from gputop.advisor.session.progress import StepHistory
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Reading

METRICS = (
    "util_pct",
    "memory_used_bytes",
    "power_w",
    "sm_active_pct",
    "tensor_pct",
    "temperature_c",
    "sm_clock_mhz",
)
MOST_BUCKETS = 480  # a long session ends with between half of this and all
FIRST_WIDTH_S = 2**-4
MOST_PENDING = 256  # readings are summed in batches, which is several times quicker than one by one
HOLE_INTERVALS = 5  # a few missed readings are not worth a gap in the line


class Spread(NamedTuple):
    least: float
    most: float
    total: float
    readings: int

    @property
    def mean(self) -> float:
        return self.total / self.readings

    def plus(self, other: "Spread") -> "Spread":
        ends = min(self.least, other.least), max(self.most, other.most)
        return Spread(*ends, self.total + other.total, self.readings + other.readings)


class Bucket(NamedTuple):
    first_s: float
    last_s: float
    interval_s: float
    spreads: dict[str, Spread]  # without the metrics that are unknown

    def plus(self, later: "Bucket") -> "Bucket":
        both = {
            name: spread.plus(later.spreads[name]) for name, spread in self.spreads.items() if name in later.spreads
        }
        return Bucket(self.first_s, later.last_s, later.interval_s, self.spreads | later.spreads | both)


class Lane:
    """One GPU's buckets, and the seconds of each phase in them, by their place on the axis."""

    def __init__(self, track: GpuTrack) -> None:
        self.track = track
        self.buckets: dict[int, Bucket] = {}
        self.doings: dict[tuple[int, Doing], float] = defaultdict(float)
        self.pending: list[Reading] = []
        self.first_s = self.last_s = 0.0
        self.samples = 0

    def flush(self, place: int) -> None:
        if not self.pending:
            return
        spreads, columns = {}, dict(zip(Reading._fields, zip(*self.pending)))
        if any(columns["util_samples_pct"]):
            columns["util_pct"] = tuple(reading.mean_util_pct for reading in self.pending)
        for name in METRICS:
            if (unknown := columns[name].count(None)) < len(self.pending):
                values = [value for value in columns[name] if value is not None] if unknown else columns[name]
                spreads[name] = Spread(min(values), max(values), sum(values), len(values))
        self._put(place, Bucket(self.first_s, self.last_s, self.track.history.interval_s, spreads))
        self.pending.clear()

    def _put(self, place: int, bucket: Bucket) -> None:
        self.buckets[place] = self.buckets[place].plus(bucket) if place in self.buckets else bucket

    def halve(self) -> None:
        buckets, doings, self.buckets, self.doings = self.buckets, self.doings, {}, defaultdict(float)
        for place, bucket in buckets.items():
            self._put(place // 2, bucket)
        for (place, doing), seconds in doings.items():
            self.doings[place // 2, doing] += seconds


class Series:
    def __init__(self) -> None:
        self.lanes: dict[int, Lane] = {}
        self.began_s, self.width_s = 0.0, FIRST_WIDTH_S
        self.progress = StepHistory()
        self._place = 0

    def add(self, session: Session) -> None:
        self.progress.add(session)
        time_s, self.began_s = session.time_s, session.began_s
        if time_s - self.began_s >= (self._place + 1) * self.width_s:
            self.flush()
            while time_s - self.began_s >= MOST_BUCKETS * self.width_s:
                self.width_s *= 2
                for lane in self.lanes.values():
                    lane.halve()
            self._place = self._place_of(time_s)
        for track in session.tracks:
            lane = self.lanes.get(track.index) or self.lanes.setdefault(track.index, Lane(track))
            if track.samples != lane.samples:
                if not lane.pending:
                    lane.first_s = time_s
                lane.pending.append(track.last_reading)
                lane.samples, lane.last_s = track.samples, time_s
                if len(lane.pending) >= MOST_PENDING:
                    lane.flush(self._place)

    def flush(self) -> None:
        for lane in self.lanes.values():
            lane.flush(self._place)

    def _place_of(self, time_s: float) -> int:
        return min(max(int((time_s - self.began_s) / self.width_s), 0), MOST_BUCKETS - 1)

    def add_step(self, index: int, step: Step) -> None:
        for place in range(self._place_of(step.start_s), self._place_of(step.end_s) + 1):
            edge_s = self.began_s + place * self.width_s
            if (seconds := min(step.end_s, edge_s + self.width_s) - max(step.start_s, edge_s)) > 0:
                self.lanes[index].doings[place, step.doing] += seconds

    def stretches(self, lane: Lane, metric: str) -> list[list[Bucket]]:
        """The buckets that have the metric, split where it was not read."""
        found: list[list[Bucket]] = []
        for bucket in lane.buckets.values():
            if metric in bucket.spreads:
                before = found[-1][-1] if found else bucket
                usual_s = max(before.interval_s, bucket.interval_s)
                if not found or bucket.first_s - before.last_s > max(self.width_s, HOLE_INTERVALS * usual_s):
                    found.append([])
                found[-1].append(bucket)
        return found

    def phases(self, lane: Lane) -> Iterator[Step]:
        """What filled the most of each bucket."""
        longest = {place: doing for (place, doing), _ in sorted(lane.doings.items(), key=lambda item: item[1])}
        for doing, run in groupby(range(MOST_BUCKETS), longest.get):
            if doing:
                places = list(run)
                yield Step(
                    self.began_s + places[0] * self.width_s, self.began_s + (places[-1] + 1) * self.width_s, doing
                )
