"""gputop's probe. It runs inside other people's processes, on Python 3.8 or later, with the standard library and torch.

Every Python process of a command imports this file, so it imports nothing until the process imports torch.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def complain(error: BaseException) -> str:
    """The one line that the probe ever prints. Returns the cause."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    try:  # noqa: SIM105
        os.write(2, f"gputop: the probe is off in process {os.getpid()}, and the job goes on ({cause})\n".encode())
    except (OSError, ValueError):
        pass
    return cause


def _start() -> None:
    try:
        from .routine import WATCHER

        WATCHER.start(os.environ["GPUTOP_FEED"])
    except Exception as error:
        complain(error)


class _AfterTorch:
    """Finds torch as the other finders would, and starts the probe once it has been imported."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch" or self in _searching:
            return None
        _searching.append(self)  # another finder may ask all the others, as this one does
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            _searching.remove(self)
        if spec is None or not hasattr(spec.loader, "exec_module") or not hasattr(spec.loader, "__dict__"):
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def exec_module(module: "Any") -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path and hasattr(module, "nn") and os.environ.get("GPUTOP_FEED"):
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                _start()

        loader.exec_module = exec_module
        return spec


_searching: "list[_AfterTorch]" = []


def arm() -> None:
    if not os.environ.get("GPUTOP_FEED"):
        return
    if "torch" in sys.modules:
        _start()
    elif not any(isinstance(finder, _AfterTorch) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterTorch())
