"""Processes that end, hide or give up their pid: nothing is pinned on the wrong one."""

import os
import pwd
import subprocess
from itertools import count

import psutil
import pytest

from gputop.collectors.host import procfs
from gputop.collectors.host.procfs import own_user
from gputop.collectors.jobs import proctree
from gputop.collectors.jobs.processes import ProcessReader
from gputop.samples import Device, Gpu, Placement
from tests.support import MIB

GPUS = [Gpu(Device(0, minor=0))]
GHOST = 4_200_000


@pytest.fixture
def sleeper(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("GPUTOP_DEV_DIR", str(tmp_path))
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def seen(reader, *pids):
    census = reader.read(GPUS, [Placement(pid, 0, 5 * MIB) for pid in pids])
    assert [usage.pid for usage in census.usage] == [process.pid for process in census.processes]
    assert {placed.pid for placed in census.placements} <= {process.pid for process in census.processes}
    return {process.pid: process for process in census.processes}


def test_a_process_may_end_before_any_one_of_its_files_is_read(sleeper, monkeypatch):
    commands = set()
    for reads_left in count():
        left = [reads_left]

        def vanishing(real, left=left):
            def opened(path, *arguments, **options):
                if str(path).startswith(f"/proc/{sleeper.pid}/"):
                    left[0] -= 1
                    if left[0] < 0:
                        raise ProcessLookupError(path)
                return real(path, *arguments, **options)

            return opened

        with monkeypatch.context() as patch:
            patch.setattr(os, "open", vanishing(os.open))
            patch.setattr("builtins.open", vanishing(open))
            reader = ProcessReader(own_namespace=False)
            commands |= {each.command for _ in range(2) for each in seen(reader, sleeper.pid).values()}
        if left[0] >= 0:
            break
    assert reads_left > 5 and commands == {None, "[sleep]", "sleep 60"}


def test_a_zombie_is_shown_as_one_with_no_memory(sleeper):
    sleeper.kill()
    os.waitid(os.P_PID, sleeper.pid, os.WEXITED | os.WNOWAIT)
    census = ProcessReader(own_namespace=False).read(GPUS, [Placement(sleeper.pid, 0)])
    assert (census.processes[0].command, census.usage[0].rss_bytes) == ("[sleep] <defunct>", None)


def test_a_uid_with_no_name_is_its_number(sleeper, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    procfs.user_name.cache_clear()
    names = seen(ProcessReader(False), sleeper.pid)[sleeper.pid].user, own_user()
    procfs.user_name.cache_clear()
    assert names == (str(os.geteuid()),) * 2


def test_a_long_command_and_a_large_environment_are_read_whole():
    words, large = ["sh", "-c", "echo; read line", "a b", "x" * 70_000], {"FIRST": "=" * 65_529, "RANK": "3"}
    with subprocess.Popen(words, env=large, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert (procfs.read_argv(child.pid), procfs.read_environment(child.pid)) == (words, large)


def test_another_users_process_is_believed_in_a_container_only_if_the_drivers_pids_are_local(sleeper, monkeypatch):
    def denied(*_):
        raise PermissionError

    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: denied() if str(path).endswith("/fd") else listdir(path))
    monkeypatch.setattr(proctree, "read_environment", lambda _: {})
    assert seen(ProcessReader(True), sleeper.pid)[sleeper.pid].command == "sleep 60"
    assert seen(ProcessReader(True), sleeper.pid, GHOST)[sleeper.pid].command is None


@pytest.mark.parametrize("holds_the_gpu", [False, True])
def test_a_pid_that_is_reused_between_two_readings_is_another_process(sleeper, monkeypatch, holds_the_gpu):
    reader = ProcessReader(own_namespace=False)
    before = seen(reader, sleeper.pid)[sleeper.pid]

    def reborn(pid):
        stat = procfs.read_stat(pid)
        return stat._replace(start_ticks=stat.start_ticks + 1000) if pid == sleeper.pid else stat

    monkeypatch.setattr(proctree, "read_stat", reborn)
    monkeypatch.setattr(
        "gputop.collectors.jobs.holders.DeviceHolders.open_minors", lambda *_: {0} if holds_the_gpu else set()
    )
    for _ in range(2):  # the driver goes on listing the pid
        after = seen(reader, sleeper.pid)
        assert [each.job != before.job for each in after.values()] == [True] * holds_the_gpu


def test_a_name_with_brackets_and_spaces_does_not_shift_the_figures(tmp_path):
    (program := tmp_path / "a) R 1 (b").symlink_to("/bin/sleep")
    with subprocess.Popen(["sleep", "60"], executable=program) as process:
        stat = procfs.read_stat(process.pid)
        started_s = psutil.Process(process.pid).create_time()
        process.kill()
    assert (stat.name, stat.parent_pid, stat.started_s) == (
        "a) R 1 (b",
        os.getpid(),
        pytest.approx(started_s, abs=0.02),
    )


def test_a_scan_reports_changes_only_in_the_families_that_it_watches(sleeper):
    of_parent, of_sibling = proctree.ProcessTree(), proctree.ProcessTree()
    assert [of_parent.scan({os.getpid()}), of_sibling.scan({sleeper.pid})] == [True, True]
    with subprocess.Popen(["sleep", "60"]) as child:
        began = of_parent.scan({os.getpid()}), of_sibling.scan({sleeper.pid})
        is_known = child.pid in of_sibling.by_pid
        child.kill()
    assert (began, is_known, of_parent.scan({os.getpid(), child.pid})) == ((True, False), True, True)
