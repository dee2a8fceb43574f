"""A command under `gputop run` behaves as it does alone, whatever becomes of gputop."""

import contextlib
import json
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gputop.cli.main import main
from gputop.collectors.jobs.control import is_alive
from gputop.collectors.jobs.feed import feed_folder, read_feed
from tests.support import GPUTOP, ROOT, rig, run

RUN = [*GPUTOP, "run"]
PYTHON = [sys.executable, "-S"]
STEPPER = [*PYTHON, str(ROOT / "tests/stepper.py")]
PATIENCE_S = 60
# Each signal is taken at once, so that two are not merged into one.
LISTENER = """import signal
signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {1, 2, 3, 10, 12, 15, 34})
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != 34:
    print(f"got {number}.", flush=True)
print("over")"""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def started(*words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, start_new_session=True, **pipes) as gputop:
        try:
            yield gputop
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(gputop.pid, signal.SIGKILL)


def helpers_of(gputop):
    """The watcher and the witness, once both are there."""

    def found():
        parent = psutil.Process(gputop)
        with contextlib.suppress(psutil.Error):
            watcher = [child for child in parent.children() if child.cmdline() == parent.cmdline()]
            witness = [child for child in parent.children() if child.cmdline() == ["cat"]]
            return len(watcher) == len(witness) == 1 and (*watcher, *witness)

    return eventually(found)


class Terminal:
    def __init__(self, *words):
        self.pid, self.descriptor = pty.fork()
        if not self.pid:
            os.execvpe(words[0], words, os.environ | {"PS1": "prompt> ", "TERM": "dumb"})
        self.unread = ""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def until(self, text):
        while text not in self.unread:
            assert select.select([self.descriptor], [], [], PATIENCE_S)[0], self.unread
            self.unread += os.read(self.descriptor, 4096).decode(errors="replace")
        before, _, self.unread = self.unread.partition(text)
        return before

    def hang_up(self):
        os.close(self.descriptor)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def test_the_environment_descriptors_and_signal_settings_are_the_callers():
    Path("show").write_text("env; ls /proc/$$/fd; grep '^Sig[BI]' /proc/self/status; cat; echo extra >&7")
    Path("show").chmod(0o700)  # it has no #! line either
    Path("caller").write_text('trap "" HUP; exec 7>&1; exec "$@"')
    bare = {name: os.environ[name] for name in ("PATH", "GPUTOP_FEED", "PYTHONPATH") if name in os.environ}

    def shown(*wrapper):
        words = ["sh", "caller", *wrapper, "./show"]
        done = subprocess.run(words, env=bare | {"ODD": "\udcff"}, input=b"\xfftyped\n", capture_output=True)
        return sorted(line for line in done.stdout.splitlines() if not line.startswith((b"GPUTOP_FEED", b"PYTHONPATH")))

    assert {b"extra", b"\xfftyped", b"ODD=\xff", b"7"} < set(alone := shown())
    assert shown(*RUN) == alone


def test_a_blocked_signal_stays_blocked_and_an_ignored_sigchld_loses_no_status():
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    words = ["grep", "^Sig[BI]", "/proc/self/status", "missing"]
    alone, under = (subprocess.run(w, capture_output=True, preexec_fn=prepare) for w in (words, [*RUN, *words]))
    assert (under.returncode, under.stdout) == (2, alone.stdout)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["no-such-program"], 127, "command not found"),
        (["./t.py"], 126, "Try `python ./t.py`"),
        (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM, ""),
    ],
)
def test_the_exit_status_is_what_it_would_be_without_gputop(words, status, said):
    Path("t.py").touch()
    done = run("run", *words)
    assert (done.returncode, done.stdout) == (status, "") and said in done.stderr
    assert not os.listdir(os.environ["GPUTOP_FEED"])


def test_a_signal_arrives_once_whether_it_is_sent_to_gputop_or_to_its_group():
    with started(*RUN, *PYTHON, "-c", LISTENER) as gputop:
        assert gputop.stdout.readline() == "ready\n"
        helpers_of(gputop.pid)
        for number in (1, 2, 3, 10, 12, 15):
            for send in (os.killpg, os.kill):
                _, witness = helpers_of(gputop.pid)
                send(gputop.pid, number)
                assert gputop.stdout.readline() == f"got {number}.\n"
                eventually(lambda witness=witness: not witness.is_running())
        gputop.send_signal(34)
        assert (gputop.stdout.read(), gputop.wait()) == ("over\n", 0)


