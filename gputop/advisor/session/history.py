"""One GPU's recent past, in columns: every reading for an hour, then minimum, mean and maximum for days."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import filterfalse, pairwise
from math import isnan, nan

from gputop.samples import Reading

GRAPHED = ("util_pct", "memory_used_bytes", "power_w")
METRICS = (
    *GRAPHED,
    "memory_bus_pct",
    "nvlink_tx_mibs",
    "sm_active_pct",
    "tensor_pct",
    "dram_pct",
    "fp64_pct",
    "fp32_pct",
    "sm_clock_mhz",
    "throttle_mask",
    "pcie_rx_mibs",
)
READINGS_KEPT = 3600
READINGS_PER_BUCKET = 120  # the oldest readings leave in buckets of this many
BUCKETS_KEPT = 5040  # a week, at one reading a second
SERIES_KEPT = 8  # a screen shows up to six of one GPU

_UNKNOWN = array("f", [nan])
_ONE_SAMPLE = [bytes([level]) for level in range(256)]


def known(values: Sequence[float]) -> Sequence[float]:
    """Columns hold NaN for unknown."""
    if values and isnan(values[0]) and isinstance(values, array) and bytes(values) == bytes(_UNKNOWN) * len(values):
        return ()  # as most of a log's columns are
    return list(filterfalse(isnan, values)) if isnan(sum(values)) else values


def mean(values: Sequence[float]) -> float | None:
    if values and not isnan(values[0]) and not isnan(total := sum(values)):
        return total / len(values)
    values = known(values)
    return sum(values) / len(values) if values else None


class Mean:
    def __init__(self, total: float = 0, count: int = 0) -> None:
        self.total, self.count = total, count

    def add(self, value: float | None) -> None:
        if value is not None:
            self.total += value
            self.count += 1

    def extend(self, values: Sequence[float]) -> None:
        self.total += sum(values)
        self.count += len(values)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None

    def since(self, earlier: "Mean") -> float | None:
        """Of the values added after it was `earlier`."""
        return (self.total - earlier.total) / (self.count - earlier.count) if self.count > earlier.count else None


def reach(times: Sequence[float], seconds: float, readings: int) -> int:
    """Where the last window of at least that many seconds and readings begins."""
    return max(min(bisect_left(times, times[-1] - seconds - 0.05), len(times) - readings), 0) if times else 0


class _Peak:
    """The highest value since any time. One that a later value has reached can never be that, and is not kept."""

    def __init__(self) -> None:
        self._times, self._values = array("d"), array("f")

    def add(self, time_s: float, value: float) -> None:
        while self._values and self._values[-1] <= value:
            del self._times[-1], self._values[-1]
        self._times.append(time_s)
        self._values.append(value)

    def forget_before(self, time_s: float) -> None:
        first = bisect_left(self._times, time_s)
        del self._times[:first], self._values[:first]

    def since(self, start_s: float) -> Sequence[float]:
        """One value, or none."""
        first = bisect_left(self._times, start_s)
        return self._values[first : first + 1]


class History:
    """Readings go into the columns only when those are asked for, since many at once cost far less each."""

    def __init__(self) -> None:
        self.readings_kept = READINGS_KEPT  # a fleet keeps fewer, and fewer buckets in proportion
        self._pending: list[tuple[float, Reading]] = []
        self._times = array("d")
        self._interval_s = 1.0
        self._columns = {metric: array("f") for metric in METRICS}
        self._util_samples: list[bytes] = []
        self._bucket_times = array("d")
        self._buckets = {metric: array("f") for metric in GRAPHED}  # means
        self._peaks = {(metric, sign): _Peak() for metric in GRAPHED for sign in (-1, 1)}
        self._series: dict[object, tuple[int, list[float | None]]] = {}  # the first step, and the means from there

    def add(self, time_s: float, reading: Reading) -> None:
        self._pending.append((time_s, reading))
        if len(self._pending) >= READINGS_PER_BUCKET:
            self._settled()

    def extend(self, times: Sequence[float], readings: Sequence[Reading]) -> None:
        self._pending += zip(times, readings)
        if len(self._pending) >= READINGS_PER_BUCKET:
            self._settled()

    @property
    def times(self) -> "array[float]":
        return self._settled()._times if self._pending else self._times

    @property
    def columns(self) -> "dict[str, array[float]]":
        return self._settled()._columns if self._pending else self._columns

    @property
    def util_samples(self) -> list[bytes]:
        """For each reading: the driver's samples, or else the reading itself."""
        return self._settled()._util_samples

    @property
    def interval_s(self) -> float:
        """The typical time between recent readings."""
        return self._settled()._interval_s

    def _settled(self) -> "History":
        if not self._pending:
            return self
        times, readings = zip(*self._pending)
        self._pending.clear()
        self._times.extend(times)
        values = dict(zip(Reading._fields, zip(*readings)))
        self._util_samples += [
            bytes(samples) if samples else b"" if util_pct is None else _ONE_SAMPLE[round(util_pct)]
            for util_pct, samples in zip(values["util_pct"], values["util_samples_pct"])
        ]
        if any(values["util_samples_pct"]):
            values["util_pct"] = tuple(reading.mean_util_pct for reading in readings)
        unknown = (None,) * len(readings)
        for metric, column in self._columns.items():
            if values[metric] == unknown:
                column += _UNKNOWN * len(readings)
            else:
                column.fromlist([nan if value is None else value for value in values[metric]])
        if len(self._times) > 1:
            steps_s = sorted(b - a for a, b in pairwise(self._times[-10:]))
            self._interval_s = max(steps_s[(len(steps_s) - 1) // 2], 0.001)
        while len(self._times) >= self.readings_kept + READINGS_PER_BUCKET:
            self._retire_oldest()
        return self

    def _retire_oldest(self) -> None:
        kept = BUCKETS_KEPT * self.readings_kept // READINGS_KEPT
        self._bucket_times.append(time_s := self.times[READINGS_PER_BUCKET - 1])
        del self._bucket_times[:-kept]
        for metric, means in self._buckets.items():
            values = known(self.columns[metric][:READINGS_PER_BUCKET])
            means.append(sum(values) / len(values) if values else nan)
            del means[:-kept]
            if values:
                self._peaks[metric, -1].add(time_s, -min(values))
                self._peaks[metric, 1].add(time_s, max(values))
        for peak in self._peaks.values():
            peak.forget_before(self._bucket_times[0])
        self._series.clear()
        del self.util_samples[:READINGS_PER_BUCKET]
        for column in (self.times, *self.columns.values()):
            del column[:READINGS_PER_BUCKET]

    def since(self, metric: str, start_s: float) -> Sequence[float]:
        """The known values from `start_s` on."""
        return known(self.columns[metric][bisect_left(self.times, start_s) :])

    def extremes(self, metric: str, start_s: float) -> tuple[float, float] | None:
        values = [*self.since(metric, start_s)]
        for sign in (-1, 1) if metric in GRAPHED else ():
            values += [sign * peak for peak in self._peaks[metric, sign].since(start_s)]
        return (min(values), max(values)) if values else None

    def series(self, metric: str, end_s: float, span_s: float, points: int) -> list[float | None]:
        """Means over equal steps, oldest first, with None where nothing was read. Steps that are over are kept."""
        step_s, key = span_s / points, (metric, span_s, points, round(self.interval_s, 1))
        first = int(-(-end_s // step_s)) - points  # on a fixed grid, so that a graph scrolls without shimmering
        kept_from, kept = self._series.pop(key, (first, []))
        means = kept[first - kept_from :] if first >= kept_from else []
        means += self._means(metric, step_s, range(first + len(means), first + points))
        over = int(-(-self._times[-1] // step_s)) - 1 - first if self._times else 0
        if len(self._series) >= SERIES_KEPT:
            del self._series[next(iter(self._series))]
        self._series[key] = first, means[: max(over, 0)]
        return means

    def _means(self, metric: str, step_s: float, steps: range) -> list[float | None]:
        start_s = steps.start * step_s
        times, values = self._curve(metric, start_s, step_s)
        reach_s = 2.5 * self._interval_s
        means: list[float | None] = []
        first = bisect_right(times, start_s)
        for step in steps:
            edge_s = (step + 1) * step_s
            after = bisect_right(times, edge_s, first)
            if after > first:
                value = sum(values[first:after]) / (after - first)
                means.append(mean(values[first:after]) if isnan(value) else value)
            elif first and (times[first] if first < len(times) else edge_s) - times[first - 1] <= reach_s:
                means.append(None if isnan(held := values[first - 1]) else held)
            else:
                means.append(None)
            first = after
        return means

    def _curve(self, metric: str, start_s: float, step_s: float) -> tuple[Sequence[float], Sequence[float]]:
        if self._bucket_times and metric in self._buckets and start_s < self._times[0]:
            return self._with_buckets(metric, start_s)
        if metric == "util_pct" and step_s < 0.9 * self._interval_s:
            return self._sub_second(start_s)
        return self._times, self._columns[metric]

    def _with_buckets(self, metric: str, start_s: float) -> tuple[Sequence[float], Sequence[float]]:
        first = bisect_left(self._bucket_times, start_s)
        return self._bucket_times[first:] + self.times, self._buckets[metric][first:] + self.columns[metric]

    def _sub_second(self, start_s: float) -> tuple[Sequence[float], Sequence[float]]:
        first, interval_s = max(bisect_left(self.times, start_s) - 1, 0), self.interval_s
        times: list[float] = []
        values: list[float] = []
        for time_s, samples in zip(self.times[first:], self.util_samples[first:]):
            count = len(samples) or 1
            spacing_s = min(interval_s, time_s - times[-1] if times else interval_s) / count
            times += [time_s - spacing_s * back for back in range(count - 1, -1, -1)]
            values += samples or [nan]
        return times, values
