"""`--fail-on` passes only what it judged, and nothing partial or assumed is given as the whole answer."""

import gzip
import json
import re
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from gputop.advisor.session import skim
from gputop.cli.main import main
from gputop.samples import Origin
from scripts.simulate import H100, Work, level, simulate
from tests.commands.report.pages import snapshot

HEADER = (
    "index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB], memory.total [MiB], power.draw [W], "
    "power.limit [W], temperature.gpu, clocks.current.sm [MHz], clocks_throttle_reasons.active"
)
STATES = {
    "busy": "98 %, 55 %, 70000 MiB, 81559 MiB, 620.00 W, 700.00 W, 62, 1980 MHz, 0x0000000000000000",
    "hot": "98 %, 55 %, 70000 MiB, 81559 MiB, 420.00 W, 700.00 W, 90, 1100 MHz, 0x0000000000000020",
    "hung": "100 %, 0 %, 70000 MiB, 81559 MiB, 130.00 W, 700.00 W, 45, 1980 MHz, 0x0000000000000000",
    "held": "0 %, 0 %, 70000 MiB, 81559 MiB, 110.00 W, 700.00 W, 35, 1980 MHz, 0x0000000000000000",
    "free": "0 %, 0 %, 0 MiB, 81559 MiB, 70.00 W, 700.00 W, 30, 345 MHz, 0x0000000000000001",
    "blind": "[N/A], [N/A], 70000 MiB, 81559 MiB, 620.00 W, 700.00 W, 62, 1980 MHz, 0x0000000000000000",
}


def rows(spells, form="%Y/%m/%d %H:%M:%S.000, ", start=datetime(2026, 2, 1, 9), step_s=1):
    """`spells` is such as "busy 60, hung 300": states, each with its number of readings."""
    states = [name for spell in spells.split(", ") for name, count in [spell.split()] for _ in range(int(count))]
    times = (start + timedelta(seconds=step_s * at) for at in range(len(states)))
    return [f"{time.strftime(form)}0, {H100.name}, {STATES[state]}\n" for time, state in zip(times, states)]


def log(lines, before="timestamp, "):
    Path("log.csv").write_text("".join([f"{before}{HEADER}\n", *lines]))
    return "log.csv"


def gputop(capsys, *arguments):
    status = main(list(map(str, arguments)))
    return status, *capsys.readouterr()


def as_json(capsys, *arguments):
    return json.loads(gputop(capsys, *arguments, "--json")[1])


@pytest.mark.parametrize(
    ("spells", "floor", "expected", "reason"),
    [
        ("busy 90", "warning", 0, ""),
        ("free 90", "warning", 0, ""),
        ("busy 90, free 30", "warning", 0, ""),
        ("busy 90, hung 60, busy 90, hung 30", "critical", 0, ""),  # shorter than the save before it
        ("hot 90", "warning", 1, ""),
        ("hot 90", "critical", 0, ""),
        ("hot 1", "warning", 3, "1 reading"),
        ("hot 10", "warning", 3, "10 readings"),
        ("busy 90, hot 7", "warning", 3, "rule out thermal-throttle"),
        ("busy 90, hung 100", "critical", 3, "rule out hang"),
        ("held 100", "warning", 3, "rule out idle-holder"),
        ("blind 90", "warning", 3, "no readings of utilization"),
    ],
)
def test_a_check_passes_only_what_it_judged(spells, floor, expected, reason, capsys):
    status, _, errors = gputop(capsys, "advise", log(rows(spells)), "--fail-on", floor)
    assert status == expected and reason in errors and bool(errors) == bool(reason)


def test_a_few_busy_readings_in_a_sparse_log_are_not_passed_as_idle(capsys):
    file = log(rows("free 1, busy 4, free 8", step_s=60))
    status, _, errors = gputop(capsys, "advise", file, "--fail-on", "warning")
    assert status == 3 and "never had a stable phase" in errors


def test_a_log_whose_clock_starts_at_zero_is_judged_like_any_other(capsys):
    lines = [f"{0.75 * at}, {row}" for at, row in enumerate(rows("busy 300", form=""))]
    assert gputop(capsys, "advise", log(lines), "--fail-on", "warning")[0] == 0


def test_a_check_of_a_user_with_no_job_does_not_pass(capsys):
    file = snapshot("s.gz", simulate(H100, 1, [Work("python a.py", level(97), level(70000))], 60))
    assert gputop(capsys, "advise", file, "-u", "ml", "--fail-on", "critical")[0] == 0
    for command in ("advise", "report"):
        status, _, errors = gputop(capsys, command, file, "-u", "typo", "--fail-on", "critical")
        assert status == 3 and "typo" in errors


def test_a_check_does_not_pass_a_file_that_it_read_only_in_part(capsys, monkeypatch):
    whole = Path(log(rows("busy 1200"))).read_bytes()
    Path("cut.csv.gz").write_bytes(gzip.compress(whole)[:-500])
    status, _, errors = gputop(capsys, "advise", "cut.csv.gz", "--fail-on", "warning")
    assert status == 3 and "cut short" in errors
    monkeypatch.setattr(skim, "RULE_RUN_BUDGET", 10)
    status, _, errors = gputop(capsys, "advise", "log.csv", "--skim", "--fail-on", "warning")
    assert status == 3 and "skimmed" in errors


