"""Whether a job underuses or saturates its GPU, and what it would need from another."""

from bisect import bisect_left
from collections.abc import Mapping
from math import ceil, inf
from typing import Any

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.gpu_choice.ranking import Demand, Ranking, rank
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.session.history import READINGS_KEPT, mean
from gputop.advisor.session.ranks import evident_ranks
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Card
from gputop.estimate.speed import Workload
from gputop.estimate.speed.speed import TENSOR_IDLE_PCT
from gputop.units import MIB

UNDERUSED_UTIL_PCT = 70
UNDERUSED_SM_PCT = 50
WORKING_POWER_SHARE = 0.45  # 100% utilization at less of the power limit is waiting, or tiny kernels
SMALL_MEMORY_SHARE = 0.25
NVLINK_IN_USE_MIBS = 100
FIRST_READINGS = 15  # a phase has this many by the time that it is first advised on
# Readings are rounded to these steps, which are far finer than the estimator's error, and coarser than the noise.
STEP_PCT, STEP_W, STEP_BYTES = 5, 10, 64 * MIB


def is_underused(observation: Observation, earlier: Mapping[str, Advice]) -> bool:
    """Return whether the job leaves much of its GPU unused: time, SMs, tensor cores, or both power and memory.

    `earlier` has the advice of the rules that have already run, by rule id.
    """
    sm_active_pct = observation.mean("sm_active_pct")
    uses_little_memory = (observation.memory_peak_bytes or inf) < SMALL_MEMORY_SHARE * (
        observation.available_bytes or 0
    )
    return (
        (observation.util_pct or 0) < UNDERUSED_UTIL_PCT
        or (sm_active_pct is not None and sm_active_pct < UNDERUSED_SM_PCT)
        or _runs_in_fp32(observation, earlier)
        or (_draws_little_power(observation) and uses_little_memory)
    )


def is_saturated(observation: Observation, earlier: Mapping[str, Advice]) -> bool:
    """Return whether the job keeps its GPU busy with real work, so that a faster GPU would speed it up."""
    is_busy = (observation.util_pct or 0) >= SATURATED_PCT and not _draws_little_power(observation)
    return is_busy and not is_underused(observation, earlier)


def _runs_in_fp32(observation: Observation, earlier: Mapping[str, Advice]) -> bool:
    """Return whether the job really runs in fp32: the precision rule objected, and the tensor cores are idle."""
    return first_actionable(earlier, "precision") is not None and _are_tensor_cores_idle(observation)


def _are_tensor_cores_idle(observation: Observation) -> bool:
    tensor_pct = observation.mean("tensor_pct")
    return tensor_pct is not None and tensor_pct < TENSOR_IDLE_PCT


def _draws_little_power(observation: Observation) -> bool:
    power_w, limit_w = observation.mean("power_w"), observation.tracks[0].power_limit_w
    return bool(power_w and limit_w and power_w < WORKING_POWER_SHARE * limit_w)


def choice_obstacle(rule: str, observation: Observation) -> Advice | None:
    """Return a remark that says why other GPUs cannot be compared with this one, or None if they can."""
    if observation.is_throttled:
        return Advice(rule, "info", "Not compared while a card is slowed by heat or a power brake")
    if observation.card is None:
        names = {track.gpu.device.name for track in observation.tracks}
        if len(names) > 1:
            return Advice(rule, "info", "The job runs on different kinds of card")
        if names == {None}:
            return Advice(rule, "info", "The log does not name the GPU", action="Name it with --gpu ID.")
        action = "Add it: `gputop catalog --help` says how."
        return Advice(rule, "info", "This GPU is not in the catalog", action=action)
    if observation.memory_peak_bytes is None:
        return Advice(rule, "info", "Other cards are not compared, as the job's memory use is unknown")
    return None


