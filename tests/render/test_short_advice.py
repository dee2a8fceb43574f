"""The text of `gputop advise` says what to do first, once, and in few lines."""

import json
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from gputop.advisor.accounting.billing import billing
from gputop.cli.main import main
from gputop.collectors.host.reader import HostReader
from gputop.config import Config
from gputop.samples import Host

HEADER = "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB], power.draw [W]"
A100 = "NVIDIA A100-SXM4-80GB"
BUSY, HELD, FREE = (98, 70000, 380), (0, 70000, 65), (0, 0, 55)


def write_log(*gpus):
    """Each GPU is a list of (readings, (utilization, MiB, watts)), read every 2 s."""
    states = [[state for count, state in spells for _ in range(count)] for spells in gpus]
    rows = [
        f"{datetime(2026, 2, 1, 9) + timedelta(seconds=2 * at):%Y/%m/%d %H:%M:%S}.000, {index}, {A100}, "
        f"{util} %, {mib} MiB, 81920 MiB, {watts} W"
        for at, readings in enumerate(zip(*states))
        for index, (util, mib, watts) in enumerate(readings)
    ]
    Path("log.csv").write_text("\n".join([HEADER, *rows, ""]))


def advise(capsys, *flags):
    main(["advise", "log.csv", *flags])
    return capsys.readouterr().out


@pytest.mark.parametrize("columns", [80, 120])
def test_eight_unlike_gpus_fit_in_60_lines_and_verbose_has_the_rest(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    write_log(
        *([(200, (20 + 11 * gpu, 3000 + 9000 * gpu, 110 + 40 * gpu))] for gpu in range(7)), [(20, BUSY), (180, HELD)]
    )
    short, verbose = advise(capsys), advise(capsys, "--verbose")
    assert len(short.splitlines()) <= 60 < len(verbose.splitlines())
    assert "Idle for" in short
    assert "Which GPU" in verbose
    assert "Which GPU" not in short


def test_a_healthy_job_is_called_healthy_before_a_faster_card_is_offered(capsys):
    write_log([(200, BUSY)])
    text = advise(capsys)
    assert text.index("Healthy") < text.index("as fast")


@pytest.mark.parametrize(
    "spells",
    [[(200, (55, 70000, 200))], [(100, BUSY), (300, HELD)], [(4, BUSY)]],
    ids=["half used", "idle", "unjudged"],
)
def test_no_other_job_is_called_healthy(capsys, spells):
    write_log(spells)
    assert "Healthy" not in advise(capsys)


def test_a_problem_comes_before_the_gpus_that_are_healthy(capsys):
    write_log([(400, (98, 30000, 380))], [(20, BUSY), (380, HELD)])
    text = advise(capsys)
    assert text.index("Idle for") < text.index("Healthy: GPU 0 ")


def test_a_short_idle_spell_on_one_gpu_does_not_hide_a_long_one_on_another(capsys):
    write_log([(1200, BUSY), (300, HELD)], [(750, (98, 30000, 380)), (750, (0, 30000, 65))])
    text = advise(capsys)
    assert "Idle for 10 min" in text and "Idle for 25 min" in text


def test_advice_that_several_runs_got_is_printed_once(capsys):
    write_log([(100, BUSY), (400, FREE)] * 3)
    text = advise(capsys)
    assert text.count("as fast") == 1
    assert "and 2 other times" in text


def test_a_mostly_idle_log_gets_figures_for_its_busy_stretch_with_its_short_gaps(capsys):
    write_log([(300, FREE), (45, (80, 9000, 300)), (10, (0, 9000, 100)), (45, (80, 9000, 300)), (4000, FREE)])
    assert "GPU 0 worked for ~3 min, at a mean of 72% utilization and 280 W" in advise(capsys)
    summary = json.loads(advise(capsys, "--json"))["gpus"][0]["summary"]
    assert (summary["busy_util_pct_mean"], summary["busy_power_w_mean"]) == (72, 280)


def test_a_providers_variable_or_file_shows_that_the_host_is_rented(monkeypatch, tmp_path):
    def provider():
        return HostReader().describe(0, None, None).rented_from

    monkeypatch.setenv("HOME", str(tmp_path))
    assert provider() is None
    (tmp_path / ".vast_containerlabel").write_text("C.1234567")
    assert provider() == "Vast.ai"
    monkeypatch.setenv("RUNPOD_POD_ID", "abc123")
    assert provider() == "RunPod"


@pytest.mark.parametrize(("provider", "expected"), [(None, "owned"), ("RunPod", "rented")])
def test_a_geforce_on_a_providers_host_is_rented(provider, expected):
    geforce = SimpleNamespace(host=Host(rented_from=provider), price=None, card=SimpleNamespace(desktop=True))
    assert billing(Config(), [geforce], has_slurm_job=False) == expected
