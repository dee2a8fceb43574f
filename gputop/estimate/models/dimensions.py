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

DEFAULT_IMAGE_SIZE = 224  # pixels a side, as in ViT
_PREDICTS_TOKENS = ("CausalLM", "LMHead", "MaskedLM", "ConditionalGeneration", "PreTraining")


def read_shape(keys: Keys, family: Family) -> Shape:
    """Return the shape of a language or image model of this family, with its count of parameters."""
    patch = _patch_size(keys)
    _require_dimensions(keys, is_image_model=bool(patch))
    encoder_layers, main_layers = _layer_counts(keys, family)
    layers = layers_of(keys, family, main_layers)
    head_size, kv_heads = usual_attention(keys)
    labels = _labels(keys, family)
    if patch and labels is None:  # an image model has no vocabulary to predict
        labels = 0
    shape = Shape(
        keys.name,
        parameters=0,
        layers=encoder_layers + main_layers,
        hidden=keys.size("hidden"),
        heads=keys.size("heads"),
        kv_heads=kv_heads,
        head_size=head_size,
        mlp=dense_width(keys),
        vocabulary=keys.size("vocabulary"),
        tied=bool(keys.get("tied", family.encoder_decoder)),
        causal=family.causal and labels is None,
        context=keys.size("context") or None,
        labels=labels,
        encoder_layers=encoder_layers,
        encoder_tokens=keys.size("max_source_positions") or None,
        patch=patch or None,
        image_size=keys.size("image_size", DEFAULT_IMAGE_SIZE) if patch else None,
        table_parameters=per_layer_table_parameters(keys, main_layers),
    )
    shape = _with_experts(shape, keys, layers)
    shape = _with_cache(shape, keys, layers)
    shape = _with_operators(shape, keys, family)
    return shape._replace(parameters=count_parameters(keys, family, shape, layers))


def _patch_size(keys: Keys) -> int:
    """Return the pixels a side of an image model's patches, or 0 for a model that has a vocabulary."""
    is_image_model = type(keys.get("patch_size")) is int and not keys.get("vocabulary")
    return keys.size("patch_size") if is_image_model else 0


def _require_dimensions(keys: Keys, is_image_model: bool) -> None:
    """Raise GputopError if the config lacks a dimension that every transformer has."""
    required = ["hidden", "heads", "layers"] if is_image_model else ["hidden", "heads", "layers", "vocabulary"]
    if missing := [dimension for dimension in required if not keys.size(dimension)]:
        # n_embed comes first only because it overrides hidden_size, which is the name that users know.
        names = ", ".join(SPELLINGS[dimension].removeprefix("n_embed ").split()[0] for dimension in missing)
        raise GputopError("bad-model", f"{keys.name} is no transformer: its config has no {names}.")


def _layer_counts(keys: Keys, family: Family) -> tuple[int, int]:
    """Return the layers of the encoder and of the decoder. For a model with one stack, return 0 and its layers."""
    layers = keys.size("layers")
    if not family.encoder_decoder:
        return 0, layers
    keys.skip("encoder_attention_heads")
    return keys.size("encoder_layers", layers), keys.size("decoder_layers num_decoder_layers", layers)


def _with_experts(shape: Shape, keys: Keys, layers: list[Layer]) -> Shape:
    """Return the model's dimensions with those of its mixture of experts filled in.

    If no layer has experts, only `mlp` is set, to the mean width of the layers' MLPs.
    """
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
    """Describe the layers that keep a fixed-size state: linear attention, or a short convolution.

    `layers` is how many of them the model has. Return None if it has none.
    """
    value_width, convolution_width = linear_attention_widths(keys)
    # A model has one kind or the other, so one of these two terms is 0.
    input_elements = convolution_width * keys.size("linear_conv_kernel_dim") + hidden * keys.size("conv_L_cache")
    if not layers:
        return None
    state_elements = value_width * keys.size("linear_key_head_dim")
    return Recurrent(layers, value_width, state_elements, input_elements)


def _with_cache(shape: Shape, keys: Keys, layers: list[Layer]) -> Shape:
    """Return the shape with the fields that decide the size of its KV cache."""
    window, latent_rank = window_of(keys), keys.size("kv_lora_rank")
    caching = [layer for layer in layers if layer.kind not in RECURRENT and not layer.reuses_cache]
    first_full = next((layer for layer in caching if layer.kind == FULL), None)
    windowed = [layer for layer in layers if layer.kind in WINDOWED] if window else []
    return shape._replace(
        window=window or None,
        windowed_layers=sum(not layer.reuses_cache for layer in windowed),
        masked_layers=len(windowed),
        uncached_layers=len(layers) - len(caching),
        full_attention_keys=(first_full.kv_heads, first_full.head_size) if first_full else None,
        recurrent=_recurrent(keys, shape.hidden, sum(layer.kind in RECURRENT for layer in layers)),
        latent=latent_rank + keys.size("qk_rope_head_dim") if latent_rank else None,
    )


def _with_operators(shape: Shape, keys: Keys, family: Family) -> Shape:
    """Return the shape with the fields that decide which tensors a layer saves for the backward pass."""
    gate, _, activation = str(keys.get("feed_forward_proj", "")).rpartition("-")  # T5's, as in "gated-gelu"
    if keys.type == "esm":  # it has a GELU of its own, written in Python
        activation = "gelu_python"
    elif gate and activation == "gelu":  # transformers runs T5's "gated-gelu" as gelu_new
        activation = "gelu_new"
    shares_one_norm = keys.get("parallel_attn") and not keys.get("new_decoder_architecture")
    return shape._replace(
        gated=family.gated or bool(gate),
        activation=activation or str(keys.get("activation", "silu" if family.gated else "gelu")),
        rms_norm=family.rms_norm,
        norms=keys.size("num_ln_in_parallel_attn", 1 if shares_one_norm else family.norms),
        head_norm=family.head_norm,
        fused_qkv=family.fused_qkv,
        rotary=not family.learned_positions,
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
    """Return a classifier's number of labels, 0 for an encoder with no head, or None if the model predicts tokens."""
    architectures = str(keys.get("architectures", ""))
    if "Classification" in architectures or "QuestionAnswering" in architectures:
        names = keys.get("id2label")
        return len(names) if isinstance(names, dict) else keys.size("num_labels", 2)
    predicts_tokens = family.causal or any(word in architectures for word in _PREDICTS_TOKENS)
    return None if predicts_tokens or not architectures else 0
