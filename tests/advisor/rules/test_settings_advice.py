"""Advice on a job's own settings. The memory that each model needs is worked out by hand in the comments."""

from pathlib import Path

import pytest

from gputop.advisor.session.job import Job
from gputop.advisor.training_model import training_model
from gputop.collectors.jobs.settings.model_config import read_model_dimensions
from gputop.render.json_report.host import report
from gputop.samples.progress import JobProgress
from gputop.settings.resolve import read_settings, settings_in
from gputop.settings.sources import Invocation
from scripts.simulate import A100, RTX4090, Work, level, simulate, square
from tests.support import GIB, acted_on, fold, remarks

LLAMA_8B = """{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 32,
    "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336,
    "vocab_size": 128256, "max_position_embeddings": 8192, "tie_word_embeddings": false, "hidden_act": "silu"}"""
TRAINER = "python run_clm.py --do_train --bf16 --gradient_accumulation_steps 16 --per_device_train_batch_size"
QLORA = "python sft.py --use_peft --load_in_4bit --gradient_checkpointing --bf16 --gradient_accumulation_steps 16"


def with_settings(samples, command, models, progress=None):
    samples = list(samples)
    job = samples[-1].processes[0].job
    evidence = {"settings": (settings_in(command)._replace(job=job, models=models),)}
    if progress:
        evidence["progress"] = (JobProgress(job, "train.log", step=10, **progress),)
    return [sample._replace(**evidence) for sample in samples]


def session_of(command, util_pct, memory_gib, card=A100, models=(), progress=None, work=None, **config):
    work = Work(command, level(util_pct), level(1024 * memory_gib), **work or {})
    return fold(with_settings(simulate(card, 1, [work], 40), command, models, progress), **config)


def rules_in_order(session):
    return [finding.advice.rule for finding in session.findings.current if finding.advice.actionable]


@pytest.fixture
def llama():
    """The dimensions of an 8B model, read from a folder as they would be for a job."""
    Path("llama").mkdir()
    Path("llama/config.json").write_text(LLAMA_8B)
    return (read_model_dimensions("self", {}, "llama"),)


def qlora(batch=1, length=512, model="llama"):
    return f"{QLORA} --model_name_or_path {model} --per_device_train_batch_size {batch} --max_seq_length {length}"


def test_free_changes_come_first_by_their_gain_and_then_another_gpu(llama):
    session = session_of(qlora(), 55, 9, models=llama)
    assert rules_in_order(session) == ["batch-size", "gradient-checkpointing", "quantization", "gpu-downgrade"]
    advice = acted_on(session)
    assert advice["batch-size"].paste == "--per_device_train_batch_size 2 --gradient_accumulation_steps 8"
    assert advice["gradient-checkpointing"].paste == "--gradient_checkpointing false"
    assert advice["quantization"].paste.startswith("--load_in_4bit false")
    # All three give one figure: 15 GiB of 16-bit weights, and about 6 GiB of activations for 1,024 tokens.
    (memory,) = {advice[rule].effect["memory_bytes"] for rule in rules_in_order(session)[:3]}
    assert 19 * GIB < memory.value < 28 * GIB and memory.high < 0.9 * 80 * GIB


def test_changes_that_do_not_fit_together_are_not_all_advised(llama):
    # In 24 GiB there is room for 15 GiB of weights, or for up to 8 GiB of activations, but not for both.
    session = session_of(qlora(length=768), 98, 8.5, RTX4090, llama)
    assert "gradient-checkpointing" in acted_on(session)
    assert "gain more from that memory" in remarks(session)["quantization"].title


def test_checkpointing_stays_where_the_activations_would_not_fit(llama):
    # 32,768 tokens keep over 4 MB each without it.
    session = session_of(qlora(batch=8, length=4096), 98, 34, models=llama)
    assert "gradient-checkpointing" not in acted_on(session)
    assert remarks(session)["gradient-checkpointing"].title.startswith("Checkpointing is needed")


def test_longer_samples_that_may_still_come_are_allowed_for(llama):
    assert "gradient-checkpointing" not in acted_on(session_of(qlora(batch=4, length=8192), 98, 9, models=llama))


def test_quantization_stays_for_a_model_whose_weights_would_not_fit():
    assert "quantization" not in acted_on(session_of(qlora(model="meta-llama/Llama-2-70b-hf"), 98, 44))


def test_checkpointing_that_fits_only_with_fused_attention_changes_both():
    command = f"{TRAINER} 2 --model_name_or_path Qwen/Qwen2.5-1.5B --gradient_checkpointing --attn_implementation eager"
    advice = acted_on(session_of(command, 98, 19))
    assert advice["gradient-checkpointing"].paste == "--gradient_checkpointing false --attn_implementation sdpa"
    assert advice["attention"].paste == "--attn_implementation sdpa"


def test_a_model_that_needs_eager_attention_keeps_it():
    session = session_of(f"{TRAINER} 2 --model_name_or_path google/gemma-2-2b --attn_implementation eager", 98, 40)
    assert "attention" not in acted_on(session) and "needs" in remarks(session)["attention"].title


