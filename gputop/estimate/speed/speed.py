"""Predicts the speed on another GPU or slice, in another precision or at another batch, with a range."""

from collections.abc import Iterator, Sequence
from math import exp, hypot, inf, log
from typing import NamedTuple

from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.machine import REFERENCE, UNKNOWN_NARROWNESS, WEIGHT_HALVINGS, Machine, machine, supports
from gputop.estimate.speed.parameters import Fit, Spread
from gputop.estimate.speed.roofline import Constants, JobFeatures, StepModel, model_step, step_speedup, work_times
from gputop.estimate.speed.workload import Change, Workload
from gputop.units import GIB

SIZE_DOUBT = 10  # the range tries a job this many times smaller and larger; samples of one family differ so much
SLICE_LOAD_DOUBT = 3  # published jobs that read 33% on a whole A100 slowed in slices as if they had filled it
BEYOND_LIMITS = 1.1  # measured speeds pass their ideal limits by this much, through caches and noise
TENSOR_IDLE_PCT = 1.5  # counters read a little above 0 in plain fp32
LEAST_BUSY_PCT, MOST_BUSY_PCT = 1, 99.9  # the model divides by the busy and by the idle share
RESIDENT_GB = 3  # context, weights and optimizer of a mid-sized model: the rest of a card is room for the batch
# No published run in the fit varies a decoding batch. Its sequences share the reading of the weights until their own
# cache and arithmetic cost as much, which is assumed to be at this batch.
DECODE_KNEE = Estimate(32, 6, 200)
# The precisions of llama.cpp, the one engine that was measured. It leaves half of an HBM card's bandwidth unused, so
# for other precisions, and thus other engines, the range is widened to the plain ratio of the bandwidths.
MEASURED_DECODING = ("fp16", "int4")


class Scenario(NamedTuple):
    """A job and a change to it, in the terms of the roofline model."""

    profile: str
    job: JobFeatures
    old: Machine
    new: Machine


class Prediction(NamedTuple):
    """The logarithm of a predicted speedup, with what decides the width of its range."""

    value: float
    below: float  # how far a misjudged size, host or load would move it down
    above: float  # and up
    distance: float  # the size of the change, and how unlike the two GPUs are
    blind: bool  # the job's family or its precision is unknown


def retunes_batch(work: Workload, change: Change) -> bool:
    """Return whether the batch is assumed to change with the GPU, to fill its memory as in published training runs.

    That is assumed for a training job of which nothing was observed, if no new batch is given.
    """
    is_unobserved = work.memory_bytes is None and work.load_pct is None
    changes_gpu_only = change.card is not None and change.batch_factor is None
    return work.trains and is_unobserved and changes_gpu_only


def scenario_of(card: Card, work: Workload, change: Change) -> Scenario | None:
    """Put a job and a change into the model's terms. Return None if the catalog lacks either GPU's peak rates."""
    old = machine(card, work.precision, work.generates)
    new = machine(change.card or card, change.precision or work.precision, work.generates, change.sevenths or 7)
    if old is None or new is None:
        return None
    if work.load_pct is not None:  # a job that was observed is not promised a faster host with a newer GPU
        new = new._replace(generation=min(new.generation, old.generation))
    return Scenario(work.profile, _job_features(card, work, change), old, new)


def _job_features(card: Card, work: Workload, change: Change) -> JobFeatures:
    """Turn what is known of a job on `card`, and the change to its batch, into the model's numbers."""
    load_pct, decodes, convolves = work.load_pct, work.kind == "llm-decode", work.family == "cnn"
    batch = None if work.generates else work.batch
    # Weights and reserved pools also take memory, so it hints at the job's size only where the load is unknown.
    memory_bytes = work.memory_bytes if load_pct is None and not work.generates else None
    room = new_room = 1.0
    if change.card and retunes_batch(work, change):
        room, new_room = _room_for_batch(card), _room_for_batch(change.card)
    return JobFeatures(
        infers=not work.trains,
        decodes=decodes,
        convolves=convolves,
        maybe_tf32=convolves and (work.tensor_pct is None or work.tensor_pct >= TENSOR_IDLE_PCT),
        has_batch=bool(batch) or work.generates,
        batch=batch / 16 if batch else room,
        has_memory=bool(memory_bytes),
        memory=memory_bytes / (4 * GIB) if memory_bytes else 1,
        has_util=load_pct is not None and work.sm_active_pct is None,
        has_sm=work.sm_active_pct is not None,
        starved=bool(work.starved),
        busy=0.5 if load_pct is None else min(max(load_pct, LEAST_BUSY_PCT), MOST_BUSY_PCT) / 100,
        factor=1 if decodes else change.batch_factor or new_room / room,  # a decoding batch has a model of its own
    )


