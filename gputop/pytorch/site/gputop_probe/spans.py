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
_SUMMED_FIELDS = {*TIMES, "loader_restarted", "fetches", "forwards", "tokens", "samples", "batch_count"}


class CallKind(NamedTuple):
    """A kind of call of a model: which model, and the modes that decide how much work the call is."""

    model: Any
    gradients: bool
    training: bool
    needs_input_gradient: bool
    decodes: bool  # the input is one token for each sample, as in generation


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
    """The times, counts and model calls of one step, or of one pass: the work on one batch within a step.

    Defaults are on the class, so a new span is cheap.
    """

    began_s: float | None = None
    data_wait_s = epoch_wait_s = data_cpu_s = forward_s = backward_s = optimizer_s = paused_s = 0.0
    fetches = forwards = tokens = samples = batch_count = 0
    loader: Loader | None = None
    fetched_batch: Batch | None = None  # from the loader. It is measured only if the last step called no model
    main_batch: Batch | None = None  # what the pass's first forward call took
    main_model: Any = None  # the model of that call
    optimizer: Hashable = None  # a weak reference to the optimizer that ended the step
    loader_restarted = False  # a loader started or ran out, so the next fetch begins an epoch
    has_evaluation_call = False  # a forward call that was judged to be evaluation
    has_training_call = False  # a forward call with gradients that is not evaluation

    def __init__(self) -> None:
        self.calls: dict[CallKind, InputSizes] = {}  # in the order of their first calls
        self.products: list[Product] | None = []  # None if some were not observed

    def add_call(self, call: CallKind, sizes: InputSizes) -> None:
        """Note a call, adding its input sizes to those of earlier calls of the same kind."""
        earlier_sizes = self.calls.get(call)
        self.calls[call] = sizes if earlier_sizes is None else InputSizes(*map(sum, zip(earlier_sizes, sizes)))

    def add_products(self, products: list[Product] | None) -> None:
        """Add observed matrix products. None means that some were missed, after which `self.products` stays None."""
        if products is None:
            self.products = None
        elif self.products is not None:
            self.products += products

    def include(self, other: Span) -> None:
        """Add the times, counts, model calls and matrix products of `other`, which is a later part of the same step."""
        for name in _SUMMED_FIELDS.intersection(vars(other)):  # the others still have the class's default of 0
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for call, sizes in other.calls.items():
            self.add_call(call, sizes)
        self.add_products(other.products)

    def features(self) -> Features:
        """Return the input sizes that predict this step's FLOPs, keyed by (kind of call, index of the size).

        If no model call was seen, the sizes of the loader's batch are used.
        """
        loader_inputs: dict[Any, InputSizes] = {None: InputSizes.of(self.fetched_batch)}
        inputs = self.calls or loader_inputs
        return {(call, index): size for call, sizes in inputs.items() for index, size in enumerate(sizes)}

    def modules(self) -> set[Hashable]:
        """Return the models that were called in this step. If no call was seen, its optimizer stands for its model."""
        return {call.model for call in self.calls} or set(self.models(training=True))

    def models(self, training: bool) -> list[Hashable]:
        """List the models that this step trains or, if `training` is false, all that it calls, in calling order.

        If no call was seen, the optimizer stands for its model.
        """
        calls = [call for call in self.calls if call.gradients or not training]
        if training:  # a teacher may run with gradients on, but it is in `eval()` mode
            calls = [call for call in calls if call.training] or calls
        if calls:
            return [call.model for call in calls]
        return [self.optimizer] if self.optimizer else []
