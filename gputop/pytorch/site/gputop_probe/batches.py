"""The size of a batch, from whatever a model is called with or a loader yields."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from .attributes import instance_dict, is_instance

MAX_DEPTH = 4  # of nested containers, in which to look for a tensor
MAX_ITEMS = 16  # of a container, in which to look for a tensor
INPUT_NAMES = ("input_ids", "pixel_values", "input_features", "input_values", "inputs_embeds", "x", "input", "image")
AUXILIARY_NAMES = ("label", "target", "mask", "position", "length", "index", "idx")
TOKEN_DTYPES = ("torch.int64", "torch.int32")


class Batch(NamedTuple):
    """The size and shape of a batch's main tensor."""

    size: int
    shape: tuple[int, ...]
    elements: int
    is_tokens: bool  # its elements are token ids
    needs_gradient: bool = False


def main_tensor(value: Any, tensor_class: type, depth: int = 0) -> Any:
    """Return the main input tensor in a nested value, as opposed to labels or masks, or None.

    It runs no method or property of the job's containers.
    """
    if is_instance(value, tensor_class):
        return value if value.ndim and not getattr(value, "is_nested", False) else None
    if depth == MAX_DEPTH or callable(value):
        return None
    items = _leading_items(value)
    if items is None:  # a dict or an object: take the usual input names, or else all names with the auxiliary ones last
        fields = value if is_instance(value, dict) else instance_dict(value)
        names = [name for name in INPUT_NAMES if dict.get(fields, name) is not None]
        items = [dict.get(fields, name) for name in (names or sorted(dict.keys(fields), key=_is_auxiliary))[:MAX_ITEMS]]
    for item in items:
        tensor = main_tensor(item, tensor_class, depth + 1)
        if tensor is not None:
            return tensor
    return None


def _leading_items(value: Any, limit: int | None = MAX_ITEMS) -> Any:
    """Return the first items of a list or tuple, or None for anything else."""
    if is_instance(value, tuple):
        return tuple.__getitem__(value, slice(limit))
    return list.__getitem__(value, slice(limit)) if is_instance(value, list) else None


def _is_auxiliary(name: Any) -> bool:
    """Say whether a field's name suggests a label, mask or index, and not the model's main input."""
    return isinstance(name, str) and (name == "y" or any(word in name for word in AUXILIARY_NAMES))


def batch_of(
    inputs: Any, tensor_class: Any, loader_batch_size: int | None = None, sequence_first: bool = False
) -> Batch | None:
    """Describe the batch in a model's inputs, or return None if they have no tensor of a known size.

    `loader_batch_size` corrects the size where the tensor's first dimension does not count samples.
    """
    tensor = main_tensor(inputs, tensor_class)
    if tensor is None:
        return None
    shape = tuple(tensor_class.size(tensor))
    if not isinstance(shape[0], int):  # under tracing, a size is a tensor or a symbol
        return None
    size, elements = shape[1 if sequence_first and len(shape) > 1 else 0], prod(shape)
    if loader_batch_size and size != loader_batch_size:
        arguments = _leading_items(inputs)
        samples = _leading_items(arguments[0], limit=None) if arguments else None
        has_one_tensor_per_sample = samples and len(samples) == loader_batch_size and samples[0] is tensor
        # Rows that are no whole multiple of the samples are something else, such as graph nodes or packed tokens.
        rows_are_not_samples = size > loader_batch_size and size % loader_batch_size != 0
        if has_one_tensor_per_sample:
            size, shape, elements = loader_batch_size, (loader_batch_size, *shape), elements * loader_batch_size
        elif rows_are_not_samples:
            size = loader_batch_size
    is_tokens = len(shape) > 1 and str(tensor.dtype) in TOKEN_DTYPES
    return Batch(size, shape, elements, is_tokens, tensor.requires_grad)
