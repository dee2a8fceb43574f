"""Count the activations of a transformers model, in bytes for each token on one GPU.

In training, these are the tensors that its operators save for the backward pass. In inference, they are the tensors
that are alive at the same time.
"""

from typing import Literal, NamedTuple

from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import (
    FP32,
    lora_matrices,
    matmul_element_bytes,
    residual_element_bytes,
    uses_autocast,
)
from gputop.estimate.models.shape import Shape

MASK_BYTES = 1  # CUDA's dropout saves a boolean for each element
# How many tensors an activation function saves beside its result; 1 if it is not listed. Those that save more are
# written in Python, an operator at a time.
_SAVED_BY_ACTIVATION = {"relu": 0, "gelu_new": 4, "gelu_fast": 7, "quick_gelu": 2, "gelu_python": 3}
_SAVED_IN_FP32 = {"gelu_new": 3, "relu2": 2}  # how many of them are fp32 under autocast, which runs pow() in fp32
MOST_LIVE_ACTIVATION_TENSORS = 4  # without a backward pass, earlier intermediate results are freed
LOSS_CHUNKS = 8  # as in torchtune
# Without the flash-linear-attention package, transformers computes linear attention in fp32, an operator at a time.
# These count its tensors that are as wide as the values, and were read off traces.
LINEAR_SAVED_TENSORS, LINEAR_WORKING_TENSORS = 20, 14
# A layer has attention over everything, attention under the mask of a sliding window, or linear attention.
AttentionKind = Literal["full", "masked", "linear"]


class _Widths(NamedTuple):
    """The number of elements that one token has in each of a layer's tensors, on one GPU."""

    queries: float
    keys: float  # the values are as wide
    mlp: float  # summed over the experts that compute on the token
    routed: int  # the token's copies, one for each of those experts; 0 in a dense model
    scores: float  # 0 unless attention is eager, as fused kernels never store them
    linear_values: float  # of linear attention


def _widths(shape: Shape, recipe: Recipe) -> _Widths:
    """Return the widths of a layer's tensors, divided among the GPUs of tensor parallelism."""
    experts_run = shape.experts if shape.runs_every_expert else shape.active_experts
    return _Widths(
        queries=shape.heads * shape.head_size / recipe.tensor,
        keys=max(shape.kv_heads / recipe.tensor, 1) * shape.head_size,
        mlp=(experts_run * shape.mlp + shape.shared_mlp) / recipe.tensor,
        routed=shape.hidden * experts_run if shape.experts > 1 else 0,
        scores=shape.heads * recipe.seq_len / recipe.tensor if recipe.attention == "eager" else 0,
        linear_values=shape.recurrent.width / recipe.tensor if shape.recurrent else 0,
    )


def _saves_matrix_inputs(recipe: Recipe) -> bool:
    """Say whether linear layers save their inputs for the backward pass.

    Trained layers do. LoRA's frozen layers need not, but the bitsandbytes layers of QLoRA do anyway.
    """
    return recipe.mode in ("train", "qlora")


def _norm_element_bytes(shape: Shape, recipe: Recipe) -> int:
    """Return the bytes that a norm saves for each element of its input."""
    if not shape.rms_norm:
        return residual_element_bytes(recipe)
    # RMS norm saves its input in fp32, and also the normalized values if its weight is trained.
    return FP32 + residual_element_bytes(recipe) if recipe.mode == "train" else FP32


def _eager_score_bytes(shape: Shape, recipe: Recipe) -> int:
    """Return the bytes that eager attention saves for each score."""
    element_bytes = matmul_element_bytes(recipe)
    softmax_bytes = FP32 if shape.wide_softmax or uses_autocast(recipe) else element_bytes
    total = softmax_bytes
    if shape.attention_dropout:  # dropout saves its mask and its result
        total += MASK_BYTES + element_bytes
    elif softmax_bytes > element_bytes:  # the softmax, cast back to 16 bits
        total += element_bytes
    if shape.attention_sinks:  # the scores are copied, to add a column for the sinks
        total += element_bytes
    return total


