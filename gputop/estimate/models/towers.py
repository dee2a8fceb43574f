"""Read the dimensions of a multimodal language model's towers, which are its encoders of images and audio."""

from gputop.estimate.models.keys import Keys
from gputop.estimate.models.shape import Shape

USUAL_IMAGE_SIDE = 1024  # assumed, in pixels, for a tower that takes images at the size that they have
_GATED = ("pixtral", "qwen2_5_vl_vision", "gemma4_vision")
_WITHOUT_BIASES = ("pixtral", "gemma4_vision")


def tower_shape(keys: Keys) -> Shape | None:
    """Return the dimensions of an image or audio encoder (a "tower"), or None if its config lacks one of them.

    Its `parameters` count only its layers, without its embedding or projector.
    """
    hidden, layers = keys.size("embed_dim") or keys.size("hidden"), keys.size("layers") or keys.size("encoder_layers")
    heads = keys.size("heads") or keys.size("encoder_attention_heads")
    patch, frames = keys.size("patch_size"), keys.size("max_source_positions")
    if not (hidden and layers and heads and (patch or frames)):
        return None
    mlp = keys.size("mlp") or keys.size("encoder_ffn_dim", int(hidden * keys.factor("mlp_ratio", 4)))
    head_size = keys.size("head_size", max(hidden // heads, 1))
    gated = keys.type in _GATED
    kv_heads = keys.size("kv_heads", heads)
    shape = Shape(keys.name, 0, layers, hidden, heads, kv_heads, head_size, mlp, vocabulary=0, gated=gated)
    return shape._replace(
        parameters=layers * (shape.layer_parameters + _norms_and_biases(keys, shape)),
        causal=False,
        labels=0,
        patch=patch or None,
        image_size=keys.size("image_size", USUAL_IMAGE_SIDE) if patch else None,
        encoder_tokens=frames or None,
        activation=str(keys.get("activation", "gelu")),
        rms_norm=gated,
    )


def _norms_and_biases(keys: Keys, tower: Shape) -> int:
    """Count the parameters of one layer that are not in its matrices."""
    norms = 4 * tower.hidden  # two layer norms with biases, or up to four RMS norms
    if keys.type in _WITHOUT_BIASES:
        return norms
    attention_biases = 4 * tower.hidden
    return norms + attention_biases + (tower.mlp_matrices - 1) * tower.mlp + tower.hidden


def _patch_embedding(keys: Keys, tower: Shape) -> int:
    """Count the parameters of an image encoder's patch embedding and position embedding."""
    patch = tower.patch or 1
    pixels = keys.size("num_channels in_channels", 3) * keys.size("temporal_patch_size", 1) * patch**2
    positions = keys.size("num_position_embeddings") + 2 * keys.size("position_embedding_size")
    if keys.type in ("clip_vision_model", "siglip_vision_model", "llama4_vision_model"):
        positions = ((tower.image_size or 0) // patch) ** 2
    return tower.hidden * (pixels + positions)


def _projector(outer: Keys, keys: Keys, tower: Shape, text_hidden: int) -> int:
    """Count the parameters of the projector, which turns an image encoder's output into the language model's tokens.

    `tower` and `keys` are the encoder's dimensions and config, `outer` is the whole model's config, and `text_hidden`
    is the language model's width. Each branch mirrors that model type's code in transformers.
    """
    hidden = tower.hidden
    if outer.type.startswith("qwen"):
        merged_width = hidden * keys.size("spatial_merge_size") ** 2
        mergers = 1 + len(keys.items("deepstack_visual_indexes") or [])
        return mergers * merged_width * (merged_width + keys.size("out_hidden_size hidden_size"))
    if outer.type == "llama4":
        adapter = tower.mlp * keys.size("projector_input_dim") + keys.size("projector_output_dim") ** 2
        return adapter + keys.size("vision_output_dim") * text_hidden
    if outer.type in ("llava", "mistral3"):
        feature_layers = outer.get("vision_feature_layer")
        inputs = hidden * (len(feature_layers) if isinstance(feature_layers, list) else 1)
        return (inputs + text_hidden) * text_hidden + (hidden * outer.size("spatial_merge_size")) ** 2
    return hidden * (outer.size("projection_dim") or text_hidden)


def image_tower_parameters(outer: Keys, keys: Keys, tower: Shape, text_hidden: int) -> int:
    """Count the parameters of an image encoder (a "tower"), with its patch embedding and its projector.

    `keys` reads the encoder's config and `outer` the whole model's. `text_hidden` is the language model's width.
    """
    keys.skip(
        "hidden_size projection_dim tokens_per_second fullatt_block_indexes max_position_embeddings"
        " pooling_kernel_size standardize vision_feature_select_strategy pixel_shuffle_ratio"
    )
    pooling_head = tower.layer_parameters if keys.get("vision_use_head") else 0
    return tower.parameters + pooling_head + _patch_embedding(keys, tower) + _projector(outer, keys, tower, text_hidden)


def audio_tower_parameters(keys: Keys, text_hidden: int) -> int:
    """Count the parameters of Gemma 4's audio encoder, a conformer. `text_hidden` is the language model's width.

    A layer has as many as 24 square matrices: 16 in its two MLPs, 5 in attention and 3 in its convolution.
    """
    keys.skip("num_attention_heads residual_weight attention_chunk_size attention_context_left attention_context_right")
    hidden, output = keys.size("hidden"), keys.size("output_proj_dims")
    layer = hidden * (24 * hidden + keys.size("conv_kernel_size"))
    return keys.size("layers") * layer + hidden * (hidden + output) + output * text_hidden
