"""The probe, started from the job's own code."""

import importlib
import importlib.util
import operator
import sys
from typing import Any

from gputop.collectors.jobs.feed import make_feed_folder
from gputop.errors import GputopError
from gputop.pytorch.inject import SITE

PACKAGE = "gputop_probe"


def load_watcher() -> Any:
    """Under the name that `gputop run` gives it, so that a process never has two."""
    if PACKAGE not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(PACKAGE, SITE / PACKAGE / "__init__.py")
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACKAGE])
    return importlib.import_module(f"{PACKAGE}.routine").WATCHER


def _whole_number(name: str, value: Any) -> int | None:
    """A tensor is refused: reading it would wait for the GPU."""
    if value is None:
        return None
    if hasattr(value, "is_cuda") or not hasattr(value, "__index__") or operator.index(value) < 0:
        raise ValueError(f"{name} must be a whole number, 0 or more, such as len(batch); not {type(value).__name__}")
    return operator.index(value)


class Probing:
    def __init__(self) -> None:
        self._watcher: Any = None
        self._started = False  # by this, and not by `gputop run` or a block around this one

    def __enter__(self) -> "Probing":
        if self._watcher is None:
            self._watcher = watcher = load_watcher()
            self._started = not watcher.on and not watcher.found.fault
            try:
                if self._started:
                    watcher.start(str(make_feed_folder()))
            except GputopError as error:
                sys.modules[PACKAGE].complain(error)
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher and error:
            watcher.raised(error)
        if watcher and self._started:
            watcher.stop()

    def step(self, samples: int | None = None, tokens: int | None = None) -> None:
        """Ends a step. From the first call on, nothing else does. What is not given is taken from the model's input."""
        if self._watcher is None:
            raise RuntimeError("step() belongs inside `with gputop.probe() as probe:`")
        self._watcher.told(_whole_number("samples", samples), _whole_number("tokens", tokens))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A callback is pickled for each rank, which starts a probe of its own."""
        return Probing, ()
