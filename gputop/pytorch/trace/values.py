"""Answers for a model that looks at its tensors' values, of which fake ones have none."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ValueGuesser(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that answers for fake tensors where a model reads their values.

    It assumes that the model's sanity checks pass, and that a router spreads its tokens evenly over the experts.
    """

    def __init__(self) -> None:
        super().__init__()
        self.routed = False  # the even spread of tokens was assumed at least once
        self._last_operator = ""
        self._experts = self._tokens_per_expert = 0  # as of the last `topk`, which is taken to be a router's

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Return a guess for an operator whose result depends on values, which fake tensors lack, and run any other.

        A `topk` is taken to be a mixture-of-experts router. After it, each boolean mask is assumed to select one
        expert's even share of the tokens.
        """
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense" and _is_unknown_bool(args[0]):
            return self._guess_bool()
        if name == "equal":
            return False
        if name == "nonzero" and self._experts:
            return self._routed_positions(args[0])
        if name == "_grouped_mm" and args[0].dtype != torch.bfloat16:
            return _grouped_mm_in_bf16(operator, args, kwargs)
        if name == "topk":
            self._note_router(scores=args[0], chosen=args[1])
        elif name in ("index", "index_put", "index_put_") and self._experts:
            args = (args[0], self._without_masks(args[1]), *args[2:])
        if operator.namespace == "aten":
            self._last_operator = name
        return operator(*args, **kwargs)

    def _guess_bool(self) -> bool:
        """Guess a boolean that the model reads from a fake tensor, by the operator that made it.

        `all()` is taken to be a sanity check that passes. `any()` is true only after a mixture-of-experts router has
        run, since every expert is assumed to get tokens. Anything else is false.
        """
        return self._last_operator == "all" or (self._last_operator == "any" and bool(self._experts))

    def _note_router(self, scores: Any, chosen: int) -> None:
        """Work out each expert's share of the tokens, from scores of shape (tokens, experts) and the top-k count."""
        if scores.ndim > 1:
            self._experts = scores.shape[-1]
            # This is tokens * chosen / experts, as the scores have tokens * experts elements.
            self._tokens_per_expert = math.ceil(scores.numel() * chosen / self._experts**2)

    def _routed_positions(self, mask: Any) -> Any:
        """Return what `mask.nonzero()` would if the mask selected one expert's share of the tokens."""
        self.routed = True
        return torch.empty(self._tokens_per_expert, mask.ndim, dtype=torch.long)

    def _without_masks(self, indices: Any) -> list[Any]:
        """Return the indices with each boolean mask replaced by positions, so that the result has a known shape."""
        replaced: list[Any] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            replaced += self._routed_positions(index).unbind(1) if is_mask else [index]
        return replaced


def _is_unknown_bool(tensor: Any) -> bool:
    """Say whether a fake tensor is boolean, and is not a constant whose value torch has kept."""
    return getattr(tensor, "constant", None) is None and tensor.dtype == torch.bool


def _grouped_mm_in_bf16(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a grouped product in bf16 and cast it back. CUDA takes any float type, but fake tensors only bf16."""
    factors = (torch.empty_strided(factor.shape, factor.stride(), dtype=torch.bfloat16) for factor in args[:2])
    return operator(*factors, *args[2:], **kwargs).to(args[0].dtype)
