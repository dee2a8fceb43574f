"""Find the tensors in a model's cache, and work out how far each grows while tokens are generated."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

MAX_DEPTH = 6  # of the objects and lists that a cache is nested in


class CacheTensor(NamedTuple):
    """A tensor in a model's cache, and how it grows with the number of tokens."""

    tensor: Any
    is_state: bool  # of a recurrent layer: its size is the same for any length
    window: int | None  # the most tokens that it keeps


def cached_tensors(
    value: Any, name: str = "", window: int | None = None, depth: int = MAX_DEPTH
) -> Iterator[CacheTensor]:
    """Yield the tensors in a cache, searching `depth` levels of containers and attributes.

    Cache classes change with every release of transformers, so a tensor's role is told from the `name` of its
    attribute, and its `window` from its owner's `sliding_window`.
    """
    if isinstance(value, torch.Tensor):
        is_key_or_value = name in ("keys", "values")
        yield CacheTensor(value, is_state="state" in name, window=window if is_key_or_value else None)
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from cached_tensors(item, name, window, depth - 1)
    elif depth:
        attributes = getattr(value, "__dict__", {})
        for attribute, item in attributes.items():
            yield from cached_tensors(item, attribute, attributes.get("sliding_window"), depth - 1)


def kept_bytes(cached: list[CacheTensor], prompt_tokens: int, new_tokens: int) -> float:
    """Return the bytes of a model's KV cache at the last generated token, from its tensors just after the prompt.

    Recurrent state keeps its size, a sliding window grows up to its limit, and the rest grows with the tokens.
    """
    total, tokens = 0.0, prompt_tokens + new_tokens
    unique = {id(entry.tensor): entry for entry in cached}
    for tensor, is_state, window in unique.values():
        if is_state or tensor.ndim < 2 or not tensor.numel():
            total += tensor.nbytes
        elif window:
            total += tensor.nbytes / tensor.shape[-2] * min(tokens, window)
        else:
            total += tensor.nbytes * tokens / prompt_tokens
    return total
