"""The module that a user's function returns, built without memory for its weights."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.model import ForwardResult, TraceableModel, needs_loss, sum_outputs, token_loss
from gputop.pytorch.trace.prepare import storage_dtype
from gputop.pytorch.trace.traced import ModelSource, UntraceableError

IMAGE_SIDE = 224  # ImageNet's
ASK_FOR_INPUT = "Return (module, example_input) from the function"


class InputSpec(NamedTuple):
    """The shape and type of one sample of a model's input."""

    shape: tuple[int | None, ...]  # None stands for the recipe's sequence length
    dtype: Any


def _cuda_to_cpu(value: Any) -> Any:
    """Return "cpu" if the argument names a CUDA device, and any other argument unchanged."""
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


class _IgnoreDeviceMoves(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A torch function mode that ignores moves to a GPU, so that code written for CUDA runs without one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Skip `.cuda()`, `.cpu()` and a meta tensor's `.to()`. Run anything else with CUDA replaced by the CPU."""
        if function in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0]
        args, kwargs = (
            list(map(_cuda_to_cpu, args)),
            {name: _cuda_to_cpu(value) for name, value in (kwargs or {}).items()},
        )
        if function is torch.Tensor.to and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs)


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Move each parameter that is registered within the block to the meta device, where it takes no memory.

    Other tensors keep their data, so whatever else a constructor computes still works.
    """

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        """Return a meta replacement for an ordinary parameter, or None to keep the parameter as it is."""
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        return None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _IgnoreDeviceMoves():
        yield


def _call_users_function(location: str) -> Any:
    """Import the file of a "file.py:name" and return what that function returns, or the object if it is a module."""
    file_name, _, name = location.rpartition(":")
    path = Path(file_name).resolve()
    spec = importlib.util.spec_from_file_location("gputop_traced_file", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UntraceableError(f"There is no Python file {path}.")
    sys.modules[spec.name] = user_module = importlib.util.module_from_spec(spec)
    sys.argv[:] = [str(path)]
    sys.path[:0] = [str(path.parent), str(Path.cwd())]  # for its neighbours and its project
    with _parameters_on_meta():
        spec.loader.exec_module(user_module)
        function = getattr(user_module, name, None)
        if not callable(function):
            raise UntraceableError(f"{path.name} has no function {name}.")
        return function if isinstance(function, nn.Module) else function()


def _first_layer(module: Any) -> Any:
    """Return the first submodule that has parameters of its own."""
    return next(layer for layer in module.modules() if list(layer.parameters(recurse=False)))


def _input_spec(module: Any, source: ModelSource) -> InputSpec:
    """Return the shape and dtype of one input sample: as the user gave them, or else guessed from the first layer."""
    first = _first_layer(module)
    takes_tokens = isinstance(first, nn.Embedding) and len(source.input_shape or ()) < 2
    dtype = torch.long if takes_tokens else torch.float32
    if source.input_dtype:
        dtype = getattr(torch, source.input_dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise UntraceableError(f"torch has no dtype {source.input_dtype}.")
    if source.input_shape:
        return InputSpec(tuple(source.input_shape), dtype)
    if not isinstance(first, nn.Embedding | nn.Linear | nn.MultiheadAttention | nn.RNNBase):
        # The first layer with weights may hold only a class token or a norm, so prefer a layer that reads images or
        # tokens.
        first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Embedding)), first)
    return _input_of_layer(first, dtype)


def _input_of_layer(layer: Any, dtype: Any) -> InputSpec:
    """Return the input that a model's first layer expects, or raise UntraceableError if its type does not tell."""
    match layer:
        case nn.Embedding():
            return InputSpec((None,), torch.long)
        case nn.Conv2d():
            return InputSpec((layer.in_channels, IMAGE_SIDE, IMAGE_SIDE), dtype)
        case nn.Conv1d():
            return InputSpec((layer.in_channels, None), dtype)
        case nn.Linear():
            return InputSpec((layer.in_features,), dtype)
        case nn.MultiheadAttention():
            return InputSpec((None, layer.embed_dim), dtype)
        case nn.RNNBase():
            return InputSpec((None, layer.input_size), dtype)
    name = type(layer).__name__
    raise UntraceableError(f"The model's first layer, {name}, does not show its input. {ASK_FOR_INPUT}.")


