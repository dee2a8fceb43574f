"""py-spy on real processes, and its output and refusals as a stand-in gives them."""

import json
import os
import subprocess
import sys

import pytest

from gputop.collectors.jobs.stacks import py_spy
from gputop.collectors.jobs.stacks.py_spy import Recording, RefusedError
from tests.support import ROOT, report, rig, run

needs_tracing = pytest.mark.skipif(py_spy.host_refusal() is not None, reason="this machine does not allow tracing")
JOB = f"""import sys, time
sys.path.append({str(ROOT / "tests/rig")!r})
from simulated_gpu import SimulatedGpu
def log_metrics():
    time.sleep(0.5)
gpu = SimulatedGpu("gpu.busy")
while True:
    gpu.launch(0.5)
    gpu.synchronize()
    log_metrics()
"""
SCENARIO = f"""gpus = {{ a100-sxm = 1 }}
metrics = [{{ util = 100, busy_file = "gpu.busy" }}]
process = [{{ name = "job", command = "{sys.executable} train.py", real = true, gpu = 0, memory_mib = 9000 }}]
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Return a function that replaces py-spy with a program that prints some text on standard error."""

    def printing(text):
        (tmp_path / "output").write_text(text)
        (tmp_path / "py-spy").write_text(f"#!/bin/sh\n/bin/cat {tmp_path}/output >&2")
        (tmp_path / "py-spy").chmod(0o755)
        monkeypatch.setattr(py_spy, "find_py_spy", lambda: str(tmp_path / "py-spy"))

    return printing


@needs_tracing
def test_a_real_job_on_a_simulated_gpu_has_its_line_named_live_and_in_its_snapshot(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    live = report("advise", "-p", "{pid:job}", "--duration", 18, "--export", "job.jsonl.gz", under=rig(SCENARIO))
    replayed = report("advise", "job.jsonl.gz")
    assert [item["suggest"] for item in live["advice"] if item["severity"] != "info"] == [
        {"file": "train.py", "line": 5}
    ]
    assert live["jobs"][0]["profile"] == replayed["jobs"][0]["profile"]
    assert "Where the main thread is while the GPU waits" in run("advise", "job.jsonl.gz").stdout
    assert run("report", "job.jsonl.gz", "--output", "job.md").returncode == 0
    assert "log_metrics" in (tmp_path / "job.md").read_text().replace("\\", "")
    assert run("export", "job.jsonl.gz", "--output", "shared.jsonl.gz", "--anonymize").returncode == 0
    shared = run("advise", "shared.jsonl.gz", "--json").stdout
    assert "host-bound" in shared and "train.py" not in shared and "log_metrics" not in shared


@needs_tracing
def test_a_program_that_is_not_python_is_unreadable():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat, pytest.raises(RefusedError) as refused:
        Recording(cat.pid, 10, 1).finish()
    assert refused.value.refusal == "unreadable"


def test_a_torn_stack_is_completed_and_one_with_other_memory_in_it_is_dropped(stand_in):
    stacks = ["a.py b.py", "a.py", "b.py c.py", "hunter2 b.py", "a.py b.py", ""]
    events = []
    for time_ms, (before, after) in enumerate(zip(["", *stacks], stacks)):
        changes = [("E", path) for path in before.split()] + [("B", path) for path in after.split()]
        for phase, path in changes if time_ms else [("B", "thread"), *changes]:
            events.append(
                {"tid": 1, "ph": phase, "ts": 1000 * time_ms, "name": "f", "args": {"filename": path, "line": 1}}
            )
    stand_in(json.dumps(events))
    spans = [
        (" ".join(frame.path for frame in stack), span_ms) for stack, span_ms in Recording(1, 10, 1).finish().spans
    ]
    assert spans == [("a.py b.py", 1), ("a.py", 1), ("a.py b.py c.py", 2), ("a.py b.py", 1)]


@pytest.mark.parametrize(
    ("own_uid", "job_uid", "ptrace_scope", "refusal"),
    [
        (5, 6, "0", "other-user"),
        (5, 5, "1", "yama"),
        (5, 5, "3", "yama-strict"),
        (0, 5, "1", "container"),
        (5, 5, "", "protected"),
    ],
)
def test_a_refusal_names_its_cause(stand_in, monkeypatch, own_uid, job_uid, ptrace_scope, refusal):
    stand_in("Permission Denied: Try running again with elevated permissions")
    files = {
        "/proc/sys/kernel/yama/ptrace_scope": ptrace_scope,
        "/proc/self/status": "CapEff:\t00000000a80425fb",  # Docker's default
        "/proc/7/status": f"Uid:\t{job_uid}",
    }
    recording = Recording(7, 10, 1)
    monkeypatch.setattr(py_spy, "read_whole", lambda path: files[path].encode())
    monkeypatch.setattr(py_spy, "CONTAINER_MARKERS", ())
    monkeypatch.setattr(os, "geteuid", lambda: own_uid)
    with pytest.raises(RefusedError) as refused:
        recording.finish()
    assert refused.value.refusal == refusal
