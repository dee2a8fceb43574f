"""How a job ended, from the end of its output and its exit statuses."""

from pathlib import Path
from time import time

import pytest

from gputop.collectors.jobs.progress.ending import judge_ending
from gputop.collectors.jobs.progress.log import Log
from gputop.collectors.jobs.progress.outputs import LogFile
from gputop.collectors.jobs.progress.program import Program

STEPS = "".join(f"step {step}/500 loss 2.1\n" for step in range(1, 5))
MORE_STEPS = "".join(f"step {step}/500 loss 2.1\n" for step in range(5, 9))
CUDA = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
SLURM = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-01T10:00:00{} ***\n"


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 3, in <module>', "    train(step=9)", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


PEER = traceback("RuntimeError: Connection closed by peer [127.0.0.1]:2", "[rank0]: ")
LAUNCHER = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")


@pytest.mark.parametrize(
    ("text", "statuses", "reached_total", "expected"),
    [
        (traceback("ValueError: bad"), [], None, ("exception", "ValueError: bad")),
        (traceback("KeyError: 1") + "During handling\n" + traceback(CUDA), [1], None, ("exception", CUDA)),
        (traceback("OSError: token=hf_abcdefghijklmnopqrstuvwxyz"), [], None, ("exception", "OSError: token=***")),
        ("\r 5%| | 5/99 [00:01<00:09, 5it/s]" + traceback("Diverged"), [], None, ("exception", "Diverged")),
        (PEER + traceback("KeyError: 1", "[rank1]: ") + LAUNCHER, [-15, 1], False, ("exception", "KeyError: 1")),
        (PEER + "failed (exitcode: -9) local_rank: 1\n" + LAUNCHER, [], False, ("killed", None)),
        (PEER + LAUNCHER, [1, -9], False, ("killed", None)),
        (traceback("ValueError: bad") + MORE_STEPS, [1], False, ("exception", "ValueError: bad")),
        (traceback("ValueError: bad") + MORE_STEPS, [], None, ("unknown", None)),
        (traceback("ValueError: bad") + "Training complete\n", [], None, ("finished", None)),
        (traceback("ValueError: bad"), [0], False, ("finished", None)),
        (traceback("ValueError: bad"), [-9], False, ("killed", None)),
        ("Exception ignored in: <function f>\n" + traceback("OSError: x"), [], True, ("finished", None)),
        (traceback("KeyboardInterrupt"), [], False, ("cancelled", None)),
        ("[rank: 0] Received SIGTERM: 15\n", [0], False, ("cancelled", None)),
        ("", [-15], False, ("cancelled", None)),
        ("run.sh: line 3: 12 Terminated   python t.py\n", [], False, ("cancelled", None)),
        ("run.sh: line 3: 12 Killed   python t.py\n", [], False, ("killed", None)),
        ("Killed\n" + MORE_STEPS, [], None, ("unknown", None)),
        ("", [-11], None, ("crashed", "Segmentation fault")),
        ("", [2], None, ("failed", "exit status 2")),
        (SLURM.format(" DUE TO TIME LIMIT"), [-15], False, ("time-limit", None)),
        (SLURM.format(""), [], False, ("cancelled", None)),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch\n", [], None, ("out-of-memory", None)),
        ("Early stopping at epoch 3\n", [], False, ("finished", None)),
        ("", [], False, ("stopped-short", None)),
        ("", [], None, ("unknown", None)),
    ],
)
def test_endings_are_told_apart(text, statuses, reached_total, expected):
    Path("log").write_text(STEPS + text)
    with Path("log").open("rb") as file:
        log = Log(LogFile(file, "log", is_own=True), Program())
        log.read(time())
    assert judge_ending([log.last_words], statuses, reached_total, time()) == expected
