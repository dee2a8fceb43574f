import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from gputop.cli import wait_for_advice
from gputop.cli.command_line import with_separator
from gputop.cli.main import main
from gputop.collectors import live
from gputop.collectors.gpus import makers
from gputop.commands.run.missing_probe import PythonProcess, why_no_probe
from gputop.errors import SourceError
from tests.support import GPUTOP, ROOT, rig, run

STEPPER = [sys.executable, "-S", str(ROOT / "tests/stepper.py")]
QUIET = {"stdin": subprocess.DEVNULL}
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def no_driver(_):
    raise SourceError("no-driver", "No NVIDIA driver.")


def test_the_summary_the_report_and_the_snapshot_have_each_job_of_a_script(capsys):
    script = f"{shlex.join(STEPPER)}; {shlex.join(STEPPER)} batch_size=64; exit 7"
    files = "--output", "o.json", "--export", "e.jsonl.gz"
    done = run("run", *files, "--fail-on", "warning", "sh", "-c", script, **QUIET)
    pids = [int(line) for line in done.stdout.splitlines()]
    assert (done.returncode, len(pids)) == (7, 2)
    assert "Exit status 7" in done.stderr and "batch 64" in done.stderr and "num_workers=" in done.stderr
    found = json.loads(Path("o.json").read_text())
    jsonschema.validate(found, json.loads((ROOT / "gputop/schemas/report.schema.json").read_text()))
    assert [(job["pids"], job["probe"]["steps"]) for job in found["jobs"]] == [([pid], 60) for pid in pids]
    assert all(job["ended_s"] is not None for job in found["jobs"]) and found["run"]["exit_status"] == 7
    assert main(["replay", "e.jsonl.gz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["jobs"] == found["jobs"]
    assert main(["replay", "e.jsonl.gz", "--json", "-p", str(pids[1])]) == 0
    assert [job["probe"]["batch_size"] for job in json.loads(capsys.readouterr().out)["jobs"]] == [64]


def test_on_a_shared_machine_only_the_jobs_own_gpu_is_reported_and_advice_can_fail_it():
    scenario = 'gpus = { t4 = 2 }\nprocess = [{ command = "python theirs.py", gpu = 0, memory_mib = 900 }]'
    uuid = "import pynvml as n; n.nvmlInit(); print(n.nvmlDeviceGetUUID(n.nvmlDeviceGetHandleByIndex(1)))"
    job = f"""{shlex.join(STEPPER)} 'device="cuda"' gpu_uuid=\\"$({sys.executable} -c '{uuid}')\\" """
    done = run("run", "--json", "--price", 2, "--fail-on", "info", "--", "sh", "-c", job, under=rig(scenario), **QUIET)
    found = json.loads(done.stderr)
    assert [(gpu["index"], gpu["usd_per_hour"]) for gpu in found["gpus"]] == [(1, 2)]
    assert [(job["gpus"], job["probe"]["steps"]) for job in found["jobs"]] == [([1], 60)]
    assert (done.returncode, found["run"]["exit_status"]) == (1, 0)


def test_without_a_driver_other_terminals_work_for_as_long_as_a_probed_job_runs(capsys, monkeypatch):
    def ask(*words):
        return main([*words, "--json"]), json.loads(capsys.readouterr().out)

    monkeypatch.setattr(makers.NvidiaBackend, "__init__", no_driver)
    monkeypatch.setattr(wait_for_advice, "MIN_WATCH_WITHOUT_GPU_S", 0.2)
    with subprocess.Popen([*GPUTOP, "run", "--", *STEPPER], **PIPES) as gputop:
        pid = int(gputop.stdout.readline())
        while ask()[0]:  # the job may be quicker than gputop's note of it
            assert gputop.poll() is None
        for words in ([], ["-p", str(pid)], ["-p", str(gputop.pid)], ["-u"], ["advise", "--interval", "0.1"]):
            status, found = ask(*words)
            assert (status, [job["pids"] for job in found["jobs"]]) == (0, [[pid]])
            assert "no NVIDIA driver" in found["notes"][0]
        assert found["duration_s"] < 20 and found["advice"][0]["rule"] == "input-starved"
        os.kill(pid, signal.SIGKILL)
        assert "Ended by SIGKILL" in gputop.communicate()[1].decode()
    assert ask()[0] == 3


def test_without_a_driver_advise_waits_for_a_job_that_is_still_starting_and_ends_with_it(capsys, monkeypatch):
    monkeypatch.setattr(makers.NvidiaBackend, "__init__", no_driver)
    monkeypatch.setattr(live, "PROCESSES_EVERY_S", 0.1)
    with subprocess.Popen([*GPUTOP, "run", "--", *STEPPER, "late=true"], **PIPES) as gputop:
        while main(["--once"]):
            assert gputop.poll() is None
        capsys.readouterr()
        monkeypatch.setattr(wait_for_advice.Progress, "show", lambda *_: gputop.stdin.close())
        assert main(["advise", "--interval", "0.1", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert [job["probe"]["steps"] for job in found["jobs"]] == [60] and found["duration_s"] < 20


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--output", "taken"], "exists already"),
        (["--export", "taken"], "exists already"),
        (["--output", "missing/o.json"], "No such file"),
        (["--export", ".", "--force"], "Is a directory"),
        (["--output", "new", "--export", "./new"], "a file each"),
        (["--export", "-"], "Standard output is the command's"),
        (["--config", "missing.yaml"], "no such file"),
        (["--duration", "0"], "takes no --duration"),
        (["--json", "--output", "taken"], '{"error": {"code": "file-exists"'),
    ],
)
def test_bad_flags_are_refused_before_the_command_starts(capsys, flags, problem):
    Path("taken").write_text("mine")
    assert main(["run", *flags, "--", "touch", "started", "--json"]) == 2
    said = capsys.readouterr()
    assert not said.out and problem in said.err and said.err.startswith("{") == ("--json" in flags)
    assert sorted(os.listdir()) == ["config", "taken"] and Path("taken").read_text() == "mine"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("run python t.py --json", "run -- python t.py --json"),
        ("--price 2 run --output run --force make run -- x", "--price 2 run --output run --force -- make run -- x"),
        ("run --export e -- python t.py", None),
        ("replay run", None),
        ("tune -- make run x", None),
    ],
)
def test_the_command_starts_at_its_first_word_if_the_dashes_are_left_out(typed, meant):
    assert " ".join(with_separator(typed.split())) == (meant or typed)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("/usr/bin/python3 -uE t.py", "python -E skips it"),
        ("python t.py -I", "saw no process load PyTorch"),
        ("python t.py PYTHONPATH=src", "saw no process load PyTorch"),
        ("sh -c PYTHONPATH=$PYTHONPATH:src", "saw no process load PyTorch"),
        ("env PYTHONPATH=src python t.py", "replaces PYTHONPATH"),
        ("env -i python t.py", "replaces PYTHONPATH"),
        ("docker run image", "does not pass through docker"),
    ],
)
def test_a_missing_probe_is_explained(command, cause):
    assert cause in why_no_probe(command.split())


