"""Choose a larger batch for a job, for the batch-size rule and for the plan that shares out spare memory."""

from math import ceil, floor, log2
from typing import NamedTuple

from gputop.advisor.observation import Observation
from gputop.advisor.rules.batch_memory import BatchMemory
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import batch_speedup

MIN_FACTOR = 1.5  # a smaller rise in the batch is not worth advising
MAX_FACTOR = 4  # the published runs behind the estimate go no further
MAX_FACTOR_TO_KEEP_GLOBAL_BATCH = 8  # for accumulation steps, such as 5, that no smaller factor divides
NEARLY_SATURATED_PCT = 80  # above this utilization, what there is to gain is within the error of the estimate
WORTHWHILE_GAIN = 1.15
BATCH_STEP = 8  # tensor cores work on multiples of it


class LargerBatch(NamedTuple):
    """A proposed rise in the batch size. The sizes are None if the present batch is unknown."""

    factor: float
    size: int | None
    largest_factor: float  # that fits in memory
    largest_size: int | None
    accumulation_steps: int  # at present
    replaces_accumulation: bool  # the factor divides those steps, so the global batch can stay as it is
    speedup: Estimate
    is_worthwhile: bool

    @property
    def largest_text(self) -> str:
        """The largest batch that fits, as a size or else as a multiple of the present one."""
        if self.largest_size:
            return str(self.largest_size)
        return f"{floor(self.largest_factor) if self.largest_factor >= 2 else MIN_FACTOR:g}× the batch"


def working_util_pct(observation: Observation) -> float:
    """Return the mean utilization without the idle gaps between steps, which a larger batch does not shorten."""
    util_pct = max(observation.util_pct or 0, 1)
    if observation.gaps and not observation.working[0].activity.pauses:  # the mean already omits long pauses
        return min(util_pct / (1 - observation.gaps.share), 100)
    return util_pct


def choose_batch(observation: Observation, memory: BatchMemory) -> LargerBatch | None:
    """Choose by what factor to raise the batch, or return None if no much larger batch fits in memory.

    The ideal is the power of two that would bring the utilization to 100%, limited to what fits. If the job accumulates
    gradients, the nearest divisor of its accumulation steps is taken instead, so that the global batch can stay.
    """
    util_pct, largest_factor = working_util_pct(observation), memory.largest_factor()
    if largest_factor < MIN_FACTOR:
        return None
    filling_factor = 2 ** max(ceil(log2(100 / util_pct)), 1)
    fitting_factor = 2 ** floor(log2(largest_factor)) if largest_factor >= 2 else MIN_FACTOR
    ideal_factor = min(filling_factor, fitting_factor, MAX_FACTOR)
    steps, most = observation.accumulation_steps, floor(min(largest_factor, MAX_FACTOR_TO_KEEP_GLOBAL_BATCH))
    divisors = [divisor for divisor in range(2, most + 1) if steps % divisor == 0]
    factor = min(divisors, key=lambda divisor: abs(divisor - ideal_factor), default=ideal_factor)
    batch = observation.batch
    size = floor(batch * factor) if batch else None
    workload = observation.workload._replace(util_pct=util_pct)
    speedup = batch_speedup(observation.card, workload, min(factor, MAX_FACTOR))
    is_larger = size is None or size != batch
    return LargerBatch(
        factor=factor,
        size=size,
        largest_factor=largest_factor,
        largest_size=_round_down(batch * largest_factor) if batch else None,
        accumulation_steps=steps,
        replaces_accumulation=bool(divisors),
        speedup=speedup,
        is_worthwhile=is_larger and util_pct < NEARLY_SATURATED_PCT and speedup.value >= WORTHWHILE_GAIN,
    )


def _round_down(batch: float) -> int:
    """Round a batch size down: to a multiple of `BATCH_STEP`, unless it is so small that this would lose much."""
    return floor(batch / BATCH_STEP) * BATCH_STEP if batch >= 4 * BATCH_STEP else floor(batch)
