"""Turn the flags of `gputop fit` or `gputop plan` into a Recipe, with defaults that suit the model."""

import argparse
import re
from collections.abc import Iterable

from gputop.errors import usage_error
from gputop.estimate.memory.quantization import METHODS as QUANTIZATION_METHODS
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import LORA_TARGETS
from gputop.estimate.models.config import has_tower
from gputop.estimate.models.model import Model
from gputop.estimate.models.shape import Shape

# For one or more LoRA targets, the names that models give those modules.
_MODULE_NAMES = {
    "q": "q q_proj query q_lin",
    "k": "k k_proj key k_lin",
    "v": "v v_proj value v_lin",
    "q k v": "qkv qkv_proj c_attn query_key_value Wqkv W_pack",
    "o": "o o_proj out_proj out_lin dense c_proj",
    "gate": "gate gate_proj w1 wi_0",
    "up": "up up_proj w3 fc1 c_fc dense_h_to_4h wi wi_1",
    "gate up": "gate_up_proj",
    "down": "down down_proj w2 fc2 dense_4h_to_h wo",
    " ".join(LORA_TARGETS): "all all-linear",
}
# The flags whose value goes unchanged into the Recipe's field of the same name.
_COPIED_FLAGS = (
    *("mode", "optimizer", "batch", "accumulation", "new_tokens", "attention", "lora_rank", "images"),
    *("tensor", "pipeline", "sharding", "checkpointing", "chunked_loss", "fused_optimizer", "optimizer_in_backward"),
)


def lora_targets(module_names: Iterable[str]) -> tuple[str, ...]:
    """Return the LoRA targets that PEFT's module names stand for. A name may be a pattern, whose every word counts."""
    words = {word for name in module_names for word in re.findall(r"[\w-]+", name)}
    words |= {f"{word}_proj" for word in words}  # for a pattern such as (gate_up|down)_proj
    matched: set[str] = set()
    for targets, names in _MODULE_NAMES.items():
        if words.intersection(names.split()):
            matched.update(targets.split())
    return tuple(target for target in LORA_TARGETS if target in matched)


def recipe_of(args: argparse.Namespace, model: Model, half_precision: str) -> tuple[Recipe, list[str]]:
    """Return the job's settings as the flags give them, and notes for the user on whatever was not taken as given.

    `half_precision` is the 16-bit precision that the GPU has: "bf16" or "fp16".
    """
    notes: list[str] = []
    given = {name: getattr(args, name) for name in _COPIED_FLAGS if getattr(args, name)}
    recipe = _default_recipe(model, args.attention, notes)._replace(**given)
    recipe = _with_lora_targets(args, recipe)
    recipe = _with_precision(args, model, recipe, half_precision, notes)
    _refuse_conflicting_flags(args, model, recipe)
    if recipe.mode == "infer":
        recipe = recipe._replace(optimizer="none", checkpointing=False, accumulation=1)
    recipe = _with_image_size(args, model.shape, recipe)
    is_image_model = model.shape and model.shape.patch  # its sequence length follows from the image size
    if not is_image_model:
        recipe = _with_seq_len(args, model.shape, recipe, notes)
    return _with_gpus(args, model.shape, recipe, notes), notes


def _default_recipe(model: Model, given_attention: str | None, notes: list[str]) -> Recipe:
    """Return the default job settings for the model.

    A LoRA adapter brings its own rank and targets. A model without sdpa gets eager attention, with a note in `notes`.
    """
    recipe = Recipe()
    if model.adapter:
        targets = lora_targets(model.adapter.targets) or recipe.lora_targets
        recipe = recipe._replace(mode="lora", lora_rank=model.adapter.rank, lora_targets=targets)
    if model.shape and model.shape.fused_attention != "sdpa" and not given_attention:
        recipe = recipe._replace(attention="eager")
        hint = " If you use flash-attn, give --attention flash." if model.shape.fused_attention else ""
        notes.append(f"transformers has no sdpa for this model, so its attention is eager.{hint}")
    return recipe


def _with_lora_targets(args: argparse.Namespace, recipe: Recipe) -> Recipe:
    """Apply --lora-targets. Without --mode, any LoRA flag also means --mode lora."""
    if unknown := [name for name in args.lora_targets if not lora_targets([name])]:
        raise usage_error(f"--lora-targets takes {', '.join(LORA_TARGETS)} or all, not {unknown[0]!r}.")
    if not args.mode and (args.lora_rank or args.lora_targets):
        recipe = recipe._replace(mode="lora")
    return recipe._replace(lora_targets=lora_targets(args.lora_targets) or recipe.lora_targets)


def _refuse_conflicting_flags(args: argparse.Namespace, model: Model, recipe: Recipe) -> None:
    """Raise GputopError for a flag that does not go with the model, or with another flag."""
    is_encoder_decoder = model.shape and model.shape.encoder_layers  # it trains on a target of --new-tokens
    if args.new_tokens and recipe.mode != "infer" and not is_encoder_decoder:
        raise usage_error("--new-tokens is for --mode infer.")
    if args.images and not has_tower(model.config or {}):
        raise usage_error(f"--images is for a language model that also takes images, which {model.name} is not.")
    if recipe.optimizer_in_backward and recipe.accumulation > 1:
        raise usage_error("--optimizer-in-backward keeps no gradients, so none can be accumulated.")


def _default_precision(args: argparse.Namespace, model: Model, mode: str, half_precision: str) -> str:
    """Return the value that --precision has when it is not given."""
    if mode == "infer" and model.shape and model.shape.quantized:
        return model.shape.quantized.precision
    if not (model.is_transformer_or_language_model or args.mixed):
        return "fp32"
    if mode == "train" and half_precision == "fp16":  # fp16 weights are too coarse to learn in
        return "amp-fp16"
    return half_precision


