"""Find out which PyTorch the user's Python has. That takes a child process, as gputop often has its own environment."""

import json
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import NamedTuple

from gputop.children.process import ChildProcess

TIMEOUT_S = 60
# Nothing here creates a CUDA context, so a GPU in use is left alone.
_SCRIPT = """
import importlib.util, json, sys
sys.path[:] = filter(None, sys.path)
if importlib.util.find_spec("torch") is None:
    print("null")
else:
    import torch
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    print(json.dumps([torch.__version__, torch.version.cuda, flags.split()]))
"""


class TorchBuild(NamedTuple):
    """A PyTorch installation: its version, and the CUDA version and GPU architectures that it was built for."""

    version: str
    cuda: str | None
    architectures: list[str]  # as sm_90, or compute_90 for code that is compiled on first use


def find_torch(python: str) -> TorchBuild | None:
    """Return the PyTorch that this Python has, or None. Raise OSError, with the cause, if it gives no answer."""
    with ChildProcess([python, "-c", _SCRIPT], stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as process:
        try:
            output, errors = process.communicate(timeout=TIMEOUT_S)
        except TimeoutExpired:
            raise OSError(f"no answer in {TIMEOUT_S} s") from None
    try:
        answer = json.loads(output.splitlines()[-1])
    except (ValueError, IndexError):
        cause = errors.decode(errors="replace").strip() or "no answer"
        raise OSError(cause.splitlines()[-1]) from None
    return TorchBuild(*answer) if answer else None
