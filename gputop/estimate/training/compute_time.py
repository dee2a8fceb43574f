"""Predict how long one GPU computes on one micro-batch: matrix products, attention, memory traffic and launches."""

from functools import lru_cache
from math import hypot
from typing import NamedTuple

from gputop.catalog import Card
from gputop.estimate.memory.groups import output_tokens, tower_group
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import adapter_parameters, matmul_element_bytes, stored_bytes
from gputop.estimate.models.shape import Shape
from gputop.estimate.speed.fitted import FITTED as ROOFLINE_FIT
from gputop.estimate.speed.machine import FP32_TFLOPS_PER_SM_GHZ, REFERENCE, machine, supports
from gputop.estimate.speed.roofline import POWER_KNEE, held_clock
from gputop.estimate.training.coefficients import KernelCoefficients

FLOPS_PER_WEIGHT = 2  # for each token in a matrix product: a multiplication and an addition
FLOPS_PER_SCORE = 4  # for each element of a head: one product with the keys, and one with the values
BACKWARD_PASSES = 2  # backward is twice the work of forward: the gradients of the inputs, and of the weights
# No published run can fit the following. They are counted from what the kernels do.
SHARED_LANES_FACTOR = 0.7  # the share of the fp32 peak that is reached where half of the lanes also do the integer work
FUSED_BACKWARD_PASSES = 2.5  # a fused attention kernel computes its scores again
EAGER_SCORE_MOVES = 8  # scale, mask, softmax and dropout each read and write the scores
DEQUANTIZING_BYTES = 4.5  # a 4-bit weight is read, written in 16 bits, and read again
ADAPTER_MOVES = 6  # an adapter reads its input, and scales and adds its output
ADAPTER_LAUNCHES = 0.1  # the kernels of one adapter, as a share of a layer's
UPDATE_MOVES = {"sgd": 3, "sgd-momentum": 8, "adamw8bit": 4, "none": 0}  # reads and writes of a weight in a step
ADAM_MOVES = 14  # between the fused kernel's 7 and the multi-tensor default's 20


class GpuRates(NamedTuple):
    """The FLOPS and the memory bandwidth that one GPU sustains in one precision."""

    layer_flops: float  # in the matrix products of the layers
    output_flops: float  # in other matrix products, which do not use fp8
    attention_flops: float  # in a fused attention kernel
    moved_bytes: float  # each second, to or from its memory


class Block(NamedTuple):
    """The time and parameters of one part of a model on one GPU: a layer, the embedding or the output."""

    compute_s: float  # forward and backward, for one micro-batch
    parameters: float
    trained_parameters: float
    update_s: float = 0  # the optimizer's step, without sharding


def can_run(card: Card, precision: str) -> bool:
    """Say whether the card supports the precision, and the catalog has the figures to predict its speed."""
    return supports(card, precision) and machine(card, precision, generates=False) is not None


@lru_cache(maxsize=1024)
def gpu_rates(card: Card, precision: str, kernels: KernelCoefficients) -> GpuRates:
    """Return the FLOPS and the memory bandwidth that a GPU sustains in training, from its peak rates.

    The clock that it holds under its power limit, and the bandwidth lost to ECC, come from the roofline model in
    gputop.estimate.speed. `hardware.shared_lanes` and `hardware.inline_ecc` are 1 or 0, and so as exponents switch a
    factor on or off.
    """
    hardware, constants = machine(card, "fp16", generates=False), ROOFLINE_FIT.constants
    assert hardware
    assert card.fp32_tflops
    clock_share = held_clock(hardware, constants)
    if precision == "fp32" or hardware.no_tensor_cores:
        tflops = card.fp32_tflops * clock_share * SHARED_LANES_FACTOR**hardware.shared_lanes
    else:
        fp16_tflops = hardware.narrow_rate * (REFERENCE.fp16_tflops or 0)  # that rate is relative to the reference GPU
        peak_tflops = card.tf32_tflops if precision == "tf32" and card.tf32_tflops else fp16_tflops
        tflops = peak_tflops * _power_limited_share(card, fp16_tflops, hardware.generation, kernels)
    matmul_flops = 1e12 * tflops * kernels.matmul_share
    sm_ghz = (card.sms or 0) * (card.boost_mhz or 0) / 1000 or card.fp32_tflops / FP32_TFLOPS_PER_SM_GHZ
    softmax_flops = 1e12 * kernels.softmax_tflops_per_sm_ghz * sm_ghz * clock_share
    # Fused attention is limited by its matrix products or by its softmax, so take a smooth minimum of the two rates.
    attention_flops = (matmul_flops**-POWER_KNEE + softmax_flops**-POWER_KNEE) ** (-1 / POWER_KNEE)
    return GpuRates(
        layer_flops=matmul_flops * (2 * kernels.fp8_share if precision == "fp8" else 1),
        output_flops=matmul_flops,
        attention_flops=attention_flops,
        moved_bytes=1e9 * (card.bandwidth_gbs or 0) * constants.inline_ecc**hardware.inline_ecc,
    )


