"""Judge whether a job fits each card, up to what batch, and what would make it fit."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from gputop.catalog import Card, Price
from gputop.commands.fit.adjustments import adjustments_for
from gputop.commands.fit.changes import Change, changes_that_fit
from gputop.commands.fit.predictors import Predictor
from gputop.estimate.memory.job import TrainingJob, ambiguous_fit_reason
from gputop.estimate.memory.margin import CONTEXT_BYTES, capacity_bytes, needed_bytes, overhead_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.estimate.speed.machine import supports

CHANGES_SHOWN = 3  # each takes a trace, and two lines of a small terminal
VERDICTS = ("yes", "unknown", "tight", "no")  # the best first; "tight" means that only the margin is lacking
Prices = Mapping[Card, Price | None]


class ModelSummary(NamedTuple):
    """What the output says about the model, and about how its memory was estimated."""

    name: str
    parameters: int | None
    reads_tokens: bool  # if not, the recipe's sequence length played no part
    notes: list[str]
    shape: Shape | None = None  # None where the formula does not know its dimensions
    trainable_parameters: int | None = None
    traced: str | None = None  # the module that was run to find the memory, as in "LlamaForCausalLM, 3 of 32 layers"
    final_cache_bytes: float = 0  # the KV cache once sliding windows have dropped what lies outside them


class CardVerdict(NamedTuple):
    """Whether the job fits one kind of card."""

    card: Card
    price: Price | None
    verdict: str  # one of VERDICTS
    missing_precision: str | None  # the job's precision, if the card does not support it
    reason: str | None = None  # why the verdict is unknown
    largest_batch: int | None = None  # that fits with the safety margin; 0 if none does, and None if unknown

    @property
    def fits(self) -> bool | None:
        """Say whether the job fits with its margin, or return None if that is unknown."""
        return None if self.verdict == "unknown" else self.verdict == "yes"

    @property
    def is_suitable(self) -> bool:
        """Say whether the job fits, and the card also supports its precision."""
        return self.verdict == "yes" and not self.missing_precision


class FitAnswer(NamedTuple):
    """The result of `gputop fit` for a job whose peak memory could be estimated."""

    job: TrainingJob
    method: str  # "trace" or "formula"
    memory: Memory  # at the peak, if each setting that the user did not give has its lighter value
    heaviest_memory: Memory  # the same, if each has the value that takes more memory
    cards: list[CardVerdict]  # the best first
    changes: list[tuple[Change, Memory]]  # that would make it fit the first card, each with its peak

    @property
    def recipe(self) -> Recipe:
        return self.job.recipe

    @property
    def overhead_bytes(self) -> float:
        """Return the memory that CUDA and the allocator take on top of the tensors."""
        return overhead_bytes(self.memory, self.recipe.gpus)

    @property
    def needed_bytes(self) -> float:
        """Return the usable memory that a GPU needs for the job, with CUDA's overhead and the safety margin."""
        return needed_bytes(self.memory, self.method, self.recipe.gpus)

    @property
    def heaviest_needed_bytes(self) -> float:
        """Return `needed_bytes` for the case that each setting that the user did not give takes more memory."""
        return needed_bytes(self.heaviest_memory, self.method, self.recipe.gpus)


class NoEstimate(NamedTuple):
    """The result of `gputop fit` for a model whose peak memory could be neither computed nor traced."""

    job: TrainingJob
    reason: str
    lower_bound: Memory | None  # what it takes before any activation, if its parameters were counted
    cards: list[CardVerdict]


def half_precision(cards: Sequence[Card]) -> str:
    """Return the 16-bit precision to assume: bf16 if any of the cards supports it, else fp16."""
    return "bf16" if any(supports(card, "bf16") for card in cards) else "fp16"


def _missing_precision(card: Card, recipe: Recipe) -> str | None:
    """Return the recipe's precision if it is bf16 or fp8 and the card does not support it."""
    return recipe.precision if recipe.precision in ("bf16", "fp8") and not supports(card, recipe.precision) else None


def _best_first(verdicts: Iterable[CardVerdict]) -> list[CardVerdict]:
    """Sort the suitable cards first, by price. The others follow by verdict, and then from the largest.

    In each group, cards with a price come first, as those can be rented.
    """

    def rank(verdict: CardVerdict) -> tuple[float, ...]:
        usd_per_hour, memory_gb = verdict.price.usd_per_hour if verdict.price else 0, verdict.card.memory_gb
        is_unpriced = not usd_per_hour
        if verdict.is_suitable:
            return 0, is_unpriced, usd_per_hour, memory_gb
        lacks_precision = bool(verdict.missing_precision)
        return 1, lacks_precision, VERDICTS.index(verdict.verdict), is_unpriced, -memory_gb, usd_per_hour

    return sorted(verdicts, key=rank)


def _fits_with_margin(card: Card, memory: Memory, method: str, gpus: int) -> bool:
    return needed_bytes(memory, method, gpus) <= capacity_bytes(card)


