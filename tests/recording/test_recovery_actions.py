"""A log that says that a GPU needs a reset gives a critical fault, and DCGM's new names are read."""

from pathlib import Path

import pytest

from gputop.collectors.files import open_recording
from tests.support import acted_on, fold

XML = """<?xml version="1.0" ?>
<nvidia_smi_log><timestamp>Mon Jan  5 10:00:00 2026</timestamp>
<gpu><utilization><gpu_util>5 %</gpu_util></utilization><gpu_recovery_action>None</gpu_recovery_action></gpu>
<gpu><utilization><gpu_util>N/A</gpu_util></utilization>{}</gpu>
</nvidia_smi_log>
"""


def dcgm(*metrics):
    lines = (f'DCGM_FI_{name}{{gpu="{gpu}",UUID="GPU-{gpu}"}} {value}\n' for name, gpu, value in metrics)
    return 'DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-0"} 5\n' + "".join(lines)


def samples_of(text):
    Path("log").write_text(text)
    return list(open_recording(Path("log")).samples())


def fault_in(text):
    advice = acted_on(fold(samples_of(text))).get("gpu-fault")
    return advice and (advice.severity, advice.title)


@pytest.mark.parametrize(
    ("text", "need"),
    [
        (XML.format("<gpu_recovery_action>Reboot</gpu_recovery_action>"), "a reboot"),
        (XML.format("<gpu_recovery_action>Drain and Reset</gpu_recovery_action>"), "a reset"),
        (XML.format("<gpu_reset_status><reset_required>Yes</reset_required></gpu_reset_status>"), "a reset"),
        (dcgm(("DEV_GPU_RECOVERY_ACTION", 0, 0), ("DEV_GPU_RECOVERY_ACTION", 1, 1)), "a reset"),
        (dcgm(("DEV_GET_GPU_RECOVERY_ACTION", 1, 3)), "recovery"),
        (XML.format("<performance_state>GPU requires reset</performance_state>"), "a reset"),
        ("index, utilization.gpu [%], pstate\n0, 5 %, P0\n1, [N/A], [GPU requires reset]\n", "a reset"),
        ("index, utilization.gpu [%], gpu_recovery_action\n0, 5 %, None\n1, 0 %, Reboot\n", "a reboot"),
    ],
)
def test_a_recovery_action_in_a_log_is_a_critical_fault(text, need):
    assert fault_in(text) == ("critical", f"GPU 1 needs {need}")


def test_the_reset_error_counts_in_any_place_of_an_xml_log():
    severity, title = fault_in(XML.format("<temperature><gpu_temp>GPU requires reset</gpu_temp></temperature>"))
    assert severity == "critical" and title.startswith("GPU 1 ")


@pytest.mark.parametrize(
    "text",
    [
        XML.format("<gpu_recovery_action>Insufficient Permissions</gpu_recovery_action>"),
        XML.format("<gpu_reset_status><reset_required>No</reset_required></gpu_reset_status>"),
        XML.format(
            "<processes><process_info><process_name>GPU requires reset</process_name></process_info></processes>"
        ),
        dcgm(("DEV_GPU_RECOVERY_ACTION", 0, 0x7FFFFFFFFFFFFFF2)),  # DCGM's "not supported"
    ],
)
def test_what_only_looks_like_a_recovery_action_is_no_fault(text):
    assert fault_in(text) is None


def test_the_names_of_dcgm_4_6_are_read():
    values = {
        "BOARD_POWER_RAW_WATTS": 310.5,
        "BOARD_POWER_LIMIT_REQUESTED_WATTS": 500,
        "BOARD_POWER_LIMIT_DEFAULT_WATTS": 700,
        "GPU_TEMP_SLOWDOWN_CELSIUS": 89,
        "GPU_PSTATE": 2,
    }
    ((gpu,),) = (sample.gpus for sample in samples_of(dcgm(*((f"DEV_{name}", 0, v) for name, v in values.items()))))
    assert (gpu.reading.power_w, gpu.health.power_limit_w, gpu.health.pstate) == (310.5, 500, 2)
    assert (gpu.device.default_power_limit_w, gpu.device.slowdown_temperature_c) == (700, 89)
