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

MEMORY_MARGIN = 1.1  # times the peak, which a GPU needs to hold the job: contexts and kernel workspaces differ
HEADROOM = 1.25  # times the peak, which it needs to be recommended: a longer batch or an evaluation may still come
ECC_TAKES_UP_TO_GB = 48  # up to this size, two cards sold with the same memory can differ by 6% in what they offer
MIG_PROFILES = ((1, 1), (2, 2), (3, 4))  # sevenths of the SMs, and eighths of the memory
RANKINGS_KEPT = 256  # readings wobble between a few rounded values, for each job of a host
SAME_SPEED = Estimate(1, 1, 1)

OptionKind = Literal["stay", "card", "slice", "fewer"]


class Demand(NamedTuple):
    """What a job needs and what the user can get: all that a ranking depends on, and so the key of its cache."""

    card: Card
    gpus: int
    work: Workload
    memory_bytes: float  # the peak on the fullest GPU
    may_use: frozenset[str] = frozenset()  # of "bf16", "fp8", "tensor cores" and "NVLink"
    rented: bool = True
    price: Price | None = None  # of one GPU
    available: tuple[str, ...] = ()  # the ids of the GPUs that the user lists
    budget: float | None = None  # dollars an hour
    one_job_assumed: bool = False  # the busy GPUs of a log were taken to run one job
    may_have_other_ranks: bool = False  # other GPUs of a log may belong to the job, though nothing shows that they do


class Loss(NamedTuple):
    """A feature that the job has now, and would not have with some option."""

    name: str
    detail: str
    matters: bool  # the job may be using it


class Option(NamedTuple):
    """One way to run the job. Its speedup, GPU-hours and cost are factors of the present ones, for the same work."""

    kind: OptionKind
    card: Card
    gpus: int
    speedup: Estimate
    gpu_hours: Estimate
    price: Price | None  # of all its GPUs, or of the slice
    cost: Estimate | None
    memory_gb: float  # of one GPU or slice, as it is sold
    losses: tuple[Loss, ...] = ()
    profile: str | None = None  # of a MIG slice, such as "3g.40gb"

    @property
    def label(self) -> str:
        """The option's name, such as "4 × L40S". The option of fewer GPUs always has its count, even if that is 1."""
        name = f"{self.card.label} {self.profile}" if self.profile else self.card.label
        return f"{self.gpus} × {name}" if self.gpus > 1 or self.kind == "fewer" else name

    @property
    def is_safe(self) -> bool:
        """Whether it keeps every feature that the job may be using."""
        return not any(loss.matters for loss in self.losses)

    @property
    def effect(self) -> dict[str, Estimate]:
        """The predicted speedup and, if known, the factor on the cost to finish, keyed as in `Advice.effect`."""
        return {"speedup": self.speedup, "cost_factor": self.cost} if self.cost else {"speedup": self.speedup}


@dataclass(frozen=True, eq=False)
class Ranking:
    """The options for one demand. Rankings are compared by identity, so they are cheap to use as a cache's key."""

    demand: Demand
    options: tuple[Option, ...]  # the cheapest to finish first; without prices, the fewest GPU-hours
    # How many GPUs were left out, for each reason.
    too_small: int = 0
    unpriced: int = 0
    over_budget: int = 0

    @property
    def stay(self) -> Option:
        """The option of staying on the present GPUs."""
        return next(option for option in self.options if option.kind == "stay")

    @property
    def is_priced(self) -> bool:
        """Whether the present GPU has a price, so that costs can be compared."""
        return self.demand.price is not None

    def __deepcopy__(self, memo: object) -> "Ranking":
        """Return the same object, which never changes. This keeps a replay's copies of its session small."""
        return self


@lru_cache(maxsize=RANKINGS_KEPT)
def rank(demand: Demand, catalog: Catalog) -> Ranking:
    """Rank the ways to run a job with this `demand`, the cheapest to finish the same work first.

    They are keeping the present GPUs, moving to each other model that has enough memory, using a MIG slice, and using
    fewer GPUs. The result also counts the options that were left out, by reason.
    """
    others = _other_cards(demand, catalog)
    large_enough = [card for card in others if _holds_job(card, demand)]
    prices = {card: catalog.price(card) if demand.rented else None for card in large_enough}
    on_offer = [card for card in large_enough if prices[card] or demand.available]
    moves = filter(None, (_other_card_option(card, prices[card], demand) for card in on_offer))
    changes = [*moves, *_slice_options(demand), *_fewer_gpu_options(demand)]
    affordable = [option for option in changes if _is_within_budget(option, demand.budget)]
    stay = _option("stay", demand.card, demand.gpus, SAME_SPEED, demand.price, demand)
    return Ranking(
        demand,
        tuple(sorted([stay, *affordable], key=_cost_then_gpu_hours)),
        too_small=len(others) - len(large_enough),
        unpriced=len(large_enough) - len(on_offer),
        over_budget=len(changes) - len(affordable),
    )


def _other_cards(demand: Demand, catalog: Catalog) -> list[Card]:
    """Return the other GPUs that the user can get: those in their list, or for a renter the whole catalog."""
    if not demand.rented and not demand.available:
        return []
    cards = (catalog.cards[card_id] for card_id in dict.fromkeys(demand.available or catalog.cards))
    return [card for card in cards if card != demand.card]


def _holds_job(card: Card, demand: Demand) -> bool:
    """Return whether the card has room for the job's peak with a margin, or as much memory as its present GPU."""
    return card.usable_bytes >= demand.memory_bytes * MEMORY_MARGIN or card.memory_gb >= demand.card.memory_gb


def _is_within_budget(option: Option, budget: float | None) -> bool:
    return not option.price or not budget or option.price.usd_per_hour <= budget


