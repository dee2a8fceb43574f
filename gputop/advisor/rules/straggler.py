"""Ranks move in step, so the slowest one sets the pace. It is the one that does not wait for the others."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.py_spy import profiler_command
from gputop.advisor.rules.slow_rank import slow_rank
from gputop.advisor.rules.throttling import speedup_at_clock
from gputop.advisor.session.activity import MIN_PAUSE_S
from gputop.advisor.session.history import mean, window_start
from gputop.advisor.session.phases import thirds
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.throttle_reasons import throttle_reasons
from gputop.estimate.ranges import Estimate, up_to
from gputop.units import number, percent, watts

RULE = "straggler"
WINDOWS = ((18, 9), (75, 24))  # the least seconds and readings; a lag must show in each third of a window
WINDOW_SLACK_S = 2  # a window may be this much shorter, as readings do not fall exactly on its start
SPINNING_PCT = 80  # a rank that waits for another reads at least this utilization
# A clock is slow at this share of the others'. Healthy GPUs differ when only some are at their power limit, so one
# that shows no sign of throttling has to be slower still.
SLOW_CLOCK_SHARE, UNTHROTTLED_CLOCK_SHARE = 0.88, 0.78
BEHIND_PCT = 10  # points of utilization by which a late rank trails the others
CHECKPOINTING_PCT = 18  # a rank whose utilization is even lower is saving between steps
SAME_WORK_POWER = 1.25  # spinning ranks draw up to this times the power of the slow one; busier stages draw more
MORE_WORK = 1.2  # times the others' SM activity or power
FALLEN_POWER_SHARE = 0.92  # the others' power has fallen if it is down to this share of what it was
CHECK_THE_CARD = "Leave this GPU out or move the job, and have the card checked."

Thirds = Sequence[float]  # the means of the first, second and last third of a window


class Lag(NamedTuple):
    """Why one rank is slow, and what to do about it."""

    title: str  # follows "GPU 2 holds the other 3 back:"
    evidence: str
    action: str
    host_action: str  # the action if every GPU of a host is slow
    speedup: Estimate  # of the job, if the rank kept up
    is_conclusive: bool = True  # False if the same readings could also come from unrelated jobs
    paste: str | None = None


class Window:
    """The readings of some ranks since `start_s`. Two windows with the same start may share a `cache`."""

    def __init__(
        self, ranks: Sequence[GpuTrack], start_s: float, cache: dict[tuple[GpuTrack, str], Thirds] | None = None
    ) -> None:
        self.ranks, self.start_s = ranks, start_s
        self.cache = {} if cache is None else cache

    def means_by_third(self, track: GpuTrack, metric: str) -> Thirds:
        """Return a GPU's mean of a metric in each third of the window, or nothing with fewer than three readings."""
        if (track, metric) not in self.cache:
            values = track.history.since(metric, self.start_s)
            self.cache[track, metric] = [sum(part) / len(part) for part in thirds(values)] if len(values) > 2 else ()
        return self.cache[track, metric]

    def outlier(self, metric: str, highest: bool = False) -> tuple[GpuTrack, Thirds, Thirds] | None:
        """Return the rank that is lowest (or `highest`) in a metric, its means, and the medians of the others'.

        Both have a value for each third of the window. Return None if any rank lacks readings.
        """
        means = {track: self.means_by_third(track, metric) for track in self.ranks}
        if not all(means.values()):
            return None
        choose = max if highest else min
        outlier = choose(means, key=lambda track: sum(means[track]))
        own = means.pop(outlier)
        return outlier, own, [median(third) for third in zip(*means.values())]

    def median_of_others(self, excluded: GpuTrack, metric: str) -> float | None:
        """Return the median of a metric over every rank but `excluded`."""
        means = [
            value
            for track in self.ranks
            if track is not excluded and (value := mean(self.means_by_third(track, metric)))
        ]
        return median(means) if means else None


