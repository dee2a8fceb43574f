"""Whether another job is using a GPU, for the commands that need one to themselves."""

from gputop import units
from gputop.advisor.session.track import EMPTY_BYTES
from gputop.samples import MigInstance, Placement, Sample

# Both are more than a desktop takes.
BUSY_UTIL_PCT = 20
BUSY_MEMORY_SHARE = 0.15
PIDS_SHOWN = 3


def compute_processes(sample: Sample, gpu_index: int, instance: MigInstance | None = None) -> list[Placement]:
    """Return the processes that are known to compute on a GPU, or on one MIG instance of it."""
    return [
        placement
        for placement in sample.placements
        if placement.gpu == gpu_index
        and placement.kind in ("compute", "mps")
        and placement.attribution != "candidate"  # a candidate is only a guess at which GPU the process is on
        and (instance is None or placement.gpu_instance == instance.gpu_instance)
    ]


def why_busy(sample: Sample, gpu_index: int, instance: MigInstance | None = None) -> str | None:
    """Return the sign that a job is using a GPU or a MIG instance, such as "pid 4242", or None if it is free.

    Memory and utilization count too, because a container may list no processes.
    """
    if processes := compute_processes(sample, gpu_index, instance):
        return _describe_pids(processes)
    if instance:  # the card's utilization says nothing about one instance
        return _describe_load_if_busy(instance.memory_used_bytes or 0, instance.memory_total_bytes, util_pct=0)
    for gpu in sample.gpus:
        if gpu.device.index == gpu_index and (reading := gpu.reading):
            return _describe_load_if_busy(
                reading.memory_used_bytes or 0, gpu.device.memory_total_bytes, reading.util_pct or 0
            )
    return None


def _describe_load_if_busy(used_bytes: int, total_bytes: int | None, util_pct: float) -> str | None:
    """Describe the memory use or utilization that shows that a job is using a GPU, or return None if both are low."""
    if total_bytes and used_bytes > BUSY_MEMORY_SHARE * total_bytes:
        return f"{units.size(used_bytes)} of its memory is taken"
    # After a job is killed, a card can stick at full utilization with nothing on it.
    if util_pct >= BUSY_UTIL_PCT and used_bytes > EMPTY_BYTES:
        return f"{units.percent(util_pct)} utilization"
    return None


def _describe_pids(processes: list[Placement]) -> str:
    """Return words such as "pid 11, 12, 13 and 5 more"."""
    text = "pid " + ", ".join(str(process.pid) for process in processes[:PIDS_SHOWN])
    if len(processes) > PIDS_SHOWN:
        text += f" and {len(processes) - PIDS_SHOWN} more"
    return text
