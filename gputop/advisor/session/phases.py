"""Name what a GPU is doing now.

The present phase is the longest recent window over which the load keeps its level. A long window takes in whole
periods, so a sawtooth is stable; a change of level fails every window that reaches back across it.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, repeat
from math import ceil, isnan, sqrt
from operator import mul, sub
from statistics import median
from typing import Literal, NamedTuple, get_args

from gputop.advisor.session.activity import IDLE_PCT, Activity
from gputop.advisor.session.history import TIME_SLACK_S, History, window_start

PhaseName = Literal["idle", "warming", "steady", "periodic", "drifting", "erratic", "stalled", "unknown"]
_NAMES: tuple[PhaseName, ...] = get_args(PhaseName)
CHANGES_KEPT = 2000
STABLE = ("steady", "periodic")


class WindowSize(NamedTuple):
    """A window has at least this many seconds and this many readings, so that slow logs get longer windows."""

    seconds: float
    readings: int


WINDOWS = [WindowSize(*size) for size in ((600, 120), (300, 60), (150, 40), (80, 24), (40, 14), (25, 9), (15, 6))]
RECENT = WindowSize(8, 3)
# The thirds of a stable window may always differ by the first, and by up to the second if noise explains it.
MIN_TOLERANCE_PCT, MAX_TOLERANCE_PCT = 5, 20
NOISE_STANDARD_ERRORS = 2.5
MIN_ENDS_PER_WINDOW = 2.5  # a window must be this many times as long as its ends for those to be compared with it
SWING_PCT = 12  # a larger standard deviation is periodic rather than steady
BUSY_SAMPLES_ONE_IN = 30  # the busy level is the mean of the highest one in this many samples
GAP_LEVEL = 0.25  # of the busy level: below it, a sample is a gap
LIGHT_LOAD_PCT = 50  # a lower busy level may be mere blips on a light load, so a gap must also be below the usual level
NOTABLE_GAP_SHARE, RECURRING_GAPS = 0.05, 3
MIN_BUSY_PCT = 15  # under this, gaps cannot be told from rounding
REGULAR_CYCLES, REGULAR_SPREAD = 8, 0.4  # of the mean cycle; requests that come at random give about 0.7
OUTLASTS = 2  # work that is this many times as long as any before it suggests that the gaps are over
STALLED_SHARE = 0.8  # of the recent readings: the steps between saves show as single ones


class Gaps(NamedTuple):
    """Dips in utilization that recur all through a window."""

    gap_count: int
    share: float  # of the samples
    busy_pct: float  # the utilization between gaps
    regular: bool  # steps and epochs keep their length, and requests do not
    have_ceased: bool  # the present stretch of work is far longer than any before it


class Phase(NamedTuple):
    """What a GPU is doing. Only a stable phase has a window, over which it was detected."""

    name: PhaseName
    window_start_s: float | None = None
    gaps: Gaps | None = None


class PhaseChange(NamedTuple):
    """The start of a phase."""

    began_s: float
    name: PhaseName


class PhaseChanges:
    """When each phase began, oldest first. Stored in arrays, since a week of short jobs makes thousands a GPU."""

    def __init__(self) -> None:
        self._times, self._name_codes = array("d"), bytearray()

    def __len__(self) -> int:
        return len(self._times)

    def __getitem__(self, index: int) -> PhaseChange:
        return PhaseChange(self._times[index], _NAMES[self._name_codes[index]])

    def __iter__(self) -> Iterator[tuple[float, PhaseName]]:
        return zip(self._times, map(_NAMES.__getitem__, self._name_codes))

    def add(self, began_s: float, name: PhaseName) -> None:
        """Append a change, and forget the oldest if there are too many."""
        self._times.append(began_s)
        self._name_codes.append(_NAMES.index(name))
        del self._times[:-CHANGES_KEPT], self._name_codes[:-CHANGES_KEPT]

    def pop(self) -> PhaseChange:
        return PhaseChange(self._times.pop(), _NAMES[self._name_codes.pop()])


class _Load(NamedTuple):
    """A GPU's recent load in percent: its utilization or, under MIG and in some logs, its power."""

    times: Sequence[float]
    pct: Sequence[float]
    is_utilization: bool


def detect_phase(
    history: History, activity: Activity, since_s: float, power_limit_w: float | None, is_young: bool
) -> Phase:
    """Return the pattern of the GPU's load, such as "steady" or "idle", from its readings since `since_s`.

    Windows of several lengths that end now are tried, and the longest with a level load gives a stable phase. If none
    has one and the load began only recently (`is_young`), the phase is "warming".
    """
    first = max(bisect_left(history.times, since_s), window_start(history.times, *WINDOWS[0]))
    load = _load_from(history, first, power_limit_w)
    if len(load.pct) < RECENT.readings or load.times[-1] - load.times[0] < RECENT.seconds / 2:
        return Phase("unknown")
    if load.is_utilization and (stopped := _stopped_phase(load, activity)):
        return stopped
    starts = _window_starts(load.times)
    if not starts:
        return Phase("warming" if is_young and _trend(load.pct) == "rising" else "unknown")
    if stable := _longest_stable_phase(history, load, starts):
        return stable
    if is_young:
        return Phase("warming")
    return Phase("drifting" if _trend(load.pct[starts[-1] :]) else "erratic")


