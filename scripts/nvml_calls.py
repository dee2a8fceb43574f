"""Save NVML's raw answers about GPU 0: python -m scripts.nvml_calls FILE PHASE [POLLS]

It makes the calls that gputop makes, then asks for every field value and for the other readings that the stand-in
driver imitates. Each call to the C library adds a line of JSON to FILE, with the arguments before and after it, the
return code and the latency. All the calls only read. It prints a summary as JSON.
"""

import contextlib
import ctypes
import inspect
import json
import math
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pynvml as nv

POLLS, POLL_EVERY_S = 8, 0.3
RIG_SOURCES = Path(__file__).parent.parent / "tests/rig/src"
HIGHEST_FIELD = 310  # in nvml.h 13.5


def plain(value: Any) -> Any:
    """Return a ctypes value as JSON. An array loses the zeroed entries at its end, and a pointer is its address."""
    value = getattr(value, "_obj", value)  # what byref() points to
    if isinstance(value, ctypes.Structure | ctypes.Union):
        return {name: plain(object.__getattribute__(value, name)) for name, *_ in value._fields_}
    if isinstance(value, ctypes.Array):
        if value._type_ is ctypes.c_char:
            return plain(value.value)
        used = math.ceil(len(bytes(value).rstrip(b"\0")) / ctypes.sizeof(value._type_))
        return [plain(entry) for entry in value[:used]]
    if isinstance(value, ctypes._Pointer):
        return hex(ctypes.cast(value, ctypes.c_void_p).value or 0)
    if isinstance(value, ctypes._SimpleCData):
        return plain(value.value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_json = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else repr(value)


class Recorder:
    """Stands between pynvml and the C library."""

    def __init__(self, file: IO[str], phase: str) -> None:
        self._file, self._phase = file, phase
        self._find = nv._nvmlGetFunctionPointer
        self.caller = "gputop"
        self.latencies_us: dict[str, list[float]] = defaultdict(list)  # of gputop's calls
        self.lines = 0

    def function(self, name: str) -> Callable[..., Any]:
        try:
            real: Callable[..., Any] = self._find(name)
        except nv.NVMLError as error:
            self._write(name, [], error.value, None, None)
            raise
        if name == "nvmlErrorString":  # it returns text, through a result type that pynvml sets on the function
            return real

        def call(*arguments: Any) -> Any:
            before = [plain(argument) for argument in arguments]
            began_ns = time.perf_counter_ns()
            code = real(*arguments)
            latency_us = (time.perf_counter_ns() - began_ns) / 1000
            self._write(name, before, code, [plain(argument) for argument in arguments], latency_us)
            if self.caller == "gputop":
                self.latencies_us[name].append(latency_us)
            return code

        return call

    def _write(self, name: str, before: list[Any], code: int, after: Any, latency_us: float | None) -> None:
        line = {"phase": self._phase, "caller": self.caller, "time_s": round(time.time(), 6), "function": name}
        answer = {"arguments": before, "return_code": code, "value": after, "latency_us": latency_us}
        print(json.dumps(line | answer, separators=(",", ":")), file=self._file, flush=True)
        self.lines += 1


def _poll_as_gputop_does(polls: int) -> None:
    from gputop.collectors.gpus.backend import PollRequest
    from gputop.collectors.gpus.nvidia.backend import NvidiaBackend
    from gputop.samples import Device, Gpu

    reader = NvidiaBackend().make_reader(0, Gpu(Device(0)))
    for poll in range(polls):
        time.sleep(POLL_EVERY_S if poll else 0)
        reader.poll(PollRequest(with_processes=True, health_every_s=0))


def _ask_for_the_rest() -> None:
    nv.nvmlInit()
    handle = nv.nvmlDeviceGetHandleByIndex(0)
    for field in range(1, HIGHEST_FIELD):
        with contextlib.suppress(nv.NVMLError):
            nv.nvmlDeviceGetFieldValues(handle, [field])
    sources = "".join(path.read_text() for path in RIG_SOURCES.glob("*.c"))
    for name in sorted(set(re.findall(r"nvmlDeviceGet(?!Handle)[A-Za-z0-9]+", sources))):
        getter = getattr(nv, name, None)
        if getter and _takes_only_a_handle(getter):
            with contextlib.suppress(Exception):  # the answer is saved before pynvml judges it
                getter(handle)


def _takes_only_a_handle(getter: Callable[..., Any]) -> bool:
    parameters = inspect.signature(getter).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 1


def main(path: str, phase: str, polls: str = str(POLLS)) -> None:
    with open(path, "a") as file:
        recorder = Recorder(file, phase)
        nv._nvmlGetFunctionPointer = recorder.function
        try:
            _poll_as_gputop_does(int(polls))
        finally:  # if gputop's reader fails on a real answer, the others are needed all the more
            recorder.caller = "sweep"
            _ask_for_the_rest()
    latencies = {
        name: {"calls": len(each), "median_us": round(statistics.median(each), 1), "max_us": max(each)}
        for name, each in recorder.latencies_us.items()
    }
    print(json.dumps({"lines": recorder.lines, "latencies": latencies}))


if __name__ == "__main__":
    main(*sys.argv[1:])
