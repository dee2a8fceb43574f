"""Notes the matrix products, convolutions and attention that the job runs, while it runs them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Literal, NamedTuple

from . import runtime
from .formulas import FORMULAS, Kind, may_multiply
from .kernels import Kernels
from .models import precision_name
from .thread_state import THREAD

MAX_PRODUCTS = 200_000  # in one step; noting them takes about two seconds

Phase = Literal["forward", "backward", "compiled backward", "recomputed"]


class Product(NamedTuple):
    """One observed call of an operator that multiplies matrices."""

    time_s: float
    operator: str
    flops: int = 0
    kind: Kind = "matrix"
    phase: Phase = "forward"
    precision: str | None = None
    autocast: bool = False
    problem: str | None = None  # why its FLOPs are unknown


class ProductObserver:
    """Intercepts torch's operators while it is on, and collects a Product for each call that multiplies matrices."""

    def __init__(self, torch: Any) -> None:
        self.on = self.observes_all_operators = False
        self.product_count = 0  # since the process began
        self.attention_count = 0
        self.step_product_count = 0
        self._torch = torch
        self._kernels = Kernels(torch, self._run_and_note)
        self._overloads_with_formulas: list[str] = []  # found at the first start
        self._products: list[Product] = []

    def start(self, all_operators: bool) -> None:
        """Start intercepting the operators that have a FLOP formula.

        With `all_operators`, also intercept all others that may multiply matrices. Those take several milliseconds to
        find and to register, and the job may define more at any time.
        """
        overloads = self._overloads_with_formulas
        if all_operators or not overloads:
            overloads = _overloads_to_observe(self._torch)
        self._kernels.install(overloads)
        if not self._overloads_with_formulas:
            self._test_kernels()
            self._overloads_with_formulas = [name for name in overloads if name.partition(".")[0] in FORMULAS]
        if not self.on:
            self._products, self.step_product_count = [], 0
        self.on = THREAD.products_count_for_step = True
        self.observes_all_operators = all_operators

    def stop(self) -> None:
        """Stop intercepting operators, and drop the matrix products that `take` has not collected."""
        self.on, self.observes_all_operators, self._products = False, False, []
        self._kernels.remove()

    def take(self) -> list[Product] | None:
        """Return and forget the matrix products noted since the last call.

        Return None if the list is incomplete, because the observer is off or the step had too many.
        """
        products, self._products = self._products, []
        return products if self.on and self.step_product_count <= MAX_PRODUCTS else None

    def discard_since(self, time_s: float) -> None:
        """Forget the matrix products from `time_s` on, which were a loader's or an optimizer's, not the model's."""
        while self._products and self._products[-1].time_s >= time_s:
            self._products.pop()

    def _test_kernels(self) -> None:
        """Multiply two numbers, so that a torch on which the kernels fail raises here and not in the job."""
        with self._torch._C._DisableTorchDispatch():
            one = self._torch.ones(1, 1, device="cpu")
            one.mm(one)

    def _run_and_note(self, operator: str, run: Callable[[], Any], args: Sequence[Any]) -> Any:
        """Run an intercepted operator and return its result. If it is part of a step, note it as a matrix product.

        An operator without a FLOP formula is noted as uncountable, unless it ran other operators that were counted.
        """
        belongs_to_step = THREAD.products_count_for_step or runtime.in_backward(self._torch)
        is_wanted = self.on and belongs_to_step and not THREAD.in_product
        if not is_wanted or runtime.is_compiling():
            return run()
        if operator not in FORMULAS:
            count_before = self.product_count
            result = run()
            if self.product_count == count_before:  # it ran no operator that was counted
                self._note(_uncounted(operator, "whose arithmetic gputop cannot count"))
            return result
        THREAD.in_product = True  # so that the operators it calls are not counted as well
        try:
            result = run()
        finally:
            THREAD.in_product = False
        try:
            with self._torch._C.DisableTorchFunction():
                if not args[0].is_meta:  # on such tensors the job only works out shapes
                    self._note(self._count(operator, args, result))
        except Exception as error:
            if runtime.is_from_signal_handler(error):
                raise
            self._note(_uncounted(operator, "on tensors whose shapes gputop cannot read"))
        return result

    def _count(self, operator: str, args: Sequence[Any], result: Any) -> Product:
        """Return the Product for a call of an operator that has a FLOP formula."""
        torch = self._torch
        flops, kind, factors = FORMULAS[operator](args, result)
        precision = precision_name(factors[0].dtype)
        if any(factor.layout != torch.strided for factor in factors) or precision.startswith("float4"):
            return _uncounted(operator, "on sparse or packed tensors")
        autocast = precision in ("fp16", "bf16") and runtime.in_autocast(torch)
        return Product(perf_counter(), operator, flops, kind, _phase(torch), precision, autocast)

    def _note(self, product: Product) -> None:
        """Count a matrix product, and keep it in the list unless the step already has too many."""
        self.product_count += 1
        if product.kind == "attention":
            self.attention_count += 1
        self.step_product_count += 1
        if self.step_product_count <= MAX_PRODUCTS:
            self._products.append(product)


def _uncounted(operator: str, why: str) -> Product:
    """Return a Product whose FLOPs are unknown. `why` completes the sentence "the step runs <operator>, ..."."""
    return Product(perf_counter(), operator, problem=f"the step runs {operator}, {why}")


def _overloads_to_observe(torch: Any) -> list[str]:
    """List the overloads that may multiply matrices, without those that are always made of other operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    overloads = (name for name in torch._C._dispatch_get_all_op_names() if may_multiply(name.partition(".")[0]))
    return [name for name in overloads if not has_kernel(name, "CompositeImplicitAutograd")]


def _phase(torch: Any) -> Phase:
    """Return which pass the running operator belongs to. "recomputed" is forward work that checkpointing repeats."""
    if not runtime.in_backward(torch):
        return "forward"
    runs_as_forward = torch.is_grad_enabled() or runtime.in_autograd_function(torch)
    # With `create_graph`, autograd's own products also run with gradients on, and those are not recomputation.
    if runs_as_forward and not _is_called_by_autograd():
        return "recomputed"
    node = torch._C._current_autograd_node()
    return "compiled backward" if node is not None and node.name().startswith("CompiledFunction") else "backward"


def _is_called_by_autograd() -> bool:
    """Say whether the operator comes from autograd's engine itself, and not from Python code that the engine called."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is None or frame.f_globals.get("__name__") in ("torch.autograd", "torch.autograd.graph")
