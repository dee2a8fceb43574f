"""Two ways to a peak. Traces take seconds, so they are kept, and searches are guided by what they showed."""

import bisect
from collections.abc import Callable

from gputop.estimate.memory.formula import formula
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

MAX_BATCH = 2**20
ROUNDS = 4  # of guessing a batch and tracing it: two are usual
Room = Callable[[Memory], bool]  # whether that peak is safe


def _largest(fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, MAX_BATCH + 1), True, key=lambda batch: not fits(batch))


def _beyond_weights(memory: Memory) -> float:
    return memory.peak_bytes - memory.weights_bytes


class ByFormula:
    method = "formula"

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def memory(self, recipe: Recipe) -> Memory:
        return formula(self._shape, recipe)

    rough = memory

    def largest_batch(self, recipe: Recipe, room: Room, exactly: bool = True) -> int:
        """0 if not even one sample fits."""
        return _largest(lambda batch: room(self.rough(recipe._replace(batch=batch))))


class ByTrace:
    method = "trace"

    def __init__(self, phases: Callable[[Recipe], list[Memory]], shape: Shape | None) -> None:
        self._trace, self._formula = phases, ByFormula(shape) if shape else None
        self._traced: dict[Recipe, list[Memory]] = {}
        self._over_formula = 1.0  # at the latest trace, beyond the weights

    def memory(self, recipe: Recipe) -> Memory:
        if recipe not in self._traced:
            self._traced[recipe] = self._trace(recipe)
        peak = max(self._traced[recipe], key=sum)
        if self._formula:
            self._over_formula = _beyond_weights(peak) / _beyond_weights(self._formula.memory(recipe))
        return peak

    def rough(self, recipe: Recipe) -> Memory:
        """Without a new trace, if there is a formula."""
        if recipe in self._traced:
            return max(self._traced[recipe], key=sum)
        if not self._formula:
            return self.memory(recipe)
        weights, *others = self._formula.memory(recipe)
        return Memory(weights, *(part * self._over_formula for part in others))

    def largest_batch(self, recipe: Recipe, room: Room, exactly: bool = True) -> int:
        """From a `recipe` that has been traced. The answer is traced too or, if not `exactly`, lies between two traces.

        A peak is the largest of many straight lines. So between two traces it stays under the line that joins them,
        and beyond them it stays above.
        """
        fixed = max((each._replace(activations_bytes=0, kv_cache_bytes=0) for each in self._traced[recipe]), key=sum)
        if not room(self.rough(recipe) if recipe.batch == 1 else fixed):
            return 0
        if len(self._batches(recipe)) < 2:
            guess = 8 * recipe.batch if room(self.rough(recipe)) else 1
            guess = max(self._formula.largest_batch(recipe, room), 1) if self._formula else guess
            self.memory(recipe._replace(batch=guess + (guess == recipe.batch)))
        for _ in range(ROUNDS):
            batches = self._batches(recipe)
            guess = _largest(lambda batch: room(self._along_lines(recipe, batch)))
            if guess == 0 or guess in batches or (batches[0] < guess < batches[-1] and not exactly):
                return guess
            self.memory(recipe._replace(batch=guess))
        return max((n for n in self._batches(recipe) if room(self.rough(recipe._replace(batch=n)))), default=0)

    def _batches(self, recipe: Recipe) -> list[int]:
        return sorted(each.batch for each in self._traced if each._replace(batch=recipe.batch) == recipe)

    def _along_lines(self, recipe: Recipe, batch: int) -> Memory:
        """Each phase has its own line, through the two nearest traces."""
        batches = self._batches(recipe)
        at = min(max(bisect.bisect_left(batches, batch), 1), len(batches) - 1)
        low, high = batches[at - 1], batches[at]
        pairs = zip(self._traced[recipe._replace(batch=low)], self._traced[recipe._replace(batch=high)])
        grown = ((a, max(sum(b) - sum(a), 0) * (batch - low) / (high - low)) for a, b in pairs)
        return max((a._replace(activations_bytes=a.activations_bytes + more) for a, more in grown), key=sum)


Predictor = ByFormula | ByTrace
