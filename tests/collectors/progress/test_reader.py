"""Finding and following the output of real processes."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gputop.collectors.host.procfs import read_stat
from gputop.collectors.jobs.proctree import LocalProcess
from gputop.collectors.jobs.progress.reader import ProgressReader
from gputop.collectors.jobs.watched_job import WatchedJob
from tests.support import GPUTOP, report

SCRIPT = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
signal.signal(signal.SIGUSR2, lambda *_: sys.exit())
out = open("own.log", "a") if "own" in sys.argv else sys.stdout
for step in (1, 2, 3):
    print(f"step {step}/90 loss 2.1", file=out, flush=True)
os.symlink(str(os.getpid()), sys.argv[1])
time.sleep(60)
"""
PRINTED = "".join(f"step {step}/90 loss 2.1\n" for step in (1, 2, 3))


def until(condition):
    for _ in range(1000):
        if result := condition():
            return result
        time.sleep(0.02)
    raise AssertionError("it never happened")


@pytest.fixture
def start():
    """Return a function that runs a shell line in which JOB is the script, and gives the job once it has printed."""
    Path("job.py").write_text(SCRIPT)
    shells, pids, names = [], [], map("pid{}".format, itertools.count())

    def start(line):
        name = next(names)
        line = line.replace("JOB", f"{shlex.quote(sys.executable)} -S job.py {name}")
        shells.append(subprocess.Popen(line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        until(Path(name).is_symlink)
        pids.append(int(os.readlink(name)))
        process = LocalProcess(pids[-1], read_stat(pids[-1]))
        return WatchedJob(name, [process], [process], {}, is_opened=True), shells[-1]

    yield start
    for pid in filter(read_stat, pids):
        os.kill(pid, signal.SIGKILL)
    for shell in shells:
        shell.communicate()


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("JOB > out.log", "out.log"),
        ("JOB >> nohup.out 2>&1", "nohup.out"),
        ("JOB | cat | tee tee.log", "tee.log"),
        ("JOB own > /dev/null", "own.log"),
    ],
)
def test_the_log_is_found(start, line, source):
    job, _ = start(line)
    reader = ProgressReader()
    until(lambda: [record.step for record in reader.read([job], time.time())] == [3])
    (record,) = reader.read([job], time.time())
    assert (record.source, record.total_steps) == (source, 90)


def test_a_slurm_tasks_log_is_that_of_its_srun(start, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", str(os.getpid()))
    Path("srun").symlink_to(shutil.which("cat"))
    job, _ = start("mkfifo f; ./srun f > slurm-7.out & SLURM_STEP_ID=0 JOB > f")
    reader = ProgressReader()
    assert until(lambda: reader.read([job], time.time()))[0].source == "slurm-7.out"


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_a_tmux_pane_is_read(start):
    job, _ = start("tmux -f /dev/null -S ./tmux new-session -d 'JOB'".replace("./tmux", str(Path("tmux").absolute())))
    reader = ProgressReader()
    (record,) = until(lambda: reader.read([job], time.time()))
    assert record.source == "tmux pane"


@pytest.mark.parametrize("line", ["exec JOB", "JOB | tee tee.log"])
def test_piped_output_stays_whole(start, line):
    job, shell = start(line)
    ProgressReader().read([job], time.time())
    os.kill(job.ranks[0].pid, signal.SIGUSR2)
    assert shell.stdout.read().decode() == PRINTED


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_log_that_two_jobs_share_gives_no_steps(start, is_listed):
    jobs = [start("JOB >> shared.log")[0] for _ in range(2)]
    watched = [job._replace(is_opened=False) for job in jobs] if is_listed else jobs[:1]
    assert ProgressReader().read(watched, time.time()) == ()


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (signal.SIGUSR1, ("exception", "ZeroDivisionError: division by zero")),
        (signal.SIGKILL, ("killed", None)),
        (signal.SIGTERM, ("cancelled", None)),
        (signal.SIGUSR2, ("finished", None)),
    ],
)
def test_the_ending_is_read_after_the_process_and_its_log_have_gone(start, number, ending):
    job, _ = start("exec JOB > out.log 2>&1")
    reader = ProgressReader()
    reader.read([job], time.time())
    Path("out.log").unlink()
    os.kill(job.ranks[0].pid, number)
    until(lambda: read_stat(job.ranks[0].pid).has_ended)
    (record,) = reader.read([], time.time())
    assert (record.ending, record.error) == ending


def test_a_job_that_leaves_the_list_alive_has_no_ending_and_is_forgotten(start):
    job, _ = start("JOB > out.log")
    reader = ProgressReader()
    reader.read([job], time.time())
    assert [record.ending for record in reader.read([], time.time())] == [None]
    assert reader.read([], time.time() + 600) == ()


def test_an_attached_jobs_death_is_reported_live_and_in_the_replay(start):
    job, _ = start("JOB > out.log 2>&1")
    pid = job.ranks[0].pid
    command = [*GPUTOP, "-p", str(pid), "--json", "--follow", "--interval", "0.2", "--export", "run.gputop.gz"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as gputop:
        assert '"total_steps":90' in gputop.stdout.readline().replace(" ", "")
        os.kill(pid, signal.SIGUSR1)
        assert "The job died of ZeroDivisionError" in gputop.stdout.read()
    replayed = report("advise", "run.gputop.gz")
    assert replayed["jobs"][0]["ending"] == {"how": "exception", "error": "ZeroDivisionError: division by zero"}
    assert [mark["rule"] for mark in replayed["marks"] if mark["severity"] == "critical"] == ["job-died"]
