"""Terminals and accounts that lack something."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from nvmlrig.terminal import Terminal

from tests.screens.test_terminal import PATIENCE_S, User, user_of
from tests.support import GPUTOP, report, rig, run


@pytest.mark.parametrize("starter", [[], ["setsid", "--wait"]], ids=["with a hang-up", "with no signal at all"])
def test_when_the_terminal_goes_gputop_ends_and_the_export_is_whole(starter):
    shell = ["sh", "-c", 'trap "" HUP; "$@"; exit $?', "sh"] * bool(starter)
    with Terminal([*shell, "env", *starter, *rig("idle-holder"), *GPUTOP, "--export", "out.gz"]) as terminal:
        User(terminal, 160, 48).sees("ipykernel")
        below = psutil.Process(terminal.pid).children(recursive=True)
        (monitor,) = (each for each in below if each.cmdline()[: len(GPUTOP)] == GPUTOP)
        os.dup2(null := os.open(os.devnull, os.O_RDWR), terminal.fd)  # which closes the terminal's far end
        os.close(null)
        _, alive = psutil.wait_procs([monitor], PATIENCE_S / 3)
        for each in alive:
            each.kill()
    assert not alive and report("replay", "out.gz")["notes"] == []


def test_every_page_opens_in_20_by_5_with_the_c_locale_and_a_home_that_is_no_folder(monkeypatch):
    for name in "XDG_CONFIG_HOME", "XDG_STATE_HOME", "PYTHONIOENCODING":
        monkeypatch.delenv(name)
    monkeypatch.setenv("NVML_RIG_CACHE", os.environ.get("NVML_RIG_CACHE", str(Path.home() / ".cache/nvml-rig")))
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setenv("LC_ALL", "C")
    with user_of("faults/wedged", size=(20, 5)) as user:
        user.sees("gputop")
        for key in "\t\t\t\t\tE?a\rewjT/x":
            user.types(key, "gputop")
        assert user.leaves("\x03") == 0


def test_a_dumb_terminal_gets_one_frame_with_no_escape_sequence():
    with Terminal(["env", "TERM=dumb", *rig("t4-saturated"), *GPUTOP], 80, 24) as terminal:
        user = User(terminal, 80, 24)
        assert user.leaves("") == 0
    assert b"Utilization" in user.raw and b"\x1b" not in user.raw


@pytest.mark.parametrize("locale, is_ascii", [("C", True), ("C.UTF-8", False)])
def test_the_c_locale_gets_ascii(monkeypatch, locale, is_ascii):
    monkeypatch.delenv("LC_ALL", raising=False)
    monkeypatch.setenv("LANG", locale)
    assert run("--demo", "leak", "--duration", 3).stdout.isascii() == is_ascii


def test_an_account_with_no_name_and_no_home_can_watch(monkeypatch):
    for name in "XDG_CONFIG_HOME", "XDG_STATE_HOME":
        monkeypatch.delenv(name)
    nameless = "import pwd, runpy; pwd.getpwuid = {}.__getitem__; runpy.run_module('gputop', run_name='__main__')"
    forget = ["env", "-u", "HOME", "-u", "USER", "-u", "LOGNAME", sys.executable, "-c", nameless]
    done = subprocess.run([*rig("t4-saturated"), *forget, "-1", "-u"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "python" in done.stdout


@pytest.mark.parametrize("redirection, status", [(">&-", 0), ("<&-", 0), (">/dev/full", 2)])
def test_a_closed_or_full_stream_gives_no_traceback(redirection, status):
    assert run("--demo", "leak", "--duration", 3, under=["sh", "-c", f'"$@" {redirection}', "sh"]).returncode == status


def test_the_first_frame_waits_for_neither_the_predictor_nor_the_readers_of_files_nor_the_printers():
    listing = "import sys, gputop.cli.main, gputop.commands.monitor, gputop.cli.live_monitor, gputop.cli.screen, "
    listing += "gputop.screens.host.overview; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    unwanted = (
        "gputop.estimate.speed",
        "gputop.recording.snapshot",
        "gputop.render.json_report",
        "gputop.render.fleet",
        "yaml",
    )
    assert "textual.app" in loaded and not [name for name in loaded if name.startswith(unwanted)]


def test_a_check_whose_reader_has_gone_does_not_pass():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*GPUTOP, "advise", "--demo", "starved", "--duration", "60", "--fail-on=warning"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_busy_screen_ends_with_its_terminal_when_gputop_leads_the_session():
    with Terminal([*GPUTOP, "--demo", "starved", "--speed", "100"]) as terminal:
        assert terminal.wait_for("Utilization", PATIENCE_S)
        os.dup2(null := os.open(os.devnull, os.O_RDWR), terminal.fd)
        os.close(null)
        deadline = time.monotonic() + PATIENCE_S / 3
        while psutil.Process(terminal.pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_the_screen_does_not_need_standard_error():
    with Terminal(["sh", "-c", 'exec "$@" 2>/dev/null', "sh", *GPUTOP, "--demo", "leak"]) as terminal:
        assert terminal.wait_for("Utilization", PATIENCE_S)
