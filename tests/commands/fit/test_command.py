import json
import sys
from pathlib import Path

import pytest

from gputop.catalog import Catalog
from gputop.cli import context
from gputop.cli.main import main
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.peak import Memory
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.traced import Traced, UntraceableError
from tests.estimate.models.configs import BERT, GPT2, LLAMA_7B, VIT
from tests.support import GIB

CATALOG = Catalog()


@pytest.fixture(autouse=True)
def configs(monkeypatch):
    monkeypatch.setattr(context, "Catalog", lambda folder: CATALOG)
    quantized = LLAMA_7B | {"quantization_config": {"bits": 4}}
    named = {"llama": LLAMA_7B, "bert": BERT, "gpt2": GPT2, "vit": VIT, "gptq": quantized}
    for name, config in named.items():
        Path(name).write_text(json.dumps(config))


@pytest.fixture
def fit(capsys):
    def ask(flags, status=0, method="--formula"):
        assert main(["fit", *flags.split(), *method.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return ask


def test_the_parts_add_up_to_a_peak_inside_its_range(fit):
    answer = fit("llama --mode infer --seq-len 4096 --gpu rtx-4090")
    peak, parts = answer["peak_bytes"], answer["parts"]
    assert peak["low"] < peak["value"] < peak["high"] < answer["needed_bytes"]
    assert sum(parts.values()) == pytest.approx(peak["value"], abs=3)
    assert (parts["weights_bytes"], parts["kv_cache_bytes"]) == (2 * 6_738_415_616, 2 * GIB)
    assert (answer["method"], answer["fits"], answer["changes"]) == ("formula", True, [])


def test_weights_are_certain_so_a_model_that_nearly_fills_its_card_fits(fit):
    answer = fit("70b --mode infer --gpu h200-sxm-141gb")  # 130 GiB of 140, as people do run it
    assert answer["fits"] and answer["peak_bytes"]["low"] >= answer["parts"]["weights_bytes"]


def test_qlora_of_65b_fits_one_48_gb_card_as_in_its_paper(fit):
    wide = {"hidden_size": 8192, "intermediate_size": 22016, "num_attention_heads": 64, "num_key_value_heads": 64}
    Path("llama-65b").write_text(json.dumps(LLAMA_7B | wide | {"num_hidden_layers": 80}))
    job = "llama-65b --mode qlora --lora-rank 64 --lora-targets all --seq-len 512 --checkpointing --gpu rtx-a6000"
    assert fit(f"{job} --optimizer adamw8bit")["fits"]


def test_nf4_takes_more_than_gptq_and_a_length_may_be_in_k(fit):
    nf4, gptq = (fit(f"llama --mode infer --seq-len 4k --precision {each}")["parts"] for each in ("nf4", "int4"))
    assert 1.05 < nf4["weights_bytes"] / gptq["weights_bytes"] < 4.5 / 4.15
    assert nf4["kv_cache_bytes"] == 2 * GIB


@pytest.mark.parametrize(("rows", "verdicts"), [(12, 2), (60, 1)])
def test_a_verdict_that_scrolls_away_is_repeated(capsys, monkeypatch, rows, verdicts):
    monkeypatch.setenv("LINES", str(rows))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main(["fit", "llama", "--gpu", "l4", "--formula"])
    assert capsys.readouterr().out.count("Does not fit") == verdicts


def test_a_family_without_sdpa_is_counted_as_eager_and_offered_flash(fit):
    Path("gemma").write_text(json.dumps(LLAMA_7B | {"model_type": "gemma2"}))
    answer = fit("gemma --mode lora --seq-len 4096 --gpu h100-sxm5-80gb")
    assert (answer["recipe"]["attention"], answer["changes"][0]["flags"]) == ("eager", "--attention flash")
    assert fit("gemma --attention sdpa --gpu l4")["recipe"]["attention"] == "sdpa"


def test_the_largest_batch_fits_and_the_next_does_not(fit):
    job = "gpt2 --mixed --gpu l4"
    largest = fit(job)["largest_batch"]
    assert fit(f"{job} --batch {largest} --check")["fits"]
    assert not fit(f"{job} --batch {largest + 1} --check", status=1)["fits"]


@pytest.mark.parametrize(
    "job",
    [
        "llama --batch 8 --precision amp-bf16 --gpu a100-sxm4-80gb",
        "llama --gpu t4",
        "70b --mode infer --batch 8 --gpus 2 --gpu l4",
        "bert --precision fp32 --batch 96 --attention eager --gpu t4",
    ],
)
def test_each_change_fits_when_it_is_pasted(fit, job):
    answer = fit(job)
    assert not answer["fits"] and len(answer["changes"]) >= 2
    for change in answer["changes"]:
        changed = fit(f"{job} {change['flags']}")
        assert (
            changed["fits"]
            and changed["peak_bytes"] == change["peak_bytes"]
            and not changed["gpus"][0]["lacks_precision"]
        )


def test_a_change_that_keeps_the_result_comes_first(fit):
    first = fit("llama --mode lora --batch 8 --gpu a100-sxm4-80gb")["changes"][0]
    assert first["flags"] == "--batch 4 --accumulation 2"


def test_the_catalog_begins_with_the_cheapest_card_that_suits(fit):
    cards = fit("gpt2")["gpus"]
    prices = [card["usd_per_hour"] for card in cards if card["fits"] and not card["lacks_precision"]]
    assert len(cards) == len(CATALOG.cards) and prices[0] == min(filter(None, prices)) == cards[0]["usd_per_hour"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "llama --precision amp-fp16 --optimizer adam8bit",
            {"precision": "fp16", "mixed": True, "optimizer": "adamw8bit"},
        ),
        ("llama --mode lora --precision nf4", {"mode": "qlora", "precision": "bf16"}),
        ("llama --lora-targets q_proj,down_proj", {"mode": "lora", "lora_targets": ["q", "down"]}),
        ("llama --gpus 8 --tensor 2 --sharding fsdp", {"data": 4, "tensor": 2}),
        ("llama --gpus 2 --mode infer", {"data": 1, "tensor": 2}),
        ("llama --gpu t4", {"precision": "fp16", "mixed": True}),
        ("gptq --mode infer", {"precision": "int4"}),
        ("bert", {"seq_len": 512}),
        ("vit --image-size 384", {"seq_len": 577}),
    ],
)
def test_flags_and_the_model_make_the_recipe(fit, flags, expected):
    recipe = fit(flags + " --gpu b300" * ("--gpu " not in flags))["recipe"]
    assert {name: recipe[name] for name in expected} == expected


