"""Run the tests of `gputop bench` in a child process, so that a card that hangs or crashes still gets a verdict."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

import gputop
from gputop import units
from gputop.children.process import ChildProcess, describe_exit, last_line_of
from gputop.commands.bench.results import Measurement, Outcome
from gputop.errors import GputopError, SourceError
from gputop.privacy.redact import printable

START_TIMEOUT_S = 300  # torch may be on a network disk, and some kernels are compiled on first use
SILENCE_TIMEOUT_S = 90  # during a test; no round takes a tenth of that
POLL_S = 0.1
MAX_STARTS = 3
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
# These would put one precision's speed under another's name, or wait for every kernel.
_REMOVED_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING")
# Another Python gets gputop's package alone: neither what is installed beside it, nor the working folder.
_BOOTSTRAP = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib import util
sys.modules["gputop"] = util.module_from_spec(util.spec_from_file_location("gputop", sys.argv[1]))
from gputop.pytorch.bench.child import main
main(*sys.argv[2:])
"""
_OR_OTHER_PYTHON = "or name another Python with --python."
_START_ERRORS = {  # by error code
    "no-torch": f"bench needs PyTorch, and {{python}} has none. Run `pip install torch`, {_OR_OTHER_PYTHON}",
    "torch-without-cuda": f"torch {{torch}} is not built for CUDA. Install a build that is, {_OR_OTHER_PYTHON} "
    "--device cpu measures the CPU.",
    "torch-too-old": f"torch {{torch}} has no kernels for this card. Install a build that has, {_OR_OTHER_PYTHON} "
    "`gputop doctor` says which cards it is built for.",
    "no-cuda": "CUDA did not start in torch {torch}: {detail}. See `gputop doctor`.",
    "bad-python": "{python} could not start torch: {detail}.",
}


