"""What a GPU can do, by name. Rules ask here, so that they need not know how a maker numbers its generations."""

from typing import NamedTuple

from gputop.catalog import Card
from gputop.samples import Device

# The first NVIDIA compute capability of each generation.
_VOLTA, _AMPERE, _ADA, _BLACKWELL = 7, 8, 8.9, 10


class Capabilities(NamedTuple):
    """The features of a GPU. For one that is not known, all are False."""

    is_known: bool = False
    has_tensor_cores: bool = False
    has_tf32: bool = False
    has_bf16: bool = False
    has_fp8: bool = False
    has_fp4: bool = False
    needs_cuda_12_8: bool = False  # older builds of PyTorch have no kernels for it


def capabilities_of(card: Card | None, device: Device | None = None) -> Capabilities:
    """Return the features of a GPU, from what its driver reports or else from its entry in the catalog."""
    compute_capability = (device.compute_capability if device else None) or (card.compute_capability if card else None)
    if compute_capability is None:
        return Capabilities()
    # GTX 16 and T-series workstation cards have Turing's compute capability, but not its tensor cores.
    name = (device.name if device else None) or ""
    is_tensor_model = bool(card and card.fp16_tflops) or "RTX" in name or "T4G" in name
    return Capabilities(
        is_known=True,
        has_tensor_cores=compute_capability >= (_VOLTA if is_tensor_model else _AMPERE),
        has_tf32=compute_capability >= _AMPERE,
        has_bf16=compute_capability >= _AMPERE,
        has_fp8=compute_capability >= _ADA,
        has_fp4=compute_capability >= _BLACKWELL,
        needs_cuda_12_8=compute_capability >= _BLACKWELL,
    )
