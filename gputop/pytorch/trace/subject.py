"""A model that is ready to be traced, wherever it came from."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from gputop.estimate.memory.recipe import Recipe

LOSS_CHUNKS = 8


class Subject(NamedTuple):
    module: Any  # its weights have no data, and each trace works on a copy
    call: Callable[[Any, Recipe], Any]  # makes a batch and runs a copy on it, in the dtype of its weights
    name: str
    kind: str
    notes: tuple[str, ...] = ()
    reads_tokens: bool = True
    generates: bool = False
    layer_kinds: Sequence[Any] = ()  # how layers differ where their weights do not show it


class Outcome(NamedTuple):
    """Of a forward pass."""

    loss: Any = None
    cache: Any = None  # tensors, however nested
    output: Any = None  # a caller that takes no loss from the model holds this through the backward pass


def needs_loss(recipe: Recipe) -> bool:
    """Without an optimizer nothing is learnt: the two passes run alone, as when they are timed."""
    return recipe.mode != "infer" and recipe.optimizer != "none"


def summed(output: Any) -> Any:
    """In place of a loss: it keeps nothing, and gives every output a gradient."""
    return sum(leaf.sum() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad)


def token_loss(logits: Any, recipe: Recipe, widened: bool) -> Any:
    """Cross-entropy, which transformers computes in fp32 for decoders."""
    if not needs_loss(recipe):
        return summed(logits)

    def loss(part: Any) -> Any:
        labels = torch.zeros(len(part), dtype=torch.long)
        return torch.nn.functional.cross_entropy(part.float() if widened else part, labels)

    rows = logits.flatten(0, -2)
    if not recipe.chunked_loss:
        return loss(rows)
    return sum(recomputed(loss, part) for part in rows.chunk(LOSS_CHUNKS))


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(
        lambda *inputs: function(*inputs, **kwargs), *args, use_reentrant=False, preserve_rng_state=False
    )
