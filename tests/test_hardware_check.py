"""The check needs a GPU, but its judgement, its budget and its clean-up can be tested without one."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gputop.render.json_report.host import report as report_of
from gputop.samples import Probe, ProbeCounts, ProbeFacts
from scripts.check_part import run_steps
from scripts.check_report import FINISHED, PartReport, Result, read_reports, write_reports
from scripts.hardware_check import deadlines_s, exit_status, run_part
from scripts.jobs_check import WATCH_S, diagnosed
from scripts.probe_check import compare_probe, compare_run
from scripts.rental_check import judge_bench, judge_fit
from scripts.simulate import H100, Work, level, simulate
from scripts.smi_check import FIELDS, agrees
from tests.support import MIB, ROOT, fold, report, rig

# Stands in for a job that never ends, and has a worker in a session of its own. It leaves both pids in a file.
ENDLESS_JOB = """
import os, subprocess, time
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
with open(os.environ["PIDS"] + ".draft", "w") as file:
    file.write(f"{os.getpid()} {worker.pid}")
os.rename(file.name, os.environ["PIDS"])
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("ours", "before", "after", "expected"),
    [
        (50, "40", "49", True),
        (60, "40", "49", False),
        (None, "[N/A]", "[N/A]", True),
        (0, "[N/A]", "[N/A]", False),
        (None, "3", "3", False),
        (8, "P8", "P8", True),
        (False, "Disabled", "Disabled", True),
        ("Tesla T4", "NVIDIA L4", "NVIDIA L4", False),
    ],
)
def test_a_field_agrees_only_if_it_lies_between_two_readings(ours, before, after, expected):
    assert agrees(ours, before, after, 1, 2) is expected


def test_each_known_job_passes_only_under_its_own_diagnosis():
    reports = {kind: report("--demo", kind, "--duration", 70) for kind in ("starved", "fp32", "leak")}
    for kind in ("healthy", *reports):
        assert [name for name, found in reports.items() if diagnosed(kind, found)] == [kind] * (kind != "healthy")
    gpu = reports["fp32"]["gpus"][0]
    assert set(FIELDS) <= {*gpu, *gpu["now"]}


@pytest.mark.parametrize(
    ("facts", "counts", "failed"),
    [
        ({}, {}, []),
        ({"gpu_uuid": None}, {}, ["gpu_uuid"]),
        ({"precision": "fp32"}, {}, ["precision"]),
        ({}, {"allocated_peak_bytes": 511}, ["allocated_peak_bytes"]),
        ({}, {"timed_s": 2.1}, ["step time"]),
        ({}, {"timed_s": None, "timed_steps": 0}, ["step time"]),
    ],
)
def test_the_probe_passes_only_where_it_says_what_the_job_does(facts, counts, failed):
    truth = {"facts": {"precision": "tf32", "allocated_peak_bytes": 512}, "step_s": 0.2, "started_cuda": False}
    truth["gpu_waits"] = 0
    probe = Probe(
        ProbeFacts(1, precision="tf32", gpu_uuid="GPU-1")._replace(**facts),
        ProbeCounts(12, 10, 2.05, allocated_peak_bytes=512)._replace(**counts),
    )
    results = compare_probe("job", truth, probe, "GPU-1")
    assert [result.check for result in results if not result.passed] == [f"job: {name}" for name in failed]


@pytest.mark.parametrize(
    ("test", "others", "failed"),
    [
        ({}, {}, 0),
        ({"outcome": "skipped", "detail": "needs compute capability 8.9"}, {}, 0),
        ({"outcome": "failed", "detail": "out of memory"}, {}, 1),
        ({"value": 90_000}, {}, 1),
        ({}, {"verdict": "slow"}, 1),
        ({}, {"load": {"util_pct": 0}}, 1),
        ({}, {"verdict": "unjudged"}, 1),
        ({"floor": None}, {"verdict": "unjudged"}, 0),
    ],
)
def test_bench_passes_only_if_every_test_ran_on_that_gpu_at_a_possible_speed(test, others, failed):
    test = {"outcome": "ok", "detail": None, "value": 700, "unit": "tflops", "noise_pct": 1, "peak": 989} | test
    test.setdefault("floor", 500)
    found = {"verdict": "healthy", "reasons": [], "tests": {"matmul-fp8": test}, "load": {"util_pct": 99}} | others
    found["device"] = {"kind": "cuda"}
    assert [result.passed for result in judge_bench(found)].count(False) == failed


@pytest.mark.parametrize(("traced", "passed"), [(950, True), (850, False), (1150, False)])
def test_fit_passes_only_near_what_torch_allocated(traced, passed):
    assert judge_fit("fit", {"peak_bytes": {"value": traced}}, 1000).passed is passed


def test_a_leak_like_the_known_jobs_is_diagnosed_in_the_time_that_it_is_watched():
    leak = Work("python -m scripts.known_jobs leak", level(98), lambda t: 23_000 + 250 * t)
    assert diagnosed("leak", report_of(fold(simulate(H100, 1, [leak], WATCH_S["leak"])), []))