def ranking_for(observation: Observation, earlier: Mapping[str, Advice]) -> Ranking | None:
    """Rank the ways to run the observed job: on its GPUs, on other models, on a MIG slice or on fewer GPUs.

    Return None if its GPU is throttled or not in the catalog, or if its memory use is unknown. Figures are rounded so
    that a stable job keeps getting the same, cached ranking.
    """
    if observation.card is None or observation.memory_peak_bytes is None or observation.is_throttled:
        return None
    gpu_count = _gpu_count(observation)
    memory_bytes = ceil(observation.memory_peak_bytes / STEP_BYTES) * STEP_BYTES
    precision = "fp32" if _runs_in_fp32(observation, earlier) else observation.workload.precision
    workload = _rounded_workload(observation)._replace(precision=precision, memory_bytes=memory_bytes)
    features = _features_in_use(observation, precision)
    demand = demand_of(observation, observation.card, gpu_count, workload, memory_bytes, features)
    return rank(demand, observation.catalog)


def demand_of(
    observation: Observation, card: Card, gpus: int, workload: Workload, memory_bytes: float, features: frozenset[str]
) -> Demand:
    """Return the input for ranking GPUs: these needs of the job, with its price and the user's budget and GPUs.

    `features` are those that the job may depend on, such as "bf16" or "NVLink".
    """
    is_rented = observation.billing == "rented"
    return Demand(
        card=card,
        gpus=gpus,
        work=workload,
        memory_bytes=memory_bytes,
        may_use=features,
        rented=is_rented,
        price=observation.tracks[0].price if is_rented else None,
        available=observation.config.available_gpus,
        budget=observation.config.budget if is_rented else None,
        one_job_assumed=gpus > len(observation.tracks),
        may_have_other_ranks=len(observation.tracks) == 1 and len(observation.ranks) > 1,
    )


def _gpu_count(observation: Observation) -> int:
    """Return how many GPUs the job works on.

    A log does not say whether its busy GPUs run one job, so each is observed alone. Other GPUs count only if the
    readings show that they belong to the same job.
    """
    if len(observation.tracks) > 1:
        return len(observation.working)
    if observation.job and len(observation.ranks) == 1:
        return 1
    return len(evident_ranks(observation.tracks[0], observation.surroundings.tracks))


def _rounded_workload(observation: Observation) -> Workload:
    """Return the job's workload with its readings rounded, so that a stable job keeps getting the same ranking."""
    track = observation.working[0]
    rounded: dict[str, Any] = {
        metric: _round_reading(metric, value, _level_at_phase_start(track, metric))
        for metric, value in observation.workload._asdict().items()
        if metric in track.history.columns and value is not None
    }
    return observation.workload._replace(**rounded)


def _level_at_phase_start(track: GpuTrack, metric: str) -> float | None:
    """Return a metric's mean over the first readings of the present phase, or None if those are no longer kept."""
    history = track.history
    first = bisect_left(history.times, track.phase_began_s)
    if first == 0 and len(history.times) >= READINGS_KEPT:
        return None
    return mean(history.columns[metric][first : first + FIRST_READINGS])


def _round_reading(metric: str, value: float, initial_value: float | None) -> float:
    """Round a metric's value to a coarse step, in a way that does not flip between two neighbouring steps.

    `initial_value` is the metric when the present load began. Its rounded form is returned until the value is more than
    a step away from that, so that noise does not change the advice.
    """
    step_pct = STEP_PCT if value >= 2 * STEP_PCT else 1
    step = STEP_W if metric.endswith("_w") else step_pct
    rounded_initial = round((value if initial_value is None else initial_value) / step) * step
    return rounded_initial if abs(value - rounded_initial) <= step else round(value / step) * step


def _features_in_use(observation: Observation, precision: str | None) -> frozenset[str]:
    """Return the GPU features that the job may need, and that another GPU must therefore have.

    Any job that is not in fp16 needs bf16, even one in fp32, since it is advised to use that. NVLink counts unless the
    GPU has none or its traffic is known to be low.
    """
    features = {"tensor cores"}
    if precision != "fp16":
        features.add("bf16")
    # fp8 is never a default, so a visible command line that does not ask for it rules it out.
    may_be_fp8_unseen = precision is None and not observation.has_commands and not _are_tensor_cores_idle(observation)
    if precision == "fp8" or may_be_fp8_unseen:
        features.add("fp8")
    traffic_mibs = observation.mean("nvlink_tx_mibs")
    if observation.tracks[0].gpu.health.nvlinks != 0 and (traffic_mibs is None or traffic_mibs >= NVLINK_IN_USE_MIBS):
        features.add("NVLink")
    return frozenset(features)
