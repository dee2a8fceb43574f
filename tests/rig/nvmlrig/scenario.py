"""Read a scenario file, check it, and expand it into devices, processes and faults."""

import math
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

try:
    import tomllib
except ImportError:  # Python 3.10
    from pip._vendor import tomli as tomllib

from . import ROOT, RigError

FOLDER = ROOT / "scenarios"
METRICS = re.findall(r"(?:VALUE|PERCENT)\((\w+)\)", (ROOT / "src" / "metrics.def").read_text())
PHASE = {"at": 0, "level": 0, "slope": 0, "noise": 0, "period": 0, "duty": 0.5, "low": 0}
KINDS = {"compute": 1, "graphics": 2, "compute+graphics": 3, "mps": 4}
REASONS = {
    "none": 0, "idle": 0x1, "app_clocks": 0x2, "power_cap": 0x4, "hw_slowdown": 0x8,
    "sync_boost": 0x10, "sw_thermal": 0x20, "hw_thermal": 0x40, "power_brake": 0x80,
}  # fmt: skip
ERRORS = {
    "UNINITIALIZED": 1, "INVALID_ARGUMENT": 2, "NOT_SUPPORTED": 3, "NO_PERMISSION": 4, "NOT_FOUND": 6,
    "INSUFFICIENT_SIZE": 7, "DRIVER_NOT_LOADED": 9, "TIMEOUT": 10, "FUNCTION_NOT_FOUND": 13, "GPU_IS_LOST": 15,
    "RESET_REQUIRED": 16, "OPERATING_SYSTEM": 17, "LIB_RM_VERSION_MISMATCH": 18, "UNKNOWN": 999,
}  # fmt: skip
DRIVER = {"version": "580.65.06", "cuda": 13000, "max_field": 9999, "hide": []}
PROCESS = {
    "name": "", "command": "", "comm": "", "env": {}, "parent": "", "gpu": [], "mig": None, "copies": 1,
    "kind": "compute", "memory_mib": 0, "memory_known": True, "share": 1, "cpu": 0, "start": 0,
    "exit": math.inf, "workers": 0, "worker_cpu": 0, "ghost": False, "holds": None,
    "real": False, "log": os.devnull, "pid": 0, "pid_file": "",
}  # fmt: skip
FAULT = {
    "gpus": [-1], "calls": ["*"], "from": 0, "until": math.inf, "error": "", "hang": 0, "latency_ms": 0,
    "reload": False,
}  # fmt: skip
XID = {"gpu": 0, "at": 0, "code": 0}
TABLES = ("metrics", "mig", "process", "fault", "xid")
TOP = {"about": "", "base": "", "seed": 0, "gpus": {}, "driver": {}} | {table: [] for table in TABLES}

Curve = list[dict[str, float]]


@dataclass
class Device:
    name: str
    parent: int = -1
    curves: dict[str, Curve] = field(default_factory=dict)
    busy_file: str = ""

    def set(self, metrics: dict) -> None:
        """Each curve replaces the earlier one from its first phase on; `false` removes the metric."""
        for metric, spec in metrics.items():
            _one_of(metric, METRICS, "metric")
            earlier = self.curves.pop(metric, [])
            if spec is not False:
                self.curves[metric] = _curve(spec, earlier)


def _one_of(value, known, what: str):
    if value not in known:
        raise RigError(f"unknown {what} {value!r}; known: {', '.join(map(str, known))}")
    return value


def _filled(table: dict, defaults: dict, what: str) -> dict:
    return defaults | {_one_of(key, defaults, f"{what} key"): value for key, value in table.items()}


def _number(value: float | str) -> float:
    if isinstance(value, str):
        return sum(REASONS[_one_of(reason, REASONS, "throttle reason")] for reason in value.split("+"))
    return float(value)


def _curve(spec, earlier: Curve) -> Curve:
    tables = [
        item if isinstance(item, dict) else {"level": item} for item in (spec if isinstance(spec, list) else [spec])
    ]
    phases = [{key: _number(value) for key, value in _filled(table, PHASE, "phase").items()} for table in tables]
    phases.sort(key=lambda phase: phase["at"])
    return [phase for phase in earlier or [PHASE] if phase["at"] < phases[0]["at"]] + phases


def _expand(text: object, variables: dict[str, int]) -> str:
    """Fill in {gpu}, {gpus}, {i} and {byte:ff}; any other braces stay as they are."""
    text = re.sub(r"\{(gpus?|i)\}", lambda match: str(variables[match[1]]), str(text))
    return re.sub(r"\{byte:([0-9a-f]{2})\}", lambda match: os.fsdecode(bytes.fromhex(match[1])), text)


def read(name: str, beside: Path = Path()) -> dict:
    """The tables of a scenario, on top of those of its `base`."""
    path = next((p for p in (FOLDER / f"{name}.toml", beside / name) if p.is_file()), None)
    if path is None:
        raise RigError(f"no scenario or file {name!r}; try `rig list`")
    own = tomllib.loads(path.read_text(encoding="utf-8"))
    base = read(own["base"], path.parent) if "base" in own else TOP
    return _filled(own, base, "scenario") | {key: base[key] + own.get(key, []) for key in TABLES}