def verdict_on(card: Card, memory: Memory, method: str, gpus: int) -> str:
    """Return "yes" if a peak fits the card with its margin, "tight" if it fits only without, and else "no"."""
    if _fits_with_margin(card, memory, method, gpus):
        return "yes"
    return "tight" if memory.peak_bytes + overhead_bytes(memory, gpus) <= capacity_bytes(card) else "no"


def _why_unreliable(job: TrainingJob, card: Card) -> str | None:
    """Return why the job may need more on this card than is predicted, or None if the prediction can be trusted."""
    if job.needs_precision and (precision := _missing_precision(card, job.recipe)):
        instead = "fp16" if precision == "bf16" else "int8"
        problem = f"The {card.label} has no {precision}, so libraries fail or fall back to code that takes more memory"
        return f"{problem}. Give --precision {instead}."
    return job.uncounted


def _judge_card(answer: FitAnswer, card: Card, price: Price | None) -> CardVerdict:
    """Return whether the job fits one kind of GPU.

    A "yes" becomes "unknown" if the estimate is unreliable on this GPU, or if the job would not fit with the heavier
    value of a setting that the user did not give.
    """
    job, gpus = answer.job, answer.recipe.gpus
    verdict, reason = verdict_on(card, answer.memory, answer.method, gpus), None
    if verdict == "yes":
        heaviest_fits = _fits_with_margin(card, answer.heaviest_memory, answer.method, gpus)
        reason = _why_unreliable(job, card) if heaviest_fits else ambiguous_fit_reason(job)
    return CardVerdict(card, price, "unknown" if reason else verdict, _missing_precision(card, job.recipe), reason)


def _with_largest_batches(predictor: Predictor, job: TrainingJob, verdicts: list[CardVerdict]) -> list[CardVerdict]:
    """Return the verdicts with the largest batch that fits each GPU, except where the estimate is unreliable.

    Tracing the model at a batch size takes seconds, so only the first GPU's answer must be confirmed that way. The
    others may be interpolated between batches that were traced.
    """
    best, *others = (verdict.card for verdict in verdicts)
    batches = {}
    # From the largest card down, most batches lie between two that were traced already, and need no new trace.
    for card in (best, *sorted(others, key=capacity_bytes, reverse=True)):
        if not _why_unreliable(job, card):
            fits = partial(_fits_with_margin, card, method=predictor.method, gpus=job.recipe.gpus)
            batches[card] = predictor.largest_batch(job.heaviest, fits, exactly=card == best)
    return [verdict._replace(largest_batch=batches.get(verdict.card)) for verdict in verdicts]


def _changes_to_fit(
    predictor: Predictor, shape: Shape | None, recipe: Recipe, card: Card
) -> list[tuple[Change, Memory]]:
    """Return the few least invasive changes to the job's settings that make it fit `card`, each with its peak.

    The search is guided by the predictor's quick estimates, and each result is confirmed by its slow, exact one.
    """

    def may_fit(changed: Recipe) -> bool:
        return _fits_with_margin(card, predictor.quick_memory(changed), predictor.method, changed.gpus)

    def fits(changed: Recipe) -> bool:
        return _fits_with_margin(card, predictor.memory(changed), predictor.method, changed.gpus)

    predictor.memory(recipe)  # called for its side effect: the latest exact estimate calibrates the quick ones
    changes = changes_that_fit(adjustments_for(shape, recipe, half_precision([card])), recipe, may_fit, fits)
    return [(change, predictor.quick_memory(change.recipe)) for change in itertools.islice(changes, CHANGES_SHOWN)]


def judge_job(predictor: Predictor, shape: Shape | None, job: TrainingJob, prices: Prices) -> FitAnswer:
    """Judge the job on each card. If it fits none, also find changes that would make it fit the best of them."""
    memory, heaviest_memory = predictor.memory(job.recipe), predictor.memory(job.heaviest)
    answer = FitAnswer(job, predictor.method, memory, heaviest_memory, cards=[], changes=[])
    verdicts = _best_first(_judge_card(answer, card, price) for card, price in prices.items())
    answer = answer._replace(cards=_with_largest_batches(predictor, job, verdicts))
    best = verdicts[0]
    if best.verdict == "yes" or _why_unreliable(job, best.card):
        return answer
    return answer._replace(changes=_changes_to_fit(predictor, shape, job.heaviest, best.card))


def judge_without_estimate(job: TrainingJob, reason: str, lower_bound: Memory | None, prices: Prices) -> NoEstimate:
    """Rule out the cards that are too small even for the lower bound. On any other card, the verdict is unknown."""
    verdicts = []
    for card, price in prices.items():
        missing_precision = _missing_precision(card, job.recipe)
        if lower_bound and lower_bound.peak_bytes + CONTEXT_BYTES > capacity_bytes(card):
            verdicts.append(CardVerdict(card, price, "no", missing_precision, largest_batch=0))
        else:
            verdicts.append(CardVerdict(card, price, "unknown", missing_precision, reason))
    return NoEstimate(job, reason, lower_bound, _best_first(verdicts))
