"""The records that describe a predicted peak of GPU memory, and its error."""

from typing import NamedTuple


class Memory(NamedTuple):
    """What PyTorch has allocated on one GPU at one moment of a step. The fields add up to the total."""

    weights_bytes: float = 0
    gradients_bytes: float = 0
    optimizer_bytes: float = 0
    activations_bytes: float = 0  # including logits and temporary tensors
    kv_cache_bytes: float = 0

    @property
    def peak_bytes(self) -> float:
        """Return the total of all the parts."""
        return sum(self)


class ErrorFactors(NamedTuple):
    """Ratios of measured to predicted memory, for the uncertain part of a peak. fitted.py has the values."""

    low: float  # the low end of a range that holds 80% of published peaks
    high: float  # the high end of that range
    safe: float  # the ratio that a job must have room for before it is said to fit
