import gzip
import re
from pathlib import Path

import pytest

from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from gputop.recording.recording import LogHints
from gputop.render.json_report.host import report
from tests.support import MIB, fold

HEADER = "timestamp, index, name, utilization.gpu [%], memory.used [MiB], power.draw [W]\n"
ROWS = "".join(
    f"2026/03/01 12:00:{second:02}.{gpu:03}, {gpu}, Tesla T4, {(80 + second % 2 * 10) * (1 - gpu)} %, "
    f"{1000 + second // 20 * gpu} MiB, {60.5 - 50 * gpu} W\n"
    for second in range(40)
    for gpu in range(2)
)
LOG = HEADER + ROWS


def read(content, **hints):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    recording = open_recording(Path("log"), LogHints(**hints))
    return report(fold(recording.samples(), recording.origin), notes=recording.notes)


def test_a_clean_log_gives_its_figures_and_a_phase():
    found = read(LOG)
    busy, idle = found["gpus"]
    assert (found["duration_s"], busy["catalog_id"], busy["phase"], idle["phase"]) == (39, "t4", "steady", "idle")
    summary = busy["summary"]
    assert (summary["samples"], summary["util_pct_mean"], summary["memory_used_bytes_max"]) == (40, 85, 1000 * MIB)
    assert (summary["energy_j"], summary["energy_estimated"]) == (60.5 * 39, True)
    assert busy["now"]["temperature_c"] is None and not found["notes"]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        re.sub(" (%|MiB|W)", "", LOG),
        re.sub(r"(\d)\.(\d W)", r"\1,\2", LOG.replace(", ", ";")),
        LOG.replace(", ", "\t"),
        re.sub(r"([^,\n]+)", lambda cell: f'"{cell[1].strip()}"', LOG),
        re.sub("(?m)^(?=.*, 0, T)", HEADER, ROWS),
        "$ nvidia-smi -l 1\n\n" + LOG + ",,,,,\n2026/03/01 12:00:40.000, 0, Tesl",
        LOG.replace("2026/03/01 ", "2026-03-01T"),
        gzip.compress(LOG.encode()),
    ],
    ids=["bom crlf", "no units", "semicolons", "tabs", "quoted", "repeated headers", "noise", "iso dates", "gzip"],
)
def test_a_log_saved_another_way_gives_the_same_result(saved):
    assert read(saved)["gpus"] == read(LOG)["gpus"]


def test_not_available_is_unknown_and_bad_lines_are_counted():
    found = read(LOG.replace("60.5 W", "[N/A]") + "Unable to determine the device handle\n")
    assert found["gpus"][0]["summary"]["power_w_mean"] is None
    assert found["notes"] == ["Skipped 1 line with fewer than 6 columns (first: line 82)."]


def test_a_last_line_cut_inside_its_last_number_is_not_a_reading():
    assert read(LOG + "2026/03/01 12:00:40.000, 0, Tesla T4, 80 %, 1000 MiB, 6")["gpus"] == read(LOG)["gpus"]


def test_gpus_without_an_index_are_told_apart_by_their_timestamps():
    found = read(re.sub(", (index|[01]),", ",", LOG))
    assert [gpu["summary"]["util_pct_mean"] for gpu in found["gpus"]] == [85, 0] and "no index" in found["notes"][0]


def test_a_log_without_a_clock_or_a_name_says_what_is_assumed():
    bare = "utilization.gpu [%]\n" + "50 %\n" * 11
    found = read(bare)
    assert found["clock_assumed"] and "--interval" in found["notes"][0] and "--gpu" in found["notes"][1]
    found = read(bare, interval_s=5, gpu_name="Tesla T4")
    assert (found["duration_s"], found["gpus"][0]["catalog_id"], found["notes"]) == (50, "t4", [])


def test_a_headerless_log_needs_its_columns_named():
    with pytest.raises(GputopError, match="--columns"):
        read(ROWS)
    columns = ["timestamp", "index", "_", "utilization.gpu", "_", "_"]
    assert read(ROWS, columns=columns)["gpus"][0]["summary"]["util_pct_mean"] == 85


@pytest.mark.parametrize(
    ("content", "cause"),
    [(HEADER, "no readings"), (LOG.replace("2026/03/01", "Tag 3"), "not a time"), (b"\x89PNG\0\xff", "neither")],
)
def test_what_cannot_be_read_is_refused_with_the_cause(content, cause):
    with pytest.raises(GputopError, match=cause):
        read(content)


def test_a_gpu_that_the_log_calls_lost_is_a_fault():
    found = read(LOG + "2026/03/01 12:00:40.000, 0, Tesla T4, [GPU is lost], [GPU is lost], [GPU is lost]\n")
    assert found["gpus"][0]["status"] == "lost"
    assert [(a["rule"], a["gpus"]) for a in found["advice"] if a["severity"] == "critical"] == [("gpu-fault", [0])]