@pytest.mark.parametrize(("memory_gib", "is_advised"), [(4, True), (20, False)])
def test_without_a_known_model_checkpointing_goes_only_if_the_worst_case_fits(memory_gib, is_advised):
    session = session_of("python train.py --gradient_checkpointing --batch-size 8", 98, memory_gib)
    assert ("gradient-checkpointing" in acted_on(session)) == is_advised


@pytest.mark.parametrize(("line", "is_sized"), [("", True), ("rl: simpo", False)])
def test_a_config_may_say_that_the_job_trains_on_preferences(line, is_sized):
    config = f"base_model: Llama-3-8B\nmicro_batch_size: 1\n{line}"
    job = Job("job", None, 0)
    job.settings_record = read_settings(
        "job", Invocation([["axolotl", "train", "a.yml"]], read_file={"a.yml": config}.get)
    )
    assert (training_model(job) is not None) == is_sized


def test_preference_training_is_not_sized_as_plain_training(llama):
    assert "gradient-checkpointing" not in acted_on(session_of(qlora().replace("sft", "dpo"), 98, 9, models=llama))


def test_a_muted_change_leaves_its_memory_to_the_others(llama):
    session = session_of(qlora(length=768), 98, 8.5, RTX4090, llama, mute=("gradient-checkpointing",))
    assert "quantization" in acted_on(session)


def test_fp32_by_default_gets_the_programs_own_flag():
    advice = acted_on(session_of("python run_clm.py --do_train --model_name_or_path gpt2-large", 98, 42))["precision"]
    assert advice.paste == "--bf16 true" and "default of Trainer" in advice.title


def test_an_odd_number_of_accumulation_steps_still_keeps_the_global_batch():
    advice = acted_on(session_of("python train.py --batch-size 8 --grad-accum 5", 40, 3))["batch-size"]
    assert advice.paste == "--batch-size 40 --grad-accum 1"


def test_a_loader_without_workers_is_not_cleared():
    work = {"workers": 0, "main_cpu_pct": 97}
    session = session_of("python main.py -a resnet18 -b 16 -j 0 /data", 45, 3, work=work)
    assert rules_in_order(session) == ["input-starved"] and acted_on(session)["input-starved"].paste == "-j 4"
    session = session_of("python main.py", 45, 3, work=work)
    assert remarks(session)["input-starved"].title.startswith("Not ruled out")


def test_checkpointing_is_judged_while_the_gpu_waits_but_comes_after_that(llama):
    work = Work(qlora(), square(96, 4, 0.5), level(9000), worker_cpu_pct=98)
    session = fold(with_settings(simulate(A100, 1, [work], 60), qlora(), llama))
    assert rules_in_order(session) == ["input-starved", "gradient-checkpointing", "quantization"]
    assert "no longer waits" in acted_on(session)["gradient-checkpointing"].evidence[-1]


def test_a_language_model_without_workers_is_told_to_raise_its_batch(llama):
    command = f"{qlora()} --dataloader_num_workers 0"
    assert rules_in_order(session_of(command, 55, 9, models=llama, work={"workers": 0}))[0] == "batch-size"


def test_a_known_model_splits_the_memory_and_bounds_mfu_without_the_probe(llama):
    command = qlora(batch=2, length=2048).replace(" --load_in_4bit", " --torch_dtype bfloat16")
    progress = {"counts": "optimizer steps", "steps_per_s": 0.05}
    model = report(session_of(command, 98, 26, models=llama, progress=progress))["jobs"][0]["model"]
    assert model["parameters"] == 8_030_261_248 and model["weights_bytes"] == pytest.approx(16.1e9, rel=0.01)
    assert sum(size for name, size in model.items() if name.endswith("_bytes")) == pytest.approx(26 * GIB, rel=0.03)
    # 0.05 × 16 × 2 × 2,048 tokens a second, at 4 × 7.5e9 + 12 × 32 × 4,096 × 2,048 operations each, of 312 TFLOPS.
    assert model["max_tokens_per_s"] == pytest.approx(3277, rel=0.01)
    assert model["max_mfu_pct"] == pytest.approx(34.9, rel=0.01)


def test_the_config_is_found_in_the_jobs_own_cache_and_a_bad_one_costs_only_the_model(tmp_path):
    folder, commit = tmp_path / "hub/models--meta--llama", "ab" * 20
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": LLAMA_8B}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    assert read_model_dimensions("self", {"HF_HOME": str(tmp_path), "HOME": "/"}, "meta/llama").layers == 32
    assert read_model_dimensions("self", {"HOME": str(tmp_path)}, "meta/llama") is None
    for text in ("[1]", "\0", LLAMA_8B.replace("4096", "-1")):
        (folder / f"snapshots/{commit}/config.json").write_text(text)
        assert not read_model_dimensions("self", {"HF_HUB_CACHE": f"{tmp_path}/hub"}, "meta/llama").is_complete


def test_impossible_dimensions_in_a_snapshot_are_not_computed_with(llama):
    session = session_of(qlora(), 98, 9, models=(llama[0]._replace(heads=0),))
    assert report(session)["jobs"][0]["model"] is None
