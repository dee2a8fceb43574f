"""Count the parameters of a transformer from its config."""

from collections import Counter

from gputop.estimate.models.families import Family
from gputop.estimate.models.keys import Keys
from gputop.estimate.models.layers import FULL, Layer
from gputop.estimate.models.shape import Shape


def linear_attention_widths(keys: Keys) -> tuple[int, int]:
    """Return the width of the values in a layer of gated linear attention, and that of its convolution."""
    value_width = keys.size("linear_num_value_heads") * keys.size("linear_value_head_dim")
    key_width = keys.size("linear_num_key_heads") * keys.size("linear_key_head_dim")
    return value_width, value_width + 2 * key_width  # the convolution runs over values, keys and queries


def per_layer_table_parameters(keys: Keys, layers: int) -> int:
    """Count Gemma 4's second embedding, which gives each token an input to every layer."""
    return keys.size("vocab_size_per_layer_input") * layers * keys.size("hidden_size_per_layer_input")


def _biased_matrices(keys: Keys, family: Family) -> set[str]:
    """Return which of "qkv", "o" and "mlp" have a bias: those of the family, as the config switches them on or off."""
    output_never_has_bias = family.biases == "qkv" or keys.type.startswith("glm")
    matrices_by_switch = {
        "attention_bias": {"qkv"} if output_never_has_bias else {"qkv", "o"},
        "mlp_bias": {"mlp"},
        "use_bias enable_bias bias": {"qkv", "o", "mlp"},
    }
    biased = set(family.biases.split())
    for switch, matrices in matrices_by_switch.items():
        if (is_on := keys.get(switch)) is not None:
            biased = biased | matrices if is_on else biased - matrices
    return biased


def _norm_parameters(shape: Shape) -> int:
    """Count one norm. RMS norm has a weight, and layer norm also has a bias."""
    return shape.hidden if shape.rms_norm else 2 * shape.hidden


def _latent_attention_parameters(keys: Keys, shape: Shape) -> int:
    """Count one layer of DeepSeek's multi-head latent attention, which expands keys and values from a low rank."""
    hidden, heads, query_width = shape.hidden, shape.heads, shape.heads * shape.head_size
    value_size, kv_rank, query_rank = keys.size("v_head_dim"), keys.size("kv_lora_rank"), keys.size("q_lora_rank")
    queries = (hidden + query_width) * query_rank if query_rank else hidden * query_width
    compression = hidden * (shape.latent or 0)
    expansion = kv_rank * heads * (keys.size("qk_nope_head_dim") + value_size)
    output = heads * value_size * hidden
    return queries + compression + expansion + output


def _linear_attention_parameters(keys: Keys, hidden: int) -> int:
    """Count one layer of gated linear attention: its input, gate and output matrices, and its convolution."""
    value_width, convolution_width = linear_attention_widths(keys)
    gate_width = value_width + 2 * keys.size("linear_num_value_heads")
    matrices = hidden * (convolution_width + gate_width + value_width)
    return matrices + convolution_width * keys.size("linear_conv_kernel_dim")


def _attention_parameters(keys: Keys, family: Family, shape: Shape, layer: Layer, biased: set[str]) -> int:
    """Count a layer's attention, or the convolution or linear attention that takes its place."""
    hidden = shape.hidden
    if layer.kind == "conv":  # an input matrix three times as wide as the model, an output matrix, and the kernel
        return hidden * (4 * hidden + keys.size("conv_L_cache"))
    if layer.kind == "linear_attention":
        return _linear_attention_parameters(keys, hidden)
    if shape.latent:
        return _latent_attention_parameters(keys, shape)
    query_width, key_width = shape.heads * layer.head_size, layer.kv_heads * layer.head_size
    keys_are_values = keys.get("attention_k_eq_v") and layer.kind == FULL
    qkv_width = 2 * query_width if family.output_gate else query_width
    if not layer.reuses_cache:
        qkv_width += key_width if keys_are_values else 2 * key_width
    biases = (qkv_width if "qkv" in biased else 0) + (hidden if "o" in biased else 0)
    return hidden * qkv_width + query_width * hidden + biases


