"""Find what the flags of gputop fit leave open, where the choice changes the memory that a job takes."""

import argparse

from gputop.cli.training_job.flags import recipe_of
from gputop.estimate.memory.job import TrainingJob
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import quantization
from gputop.estimate.models.config import has_tower, text_part
from gputop.estimate.models.model import Model
from gputop.estimate.models.quantization import large_unquantized_module, unknown_method_reason


def _is_stored_in_fp32(model: Model) -> bool:
    parts = (model.config or {}, text_part(model.config or {}))
    return next((part[key] for part in parts for key in ("dtype", "torch_dtype") if part.get(key)), None) == "float32"


def _heaviest(args: argparse.Namespace, model: Model, recipe: Recipe) -> Recipe:
    """Return the recipe with each open setting at the usual value that takes more memory."""
    if args.precision in (None, "fp8") and args.mixed is None and recipe.precision in ("bf16", "fp16"):
        loads_in_fp32 = _is_stored_in_fp32(model) and not quantization(model.shape, recipe)  # as transformers does
        if recipe.mode == "infer":
            recipe = recipe._replace(precision="fp32") if loads_in_fp32 else recipe
        elif recipe.mode == "train" or loads_in_fp32:  # most trainers keep what learns in fp32
            recipe = recipe._replace(mixed=True)
    if args.images is None and not recipe.images and model.shape and model.shape.tower:
        recipe = recipe._replace(images=1)
    return recipe


def _uncounted(args: argparse.Namespace, model: Model, recipe: Recipe) -> str | None:
    """Return a sentence on memory that the job takes and that neither the formula nor a trace counts."""
    config, shape = model.config or {}, model.shape
    if has_tower(config) and args.images != 0 and not (shape and shape.tower):
        return "The model also takes images or sound, and the memory for those is unknown. For text, give --images 0."
    is_as_stored = shape and shape.quantized and quantization(shape, recipe) == shape.quantized
    if is_as_stored and (module := large_unquantized_module(config)):
        return f"The checkpoint leaves modules such as {module:.60} unquantized, and they are counted as quantized."
    if recipe.mode not in ("lora", "qlora"):
        return None
    if model.adapter and model.adapter.also_trains:
        return f"The adapter also trains {model.adapter.also_trains[0]:.60}, which is not counted."
    if shape and shape.experts > 1 and {"gate", "up", "down"} & set(recipe.lora_targets):
        problem = "PEFT adapts every expert for these targets, and what that takes is not counted"
        return f"{problem}. To leave the experts alone, give --lora-targets q,k,v,o."
    return None


def unknown_size(args: argparse.Namespace, model: Model, recipe: Recipe) -> str | None:
    """Return a sentence if the job would hold the weights as they are stored, in a form whose size is unknown."""
    config = model.config or {}
    if args.precision or recipe.mode == "train" or not config.get("quantization_config"):
        return None
    problem = (
        unknown_method_reason(config) if model.shape else "The checkpoint is quantized, and its layers are unknown."
    )
    return problem and f"{problem} Give --precision to count it in that precision."


def job_of(args: argparse.Namespace, model: Model, half: str) -> tuple[TrainingJob, list[str]]:
    """Return the job, with notes on what was not taken as given. `half` is the 16-bit precision that the GPU has."""
    recipe, notes = recipe_of(args, model, half)
    heaviest = _heaviest(args, model, recipe)
    needs_precision = args.precision is not None or recipe.precision == "fp8"
    return TrainingJob(
        recipe, None if heaviest == recipe else heaviest, _uncounted(args, model, recipe), needs_precision
    ), notes
