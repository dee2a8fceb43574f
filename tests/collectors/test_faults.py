"""Drivers that fail and machines that lack something: no traceback, no wait, and no value that was not read."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import MIB, report, rig, run

LOST, RESET_REQUIRED = 15, 16
FLAT = """gpus = { h100-sxm = 1 }
process = [{ command = "python x.py", gpu = 0, memory_mib = 900 }]
metrics = [{ util = 80, power_w = 300, sm_active = 70, occupancy = 70, tensor = 70, dram = 70, fp64 = 70, fp32 = 70, fp16 = 70 }]
"""  # noqa: E501
FLAT_MIG = 'base = "a100-mig"\nmetrics = [{ power_w = 200, temp_c = 50 }]\n'
ESSENTIAL = ("nvmlInitWithFlags", "nvmlDeviceGetCount_v2", "nvmlErrorString")
WITHOUT_A_GPU = ("nvmlSystemGetDriverVersion", "nvmlSystemGetCudaDriverVersion_v2", "nvmlErrorString")


def python(scenario, script, at=0):
    return subprocess.check_output([*rig(scenario, at), sys.executable, "-c", script], text=True, timeout=120).split()


@pytest.mark.parametrize(
    "scenario, names, least", [(FLAT, "", 45), (FLAT_MIG, "Mig|Instance|Attrib|Running|Memory", 9)]
)
def test_any_one_function_may_fail_in_any_way_or_be_missing_or_give_all_ones(scenario, names, least):
    command = [*rig(scenario), sys.executable, Path(__file__).with_name("sweep.py"), names]
    sweep = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=170).stdout)
    assert len({case["function"] for case in sweep["cases"]}) >= least
    for case in sweep["cases"]:
        function, changed = case["function"], case["changed"]
        if "refused" in changed:
            assert function in ESSENTIAL, case
        elif case["how"] == RESET_REQUIRED and function not in WITHOUT_A_GPU:
            assert (changed["status"], changed["recovery_action"]) == ("lost", "reset"), case
        elif changed.get("status") == "lost":
            assert case["how"] == LOST or "HandleByIndex" in function, case
        elif function == "nvmlDeviceGetMemoryInfo_v2" and changed.get("memory_used_bytes"):
            reserve_mib = (changed["memory_used_bytes"] - sweep["sound"]["memory_used_bytes"]) / MIB
            assert reserve_mib in (480, 768), case  # which the older function counts as used
        else:  # the counters are known only if the driver's clock ticked between the two polls
            assert all(name.endswith("_pct") and value == 70 for name, value in changed.items()), case
            assert "power_w" not in case["unknown"] or function in ("nvmlDeviceGetPowerUsage", "nvmlErrorString"), case


def test_a_gpu_that_is_unreadable_from_the_start_is_lost_beside_the_others():
    found = report(under=rig("faults/unreadable", at=20))
    assert [(gpu["status"], gpu["now"]["memory_used_bytes"]) for gpu in found["gpus"]] == [
        ("ok", 71680 * MIB),
        ("lost", None),
        ("ok", 71680 * MIB),
    ]
    assert ("gpu-fault", [1]) in [(advice["rule"], advice["gpus"]) for advice in found["advice"]]


def test_a_slow_driver_is_waited_for_at_first_and_a_wedged_one_is_not():
    slow = 'base = "h100-fp32-oversized"\nfault = [{ gpus = [0], latency_ms = 30 }]\n'
    assert report(under=rig(slow))["gpus"][0]["status"] == "ok"
    assert [gpu["status"] for gpu in report(under=rig("faults/wedged"))["gpus"]] == ["ok", "stale", *["ok"] * 6]


def test_after_the_driver_is_reloaded_the_same_gpus_are_read_again():
    script = """
import contextlib, time, gputop
from gputop.collectors.gpus import poller
poller.RESTART_EVERY_S, seen, first = 0.2, [], None
while not (first and all(gpu.reading for gpu in first.gpus)):
    with contextlib.suppress(gputop.SourceError):
        first = gputop.read()
