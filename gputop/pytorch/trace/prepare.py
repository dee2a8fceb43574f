"""A copy of a model on fake tensors, as a recipe would have it: cast, frozen, quantized, adapted and checkpointed."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from gputop.estimate.memory.quantization import Quantization
from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace.copier import Copier
from gputop.pytorch.trace.layers import stacks
from gputop.pytorch.trace.meter import WEIGHTS, Meter
from gputop.pytorch.trace.subject import recomputed
from gputop.pytorch.trace.traced import UntraceableError

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}  # any other computes in bf16
FUSED = ("qkv", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "in_proj")
# What the common families call each of LoRA's targets.
TARGETS = {
    "q": ("q_proj", "query", "q_lin", "wq", "q_b_proj", *FUSED),
    "k": ("k_proj", "key", "k_lin", "wk", "kv_b_proj", *FUSED),
    "v": ("v_proj", "value", "v_lin", "wv", "kv_b_proj", *FUSED),
    "o": ("o_proj", "out_proj", "out_lin", "attn.c_proj", "attention.dense", "attn.dense", "attention.output.dense"),
    "gate": ("gate_proj", "gate_up_proj", "w1", "wi_0"),
    "up": ("up_proj", "gate_up_proj", "w3", "wi", "wi_1", "fc1", "c_fc", "dense_h_to_4h", "intermediate.dense"),
    "down": ("down_proj", "w2", "wo", "fc2", "mlp.c_proj", "dense_4h_to_h", "output.dense"),
}
TOWER = re.compile(r"\b(vision|visual|audio)(_\w+)?\.")  # in the name of a module


def compute_dtype(recipe: Recipe) -> Any:
    return DTYPES.get(recipe.precision, torch.bfloat16)


def autocasts(recipe: Recipe) -> bool:
    return recipe.mixed and compute_dtype(recipe) != torch.float32


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's, which is transposed


def _body(module: Any) -> Iterator[tuple[str, Any]]:
    """The modules that are quantized and adapted: those within the layers, which leaves out the output's."""
    inside = {part for stack in stacks(module) for layer in stack.layers for part in layer.modules()}
    return ((name, part) for name, part in module.named_modules() if part in inside or not inside)


def _bytes_of_weight(name: str, part: Any, parameter: Any, packed: Quantization) -> float | None:
    """Return the bytes for each value of a parameter that this method quantizes, and None for any other."""
    if TOWER.search(name) and not packed.covers_towers:
        return None
    if "Experts" in type(part).__name__ and parameter.ndim == 3:
        return packed.expert_bytes
    if packed.is_bitsandbytes:  # it replaces these very classes, and none that is derived from them
        is_replaced = type(part) is torch.nn.Linear or type(part).__name__ == "Conv1D"
    else:
        is_replaced = _is_linear(part) or isinstance(part, torch.nn.MultiheadAttention)
    return packed.linear_bytes if is_replaced and parameter.ndim == 2 else None


def _packed_bytes(module: Any, packed: Quantization | None) -> dict[int, float]:
    """Return the bytes for each value of every quantized parameter, by the parameter's id."""
    return {
        id(parameter): size_bytes
        for name, part in (_body(module) if packed else ())
        for parameter in part.parameters(recurse=False)
        if packed and (size_bytes := _bytes_of_weight(name, part, parameter, packed))
    }


def _adapted(linear: Any, base: Any, inputs: Any) -> Any:
    """As PEFT has it: the adapters are in fp32, whatever the weights are in."""
    result = base(inputs)
    update = torch.nn.functional.linear(torch.nn.functional.linear(inputs.float(), linear.lora_a), linear.lora_b)
    return (result + update * 2).to(result.dtype)


class _Kept(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, inputs: Any) -> Any:
        context.save_for_backward(inputs)
        return inputs

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


def _unpacked(base: Any, dtype: Any, inputs: Any) -> Any:
    """As bitsandbytes has it: the result is in the input's dtype, and some releases keep the input."""
    return base(_Kept.apply(inputs.to(dtype))).to(inputs.dtype)


def _add_adapters(module: Any, recipe: Recipe) -> list[str]:
    linears = {name: part for name, part in _body(module) if _is_linear(part)}
    endings = tuple(f".{name}" for target in recipe.lora_targets for name in (target, *TARGETS.get(target, ())))
    chosen = [part for name, part in linears.items() if f".{name}".endswith(endings)]
    if not linears:
        raise UntraceableError("The model has no linear layers for LoRA to adapt.")
    for linear in chosen or linears.values():
        outputs, inputs = linear.weight.shape[:: 1 if isinstance(linear, torch.nn.Linear) else -1]
        linear.lora_a = torch.nn.Parameter(torch.empty(recipe.lora_rank, inputs))
        linear.lora_b = torch.nn.Parameter(torch.empty(outputs, recipe.lora_rank))
        linear.forward = partial(_adapted, linear, linear.forward)
    if chosen or "all" in recipe.lora_targets:
        return []
    return [f"No layer is named like {' or '.join(recipe.lora_targets)}, so every linear layer has an adapter."]


def prepare(original: Any, recipe: Recipe, method: Quantization | None, meter: Meter) -> tuple[Any, list[str]]:
    """Call it under the fake mode and the meter. The notes say what could not be done as asked."""
    packed, narrow = _packed_bytes(original, method), compute_dtype(recipe)
    dtype = torch.float32 if autocasts(recipe) else narrow

    def fake(real: Any) -> Any:
        wanted = narrow if id(real) in packed else dtype if real.is_floating_point() else real.dtype
        made = torch.empty_strided(real.shape, real.stride(), dtype=wanted)
        meter.name(made, WEIGHTS)
        if id(real) in packed:
            meter.pack(made, 8 * packed[id(real)])
        if isinstance(real, torch.nn.Parameter):
            return torch.nn.Parameter(made, real.requires_grad and recipe.mode == "train")
        return made

    module = Copier(torch, fake)(original).train(recipe.mode != "infer")
    for part in module.modules():
        if _is_linear(part) and meter.is_packed(part.weight):
            part.forward = partial(_unpacked, part.forward, narrow)
    notes = _add_adapters(module, recipe) if recipe.mode in ("lora", "qlora") else []
    meter.name(list(module.parameters()), WEIGHTS)
    if recipe.checkpointing and recipe.mode != "infer":
        layers = [layer for stack in stacks(module) for layer in stack.layers]
        for layer in layers:
            layer.forward = partial(recomputed, layer.forward)
        notes += [] if layers else ["The model has no list of layers to checkpoint, so checkpointing changes nothing."]
    return module, notes
