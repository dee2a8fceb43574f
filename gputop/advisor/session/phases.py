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
from typing import Literal, NamedTuple, get_args

from gputop.advisor.session.activity import IDLE_PCT, Activity
from gputop.advisor.session.history import History, reach
from gputop.median import median

PhaseName = Literal["idle", "warming", "steady", "periodic", "drifting", "erratic", "stalled", "unknown"]
_NAMES: tuple[PhaseName, ...] = get_args(PhaseName)
CHANGES_KEPT = 2000
STABLE = ("steady", "periodic")

# (seconds, readings): a window has at least both, so that slow logs get longer ones.
WINDOWS = ((600, 120), (300, 60), (150, 40), (80, 24), (40, 14), (25, 9), (15, 6))
RECENT = (8, 3)
LEVEL_TOLERANCE_PCT = (5, 20)  # thirds of a stable window differ by the first at no noise, the second at most
SWING_PCT = 12  # a larger standard deviation is periodic rather than steady
GAP_LEVEL = 0.25  # of the busy level: below it, a sample is a gap
NOTABLE_GAP_SHARE, RECURRING_GAPS = 0.05, 3
MIN_BUSY_PCT = 15  # under this, gaps cannot be told from rounding
REGULAR_CYCLES, REGULAR_SPREAD = 8, 0.4  # of the mean cycle; requests that come at random give about 0.7
OUTLASTS = 2
STALLED_SHARE = 0.8  # of the recent readings: the steps between saves show as single ones


class Gaps(NamedTuple):
    """Pauses in utilization that recur all through a window."""

    runs: int
    share: float
    busy_pct: float
    regular: bool  # steps and epochs keep their length, and requests do not
    outlasted: bool  # the present stretch of work is far longer than any before it


class Phase(NamedTuple):
    name: PhaseName
    window_start_s: float | None = None
    gaps: Gaps | None = None


class PhaseChanges:
    """When each phase began, oldest first. In columns, since a week of short jobs makes thousands for each GPU."""

    def __init__(self) -> None:
        self._times, self._names = array("d"), bytearray()

    def __len__(self) -> int:
        return len(self._times)

    def __getitem__(self, index: int) -> tuple[float, PhaseName]:
        return self._times[index], _NAMES[self._names[index]]

    def __iter__(self) -> Iterator[tuple[float, PhaseName]]:
        return zip(self._times, map(_NAMES.__getitem__, self._names))

    def add(self, began_s: float, name: PhaseName) -> None:
        self._times.append(began_s)
        self._names.append(_NAMES.index(name))
        del self._times[:-CHANGES_KEPT], self._names[:-CHANGES_KEPT]

    def pop(self) -> tuple[float, PhaseName]:
        return self._times.pop(), _NAMES[self._names.pop()]


def detect_phase(
    history: History, activity: Activity, since_s: float, power_limit_w: float | None, young: bool
) -> Phase:
    """From the readings since `since_s`. `young` says that the load began lately, so that unrest is warm-up."""
    first = max(bisect_left(history.times, since_s), reach(history.times, *WINDOWS[0]))
    times, load, by_util = _load(history, first, power_limit_w)
    if len(load) < RECENT[1] or times[-1] - times[0] < RECENT[0] / 2:
        return Phase("unknown")
    recent = reach(times, *RECENT)
    if by_util and max(load[recent:]) <= IDLE_PCT and not _within_usual_gap(load):
        return Phase("idle")
    if by_util and activity.waiting_share(times[recent], len(times) - recent) >= STALLED_SHARE:
        return Phase("stalled")
    starts = list(_window_starts(times))
    if not starts:
        return Phase("warming" if young and _thirds_climb(load) > 0 else "unknown")
    sums = [0.0, *accumulate(load)]
    for start in starts:
        if _keeps_its_level(load, sums, start, len(load) - recent):
            samples = b"".join(history.util_samples[bisect_left(history.times, times[start]) :])
            gaps = find_gaps(samples) if by_util else None
            if gaps and gaps.share >= NOTABLE_GAP_SHARE and gaps.runs >= RECURRING_GAPS:
                return Phase("periodic", times[start], gaps)
            if by_util and _mean(load[start:]) <= IDLE_PCT:
                return Phase("idle")
            if by_util and not gaps and median(load[start:]) <= IDLE_PCT:  # a rest that has only just ended
                continue
            recurs = not gaps or gaps.runs >= RECURRING_GAPS
            swings = recurs and all(_spread(third) > SWING_PCT for third in thirds(load[start:]))
            return Phase("periodic" if swings else "steady", times[start], gaps)
    return Phase("warming" if young else "drifting" if _thirds_climb(load[starts[-1] :]) else "erratic")


