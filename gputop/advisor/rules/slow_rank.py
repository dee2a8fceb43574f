"""The part of the straggler rule that finds the slow rank by the probe's timers."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation, mean_between_pauses
from gputop.advisor.session.steps import Rank
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import up_to
from gputop.units import percent, short_time

RULE = "straggler"
LEAST_LAG_SHARE, WARNING_LAG_SHARE = 0.15, 0.2  # of a step
IN_STEP_SHARE = 0.1  # ranks whose step times differ by more do not wait for each other
MAX_GAIN = 20
BETWEEN_PASSES_CAUSE = "it is busy between passes"
BETWEEN_PASSES_ACTION = "Find what only this rank does in each step, such as logging, and do it less."


class TimedLag(NamedTuple):
    """How long one rank delays each step, and why."""

    rank: Rank
    lag_s: float
    evidence: str
    cause: str
    action: str


def slow_rank(observation: Observation) -> Advice | None:
    """Return advice about the rank that the others wait for, by the step times measured inside each process.

    Return None if none lags by much, or if the ranks' steps differ in length, so that they cannot be synchronized.
    """
    ranks = [rank for rank in observation.probed_ranks if rank.step and rank.facts.rank is not None]
    if observation.step is None or len(ranks) < 2:
        return None
    step_s = observation.step.step_s
    if any(abs(_time_s(rank, "step_s") - step_s) > IN_STEP_SHARE * step_s for rank in ranks):
        return None
    for lag in _possible_lags(observation, ranks):
        if lag.lag_s >= LEAST_LAG_SHARE * step_s:
            return _advice(observation, lag, len(ranks) - 1, step_s)
    return None


def _possible_lags(observation: Observation, ranks: Sequence[Rank]) -> list[TimedLag]:
    """Return the rank that delays the steps most by each measure, with the most telling measure first.

    The measures are its wait for data and, on the CPU only, the others' wait for it in the backward and forward pass.
    """
    on_cpu = observation.probe is not None and observation.probe.device == "cpu"
    late_data = max((_late_data(observation, ranks, rank, on_cpu) for rank in ranks), key=lambda lag: lag.lag_s)
    if not on_cpu:  # on CUDA the host only queues the passes, so its time in them says nothing
        return [late_data]
    return [late_data, _shortest_backward(ranks), _shortest_forward(ranks)]


def _advice(observation: Observation, lag: TimedLag, other_count: int, step_s: float) -> Advice:
    slow = lag.rank
    return Advice(
        RULE,
        "warning" if lag.lag_s >= WARNING_LAG_SHARE * step_s else "suggestion",
        f"{slow.name.capitalize()} holds the other {'one' if other_count == 1 else other_count} back: {lag.cause}",
        (lag.evidence, f"a step takes {short_time(step_s)} on every rank; {slow.name} is pid {slow.facts.pid}"),
        lag.action,
        confidence="high",
        grade="probe",
        suggest={"rank": slow.facts.rank or 0},
        effect={"speedup": up_to(step_s / max(step_s - lag.lag_s, step_s / MAX_GAIN))},
        gpus=tuple(track.index for track in _gpus_of(observation, slow)),
    )


def _time_s(rank: Rank, part: str) -> float:
    """Return a rank's time in one part of a step, such as "forward_s", or 0 if it was not timed."""
    return getattr(rank.step, part) or 0


def _excess_s(ranks: Sequence[Rank], rank: Rank, part: str) -> float:
    """Return how much longer a rank spends in one part of a step than the median of the others."""
    return _time_s(rank, part) - median(_time_s(other, part) for other in ranks if other is not rank)


def _late_data(observation: Observation, ranks: Sequence[Rank], rank: Rank, on_cpu: bool) -> TimedLag:
    """Return the delay that a rank causes by waiting longer for data than the others."""
    lag_s = _excess_s(ranks, rank, "data_wait_s")
    evidence = f"it waits {short_time(max(lag_s, 0))} a step longer for data than the others"
    if not on_cpu:
        # The host may wait for data while queued work runs. Only the time in which the GPU is idle is a delay.
        idle_share = _idle_share(observation, rank) or 0  # without readings, nothing shows that there is a delay
        lag_s = min(lag_s, idle_share * _time_s(rank, "step_s"))
        evidence += f", and its GPU is idle {percent(100 * idle_share)} of the time"
    action = "Find why its loader is slower: its shard, its disk, or cores that it shares."
    return TimedLag(rank, lag_s, evidence, "its data comes late", action)


def _idle_share(observation: Observation, rank: Rank) -> float | None:
    """Return the share of the recent steps' time in which the rank's GPUs ran nothing, or None without readings."""
    tracks = _gpus_of(observation, rank)
    working = [track for track in tracks if track.phase.name != "idle"] or tracks
    util_pct = mean_between_pauses(working, "util_pct", observation.steps_start_s)
    return None if util_pct is None else 1 - util_pct / 100


def _shortest_backward(ranks: Sequence[Rank]) -> TimedLag:
    """Return the delay caused by the rank with the shortest backward pass, and its likely cause.

    That rank is the last to reach the gradient all-reduce, so the others' passes include waiting for it. If its longer
    forward pass explains over half of the delay, it has more work. Otherwise it is busy between the passes.
    """
    rank = min(ranks, key=lambda rank: _time_s(rank, "backward_s"))
    lag_s, forward_excess_s = -_excess_s(ranks, rank, "backward_s"), _excess_s(ranks, rank, "forward_s")
    evidence = f"the others spend {short_time(lag_s)} more of each step in the backward pass, waiting for it"
    if forward_excess_s > lag_s / 2:
        action = "Even out the work: batch by length, or give each rank cores of its own."
        return TimedLag(rank, lag_s, evidence, "it has more to do", action)
    if forward_excess_s <= -lag_s / 4:  # it is clearly quicker in both passes, so it is no straggler
        lag_s = 0
    return TimedLag(rank, lag_s, evidence, BETWEEN_PASSES_CAUSE, BETWEEN_PASSES_ACTION)


def _shortest_forward(ranks: Sequence[Rank]) -> TimedLag:
    """Return the delay caused by the rank with the shortest forward pass.

    DDP broadcasts a model's buffers, such as BatchNorm's, as the forward pass begins. So the other ranks' passes
    include waiting for the last rank to arrive, and that rank's pass is the shortest.
    """
    rank = min(ranks, key=lambda rank: _time_s(rank, "forward_s"))
    lag_s = -_excess_s(ranks, rank, "forward_s")
    evidence = f"the others spend {short_time(lag_s)} more of each step in the forward pass, waiting for it"
    if _excess_s(ranks, rank, "backward_s") <= -lag_s / 4:  # it is quicker in both passes, so it is no straggler
        lag_s = 0
    return TimedLag(rank, lag_s, evidence, BETWEEN_PASSES_CAUSE, BETWEEN_PASSES_ACTION)


def _gpus_of(observation: Observation, rank: Rank) -> list[GpuTrack]:
    """Return the GPUs that a rank's process uses."""
    job, pid = observation.job, rank.facts.pid
    if job is None:
        return []
    return [
        track for track in observation.tracks if any(process.pid == pid for process in job.processes_on(track.index))
    ]
