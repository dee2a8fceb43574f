"""From what PyTorch is predicted to allocate, to what a card must have."""

from gputop.catalog import Card
from gputop.estimate.memory.fitted import ERRORS
from gputop.estimate.memory.peak import Memory
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.machine import HBM_CAPABILITIES
from gputop.units import GIB, MIB

CONTEXT_BYTES = 600 * MIB  # assumed: the CUDA context and its kernels, which load lazily since CUDA 12.2
NCCL_BYTES = 700 * MIB  # assumed: its buffers and kernels
SLACK = 0.065  # reserved but not allocated: two published runs that report reserved memory are this far above
DOUBTED_WEIGHTS = 0.1  # assumed: for their buffers, scales and rounding
# Real devices offer their nominal memory less these: an H100 79.2 GiB of 80, an L40S 44.4 of 48, a T4 14.6 of 16.
DRIVER_BYTES, DRIVER_SHARE, ECC_SHARE = 400 * MIB, 0.0075, 1 / 16
GDDR7_CAPABILITY = 12.0  # like HBM, it has room of its own for ECC


def capacity_bytes(card: Card) -> float:
    """What a process can have of an idle card. Workstation cards come with ECC off."""
    inline_ecc = card.data_centre and card.compute_capability not in (*HBM_CAPABILITIES, GDDR7_CAPABILITY)
    return max(card.memory_gb * GIB * (1 - DRIVER_SHARE - ECC_SHARE * inline_ecc) - DRIVER_BYTES, 0)


def doubtful_bytes(memory: Memory) -> float:
    """What errors and the allocator's slack grow with. Weights are counted exactly, and allocated once."""
    return memory.peak_bytes - (1 - DOUBTED_WEIGHTS) * memory.weights_bytes


def overhead_bytes(memory: Memory, gpus: int = 1) -> float:
    """What nvidia-smi shows beyond the tensors."""
    return CONTEXT_BYTES + NCCL_BYTES * (gpus > 1) + SLACK * doubtful_bytes(memory)


def needed_bytes(memory: Memory, method: str, gpus: int = 1) -> float:
    """What a card must have usable for a peak that `method`, "trace" or "formula", predicts to be safe."""
    margin = (ERRORS[method].safe - 1) * doubtful_bytes(memory)
    return memory.peak_bytes + overhead_bytes(memory, gpus) + margin * (1 + SLACK)


def peak_range(memory: Memory, method: str) -> Estimate:
    errors, peak = ERRORS[method], memory.peak_bytes
    low, high = (peak + (factor - 1) * doubtful_bytes(memory) for factor in (errors.low, errors.high))
    return Estimate(peak, max(low, memory.weights_bytes), high)
