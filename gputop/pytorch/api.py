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
    """Import gputop's probe, which times a job's steps from inside it, and return its one Watcher.

    The package gets the same name as under `gputop run`, so that a process never has two probes.
    """
    if PACKAGE not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(PACKAGE, SITE / PACKAGE / "__init__.py")
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[PACKAGE])
    return importlib.import_module(f"{PACKAGE}.fast_path").WATCHER


def _whole_number(name: str, value: Any) -> int | None:
    """Return a count as an int, or None for None. Raise ValueError for anything else.

    A tensor is refused too, because reading it would wait for the GPU.
    """
    if value is None:
        return None
    is_tensor = hasattr(value, "is_cuda")
    if is_tensor or not hasattr(value, "__index__") or operator.index(value) < 0:
        raise ValueError(f"{name} must be a whole number, 0 or more, such as len(batch); not {type(value).__name__}")
    return operator.index(value)


class Probing:
    """The context manager that `gputop.probe()` returns. Within its block, gputop times the job's training steps."""

    def __init__(self) -> None:
        self._watcher: Any = None
        self._started_here = False  # by this block, and not by `gputop run` or a block around this one

    def __enter__(self) -> "Probing":
        """Start timing the job's steps, unless that is already on or has failed. On failure, say so and go on."""
        if self._watcher is None:
            self._watcher = watcher = load_watcher()
            self._started_here = not watcher.on and not watcher.findings.fault
            try:
                if self._started_here:
                    watcher.start(str(make_feed_folder()))
            except GputopError as error:
                sys.modules[PACKAGE].print_fault(error)
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        """Report an error that left the block, in case memory ran out, and stop the timing if this block started it."""
        watcher, self._watcher = self._watcher, None
        if watcher and error:
            watcher.record_error(error)
        if watcher and self._started_here:
            watcher.stop()

    def step(self, samples: int | None = None, tokens: int | None = None) -> None:
        """Mark the end of a step.

        From the first call on, only these calls end steps. A count that is not given is taken from the model's input.
        """
        if self._watcher is None:
            raise RuntimeError("step() belongs inside `with gputop.probe() as probe:`")
        self._watcher.record_manual_step(_whole_number("samples", samples), _whole_number("tokens", tokens))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as a new, unstarted instance: a callback is pickled for each rank, which starts its own probe."""
        return Probing, ()
