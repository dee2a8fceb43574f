"""The probe inside real PyTorch jobs. The expected figures are worked out from the models' shapes."""

import fcntl
import json
import os
import stat
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gputop.collectors.jobs.feed import read_feed
from gputop.pytorch.inject import with_probe

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

SCENARIOS = Path(__file__).with_name("scenarios")
COUNTED = [
    *("varying_fused_attention", "varying_eager_attention", "varying_encoder", "lengths_that_grow_late"),
    *("varying_compiled", "varying_inference_on_the_fast_path", "varying_images", "varying_depth"),
    *("products_outside_the_model", "frozen_layer", "gradient_penalty", "compiled_and_checkpointed"),
]
UNCHANGED = [
    *("epochs", "transformer_dropout", "cnn", "infer", "side_effects", "leaves_no_trace", "inside_a_checkpoint"),
    *("scripted", "compiled", "compiled_step", "compiled_optimizer", "checkpointed", "checkpointed_reentrant"),
    *("counts_its_own_calls", "nested_tensors", "sequence_first", "fsdp2_on_each_layer", *COUNTED),
]
MLP_FORWARD = 2 * 5 * (8 * 16 + 16 * 4)
MLP = 3 * MLP_FORWARD - 2 * 5 * 8 * 16  # the input needs no gradient
TRANSFORMER_FORWARD = 2 * 36 * (12 * 16 * 16 + 16 * 50) + 4 * 3 * 12 * 12 * 16
CNN = 2 * 5 * (2 * 64 * 8 * 27 + 3 * (16 * 8 * 36 + 16 * 8 * 16 + 2560))
TRAINING = {"workload": "train", "steps": 6, "timed_steps": 4, "batch_size": 5, "accumulation_steps": 1}
PLAIN = TRAINING | {"samples": 20, "tokens": None, "parameters": 212, "precision": "fp32", "flops_per_step": MLP}
LANGUAGE = {"batch_size": 3, "batch_shape": (3, 12), "samples": 12, "tokens": 144, "parameters": 4080}
TRANSFORMER = TRAINING | LANGUAGE | {"flops_per_step": 3 * TRANSFORMER_FORWARD}
INFERENCE = {"workload": "infer", "steps": 6, "accumulation_steps": None, "optimizer": None, "backward_s": None}
EXPECTED = {
    "epochs": TRAINING
    | {"steps": 9, "timed_steps": 7, "samples": 29, "workers": 0, "optimizer": "AdamW", "device": "cpu"}
    | {"parameter_bytes": 848, "gradient_bytes": 848, "optimizer_bytes": 2 * 848 + 4 * 4, "compiled": False}
    | {"tf32": None, "allocated_peak_bytes": None, "rank": None, "out_of_memory_errors": 0},
    "workers": {"workers": 2, "persistent_workers": True, "batch_size": 5, "steps": 9},
    "accumulation": TRAINING
    | {"accumulation_steps": 3, "samples": 60, "flops_per_step": 3 * MLP}
    | {"precision": "bf16", "autocast": True, "parameter_dtype": "fp32"},
    "gan": TRAINING | {"samples": 20, "parameters": 212 + 32, "optimizer": "Adam+SGD"},
    "skipped_by_scaler": PLAIN | {"precision": "fp16"},
    "wrapped_optimizer": PLAIN | {"workers": None, "data_wait_s": None},
    "closure": TRAINING | {"samples": 20},
    "optimizers_in_backward": PLAIN,
    "no_optimizer": PLAIN | {"optimizer": None},
    "teacher": TRAINING | {"paused_s": 0, "trainable_parameters": 212, "flops_per_step": MLP + MLP_FORWARD},
    "step_method": PLAIN | {"parameters": 218, "trainable_parameters": 212},
    "nested_inputs": PLAIN | {"parameters": 214, "precision": "bf16"},
    "sequence_first": TRAINING | {"batch_shape": (7, 5, 8), "flops_per_step": 2 * 35 * (2 * 64 * 8 + 3 * 64 * 16)},
    "half": PLAIN | {"precision": "bf16", "autocast": False, "parameter_bytes": 424},
    "transformer": TRANSFORMER,
    "transformer_dropout": TRANSFORMER,
    "checkpointed": TRANSFORMER,
    "checkpointed_reentrant": TRANSFORMER,
    "backward_on_its_own_thread": TRANSFORMER,
    "inside_a_checkpoint": PLAIN,
    "cnn": TRAINING | {"flops_per_step": CNN},
    "infer": INFERENCE | LANGUAGE | {"flops_per_step": TRANSFORMER_FORWARD},
    "infer_in_parts": INFERENCE | {"batch_size": 5, "samples": 18, "parameters": 212 + 40, "workers": 0},
    "generate": INFERENCE | LANGUAGE | {"tokens": 4 * 3 * (12 + 4)},
    "needs_values": TRAINING | {"flops_per_step": 2 * 2 * 2 * 8 * 4},
    "side_effects": PLAIN,
    "leaves_no_trace": PLAIN,
    "scripted": PLAIN,
    "scripted_and_evaluated": PLAIN,
    "compiled_and_evaluated": PLAIN,
    "profiles_itself": PLAIN,
    "multiplies_in_another_thread": {"steps": 16, "flops_per_step": MLP},
    "fsdp2_on_each_layer": PLAIN | {"precision": "bf16", "autocast": False, "parameter_dtype": "fp32"},
    "fsdp2_on_a_compiled_block": TRAINING | {"precision": "bf16", "flops_per_step": MLP + 3 * 2 * 5 * 4 * 2},
    "casts_in_forward": PLAIN | {"precision": "bf16", "autocast": False, "parameter_dtype": "fp32"},
    "casts_in_forward_uncounted": {"precision": "bf16", "flops_per_step": None},
    "mostly_compiled_uncounted": {"precision": None, "steps": 6},
    "zero_stage_3": PLAIN | {"parameter_bytes": 848, "optimizer_bytes": 2 * 848, "gradient_bytes": None},
    "weights_kept_elsewhere": {"steps": 1, "parameter_bytes": None, "parameters": None},
    "replayed_graph": {"steps": 6},
    "kernels_refused": PLAIN | {"flops_per_step": None},
    "recovered_inside_cudnn": {"out_of_memory_errors": 0, "allocator_retries": 3},
    "two_models": TRAINING
    | {"model_number": 2, "batch_size": 7, "samples": 28, "parameters": 18, "precision": "bf16", "workers": None}
    | {"optimizer": "SGD", "optimizer_bytes": 0, "flops_per_step": 2 * 2 * 7 * 16},
    "compiled_model_then_plain": PLAIN | {"model_number": 2, "compiled": False},
    "two_models_in_inference": INFERENCE | {"model_number": 2, "batch_size": 7, "flops_per_step": 2 * 7 * 16},
    "second_model_too_large": {"model_number": 2, "steps": 0, "batch_size": 2**50, "parameters": 18},
    "gan_after_pretraining": {"parameters": 212 + 32},
    "average_of_the_weights": PLAIN,
    "compiled": TRAINING | LANGUAGE | {"compiled": True, "precision": "bf16", "autocast": True},
    "compiled_step": PLAIN | {"compiled": True},
    "compiled_optimizer": PLAIN | {"compiled": True},
    "told": TRAINING | {"tokens": 280, "flops_per_step": 2 * MLP, "accumulation_steps": 1},
    "watches_a_held_out_loss": TRAINING | {"samples": 20},
    "first_step_too_large": {"workload": "train", "steps": 0, "batch_size": 2**50, "out_of_memory_errors": 1},
    "uncaught_interrupt": PLAIN,
    "uncaught_out_of_memory": {"steps": 0, "workload": None, "out_of_memory_errors": 1},
}


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.probes = {probe.facts.pid: probe for probe in read_feed(folder / "feed")}

    def probe(self, name):
        return self.probes.get(int((self.folder / f"{name}.pid").read_text()))

    def result(self, name):
        assert (self.folder / f"{name}.json").exists(), self.output(name)
        return json.loads((self.folder / f"{name}.json").read_text())

    def output(self, name):
        return (self.folder / f"{name}.txt").read_text()


