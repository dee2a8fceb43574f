"""A transformer built from a shape, which keeps the tensors that the usual code in transformers keeps.

A local variable keeps its tensor alive, so adding or removing one here can change the traced peak.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.model import ForwardResult, TraceableModel, sum_outputs, token_loss
from gputop.pytorch.trace.traced import UntraceableError

# Some are written out in Python, so that every operator keeps its input. Any other keeps one tensor, as SiLU does.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu_new": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3)))),
    "gelu_fast": lambda x: 0.5 * x * (1 + torch.tanh(x * 0.797885 * (1 + 0.044715 * x * x))),
    "gelu_python": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
DROPOUT = 0.1  # any rate above 0 saves a mask of the same size
MAX_EXCESS_PARAMETERS = 0.005  # a stand-in with this share more parameters than the model does not resemble it


class PassState(NamedTuple):
    """The state that all layers share during one forward pass."""

    eager: bool  # attention is not fused
    angles: Any = None  # the cosines and sines of rotary position embeddings
    cache: list[Any] | None = None  # the KV cache, which each attention layer adds to
    encoded: Any = None  # the encoder's output, for cross-attention


class RMSNorm(nn.Module):  # type: ignore[misc]
    """RMS norm written out as in transformers, with its fp32 temporaries."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Any) -> Any:
        x_fp32 = x.float()
        x_fp32 = x_fp32 * torch.rsqrt(x_fp32.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * x_fp32.to(x.dtype)


def _norm(shape: Shape) -> Any:
    """Return a new RMS norm or layer norm, whichever the model's description, `shape`, calls for."""
    return (RMSNorm if shape.rms_norm else nn.LayerNorm)(shape.hidden)


def _dropout(shape: Shape) -> Any:
    return nn.Dropout(DROPOUT if shape.dropout else 0.0)


def _apply_rotary(x: Any, angles: Any) -> Any:
    """Apply rotary position embeddings to queries or keys. `angles` holds the cosines and then the sines."""
    first, second = x.chunk(2, -1)
    return x * angles[0] + torch.cat((-second, first), -1) * angles[1]


class Attention(nn.Module):  # type: ignore[misc]
    """Multi-head attention, with grouped-query or latent keys and values if the model has them."""

    def __init__(self, shape: Shape, fused_qkv: bool) -> None:
        """Build the projections from the model's dimensions, `shape`. `fused_qkv` makes Q, K and V one matrix."""
        super().__init__()
        self.shape = shape
        query_width, key_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.widths = [query_width, key_width, key_width]
        self.qkv = nn.Linear(shape.hidden, sum(self.widths), bias=False) if fused_qkv else None
        # Latent attention: keys and values are projected from one short vector, and only that is cached.
        if shape.latent:
            self.to_latent = nn.Linear(shape.hidden, shape.latent, bias=False)
        if not fused_qkv:
            source_width = shape.latent or shape.hidden
            self.q = nn.Linear(shape.hidden, query_width, bias=False)
            self.k = nn.Linear(source_width, key_width, bias=False)
            self.v = nn.Linear(source_width, key_width, bias=False)
        self.o = nn.Linear(query_width, shape.hidden, bias=False)
        self.q_norm = RMSNorm(shape.head_size) if shape.head_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_size) if shape.head_norm else nn.Identity()

    def _heads(self, x: Any, source: Any) -> list[Any]:
        """Return queries from `x` and keys and values from `source`, each as (batch, heads, tokens, head size)."""
        projections = self.qkv(x).split(self.widths, -1) if self.qkv else (self.q(x), self.k(source), self.v(source))
        query, key, value = (tensor.unflatten(-1, (-1, self.shape.head_size)) for tensor in projections)
        return [tensor.transpose(1, 2) for tensor in (self.q_norm(query), self.k_norm(key), value)]

    def forward(self, x: Any, source: Any, state: PassState) -> Any:
        """Attend from `x` to `source`, which is `x` itself or the encoder's output, and add to the KV cache if any.

        It runs on fake tensors to measure memory, so it only has to allocate what the real layer does.
        """
        shape = self.shape
        dropout = DROPOUT if shape.attention_dropout and self.training else 0.0
        source = self.to_latent(source) if shape.latent else source
        query, key, value = self._heads(x, source)
        if state.angles is not None:
            query, key = _apply_rotary(query, state.angles), _apply_rotary(key, state.angles)
        if state.cache is not None:
            key, value = key.clone(), value.clone()  # a real cache copies them as it appends
            state.cache.append(source if shape.latent else (key, value))
        if state.eager:
            if (group := shape.heads // shape.kv_heads) > 1:
                key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
            weights = query @ key.mT / math.sqrt(shape.head_size)
            weights = weights.softmax(-1, dtype=torch.float32 if shape.rms_norm else None).to(query.dtype)
            attended = functional.dropout(weights, dropout) @ value
        else:
            attended = functional.scaled_dot_product_attention(query, key, value, None, dropout, True, enable_gqa=True)
        return self.o(attended.transpose(1, 2).flatten(2))


class MLP(nn.Module):  # type: ignore[misc]
    """A transformer's feed-forward block, gated or plain."""

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.activation = ACTIVATIONS.get(shape.activation, functional.silu)
        self.dropout = nn.Dropout(DROPOUT) if shape.mlp_dropout else nn.Identity()
        self.gate = nn.Linear(shape.hidden, width, bias=False) if shape.gated else None
        self.up, self.down = nn.Linear(shape.hidden, width, bias=False), nn.Linear(width, shape.hidden, bias=False)

    def forward(self, x: Any) -> Any:
        inner = self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x))
        return self.down(self.dropout(inner))


