"""The optimizers: torch's own, in the multi-tensor form that CUDA defaults to, and two from other libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

SMALLEST_8BIT = 4096  # bitsandbytes keeps the state of smaller tensors in fp32
VALUES_PER_SCALE = 256


class _FusedAdam:
    """A stand-in for fused Adam: two state tensors for each parameter, and a step that allocates nothing."""

    def __init__(self, parameters: list[Any]) -> None:
        self.state = {parameter: self.state_of(parameter) for parameter in parameters}

    def state_of(self, parameter: Any) -> list[Any]:
        """Return the tensors that the optimizer keeps for a parameter: Adam's two moments."""
        return [torch.empty_like(parameter) for _ in range(2)]

    def step(self) -> None:
        """Do nothing, since a fused kernel updates the weights in place."""


class _Adam8bit(_FusedAdam):
    """A stand-in for bitsandbytes' 8-bit Adam."""

    def state_of(self, parameter: Any) -> list[Any]:
        """Return both moments in one byte for each value, with their fp32 scales. A small parameter's stay in fp32."""
        count = parameter.numel()
        if count < SMALLEST_8BIT:
            return [torch.empty(2, count)]
        return [torch.empty(2, count, dtype=torch.uint8), torch.empty(2, count // VALUES_PER_SCALE)]


class _Adafactor(_FusedAdam):
    """A stand-in for the Adafactor in transformers."""

    def state_of(self, parameter: Any) -> list[Any]:
        """Return a matrix's row means and column means, or one full-size tensor for a vector."""
        shape = parameter.shape
        if len(shape) < 2:
            return [torch.empty(shape)]
        return [torch.empty(shape[:-1]), torch.empty(shape[:-2] + shape[-1:])]

    def step(self) -> None:
        """Allocate the temporaries of the real step, which updates one parameter at a time in fp32.

        The tensors are fake, so the arithmetic need not be Adafactor's.
        """
        for parameter in self.state:
            if parameter.grad is not None:
                gradient, weight = parameter.grad.float(), parameter.detach().float()
                weight.add_(gradient**2 + 1)


OPTIMIZERS: dict[str, Callable[[list[Any]], Any]] = {
    "adamw": partial(torch.optim.AdamW, foreach=True),
    "adam": partial(torch.optim.Adam, foreach=True),
    "sgd": partial(torch.optim.SGD, lr=0.1, foreach=True),
    "sgd-momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "adamw8bit": _Adam8bit,
    "adafactor": _Adafactor,
    "none": lambda parameters: _FusedAdam([]),
}


def warmed_up_optimizer(name: str, fused: bool, parameters: list[Any]) -> Any:
    """Return the named optimizer after one step, so that its state exists. Each parameter is left with a gradient."""
    is_fused_adam = fused and name in ("adamw", "adam")
    optimizer = _FusedAdam(parameters) if is_fused_adam else OPTIMIZERS[name](parameters)
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    optimizer.step()
    return optimizer
