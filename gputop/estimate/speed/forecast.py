"""Predicts the effect of several changes at once: the speed, the memory, and the cost to finish the same work."""

from collections.abc import Sequence
from math import exp, hypot, log, prod
from typing import Literal, NamedTuple

from gputop.catalog import Card, Price
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.machine import SLICE_BANDWIDTH_EIGHTHS
from gputop.estimate.speed.memory import memory_at_batch, memory_in_precision, memory_on_another_card
from gputop.estimate.speed.power import BUSY_DRAW_SHARE, power_cap_speedup
from gputop.estimate.speed.scaling import scaling_speedup
from gputop.estimate.speed.speed import speedup
from gputop.estimate.speed.workload import Change, Workload

UNKNOWN_DRAW_SHARES = (BUSY_DRAW_SHARE, 1, 0.6)  # of the TDP: likely, and at the low and high end of the speed
Fits = Literal["yes", "likely", "no"]


class Setting(NamedTuple):
    """The GPUs, precision, batch and power limit with which a job runs, or would run."""

    card: Card | None = None
    gpus: int = 1
    precision: str | None = None
    batch: int | None = None
    sevenths: int | None = None  # the size of a MIG slice, in sevenths of the GPU's SMs
    power_limit_w: float | None = None
    price: Price | None = None  # of one whole GPU

    @property
    def eighths(self) -> int:
        """The job's share of the GPU's memory and bandwidth, in eighths: 8 for a whole GPU, and less in a MIG slice."""
        return SLICE_BANDWIDTH_EIGHTHS[self.sevenths or 7]

    @property
    def usd_per_hour(self) -> float | None:
        """The price of all the GPUs. A MIG slice costs its share of the SMs or of the memory, whichever is larger."""
        share = max((self.sevenths or 7) / 7, self.eighths / 8)
        return self.price.usd_per_hour * self.gpus * share if self.price else None


class Forecast(NamedTuple):
    """The predicted effect of a change. Cost and energy are factors of the present ones, for the same work."""

    speedup: Estimate
    memory_bytes: Estimate | None
    usable_bytes: float | None
    cost_factor: Estimate | None
    energy_factor: Estimate | None

    @property
    def fits(self) -> Fits | None:
        """Whether the job would fit: "yes" if its memory's upper bound does, and "likely" if only the estimate does."""
        if self.memory_bytes is None or self.usable_bytes is None:
            return None
        if self.memory_bytes.high <= self.usable_bytes:
            return "yes"
        return "likely" if self.memory_bytes.value <= self.usable_bytes else "no"


def change_between(now: Setting, to: Setting, batch_is_stated: bool) -> Change:
    """Return what differs between two settings. The batch counts only if the user stated the new one."""
    return Change(
        card=None if to.card == now.card else to.card,
        precision=None if to.precision == now.precision else to.precision,
        batch_factor=to.batch / now.batch if batch_is_stated and to.batch and now.batch else None,
        sevenths=to.sevenths,
    )


def _product(factors: Sequence[Estimate]) -> Estimate:
    """Multiply estimates whose errors are independent, so that the errors' logarithms add in quadrature."""
    value = prod(factor.value for factor in factors)
    below = hypot(*(log(factor.low / factor.value) for factor in factors))
    above = hypot(*(log(factor.high / factor.value) for factor in factors))
    return Estimate(value, value / exp(below), value * exp(above))


def _power_limit_speedup(work: Workload, now: Setting, to: Setting, limit_w: float) -> Estimate | None:
    """Predict the speed under a power limit. On another GPU, the job is taken to draw the same share of the TDP.

    If the job's power draw is unknown, three assumed shares of the TDP give the estimate and the ends of its range.
    """
    tdp_w = now.card.tdp_w if now.card else None
    new_tdp_w = to.card.tdp_w if to.card else None
    if work.power_w:
        draw_w = work.power_w * (new_tdp_w / tdp_w if tdp_w and new_tdp_w else 1)
        return power_cap_speedup(to.card, Workload(power_w=draw_w), limit_w)
    likely, slowest, fastest = (
        power_cap_speedup(to.card, Workload(power_w=share * (new_tdp_w or 0)), limit_w) for share in UNKNOWN_DRAW_SHARES
    )
    return Estimate(likely.value, slowest.low, fastest.high) if likely and slowest and fastest else None


def _memory_bytes(work: Workload, change: Change) -> Estimate | None:
    """Predict the job's memory after a change of batch, precision and GPU, or None if its present use is unknown.

    Each change is predicted alone, as a factor of the present memory, and the factors are multiplied. The upper bounds
    are multiplied too, so that `high` still holds if every change turns out at its worst.
    """
    if not (now_bytes := work.memory_bytes):
        return None
    after_each_change = (
        memory_at_batch(work, change.batch_factor or 1),
        memory_in_precision(work, change.precision) if change.precision else None,
        memory_on_another_card(work) if change.card else None,
    )
    values, lows, highs = zip(*filter(None, after_each_change))
    return Estimate(*(now_bytes * prod(size / now_bytes for size in sizes) for sizes in (values, lows, highs)))


def _usable_bytes(work: Workload, now: Setting, to: Setting, available_bytes: float | None) -> float | None:
    """Return the memory that the job could use in the setting `to`. `available_bytes` is what it can use now.

    `to.eighths / 8` is a MIG slice's share of the GPU's memory, and 1 for a whole GPU.
    """
    if to.card == now.card and available_bytes:
        return available_bytes * to.eighths / 8
    if to.card is None or now.card is None:
        return None
    # A GPU at least as large as the present one offers at least what the job is seen to use now.
    seen_bytes = work.memory_bytes if to.card.memory_gb >= now.card.memory_gb else None
    is_mig_slice = bool(to.sevenths)  # each slice reserves memory of its own, so use the catalog's cautious figure
    card_bytes = to.card.usable_bytes if is_mig_slice else capacity_bytes(to.card)
    return max(card_bytes, seen_bytes or 0) * to.eighths / 8


def forecast(
    work: Workload, now: Setting, to: Setting, change: Change, available_bytes: float | None = None
) -> Forecast | None:
    """Predict the effect of going from the setting `now` to `to`. `available_bytes` is the present GPU's memory.

    Return None if the catalog lacks figures that the change needs.
    """
    factors = [speedup(now.card, work, change)]
    if to.gpus != now.gpus:
        factors.append(scaling_speedup(to.card, now.gpus, to.gpus, work) if to.card else None)
    if to.power_limit_w:
        factors.append(_power_limit_speedup(work, now, to, to.power_limit_w))
    if not all(factors):
        return None
    speed = _product([factor for factor in factors if factor])
    cost = speed.divided_into(to.usd_per_hour / now.usd_per_hour) if to.usd_per_hour and now.usd_per_hour else None
    energy = None
    changes_only_the_limit = to._replace(power_limit_w=None) == now  # any other change moves the draw too
    if to.power_limit_w and work.power_w and changes_only_the_limit:
        energy = speed.divided_into(min(to.power_limit_w / work.power_w, 1))
    return Forecast(speed, _memory_bytes(work, change), _usable_bytes(work, now, to, available_bytes), cost, energy)