class Experts(nn.Module):  # type: ignore[misc]
    """A mixture-of-experts block in which every expert gets the same number of tokens."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.activation = shape, ACTIVATIONS.get(shape.activation, functional.silu)
        self.router = nn.Parameter(torch.empty(shape.hidden, shape.experts))
        up_width = 2 * shape.mlp if shape.gated else shape.mlp  # the gate is in the same matrix
        self.up = nn.Parameter(torch.empty(shape.experts, shape.hidden, up_width))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.mlp, shape.hidden))
        self.shared_expert = MLP(shape, shape.shared_mlp) if shape.shared_mlp else None

    def forward(self, x: Any) -> Any:
        """Route the tokens evenly, run all experts as one batched product, and sum each token's weighted results.

        It runs on fake tensors to measure memory, so the indices are zeros: only their shape matters.
        """
        tokens, experts = x.flatten(0, 1), self.shape.experts
        routing_weights = (tokens @ self.router).float().softmax(-1).topk(self.shape.active_experts).values.flatten()
        expert_inputs = tokens[torch.zeros(experts, math.ceil(len(routing_weights) / experts), dtype=torch.long)]
        inner = expert_inputs @ self.up
        if self.shape.gated:
            gate, up = inner.chunk(2, -1)
            inner = self.activation(gate) * up
        else:
            inner = self.activation(inner)
        weighted = (inner @ self.down).flatten(0, 1)[: len(routing_weights)] * routing_weights[:, None].to(x.dtype)
        mixed = weighted.view(*x.shape[:2], -1, x.shape[-1]).sum(2)
        return mixed + self.shared_expert(x) if self.shared_expert else mixed


class Layer(nn.Module):  # type: ignore[misc]
    """One transformer layer: self-attention, optional cross-attention, and an MLP or experts."""

    def __init__(self, shape: Shape, dense: bool = False, cross_attends: bool = False) -> None:
        """`dense` gives a mixture-of-experts model's layer a plain MLP. `cross_attends` adds cross-attention."""
        super().__init__()
        self.attention, self.norm = Attention(shape, shape.fused_qkv and not shape.latent), _norm(shape)
        self.cross = Attention(shape, fused_qkv=False) if cross_attends else None
        self.cross_norm = _norm(shape) if cross_attends else None
        width = shape.mlp * shape.active_experts + shape.shared_mlp
        self.mlp = Experts(shape) if shape.experts > 1 and not dense else MLP(shape, width)
        self.mlp_norm = _norm(shape) if shape.norms > 1 else None
        post_norm = [_norm(shape)] if shape.norms > 2 else []
        self.branch_end = nn.Sequential(*post_norm, _dropout(shape))  # applied to each branch before the residual sum

    def forward(self, x: Any, state: PassState) -> Any:
        """Apply the layer. With only one norm per layer, the MLP reads the same normed input as attention does."""
        normed = self.norm(x)
        x = x + self.branch_end(self.attention(normed, normed, state))
        if self.cross and self.cross_norm:
            x = x + self.branch_end(self.cross(self.cross_norm(x), state.encoded, state))
        normed = self.mlp_norm(x) if self.mlp_norm else normed
        return x + self.branch_end(self.mlp(normed))


