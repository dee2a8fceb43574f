"""The rank that the others wait for, by the probes' own timers."""

from statistics import median

from gputop.advisor.advice import Advice, up_to
from gputop.advisor.observation import Observation
from gputop.advisor.steps import Rank, Step
from gputop.units import short_time

RULE = "straggler"
LEAST_LAG_SHARE, WARNING_LAG_SHARE = 0.15, 0.2  # of a step
IN_STEP_SHARE = 0.1  # ranks whose steps differ by more do not wait for each other


def slow_rank(seen: Observation) -> Advice | None:
    ranks = [(rank, rank.step) for rank in seen.probed_ranks if rank.step and rank.facts.rank is not None]
    if seen.step is None or len(ranks) < 2:
        return None
    step_s = seen.step.step_s
    if any(abs(step.step_s - step_s) > IN_STEP_SHARE * step_s for _, step in ranks):
        return None
    slow, own = max(ranks, key=lambda each: each[1].data_wait_s or 0)
    others_s = median(step.data_wait_s or 0 for rank, step in ranks if rank is not slow)
    lag_s = (own.data_wait_s or 0) - others_s
    evidence = f"it waits {short_time(own.data_wait_s)} a step for data, and the others {short_time(others_s)}"
    cause, action = (
        "its data comes late",
        "Find why its loader is slower: its shard, its disk, or cores that it shares.",
    )
    # On CUDA the host only queues a backward pass, so its time there says nothing.
    if lag_s < LEAST_LAG_SHARE * step_s and seen.probe and seen.probe.device == "cpu":
        slow, own = min(ranks, key=lambda each: each[1].backward_s or 0)
        others = [step for rank, step in ranks if rank is not slow]
        lag_s = median(step.backward_s or 0 for step in others) - (own.backward_s or 0)
        evidence = f"the others spend {short_time(lag_s)} more of each step in the backward pass, waiting for it"
        cause, action = _other_cause(own, others, lag_s)
    if lag_s < LEAST_LAG_SHARE * step_s:
        return None
    return Advice(
        RULE,
        "warning" if lag_s >= WARNING_LAG_SHARE * step_s else "suggestion",
        f"{slow.name.capitalize()} holds the other {'one' if len(ranks) == 2 else len(ranks) - 1} back: {cause}",
        (evidence, f"a step takes {short_time(step_s)} on every rank; {slow.name} is pid {slow.facts.pid}"),
        action,
        confidence="high",
        grade="probe",
        suggest={"rank": slow.facts.rank or 0},
        effect={"speedup": up_to(step_s / max(step_s - lag_s, step_s / 20))},
        gpus=_gpus_of(seen, slow),
    )


def _other_cause(own: Step, others: list[Step], lag_s: float) -> tuple[str, str]:
    if (own.forward_s or 0) - median(step.forward_s or 0 for step in others) > lag_s / 2:
        return "it has more to do", "Even out the work: batch by length, or give each rank cores of its own."
    return "it is busy between passes", "Find what only this rank does in each step, such as logging, and do it less."


def _gpus_of(seen: Observation, rank: Rank) -> tuple[int, ...]:
    job = seen.job
    on = (
        track.index for track in seen.tracks if job and rank.facts.pid in (p.pid for p in job.processes_on(track.index))
    )
    return tuple(on)