def test_a_helper_without_the_probe_is_not_blamed_if_pytorch_ran_with_it():
    helper, job = PythonProcess(1, False, "was started with -I, which skips it"), PythonProcess(2, True, None)
    assert "-I" in why_no_probe(["make"], [helper])
    assert "PyTorch was loaded" in why_no_probe(["make"], [helper, job])


# The job waits until gputop has looked at it, which this gputop tells through a file.
TELLS_OF_ITS_LOOKS = """
import pathlib, gputop.cli.main as main, gputop.commands.run.missing_probe as missing
look = missing.python_processes
missing.python_processes = lambda pid: (found := look(pid), found and pathlib.Path("seen").touch())[0]
main.run()
"""
WAITS_TO_BE_SEEN = "import os, time\nwhile not os.path.exists('seen'): time.sleep(0.01)\ntime.sleep(0.2)"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export PYTHONPATH=src; {python} job.py", "was started with PYTHONPATH replaced"),
        ("export PYTHONPATH=$PYTHONPATH:src; {python} job.py", "saw no process load PyTorch"),
    ],
)
def test_a_script_that_keeps_the_probe_out_is_seen_to(line, cause):
    Path("job.py").write_text(WAITS_TO_BE_SEEN)
    Path("train.sh").write_text(line.format(python=sys.executable))
    words = [sys.executable, "-c", TELLS_OF_ITS_LOOKS, "run", "--json", "sh", "train.sh"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert cause in json.loads(done.stderr)["notes"][-1]


FAULTS = {
    "crash": "import gputop.commands.run.watcher as w; w.watch = None",
    "killed": "import os, gputop.commands.run.watcher as w; w.watch = lambda *_: os.kill(os.getpid(), 9)",
    "stuck": "import time, gputop.commands.run as r, gputop.commands.run.watcher as w; r.FINISH_TIMEOUT_S = 0.1; "
    "w.watch = lambda *_: time.sleep(60)",
    "stopped early": "import gputop.advisor.session.session as s; s.Session.add = None",
    "driver hangs": "import time, gputop.collectors.gpus.makers as m; m.START_TIMEOUT_S = 0.1; "
    "m.NvidiaBackend.__init__ = lambda _: time.sleep(60)",
    "none": "pass",
}


@pytest.mark.parametrize(
    ("fault", "flags", "own_status", "status", "said"),
    [
        ("crash", "--fail-on warning", 0, 3, "--fail-on cannot pass: the monitoring crashed"),
        ("killed", "--fail-on warning", 5, 5, "the monitoring crashed"),
        ("stuck", "--fail-on warning", 0, 3, "--fail-on cannot pass: the monitoring did not finish in time"),
        ("stopped early", "--fail-on warning", 0, 3, "--fail-on cannot pass: the monitoring stopped early"),
        ("driver hangs", "--fail-on warning", 0, 3, "--fail-on cannot pass: the GPUs could not be read"),
        ("killed", "--json", 0, 0, "the monitoring crashed"),
        ("killed", "--output o.json", 0, 2, "o.json may be missing"),
        ("none", "--output /dev/full", 0, 2, "No space left"),
        ("none", "--export /dev/full", 0, 2, "No space left"),
        ("none", "--export /dev/full", 5, 5, "No space left"),
    ],
)
def test_a_run_does_not_succeed_without_the_check_or_file_that_was_asked_for(fault, flags, own_status, status, said):
    gputop = [sys.executable, "-c", f"{FAULTS[fault]}; import gputop.cli.main as m; m.run()"]
    words = [*gputop, "run", *flags.split(), "sh", "-c", f"exit {own_status}"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert done.returncode == status and said in done.stderr, done.stderr


def test_each_of_two_models_has_its_own_figures_in_the_summary_the_report_and_the_snapshot(capsys):
    first = {"model_number": 1, "steps": 100, "timed_steps": 98, "timed_s": 2.94, "samples": 784, "batch_size": 8}
    facts = {"model_number": 2, "earlier_models": [first], "flops_unknown_reason": "it runs a kernel of its own"}
    words = [f"{name}={json.dumps(value)}" for name, value in facts.items()]
    done = run("run", "--output", "o.json", "--export", "e.jsonl.gz", *STEPPER, *words, **QUIET)
    assert "60 steps of model 2" in done.stderr and "100 steps of 30.0 ms; 267 samples/s; batch 8" in done.stderr
    assert "FLOPs unknown: it runs a kernel of its own" in done.stderr
    found = json.loads(Path("o.json").read_text())
    jsonschema.validate(found, json.loads((ROOT / "gputop/schemas/report.schema.json").read_text()))
    probe = found["jobs"][0]["probe"]
    [earlier] = probe["earlier_models"]
    assert (probe["steps"], probe["step_s"], probe["batch_size"]) == (60, 0.1, 32)
    assert (earlier["steps"], earlier["step_s"], earlier["batch_size"]) == (100, 0.03, 8)
    assert main(["replay", "e.jsonl.gz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["jobs"] == found["jobs"]


def test_a_check_does_not_pass_a_job_whose_probe_switched_itself_off():
    done = run("run", "--fail-on", "critical", *STEPPER, 'fault="KeyError: 1"', **QUIET)
    assert done.returncode == 3 and "the probe could not watch all" in done.stderr
