"""The interface between gputop and the driver of one GPU maker.

A maker needs a subclass of `Backend`, a subclass of `GpuReader`, and a line in `BACKENDS` in `makers.py`. Their calls
may block for good: they run on threads that gputop can abandon, so a backend needs no timeouts of its own.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from gputop.samples import Event, Gpu, Placement


class PollRequest(NamedTuple):
    """What a poll should read besides the GPU's load, which it always reads."""

    with_processes: bool
    health_every_s: float  # a `Health` that is younger than this need not be read again


class PollResult(NamedTuple):
    """What one poll of one GPU found."""

    gpu: Gpu  # with the status "lost" and no reading if the GPU cannot be read
    placements: list[Placement] | None = None  # the processes on the GPU, or None if they were not read
    events: tuple[Event, ...] = ()


class GpuReader(ABC):
    """Reads one GPU. Only one poll runs at a time, though not always on the same thread."""

    def __init__(self, last_known: Gpu) -> None:
        # The GPU without a reading, which is shown while a poll hangs. `poll` keeps it up to date.
        self.last_known = last_known
        # The GPU's number among all on this host, of whichever maker. Every record in a PollResult must use it.
        self.index = last_known.device.index
        # Set by `poll` if this user may not open the GPU. It is then left out of the samples.
        self.is_forbidden = False
        # Why each unreadable field is unreadable, for `gputop doctor`.
        self.problems: dict[str, str] = {}

    @abstractmethod
    def poll(self, request: PollRequest) -> PollResult:
        """Read the GPU. Leave a field that cannot be read as None: an exception stops the monitoring."""

    @property
    def last_call_at(self) -> float:
        """When the latest call to the driver began, on the monotonic clock.

        The first poll is given extra time for as long as this advances, which tells a slow driver from a hung one.
        """
        return -math.inf

    @property
    def reports_xids(self) -> bool:
        """Whether the driver reports Xid errors to this reader, so that no event means no error."""
        return False


class Backend(ABC):
    """The driver of one GPU maker.

    The constructor starts the driver and sets `gpu_count`. If there is nothing to watch it raises a SourceError, whose
    code is "no-driver" or "no-gpu" if the host simply has no GPU of this maker.
    """

    maker: ClassVar[str]  # as messages name it: "NVIDIA"
    permission_hint: ClassVar[str] = "Check the mode of the device files."  # shown if no GPU may be opened

    gpu_count: int
    driver_version: str | None = None
    cuda_version: str | None = None

    @abstractmethod
    def make_reader(self, position: int, last_known: Gpu) -> GpuReader:
        """Return a reader for the GPU that this driver numbers `position`, from 0. This call must not block."""

    def restart(self) -> None:  # noqa: B027
        """Reconnect to a driver that may have been reloaded, and update `gpu_count` and the versions.

        This is called every few seconds while all of this backend's GPUs are lost, and never during one of their
        polls. Afterwards each GPU gets a new reader. By default there is nothing to reconnect.
        """
