import json
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gputop.cli.arguments import parse_arguments
from gputop.cli.main import main
from gputop.collectors.web import Endpoint
from gputop.commands.serve.metrics import MAX_PROCESSES, Metrics
from gputop.samples import Gpu, Origin
from scripts.simulate import A100, H100, Work, level, simulate, square
from tests.support import GPUTOP, fold, rig

TRAINING = Work("python train.py --data /secret/place", level(95), level(50_000))


def served(samples, origin=None):
    metrics = Metrics(fold([], origin))
    for sample in samples:
        metrics.add(sample)
    return metrics


def series(page, name):
    found = (each for family in text_string_to_metric_families(page.decode()) for each in family.samples)
    return [(each.labels, each.value) for each in found if each.name == name]


def test_names_types_labels_and_units_are_dcgm_exporters():
    *_, last = samples = list(simulate(H100, 1, [TRAINING], 3))
    page, reading = served(samples).as_text(), last.gpus[0].reading
    ((labels, used_mib),) = series(page, "DCGM_FI_DEV_FB_USED")
    assert (used_mib, labels["device"], labels["modelName"], labels["Hostname"]) == (
        50_000,
        "nvidia0",
        H100.name,
        "demo",
    )
    assert series(page, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE")[0][1] == pytest.approx(reading.tensor_pct / 100)
    assert series(page, "DCGM_FI_PROF_PCIE_RX_BYTES")[0][1] == reading.pcie_rx_mibs * 2**20
    assert b"counter\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{" in page and b"CONSUMPTION_total" not in page
    energy_j = sum(sample.gpus[0].reading.energy_j for sample in samples)
    assert series(page, "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION_total")[0][1] == 1000 * energy_j  # as the parser names it
    assert b"secret" not in page and b"train.py" not in page and b"simulated" not in page


def test_what_is_unknown_or_stale_has_no_series():
    *samples, last = simulate(A100, 2, [TRAINING], 3)
    metrics = served([*samples, last._replace(gpus=(last.gpus[0], Gpu(last.gpus[1].device, status="stale")))])
    page = metrics.as_text()
    assert b"DCGM_FI_PROF_SM_ACTIVE" not in page and b"DCGM_FI_DEV_FAN_SPEED" not in page
    assert [labels["gpu"] for labels, _ in series(page, "DCGM_FI_DEV_POWER_USAGE")] == ["0"]
    assert [labels["status"] for labels, value in series(page, "gputop_gpu_status") if value] == ["ok", "stale"]
    assert b"DCGM_FI" not in metrics.as_text(is_current=False)


def test_phase_advice_and_cost_are_served():
    starved = Work("python train.py", square(97, 2.3, 0.35), level(27_000), workers=2, worker_cpu_pct=96)
    page = served(simulate(A100, 1, [starved], 60), Origin(usd_per_hour=6)).as_text()
    assert [labels["rule"] for labels, _ in series(page, "gputop_advice")] == ["input-starved"]
    assert [labels["phase"] for labels, value in series(page, "gputop_gpu_phase") if value] == ["periodic"]
    assert sum(value for _, value in series(page, "gputop_gpu_cost_dollars_total")) == pytest.approx(0.1, rel=0.001)


def test_a_suggestion_is_served_only_once_it_is_more_than_a_passing_one():
    metrics, waits_s = served([]), []
    for sample in simulate(H100, 1, [Work("python t.py", level(99), level(9000), tensor=0, fp32=0.7)], 50, 2):
        metrics.add(sample)
        held = [each for each in metrics.session.findings.current if each.advice.severity == "suggestion"]
        if held and b"gputop_advice{" in metrics.as_text():
            waits_s.append(sample.time_s - min(each.from_s for each in held))
    assert 20 <= waits_s[0] <= 26


def test_labels_stay_text_and_processes_are_bounded():
    user = 'a"} 1\nup{b="\\'
    page = served(simulate(A100, 1, [TRAINING._replace(user=user)] * (MAX_PROCESSES + 5), 0)).as_text()
    users = [labels["user"] for labels, _ in series(page, "gputop_process_info")]
    assert users == ['a"} 1\\nup{b="\\'] * MAX_PROCESSES and not series(page, "up")
    assert series(page, "gputop_processes_omitted")[0][1] == 5


@pytest.mark.parametrize(
    ("flags", "address"),
    [("", ("127.0.0.1", 9400)), ("9500", ("127.0.0.1", 9500)), (":9500", ("0.0.0.0", 9500)), ("[::1]", ("::1", 9400))],
)
def test_it_stays_on_loopback_unless_told(flags, address):
    assert parse_arguments(["serve", *(["--listen", flags] if flags else [])]).listen == address


def test_a_port_in_use_is_a_clear_error(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--demo", "--listen", str(taken.getsockname()[1])]) == 2
    assert "another program has that port" in capsys.readouterr().err


def scraped_once(*flags, under=()):
    command = [*under, *GPUTOP, "serve", *flags, "--json", "--listen", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as serve:
        try:
            page = Endpoint(json.loads(serve.stdout.readline())["url"]).get()
        finally:
            serve.terminate()
    assert serve.returncode == 0
    return page


def test_xids_are_not_counted_as_none_where_the_driver_will_not_tell():
    deaf = """gpus = { h100-sxm = 2 }
fault = [{ gpus = [1], calls = ["nvmlDeviceRegisterEvents"], error = "NO_PERMISSION" }]
"""
    counted = series(scraped_once(under=rig(deaf)), "gputop_gpu_xid_errors_total")
    assert [(labels["gpu"], count) for labels, count in counted] == [("0", 0)]


def test_the_demo_is_served_as_simulated_until_sigterm():
    page = scraped_once("--demo").decode()
    assert "DCGM_FI_DEV_GPU_UTIL{" in page
    assert all('simulated="true"' in line for line in page.splitlines() if not line.startswith("#"))
