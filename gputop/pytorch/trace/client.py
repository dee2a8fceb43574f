"""The tracer, from outside the process that it runs in."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, cast

import gputop
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.traced import Built, Report, Source, TorchMissingError, Traced, UntraceableError

# gputop need not be installed, and a file in the current folder must not take the place of a library.
START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from gputop.pytorch.trace.child import serve; serve(int(sys.argv[2]))"
)
# The child leaves the machine's GPUs alone, and a pool of threads would have nothing to do.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}  # so that no config can make transformers fetch weights or kernels


class Tracer:
    """Traces models in one child process, which pays for the imports once and ends with the `with` block.

        with Tracer(config=model.config, shape=model.shape, function=model.function, progress=line.show) as tracer:
            traced = tracer.trace(recipe)

    Give whatever is known. A `function` ("file.py:name") comes first. It returns a module, or a module and example
    inputs: a tensor, a tuple or a dict, whose first dimension is the batch. Without those, `input_shape` is one
    sample's, and without that the first layer is asked. A `config` is built as its own class where transformers has
    it. Otherwise `shape` gives a stand-in.

    The first trace takes about ten seconds, and each later one about a second.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        shape: Shape | None = None,
        function: str | None = None,
        input_shape: tuple[int, ...] | None = None,
        input_dtype: str | None = None,
        progress: Report = lambda share, words: None,
    ) -> None:
        self.source = Source(config, shape, function, input_shape, input_dtype)  # it may change between traces
        self._progress = progress
        self._child: subprocess.Popen[bytes] | None = None
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "Tracer":
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
        self._held.close()
        self._child = None

    def trace(self, recipe: Recipe) -> Traced:
        """One unsharded GPU, whatever the recipe's parallelism: `spread` applies that.

        Raises TorchMissingError, or UntraceableError with the reason.
        """
        return cast(Traced, self._ask(recipe))

    def build(self) -> Built:
        """Build the config's own class and run nothing. It raises as `trace` does."""
        return cast(Built, self._ask(None))

    def _ask(self, recipe: Recipe | None) -> Any:
        child = self._child or self._start()
        try:
            self._channel.send((self.source, recipe))
            while True:
                kind, *answer = self._channel.recv()
                if kind == "answer":
                    return answer[0]
                if kind != "progress":
                    raise (TorchMissingError if kind == "torch_missing" else UntraceableError)(*answer)
                self._progress(*answer)
        except (EOFError, ConnectionError):
            status = child.wait()
            self._output.seek(0)
            last = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.__exit__()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise UntraceableError(f"The tracing process ended ({how}){': ' if last else '.'}{last}") from None

    def _start(self) -> "subprocess.Popen[bytes]":
        if importlib.util.find_spec("torch") is None:
            raise TorchMissingError
        self._channel, theirs = Pipe()
        self._held.enter_context(self._channel)
        self._output = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", START, str(Path(gputop.__file__).parent.parent), str(theirs.fileno())],
                stdin=subprocess.PIPE,  # it closes when gputop ends, however that happens, and the child follows
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **ENVIRONMENT, **({} if self.source.function else OFFLINE)},
            )
        assert self._child.stdin
        self._held.enter_context(self._child.stdin)
        return self._child