def _saved_by_attention(shape: Shape, recipe: Recipe, kind: AttentionKind, widths: _Widths) -> float:
    """Return the bytes for each token that a layer's attention saves for the backward pass.

    `kind` is "masked" under a sliding window's mask. `widths` has the elements that one token has in each tensor.
    """
    if kind == "linear":
        return FP32 * LINEAR_SAVED_TENSORS * widths.linear_values
    element_bytes = matmul_element_bytes(recipe)
    # Attention saves four tensors: queries, keys, values and its output. Grouped keys and values are repeated to the
    # width of the queries by eager attention, and by sdpa when it has a mask.
    if widths.scores:  # only eager attention stores its scores
        saved = 4 * element_bytes * widths.queries + widths.scores * _eager_score_bytes(shape, recipe)
    elif kind == "masked":  # sdpa also saves a row of the mask, as numbers
        saved = element_bytes * (4 * widths.queries + recipe.seq_len)
    else:
        saved = 2 * element_bytes * (widths.queries + widths.keys)
        if shape.position_bias:
            saved += element_bytes * shape.heads * recipe.seq_len / recipe.tensor
    # Queries that are a view of one fused QKV tensor keep all of it alive. The KV cache, which is on by default,
    # then holds a second copy of the keys and values.
    queries_are_a_view = shape.fused_qkv and not shape.rotary
    fills_kv_cache = shape.causal and not recipe.checkpointing
    if queries_are_a_view and fills_kv_cache:
        saved += 2 * element_bytes * widths.keys
    return saved


def saved_by_cross_attention(shape: Shape, recipe: Recipe, source_tokens: int, target_tokens: int) -> float:
    """Return the bytes that a decoder layer's cross-attention saves for a whole sample, not for each token.

    The target's tokens have the queries, and the source's tokens have the keys and values.
    """
    element_bytes, over_source = matmul_element_bytes(recipe), recipe._replace(seq_len=source_tokens)
    widths = _widths(shape, over_source)
    keys_and_values_bytes = 2 * element_bytes * widths.keys
    attention_bytes = _saved_by_attention(shape, over_source, "full", widths) - keys_and_values_bytes
    input_bytes = element_bytes if _saves_matrix_inputs(recipe) else 0
    dropout_bytes = MASK_BYTES if shape.dropout else 0
    hidden_bytes = shape.hidden * (_norm_element_bytes(shape, recipe) + input_bytes + dropout_bytes)
    cast_source_bytes = 2 * shape.hidden * input_bytes if uses_autocast(recipe) else 0  # for the keys and the values
    return target_tokens * (attention_bytes + hidden_bytes) + source_tokens * (
        keys_and_values_bytes + cast_source_bytes
    )


def _saved_matrix_inputs(shape: Shape, recipe: Recipe) -> int:
    """Return the bytes for each token of the inputs that a layer's linear modules save for the backward pass.

    This counts the q, k, v, gate and up projections, and any LoRA adapters.
    """
    element_bytes, saved = matmul_element_bytes(recipe), 0
    if _saves_matrix_inputs(recipe):
        if uses_autocast(recipe):  # each saves a 16-bit copy of its own: q, k and v, and then gate and up
            copies = (1 if shape.fused_qkv else 3) + (2 if shape.gated else 1)
        else:  # attention and the MLP each save the result of the norm before them, which they may share
            copies = min(shape.norms, 2)
        saved += element_bytes * shape.hidden * copies
    if recipe.mode != "train":  # an adapter saves its input and its low-rank result, in fp32 unless autocast is on
        adapter_bytes = element_bytes if uses_autocast(recipe) else FP32
        saved += adapter_bytes * sum(inputs + recipe.lora_rank for inputs, _ in lora_matrices(shape, recipe))
    return saved


def _mlp_element_bytes(shape: Shape, recipe: Recipe) -> int:
    """Return the bytes that an MLP saves for the backward pass, for each element of its inner width."""
    element_bytes, saves_inputs = matmul_element_bytes(recipe), _saves_matrix_inputs(recipe)
    saved_by_activation = _SAVED_BY_ACTIVATION.get(shape.activation, 1)
    saves_own_result = saved_by_activation == 0  # ReLU saves its result, and not its input
    tensors = saved_by_activation
    if shape.gated:  # both factors of gate × up, and their product as the input of the last matrix
        tensors += 3 if saves_inputs else 2
    elif saves_inputs or saves_own_result:
        tensors += 1
    # Under autocast, some activation functions keep a few of their tensors in fp32.
    extra_fp32_bytes = (residual_element_bytes(recipe) - element_bytes) * _SAVED_IN_FP32.get(shape.activation, 0)
    total = element_bytes * tensors + extra_fp32_bytes
    if shape.mlp_dropout:
        total += MASK_BYTES
        if saves_inputs and saves_own_result:  # after dropout, the last matrix's input is no longer ReLU's result
            total += element_bytes
    return total


def saved_by_layer(shape: Shape, recipe: Recipe, kind: AttentionKind) -> float:
    """Return the bytes for each token that one layer saves for the backward pass."""
    widths = _widths(shape, recipe)
    normed_width = shape.norms * shape.hidden + (widths.queries + widths.keys if shape.head_norm else 0)
    norms = _norm_element_bytes(shape, recipe) * normed_width
    dropout_masks = 2 * MASK_BYTES * shape.hidden if shape.dropout else 0  # after attention, and after the MLP
    attention = _saved_by_attention(shape, recipe, kind, widths)
    mlp = widths.mlp * _mlp_element_bytes(shape, recipe)
    # For each expert that a token is routed to: the gathered input, the expert's output, and that output weighted.
    routed_copies = 3 * matmul_element_bytes(recipe) * widths.routed
    return norms + dropout_masks + _saved_matrix_inputs(shape, recipe) + attention + mlp + routed_copies