while seen[-2:] != ["lost", "ok"]:
    time.sleep(0.05)
    now = gputop.read()
    if len(statuses := {gpu.status for gpu in now.gpus}) == 1 and seen[-1:] != list(statuses):
        seen += statuses
assert [gpu.device for gpu in now.gpus] == [gpu.device for gpu in first.gpus]
print(now.gpus[1].reading.memory_used_bytes >> 20, len(now.placements))
"""
    assert python("faults/reload", script, at=17) == ["71680", "2"]


def test_a_listing_that_fails_does_not_end_the_job():
    script = """
import gputop, pynvml as nv
def fail(handle):
    raise nv.NVMLError(nv.NVML_ERROR_UNKNOWN)
(before,) = gputop.read().placements
nv.nvmlDeviceGetComputeRunningProcesses_v3 = nv.nvmlDeviceGetComputeRunningProcesses_v2 = fail
(after,) = gputop.read().placements
print(before.memory_bytes >> 20, after.memory_bytes, after.pid == before.pid)
"""
    assert python("h100-fp32-oversized", script) == ["9216", "None", "True"]


@pytest.mark.parametrize(
    "scenario, unknown",
    [
        ("nonsense", "temperature_c sm_clock_mhz throttle pcie_replays memory_used_bytes power_limit_w"),
        ("unified", "memory_used_bytes memory_total_bytes power_limit_w"),
        ("vgpu", "power_w power_limit_w temperature_c throttle pcie_gen"),
    ],
)
def test_what_is_nonsense_or_absent_is_unknown_and_the_rest_is_shown(scenario, unknown):
    found = report("--export", "s.gz", under=rig(f"faults/{scenario}"))
    (gpu,), (process,) = found["gpus"], found["processes"]
    assert [name for name in unknown.split() if gpu["now"][name] is not None] == []
    assert gpu["status"] == "ok" and gpu["now"]["util_pct"] >= 90 and process["gpu_memory_bytes"] > 0
    assert (gpu["catalog_id"] == "t4", gpu["name"] is None) == (False, scenario == "nonsense")
    assert "train.py" in run("replay", "s.gz").stdout


def test_with_no_visible_gpu_it_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = report("-ov", under=rig("t4-saturated"))
    assert found["gpus"] == [] and "CUDA_VISIBLE_DEVICES names none" in found["notes"][0]


def test_a_clock_that_is_set_back_changes_no_age_and_stops_no_reading():
    script = """
import subprocess, time, gputop
from gputop.collectors.host import procfs
from gputop.collectors.jobs import control
real, first = time.time, gputop.read()
time.time = lambda: real() - 3600
second = gputop.read()
with subprocess.Popen(["sleep", "60"]) as child:
    age_s = second.time_s - procfs.read_stat(child.pid).started_s
    child.kill()
