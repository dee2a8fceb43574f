"""The size of a batch, from whatever a model is called with or a loader yields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_DEPTH = 4
MAX_ITEMS = 16  # of a container, in which to look for a tensor
INPUT_NAMES = ("input_ids", "pixel_values", "input_features", "input_values", "inputs_embeds", "x", "input", "image")
SIDE_NAMES = ("label", "target", "mask", "position", "length", "index", "idx")
ID_TYPES = ("torch.int64", "torch.int32")


class Batch(NamedTuple):
    size: int
    shape: tuple[int, ...]
    elements: int
    ids: bool  # its elements are tokens
    needs_gradient: bool = False


def main_tensor(value: Any, tensor: type, depth: int = 0) -> Any:
    """The input that the others accompany, or None."""
    if isinstance(value, tensor):
        found: Any = value
        return found if found.ndim and not getattr(found, "is_nested", False) else None
    if depth == MAX_DEPTH:
        return None
    if isinstance(value, (tuple, list)):
        items = value[:MAX_ITEMS]
    else:
        named = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        if not named or callable(value):
            return None
        names = [name for name in INPUT_NAMES if name in named and named[name] is not None]
        items = [named[name] for name in (names or sorted(named, key=_is_side))[:MAX_ITEMS]]
    for item in items:
        found = main_tensor(item, tensor, depth + 1)
        if found is not None:
            return found
    return None


def _is_side(name: Any) -> bool:
    return isinstance(name, str) and (name == "y" or any(word in name for word in SIDE_NAMES))


def batch_of(inputs: Any, tensor: type, loaded: int | None = None, sequence_first: bool = False) -> Batch | None:
    """`loaded` is the batch size of the loader that they came from."""
    found = main_tensor(inputs, tensor)
    if found is None:
        return None
    shape = tuple(found.shape)
    if not isinstance(shape[0], int):  # traced, or symbolic
        return None
    size, elements = shape[1 if sequence_first and len(shape) > 1 else 0], found.numel()
    if loaded and size != loaded:
        first = inputs[0] if isinstance(inputs, (tuple, list)) else None
        if isinstance(first, (tuple, list)) and len(first) == loaded and first[0] is found:  # a tensor a sample
            size, shape, elements = loaded, (loaded, *shape), elements * loaded
        elif size > loaded and size % loaded:  # the nodes of graphs, or sequences end to end
            size = loaded
    return Batch(size, shape, elements, len(shape) > 1 and str(found.dtype) in ID_TYPES, found.requires_grad)