def _power_limited_share(card: Card, fp16_tflops: float, generation: float, kernels: KernelCoefficients) -> float:
    """Return the share of its peak that a card's power limit lets its tensor cores sustain.

    It is near 1 while the card has more watts than its peak needs, and falls smoothly once it has fewer.
    """
    watts_per_tflop = (card.tdp_w or fp16_tflops) / fp16_tflops
    power_over_need = watts_per_tflop / kernels.watts_per_tflop * kernels.generation_gain**generation
    return float((1 + power_over_need**-POWER_KNEE) ** (-kernels.power_exponent / POWER_KNEE))


def _block(compute_s: float, parameters: float, trained: float, recipe: Recipe, rates: GpuRates) -> Block:
    """Return the Block for one part of the model, with the time to update its `trained` parameters.

    The optimizer's step is limited by memory bandwidth: UPDATE_MOVES counts its reads and writes of each weight.
    """
    moved_bytes = trained * stored_bytes(recipe) * UPDATE_MOVES.get(recipe.optimizer, ADAM_MOVES)
    return Block(compute_s, parameters, trained, update_s=moved_bytes / rates.moved_bytes)


def forward_passes(recipe: Recipe) -> int:
    """Return how often a layer runs forward on a micro-batch. Checkpointing runs it a second time."""
    return 2 if recipe.checkpointing else 1


def _unmasked_share(shape: Shape, recipe: Recipe) -> float:
    """Return the share of the attention scores that a fused kernel computes.

    It skips the half above a causal mask. Only flash attention also skips what lies outside a sliding window.
    """
    if not shape.causal:
        return 1
    window_share = min(shape.window / recipe.seq_len, 1) if shape.window and recipe.attention == "flash" else 1
    outside_window = shape.windowed_layers / shape.layers * (1 - window_share) ** 2
    return (1 - outside_window) / 2


class _SampleWork(NamedTuple):
    """The tokens and attention scores of one sample in a layer, averaged over the model's layers."""

    tokens: float
    scores: float  # of one attention head
    unmasked_scores: float


def _sample_work(shape: Shape, recipe: Recipe) -> _SampleWork:
    """Average a sample's tokens and attention scores over the model's layers."""
    if not shape.encoder_layers:
        share_with_scores = 1 - shape.recurrent.layers / shape.layers if shape.recurrent else 1
        scores = recipe.seq_len**2 * share_with_scores
        return _SampleWork(recipe.seq_len, scores, scores * _unmasked_share(shape, recipe))
    source, target = shape.encoder_tokens or recipe.seq_len, output_tokens(shape, recipe)
    encoder_share = shape.encoder_layers / shape.layers
    decoder_share = 1 - encoder_share
    scores = encoder_share * source**2 + decoder_share * target * (source + target)  # with cross-attention
    masked_scores = decoder_share * target**2 / 2
    return _SampleWork(encoder_share * source + decoder_share * target, scores, scores - masked_scores)


def _attention_s(shape: Shape, recipe: Recipe, rates: GpuRates, work: _SampleWork) -> float:
    """Return the time of one layer's attention scores on a micro-batch, forward and backward."""
    if recipe.attention != "eager":
        scores = recipe.batch * work.unmasked_scores * shape.heads / recipe.tensor
        passes = forward_passes(recipe) + FUSED_BACKWARD_PASSES
        return passes * FLOPS_PER_SCORE * scores * shape.head_size / rates.attention_flops
    scores = recipe.batch * work.scores * shape.heads / recipe.tensor
    products_s = FLOPS_PER_SCORE * scores * shape.head_size / rates.output_flops
    traffic_s = scores * matmul_element_bytes(recipe) * EAGER_SCORE_MOVES / rates.moved_bytes
    return (forward_passes(recipe) + BACKWARD_PASSES) * (products_s + traffic_s)


