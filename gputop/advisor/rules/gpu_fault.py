"""A GPU that has fallen off the bus. No check may pass over that."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.units import index_ranges

RULE = "gpu-fault"


def gpu_fault(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    lost = tuple(track.index for track in seen.tracks if track.gpu.status == "lost")
    if not lost:
        return None
    return Advice(
        RULE,
        "critical",
        f"GPU {index_ranges(list(lost))} is lost",
        ("the driver answers its calls with errors",),
        "Move the job to another node. This one needs a reset or a reboot; the kernel log has the cause.",
        "sudo dmesg | grep -i xid",
        confidence="high",
        gpus=lost,
    )
