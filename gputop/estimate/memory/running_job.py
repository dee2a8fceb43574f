"""Predict a running job's memory after a change of its settings, starting from the memory that it is seen to use.

Some of the job's settings are usually unknown. Each combination of their values is therefore tried, those that
contradict the measured memory are dropped, and the worst of the rest gives the safe bound.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import ceil, hypot
from statistics import median
from typing import NamedTuple

from gputop.estimate.memory.fitted import ERRORS
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.margin import needed_bytes, overhead_bytes
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.estimate.ranges import Estimate

SHORTEST, LONGEST = 16, 32_768  # the lengths of sequence that are considered
LENGTH_TOLERANCE = 1.05  # the search for a length stops within this factor
# A job may hold this many times what its settings account for, in the allocator's cache and in copies of weights. If
# it holds more, it is taken to have more tokens in each pass than its settings say.
MOST_UNEXPLAINED = 1.5
# Of 14 Llama, Qwen and Mistral models, 13 keep at most 14% more activations than typical ones of their size. This is
# the excess of the other, Qwen2.5-3B.
ASSUMED_SHAPE_ERROR = 0.37
CACHED = 4096


class Candidate(NamedTuple):
    """One combination of a model and settings that agrees with the job's measured memory."""

    shape: Shape
    likely: Recipe  # with the length of sequence that the job most likely has now
    worst: Recipe  # with the longest that it may have, now or later


class RecipeChange(NamedTuple):
    """A change of a job's settings that trades memory for speed."""

    drops_checkpointing: bool = False
    fuses_attention: bool = False
    drops_quantization: bool = False
    loads_16_bits: bool = False  # the unquantized weights would be in 16 bits, and not in fp32
    batch_factor: float = 1

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Return the settings after the change."""
        if self.drops_quantization:
            recipe = recipe._replace(mode="lora", mixed=recipe.precision == "bf16" and not self.loads_16_bits)
        return recipe._replace(
            batch=ceil(recipe.batch * self.batch_factor),
            checkpointing=recipe.checkpointing and not self.drops_checkpointing,
            attention="sdpa" if self.fuses_attention else recipe.attention,
        )


@lru_cache(maxsize=CACHED)
def device_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the memory that nvidia-smi would show for a job with these settings."""
    memory = peak_by_formula(shape, recipe)
    return memory.peak_bytes + overhead_bytes(memory, recipe.gpus)


@lru_cache(maxsize=CACHED)
def _safe_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the memory that `gputop fit` would ask for."""
    return needed_bytes(peak_by_formula(shape, recipe), "formula", recipe.gpus)


def _longest_within(shape: Shape, recipe: Recipe, limit_bytes: float) -> int:
    """Return about the longest sequence with which the job stays within that memory, or SHORTEST if none does."""
    fits, too_long = float(SHORTEST), LONGEST * LENGTH_TOLERANCE
    while too_long > fits * LENGTH_TOLERANCE:
        length = (fits * too_long) ** 0.5
        if device_bytes(shape, recipe._replace(seq_len=round(length))) <= limit_bytes:
            fits = length
        else:
            too_long = length
    return round(fits)


def candidates(
    shape: Shape, recipes: Iterable[Recipe], max_length: int | None, measured_bytes: float
) -> tuple[Candidate, ...]:
    """Return those of the `recipes` that the job may have, each with the lengths of sequence that its memory implies.

    `max_length` is the job's own limit on that length, if it is known.
    """
    found = []
    for recipe in recipes:
        least_bytes = ERRORS["formula"].low * device_bytes(shape, recipe._replace(seq_len=SHORTEST))
        if least_bytes > measured_bytes:
            continue
        implied = _longest_within(shape, recipe, measured_bytes)
        limit = max_length or min(implied, shape.context or LONGEST)
        longest = max(limit, _longest_within(shape, recipe, measured_bytes / MOST_UNEXPLAINED))
        found.append(Candidate(shape, recipe._replace(seq_len=min(implied, limit)), recipe._replace(seq_len=longest)))
    return tuple(found)


@lru_cache(maxsize=CACHED)
def memory_after(possible: tuple[Candidate, ...], measured_bytes: float, change: RecipeChange) -> Estimate:
    """Return the memory after `change` is made to the job's settings. `high` is a safe bound."""

    def added_bytes(shape: Shape, recipe: Recipe) -> float:
        return device_bytes(shape, change.applied_to(recipe)) - device_bytes(shape, recipe)

    likely_bytes, bounds = [], []
    for shape, likely, worst in possible:
        likely_bytes.append(measured_bytes + added_bytes(shape, likely))
        # The formula's error and that of an assumed shape are independent, so they add in quadrature.
        margin = 1 + hypot(ERRORS["formula"].safe - 1, ASSUMED_SHAPE_ERROR if shape.assumed else 0)
        bounds += [
            measured_bytes + margin * max(added_bytes(shape, worst), 0),
            _safe_bytes(shape, change.applied_to(worst)),
        ]
    return Estimate(median(likely_bytes), min(likely_bytes), max(*bounds, *likely_bytes))
