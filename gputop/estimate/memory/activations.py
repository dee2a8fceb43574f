"""Bytes for each token: what the operators of a transformers model keep for the backward pass, or hold at once."""

from typing import Literal

from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import FP32, compute_bytes, lora_matrices, stream_bytes
from gputop.estimate.models.shape import Shape

MASK = 1  # CUDA's dropout keeps a boolean
# Tensors that an activation keeps beside its result. Some are written out in Python, an operator at a time.
_KEPT_BY = {"relu": 0, "gelu_new": 4, "gelu_fast": 7, "quick_gelu": 2, "gelu_python": 3}
_WIDENED_BY = {"gelu_new": 3, "relu2": 2}  # how many of them are in fp32 under autocast, which takes a power so
LOSS_CHUNKS = 8  # torchtune's
# Without the flash-linear-attention package, transformers computes linear attention in fp32, an operator at a time.
# These count its tensors that are as wide as the values, and were read off traces.
LINEAR_KEPT_TENSORS, LINEAR_WORKING_TENSORS = 20, 14
# A layer has attention over everything, attention under the mask of a window, or linear attention.
Kind = Literal["full", "masked", "linear"]


def _routed_width(shape: Shape) -> int:
    """Return the width of a token's copies, one for each expert that computes on it."""
    return shape.hidden * _experts_run(shape) if shape.experts > 1 else 0


def _experts_run(shape: Shape) -> int:
    return shape.experts if shape.runs_every_expert else shape.active_experts


def _widths(shape: Shape, recipe: Recipe) -> tuple[float, float, float]:
    """Of the queries, the keys and the MLPs that a token meets, on one GPU."""
    mlp = _experts_run(shape) * shape.mlp + shape.shared_mlp
    keys = max(shape.kv_heads / recipe.tensor, 1) * shape.head_size
    return shape.heads * shape.head_size / recipe.tensor, keys, mlp / recipe.tensor


def _scores(shape: Shape, recipe: Recipe) -> float:
    """Only eager attention writes them out."""
    return shape.heads * recipe.seq_len / recipe.tensor if recipe.attention == "eager" else 0


def _linear_width(shape: Shape, recipe: Recipe) -> float:
    return shape.recurrent.width / recipe.tensor if shape.recurrent else 0


def _kept_by_attention(shape: Shape, recipe: Recipe, kind: Kind) -> float:
    compute, stream = compute_bytes(recipe), stream_bytes(recipe)
    queries, keys, _ = _widths(shape, recipe)
    if kind == "linear":
        return FP32 * LINEAR_KEPT_TENSORS * _linear_width(shape, recipe)
    kept = 2 * compute * (queries + keys)
    if scores := _scores(shape, recipe):
        softmax = FP32 if shape.wide_softmax or stream > compute else compute
        after = MASK + compute if shape.attention_dropout else compute * (softmax > compute)
        kept = 4 * compute * queries + scores * (softmax + after + compute * shape.attention_sinks)
    elif kind == "masked":  # sdpa keeps the mask as numbers, and with a mask it takes no grouped keys
        kept = compute * (4 * queries + recipe.seq_len)
    elif shape.position_bias:
        kept += compute * shape.heads * recipe.seq_len / recipe.tensor
    if shape.fused_qkv and shape.causal and not (shape.rotary or recipe.checkpointing):
        # The queries keep the whole product alive, and the cache, which is on by default, copies the rest.
        kept += 2 * compute * keys
    return kept


def kept_by_cross_attention(shape: Shape, recipe: Recipe, source_tokens: int, target_tokens: int) -> float:
    """Return the bytes for a whole sample, whose target has the queries and whose source has the keys and values."""
    compute, stream = compute_bytes(recipe), stream_bytes(recipe)
    keys = _widths(shape, recipe)[1]
    inputs_stay = recipe.mode in ("train", "qlora")
    norm = FP32 + stream * (recipe.mode == "train") if shape.rms_norm else stream
    attention = _kept_by_attention(shape, recipe._replace(seq_len=source_tokens), "full") - 2 * compute * keys
    for_target = attention + shape.hidden * (norm + compute * inputs_stay + MASK * shape.dropout)
    cast_copies = 2 * shape.hidden if inputs_stay and stream > compute else 0
    return target_tokens * for_target + source_tokens * compute * (2 * keys + cast_copies)


