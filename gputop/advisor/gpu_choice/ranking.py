"""Every way to run a job that the user can get, ranked by the cost to finish the same work."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Literal, NamedTuple

from gputop.catalog import Card, Catalog, Price
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload, gpu_speedup, scaling_speedup, slice_speedup
from gputop.units import gib

MEMORY_MARGIN = 1.1  # contexts and kernel workspaces differ between cards: with less, a card does not hold the job
HEADROOM = 1.25  # a longer batch or an evaluation may be still to come: with less, it holds it but is not picked
ECC_TAKES_UP_TO_GB = 48  # up to this size, two cards sold with the same memory can differ by 6% in what they offer
MIG_PROFILES = ((1, 1), (2, 2), (3, 4))  # sevenths of the SMs, and eighths of the memory
RANKINGS_KEPT = 256  # readings wobble between a few rounded values, for each job of a host
SAME = Estimate(1, 1, 1)


class Demand(NamedTuple):
    """All that a ranking depends on. Readings are rounded, so that a stable job asks the same thing again."""

    card: Card
    gpus: int
    work: Workload
    memory_bytes: float  # the peak on the fullest GPU
    may_use: frozenset[str] = frozenset()  # of "bf16", "fp8", "tensor cores" and "NVLink"
    rented: bool = True
    price: Price | None = None  # of one GPU
    available: tuple[str, ...] = ()
    budget: float | None = None
    one_job_assumed: bool = False


class Loss(NamedTuple):
    name: str
    detail: str
    matters: bool  # the job may be using it


class Option(NamedTuple):
    """Speed, cost and GPU-hours are for the same work, over what they are now."""

    kind: Literal["stay", "card", "slice", "fewer"]
    card: Card
    gpus: int
    speedup: Estimate
    gpu_hours: Estimate
    price: Price | None  # of all its GPUs, or of the slice
    cost: Estimate | None
    memory_gb: float  # of one GPU or slice, as it is sold
    losses: tuple[Loss, ...] = ()
    profile: str | None = None

    @property
    def label(self) -> str:
        name = f"{self.card.label} {self.profile}" if self.profile else self.card.label
        return f"{self.gpus} × {name}" if self.gpus > 1 or self.kind == "fewer" else name

    @property
    def is_safe(self) -> bool:
        return not any(loss.matters for loss in self.losses)

    @property
    def effect(self) -> dict[str, Estimate]:
        return {"speedup": self.speedup} | ({"cost_factor": self.cost} if self.cost else {})


@dataclass(frozen=True, eq=False)
class Ranking:
    """Compared by identity, so that what follows from it is cheap to cache too."""

    demand: Demand
    options: tuple[Option, ...]  # the cheapest to finish first; without prices, the fewest GPU-hours
    too_small: int = 0
    unpriced: int = 0
    over_budget: int = 0

    @property
    def stay(self) -> Option:
        return next(option for option in self.options if option.kind == "stay")

    @property
    def is_priced(self) -> bool:
        return self.demand.price is not None

    def __deepcopy__(self, memo: object) -> "Ranking":
        """A replay keeps copies of its session, and this never changes."""
        return self


@lru_cache(maxsize=RANKINGS_KEPT)
def rank(demand: Demand, catalog: Catalog) -> Ranking:
    others = [catalog.cards[card_id] for card_id in dict.fromkeys(demand.available or catalog.cards)]
    others = [card for card in others if card != demand.card] if demand.rented or demand.available else []
    holding = [card for card in others if _holds(card, demand)]
    prices = {card: catalog.price(card) if demand.rented else None for card in holding}
    on_offer = [card for card in holding if prices[card] or demand.available]
    moves = [*filter(None, (_move(card, prices[card], demand) for card in on_offer)), *_slices(demand), *_fewer(demand)]
    budget = demand.budget or inf
    affordable = [option for option in moves if not option.price or option.price.usd_per_hour <= budget]
    stay = _option("stay", demand.card, demand.gpus, SAME, demand.price, demand)
    options = sorted([stay, *affordable], key=lambda o: (o.cost.value if o.cost else inf, o.gpu_hours.value))
    left_out = len(others) - len(holding), len(holding) - len(on_offer), len(moves) - len(affordable)
    return Ranking(demand, tuple(options), *left_out)


def _option(
    kind: Literal["stay", "card", "slice", "fewer"],
    card: Card,
    gpus: float,
    speedup: Estimate,
    price: Price | None,
    demand: Demand,
) -> Option:
    """`price` is of one GPU, and `gpus` is a fraction for a slice."""

    def over_speed(factor: float) -> Estimate:
        return Estimate(factor / speedup.value, factor / speedup.high, factor / speedup.low)

    share = gpus / demand.gpus
    cost = over_speed(share * price.usd_per_hour / demand.price.usd_per_hour) if price and demand.price else None
    total = price and price._replace(usd_per_hour=round(price.usd_per_hour * gpus, 4))
    return Option(kind, card, max(round(gpus), 1), speedup, over_speed(share), total, cost, card.memory_gb)


def _holds(card: Card, demand: Demand) -> bool:
    return card.usable_bytes >= demand.memory_bytes * MEMORY_MARGIN or card.memory_gb >= demand.card.memory_gb


def _move(card: Card, price: Price | None, demand: Demand) -> Option | None:
    speedup = gpu_speedup(demand.card, card, demand.work)
    if speedup is None:
        return None
    return _option("card", card, demand.gpus, speedup, price, demand)._replace(losses=tuple(_losses(card, demand)))


def _losses(card: Card, demand: Demand) -> Iterator[Loss]:
    now = demand.card
    linked = demand.gpus > 1 and bool(now.nvlink_gbs)
    missing = {
        "bf16": (now.bf16_tflops and not card.bf16_tflops, "it has no bf16"),
        "fp8": (now.fp8_tflops and not card.fp8_tflops, "it has no fp8"),
        "tensor cores": (now.has_tensor_cores and not card.has_tensor_cores, "it has no tensor cores"),
        "NVLink": (linked and not card.nvlink_gbs, "it has no NVLink"),
    }
    yield from (Loss(name, detail, name in demand.may_use) for name, (lost, detail) in missing.items() if lost)
    if linked and card.needs_nvlink_bridge and not now.needs_nvlink_bridge:
        if demand.gpus > 2:
            yield Loss(
                "NVLink", "its NVLink is a bridge between neighbours, not all to all", "NVLink" in demand.may_use
            )
        else:
            yield Loss("built-in NVLink", "the two cards need a bridge, which not every host has", matters=False)
    same_size = card.memory_gb == now.memory_gb <= ECC_TAKES_UP_TO_GB
    if card.memory_gb < now.memory_gb or (same_size and card.usable_bytes < demand.memory_bytes):
        yield from _headroom(card.usable_bytes, demand)


def _headroom(usable_bytes: float, demand: Demand) -> Iterator[Loss]:
    if usable_bytes < demand.memory_bytes * HEADROOM:
        detail = f"the peak so far, {gib(demand.memory_bytes)} GiB, nearly fills its ~{gib(usable_bytes)} GiB"
        yield Loss("headroom", detail, matters=True)


def _slices(demand: Demand) -> Iterator[Option]:
    """Slices cannot talk to each other, so only a job on one GPU gets them."""
    card = demand.card
    for sevenths, eighths in MIG_PROFILES if card.has_seven_slices and demand.gpus == 1 else ():
        usable_bytes = card.usable_bytes * eighths / 8
        if usable_bytes >= demand.memory_bytes * MEMORY_MARGIN:
            speedup, share = slice_speedup(card, sevenths, demand.work), max(sevenths / 7, eighths / 8)
            memory_gb = int(card.memory_gb * eighths / 8 + 0.5)
            yield _option("slice", card, share, speedup, demand.price, demand)._replace(
                memory_gb=memory_gb,
                losses=tuple(_headroom(usable_bytes, demand)),
                profile=f"{sevenths}g.{memory_gb}gb",
            )


def _fewer(demand: Demand) -> Iterator[Option]:
    card, gpus = demand.card, demand.gpus
    work = demand.work._replace(kind=None)  # decoders may be replicas, which unlike the layers of one model all count
    while gpus := gpus // 2:
        option = _option("fewer", card, gpus, scaling_speedup(card, demand.gpus, gpus, work), demand.price, demand)
        most_bytes = demand.memory_bytes * demand.gpus / gpus
        detail = f"if its state is sharded, which the driver cannot see, a GPU needs up to {gib(most_bytes)} GiB"
        may_not_fit = most_bytes * MEMORY_MARGIN > card.usable_bytes
        yield option._replace(losses=(Loss("headroom", detail, matters=True),) * may_not_fit)
