"""What is asked of the driver, and what it answers. These records can be imported even where pynvml cannot."""

from typing import NamedTuple

from gputop.samples import Event, Gpu, Placement


class Driver(NamedTuple):
    version: str | None
    cuda: str | None
    gpus: int


class Wanted(NamedTuple):
    """What a poll reads beyond the load."""

    processes: bool
    health_every_s: float


class Poll(NamedTuple):
    gpu: Gpu
    listed: list[Placement] | None = None  # None when they were not asked for
    events: tuple[Event, ...] = ()
