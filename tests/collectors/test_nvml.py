"""Through the real pynvml and the stand-in driver. Expected values are the scenarios'."""

import pytest
from pytest import approx

from tests.support import GIB, MIB, SCENARIOS, report, rig

# GPUs, and for GPU 0 at 30 s: catalog id, utilization, MiB in use, watts; then the processes listed in all.
EXPECTED = {
    "a100-mig": (2, "a100-sxm4-80gb", None, 74 + 31200 + 6100, approx(215, abs=15), 2),
    "a100-no-workers": (1, "a100-sxm4-80gb", approx(49, abs=49), 27400, approx(202.5, abs=126), 1),
    "a100-power-limit": (1, "a100-sxm4-80gb", approx(99, abs=1), 66200, approx(198, abs=4), 1),
    "a100-small-batch": (1, "a100-sxm4-80gb", approx(42, abs=3), 2330, approx(112, abs=5), 1),
    "a100-starved": (1, "a100-sxm4-80gb", approx(49, abs=49), 27400, approx(207.5, abs=131), 1),
    "checkpoint-heavy": (4, "h100-sxm5-80gb", approx(98, abs=2), 71680, approx(625, abs=4), 4),
    "crowded": (8, "h100-sxm5-80gb", approx(78, abs=15), 24 * 1800 + 32360, approx(390, abs=50), 200),
    "driver-hang": (4, "h100-sxm5-80gb", approx(98, abs=2), 71680, approx(625, abs=25), 3),
    "gpu-lost": (4, "h100-sxm5-80gb", 100, 71680, approx(135, abs=3), 3),
    "h100-fp32-oversized": (1, "h100-sxm5-80gb", 100, 9216, approx(430, abs=15), 1),
    "h100-small-bf16": (1, "h100-sxm5-80gb", approx(62, abs=3), 6100, approx(175, abs=8), 1),
    "h100x8-container": (8, "h100-sxm5-80gb", 0, 0, approx(71, abs=1), 5),
    "h100x8-idle": (8, "h100-sxm5-80gb", 0, 0, approx(71, abs=1), 0),
    "h100x8-straggler": (8, "h100-sxm5-80gb", approx(99, abs=1), 71680, approx(470, abs=25), 8),
    "h100x8-training": (8, "h100-sxm5-80gb", approx(98, abs=2), 71680, approx(625, abs=25), 8),
    "idle-holder": (1, "a100-sxm4-80gb", 0, 30720, approx(74, abs=1), 1),
    "link-degraded": (2, "h100-sxm5-80gb", approx(98, abs=2), 71680, approx(625, abs=25), 2),
    "nccl-hang": (4, "h100-sxm5-80gb", 100, 71680, approx(150, abs=2), 4),
    "rtx4090-hot": (1, "rtx-4090", approx(98, abs=2), 20400, approx(255, abs=15), 1),
    "rtx4090-leak": (1, "rtx-4090", approx(93, abs=4), approx(310 + 12288 + 40 * 40, abs=400), approx(385, abs=20), 2),
    "server-bursty": (2, "a100-sxm4-80gb", approx(88, abs=6), 71800, approx(275, abs=20), 2),
    "server-idle": (1, "h100-sxm5-80gb", 0, 73900, approx(121, abs=1), 1),
    "server-saturated": (1, "h100-sxm5-80gb", approx(99, abs=1), 78600, approx(560, abs=40), 1),
    "t4-container": (1, "t4", approx(64, abs=12), 9300 + 1250, approx(66, abs=4), 3),
    "t4-saturated": (1, "t4", approx(99, abs=1), 13300, approx(68, abs=2), 1),
}


def faulty(*faults, metrics=""):
    return rig(f'base = "h100-fp32-oversized"\nfault = [{", ".join(faults)}]\n[[metrics]]\n{metrics}')


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "driver-mismatch"])
def test_an_instant_report_has_the_scenarios_values(scenario):
    found = report(under=rig(scenario, at=30))
    gpu, now = found["gpus"][0], found["gpus"][0]["now"]
    values = gpu["catalog_id"], now["util_pct"], now["memory_used_bytes"] / MIB, now["power_w"]
    assert (len(found["gpus"]), *values, len(found["processes"])) == EXPECTED[scenario]
    assert (now["tensor_pct"], gpu["summary"]["energy_j"], gpu["phase"]) == (None, None, "unknown")


