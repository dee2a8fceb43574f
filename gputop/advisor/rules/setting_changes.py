"""The settings that cost a training job speed, and what turning each off would gain."""

import re

from gputop.advisor.observation import Observation
from gputop.advisor.training_model import possible_recipes
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.running_job import RecipeChange
from gputop.estimate.models.shape import Shape
from gputop.estimate.models.sizes import shape_of_size
from gputop.estimate.ranges import Estimate
from gputop.estimate.training.speedup import (
    speedup_with_fused_attention,
    speedup_without_checkpointing,
    speedup_without_quantization,
)
from gputop.samples.settings import Value

CHECKPOINTING, ATTENTION, QUANTIZATION = "gradient_checkpointing", "attention", "quantization"
FASTER_VALUES: dict[str, Value] = {CHECKPOINTING: False, ATTENTION: "sdpa", QUANTIZATION: "none"}
RULE_OF = {CHECKPOINTING: "gradient-checkpointing", ATTENTION: "attention", QUANTIZATION: "quantization"}
STAND_IN_SIZE = "1b"  # of the model whose speedups are given for an unknown one
# Gemma caps its attention scores and gpt-oss has attention sinks, which sdpa cannot compute. The others lack it.
_NEEDS_EAGER_ATTENTION = re.compile(r"(?i)gemma|gpt-oss|t5|deberta")
# With an adapter, these load unquantized weights in 16 bits, or are told to by the lines that gputop writes for them.
_LOAD_16_BIT_WEIGHTS = ("axolotl", "LLaMA-Factory", "torchtune", "TRL")


def needs_eager_attention(observation: Observation) -> bool:
    """Return whether the job's model would compute something else with fused attention, or has none."""
    dimensions = observation.settings.model_dimensions
    if dimensions and dimensions.layers:
        return dimensions.fused_attention != "sdpa" or dimensions.capped_logits
    return bool(_NEEDS_EAGER_ATTENTION.search(observation.settings.value("model") or ""))


def costly_settings(observation: Observation) -> list[str]:
    """Return the names of the job's settings that cost speed and that could be turned off, memory aside."""
    settings = observation.settings
    if observation.workload.kind in ("infer", "llm-decode"):
        return []
    is_costly = {
        CHECKPOINTING: settings.value(CHECKPOINTING) is True,
        ATTENTION: settings.value(ATTENTION) == "eager" and not needs_eager_attention(observation),
        QUANTIZATION: settings.value(QUANTIZATION) in ("4bit", "8bit") and observation.workload.kind == "train",
    }
    return [name for name, costs in is_costly.items() if costs and RULE_OF[name] not in observation.config.mute]


def recipe_change(observation: Observation, names: frozenset[str]) -> RecipeChange:
    """Return what the estimator has to change when the job's settings with these names get their faster values."""
    settings = observation.settings
    loads_16_bits = settings.value("weights_dtype") in ("fp16", "bf16") or settings.program in _LOAD_16_BIT_WEIGHTS
    return RecipeChange(CHECKPOINTING in names, ATTENTION in names, QUANTIZATION in names, loads_16_bits)


def speedup_of(observation: Observation, name: str) -> Estimate:
    """Predict the speedup from giving the setting with that name its faster value, and changing nothing else."""
    shape, recipe = _likeliest_model(observation)
    if name == CHECKPOINTING:
        return speedup_without_checkpointing(shape, observation.card, recipe)
    if name == ATTENTION:
        return speedup_with_fused_attention(shape, observation.card, recipe)
    return speedup_without_quantization(recipe.batch * recipe.seq_len)


def _likeliest_model(observation: Observation) -> tuple[Shape, Recipe]:
    """Return the job's likeliest model and settings, with a typical model if its own is unknown."""
    if model := observation.training_model:
        return model.shapes[0], model.recipes[0]
    shape = shape_of_size(STAND_IN_SIZE)
    assert shape
    return shape, possible_recipes(observation.settings, shape, ranks=1)[0]
