"""Which GPUs and MIG instances a new job can have."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop import recovery, units
from gputop.advisor.session.hardware import shares_host_memory
from gputop.advisor.xids import look_up_xid
from gputop.samples import Gpu, MigInstance, Placement, Sample

# More used memory than this, which no listed process explains, is a job in another container. A desktop gets double.
MAX_UNEXPLAINED_BYTES = 200 * units.MIB
MAX_IDLE_UTIL_PCT = 15  # a GPU that only draws a desktop stays below this


class Slot(NamedTuple):
    """A place for a job: a whole GPU, or one of its MIG instances."""

    gpu: Gpu
    instance: MigInstance | None
    free_bytes: int | None
    sign_of_use: str | None  # such as "pid 42 is on it"; None if it is unused
    fault: str | None  # such as "it has memory errors"

    @property
    def uuid(self) -> str | None:
        """The UUID by which CUDA_VISIBLE_DEVICES names it."""
        return self.instance.uuid if self.instance else self.gpu.device.uuid

    def why_unavailable(self, needed_bytes: int | None, may_share: bool) -> str | None:
        """Return why a job that needs this much memory cannot have this GPU or MIG instance, or None if it can."""
        if self.fault:
            return self.fault
        if self.sign_of_use and not may_share:
            return self.sign_of_use
        if self.free_bytes is None:
            return "its free memory is unknown" if needed_bytes else None
        if self.free_bytes < (needed_bytes or 0):
            return f"it has only {units.size(self.free_bytes)} free"
        return None


def critical_xids(sample: Sample) -> dict[int | None, int | None]:
    """Return, by GPU, an Xid in this sample after which that GPU must take no job."""
    xids = (event for event in sample.events if event.kind == "xid")
    return {event.gpu: event.code for event in xids if look_up_xid(event.code).response.severity == "critical"}


def ranked_slots(sample: Sample, xids: Mapping[int | None, int | None]) -> list[Slot]:
    """Return a slot for every GPU or MIG instance, the best for a new job first.

    Unused ones come first, then whole GPUs, then those with no process at all (not even a desktop), then those with the
    most free memory. `xids` has, by GPU index, a critical Xid error that was seen on it.
    """

    def rank(slot: Slot) -> tuple[bool, bool, bool, int]:
        has_processes = any(placement.gpu == slot.gpu.device.index for placement in sample.placements)
        free_gib = round((slot.free_bytes or 0) / units.GIB)  # rounded, so that like GPUs stay in the order of index
        return bool(slot.sign_of_use), bool(slot.instance), has_processes, -free_gib

    slots = [slot for gpu in sample.gpus for slot in _slots_of(gpu, sample, xids.get(gpu.device.index))]
    return sorted(slots, key=rank)


def _slots_of(gpu: Gpu, sample: Sample, critical_xid: int | None) -> Iterator[Slot]:
    """Yield a slot for each of the GPU's MIG instances, or one for the whole GPU if it has none."""
    fault, reading = _fault_of(gpu, critical_xid), gpu.reading
    placements = [placement for placement in sample.placements if placement.gpu == gpu.device.index]
    if reading is None:
        yield Slot(gpu, None, None, None, fault)
    elif not gpu.mig:
        sign_of_use = _sign_of_use(placements, reading.memory_used_bytes, reading.mean_util_pct)
        free_bytes = _free_host_bytes(sample) if shares_host_memory(gpu.device) else reading.memory_free_bytes
        yield Slot(gpu, None, free_bytes, sign_of_use, fault)
    else:
        for instance in gpu.mig:
            used_bytes, total_bytes = instance.memory_used_bytes, instance.memory_total_bytes
            free_bytes = None if used_bytes is None or total_bytes is None else total_bytes - used_bytes
            on_instance = [placement for placement in placements if placement.gpu_instance == instance.gpu_instance]
            yield Slot(gpu, instance, free_bytes, _sign_of_use(on_instance, used_bytes, None), fault)


def _free_host_bytes(sample: Sample) -> int | None:
    """Return the host's free memory, which is what a job can have on a GPU that has no memory of its own."""
    total_bytes, used_bytes = sample.host.memory_total_bytes, sample.load.memory_used_bytes
    return None if total_bytes is None or used_bytes is None else total_bytes - used_bytes


def _sign_of_use(placements: Sequence[Placement], used_bytes: int | None, util_pct: float | None) -> str | None:
    """Return what shows that a job is on a GPU or MIG instance, or None if it is unused.

    `placements` are the processes on it. Those that only render graphics, such as a desktop, do not count as a job.
    """
    if pids := [placement.pid for placement in placements if not placement.only_draws]:
        return f"pid {pids[0]} is on it" if len(pids) == 1 else f"{len(pids)} processes are on it"
    if used_bytes is None and util_pct is None:
        return "its use cannot be read"
    if used_bytes and used_bytes > _max_idle_bytes(placements):
        return f"{units.size(used_bytes)} of it is taken"
    if (util_pct or 0) > MAX_IDLE_UTIL_PCT:
        return f"it is {units.percent(util_pct)} busy"
    return None


def _max_idle_bytes(desktop_placements: Sequence[Placement]) -> int:
    """Return how much memory may be in use on a GPU that has no job, and only these graphics processes.

    That is their own memory, plus an allowance for what no process explains, which is doubled with a desktop.
    """
    if not desktop_placements:
        return MAX_UNEXPLAINED_BYTES
    return sum(placement.memory_bytes or 0 for placement in desktop_placements) + 2 * MAX_UNEXPLAINED_BYTES


def _fault_of(gpu: Gpu, critical_xid: int | None) -> str | None:
    """Return why this GPU should take no job at all, or None if it is healthy."""
    health = gpu.health
    if health.recovery_action:
        return f"it needs {recovery.need_of(health.recovery_action)}"
    if critical_xid is not None:
        return f"it reported Xid {critical_xid}: {look_up_xid(critical_xid).meaning}"
    if gpu.status != "ok":
        return f"it is {gpu.status}"
    if health.ecc_uncorrected or health.remap_failed or health.remap_pending:
        return "it has memory errors"
    if health.mig_mode and not gpu.mig:
        return "it is in MIG mode, and has no instance"
    return None