def _room_for_batch(card: Card) -> float:
    """Return the memory that a card has left for the batch, relative to that of a 24 GB card."""
    return max(card.memory_gb - RESIDENT_GB, 1) / (24 - RESIDENT_GB)


def predict(scenario: Scenario, fit: Fit) -> Prediction:
    """Run the roofline model, and see how far its answer moves if the job was misjudged."""
    _, job, old, new = scenario
    profile, constants = fit.profiles[scenario.profile], fit.constants
    old_times, new_times = work_times(old, job, profile, constants), work_times(new, job, profile, constants)
    step = model_step(old_times, new_times, job, profile, constants)
    value = log(step_speedup(step, job, constants))
    outcomes = [value, *map(log, _speedups_if_misjudged(scenario, step, constants))]
    # Two GPUs are alike if their matrix rate, their fp32 rate and their bandwidth all differ by the same factor.
    ratios = (new.narrow_rate / old.narrow_rate, new.lanes / old.lanes, new.bandwidth / old.bandwidth)
    unlikeness = log(max(ratios) / min(ratios)) * (job.busy if job.has_util or job.has_sm else 1)
    return Prediction(
        value,
        below=value - min(outcomes),
        above=max(outcomes) - value,
        distance=hypot(value, unlikeness),
        blind=scenario.profile == "unknown" or old.narrow == UNKNOWN_NARROWNESS,
    )


def _speedups_if_misjudged(scenario: Scenario, step: StepModel, constants: Constants) -> Iterator[float]:
    """Yield the speedup for a much smaller and a much larger job, another new host, and a slice that is fuller."""
    _, job, old, new = scenario
    for size_error in (1 / SIZE_DOUBT, SIZE_DOUBT):
        yield step_speedup(step, job, constants, size_error)
    if not (job.has_util or job.has_sm):
        return
    if (new.lanes, new.bandwidth) != (old.lanes, old.bandwidth):
        for generations_off in (-1, 1):
            host_ratio = step.host_ratio * constants.host_generation**generations_off
            yield step_speedup(step._replace(host_ratio=host_ratio), job, constants)
    if new.sm_share < 1:
        yield step_speedup(step, job._replace(busy=min(job.busy * SLICE_LOAD_DOUBT, MOST_BUSY_PCT / 100)), constants)


def half_widths(prediction: Prediction, spread: Spread) -> tuple[float, float]:
    """Return how far a range reaches below and above the prediction, in logarithms. This also works on arrays."""
    noise = (spread.floor + spread.slope * prediction.distance) * spread.blind**prediction.blind
    below, above = ((noise**2 + (spread.reach * side) ** 2) ** 0.5 for side in (prediction.below, prediction.above))
    return below, above


def change_kinds(card: Card, work: Workload, change: Change) -> list[str]:
    """Return the kinds of change that are really made, by their names in `Fit.spreads`."""
    kinds = []
    if change.card not in (None, card):
        kinds.append("llm-gpu" if work.generates else "gpu")
    if change.sevenths not in (None, 7):
        kinds.append("slice")
    if change.precision not in (None, work.precision):
        kinds.append("precision")
    if change.batch_factor not in (None, 1):
        kinds.append("batch" if work.load_pct is None else "observed-batch")
    return kinds


def speedup(card: Card | None, work: Workload, change: Change, fit: Fit = FITTED) -> Estimate | None:
    """Predict the speedup from any changes at once. Return None if GPUs are compared and one's peaks are unknown."""
    if change.card is None and (card is None or machine(card, None, False) is None):
        card = REFERENCE
    if change.precision and not work.precision:
        work = work._replace(precision="fp32")
    if card is None or (scenario := scenario_of(card, work, change)) is None:
        return None
    return _scenario_speedup(scenario, change_kinds(card, work, change), work, change.batch_factor or 1, fit)


