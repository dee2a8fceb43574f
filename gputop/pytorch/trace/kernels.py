"""Makes fake CPU tensors take the paths that CUDA tensors take, where the two save different tensors.

A build of torch without CUDA cannot give a fake CUDA tensor a gradient. The replacements sit in the dispatcher, so
they also reach calls made inside torch's own layers, and those repeated by a checkpoint.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

aten = torch.ops.aten
# CUDA's autocast runs these in fp32, and the CPU's leaves them alone.
IN_FP32 = (
    *("layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "softplus", "cosine_similarity"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "exp", "expm1", "log", "log1p", "rsqrt", "reciprocal", "cumsum"),
    *("logsumexp", "linalg_vector_norm", "upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"),
)
# It runs these in 16 bits.
IN_HALF = ("einsum", "mv", "addmv")
HALVES = (torch.float16, torch.bfloat16)


def _cast(value: Any, to_fp32: bool) -> Any:
    """Cast a float tensor, or those in a list, to fp32 or else to autocast's 16-bit type. Leave fp64 alone."""
    if isinstance(value, list):
        return [_cast(item, to_fp32) for item in value]
    if isinstance(value, torch.Tensor) and value.dtype in (*HALVES, torch.float32):
        return value.to(torch.float32 if to_fp32 else torch.get_autocast_dtype("cpu"))
    return value


def _autocast(operator: Any, to_fp32: bool, *args: Any, **kwargs: Any) -> Any:
    """Run an operator as CUDA's autocast would: on arguments cast to fp32, or else to 16 bits."""
    with torch.autocast("cpu", enabled=False):
        return operator(*_cast(list(args), to_fp32), **kwargs)


def _dropout(values: Any, probability: float, train: bool) -> Any:
    """Run dropout as on CUDA, where the saved mask takes one byte for each value."""
    return torch.native_dropout(values, probability, True)[0] if train and probability else values


def _rms_norm(values: Any, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """Stand in for CUDA's fused RMS norm with layer norm, which saves the same tensors for the backward pass.

    `eps` is ignored, since only the memory matters.
    """
    return torch.native_layer_norm(values, shape, weight, None, 1e-6)[0]


def _attention(
    fused: bool, query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0, causal: bool = False, **_: Any
) -> Any:
    """Run scaled dot-product attention with the kernel that CUDA would choose, or unfused if `fused` is false.

    The tensors are fake, so only what is allocated matters, and not the values.
    """
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.empty_like(mask, dtype=query.dtype)
    if query.ndim == 4 and key.shape[1] < query.shape[1]:  # grouped-query attention
        if fused and mask is None:  # only the flash kernel takes grouped keys as they are
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    if fused and query.ndim == 4:
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
        return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout, causal)[0]
    return _dropout((query @ key.mT).softmax(-1), dropout, train=True) @ value


@contextlib.contextmanager
def like_cuda(fused_attention: bool) -> Iterator[None]:
    """Within the block, make CPU dropout, RMS norm, attention and autocast allocate what they do on CUDA."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("dropout", _dropout, "AutogradCPU")
        library.impl("rms_norm", _rms_norm, "AutogradCPU")
        library.impl("scaled_dot_product_attention", functools.partial(_attention, fused_attention), "AutogradCPU")
        for name in (*IN_FP32, *IN_HALF):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            library.impl(name, functools.partial(_autocast, operator, name in IN_FP32), "AutocastCPU")
        torch.backends.mha.set_fastpath_enabled(False)  # a whole layer as one operator would hide what it allocates
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
