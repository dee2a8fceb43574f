"""Which GPUs and MIG instances a new job can have."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop import recovery, units
from gputop.advisor.session.hardware import shares_host_memory
from gputop.advisor.xids import look_up_xid
from gputop.samples import Gpu, MigInstance, Placement, Sample

UNLISTED_BYTES = 200 * units.MIB  # more that no process explains is a job in another container
IDLE_PCT = 15  # a GPU that only draws a desktop


class Slot(NamedTuple):
    """A whole GPU, or one of its instances."""

    gpu: Gpu
    instance: MigInstance | None
    free_bytes: int | None
    in_use: str | None  # how that shows
    fault: str | None

    @property
    def uuid(self) -> str | None:
        return self.instance.uuid if self.instance else self.gpu.device.uuid

    def obstacle(self, needed_bytes: int | None, share: bool) -> str | None:
        if reason := self.fault or (None if share else self.in_use):
            return reason
        if needed_bytes and self.free_bytes is None:
            return "its free memory is unknown"
        return (
            f"it has only {units.size(self.free_bytes)} free" if (self.free_bytes or 0) < (needed_bytes or 0) else None
        )


def critical_xids(sample: Sample) -> dict[int | None, int | None]:
    """Return, by GPU, an Xid in this sample after which that GPU must take no job."""
    xids = (event for event in sample.events if event.kind == "xid")
    return {event.gpu: event.code for event in xids if look_up_xid(event.code).response.severity == "critical"}


def slots(sample: Sample, xids: Mapping[int | None, int | None]) -> list[Slot]:
    """Return every slot, the best first: unused, whole, drawing no desktop, and with the most free memory.

    `xids` has the `critical_xids` of all the samples so far.
    """

    def preference(slot: Slot) -> tuple[bool, bool, bool, int]:
        is_listed = any(placed.gpu == slot.gpu.device.index for placed in sample.placements)
        return bool(slot.in_use), bool(slot.instance), is_listed, -round((slot.free_bytes or 0) / units.GIB)

    found = (slot for gpu in sample.gpus for slot in _slots_of(gpu, sample, _fault(gpu, xids.get(gpu.device.index))))
    return sorted(found, key=preference)


def _slots_of(gpu: Gpu, sample: Sample, fault: str | None) -> Iterator[Slot]:
    here, now = [placed for placed in sample.placements if placed.gpu == gpu.device.index], gpu.reading
    if now is None or not gpu.mig:
        use = now and _use(here, now.memory_used_bytes, now.mean_util_pct)
        yield Slot(gpu, None, _free_bytes(gpu, sample), use, fault)
        return
    for instance in gpu.mig:
        used, total = instance.memory_used_bytes, instance.memory_total_bytes
        on_it = [placed for placed in here if placed.gpu_instance == instance.gpu_instance]
        free_bytes = None if used is None or total is None else total - used
        yield Slot(gpu, instance, free_bytes, _use(on_it, used, None), fault)


def _free_bytes(gpu: Gpu, sample: Sample) -> int | None:
    """Return the memory that a new job can have: the GPU's own, or the host's if the GPU has none."""
    if gpu.reading is None:
        return None
    if not shares_host_memory(gpu.device):
        return gpu.reading.memory_free_bytes
    total_bytes, used_bytes = sample.host.memory_total_bytes, sample.load.memory_used_bytes
    return None if total_bytes is None or used_bytes is None else total_bytes - used_bytes


def _use(placements: Sequence[Placement], used_bytes: int | None, util_pct: float | None) -> str | None:
    if pids := [placed.pid for placed in placements if not placed.only_draws]:
        return f"pid {pids[0]} is on it" if len(pids) == 1 else f"{len(pids)} processes are on it"
    if used_bytes is None and util_pct is None:
        return "its use cannot be read"
    desktop_bytes = sum(placed.memory_bytes or 0 for placed in placements)
    if (used_bytes or 0) - desktop_bytes > UNLISTED_BYTES * (1 + bool(placements)):
        return f"{units.size(used_bytes)} of it is taken"
    return f"it is {units.percent(util_pct)} busy" if (util_pct or 0) > IDLE_PCT else None


def _fault(gpu: Gpu, critical_xid: int | None) -> str | None:
    health = gpu.health
    if health.recovery_action:
        return f"it needs {recovery.need_of(health.recovery_action)}"
    if critical_xid is not None:
        return f"it reported Xid {critical_xid}: {look_up_xid(critical_xid).meaning}"
    faults = {
        f"it is {gpu.status}": gpu.status != "ok",
        "it has memory errors": health.ecc_uncorrected or health.remap_failed or health.remap_pending,
        "it is in MIG mode, and has no instance": health.mig_mode and not gpu.mig,
    }
    return next((fault for fault, applies in faults.items() if applies), None)
