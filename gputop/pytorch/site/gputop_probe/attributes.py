"""Reads the job's objects without running their code: no property, `__getattr__` or overridden method."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def instance_dict(value: Any) -> dict[str, Any]:
    """Return the object's `__dict__`, or an empty dict if it has none."""
    try:
        state: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return state


def is_instance(value: Any, cls: Any) -> bool:
    """Work like `isinstance`, but without reading the object's `__class__`, which may be a property."""
    return issubclass(type(value), cls)


def children(module: Any) -> dict[str, Any]:
    """Return the module's direct submodules by name."""
    return {name: child for name, child in instance_dict(module).get("_modules", {}).items() if child is not None}


def is_training(module: Any) -> bool:
    """Say whether the module is in training mode. A compiled or scripted module is asked through what it wraps."""
    state = instance_dict(module)
    if "dynamo_ctx" in state:  # torch.compile's wrapper
        return is_training(children(module).get("_orig_mod"))
    if "_c" in state and "training" not in state:  # a TorchScript module, whose `_c` is the C++ object
        return bool(getattr(state["_c"], "training", False))
    return state.get("training") is True


def submodules(module: Any) -> Iterator[Any]:
    """Yield the module and all that it contains, each once."""
    visited_ids, to_visit = {id(module)}, [module]
    while to_visit:
        submodule = to_visit.pop()
        yield submodule
        for child in children(submodule).values():
            if id(child) not in visited_ids:
                visited_ids.add(id(child))
                to_visit.append(child)


def own_parameters(module: Any) -> dict[str, Any]:
    """Return the module's own parameters, without a lazy module's, which have no shape yet."""
    parameters = instance_dict(module).get("_parameters", {}).items()
    return {name: weight for name, weight in parameters if weight is not None and not is_lazy(weight)}


def all_parameters(module: Any) -> dict[int, Any]:
    """Return the parameters of the module and all that it contains, by their `id`."""
    return {id(weight): weight for submodule in submodules(module) for weight in own_parameters(submodule).values()}


def is_lazy(tensor: Any) -> bool:
    """Say whether the tensor is a lazy module's parameter or buffer that has not been initialized yet."""
    return type(tensor).__name__.startswith("Uninitialized")
