"""The tests of `gputop bench`, in a process of their own: a card that hangs or crashes must still get a verdict."""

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
from gputop.commands.bench.results import Measurement, Outcome
from gputop.errors import GputopError, SourceError
from gputop.privacy.redact import printable

START_S = 300  # torch on a network disk, and kernels that are compiled on first use
SILENT_S = 90  # no round takes a tenth of that
KILLED_WITHIN_S = 5  # a process that is stuck in the driver cannot be killed
POLL_S = 0.1
STARTS = 3
# These would put one precision's speed under another's name, or wait for every kernel.
_UNWANTED = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING")
# Another Python gets gputop's package alone: neither what is installed beside it, nor the working folder.
_BOOTSTRAP = """
import sys
sys.path[:] = filter(None, sys.path)
from importlib import util
sys.modules["gputop"] = util.module_from_spec(util.spec_from_file_location("gputop", sys.argv[1]))
from gputop.pytorch.bench.child import main
main(*sys.argv[2:])
"""
_OTHER = "or name another Python with --python."
_REFUSALS = {
    "no-torch": f"bench needs PyTorch, and {{python}} has none. Run `pip install torch`, {_OTHER}",
    "torch-without-cuda": f"torch {{torch}} is not built for CUDA. Install a build that is, {_OTHER} "
    "--device cpu measures the CPU.",
    "torch-too-old": f"torch {{torch}} has no kernels for this card. Install a build that has, {_OTHER} "
    "`gputop doctor` says which cards it is built for.",
    "no-cuda": "CUDA did not start in torch {torch}: {detail}. See `gputop doctor`.",
    "bad-python": "{python} could not start torch: {detail}.",
}


class Measuring:
    def __init__(self, python: str, uuid: str | None, plan: dict[str, float]) -> None:
        """Without a `uuid`, of the CPU."""
        self.plan, self._python, self._uuid = plan, python, uuid
        self.done: dict[str, Measurement] = {}
        self.facts: dict[str, Any] = {}
        self.test: str | None = None
        self.test_began = self._heard = time.monotonic()

    @property
    def _left(self) -> dict[str, float]:
        return {test: seconds for test, seconds in self.plan.items() if test not in self.done}

    async def run(self, tick: Callable[[], object]) -> None:
        """A process that crashes is replaced, for the tests after that one. One that hangs is not."""
        for _ in range(STARTS):
            try:
                with self._process() as (process, log):
                    await self._follow(process, log, tick)
            except GputopError:
                if not self.done:
                    raise
                break
            if not self._left or any(each.outcome == "hung" for each in self.done.values()):
                break
        if any(each.outcome not in ("ok", "skipped") for each in self.done.values()):
            self.done |= {test: Measurement(test, "skipped", detail="after the failure above") for test in self._left}
        self.done |= {test: Measurement(test, "failed", detail="its process ended before it") for test in self._left}

    @contextlib.contextmanager
    def _process(self) -> Iterator[tuple["subprocess.Popen[bytes]", IO[bytes]]]:
        kind = "cuda" if self._uuid else "cpu"
        environment = {name: value for name, value in os.environ.items() if name not in _UNWANTED}
        with contextlib.ExitStack() as stack:
            try:
                log = stack.enter_context(tempfile.TemporaryFile())
                process = subprocess.Popen(
                    [self._python, "-c", _BOOTSTRAP, gputop.__file__, kind, json.dumps(self._left)],
                    env=environment | {"CUDA_VISIBLE_DEVICES": self._uuid or ""},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    start_new_session=True,  # so the terminal's Ctrl-C reaches gputop alone
                )
            except OSError as error:
                raise GputopError("cannot-run", f"Cannot run {self._python}: {error.strerror}.") from None
            stack.callback(_end, process)
            yield process, log

    async def _follow(self, process: "subprocess.Popen[bytes]", log: IO[bytes], tick: Callable[[], object]) -> None:
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        self._heard, rest, known = time.monotonic(), b"", len(self.done)
        while self._left:
            status = process.poll()
            *lines, rest = (rest + (process.stdout.read() or b"")).split(b"\n")
            for line in lines:
                if line.startswith(b'{"say"'):  # a sitecustomize may print before the channel is set apart
                    self._hear(json.loads(line))
            silent_s = time.monotonic() - self._heard
            if status is not None:
                if self.test or len(self.done) == known:
                    log.seek(0)
                    self._died(status, log.read().decode(errors="replace").strip().rpartition("\n")[2])
                return
            if silent_s > (SILENT_S if self.test else START_S):
                self._lose("hung", f"no answer in {units.duration(silent_s)}")
                return
            tick()
            await asyncio.sleep(POLL_S)

    def _hear(self, message: dict[str, Any]) -> None:
        say, self._heard = message.pop("say"), time.monotonic()
        if say == "refused":
            raise self._refusal(message["code"], message["detail"])
        if say == "begin":
            self.test, self.test_began = message["test"], self._heard
        elif say == "end" and self.test:
            values = tuple(float(f"{value:.5g}") for value in message.pop("values", ()))
            self.done[self.test] = Measurement(self.test, seconds=self.plan[self.test], values=values, **message)
            self.test = None
        else:
            self.facts |= message

    def _died(self, status: int, last_words: str) -> None:
        """A signal from outside, such as the kernel's when the host's memory runs out, is not the card's doing."""
        by_itself = -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
        cause = f"its process ended ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
        self._lose("crashed" if by_itself else "failed", last_words if status > 0 and last_words else cause)

    def _lose(self, outcome: Outcome, detail: str) -> None:
        test = self.test or next(iter(self._left))
        if not self.test and not (outcome == "hung" and self._uuid and "torch" in self.facts):
            raise self._refusal("bad-python", detail)
        self.done[test] = Measurement(test, outcome if self._uuid else "failed", detail=printable(detail))
        self.test = None

    def _refusal(self, code: str, detail: str) -> GputopError:
        message = _REFUSALS[code].format(python=self._python, torch=self.facts.get("torch"), detail=detail.rstrip("."))
        return (SourceError if code == "no-cuda" else GputopError)(code, message)


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(KILLED_WITHIN_S)
    if process.stdout:
        process.stdout.close()
