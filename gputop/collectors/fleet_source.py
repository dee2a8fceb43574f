"""What every live source of several hosts offers."""

from collections.abc import AsyncGenerator
from typing import Protocol

from gputop.samples import Gpu, Host, HostStatus, Origin, Sample


class Remote(Protocol):
    """Each host has a name of its own, and its times run forwards on one clock that all share.

    Every host that is known of in advance has a sample before any is waited for, as `connecting`; within a bounded
    time it has one that is not. A host that is not `ok` still has a sample now and then, made by `unheard`.
    """

    origin: Origin  # final by the first sample that is `ok`
    notes: list[str]

    def samples(self) -> AsyncGenerator[list[Sample], None]:
        """What has arrived, until it is closed or there is no more to watch. Raises what the user must mend."""


def unheard(last: Sample, time_s: float, status: HostStatus, reason: str | None) -> Sample:
    """The host as it last was, without any figure. Its GPUs are not `lost`: nothing is known against them."""
    return Sample(
        time_s,
        last.host._replace(status=status, reason=reason),
        tuple(Gpu(gpu.device, None, gpu.health, "stale", gpu.mig) for gpu in last.gpus),
        last.processes,
        tuple(type(usage)(usage.pid) for usage in last.usage),
        tuple(placed._replace(memory_bytes=None, util_pct=None) for placed in last.placements),
    )


def connecting(name: str, time_s: float, via: str) -> Sample:
    return Sample(time_s, Host(name, status="connecting", via=via))
