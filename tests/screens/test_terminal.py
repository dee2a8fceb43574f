"""The app in a real pseudo-terminal, on the stand-in driver."""

import contextlib
import fcntl
import os
import re
import signal
import struct
import termios
import time
from pathlib import Path

import psutil
import pyte
import pytest
from nvmlrig.terminal import Terminal

from tests.support import GPUTOP, RIG_SECRETS, SCENARIOS, report, rig

PATIENCE_S = 60
UP, DOWN, ESC = "\x1b[A", "\x1b[B", "\x1b"


class User:
    def __init__(self, terminal, columns, rows):
        self.terminal, self.screen, self.raw = terminal, pyte.Screen(columns, rows), b""
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(
            "".join(row[x].data for x in range(self.screen.columns))
            for row in map(self.screen.buffer.__getitem__, range(self.screen.lines))
        )

    def _read(self):
        data = self.terminal.read(time.monotonic() + 0.1)
        self.raw += data
        self._stream.feed(data)
        return data

    def sees(self, pattern):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := re.search(pattern, self.text)):
            assert self.terminal.open and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.text}"
            self._read()
        while self._read():  # the rest of the frame
            pass
        return found

    def types(self, keys, then):
        os.write(self.terminal.fd, keys.encode())
        return self.sees(then)

    def resizes(self, columns, rows):
        self.screen.resize(rows, columns)
        self.screen.reset()
        fcntl.ioctl(self.terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def leaves(self, keys="q"):
        os.write(self.terminal.fd, keys.encode())
        deadline = time.monotonic() + PATIENCE_S
        while self.terminal.open and time.monotonic() < deadline:
            self._read()
        self.modes = termios.tcgetattr(self.terminal.fd)
        assert b"Traceback" not in self.raw
        return self.terminal.close()[0]


@contextlib.contextmanager
def user_of(scenario, *arguments, at=25, size=(160, 48)):
    with Terminal([*rig(scenario, at), "env", "-u", "COLUMNS", "-u", "LINES", *GPUTOP, *arguments], *size) as terminal:
        yield User(terminal, *size)


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "driver-mismatch"])
def test_every_scenario_shows_every_screen(scenario):
    with user_of(scenario, size=(80, 24)) as user:
        user.sees(r"gputop .*(H100|A100|T4|RTX 4090)")
        user.types("\t", "Against this card's peaks")
        user.types("\t", "e environment")
        user.types("\t", "Esc back   c copy")
        user.types("\t", "Which GPU")
        user.types("\t", "─ Jobs")
        assert user.leaves() == 0


def test_every_documented_key_works_and_the_terminal_is_left_as_it_was():
    with user_of("h100x8-training") as user:
        user.sees(r" 7 .* 70\.0 .* 1980 ")
        for keys, then in [
            ("?", "─ Marks"),
            (ESC, "─ Jobs"),
            ("h", "─ Marks"),
            ("h", "─ Jobs"),
            ("+", "last 60 s"),
            ("-", "last 30 s"),
            ("jjjk" + UP, "GPU 1, last"),
            ("g", "GPU 2, last"),
            ("G", "GPU 1, last"),
            ("\r", "Enter job"),
            (ESC, "─ Jobs"),
            (".", "CPU▽"),
            (",", "Memory▽"),
            ("r", "Memory△"),
            ("\x1b[Ft", "└ rank 7 \\+2 workers"),
            ("f", "▸ +\\d+"),
            ("/nothing", "No job matches"),
            (ESC, "torch.distributed.run"),
            ("\x1b[H\x1b[6~ ", r"\* +\d+"),
            ("I", "Send SIGINT to 9 processes"),
            ("n", "─ Jobs"),
            ("T", "Send SIGTERM"),
            (ESC, "─ Jobs"),
            ("K", "Send SIGKILL"),
            ("\r", "─ Jobs"),
            ("\r", "─ Processes"),
            ("e", "SLURM_JOB_NAME +llm-pretrain"),
            ("a", "Not judged yet|Also checked"),
            ("c", "action to copy|clipboard"),
            ("\x1b[Z", "─ Processes"),
            ("w", "Which GPU"),
            ("\t\x1b[5~", "GPU 0, last"),
            ("\x1b[<0;30;8M\x1b[<0;30;8m", "GPU 3, last"),
        ]:
            user.types(keys, then)
        for size, then in [((20, 5), "gputop"), ((80, 24), "Mem /80 GiB"), ((200, 60), "─ Utilization")]:
            user.resizes(*size)
            user.sees(then)
        path = user.types("s", r"Saved .* to (\S+\.jsonl\.gz)")[1]
        assert user.leaves("\x03") == 0
    assert len(report("replay", path)["processes"]) == 8
    for mode in (b"1049", b"1000", b"1003", b"1006", b"2004"):
        assert user.raw.rindex(b"\x1b[?%sl" % mode) > user.raw.rindex(b"\x1b[?%sh" % mode)
    assert user.raw.rindex(b"\x1b[?25h") > user.raw.rindex(b"\x1b[?25l")
    leader, follower = os.openpty()
    assert user.modes == termios.tcgetattr(follower)
    os.close(leader)
    os.close(follower)


