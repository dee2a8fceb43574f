"""The models of the published runs: what each one's config.json says of its size, dropout and activation."""

from typing import Any


def _decoder(kind: str, name: str, *sizes: int, **more: Any) -> dict[str, Any]:
    """Return a config. `sizes` are the layers, width, heads, key-value heads, MLP width and vocabulary."""
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return {"model_type": kind, "architectures": [name], **dict(zip(keys.split(), sizes, strict=True)), **more}


def _llama(*sizes: int, context: int, tied: bool = False, kind: str = "llama") -> dict[str, Any]:
    """Return the config of a Llama-like model, with `sizes` in the order that `_decoder` takes."""
    more = {"hidden_act": "silu", "rms_norm_eps": 1e-5, "max_position_embeddings": context, "tie_word_embeddings": tied}
    return _decoder(kind, f"{kind.title()}ForCausalLM", *sizes, **more)


_BERT_LIKE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "layer_norm_eps": 1e-12,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "microsoft/biogpt": {
        "model_type": "biogpt",
        "architectures": ["BioGptForCausalLM"],
        **_BERT_LIKE,
        "vocab_size": 42384,
        "max_position_embeddings": 1024,
    },
    "google-bert/bert-large-uncased": {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        **_BERT_LIKE,
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    },
    "openai-community/gpt2-large": {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{"n_layer": 36, "n_embd": 1280, "n_head": 20, "n_positions": 1024, "vocab_size": 50257},
        **{"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1},
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
    },
    "microsoft/phi-1_5": _decoder(
        *("phi", "PhiForCausalLM", 24, 2048, 32, 32, 8192, 51200),
        hidden_act="gelu_new",
        layer_norm_eps=1e-5,
        max_position_embeddings=2048,
        partial_rotary_factor=0.5,
        tie_word_embeddings=False,
    ),
    "stabilityai/stablelm-base-alpha-3b": _decoder(
        *("gpt_neox", "GPTNeoXForCausalLM", 16, 4096, 32, 32, 16384, 50688),
        hidden_act="gelu",
        layer_norm_eps=1e-5,
        max_position_embeddings=4096,
        rotary_pct=0.25,
        use_parallel_residual=True,
        tie_word_embeddings=False,
    ),
    "TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T": _llama(22, 2048, 32, 4, 5632, 32000, context=2048),
    "meta-llama/Llama-2-7b-hf": _llama(32, 4096, 32, 32, 11008, 32000, context=4096),
    "meta-llama/Llama-2-13b-hf": _llama(40, 5120, 40, 40, 13824, 32000, context=4096),
    "meta-llama/Llama-2-70b-hf": _llama(80, 8192, 64, 8, 28672, 32000, context=4096),
    "meta-llama/Llama-3.2-3B": _llama(28, 3072, 24, 8, 8192, 128256, context=131072, tied=True),
    "Qwen/Qwen2.5-0.5B-Instruct": _llama(24, 896, 14, 2, 4864, 151936, context=32768, tied=True, kind="qwen2"),
    "Qwen/Qwen2.5-7B-Instruct": _llama(28, 3584, 28, 4, 18944, 152064, context=32768, kind="qwen2"),
}
