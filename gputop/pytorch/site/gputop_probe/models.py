"""The modules that a job calls from outside any other, and what they and their optimizers hold."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from .batches import main_tensor

PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
QUANTIZED = {"Params4bit": "int4", "Int8Params": "int8"}  # bitsandbytes' parameters
LOOKUPS = ("Embedding", "EmbeddingBag")  # their weights are in no product


class Model:
    """Keeps neither the module nor a tensor alive."""

    def __init__(self, module: Any, owner: Any, forget: Any) -> None:
        self.module = weakref.ref(module, forget)
        self.owner = weakref.ref(owner)
        self.sequence_first = False
        weights = [weight for weight in module.parameters() if not _is_lazy(weight)]
        self.convolves = sum(weight.numel() * (1 if weight.ndim > 2 else -1) for weight in weights) > 0
        self.routine: dict[Any, Any] = {}  # its calls since the last survey, by their input
        self.opaque = False  # its layers are not called one by one
        self.looked_at: dict[bool, Any] = {}  # when, for calls with gradients and without
        # For calls with gradients and without: weights in products, by their precision and whether autocast chose it.
        self.products: dict[bool, Counter[tuple[str, bool]]] = {}


def has_weights(module: Any) -> bool:
    if "_modules" not in vars(module) or not (len(module._parameters) or len(module._modules)):
        return False
    parts = list(module.modules())
    if any("compile_subgraph_reason" in vars(part) for part in parts):  # a piece that torch.compile has cut out
        return False
    return any(len(part._parameters) or "_packed_params" in part._modules for part in parts)


def is_redirected(module: Any) -> bool:
    """Under DDP, Lightning sends `training_step` through `forward`. The model is what that step calls."""
    inner = module._modules["module"] if type(module).__name__ == "DistributedDataParallel" else module
    return getattr(vars(inner).get("forward"), "__name__", None) == "wrapped_forward"


def subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


@functools.lru_cache(maxsize=256)
def _is_method(code: CodeType, base: type) -> bool:
    methods = (vars(kind).get(code.co_name) for kind in subclasses(base))
    return any(
        getattr(inspect.unwrap(found), "__code__", None) is code for found in methods if inspect.isfunction(found)
    )


def owner_of(module: Any, frame: FrameType | None, base: Any) -> Any:
    """The module whose method made the call, such as `training_step` or a `forward` that was called by name."""
    # Reading a frame's variables keeps them alive until it returns, so only those of a module's methods are read.
    while frame is not None and _is_method(frame.f_code, base):
        caller = frame.f_locals.get("self")
        if isinstance(caller, base) and any(part is module for part in caller.modules()):
            module = caller
        frame = frame.f_back
    return module


def precision_name(dtype: Any) -> str:
    name = str(dtype).rpartition(".")[2]
    return "fp8" if name.startswith("float8") else PRECISIONS.get(name, name)


def autocast_dtype(torch: Any, device: str) -> Any:
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


class Look:
    """One call, watched layer by layer: autocast is often turned on inside the model."""

    def __init__(self, torch: Any, module: Any, inputs: Any) -> None:
        self.torch = torch
        self.products: Counter[tuple[str, bool]] = Counter()
        self.sequence_first: bool | None = None
        found = main_tensor(inputs, torch.Tensor)
        self._shape = None if found is None else found.shape[:2]
        self.layer(module, inputs)

    def layer(self, module: Any, inputs: Any) -> None:
        self._weigh(module, self.products)
        batch_first = vars(module).get("batch_first")
        if batch_first is not None and self.sequence_first is None:
            found = main_tensor(inputs, self.torch.Tensor)
            if found is not None and found.ndim == 3:
                same = found.shape[:2] == self._shape and found.shape[0] != found.shape[1]
                self.sequence_first = same and not batch_first

    def from_outside(self, module: Any) -> Counter[tuple[str, bool]]:
        """For a model whose layers are not called one by one: it is compiled, or fused."""
        products: Counter[tuple[str, bool]] = Counter()
        for part in module.modules():
            self._weigh(part, products)
        return products

    def _weigh(self, module: Any, products: Counter[tuple[str, bool]]) -> None:
        if "_packed_params" in module._modules:
            products["int8", False] += getattr(module, "in_features", 1) * getattr(module, "out_features", 1)
        if type(module).__name__ in LOOKUPS:
            return
        weights = [weight for _, weight in module._parameters.items()] or [vars(module).get("weight")]  # FSDP's
        for weight in weights:
            if isinstance(weight, self.torch.Tensor) and not _is_lazy(weight) and weight.ndim > 1:
                cast = None if weight.dtype == self.torch.float64 else autocast_dtype(self.torch, weight.device.type)
                name = QUANTIZED.get(type(weight).__name__) or precision_name(cast or weight.dtype)
                products[name, cast is not None] += weight.numel()


def _is_lazy(tensor: Any) -> bool:
    return type(tensor).__name__.startswith("Uninitialized")


def _bytes(tensors: Iterable[Any]) -> int:
    """In this process: of a sharded tensor, its shard."""
    parts = (tensor._values() if tensor.is_sparse else getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    return sum(part.numel() * part.element_size() for part in parts)


def weigh(torch: Any, modules: Iterable[Any], optimizers: list[Any]) -> tuple[dict[str, Any], Any]:
    """Facts on the weights, and the device that holds most of them. Tied weights count once."""
    found = {id(weight): weight for module in modules for weight in module.parameters()}
    stepped = {id(w): w for optimizer in optimizers for group in optimizer.param_groups for w in group["params"]}
    # An optimizer that has none of the model's weights has full-precision copies of them.
    if not found or found.keys() & stepped.keys():
        found.update(stepped)
    weights = [weight for weight in found.values() if not _is_lazy(weight)]
    if not weights:
        return {}, None
    dtypes: Counter[Any] = Counter()
    devices: Counter[Any] = Counter()
    for weight in weights:
        dtypes[weight.dtype] += weight.numel()
        devices[weight.device] += weight.numel()
    facts = {"parameter_dtype": precision_name(dtypes.most_common(1)[0][0]), "parameter_bytes": _bytes(weights)}
    # These hide how many weights they stand for.
    if not any(type(w).__name__ in ("FlatParameter", "Params4bit") or hasattr(w, "_fsdp_flattened") for w in weights):
        facts["parameters"] = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
        facts["trainable_parameters"] = sum(getattr(w, "ds_numel", w.numel()) for w in weights if w.requires_grad)
    gradients = [weight.grad for weight in weights if weight.is_leaf and weight.grad is not None]
    if gradients:
        facts["gradient_bytes"] = _bytes(gradients)
    if optimizers:
        states = [state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict)]
        held = {id(value): value for state in states for value in state.values() if isinstance(value, torch.Tensor)}
        facts["optimizer_bytes"] = _bytes(held.values())
        facts["optimizer"] = "+".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers))
    return facts, devices.most_common(1)[0][0]
