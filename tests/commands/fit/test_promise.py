"""`fit` and `plan` say that a job fits only if they have counted all of it."""

import argparse
import json
import sys
from pathlib import Path

import pytest

from gputop.catalog import Catalog
from gputop.cli import context
from gputop.cli.main import main
from gputop.commands.fit import flags as fit_flags
from gputop.commands.plan import flags as plan_flags
from gputop.estimate.memory.peak import Memory
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.traced import BuiltModel, Traced, UntraceableError
from tests.estimate.models.configs import GEMMA3_4B, HYBRID, LLAMA_7B, QWEN3_30B_A3B, WHISPER_SMALL, WINDOWED
from tests.estimate.models.test_model import write_header
from tests.support import GIB

CATALOG = Catalog()
NOVEL = LLAMA_7B | {"model_type": "novel", "architectures": ["NovelForCausalLM"], "hidden_act": "silu"}
LLAMA_7B_PARAMETERS = 6_738_415_616
CONFIGS = {
    "novel": NOVEL,
    "hybrid": HYBRID,
    "windowed": WINDOWED,
    "moe": QWEN3_30B_A3B,
    "whisper": WHISPER_SMALL,
    "gemma": GEMMA3_4B,
    "llama": LLAMA_7B,
    "fp32": LLAMA_7B | {"torch_dtype": "float32"},
    "mamba": {"model_type": "mamba", "vocab_size": 50280, "hidden_size": 768},
    "hqq": LLAMA_7B | {"quantization_config": {"quant_method": "hqq"}},
    "partly": LLAMA_7B | {"quantization_config": {"bits": 4, "modules_to_not_convert": ["model.layers.1.mlp"]}},
}


@pytest.fixture(autouse=True)
def configs(monkeypatch):
    monkeypatch.setattr(context, "Catalog", lambda folder: CATALOG)
    for name, config in CONFIGS.items():
        Path(name).write_text(json.dumps(config))


@pytest.fixture
def ask(capsys):
    def run(command, status=0, method="--formula"):
        assert main([*command.split(), *method.split(), "--json"]) == status
        printed = capsys.readouterr()
        assert ("The check has no verdict" in printed.err) == (status == 3)
        return json.loads(printed.out)

    return run


