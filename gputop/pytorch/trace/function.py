"""The module that a user's function returns, built without memory for its weights."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.prepare import autocasts, compute_dtype
from gputop.pytorch.trace.subject import Outcome, Subject, needs_loss, summed, token_loss
from gputop.pytorch.trace.traced import Source, UntraceableError

IMAGE_SIDE = 224  # ImageNet's
ASK_FOR_INPUT = "Return (module, example_input) from the function."


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _NoDevices(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Tensors stay where they are when a model moves them to its GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        args, kwargs = list(map(_on_cpu, args)), {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        if function is torch.Tensor.to and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs)


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    """Only parameters lose their data, so whatever else a constructor computes still works."""

    def emptied(module: Any, name: str, parameter: Any) -> Any:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        return None

    with nn.modules.module.register_module_parameter_registration_hook(emptied), _NoDevices():
        yield


def _returned(text: str) -> Any:
    name, path = text.rpartition(":")[2], Path(text.rpartition(":")[0]).resolve()
    spec = importlib.util.spec_from_file_location("gputop_traced_file", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UntraceableError(f"There is no Python file {path}.")
    sys.modules[spec.name] = file = importlib.util.module_from_spec(spec)
    sys.argv[:] = [str(path)]
    sys.path[:0] = [str(path.parent), str(Path.cwd())]  # for its neighbours and its project
    with _weightless():
        spec.loader.exec_module(file)
        if not callable(function := getattr(file, name, None)):
            raise UntraceableError(f"{path.name} has no function {name}.")
        return function if isinstance(function, nn.Module) else function()


def _first_layer(module: Any) -> Any:
    return next(part for part in module.modules() if list(part.parameters(recurse=False)))


def _sample(module: Any, source: Source) -> tuple[tuple[int | None, ...], Any]:
    """The shape of one, with None for the recipe's length, and its dtype."""
    first = _first_layer(module)
    dtype = torch.long if isinstance(first, nn.Embedding) and len(source.input_shape or ()) < 2 else torch.float32
    if source.input_dtype and not isinstance(dtype := getattr(torch, source.input_dtype, None), torch.dtype):
        raise UntraceableError(f"torch has no dtype {source.input_dtype}.")
    if source.input_shape:
        return tuple(source.input_shape), dtype
    if not isinstance(first, nn.Embedding | nn.Linear | nn.MultiheadAttention | nn.RNNBase):
        first = next((part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Embedding)), first)
    match first:
        case nn.Embedding():
            return (None,), torch.long
        case nn.Conv2d():
            return (first.in_channels, IMAGE_SIDE, IMAGE_SIDE), dtype
        case nn.Conv1d():
            return (first.in_channels, None), dtype
        case nn.Linear():
            return (first.in_features,), dtype
        case nn.MultiheadAttention():
            return (None, first.embed_dim), dtype
        case nn.RNNBase():
            return (None, first.input_size), dtype
    raise UntraceableError(f"The model's first layer, {type(first).__name__}, does not show its input. {ASK_FOR_INPUT}")


def _batch(shape: Any, dtype: Any, recipe: Recipe) -> Any:
    if dtype.is_floating_point:
        dtype = torch.float32 if autocasts(recipe) else compute_dtype(recipe)
    return torch.zeros([recipe.seq_len if size is None else size for size in shape], dtype=dtype)


def _like(recipe: Recipe, rows: int, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return example
    shape = (recipe.batch, *example.shape[1:]) if example.shape[:1] == (rows,) else example.shape
    return _batch(shape, example.dtype, recipe)


def _loss(output: Any, module: Any, recipe: Recipe) -> Any:
    """Its own if it gives one, cross-entropy over what has its vocabulary's width, or else a sum."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if scalars := [tensor for tensor in tensors if tensor.ndim == 0]:
        return scalars[0]
    words = {part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)}
    if tensors and tensors[0].ndim > 1 and tensors[0].shape[-1] in words and needs_loss(recipe):
        return token_loss(tensors[0], recipe, widened=False)
    return summed(tensors)


def _call(examples: Any, sample: Any, module: Any, recipe: Recipe) -> Outcome:
    if examples is None:
        inputs = _batch((recipe.batch, *sample[0]), sample[1], recipe)
    else:
        rows = next((len(leaf) for leaf in tree_leaves(examples) if isinstance(leaf, torch.Tensor) and leaf.ndim), 0)
        inputs = tree_map(partial(_like, recipe, rows), examples)
    with _NoDevices():
        if isinstance(inputs, dict):
            output = module(**inputs)
        else:
            output = module(*inputs) if isinstance(inputs, tuple | list) else module(inputs)
    return Outcome(None if recipe.mode == "infer" else _loss(output, module, recipe), output=output)


def subject(source: Source) -> Subject:
    assert source.function
    returned = _returned(source.function)
    module, examples = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    if not isinstance(module, nn.Module):
        raise UntraceableError(f"{source.function} returned {type(module).__name__}, not a torch.nn.Module.")
    if not list(module.parameters()):
        raise UntraceableError(f"The module from {source.function} has no parameters.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UntraceableError("The module has lazy layers, whose sizes are unknown. Give them their input sizes.")
    name = type(module).__name__
    if examples is not None and not source.input_shape:
        examples = dict(examples) if isinstance(examples, Mapping) else examples
        return Subject(module, partial(_call, examples, None), name, "function", reads_tokens=False)
    shape, dtype = _sample(module, source)
    shown = " × ".join("length" if size is None else str(size) for size in ("batch", *shape))
    notes = () if source.input_shape else (f"The input is taken to be {shown}. {ASK_FOR_INPUT[:-1]} for another.",)
    return Subject(module, partial(_call, None, (shape, dtype)), name, "function", notes, None in shape)
