"""Start the process that traces models, and send it requests."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, cast

import gputop
from gputop.children.process import ChildProcess, describe_exit, last_line_of
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.traced import (
    BuiltModel,
    ModelSource,
    ReportProgress,
    TorchMissingError,
    Traced,
    UntraceableError,
)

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
        progress: ReportProgress = lambda share, text: None,
    ) -> None:
        self.source = ModelSource(config, shape, function, input_shape, input_dtype)  # it may change between traces
        self._progress = progress
        self._child: ChildProcess | None = None
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Tracer":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        self._child = None

    def trace(self, recipe: Recipe) -> Traced:
        """Return the peak memory of one step with the job settings in `recipe`, run on fake tensors as if on one GPU.

        The recipe's parallelism is ignored here, and applied afterwards. Raises TorchMissingError, or UntraceableError
        with the reason.
        """
        return cast(Traced, self._request(recipe))

    def build(self) -> BuiltModel:
        """Build the model's class in transformers without running it, and return its full config and parameter count.

        It raises the same errors as `trace`.
        """
        return cast(BuiltModel, self._request(None))

    def _request(self, recipe: Recipe | None) -> Any:
        """Have the child trace a step with these job settings, or with None only build the model. Return its answer.

        Its progress messages are passed on meanwhile.
        """
        child = self._child or self._start()
        try:
            self._channel.send((self.source, recipe))
            while True:
                kind, *payload = self._channel.recv()
                if kind == "answer":
                    return payload[0]
                if kind == "torch_missing":
                    raise TorchMissingError(*payload)
                if kind != "progress":
                    raise UntraceableError(*payload)
                self._progress(*payload)
        except (EOFError, ConnectionError):
            message = f"The tracing process ended ({describe_exit(child.wait())})"
            last_line = last_line_of(self._output)
            self.__exit__()
            raise UntraceableError(f"{message}: {last_line}" if last_line else f"{message}.") from None

    def _start(self) -> ChildProcess:
        """Start the child, with a channel for messages and a temporary file for its output."""
        if importlib.util.find_spec("torch") is None:
            raise TorchMissingError
        environment = {**os.environ, **ENVIRONMENT}
        if not self.source.function:  # the user's own code may need the network
            environment |= OFFLINE
        self._channel, child_channel = Pipe()
        self._resources.enter_context(self._channel)
        self._output = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with child_channel:
            self._child = ChildProcess(
                [sys.executable, "-c", START, str(Path(gputop.__file__).parent.parent), str(child_channel.fileno())],
                stdin=subprocess.DEVNULL,  # a user's file that asks for input must not wait for it
                stdout=self._output,
                stderr=self._output,
                pass_fds=[child_channel.fileno()],
                env=environment,
            )
        self._resources.enter_context(self._child)
        return self._child
