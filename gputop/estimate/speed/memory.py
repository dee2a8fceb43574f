"""Memory at another batch or precision. `high` is a safe bound, not the end of an 80% range."""

from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.parameters import Fit, MemoryCurve
from gputop.estimate.speed.workload import Workload
from gputop.units import GIB, MIB

LEAST_CONTEXT_BYTES = 200 * MIB  # the least that a CUDA context takes, whatever the batch
CONTEXT_SPREAD_BYTES = 512 * MIB  # between the contexts of small and large cards
WORKSPACE_SHARE = 0.1  # cuDNN picks other algorithms on another card
BITS = {"fp32": 32, "tf32": 32, "fp16": 16, "bf16": 16, "fp8": 8, "int8": 8, "int4": 4}
WITH_CAST_COPIES = 1.5  # mixed precision can take more: it keeps a 16-bit copy of each 32-bit weight
WEIGHTS_SHARE = 0.8  # assumed of a generating LLM's memory; its cache keeps its own precision


def memory_class(work: Workload) -> str:
    return ("train" if work.trains else "infer") + ("" if work.batch else "-any-batch")


def growing_odds(memory_bytes: float, batch: float, curve: MemoryCurve) -> float:
    by_memory: float = (memory_bytes / (4 * GIB)) ** curve.memory_exponent
    by_batch: float = (batch / 16) ** curve.batch_exponent
    return curve.odds * by_memory * by_batch


def memory_at_batch(
    work: Workload, factor: float, earlier: tuple[int, float] | None = None, fit: Fit = FITTED
) -> Estimate | None:
    """In bytes. `earlier` is another (batch, bytes) of the same job, which gives a line through two points."""
    if not (now := work.memory_bytes):
        return None
    most = max(now - LEAST_CONTEXT_BYTES, 0)  # NVML cannot split fixed from per-sample memory, so all of it may grow
    curve = fit.memory[memory_class(work)]
    odds = growing_odds(now, work.batch or 16, curve)
    likely, least = most * odds / (1 + odds), most * odds / (curve.doubt + odds)
    # A line that does not rise is an allocator's pool, which hides the growth until it is full.
    if earlier and work.batch and (now - earlier[1]) * (work.batch - earlier[0]) > 0:
        likely = min((now - earlier[1]) / (work.batch - earlier[0]) * work.batch, most)
        least = likely / fit.line_margin
        if factor > 1:
            most = min(most, (fit.line_margin * (now + (factor - 1) * likely) - now) / (factor - 1))
    if factor < 1:
        return Estimate(now - (1 - factor) * likely, now - (1 - factor) * most, now)
    return Estimate(*(now + (factor - 1) * growing for growing in (likely, least, most)))


def memory_on_another_card(work: Workload) -> Estimate | None:
    """In bytes. The tensors are the same, but the context and the kernels' workspaces are not."""
    if not (now := work.memory_bytes):
        return None
    differing = WORKSPACE_SHARE * now + CONTEXT_SPREAD_BYTES
    return Estimate(now, max(now - differing, now / 2), now + differing)


def memory_in_precision(work: Workload, to_precision: str, fit: Fit = FITTED) -> Estimate | None:
    """In bytes, from the job's precision, or fp32 if that is unknown."""
    if not (now := work.memory_bytes):
        return None
    bits, to_bits = BITS[work.precision or "fp32"], BITS[to_precision]
    ratio = to_bits / bits
    if work.generates:
        shares = Estimate(1 + WEIGHTS_SHARE * (ratio - 1), min(ratio, 1), max(ratio, 1))
    elif (bits == 32) == (to_bits == 32):  # fp8 training keeps its weights in 16 bits or more
        shares = Estimate(1, 1, 1 if bits == to_bits else WITH_CAST_COPIES)
    elif to_bits < 32:
        shares = fit.narrow_memory._replace(high=WITH_CAST_COPIES)
    else:
        shares = Estimate(1 / fit.narrow_memory.value, 1, 2)
    return Estimate(*(now * share for share in shares))
