"""What a change would do to a job's speed and memory. docs/accuracy.md has the model and its measured error."""

from gputop.advisor.predict.machine import supports
from gputop.advisor.predict.memory import memory_at_batch, memory_in_precision
from gputop.advisor.predict.power import power_cap_speedup
from gputop.advisor.predict.scaling import scaling_speedup
from gputop.advisor.predict.speed import batch_speedup, gpu_speedup, precision_speedup, slice_speedup, speedup
from gputop.advisor.predict.workload import FAMILIES, KINDS, Change, Workload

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
