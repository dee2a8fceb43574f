"""Work out from a config what each layer of a transformer holds, where the layers are not all alike."""

import math
from typing import Any, NamedTuple

from gputop.estimate.models.families import Family
from gputop.estimate.models.keys import Keys, UnknownArchitectureError

MOST_LAYERS = 10_000
FULL = "full_attention"
WINDOWED = ("sliding_attention", "chunked_attention")
RECURRENT = ("linear_attention", "conv")  # these keep a state of a fixed size, and no keys or values
GEMMA4_GLOBAL_HEAD_SIZE = 512  # the default of global_head_dim


class Layer(NamedTuple):
    """The dimensions that can differ from one layer of a model to the next."""

    kind: str  # as `layer_types` names it
    head_size: int
    kv_heads: int
    reuses_cache: bool  # it attends to the keys and values of an earlier layer, and has none of its own
    mlp: int  # the width of the MLP that every token meets: beside experts, that of the shared ones
    has_experts: bool


def window_of(keys: Keys) -> int:
    """Return how many tokens a layer with a window keeps, or 0 if the model has no window."""
    window = keys.size("attention_chunk_size sliding_window")
    return window if keys.get("use_sliding_window", True) else 0


def _full_attention_indexes(keys: Keys, family: Family, count: int) -> list[int]:
    """Return which of `count` layers have full attention, for a config that has no `layer_types`."""
    if family.other_layers == "conv":
        listed = keys.items("full_attn_idxs")
        return list(range(count)) if listed is None else listed
    first_windowed = keys.size("max_window_layers")
    interval_keys = "sliding_window_pattern full_attention_interval no_rope_layer_interval"
    interval = keys.size(interval_keys, family.full_attention_every)
    if family.other_layers in WINDOWED and not window_of(keys):
        return list(range(count))
    if keys.type in ("qwen2_moe", "smollm3"):
        raise UnknownArchitectureError(
            "The config has a sliding window, and no layer_types to say which layers use it."
        )
    if rope_flags := keys.items("no_rope_layers"):  # despite the name, 1 means RoPE; layers with 0 attend in full
        return [index for index, has_rope in enumerate(rope_flags) if not has_rope]
    if interval:
        return list(range(interval - 1, count, interval))
    return list(range(min(first_windowed, count)))


def _layer_kinds(keys: Keys, family: Family, count: int) -> list[str]:
    """Return the kind of each of `count` layers, as `layer_types` names it. Raise an error for an unknown kind."""
    kinds = keys.items("layer_types")
    if kinds is None:
        full = _full_attention_indexes(keys, family, count)
        kinds = [FULL if index in full else family.other_layers for index in range(count)]
    keys.skip("full_attn_idxs max_window_layers sliding_window_pattern full_attention_interval")
    if len(kinds) < count:
        raise keys.error(f"layer_types lists {len(kinds)} of {count} layers")
    if unknown_kinds := [kind for kind in kinds if kind not in (FULL, *WINDOWED, family.other_layers)]:
        raise UnknownArchitectureError(f"The formula does not know layers of the type {unknown_kinds[0]!s:.40}.")
    if keys.type == "gemma4_text":  # its last layer has full attention, whatever the config says
        return [*kinds[: count - 1], FULL]
    return kinds[:count]


def expert_count(keys: Keys) -> int:
    """Return how many experts a layer with experts has, or 1 if no layer has any."""
    count = keys.size("experts", 1)
    return count if keys.get("enable_moe_block", True) else 1


def _expert_indexes(keys: Keys, count: int) -> list[int]:
    """Return which of `count` layers are mixtures of experts. Model types state this in three different ways."""
    interval = keys.size("decoder_sparse_step interleave_moe_layer_step", 1)
    first_sparse = keys.size("first_k_dense_replace num_dense_layers", 1 if keys.type == "glm4_moe_lite" else 0)
    dense = keys.items("mlp_only_layers") or []
    listed, kinds = keys.items("moe_layers"), keys.items("mlp_layer_types")
    if expert_count(keys) == 1:
        return []
    if kinds is not None:
        return [index for index, kind in enumerate(kinds) if kind == "sparse"]
    if listed is not None:
        return listed
    return [index for index in range(interval - 1, count, interval) if index >= first_sparse and index not in dense]