def _scenario_speedup(scenario: Scenario, kinds: list[str], work: Workload, batch_factor: float, fit: Fit) -> Estimate:
    """Return the model's speedup with its range, corrected for what the model leaves out. `kinds` name the changes."""
    estimate = _with_range(predict(scenario, fit), [fit.spreads[kind] for kind in kinds])
    if work.kind == "llm-decode":
        estimate = _with_decoding_batch(estimate, work.batch, batch_factor)
        if kinds == ["llm-gpu"] and work.precision not in MEASURED_DECODING:
            estimate = _widened_to(estimate, scenario.new.bandwidth / scenario.old.bandwidth)
    elif scenario.job.has_util and batch_factor != 1:
        # Utilization cannot tell launches, which a larger batch spreads thinner, from a loader, which it does not.
        at_same_batch = scenario._replace(job=scenario.job._replace(factor=1))
        estimate = _widened_to(estimate, exp(predict(at_same_batch, fit).value))
    least, most = _physical_limits(kinds, scenario.new, batch_factor)
    return Estimate(*(min(max(number, least), most) for number in estimate))


def _with_range(prediction: Prediction, spreads: Sequence[Spread]) -> Estimate:
    """Return the predicted speedup, with the widest range that any of the changes' spreads gives on each side."""
    widths = [half_widths(prediction, spread) for spread in spreads]
    below = max((below for below, _ in widths), default=0)
    above = max((above for _, above in widths), default=0)
    return Estimate(exp(prediction.value), exp(prediction.value - below), exp(prediction.value + above))


def _with_decoding_batch(estimate: Estimate, batch: int | None, factor: float) -> Estimate:
    """Multiply a speedup by the gain from decoding `factor` times as many sequences at once."""
    present = batch or 1
    gain, *ends = (factor * (knee + present) / (knee + present * factor) for knee in DECODE_KNEE)
    if not batch:  # a server with an unknown batch may be far past the knee already
        ends.append(factor**0.25)
    return Estimate(estimate.value * gain, estimate.low * min(ends), estimate.high * max(ends))


def _widened_to(estimate: Estimate, outcome: float) -> Estimate:
    """Return the estimate with a range that includes `outcome`."""
    return Estimate(estimate.value, min(estimate.low, outcome), max(estimate.high, outcome))


def _physical_limits(kinds: list[str], new: Machine, batch_factor: float) -> tuple[float, float]:
    """Return the least and the most that a speedup can be, where the change is only a slice or only the batch."""
    if kinds == ["slice"]:  # between the slice's share and the whole GPU
        return min(new.sm_share, new.bandwidth_share) / BEYOND_LIMITS, 1
    if kinds in (["batch"], ["observed-batch"]):  # between no change and the batch's own factor
        return min(batch_factor, 1) / BEYOND_LIMITS, max(batch_factor, 1) * BEYOND_LIMITS
    return 0, inf


def gpu_speedup(old: Card, new: Card, work: Workload) -> Estimate | None:
    """Predict the speed on the GPU `new` as a factor of that on `old`, or None if the catalog lacks their peaks."""
    return speedup(old, work, Change(card=new))


def slice_speedup(card: Card, sevenths: int, work: Workload) -> Estimate:
    """Predict the speed on a MIG slice with `sevenths` of the SMs, as a factor of that on the whole GPU."""
    estimate = speedup(card, work, Change(sevenths=sevenths))
    assert estimate  # only a change of card can give None
    return estimate


def batch_speedup(card: Card | None, work: Workload, factor: float) -> Estimate:
    """Predict the speedup from making the batch `factor` times as large."""
    estimate = speedup(card, work, Change(batch_factor=factor))
    assert estimate  # only a change of card can give None
    return estimate


def precision_is_modelled(work: Workload, precision: str) -> bool:
    """Return whether the model covers this job in that precision. Integer weights were measured only in LLMs."""
    return work.generates or precision == "fp8" or precision not in WEIGHT_HALVINGS


def precision_speedup(card: Card | None, work: Workload, to_precision: str) -> Estimate | None:
    """Predict the speedup in another precision. If the job's own is unknown, it is taken to be fp32.

    Return None if the GPU lacks the new precision, or the model does not cover either of the two.
    """
    if not supports(card or REFERENCE, to_precision):
        return None
    if not all(precision_is_modelled(work, precision) for precision in (work.precision or "fp32", to_precision)):
        return None
    return speedup(card, work, Change(precision=to_precision))
