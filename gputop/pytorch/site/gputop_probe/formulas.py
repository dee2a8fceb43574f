"""The FLOPs of each PyTorch operator that multiplies matrices, and which other operators may hide such work.

Only products are counted, as in the usual definition of MFU: two FLOPs for each multiplication, and attention in full
even where it is causal. Each formula takes the operator's positional arguments and its result.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple

Kind = Literal["matrix", "convolution", "attention"]

# The operators of these namespaces are known to multiply matrices only where their names say so.
KNOWN_NAMESPACES = re.compile(
    r"aten|prims|_?quantized|quantization|sparse|onednn|mkl\w*|inductor\w*|symm_mem|torchvision|_?c10d\w*|fsdp|_dtensor"
    r"|profiler|streams|static_runtime|\w+prims|debug_mode_ops|export|_test"
)
PRODUCT_NAMES = re.compile(r"attention|attn|rnn|lstm|gru|linear|conv(?!ert)|matmul|mm(?![a-z])")
# These only rearrange weights, resize images, or do the elementwise part of a recurrent cell.
LOOKALIKE_NAMES = re.compile(r"prepack$|prepack_|unpack|reorder|flatten_weight|upsample|_thnn_fused|linear_combination")
# The usual fused kernels of other libraries that do no matrix product.
ELEMENTWISE_NAMES = re.compile(r"norm|rope|rotary|glu|gelu|silu|relu|softmax|dropout|cross_entropy|reduce|gather|cache")


class OperatorCount(NamedTuple):
    """The FLOPs of one call of an operator, and what it multiplied."""

    flops: int
    kind: Kind
    factors: Sequence[Any]  # the tensors that were multiplied; the first has the product's precision


def _matrix_product(first: int, args: Sequence[Any], result: Any) -> OperatorCount:
    """Count a product whose two factors are the arguments from position `first` on."""
    left, right = args[first : first + 2]
    rows_times_inner = prod(left.shape[-2:])
    columns = right.shape[-1] if right.ndim > 1 else 1
    batches = left.shape[0] if left.ndim == right.ndim == 3 else 1
    # A batched product is taken to be hand-written attention. But with an inner dimension of 1 it is an outer product,
    # which only makes a table of positions.
    is_batched = left.ndim == right.ndim == 3 and left.shape[-1] > 1
    return OperatorCount(
        2 * batches * rows_times_inner * columns, "attention" if is_batched else "matrix", (left, right)
    )


def _convolution_flops(image: Any, weight: Any, output: Any, transposed: bool) -> int:
    """Return a convolution's forward FLOPs: a multiply-add with each weight of one filter, for each output element.

    In a transposed convolution it is for each input element.
    """
    return int(2 * (image if transposed else output).numel() * prod(weight.shape[1:]))


def _convolution(args: Sequence[Any], result: Any) -> OperatorCount:
    """Count `aten::convolution` from its positional arguments."""
    image, weight, transposed = args[0], args[1], args[6]
    return OperatorCount(_convolution_flops(image, weight, result, transposed), "convolution", (image, weight))


def _convolution_backward(args: Sequence[Any], result: Any) -> OperatorCount:
    """Count `aten::convolution_backward`.

    The image's gradient and the weight's each cost one forward pass, if `output_mask` asks for them.
    """
    output_gradient, image, weight, transposed, output_mask = args[0], args[1], args[2], args[7], args[10]
    flops = sum(output_mask[:2]) * _convolution_flops(image, weight, output_gradient, transposed)
    return OperatorCount(flops, "convolution", (image, weight))


def _attention(args: Sequence[Any], result: Any) -> OperatorCount:
    """Count fused attention. Each query-key pair costs one dot product, and one multiply-add of a value vector."""
    query, key, value = args[:3]
    pairs = prod(query.shape[:-1]) * key.shape[-2]
    return OperatorCount(2 * pairs * (query.shape[-1] + value.shape[-1]), "attention", (query, key, value))


def _attention_backward(args: Sequence[Any], result: Any) -> OperatorCount:
    """Count fused attention's backward pass as twice the forward one, leaving out the recomputed scores."""
    forward = _attention(args[1:], result)
    return forward._replace(flops=2 * forward.flops)


def _recurrent(args: Sequence[Any], result: Any) -> OperatorCount:
    """Count a fused recurrent layer: each time step of each sample is multiplied by every weight matrix.

    cuDNN takes the weights of all layers in one list, and oneDNN takes one layer's two matrices as two arguments.
    """
    sequence = args[0]
    weights = [weight for weight in (args[1] if isinstance(args[1], list) else args[1:3]) if weight.ndim == 2]
    flops = 2 * prod(sequence.shape[:-1]) * sum(weight.numel() for weight in weights)
    return OperatorCount(flops, "matrix", (sequence, *weights))


def _recurrent_backward(args: Sequence[Any], result: Any) -> OperatorCount:
    """Count a recurrent backward pass as twice the forward one, less the input's gradient if it needs none."""
    forward = _recurrent(args, result)
    sequence, input_weight = forward.factors[:2]
    unneeded = 0 if sequence.requires_grad else 2 * prod(sequence.shape[:-1]) * input_weight.numel()
    return forward._replace(flops=2 * forward.flops - unneeded)


_PRODUCTS = "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 _grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"
_PRODUCTS_AFTER_A_BIAS = "addmm addmm_ _addmm_activation baddbmm baddbmm_ addbmm addbmm_ addmv addmv_"
_FUSED_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]
_RECURRENT = ["mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn"]
_ATEN_FORMULAS: dict[str, Callable[..., OperatorCount]] = {
    **dict.fromkeys(_PRODUCTS.split(), partial(_matrix_product, 0)),
    **dict.fromkeys(_PRODUCTS_AFTER_A_BIAS.split(), partial(_matrix_product, 1)),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(_FUSED_ATTENTION, _attention),
    **{f"{name}_backward": _attention_backward for name in _FUSED_ATTENTION},
    **dict.fromkeys(_RECURRENT, _recurrent),
    **{f"{name}_backward": _recurrent_backward for name in _RECURRENT},
}
FORMULAS = {f"aten::{name}": formula for name, formula in _ATEN_FORMULAS.items()}


def may_multiply(operator: str) -> bool:
    """Say whether an operator may multiply matrices. An unknown library's may, unless its name says otherwise."""
    if operator in FORMULAS:
        return True
    namespace, _, name = operator.partition("::")
    if PRODUCT_NAMES.search(name):
        return not LOOKALIKE_NAMES.search(name)
    return not KNOWN_NAMESPACES.fullmatch(namespace) and not ELEMENTWISE_NAMES.search(name)
