"""Search for the least invasive combinations of adjustments that make a job fit."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gputop.commands.fit.adjustments import Adjustment
from gputop.estimate.memory.job import TrainingJob, changed_settings, flags_for
from gputop.estimate.memory.recipe import Recipe

RecipeTest = Callable[[Recipe], bool]  # says whether a recipe fits the card
Combination = Sequence[Adjustment]  # the least invasive first
MOST_COMBINED = 4  # adjustments in one change
MOST_TRIES = 3  # of confirming a change, each of which may take a trace


class Change(NamedTuple):
    """Changed settings with which the job fits, and a description for the user of each adjustment made."""

    recipe: Recipe
    effects: tuple[str, ...]

    def flags(self, job: TrainingJob) -> str:
        """Return the flags to append to the user's command to make this change.

        They include the settings that the user did not give and for which two values were considered (`open_settings`).
        """
        before, after = job.recipe, self.recipe
        names = {*changed_settings(before, after), *job.open_settings} - {"data"}  # there is no --data; --gpus sets it
        if after.gpus != before.gpus:
            names |= {"gpus", *(name for name in ("tensor", "pipeline") if getattr(after, name) > 1)}
        return flags_for(after, (name for name in ("gpus", *Recipe._fields) if name in names))


def _applied(combination: Combination, recipe: Recipe, levels: Sequence[int]) -> Recipe:
    """Return the job's settings with each adjustment made. `levels` has the index of each one's strength."""
    for adjustment, level in zip(combination, levels):
        recipe = adjustment.applied(recipe, level)
    return recipe


def _strongest_levels(combination: Combination) -> list[int]:
    return [len(adjustment.levels) - 1 for adjustment in combination]


def _mildest_levels(combination: Combination, recipe: Recipe, fits: RecipeTest) -> list[int] | None:
    """Return the mildest level of each adjustment at which the recipe fits, or None if even the strongest do not.

    Each adjustment in turn is weakened as far as it can be, the most invasive first.
    """
    levels = _strongest_levels(combination)
    if not fits(_applied(combination, recipe, levels)):
        return None

    def fits_at(index: int, level: int) -> bool:
        return fits(_applied(combination, recipe, [*levels[:index], level, *levels[index + 1 :]]))

    for index in reversed(range(len(combination))):
        # Bisect for the first level that fits. If no milder one does, this gives the present level.
        levels[index] = bisect.bisect_left(range(levels[index]), True, key=partial(fits_at, index))
    return levels


def _base_cost(combination: Combination) -> int:
    """Return how invasive the adjustments are at their mildest levels."""
    return sum(adjustment.cost for adjustment in combination)


def _least_invasive_change(combinations: Sequence[Combination], recipe: Recipe, fits: RecipeTest) -> Change | None:
    """Return the least invasive change that makes the job fit, from these combinations of adjustments, or None.

    A cost ranks how invasive a change is. It is the sum of its adjustments' costs, plus more for each stronger level.
    """
    best, best_cost = None, math.inf
    for combination in sorted(combinations, key=_base_cost):
        if _base_cost(combination) >= best_cost:
            break
        if (levels := _mildest_levels(combination, recipe, fits)) is None:
            continue
        cost = _base_cost(combination) + sum(option.level_cost * level for option, level in zip(combination, levels))
        if cost < best_cost:
            effects = tuple(adjustment.effect for adjustment in reversed(combination))
            best, best_cost = Change(_applied(combination, recipe, levels), effects), cost
    return best


def _are_compatible(combination: Combination) -> bool:
    """Say whether the adjustments can be made together. Two of one group, such as two precisions, cannot."""
    groups = [adjustment.group for adjustment in combination if adjustment.group]
    return len(set(groups)) == len(groups)


def _combinations_that_need(
    main: Adjustment, milder: Sequence[Adjustment], recipe: Recipe, may_fit: RecipeTest
) -> Iterator[Combination]:
    """Yield the adjustment `main` alone, and then with each small set of the `milder` ones.

    A set that makes the job fit by itself, at its strongest, is skipped: it does not need `main`.
    """
    yield (main,)
    for size in range(1, MOST_COMBINED):
        for others in itertools.combinations(milder, size):
            if _are_compatible((*others, main)) and not may_fit(_applied(others, recipe, _strongest_levels(others))):
                yield (*others, main)


def changes_that_fit(
    adjustments: Sequence[Adjustment], recipe: Recipe, may_fit: RecipeTest, fits: RecipeTest
) -> Iterator[Change]:
    """Yield changes to the job's settings that make it fit, the least invasive first.

    Each adjustment in turn is the most invasive part of at most one change, and is combined only with milder ones.
    `may_fit` is a quick estimate that guides the search, and `fits` confirms its result. A call of `fits` also
    recalibrates `may_fit`, so a search whose result was not confirmed is worth repeating.
    """
    ordered = sorted(adjustments, key=lambda adjustment: adjustment.cost)
    for index, main in enumerate(ordered):
        combinations = list(_combinations_that_need(main, ordered[:index], recipe, may_fit))
        for _ in range(MOST_TRIES):
            if (change := _least_invasive_change(combinations, recipe, may_fit)) is None:
                break
            if fits(change.recipe):
                yield change
                break
