"""Which PyTorch the user's Python has. It is asked in a child process: gputop's own environment is often another."""

import json
import subprocess
from typing import NamedTuple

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
    version: str
    cuda: str | None
    architectures: list[str]  # as sm_90, or compute_90 for code that is compiled on first use


def find_torch(python: str) -> TorchBuild | None:
    """None if it is not installed. Raises OSError, with the cause, if it cannot be asked."""
    try:
        done = subprocess.run(
            [python, "-c", _SCRIPT],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            stdin=subprocess.DEVNULL,
        )
        answer = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        raise OSError(f"no answer in {TIMEOUT_S} s") from None
    except (ValueError, IndexError):
        raise OSError((done.stderr.strip() or "no answer").splitlines()[-1]) from None
    return TorchBuild(*answer) if answer else None
