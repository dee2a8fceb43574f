"""Predicts memory at another batch, precision or GPU. Here `high` is a safe bound, not the end of an 80% range."""

from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.parameters import Fit, MemoryCurve
from gputop.estimate.speed.workload import Workload
from gputop.units import GIB, MIB

LEAST_CONTEXT_BYTES = 200 * MIB  # the least that a CUDA context takes, whatever the batch
CONTEXT_SPREAD_BYTES = 512 * MIB  # between the contexts of small and large cards
WORKSPACE_SHARE = 0.1  # cuDNN picks other algorithms on another card
BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8, "int4": 4}
CAST_COPIES_FACTOR = 1.5  # mixed precision can take more: it keeps a 16-bit copy of each 32-bit weight
USUAL_BATCH = 16  # the fitted curves are relative to this, which also stands in for an unknown batch
WEIGHTS_SHARE = 0.8  # assumed of a generating LLM's memory; its cache keeps its own precision


def memory_class(work: Workload) -> str:
    """Return the key of this job's curve in `Fit.memory`. Jobs whose batch size is unknown have their own curves."""
    return ("train" if work.trains else "infer") + ("" if work.batch else "-any-batch")


def growing_odds(memory_bytes: float, batch: float, curve: MemoryCurve) -> float:
    """Return the likely ratio of the memory that grows with the batch to the memory that does not.

    It is a power law in the job's memory and batch, fitted to published runs. `curve.odds` is its value at 4 GiB and
    USUAL_BATCH.
    """
    by_memory: float = (memory_bytes / (4 * GIB)) ** curve.memory_exponent
    by_batch: float = (batch / USUAL_BATCH) ** curve.batch_exponent
    return curve.odds * by_memory * by_batch


def memory_at_batch(
    work: Workload, factor: float, earlier: tuple[int, float] | None = None, fit: Fit = FITTED
) -> Estimate | None:
    """Return the bytes that the job needs at `factor` times its batch, or None if its memory use is unknown.

    `earlier` is the batch and the bytes of another run of the same job, which narrows the estimate.
    """
    if not (now_bytes := work.memory_bytes):
        return None
    # Find the most, the likely and the least bytes of the present memory that grow in proportion to the batch.
    # The driver cannot tell those from fixed memory, so at worst all but the CUDA context grows.
    most = max(now_bytes - LEAST_CONTEXT_BYTES, 0)
    curve = fit.memory[memory_class(work)]
    odds = growing_odds(now_bytes, work.batch or USUAL_BATCH, curve)  # growing bytes over fixed bytes
    likely = most * odds / (1 + odds)
    least = most * odds / (curve.doubt + odds)  # if the odds are lower by their fitted error, the factor `doubt`
    if growing_bytes := _growing_bytes_from_two_runs(now_bytes, work.batch, earlier):
        likely = min(growing_bytes, most)
        least = likely / fit.line_margin
        if factor > 1:  # extend the straight line through the two runs, and add a margin, for a tighter upper bound
            upper_bound_bytes = fit.line_margin * (now_bytes + (factor - 1) * likely)
            most = min(most, (upper_bound_bytes - now_bytes) / (factor - 1))
    if factor < 1:  # at worst, a smaller batch frees nothing
        return Estimate(now_bytes - (1 - factor) * likely, now_bytes - (1 - factor) * most, now_bytes)
    return Estimate(*(now_bytes + (factor - 1) * growing for growing in (likely, least, most)))


def _growing_bytes_from_two_runs(
    now_bytes: float, batch: int | None, earlier: tuple[int, float] | None
) -> float | None:
    """Return how many of `now_bytes` are proportional to the batch, or None if two runs do not show that.

    `earlier` is the batch and the bytes of another run of the same job. Memory is taken to be linear in the batch.
    """
    if not earlier or not batch:
        return None
    earlier_batch, earlier_bytes = earlier
    larger_batch_took_more = (now_bytes - earlier_bytes) * (batch - earlier_batch) > 0
    if not larger_batch_took_more:  # an allocator's reserved pool hides the growth until the pool is full
        return None
    return (now_bytes - earlier_bytes) / (batch - earlier_batch) * batch


def memory_on_another_card(work: Workload) -> Estimate | None:
    """Return the bytes that the job needs on another GPU. Only the context and the kernels' workspaces differ."""
    if not (now_bytes := work.memory_bytes):
        return None
    difference_bytes = WORKSPACE_SHARE * now_bytes + CONTEXT_SPREAD_BYTES
    return Estimate(now_bytes, max(now_bytes - difference_bytes, now_bytes / 2), now_bytes + difference_bytes)


def memory_in_precision(work: Workload, to_precision: str, fit: Fit = FITTED) -> Estimate | None:
    """Return the bytes that the job needs in another precision. If its own is unknown, it is taken to be fp32."""
    if not (now_bytes := work.memory_bytes):
        return None
    bits, to_bits = BITS[work.precision or "fp32"], BITS[to_precision]
    ratio = to_bits / bits
    if work.generates:  # an LLM that generates text: its weights change size, and its KV cache does not
        factors = Estimate(1 + WEIGHTS_SHARE * (ratio - 1), low=min(ratio, 1), high=max(ratio, 1))
    elif (bits == 32) == (to_bits == 32):  # both are 32 bits, or neither is: even fp8 training keeps 16-bit weights
        factors = Estimate(1, low=1, high=1 if bits == to_bits else CAST_COPIES_FACTOR)
    elif to_bits < 32:  # from 32 bits to mixed precision, whose saving was fitted to published runs
        factors = fit.narrow_memory._replace(high=CAST_COPIES_FACTOR)
    else:  # back to 32 bits
        factors = Estimate(1 / fit.narrow_memory.value, low=1, high=2)
    return Estimate(*(now_bytes * factor for factor in factors))