def _cost_then_gpu_hours(option: Option) -> tuple[float, float]:
    return option.cost.value if option.cost else inf, option.gpu_hours.value


def _option(
    kind: OptionKind, card: Card, gpus: float, speedup: Estimate, price: Price | None, demand: Demand
) -> Option:
    """Return a way to run the job, with its cost and GPU-hours to finish as multiples of the present ones.

    `price` is that of one whole GPU. For a MIG slice, `gpus` is a fraction.
    """
    gpu_share = gpus / demand.gpus
    cost = None
    if price and demand.price:
        cost = speedup.divided_into(gpu_share * price.usd_per_hour / demand.price.usd_per_hour)
    total_price = price._replace(usd_per_hour=round(price.usd_per_hour * gpus, 4)) if price else None
    gpu_hours = speedup.divided_into(gpu_share)
    return Option(kind, card, max(round(gpus), 1), speedup, gpu_hours, total_price, cost, card.memory_gb)


def _other_card_option(card: Card, price: Price | None, demand: Demand) -> Option | None:
    """Return the option of moving to the same number of `card`, or None if its speed cannot be estimated."""
    speedup = gpu_speedup(demand.card, card, demand.work)
    if speedup is None:
        return None
    losses = (*_lost_arithmetic(card, demand), *_lost_nvlink(card, demand), *_lost_memory(card, demand))
    return _option("card", card, demand.gpus, speedup, price, demand)._replace(losses=losses)


def _lost_arithmetic(card: Card, demand: Demand) -> Iterator[Loss]:
    """Yield the kinds of arithmetic that the present GPU has and `card` lacks."""
    present = demand.card
    is_lost = {
        "bf16": present.bf16_tflops and not card.bf16_tflops,
        "fp8": present.fp8_tflops and not card.fp8_tflops,
        "tensor cores": present.has_tensor_cores and not card.has_tensor_cores,
    }
    for feature in is_lost:
        if is_lost[feature]:
            yield Loss(feature, f"it has no {feature}", matters=feature in demand.may_use)


def _lost_nvlink(card: Card, demand: Demand) -> Iterator[Loss]:
    """Yield a loss if the job's GPUs are joined by NVLink, and `card` has none or only a bridge."""
    if (demand.gpus <= 1 and not demand.may_have_other_ranks) or not demand.card.nvlink_gbs:
        return
    uses_nvlink = "NVLink" in demand.may_use
    if not card.nvlink_gbs:
        yield Loss("NVLink", "it has no NVLink", matters=uses_nvlink)
    elif card.needs_nvlink_bridge and not demand.card.needs_nvlink_bridge:
        if demand.gpus != 2:
            yield Loss("NVLink", "its NVLink is a bridge between neighbours, not all to all", matters=uses_nvlink)
        else:
            yield Loss("built-in NVLink", "the two cards need a bridge, which not every host has", matters=False)


def _lost_memory(card: Card, demand: Demand) -> Iterator[Loss]:
    """Yield a loss if `card` offers less memory than the present GPU, and the job would nearly fill it.

    A small card that is sold with the same size can offer less too, because ECC takes a part of it on some models.
    """
    is_sold_as_same_size = card.memory_gb == demand.card.memory_gb <= ECC_TAKES_UP_TO_GB
    if card.memory_gb < demand.card.memory_gb or (is_sold_as_same_size and card.usable_bytes < demand.memory_bytes):
        yield from _lost_headroom(card.usable_bytes, demand)


def _lost_headroom(usable_bytes: float, demand: Demand) -> Iterator[Loss]:
    """Yield a loss if the job's peak would nearly fill this much memory."""
    if usable_bytes < demand.memory_bytes * HEADROOM:
        detail = f"the peak so far, {gib(demand.memory_bytes)} GiB, nearly fills its ~{gib(usable_bytes)} GiB"
        yield Loss("headroom", detail, matters=True)


def _slice_options(demand: Demand) -> Iterator[Option]:
    """Yield the MIG slices of the present GPU that hold the job. Slices cannot be joined, so it must use one GPU.

    A slice has some sevenths of the SMs and some eighths of the memory, and is priced at the larger of those shares.
    """
    card = demand.card
    if not card.has_seven_slices or demand.gpus != 1:
        return
    for sevenths, eighths in MIG_PROFILES:
        usable_bytes = card.usable_bytes * eighths / 8
        if usable_bytes < demand.memory_bytes * MEMORY_MARGIN:
            continue
        card_share = max(sevenths / 7, eighths / 8)
        option = _option("slice", card, card_share, slice_speedup(card, sevenths, demand.work), demand.price, demand)
        memory_gb = int(card.memory_gb * eighths / 8 + 0.5)
        losses = tuple(_lost_headroom(usable_bytes, demand))
        yield option._replace(memory_gb=memory_gb, losses=losses, profile=f"{sevenths}g.{memory_gb}gb")


def _fewer_gpu_options(demand: Demand) -> Iterator[Option]:
    """Yield the options of running on half of the present GPUs, on a quarter of them, and so on."""
    card, gpus = demand.card, demand.gpus // 2
    # The kind of job is dropped for the sake of LLM decoding: its GPUs may be replicas that each add throughput.
    work = demand.work._replace(kind=None)
    while gpus:
        option = _option("fewer", card, gpus, scaling_speedup(card, demand.gpus, gpus, work), demand.price, demand)
        bytes_if_sharded = demand.memory_bytes * demand.gpus / gpus
        if bytes_if_sharded * MEMORY_MARGIN > card.usable_bytes:
            detail = (
                f"if its state is sharded, which the driver cannot see, a GPU needs up to {gib(bytes_if_sharded)} GiB"
            )
            option = option._replace(losses=(Loss("headroom", detail, matters=True),))
        yield option
        gpus //= 2
