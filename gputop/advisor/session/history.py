"""One GPU's past readings, in columns: every reading for an hour, then minimum, mean and maximum for days."""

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
    "temperature_c",
    "throttle_mask",
    "pcie_rx_mibs",
)
READINGS_KEPT = 3600
READINGS_PER_BUCKET = 120  # the oldest readings leave in buckets of this many
BUCKETS_KEPT = 5040  # a week, at one reading a second
SERIES_KEPT = 8  # a screen shows up to six of one GPU
INTERVAL_READINGS = 10  # the typical interval is the median over this many
TIME_SLACK_S = 0.05  # readings are not exactly on time, so a window this much too short still counts
BRIDGED_INTERVALS = 2.5  # a graph repeats the last value across a gap of up to this many intervals

_UNKNOWN = array("f", [nan])
_ONE_SAMPLE = [bytes([level]) for level in range(256)]  # shared, to save an object for each reading


def known(values: Sequence[float]) -> Sequence[float]:
    """Return the values that are not NaN, which stands for unknown in a column."""
    starts_unknown = bool(values) and isnan(values[0])
    if starts_unknown and isinstance(values, array) and bytes(values) == bytes(_UNKNOWN) * len(values):
        return ()  # a shortcut: most of a log's columns are wholly unknown
    return list(filterfalse(isnan, values)) if isnan(sum(values)) else values


def mean(values: Sequence[float]) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    if values and not isnan(values[0]) and not isnan(total := sum(values)):  # the usual case, in one pass
        return total / len(values)
    values = known(values)
    return sum(values) / len(values) if values else None


class Mean:
    """A running mean, which ignores None."""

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
        """Return the mean of the values added since `earlier`, a copy of this Mean, was made."""
        return (self.total - earlier.total) / (self.count - earlier.count) if self.count > earlier.count else None


def window_start(times: Sequence[float], seconds: float, readings: int) -> int:
    """Return the index at which the latest window of at least that many seconds and readings begins, or else 0."""
    if not times:
        return 0
    return max(min(bisect_left(times, times[-1] - seconds - TIME_SLACK_S), len(times) - readings), 0)


class _RunningMax:
    """Finds the highest value since any given time. It keeps only values that no later value has reached."""

    def __init__(self) -> None:
        self._times, self._values = array("d"), array("f")

    def add(self, time_s: float, value: float) -> None:
        """Add a value, and drop the earlier ones that are no higher: they can never be the maximum again."""
        while self._values and self._values[-1] <= value:
            del self._times[-1], self._values[-1]
        self._times.append(time_s)
        self._values.append(value)

    def forget_before(self, time_s: float) -> None:
        first = bisect_left(self._times, time_s)
        del self._times[:first], self._values[:first]

    def since(self, start_s: float) -> Sequence[float]:
        """Return a sequence with the highest value from `start_s` on, or an empty one if there is no value."""
        first = bisect_left(self._times, start_s)
        return self._values[first : first + 1]


def _samples_as_bytes(util_pct: float | None, samples_pct: tuple[int, ...]) -> bytes:
    """Return the driver's utilization samples, one byte each, or else the reading's utilization as one byte."""
    if samples_pct:
        return bytes(samples_pct)
    return b"" if util_pct is None else _ONE_SAMPLE[round(util_pct)]