def test_a_match_in_one_file_outweighs_another_that_was_too_short(capsys):
    Path(log(rows("hot 90"))).rename("hot.csv")
    assert gputop(capsys, "report", "hot.csv", log(rows("busy 3")), "--markdown", "--fail-on", "warning")[0] == 1


@pytest.mark.parametrize("is_interleaved", [True, False])
def test_every_host_of_a_log_is_judged_exported_and_on_the_page(is_interleaved, capsys):
    hosts = [[f"{host}, {row}" for row in rows(spells)] for host, spells in (("a", "busy 500"), ("b", "hot 500"))]
    file = log([row for each in (zip(*hosts) if is_interleaved else hosts) for row in each], "hostname, timestamp, ")
    found = as_json(capsys, "advise", file)
    assert [(gpu["host"], gpu["summary"]["samples"]) for gpu in found["gpus"]] == [("a", 500), ("b", 500)]
    assert [(each["host"], each["rule"]) for each in found["advice"] if each["severity"] == "warning"] == [
        ("b", "thermal-throttle")
    ]
    assert len(gputop(capsys, "export", file)[1].splitlines()) == 1 + 1000
    status, page, _ = gputop(capsys, "report", file, "--markdown", "--fail-on", "warning")
    assert status == 1 and "too hot" in page
    assert as_json(capsys, "diff", file, file)["error"]["code"] == "several-hosts"


def test_hosts_with_no_index_column_each_keep_their_own_gpus(capsys):
    lines = [
        f"{host},2026/02/01 09:00:{second:02}.{gpu:03},{10 * gpu + 5}\n"
        for host, gpus in (("a", 2), ("b", 3))
        for second in range(20)
        for gpu in range(gpus)
    ]
    Path("log.csv").write_text("hostname,timestamp,utilization.gpu [%]\n" + "".join(lines))
    means = [(gpu["host"], gpu["summary"]["util_pct_mean"]) for gpu in as_json(capsys, "advise", "log.csv")["gpus"]]
    assert means == [("a", 5), ("a", 15), ("b", 5), ("b", 15), ("b", 25)]


def test_a_rack_of_72_gpus_is_read_whole(capsys):
    Path("log.csv").write_text("index,utilization.gpu [%]\n" + "".join(f"{gpu},50\n" for gpu in range(72)) * 3)
    assert [gpu["summary"]["samples"] for gpu in as_json(capsys, "advise", "log.csv")["gpus"]] == [3] * 72
    Path("log.csv").write_text("index,utilization.gpu [%]\n" + "".join(f"{gpu},50\n" for gpu in range(300)) * 3)
    assert "up to 256 GPUs" in as_json(capsys, "advise", "log.csv")["error"]["message"]


@pytest.mark.parametrize("spells", ["busy 40, hung 400", "hot 200", "busy 200, held 400"])
def test_nothing_that_rests_on_an_unknown_interval_is_given(spells, capsys):
    file = log(rows(spells, form=""), before="")
    found = as_json(capsys, "advise", file)
    assert (found["duration_s"], found["time_s"], found["gpus"][0]["summary"]["energy_j"]) == (None, None, None)
    assert not {"hang", "idle-holder"} & {each["rule"] for each in found["advice"]}
    assert as_json(capsys, "report", file)["runs"][0]["cost_usd"] is None
    for arguments in (["advise"], ["replay", "-1"], ["report", "--output", "-"], ["diff", file]):
        text = gputop(capsys, *arguments, file)[1].rpartition("</style>")[2]
        assert "--interval" in text and not re.search(r"\d (?:s|min|h|GPU-hours)\b|\dm\d\d|so far", text)
    assert "elapsed" not in gputop(capsys, "export", file)[1]
    for flags in (["--since", "1m"], ["--duration", 60], ["--export", "s.gz"]):
        assert as_json(capsys, "advise", file, *flags)["error"]["code"] == "unknown-interval"


def test_the_interval_decides_the_check_and_the_cost(capsys):
    file = log(rows("busy 40, hung 110", form=""), before="")
    assert gputop(capsys, "advise", file, "--fail-on", "warning")[0] == 3
    assert gputop(capsys, "advise", file, "--fail-on", "warning", "--interval", 10)[0] == 1
    assert as_json(capsys, "report", file, "--interval", 10, "--price", 3.6)["runs"][0]["cost_usd"] == 1.49


def test_a_date_that_may_be_day_first_or_month_first_is_withheld_until_the_order_is_given(capsys):
    file = log(rows("busy 60", form="%d/%m/%Y %H:%M:%S, "))
    found = as_json(capsys, "advise", file, "--since", "09:00:30")
    assert (found["time_s"], found["duration_s"]) == (None, 29) and "--date-order" in found["notes"][0]
    assert not re.search("2026-0[12]|Jan|Feb", gputop(capsys, "report", file, "--output", "-")[1].partition("Notes")[0])
    for arguments in (["export"], ["advise", "--since", "2026-02-01"], ["advise", "--export", "s.gz"]):
        status, _, errors = gputop(capsys, *arguments, file)
        assert status == 2 and "--date-order" in errors
    for order, date in (("dmy", "2026-02-01"), ("mdy", "2026-01-02")):
        assert f"\n{date}T09:00:00" in gputop(capsys, "export", file, "--date-order", order)[1]


