"""Which GPU `gputop bench` is to measure, and whether it is free. CUDA is then told its UUID, so both mean the same."""

import os
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.session import EMPTY_BYTES
from gputop.collectors.gpus.busy import BUSY_PCT, BUSY_SHARE
from gputop.errors import GputopError
from gputop.samples import Gpu, MigInstance, Placement, Sample
from gputop.visible_gpus import visible_gpus


class Target(NamedTuple):
    gpu: Gpu
    instance: MigInstance | None = None

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.gpu.device.index

    @property
    def uuid(self) -> str | None:
        return (self.instance or self.gpu.device).uuid

    def jobs(self, sample: Sample) -> list[Placement]:
        """The processes that compute on it."""
        return [
            placed
            for placed in sample.placements
            if placed.gpu == self.index
            and placed.kind in ("compute", "mps")
            and placed.attribution != "candidate"
            and (self.instance is None or placed.gpu_instance == self.instance.gpu_instance)
        ]

    def is_shared(self, sample: Sample) -> bool:
        """In a container one process may be listed twice: under the host's pid, and under its own."""
        by_driver = [placed.attribution == "driver" for placed in self.jobs(sample)]
        return max(by_driver.count(True), by_driver.count(False)) > 1

    def other_use(self, sample: Sample) -> str | None:
        """Containers may list no processes. A card can also stick at busy with nothing on it, after a job is killed."""
        if pids := [str(placed.pid) for placed in self.jobs(sample)]:
            return f"pid {', '.join(pids[:3])}" + f" and {len(pids) - 3} more" * (len(pids) > 3)
        reading = next(gpu.reading for gpu in sample.gpus if gpu.device.index == self.index)
        if not (memory := self.instance or reading):
            return None
        used_bytes, total_bytes = memory.memory_used_bytes or 0, (self.instance or self.gpu.device).memory_total_bytes
        if total_bytes and used_bytes > BUSY_SHARE * total_bytes:
            return f"{units.size(used_bytes)} of its memory is taken"
        util_pct = (reading.util_pct if reading and not self.instance else None) or 0
        return f"{units.percent(util_pct)} utilization" if util_pct >= BUSY_PCT and used_bytes > EMPTY_BYTES else None


def choose(sample: Sample, device: str, index: int | None) -> Target:
    """`device` is as torch names it, or a UUID. `index` is nvidia-smi's."""
    gpus, order = {gpu.device.index: gpu for gpu in sample.gpus}, os.environ.get("CUDA_DEVICE_ORDER")
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = visible_gpus(sample.gpus, value, order)
    entries = [str(each) for each in gpus] if value is None else [entry.strip() for entry in value.split(",")]
    if index is not None:
        if index not in gpus:
            raise _missing(f"GPU {index}", f"The indices here are {units.index_ranges(list(gpus))}")
        entry = entries[visible.index(index)] if visible and index in visible else ""
    elif device.startswith("cuda"):
        position = int(device.partition(":")[2] or 0)
        if device != "cuda" or value is not None:
            visible = visible_gpus(sample.gpus, ",".join(entries), order)
        if visible is None:
            raise GputopError("usage", "CUDA numbers unlike GPUs in an order of its own. Name one with -o INDEX.")
        if position >= len(visible):
            seen = f"CUDA sees {units.count(len(visible), 'GPU')}"
            raise _missing(f"cuda:{position}", seen + f", with CUDA_VISIBLE_DEVICES={value!r}" * (value is not None))
        index, entry = visible[position], entries[position]
    elif named := visible_gpus(sample.gpus, device, order):
        index, entry = named[0], device
    else:
        raise _missing(f"GPU with the id {device}", "`nvidia-smi -L` lists the ids")
    if visible is not None and index not in visible:
        raise GputopError(
            "usage", f"GPU {index} is not in CUDA_VISIBLE_DEVICES={value!r}, so it may be someone else's."
        )
    return Target(gpus[index], _instance(gpus[index], entry))


def _missing(what: str, hint: str) -> GputopError:
    return GputopError("no-such-gpu", f"There is no {what}. {hint}.")


def _instance(gpu: Gpu, entry: str) -> MigInstance | None:
    """The one that is named, or else the first, as CUDA takes. Old drivers name it MIG-GPU-uuid/instance/part."""
    if not gpu.health.mig_mode or gpu.device.virtual:
        return None
    if not gpu.mig:
        raise GputopError("no-such-gpu", f"GPU {gpu.device.index} is in MIG mode, and has no instance to run on.")
    named = (
        each
        for each in gpu.mig
        if entry.startswith("MIG-") and ((each.uuid or "").startswith(entry) or f"/{each.gpu_instance}/" in entry)
    )
    return next(named, gpu.mig[0])
