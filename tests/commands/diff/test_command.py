import json
import random
from pathlib import Path

import pytest

from benchmarks.diff.pairs import KINDS, job_of
from benchmarks.diff.score import score
from gputop.cli.main import main
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin
from scripts.simulate import A100, Work, level, simulate

JOB = Work("python train.py --batch-size 32", level(80), level(20000))


def snapshot(name, *works, commit=None):
    export = Export(Path(name), Origin(simulated=True))
    for sample in simulate(A100, len(works), works, 90, seed=len(name)):
        export.add(sample._replace(processes=tuple(each._replace(git_commit=commit) for each in sample.processes)))
    export.close()
    return name


def log(name, watts, header="utilization.gpu [%], power.draw [W]\n"):
    """It has no clock, name or memory."""
    rng = random.Random(name)
    Path(name).write_text(header + "".join(f"{rng.randint(88, 92)}, {rng.gauss(watts, 5):.2f}\n" for _ in range(120)))
    return name


@pytest.fixture
def diff(capsys):
    def run(*arguments, status=0):
        assert main(["diff", *arguments]) == status
        printed = capsys.readouterr()
        assert not printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return run


@pytest.mark.filterwarnings("error")
def test_bare_logs_with_flags_of_their_own(diff):
    files = log("a.csv", 300), log("b.csv", 270, header="")
    flags = "--columns-b", "utilization.gpu,power.draw", "--interval", "1", "--price", "2", "--price-b", "1.5"
    result = diff(*files, *flags, "--json")
    power = result["metrics"]["power_w"]
    assert (result["verdict"], result["basis"], power["call"], power["level"]) == (
        "inconclusive",
        "power",
        "changed",
        0.985,
    )
    assert power["change_pct"]["low"] < -10 < power["change_pct"]["high"]
    assert result["metrics"]["usd_per_hour"]["difference"]["value"] == -0.5
    assert "memory_used_bytes" not in result["metrics"] and "throughput" in result["caveat"]


def test_the_text_fits_80_columns_and_commands_stay_text(diff, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    hostile = JOB._replace(command=f"{JOB.command} --tag [red]\x1b[2J{'x' * 200}", util_pct=level(90))
    printed = diff(snapshot("a.gz", JOB, commit="a" * 40), snapshot("bb.gz", hostile, commit="b" * 40))
    lines = printed.splitlines()
    assert "SIMULATED" in lines[0] and "Inconclusive" in lines[1]
    assert "higher utilization alone is not speed" in printed and f"{'a' * 12} in A, {'b' * 12}" in printed
    assert max(map(len, lines)) <= 80 and "\x1b" not in printed and "[red]" in printed


def test_two_jobs_of_one_file(diff):
    file = snapshot("node.gz", JOB, JOB._replace(gpus=(1,), util_pct=level(60)))
    assert diff(file, file, "--json")["verdict"] == "same"
    result = diff(file, file, "--pid-a", "4200", "--pid-b", "5200", "--json")
    assert (result["verdict"], result["a"]["gpus"], result["b"]["gpus"]) == ("worse", [0], [1])


def test_an_error_names_its_run(diff):
    error = diff(log("a.csv", 300), "missing.csv", "--json", status=2)["error"]
    assert error["message"].startswith("Run B: ") and "missing.csv" in error["message"]


def test_the_benchmark_scores_an_easy_pair(tmp_path):
    job = job_of(1, KINDS["white noise"])._replace(seconds=120, gpus=1, noise=0.02)
    counts = score(job, 1, tmp_path)
    assert (counts["false"], counts["same"], counts["found"], counts["misjudged"]) == (0, 1, 1, 0)
