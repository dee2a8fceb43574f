"""Turn a predicted peak of PyTorch's tensors into the memory that a GPU must have, with overhead and a margin."""

from gputop.catalog import Card
from gputop.estimate.memory.fitted import ERRORS
from gputop.estimate.memory.peak import Memory
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.machine import HBM_CAPABILITIES
from gputop.units import GIB, MIB

CONTEXT_BYTES = 600 * MIB  # assumed: the CUDA context and its kernels, which load lazily since CUDA 12.2
NCCL_BYTES = 700 * MIB  # assumed: NCCL's buffers and kernels
ALLOCATOR_SLACK = 0.065  # reserved but not allocated: two published runs that report reserved memory are this far above
UNCERTAIN_WEIGHTS_SHARE = 0.1  # assumed: for the weights' buffers, scales and rounding
# Real devices offer their nominal memory less these: an H100 79.2 GiB of 80, an L40S 44.4 of 48, a T4 14.6 of 16.
DRIVER_BYTES, DRIVER_SHARE, ECC_SHARE = 400 * MIB, 0.0075, 1 / 16
GDDR7_CAPABILITY = 12.0  # like HBM, GDDR7 has separate storage for ECC


def capacity_bytes(card: Card) -> float:
    """Return the memory that a process can use on an idle card, after the driver and ECC have taken theirs."""
    has_separate_ecc = card.compute_capability in (*HBM_CAPABILITIES, GDDR7_CAPABILITY)
    ecc_share = ECC_SHARE if card.is_data_centre and not has_separate_ecc else 0  # other cards come with ECC off
    return max(card.memory_gb * GIB * (1 - DRIVER_SHARE - ecc_share) - DRIVER_BYTES, 0)


def uncertain_bytes(memory: Memory) -> float:
    """Return the part of a peak that prediction errors and the allocator's slack grow with.

    That is everything but most of the weights, which are counted exactly and allocated once.
    """
    return memory.peak_bytes - (1 - UNCERTAIN_WEIGHTS_SHARE) * memory.weights_bytes


def overhead_bytes(memory: Memory, gpus: int = 1) -> float:
    """Return the memory that nvidia-smi shows on top of the tensors."""
    nccl_bytes = NCCL_BYTES if gpus > 1 else 0
    return CONTEXT_BYTES + nccl_bytes + ALLOCATOR_SLACK * uncertain_bytes(memory)


def needed_bytes(memory: Memory, method: str, gpus: int = 1) -> float:
    """Return the usable memory that a card needs: the peak, the overhead and a margin for the error of `method`.

    `method` is how the peak was predicted: by a "trace" of the model's code, or by the "formula" from its dimensions.
    """
    margin_bytes = (ERRORS[method].safe - 1) * uncertain_bytes(memory)
    return memory.peak_bytes + overhead_bytes(memory, gpus) + margin_bytes * (1 + ALLOCATOR_SLACK)


def peak_range(memory: Memory, method: str) -> Estimate:
    """Return the predicted peak with its 80% range. The low end is never below the weights."""
    errors, peak_bytes = ERRORS[method], memory.peak_bytes
    low = peak_bytes + (errors.low - 1) * uncertain_bytes(memory)
    high = peak_bytes + (errors.high - 1) * uncertain_bytes(memory)
    return Estimate(peak_bytes, max(low, memory.weights_bytes), high)
