"""Read the dimensions of one transformer from the keys of its config."""

from gputop.errors import GputopError
from gputop.estimate.models.families import FUSED_ATTENTION, Family
from gputop.estimate.models.keys import SPELLINGS, Keys
from gputop.estimate.models.layers import (
    FULL,
    RECURRENT,
    WINDOWED,
    Layer,
    dense_width,
    expert_count,
    expert_width,
    layers_of,
    usual_attention,
    window_of,
)
from gputop.estimate.models.parameters import count_parameters, linear_attention_widths, per_layer_table_parameters
from gputop.estimate.models.shape import Recurrent, Shape

_PREDICTS_TOKENS = ("CausalLM", "LMHead", "MaskedLM", "ConditionalGeneration", "PreTraining")


def read_shape(keys: Keys, family: Family) -> Shape:
    """Return the shape of a language or image model of this family, with its count of parameters."""
    hidden, heads, depth = keys.size("hidden"), keys.size("heads"), keys.size("layers")
    patch = keys.size("patch_size") if type(keys.get("patch_size")) is int and not keys.get("vocabulary") else 0
    needed = {"hidden": hidden, "heads": heads, "layers": depth, "vocabulary": keys.size("vocabulary") or patch}
    if missing := [what for what, value in needed.items() if not value]:
        names = ", ".join(next(key for key in SPELLINGS[what].split() if key != "n_embed") for what in missing)
        raise GputopError("bad-model", f"{keys.name} is no transformer: its config has no {names}.")
    encoder_layers = 0
    if family.encoder_decoder:
        encoder_layers, depth = (
            keys.size("encoder_layers", depth),
            keys.size("decoder_layers num_decoder_layers", depth),
        )
        keys.skip("encoder_attention_heads")
    layers = layers_of(keys, family, depth)
    head_size, kv_heads = usual_attention(keys)
    labels = _labels(keys, family)
    shape = Shape(
        keys.name,
        0,
        encoder_layers + depth,
        hidden,
        heads,
        kv_heads,
        head_size,
        dense_width(keys),
        keys.size("vocabulary"),
        tied=bool(keys.get("tied", family.encoder_decoder)),
        causal=family.causal and not patch and labels is None,
        context=keys.size("context") or None,
        labels=labels or 0 if patch else labels,
        encoder_layers=encoder_layers,
        encoder_tokens=keys.size("max_source_positions") or None,
        patch=patch or None,
        image_size=keys.size("image_size", 224) if patch else None,
        table_parameters=per_layer_table_parameters(keys, depth),
    )
    shape = _with_operators(_with_cache(_with_experts(shape, keys, layers), keys, layers), keys, family)
    return shape._replace(parameters=count_parameters(keys, family, shape, layers))


def _with_experts(shape: Shape, keys: Keys, layers: list[Layer]) -> Shape:
    experts, active, width = expert_count(keys), keys.size("active_experts", 2), expert_width(keys)
    sparse = [layer for layer in layers if layer.has_experts]
    if not sparse:
        return shape._replace(mlp=max(sum(layer.mlp for layer in layers) // len(layers), 1))
    return shape._replace(
        mlp=width,
        experts=experts,
        active_experts=min(active, experts),
        dense_layers=len(layers) - len(sparse),
        shared_mlp=sparse[0].mlp,
    )


def _recurrent(keys: Keys, hidden: int, layers: int) -> Recurrent | None:
    """Describe the layers that keep a state of a fixed size: linear attention, or a short convolution."""
    values, convolved = linear_attention_widths(keys)
    inputs = convolved * keys.size("linear_conv_kernel_dim") + hidden * keys.size("conv_L_cache")
    return Recurrent(layers, values, values * keys.size("linear_key_head_dim"), inputs) if layers else None


def _with_cache(shape: Shape, keys: Keys, layers: list[Layer]) -> Shape:
    window, latent = window_of(keys), keys.size("kv_lora_rank")
    caching = [layer for layer in layers if layer.kind not in RECURRENT and not layer.reuses_cache]
    full = [layer for layer in caching if layer.kind == FULL]
    return shape._replace(
        window=window or None,
        windowed_layers=sum(layer.kind in WINDOWED for layer in caching) if window else 0,
        masked_layers=sum(layer.kind in WINDOWED for layer in layers) if window else 0,
        uncached_layers=len(layers) - len(caching),
        full_attention_keys=(full[0].kv_heads, full[0].head_size) if full else None,
        recurrent=_recurrent(keys, shape.hidden, sum(layer.kind in RECURRENT for layer in layers)),
        latent=latent + keys.size("qk_rope_head_dim") if latent else None,
    )


def _with_operators(shape: Shape, keys: Keys, family: Family) -> Shape:
    """Add what decides which tensors a layer keeps for the backward pass."""
    gate, _, activation = str(keys.get("feed_forward_proj", "")).rpartition("-")  # T5's, as in "gated-gelu"
    activation = "gelu_new" if gate and activation == "gelu" else activation
    activation = "gelu_python" if keys.type == "esm" else activation
    shares_one_norm = keys.get("parallel_attn") and not keys.get("new_decoder_architecture")
    return shape._replace(
        gated=family.gated or bool(gate),
        activation=activation or str(keys.get("activation", "silu" if family.gated else "gelu")),
        rms_norm=family.rms_norm,
        norms=keys.size("num_ln_in_parallel_attn", 1 if shares_one_norm else family.norms),
        head_norm=family.head_norm,
        fused_qkv=family.fused_qkv,
        rotary=not family.positions,
        wide_softmax=family.wide_softmax,
        dropout=bool(keys.get("dropout")),
        attention_dropout=bool(keys.get("attention_dropout")),
        mlp_dropout=bool(keys.get("dropout_rate")),
        capped_logits=bool(keys.get("final_logit_softcapping")),
        fused_attention=FUSED_ATTENTION.get(keys.type, "sdpa"),
        position_bias=keys.type.endswith("t5"),
        attention_sinks=keys.type == "gpt_oss",
        runs_every_expert=keys.type == "llama4_text",
        plain_linear=keys.type != "falcon",
    )


def _labels(keys: Keys, family: Family) -> int | None:
    architectures = str(keys.get("architectures", ""))
    if "Classification" in architectures or "QuestionAnswering" in architectures:
        names = keys.get("id2label")
        return len(names) if isinstance(names, dict) else keys.size("num_labels", 2)
    is_bare = not family.causal and architectures and not any(word in architectures for word in _PREDICTS_TOKENS)
    return 0 if is_bare else None
