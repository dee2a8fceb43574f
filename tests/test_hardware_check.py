"""The check needs a GPU, but its judgement can be tested without one."""

import pytest

from scripts.hardware_check import FIELDS, agrees, diagnosed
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
