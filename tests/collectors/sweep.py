"""Run on the rig: break each NVML function that gputop calls, in every way, and print what came of it as JSON.

The argument is a pattern for the functions' names.
"""

import ctypes
import json
import re
import sys

import pynvml as nv

from gputop.advisor.session.session import Session
from gputop.catalog import Catalog
from gputop.collectors.gpus.backend import PollRequest
from gputop.collectors.gpus.nvidia import rates
from gputop.collectors.gpus.nvidia.driver import start_driver
from gputop.collectors.gpus.nvidia.reader import NvidiaReader
from gputop.config import Config
from gputop.errors import SourceError
from gputop.render.json_report.host import report
from gputop.render.view import View
from gputop.samples import Device, Gpu, Host, Origin, Process, Sample, Usage
from tests.screens.drawing import draw_screen

CODES = sorted(value for name, value in vars(nv).items() if name.startswith("NVML_ERROR_"))
HANDLES = ("Handle", "Alloc", "Create")  # a false pointer from the driver would crash any client
VARYING = ("energy_j", "util_samples_pct", "util_samples_age_ms", "nvlink_rx_mibs", "nvlink_tx_mibs")
CATALOG, find, called, broken = Catalog(), nv._nvmlGetFunctionPointer, set(), {}


def pointer(name):
    called.add(name)
    how = broken.get(name)
    if how == "missing":
        raise nv.NVMLError(nv.NVML_ERROR_FUNCTION_NOT_FOUND)
    if isinstance(how, int):
        return lambda *_: how
    function = (lambda *_: 0) if name == "nvmlDeviceGetPcieThroughput" else find(name)  # it blocks for 20 ms

    def all_ones(*arguments):
        status = function(*arguments)
        for target in (getattr(each, "_obj", each) for each in arguments[name.startswith("nvmlDevice") :]):
            if not status and isinstance(target, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
                ctypes.memset(ctypes.addressof(target), 0xFF, ctypes.sizeof(target))
        return status

    return all_ones if how == "garbage" else function


def outcome(judged):
    """Every value that is known after two polls. Each outcome that is new is also judged and drawn."""
    try:
        driver = start_driver()
    except SourceError as error:
        return {"refused": error.code}
    reader = NvidiaReader(0, Gpu(Device(0)))
    polls = [reader.poll(PollRequest(with_processes=True, health_every_s=5)) for _ in range(2)]
    gpu, listed = polls[-1].gpu, polls[-1].placements or []
    values = driver._asdict() | gpu.device._asdict() | gpu.health._asdict() | {"status": gpu.status}
    values |= gpu.reading._asdict() if gpu.reading else {}
    values |= {f"mig {each.gpu_instance} {name}": value for each in gpu.mig for name, value in each._asdict().items()}
    values |= {f"pid {each.pid} memory": each.memory_bytes for each in listed}
    values |= {"events": len(polls[-1].events) or None}
    known = {name: value for name, value in values.items() if value is not None and name not in VARYING}
    if (kind := frozenset(known)) not in judged:
        judged.add(kind)
        session, pids = Session(Origin(), Config(), CATALOG), [each.pid for each in listed]
        census = tuple(Process(pid, "job", "python x.py") for pid in pids), tuple(map(Usage, pids)), tuple(listed)
        for second in range(0, 60, 2):
            session.add(Sample(second, Host(), (gpu,), *census))
        json.dumps(report(session), allow_nan=False)
        for page in "overview", "gpu", "job":
            draw_screen(session, View(page), 160, 48)
    return known


nv._nvmlGetFunctionPointer, rates.GPM_MIN_SPACING_S, judged = pointer, 0, set()
sound, cases = outcome(judged), []
for name in filter(re.compile(sys.argv[1]).search, sorted(called | {"nvmlErrorString"})):
    for how in [*CODES, "missing", *["garbage"] * ("Get" in name and not any(map(name.__contains__, HANDLES)))]:
        broken = {name: how}
        if name == "nvmlErrorString":  # which matters only when another call fails with a code that has no words
            broken = {
                name: "missing",
                "nvmlDeviceGetPowerUsage": 4321,
                "nvmlInitWithFlags": 4321 * (how == 999) or None,
            }
        found = outcome(judged)
        changed = {key: value for key, value in found.items() if sound.get(key) != value}
        cases.append({"function": name, "how": how, "changed": changed, "unknown": sorted(sound.keys() - found.keys())})
json.dump({"sound": sound, "cases": cases}, sys.stdout)