def backward_working_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the bytes for each token of the gradients that exist while one layer runs backward.

    They are the residual stream's gradient, and two gradients of the layer's widest tensor.
    """
    widths = _widths(shape, recipe)
    widest = max(widths.mlp, widths.scores)
    return residual_element_bytes(recipe) * shape.hidden + 2 * matmul_element_bytes(recipe) * widest


def loss_bytes(shape: Shape, recipe: Recipe) -> float:
    """Return the bytes for each token that the last norm and the loss hold as the backward pass begins."""
    element_bytes = matmul_element_bytes(recipe)
    norm_bytes = FP32 + element_bytes if shape.rms_norm else residual_element_bytes(recipe)
    last_norm_bytes = (norm_bytes + element_bytes) * shape.hidden
    if shape.labels is not None:  # a classifier has too few logits to count
        return last_norm_bytes
    is_fp32_loss = recipe.mixed or (shape.causal and not shape.encoder_layers)
    # Cross-entropy holds three tensors: the log-probabilities, their gradient and the logits' gradient.
    cross_entropy_bytes = 3 * (FP32 if is_fp32_loss else element_bytes)
    logit_bytes: float
    if recipe.optimizer == "none":  # nothing is learnt, so there is no loss: only the logits and their gradient
        logit_bytes = 2 * element_bytes
    elif recipe.chunked_loss:  # cross-entropy runs on one chunk of the tokens at a time
        logit_bytes = 2 * element_bytes + cross_entropy_bytes / LOSS_CHUNKS
    else:
        logit_bytes = cross_entropy_bytes
    if shape.capped_logits:  # the tanh that soft-caps them saves its result
        logit_bytes += element_bytes
    return last_norm_bytes + logit_bytes * shape.vocabulary / recipe.tensor


def _live_in_mlp(shape: Shape, recipe: Recipe, widths: _Widths) -> float:
    """Return the most bytes for each token that are alive at once in an MLP during inference."""
    element_bytes = matmul_element_bytes(recipe)
    activation_tensors = min(_SAVED_BY_ACTIVATION.get(shape.activation, 1), MOST_LIVE_ACTIVATION_TENSORS)
    inner_bytes = element_bytes * widths.mlp * max(3 if shape.gated else 2, activation_tensors)
    # A mixture of experts copies each token for every expert that it is routed to. One set of those copies is alive
    # while the experts run, and four while their results are sorted back into order and weighted.
    routed_bytes = element_bytes * widths.routed
    return max(inner_bytes + routed_bytes, 4 * routed_bytes)


def _live_in_attention(shape: Shape, recipe: Recipe, kind: AttentionKind, widths: _Widths) -> float:
    """Return the most bytes for each token that are alive at once in attention during inference.

    `widths` has the elements that one token has in each tensor. Its `scores` are 0 unless attention is eager.
    """
    if kind == "linear":
        return FP32 * LINEAR_WORKING_TENSORS * widths.linear_values
    element_bytes = matmul_element_bytes(recipe)
    live = element_bytes * (3 * widths.queries + 2 * widths.keys)
    if shape.attention_sinks:  # the scores are copied, to add a column for the sinks
        live += element_bytes * widths.scores
    casts_scores = shape.wide_softmax and element_bytes < FP32  # the softmax's input and result are then both fp32
    live += widths.scores * (element_bytes + (2 * FP32 if casts_scores else element_bytes))
    if kind == "masked":  # keys and values that are repeated for every head, and a row of the mask as numbers
        live += element_bytes * (2 * widths.queries + recipe.seq_len)
    elif shape.position_bias:
        live += 2 * element_bytes * shape.heads * recipe.seq_len / recipe.tensor
    return live


def inference_working_bytes(shape: Shape, recipe: Recipe, kind: AttentionKind) -> float:
    """Return the most bytes for each token that are alive at once in a layer during inference."""
    widths = _widths(shape, recipe)
    # Four tensors are as wide as the residual stream: the embeddings, the layer's input, the residual and its norm.
    stream = 4 * residual_element_bytes(recipe) * shape.hidden
    mask = MASK_BYTES * recipe.seq_len if kind == "masked" else 0
    return stream + mask + max(_live_in_mlp(shape, recipe, widths), _live_in_attention(shape, recipe, kind, widths))
