"""A model that is ready to be traced, wherever it came from, and the losses that a trace can give it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from gputop.estimate.memory.recipe import Recipe

LOSS_CHUNKS = 8


class TraceableModel(NamedTuple):
    """A model without weight data, and the function that runs a forward pass of it."""

    module: Any  # its weights have no data, and each trace works on a copy
    call: Callable[[Any, Recipe], Any]  # runs a copy of the module on a dummy batch, and returns a ForwardResult
    name: str
    kind: str  # "transformers", "stand-in" or "function"
    notes: tuple[str, ...] = ()  # what was assumed, as sentences
    reads_tokens: bool = True  # its input depends on the recipe's sequence length
    generates: bool = False  # it is a decoder whose cache grows with each new token
    layer_kinds: Sequence[Any] = ()  # how layers differ where their weights do not show it


class ForwardResult(NamedTuple):
    """What a forward pass leaves alive: a loss in training, or a cache in inference."""

    loss: Any = None
    cache: Any = None  # tensors, however nested
    output: Any = None  # a caller that takes no loss from the model holds this through the backward pass


def needs_loss(recipe: Recipe) -> bool:
    """Say whether the job computes a real loss. Training with no optimizer is a speed test, which only sums outputs."""
    return recipe.mode != "infer" and recipe.optimizer != "none"


def sum_outputs(output: Any) -> Any:
    """Return the sum of all outputs that need gradients. It is a stand-in loss that saves no tensors."""
    return sum(leaf.sum() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad)


def token_loss(logits: Any, recipe: Recipe, in_fp32: bool) -> Any:
    """Return the cross-entropy of the logits against dummy labels, or just their sum if the job computes no loss.

    With `recipe.chunked_loss` it is computed in checkpointed chunks. `in_fp32` casts the logits first, as transformers
    does for decoders.
    """
    if not needs_loss(recipe):
        return sum_outputs(logits)

    def loss(chunk: Any) -> Any:
        labels = torch.zeros(len(chunk), dtype=torch.long)
        return torch.nn.functional.cross_entropy(chunk.float() if in_fp32 else chunk, labels)

    rows = logits.flatten(0, -2)
    if not recipe.chunked_loss:
        return loss(rows)
    return sum(checkpointed(loss, chunk) for chunk in rows.chunk(LOSS_CHUNKS))


def checkpointed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under activation checkpointing, so that the backward pass runs it again."""
    return torch.utils.checkpoint.checkpoint(
        lambda *inputs: function(*inputs, **kwargs), *args, use_reentrant=False, preserve_rng_state=False
    )
