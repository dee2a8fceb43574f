"""On a fake job whose step takes 16 ms and 1 ms a sample, in 1,000 MiB and 10 MiB a sample."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gputop.cli.main import main
from gputop.commands.tune import machine, runner
from gputop.errors import SourceError
from gputop.samples import ProbeFacts
from tests.support import GPUTOP, MIB, ROOT, rig, run

JOB = [sys.executable, "-S", str(ROOT / "tests/fake_job.py")]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """No driver, quick polls, and a temporary folder that has to be empty in the end."""

    async def no_driver():
        raise SourceError("no-driver", "")

    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setattr(machine.LiveCollector, "start", no_driver)
    monkeypatch.setattr(runner, "POLL_S", 0.04)
    yield folder
    assert [path for path in folder.iterdir() if "tune" in path.name] == []


@pytest.fixture
def tune(capsys):
    def call(flags, *words, status=0, job=JOB):
        assert main(["tune", "--json", *flags.split(), "--", *job, *words]) == status
        return json.loads(capsys.readouterr().out)

    return call


def outcomes(result):
    return {trial["values"]["batch"]: trial["outcome"] for trial in result["trials"]}


def started():
    return [int(line.split()[0]) for line in Path("started").read_text().splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_it_finds_the_largest_batch_under_the_limit_and_writes_the_result(tune):
    result = tune("--memory-limit 2000M --output out.json", "batch={batch}", 'x={"a": ${HOME} {lr}}')
    batch = result["recommendation"]["batch_size"]
    assert 80 <= batch <= 100 and len(result["trials"]) <= 5
    assert result["recommendation"]["throughput"]["value"] == pytest.approx(batch / (0.016 + 0.001 * batch), 1e-3)
    assert result["recommendation"]["memory_bytes"] == (1000 + 10 * batch) * MIB
    assert shlex.split(result["recommendation"]["command"]) == [*JOB, f"batch={batch}", 'x={"a": ${HOME} {lr}}']
    assert all((outcome == "ok") == (batch <= 100) for batch, outcome in outcomes(result).items())
    assert json.loads(Path("out.json").read_text()) == result
    assert not any(map(psutil.pid_exists, started()))


@pytest.mark.parametrize(("ranks", "batch", "accum"), [(1, 24, 4), (2, 24, 2)])
def test_the_global_batch_is_kept_in_every_trial(tune, ranks, batch, accum):
    result = tune("--global-batch 96 --max-batch 30", "batch={batch}", "accum={accum}", f"ranks={ranks}")
    assert {trial["values"]["batch"] * trial["values"]["accum"] * ranks for trial in result["trials"]} == {96}
    assert result["recommendation"]["values"] == {"batch": batch, "accum": accum}
    assert f"batch={batch} accum={accum}" in result["recommendation"]["command"]
    assert not any("convergence" in note or "global batch" in note for note in result["notes"])


def test_a_script_that_ignores_the_accumulation_is_pointed_out(tune):
    result = tune("--global-batch 64 --try batch=8", "batch={batch}", "accum=1", "misspelt={accum}")
    assert any("The global batch may not be 64" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("flags", "words", "cause"),
    [
        ("--global-batch 64", ["batch={batch}"], "needs {batch} and {accum}"),
        ("--global-batch 64 --try batch=3,5", ["batch={batch}", "accum={accum}"], "divides 64"),
        ("--global-batch 64", ["batch={batch}", "accum={accum}", "ranks=3"], "among the job's 3 ranks"),
    ],
)
def test_a_global_batch_that_cannot_be_kept_is_refused(tune, flags, words, cause):
    assert cause in tune(flags, *words, status=2)["error"]["message"]


def test_other_placeholders_are_searched_and_ranks_add_up(tune):
    result = tune(
        "--try batch=16,64 --try workers=1,2", "batch={batch}", "precision={precision}", "w={workers}", "ranks=2"
    )
    assert result["recommendation"]["values"].items() >= {"batch": 64, "precision": "bf16"}.items()
    assert result["recommendation"]["throughput"]["value"] == pytest.approx(2 * 64 / 0.040)
    assert "The script seems to ignore {workers}: the probe saw 2 whatever its value." in result["notes"]


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        (["wall=20"], "out-of-memory"),
        (["caught=20"], "out-of-memory"),
        (["wall=20", "say=torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"], "out-of-memory"),
        (["wall=20", "say=ValueError: sample larger than population"], "crashed"),
    ],
)
def test_a_later_failure_is_a_result(tune, words, outcome):
    result = tune("--try batch=16,64", "batch={batch}", *words)
    assert outcomes(result) == {16: "ok", 64: outcome} and result["recommendation"]["batch_size"] == 16


def test_a_cpu_job_is_held_to_the_limit_by_its_processes_memory_with_shared_pages_once(tune):
    shell = ["sh", "-c", f"{shlex.join(JOB)} device=cpu host_mib=10 forks=3 batch={{batch}}; true"]
    result = tune("--try batch=2,12 --memory-limit 100M", job=shell)
    assert outcomes(result) == {2: "ok", 12: "out-of-memory"} and result["memory_of"] == "host"
    assert 20 * MIB < result["recommendation"]["memory_bytes"] < 60 * MIB


def test_a_script_that_finishes_by_itself_counts(tune):
    (trial,) = tune("--try batch=16", "batch={batch}", "reports=1")["trials"]
    assert trial["throughput"] == {"value": 500, "low": None, "high": None}


def test_a_batch_beyond_the_data_set_is_not_recommended(tune):
    result = tune("--try batch=4,32,256,2048", "batch={batch}", "dataset=100")
    assert outcomes(result)[2048] == "capped" and result["recommendation"]["batch_size"] == 256


@pytest.mark.parametrize(
    ("flags", "words", "code", "said", "trials"),
    [
        ("", ["batch={batch}", "wall=0", "say=KeyError: 'lr'"], "trial-crashed", "exit status 1: KeyError: 'lr'", 1),
        ("", ["batch={batch}", "reports=0"], "trial-no-steps", "no probe reported", 1),
        ("", ["batch=8", "other={batch}"], "placeholder-ignored", "it ran batches of 8 both times", 2),
        ("--memory-limit 1000M", ["batch={batch}"], "out-of-memory", "down to batch 1", 4),
        ("--budget 0.3", ["batch={batch}", "hang=0"], "budget-spent", "--budget", 1),
    ],
)
def test_a_search_that_cannot_succeed_stops_with_the_cause(tune, flags, words, code, said, trials):
    result = tune(flags, *words, status=2)
    assert result["error"]["code"] == code and said in result["error"]["message"]
    assert result["recommendation"] is None and len(result["trials"]) == trials


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("true {batch}", "after --"),
        ("-- true {bs}", "--try bs=A,B"),
        ("--try lr=1,2 -- true {batch}", "{lr}, which is not in the command"),
        ("--try batch=0,a -- true {batch}", "whole numbers"),
        ("--try batch -- true {batch}", "workers=2,4,8"),
        ("--min-batch 9 --max-batch 8 -- true {batch}", "is more than"),
        ("--memory-limit 20 -- true {batch}", "with its unit"),
        ("--budget soon -- true {batch}", "length of time"),
        ("-- B={batch} true", "env NAME=value"),
        ("--output kept -- true {batch}", "exists already"),
        ("--output none/x -- true {batch}", "Cannot write"),
    ],
)
def test_bad_usage_is_refused_before_any_trial(capsys, arguments, said):
    Path("kept").write_text("mine")
    assert main(["tune", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert said in error and "Trial" not in error and Path("kept").read_text() == "mine"


def test_the_text_warns_first_fits_80_columns_and_ends_with_the_command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = ["batch={batch}", "--token=hunter2", "note=a b\x1b[2J"]
    assert main(["tune", "--ascii", "--memory-limit", "2G", "--try", "batch=16,64,128", "--", *JOB, *words]) == 0
    out, error = capsys.readouterr()
    *lines, command = out.splitlines()
    assert error.index("side effects included") < error.index("Trial 1")
    assert out.isascii() and "?" not in out and max(map(len, lines)) <= 80
    assert "Use batch 64" in out and "Samples a second against memory" in out and "changes convergence" in out
    assert command.endswith(" batch=64 '--token=***' $'note=a b\\x1b[2J'")


def test_torch_without_the_probe_is_noticed_and_a_slow_start_is_waited_for(tune, monkeypatch):
    monkeypatch.setattr(runner, "PROBE_CHECK_INTERVAL_S", 0.02)
    Path("libtorch.so").write_text("stands in for it")
    script = "import mmap, time; f = open('libtorch.so', 'r+'); m = mmap.mmap(f.fileno(), 0); time.sleep(600)"
    for start, budget, code in (
        ([sys.executable, "-I"], 60, "trial-no-steps"),
        (["env", "PYTHONPATH=src", sys.executable], 1, "budget-spent"),
    ):
        result = tune(f"--budget {budget}", "-c", script, "{batch}", job=start, status=2)
        assert result["error"]["code"] == code


def test_a_stuck_trial_is_ended_and_the_search_goes_on(tune, monkeypatch):
    monkeypatch.setattr("gputop.commands.tune.command.STALL_FACTOR", 1)
    monkeypatch.setattr("gputop.commands.tune.command.STALL_BUDGET_SHARE", 0.0005)
    assert outcomes(tune("--try batch=16,64", "batch={batch}", "hang=16")) == {16: "ok", 64: "no-steps"}


@pytest.mark.parametrize("numbers", [[signal.SIGINT] * 2, [signal.SIGTERM, signal.SIGHUP], [signal.SIGKILL]])
def test_no_signal_leaves_a_process_or_a_file_behind(scratch, numbers):
    script = f'[ {{batch}} = 16 ] || extra="stubborn=1 reports=0"; {shlex.join(JOB)} batch={{batch}} $extra'
    command = [*GPUTOP, "tune", "--try", "batch=16,64", "--", "sh", "-c", script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(
        command, **pipes, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as tuner:
        wait_until(lambda: Path("started").exists() and len(started()) == 3)
        for number in numbers:
            os.killpg(tuner.pid, number)
            time.sleep(0.1)
        out = tuner.stdout.read()
    if numbers == [signal.SIGKILL]:
        wait_until(lambda: not any(scratch.iterdir()))
    else:
        assert tuner.returncode == 128 + numbers[0] and "Use batch 16" in out and "cut short" in out
    assert not any(map(psutil.pid_exists, started()))


def test_on_a_gpu_it_names_another_job_and_keeps_a_margin_of_the_free_memory():
    done = run("tune", "--json", "--max-batch", 64, "--", *JOB, "batch={batch}", under=rig("h100-small-bf16", at=20))
    result = json.loads(done.stdout)
    assert "GPU 0 is in use by another job" in done.stderr and "another job" in " ".join(result["notes"])
    assert 72_000 * MIB < result["memory_limit_bytes"] < (81_559 - 6100) * MIB


def test_without_a_driver_a_cpu_job_may_not_take_all_the_hosts_memory():
    room = machine.Machine().free_memory(ProbeFacts(1, device="cpu"))
    assert room.source == "host" and room.ceiling_bytes < room.limit_bytes < psutil.virtual_memory().total


def test_a_single_trial_is_not_called_the_fastest(capsys):
    assert main(["tune", "--try", "batch=32", "--", *JOB, "batch={batch}"]) == 0
    assert "the only setting that was measured" in " ".join(capsys.readouterr().out.split())
