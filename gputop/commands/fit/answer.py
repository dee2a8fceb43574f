"""Whether a job fits each card, at what batch, and what would make it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gputop.catalog import Card, Price
from gputop.commands.fit.changes import Change, changes, levers
from gputop.commands.fit.predictors import Predictor, Room
from gputop.estimate.memory.job import TrainingJob, ambiguous_fit_reason
from gputop.estimate.memory.margin import CONTEXT_BYTES, capacity_bytes, needed_bytes, overhead_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.estimate.speed.machine import supports

CHANGES_SHOWN = 3  # each takes a trace, and two lines of a small terminal
VERDICTS = ("yes", "unknown", "tight", "no")  # the best first; "tight" means that only the margin is lacking
Prices = Mapping[Card, Price | None]


class OnCard(NamedTuple):
    card: Card
    price: Price | None
    verdict: str
    lacks: str | None  # the precision, if the card has none of it
    reason: str | None = None  # why the verdict is unknown
    largest_batch: int | None = None  # with the margin, whatever was left open; 0 if none fits, and None if unknown

    @property
    def fits(self) -> bool | None:
        return None if self.verdict == "unknown" else self.verdict == "yes"

    @property
    def suits(self) -> bool:
        return self.verdict == "yes" and not self.lacks


class Answer(NamedTuple):
    job: TrainingJob
    method: str
    memory: Memory  # of the job's recipe
    heaviest_memory: Memory
    cards: list[OnCard]  # those that suit first, by price; then the others, by verdict and the largest first
    changes: list[tuple[Change, Memory]]  # for the first card

    @property
    def recipe(self) -> Recipe:
        return self.job.recipe

    @property
    def overhead_bytes(self) -> float:
        return overhead_bytes(self.memory, self.recipe.gpus)

    @property
    def needed_bytes(self) -> float:
        return needed_bytes(self.memory, self.method, self.recipe.gpus)

    @property
    def heaviest_needed_bytes(self) -> float:
        return needed_bytes(self.heaviest_memory, self.method, self.recipe.gpus)


class Unestimated(NamedTuple):
    """The answer for a model whose peak neither the formula nor a trace can give."""

    job: TrainingJob
    reason: str
    least: Memory | None  # what it takes before any activation, if its parameters were counted
    cards: list[OnCard]


def half_precision(cards: Sequence[Card]) -> str:
    return "bf16" if any(supports(card, "bf16") for card in cards) else "fp16"


def _lacks(card: Card, recipe: Recipe) -> str | None:
    return recipe.precision if recipe.precision in ("bf16", "fp8") and not supports(card, recipe.precision) else None


def _ordered(cards: Iterable[OnCard]) -> list[OnCard]:
    """Of cards that it does not fit, one that can be rented is the one to make it fit."""

    def order(each: OnCard) -> tuple[object, ...]:
        usd = each.price.usd_per_hour if each.price else 0
        size = each.card.memory_gb if each.suits else -each.card.memory_gb
        return not each.suits, bool(each.lacks), VERDICTS.index(each.verdict), not usd, usd * each.suits, size, usd

    return sorted(cards, key=order)


def verdict_on(card: Card, memory: Memory, method: str, gpus: int) -> str:
    """Return "yes", "tight" or "no" for one predicted peak."""
    if needed_bytes(memory, method, gpus) <= capacity_bytes(card):
        return "yes"
    return "tight" if memory.peak_bytes + overhead_bytes(memory, gpus) <= capacity_bytes(card) else "no"


def _why_no_promise(job: TrainingJob, card: Card) -> str | None:
    """Return why a prediction that fits this card would still be no promise, or None if it would be one."""
    if job.needs_precision and (precision := _lacks(card, job.recipe)):
        instead = "fp16" if precision == "bf16" else "int8"
        problem = f"The {card.label} has no {precision}, and libraries then fail or fall back to ways that take more"
        return f"{problem} memory. Give --precision {instead}."
    return job.uncounted


def answer(predictor: Predictor, shape: Shape | None, job: TrainingJob, prices: Prices) -> Answer:
    """Judge the job on each card. It fits only if it does so whichever way its open settings are meant."""
    memory, heaviest = predictor.memory(job.recipe), job.heaviest
    heaviest_memory, method = predictor.memory(heaviest), predictor.method

    def room(card: Card, gpus: int = heaviest.gpus) -> Room:
        return lambda wanted: needed_bytes(wanted, method, gpus) <= capacity_bytes(card)

    def on(card: Card) -> OnCard:
        verdict = verdict_on(card, memory, method, heaviest.gpus)
        reason = (
            _why_no_promise(job, card) if room(card)(heaviest_memory) else job.heavier and ambiguous_fit_reason(job)
        )
        found = OnCard(card, prices[card], verdict, _lacks(card, job.recipe))
        return found._replace(verdict="unknown", reason=reason) if verdict == "yes" and reason else found

    cards = _ordered(map(on, prices))
    first, largest = cards[0].card, {}
    for card in (first, *sorted(set(prices) - {first}, key=capacity_bytes, reverse=True)):
        if not _why_no_promise(job, card):  # in this order, most lie between two traces
            largest[card] = predictor.largest_batch(heaviest, room(card), exactly=card == first)
    cards = [each._replace(largest_batch=largest.get(each.card)) for each in cards]
    found = Answer(job, method, memory, heaviest_memory, cards, [])
    if cards[0].verdict == "yes" or _why_no_promise(job, first):
        return found

    predictor.memory(heaviest)  # the trace that the search is guided by
    fitting = changes(
        levers(shape, heaviest, half_precision([first])),
        heaviest,
        may_fit=lambda changed: room(first, changed.gpus)(predictor.rough(changed)),
        fits=lambda changed: room(first, changed.gpus)(predictor.memory(changed)),
    )
    shown = [(change, predictor.rough(change.recipe)) for change in itertools.islice(fitting, CHANGES_SHOWN)]
    return found._replace(changes=shown)


def unestimated(job: TrainingJob, reason: str, least: Memory | None, prices: Prices) -> Unestimated:
    """Rule out the cards that `least` alone overflows. On any other the verdict is unknown."""

    def on(card: Card) -> OnCard:
        if least and least.peak_bytes + CONTEXT_BYTES > capacity_bytes(card):
            return OnCard(card, prices[card], "no", _lacks(card, job.recipe), largest_batch=0)
        return OnCard(card, prices[card], "unknown", _lacks(card, job.recipe), reason)

    return Unestimated(job, reason, least, _ordered(map(on, prices)))
