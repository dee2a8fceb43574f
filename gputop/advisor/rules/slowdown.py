"""A job that has become slower than it was, by its logged steps or by a gradual fall in utilization."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.session.activity import IDLE_PCT
from gputop.advisor.session.history import mean
from gputop.advisor.session.step_rates import StepRate
from gputop.advisor.session.track import GpuTrack
from gputop.units import duration, percent, three_digits

RULE = "slowdown"
SLOWER_SHARE, WARNING_SHARE = 0.7, 0.5  # of the earlier speed
LEAST_RATES, LEAST_RECENT_RATES = 12, 6  # each covers 10 s or more
LEAST_RUN_S = 180
LEAST_PARTS, MOST_PARTS, READINGS_PER_PART = 12, 32, 3  # into which a run is cut, to follow its utilization
LEAST_FALL_PCT = 15
BUSY_PCT, RECENT_READINGS = 75, 8  # a GPU that is this busy now cannot have lost much of its utilization
# These are shares of the whole fall. Evaluations and new stages take nearly all of it in one or two moments, and a
# load that comes and goes wins much of it back.
SUDDEN_SHARE, RECOVERED_SHARE = 0.7, 0.25
MEMORY_JUMP_SHARE = 0.1  # a new stage or another job changes the memory by more than this
ACTION = (
    "Look for something that grows with every step, such as a list, a graph or a cache, and for a host that swaps or "
    "has become busy. If a restart from a checkpoint restores the speed, the cause is in the job."
)


class Fall(NamedTuple):
    """A fall in a job's rate of steps, or in its utilization, since `start_s`."""

    start_s: float
    before: float
    now: float


