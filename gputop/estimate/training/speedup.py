"""Predict how much faster a transformer trains without checkpointing, eager attention or quantized weights."""

from functools import lru_cache

from gputop.catalog import Card
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.machine import REFERENCE
from gputop.estimate.training.compute_time import can_run, embedding_block, gpu_rates, layer_block, output_block
from gputop.estimate.training.fitted import FITTED

CACHED = 256
# The ends of each range, as multiples of the predicted time saved. Checkpointing's are assumed: it saves one pass at
# most, and less where a job spends time on other things. The others were chosen with the published
# pairs of benchmarks/setting_gains.py in view.
CHECKPOINTING_SPREAD, ATTENTION_SPREAD, QUANTIZATION_SPREAD = (0.4, 1.15), (0.4, 2.2), (0, 2)
# In the longest published pairs, eager attention costs the time of moving about 110 bytes for each score, which is this
# many times what the step's model counts. Even on the shortest inputs it is slower, since it launches more kernels.
EAGER_TRAFFIC_FACTOR, LEAST_FUSED_SPEEDUP = 2.3, 1.2
# 4-bit weights are unpacked for every pass, which takes as long as computing on this many tokens. They cost a further
# share of the time however many tokens the pass has. Both come from the published pairs, none under 200 tokens.
UNPACKING_TOKENS, QUANTIZED_COST_SHARE, FEWEST_TOKENS = 85, 0.1, 200


def _step_s(shape: Shape, card: Card | None, recipe: Recipe) -> float:
    """Return the time of one optimizer step on one GPU. The reference GPU stands in for a card that is unknown."""
    if card is None or not can_run(card, recipe.precision):
        card = REFERENCE
    kernels = FITTED.kernels
    rates = gpu_rates(card, recipe.precision, kernels)
    blocks = [
        *[layer_block(shape, recipe, rates, kernels)] * shape.layers,
        embedding_block(shape, recipe, rates, kernels),
        output_block(shape, recipe, rates, kernels, shape.has_tied_output),
    ]
    return sum(recipe.accumulation * block.compute_s + block.update_s for block in blocks)


def _with_range(speedup: float, spread: tuple[float, float]) -> Estimate:
    """Return a speedup with a range whose ends are those multiples of its gain over 1."""
    gain = max(speedup - 1, 0)
    return Estimate(1 + gain, 1 + spread[0] * gain, 1 + spread[1] * gain)


@lru_cache(maxsize=CACHED)
def speedup_without_checkpointing(shape: Shape, card: Card | None, recipe: Recipe) -> Estimate:
    """Predict the speedup from keeping the activations, so that no layer runs forward twice."""
    speedup = _step_s(shape, card, recipe) / _step_s(shape, card, recipe._replace(checkpointing=False))
    return _with_range(speedup, CHECKPOINTING_SPREAD)


@lru_cache(maxsize=CACHED)
def speedup_with_fused_attention(shape: Shape, card: Card | None, recipe: Recipe) -> Estimate:
    """Predict the speedup from PyTorch's fused attention (sdpa) in place of eager attention."""
    speedup = _step_s(shape, card, recipe) / _step_s(shape, card, recipe._replace(attention="sdpa"))
    return _with_range(max(1 + EAGER_TRAFFIC_FACTOR * (speedup - 1), LEAST_FUSED_SPEEDUP), ATTENTION_SPREAD)


def speedup_without_quantization(tokens_per_pass: float) -> Estimate:
    """Predict the speedup of LoRA on 16-bit weights over LoRA on 4-bit weights, for a batch of that many tokens."""
    speedup = 1 + QUANTIZED_COST_SHARE + UNPACKING_TOKENS / max(tokens_per_pass, FEWEST_TOKENS)
    return _with_range(speedup, QUANTIZATION_SPREAD)