def test_in_a_shell_typing_ctrl_c_ctrl_z_and_fg_work():
    Path("job.py").write_text(f"print('hello', input('name? '))\n{LISTENER}")
    shell = Terminal("bash", "--norc", "--noediting", "+o", "history", "-i")
    try:
        shell.until("prompt> ")
        shell.type(shlex.join([*RUN, *PYTHON, "job.py"]) + "\n")
        shell.until("name? ")
        shell.type("\x1a")
        assert "Stopped" in shell.until("prompt> ")
        shell.type("fg\nworld\n")
        shell.until("hello world")
        shell.until("ready")
        shell.type("\x03")
        shell.until("got 2.")
        psutil.Process(shell.pid).children()[0].send_signal(34)
        assert "got" not in shell.until("over")
        shell.until("prompt> ")
        shell.type("echo status $?\n")
        shell.until("status 0")
    finally:
        shell.hang_up()


def test_a_hang_up_reaches_the_job_where_gputop_leads_the_session_and_the_report_is_still_written():
    terminal = Terminal(*RUN, "--output", "o.json", "sh", "-c", "echo ready; exec sleep 60")
    terminal.until("ready")
    assert terminal.hang_up() == -signal.SIGHUP
    outcome = json.loads(Path("o.json").read_text())["run"]
    assert (outcome["exit_status"], outcome["signal"]) == (129, "SIGHUP")


def test_a_pipe_ends_when_the_command_closes_it():
    with started(*RUN, "sh", "-c", "echo all; exec >&-; read _") as gputop:
        assert gputop.stdout.read() == "all\n" and gputop.poll() is None


def test_the_job_outlives_a_killed_gputop_whose_helpers_finish_the_snapshot_and_leave():
    with started(*RUN, "--export", "e.jsonl.gz", *STEPPER) as gputop:
        job, helpers = psutil.Process(int(gputop.stdout.readline())), helpers_of(gputop.pid)
        gputop.kill()
        eventually(lambda: not any(map(is_alive, (helper.pid for helper in helpers))))
        assert is_alive(job.pid)
        assert main(["verify", "e.jsonl.gz"]) == 0
        assert gputop.communicate() == ("", "")
        assert read_feed(next(feed_folder().iterdir()))[0].counts.ended


@pytest.mark.parametrize(("fate", "said"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "60 steps")])
def test_whatever_becomes_of_the_watcher_the_job_ends_with_its_own_status(fate, said):
    with started(*RUN, "sh", "-c", f"{shlex.join(STEPPER)}; exit 5") as gputop:
        gputop.stdout.readline()
        helpers_of(gputop.pid)[0].send_signal(fate)
        assert said in gputop.communicate()[1] and gputop.returncode == 5


@pytest.mark.parametrize(
    ("flags", "scenario", "said"),
    [
        (["--export", "unread"], None, "takes no more data"),
        (["--export", "/dev/full"], None, "No space left"),
        ([], 'gpus = { t4 = 1 }\nfault = [{ calls = ["nvmlInit*"], hang = 600 }]', "gave no answer"),
    ],
    ids=["pipe", "disk", "driver"],
)
def test_a_stalled_reader_a_full_disk_and_a_hung_driver_cost_neither_the_job_nor_its_summary(flags, scenario, said):
    os.mkfifo("unread")
    done = run("run", *flags, *STEPPER, under=rig(scenario) if scenario else (), stdin=subprocess.DEVNULL)
    assert done.returncode == (2 if flags else 0) and said in done.stderr and "60 steps" in done.stderr


def test_an_exception_in_the_monitoring_is_one_line_and_leaves_the_status():
    faulty = "import gputop.advisor.session.session as s, gputop.cli.main as m; s.Session.add = None; m.run()"
    done = subprocess.run([sys.executable, "-c", faulty, "run", "--json", "sh", "-c", "exit 6"], capture_output=True)
    (note,) = (note for note in json.loads(done.stderr)["notes"] if "TypeError" in note)
    assert (done.returncode, done.stdout) == (6, b"") and note.startswith("The monitoring stopped early")


def test_the_command_runs_even_if_there_can_be_no_feed():
    done = run("run", "sh", "-c", "echo ran; exit 4", env=os.environ | {"GPUTOP_FEED": "/nonexistent/feed"})
    assert (done.returncode, done.stdout) == (4, "ran\n") and "without the probe" in done.stderr