def _window_starts(times: Sequence[float]) -> Iterator[int]:
    shortest_s, fewest = WINDOWS[-1]
    if times[-1] - times[0] >= shortest_s - 0.05 and len(times) >= fewest:
        yield from dict.fromkeys(reach(times, *window) for window in WINDOWS)


def _load(history: History, first: int, limit_w: float | None) -> tuple[Sequence[float], Sequence[float], bool]:
    """Times and load in percent, and whether that is utilization. MIG and some logs offer only power."""
    for metric in ("util_pct", "power_w"):
        times: Sequence[float] = history.times[first:]
        values = history.columns[metric][first:].tolist()  # which is summed far faster
        if isnan(sum(values)):
            times, values = [t for t, v in zip(times, values) if not isnan(v)], [v for v in values if not isnan(v)]
        if values and metric == "util_pct":
            return times, values, True
        if values:
            scale = 100 / (limit_w or max(values) or 1)
            return times, [value * scale for value in values], False
    return (), (), False


def _within_usual_gap(load: Sequence[float]) -> bool:
    """Whether the present rest is no longer than those that this load has taken again and again."""
    if max(load) <= IDLE_PCT:
        return False
    _, *earlier, present = re.split(b"\x01+", bytes(value > IDLE_PCT for value in load))
    return len(earlier) >= 3 and len(present) <= 2 * sorted(map(len, earlier))[-2]


def thirds(values: Sequence[float]) -> list[Sequence[float]]:
    return [values[len(values) * part // 3 : len(values) * (part + 1) // 3] for part in range(3)]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _spread(values: Sequence[float]) -> float:
    return sqrt(max(sum(map(mul, values, values)) / len(values) - _mean(values) ** 2, 0))


def _thirds_climb(values: Sequence[float]) -> int:
    """1 if each third is above the one before, -1 if below, else 0."""
    a, b, c = map(_mean, thirds(values))
    step = LEVEL_TOLERANCE_PCT[0] / 2
    return (a + step < b < c - step) - (a - step > b > c + step)


def _keeps_its_level(load: Sequence[float], sums: list[float], start: int, recent: int) -> bool:
    """Whether the window's thirds agree, and its first and last seconds are each like some others in it."""
    window, (least, most) = load[start:], LEVEL_TOLERANCE_PCT
    means = list(map(_mean, thirds(window)))
    apart = max(means) - min(means)
    if apart > most:
        return False
    if apart > least and apart > 2.5 * _spread(window) / sqrt(len(window) / 3):
        medians = list(map(median, thirds(window)))  # one pause moves a third's mean, but not its median
        if max(medians) - min(medians) > least:
            return False
    if len(window) < 2.5 * recent:
        return True
    stretches = list(map(sub, sums[start + recent :], sums[start:]))
    slack, third = 2 * least * recent, len(stretches) // 3
    ends = (stretches[-1], stretches[: -max(third, recent)]), (stretches[0], stretches[max(third, recent) :])
    return all(min(others) - slack <= end <= max(others) + slack for end, others in ends)


def find_gaps(samples: bytes) -> Gaps | None:
    levels = [level for level in range(100, -1, -1) if level in samples]  # far quicker than sorting the samples
    if not levels or levels[-1] >= GAP_LEVEL * levels[0]:
        return None
    highest_first = chain.from_iterable(repeat(level, samples.count(level)) for level in levels)
    busy_pct = _mean(list(islice(highest_first, max(len(samples) // 30, 3))))
    resting = samples.translate((b"\1" * ceil(GAP_LEVEL * busy_pct)).ljust(256, b"\0"))
    if busy_pct < MIN_BUSY_PCT or len(resting) < 3 or not all(0 in third and 1 in third for third in thirds(resting)):
        return None
    cycles = list(map(len, re.findall(b"\0+\1+", resting)))[1:-1]
    regular = len(cycles) >= REGULAR_CYCLES and _spread(cycles) <= REGULAR_SPREAD * _mean(cycles)
    present = len(resting) - 1 - resting.rindex(1)
    runs, outlasted = (
        resting.count(b"\0\1") + resting[0],
        bytes(ceil(present / OUTLASTS)) not in resting[: resting.rindex(1)],
    )
    return Gaps(runs, resting.count(1) / len(resting), busy_pct, regular, outlasted)
