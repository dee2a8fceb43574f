import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gputop.collectors.jobs import feed
from gputop.collectors.jobs.process_list import gpu_index_of
from gputop.collectors.jobs.processes import ProcessReader
from gputop.samples import Device, Gpu, Host, MigInstance, Placement, Process, Sample, Usage
from gputop.scope import Scope
from tests.support import ROOT

STEPPER = [sys.executable, "-S", str(ROOT / "tests/stepper.py")]
NO_SUCH_PID = 2**22 + 1
TWO_RANKS = f"""import os, subprocess
ranks = [subprocess.Popen({STEPPER} + ["late=true"], env=os.environ | {{"RANK": rank}}) for rank in "01"]
[rank.wait() for rank in ranks]"""


@pytest.fixture
def start():
    """Starts a command as `gputop run` would, or `in_code` as one with the probe in its own code."""
    started = []

    def start(*words, in_code=False, lines=1):
        folder = feed.make_feed_folder() if in_code else feed.make_run_folder()
        environment = os.environ | {"GPUTOP_FEED": str(folder)}
        job = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        started.append(job)
        if not in_code:
            feed.write_run(
                folder, feed.RunCommand(job.pid, time.time(), "the command", (os.getpid(),), feed.pid_space())
            )
        job.folder, job.pids = folder, sorted(int(job.stdout.readline()) for _ in range(lines))
        return job

    yield start
    for job in started:
        job.kill()
        job.stdin.close()
        job.stdout.close()
        job.wait()


def finish(job):
    job.stdin.close()
    job.wait()


def reader():
    return ProcessReader(own_namespace=False)


def heard(census):
    assert {probe.facts.pid for probe in census.probes} <= {process.pid for process in census.processes}
    assert [usage.pid for usage in census.usage] == [process.pid for process in census.processes]
    return [(probe.facts.pid, probe.counts.steps, probe.counts.ended) for probe in census.probes]


def plant(folder, pid, age_s=0, ended=False):
    path = folder / f"{pid}.json"
    path.write_text(json.dumps({"schema": feed.SCHEMA, "facts": {"pid": pid}, "counts": {"ended": ended}}))
    for each in (path, folder):
        os.utime(each, (time.time() - age_s,) * 2)
    return path


@pytest.mark.parametrize("in_code", [False, True])
def test_a_probed_process_on_no_gpu_is_a_job_and_gives_its_last_report_once_to_each_reader(start, in_code):
    job, readers = start(*STEPPER, in_code=in_code), [reader(), reader()]
    (running, _) = (each.read([], []) for each in readers)
    assert heard(running) == [(job.pid, 50, False)] and running.usage[0].rss_bytes
    assert running.processes[0].command.endswith("stepper.py")
    finish(job)
    for each in readers:
        last = each.read([], [])
        assert (heard(last), last.processes) == ([(job.pid, 60, True)], running.processes)
        assert not any(each.read([], []))


def test_a_probe_in_the_jobs_own_code_is_found_with_no_variable_set(start, monkeypatch):
    usual = feed.feed_folder()
    monkeypatch.setattr("gputop.collectors.jobs.probes.default_feed_folder", lambda: usual)
    job = start("env", "-u", "GPUTOP_FEED", *STEPPER, "late=true", in_code=True)
    plant(usual, job.pid)
    assert heard(reader().read([], [])) == [(job.pid, 0, False)]


def test_a_process_that_is_killed_ends_on_the_report_that_it_had_written(start):
    job, watching = start(*STEPPER), reader()
    watching.read([], [Placement(job.pid, 0, 2**30)])
    job.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)  # a zombie, which the driver still lists
    assert heard(watching.read([], [Placement(job.pid, 0)])) == [(job.pid, 50, True)]
    assert heard(watching.read([], [])) == []


def test_a_process_that_was_never_seen_alive_is_heard_by_those_who_were_there(start):
    there = reader()
    finish(job := start(*STEPPER))
    last = there.read([], [])
    assert heard(last) == [(job.pid, 60, True)] and last.processes[0].command == "the command"
    assert not any(ProcessReader(False, since_s=time.time() + 1).read([], []))


@pytest.mark.parametrize("glimpsed", [True, False])
def test_ranks_that_step_and_end_between_two_looks_are_still_one_job(start, glimpsed):
    Path("torchrun").write_text(TWO_RANKS)
    watching, job = reader(), start(sys.executable, "-S", "torchrun", lines=2)
    assert not glimpsed or not any(watching.read([], []))
    finish(job)
    last = watching.read([], [])
    assert heard(last) == [(pid, 60, True) for pid in job.pids]
    assert len({process.job for process in last.processes}) == 1
    assert last.processes[0].command.endswith("torchrun" if glimpsed else "the command")