def kept_by_layer(shape: Shape, recipe: Recipe, kind: Kind) -> float:
    compute, stream, hidden = compute_bytes(recipe), stream_bytes(recipe), shape.hidden
    queries, keys, mlp = _widths(shape, recipe)
    trains = recipe.mode == "train"
    inputs_stay = trains or recipe.mode == "qlora"  # a frozen matrix needs no input, but bitsandbytes has kept it

    norm = FP32 + stream * trains if shape.rms_norm else stream
    kept = norm * (shape.norms * hidden + (queries + keys) * shape.head_norm) + 2 * MASK * hidden * shape.dropout
    if inputs_stay:  # autocast makes a copy for each matrix
        copies = (1 if shape.fused_qkv else 3) + 1 + shape.gated if stream > compute else min(shape.norms, 2)
        kept += compute * hidden * copies
    if not trains:  # each adapter casts its input to fp32
        inputs = [size for size, _ in lora_matrices(shape, recipe)]
        kept += (compute if stream > compute else FP32) * (sum(inputs) + recipe.lora_rank * len(inputs))

    kept += _kept_by_attention(shape, recipe, kind)

    inside = _KEPT_BY.get(shape.activation, 1)
    widened = (stream - compute) * _WIDENED_BY.get(shape.activation, 0)
    result = 2 + inputs_stay if shape.gated else inputs_stay or not inside
    dropped = (MASK + compute * (inputs_stay and not inside)) * shape.mlp_dropout
    routed = 3 * _routed_width(shape)  # gathered, computed and weighted
    return kept + mlp * (compute * (inside + result) + widened + dropped) + compute * routed


def backward_in_layer(shape: Shape, recipe: Recipe) -> float:
    """The gradients in flight, on top of what the layer kept."""
    compute, mlp = compute_bytes(recipe), _widths(shape, recipe)[2]
    return stream_bytes(recipe) * shape.hidden + max(2 * compute * mlp, 2 * compute * _scores(shape, recipe))


def held_by_loss(shape: Shape, recipe: Recipe) -> float:
    """As the backward pass begins: the log-probabilities, their gradient and that of the logits."""
    compute, hidden = compute_bytes(recipe), shape.hidden
    last_norm = (FP32 + compute if shape.rms_norm else stream_bytes(recipe)) * hidden + compute * hidden
    if shape.labels is not None:
        return last_norm
    wide = FP32 if recipe.mixed or (shape.causal and not shape.encoder_layers) else compute
    logit = 2 * compute + 3 * wide / LOSS_CHUNKS if recipe.chunked_loss else 3 * wide
    if recipe.optimizer == "none":  # nothing is learnt, so there is no loss: the two passes run as when they are timed
        logit = 2 * compute
    return last_norm + (logit + compute * shape.capped_logits) * shape.vocabulary / recipe.tensor


def held_in_inference(shape: Shape, recipe: Recipe, kind: Kind) -> float:
    """At the widest point of a layer, with the embeddings, the layer's input, the residual and its norm."""
    compute = compute_bytes(recipe)
    queries, keys, mlp = _widths(shape, recipe)
    in_mlp = compute * mlp * max(2 + shape.gated, min(_KEPT_BY.get(shape.activation, 1), 4))
    if routed := _routed_width(shape):  # the copies wait beside the MLP, and its results are sorted back and weighted
        in_mlp = max(in_mlp + compute * routed, 4 * compute * routed)
    in_attention = compute * (3 * queries + 2 * keys) + compute * _scores(shape, recipe) * shape.attention_sinks
    in_attention += _scores(shape, recipe) * (
        compute + (2 * FP32 if shape.wide_softmax and compute < FP32 else compute)
    )
    if kind == "linear":
        in_attention = FP32 * LINEAR_WORKING_TENSORS * _linear_width(shape, recipe)
    elif kind == "masked":
        in_attention += compute * (2 * queries + recipe.seq_len)
    elif shape.position_bias:
        in_attention += 2 * compute * shape.heads * recipe.seq_len / recipe.tensor
    mask = MASK * recipe.seq_len if kind == "masked" else 0
    return 4 * stream_bytes(recipe) * shape.hidden + mask + max(in_mlp, in_attention)