class Scenario:
    def __init__(self, name: str) -> None:
        try:
            self._load(read(name))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise RigError(f"{name} is malformed: {type(error).__name__}: {error}") from None

    def _load(self, spec: dict) -> None:
        self.seed = spec["seed"]
        self.driver = _filled(spec["driver"], DRIVER, "driver")
        self.devices: list[Device] = []
        self.processes: dict[str, dict] = {}
        models = tomllib.loads((ROOT / "models.toml").read_text(encoding="utf-8"))
        common = models.pop("common")
        for model, count in spec["gpus"].items():
            metrics = common | models[_one_of(model, models, "model")]
            name = metrics.pop("name")
            for _ in range(count):
                self.devices.append(Device(name))
                self.devices[-1].set(metrics)
        self.gpus = range(len(self.devices))
        for table in map(dict, spec["metrics"]):
            name = _expand(table.pop("name", ""), {})
            busy_file = table.pop("busy_file", "")
            for gpu in table.pop("gpus", self.gpus):
                self.devices[self._gpu(gpu)].set(table)
                self.devices[gpu].name = name or self.devices[gpu].name
                self.devices[gpu].busy_file = _expand(busy_file, {"gpu": gpu}) or self.devices[gpu].busy_file
        for table in map(dict, spec["mig"]):
            self._add_mig(table)
        for table in spec["process"]:
            self._add_processes(_filled(table, PROCESS, "process"))
        self.faults = [self._fault(_filled(table, FAULT, "fault")) for table in spec["fault"]]
        self.xids = sorted((_filled(table, XID, "xid") for table in spec["xid"]), key=lambda xid: xid["at"])
        for xid in self.xids:
            self._gpu(xid["gpu"])

    def _gpu(self, index: int) -> int:
        return _one_of(index, self.gpus, "GPU")

    def _fault(self, fault: dict) -> dict:
        return fault | {
            "gpus": [gpu if gpu == -1 else self._gpu(gpu) for gpu in fault["gpus"]],
            "calls": [fault["calls"]] if isinstance(fault["calls"], str) else fault["calls"],
            "error": ERRORS[_one_of(fault["error"], ERRORS, "error")] if fault["error"] else 0,
            "delay": fault["hang"] + fault["latency_ms"] / 1000,
        }

    def _add_mig(self, table: dict) -> None:
        gpu, profile = self._gpu(table.pop("gpu")), table.pop("profile")
        parent = self.devices[gpu]
        parent.set({"mig_mode": 1} | dict.fromkeys(("util", "mem_util", "encoder", "decoder"), False))
        self.devices.append(Device(f"{parent.name} MIG {profile}", gpu))
        self.devices[-1].set({"compute_instance": 0, "slices": int(profile.split("g")[0])} | table)

    def _device(self, gpu: int, mig: int | None) -> int:
        instances = [i for i, device in enumerate(self.devices) if device.parent == gpu]
        return self._gpu(gpu) if mig is None else instances[mig]

    def _add_processes(self, spec: dict) -> None:
        gpu, holds = spec["gpu"], spec["holds"]
        places = [[g] for g in self.gpus] if gpu == "each" else [gpu if isinstance(gpu, list) else [gpu]]
        words = shlex.split(spec["command"]) if isinstance(spec["command"], str) else spec["command"]
        is_started_by_rig = not (spec["ghost"] or spec["pid"] or spec["pid_file"])
        if is_started_by_rig and not words:
            raise RigError(f"process {spec['name']!r} needs a `command`, a `pid`, a `pid_file`, or `ghost = true`")
        for i, gpus in enumerate(place for place in places for _ in range(spec["copies"])):
            variables = {"i": i, "gpu": gpus[0] if gpus else 0, "gpus": len(self.gpus)}
            name = _expand(spec["name"], variables) or f"process{len(self.processes)}"
            parent = _expand(spec["parent"], variables)
            if name in self.processes:
                raise RigError(f"two processes are named {name!r}; put {{i}} in the name")
            self.processes[name] = process = spec | {
                "parent": parent and _one_of(parent, self.processes, "parent"),
                "is_started_by_rig": is_started_by_rig,
                "log": _expand(spec["log"], variables),
                "pid_file": _expand(spec["pid_file"], variables),
                "comm": _expand(spec["comm"], variables),
                "argv": [_expand(word, variables) for word in words],
                "env": {key: _expand(value, variables) for key, value in spec["env"].items()},
                "devices": [self._device(g, spec["mig"]) for g in gpus],
                "holds": {None: gpus, "all": list(self.gpus)}[holds] if holds in (None, "all") else holds,
                "kinds": KINDS[_one_of(spec["kind"], KINDS, "kind")],
                "memory": _curve(spec["memory_mib"], []),
            }
            worker = process | {"parent": name, "devices": [], "cpu": spec["worker_cpu"], "comm": "pt_data_worker"}
            self.processes |= {f"{name}.worker{n}": worker for n in range(spec["workers"])}
