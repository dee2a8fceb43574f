import json
import math
from pathlib import Path

import pytest

from gputop.errors import GputopError
from gputop.estimate.models import safetensors
from gputop.estimate.models.model import open_model
from tests.estimate.models.configs import GPT2, TINY

LAYER = {
    "self_attn.q_proj.weight": (256, 256),
    "self_attn.k_proj.weight": (128, 256),
    "self_attn.v_proj.weight": (128, 256),
    "self_attn.o_proj.weight": (256, 256),
    "mlp.gate_proj.weight": (640, 256),
    "mlp.up_proj.weight": (640, 256),
    "mlp.down_proj.weight": (256, 640),
    "input_layernorm.weight": (256,),
    "post_attention_layernorm.weight": (256,),
}
ENDS = {"model.embed_tokens.weight": (1000, 256), "model.norm.weight": (256,), "lm_head.weight": (1000, 256)}
LAYERS = {f"model.layers.{n}.{name}": sizes for n in range(2) for name, sizes in LAYER.items()}
PARAMETERS = 2 * (2 * 256 * 256 + 2 * 128 * 256 + 3 * 640 * 256 + 512) + 2 * 256_000 + 256
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


def write_header(name, tensors):
    entries = {key: {"dtype": "BF16", "shape": sizes, "data_offsets": [0, 0]} for key, sizes in tensors.items()}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    Path(name).write_bytes(len(header).to_bytes(8, "little") + header)
    return name


def write_shards():
    where = {key: write_header(name, part) for name, part in zip(SHARDS, (ENDS, LAYERS)) for key in part}
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


def error_of(text):
    with pytest.raises(GputopError) as caught:
        open_model(text)
    return str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_save_it(encoding):
    Path("config.json").write_text(json.dumps(GPT2, indent=2), encoding, newline="\r\n")
    assert open_model("config.json").config == open_model(".").config == GPT2


@pytest.mark.parametrize("text", ["model.safetensors.index.json", SHARDS[1], "."])
def test_tensors_give_the_shape_where_there_is_no_config(text):
    write_shards()
    shape = open_model(text).shape
    assert shape[1:9] == (PARAMETERS, 2, 256, 4, 2, 64, 640, 1000) and shape.gated and not shape.tied


def test_transposed_and_fused_matrices_give_the_same_dimensions():
    layer = {"attn.c_attn.weight": (64, 192), "attn.bias": (1, 1, 32, 32), "mlp.c_fc.weight": (64, 256)}
    layer |= {"mlp.c_proj.weight": (256, 64), "ln_1.bias": (64,)}
    tensors = {"wte.weight": (500, 64)} | {f"h.0.{name}": sizes for name, sizes in layer.items()}
    shape = open_model(write_header("m.safetensors", tensors)).shape
    assert (shape.mlp, shape.kv_heads, shape.gated, shape.tied, shape.rms_norm) == (256, 1, False, True, False)
    assert shape.parameters == 64 * (500 + 192 + 512 + 1)  # without the mask


def test_a_config_beside_the_weights_counts_only_if_it_is_theirs():
    write_header("m.safetensors", ENDS | LAYERS)
    Path("config.json").write_text(json.dumps(TINY))
    assert open_model("m.safetensors").config == TINY
    Path("config.json").write_text(json.dumps(GPT2))
    assert open_model("m.safetensors").shape.parameters == PARAMETERS


@pytest.mark.parametrize("text", ["model.safetensors.index.json", SHARDS[0]])
def test_a_missing_shard_is_named(text):
    write_shards()
    Path(SHARDS[1]).unlink()
    assert f"{SHARDS[1]} is missing" in error_of(text)


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (lambda data: data[:200], "is cut short: its header has 192 of"),
        (lambda data: data[:5], "is cut short"),
        (lambda data: (2**40).to_bytes(8, "little") + data[8:], "over the limit of 100 MB"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!doctype html><html>", "no safetensors file"),
        (lambda data: data.replace(b"[1000, 256]", b"[1000, -56]"), "no valid shape"),
    ],
)
def test_a_damaged_header_says_how(damaged, message):
    path = Path(write_header("m.safetensors", ENDS | LAYERS))
    path.write_bytes(damaged(path.read_bytes()))
    assert message in error_of("m.safetensors")


def test_the_limit_is_for_all_the_headers_together(monkeypatch):
    write_shards()
    monkeypatch.setattr(safetensors, "MAX_JSON_BYTES", Path(SHARDS[1]).stat().st_size)
    assert "over the limit" in error_of(".")


def test_weights_that_hide_their_layers_are_not_guessed_at():
    assert "9.41k parameters" in error_of(write_header("cnn.safetensors", {"conv1.weight": (64, 3, 7, 7)}))
    assert "quantized" in error_of(write_header("q.safetensors", ENDS | {"model.layers.0.q_proj.qweight": (32, 256)}))


@pytest.mark.parametrize(
    "more",
    [{"model.layers.0.linear_attn.conv1d.weight": (256, 1, 4)}, {"model.embed_per_layer.weight": (1000, 512)}],
    ids=["another kind of layer", "weights outside the layers"],
)
def test_tensors_that_a_plain_transformer_lacks_leave_only_the_count(more):
    model = open_model(write_header("m.safetensors", ENDS | LAYERS | more))
    assert model.unknown and model.parameters == PARAMETERS + math.prod(*more.values())


def test_an_adapter_opens_its_base_and_never_code():
    def adapter(base):
        settings = {"base_model_name_or_path": base, "r": 16, "target_modules": ["q_proj", "o_proj"]}
        Path("adapter_config.json").write_text(json.dumps(settings))

    Path("base.json").write_text(json.dumps(TINY))
    Path("net.py").touch()
    adapter("base.json")
    assert open_model(".").config == TINY and open_model(".").adapter == (16, ("q_proj", "o_proj"), ())
    adapter("net.py:build")
    assert "names no base model" in error_of(".")
    adapter(".")
    assert "is an adapter for ." in error_of(".")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"n_embd": 768,\n}', "not valid JSON: line 2"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", "{}", "has no hidden_size"),
        ("model.gguf", "GGUF", "only safetensors weights can"),
        ("net.py", "", "as in net.py:build"),
    ],
)
def test_a_file_that_is_no_model_says_why(name, content, message):
    Path(name).write_text(content)
    assert message in error_of(name)


@pytest.mark.parametrize("text", ["config.json", "./folder", "net.py:build"])
def test_a_path_that_is_absent_is_not_looked_for_on_the_hub(text):
    assert error_of(text).startswith("There is no file")
