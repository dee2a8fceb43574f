"""Sort a GPU's time into categories: productive, idle, paused and so on. docs/reference/report.md defines each."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from math import inf, isnan, nextafter
from statistics import median_low
from typing import Literal, NamedTuple

from gputop.advisor.observation import SATURATED_PCT
from gputop.advisor.session.activity import IDLE_PCT, MIN_LEVEL_PCT
from gputop.advisor.session.history import INTERVAL_READINGS
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.track import BREAK_INTERVALS, BREAK_MIN_S, GpuTrack

Category = Literal["productive", "gaps", "paused", "stalled", "warming", "idle", "lost", "unknown"]
CATEGORIES: tuple[Category, ...] = ("productive", "gaps", "paused", "stalled", "warming", "idle", "lost", "unknown")
PhaseOrPause = PhaseName | Literal["paused"]


class TimeSpan(NamedTuple):
    """A period in Unix seconds. Either end may be infinite."""

    start_s: float
    end_s: float


class PhaseStretch(NamedTuple):
    """A stretch of readings in one phase or pause."""

    start_s: float
    end_s: float
    doing: PhaseOrPause


class ClassifiedTime(NamedTuple):
    """A run of one GPU's readings, sorted into categories."""

    seconds: dict[str, float]  # by category
    until_s: float  # the time of the last reading
    stretches: Iterable[PhaseStretch] = ()  # for a timeline; it can be iterated only once


def classify_readings(
    track: GpuTrack, after_s: float, stop: int, starved_spans: Iterable[TimeSpan], only_shown: bool
) -> ClassifiedTime:
    """Sort the GPU's time into categories such as productive and idle, after `after_s` and before index `stop`.

    The category "gaps" is idle time between kernels, and is split off from productive time. In `starved_spans` the job
    waited for input, so there all the time in which no kernel ran counts as gaps. With `only_shown`, time counts only
    for the share of the GPU that the users named by -u had.
    """
    times, utils_pct, samples_pct = track.history.times, track.history.columns["util_pct"], track.history.util_samples
    seconds: dict[str, float] = dict.fromkeys(CATEGORIES, 0.0)
    first = max(bisect_right(times, after_s), 1)  # a reading stands for the time since the one before it
    if first >= stop:
        return ClassifiedTime(seconds, after_s)
    phases = _phase_of_each_reading(track, first, stop)
    starved = _indices_within(times, first, stop, starved_spans)
    video_spans = (TimeSpan(start_s, nextafter(end_s, inf)) for start_s, end_s in track.video_spans if end_s > after_s)
    coding_video = _indices_within(times, first, stop, video_spans)
    category: Category = "unknown"
    for index in reversed(range(first, stop)):  # backwards, so that an idle spell extends back to its first reading
        interval_s = times[index] - times[index - 1]
        if interval_s > BREAK_MIN_S and _follows_missing_readings(times, index):
            category, phases[index - first] = "unknown", None
            continue
        if only_shown:
            interval_s *= track.shown_share_at(times[index - 1])
        category = _category(phases[index - first], utils_pct[index], category)
        if index in coding_video:  # which utilization does not show
            category = "productive"
        elif category == "idle":
            phases[index - first] = "idle"
        elif category == "productive":
            gap_share = 1 - utils_pct[index] / 100 if index in starved else _gap_share(samples_pct[index])
            seconds["gaps"] += interval_s * gap_share
            interval_s -= interval_s * gap_share
        seconds[category] += interval_s
    return ClassifiedTime(seconds, times[stop - 1], _runs_of_phases(times[first - 1 : stop], phases))


def _category(phase: PhaseOrPause | None, util_pct: float, next_category: Category) -> Category:
    """Return how the time of one reading is counted, given the GPU's phase (pattern of load) and utilization.

    An idle phase is recognised late, so an idle reading also counts as idle if the reading after it does.
    """
    if phase == "paused" or phase == "stalled":
        return phase
    if isnan(util_pct):  # the phase then comes from power, which can be as steady when idle as when busy
        return "unknown"
    if util_pct <= IDLE_PCT and (next_category == "idle" or phase == "unknown"):
        return "idle"
    if phase == "unknown":
        return "unknown"
    if phase == "warming" and util_pct < SATURATED_PCT:
        return "warming"
    if phase == "idle" and util_pct < MIN_LEVEL_PCT:
        return "idle"
    return "productive"


def _gap_share(samples_pct: bytes) -> float:
    """Return the share of a reading's time that the GPU idled between steps, from its utilization samples.

    Only very low samples are gaps, and each counts for the part of its time in which no kernel ran.
    """
    if min(samples_pct) >= MIN_LEVEL_PCT:  # the usual case, and much quicker
        return 0
    return sum(1 - pct / 100 for pct in samples_pct if pct < MIN_LEVEL_PCT) / len(samples_pct)


def _follows_missing_readings(times: Sequence[float], index: int) -> bool:
    """Return whether the interval before that reading is many times as long as the intervals before it."""
    earlier_times = times[max(index - INTERVAL_READINGS, 0) : index]
    intervals_s = [later - earlier for earlier, later in pairwise(earlier_times)]
    return bool(intervals_s) and times[index] - times[index - 1] > BREAK_INTERVALS * median_low(intervals_s)


def _indices_within(times: Sequence[float], first: int, stop: int, spans: Iterable[TimeSpan]) -> set[int]:
    """Return the indices, from `first` up to `stop`, of the times that lie in any of the spans."""
    indices: set[int] = set()
    for start_s, end_s in spans:
        indices.update(range(bisect_left(times, start_s, first, stop), bisect_left(times, end_s, first, stop)))
    return indices


def _phase_of_each_reading(track: GpuTrack, first: int, stop: int) -> list[PhaseOrPause | None]:
    """Return the phase of each reading from index `first` up to `stop`, or "paused" for those within a pause."""
    times = track.history.times
    phases: list[PhaseOrPause | None] = ["unknown"] * (stop - first)
    end = stop
    for began_s, name in reversed(track.phase_changes):
        start = bisect_left(times, began_s, first, end)
        phases[start - first : end - first] = [name] * (end - start)
        if start == first:
            break
        end = start
    pauses = [TimeSpan(pause.start_s, pause.end_s) for pause in track.pauses if pause.end_s >= times[first]]
    for index in _indices_within(times, first, stop, pauses):
        phases[index - first] = "paused"
    return phases


def _runs_of_phases(times: Sequence[float], phases: Sequence[PhaseOrPause | None]) -> Iterator[PhaseStretch]:
    """Yield the start, the end and the phase of each run of readings in one phase. Runs of None are skipped.

    A reading covers the time since the one before it, so `times` begins one reading earlier than `phases`.
    """
    start = 0
    for phase, run in groupby(phases):
        end = start + len(list(run))
        if phase:
            yield PhaseStretch(times[start], times[end], phase)
        start = end
