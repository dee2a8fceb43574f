"""The counts are those of the classes of transformers 5.27, built on the meta device from these very configs."""

import pytest

from gputop.estimate.memory.cache import final_cache_bytes
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import model_states
from gputop.estimate.models.config import shape_of
from gputop.estimate.models.families import AUDIO_TYPE, FAMILIES, WRAPPERS
from gputop.estimate.models.keys import known_types
from tests.estimate.models.configs import (
    BERT,
    GEMMA3_4B,
    GEMMA4_E2B,
    HYBRID,
    LFM2,
    LLAMA_7B,
    QWEN3_30B_A3B,
    WHISPER_SMALL,
    WINDOWED,
)
from tests.support import GIB

GEMMA4_26B = {
    "model_type": "gemma4_text",
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
COUNTS = [
    (HYBRID, 25_394_568_704),
    (GEMMA4_E2B, 4_628_569_344),
    (GEMMA4_26B, 25_233_141_760),
    (LFM2, 1_170_340_608),
    (WHISPER_SMALL, 241_734_912),
    (GEMMA3_4B, 4_300_079_472),
    ({"model_type": "qwen3_vl", "text_config": {}, "vision_config": {}}, 12_616_410_352),
    ({"model_type": "gemma4", "text_config": GEMMA4_E2B, "vision_config": {}, "audio_config": {}}, 5_104_297_504),
    ({"model_type": "llama4_text", "interleave_moe_layer_step": 2}, 62_469_411_840),
    ({"model_type": "qwen2_moe", "mlp_only_layers": [0, 1, 2]}, 12_758_274_048),
    # These rest on defaults that differ by type: the key-value heads, the size of a head and the experts.
    ({"model_type": "mistral"}, 7_241_732_096),
    ({"model_type": "seed_oss"}, 28_921_040_896),
    ({"model_type": "qwen3", "hidden_size": 1024, "num_attention_heads": 16}, 2_878_153_728),
    ({"model_type": "qwen3_next"}, 79_674_391_296),
    (QWEN3_30B_A3B, 30_532_122_624),
]


@pytest.mark.parametrize(("config", "parameters"), COUNTS, ids=[config["model_type"] for config, _ in COUNTS])
def test_a_known_type_has_the_parameters_of_its_class(config, parameters):
    shape = shape_of(config, "m")
    assert shape.unknown is None and shape.parameters == pytest.approx(parameters, rel=0.0002)


def test_every_known_type_has_its_defaults_recorded():
    towers = {wrapper.vision_type for wrapper in WRAPPERS.values()}
    assert {*FAMILIES, *WRAPPERS, *towers, AUDIO_TYPE} == set(known_types()), "python -m scripts.make_model_defaults"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA_7B | {"model_type": "jamba"}, "model type jamba"),
        ({key: value for key, value in LLAMA_7B.items() if key != "model_type"}, "model_type"),
        (BERT | {"add_cross_attention": True}, "add_cross_attention"),
        (LLAMA_7B | {"num_experts": 8}, "num_experts"),
        (LLAMA_7B | {"per_layer_config": {"0": {"intermediate_size": 99}}}, "per_layer_config"),
        (LLAMA_7B | {"layer_types": ["mamba"] * 32}, "layers of the type mamba"),
        (LLAMA_7B | {"architectures": ["EagleForCausalLM"], "auto_map": {}}, "class EagleForCausalLM"),
        (WHISPER_SMALL | {"architectures": ["WhisperForCausalLM"]}, "class WhisperForCausalLM"),
        ({"model_type": "mllama", "text_config": LLAMA_7B, "vision_config": {}}, "model type mllama"),
        ({"model_type": "llava", "text_config": LLAMA_7B}, "no vision_config"),
        ({"model_type": "llava", "text_config": LLAMA_7B, "vision_config": {"model_type": "swin"}}, "encoder swin"),
    ],
)
def test_what_the_formula_cannot_count_is_unknown_with_the_cause(config, cause):
    assert cause in shape_of(config, "m").unknown