class Transformer(nn.Module):  # type: ignore[misc]
    """A decoder, encoder, encoder-decoder or vision transformer that stands in for a model in a memory trace."""

    def __init__(self, shape: Shape) -> None:
        """Build the layers from the model's dimensions, `shape`, and one flat tensor for its remaining parameters."""
        super().__init__()
        self.shape, patch, cross_attends = shape, shape.patch, shape.encoder_layers > 0
        self.embedding = (
            nn.Conv2d(3, shape.hidden, patch, patch) if patch else nn.Embedding(shape.vocabulary, shape.hidden)
        )
        self.encoder = nn.ModuleList(Layer(shape) for _ in range(shape.encoder_layers))
        depth = shape.layers - shape.encoder_layers
        self.layers = nn.ModuleList(Layer(shape, index < shape.dense_layers, cross_attends) for index in range(depth))
        self.norm, self.dropout = _norm(shape), _dropout(shape)
        outputs = shape.vocabulary if shape.labels is None else shape.labels
        self.output = nn.Linear(shape.hidden, outputs, bias=False) if outputs else nn.Identity()
        if shape.tied and shape.labels is None:
            self.output.weight = self.embedding.weight
        # These stand for biases, position embeddings and whatever else the real model holds.
        other_parameters = shape.parameters - sum(parameter.numel() for parameter in self.parameters())
        self.other_parameters = nn.Parameter(torch.empty(max(0, other_parameters)))

    def _embed_dummy_batch(self, batch: int, length: int) -> Any:
        """Return the embeddings of a dummy batch: `length` tokens, or a square image of about that many patches."""
        if self.shape.patch:
            side = math.isqrt(length) * self.shape.patch
            return self.embedding(self.other_parameters.new_empty(batch, 3, side, side)).flatten(2).mT.contiguous()
        return self.embedding(torch.zeros(batch, length, dtype=torch.long))

    def _with_cache_and_angles(self, state: PassState, embedded: Any, length: int, recipe: Recipe) -> PassState:
        """Return `state` with an empty KV cache and the rotary cosines and sines added, if the model has them."""
        if not self.shape.causal:
            return state
        if not (self.training and recipe.checkpointing):  # the cache is on by default, even in training
            state = state._replace(cache=[])
        if not self.shape.dropout and not self.encoder:  # models with dropout are older, and learn their positions
            state = state._replace(angles=embedded.new_empty(2, length, self.shape.head_size))
        return state

    def forward(self, recipe: Recipe) -> tuple[Any, list[Any] | None]:
        """Run a dummy batch with the job's batch size and sequence length, and return the logits and the KV cache."""
        shape, state, length = self.shape, PassState(eager=recipe.attention == "eager"), recipe.seq_len
        if self.encoder:
            x = self.dropout(self._embed_dummy_batch(recipe.batch, length))
            for layer in self.encoder:
                x = layer(x, state)
            state, length = state._replace(encoded=self.norm(x)), recipe.target_length
        embedded = self._embed_dummy_batch(recipe.batch, length)
        state = self._with_cache_and_angles(state, embedded, length, recipe)
        # `other_parameters` is added only so that it gets a gradient, as the parameters that it stands for would.
        x = self.dropout(embedded + self.other_parameters.sum() if self.other_parameters.requires_grad else embedded)
        for layer in self.layers:
            x = layer(x, state)
        x = self.norm(x)
        needs_last_token_only = shape.labels or (shape.causal and not self.training)
        logits = self.output(x[:, -1:] if needs_last_token_only else x)
        return torch.tanh(logits / 30) * 30 if shape.capped_logits else logits, state.cache


def _run_forward(model: Any, recipe: Recipe) -> ForwardResult:
    """Run one forward pass of the generic stand-in transformer. Return the cache in inference, or else a loss."""
    shape = model.shape
    if shape.window and recipe.seq_len + recipe.new_tokens >= shape.window:
        raise UntraceableError("A trace of a sliding window needs the model's own class in transformers.")
    logits, cache = model(recipe)
    if recipe.mode == "infer":
        return ForwardResult(cache=cache)
    in_fp32 = shape.causal and not shape.encoder_layers
    return ForwardResult(
        token_loss(logits, recipe, in_fp32) if shape.labels is None else sum_outputs(logits), output=(logits, cache)
    )


def build_model(shape: Shape) -> TraceableModel:
    """Build a generic transformer with the dimensions in `shape`, to stand in for the real model in a memory trace.

    Raise UntraceableError if the real model has parts that this one lacks, or has fewer parameters than its dimensions
    imply.
    """
    needs_own_class = UntraceableError("A trace of this model needs its own class in transformers.")
    other_parts = shape.uncached_layers, shape.table_parameters, shape.encoder_tokens, shape.position_bias, shape.tower
    if shape.unknown or shape.runs_every_expert or any(other_parts):
        raise needs_own_class
    with torch.device("meta"):
        model = Transformer(shape)
    if sum(parameter.numel() for parameter in model.parameters()) > (1 + MAX_EXCESS_PARAMETERS) * shape.parameters:
        raise needs_own_class
    generates = shape.causal and not shape.encoder_layers
    return TraceableModel(
        model,
        _run_forward,
        name="a stand-in of its shape",
        kind="stand-in",
        reads_tokens=not shape.patch,
        generates=generates,
    )