def test_a_classifier_has_no_logits_over_the_vocabulary(fit):
    masked, classifier = (
        fit(f"bert --batch 32 --gpu l4 {flags}")["peak_bytes"]["value"] for flags in ("", "--labels 2")
    )
    assert masked - classifier > 2 * 32 * 512 * 30522 * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("llama --tensor 3", "32 heads cannot be split"),
        ("llama --gpus 6 --tensor 4", "no multiple"),
        ("llama --pipeline 40", "32 layers are too few"),
        ("llama --precision int8", "cannot be trained"),
        ("llama --precision fp32 --mixed", "--mixed casts"),
        ("llama --lora-targets x", "not 'x'"),
        ("llama --price 2", "Give its id with --gpu"),
        ("llama --images 1", "also takes images"),
    ],
)
def test_what_cannot_be_is_an_error(fit, flags, words):
    assert words in fit(flags, status=2)["error"]["message"]


def test_what_is_unwise_is_a_note(fit):
    notes = " ".join(fit("gpt2 --seq-len 4096 --precision fp16 --gpu v100-sxm2-32gb")["notes"])
    assert "more than the 1,024" in notes and "Adam on fp16 weights" in notes


def test_without_torch_the_formula_answers_and_says_so(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    answer = fit("gpt2 --gpu l4", method="")
    assert answer["method"] == "formula" and "pip install torch" in answer["notes"][0]
    Path("net.py").touch()
    assert "pip install torch" in fit("net.py:build", status=2, method="")["error"]["message"]


def test_a_model_that_cannot_be_traced_falls_back_with_the_reason(fit, monkeypatch):
    def refuse(tracer, recipe):
        raise UntraceableError("It reads a tensor's values.")

    monkeypatch.setattr(Tracer, "trace", refuse)
    assert "reads a tensor's values" in fit("gpt2 --gpu l4", method="")["notes"][0]


def test_a_trace_has_the_last_word_on_every_change(fit, monkeypatch):
    """In this stand-in, checkpointing saves nothing."""

    def trace(tracer, recipe):
        memory = peak_by_formula(tracer.source.shape, recipe._replace(checkpointing=False))
        return Traced({"backward": memory}, 1, 1, 0, "a stand-in", "stand-in")

    job = "llama --mode lora --seq-len 4096 --gpu rtx-4090"
    assert fit(job)["changes"][0]["flags"] == "--checkpointing"
    monkeypatch.setattr(Tracer, "trace", trace)
    answer = fit(job, method="")
    assert answer["method"] == "trace" and answer["changes"]
    assert all(fit(f"{job} {change['flags']}", method="")["fits"] for change in answer["changes"])


def test_the_text_leads_with_the_verdict_and_its_bar_reads_in_ascii(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["fit", "llama", "--formula", "--ascii", "--batch", "2", "--accumulation", "4", "--gpu", "l40s"]) == 0
    lines = (text := capsys.readouterr().out).splitlines()
    assert lines[0].startswith("x Does not fit the L40S") and text.isascii() and "--mixed" in text
    at = lines.index("") + 1
    bar, legend = lines[at], lines[at + 2 : at + 8]
    assert len(bar) == 80 and list(dict.fromkeys(bar)) == [line[0] for line in legend] and "?" not in bar
    assert bar.count(legend[2][0]) == pytest.approx(2 * bar.count(legend[0][0]), abs=1)  # Adam's two moments


def test_a_function_is_traced_on_the_given_input_in_fp32(fit, monkeypatch):
    def trace(tracer, recipe):
        assert tracer.source[2:5] == ("net.py:build", (3, 64, 64), "float16")
        return Traced({"backward": Memory(activations_bytes=recipe.batch * GIB)}, 9, 9, 0, "Net", "function")

    Path("net.py").touch()
    monkeypatch.setattr(Tracer, "trace", trace)
    answer = fit("net.py:build --input 3,64,64:float16 --batch 32 --gpu rtx-4090", method="")
    assert answer["recipe"]["precision"] == "fp32"
    assert 16 <= answer["largest_batch"] < 23 and answer["changes"][0]["flags"] == "--batch 16 --accumulation 2"
