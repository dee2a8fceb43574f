"""What a change would do to a job's speed and memory. docs/accuracy.md has the model and its measured error."""

from gputop.estimate.speed.machine import supports
from gputop.estimate.speed.memory import memory_at_batch, memory_in_precision
from gputop.estimate.speed.power import power_cap_speedup
from gputop.estimate.speed.scaling import scaling_speedup
from gputop.estimate.speed.speed import batch_speedup, gpu_speedup, precision_speedup, slice_speedup, speedup
from gputop.estimate.speed.workload import FAMILIES, KINDS, Change, Workload

__all__ = [
    "FAMILIES",
    "KINDS",
    "Change",
    "Workload",
    "batch_speedup",
    "gpu_speedup",
    "memory_at_batch",
    "memory_in_precision",
    "power_cap_speedup",
    "precision_speedup",
    "scaling_speedup",
    "slice_speedup",
    "speedup",
    "supports",
]