def _with_precision(args: argparse.Namespace, model: Model, recipe: Recipe, half: str, notes: list[str]) -> Recipe:
    """Return the job's settings with the precision, and whether it is mixed, from the flags or else the defaults.

    LoRA on 4-bit weights becomes QLoRA. `half` is the GPU's 16-bit precision. Remarks for the user go into `notes`.
    """
    mode = recipe.mode
    stored_precision = model.shape.quantized.precision if model.shape and model.shape.quantized else None
    wanted = args.precision or _default_precision(args, model, mode, half)
    precision = wanted.removeprefix("amp-")
    mixed = wanted.startswith("amp-") if args.mixed is None else args.mixed
    if mode in ("lora", "qlora") and (args.precision or stored_precision) in ("int4", "nf4"):
        mode, precision = "qlora", half
    elif precision in QUANTIZATION_METHODS:
        if mode != "infer":
            precision = _trainable_precision(precision, half, notes)
    elif stored_precision and mode in ("train", "infer"):
        notes.append(f"The checkpoint is stored in {stored_precision}, and this job unpacks it to {precision}.")
    if mixed and precision not in ("fp16", "bf16"):
        raise usage_error(f"--mixed casts fp32 weights to bf16 or fp16, and not to {precision}.")
    return recipe._replace(mode=mode, precision=precision, mixed=mixed)


def _trainable_precision(quantized_precision: str, half: str, notes: list[str]) -> str:
    """Return the precision in which to count a training job that was asked for in a quantized one.

    For fp8 that is `half`, the GPU's 16-bit precision. Any other cannot be trained, and raises GputopError.
    """
    if quantized_precision != "fp8":
        hint = "Give --mode infer, or --mode qlora, which is 4-bit by itself."
        raise usage_error(f"Weights in {quantized_precision} cannot be trained. {hint}")
    notes.append(f"Training in fp8 keeps its weights in 16 bits or more, so it is counted as {half}.")
    return half


def _with_image_size(args: argparse.Namespace, shape: Shape | None, recipe: Recipe) -> Recipe:
    """Return the job's settings with --image-size applied. `shape` holds the model's dimensions, if they are known.

    For a vision transformer it sets the sequence length, and --seq-len is another name for it. For a language model
    with an image encoder it sets the size of the images.
    """
    if shape and shape.patch:
        side = args.image_size or args.seq_len or shape.image_size or shape.patch
        if side < shape.patch:
            raise usage_error(f"An image must be at least one patch a side, which is {shape.patch} pixels.")
        return recipe._replace(seq_len=(side // shape.patch) ** 2 + 1)  # the patches, and a class token
    if shape is None or not args.image_size:
        return recipe
    if not shape.tower:  # it has no image encoder
        raise usage_error(f"--image-size is for image models. {shape.name} takes --seq-len.")
    return recipe._replace(images=1 if args.images is None else args.images, image_size=args.image_size)


def _with_seq_len(args: argparse.Namespace, shape: Shape | None, recipe: Recipe, notes: list[str]) -> Recipe:
    """Return the job's settings with --seq-len applied, or else with the default cut to fit the model's context.

    A length over that context adds a warning to `notes`.
    """
    if shape is None or not shape.context:
        return recipe._replace(seq_len=args.seq_len or recipe.seq_len)
    largest_power_of_two = 2 ** (shape.context.bit_length() - 1)
    seq_len = args.seq_len or min(recipe.seq_len, largest_power_of_two)
    # An encoder and its decoder each have a context of their own.
    longest = max(seq_len, recipe.new_tokens) if shape.encoder_layers else seq_len + recipe.new_tokens
    if longest > shape.context:
        notes.append(f"{longest:,} tokens are more than the {shape.context:,} that the model's config allows.")
    return recipe._replace(seq_len=seq_len)


def _with_gpus(args: argparse.Namespace, shape: Shape | None, recipe: Recipe, notes: list[str]) -> Recipe:
    """Return the job's settings with --gpus divided into data-parallel replicas.

    In inference, unless a flag says otherwise, the GPUs split one copy of the model instead. On entry, `recipe.gpus` is
    the GPUs of one replica: --tensor times --pipeline.
    """
    gpus = args.gpus or recipe.gpus
    has_no_parallelism_flag = recipe.gpus == 1 and not args.sharding
    if shape and recipe.mode == "infer" and gpus > 1 and has_no_parallelism_flag:
        heads_divide = shape.heads % gpus == 0
        recipe = recipe._replace(tensor=gpus) if heads_divide else recipe._replace(pipeline=gpus)
        flag = "--tensor" if heads_divide else "--pipeline"
        notes.append(f"The GPUs split the model as with {flag} {gpus}. For a whole copy on each, leave out --gpus.")
    replicas, left_over = divmod(gpus, recipe.gpus)
    if left_over:
        raise usage_error(f"--gpus {gpus} is no multiple of --tensor times --pipeline, {recipe.gpus}.")
    if shape:
        _refuse_impossible_split(shape, recipe)
    if replicas == 1 and recipe.sharding != "ddp":
        notes.append(f"{recipe.sharding} does nothing with one replica. Give more with --gpus.")
    return recipe._replace(data=replicas)


def _refuse_impossible_split(shape: Shape, recipe: Recipe) -> None:
    """Raise GputopError if the model's heads or layers cannot be divided as --tensor and --pipeline ask."""
    if shape.heads % recipe.tensor:
        raise usage_error(f"The model's {shape.heads} heads cannot be split by --tensor {recipe.tensor}.")
    if recipe.pipeline > shape.layers:
        raise usage_error(f"The model's {shape.layers} layers are too few for --pipeline {recipe.pipeline}.")
