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

SIZE_ERROR_FACTOR = 10  # the range tries a job this many times smaller and larger; samples of one family differ so much
SLICE_LOAD_FACTOR = 3  # published jobs that read 33% on a whole A100 slowed in slices as if they had filled it
LIMIT_TOLERANCE_FACTOR = 1.1  # measured speeds pass their ideal limits by this much, through caches and noise
TENSOR_IDLE_PCT = 1.5  # counters read a little above 0 in plain fp32
LEAST_BUSY_PCT, MOST_BUSY_PCT = 1, 99.9  # the model divides by the busy and by the idle share
RESIDENT_GB = 3  # context, weights and optimizer of a mid-sized model: the rest of a card is room for the batch
# No published run in the fit varies a decoding batch. Its sequences share the reading of the weights until their own
# cache and arithmetic cost as much, which is assumed to be at this batch.
DECODE_SATURATION_BATCH = Estimate(32, 6, 200)
# The precisions of llama.cpp, the one engine that was measured. It leaves half of an HBM card's bandwidth unused, so
# for other precisions, and thus other engines, the range is widened to the plain ratio of the bandwidths.
LLAMA_CPP_PRECISIONS = ("fp16", "int4")


class Scenario(NamedTuple):
    """A job and a change to it, in the terms of the roofline model."""

    profile: str
    job: JobFeatures
    old: Machine
    new: Machine


class Prediction(NamedTuple):
    """The logarithm of a predicted speedup, with what decides the width of its range."""

    value: float
    below: float  # how far it would fall if the job's GPU time, host or load was guessed wrongly
    above: float  # how far it would rise
    distance: float  # the size of the change, and how unlike the two GPUs are
    blind: bool  # the model's family or its precision is unknown


def retunes_batch(work: Workload, change: Change) -> bool:
    """Return whether the batch is assumed to change with the GPU, to fill its memory as in published training runs.

    That is assumed for a training job of which nothing was observed, if no new batch is given.
    """
    is_unobserved = work.memory_bytes is None and work.load_pct is None
    changes_gpu_only = change.card is not None and change.batch_factor is None
    return work.trains and is_unobserved and changes_gpu_only


def scenario_of(card: Card, work: Workload, change: Change) -> Scenario | None:
    """Return the roofline model's inputs for a job and a change, or None if the catalog lacks a GPU's peak rates."""
    old = machine(card, work.precision, work.generates)
    new = machine(change.card or card, change.precision or work.precision, work.generates, change.sevenths or 7)
    if old is None or new is None:
        return None
    # The model gives newer GPU generations faster hosts. Where the job's load was measured, that gain is not assumed.
    if work.load_pct is not None:
        new = new._replace(generation=min(new.generation, old.generation))
    return Scenario(work.profile, _job_features(card, work, change), old, new)


def _job_features(card: Card, work: Workload, change: Change) -> JobFeatures:
    """Turn what is known of a job on `card`, and the change to its batch, into the roofline model's inputs.

    Batch and memory are relative to 16 samples and 4 GiB, as the model was fitted. An unknown input gets a placeholder,
    which its `has_` flag tells the model to ignore.
    """
    load_pct, decodes, convolves = work.load_pct, work.kind == "llm-decode", work.family == "cnn"
    batch = None if work.generates else work.batch
    # Weights and reserved pools also take memory, so it hints at the work in a step only where the load is unknown.
    memory_bytes = work.memory_bytes if load_pct is None and not work.generates else None
    room = new_room = 1.0  # the memory left for the batch; it stands in for a batch that is tuned to fill each GPU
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
    """Return the logarithm of the roofline model's speedup, with the figures that decide the width of its range.

    `below` and `above` are how far it moves if the job was guessed wrongly. `distance` grows with the speedup and with
    how unlike the GPUs are, and `blind` says that the model's family or precision is unknown. Each widens the range.
    """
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
    """Yield the speedup that the job would get if each of the model's guesses about it were wrong."""
    _, job, old, new = scenario
    for size_error in (1 / SIZE_ERROR_FACTOR, SIZE_ERROR_FACTOR):  # a step has much less or much more GPU work
        yield step_speedup(step, job, constants, size_error)
    is_load_measured = job.has_util or job.has_sm
    if not is_load_measured:
        return
    is_another_gpu = (new.lanes, new.bandwidth) != (old.lanes, old.bandwidth)
    if is_another_gpu:  # its host may be a generation slower or faster
        for generations_off in (-1, 1):
            host_ratio = step.host_ratio * constants.host_generation**generations_off
            yield step_speedup(step._replace(host_ratio=host_ratio), job, constants)
    if new.sm_share < 1:  # published jobs slowed in a MIG slice as if they were busier than they had read
        yield step_speedup(step, job._replace(busy=min(job.busy * SLICE_LOAD_FACTOR, MOST_BUSY_PCT / 100)), constants)


def half_widths(prediction: Prediction, spread: Spread) -> tuple[float, float]:
    """Return how far a speedup's range reaches below and above it, in logarithms. This also works on arrays.

    Two errors add in quadrature. One is the fitted error for this kind of change, which grows with the size of the
    change (`distance`) and if the model's family or precision is unknown (`blind`, 1 or 0). The other is a share,
    `reach`, of how far the prediction would move if the job was guessed wrongly.
    """
    noise = (spread.floor + spread.slope * prediction.distance) * spread.blind**prediction.blind
    below, above = ((noise**2 + (spread.reach * side) ** 2) ** 0.5 for side in (prediction.below, prediction.above))
    return below, above