@pytest.fixture
def text(capsys):
    def run(command):
        assert main([*command.split(), "--formula"]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run


def write_checkpoint(parameters):
    Path("checkpoint").mkdir()
    Path("checkpoint/config.json").write_text(json.dumps(NOVEL))
    write_header("checkpoint/model.safetensors", {"weight": (parameters,)})


@pytest.mark.parametrize("model", ["novel", "mamba", "hqq"])
def test_a_model_that_cannot_be_counted_has_no_verdict_on_any_gpu(ask, text, model):
    found = ask(f"fit {model} --mode infer --check", status=3)
    assert (found["fits"], found["peak_bytes"], found["largest_batch"], found["changes"]) == (None, None, None, [])
    assert model in found["reason"] and found["parts"]["weights_bytes"] is None
    assert {(card["verdict"], card["fits"], card["largest_batch"]) for card in found["gpus"]} == {
        ("unknown", None, None)
    }
    assert text(f"fit {model} --mode infer --gpu b300").startswith("? Unknown on the B300")


@pytest.mark.parametrize("model", ["novel", "mamba", "hqq --mode lora"])
def test_plan_has_no_layout_for_such_a_model(ask, text, model):
    found = ask(f"plan {model} --check", status=3)
    assert (found["verdict"], found["fits"], found["pick"], found["front"]) == ("unknown", None, None, [])
    assert text(f"plan {model}").startswith("Unknown")


@pytest.mark.parametrize("model", ["checkpoint", "checkpoint/model.safetensors"])
def test_headers_rule_out_the_gpus_that_the_weights_overflow(ask, text, model):
    write_checkpoint(25 * 10**9)
    found = ask(f"fit {model} --mode infer --gpu l40s,h200-sxm-141gb")
    assert (found["model"]["parameters"], found["parts"]["weights_bytes"]) == (25 * 10**9, 50 * 10**9)
    assert {card["catalog_id"]: card["verdict"] for card in found["gpus"]} == {
        "l40s": "no",
        "h200-sxm-141gb": "unknown",
    }
    assert ask(f"fit {model} --gpu h200-sxm-141gb --check", status=1)["verdict"] == "no"
    assert ask(f"fit {model} --gpu h200-sxm-141gb --gpus 8 --sharding fsdp")["verdict"] == "unknown"
    assert ask(f"fit {model} --mode qlora --gpu l40s")["verdict"] == "unknown"
    assert "Does not fit the L40S: its weights alone take ~46.6 GiB" in text(f"fit {model} --mode infer --gpu l40s")


def test_a_new_type_is_answered_if_a_plain_decoder_has_the_count_of_its_headers(ask):
    write_checkpoint(LLAMA_7B_PARAMETERS)
    new, known = (ask(f"fit {model} --mode infer --gpu l40s") for model in ("checkpoint", "llama"))
    assert new["fits"] and new["peak_bytes"]["value"] == pytest.approx(known["peak_bytes"]["value"], rel=0.001)
    assert ask("plan checkpoint --mode lora --gpu l40s --gpus 1 --batch 1")["fits"]


def test_torch_without_transformers_traces_no_stand_in_for_an_unknown_type(ask, monkeypatch):
    pytest.importorskip("torch")
    from gputop.pytorch.trace.tracing import Tracing

    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(Tracer, "build", lambda tracer: Tracing(tracer.source).build())
    monkeypatch.setattr(Tracer, "trace", lambda tracer, recipe: Tracing(tracer.source).trace(recipe))
    found = ask("fit novel --mode infer --gpu b300", method="")
    assert found["verdict"] == "unknown" and "transformers" in found["reason"]


def test_the_class_in_transformers_gives_the_count_whether_or_not_it_can_be_traced(ask, monkeypatch):
    def refuse(tracer, recipe):
        raise UntraceableError("It reads a tensor's values.")

    traced = Traced({"prefill": Memory(50e9, activations_bytes=GIB)}, 25 * 10**9, 0, 0, "Novel", "transformers")
    monkeypatch.setattr(Tracer, "build", lambda tracer: BuiltModel(NOVEL, 25 * 10**9))
    for trace, on_large in ((lambda tracer, recipe: traced, "yes"), (refuse, "unknown")):
        monkeypatch.setattr(Tracer, "trace", trace)
        found = ask("fit novel --mode infer --gpu l40s,b300", method="")
        assert found["model"]["parameters"] == 25 * 10**9 and found["model"]["layers"] is None
        assert [card["verdict"] for card in found["gpus"]] == [on_large, "no"]


@pytest.mark.parametrize(
    ("job", "weights_gib"),
    [
        ("hybrid --mode infer --gpu l40s", 47.3),
        ("moe --mode qlora --checkpointing --chunked-loss --gpu rtx-4090", 55.7),
        ("moe --mode infer --precision int8 --gpu l40s", 56.0),
    ],
)
def test_weights_that_overflow_the_gpu_do_not_fit(ask, job, weights_gib):
    found = ask(f"fit {job} --check", status=1)
    assert found["verdict"] == "no" and found["parts"]["weights_bytes"] / GIB == pytest.approx(weights_gib, abs=0.1)


def test_a_window_shows_the_cache_of_the_prompt_and_the_cache_that_is_kept(ask, text):
    job = "fit windowed --mode infer --seq-len 128k --gpu l40s"
    found = ask(job)
    assert (found["parts"]["kv_cache_bytes"], found["kept_kv_cache_bytes"]) == (48 * GIB, 8.3125 * GIB)
    assert "read in one pass; the sliding window then keeps ~8.3 GiB" in text(job)


def test_the_encoder_of_whisper_sees_1500_frames_whatever_the_length(ask):
    """A trace of its class in transformers says that this job needs 22.7 GiB."""
    job = "whisper --batch 16 --mixed --precision fp16 --gpu t4"
    found = ask(f"fit {job}")
    assert found["verdict"] == "no" and found["needed_bytes"] / GIB == pytest.approx(22.7, rel=0.06)
    planned = ask(f"plan {job} --gpus 1")
    assert not planned["fits"] and planned["too_large"]["stages"][0]["needed_bytes"] >= found["needed_bytes"]
    short, long = (ask(f"plan {job} --gpus 1 --seq-len {n}")["tokens_per_s"]["value"] / n for n in (32, 64))
    assert short / long < 1.1  # in samples a second: nearly all the work is the encoder's


@pytest.mark.parametrize(
    ("job", "lighter", "heavier"),
    [
        ("3b --gpu l40s --checkpointing", "--no-mixed", "--mixed"),
        ("fp32 --mode infer --gpu l4", "--precision bf16", "--precision fp32"),
        ("gemma --mode lora --seq-len 1024 --gpu l4", "--images 0", "--images 1"),
    ],
)
def test_a_setting_that_decides_the_verdict_is_not_assumed(ask, text, job, lighter, heavier):
    found, light, heavy = ask(f"fit {job} --check", 3), ask(f"fit {job} {lighter}"), ask(f"fit {job} {heavier}")
    assert (found["verdict"], found["fits"], light["fits"], heavy["fits"]) == ("unknown", None, True, False)
    assert (found["needed_bytes"], found["alternative"]["flags"]) == (light["needed_bytes"], heavier)
    assert found["alternative"]["needed_bytes"] == heavy["needed_bytes"]
    assert found["largest_batch"] == heavy["largest_batch"] and light["alternative"] is None
    assert found["changes"] and all(ask(f"fit {job} {change['flags']}")["fits"] for change in found["changes"])
    shown = text(f"fit {job}")
    assert shown.startswith("? Unknown") and f"{lighter} ~" in shown and f"{heavier} ~" in shown


def test_a_job_that_fits_either_way_fits_up_to_the_smaller_batch(ask):
    found, heavy = ask("fit 1b --gpu l40s --check"), ask("fit 1b --gpu l40s --mixed")
    assert found["largest_batch"] == heavy["largest_batch"] < ask("fit 1b --gpu l40s --no-mixed")["largest_batch"]


def test_plan_is_for_fp32_state_unless_told_and_unknown_if_only_bf16_fits(ask, text):
    job = "plan 3b --gpu l40s --gpus 1 --batch 1 --checkpointing"
    found = ask(f"{job} --check", status=3)
    assert (found["verdict"], found["fits"], found["mixed"]) == ("unknown", None, True)
    assert found["would_fit_with"][0] == "--no-mixed" and "Unknown. There is room with bf16" in text(job)
    assert ask(f"{job} --no-mixed --check")["fits"] and not ask(f"{job} --mixed --check", status=1)["fits"]


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ("partly --mode infer", "model.layers.1.mlp"),
        ("moe --mode lora --lora-targets all", "every expert"),
        ("adapter_config.json", "embed_tokens"),
    ],
)
def test_memory_that_is_not_counted_allows_a_no_but_never_a_yes(ask, job, cause):
    adapter = {"base_model_name_or_path": "llama", "r": 8, "modules_to_save": ["embed_tokens"]}
    Path("adapter_config.json").write_text(json.dumps(adapter))
    found = ask(f"fit {job} --batch 8 --checkpointing --gpu b300,p4")
    assert [card["verdict"] for card in found["gpus"]] == ["unknown", "no"]
    assert cause in found["reason"] and found["largest_batch"] is None


def test_a_precision_that_the_gpu_lacks_is_no_promise(ask):
    found = ask("fit llama --mode infer --precision fp8 --gpu a100-sxm4-80gb --check", status=3)
    assert found["verdict"] == "unknown" and "has no fp8" in found["reason"]


def test_a_check_on_a_name_for_several_gpus_passes_only_if_all_fit(ask):
    job = "fit 22b --mode infer --check --gpu"
    assert ask(f"{job} a100", status=3)["gpu"].endswith("80gb")
    assert ask(f"{job} h100")["fits"] and ask(f"{job} a100-sxm4-40gb,a100-sxm4-80gb")["fits"]


def test_plan_takes_every_flag_of_fit(ask):
    def flags(module):
        module.add_arguments(parser := argparse.ArgumentParser())
        return set(parser._option_string_actions)

    assert flags(fit_flags) <= flags(plan_flags)
    job = "plan 3b --no-mixed --gpu l40s --gpus 1 --batch 1"
    usual, eager = (ask(f"{job} {flag}")["pick"] for flag in ("", "--optimizer-in-backward"))
    assert eager["accumulation"] == 1 and eager["stages"][0]["needed_bytes"] < usual["stages"][0]["needed_bytes"]
