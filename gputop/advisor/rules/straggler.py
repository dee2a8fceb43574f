"""Ranks move in step, so the slowest sets the pace. It is the one that does not wait for the others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.slow_rank import slow_rank
from gputop.advisor.rules.throttling import regain
from gputop.advisor.rules.waste import profiler
from gputop.advisor.session.activity import MIN_PAUSE_S
from gputop.advisor.session.history import mean, reach
from gputop.advisor.session.phases import thirds
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import Estimate, up_to
from gputop.median import median
from gputop.samples import FAULT_SLOWDOWN, POWER_CAP, THERMAL_SLOWDOWN
from gputop.units import number, percent, watts

RULE = "straggler"
WINDOWS = ((18, 9), (75, 24))  # seconds and readings; each third of one must tell the same story
SPINNING_PCT = 80
SLOW_CLOCK_SHARE, UNHINDERED_CLOCK_SHARE = 0.88, 0.78  # healthy cards differ, when only some are at their power limit
BEHIND_PCT = 10
SAVING_PCT = 18  # a rank that works even less is saving between steps
SAME_WORK_POWER = 1.25  # ranks that spin draw little more than the one that they wait for; busier stages draw more
MORE_WORK = 1.2
FALLEN_SHARE = 0.92
CHECK_THE_CARD = "Leave this GPU out or move the job, and have the card checked."

Thirds = Sequence[float]


class Lag(NamedTuple):
    title: str
    evidence: str
    action: str
    gain: Estimate
    sure: bool = True
    paste: str | None = None


class Window:
    """The ranks' recent figures, each as the means of three parts."""

    def __init__(self, ranks: Sequence[GpuTrack], start_s: float) -> None:
        self.ranks, self.start_s = ranks, start_s
        self._figures: dict[tuple[GpuTrack, str], Thirds] = {}

    def of(self, track: GpuTrack, metric: str) -> Thirds:
        if (track, metric) not in self._figures:
            values = track.history.since(metric, self.start_s)
            self._figures[track, metric] = [sum(part) / len(part) for part in thirds(values)] if len(values) > 2 else ()
        return self._figures[track, metric]

    def outlier(self, metric: str, sign: int) -> tuple[GpuTrack, Thirds, Thirds] | None:
        """The lowest rank, or with a sign of -1 the highest, with its figures and the others' medians."""
        figures = {track: self.of(track, metric) for track in self.ranks}
        if not all(figures.values()):
            return None
        odd = min(figures, key=lambda track: sign * sum(figures[track]))
        own = figures.pop(odd)
        return odd, own, [median(part) for part in zip(*figures.values())]

    def others(self, odd: GpuTrack, metric: str) -> float | None:
        means = [value for track in self.ranks if track is not odd and (value := mean(self.of(track, metric)))]
        return median(means) if means else None