@pytest.mark.parametrize(
    ("probe", "truth", "advice", "failed"),
    [
        ({}, {}, [], []),
        ({"step_s": 0.002}, {}, [], ["step time"]),  # the host's pace, and not the GPU's
        ({"data_wait_pct": 9}, {}, [], ["data wait"]),
        ({}, {"gpu_waits": 3}, [], ["no step waits for the GPU"]),
        ({}, {"lead_s": 0.001}, [], ["the host did run ahead"]),
        ({}, {}, ["input-starved"], ["a GPU with work queued is not called starved"]),
    ],
)
def test_a_job_whose_host_runs_ahead_is_held_against_its_cuda_events(probe, truth, advice, failed):
    truth = {"facts": {"workers": 2}, "step_s": 0.01, "data_wait_pct": 2, "lead_s": 0.2, "gpu_waits": 0} | truth
    job = {"gpu_uuids": ["GPU-1"], "probe": {"workers": 2, "step_s": 0.0099, "data_wait_pct": 2.5} | probe}
    found = {"jobs": [job], "advice": [{"rule": rule, "severity": "warning", "title": ""} for rule in advice]}
    results = compare_run("job", truth, found, "GPU-1")
    assert [result.check for result in results if not result.passed] == [f"job: {name}" for name in failed]


def test_every_nvml_call_is_saved_with_its_raw_answer_and_its_latency():
    scenario = 'gpus = { t4 = 1 }\nmetrics = [{ power_w = 61 }]\nfault = [{ calls = "*FanSpeed", error = "UNKNOWN" }]\n'
    command = [*rig(scenario), "env", "-C", ROOT, sys.executable, "-m", "scripts.nvml_calls"]
    subprocess.run([*command, Path("calls").absolute(), "at rest", "1"], check=True, stdout=subprocess.DEVNULL)
    lines = [json.loads(line) for line in Path("calls").read_text().splitlines()]
    by_gputop = {line["function"]: line for line in lines if line["caller"] == "gputop"}
    power, memory = by_gputop["nvmlDeviceGetPowerUsage"], by_gputop["nvmlDeviceGetMemoryInfo_v2"]
    assert (power["phase"], power["return_code"], power["value"][1]) == ("at rest", 0, 61_000) and power["latency_us"]
    assert (memory["arguments"][1]["total"], memory["value"][1]["total"]) == (0, 15360 * MIB)
    assert by_gputop["nvmlDeviceGetFanSpeed"]["return_code"] == 999
    assert "nvmlDeviceGetPersistenceMode" in {line["function"] for line in lines} - by_gputop.keys()


@pytest.mark.parametrize("half", [["jobs", "bench"], ["fit", "probe"]])
def test_each_half_has_a_budget_under_five_minutes_with_its_installation(half):
    for installing_s in 5, 60:
        ends_s = deadlines_s(["machine", *half], installing_s)
        assert 0 < ends_s[0] < ends_s[1] < ends_s[2] < 290 - installing_s


def test_a_step_that_raises_fails_alone():
    def broken(target):
        yield Result("first", True, "")
        raise KeyError("a field")

    results = list(run_steps([("broken", broken), ("next", lambda target: [Result("next", True, "")])], None))
    assert [result[:2] for result in results] == [("first", True), ("broken", False), ("next", True)]
    assert "KeyError: 'a field'" in results[1].detail


def test_the_second_half_adds_to_the_report_of_the_first():
    first = {"jobs": PartReport(FINISHED, "today", 3, [Result("a check", True, "fine", {"n": 1})])}
    write_reports(Path(), first)
    assert read_reports(Path()) == first and "| ok | fine |" in Path("report.md").read_text()


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def endless_jobs_are_gone():
    return not any(psutil.pid_exists(int(pid)) for pid in Path("pids").read_text().split())


def test_a_part_that_runs_out_of_time_keeps_its_results_and_leaves_no_job(monkeypatch):
    monkeypatch.setenv("PIDS", "pids")
    part = """import sys; print('["done", true, ""]', file=open(sys.argv[1], "a"), flush=True)""" + ENDLESS_JOB

    def hold_until_the_job_runs():
        wait_until(Path("pids").exists)
        return False

    *_, last = run_part([sys.executable, "-c", part], 0, hold_until_the_job_runs)
    assert (last.status, last.results) == ("ran out of time", [Result("done", True, "")])
    assert endless_jobs_are_gone() and exit_status([last], 1) == 3


@pytest.mark.parametrize(("whom", "name"), [("make", "SIGHUP"), ("make", "SIGKILL"), ("script", "SIGKILL")])
def test_a_check_that_is_killed_leaves_no_job_and_keeps_its_report(whom, name):
    Path("torch.py").write_text(ENDLESS_JOB)  # which `gputop doctor` imports, in the first part
    Path("python").write_text(f"""#!/bin/sh\n[ "$2" = pip ] || exec '{sys.executable}' "$@"\n""")
    Path("python").chmod(0o755)
    here = Path.cwd()
    command = ["make", "-C", ROOT, "hardware-check", f"PYTHON={here}/python", f"REPORT={here}", "PARTS=--cpu fit"]
    environment = dict(os.environ, PYTHONPATH=str(here), PIDS=str(here / "pids"))
    with subprocess.Popen(
        command, env=environment, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as make:
        wait_until(lambda: Path("pids").exists() and Path("reports.json").exists())
        victim = psutil.Process(make.pid) if whom == "make" else psutil.Process(make.pid).children()[0]
        victim.send_signal(getattr(signal, name))
        wait_until(endless_jobs_are_gone)
    assert read_reports(here)["machine"].status != FINISHED
