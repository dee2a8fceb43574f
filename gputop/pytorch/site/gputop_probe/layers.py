"""Watches one call of a model layer by layer, for its precision and for arithmetic that the operators do not show."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

from . import runtime
from .attributes import children, instance_dict, is_instance, own_parameters, submodules
from .batches import main_tensor
from .models import QUANTIZED, precision_name
from .products import ProductObserver

# The weights of these layers are looked up or multiplied element by element.
NO_PRODUCT_CLASSES = re.compile(r"Embed|Norm|Pos(ition|Enc|Emb)")
WEIGHT_NAMES = re.compile(r"weight|kernel|^w\d*$", re.IGNORECASE)
# A layer that has a child of such a name computes attention.
QUERY_PROJECTION_NAMES = re.compile(r"\w*qkv\w*|(w|w_|to_)?q(_proj|_lin)?|query(_key_value)?|c_attn", re.IGNORECASE)


class LayerEntry(NamedTuple):
    """How many layers had been entered, and how many matrix products had run, at the moment a layer was entered."""

    layers: int
    products: int
    attention_products: int


class LayerInspection:
    """An inspection of one call of a model, which is told as each layer is entered and left."""

    def __init__(self, torch: Any, observer: ProductObserver, module: Any, inputs: Any) -> None:
        """Begin to inspect a call of the model `module`, which counts as the first layer entered."""
        self.sequence_first: bool | None = None
        self.problem: str | None = None  # why the operators do not show all of the model's arithmetic
        self._torch, self._observer, self._layers_entered = torch, observer, 0
        self._began_observed = observer.on
        # The weights of the layers that were seen, by their precision and whether autocast chose it.
        self._seen_weights: Counter[tuple[str, bool]] = Counter()
        tensor = main_tensor(inputs, torch.Tensor)
        self._input_shape = None if tensor is None else torch.Tensor.size(tensor)[:2]
        self.model_entry = self.enter(module, inputs)

    def enter(self, module: Any, inputs: Any) -> LayerEntry:
        """Note that a layer is entered, and return the counts of layers and matrix products so far, to pass to `leave`.

        The first layer with a `batch_first` setting, such as an LSTM, shows whether the model's input is (sequence,
        batch, ...) and not (batch, sequence, ...).
        """
        batch_first = instance_dict(module).get("batch_first")
        if batch_first is not None and self.sequence_first is None:
            tensor = main_tensor(inputs, self._torch.Tensor)
            shape: Any = () if tensor is None else self._torch.Tensor.size(tensor)
            if len(shape) == 3:
                # That holds only if the layer gets the model input's first two sizes, and these can be told apart.
                shows_input_layout = shape[:2] == self._input_shape and shape[0] != shape[1]
                self.sequence_first = shows_input_layout and not batch_first
        self._layers_entered += 1
        return LayerEntry(self._layers_entered, self._observer.product_count, self._observer.attention_count)

    def leave(self, module: Any, entry: LayerEntry, output: Any) -> None:
        """Note that a layer has returned: count its weights by precision, and check that its matrix products were seen.

        `entry` holds the counts from when it was entered. If it called no other layer, its output's dtype shows the
        precision that it computed in, whatever its weights are stored in.
        """
        tensor = main_tensor(output, self._torch.Tensor)
        is_leaf_output = tensor is not None and tensor.is_floating_point() and entry.layers == self._layers_entered
        self._count_weights(module, tensor.dtype if is_leaf_output else None, self._seen_weights)
        if self._began_observed and self._observer.on and not self.problem:
            self.problem = self._unseen_arithmetic(module, entry)

    def precisions(self, model: Any) -> Counter[tuple[str, bool]]:
        """Return the number of weight elements by (precision, whether autocast chose it), or nothing if unknown.

        The layers that were seen to run are used if they hold at least half of the weights. Otherwise the result may
        come from how all the model's layers store their weights.
        """
        all_weights: Counter[tuple[str, bool]] = Counter()
        for layer in submodules(model):
            self._count_weights(layer, None, all_weights)
        if 2 * sum(self._seen_weights.values()) >= sum(all_weights.values()):
            return self._seen_weights
        if not runtime.has_compiled():  # the other layers are fused, scripted or unused
            return self._seen_weights or all_weights
        # Compiled code may cast fp32 weights to anything, so with those the precision is unknown.
        return Counter() if ("fp32", False) in all_weights else all_weights

    def _count_weights(self, module: Any, dtype: Any, weights: Counter[tuple[str, bool]]) -> None:
        """Add the layer's own matrix elements to `weights`, by precision and by whether autocast chose it.

        The precision is the quantized type, or else autocast's, or else the output's `dtype`, or else the weight's own.
        """
        if "_packed_params" in children(module):  # a layer quantized by torch.ao
            state = instance_dict(module)
            weights["int8", False] += state.get("in_features", 1) * state.get("out_features", 1)
        for weight in self._matrices(module).values():
            cast = None if weight.dtype == self._torch.float64 else runtime.autocast_dtype(self._torch, weight.device)
            name = QUANTIZED.get(type(weight).__name__) or precision_name(cast or dtype or weight.dtype)
            weights[name, cast is not None] += weight.numel()

    def _matrices(self, module: Any) -> dict[str, Any]:
        """Return the layer's own weights that belong in a matrix product. FSDP 1 keeps them as plain attributes."""
        weights = own_parameters(module) or {"weight": instance_dict(module).get("weight")}
        matrices = {
            name: weight
            for name, weight in weights.items()
            if is_instance(weight, self._torch.Tensor) and weight.ndim > 1
        }
        if matrices and any(NO_PRODUCT_CLASSES.search(cls.__name__) for cls in type(module).__mro__):
            return {}
        return matrices

    def _unseen_arithmetic(self, module: Any, entry: LayerEntry) -> str | None:
        """Return a reason if the layer did work in a kernel whose FLOPs cannot be counted, or else None.

        It did if it has weight matrices but ran no matrix product, or has a query projection but ran no attention.
        `entry` holds the counts from when it was entered.
        """
        products = self._observer.product_count - entry.products
        attention_products = self._observer.attention_count - entry.attention_products
        # A compiled module has children but calls none of them, so their weights are checked as its own.
        called_no_layer = entry.layers == self._layers_entered
        is_compiled = called_no_layer and bool(children(module)) and runtime.has_compiled()
        layers = list(submodules(module)) if is_compiled else [module]
        name = type(module).__name__
        has_weights = any(_must_be_multiplied(*named) for layer in layers for named in self._matrices(layer).items())
        weight_products = products - attention_products if is_compiled else products
        if has_weights and not weight_products:
            return f"{name} multiplies its weights in a kernel that gputop cannot see"
        has_attention = any(QUERY_PROJECTION_NAMES.fullmatch(child) for layer in layers for child in children(layer))
        if has_attention and products and not attention_products:
            return f"{name} computes attention in a kernel that gputop cannot see"
        return None


def _must_be_multiplied(name: str, weight: Any) -> bool:
    """Say whether a parameter is a weight matrix, as opposed to a position table or a per-channel scale."""
    return bool(WEIGHT_NAMES.search(name)) and sum(size > 1 for size in weight.shape) > 1
