"""-p on a job that is on no GPU, on a machine without a driver."""

import json
import subprocess
import sys

import psutil
import pytest

from gputop.cli.main import main
from gputop.collectors.jobs.progress.reader import ProgressReader
from tests.support import report

WAIT = "import sys; print(flush=True); sys.stdin.read()"
FORKS = "import os, sys; os.fork() and print(flush=True); sys.stdin.read()"


@pytest.fixture
def start():
    """Return a function that starts a command, and waits until it has printed that many lines."""
    started = []

    def start_and_wait(*command, lines=1):
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        for _ in range(lines):
            started[-1].stdout.readline()
        return psutil.Process(started[-1].pid)

    yield start_and_wait
    for process in started:
        process.communicate()


def pids_of_jobs(pid):
    return [job["pids"] for job in report("-p", pid)["jobs"]]


def test_a_reader_that_fails_costs_only_its_own_records_and_says_so(start, monkeypatch, capsys):
    monkeypatch.setattr(ProgressReader, "read", lambda *_: 1 / 0)
    job = start(sys.executable, "-c", WAIT)
    assert main(["advise", "-p", str(job.pid), "--json", "--duration", "0.1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["jobs"][0]["pids"] == [job.pid]
    assert (
        result["notes"].count("Reading the jobs' progress failed with ZeroDivisionError, which is a fault in gputop.")
        == 1
    )


def test_a_worker_leads_to_its_job(start):
    parent = start(sys.executable, "-c", FORKS)
    (worker,) = parent.children()
    assert pids_of_jobs(parent.pid) == pids_of_jobs(worker.pid) == [[parent.pid, worker.pid]]


def test_a_wrapper_leads_to_the_python_program_below_it(start):
    shell = start("sh", "-c", f"timeout 60 {sys.executable} -c '{WAIT}'; true")
    assert pids_of_jobs(shell.pid) == [[shell.children(recursive=True)[-1].pid]]


def test_a_command_that_hands_its_options_to_a_script_leads_to_that_script(start, tmp_path):
    script, command = tmp_path / "sft.py", tmp_path / "trl"
    script.write_text(WAIT)
    command.write_text(f"import subprocess, sys; subprocess.run([sys.executable, '{script}', *sys.argv[2:]])")
    parent = start(sys.executable, command, "sft", "--lr", "1")
    assert pids_of_jobs(parent.pid) == [[parent.children()[0].pid]]


def test_a_launchers_ranks_are_one_job(start, tmp_path):
    launcher = tmp_path / "torchrun"
    launcher.write_text(
        "import os, subprocess, sys\n"
        f"ranks = [subprocess.Popen([sys.executable, '-c', {WAIT!r}], env=os.environ | dict(RANK=r)) for r in '01']\n"
        "[rank.wait() for rank in ranks]"
    )
    process = start(sys.executable, str(launcher), lines=2)
    ranks = sorted(child.pid for child in process.children())
    assert pids_of_jobs(process.pid) == pids_of_jobs(ranks[1]) == [[process.pid, *ranks]]
