"""The check needs a GPU, but its judgement can be tested without one."""

import pytest

from gputop.samples import Probe, ProbeCounts, ProbeFacts
from scripts.hardware_check import FIELDS, agrees, diagnosed
from scripts.probe_check import compare_probe
from tests.support import report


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
    probe = Probe(
        ProbeFacts(1, precision="tf32", gpu_uuid="GPU-1")._replace(**facts),
        ProbeCounts(12, 10, 2.05, allocated_peak_bytes=512)._replace(**counts),
    )
    results = compare_probe("job", truth, probe, "GPU-1")
    assert [result.check for result in results if not result.passed] == [f"job: {name}" for name in failed]
