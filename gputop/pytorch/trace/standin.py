"""A transformer built from a shape, which keeps the tensors that the usual code in transformers keeps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.subject import Outcome, Subject, summed, token_loss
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
DROPOUT = 0.1  # any share keeps the same mask
MOST_EXCESS = 0.005  # of the parameters: a stand-in with more of them than the model would not be its likeness


class Pass(NamedTuple):
    """What all layers share."""

    eager: bool
    angles: Any = None
    cache: list[Any] | None = None
    encoded: Any = None


class RMSNorm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Any) -> Any:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


def _norm(shape: Shape) -> Any:
    return (RMSNorm if shape.rms_norm else nn.LayerNorm)(shape.hidden)


def _rotated(x: Any, angles: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * angles[0] + torch.cat((-second, first), -1) * angles[1]


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape, fused: bool) -> None:
        super().__init__()
        self.shape, self.widths = shape, [each * shape.head_size for each in (shape.heads, *[shape.kv_heads] * 2)]
        self.qkv = nn.Linear(shape.hidden, sum(self.widths), bias=False) if fused else None
        if shape.latent:  # keys and values are unfolded from one short vector, and only that is cached
            self.fold = nn.Linear(shape.hidden, shape.latent, bias=False)
        if not fused:
            sizes = zip((shape.hidden, *[shape.latent or shape.hidden] * 2), self.widths)
            self.q, self.k, self.v = (nn.Linear(*size, bias=False) for size in sizes)
        self.o = nn.Linear(self.widths[0], shape.hidden, bias=False)
        self.q_norm, self.k_norm = (RMSNorm(shape.head_size) if shape.head_norm else nn.Identity() for _ in "qk")

    def _heads(self, x: Any, source: Any) -> list[Any]:
        flat = self.qkv(x).split(self.widths, -1) if self.qkv else (self.q(x), self.k(source), self.v(source))
        query, key, value = (each.unflatten(-1, (-1, self.shape.head_size)) for each in flat)
        return [each.transpose(1, 2) for each in (self.q_norm(query), self.k_norm(key), value)]

    def forward(self, x: Any, source: Any, shared: Pass) -> Any:
        shape, dropout = self.shape, DROPOUT * self.shape.attention_dropout * self.training
        source = self.fold(source) if shape.latent else source
        query, key, value = self._heads(x, source)
        if shared.angles is not None:
            query, key = _rotated(query, shared.angles), _rotated(key, shared.angles)
        if shared.cache is not None:
            key, value = key.clone(), value.clone()
            shared.cache.append(source if shape.latent else (key, value))
        if shared.eager:
            if (group := shape.heads // shape.kv_heads) > 1:
                key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
            weights = query @ key.mT / math.sqrt(shape.head_size)
            weights = weights.softmax(-1, dtype=torch.float32 if shape.rms_norm else None).to(query.dtype)
            mixed = functional.dropout(weights, dropout) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, None, dropout, True, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):  # type: ignore[misc]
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
    """Each gets as many tokens."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.activation = shape, ACTIVATIONS.get(shape.activation, functional.silu)
        self.router = nn.Parameter(torch.empty(shape.hidden, shape.experts))
        self.up = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.mlp * (1 + shape.gated)))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.mlp, shape.hidden))
        self.shared = MLP(shape, shape.shared_mlp) if shape.shared_mlp else None

    def forward(self, x: Any) -> Any:
        tokens, experts = x.flatten(0, 1), self.shape.experts
        shares = (tokens @ self.router).float().softmax(-1).topk(self.shape.active_experts).values.flatten()
        dealt = tokens[torch.zeros(experts, -(-len(shares) // experts), dtype=torch.long)]
        inner = dealt @ self.up
        if self.shape.gated:
            gate, up = inner.chunk(2, -1)
            inner = self.activation(gate) * up
        else:
            inner = self.activation(inner)
        weighted = (inner @ self.down).flatten(0, 1)[: len(shares)] * shares[:, None].to(x.dtype)
        mixed = weighted.view(*x.shape[:2], -1, x.shape[-1]).sum(2)
        return mixed + self.shared(x) if self.shared else mixed


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape, dense: bool = False, crosses: bool = False) -> None:
        super().__init__()
        self.attention, self.norm = Attention(shape, shape.fused_qkv and not shape.latent), _norm(shape)
        self.cross = Attention(shape, fused=False) if crosses else None
        self.cross_norm = _norm(shape) if crosses else None
        width = shape.mlp * shape.active_experts + shape.shared_mlp
        self.mlp = Experts(shape) if shape.experts > 1 and not dense else MLP(shape, width)
        self.mlp_norm = _norm(shape) if shape.norms > 1 else None
        self.after = nn.Sequential(*[_norm(shape)] * (shape.norms > 2), nn.Dropout(DROPOUT * shape.dropout))

    def forward(self, x: Any, shared: Pass) -> Any:
        normed = self.norm(x)
        x = x + self.after(self.attention(normed, normed, shared))
        if self.cross and self.cross_norm:
            x = x + self.after(self.cross(self.cross_norm(x), shared.encoded, shared))
        normed = self.mlp_norm(x) if self.mlp_norm else normed
        return x + self.after(self.mlp(normed))


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, patch, crosses = shape, shape.patch, shape.encoder_layers > 0
        self.embedding = (
            nn.Conv2d(3, shape.hidden, patch, patch) if patch else nn.Embedding(shape.vocabulary, shape.hidden)
        )
        self.encoder = nn.ModuleList(Layer(shape) for _ in range(shape.encoder_layers))
        depth = shape.layers - shape.encoder_layers
        self.layers = nn.ModuleList(Layer(shape, index < shape.dense_layers, crosses) for index in range(depth))
        self.norm, self.dropout = _norm(shape), nn.Dropout(DROPOUT * shape.dropout)
        outputs = shape.vocabulary if shape.labels is None else shape.labels
        self.output = nn.Linear(shape.hidden, outputs, bias=False) if outputs else nn.Identity()
        if shape.tied and shape.labels is None:
            self.output.weight = self.embedding.weight
        # Biases, positions: whatever else the model holds.
        rest = shape.parameters - sum(parameter.numel() for parameter in self.parameters())
        self.rest = nn.Parameter(torch.empty(max(0, rest)))

    def _embedded(self, batch: int, length: int) -> Any:
        if self.shape.patch:
            side = math.isqrt(length) * self.shape.patch
            return self.embedding(self.rest.new_empty(batch, 3, side, side)).flatten(2).mT.contiguous()
        return self.embedding(torch.zeros(batch, length, dtype=torch.long))

    def forward(self, recipe: Recipe) -> tuple[Any, list[Any] | None]:
        shape, shared, length = self.shape, Pass(recipe.attention == "eager"), recipe.seq_len
        if self.encoder:
            x = self.dropout(self._embedded(recipe.batch, length))
            for layer in self.encoder:
                x = layer(x, shared)
            shared, length = shared._replace(encoded=self.norm(x)), recipe.target_length
        embedded = self._embedded(recipe.batch, length)
        if shape.causal and not (
            self.training and recipe.checkpointing
        ):  # the cache is on by default, even in training
            shared = shared._replace(cache=[])
        if shape.causal and not shape.dropout and not self.encoder:  # those with dropout are older, and learn positions
            shared = shared._replace(angles=embedded.new_empty(2, length, shape.head_size))
        x = self.dropout(embedded + self.rest.sum() if self.rest.requires_grad else embedded)
        for layer in self.layers:
            x = layer(x, shared)
        x = self.norm(x)
        logits = self.output(x[:, -1:] if shape.labels or (shape.causal and not self.training) else x)
        return torch.tanh(logits / 30) * 30 if shape.capped_logits else logits, shared.cache


def _call(model: Any, recipe: Recipe) -> Outcome:
    shape = model.shape
    if shape.window and recipe.seq_len + recipe.new_tokens >= shape.window:
        raise UntraceableError("A trace of a sliding window needs the model's own class in transformers.")
    logits, cache = model(recipe)
    if recipe.mode == "infer":
        return Outcome(cache=cache)
    widened = shape.causal and not shape.encoder_layers
    return Outcome(
        token_loss(logits, recipe, widened) if shape.labels is None else summed(logits), output=(logits, cache)
    )


def subject(shape: Shape) -> Subject:
    """Build the stand-in, or raise UntraceableError if the model has parts that it cannot stand for."""
    needs_own_class = UntraceableError("A trace of this model needs its own class in transformers.")
    other_parts = shape.uncached_layers, shape.table_parameters, shape.encoder_tokens, shape.position_bias, shape.tower
    if shape.unknown or shape.runs_every_expert or any(other_parts):
        raise needs_own_class
    with torch.device("meta"):
        model = Transformer(shape)
    if sum(parameter.numel() for parameter in model.parameters()) > (1 + MOST_EXCESS) * shape.parameters:
        raise needs_own_class
    generates = shape.causal and not shape.encoder_layers
    return Subject(model, _call, "a stand-in of its shape", "stand-in", (), not shape.patch, generates)
