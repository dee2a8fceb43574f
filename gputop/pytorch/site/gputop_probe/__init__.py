"""gputop's probe. It runs inside other people's processes, on Python 3.8 or later, with the standard library and torch.

Every Python process of a command imports this file, so it imports nothing until the process imports torch.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def print_fault(error: BaseException) -> str:
    """Print on stderr that gputop's probe inside this job has turned itself off, and return the cause as text."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    try:  # noqa: SIM105
        os.write(2, f"gputop: the probe is off in process {os.getpid()}, and the job goes on ({cause})\n".encode())
    except (OSError, ValueError):
        pass
    return cause


def _start() -> None:
    """Start gputop's probe, which times the job's steps. A failure is printed, and never raised into the job."""
    try:
        from .fast_path import WATCHER

        WATCHER.start(os.environ["GPUTOP_FEED"])
    except Exception as error:
        print_fault(error)


class _TorchImportFinder:
    """An import finder that starts the probe as soon as torch has been imported."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Return the spec that the other finders give for torch, with its loader wrapped to start the probe."""
        if name != "torch" or self in _finders_in_progress:
            return None
        _finders_in_progress.append(self)  # prevents recursion, since every finder is asked below, including this one
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _finders_in_progress.remove(self)
        if spec is None or not hasattr(spec.loader, "exec_module") or not hasattr(spec.loader, "__dict__"):
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: "Any") -> None:
            """Restore the loader, import torch, then remove this finder and start the probe."""
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path and hasattr(module, "nn") and os.environ.get("GPUTOP_FEED"):
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                _start()

        loader.exec_module = exec_module
        return spec


_finders_in_progress: "list[_TorchImportFinder]" = []  # the finders that are inside find_spec now


def arm() -> None:
    """Start gputop's probe now if torch is already imported, or else as soon as it is.

    GPUTOP_FEED names the folder for the probe's reports. Without it, nothing is started.
    """
    if not os.environ.get("GPUTOP_FEED"):
        return
    if "torch" in sys.modules:
        _start()
    elif not any(isinstance(finder, _TorchImportFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TorchImportFinder())