def _zeros(shape: Any, dtype: Any, recipe: Recipe) -> Any:
    """Return an input of zeros. None in the shape becomes the job's sequence length, and floats take its dtype."""
    if dtype.is_floating_point:
        dtype = storage_dtype(recipe)
    return torch.zeros([recipe.seq_len if size is None else size for size in shape], dtype=dtype)


def _resize_example(recipe: Recipe, example_batch: int, example: Any) -> Any:
    """Return zeros like the example tensor, with the job's batch size if its first dimension is `example_batch`.

    A value that is no tensor is returned as it is.
    """
    if not isinstance(example, torch.Tensor):
        return example
    shape = (recipe.batch, *example.shape[1:]) if example.shape[:1] == (example_batch,) else example.shape
    return _zeros(shape, example.dtype, recipe)


def _loss(output: Any, module: Any, recipe: Recipe) -> Any:
    """Return a loss for the output: its own scalar, or cross-entropy if it looks like token logits, or else its sum."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if scalars := [tensor for tensor in tensors if tensor.ndim == 0]:
        return scalars[0]
    if tensors and _is_token_logits(tensors[0], module) and needs_loss(recipe):
        return token_loss(tensors[0], recipe, in_fp32=False)
    return sum_outputs(tensors)


def _is_token_logits(tensor: Any, module: Any) -> bool:
    """Say whether the tensor's last dimension is as large as the vocabulary of one of the module's embeddings."""
    vocabularies = {layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)}
    return tensor.ndim > 1 and tensor.shape[-1] in vocabularies


def _run_forward(examples: Any, module: Any, recipe: Recipe) -> ForwardResult:
    """Run a forward pass on a batch made from the user's example inputs, or from an InputSpec."""
    if isinstance(examples, InputSpec):
        inputs = _zeros((recipe.batch, *examples.shape), examples.dtype, recipe)
    else:
        example_batch = next(
            (len(leaf) for leaf in tree_leaves(examples) if isinstance(leaf, torch.Tensor) and leaf.ndim), 0
        )
        inputs = tree_map(partial(_resize_example, recipe, example_batch), examples)
    with _IgnoreDeviceMoves():
        if isinstance(inputs, dict):
            output = module(**inputs)
        else:
            output = module(*inputs) if isinstance(inputs, tuple | list) else module(inputs)
    return ForwardResult(None if recipe.mode == "infer" else _loss(output, module, recipe), output=output)


def _check_module(module: Any, function: str) -> None:
    """Raise UntraceableError unless the user's function returned a module whose weights have known sizes."""
    if not isinstance(module, nn.Module):
        raise UntraceableError(f"{function} returned {type(module).__name__}, not a torch.nn.Module.")
    if not list(module.parameters()):
        raise UntraceableError(f"The module from {function} has no parameters.")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UntraceableError("The module has lazy layers, whose sizes are unknown. Give them their input sizes.")


def build_model(source: ModelSource) -> TraceableModel:
    """Call the user's function, which returns a module or (module, example inputs), and wrap that for tracing."""
    assert source.function
    returned = _call_users_function(source.function)
    module, examples = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)
    _check_module(module, source.function)
    name = type(module).__name__
    if examples is not None and not source.input_shape:
        examples = dict(examples) if isinstance(examples, Mapping) else examples
        return TraceableModel(module, partial(_run_forward, examples), name, kind="function", reads_tokens=False)
    spec = _input_spec(module, source)
    shape_text = " × ".join("length" if size is None else str(size) for size in ("batch", *spec.shape))
    notes = () if source.input_shape else (f"The input is taken to be {shape_text}. {ASK_FOR_INPUT} for another.",)
    return TraceableModel(
        module, partial(_run_forward, spec), name, kind="function", notes=notes, reads_tokens=None in spec.shape
    )