class History:
    """One GPU's readings, with a column for each metric. Old readings are summarized in buckets.

    New readings wait in a list until a column is asked for, because adding many at once costs far less for each.
    """

    def __init__(self) -> None:
        self.readings_kept = READINGS_KEPT  # a fleet keeps fewer, and fewer buckets in proportion
        self._pending: list[tuple[float, Reading]] = []
        self._times = array("d")
        self._interval_s = 1.0
        self._columns = {metric: array("f") for metric in METRICS}
        self._util_samples: list[bytes] = []
        self._bucket_times = array("d")
        self._bucket_means = {metric: array("f") for metric in GRAPHED}
        self._bucket_maxima = {metric: _RunningMax() for metric in GRAPHED}
        self._negated_bucket_minima = {metric: _RunningMax() for metric in GRAPHED}
        self._series_cache: dict[object, tuple[int, list[float | None]]] = {}  # the first step, and the means from it

    def add(self, time_s: float, reading: Reading) -> None:
        self._pending.append((time_s, reading))
        if len(self._pending) >= READINGS_PER_BUCKET:
            self._flush()

    def extend(self, times: Sequence[float], readings: Sequence[Reading]) -> None:
        self._pending += zip(times, readings)
        if len(self._pending) >= READINGS_PER_BUCKET:
            self._flush()

    @property
    def times(self) -> "array[float]":
        """The time of each reading that is still kept in full, oldest first."""
        if self._pending:
            self._flush()
        return self._times

    @property
    def columns(self) -> "dict[str, array[float]]":
        """For each metric, its value at each of `times`. Unknown is NaN."""
        if self._pending:
            self._flush()
        return self._columns

    @property
    def util_samples(self) -> list[bytes]:
        """For each reading: the driver's utilization samples, one byte each, or else the reading's own utilization."""
        if self._pending:
            self._flush()
        return self._util_samples

    @property
    def interval_s(self) -> float:
        """The typical time between recent readings."""
        if self._pending:
            self._flush()
        return self._interval_s

    def _flush(self) -> None:
        """Move the pending readings into the columns, update the interval, and summarize what is too old to keep."""
        times, readings = zip(*self._pending)
        self._pending.clear()
        self._times.extend(times)
        self._extend_columns(readings)
        if len(self._times) > 1:
            intervals_s = sorted(later - earlier for earlier, later in pairwise(self._times[-INTERVAL_READINGS:]))
            self._interval_s = max(intervals_s[(len(intervals_s) - 1) // 2], 0.001)  # the median, but never zero
        while len(self._times) >= self.readings_kept + READINGS_PER_BUCKET:
            self._summarize_oldest()

    def _extend_columns(self, readings: Sequence[Reading]) -> None:
        """Append each reading's values to the columns, with NaN for unknown."""
        values = dict(zip(Reading._fields, zip(*readings)))
        self._util_samples += map(_samples_as_bytes, values["util_pct"], values["util_samples_pct"])
        if any(values["util_samples_pct"]):
            values["util_pct"] = tuple(reading.mean_util_pct for reading in readings)
        all_unknown = (None,) * len(readings)
        for metric, column in self._columns.items():
            if values[metric] == all_unknown:
                column += _UNKNOWN * len(readings)
            else:
                column.fromlist([nan if value is None else value for value in values[metric]])

    def _summarize_oldest(self) -> None:
        """Replace the oldest readings by one bucket, which keeps each graphed metric's minimum, mean and maximum."""
        buckets_kept = BUCKETS_KEPT * self.readings_kept // READINGS_KEPT
        time_s = self._times[READINGS_PER_BUCKET - 1]
        self._bucket_times.append(time_s)
        del self._bucket_times[:-buckets_kept]
        for metric, means in self._bucket_means.items():
            values = known(self._columns[metric][:READINGS_PER_BUCKET])
            means.append(sum(values) / len(values) if values else nan)
            del means[:-buckets_kept]
            if values:
                self._negated_bucket_minima[metric].add(time_s, -min(values))
                self._bucket_maxima[metric].add(time_s, max(values))
            self._negated_bucket_minima[metric].forget_before(self._bucket_times[0])
            self._bucket_maxima[metric].forget_before(self._bucket_times[0])
        self._series_cache.clear()
        del self._util_samples[:READINGS_PER_BUCKET]
        for column in (self._times, *self._columns.values()):
            del column[:READINGS_PER_BUCKET]

    def since(self, metric: str, start_s: float) -> Sequence[float]:
        """Return the metric's known values from `start_s` on."""
        return known(self.columns[metric][bisect_left(self.times, start_s) :])

    def extremes(self, metric: str, start_s: float) -> tuple[float, float] | None:
        """Return the metric's minimum and maximum from `start_s` on, or None if it has no value.

        For a graphed metric, this includes old readings that survive only as summaries of buckets.
        """
        values = [*self.since(metric, start_s)]
        if metric in GRAPHED:
            values += [-value for value in self._negated_bucket_minima[metric].since(start_s)]
            values += self._bucket_maxima[metric].since(start_s)
        return (min(values), max(values)) if values else None

    def part_means(self, metric: str, start_s: float, end_s: float, parts: int) -> list[float]:
        """Cut a period into equal parts, and return a graphed metric's mean in each part that has a known value."""
        times, values = self.times, self.columns[metric]
        if self._bucket_times and start_s < times[0]:
            times, values = self._bucket_times + times, self._bucket_means[metric] + values
        edges = [bisect_right(times, start_s + (end_s - start_s) * part / parts) for part in range(parts + 1)]
        means = (mean(values[first:stop]) for first, stop in pairwise(edges))
        return [value for value in means if value is not None]

    def series(self, metric: str, end_s: float, span_s: float, points: int) -> list[float | None]:
        """Return the points of a graph: the metric's mean in each of `points` equal steps, or None where unread.

        The graph covers the `span_s` before `end_s`. Steps are numbered on a fixed grid of time, so that it scrolls
        without flicker, and the steps that no later reading can change are cached.
        """
        step_s = span_s / points
        first_step = _steps_to_cover(end_s, step_s) - points
        cache_key = metric, span_s, points, round(self.interval_s, 1)
        first_cached_step, cached_means = self._series_cache.pop(cache_key, (first_step, []))
        means = cached_means[first_step - first_cached_step :] if first_step >= first_cached_step else []
        means += self._step_means(metric, step_s, range(first_step + len(means), first_step + points))
        finished_steps = _steps_to_cover(self._times[-1], step_s) - 1 - first_step if self._times else 0
        if len(self._series_cache) >= SERIES_KEPT:
            del self._series_cache[next(iter(self._series_cache))]  # the least recently used
        self._series_cache[cache_key] = first_step, means[: max(finished_steps, 0)]
        return means

    def _step_means(self, metric: str, step_s: float, steps: range) -> list[float | None]:
        """Return the metric's mean in each step. Step `n` runs from `n * step_s` to `(n + 1) * step_s`."""
        start_s = steps.start * step_s
        times, values = self._times_and_values(metric, start_s, step_s)
        longest_gap_s = BRIDGED_INTERVALS * self._interval_s
        means: list[float | None] = []
        first = bisect_right(times, start_s)
        for step in steps:
            end_s = (step + 1) * step_s
            stop = bisect_right(times, end_s, first)
            if stop > first:
                value = sum(values[first:stop]) / (stop - first)  # quicker than `mean`, unless some are unknown
                means.append(mean(values[first:stop]) if isnan(value) else value)
            else:  # no reading falls in this step, so repeat the one before unless that is long ago
                next_s = times[first] if first < len(times) else end_s
                is_short_gap = first > 0 and next_s - times[first - 1] <= longest_gap_s
                means.append(values[first - 1] if is_short_gap and not isnan(values[first - 1]) else None)
            first = stop
        return means

    def _times_and_values(self, metric: str, start_s: float, step_s: float) -> tuple[Sequence[float], Sequence[float]]:
        """Return the times and values from which to graph a metric from `start_s` on, in steps of `step_s`.

        Old readings survive only as means of buckets, which are put first if the graph reaches back to them. If a step
        is shorter than a reading, utilization comes from the driver's finer samples.
        """
        if self._bucket_times and metric in GRAPHED and start_s < self._times[0]:
            first = bisect_left(self._bucket_times, start_s)
            return self._bucket_times[first:] + self._times, self._bucket_means[metric][first:] + self._columns[metric]
        if metric == "util_pct" and step_s < 0.9 * self._interval_s:  # clearly shorter than a reading, jitter aside
            return self._driver_samples(start_s)
        return self._times, self._columns[metric]

    def _driver_samples(self, start_s: float) -> tuple[Sequence[float], Sequence[float]]:
        """Return the times and values of the driver's utilization samples from `start_s` on.

        Each reading carries several samples without times, so they are spread evenly over the interval before it.
        """
        first, interval_s = max(bisect_left(self.times, start_s) - 1, 0), self.interval_s
        times: list[float] = []
        values: list[float] = []
        for time_s, samples in zip(self.times[first:], self.util_samples[first:]):
            count = len(samples) or 1
            covered_s = min(interval_s, time_s - times[-1]) if times else interval_s
            spacing_s = covered_s / count
            times += [time_s - spacing_s * steps_back for steps_back in range(count - 1, -1, -1)]
            values += samples or [nan]
        return times, values


def _steps_to_cover(time_s: float, step_s: float) -> int:
    """Return `time_s / step_s` rounded up. Floor division avoids the rounding error of `ceil(a / b)`."""
    return int(-(-time_s // step_s))