def test_watching_adds_counters_links_energy_and_the_host():
    found = report("--duration", 4, under=rig("h100x8-straggler", at=20))
    gpu, now = found["gpus"][5], found["gpus"][5]["now"]
    assert (now["throttle"], now["sm_clock_mhz"]) == (["sw_thermal"], approx(1200, abs=45))
    assert (now["tensor_pct"], now["sm_active_pct"]) == (approx(48, abs=2), approx(90, abs=2))
    assert (now["nvlinks"], now["nvlink_tx_mibs"], now["pcie_rx_mibs"]) == (
        18,
        approx(24500, abs=2100),
        approx(420, abs=121),
    )
    assert (now["memory_total_bytes"], now["power_limit_w"], now["ecc_uncorrected"]) == (81559 * MIB, 700, 0)
    assert gpu["summary"]["energy_j"] == approx(410 * found["duration_s"], rel=0.3)
    assert (gpu["peaks"]["bf16_tflops"], gpu["usd_per_hour"]) == (989, 4.89)
    assert now["util_samples_pct"] and found["hosts"][0]["now"]["cpu_pct"] is not None


def test_without_counters_link_traffic_comes_from_the_older_calls():
    scenario = 'base = "a100-small-batch"\n[[metrics]]\nnvlink_tx = 5000\n'
    now = report("--duration", 2, under=rig(scenario))["gpus"][0]["now"]
    assert (now["tensor_pct"], now["nvlink_tx_mibs"], now["pcie_rx_mibs"]) == (
        None,
        approx(5000, rel=0.3),
        approx(90, abs=16),
    )


def test_mig_instances_have_their_own_memory_and_processes():
    found = report(under=rig("a100-mig"))
    assert [(mig["profile"], mig["memory_used_bytes"] / MIB) for mig in found["gpus"][0]["mig"]] == [
        ("3g.40gb", 31237),
        ("2g.20gb", 6125),
        ("1g.10gb", 12),
    ]
    assert [process["gpu_instance"] for process in found["processes"]] == [2, 3]


def test_a_gpu_that_falls_off_the_bus_is_lost_with_its_xid_and_no_stale_figures():
    found = report("--duration", 12, under=rig("gpu-lost", at=11))
    assert [gpu["status"] for gpu in found["gpus"]] == ["ok", "ok", "lost", "ok"]
    assert [(event["gpu"], event["code"]) for event in found["events"]] == [(2, 79)]
    lost = found["gpus"][2]
    assert lost["uuid"] and lost["now"]["util_pct"] is None and lost["summary"]["samples"] > 0


def test_a_wedged_gpu_is_stale_while_the_others_go_on_and_gputop_still_exits():
    scenario = 'base = "h100x8-training"\ngpus = { h100-sxm = 2 }\nfault = [{ gpus = [1], hang = 9999 }]\n'
    healthy, wedged = report("--duration", 4, under=rig(scenario, at=20))["gpus"]
    assert (healthy["status"], wedged["status"], wedged["summary"]["samples"]) == ("ok", "stale", 0)
    assert healthy["summary"]["samples"] > 1


def test_one_failing_field_is_unknown_and_the_rest_are_read():
    gpu = report(under=faulty('{ calls = ["nvmlDeviceGetPowerUsage"], error = "UNKNOWN" }'))["gpus"][0]
    assert (gpu["status"], gpu["now"]["power_w"], gpu["now"]["util_pct"]) == ("ok", None, 100)


def test_a_gpu_that_answers_only_unknown_is_lost():
    fault = '{ gpus = [0], calls = ["nvmlDeviceGet[!H]*"], error = "UNKNOWN" }'
    assert report(under=faulty(fault))["gpus"][0]["status"] == "lost"


def test_nonsense_is_unknown_not_clamped():
    now = report(under=faulty(metrics="temp_c = 4000000\nlimit_w = 0"))["gpus"][0]["now"]
    assert (now["temperature_c"], now["power_limit_w"]) == (None, None)


def test_a_gpu_outside_the_catalog_with_no_memory_total_is_still_monitored():
    gpu = report(under=faulty(metrics="pci_id = 0x1234\ntotal_mib = false"))["gpus"][0]
    assert (gpu["catalog_id"], gpu["peaks"], gpu["usd_per_hour"], gpu["now"]["memory_used_bytes"]) == (None,) * 4
    assert gpu["now"]["util_pct"] == 100


def test_an_old_driver_lists_processes_and_leaves_their_unknown_memory_null():
    found = report(under=rig("t4-container"))["processes"]
    assert [p["gpu_memory_bytes"] for p in found if p["command"] is None] == [approx(9.08 * GIB, rel=0.01), None]