def run_once(factory, label, names, inject):
    """For all of pytest's workers, since each run imports torch."""
    base = factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / label
    (folder / "feed").mkdir(0o700, parents=True, exist_ok=True)
    with (folder / "done").open("a+") as done:
        fcntl.flock(done, fcntl.LOCK_EX)
        if not os.fstat(done.fileno()).st_size:
            plain = os.environ | {"GPUTOP_FEED": str(folder / "feed"), "PYTHONPATH": str(SCENARIOS.parents[2])}
            environment = with_probe(plain, folder / "feed") if inject else plain
            subprocess.run([sys.executable, SCENARIOS, folder, *names], env=environment, cwd=folder, check=True)
            done.write("yes")
    return Jobs(folder)


@pytest.fixture(scope="session")
def probed(tmp_path_factory):
    return run_once(tmp_path_factory, "probed", [], inject=True)


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    return run_once(tmp_path_factory, "bare", [*UNCHANGED, "started_late", "profiles_itself"], inject=False)


def picked(probe, names):
    fields = probe.facts._asdict() | probe.counts._asdict()
    return {name: pytest.approx(fields[name]) if type(fields[name]) is float else fields[name] for name in names}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_job_is_reported_as_it_is(probed, name):
    expected = {"model_number": 1} | EXPECTED[name] | {"ended": True, "fault": None}
    assert picked(probed.probe(name), expected) == expected, probed.output(name)
    assert not probed.output(name) or name.startswith(("uncaught", "side_effects", "profiles_itself"))


