"""Speed on another card or slice, in another precision or at another batch, with a range."""

from math import exp, hypot, inf, log
from typing import NamedTuple

from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.machine import REFERENCE, WEIGHT_HALVINGS, Machine, machine, supports
from gputop.estimate.speed.parameters import Fit, Spread
from gputop.estimate.speed.roofline import Evidence, step, step_speedup, times
from gputop.estimate.speed.workload import Change, Workload
from gputop.units import GIB

SIZE_DOUBT = 10  # the range tries a job this many times smaller and larger; samples of one family differ so much
SLICE_LOAD_DOUBT = 3  # published jobs that read 33% on a whole A100 slowed in slices as if they had filled it
BEYOND_LIMITS = 1.1  # measured speeds pass their ideal limits by this much, through caches and noise
TENSOR_IDLE_PCT = 1.5  # counters read a little above 0 in plain fp32
BUSY_PCT = (1, 99.9)  # the model divides by the busy and by the idle share
RESIDENT_GB = 3  # context, weights and optimizer of a mid-sized model: the rest of a card is room for the batch
# No published run in the fit varies a decoding batch. Its sequences share the reading of the weights until their own
# cache and arithmetic cost as much, which is assumed to be at this batch.
DECODE_KNEE = Estimate(32, 6, 200)
# Those of llama.cpp, the one engine measured, which leaves half of an HBM card's bandwidth unused. Another may not.
MEASURED_DECODING = ("fp16", "int4")


class Problem(NamedTuple):
    profile: str
    job: Evidence
    old: Machine
    new: Machine


class Outlook(NamedTuple):
    """A prediction before its range. All are logarithms."""

    value: float
    below: float  # how far a misjudged size, host or load would move it
    above: float
    distance: float
    blind: bool


def retunes_batch(work: Workload, change: Change) -> bool:
    """A training job of which nothing was observed is taken to fill each card's memory, as published ones do."""
    unobserved = work.memory_bytes is None and work.load_pct is None
    return work.trains and unobserved and change.card is not None and change.batch_factor is None


def problem(card: Card, work: Workload, change: Change) -> Problem | None:
    target = change.card or card
    old = machine(card, work.precision, work.generates)
    new = machine(target, change.precision or work.precision, work.generates, change.sevenths or 7)
    if old is None or new is None:
        return None
    load_pct, batch = work.load_pct, None if work.generates else work.batch
    if load_pct is not None:  # a job that is seen to wait for its host is not promised a faster one with a newer card
        new = new._replace(generation=min(new.generation, old.generation))
    busy = 0.5 if load_pct is None else min(max(load_pct, BUSY_PCT[0]), BUSY_PCT[1]) / 100
    # Weights and reserved pools also take memory, so it speaks only where the load is unknown.
    memory_bytes = work.memory_bytes if load_pct is None and not work.generates else None
    rooms = [max(each.memory_gb - RESIDENT_GB, 1) / (24 - RESIDENT_GB) for each in (card, target)]
    room, new_room = rooms if retunes_batch(work, change) else (1, 1)
    job = Evidence(
        infers=not work.trains,
        decodes=work.kind == "llm-decode",
        convolves=work.family == "cnn",
        maybe_tf32=work.family == "cnn" and (work.tensor_pct is None or work.tensor_pct >= TENSOR_IDLE_PCT),
        has_batch=bool(batch) or work.generates,
        batch=batch / 16 if batch else room,
        has_memory=bool(memory_bytes),
        memory=memory_bytes / (4 * GIB) if memory_bytes else 1,
        has_util=load_pct is not None and work.sm_active_pct is None,
        has_sm=work.sm_active_pct is not None,
        starved=bool(work.starved),
        busy=busy,
        factor=1 if work.kind == "llm-decode" else change.batch_factor or new_room / room,
    )
    return Problem(work.profile, job, old, new)


def outlook(posed: Problem, fit: Fit) -> Outlook:
    job, old, new, c = posed.job, posed.old, posed.new, fit.constants
    profile = fit.profiles[posed.profile]
    now = step(times(old, job, profile, c), times(new, job, profile, c), job, profile, c)
    value, *others = (log(step_speedup(now, job, c, doubt)) for doubt in (1, 1 / SIZE_DOUBT, SIZE_DOUBT))
    observed = job.has_util or job.has_sm
    if observed and (new.lanes, new.bandwidth) != (old.lanes, old.bandwidth):  # its host may be a generation off
        hosts = (now._replace(host_ratio=now.host_ratio * c.host_generation**off) for off in (-1, 1))
        others += [log(step_speedup(each, job, c)) for each in hosts]
    if observed and new.sm_share < 1:
        busier = job._replace(busy=min(job.busy * SLICE_LOAD_DOUBT, BUSY_PCT[1] / 100))
        others.append(log(step_speedup(now, busier, c)))
    ratios = (new.narrow_rate / old.narrow_rate, new.lanes / old.lanes, new.bandwidth / old.bandwidth)
    unlike = log(max(ratios) / min(ratios)) * (job.busy if observed else 1)
    blind = posed.profile == "unknown" or old.narrow == 0.5
    return Outlook(value, value - min(value, *others), max(value, *others) - value, hypot(value, unlike), blind)