@pytest.mark.parametrize(
    ("start", "step_s", "date"),
    [
        (datetime(2026, 2, 13, 9), 1, "2026-02-13"),  # valid in one order only
        (datetime(2026, 2, 2, 9), 1, "2026-02-02"),  # the same in both
        (datetime(2026, 2, 1, 23, 59, 59), 1, "2026-02-01"),  # runs over midnight
        (datetime(2026, 2, 1, 9), 3 * 86400, None),  # three days apart, or three months
    ],
)
def test_the_file_settles_the_order_of_its_dates_only_where_it_can(start, step_s, date, capsys):
    status, table, errors = gputop(capsys, "export", log(rows("busy 2", "%d/%m/%Y %H:%M:%S, ", start, step_s)))
    assert f"\n{date}T" in table if date else (status == 2 and "--date-order" in errors)


def test_a_users_cost_is_their_own_share(capsys):
    jobs = [
        Work("python a.py", level(90), level(9000), [0], user="ann", end_s=100),
        Work("python b.py", level(90), level(9000), [0, 1], user="bob", start_s=50),
    ]
    file = snapshot("s.gz", simulate(H100, 3, jobs, 200), Origin(usd_per_hour=36))  # a cent a GPU-second
    runs = {user: as_json(capsys, "report", file, "-u", user)["runs"][0] for user in ("ann", "bob")}
    assert runs["ann"]["cost_usd"] == pytest.approx(0.50 + 0.25, abs=0.02)
    assert runs["bob"]["cost_usd"] == pytest.approx(0.25 + 1.00 + 1.50, abs=0.03)
    assert [gpu["index"] for gpu in runs["ann"]["gpus"]] == [0]
    assert runs["ann"]["energy_j"] < runs["bob"]["energy_j"] < as_json(capsys, "report", file)["runs"][0]["energy_j"]


@pytest.mark.parametrize(("slurm_job", "is_paid"), [("7", False), (None, True)])
def test_one_host_and_a_fleet_agree_on_what_is_paid_for(slurm_job, is_paid, capsys):
    samples = [
        sample._replace(processes=tuple(process._replace(slurm_job=slurm_job) for process in sample.processes))
        for sample in simulate(H100, 1, [Work("python a.py", level(90), level(9000), start_s=150)], 200)
    ]
    alone = as_json(capsys, "report", snapshot("one.gz", samples))["runs"][0]["cost_usd"]
    in_fleet = as_json(capsys, "advise", snapshot("fleet.gz", samples, Origin(fleet=True)))["waste"]["total"]["usd"]
    assert (alone is not None) == is_paid and in_fleet == pytest.approx(alone, abs=0.01)


def test_the_page_counts_the_jobs_that_the_session_no_longer_lists(capsys):
    def with_own_job(at, sample):
        return sample._replace(processes=tuple(process._replace(job=f"job-{at}") for process in sample.processes))

    samples = simulate(H100, 1, [Work("python a.py", level(90), level(9000))], 259)
    file = snapshot("s.gz", (with_own_job(at, sample) for at, sample in enumerate(samples)))
    page = gputop(capsys, "report", file, "--markdown")[1]
    assert "Of 260 jobs" in page and "Of at least" in page
    assert "59 ended jobs" in as_json(capsys, "advise", file)["notes"][0]


def test_an_event_has_the_words_and_the_severity_of_its_own_time(capsys):
    marks = as_json(capsys, "advise", log(rows("held 200", step_s=10)))["marks"]
    said = [(mark["at_s"], mark["severity"], mark["text"].partition(",")[0]) for mark in marks if mark["rule"]]
    assert said == [(250, "suggestion", "Idle for 4 min"), (1800, "warning", "Idle for 30 min")]


@pytest.mark.parametrize(
    ("arguments", "way_on"),
    [
        ("-p 1 2", "-p takes one pid"),
        ("-p 1,2", "-p takes one pid"),
        ("pick --ssh a", "ssh HOST gputop pick"),
        ("record --ssh a", "ssh HOST gputop record"),
        ("report --ssh a", "--export FILE"),
        ("report -o s.md", "--output"),
    ],
)
def test_a_refusal_names_a_way_on_that_works(arguments, way_on, capsys):
    status, _, errors = gputop(capsys, *arguments.split())
    assert status == 2 and way_on in errors


@pytest.mark.parametrize(("billing", "has_cost"), [("rented", True), ("owned", False)])
def test_only_rented_gpus_get_a_column_of_costs(billing, has_cost, config_dir, capsys):
    (config_dir / "config.yaml").write_text(f"billing: {billing}")
    headings = gputop(capsys, "advise", log(rows("busy 30")))[1].splitlines()[1]
    assert "Energy" in headings and ("Cost" in headings) == has_cost