class BenchRunner:
    """Runs tests with this `python` on the GPU with this `uuid`, or on the CPU. `plan` has the seconds for each."""

    def __init__(self, python: str, uuid: str | None, plan: dict[str, float]) -> None:
        self.plan, self._python, self._uuid = plan, python, uuid
        self.measurements: dict[str, Measurement] = {}  # of the tests that are over, however they went
        self.torch_facts: dict[str, Any] = {}  # its version, its CUDA version and its threads
        self.current_test: str | None = None
        self.test_began_s = self._last_message_s = time.monotonic()

    @property
    def progress_s(self) -> float:
        """How many of the plan's seconds are done."""
        done_s = sum(self.plan[test] for test in self.measurements)
        if self.current_test:
            done_s += min(time.monotonic() - self.test_began_s, self.plan[self.current_test])
        return done_s

    @property
    def _remaining_plan(self) -> dict[str, float]:
        return {test: seconds for test, seconds in self.plan.items() if test not in self.measurements}

    async def run(self, on_poll: Callable[[], object]) -> None:
        """Give every test a measurement, or raise an error if none could start.

        After a crash, a new process runs the remaining tests. After a hang, they are skipped.
        """
        for _ in range(MAX_STARTS):
            try:
                with self._start_process() as (process, log):
                    await self._follow(process, log, on_poll)
            except GputopError:
                if not self.measurements:
                    raise
                break
            if not self._remaining_plan or any(test.outcome == "hung" for test in self.measurements.values()):
                break
        self._give_up_on_remaining_tests()

    def _give_up_on_remaining_tests(self) -> None:
        """Mark the tests that never ran: as skipped if an earlier failure explains that, and otherwise as failed."""
        has_failure = any(test.outcome not in ("ok", "skipped") for test in self.measurements.values())
        for test in self._remaining_plan:
            if has_failure:
                self.measurements[test] = Measurement(test, "skipped", detail="after the failure above")
            else:
                self.measurements[test] = Measurement(test, "failed", detail="the process ended before this test")

    @contextlib.contextmanager
    def _start_process(self) -> Iterator[tuple[ChildProcess, IO[bytes]]]:
        """Start a process for the remaining tests, and yield it with the file that gets its standard error."""
        device_kind = "cuda" if self._uuid else "cpu"
        environment = {name: value for name, value in os.environ.items() if name not in _REMOVED_VARIABLES}
        with contextlib.ExitStack() as stack:
            try:
                log = stack.enter_context(tempfile.TemporaryFile())
                process = ChildProcess(
                    [self._python, "-c", _BOOTSTRAP, gputop.__file__, device_kind, json.dumps(self._remaining_plan)],
                    env=environment | {"CUDA_VISIBLE_DEVICES": self._uuid or ""},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                )
            except OSError as error:
                raise GputopError("cannot-run", f"Cannot run {self._python}: {error.strerror}.") from None
            yield stack.enter_context(process), log

    async def _follow(self, process: ChildProcess, log: IO[bytes], on_poll: Callable[[], object]) -> None:
        """Handle the process's messages until all the tests are over, or it exits or hangs."""
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        self._last_message_s = time.monotonic()
        partial_line, count_at_start = b"", len(self.measurements)
        while self._remaining_plan:
            status = process.poll()  # asked before reading, so that its last messages are not missed
            *lines, partial_line = (partial_line + (process.stdout.read() or b"")).split(b"\n")
            for line in lines:
                if line.startswith(b'{"say"'):  # every message starts so; a sitecustomize may print other lines
                    self._handle_message(json.loads(line))
            if status is not None:
                # A process that exits between tests, having finished some, has reported its reason already.
                if self.current_test or len(self.measurements) == count_at_start:
                    self._record_exit(status, last_line_of(log))
                return
            silent_s = time.monotonic() - self._last_message_s
            if silent_s > (SILENCE_TIMEOUT_S if self.current_test else START_TIMEOUT_S):
                self._record_failure("hung", f"no answer in {units.duration(silent_s)}")
                return
            on_poll()
            await asyncio.sleep(POLL_S)

    def _handle_message(self, message: dict[str, Any]) -> None:
        """Act on one message from pytorch/bench/child.py: an error at the start, a test's start or end, or facts."""
        kind = message.pop("say")
        self._last_message_s = time.monotonic()
        if kind == "refused":
            raise self._start_error(message["code"], message["detail"])
        if kind == "begin":
            self.current_test, self.test_began_s = message["test"], self._last_message_s
        elif kind == "end" and (test := self.current_test):
            values = tuple(float(f"{value:.5g}") for value in message.pop("values", ()))
            self.measurements[test] = Measurement(test, seconds=self.plan[test], values=values, **message)
            self.current_test = None
        else:
            self.torch_facts |= message

    def _record_exit(self, status: int, last_error_line: str) -> None:
        """Record that the process exited early. Only a crash counts against the card, and not a kill from outside."""
        has_own_error = status > 0 and last_error_line
        detail = last_error_line if has_own_error else f"its process ended ({describe_exit(status)})"
        self._record_failure("crashed" if -status in CRASH_SIGNALS else "failed", detail)

    def _record_failure(self, outcome: Outcome, detail: str) -> None:
        """Give the current test this outcome. If no test was running, raise an error that blames the Python instead.

        The exception is a hang on a GPU after torch was imported: that is the GPU's fault, and is charged to the next
        test. On a CPU the outcome is always "failed", since "crashed" and "hung" would declare the device faulty.
        """
        gpu_hung = outcome == "hung" and self._uuid and "torch" in self.torch_facts
        if not (self.current_test or gpu_hung):
            raise self._start_error("bad-python", detail)
        test = self.current_test or next(iter(self._remaining_plan))
        self.measurements[test] = Measurement(test, outcome if self._uuid else "failed", detail=printable(detail))
        self.current_test = None

    def _start_error(self, code: str, detail: str) -> GputopError:
        """Return the error for a process that could not start measuring."""
        torch_version = self.torch_facts.get("torch")
        message = _START_ERRORS[code].format(python=self._python, torch=torch_version, detail=detail.rstrip("."))
        return SourceError(code, message) if code == "no-cuda" else GputopError(code, message)
