"""gputop bench: on the stand-in driver with a stand-in for the measuring process, and for real on the CPU."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from gputop.cli.main import main
from gputop.commands.bench import runner as bench_runner
from gputop.commands.bench.saved_runs import runs_folder
from gputop.commands.bench.target import choose_target
from gputop.errors import GputopError
from gputop.samples import Device, Gpu, Health, Host, MigInstance, Placement, Reading, Sample
from tests.fake_bench import H100, RTX_4090, python_that
from tests.support import GIB, GPUTOP, rig, run

LOADED = """gpus = {{ {model} }}
[[metrics]]
util = 100
mem_util = 40
power_w = 440
temp_c = 70
sm_mhz = 1700
throttle = "power_cap"
[[metrics]]
gpus = [{index}]
{fault}
"""


@pytest.fixture
def bench(capsys):
    def bench(does, *arguments):
        status = main(["bench", "--device", "cpu", "--python", python_that(does), *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else " ".join((out + err).split())

    return bench


def test_a_card_is_watched_under_load():
    harmless_xids = "".join(f"[[xid]]\ngpu = 1\nat = {at_s}\ncode = 121\n" for at_s in range(30))
    cases = {
        "healthy": ("h100-sxm = 2", 1, harmless_xids, H100, 4),
        "narrow": ("h100-sxm = 1", 0, "pcie_width = 4", H100, 14),
        "hot": ("rtx4090 = 1", 0, 'throttle = "sw_thermal"\ntemp_c = 90\npcie_gen = 4', RTX_4090, 18),
    }
    running = {}
    for name, (model, index, fault, values, seconds) in cases.items():  # at once, since they only wait
        Path(f"{name}.toml").write_text(LOADED.format(model=model, index=index, fault=fault))
        python = python_that(values | {"takes_its_time": 1}, name)
        arguments = ["bench", "-o", str(index), "--python", python, "--duration", str(seconds), "--json"]
        arguments += ["--tests", "matmul-bf16,transfer,sustained"]
        running[name] = subprocess.Popen([*rig(f"{name}.toml"), *GPUTOP, *arguments], stdout=subprocess.PIPE)
    found = {name: json.loads(process.communicate(timeout=120)[0]) for name, process in running.items()}
    assert {
        name: (running[name].returncode, each["verdict"], [advice["rule"] for advice in each["advice"]])
        for name, each in found.items()
    } == {
        "healthy": (0, "healthy", []),
        "narrow": (1, "slow", ["link-degraded"]),
        "hot": (1, "slow", ["thermal-throttle"]),
    }
    healthy = found["healthy"]
    assert json.loads(Path("healthy.seen").read_text())["CUDA_VISIBLE_DEVICES"] == healthy["device"]["id"]
    assert healthy["device"]["index"] == 1 and healthy["setup"]["driver"] and healthy["setup"]["cuda"]
    load, product = healthy["load"], healthy["tests"]["matmul-bf16"]
    assert (load["power_headroom_w"], load["thermal_headroom_c"], load["throttle_pct"]) == (260, 19, {"power_cap": 100})
    assert (product["value"], product["peak"], product["published"]) == (720, 989, 794.5)
    assert json.loads(Path(healthy["saved_to"]).read_text()) == healthy


def test_a_busy_card_is_refused_unless_forced_and_then_its_speed_is_not_judged():
    python = python_that(H100 | {"memory": 10})
    refused = run("bench", "--python", python, under=rig("a100-power-limit"))
    assert refused.returncode == 2 and "in use (pid " in refused.stderr and not Path("python.seen").exists()
    forced = run("bench", "--python", python, "--force", under=rig("a100-power-limit"))
    assert forced.returncode == 3 and "Not judged  Another job used the GPU" in forced.stdout


def test_a_card_that_cannot_start_cuda_is_faulty_if_the_driver_says_why():
    python = python_that({"refuses": "no-cuda"})
    for metric, status, words in (("ecc_corrected", 3, "CUDA did not start"), ("remap_failed", 1, "Faulty")):
        done = run("bench", "--python", python, under=rig(f"gpus = {{ h100-sxm = 1 }}\n[[metrics]]\n{metric} = 1"))
        assert done.returncode == status and words in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("deed", "outcomes"),
    [
        ("SIGSEGV", ["ok", "crashed", "ok"]),
        ("SIGKILL", ["ok", "failed", "ok"]),
        ("hangs", ["ok", "hung", "skipped"]),
    ],
)
def test_a_crash_or_a_hang_loses_nothing_that_was_measured(deed, outcomes, monkeypatch):
    monkeypatch.setattr(bench_runner, "SILENCE_TIMEOUT_S", 2)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    plan = dict.fromkeys(["matmul-fp32", "memory", "sustained"], 1)
    runner = bench_runner.BenchRunner(python_that(H100 | {"memory": deed}), "GPU-1", plan)
    asyncio.run(runner.run(lambda: None))
    assert [each.outcome for each in runner.measurements.values()] == outcomes
    seen = json.loads(Path("python.seen").read_text())
    assert not psutil.pid_exists(seen["pid"]) and "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE" not in seen


def test_ctrl_c_reports_what_was_measured_and_leaves_nothing():
    arguments = ["bench", "--device", "cpu", "--python", python_that(H100 | {"memory": "hangs"})]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen([*GPUTOP, *arguments], stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while not Path("python.hangs").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "stopped early" in process.communicate(timeout=60)[0] and process.returncode == 130
    assert not psutil.pid_exists(json.loads(Path("python.seen").read_text())["pid"]) and not runs_folder().exists()


def test_the_cpu_is_really_measured(capsys):
    pytest.importorskip("torch")
    Path("torch.py").write_text("raise SystemExit('the working folder was searched')")
    assert main(["bench", "--device", "cpu", "--tests", "matmul-fp32,matmul-fp8", "--duration", "0.2", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["verdict"] == "unjudged" and found["setup"]["torch"] and found["load"] is None
    assert [each["outcome"] for each in found["tests"].values()] == ["ok", "skipped"]
    assert 0 < found["tests"]["matmul-fp32"]["value"] < 50


def test_the_next_run_is_compared_with_the_last_and_says_what_changed(bench):
    assert "Since" not in bench(H100)[1]
    bench(H100 | {"memory": 1}, "--no-save")
    status, text = bench(H100 | {"torch": "2.14.0", "memory": 1475})
    assert (
        status == 0 and "50% slower" in text and "1 test slower" in text and "torch 2.13.0+simulated → 2.14.0" in text
    )
    runs = bench(H100, "--history", "--json")[1]["runs"]
    assert [each["tests"]["memory"]["value"] for each in runs] == [2950, 1475]
    assert "1,475 GB/s" in bench(H100, "--history")[1]


def test_a_run_saved_by_version_0_1_0_is_listed_and_compared_with(bench, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "example")
    runs_folder("cpu-example").mkdir(parents=True)
    shutil.copy(Path(__file__).parent / "data/saved_by_0.1.0.json", runs_folder("cpu-example"))
    history = bench(H100, "--history", "--json")[1]
    (saved,) = history["runs"]
    assert not history["notes"] and (saved["verdict"], saved["device"]["name"]) == ("unjudged", "Example CPU")
    assert {test: figure["value"] for test, figure in saved["tests"].items()} == {
        "matmul-fp32": 0.043164,
        "matmul-fp16": 0.0091243,
        "matmul-bf16": 0.0088978,
        "memory": 10.364,
    }
    result = bench({"memory": 20.728, "size": "256 MiB"}, "--tests", "memory", "--json")[1]
    assert result["compared_with"]["time"] == "2027-01-01T01:34:04+00:00"
    assert result["tests"]["memory"]["change"].items() >= {"before": 10.364, "speed_pct": 100, "real": True}.items()


def test_damaged_and_newer_files_are_left_as_they_are(bench):
    path = Path(bench(H100, "--json")[1]["saved_to"])
    good = path.read_text()
    texts = [good[:200], "[]", good.replace("bench/1", "bench/2"), good.replace("2950.0", "0")]
    others = {path.with_name(f"{number}.json"): text for number, text in enumerate(texts)}
    for other, text in others.items():
        other.write_text(text)
    found = bench(H100, "--json")[1]
    assert [note.partition(",")[0] for note in found["notes"]] == [
        "1 saved run from a newer gputop",
        "3 saved runs damaged or unreadable",
    ]
    assert found["compared_with"]["changed"] == {} and path.read_text() == good
    assert {other: other.read_text() for other in others} == others


def test_a_home_that_cannot_be_written_only_gives_a_note(bench, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("file").absolute()))
    status, found = bench(H100, "--json")
    assert (status, found["saved_to"]) == (0, None) and "This run is not saved" in found["notes"][0]


def test_a_wrong_result_is_a_fault_anywhere(bench):
    status, text = bench(H100 | {"matmul-fp16": "wrong"})
    assert status == 1 and "Faulty Matmul fp16 gave a wrong result" in text


@pytest.mark.parametrize(
    ("does", "arguments", "words"),
    [
        ({"refuses": "torch-without-cuda"}, [], "is not built for CUDA"),
        ({"refuses": "torch-too-old"}, [], "has no kernels for this card"),
        ({"memory": "failed"}, ["--tests", "memory"], "Nothing was measured. Memory copy: simulated."),
        ({}, ["--python", "nowhere"], "Cannot run nowhere"),
        ({}, ["--python", "false"], "could not start torch"),
        ({}, ["--tests", "memroy"], "is none of matmul, memory"),
        ({}, ["--device", "1"], "-o takes nvidia-smi's index"),
        ({}, ["-o", "0"], "not both"),
    ],
)
def test_each_problem_gives_one_message(bench, does, arguments, words):
    status, found = bench(does, "--json", *arguments)
    assert status == 2 and words in found["error"]["message"]


def test_missing_torch_gives_one_message(capsys):
    Path("bare").write_text(f"#!/bin/sh\nexec '{sys.executable}' -S \"$@\"\n")
    Path("bare").chmod(0o755)
    assert main(["bench", "--device", "cpu", "--python", "./bare"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "`pip install torch`" in line


SLICES = tuple(MigInstance(n, uuid=f"MIG-{n}{n}", memory_used_bytes=0, memory_total_bytes=10 * GIB) for n in (5, 6))
ALIKE = (
    *(Gpu(Device(n, f"GPU-{n}{n}", "A100", memory_total_bytes=80 * GIB), Reading()) for n in range(2)),
    Gpu(Device(2, "GPU-22", "A100"), Reading(), Health(mig_mode=True), mig=SLICES),
)
MIXED = (ALIKE[0], Gpu(Device(1, "GPU-11", "T4")))


@pytest.mark.parametrize(
    ("gpus", "visible", "device", "index", "expected"),
    [
        (ALIKE, None, "cuda", None, "GPU-00"),
        (ALIKE, "1,0", "cuda", None, "GPU-11"),
        (ALIKE, "GPU-1,0", "cuda:1", None, "GPU-00"),
        (ALIKE, "1,0", "cuda", 0, "GPU-00"),
        (ALIKE, None, "cuda:2", None, "MIG-55"),
        (ALIKE, "MIG-66", "cuda", None, "MIG-66"),
        (ALIKE, "MIG-66", "cuda", 2, "MIG-66"),
        (ALIKE, None, "MIG-66", None, "MIG-66"),
        (MIXED, None, "cuda", None, "GPU-00"),
        (MIXED, "0", "cuda", 1, "GPU-11"),
        (MIXED, None, "cuda:1", None, "order of its own"),
        (ALIKE, "", "cuda", None, "CUDA sees 0 GPUs"),
        (ALIKE, "1", "cuda", 0, "not in CUDA_VISIBLE_DEVICES"),
        (ALIKE, None, "cuda", 3, "no GPU 3"),
        (ALIKE, None, "GPU-9", None, "no GPU with the id"),
    ],
)
def test_the_card_is_the_one_that_torch_would_mean(gpus, visible, device, index, expected, monkeypatch):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    try:
        assert choose_target(Sample(0, Host(), gpus), device, index).uuid == expected
    except GputopError as error:
        assert " " in expected and expected in str(error)


@pytest.mark.parametrize(
    ("device", "reading", "placed", "busy"),
    [
        ("GPU-00", Reading(0, memory_used_bytes=40 * GIB), None, True),  # as in a container, which lists no process
        ("GPU-00", Reading(90, memory_used_bytes=GIB), None, True),
        ("GPU-00", Reading(100, memory_used_bytes=0), None, False),
        ("GPU-00", Reading(5, memory_used_bytes=GIB), Placement(7, 0, kind="graphics"), False),
        ("GPU-00", Reading(), Placement(7, 1), False),
        ("MIG-55", Reading(), Placement(7, 2, gpu_instance=6), False),
        ("MIG-66", Reading(), Placement(7, 2, gpu_instance=6), True),
    ],
)
def test_a_desktop_or_a_neighbour_does_not_make_a_card_busy(device, reading, placed, busy):
    sample = Sample(0, Host(), (ALIKE[0]._replace(reading=reading), *ALIKE[1:]), placements=(placed,) * bool(placed))
    assert bool(choose_target(sample, device, None).why_busy(sample)) is busy


def test_a_card_that_needs_a_reset_is_faulty_and_gets_no_load():
    under = rig("gpus = { h100-sxm = 1 }\nmetrics = [{ recovery_action = 1 }]\n")
    done = run("bench", "--python", python_that(H100), under=under)
    assert done.returncode == 1 and "Faulty  GPU 0 needs a reset" in done.stdout and not Path("python.seen").exists()


def test_an_fp8_product_is_checked_where_torch_returns_it_in_a_pair(monkeypatch):
    torch = pytest.importorskip("torch")
    from gputop.pytorch.bench.timing import Device as TorchDevice
    from gputop.pytorch.bench.workloads import Product

    def as_in_torch_2_4(a, b, scale_a, scale_b, out_dtype):
        return (a.float() @ b.float()).to(out_dtype), torch.zeros(())

    monkeypatch.setattr(torch, "_scaled_mm", as_in_torch_2_4)
    product = Product(TorchDevice("cpu"), "fp8", 64)
    product()
    product.check()
    assert product.result.shape == (64, 64)
