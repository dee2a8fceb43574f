"""Predict a recipe's peak memory and its largest batch, by the formula or by traces."""

import bisect
from collections.abc import Callable

from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

MAX_BATCH = 2**20
MOST_ROUNDS = 4  # of guessing a batch and tracing it: two are usual
SECOND_BATCH_FACTOR = 8  # without a formula, the second trace has this many times the batch of the first
FitsTest = Callable[[Memory], bool]  # says whether a peak fits the card, with its margin


def _largest_batch_where(fits: Callable[[int], bool]) -> int:
    """Return the largest batch up to MAX_BATCH for which `fits` is true, by bisection, or 0 if there is none."""
    return bisect.bisect_left(range(1, MAX_BATCH + 1), True, key=lambda batch: not fits(batch))


def _bytes_beyond_weights(memory: Memory) -> float:
    return memory.peak_bytes - memory.weights_bytes


class FormulaPredictor:
    """Predicts memory by arithmetic, which is instant. It has the same methods as TracePredictor."""

    method = "formula"

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def memory(self, recipe: Recipe) -> Memory:
        """Return the recipe's peak on the fullest GPU."""
        return peak_by_formula(self._shape, recipe)

    quick_memory = memory

    def largest_batch(self, recipe: Recipe, fits: FitsTest, exactly: bool = True) -> int:
        """Return the largest batch whose peak memory passes `fits`, or 0. Only TracePredictor uses `exactly`."""
        return _largest_batch_where(lambda batch: fits(self.memory(recipe._replace(batch=batch))))


class TracePredictor:
    """Predicts memory by tracing the model. A trace takes seconds, so each is kept, and searches use few of them."""

    method = "trace"

    def __init__(self, trace: Callable[[Recipe], list[Memory]], shape: Shape | None) -> None:
        """`trace` runs the model with some settings, and returns the peak memory of each phase of a step.

        Given the model's dimensions in `shape`, a quick formula chooses which settings are worth tracing.
        """
        self._trace = trace
        self._formula = FormulaPredictor(shape) if shape else None
        self._phase_peaks: dict[Recipe, list[Memory]] = {}
        self._trace_over_formula = 1.0  # their ratio at the latest trace, for everything but the weights

    def memory(self, recipe: Recipe) -> Memory:
        """Return the peak memory with these settings, by tracing the model unless that was done already.

        Also record the ratio of this peak to the formula's estimate, by which `quick_memory` corrects the formula.
        """
        if recipe not in self._phase_peaks:
            self._phase_peaks[recipe] = self._trace(recipe)
        peak = max(self._phase_peaks[recipe], key=sum)
        if self._formula:
            self._trace_over_formula = _bytes_beyond_weights(peak) / _bytes_beyond_weights(self._formula.memory(recipe))
        return peak

    def quick_memory(self, recipe: Recipe) -> Memory:
        """Return the peak memory with these settings, without the seconds that a new trace takes if possible.

        Use an earlier trace of the same settings. Or else use the formula, with all but the weights scaled by its error
        at the latest trace. Only a model that has no formula is traced.
        """
        if recipe in self._phase_peaks:
            return max(self._phase_peaks[recipe], key=sum)
        if not self._formula:
            return self.memory(recipe)
        weights_bytes, *other_parts = self._formula.memory(recipe)
        return Memory(weights_bytes, *(part * self._trace_over_formula for part in other_parts))

    def largest_batch(self, recipe: Recipe, fits: FitsTest, exactly: bool = True) -> int:
        """Return the largest batch that fits, or 0 if none does. `recipe` must have been traced already.

        The answer is confirmed by a trace. If `exactly` is false, it may instead lie between two traced batches. That
        is safe: the peak is the maximum of many straight lines in the batch, so between two traces it stays under
        the line that joins them.
        """
        if not fits(self._least_memory(recipe)):
            return 0
        if len(self._traced_batches(recipe)) < 2:
            self.memory(recipe._replace(batch=self._second_batch(recipe, fits)))
        for _ in range(MOST_ROUNDS):
            traced = self._traced_batches(recipe)
            guess = _largest_batch_where(lambda batch: fits(self._interpolated(recipe, batch)))
            is_between_traces = traced[0] < guess < traced[-1]
            if guess == 0 or guess in traced or (is_between_traces and not exactly):
                return guess
            self.memory(recipe._replace(batch=guess))
        traced = self._traced_batches(recipe)
        return max((batch for batch in traced if fits(self.quick_memory(recipe._replace(batch=batch)))), default=0)

    def _least_memory(self, recipe: Recipe) -> Memory:
        """Return a lower bound on the peak at any batch size, from the trace of these settings.

        A trace at batch 1 is such a bound already. From a larger one, drop the parts that grow with the batch.
        """
        phases = self._phase_peaks[recipe]
        if recipe.batch > 1:
            phases = [phase._replace(activations_bytes=0, kv_cache_bytes=0) for phase in phases]
        return max(phases, key=sum)

    def _second_batch(self, recipe: Recipe, fits: FitsTest) -> int:
        """Choose a second batch size to trace, near the largest that fits, so that memory can be interpolated.

        It must differ from `recipe.batch`, which was the first.
        """
        if self._formula:
            guess = max(self._formula.largest_batch(recipe, fits), 1)
        else:
            guess = SECOND_BATCH_FACTOR * recipe.batch if fits(self.quick_memory(recipe)) else 1
        return guess + 1 if guess == recipe.batch else guess

    def _traced_batches(self, recipe: Recipe) -> list[int]:
        """Return the batch sizes at which this recipe has been traced, in ascending order."""
        return sorted(traced.batch for traced in self._phase_peaks if traced._replace(batch=recipe.batch) == recipe)

    def _interpolated(self, recipe: Recipe, batch: int) -> Memory:
        """Estimate the peak memory at a batch size that was not traced.

        Each phase of a step, such as forward or backward, follows the straight line through the two nearest traced
        batches.
        """
        batches = self._traced_batches(recipe)
        upper_index = min(max(bisect.bisect_left(batches, batch), 1), len(batches) - 1)
        low, high = batches[upper_index - 1], batches[upper_index]
        low_phases = self._phase_peaks[recipe._replace(batch=low)]
        high_phases = self._phase_peaks[recipe._replace(batch=high)]
        phases = []
        for at_low, at_high in zip(low_phases, high_phases):
            growth_bytes = max(at_high.peak_bytes - at_low.peak_bytes, 0) * (batch - low) / (high - low)
            phases.append(at_low._replace(activations_bytes=at_low.activations_bytes + growth_bytes))
        return max(phases, key=sum)


Predictor = FormulaPredictor | TracePredictor
