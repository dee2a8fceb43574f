"""Children end with gputop, however gputop ends."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gputop.children.process import ChildProcess
from gputop.children.tree import ProcessTree

PARENT = """
import sys, time
from gputop.children.process import ChildProcess
child = ChildProcess(["sh", "-c", sys.argv[1]])
time.sleep(600)
"""


def wait_until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


def pid_in_file():
    wait_until(lambda: Path("pid").exists() and Path("pid").read_text().endswith("\n"))
    return int(Path("pid").read_text())


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("prelude", ["", "trap '' TERM;"])
def test_a_child_and_its_children_end_when_gputop_is_killed_even_if_they_ignore_sigterm(prelude):
    with subprocess.Popen([sys.executable, "-c", PARENT, f"{prelude} sleep 600 & echo $! > pid; wait"]) as parent:
        pid = pid_in_file()
        wait_until(lambda: psutil.Process(parent.pid).status() == psutil.STATUS_SLEEPING)
        wait_until(lambda: len(psutil.Process(parent.pid).children()) == 2)
        time.sleep(0.2)
        parent.kill()
    wait_until(lambda: not is_running(pid))


def test_many_children_share_one_watchdog_which_goes_with_the_last():
    before = set(psutil.Process().children())
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(ChildProcess(["sleep", "600"]))
        assert len(set(psutil.Process().children()) - before) <= 6
    assert set(psutil.Process().children()) <= before


def test_a_tree_ends_a_descendant_that_has_a_session_of_its_own(tmp_path):
    with ProcessTree(["sh", "-c", "setsid sleep 600 & echo $! > pid; exit 7"], tmp_path / "scratch") as tree:
        pid = pid_in_file()
        wait_until(lambda: tree.has_ended)
    assert tree.command_status == 7 and not is_running(pid)
