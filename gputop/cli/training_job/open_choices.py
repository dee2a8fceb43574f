"""Find the settings that the flags leave open and that change the memory, and any memory that cannot be counted."""

import argparse

from gputop.cli.training_job.recipe import recipe_of
from gputop.estimate.memory.job import TrainingJob
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import weight_quantization
from gputop.estimate.models.config import has_tower, text_part
from gputop.estimate.models.model import Model
from gputop.estimate.models.quantization import large_unquantized_module, unknown_method_reason


def _is_stored_in_fp32(model: Model) -> bool:
    """Say whether the config gives float32 as the type of the checkpoint's weights."""
    config = model.config or {}
    for part in (config, text_part(config)):
        if dtype := part.get("dtype") or part.get("torch_dtype"):
            return bool(dtype == "float32")
    return False


def _heaviest_recipe(args: argparse.Namespace, model: Model, recipe: Recipe) -> Recipe:
    """Return the job's settings with those that the flags leave open at the common value that takes more memory.

    These are fp32 weights, and one image per sample for a model that also takes images.
    """
    user_chose_weights = args.precision not in (None, "fp8") or args.mixed is not None
    if not user_chose_weights and recipe.precision in ("bf16", "fp16"):
        recipe = _with_fp32_weights_if_likely(model, recipe)
    may_take_images = model.shape and model.shape.tower  # it has an image or audio encoder
    if may_take_images and args.images is None:
        recipe = recipe._replace(images=1)
    return recipe


def _with_fp32_weights_if_likely(model: Model, recipe: Recipe) -> Recipe:
    """Return the job's settings with fp32 weights, if typical training or inference code would hold them in fp32."""
    loads_in_fp32 = _is_stored_in_fp32(model) and not weight_quantization(model.shape, recipe)  # as transformers does
    if recipe.mode == "infer":
        return recipe._replace(precision="fp32") if loads_in_fp32 else recipe
    if recipe.mode == "train" or loads_in_fp32:  # most trainers keep the trained weights in fp32
        return recipe._replace(mixed=True)
    return recipe


def _uncounted_memory(args: argparse.Namespace, model: Model, recipe: Recipe) -> str | None:
    """Return a sentence about memory that the job takes but that gputop's estimate leaves out, or None."""
    config, shape = model.config or {}, model.shape
    has_unknown_media_encoder = has_tower(config) and not (shape and shape.tower)
    if has_unknown_media_encoder and args.images != 0:
        return "The model also takes images or sound, and the memory for those is unknown. For text, give --images 0."
    stays_quantized = shape and shape.quantized and weight_quantization(shape, recipe) == shape.quantized
    if stays_quantized and (module := large_unquantized_module(config)):
        return f"The checkpoint leaves modules such as {module:.60} unquantized, and they are counted as quantized."
    return _uncounted_adapter_memory(model, recipe) if recipe.mode in ("lora", "qlora") else None


def _uncounted_adapter_memory(model: Model, recipe: Recipe) -> str | None:
    """Return a sentence if LoRA trains more weights than the memory estimate counts, or else None."""
    if model.adapter and model.adapter.also_trains:
        return f"The adapter also trains {model.adapter.also_trains[0]:.60}, which is not counted."
    adapts_mlp = {"gate", "up", "down"}.intersection(recipe.lora_targets)
    if adapts_mlp and model.shape and model.shape.experts > 1:
        problem = "PEFT adapts every expert for these targets, and what that takes is not counted"
        return f"{problem}. To leave the experts alone, give --lora-targets q,k,v,o."
    return None


def unknown_size_reason(args: argparse.Namespace, model: Model, recipe: Recipe) -> str | None:
    """Return a sentence if the job would keep a checkpoint's weights quantized in a format of unknown size, or None.

    Full training, or a --precision, replaces the stored format.
    """
    config = model.config or {}
    if args.precision or recipe.mode == "train" or not config.get("quantization_config"):
        return None
    problem = (
        unknown_method_reason(config) if model.shape else "The checkpoint is quantized, and its layers are unknown."
    )
    return f"{problem} Give --precision to count it in that precision." if problem else None


def job_of(args: argparse.Namespace, model: Model, half_precision: str) -> tuple[TrainingJob, list[str]]:
    """Return the job that the flags describe, and notes for the user on whatever was not taken as given.

    `half_precision` is the 16-bit precision that the GPU has: "bf16" or "fp16".
    """
    recipe, notes = recipe_of(args, model, half_precision)
    heaviest = _heaviest_recipe(args, model, recipe)
    job = TrainingJob(
        recipe,
        heavier=None if heaviest == recipe else heaviest,
        uncounted=_uncounted_memory(args, model, recipe),
        needs_precision=args.precision is not None or recipe.precision == "fp8",
    )
    return job, notes