def straggler(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if measured := slow_rank(seen):
        return measured
    ranks = [track for track in seen.ranks if track.gpu.status == "ok" and track.activity.worked_s]
    if len(ranks) < 2 or len({track.gpu.device.name for track in ranks}) > 1:
        return None
    for window in windows(ranks, seen.time_s):
        if found := slow_clock(window) or late(seen, window) or overloaded(window):
            return _advice(seen, earlier, window, *found)
    return None


def windows(ranks: Sequence[GpuTrack], time_s: float) -> Iterator[Window]:
    """The short one finds it soon, and the long one holds it through a hiccup."""
    times = ranks[0].history.times
    for seconds, readings in WINDOWS:
        start_s = times[reach(times, seconds, readings)]
        if len(times) >= readings and time_s - start_s >= seconds - 2 and _all_at_work(ranks, start_s, time_s):
            yield Window(ranks, start_s)


def _advice(
    seen: Observation, earlier: Mapping[str, Advice], window: Window, slow: GpuTrack, lag: Lag
) -> Advice | None:
    ranks, start_s = window.ranks, window.start_s
    before_w = median(track.activity.working_power_w for track in ranks if track is not slow)
    now_w = window.others(slow, "power_w")
    fell = now_w is not None and now_w <= FALLEN_SHARE * before_w
    # A log does not say whether its GPUs share a job, unless the others slowed down with this one.
    shown = (fell and (lag.sure or len(ranks) > 2)) or _others_only_spin(window, slow)
    if len(seen.tracks) == 1 and not shown:
        title = f"If these GPUs run one job, GPU {slow.index} holds the others back: {lag.title}"
        return Advice(RULE, "info", title, (lag.evidence,), gpus=(slow.index,), title_names_gpus=True)
    evidence = [f"{lag.evidence}, over {seen.length(seen.time_s - start_s)}"]
    if fell:
        evidence.append(f"the others fell from {watts(before_w)} to {watts(now_w)}: they wait for it")
    if "link-degraded" in earlier and slow.index in earlier["link-degraded"].gpus:
        evidence.append(earlier["link-degraded"].title)
    return Advice(
        RULE,
        "warning" if lag.sure or fell else "suggestion",
        f"GPU {slow.index} holds the other {'one' if len(ranks) == 2 else len(ranks) - 1} back: {lag.title}",
        tuple(evidence),
        lag.action,
        lag.paste,
        confidence="high" if lag.sure and len(seen.tracks) > 1 else "medium",
        grade="nvml" if slow.last_reading.sm_active_pct is None else "counters",
        effect={"speedup": lag.gain},
        gpus=(slow.index,),
        title_names_gpus=True,
    )


def _all_at_work(ranks: Sequence[GpuTrack], start_s: float, time_s: float) -> bool:
    """In a checkpoint or at start-up one rank rests and the others wait, too."""
    for activity in (track.activity for track in ranks):
        paused = activity.pauses and activity.pauses[-1].kind != "light" and activity.pauses[-1].end_s > start_s
        stopped = activity.state in ("resting", "waiting") and activity.is_pausing(time_s)
        if paused or stopped or (activity.began_s or time_s) > start_s:
            return False
    return True


def _others_only_spin(window: Window, slow: GpuTrack) -> bool:
    """As busy as the slow one by utilization, and clearly less by the counters."""
    own, others = mean(window.of(slow, "sm_active_pct")), window.others(slow, "sm_active_pct")
    return bool(own and others and own >= MORE_WORK * others and (window.others(slow, "util_pct") or 0) >= SPINNING_PCT)


def slow_clock(window: Window) -> tuple[GpuTrack, Lag] | None:
    if not (found := window.outlier("sm_clock_mhz", 1)):
        return None
    slow, own, others = found
    mask, hindered = slow.last_reading.throttle_mask or 0, slow.hardware.hindered_at_s >= window.start_s
    share = SLOW_CLOCK_SHARE if hindered else UNHINDERED_CLOCK_SHARE
    if not min(own) or any(a > share * b for a, b in zip(own, others)):
        return None
    if (mean(window.of(slow, "util_pct")) or 0) < (window.others(slow, "util_pct") or 0) - BEHIND_PCT:
        return None
    causes = (THERMAL_SLOWDOWN, "it is too hot"), (FAULT_SLOWDOWN, "it is braked"), (POWER_CAP, "it is power-capped")
    return slow, Lag(
        next((cause for bits, cause in causes if mask & bits), "its clock is low"),
        f"it runs at {number(sum(own) / 3, ' MHz')} and the others at {number(sum(others) / 3)}",
        CHECK_THE_CARD,
        regain(sum(others) / sum(own)),
    )


def late(seen: Observation, window: Window) -> tuple[GpuTrack, Lag] | None:
    """Its GPU rests while its host prepares the step, and the others spin meanwhile."""
    if not (found := window.outlier("util_pct", 1)):
        return None
    slow, own, others = found
    if min(others) < SPINNING_PCT or not all(SAVING_PCT < a <= b - BEHIND_PCT for a, b in zip(own, others)):
        return None
    waits = any(track.activity.waiting_share(window.start_s, 1) for track in window.ranks)
    if waits and slow.history.interval_s > MIN_PAUSE_S / 2:  # readings this far apart cannot tell it from a save
        return None
    own_w, others_w = mean(window.of(slow, "power_w")), window.others(slow, "power_w")
    if not own_w or not others_w or others_w > SAME_WORK_POWER * own_w:
        return None
    return slow, Lag(
        "it waits for its host",
        f"it is busy {percent(sum(own) / 3)} of the time and the others {percent(sum(others) / 3)}, at like power",
        "Find what only this rank does on the CPU: logging, a slow shard of the data, or cores that it has to share.",
        up_to(sum(others) / sum(own)),
        paste=profiler(seen, *seen.job.processes_on(slow.index)[:1]) if seen.job else None,
    )


def overloaded(window: Window) -> tuple[GpuTrack, Lag] | None:
    """All read as busy, but only one of them works all the time."""
    counted = window.outlier("sm_active_pct", -1)
    if not (found := counted or window.outlier("power_w", -1)):
        return None
    slow, own, others = found
    busy = all(min(window.of(track, "util_pct"), default=0) >= SPINNING_PCT for track in window.ranks)
    if not busy or not min(others) or any(a < MORE_WORK * b for a, b in zip(own, others)):
        return None
    figure = percent if counted else watts
    ranks, ratio = len(window.ranks), sum(own) / sum(others)
    return slow, Lag(
        "it has more to do",
        f"{'SMs active' if counted else 'power'}: {figure(sum(own) / 3)} here, {figure(sum(others) / 3)} on the others",
        "Even out the work: batch by length, move layers off this stage, or take other processes off this GPU.",
        up_to(ratio * ranks / (ratio + ranks - 1)),
        sure=False,
    )