def dense_width(keys: Keys) -> int:
    """Return the inner width of the MLP in a layer without experts."""
    usual = int(keys.size("hidden") * keys.factor("mlp_ratio", 4))
    width = keys.size("intermediate_size_mlp") or keys.size("mlp", usual)
    multiple, multiplier = keys.size("block_multiple_of", 1), keys.get("block_ffn_dim_multiplier")
    if keys.get("block_auto_adjust_ff_dim"):  # LFM2 narrows its gated MLP, so that three matrices are as large as two
        width = 2 * width // 3
        if multiplier is not None:
            width = math.ceil(int(width * keys.factor("block_ffn_dim_multiplier", 1)) / multiple) * multiple
    return max(width, 1)


def expert_width(keys: Keys) -> int:
    """Return the inner width of one routed expert."""
    return keys.size("moe_intermediate_size") or keys.size("mlp") or dense_width(keys)


def _shared_width(keys: Keys) -> int:
    """Return the inner width of the shared experts, which run on every token beside the routed ones."""
    if keys.type == "gemma4_text":
        return dense_width(keys)
    shared_experts = keys.size("n_shared_experts", 1 if keys.type == "llama4_text" else 0)
    return keys.size("shared_expert_intermediate_size", shared_experts * expert_width(keys))


def usual_attention(keys: Keys) -> tuple[int, int]:
    """Return the size of a head and the number of key-value heads. The config may override them for some layers."""
    heads = keys.size("heads")
    head_size = keys.size("head_size", max(keys.size("hidden") // heads, 1))
    latent_head_size = keys.size("qk_nope_head_dim") + keys.size("qk_rope_head_dim")
    kv_heads = keys.size("kv_heads", heads)
    is_multi_query = keys.get("multi_query") and not keys.get("new_decoder_architecture")
    return (latent_head_size or head_size), (1 if is_multi_query else kv_heads)


def _gemma4_overrides(keys: Keys, kinds: list[str]) -> dict[int, Any]:
    """Return the config keys that Gemma 4 overrides in its full-attention layers, by the index of the layer.

    A config either lists them in `per_layer_config`, or gives one set of values for all those layers.
    """
    stated = keys.get("per_layer_config")
    usual = {"head_dim": keys.size("global_head_dim", GEMMA4_GLOBAL_HEAD_SIZE)}
    if (kv_heads := keys.size("num_global_key_value_heads")) and keys.get("attention_k_eq_v"):
        usual["num_key_value_heads"] = kv_heads
    if stated is None:
        return {index: usual for index, kind in enumerate(kinds) if kind == FULL}
    is_readable = isinstance(stated, dict) and all(
        index.isdecimal() and isinstance(layer_keys, dict) and set(layer_keys) <= {"head_dim", "num_key_value_heads"}
        for index, layer_keys in stated.items()
    )
    if not is_readable:
        raise UnknownArchitectureError("The config's per_layer_config changes keys that the formula cannot read.")
    return {int(index): layer_keys for index, layer_keys in stated.items()}


def layers_of(keys: Keys, family: Family, count: int) -> list[Layer]:
    """Return the dimensions of each of the `count` layers of a decoder, or of a model that is only an encoder."""
    if count > MOST_LAYERS:
        raise keys.error(f"{count:,} layers are over the limit of {MOST_LAYERS:,}")
    kinds, expert_indexes = _layer_kinds(keys, family, count), _expert_indexes(keys, count)
    overrides = _gemma4_overrides(keys, kinds) if keys.type == "gemma4_text" else {}
    head_size, kv_heads = usual_attention(keys)
    dense_mlp, shared_mlp = dense_width(keys), _shared_width(keys)
    first_sharing_kv = count - keys.size("num_kv_shared_layers")  # later layers reuse an earlier layer's KV cache
    sharing_kv_mlp_factor = 2 if keys.get("use_double_wide_mlp") else 1
    layers = []
    for index, kind in enumerate(kinds):
        overridden = Keys(overrides.get(index, {}), "", keys.name)
        reuses_cache, has_experts = index >= first_sharing_kv, index in expert_indexes
        mlp = (shared_mlp if has_experts else dense_mlp) * (sharing_kv_mlp_factor if reuses_cache else 1)
        layer_head_size, layer_kv_heads = overridden.size("head_size", head_size), overridden.size("kv_heads", kv_heads)
        layers.append(Layer(kind, layer_head_size, layer_kv_heads, reuses_cache, mlp, has_experts))
    return layers
