"""What a probed job gets out of its GPUs, and for its money."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, pace_of
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Price


class Throughput(NamedTuple):
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    tflops: float | None = None  # of one process: its counted operations over its measured time
    peak_tflops: float | None = None  # the catalog's, in the precision in use
    mfu_pct: float | None = None
    usd_per_million_samples: float | None = None  # pauses included, as they are paid for
    usd_per_million_tokens: float | None = None
    at_list_price: bool = False


def throughput(session: Session, job: Job, ranks: Sequence[Rank]) -> Throughput:
    if (pace := pace_of(ranks)) is None:
        return Throughput()
    facts, step = ranks[0].facts, pace.step
    tracks = session.tracks_of(job) if facts.device != "cpu" else []
    tflops = facts.flops_per_step and facts.flops_per_step / step.step_s / 1e12
    peak = _peak_tflops(tracks, facts.precision)
    mfu_pct = 100 * tflops * len(ranks) / (peak * len(tracks)) if tflops and peak else None
    own_price = session.origin.usd_per_hour
    prices = [track.price for track in session.tracks_of(job)] or [Price(own_price) if own_price else None]
    usd_per_s = sum(price.usd_per_hour for price in prices if price) / 3600 if all(prices) else None
    rates = [pace.per_s(unit) for unit in ("samples", "tokens")]
    with_pauses = 1 + (step.paused_s or 0) / step.step_s
    costs = [1e6 * usd_per_s * with_pauses / rate if usd_per_s and rate else None for rate in rates]
    return Throughput(
        samples_per_s=rates[0],
        tokens_per_s=rates[1],
        tflops=tflops,
        peak_tflops=peak,
        mfu_pct=mfu_pct if mfu_pct and mfu_pct <= 100 else None,  # more means that the count or the peak is wrong
        usd_per_million_samples=costs[0],
        usd_per_million_tokens=costs[1],
        at_list_price=any(price and price.is_list_price for price in prices),
    )


def _peak_tflops(tracks: Sequence[GpuTrack], precision: str | None) -> float | None:
    """A MIG slice has an unknown part of it."""
    cards = {None if track.gpu.health.mig_mode else track.card for track in tracks}
    return getattr(cards.pop(), f"{precision}_tflops", None) if len(cards) == 1 else None
