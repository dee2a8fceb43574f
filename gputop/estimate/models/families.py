"""The model types that the formula knows, and what each one's code does that its config does not say.

`python -m benchmarks.fit.model_types` checks every entry against transformers. After adding a type, run
`python -m scripts.make_model_defaults`.
"""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    """The traits of a model type that its code fixes and its config does not state. Shape explains most fields."""

    gated: bool = True
    rms_norm: bool = True
    norms: int = 2
    biases: str = ""  # on which matrices, unless the config says otherwise: "qkv", "o" and "mlp"
    causal: bool = True
    encoder_decoder: bool = False
    learned_positions: bool = False  # False means rotary embeddings, or another kind with no parameters
    fused_qkv: bool = False
    head_norm: bool = False
    output_gate: bool = False  # the queries' matrix is twice as wide, and its second half gates the attention
    wide_softmax: bool = True
    # Every nth layer has full attention, and the rest are of the kind `other_layers`. 0 means no such pattern.
    full_attention_every: int = 0
    other_layers: str = "sliding_attention"
    legacy_keys: tuple[str, ...] = ()  # its code reads these, although its config class does not declare them


class Wrapper(NamedTuple):
    """A multimodal model type, which wraps a language model and an image encoder."""

    text_type: str  # the language model's type, if `text_config` does not give one of its own
    vision_type: str
    # Which part of the config says that the output shares the embedding's weights. "stated" means the outer part if
    # it has the key, and else `text_config`: transformers' default is then not what the published checkpoints hold.
    tied_by: Literal["outer", "text", "either", "stated"] = "outer"


LLAMA = Family()
# The original transformer, as in BERT and GPT-2.
CLASSIC = Family(gated=False, rms_norm=False, biases="qkv o mlp", learned_positions=True)
_HEAD_NORM = Family(head_norm=True)
_CLASSIC_16_BIT_SOFTMAX = CLASSIC._replace(wide_softmax=False)
_ENCODER = _CLASSIC_16_BIT_SOFTMAX._replace(causal=False)
_CLASSIC_ROTARY = CLASSIC._replace(learned_positions=False)
_GEMMA3 = Family(norms=4, head_norm=True, full_attention_every=6, legacy_keys=("sliding_window_pattern",))
_LFM2 = Family(head_norm=True, other_layers="conv", legacy_keys=("block_ff_dim", "tie_embedding"))

_FAMILY_BY_TYPE_NAMES = {
    "llama mistral ministral ministral3 gemma granite glm ernie4_5 smollm3": LLAMA,
    "mixtral phimoe granitemoe deepseek_v2 deepseek_v3 glm4_moe glm4_moe_lite": LLAMA,
    "qwen2 qwen2_moe qwen2_vl_text qwen2_5_vl_text seed_oss": Family(biases="qkv"),
    "qwen3 qwen3_moe qwen3_vl_text qwen3_vl_moe_text olmo2 olmoe hunyuan_v1_dense minimax_m2": _HEAD_NORM,
    "olmo3 exaone4": _HEAD_NORM._replace(full_attention_every=4),
    "qwen3_next qwen3_5_text qwen3_5_moe_text": Family(
        head_norm=True,
        output_gate=True,
        full_attention_every=4,
        other_layers="linear_attention",
        legacy_keys=("full_attention_interval",),
    ),
    "lfm2 lfm2_moe": _LFM2,
    "llama4_text": Family(full_attention_every=4, other_layers="chunked_attention"),
    "phi3": Family(fused_qkv=True),
    "glm4": Family(norms=4),
    "arcee": Family(gated=False),
    "nemotron": _CLASSIC_ROTARY._replace(biases=""),
    "gemma2": Family(norms=4, full_attention_every=2),
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA3._replace(legacy_keys=("global_head_dim", "num_global_key_value_heads")),
    "gpt_oss": Family(biases="qkv o mlp", full_attention_every=2, wide_softmax=False),
    "cohere cohere2": Family(rms_norm=False, norms=1, full_attention_every=4, legacy_keys=("sliding_window_pattern",)),
    "stablelm olmo": Family(rms_norm=False),
    "gpt2 gpt_bigcode": _CLASSIC_16_BIT_SOFTMAX._replace(fused_qkv=True),
    "gpt_neo": CLASSIC._replace(biases="o mlp"),
    "gptj codegen": _CLASSIC_ROTARY._replace(norms=1, biases="mlp"),
    "gpt_neox": _CLASSIC_ROTARY._replace(fused_qkv=True),
    "phi": _CLASSIC_ROTARY._replace(norms=1),
    "starcoder2": _CLASSIC_ROTARY,
    "bloom": _CLASSIC_ROTARY._replace(fused_qkv=True, legacy_keys=("n_embed",)),
    "falcon mpt": _CLASSIC_ROTARY._replace(fused_qkv=True, biases="", legacy_keys=("n_embed",)),
    "opt": CLASSIC,
    "biogpt": _CLASSIC_16_BIT_SOFTMAX,
    "bart mbart marian pegasus blenderbot whisper": _CLASSIC_16_BIT_SOFTMAX._replace(encoder_decoder=True),
    "m2m_100": _CLASSIC_16_BIT_SOFTMAX._replace(encoder_decoder=True, learned_positions=False),
    "t5 mt5 umt5": Family(gated=False, encoder_decoder=True),
    "bert roberta xlm-roberta camembert distilbert electra mpnet esm": _ENCODER,
    "vit deit dinov2": CLASSIC._replace(causal=False),
    "modernbert": _ENCODER._replace(gated=True, biases="", learned_positions=False, fused_qkv=True),
}
FAMILIES = {name: family for names, family in _FAMILY_BY_TYPE_NAMES.items() for name in names.split()}
# The fused attention, if any, of the types that have no sdpa in transformers, because of capped scores, attention
# sinks or a bias of their own.
FUSED_ATTENTION: dict[str, str | None] = {
    **dict.fromkeys(("gemma2", "gpt_oss", "gpt_neo", "gptj"), "flash"),
    **dict.fromkeys(("bloom", "xglm", "mpnet", "codegen", "mpt", "deberta", "deberta-v2"), None),
}
WRAPPERS = {
    "llava": Wrapper("llama", "clip_vision_model", tied_by="either"),
    "paligemma": Wrapper("gemma", "siglip_vision_model"),
    "gemma3": Wrapper("gemma3_text", "siglip_vision_model"),
    "gemma4": Wrapper("gemma4_text", "gemma4_vision"),
    "mistral3": Wrapper("mistral", "pixtral", tied_by="stated"),
    "llama4": Wrapper("llama4_text", "llama4_vision_model", tied_by="text"),
    "qwen2_vl": Wrapper("qwen2_vl_text", "qwen2_vl_vision", tied_by="either"),
    "qwen2_5_vl": Wrapper("qwen2_5_vl_text", "qwen2_5_vl_vision", tied_by="either"),
    "qwen3_vl": Wrapper("qwen3_vl_text", "qwen3_vl_vision"),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", "qwen3_vl_moe_vision"),
    "qwen3_5": Wrapper("qwen3_5_text", "qwen3_5_vision"),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", "qwen3_5_moe_vision"),
}
AUDIO_TYPE = "gemma4_audio"  # the one audio encoder beside a language model whose parameters the formula counts
