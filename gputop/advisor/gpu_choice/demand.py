"""What the two rules on the choice of GPU share: whether a card is underused, and what a job asks of another."""

from bisect import bisect_left
from collections.abc import Mapping
from math import ceil, inf
from typing import Any

from gputop.advisor.advice import Advice
from gputop.advisor.gpu_choice.ranking import Demand, Ranking, rank
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.session.history import READINGS_KEPT, mean
from gputop.estimate.speed import Workload
from gputop.estimate.speed.speed import TENSOR_IDLE_PCT
from gputop.units import MIB, gib, percent

UNDERUSED_UTIL_PCT = 70
UNDERUSED_SM_PCT = 50
WORKING_POWER_SHARE = 0.45  # 100% utilization at less of the power limit is waiting, or tiny kernels
SMALL_MEMORY_SHARE = 0.25
NVLINK_IN_USE_MIBS = 100
FIRST_READINGS = 15  # a phase has these by the time that it is first advised on
STEP_PCT, STEP_W, STEP_BYTES = 5, 10, 64 * MIB  # far finer than the predictor's error, and coarser than the noise


def is_underused(seen: Observation, earlier: Mapping[str, Advice]) -> bool:
    sm_active_pct = seen.mean("sm_active_pct")
    return (
        (seen.util_pct or 0) < UNDERUSED_UTIL_PCT
        or (sm_active_pct is not None and sm_active_pct < UNDERUSED_SM_PCT)
        or _runs_in_fp32(seen, earlier)
        or (_draws_little(seen) and (seen.memory_peak_bytes or inf) < SMALL_MEMORY_SHARE * (seen.available_bytes or 0))
    )


def _runs_in_fp32(seen: Observation, earlier: Mapping[str, Advice]) -> bool:
    """By the counters, whatever the command line says."""
    return "precision" in earlier and earlier["precision"].actionable and _tensor_cores_idle(seen)


def _tensor_cores_idle(seen: Observation) -> bool:
    return (tensor_pct := seen.mean("tensor_pct")) is not None and tensor_pct < TENSOR_IDLE_PCT


def _draws_little(seen: Observation) -> bool:
    power_w, peak_w = seen.mean("power_w"), seen.tracks[0].power_peak_w
    return bool(power_w and peak_w and power_w < WORKING_POWER_SHARE * peak_w)


def is_saturated(seen: Observation, earlier: Mapping[str, Advice]) -> bool:
    return (seen.util_pct or 0) >= SATURATED_PCT and not _draws_little(seen) and not is_underused(seen, earlier)


def use_seen(seen: Observation) -> str:
    sm_active_pct = seen.mean("sm_active_pct")
    sms = "" if sm_active_pct is None else f", {percent(sm_active_pct)} of the SMs active"
    return f"{seen.load_seen}{sms}; memory peaked at {gib(seen.memory_peak_bytes)} GiB"


def choice_obstacle(rule: str, seen: Observation) -> Advice | None:
    if seen.slowed:
        return Advice(rule, "info", "Not compared while a card is slowed by heat or a power brake")
    if seen.card is None and len({track.gpu.device.name for track in seen.tracks}) > 1:
        return Advice(rule, "info", "The job runs on different kinds of card")
    if seen.card is None and seen.tracks[0].gpu.device.name is None:
        return Advice(rule, "info", "The log does not name the GPU", action="Name it with --gpu ID.")
    if seen.card is None:
        return Advice(
            rule, "info", "This GPU is not in the catalog", action="Add it: `gputop catalog --help` says how."
        )
    if seen.memory_peak_bytes is None:
        return Advice(rule, "info", "Without its memory use there is no telling which cards hold the job")
    return None


def ranking_for(seen: Observation, earlier: Mapping[str, Advice]) -> Ranking | None:
    """None where there is a `choice_obstacle`."""
    if seen.card is None or seen.memory_peak_bytes is None or seen.slowed:
        return None
    gpus = _gpus(seen)
    memory_bytes = ceil(seen.memory_peak_bytes / STEP_BYTES) * STEP_BYTES
    precision = "fp32" if _runs_in_fp32(seen, earlier) else seen.workload.precision
    work = _rounded(seen)._replace(precision=precision, memory_bytes=memory_bytes)
    rented = seen.billing == "rented"
    demand = Demand(
        seen.card,
        gpus,
        work,
        memory_bytes,
        _may_use(seen, work),
        rented,
        seen.tracks[0].price if rented else None,
        seen.config.available_gpus,
        seen.config.budget if rented else None,
        one_job_assumed=gpus > len(seen.tracks),
    )
    return rank(demand, seen.catalog)


def _gpus(seen: Observation) -> int:
    """A log does not say whether its busy GPUs run one job. Taking them so keeps NVLink, and the budget."""
    if len(seen.tracks) > 1:
        return len(seen.working)
    return max(len(seen.ranks), 0 if seen.job else sum(name != "idle" for name in seen.phases_on_host))


def _rounded(seen: Observation) -> Workload:
    """A reading keeps the step that it had when the phase began until it is a whole step away from it.

    A job whose load lies between two steps would otherwise go back and forth between them, and so might its pick.
    """
    history = seen.working[0].history
    first = bisect_left(history.times, seen.working[0].phase_began_s)
    forgotten = first == 0 and len(history.times) >= READINGS_KEPT

    def to_step(name: str, value: float) -> float:
        step = STEP_W if name.endswith("_w") else STEP_PCT if value >= 2 * STEP_PCT else 1
        began = None if forgotten else mean(history.columns[name][first : first + FIRST_READINGS])
        kept = round((value if began is None else began) / step) * step
        return kept if abs(value - kept) <= step else round(value / step) * step

    readings = {name: value for name, value in seen.workload._asdict().items() if name in history.columns}
    steps: dict[str, Any] = {name: to_step(name, value) for name, value in readings.items() if value is not None}
    return seen.workload._replace(**steps)


def _may_use(seen: Observation, work: Workload) -> frozenset[str]:
    """What is not ruled out. A job in fp32 keeps bf16 too, since that is what it is advised to use."""
    traffic_mibs = seen.mean("nvlink_tx_mibs")
    has_links = seen.tracks[0].gpu.health.nvlinks != 0
    unread = work.precision is None and not (seen.job and seen.job.commands)  # fp8 is never a default
    features = {
        "tensor cores": True,
        "bf16": work.precision != "fp16",
        "fp8": work.precision == "fp8" or (unread and not _tensor_cores_idle(seen)),
        "NVLink": has_links and (traffic_mibs is None or traffic_mibs >= NVLINK_IN_USE_MIBS),
    }
    return frozenset(name for name, possible in features.items() if possible)