def test_keys_that_change_no_size_leave_a_model_known():
    extra = {"rope_theta": 5e5, "unsloth_version": "2025.1", "pretraining_tp": 2, "is_llama_config": True}
    assert shape_of(LLAMA_7B | extra, "m") == shape_of(LLAMA_7B, "m")


@pytest.mark.parametrize(
    ("config", "batch", "tokens", "cache_bytes"),
    [
        (WINDOWED, 1, 131072, 8.3125 * GIB),  # 8 layers in full and 40 windows of 1,024, at 8 KiB a token
        ({"model_type": "llama4_text"}, 4, 131072, 4 * 4096 * (12 * 131072 + 36 * 8192)),
        # 12 layers in full, and 36 with a state of 32 × 128 × 128 in fp32 and 4 inputs of their convolution.
        ({"model_type": "qwen3_next"}, 4, 131072, 4 * (12 * 2048 * 131072 + 36 * (2**21 + 4 * 8192 * 2))),
        (GEMMA4_E2B, 1, 8192, 3 * 2048 * 8192 + 12 * 1024 * 512),  # the last 20 layers have no cache of their own
        (LFM2, 1, 8192, 6 * 2048 * 8192 + 10 * 3 * 2048 * 2),
        (WHISPER_SMALL, 1, 101, 12 * 2 * 768 * 2 * (1500 + 100)),
    ],
    ids=["sliding", "chunked", "linear", "shared", "convolution", "cross"],
)
def test_each_kind_of_layer_caches_what_it_attends_to(config, batch, tokens, cache_bytes):
    recipe = Recipe("infer", batch=batch, seq_len=1, new_tokens=tokens - 1)
    assert final_cache_bytes(shape_of(config, "m"), recipe) == cache_bytes


@pytest.mark.parametrize(
    ("config", "quantized", "parameters"),
    [
        (QWEN3_30B_A3B, 905_969_664, 30_532_122_624),
        (GEMMA4_E2B, 1_876_819_968, 4_628_569_344),
        (GEMMA3_4B, 3_619_713_024, 4_300_079_472),
        ({"model_type": "falcon"}, 0, 6_921_720_704),
    ],
    ids=["experts", "second embedding", "tower", "a subclass of Linear"],
)
@pytest.mark.parametrize(("precision", "weight_bytes"), [("nf4", 0.5625), ("int8", 1)])
def test_bitsandbytes_quantizes_plain_linear_layers_alone(config, quantized, parameters, precision, weight_bytes):
    """`quantized` counts the weights of the layers that transformers replaced with those of bitsandbytes 0.51."""
    shape = shape_of(config, "m")
    held = model_states(shape, Recipe("infer", precision), Stage(shape.layers))
    assert held.weights_bytes == pytest.approx(quantized * weight_bytes + (parameters - quantized) * 2, rel=0.005)


@pytest.mark.parametrize(
    ("settings", "linear_bytes", "expert_bytes"),
    [
        ({"quant_method": "fp8"}, 1, 1),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 0.5 + 2.5 / 32, 0.5 + 2.5 / 32),
        ({"quant_method": "gptq", "bits": 2, "group_size": -1}, 0.25, 0.25),
        ({"quant_method": "mxfp4"}, 2, 4.25 / 8),
    ],
)
def test_a_checkpoint_that_is_quantized_keeps_its_own_widths(settings, linear_bytes, expert_bytes):
    shape = shape_of(QWEN3_30B_A3B | {"quantization_config": settings}, "m")
    experts, attention, ends = 48 * 128 * 3 * 2048 * 768, 905_969_664, 2 * 151936 * 2048
    expected = experts * expert_bytes + attention * linear_bytes + ends * 2
    for recipe in (Recipe("infer", shape.quantized.precision), Recipe("lora")):
        assert model_states(shape, recipe, Stage(48)).weights_bytes == pytest.approx(expected, rel=0.003)