def test_a_shell_that_becomes_its_last_command_is_named_after_that(start):
    stepper = " ".join(STEPPER)
    job, watching = start("sh", "-c", f"head -n 1 | {stepper}; exec {stepper} batch_size=7"), reader()
    watching.read([], [])
    job.stdin.write(b"\n")
    job.stdin.flush()
    job.stdout.readline()
    (command,) = (process.command for process in watching.read([], []).processes if process.pid == job.pid)
    assert command == f"{stepper} batch_size=7"


def test_a_report_is_never_pinned_on_another_process_with_its_pid(start):
    watching = ProcessReader(False, since_s=0)
    job = start("sh", "-c", "echo $$; exec cat")
    plant(job.folder, job.pid, age_s=60)  # by one that had the pid before
    plant(feed.feed_folder(), job.pid)  # by one in another container
    foreign = feed.make_run_folder()
    feed.write_run(foreign, feed.RunCommand(job.pid, time.time(), "theirs", (), "another container"))
    plant(foreign, job.pid, ended=True)
    census = watching.read([], [Placement(job.pid, 0)])
    assert heard(census) == [] and [process.command for process in census.processes] == ["cat"]


def test_a_job_in_a_pid_namespace_of_its_own_is_found_under_its_pid_here(start):
    unshare = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("no user namespaces here")
    job = start(*unshare, *STEPPER)
    census = reader().read([], [])
    assert job.pids == [1] and heard(census) == [(census.processes[0].pid, 50, False)]
    assert census.processes[0].ancestors[0] == job.pid


def test_only_what_no_reader_can_still_want_is_cleaned_up(start):
    folder, waiting = feed.make_feed_folder(), start("sh", "-c", "echo $$; exec cat")
    finish(recent := start(*STEPPER))
    finish(old := start(*STEPPER))
    notes = folder / "7.json"
    notes.write_text("not a report")
    for path in (old.folder, waiting.folder, notes):
        os.utime(path, (time.time() - 7200,) * 2)
    kept = plant(folder, NO_SUCH_PID, age_s=60)
    plant(folder, NO_SUCH_PID + 1, age_s=7200)
    reader().read([], [])
    assert set(folder.iterdir()) == {waiting.folder, recent.folder, notes, kept}


def test_a_feed_that_others_can_write_to_is_not_read(start):
    start(*STEPPER)
    feed.feed_folder().chmod(0o777)
    assert not any(reader().read([], []))


def test_where_the_drivers_pids_are_the_hosts_the_probe_says_which_gpu(start):
    gpus = [Gpu(Device(index, f"GPU-{index}abc")) for index in range(2)]
    job = start(*STEPPER, 'device="cuda"', 'gpu_uuid="1abc"')
    listed = [Placement(NO_SUCH_PID + index, index, 2**30 * (index + 1)) for index in range(2)]
    census = ProcessReader(own_namespace=True).read(gpus, listed)
    others = [placed for placed in census.placements if placed.gpu == 0]  # another test's process may be inferred there
    assert set(census.placements) - set(others) == {Placement(job.pid, 1, 2**31, attribution="probe")}
    assert others and job.pid not in {placed.pid for placed in others}


@pytest.mark.parametrize(
    ("scope", "pids"), [({"pid": 1}, [1]), ({"pid": 2}, [2]), ({"only": [0]}, [2]), ({"only": [0], "pid": 1}, [1])]
)
def test_a_job_on_no_gpu_is_in_scope_when_it_is_asked_for(scope, pids):
    processes = Process(1, "cpu"), Process(2, "gpu")
    sample = Sample(0, Host(), (Gpu(Device(0)),), processes, (Usage(1), Usage(2)), (Placement(2, 0),))
    assert [process.pid for process in Scope(**scope).narrow(sample).processes] == pids


def test_a_probe_on_a_mig_instance_is_placed_on_its_gpu():
    gpus = [Gpu(Device(0, uuid="GPU-0a")), Gpu(Device(1, uuid="GPU-1b"), mig=(MigInstance(7, uuid="MIG-2c"),))]
    assert [gpu_index_of(uuid, gpus) for uuid in ("GPU-0a", "GPU-2c", "GPU-3d", None)] == [0, 1, None, None]
