"""A copy of a model on fake tensors, as a recipe would have it: cast, frozen, quantized, adapted and checkpointed."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gputop.estimate.memory.quantization import Quantization
from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.copier import Copier
from gputop.pytorch.trace.layers import find_stacks
from gputop.pytorch.trace.meter import WEIGHTS, MemoryMeter
from gputop.pytorch.trace.model import checkpointed
from gputop.pytorch.trace.traced import UntraceableError

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}  # any other computes in bf16
# The names of layers that compute queries, keys and values in one product.
FUSED_QKV = ("qkv", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "in_proj")
# What the common families call each of LoRA's targets.
LORA_TARGETS = {
    "q": ("q_proj", "query", "q_lin", "wq", "q_b_proj", *FUSED_QKV),
    "k": ("k_proj", "key", "k_lin", "wk", "kv_b_proj", *FUSED_QKV),
    "v": ("v_proj", "value", "v_lin", "wv", "kv_b_proj", *FUSED_QKV),
    "o": ("o_proj", "out_proj", "out_lin", "attn.c_proj", "attention.dense", "attn.dense", "attention.output.dense"),
    "gate": ("gate_proj", "gate_up_proj", "w1", "wi_0"),
    "up": ("up_proj", "gate_up_proj", "w3", "wi", "wi_1", "fc1", "c_fc", "dense_h_to_4h", "intermediate.dense"),
    "down": ("down_proj", "w2", "wo", "fc2", "mlp.c_proj", "dense_4h_to_h", "output.dense"),
}
IMAGE_OR_AUDIO_ENCODER = re.compile(r"\b(vision|visual|audio)(_\w+)?\.")  # matches the names of its modules


def compute_dtype(recipe: Recipe) -> Any:
    """Return the torch type in which the recipe's matrix products run."""
    return DTYPES.get(recipe.precision, torch.bfloat16)


def autocasts(recipe: Recipe) -> bool:
    """Say whether the recipe keeps fp32 weights and computes in 16 bits under autocast."""
    return recipe.mixed and compute_dtype(recipe) != torch.float32


def storage_dtype(recipe: Recipe) -> Any:
    """Return the type in which float inputs and weights are stored: fp32 under autocast, or else the compute type."""
    return torch.float32 if autocasts(recipe) else compute_dtype(recipe)


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's, which is transposed