def _activation_moves(shape: Shape, recipe: Recipe, adapters: int, kernels: KernelCoefficients) -> float:
    """Return the elements that one pass over a layer reads or writes for each token, outside its matrix products."""
    inner_width = (shape.active_experts * shape.mlp + shape.shared_mlp) * (2 if shape.gated else 1) / recipe.tensor
    # Fewer operators touch the MLP's inner tensors than the residual stream, so their width counts a quarter.
    return kernels.activation_moves * (shape.hidden + inner_width / 4) + adapters * ADAPTER_MOVES * shape.hidden


def layer_block(shape: Shape, recipe: Recipe, rates: GpuRates, kernels: KernelCoefficients) -> Block:
    """Return the compute time and the parameters of the model's average layer, on one GPU for one micro-batch.

    The time is that of the GPU's work, or of launching its kernels if the CPU is slower.
    """
    work = _sample_work(shape, recipe)
    tokens = recipe.batch * work.tokens
    adapters = 0 if recipe.mode == "train" else len(recipe.lora_targets)
    passes = forward_passes(recipe) + BACKWARD_PASSES
    weight_passes = passes - 1 if adapters else passes  # frozen weights get no gradient
    parameters = shape.body_parameters / shape.layers / recipe.tensor
    unused_expert_parameters = (shape.parameters - shape.active_parameters) / shape.layers / recipe.tensor
    matmul_s = weight_passes * FLOPS_PER_WEIGHT * (parameters - unused_expert_parameters) * tokens / rates.layer_flops

    activation_bytes = (
        passes * (tokens * _activation_moves(shape, recipe, adapters, kernels)) * matmul_element_bytes(recipe)
    )
    bytes_per_weight = DEQUANTIZING_BYTES if recipe.mode == "qlora" else stored_bytes(recipe)
    traffic_s = (activation_bytes + weight_passes * parameters * bytes_per_weight) / rates.moved_bytes
    gpu_s = matmul_s + _attention_s(shape, recipe, rates, work) + traffic_s

    # Launches are relative to a dense layer's. Half of those are its MLP's, which are repeated for each expert.
    launches = (1 + adapters * ADAPTER_LAUNCHES) * (1 + shape.experts) / 2
    launch_s = passes * launches * kernels.launch_ms / 1000
    trained = adapter_parameters(shape, recipe) / shape.layers / recipe.tensor if adapters else parameters
    return _block(hypot(gpu_s, launch_s), parameters, trained, recipe, rates)  # hypot is a soft maximum


def embedding_block(shape: Shape, recipe: Recipe, rates: GpuRates, kernels: KernelCoefficients) -> Block:
    """Return the time and parameters of all that comes before the layers: embeddings, and any image encoder.

    Only the image or audio encoder (the "tower") takes compute time. Looking up embeddings is taken to be free.
    """
    parameters = (shape.embedding_parameters + shape.table_parameters) / recipe.tensor + shape.tower_parameters
    tower_s = 0.0
    if shape.tower and (group := tower_group(shape, recipe)):
        images = recipe._replace(batch=recipe.batch * recipe.images, seq_len=group.tokens // recipe.images, tensor=1)
        tower_s = group.layers * layer_block(shape.tower, images, rates, kernels).compute_s
    return _block(tower_s, parameters, parameters if recipe.mode == "train" else 0, recipe, rates)


def output_block(
    shape: Shape, recipe: Recipe, rates: GpuRates, kernels: KernelCoefficients, shares_embedding: bool
) -> Block:
    """Return the compute time and the parameters of the output matrix and the loss, on one GPU.

    With `shares_embedding`, the matrix is tied to an embedding on the same GPU, and has no parameters of its own.
    """
    is_trained = recipe.mode == "train"
    logits = shape.output_parameters / shape.hidden / recipe.tensor  # for each token
    passes = 3 if is_trained else 2  # forward, the input's gradient, and the matrix's own if it is trained
    matmul_s = passes * FLOPS_PER_WEIGHT * logits * shape.hidden / rates.output_flops
    traffic_s = logits * kernels.logit_moves * matmul_element_bytes(recipe) / rates.moved_bytes
    compute_s = recipe.batch * output_tokens(shape, recipe) * (matmul_s + traffic_s)
    parameters = 0 if shares_embedding else logits * shape.hidden
    return _block(compute_s, parameters, parameters if is_trained else 0, recipe, rates)
