"""Adds up the products that were observed in one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .products import Product


class StepWork(NamedTuple):
    """The FLOPs of one observed step, and what its products show about precision."""

    flops: int
    products: int
    precision: str | None  # in which the weights were mostly multiplied
    autocast: bool  # some of the forward pass ran in 16 bits within an autocast block
    mostly_convolves: bool
    recomputes_in_compiled_code: bool  # `flops` is then right only if all the weights are trained
    problem: str | None  # why `flops` leaves something out


def sum_products(products: Sequence[Product]) -> StepWork:
    """Add up a step's matrix products into its FLOPs and precision, leaving out what checkpointing recomputes."""
    by_phase: Counter[str] = Counter()
    by_kind: Counter[str] = Counter()
    by_precision: Counter[str | None] = Counter()
    for product in products:
        by_phase[product.phase] += product.flops
        by_kind[product.kind] += product.flops
        if product.kind != "attention":  # attention has no weights, and may run in fp32 even in a 16-bit job
            by_precision[product.precision] += product.flops
    forward, backward = by_phase["forward"], by_phase["backward"] + by_phase["compiled backward"]
    # A compiled backward pass does not show which products it recomputes. But gradients cost at most twice the forward
    # pass, so any excess is recomputation.
    exceeds_gradients = by_phase["compiled backward"] > 0 and backward > 2 * forward
    recomputes = exceeds_gradients or any(map(_is_forward_kernel_in_compiled_backward, products))
    flops = forward + (2 * forward if exceeds_gradients else backward)
    precision = by_precision.most_common(1)[0][0] if by_precision else None
    return StepWork(
        flops=flops,
        products=len(products),
        precision=precision,
        autocast=any(product.autocast and product.phase == "forward" for product in products),
        mostly_convolves=by_kind["convolution"] > by_kind["matrix"],
        recomputes_in_compiled_code=recomputes,
        problem=next((product.problem for product in products if product.problem), None),
    )


def _is_forward_kernel_in_compiled_backward(product: Product) -> bool:
    """Say whether compiled backward code ran a forward convolution or attention, which shows recomputation."""
    if product.phase != "compiled backward":
        return False
    return product.operator.endswith(("convolution", "attention", "attention_for_cpu"))
