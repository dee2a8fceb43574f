"""The time that one GPU computes on one micro-batch: matrix products, attention, memory traffic and launches."""

from functools import lru_cache
from math import hypot
from typing import NamedTuple

from gputop.catalog import Card
from gputop.commands.plan.parameters import Kernels
from gputop.estimate.memory.groups import output_tokens, tower_group
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import adapter_parameters, compute_bytes
from gputop.estimate.models.shape import Shape
from gputop.estimate.speed.fitted import FITTED as ADVISOR
from gputop.estimate.speed.machine import FP32_TFLOPS_PER_SM_GHZ, REFERENCE, machine, supports
from gputop.estimate.speed.roofline import POWER_KNEE, held_clock

# No run speaks of these. They are counted from what the kernels do.
SHARED_LANES = 0.7  # of the fp32 peak, where half of the lanes also do the integer work
FUSED_BACKWARD = 2.5  # a fused attention kernel computes its scores again
EAGER_SCORE_MOVES = 8  # scale, mask, softmax and dropout each read and write the scores
UNPACKING_BYTES = 4.5  # a 4-bit weight is read, written in 16 bits, and read again
ADAPTER_MOVES = 6  # an adapter reads its input, and scales and adds its output
ADAPTER_LAUNCHES = 0.1  # of a layer's own
UPDATE_MOVES = {"sgd": 3, "sgd-momentum": 8, "adamw8bit": 4, "none": 0}  # of each weight, in an optimizer step
ADAM_MOVES = 14  # between the fused kernel's 7 and the multi-tensor default's 20


class Rates(NamedTuple):
    """For each second."""

    layer_flops: float
    output_flops: float  # fp8 is for the layers alone
    attention_flops: float
    moved_bytes: float


class Block(NamedTuple):
    """One GPU's share of a layer, the embedding or the output."""

    compute_s: float  # forward and backward, of one micro-batch
    parameters: float
    trained: float
    update_s: float = 0  # the optimizer's, were it not sharded


def can_run(card: Card, precision: str) -> bool:
    return supports(card, precision) and machine(card, precision, False) is not None


def weight_bytes(recipe: Recipe) -> int:
    return 4 if recipe.mixed else compute_bytes(recipe)


@lru_cache(maxsize=1024)
def rates(card: Card, precision: str, k: Kernels) -> Rates:
    """The clock under a power limit, and the cost of ECC, are the advisor's."""
    on, shared = machine(card, "fp16", False), ADVISOR.constants
    assert on
    assert card.fp32_tflops
    narrow_tflops = on.narrow_rate * (REFERENCE.fp16_tflops or 0)
    if precision == "fp32" or on.no_tensor_cores:
        tflops = card.fp32_tflops * held_clock(on, shared) * SHARED_LANES**on.shared_lanes
    else:
        watts = (card.tdp_w or narrow_tflops) / narrow_tflops / k.watts_per_tflop * k.generation**on.generation
        peak_tflops = (precision == "tf32" and card.tf32_tflops) or narrow_tflops
        tflops = peak_tflops * (1 + watts**-POWER_KNEE) ** (-k.power_exponent / POWER_KNEE)
    flops = 1e12 * tflops * k.matrix
    sm_ghz = (card.sms or 0) * (card.boost_mhz or 0) / 1000 or card.fp32_tflops / FP32_TFLOPS_PER_SM_GHZ
    softmax_flops = 1e12 * k.attention * sm_ghz * held_clock(on, shared)
    return Rates(
        layer_flops=flops * (2 * k.fp8 if precision == "fp8" else 1),
        output_flops=flops,
        attention_flops=(flops**-POWER_KNEE + softmax_flops**-POWER_KNEE) ** (-1 / POWER_KNEE),
        moved_bytes=1e9 * (card.bandwidth_gbs or 0) * shared.inline_ecc**on.inline_ecc,
    )


def _block(compute_s: float, parameters: float, trained: float, recipe: Recipe, rate: Rates) -> Block:
    moved_bytes = trained * weight_bytes(recipe) * UPDATE_MOVES.get(recipe.optimizer, ADAM_MOVES)
    return Block(compute_s, parameters, trained, moved_bytes / rate.moved_bytes)


