"""The modules that a job calls from outside any other, and what they and their optimizers hold."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from .attributes import all_parameters, children, instance_dict, is_instance, is_lazy, submodules

PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
QUANTIZED = {"Params4bit": "int4", "Int8Params": "int8"}  # bitsandbytes' parameters


class Model:
    """What is known about one module that the job calls directly. It keeps neither the module nor a tensor alive."""

    def __init__(self, module: Any, owner: Any, on_freed: Any) -> None:
        """`owner` is the module whose weights are reported (see `owner_of`).

        `on_freed` is called when `module` dies.
        """
        self.module = weakref.ref(module, on_freed)
        self.owner = weakref.ref(owner)
        self.sequence_first = False
        weights = all_parameters(module).values()
        filter_elements = sum(weight.numel() for weight in weights if weight.ndim > 2)
        # Whether convolution filters are more than half of the weights.
        self.convolves = 2 * filter_elements > sum(weight.numel() for weight in weights)
        self.cached_calls: dict[Any, Any] = {}  # descriptions of recent calls, by their modes and input shape
        # The next three are keyed by whether the call computes gradients.
        # Why the call's FLOPs cannot be counted, if they cannot.
        self.problems: dict[bool, str] = {}
        self.inspected_at: dict[bool, Any] = {}  # when such a call was last watched layer by layer
        # The number of weight elements in matrix products, by their precision and whether autocast chose it.
        self.precisions: dict[bool, Counter[tuple[str, bool]]] = {}


def has_weights(module: Any) -> bool:
    """Say whether the module or any submodule has weights. A subgraph made by torch.compile does not count."""
    layers = list(submodules(module))
    if any("compile_subgraph_reason" in instance_dict(layer) for layer in layers):
        return False
    return any(
        len(instance_dict(layer).get("_parameters", ())) or "_packed_params" in children(layer) for layer in layers
    )


def has_compiled_part(module: Any) -> bool:
    """Say whether the module or any submodule was passed to torch.compile, or had `compile()` called."""
    return any(
        type(layer).__name__ == "OptimizedModule" or instance_dict(layer).get("_compiled_call_impl") is not None
        for layer in submodules(module)
    )


def is_lightning_wrapper(module: Any) -> bool:
    """Say whether Lightning has replaced the module's `forward`, as it does under DDP to run `training_step`.

    Such a call is ignored, because the model is what that step calls.
    """
    inner = children(module)["module"] if type(module).__name__ == "DistributedDataParallel" else module
    return getattr(instance_dict(inner).get("forward"), "__name__", None) == "wrapped_forward"


def subclasses(cls: Any) -> Iterator[Any]:
    """Yield the direct and indirect subclasses of a class."""
    for subclass in cls.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


@functools.lru_cache(maxsize=256)
def _is_method(code: CodeType, base: type) -> bool:
    """Say whether the code belongs to a method of some subclass of `base`."""
    methods = (vars(cls).get(code.co_name) for cls in subclasses(base))
    return any(
        getattr(inspect.unwrap(method), "__code__", None) is code for method in methods if inspect.isfunction(method)
    )


def owner_of(module: Any, frame: FrameType | None, module_class: Any) -> Any:
    """Return the outermost module that contains `module` and called it from a method, or else `module` itself.

    This finds the whole model when the job runs its `training_step`, or calls `forward` by name.
    """
    # Reading a frame's variables keeps them alive until it returns, so only those of a module's methods are read.
    while frame is not None and _is_method(frame.f_code, module_class):
        caller = frame.f_locals.get("self")
        if is_instance(caller, module_class) and any(layer is module for layer in submodules(caller)):
            module = caller
        frame = frame.f_back
    return module


def precision_name(dtype: Any) -> str:
    """Return gputop's name for a torch dtype, such as "bf16" for torch.bfloat16."""
    name = str(dtype).rpartition(".")[2]
    return "fp8" if name.startswith("float8") else PRECISIONS.get(name, name)


