"""What PyTorch has allocated on one GPU at its peak."""

from typing import NamedTuple


class Memory(NamedTuple):
    """The parts as they stand at the peak, so that they add up to it."""

    weights_bytes: float = 0
    gradients_bytes: float = 0
    optimizer_bytes: float = 0
    activations_bytes: float = 0  # with logits and temporary tensors
    kv_cache_bytes: float = 0

    @property
    def peak_bytes(self) -> float:
        return sum(self)