def slowdown(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a job that has slowed down. Its logged steps decide if there are enough, and otherwise its utilization."""
    job = observation.job
    rates = job.step_rates.rates if job else []
    has_rates = len(rates) >= LEAST_RATES
    fall = _fall_in_rate(rates) if has_rates else _fall_in_utilization(observation)
    if fall is None or observation.server or (observation.may_serve and observation.has_commands):
        return None
    if first_actionable(earlier, "thermal-throttle", "power-throttle", "link-degraded", "hang", "straggler"):
        return None
    if any(_has_memory_jumped(track, fall.start_s) for track in observation.tracks):
        return None
    span = duration(observation.time_s - fall.start_s)
    if has_rates:
        evidence = f"it logged {three_digits(fall.before)} steps/s at first, and {three_digits(fall.now)} after {span}"
    else:
        evidence = f"utilization fell gradually from {percent(fall.before)} to {percent(fall.now)} in {span}"
    if observation.may_serve and not has_rates:
        return Advice(
            RULE, "info", "Either the job slows down, or it is a server with ever fewer requests", (evidence,)
        )
    return _advice(observation, fall, evidence, has_rates)


def _advice(observation: Observation, fall: Fall, evidence: str, is_from_steps: bool) -> Advice:
    """Return the advice on a job that has slowed down."""
    share = fall.now / fall.before
    pid = observation.job.root.known_pid if observation.job and not observation.origin.log_format else None
    has_memory = any(track.memory_peak_bytes for track in observation.tracks)
    same_stage = ("its memory did not jump, as it would for a new stage or another job",) if has_memory else ()
    return Advice(
        RULE,
        "warning" if share <= WARNING_SHARE else "suggestion",
        f"Find what slows the job down: it runs at {'' if is_from_steps else '~'}{percent(100 * share)} of its "
        "earlier speed",
        (evidence, *same_stage),
        f"{ACTION} `gputop -p {pid or 'PID'}` shows where its time goes.",
        confidence="high" if is_from_steps else "medium",
        grade="job" if is_from_steps else "nvml",
        silences=() if observation.job else ("input-starved",),  # which in a log cannot name a cause
    )


def _fall_in_rate(rates: Sequence[StepRate]) -> Fall | None:
    """Return the fall if nearly all the recent rates are well under the usual one of the run's first third."""
    first_third = [rate.steps_per_s for rate in rates[: len(rates) // 3]]
    recent = sorted(rate.steps_per_s for rate in rates[-max(len(rates) // 6, LEAST_RECENT_RATES) :])
    before, second_fastest = median(first_third), recent[-2]
    if second_fastest > SLOWER_SHARE * before:
        return None
    return Fall(rates[0].start_s, before, median(recent))


def _fall_in_utilization(observation: Observation) -> Fall | None:
    """Return the gradual fall in the utilization of the job's GPUs, if every working one shows it."""
    if not observation.tracks or observation.is_shared or observation.phase in ("idle", "stalled"):
        return None
    falls = []
    for track in observation.working:
        fall = _gradual_fall(track)
        if fall is None:
            return None
        falls.append(fall)
    return None if observation.may_be_desktop else falls[0]


def _gradual_fall(track: GpuTrack) -> Fall | None:
    """Return the fall in one GPU's utilization since its job began to work, if that came gradually and has lasted.

    Over a long run, a fall at its start looks sudden. So the run's first half and quarter are looked at too.
    """
    history, start_s = track.history, track.activity.began_s
    if start_s is None or track.read_at_s - start_s < LEAST_RUN_S:
        return None
    if (mean(history.columns["util_pct"][-RECENT_READINGS:]) or BUSY_PCT) >= BUSY_PCT:
        return None
    run_s = track.read_at_s - start_s
    thirds_pct = history.part_means("util_pct", start_s, track.read_at_s, 3)
    if len(thirds_pct) < 3 or thirds_pct[0] - thirds_pct[-1] < LEAST_FALL_PCT / 3:  # a quick way out for a level load
        return None
    levels_pct = _levels_pct(track, start_s, run_s)
    if not levels_pct or not _has_fallen_for_good(levels_pct):
        return None
    if _is_gradual(levels_pct) or any(_is_gradual(_levels_pct(track, start_s, run_s / cut)) for cut in (2, 4)):
        return Fall(start_s, max(levels_pct), levels_pct[-1])
    return None


def _levels_pct(track: GpuTrack, start_s: float, span_s: float) -> list[float]:
    """Return the utilization in each part of a period, or nothing if it has too few readings.

    Each level is the median of three neighbouring parts, which removes single pauses.
    """
    parts = min(int(span_s / track.history.interval_s / READINGS_PER_PART), MOST_PARTS)
    if parts < LEAST_PARTS:
        return []
    means_pct = track.history.part_means("util_pct", start_s, start_s + span_s, parts)
    return [sorted(three)[1] for three in zip(means_pct, means_pct[1:], means_pct[2:])]


def _has_fallen_for_good(levels_pct: Sequence[float]) -> bool:
    """Return whether the last level is far below the highest, is still work, and was reached without a recovery."""
    before_pct, now_pct = max(levels_pct), levels_pct[-1]
    fall_pct = before_pct - now_pct
    if fall_pct < LEAST_FALL_PCT or not IDLE_PCT < now_pct <= SLOWER_SHARE * before_pct:
        return False
    rises_pct = (level - lowest for level, lowest in zip(levels_pct, accumulate(levels_pct, min)))
    return max(rises_pct) <= RECOVERED_SHARE * fall_pct


def _is_gradual(levels_pct: Sequence[float]) -> bool:
    """Return whether the levels fall, and not mostly in one or two moments. A moment may straddle two parts."""
    if len(levels_pct) < 3 or not _has_fallen_for_good(levels_pct):
        return False
    drops_pct = [earlier - later for earlier, later in zip(levels_pct, levels_pct[2:])]
    steepest = drops_pct.index(max(drops_pct))
    next_steepest_pct = max((drop for index, drop in enumerate(drops_pct) if abs(index - steepest) > 1), default=0)
    return drops_pct[steepest] + next_steepest_pct <= SUDDEN_SHARE * (max(levels_pct) - levels_pct[-1])


def _has_memory_jumped(track: GpuTrack, start_s: float) -> bool:
    """Return whether the GPU's used memory changed abruptly since `start_s`, after the job's first allocations."""
    sizes_bytes = track.history.part_means("memory_used_bytes", start_s, track.read_at_s, MOST_PARTS)[1:]
    return any(abs(later - earlier) > MEMORY_JUMP_SHARE * later for earlier, later in pairwise(sizes_bytes))