def change_kinds(card: Card, work: Workload, change: Change) -> list[str]:
    """Name each way in which the change differs from how the job runs now. The names are keys of `Fit.spreads`."""
    kinds = []
    if change.card not in (None, card):
        kinds.append("llm-gpu" if work.generates else "gpu")
    if change.sevenths not in (None, 7):  # a MIG slice, in sevenths of the GPU
        kinds.append("slice")
    if change.precision not in (None, work.precision):
        kinds.append("precision")
    if change.batch_factor not in (None, 1):
        kinds.append("batch" if work.load_pct is None else "observed-batch")
    return kinds


def speedup(card: Card | None, work: Workload, change: Change, fit: Fit = FITTED) -> Estimate | None:
    """Predict the speedup from any changes at once. Return None if GPUs are compared and one's peaks are unknown."""
    has_peak_rates = card is not None and machine(card, precision=None, generates=False) is not None
    if change.card is None and not has_peak_rates:  # the GPU stays the same, so an A100 can stand in for it
        card = REFERENCE
    if change.precision and not work.precision:
        work = work._replace(precision="fp32")
    if card is None or (scenario := scenario_of(card, work, change)) is None:
        return None
    return _scenario_speedup(scenario, change_kinds(card, work, change), work, change.batch_factor or 1, fit)


def _scenario_speedup(
    scenario: Scenario, kinds_of_change: list[str], work: Workload, batch_factor: float, fit: Fit
) -> Estimate:
    """Return the roofline model's speedup with its range, corrected for what that model leaves out."""
    estimate = _with_range(predict(scenario, fit), [fit.spreads[kind] for kind in kinds_of_change])
    if work.kind == "llm-decode":
        estimate = _with_decoding_batch(estimate, work.batch, batch_factor)
        # Only llama.cpp was measured. Another engine may gain the whole ratio of the two GPUs' memory bandwidths.
        if kinds_of_change == ["llm-gpu"] and work.precision not in LLAMA_CPP_PRECISIONS:
            estimate = _widened_to(estimate, scenario.new.bandwidth / scenario.old.bandwidth)
    elif scenario.job.has_util and batch_factor != 1:
        # Utilization does not show whether the GPU waits for kernel launches, which a larger batch helps, or for a
        # dataloader, which it does not. So the range must include the case in which the new batch changes nothing.
        at_same_batch = scenario._replace(job=scenario.job._replace(factor=1))
        estimate = _widened_to(estimate, exp(predict(at_same_batch, fit).value))
    least, most = _physical_limits(kinds_of_change, scenario.new, batch_factor)
    return Estimate(*(min(max(number, least), most) for number in estimate))


def _with_range(prediction: Prediction, spreads: Sequence[Spread]) -> Estimate:
    """Return the predicted speedup with its range. Each kind of change has a spread, and the widest counts."""
    widths = [half_widths(prediction, spread) for spread in spreads]
    below = max((below for below, _ in widths), default=0)
    above = max((above for _, above in widths), default=0)
    return Estimate(exp(prediction.value), exp(prediction.value - below), exp(prediction.value + above))


def _with_decoding_batch(estimate: Estimate, batch: int | None, factor: float) -> Estimate:
    """Multiply an LLM's speedup by the gain from decoding `factor` times as many sequences at once.

    A decoding step reads the weights once for all sequences, so its time is proportional to `knee + batch`. The knee is
    the batch at which the sequences' own work costs as much as that reading. It is assumed, with a range.
    """
    present = batch or 1
    gain, *ends = (factor * (knee + present) / (knee + present * factor) for knee in DECODE_SATURATION_BATCH)
    if not batch:  # the unknown batch may be far past the knee already, so allow for a small gain
        ends.append(factor**0.25)
    return Estimate(estimate.value * gain, estimate.low * min(ends), estimate.high * max(ends))


def _widened_to(estimate: Estimate, outcome: float) -> Estimate:
    """Return the estimate with a range that includes `outcome`."""
    return Estimate(estimate.value, min(estimate.low, outcome), max(estimate.high, outcome))


def _physical_limits(kinds_of_change: list[str], new: Machine, batch_factor: float) -> tuple[float, float]:
    """Return the least and the most that a speedup can be. Only a MIG slice alone, or a batch alone, has limits."""
    if kinds_of_change == ["slice"]:  # it is no slower than its share of the GPU, and no faster than the whole
        return min(new.sm_share, new.bandwidth_share) / LIMIT_TOLERANCE_FACTOR, 1
    # At one extreme a step's time is proportional to the batch, and the speed stays the same. At the other a step's
    # time is constant, and the speed is proportional to the batch.
    if kinds_of_change in (["batch"], ["observed-batch"]):
        return min(batch_factor, 1) / LIMIT_TOLERANCE_FACTOR, max(batch_factor, 1) * LIMIT_TOLERANCE_FACTOR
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
    has_integer_weights = precision in WEIGHT_HALVINGS and precision != "fp8"
    return work.generates or not has_integer_weights


def precision_speedup(card: Card | None, work: Workload, to_precision: str) -> Estimate | None:
    """Predict the speedup in another precision. If the job's own is unknown, it is taken to be fp32.

    Return None if the GPU lacks the new precision, or the model does not cover either of the two.
    """
    if not supports(card or REFERENCE, to_precision):
        return None
    if not all(precision_is_modelled(work, precision) for precision in (work.precision or "fp32", to_precision)):
        return None
    return speedup(card, work, Change(precision=to_precision))