def straggler(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Find a rank that slows the others: by step times measured inside the job, or else by the GPUs' readings."""
    if measured := slow_rank(observation):
        return measured
    ranks = [track for track in observation.ranks if track.gpu.status == "ok" and track.activity.worked_s]
    if len(ranks) < 2 or len({track.gpu.device.name for track in ranks}) > 1:
        return None
    for window in windows(ranks, observation.time_s):
        if found := find_slow_clock(window) or find_late_rank(observation, window) or find_overloaded_rank(window):
            slow, lag = found
            return _advice(observation, earlier, window, slow, lag)
    return None


def windows(ranks: Sequence[GpuTrack], time_s: float) -> Iterator[Window]:
    """Yield the recent windows in which all ranks worked: a short one to find a lag soon, then a long, steadier one."""
    times = ranks[0].history.times
    for seconds, readings in WINDOWS:
        start_s = times[window_start(times, seconds, readings)]
        is_long_enough = len(times) >= readings and time_s - start_s >= seconds - WINDOW_SLACK_S
        if is_long_enough and all(_worked_throughout(track, start_s, time_s) for track in ranks):
            yield Window(ranks, start_s)


def _worked_throughout(track: GpuTrack, start_s: float, time_s: float) -> bool:
    """Return whether a GPU has worked since `start_s` without a stop, which would be mistaken for a lag.

    Start-up and checkpoints are stops. A pause at a "light" load, such as an evaluation, is not.
    """
    activity = track.activity
    last_pause = activity.pauses[-1] if activity.pauses else None
    has_paused = last_pause is not None and last_pause.kind != "light" and last_pause.end_s > start_s
    has_paused = has_paused or activity.short_stop_ended_s > start_s
    is_pausing = activity.state in ("resting", "waiting") and activity.is_pausing(time_s)
    began_later = (activity.began_s or time_s) > start_s
    return not (has_paused or is_pausing or began_later)


def _advice(
    observation: Observation, earlier: Mapping[str, Advice], window: Window, slow: GpuTrack, lag: Lag
) -> Advice:
    """Return the advice that the `slow` GPU holds the others back, for the reason in `lag`.

    It is only a remark if the GPUs may be running separate jobs. `earlier` has the advice of the rules that have
    already run, of which a degraded link is quoted as evidence.
    """
    is_one_job = len(observation.tracks) > 1
    if not is_one_job and not _others_wait(window, slow, lag):  # a log does not say whether its GPUs share a job
        title = f"If these GPUs run one job, GPU {slow.index} holds the others back: {lag.title}"
        return Advice(RULE, "info", title, (lag.evidence,), gpus=(slow.index,), title_names_gpus=True)
    evidence = [f"{lag.evidence}, over {observation.length(observation.time_s - window.start_s)}"]
    if power_fall := _describe_power_fall(window, slow):
        evidence.append(power_fall)
    if "link-degraded" in earlier and slow.index in earlier["link-degraded"].gpus:
        evidence.append(earlier["link-degraded"].title)
    other_count = len(window.ranks) - 1
    return Advice(
        RULE,
        "warning" if lag.is_conclusive or power_fall else "suggestion",
        f"GPU {slow.index} holds the other {'one' if other_count == 1 else other_count} back: {lag.title}",
        tuple(evidence),
        lag.action,
        lag.paste,
        confidence="high" if lag.is_conclusive and is_one_job else "medium",
        grade="nvml" if slow.last_reading.sm_active_pct is None else "counters",
        effect={"speedup": lag.speedup},
        gpus=(slow.index,),
        title_names_gpus=True,
    )


def _describe_power_fall(window: Window, slow: GpuTrack) -> str | None:
    """Return a line of evidence if the other ranks now draw clearly less than their usual power at work."""
    before_w = median(track.activity.working_power_w for track in window.ranks if track is not slow)
    now_w = window.median_of_others(slow, "power_w")
    if now_w is None or now_w > FALLEN_POWER_SHARE * before_w:
        return None
    return f"the others fell from {watts(before_w)} to {watts(now_w)}: they wait for it"


def _others_wait(window: Window, slow: GpuTrack, lag: Lag) -> bool:
    """Return whether the readings show that the other GPUs wait for the slow one, and so run the same job.

    They do if their power has fallen, or if they read as busy while their SMs do little.
    """
    # The power of a single other GPU may fall for reasons of its own.
    could_be_chance = not lag.is_conclusive and len(window.ranks) == 2
    if not could_be_chance and _describe_power_fall(window, slow):
        return True
    return _others_only_spin(window, slow)


def _others_only_spin(window: Window, slow: GpuTrack) -> bool:
    """Return whether the other ranks read as busy, while their SM activity is clearly below the slow one's."""
    own_sm_pct, others_sm_pct = (
        mean(window.means_by_third(slow, "sm_active_pct")),
        window.median_of_others(slow, "sm_active_pct"),
    )
    if not own_sm_pct or not others_sm_pct:
        return False
    return own_sm_pct >= MORE_WORK * others_sm_pct and (window.median_of_others(slow, "util_pct") or 0) >= SPINNING_PCT


def find_slow_clock(window: Window) -> tuple[GpuTrack, Lag] | None:
    """Find a rank that is as busy as the others, but runs at a clearly lower clock in each third of the window."""
    if not (outlier := window.outlier("sm_clock_mhz")):
        return None
    slow, own, others = outlier
    was_throttled = slow.hardware.throttled_at_s >= window.start_s
    slow_share = SLOW_CLOCK_SHARE if was_throttled else UNTHROTTLED_CLOCK_SHARE
    if not min(own) or any(own_mhz > slow_share * others_mhz for own_mhz, others_mhz in zip(own, others)):
        return None
    if (mean(window.means_by_third(slow, "util_pct")) or 0) < (
        window.median_of_others(slow, "util_pct") or 0
    ) - BEHIND_PCT:
        return None  # a GPU with little to do lowers its clock by itself
    return slow, Lag(
        _low_clock_cause(slow),
        f"it runs at {number(sum(own) / 3, ' MHz')} and the others at {number(sum(others) / 3)}",
        CHECK_THE_CARD,
        "Move the job off this host, and have its cooling and its power supply checked.",
        speedup_at_clock(sum(others) / sum(own)),
    )


def _low_clock_cause(track: GpuTrack) -> str:
    """Return a few words on why a GPU's clock is low, by the reasons in its last reading."""
    reasons = throttle_reasons(track.last_reading.throttle_mask)
    if reasons.heat:
        return "it is too hot"
    if reasons.power_brake:
        return "a power brake slows it"
    return "it is power-capped" if reasons.power_cap else "its clock is low"


def find_late_rank(observation: Observation, window: Window) -> tuple[GpuTrack, Lag] | None:
    """Find a rank whose GPU idles while its host prepares each step, and for which the other GPUs spin.

    Its utilization must trail theirs in each third of the window. If they draw much more power than it does, they are
    not spinning but have more work.
    """
    if not (outlier := window.outlier("util_pct")):
        return None
    slow, own, others = outlier
    is_behind = all(CHECKPOINTING_PCT < own_pct <= others_pct - BEHIND_PCT for own_pct, others_pct in zip(own, others))
    if min(others) < SPINNING_PCT or not is_behind:
        return None
    any_waited = any(track.activity.waiting_share(window.start_s, reading_count=1) > 0 for track in window.ranks)
    if any_waited and slow.history.interval_s > MIN_PAUSE_S / 2:  # readings this far apart cannot rule out a checkpoint
        return None
    own_w, others_w = mean(window.means_by_third(slow, "power_w")), window.median_of_others(slow, "power_w")
    if not own_w or not others_w or others_w > SAME_WORK_POWER * own_w:
        return None
    processes = observation.job.processes_on(slow.index) if observation.job else []
    action = "Find what only this {} does on the CPU: logging, a slow shard of the data, or cores that it has to share."
    return slow, Lag(
        "it waits for its host",
        f"it is busy {percent(sum(own) / 3)} of the time and the others {percent(sum(others) / 3)}, at similar power",
        action.format("rank"),
        action.format("host"),
        up_to(sum(others) / sum(own)),
        paste=profiler_command(observation, processes[0]) if processes else None,
    )


def find_overloaded_rank(window: Window) -> tuple[GpuTrack, Lag] | None:
    """Find a rank with more work than the others: all read as busy, but its SM activity or its power is higher."""
    by_counters = window.outlier("sm_active_pct", highest=True)
    if not (outlier := by_counters or window.outlier("power_w", highest=True)):
        return None
    slow, own, others = outlier
    all_busy = all(min(window.means_by_third(track, "util_pct"), default=0) >= SPINNING_PCT for track in window.ranks)
    if not all_busy or not min(others) or any(mine < MORE_WORK * theirs for mine, theirs in zip(own, others)):
        return None
    label, as_text = ("SMs active", percent) if by_counters else ("power", watts)
    rank_count, work_ratio = len(window.ranks), sum(own) / sum(others)
    action = "Even out the work: batch by length, move layers off this stage, or take other processes off this GPU."
    return slow, Lag(
        "it has more to do",
        f"{label}: {as_text(sum(own) / 3)} here, {as_text(sum(others) / 3)} on the others",
        action,
        action,
        up_to(work_ratio * rank_count / (work_ratio + rank_count - 1)),  # if all the work were shared evenly
        is_conclusive=False,
    )