@pytest.mark.parametrize("name", COUNTED)
def test_flops_are_the_mean_of_the_timed_steps_by_the_textbook(probed, name):
    timed = probed.result(name)["flops"][2:]
    facts = probed.probe(name).facts
    assert facts.flops_per_step == pytest.approx(sum(timed) / len(timed), rel=0.01), facts.flops_unknown_reason


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("foreign_attention", "Block computes attention in a kernel that gputop cannot see"),
        ("foreign_linear", "FusedLinear multiplies its weights in a kernel that gputop cannot see"),
        ("foreign_operator", "the step runs theirs::scan"),
        ("foreign_operator_later", "the step runs theirs::scan"),
        ("sparse_product", "sparse"),
        ("replayed_graph", "CUDA graphs"),
        ("casts_in_forward_uncounted", "GPUTOP_FLOPS=0"),
    ],
)
def test_flops_that_cannot_all_be_seen_are_unknown_with_the_reason(probed, name, reason):
    facts = probed.probe(name).facts
    assert facts.flops_per_step is None and reason in facts.flops_unknown_reason


@pytest.mark.parametrize(("name", "flops"), [("two_models", MLP), ("two_models_in_inference", MLP_FORWARD)])
def test_an_earlier_model_keeps_its_own_figures(probed, name, flops):
    [first] = probed.probe(name).facts.earlier_models
    assert (first.model_number, first.steps, first.timed_steps, first.samples) == (1, 9, 7, 35)
    assert (first.batch_size, first.parameters, first.precision, first.flops_per_step) == (5, 212, "fp32", flops)


def test_the_jobs_own_profiler_and_flop_counter_see_each_product_once(probed, bare):
    assert probed.result("profiles_itself") == bare.result("profiles_itself")


def test_the_kernels_stay_for_as_long_as_another_thread_may_be_in_them(probed):
    assert probed.result("multiplies_in_another_thread") == [True, False]


def test_the_probe_does_not_start_the_cuda_driver(probed):
    assert probed.probe("never_asks_for_cuda").facts.parameters == 212 and probed.result("never_asks_for_cuda") == []


@pytest.mark.parametrize("name", UNCHANGED)
def test_results_output_and_graphs_are_the_same_as_without_the_probe(probed, bare, name):
    assert probed.probe(name) and not bare.probe(name)
    assert (probed.result(name), probed.output(name)) == (bare.result(name), bare.output(name))


def test_the_parts_of_a_step_fit_into_it_and_evaluation_is_apart(probed):
    counts = probed.probe("epochs").counts
    parts = counts.data_wait_s, counts.forward_s, counts.backward_s, counts.optimizer_s
    assert min(parts) > 0 and sum(parts) <= counts.timed_s and counts.paused_s > 0


def test_no_tensor_or_model_is_kept_alive(probed):
    assert probed.result("leaves_no_trace")[2] == [True] * 4


def test_forked_ranks_report_and_launchers_and_workers_do_not(probed):
    ranks = [probed.probes[pid] for pid in probed.result("ranks")]
    for rank, probe in enumerate(ranks):
        expected = PLAIN | {"rank": rank, "world_size": 2, "ended": True}
        assert picked(probe, expected) == expected
    assert not probed.probe("ranks") and not probed.probe("launcher")
    jobs = {int(path.read_text()) for path in probed.folder.glob("*.pid")}
    assert set(probed.probes) - jobs == {probe.facts.pid for probe in ranks}


def test_reports_are_private_and_no_drafts_are_left(probed):
    files = list((probed.folder / "feed").iterdir())
    assert {path.suffix for path in files} - {".stacks", ".worker-stacks"} == {".json"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a frame cannot be left out")
def test_a_jobs_traceback_has_no_frame_of_the_probe(probed):
    assert probed.result("wrong_shape") == []


def test_running_out_of_memory_is_reported_at_once_and_each_error_once(probed):
    early = probed.result("out_of_memory")
    assert early["out_of_memory_errors"] > 0 and not early["ended"]
    assert probed.probe("out_of_memory").counts.out_of_memory_errors == 2


def test_a_fault_of_the_probes_costs_one_line_and_the_job_goes_on(probed):
    [line] = probed.output("fault").splitlines()
    assert probed.result("fault") == 6 and line.startswith("gputop: the probe is off")
    assert probed.probe("fault").facts.fault == "ZeroDivisionError: division by zero"


def test_a_missing_feed_folder_is_not_the_jobs_problem(probed):
    assert (probed.result("folder_gone"), probed.output("folder_gone")) == ([6, False], "")


def test_the_probe_can_be_started_from_code_after_the_optimizer_and_its_scheduler_are_made(bare):
    expected = PLAIN | {"optimizer": "Adam", "ended": True}
    assert picked(bare.probe("started_late"), expected) == expected
    assert bare.output("started_late") == ""
