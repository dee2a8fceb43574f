"""Copy a model onto other tensors, so that tracing the copy leaves the original as it was."""

import copy
import enum
import functools
import os
import random
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

MAX_DEPTH = 3  # of other objects within one another: a module may refer to its whole trainer
MAX_ITEMS = 1024  # a longer container is a vocabulary or a data set, and its items are shared
# Modules that only wrap a model, and the name of the child that is the model.
WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}
_IMMUTABLE_TYPES = (type(None), bool, int, float, str, bytes)
_STANDARD_LIBRARY_PATHS = (os.path.dirname(os.__file__), "<frozen")


def _is_users_function(function: Any) -> bool:
    """Say whether this is a Python function from the user's code, not from a library or from the tracer."""
    if not isinstance(function, FunctionType):
        return False
    path = function.__code__.co_filename
    is_installed = "-packages" in path  # site-packages or dist-packages
    return not is_installed and not path.startswith((*_STANDARD_LIBRARY_PATHS, os.path.dirname(__file__)))


def _names_used(code: CodeType) -> set[str]:
    """Return the global and attribute names that the code uses, including the functions nested in it."""
    return set(code.co_names).union(*(_names_used(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _calls_original_module(name: str, value: Any) -> bool:
    """Say whether a module's attribute is a compiled call or a patched `forward`, which would bypass a copy."""
    return name == "_compiled_call_impl" or (name == "forward" and not isinstance(value, MethodType))


class Copier:
    """Makes deep copies with each tensor replaced.

    Unlike `deepcopy`, it runs none of the user's code, and shares what it cannot copy.
    """

    def __init__(self, replace_tensor: Callable[[Any], Any]) -> None:
        self._replace_tensor = replace_tensor
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[Any] = []  # kept alive, so that their ids are not reused

    def __call__(self, value: Any, depth: int = 0) -> Any:
        """Return the copy of a value, making it only once. `depth` counts the plain objects that it is nested in."""
        if type(value) in _IMMUTABLE_TYPES:
            return value
        if id(value) not in self._copies:
            self._remember(value, self._copy(value, depth))
        return self._copies[id(value)]

    def _remember(self, value: Any, duplicate: Any) -> Any:
        """Record and return a copy. Doing so before its contents are copied lets them refer back to it."""
        self._copies[id(value)] = duplicate
        self._originals.append(value)
        return duplicate

    def _copy(self, value: Any, depth: int) -> Any:
        """Return a new copy of a value according to its type, or the original if it cannot or need not be copied."""
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            return self._replace_tensor(value)
        if issubclass(cls, torch.nn.Module):
            return self._copy_module(value)
        if issubclass(cls, tuple):
            return self._copy_tuple(value, depth)
        if issubclass(cls, (dict, list, set, deque)):
            return self._copy_container(value, depth)
        if issubclass(cls, random.Random) or (cls.__module__ or "").startswith("numpy.random"):
            return copy.deepcopy(value)
        if cls is weakref.ref and isinstance(value(), torch.Tensor):
            return weakref.ref(self(value()))
        if cls in (MethodType, functools.partial, FunctionType):
            return self._copy_callable(value, depth)
        return self._copy_object(value, depth) if depth < MAX_DEPTH else value

    def _copy_callable(self, value: Any, depth: int) -> Any:
        """Copy a bound method or a partial with what it is bound to, or a function if it is the user's."""
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__, depth), self(value.__self__, depth))
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func, depth), *self(value.args, depth), **self(value.keywords, depth))
        return self._copy_function(value) if _is_users_function(value) else value

    def _copy_tuple(self, value: Any, depth: int) -> Any:
        """Copy a tuple or named tuple. The original is returned if it is too long, or if no item needed a copy."""
        cls = type(value)
        items = [self(item, depth) for item in value[:MAX_ITEMS]]
        if len(value) > MAX_ITEMS or all(item is original for item, original in zip(items, value)):
            return value
        return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)

    def _copy_container(self, value: Any, depth: int) -> Any:
        """Copy a dict, list, set or deque, and its items unless it is a set or is too long.

        A subclass of dict is filled through its base class, so that none of its own methods run. Other subclasses are
        returned uncopied.
        """
        cls: Any = type(value)
        if cls in (dict, list, set, deque, OrderedDict, defaultdict):
            duplicate = self._remember(value, value.copy())
            base = cls
        elif issubclass(cls, dict):  # one with attributes, such as a model's output
            base = OrderedDict if issubclass(cls, OrderedDict) else dict
            duplicate = self._remember(value, base.__new__(cls))
            if hasattr(value, "__dict__") and vars(value) is not value:
                vars(duplicate).update(self(vars(value), depth))
            for key, item in base.items(value):
                base.__setitem__(duplicate, key, item)
        else:
            return value
        if len(value) <= MAX_ITEMS and cls is not set:
            for key, item in list(base.items(duplicate) if isinstance(duplicate, dict) else enumerate(duplicate)):
                base.__setitem__(duplicate, key, self(item, depth))
        return duplicate

    def _copy_object(self, value: Any, depth: int) -> Any:
        """Copy an ordinary object through its `__dict__`. Return the original if that would not be safe."""
        cls = type(value)
        is_singleton = issubclass(cls, (type, ModuleType, enum.Enum))
        if is_singleton or hasattr(cls, "__del__") or getattr(cls, "__slots__", False):
            return value
        try:
            state = object.__getattribute__(value, "__dict__")
            duplicate = SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
        except (AttributeError, TypeError):  # it is written in C
            return value
        if not state:  # a sentinel object, which is compared by identity
            return value
        self._remember(value, duplicate)
        object.__getattribute__(duplicate, "__dict__").update(self(state, depth + 1))
        return duplicate

    def _copy_module(self, module: Any) -> Any:
        """Copy a torch module without its hooks, and without any wrapper for compiling or data parallelism."""
        cls = type(module)
        if cls.__name__ in WRAPPERS:
            return self(module._modules[WRAPPERS[cls.__name__]])
        if isinstance(module, torch.jit.ScriptModule) or hasattr(cls, "__del__"):
            raise TypeError("its state cannot be copied")
        duplicate = self._remember(module, object.__new__(cls))
        state = vars(duplicate)
        for name, value in list(vars(module).items()):
            if name.endswith("_hooks") and isinstance(value, dict):
                state[name] = OrderedDict()
            elif name in ("_modules", "_parameters", "_buffers"):
                state[name] = {key: self(item) for key, item in value.items()}
            elif not _calls_original_module(name, value):
                state[name] = self(value, depth=1)
        self._copy_method(duplicate, "forward")
        return duplicate

    def _copy_method(self, duplicate: Any, name: str) -> None:
        """Bind to a copied module its own copy of a method that the user wrote, and of the methods that this one uses.

        The copies have their own globals and closures, so running them changes none of the user's state.
        """
        method = next((vars(cls)[name] for cls in type(duplicate).__mro__ if name in vars(cls)), None)
        if name in vars(duplicate) or name.startswith("__"):
            return
        if method is not None and _is_users_function(method):
            vars(duplicate)[name] = MethodType(self(method), duplicate)
            for used_name in _names_used(method.__code__):
                self._copy_method(duplicate, used_name)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Copy a function with its own globals and closure, so that calling it changes none of the user's state."""
        original_globals = function.__globals__
        if id(original_globals) not in self._copies:
            self._remember(original_globals, dict(original_globals))
        scope, cells = self._copies[id(original_globals)], function.__closure__ or ()
        uncopied_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in uncopied_cells:
            self._remember(cell, CellType())
        closure = tuple(self._copies[id(cell)] for cell in cells)
        duplicate = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
        duplicate.__kwdefaults__ = function.__kwdefaults__
        vars(duplicate).update(vars(function))
        self._remember(function, duplicate)
        for cell in uncopied_cells:
            if cell != CellType():  # it is not empty
                self._copies[id(cell)].cell_contents = self(cell.cell_contents, depth=1)
        for name in _names_used(function.__code__) & original_globals.keys():
            scope[name] = self(original_globals[name], depth=1)
        return duplicate