def _stopped_phase(load: _Load, activity: Activity) -> Phase | None:
    """Return "idle" or "stalled" (spinning for another rank) if the last few seconds show that, or else None.

    An idle spell does not count if it is about as long as the job's usual gaps between steps.
    """
    first_recent = window_start(load.times, *RECENT)
    if max(load.pct[first_recent:]) <= IDLE_PCT and not _is_within_usual_gap(load.pct):
        return Phase("idle")
    if activity.waiting_share(load.times[first_recent], len(load.times) - first_recent) >= STALLED_SHARE:
        return Phase("stalled")
    return None


def _longest_stable_phase(history: History, load: _Load, starts: Sequence[int]) -> Phase | None:
    """Return the phase of the longest window in which the load keeps its level. `starts` has each window's index."""
    running_sums = [0.0, *accumulate(load.pct)]
    recent_readings = len(load.pct) - window_start(load.times, *RECENT)
    for start in starts:
        window_pct, start_s = load.pct[start:], load.times[start]
        if not (_thirds_agree(window_pct) and _ends_are_typical(running_sums[start:], recent_readings)):
            continue
        if not load.is_utilization:
            return _steady_or_periodic(window_pct, start_s, None)
        samples_pct = b"".join(history.util_samples[bisect_left(history.times, start_s) :])
        if phase := _phase_of_utilization(window_pct, start_s, find_gaps(samples_pct)):
            return phase
    return None


def _phase_of_utilization(window_pct: Sequence[float], start_s: float, gaps: Gaps | None) -> Phase | None:
    """Return "periodic", "steady" or "idle" for a window whose utilization keeps its level.

    `gaps` describes its recurring dips. Return None if it has none yet is mostly idle: work has only just resumed.
    """
    if gaps and gaps.share >= NOTABLE_GAP_SHARE and gaps.gap_count >= RECURRING_GAPS:
        return Phase("periodic", start_s, gaps)
    if _mean(window_pct) <= IDLE_PCT:
        return Phase("idle")
    if not gaps and median(window_pct) <= IDLE_PCT:
        return None
    return _steady_or_periodic(window_pct, start_s, gaps)


def _steady_or_periodic(window_pct: Sequence[float], start_s: float, gaps: Gaps | None) -> Phase:
    """Return "periodic" if the load varies widely in every third of the window, or else "steady".

    A window with only one or two dips in utilization (`gaps`) is steady, however much they make it vary.
    """
    has_rare_gaps = gaps is not None and gaps.gap_count < RECURRING_GAPS
    swings = not has_rare_gaps and all(_standard_deviation(third) > SWING_PCT for third in thirds(window_pct))
    return Phase("periodic" if swings else "steady", start_s, gaps)


def _window_starts(times: Sequence[float]) -> list[int]:
    """Return the index at which each of the `WINDOWS`, which all end now, begins in `times`, the longest first.

    The list is empty until there are enough readings for the shortest window.
    """
    shortest = WINDOWS[-1]
    if times[-1] - times[0] < shortest.seconds - TIME_SLACK_S or len(times) < shortest.readings:
        return []
    return list(dict.fromkeys(window_start(times, *window) for window in WINDOWS))


def _load_from(history: History, first: int, limit_w: float | None) -> _Load:
    """Return the load from reading `first` on: utilization if any is known, or else power as a share of its limit."""
    times, utils_pct = _known_readings(history, "util_pct", first)
    if utils_pct:
        return _Load(times, utils_pct, is_utilization=True)
    times, powers_w = _known_readings(history, "power_w", first)
    pct_per_w = 100 / (limit_w or max(powers_w, default=0) or 1)
    return _Load(times, [power_w * pct_per_w for power_w in powers_w], is_utilization=False)


def _known_readings(history: History, metric: str, first: int) -> tuple[Sequence[float], list[float]]:
    """Return the times and the values of a metric from reading `first` on, without those that are unknown."""
    times, values = history.times[first:], history.columns[metric][first:].tolist()  # a list is summed far faster
    if not isnan(sum(values)):
        return times, values
    known_times = [time_s for time_s, value in zip(times, values) if not isnan(value)]
    return known_times, [value for value in values if not isnan(value)]


def _is_within_usual_gap(load_pct: Sequence[float]) -> bool:
    """Return whether the idle spell at the end of the readings may be only one of the job's usual gaps.

    That takes several earlier gaps, and the spell may be at most twice as long as the second longest of them.
    """
    if max(load_pct) <= IDLE_PCT:
        return False
    is_busy = bytes(value > IDLE_PCT for value in load_pct)
    _leading_rest, *earlier_rests, present_rest = map(len, re.split(b"\x01+", is_busy))
    return len(earlier_rests) >= RECURRING_GAPS and present_rest <= 2 * sorted(earlier_rests)[-2]


