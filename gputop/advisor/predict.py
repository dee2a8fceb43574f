"""How much faster a job would run after a change. `benchmarks/accuracy.py` fits and scores these parameters."""

from math import exp, log
from typing import NamedTuple

from gputop.advisor.advice import Estimate
from gputop.catalog import Card

BATCH_ROOM_PCT = 75  # below this utilization a larger batch behaves differently from above it


class Fit(NamedTuple):
    """Each Estimate holds the median, 10th and 90th percentile of published runs."""

    batch_with_room: Estimate  # gain over the ideal gain
    batch_near_full: Estimate
    mixed_precision: Estimate  # gain over strict fp32, in training
    exponents: dict[str, tuple[float, float]]  # of the TFLOPS ratio and the bandwidth ratio, by arithmetic
    gpu_spread: float  # 80% of log errors lie within this, times (1 + |log speed-up|)


FITTED = Fit(
    batch_with_room=Estimate(0.97, 0.5, 1.25),
    batch_near_full=Estimate(1.01, 0.9, 1.19),
    mixed_precision=Estimate(2.42, 1.12, 4.67),
    exponents={"fp32": (0.5, 0.63), "tf32": (0.33, 0.66), "fp16": (0.22, 0.48)},
    gpu_spread=0.25,
)


def ideal_batch_gain(util_pct: float, factor: float) -> float:
    """Steps take as long as before until the GPU is busy all the time."""
    return min(factor, 100 / max(util_pct, 1))


def batch_gain(util_pct: float, factor: float, fit: Fit = FITTED) -> Estimate:
    shares = fit.batch_with_room if util_pct < BATCH_ROOM_PCT else fit.batch_near_full
    ideal = ideal_batch_gain(util_pct, factor)
    return Estimate(*(max(ideal * share, 1) for share in shares))


def arithmetic_of(precision: str) -> str:
    return precision if precision in ("fp32", "tf32") else "fp16"


def peak_ratios(old: Card, new: Card, arithmetic: str) -> tuple[float, float] | None:
    """Of TFLOPS and of bandwidth. A card without tensor cores for that arithmetic runs it as fp32."""
    old_tflops, new_tflops = (getattr(card, f"{arithmetic}_tflops") or card.fp32_tflops for card in (old, new))
    if not (old_tflops and new_tflops and old.bandwidth_gbs and new.bandwidth_gbs):
        return None
    return new_tflops / old_tflops, new.bandwidth_gbs / old.bandwidth_gbs


def gpu_gain(old: Card, new: Card, precision: str | None, load: float = 1, fit: Fit = FITTED) -> Estimate | None:
    """`load` is the share of the time that depends on the GPU. An unknown precision widens the range."""
    speedups = []
    for arithmetic in [arithmetic_of(precision)] if precision else fit.exponents:
        ratios = peak_ratios(old, new, arithmetic)
        if ratios is None:
            return None
        saturated = exp(sum(exponent * log(ratio) for exponent, ratio in zip(fit.exponents[arithmetic], ratios)))
        speedups.append(1 / (1 - load + load / saturated))
    middle = sum(map(log, speedups)) / len(speedups)
    spread = fit.gpu_spread * (1 + abs(middle))
    return Estimate(exp(middle), min(speedups) / exp(spread), max(speedups) * exp(spread))


class Workload(NamedTuple):
    """What is known of a job. None is unknown, and widens the range."""

    kind: str | None = None  # train, infer, llm-decode or llm-prefill
    family: str | None = None  # cnn, transformer, recommender, speech, llm or other
    precision: str | None = None
    batch: int | None = None
    util_pct: float | None = None
    sm_active_pct: float | None = None
    tensor_pct: float | None = None
    dram_pct: float | None = None
    memory_bus_pct: float | None = None
    power_w: float | None = None
    memory_bytes: float | None = None


def _load(work: Workload) -> float:
    load_pct = work.sm_active_pct or work.util_pct or 100
    return 1 if load_pct >= 90 else load_pct / 100


def gpu_speedup(old: Card, new: Card, work: Workload) -> Estimate | None:
    """None where the catalog lacks a card's peaks."""
    return gpu_gain(old, new, work.precision, _load(work))


def slice_speedup(card: Card, sevenths: int, work: Workload) -> Estimate:
    """A MIG slice against the whole card."""
    value = 1 / (1 - _load(work) + _load(work) * 7 / sevenths)
    return Estimate(value, max(value / 1.4, sevenths / 7), min(value * 1.6, 1))


def scaling_speedup(card: Card, gpus: int, to_gpus: int, work: Workload) -> Estimate:
    """The total throughput of the same job on another number of GPUs."""
    value, *ends = ((to_gpus / gpus) ** exponent for exponent in (0.93, 0.7, 1))
    return Estimate(value, min(ends), max(ends))


def batch_speedup(card: Card | None, work: Workload, factor: float) -> Estimate:
    return batch_gain(work.util_pct or work.sm_active_pct or 90, factor)


def precision_speedup(card: Card | None, work: Workload, to_precision: str) -> Estimate | None:
    """From the job's precision, or fp32 if that is unknown. None where the card lacks either."""
    if card and not getattr(card, f"{to_precision}_tflops", None):
        return None
    return FITTED.mixed_precision if work.precision in (None, "fp32") else Estimate(1.4, 1.0, 1.9)


def power_cap_speedup(card: Card | None, work: Workload, limit_w: float) -> Estimate | None:
    """The speed under `limit_w` over the speed now, where `work.power_w` is the draw without a cap."""
    if not work.power_w:
        return None
    share = min(limit_w / work.power_w, 1)
    return Estimate(share**0.4, share**0.8, share**0.2)


def memory_at_batch(work: Workload, factor: float, earlier: tuple[int, float] | None = None) -> Estimate | None:
    """In bytes; `high` is a safe bound. `earlier` is another (batch, bytes) of the same job."""
    if not (now := work.memory_bytes):
        return None
    if earlier and work.batch and earlier[0] != work.batch:
        value = now + max((now - earlier[1]) / (work.batch - earlier[0]), 0) * work.batch * (factor - 1)
        return Estimate(min(value, now * factor), min(now, value), min(value * 1.15, now * max(factor, 1)))
    return Estimate(now * (1 + 0.7 * (factor - 1)), now * min(factor, 1), now * max(factor, 1))