def test_the_whole_screen_comes_back_after_ctrl_l_and_after_a_stop_in_the_terminals_own_colours():
    sixteen_colours = ["env", "-u", "COLORTERM", "TERM=xterm"]
    with Terminal([*sixteen_colours, *GPUTOP, "--demo", "leak", "--at", "10s"], 80, 24) as terminal:
        user = User(terminal, 80, 24)
        user.sees(r"‖ paused(?s:.*)q quit")
        user.screen.reset()
        user.types("\x0c", r"SIMULATED(?s:.*)q quit")
        os.kill(terminal.pid, signal.SIGTSTP)
        os.waitid(os.P_PID, terminal.pid, os.WSTOPPED)
        user.sees("")  # all that it wrote before it stopped
        user.screen.reset()
        os.kill(terminal.pid, signal.SIGCONT)
        user.sees(r"SIMULATED(?s:.*)q quit")
    assert re.search(rb"\x1b\[0;[39]\dm", user.raw) and b"38;5" not in user.raw


def test_a_confirmed_signal_ends_only_the_selected_job_and_readonly_forbids_it():
    with user_of("a100-mig", "--readonly") as user:
        user.sees("train.py")
        user.types(DOWN * 2 + "K", "read-only")
    with user_of("a100-mig") as user:
        pids = [int(user.sees(rf"(\d+) .* python {name}\.py")[1]) for name in ("train", "serve")]
        user.types(DOWN * 2 + "T", "Send SIGTERM to 1 process")
        user.types("y", r"(?s)\A(?!.*train\.py).*serve\.py")
        assert [psutil.pid_exists(pid) for pid in pids] == [False, True]


def test_hostile_command_lines_stay_text_and_secrets_stay_masked():
    with user_of("crowded") as user:
        user.sees(re.escape("[/bold] [red]x[/] [@click=app.quit]y"))
        user.sees(re.escape(r"\x1b]0;RIG-TITLE\x07 \x1b[2J"))
        user.types("/serve.py\r\x1b[Fe", r"WANDB_API_KEY +\*\*\*")
        user.leaves()
    assert not any(text.encode() in user.raw for text in (*RIG_SECRETS, "\x1b]0;RIG", "\x1b[41m", "\u202e", "\x9b"))


def test_no_color_and_ascii_send_neither_colours_nor_other_characters(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with user_of("t4-saturated", "--ascii") as user:
        user.sees("- Utilization")
        user.leaves()
    assert user.raw.isascii() and not re.search(rb"\x1b\[[\d;]*([349][0-7]|[34]8;[\d;]+)m", user.raw)


def test_when_the_attached_job_ends_the_summary_stays_in_the_terminal():
    with user_of("a100-mig", "-p", "{pid:serve}") as user:
        os.kill(int(user.sees(r"pid (\d+) +python serve")[1]), signal.SIGTERM)
        assert user.leaves("") == 0
    assert b"The job has ended" in user.raw.rpartition(b"\x1b[?1049l")[2]


def test_a_hang_up_finishes_the_export():
    with user_of("idle-holder", "--export", "out.gz") as user:
        user.sees("ipykernel")
        os.kill(user.terminal.pid, signal.SIGHUP)
        user.leaves("")
    assert Path("out.gz").exists() and report("replay", "out.gz")["notes"] == []


def test_every_replay_key_works():
    with user_of("h100x8-idle", "--demo", "leak", size=(100, 30)) as user:
        user.sees("▶ 1×")
        for keys, then in [
            ("p", "‖ paused"),
            ("5", r"(4m59|5m00) / 10m00"),
            ("\x1b[C", r"5m(29|30) / 10m00"),
            ("\x1b[1;2C", r"5m(39|40) / 10m00"),
            ("\x1b[D", r"5m(09|10) / 10m00"),
            ("\x1b[1;2D", r"(4m59|5m00) / 10m00"),
            ("0", " 0s / 10m00"),
            (" ", "▶ 1×"),
            ("]", "▶ 2×"),
            ("[[", "▶ 0.5×"),
        ]:
            user.types(keys, then)
        assert user.leaves() == 0


@pytest.mark.parametrize("flags", [[], ["--ascii"]])
def test_the_palette_stays_whole_above_a_changing_page_and_leaves_no_trace(flags):
    with Terminal([*GPUTOP, "--demo", "leak", *flags], 80, 24) as terminal:
        user = User(terminal, 80, 24)
        user.sees("q quit")
        user.types("\x10", "Search for a command")
        user.sees(r"2m(09|[1-5]\d) / 10m00")
        assert "Search for a command" in user.text
        user.types("pause or", r"(?s)\A(?!.*Go to the).*Pause or resume")
        user.types("\r", r"(?s)\A(?!.*Pause or resume).* paused")
        after_palette = user.text
        user.screen.reset()
        user.types("\x0c", "q quit")
        assert user.text == after_palette
        assert user.leaves() == 0
    assert user.raw.isascii() or not flags
