"""Count the parameters of a transformer from its config."""

from gputop.estimate.models.families import Family
from gputop.estimate.models.keys import Keys
from gputop.estimate.models.layers import FULL, Layer
from gputop.estimate.models.shape import Shape


def linear_attention_widths(keys: Keys) -> tuple[int, int]:
    """Return the width of the values in a layer of gated linear attention, and that of its convolution."""
    values = keys.size("linear_num_value_heads") * keys.size("linear_value_head_dim")
    return values, values + 2 * keys.size("linear_num_key_heads") * keys.size("linear_key_head_dim")


def per_layer_table_parameters(keys: Keys, layers: int) -> int:
    """Count Gemma 4's second embedding, which gives each token an input to every layer."""
    return keys.size("vocab_size_per_layer_input") * layers * keys.size("hidden_size_per_layer_input")


def _biased_matrices(keys: Keys, family: Family) -> set[str]:
    """Return which of "qkv", "o" and "mlp" have a bias."""
    attention = {"qkv"} if family.biases == "qkv" or keys.type.startswith("glm") else {"qkv", "o"}
    switches = {"attention_bias": attention, "mlp_bias": {"mlp"}, "use_bias enable_bias bias": {"qkv", "o", "mlp"}}
    biased = set(family.biases.split())
    for key, matrices in switches.items():
        if (is_on := keys.get(key)) is not None:
            biased = biased | matrices if is_on else biased - matrices
    return biased


def _latent_attention(keys: Keys, shape: Shape) -> int:
    hidden, heads = shape.hidden, shape.heads
    value, rank, query_rank = keys.size("v_head_dim"), keys.size("kv_lora_rank"), keys.size("q_lora_rank")
    queries = (hidden + heads * shape.head_size) * query_rank or hidden * heads * shape.head_size
    expansion = rank * heads * (keys.size("qk_nope_head_dim") + value)
    return queries + hidden * (shape.latent or 0) + expansion + heads * value * hidden


def _attention(keys: Keys, family: Family, shape: Shape, layer: Layer, biased: set[str]) -> int:
    """Count the part of a layer that mixes its tokens, which is attention or what takes its place."""
    hidden = shape.hidden
    if layer.kind == "conv":
        return hidden * (4 * hidden + keys.size("conv_L_cache"))
    if layer.kind == "linear_attention":
        values, convolved = linear_attention_widths(keys)
        gates = values + 2 * keys.size("linear_num_value_heads")
        return hidden * (convolved + gates + values) + convolved * keys.size("linear_conv_kernel_dim")
    if shape.latent:
        return _latent_attention(keys, shape)
    queries = shape.heads * layer.head_size
    keys_are_values = keys.get("attention_k_eq_v") and layer.kind == FULL
    key_matrices = 0 if layer.reuses_cache else 1 if keys_are_values else 2
    inputs = queries * (2 if family.output_gate else 1) + key_matrices * layer.kv_heads * layer.head_size
    return hidden * (inputs + queries) + inputs * ("qkv" in biased) + hidden * ("o" in biased)


def _mlp(shape: Shape, width: int, biased: set[str]) -> int:
    matrices = 3 if shape.gated else 2
    biases = (matrices - 1) * width + shape.hidden if width and "mlp" in biased else 0
    return matrices * shape.hidden * width + biases


def _layers(keys: Keys, family: Family, shape: Shape, layers: list[Layer]) -> int:
    biased, norm = _biased_matrices(keys, family), shape.hidden * (1 if shape.rms_norm else 2)
    experts = shape.experts * (_mlp(shape, shape.mlp, biased) + shape.hidden)  # with the router
    per_layer_input = 3 * shape.hidden * keys.size("hidden_size_per_layer_input")
    counts = {
        layer: _attention(keys, family, shape, layer, biased)
        + _mlp(shape, layer.mlp, biased)
        + experts * layer.has_experts
        + shape.norms * norm
        + per_layer_input
        for layer in set(layers)
    }
    total = sum(counts[layer] for layer in layers)
    if shape.encoder_layers:
        attention = _attention(keys, family, shape, layers[0], biased)
        encoder_mlp = _mlp(shape, keys.size("encoder_ffn_dim", shape.mlp), biased)
        total += shape.encoder_layers * (attention + encoder_mlp + shape.norms * norm)
        total += len(layers) * (attention + norm)  # the decoder attends to the encoder too
    return total


def _inputs(keys: Keys, family: Family, shape: Shape) -> int:
    """Count the embeddings of tokens, patches, sound and positions."""
    hidden = shape.hidden
    if shape.patch:
        positions = ((shape.image_size or 0) // shape.patch) ** 2
        return hidden * (keys.size("num_channels", 3) * shape.patch**2 + positions + 3)
    width = keys.size("word_embed_proj_dim embedding_size", hidden)
    total = shape.vocabulary * width + shape.table_parameters
    if width != hidden:  # a matrix widens the embedding, and in a decoder another narrows the result again
        total += hidden * width * (2 if family.causal else 1)
    if family.positions and keys.get("position_embedding_type") != "rotary":
        encoder_positions = (shape.encoder_tokens or shape.context or 0) if shape.encoder_layers else 0
        positions = (shape.context or 0) + encoder_positions + keys.size("type_vocab_size")
        total += positions * (hidden if family.causal else width)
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
    last_norm = shape.hidden * (1 if shape.rms_norm else 2)
    return _inputs(keys, family, shape) + _layers(keys, family, shape, layers) + last_norm + pooler + output
