"""The interface of a live source of several hosts, and the samples for a host that cannot be read."""

from collections.abc import AsyncGenerator
from typing import Protocol

from gputop.samples import Gpu, Host, HostStatus, Origin, Sample, Usage

TIME_STEP_S = 0.001  # the precision of a sample's time


class FleetSource(Protocol):
    """A live source of several hosts' samples, such as ssh, a Slurm job or Prometheus.

    Each host has a name of its own, and its times run forwards on one clock that all hosts share.

    Every host that is known in advance gets a `connecting` sample before any is waited for, and a sample with another
    status within a bounded time. A host that is not `ok` still gets a sample now and then, made by `silent_sample`.
    """

    origin: Origin  # final by the first sample that is `ok`
    notes: list[str]

    def samples(self) -> AsyncGenerator[list[Sample], None]:
        """Yield batches of new samples until there is no more to watch. Raise a GputopError that the user must fix."""


def silent_sample(
    last: Sample, time_s: float, status: HostStatus, reason: str | None, work_has_left: bool = False
) -> Sample:
    """Return a sample for a host that sends no data: the GPUs and processes of its `last` sample, without figures.

    The GPUs are marked stale rather than lost, because nothing is known to be wrong with them. `work_has_left` says
    that the silence is, or may be, because the watched job no longer runs on the host.
    """
    return Sample(
        time_s,
        last.host._replace(status=status, reason=reason, work_has_left=work_has_left),
        tuple(Gpu(gpu.device, None, gpu.health, "stale", gpu.mig) for gpu in last.gpus),
        last.processes,
        tuple(Usage(usage.pid) for usage in last.usage),
        tuple(placement._replace(memory_bytes=None, util_pct=None) for placement in last.placements),
    )


def connecting(name: str, time_s: float, via: str) -> Sample:
    """Return the sample for a host that has not answered yet. `via` says how it is reached, such as "ssh"."""
    return Sample(time_s, Host(name, status="connecting", via=via))


def time_after(last: Sample, time_s: float) -> float:
    """Return `time_s` rounded to a millisecond, and moved on if need be so that it is later than the last sample."""
    return round(max(time_s, last.time_s + TIME_STEP_S), 3)
