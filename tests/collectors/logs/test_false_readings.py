"""Readings that look valid and are not: torn times, the utilization of a MIG GPU, and impossible power."""

from datetime import datetime, timedelta

import pytest

import gputop
from tests.collectors.logs.reading import read

HEADER = "timestamp, name, utilization.gpu [%]\n"
START = datetime(2025, 11, 20, 13, 30)


def rows(seconds):
    return [f"{START + timedelta(seconds=second):%Y/%m/%d %H:%M:%S}.250, Tesla T4, 80 %\n" for second in seconds]


def offsets_s(lines):
    samples, notes = read(HEADER + "".join(lines))
    return [sample.time_s - samples[0].time_s for sample in samples], " ".join(notes)


@pytest.mark.parametrize("position", [0, 1, 7, 12])
@pytest.mark.parametrize("torn", ["5.250", "250", "30:15.250", "3:30:15.250", "5/11/20 13:30:15.250"])
def test_the_end_of_a_time_is_no_time(torn, position):
    lines = rows(range(0, 60, 5))
    lines.insert(position, f"{torn}, Tesla T4, 80 %\n")
    found, notes = offsets_s(lines)
    assert found == list(range(0, 60, 5))
    assert notes.startswith("Skipped 1 line") and f"line {position + 2}," in notes and notes.count(". ") == 0


@pytest.mark.parametrize("spliced", ["2025/11/20 15:20.250", "2025/11/20 3:30:17.250", "2055/11/20 13:30:17.250"])
def test_a_time_far_from_both_of_its_neighbours_is_skipped(spliced):
    found, notes = offsets_s([*rows([0, 5, 10]), f"{spliced}, Tesla T4, 80 %\n", *rows([15, 20])])
    assert found == [0, 5, 10, 15, 20] and "Skipped 1 reading" in notes


def test_a_real_gap_is_kept():
    assert offsets_s(rows([0, 5, 9000, 9005, 90_000])) == ([0, 5, 9000, 9005, 90_000], "")


def test_two_loggers_on_one_file_do_not_double_its_time():
    lines = [*rows(range(0, 300, 5)), "T4, 80 %\n", *rows(range(101, 400, 5)), "0 %\n", *rows(range(300, 500, 5))]
    found, notes = offsets_s(lines)
    assert found[-1] == 495 and "Several loggers" in notes


def test_the_end_of_summer_time_is_not_a_second_logger():
    found, notes = offsets_s(["job started\n", *rows(range(0, 4000, 20)), *rows(range(400, 1000, 20))])
    assert len(found) == 230 and "backwards 1 time" in notes


def mig_scrape(activity_by_profile):
    lines = []
    for number, (profile, activity) in enumerate(activity_by_profile.items()):
        labels = f'{{gpu="0",modelName="NVIDIA H100 80GB HBM3",GPU_I_PROFILE="{profile}",GPU_I_ID="{number}"}}'
        lines += [f"DCGM_FI_DEV_GPU_UTIL{labels} 0", f"DCGM_FI_DEV_FB_USED{labels} 9000"]
        lines += [f"DCGM_FI_PROF_GR_ENGINE_ACTIVE{labels} {activity}"] * (activity is not None)
    return "".join(f"{line}\n" for line in sorted(lines))


@pytest.mark.parametrize(
    ("activity", "util_pct"),
    [({"4g.40gb": 0.9, "1g.10gb": 0.4}, 80), ({"4g.40gb": 0, "3g.40gb": 0}, 0), ({"7g.80gb": None}, None)],
)
def test_a_mig_gpu_is_as_busy_as_its_instances_and_never_as_the_zero_of_its_utilization(activity, util_pct):
    samples, _ = read(mig_scrape(activity) * 3)
    assert [sample.gpus[0].reading.util_pct for sample in samples] == [util_pct] * 3


def power_report(name, limit, powers_w):
    lines = [f"{1763645400 + second}, {name}, 60, {limit}, {power_w}\n" for second, power_w in enumerate(powers_w)]
    read("timestamp, name, utilization.gpu, power.limit, power.draw\n" + "".join(lines))
    report = gputop.open_snapshot("log").report()
    return report["gpus"][0]["summary"], " ".join(report["notes"])


@pytest.mark.parametrize(
    ("name", "limit", "why"),
    [("Some GPU", 95, "limit of 95 W"), ("Tesla T4", "N/A", "limit of 70 W"), ("Some Laptop GPU", "N/A", "laptop")],
)
def test_power_far_above_the_limit_is_unknown(name, limit, why):
    summary, notes = power_report(name, limit, [752] * 20)
    assert (summary["power_w_mean"], summary["energy_j"]) == (None, None)
    assert "752 W" in notes and why in notes


def test_a_moment_above_the_limit_is_real_and_one_false_reading_costs_only_itself():
    summary, notes = power_report("Tesla T4", 70, [60, 100] * 200 + [4000] + [60, 100] * 200)
    assert summary["power_w_mean"] == 80 and "left out" in notes
