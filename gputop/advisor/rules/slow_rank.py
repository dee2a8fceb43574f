"""The rank that the others wait for, by the probes' own timers."""

from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.steps import Rank, Step
from gputop.estimate.ranges import up_to
from gputop.median import median
from gputop.units import percent, short_time

RULE = "straggler"
LEAST_LAG_SHARE, WARNING_LAG_SHARE = 0.15, 0.2  # of a step
IN_STEP_SHARE = 0.1  # ranks whose steps differ by more do not wait for each other

Ranks = list[tuple[Rank, Step]]
BETWEEN_PASSES = (
    "it is busy between passes",
    "Find what only this rank does in each step, such as logging, and do it less.",
)


class Lag(NamedTuple):
    rank: Rank
    lag_s: float
    evidence: str
    cause: str
    action: str


def slow_rank(seen: Observation) -> Advice | None:
    ranks = [(rank, rank.step) for rank in seen.probed_ranks if rank.step and rank.facts.rank is not None]
    if seen.step is None or len(ranks) < 2:
        return None
    step_s = seen.step.step_s
    if any(abs(step.step_s - step_s) > IN_STEP_SHARE * step_s for _, step in ranks):
        return None
    # On CUDA the host only queues the passes, so its time in them says nothing.
    on_cpu = seen.probe is not None and seen.probe.device == "cpu"
    late_data = max((_late_data(seen, ranks, rank, on_cpu) for rank, _ in ranks), key=lambda lag: lag.lag_s)
    lags = [late_data, _short_backward(ranks), _short_forward(ranks)] if on_cpu else [late_data]
    lag = next((lag for lag in lags if lag.lag_s >= LEAST_LAG_SHARE * step_s), None)
    if lag is None:
        return None
    slow = lag.rank
    return Advice(
        RULE,
        "warning" if lag.lag_s >= WARNING_LAG_SHARE * step_s else "suggestion",
        f"{slow.name.capitalize()} holds the other {'one' if len(ranks) == 2 else len(ranks) - 1} back: {lag.cause}",
        (lag.evidence, f"a step takes {short_time(step_s)} on every rank; {slow.name} is pid {slow.facts.pid}"),
        lag.action,
        confidence="high",
        grade="probe",
        suggest={"rank": slow.facts.rank or 0},
        effect={"speedup": up_to(step_s / max(step_s - lag.lag_s, step_s / 20))},
        gpus=_gpus_of(seen, slow),
    )


def _excess_s(ranks: Ranks, rank: Rank, part: str) -> float:
    """Its time in that part of a step, over the others' median."""
    others = [getattr(step, part) or 0 for each, step in ranks if each is not rank]
    return float((getattr(rank.step, part) or 0) - median(others))


def _outlier(ranks: Ranks, part: str, sign: int) -> tuple[Rank, float]:
    rank = max(ranks, key=lambda each: sign * (getattr(each[1], part) or 0))[0]
    return rank, sign * _excess_s(ranks, rank, part)


def _late_data(seen: Observation, ranks: Ranks, rank: Rank, on_cpu: bool) -> Lag:
    """On a GPU the host may wait for data while queued work runs. Only the time in which its GPU rests is a delay."""
    lag_s = _excess_s(ranks, rank, "data_wait_s")
    evidence = f"it waits {short_time(max(lag_s, 0))} a step longer for data than the others"
    if not on_cpu and rank.step:
        idle_share = _idle_share(seen, rank) or 0  # without readings, nothing shows that the wait delays anything
        lag_s = min(lag_s, idle_share * rank.step.step_s)
        evidence += f", and its GPU is idle {percent(100 * idle_share)} of the time"
    action = "Find why its loader is slower: its shard, its disk, or cores that it shares."
    return Lag(rank, lag_s, evidence, "its data comes late", action)


def _idle_share(seen: Observation, rank: Rank) -> float | None:
    """Return the share of the recent steps' time in which the rank's GPUs ran nothing, or None without readings."""
    tracks = [track for track in seen.tracks if track.index in _gpus_of(seen, rank)]
    context = seen.in_use, seen.job, seen.neighbours, seen.around, seen.origin, seen.config, seen.catalog
    util_pct = Observation(seen.time_s, tracks, tracks, *context).recent_util_pct
    return None if util_pct is None else 1 - util_pct / 100


def _short_backward(ranks: Ranks) -> Lag:
    rank, lag_s = _outlier(ranks, "backward_s", -1)
    evidence = f"the others spend {short_time(lag_s)} more of each step in the backward pass, waiting for it"
    if _excess_s(ranks, rank, "forward_s") > lag_s / 2:
        action = "Even out the work: batch by length, or give each rank cores of its own."
        return Lag(rank, lag_s, evidence, "it has more to do", action)
    # A rank that does less in both passes is no straggler: it waits for the others outside them.
    return Lag(rank, lag_s * (_excess_s(ranks, rank, "forward_s") > -lag_s / 4), evidence, *BETWEEN_PASSES)


def _short_forward(ranks: Ranks) -> Lag:
    """DDP sends a model's buffers, such as BatchNorm's, as the forward pass begins, and the waiting is then there."""
    rank, lag_s = _outlier(ranks, "forward_s", -1)
    evidence = f"the others spend {short_time(lag_s)} more of each step in the forward pass, waiting for it"
    return Lag(rank, lag_s * (_excess_s(ranks, rank, "backward_s") > -lag_s / 4), evidence, *BETWEEN_PASSES)


def _gpus_of(seen: Observation, rank: Rank) -> tuple[int, ...]:
    job, pid = seen.job, rank.facts.pid
    return tuple(t.index for t in seen.tracks if job and any(each.pid == pid for each in job.processes_on(t.index)))