def _adaptable_modules(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield by name the modules that may be quantized or adapted: those in the repeated layers, or else all.

    This leaves out the embeddings and the output layer.
    """
    in_layers = {submodule for stack in find_stacks(module) for layer in stack.layers for submodule in layer.modules()}
    return ((name, submodule) for name, submodule in module.named_modules() if submodule in in_layers or not in_layers)


def _bytes_of_weight(name: str, layer: Any, parameter: Any, quantization: Quantization) -> float | None:
    """Return the bytes for each value of a parameter that this method quantizes, and None for any other.

    `name` is the dotted name of the `layer` that holds the parameter.
    """
    if IMAGE_OR_AUDIO_ENCODER.search(name) and not quantization.covers_towers:
        return None
    if "Experts" in type(layer).__name__ and parameter.ndim == 3:
        return quantization.expert_bytes
    if quantization.is_bitsandbytes:  # it replaces these very classes, and none that is derived from them
        is_replaced = type(layer) is torch.nn.Linear or type(layer).__name__ == "Conv1D"
    else:
        is_replaced = _is_linear(layer) or isinstance(layer, torch.nn.MultiheadAttention)
    return quantization.linear_bytes if is_replaced and parameter.ndim == 2 else None


def _quantized_bytes(module: Any, quantization: Quantization | None) -> dict[int, float]:
    """Return the bytes for each value of every quantized parameter, by the parameter's id."""
    if not quantization:
        return {}
    return {
        id(parameter): size_bytes
        for name, layer in _adaptable_modules(module)
        for parameter in layer.parameters(recurse=False)
        if (size_bytes := _bytes_of_weight(name, layer, parameter, quantization))
    }


def _lora_forward(linear: Any, base_forward: Any, inputs: Any) -> Any:
    """Run a linear layer and add its LoRA update. As in PEFT, the adapters are fp32 whatever the weights are."""
    result = base_forward(inputs)
    update = torch.nn.functional.linear(torch.nn.functional.linear(inputs.float(), linear.lora_a), linear.lora_b)
    return (result + update * 2).to(result.dtype)  # 2 stands for LoRA's scale, whose value does not affect memory


class _SaveForBackward(torch.autograd.Function):  # type: ignore[misc]
    """An identity function that keeps its input alive until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Any) -> Any:
        context.save_for_backward(inputs)
        return inputs

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


def _quantized_forward(base_forward: Any, dtype: Any, inputs: Any) -> Any:
    """Run a quantized linear layer as bitsandbytes does: in `dtype`, with the result in the input's type.

    Some releases keep the input for the backward pass, so this does too.
    """
    return base_forward(_SaveForBackward.apply(inputs.to(dtype))).to(inputs.dtype)


def _add_adapter(linear: Any, rank: int) -> None:
    """Give a linear layer LoRA's two matrices, and a `forward` that uses them."""
    if isinstance(linear, torch.nn.Linear):
        outputs, inputs = linear.weight.shape
    else:  # GPT-2's Conv1D
        inputs, outputs = linear.weight.shape
    linear.lora_a = torch.nn.Parameter(torch.empty(rank, inputs))
    linear.lora_b = torch.nn.Parameter(torch.empty(outputs, rank))
    linear.forward = partial(_lora_forward, linear, linear.forward)


def _add_adapters(module: Any, recipe: Recipe) -> list[str]:
    """Add LoRA adapters to the recipe's target layers. If none matches, adapt all linear layers and return a note."""
    linears = {name: layer for name, layer in _adaptable_modules(module) if _is_linear(layer)}
    endings = tuple(f".{name}" for target in recipe.lora_targets for name in (target, *LORA_TARGETS.get(target, ())))
    chosen = [layer for name, layer in linears.items() if f".{name}".endswith(endings)]
    if not linears:
        raise UntraceableError("The model has no linear layers for LoRA to adapt.")
    for linear in chosen or linears.values():
        _add_adapter(linear, recipe.lora_rank)
    if chosen or "all" in recipe.lora_targets:
        return []
    return [f"No layer is named like {' or '.join(recipe.lora_targets)}, so every linear layer has an adapter."]


def _add_checkpointing(module: Any) -> list[str]:
    """Make each repeated layer recompute its activations in the backward pass. Return a note if there are none."""
    layers = [layer for stack in find_stacks(module) for layer in stack.layers]
    for layer in layers:
        layer.forward = partial(checkpointed, layer.forward)
    return [] if layers else ["The model has no list of layers to checkpoint, so checkpointing changes nothing."]


def _fake_copy(original: Any, recipe: Recipe, quantization: Quantization | None, meter: MemoryMeter) -> Any:
    """Copy a model onto fake tensors, which are cast, quantized and frozen as the job's settings in `recipe` say."""
    quantized_bytes = _quantized_bytes(original, quantization)
    float_dtype = storage_dtype(recipe)

    def fake(real: Any) -> Any:
        """Return the fake tensor that replaces a real one. Parameters need gradients only in full training."""
        is_quantized = id(real) in quantized_bytes
        dtype = float_dtype if real.is_floating_point() else real.dtype
        tensor = torch.empty_strided(real.shape, real.stride(), dtype=compute_dtype(recipe) if is_quantized else dtype)
        meter.label(tensor, WEIGHTS)
        if is_quantized:
            meter.count_as_quantized(tensor, 8 * quantized_bytes[id(real)])
        if isinstance(real, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, real.requires_grad and recipe.mode == "train")
        return tensor

    return Copier(fake)(original)


def prepare(
    original: Any, recipe: Recipe, quantization: Quantization | None, meter: MemoryMeter
) -> tuple[Any, list[str]]:
    """Return a copy of the model on fake tensors, set up as the job would have it, and notes on what was not possible.

    The job's settings in `recipe` decide its dtype, LoRA adapters and checkpointing. Call this under the fake tensor
    mode and the memory meter.
    """
    module = _fake_copy(original, recipe, quantization, meter).train(recipe.mode != "infer")
    for layer in module.modules():
        if _is_linear(layer) and meter.is_quantized(layer.weight):
            layer.forward = partial(_quantized_forward, layer.forward, compute_dtype(recipe))
    notes = _add_adapters(module, recipe) if recipe.mode in ("lora", "qlora") else []
    meter.label(list(module.parameters()), WEIGHTS)
    if recipe.checkpointing and recipe.mode != "infer":
        notes += _add_checkpointing(module)
    return module, notes
