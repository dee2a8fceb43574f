"""The transformer that a job trains, with its settings in the form that `gputop fit`'s estimator takes."""

import re
from functools import lru_cache
from itertools import product
from math import ceil
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.settings import Settings
from gputop.commandline import billions_in_name
from gputop.estimate.memory.recipe import SHARDINGS, Recipe
from gputop.estimate.memory.running_job import Candidate, candidates
from gputop.estimate.memory.states import LORA_TARGETS
from gputop.estimate.models.shape import Shape
from gputop.estimate.models.sizes import shape_of_size
from gputop.estimate.models.stored import to_shape
from gputop.samples.model import ModelDimensions
from gputop.units import MIB

USUAL_LENGTH = 1024  # stands in for an unknown length of sequence where only a speed is predicted
# The vocabulary decides the size of the logits. A model that is known only by its name gets that of its family, and
# one of another family is tried with a large one and a small one.
_VOCABULARIES = {"qwen": 152_064, "llama-?3": 128_256, "gemma": 256_000, "llama-?2|tinyllama|mistral-7b": 32_000}
_OTHER_VOCABULARIES = (152_064, 32_000)
MEMORY_STEP_BYTES = 256 * MIB
CACHED = 64
# A size in such a name says too little: the model also takes images or sound, has experts, or is stored quantized.
_NOT_A_PLAIN_DECODER = re.compile(
    r"(?i)vl|vision|llava|omni|audio|[ti]2[vi]|-a[0-9]+b|[48]-?bit|gptq|awq|fp[48]|gpt-oss"
)
# These run the model on several answers for each sample, and keep other models beside it.
_PREFERENCE_TRAINING = re.compile(r"(?i)(?<![a-z])(?:dpo|orpo|kto|grpo|ppo|rloo|reward)(?![a-z])")


class TrainingModel(NamedTuple):
    """A job's model, and every way in which it may be trained as far as the job's settings tell."""

    shapes: tuple[Shape, ...]  # several if only the model's size is known. The likeliest is first
    recipes: tuple[Recipe, ...]  # likewise
    max_length: int | None

    def candidates(self, measured_bytes: float) -> tuple[Candidate, ...]:
        """Return the combinations of shape and settings that agree with the measured memory. There may be none."""
        return _candidates(self, rounded_up(measured_bytes))


def rounded_up(measured_bytes: float) -> int:
    """Return a job's measured memory in a form that seldom changes, so that what is computed from it can be cached."""
    return ceil(measured_bytes / MEMORY_STEP_BYTES) * MEMORY_STEP_BYTES


@lru_cache(maxsize=CACHED)
def _candidates(model: TrainingModel, measured_bytes: float) -> tuple[Candidate, ...]:
    """Return the candidates. A job whose settings name no adapter has none, unless its memory shows that it must."""
    found = [
        candidate
        for shape in model.shapes
        for candidate in candidates(shape, model.recipes, model.max_length, measured_bytes)
    ]
    return tuple([candidate for candidate in found if candidate.likely.mode == "train"] or found)


def training_model(job: Job) -> TrainingModel | None:
    """Return the job's model and settings, or None unless it trains a plain transformer with a known batch."""
    settings = job.settings
    is_on_preferences = settings.value("trains_on_preferences") or job.from_commands(_PREFERENCE_TRAINING.search)
    is_plain_training = settings.value("trains") is not False and not is_on_preferences
    if not (is_plain_training and settings.value("batch_size") and settings.value("model")):
        return None
    shapes = _shapes(settings.value("model"), settings.model_dimensions)
    if not shapes:
        return None
    ranks = len({placement.pid for placement in job.placements}) or 1
    return TrainingModel(shapes, possible_recipes(settings, shapes[0], ranks), settings.value("seq_len"))


@lru_cache(maxsize=CACHED)
def _shapes(name: str, dimensions: ModelDimensions | None) -> tuple[Shape, ...]:
    """Return the model's shape from its config or, without one, typical shapes for the size in its name."""
    if dimensions:
        shape = to_shape(name, dimensions)
        return (shape,) if shape else ()
    billions = billions_in_name(name)
    typical = shape_of_size(f"{billions:g}b") if billions and not _NOT_A_PLAIN_DECODER.search(name) else None
    if typical is None:
        return ()
    of_family = [size for family, size in _VOCABULARIES.items() if re.search(family, name, re.IGNORECASE)]
    return tuple(typical._replace(vocabulary=size) for size in of_family or _OTHER_VOCABULARIES)


def possible_recipes(settings: Settings, shape: Shape, ranks: int) -> tuple[Recipe, ...]:
    """Return the job's settings once for each value that its unknown ones may have, the most usual first."""
    batch = settings.value("batch_size") or 1
    is_eager = settings.value("attention") == "eager" or not (settings.get("attention") or shape.fused_attention)
    known = Recipe(
        optimizer=_optimizer(settings.value("optimizer") or "adamw"),
        batch=max(batch // ranks, 1) if settings.value("batch_is_global") else batch,
        seq_len=settings.value("seq_len") or min(USUAL_LENGTH, shape.context or USUAL_LENGTH),
        attention="eager" if is_eager else "sdpa",
        accumulation=settings.value("accumulation_steps") or 1,
        lora_rank=settings.value("lora_rank") or Recipe().lora_rank,
        lora_targets=LORA_TARGETS,
        data=ranks,
        sharding=settings.value("sharding") if settings.value("sharding") in SHARDINGS else "ddp",
        fused_optimizer=True,
    )
    checkpointing = settings.value("gradient_checkpointing")
    unknowns = product(
        _modes(settings),
        _precisions(settings),
        (False, True) if checkpointing is None else (bool(checkpointing),),
        (False, True),  # Liger and torchtune compute the loss in chunks, and no setting that gputop reads says so
    )
    return tuple(
        known._replace(mode=mode, precision=precision, mixed=mixed, checkpointing=checkpoints, chunked_loss=chunks)
        for mode, (precision, mixed), checkpoints, chunks in unknowns
    )


def _modes(settings: Settings) -> tuple[str, ...]:
    """Return the values that `Recipe.mode` may have."""
    if settings.value("quantization") in ("4bit", "8bit"):
        return ("qlora",)
    adapter = settings.value("adapter")
    if adapter is None:
        return "train", "lora"
    return ("train",) if adapter == "full" else ("lora",)


def _precisions(settings: Settings) -> tuple[tuple[str, bool], ...]:
    """Return the values that `Recipe.precision` and `Recipe.mixed` may have. fp16 is counted as bf16."""
    precision, weights = settings.value("precision"), settings.value("weights_dtype")
    if precision in ("fp32", "tf32"):
        return ((precision, False),)
    if weights in ("fp16", "bf16"):
        return (("bf16", False),)
    in_16_bits = ("bf16", True), ("bf16", False)
    return in_16_bits if precision else (*in_16_bits, ("fp32", False))


def _optimizer(name: str) -> str:
    """Return the estimator's name for an optimizer. One that it does not know is counted as AdamW."""
    if re.search("[48]_?bit", name):
        return "adamw8bit"
    return {"adafactor": "adafactor", "sgd": "sgd-momentum"}.get(name, "adamw")
