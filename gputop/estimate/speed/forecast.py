"""Several changes at once: the speed, the memory and whether it fits, and the cost to finish the same work."""

from collections.abc import Iterable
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
    """How a job runs, or would."""

    card: Card | None = None
    gpus: int = 1
    precision: str | None = None
    batch: int | None = None
    sevenths: int | None = None
    power_limit_w: float | None = None
    price: Price | None = None  # of one whole GPU

    @property
    def eighths(self) -> int:
        """Of the card's memory, which a slice gets in the same share as its bandwidth."""
        return SLICE_BANDWIDTH_EIGHTHS[self.sevenths or 7]

    @property
    def usd_per_hour(self) -> float | None:
        """A slice costs the larger of its two shares of the card."""
        share = max((self.sevenths or 7) / 7, self.eighths / 8)
        return self.price.usd_per_hour * self.gpus * share if self.price else None


class Forecast(NamedTuple):
    """The factors are for the same work, over what it takes now."""

    speedup: Estimate
    memory_bytes: Estimate | None
    usable_bytes: float | None
    cost_factor: Estimate | None
    energy_factor: Estimate | None

    @property
    def fits(self) -> Fits | None:
        """Only the safe bound says yes."""
        if self.memory_bytes is None or self.usable_bytes is None:
            return None
        if self.memory_bytes.high <= self.usable_bytes:
            return "yes"
        return "likely" if self.memory_bytes.value <= self.usable_bytes else "no"


def change_between(now: Setting, to: Setting, batch_is_stated: bool) -> Change:
    return Change(
        card=None if to.card == now.card else to.card,
        precision=None if to.precision == now.precision else to.precision,
        batch_factor=to.batch / now.batch if batch_is_stated and to.batch and now.batch else None,
        sevenths=to.sevenths,
    )


def _independent(factors: Iterable[Estimate]) -> Estimate:
    """The product of factors whose errors have nothing to do with each other."""
    values, lows, highs = zip(*factors)
    below, above = (hypot(*(log(end / value) for end, value in zip(ends, values))) for ends in (lows, highs))
    value = prod(values)
    return Estimate(value, value / exp(below), value * exp(above))


def _over_speed(factor: float, speed: Estimate) -> Estimate:
    return Estimate(factor / speed.value, factor / speed.high, factor / speed.low)


def _capped(work: Workload, now: Setting, to: Setting, limit_w: float) -> Estimate | None:
    """Another card is taken to draw the same share of its TDP."""
    tdp_w, new_tdp_w = (each.card.tdp_w if each.card else None for each in (now, to))
    if work.power_w:
        draws_w = [work.power_w * (new_tdp_w / tdp_w if tdp_w and new_tdp_w else 1)] * 3
    else:
        draws_w = [share * (new_tdp_w or 0) for share in UNKNOWN_DRAW_SHARES]
    likely, least, most = (power_cap_speedup(to.card, Workload(power_w=draw_w), limit_w) for draw_w in draws_w)
    return Estimate(likely.value, least.low, most.high) if likely and least and most else None


def _memory(work: Workload, change: Change) -> Estimate | None:
    """Each change scales the estimate and both of its ends, so the bound stays safe."""
    if not (now := work.memory_bytes):
        return None
    steps = (
        memory_at_batch(work, change.batch_factor or 1),
        memory_in_precision(work, change.precision) if change.precision else None,
        memory_on_another_card(work) if change.card else None,
    )
    return Estimate(*(now * prod(each / now for each in ends) for ends in zip(*filter(None, steps))))


def _usable_bytes(work: Workload, now: Setting, to: Setting, available_bytes: float | None) -> float | None:
    """A card has at least what the job is seen to use on one of its size. A slice has a reserve of its own."""
    if to.card == now.card and available_bytes:
        return available_bytes * to.eighths / 8
    if to.card is None or now.card is None:
        return None
    seen_bytes = work.memory_bytes if to.card.memory_gb >= now.card.memory_gb else None
    card_bytes = to.card.usable_bytes if to.sevenths else capacity_bytes(to.card)
    return max(card_bytes, seen_bytes or 0) * to.eighths / 8


def forecast(
    work: Workload, now: Setting, to: Setting, change: Change, available_bytes: float | None = None
) -> Forecast | None:
    """None where a card lacks the figures that the change needs. `available_bytes` is the present card's."""
    factors = [speedup(now.card, work, change)]
    if to.gpus != now.gpus:
        factors.append(scaling_speedup(to.card, now.gpus, to.gpus, work) if to.card else None)
    if to.power_limit_w:
        factors.append(_capped(work, now, to, to.power_limit_w))
    if not all(factors):
        return None
    speed = _independent(filter(None, factors))
    cost = _over_speed(to.usd_per_hour / now.usd_per_hour, speed) if to.usd_per_hour and now.usd_per_hour else None
    energy = None
    if to.power_limit_w and work.power_w and to._replace(power_limit_w=None) == now:  # other changes move the draw
        energy = _over_speed(min(to.power_limit_w / work.power_w, 1), speed)
    return Forecast(speed, _memory(work, change), _usable_bytes(work, now, to, available_bytes), cost, energy)
