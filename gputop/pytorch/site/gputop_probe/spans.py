"""What happened in a pass or in a step: its times, its calls of models and their products."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from .batches import Batch
from .flops import Features
from .products import Product
from .totals import Loader

TIMES = ("data_wait_s", "epoch_wait_s", "data_cpu_s", "forward_s", "backward_s", "optimizer_s", "paused_s")
_SUMMED_FIELDS = {*TIMES, "restarted", "fetches", "forwards", "tokens", "samples", "batch_count"}


class CallKind(NamedTuple):
    """A kind of call of a model: which model, and the modes that decide how much work the call is."""

    model: Any
    gradients: bool
    training: bool
    needs_input_gradient: bool
    decodes: bool  # one token for each sample


class InputSizes(NamedTuple):
    """What a call's FLOPs are expected to be a linear function of."""

    elements: int  # for layers that treat each token or pixel alike
    samples: int  # for a classifier's head
    pairs: int  # of the elements within each sample, for attention

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, batch: Batch | None) -> InputSizes:
        """Return the sizes of a batch. Without one, each is 1, so that the sizes count calls."""
        if batch is None or not batch.size:
            return cls(1, 1, 1)
        return cls(batch.elements, batch.size, batch.elements**2 // batch.size)


class Span:
    """The times, counts and calls of one pass or one step. Defaults are on the class, so a new span is cheap."""

    began_s: float | None = None
    data_wait_s = epoch_wait_s = data_cpu_s = forward_s = backward_s = optimizer_s = paused_s = 0.0
    fetches = forwards = tokens = samples = batch_count = 0
    loader: Loader | None = None
    loaded: Batch | None = None  # the loader's batch, where it was looked into
    main_batch: Batch | None = None  # what the pass's first forward call took
    main_model: Any = None  # the model of that call
    optimizer: Hashable = None  # a weak reference to the optimizer that ended the step
    restarted = False  # a loader started or ran out, so the next fetch begins an epoch
    evaluated = False  # it has a forward call that was judged to be evaluation
    learns = False  # it has a forward call with gradients that is not evaluation

    def __init__(self) -> None:
        self.calls: dict[CallKind, InputSizes] = {}  # in the order of their first calls
        self.products: list[Product] | None = []  # None if some were not observed

    def add_call(self, call: CallKind, sizes: InputSizes) -> None:
        """Note a call, adding its input sizes to those of earlier calls of the same kind."""
        earlier_sizes = self.calls.get(call)
        self.calls[call] = sizes if earlier_sizes is None else InputSizes(*map(sum, zip(earlier_sizes, sizes)))

    def add_products(self, products: list[Product] | None) -> None:
        """Add observed products. None means that some were not observed, which makes the whole span's unknown."""
        if products is None:
            self.products = None
        elif self.products is not None:
            self.products += products

    def include(self, other: Span) -> None:
        """Add a later pass of the same step."""
        for name in _SUMMED_FIELDS.intersection(vars(other)):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for call, sizes in other.calls.items():
            self.add_call(call, sizes)
        self.add_products(other.products)

    def features(self) -> Features:
        """Return the input sizes from which FLOPs are predicted.

        If no model call was seen, they are the loader's batch's.
        """
        loader_inputs: dict[Any, InputSizes] = {None: InputSizes.of(self.loaded)}
        inputs = self.calls or loader_inputs
        return {(call, index): size for call, sizes in inputs.items() for index, size in enumerate(sizes)}

    def modules(self) -> set[Hashable]:
        """Return the models that the span calls, or its optimizer if no call was seen."""
        return {call.model for call in self.calls} or set(self.models(training=True))

    def models(self, training: bool) -> list[Hashable]:
        """List the models that the span trains, or with `training` false infers with, in the order of their calls.

        If no call was seen, the optimizer stands for its model.
        """
        calls = [call for call in self.calls if call.gradients or not training]
        if training:  # a teacher may run with gradients on, but it is in `eval()` mode
            calls = [call for call in calls if call.training] or calls
        if calls:
            return [call.model for call in calls]
        return [self.optimizer] if self.optimizer else []
