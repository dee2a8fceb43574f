"""Run the tests that gputop asks for, and report to it in lines of JSON.

Each message's `say` field is `imported`, `ready`, `refused`, `begin`, `end` or `beat`. Silence means that the device
hangs.
"""

import importlib.util
import json
import os
import warnings
from collections.abc import Callable
from typing import Any

Send = Callable[..., None]  # takes the kind of a message, and its fields as keywords


def _first_line(error: BaseException) -> str:
    """Return the first line of an error, since CUDA's go on with general advice, or else the error's type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _open_device(kind: str, send: Send) -> Any:
    """Import torch and return a working Device, "cuda" or "cpu". If there is none, send the reason and return None."""
    if importlib.util.find_spec("torch") is None:
        send("refused", code="no-torch", detail="")
        return None
    import torch

    from gputop.pytorch.bench.timing import Device

    send("imported", torch=str(torch.__version__), torch_cuda=torch.version.cuda)
    if kind == "cuda" and torch.version.cuda is None:
        send("refused", code="torch-without-cuda", detail="")
        return None
    try:
        device = Device(kind, lambda: send("beat"))
        device.check()
    except Exception as error:
        code = "torch-too-old" if "no kernel image" in str(error) else "no-cuda"
        send("refused", code=code, detail=_first_line(error))
        return None
    torch.manual_seed(0)
    send("ready", threads=None if device.is_gpu else torch.get_num_threads())
    return device


def _still_works(device: Any) -> bool:
    """Release the memory that a failed test held, and say whether the device can still run a kernel."""
    try:
        device.free_bytes()  # this empties the allocator's cache
        device.check()
    except Exception:
        return False
    return True


def measure(kind: str, plan: dict[str, float], send: Send) -> None:
    """Run each benchmark in `plan` for its number of seconds on a "cuda" or "cpu" device, and send the results.

    Stop early after a device fault, which leaves CUDA unusable in this process.
    """
    device = _open_device(kind, send)
    if device is None:
        return
    from gputop.pytorch.bench.workloads import WORKLOADS, UnsupportedError, WrongResultError

    for test, seconds in plan.items():
        send("begin", test=test)
        try:
            send("end", outcome="ok", **WORKLOADS[test](device, seconds)._asdict())
            continue
        except Exception as error:
            outcome = {UnsupportedError: "skipped", WrongResultError: "wrong"}.get(type(error), "failed")
            is_out_of_memory = "out of memory" in str(error)
            detail = "out of memory" if is_out_of_memory else _first_line(error)
        # This comes after the `except` block, whose traceback keeps the test's tensors alive.
        if not _still_works(device) and not is_out_of_memory:
            send("end", outcome="crashed", detail=detail)
            return
        send("end", outcome=outcome, detail=detail)


def main(kind: str, plan: str) -> None:
    """Run the benchmarks in `plan`, a JSON object of seconds by test, on a "cuda" or "cpu" device.

    Stdout carries the JSON messages to the parent process, and nothing else.
    """
    warnings.simplefilter("ignore")
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints goes to stderr

    def send(message: str, **fields: Any) -> None:
        print(json.dumps({"say": message, **fields}), file=channel, flush=True)

    measure(kind, json.loads(plan), send)