def _unmasked(shape: Shape, recipe: Recipe) -> float:
    """The share of the scores that a fused kernel computes. Only flash attention knows of a sliding window."""
    if not shape.causal:
        return 1
    window = min(shape.window / recipe.seq_len, 1) if shape.window and recipe.attention == "flash" else 1
    return (1 - shape.windowed_layers / shape.layers * (1 - window) ** 2) / 2


def _mean_work(shape: Shape, recipe: Recipe) -> tuple[float, float, float]:
    """Return the mean over the layers of a sample's tokens, of a head's scores, and of those that are not masked."""
    length = recipe.seq_len
    if not shape.encoder_layers:
        scores = length**2 * (1 - shape.recurrent.layers / shape.layers if shape.recurrent else 1)
        return length, scores, scores * _unmasked(shape, recipe)
    source, target = shape.encoder_tokens or length, output_tokens(shape, recipe)
    encoder = shape.encoder_layers / shape.layers
    scores = encoder * source**2 + (1 - encoder) * target * (source + target)
    return encoder * source + (1 - encoder) * target, scores, scores - (1 - encoder) * target**2 / 2


def layer(shape: Shape, recipe: Recipe, rate: Rates, k: Kernels) -> Block:
    """Backward is two passes of products, or one where the weights are frozen. Checkpointing repeats the forward."""
    sample_tokens, all_scores, unmasked_scores = _mean_work(shape, recipe)
    tokens, split, size = recipe.batch * sample_tokens, recipe.tensor, compute_bytes(recipe)
    adapters = 0 if recipe.mode == "train" else len(recipe.lora_targets)
    forwards = 1 + recipe.checkpointing
    passes = forwards + (1 if adapters else 2)
    parameters = shape.body_parameters / shape.layers / split
    active = parameters - (shape.parameters - shape.active_parameters) / shape.layers / split
    matrix_s = passes * 2 * active * tokens / rate.layer_flops

    scores = recipe.batch * (all_scores if recipe.attention == "eager" else unmasked_scores) * shape.heads / split
    if recipe.attention == "eager":
        products_s = 4 * scores * shape.head_size / rate.output_flops
        attention_s = (forwards + 2) * (products_s + scores * size * EAGER_SCORE_MOVES / rate.moved_bytes)
    else:
        flops = (forwards + FUSED_BACKWARD) * 4 * scores * shape.head_size
        attention_s = flops / rate.attention_flops

    inner = (shape.active_experts * shape.mlp + shape.shared_mlp) * (2 if shape.gated else 1) / split
    activations = tokens * (k.traffic * (shape.hidden + inner / 4) + adapters * ADAPTER_MOVES * shape.hidden)
    weights_bytes = passes * parameters * (UNPACKING_BYTES if recipe.mode == "qlora" else weight_bytes(recipe))
    traffic_s = ((forwards + 2) * activations * size + weights_bytes) / rate.moved_bytes

    launches = (1 + adapters * ADAPTER_LAUNCHES) * (1 + shape.experts) / 2
    host_s = (forwards + 2) * launches * k.launch_ms / 1000
    trained = adapter_parameters(shape, recipe) / shape.layers / split if adapters else parameters
    return _block(hypot(matrix_s + attention_s + traffic_s, host_s), parameters, trained, recipe, rate)


def embedding(shape: Shape, recipe: Recipe, rate: Rates, k: Kernels) -> Block:
    """Return all that comes before the layers: the embeddings, and a tower with its work on the images."""
    parameters = (shape.embedding_parameters + shape.table_parameters) / recipe.tensor + shape.tower_parameters
    tower_s = 0.0
    if shape.tower and (group := tower_group(shape, recipe)):
        images = recipe._replace(batch=recipe.batch * recipe.images, seq_len=group.tokens // recipe.images, tensor=1)
        tower_s = group.layers * layer(shape.tower, images, rate, k).compute_s
    return _block(tower_s, parameters, parameters * (recipe.mode == "train"), recipe, rate)


def output(shape: Shape, recipe: Recipe, rate: Rates, k: Kernels, shares_embedding: bool) -> Block:
    trains, logits = recipe.mode == "train", shape.output_parameters / shape.hidden / recipe.tensor
    token_s = (3 if trains else 2) * 2 * logits * shape.hidden / rate.output_flops
    token_s += logits * k.logits * compute_bytes(recipe) / rate.moved_bytes
    parameters = 0 if shares_embedding and shape.labels is None else logits * shape.hidden
    return _block(recipe.batch * output_tokens(shape, recipe) * token_s, parameters, parameters * trains, recipe, rate)