def _mlp_parameters(shape: Shape, width: int, biased: set[str]) -> int:
    """Count one MLP of this inner width. A width of 0 means that there is none."""
    biases = (shape.mlp_matrices - 1) * width + shape.hidden if width and "mlp" in biased else 0
    return shape.mlp_matrices * shape.hidden * width + biases


def _parameters_in_layers(keys: Keys, family: Family, shape: Shape, layers: list[Layer]) -> int:
    """Count all the layers. In an encoder-decoder model, `layers` are the decoder's, and the encoder's are added."""
    biased, norm = _biased_matrices(keys, family), _norm_parameters(shape)
    experts_and_router = shape.experts * (_mlp_parameters(shape, shape.mlp, biased) + shape.hidden)
    per_layer_input = 3 * shape.hidden * keys.size("hidden_size_per_layer_input")  # Gemma 4's gate and projections
    total = 0
    for layer, count in Counter(layers).items():
        attention = _attention_parameters(keys, family, shape, layer, biased)
        mlps = _mlp_parameters(shape, layer.mlp, biased) + (experts_and_router if layer.has_experts else 0)
        total += count * (attention + mlps + shape.norms * norm + per_layer_input)
    if shape.encoder_layers:
        attention = _attention_parameters(keys, family, shape, layers[0], biased)
        encoder_mlp = _mlp_parameters(shape, keys.size("encoder_ffn_dim", shape.mlp), biased)
        total += shape.encoder_layers * (attention + encoder_mlp + shape.norms * norm)
        total += len(layers) * (attention + norm)  # the decoder's cross-attention
    return total


def _position_rows(keys: Keys, shape: Shape) -> int:
    """Count the rows of the learned position embeddings, an encoder's included, and of BERT's token-type embedding."""
    context = shape.context or 0
    encoder_positions = (shape.encoder_tokens or context) if shape.encoder_layers else 0
    return context + encoder_positions + keys.size("type_vocab_size")


def _input_parameters(keys: Keys, family: Family, shape: Shape) -> int:
    """Count the embeddings of tokens, patches, sound and positions."""
    hidden = shape.hidden
    if shape.patch:
        positions = ((shape.image_size or 0) // shape.patch) ** 2
        patch_pixels = keys.size("num_channels", 3) * shape.patch**2
        return hidden * (patch_pixels + positions + 3)  # 3 more: a bias, the class token and its position
    width = keys.size("word_embed_proj_dim embedding_size", hidden)
    total = shape.vocabulary * width + shape.table_parameters
    if width != hidden:  # a matrix widens the embedding, and in a decoder another narrows the result again
        total += hidden * width * (2 if family.causal else 1)
    if family.learned_positions and keys.get("position_embedding_type") != "rotary":
        total += _position_rows(keys, shape) * (hidden if family.causal else width)
    if shape.encoder_tokens:  # two convolutions of width 3 turn the spectrogram into frames
        total += 3 * hidden * (keys.size("num_mel_bins") + hidden)
    return total


def count_parameters(keys: Keys, family: Family, shape: Shape, layers: list[Layer]) -> int:
    """Count every parameter of the language or image model, tied ones once."""
    width = keys.size("word_embed_proj_dim embedding_size", shape.hidden)
    if shape.labels is None:
        output = 0 if shape.tied else shape.vocabulary * width
        output += 0 if family.causal else shape.vocabulary  # a masked model has a bias there
    else:
        output = shape.output_parameters
    # An encoder of text ends in a pooler, or in the transform of a masked language model.
    pooler = 0 if family.causal or shape.patch else shape.hidden * (width + 1)
    inputs, in_layers = _input_parameters(keys, family, shape), _parameters_in_layers(keys, family, shape, layers)
    return inputs + in_layers + _norm_parameters(shape) + pooler + output