def half_widths(seen: Outlook, spread: Spread) -> tuple[float, float]:
    """Below and above. Like the roofline, this also works on arrays."""
    noise = (spread.floor + spread.slope * seen.distance) * spread.blind**seen.blind
    below, above = ((noise**2 + (spread.reach * side) ** 2) ** 0.5 for side in (seen.below, seen.above))
    return below, above


def spreads_of(card: Card, work: Workload, change: Change) -> list[str]:
    """The names of the changes that are made."""
    made = {
        "llm-gpu" if work.generates else "gpu": change.card not in (None, card),
        "slice": change.sevenths not in (None, 7),
        "precision": change.precision not in (None, work.precision),
        "batch" if work.load_pct is None else "observed-batch": change.batch_factor not in (None, 1),
    }
    return [name for name, is_made in made.items() if is_made]


def _limits(made: list[str], new: Machine, factor: float) -> tuple[float, float]:
    """A slice is between its share and the whole card. A batch gains between nothing and its factor."""
    if made == ["slice"]:
        return min(new.sm_share, new.bandwidth_share) / BEYOND_LIMITS, 1
    if made in (["batch"], ["observed-batch"]):
        return min(factor, 1) / BEYOND_LIMITS, max(factor, 1) * BEYOND_LIMITS
    return 0, inf


def speedup(card: Card | None, work: Workload, change: Change, fit: Fit = FITTED) -> Estimate | None:
    """Of any changes at once. None where the catalog lacks the peaks of a card that is compared with another."""
    if change.card is None and (card is None or machine(card, None, False) is None):
        card = REFERENCE
    if change.precision and not work.precision:
        work = work._replace(precision="fp32")
    if card is None or (posed := problem(card, work, change)) is None:
        return None
    seen, factor = outlook(posed, fit), change.batch_factor or 1
    made = spreads_of(card, work, change)
    widths = [half_widths(seen, fit.spreads[name]) for name in made]
    below, above = (max(side) for side in zip(*widths, (0, 0)))
    value, low, high = exp(seen.value), exp(seen.value - below), exp(seen.value + above)
    if work.kind == "llm-decode":
        batch = work.batch or 1
        gain, *ends = (factor * (knee + batch) / (knee + batch * factor) for knee in DECODE_KNEE)
        ends += [] if work.batch else [factor**0.25]  # a server may be far past the knee already
        value, low, high = value * gain, low * min(ends), high * max(ends)
    elif posed.job.has_util and factor != 1:
        # Utilization cannot tell launches, which a larger batch spreads thinner, from a loader, which it does not.
        loader_bound = exp(outlook(posed._replace(job=posed.job._replace(factor=1)), fit).value)
        low, high = min(low, loader_bound), max(high, loader_bound)
    if work.kind == "llm-decode" and made == ["llm-gpu"] and work.precision not in MEASURED_DECODING:
        by_bandwidth = posed.new.bandwidth / posed.old.bandwidth
        low, high = min(low, by_bandwidth), max(high, by_bandwidth)
    least, most = _limits(made, posed.new, factor)
    return Estimate(*(min(max(each, least), most) for each in (value, low, high)))


def gpu_speedup(old: Card, new: Card, work: Workload) -> Estimate | None:
    """None where the catalog lacks a card's peaks."""
    return speedup(old, work, Change(card=new))


def slice_speedup(card: Card, sevenths: int, work: Workload) -> Estimate:
    """A MIG slice against the whole card."""
    estimate = speedup(card, work, Change(sevenths=sevenths))
    assert estimate
    return estimate


def batch_speedup(card: Card | None, work: Workload, factor: float) -> Estimate:
    estimate = speedup(card, work, Change(batch_factor=factor))
    assert estimate
    return estimate


def precision_is_modelled(work: Workload, precision: str) -> bool:
    """Quantized weights were measured only in an LLM that generates."""
    return work.generates or precision == "fp8" or precision not in WEIGHT_HALVINGS


def precision_speedup(card: Card | None, work: Workload, to_precision: str) -> Estimate | None:
    """From the job's precision, or fp32 if that is unknown. None where the card lacks it, or nothing was measured."""
    if not supports(card or REFERENCE, to_precision):
        return None
    if not all(precision_is_modelled(work, each) for each in (work.precision or "fp32", to_precision)):
        return None
    return speedup(card, work, Change(precision=to_precision))