def thirds(values: Sequence[float]) -> list[Sequence[float]]:
    """Split the values into three consecutive parts of nearly equal length."""
    return [values[len(values) * part // 3 : len(values) * (part + 1) // 3] for part in range(3)]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _standard_deviation(values: Sequence[float]) -> float:
    return sqrt(max(sum(map(mul, values, values)) / len(values) - _mean(values) ** 2, 0))


def _trend(values_pct: Sequence[float]) -> Literal["rising", "falling"] | None:
    """Return "rising" if each third is clearly above the one before, "falling" if clearly below, or else None."""
    first, middle, last = map(_mean, thirds(values_pct))
    margin_pct = MIN_TOLERANCE_PCT / 2
    if first + margin_pct < middle < last - margin_pct:
        return "rising"
    if first - margin_pct > middle > last + margin_pct:
        return "falling"
    return None


def _thirds_agree(window_pct: Sequence[float]) -> bool:
    """Return whether the three thirds of a window have the same level, allowing for noise and for a pause."""
    means = list(map(_mean, thirds(window_pct)))
    difference_pct = max(means) - min(means)
    if difference_pct > MAX_TOLERANCE_PCT:
        return False
    if difference_pct <= MIN_TOLERANCE_PCT:
        return True
    standard_error_pct = _standard_deviation(window_pct) / sqrt(len(window_pct) / 3)  # of one third's mean
    if difference_pct <= NOISE_STANDARD_ERRORS * standard_error_pct:
        return True
    medians = list(map(median, thirds(window_pct)))  # one pause moves a third's mean, but not its median
    return max(medians) - min(medians) <= MIN_TOLERANCE_PCT


def _ends_are_typical(running_sums: Sequence[float], end_readings: int) -> bool:
    """Return whether the load at both ends of a window is like that elsewhere in it, so that its level held.

    The sum of the first `end_readings`, and that of the last, must lie within the range of the sums of as many
    consecutive readings further away. A window that is too short for this passes. `running_sums` holds the cumulative
    load before each of the window's readings, and after its last.
    """
    if len(running_sums) - 1 < MIN_ENDS_PER_WINDOW * end_readings:
        return True
    moving_sums = list(map(sub, running_sums[end_readings:], running_sums))
    slack = 2 * MIN_TOLERANCE_PCT * end_readings
    too_near = max(len(moving_sums) // 3, end_readings)  # an end is not compared with this many sums beside it
    ends_and_others = (moving_sums[-1], moving_sums[:-too_near]), (moving_sums[0], moving_sums[too_near:])
    return all(min(others) - slack <= end <= max(others) + slack for end, others in ends_and_others)


def find_gaps(samples_pct: bytes) -> Gaps | None:
    """Describe the recurring dips in utilization samples (one byte each), or return None if there are none.

    A sample is in a gap if it is far below the busy level, which is the mean of the highest samples. Each third of the
    samples must have both work and gaps.
    """
    levels = [level for level in range(100, -1, -1) if level in samples_pct]  # far quicker than sorting the samples
    if not levels or levels[-1] >= GAP_LEVEL * levels[0]:
        return None
    highest_first = chain.from_iterable(repeat(level, samples_pct.count(level)) for level in levels)
    busy_pct = _mean(list(islice(highest_first, max(len(samples_pct) // BUSY_SAMPLES_ONE_IN, 3))))
    gap_below_pct = GAP_LEVEL * busy_pct
    if busy_pct < LIGHT_LOAD_PCT:
        gap_below_pct = min(gap_below_pct, max(median(samples_pct) / 2, IDLE_PCT + 1))
    is_gap_by_level = (b"\1" * ceil(gap_below_pct)).ljust(256, b"\0")  # maps low levels to 1, others to 0
    is_gap = samples_pct.translate(is_gap_by_level)
    if busy_pct < MIN_BUSY_PCT or not all(0 in third and 1 in third for third in thirds(is_gap)):
        return None
    return _describe_gaps(is_gap, busy_pct)


def _describe_gaps(is_gap: bytes, busy_pct: float) -> Gaps:
    """Count and measure the dips in utilization. `is_gap` has a byte for each sample: 1 in a gap, and 0 at work.

    The gaps have ceased if the work since the last one has lasted far longer than any earlier work between them.
    """
    cycle_lengths = list(map(len, re.findall(b"\0+\1+", is_gap)))[1:-1]  # the first and the last may be cut short
    last_gap = is_gap.rindex(1)
    samples_since_gap = len(is_gap) - 1 - last_gap
    comparable_work = b"\0" * ceil(samples_since_gap / OUTLASTS)
    return Gaps(
        gap_count=is_gap.count(b"\0\1") + is_gap.count(1, 0, 1),  # those that follow work, and one at the very start
        share=is_gap.count(1) / len(is_gap),
        busy_pct=busy_pct,
        regular=len(cycle_lengths) >= REGULAR_CYCLES
        and _standard_deviation(cycle_lengths) <= REGULAR_SPREAD * _mean(cycle_lengths),
        have_ceased=comparable_work not in is_gap[:last_gap],
    )