def _bytes(tensors: list[Any]) -> int:
    """Return the bytes that the tensors take in this process. A DeepSpeed or DTensor tensor counts its local shard."""
    shards = (instance_dict(tensor).get("ds_tensor", instance_dict(tensor).get("_local_tensor")) for tensor in tensors)
    local_tensors = (tensor if shard is None else shard for tensor, shard in zip(tensors, shards))
    dense = (local._values() if local.is_sparse else local for local in local_tensors)
    return sum(local.numel() * local.element_size() for local in dense)


def _elements(weight: Any) -> int:
    """Return the size of the whole weight. Between uses, DeepSpeed's stage 3 leaves an empty tensor in its place."""
    return int(instance_dict(weight).get("ds_numel", weight.numel()))


def _hides_its_size(weight: Any) -> bool:
    """Say whether the weight is flattened by FSDP or packed in 4 bits, so that `numel` is not its parameter count."""
    return type(weight).__name__ in ("FlatParameter", "Params4bit") or "_fsdp_flattened" in instance_dict(weight)


def describe_weights(torch: Any, modules: Iterable[Any], optimizers: list[Any]) -> tuple[dict[str, Any], Any]:
    """Return facts on the weights and optimizers, and the device that holds most weights. Tied weights count once."""
    of_modules = {key: weight for module in modules for key, weight in all_parameters(module).items()}
    of_optimizers = _optimized_parameters(optimizers)
    # An optimizer that has none of the model's weights has full-precision copies of them.
    has_master_copies = bool(of_modules) and not of_modules.keys() & of_optimizers.keys()
    weights = list((of_modules if has_master_copies else {**of_modules, **of_optimizers}).values())
    if not weights:
        return {}, None
    facts = _weight_facts(weights)
    if optimizers:
        facts["optimizer_bytes"] = _bytes(_optimizer_tensors(torch, optimizers, has_master_copies))
        facts["optimizer"] = "+".join(dict.fromkeys(type(optimizer).__name__ for optimizer in optimizers))
    return facts, _commonest(weights, "device")


def _optimized_parameters(optimizers: list[Any]) -> dict[int, Any]:
    """Return the parameters that the optimizers update, by their `id`."""
    groups = (group for optimizer in optimizers for group in instance_dict(optimizer).get("param_groups", ()))
    return {id(weight): weight for group in groups for weight in group["params"] if not is_lazy(weight)}


def _commonest(weights: list[Any], attribute: str) -> Any:
    """Return the value of a tensor attribute, such as `dtype`, that the most elements of the weights have."""
    elements: Counter[Any] = Counter()
    for weight in weights:
        elements[getattr(weight, attribute)] += _elements(weight)
    return elements.most_common(1)[0][0]


def _weight_facts(weights: list[Any]) -> dict[str, Any]:
    """Return the type, number and bytes of the weights, and the bytes of their gradients, where these are known."""
    facts: dict[str, Any] = {"parameter_dtype": precision_name(_commonest(weights, "dtype"))}
    facts["parameter_bytes"] = _bytes(weights) or None  # 0 means that they are kept somewhere else
    parameters = sum(map(_elements, weights))
    if parameters and not any(map(_hides_its_size, weights)):
        facts["parameters"] = parameters
        facts["trainable_parameters"] = sum(_elements(weight) for weight in weights if weight.requires_grad)
    gradient_bytes = _bytes([weight.grad for weight in weights if weight.is_leaf and weight.grad is not None])
    if gradient_bytes:
        facts["gradient_bytes"] = gradient_bytes
    return facts


def _optimizer_tensors(torch: Any, optimizers: list[Any], with_weights: bool) -> list[Any]:
    """List the tensors in the optimizers' state, each once. `with_weights` adds the weights that they update."""
    tensors = {}
    for optimizer in optimizers:
        for weight, state in list(instance_dict(optimizer).get("state", {}).items()):
            values = list(state.values()) if is_instance(state, dict) else []
            if with_weights:
                values.append(weight)
            tensors.update({id(value): value for value in values if is_instance(value, torch.Tensor)})
    return list(tensors.values())