control.read_environment(second.processes[0])
print(0 <= second.time_s - first.time_s < 60, abs(age_s) < 60, first.processes == second.processes)
"""
    assert python("t4-saturated", script) == ["True"] * 3


def forbidding(gpus):
    fault = f'{{ gpus = {gpus}, calls = ["nvmlDeviceGetHandleByIndex*"], error = "NO_PERMISSION" }}'
    return rig(f"gpus = {{ h100-sxm = 2 }}\nmetrics = [{{ util = 0 }}]\nfault = [{fault}]\n")


def test_a_gpu_that_may_not_be_opened_is_left_out_and_is_no_fault():
    found = report(under=forbidding([0]))
    assert [(gpu["index"], gpu["status"]) for gpu in found["gpus"]] == [(1, "ok")]
    assert "gpu-fault" not in [advice["rule"] for advice in found["advice"]]
    assert run("pick", under=forbidding([0])).stdout.strip() == found["gpus"][0]["uuid"]
    assert "no permission to open it" in run("doctor", "--python", "true", under=forbidding([0])).stdout
    refused = run("--json", under=forbidding([0, 1]))
    assert (refused.returncode, json.loads(refused.stdout)["error"]["code"]) == (3, "no-permission")


def test_a_gpu_that_needs_a_reset_is_a_critical_fault_at_once_and_keeps_its_job():
    found = report("-p", "{pid:train}", under=rig("faults/needs-reset"))
    fault = found["advice"][0]
    assert (fault["rule"], fault["severity"], fault["title"]) == ("gpu-fault", "critical", "GPU 1 needs a reset")
    assert [(gpu["index"], gpu["status"]) for gpu in found["gpus"]] == [(1, "lost")]
    assert found["gpus"][0]["now"]["recovery_action"] == "reset"
    query = run("--query-gpu=pstate", "--format=csv,noheader", under=rig("faults/needs-reset"))
    assert query.stdout.splitlines() == ["P0", "[GPU requires reset]", "P0"]


def test_the_drivers_recovery_action_shows_on_the_gpus_row_and_fails_doctor():
    under = rig("gpus = { h100-sxm = 2 }\nmetrics = [{ gpus = [1], recovery_action = 2 }]\n")
    rows = [line for line in run("-1", under=under).stdout.splitlines() if line.startswith(("  0 ", "✖ 1 "))]
    assert ["needs reboot" in row for row in rows] == [False, True]
    assert failed_checks(under) == (1, ["GPU 1"])


def test_a_reset_error_from_a_rare_call_holds_until_that_call_works_again():
    script = """
import gputop, pynvml as nv
def fail(handle):
    raise nv.NVMLError(nv.NVML_ERROR_RESET_REQUIRED)
def state():
    (gpu,) = gputop.read().gpus[1:2]
    return f"{gpu.status}:{gpu.health.recovery_action}"
works = nv.nvmlDeviceGetMinorNumber
nv.nvmlDeviceGetMinorNumber = lambda handle: fail(handle) if works(handle) == 1 else 0
print(state(), state())
nv.nvmlDeviceGetMinorNumber = works
print(state())
"""
    assert python("gpus = { h100-sxm = 2 }\n", script) == ["lost:reset", "lost:reset", "ok:None"]


def doctor(under):
    """Return the exit status and the checks, for a Python that has no torch."""
    Path("python").write_text("#!/bin/sh\necho null\n")
    Path("python").chmod(0o755)
    done = run("doctor", "--json", "--python", "./python", under=under)
    return done.returncode, json.loads(done.stdout)["checks"]


def failed_checks(under):
    status, checks = doctor(under)
    return status, [check["topic"] for check in checks if check["status"] == "error"]


def test_doctor_fails_for_a_lost_gpu_and_for_memory_errors():
    assert failed_checks(rig("gpu-lost", at=40)) == (1, ["GPU 2"])
    assert failed_checks(rig("gpus = { h100-sxm = 2 }\nmetrics = [{ gpus = [0], remap_failed = 1 }]\n")) == (
        1,
        ["GPU 0"],
    )


def test_doctor_does_not_vouch_for_processes_that_it_could_not_list():
    denied = 'gpus = { t4 = 1 }\nfault = [{ calls = ["*RunningProcesses*"], error = "NO_PERMISSION" }]\n'
    status, checks = doctor(rig(denied))
    assert status == 0 and [check["status"] for check in checks if check["topic"] == "processes"] == ["warning"]


def test_only_memory_that_is_not_supported_is_taken_for_the_hosts():
    (shared,) = report(under=rig("faults/unified"))["gpus"]
    assert (shared["unified_memory"], shared["c2c"]) == (True, True)
    denied = 'gpus = { t4 = 1 }\nfault = [{ calls = ["*MemoryInfo*"], error = "NO_PERMISSION" }]\n'
    assert report(under=rig(denied))["gpus"][0]["unified_memory"] is None
