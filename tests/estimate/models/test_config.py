import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop.errors import GputopError
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.config import shape_of
from gputop.estimate.models.sizes import shape_of_size
from tests.estimate.models.configs import (
    BERT,
    DEEPSEEK_V3,
    GEMMA3_4B,
    GEMMA4_E2B,
    GPT2,
    HYBRID,
    LFM2,
    LLAMA_7B,
    MISTRAL,
    MIXTRAL,
    VIT,
    WHISPER_SMALL,
)


def config(text, **others):
    kind, *pairs = text.split()
    return {"model_type": kind} | {key: int(value) for key, value in (pair.split("=") for pair in pairs)} | others


COUNTS = [
    (LLAMA_7B, 6_738_415_616),
    (MISTRAL, 7_241_732_096),
    (MIXTRAL, 46_702_792_704),
    (GPT2, 124_439_808),
    (BERT, 109_514_298),
    (VIT, 86_567_656),
    (DEEPSEEK_V3, 671_026_404_352),
    (config("mpt d_model=4096 n_layers=32 n_heads=32 expansion_ratio=4 vocab_size=50432"), 6_649_286_656),
    (
        config("falcon hidden_size=4544 n_layer=32 n_head=71 multi_query=1 parallel_attn=1 vocab_size=65024"),
        6_921_720_704,
    ),
    (
        config("t5 d_model=512 d_kv=64 d_ff=2048 num_layers=6 num_heads=8 vocab_size=32128 is_encoder_decoder=1"),
        60_506_624,
    ),
    (
        config(
            "opt hidden_size=1024 ffn_dim=4096 num_hidden_layers=24 num_attention_heads=16 vocab_size=50272"
            " word_embed_proj_dim=512 max_position_embeddings=2048"
        ),
        331_196_416,
    ),
    (
        config(
            "qwen2_moe hidden_size=2048 num_hidden_layers=24 num_attention_heads=16 vocab_size=151936 num_experts=60"
            " moe_intermediate_size=1408 shared_expert_intermediate_size=5632 num_experts_per_tok=4"
        ),
        14_315_784_192,
    ),
]


@pytest.mark.parametrize(("keys", "published"), COUNTS, ids=[each["model_type"] for each, _ in COUNTS])
def test_the_count_of_parameters_is_the_published_one(keys, published):
    assert shape_of(keys, "m").parameters == pytest.approx(published, rel=0.001)


def test_a_token_meets_only_some_experts():
    assert shape_of(MIXTRAL, "m").active_parameters == pytest.approx(12.9e9, rel=0.01)
    assert shape_of(DEEPSEEK_V3, "m").active_parameters == pytest.approx(37e9, rel=0.02)


def test_a_model_that_also_sees_is_its_language_model_and_its_tower():
    tower = {"model_type": "clip_vision_model", "hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096}
    llava = shape_of({"model_type": "llava", "text_config": {"model_type": "llama"}, "vision_config": tower}, "m")
    assert llava.layers == 32 and llava.parameters == pytest.approx(7.06e9, rel=0.005)


def test_a_window_that_is_switched_off_is_none():
    assert shape_of(MISTRAL | {"sliding_window": 4096}, "m").windowed_layers == 32
    qwen = LLAMA_7B | {"model_type": "qwen2", "sliding_window": 4096, "max_window_layers": 28}
    assert shape_of(qwen | {"use_sliding_window": False}, "m").window is None
    assert shape_of(qwen | {"use_sliding_window": True}, "m").windowed_layers == 4


@pytest.mark.parametrize(
    ("method", "stored"),
    [
        ({"quant_method": "gptq", "bits": 4}, "int4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "int8"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "int"}}}}, "int4"),
    ],
)
def test_quantized_weights_are_recognized(method, stored):
    assert shape_of(LLAMA_7B | {"quantization_config": method}, "m").quantized.precision == stored


def test_a_bad_dimension_is_named():
    with pytest.raises(GputopError, match="n_layer must be a whole number, not 'twelve'"):
        shape_of(GPT2 | {"n_layer": "twelve"}, "m")


ODD = st.sampled_from([None, 0, 1, -1, 1.5, 10**30, float("nan"), True, "", "x", [], [1], {}, {"a": 1}])
DAMAGED = [DEEPSEEK_V3, VIT, BERT, GPT2, GEMMA3_4B, GEMMA4_E2B, HYBRID, LFM2, WHISPER_SMALL]
KEYS = sorted({"head_dim", "sliding_window", "per_layer_config", "quantization_config"}.union(*DAMAGED))


@settings(max_examples=60, deadline=None, database=None)
@given(st.sampled_from(DAMAGED), st.dictionaries(st.sampled_from(KEYS), ODD, max_size=3))
def test_a_damaged_config_gives_an_error_or_a_peak(keys, damage):
    with contextlib.suppress(GputopError):
        assert peak_by_formula(shape_of(keys | damage, "m"), Recipe()).peak_bytes > 0


@pytest.mark.parametrize(("text", "parameters"), [("7b", 7e9), ("350m", 350e6), ("1.5B", 1.5e9), ("1t", 1e12)])
def test_a_size_has_that_many_parameters_in_assumed_dimensions(text, parameters):
    shape = shape_of_size(text)
    assert shape.parameters == pytest.approx(parameters, rel=0.01) and shape.assumed
    assert 2 < shape.mlp / shape.hidden < 5


def test_the_experts_of_a_size_share_their_attention():
    assert shape_of_size("8x7b").parameters == pytest.approx(46.7e9, rel=0.05)
