"""What a probed job gets out of its GPUs, and for its money."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, Step, timing_of
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Price


class Throughput(NamedTuple):
    """A probed job's speed, model FLOPs utilization (MFU) and cost. Unknown is None."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    tflops: float | None = None  # of one process: its counted operations over its measured time
    peak_tflops: float | None = None  # the catalog's, in the precision in use
    mfu_pct: float | None = None
    usd_per_million_samples: float | None = None  # pauses included, as they are paid for
    usd_per_million_tokens: float | None = None
    at_list_price: bool = False


def throughput(session: Session, job: Job, ranks: Sequence[Rank]) -> Throughput:
    """Return the job's speed, model FLOPs utilization (MFU) and cost, from the mean steps of its `ranks`."""
    timing = timing_of(ranks)
    if timing is None:
        return Throughput()
    facts, step = ranks[0].facts, timing.step
    tracks = session.tracks_of(job) if facts.device != "cpu" else []
    tflops = None if facts.flops_per_step is None else facts.flops_per_step / step.step_s / 1e12
    peak_tflops = peak_tflops_of(tracks, facts.precision)
    mfu_pct = 100 * tflops * len(ranks) / (peak_tflops * len(tracks)) if tflops and peak_tflops else None
    samples_per_s, tokens_per_s = timing.per_s("samples"), timing.per_s("tokens")
    prices = _prices(session, job)
    return Throughput(
        samples_per_s=samples_per_s,
        tokens_per_s=tokens_per_s,
        tflops=tflops,
        peak_tflops=peak_tflops,
        mfu_pct=mfu_pct if mfu_pct and mfu_pct <= 100 else None,  # more means that the count or the peak is wrong
        usd_per_million_samples=_usd_per_million(samples_per_s, step, prices),
        usd_per_million_tokens=_usd_per_million(tokens_per_s, step, prices),
        at_list_price=any(price and price.is_list_price for price in prices),
    )


def _prices(session: Session, job: Job) -> list[Price | None]:
    """Return the price of each of the job's GPUs. A job on no GPU has one price: that of --price, if given."""
    if tracks := session.tracks_of(job):
        return [track.price for track in tracks]
    usd_per_hour = session.origin.usd_per_hour
    return [Price(usd_per_hour) if usd_per_hour else None]


def _usd_per_million(items_per_s: float | None, step: Step, prices: Sequence[Price | None]) -> float | None:
    """Return the cost of a million samples or tokens, pauses included, or None if the rate or a price is unknown."""
    usd_per_s = sum(price.usd_per_hour for price in prices if price) / 3600
    if not (items_per_s and usd_per_s and all(prices)):
        return None
    pause_factor = 1 + (step.paused_s or 0) / step.step_s
    return 1e6 * usd_per_s * pause_factor / items_per_s


def peak_tflops_of(tracks: Sequence[GpuTrack], precision: str | None) -> float | None:
    """Return one GPU's peak in that precision, from the catalog. It is None for mixed models and for MIG slices."""
    cards = {None if track.gpu.health.mig_mode else track.card for track in tracks}
    return getattr(cards.pop(), f"{precision}_tflops", None) if len(cards) == 1 else None
