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


def batch_speedup(util_pct: float, factor: float, fit: Fit = FITTED) -> Estimate:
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


def gpu_speedup(old: Card, new: Card, precision: str | None, load: float = 1, fit: Fit = FITTED) -> Estimate | None:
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
