"""Samples of this machine: its GPUs, their processes and the host, tick by tick."""

import math
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from gputop.collectors.gpus.nvidia.binding import require_binding
from gputop.collectors.gpus.nvidia.polls import Driver, Wanted
from gputop.collectors.gpus.nvidia.pool import POLL_TIMEOUT_S, GpuPool
from gputop.collectors.host.procfs import boot_s, uptime_s
from gputop.collectors.poller_thread import aside, wait
from gputop.errors import SourceError
from gputop.samples import Event, Sample

if TYPE_CHECKING:
    from gputop.collectors.host.poller import HostPoller
    from gputop.collectors.servers.scraping import Servers

START_TIMEOUT_S = 30  # without persistence mode, starting NVML on eight GPUs takes several seconds
FIRST_ANSWER_TIMEOUT_S = 10
PROCESSES_EVERY_S, HEALTH_EVERY_S = 1.9, 4.9
AT_EASE_TIMES = 5  # as long between them
MIN_SPACING_S = 0.05
CLOCK_STEP_S = 2  # a smaller step of the wall clock is not worth a break in the session
NO_DRIVER = Driver(None, None, 0)  # probes need none


def start_driver() -> Driver:
    """Start NVML, or raise a SourceError that says why it or its binding cannot be used."""
    require_binding()
    from gputop.collectors.gpus.nvidia import driver

    return driver.start_driver()


async def find_driver() -> Driver:
    starting = aside("nvml", start_driver)
    await wait([starting], START_TIMEOUT_S)
    if not starting.done():
        raise SourceError("driver-hang", f"The NVIDIA driver gave no answer in {START_TIMEOUT_S} s. See `dmesg`.")
    return starting.result()


class LiveCollector:
    def __init__(
        self, driver: Driver, attached_pid: int | None, follows_clock: bool = False, since_s: float | None = None
    ) -> None:
        self.gpus = GpuPool(driver)
        self.servers: Servers | None = None
        self.at_ease = False
        self._attached_pid, self._since_s = attached_pid, time.time() if since_s is None else since_s
        self._began = self._sampled = time.monotonic()
        self._stopping = False
        self._alarm: Future[None] = Future()
        self._processes_at: float | None = None
        self._follows_clock = follows_clock
        self._wall_offset_s = time.time() - uptime_s()

    @classmethod
    async def start(cls, attached_pid: int | None = None, follows_clock: bool = False) -> "LiveCollector":
        """A clock that is set does not bend the session, unless it `follows_clock`: then time may even run back."""
        return cls(await find_driver(), attached_pid, follows_clock)

    @cached_property
    def _host(self) -> "HostPoller":
        from gputop.collectors.host.poller import HostPoller  # with psutil: the GPUs' first poll need not wait for it

        return HostPoller(self._attached_pid, self._since_s)

    @property
    def processes_are_late(self) -> bool:
        return self._host.is_late

    def expects_probe(self, pid: int | None) -> bool:
        return self._host.processes.expects_probe(pid)

    def stop(self) -> None:
        """The next of the `samples` is taken at once, and is the last."""
        if not self._stopping:
            self._stopping = True
            self._alarm.set_result(None)

    def close(self) -> None:
        self.gpus.close()
        self._host.close()

    async def samples(self, interval_s: float, duration_s: float = math.inf) -> AsyncGenerator[Sample, None]:
        """After the first `sample`: one each interval, and one as the duration ends."""
        due, end = self._began, self._began + duration_s
        try:
            while due < end:
                missed = max((time.monotonic() - due) // interval_s, 0)
                due += (missed + 1) * interval_s
                due = end if due > end - MIN_SPACING_S else due
                self._alarm = Future()  # before the look at `_stopping`, which a signal may set at any moment
                if not self._stopping:
                    await wait([self._alarm], due - time.monotonic())
                if self._stopping:
                    await wait([Future()], self._sampled + MIN_SPACING_S - time.monotonic())
                    if self._host.is_late:  # and so from before the stop
                        yield await self.sample(with_processes=True)
                    due = end
                yield await self.sample(with_processes=due == end)
        finally:
            self.close()

    async def sample(self, with_processes: bool = False) -> Sample:
        now, time_s = time.monotonic(), self._time_s()
        first, self._sampled, slack = self._processes_at is None, now, AT_EASE_TIMES if self.at_ease else 1
        with_processes |= self._processes_at is None or now - self._processes_at >= slack * PROCESSES_EVERY_S
        polls = await self.gpus.poll(Wanted(with_processes, slack * HEALTH_EVERY_S), first)
        gpus = tuple(poll.gpu for poll in polls)
        if with_processes:
            self._processes_at = now
            timeout_s = FIRST_ANSWER_TIMEOUT_S if first or self._stopping else POLL_TIMEOUT_S
            await self._host.poll(gpus, self.gpus.listed, timeout_s)
        census, load = self._host.take()
        if any(probe.counts.ended for probe in census.probes):  # its job ends with the next look
            self._processes_at = -math.inf
        events = tuple(event for poll in polls for event in poll.events)
        if with_processes and self._host.oom_kills.any_new():
            events += (Event("oom-kill"),)
        host = self._host.machine.describe(time_s, self.gpus.driver.version, self.gpus.driver.cuda)
        sample = Sample(time_s, host, gpus, *census[:3], load, events, census.probes)
        return self.servers.add_to(sample) if self.servers else sample

    def _time_s(self) -> float:
        up_s, wall_s = uptime_s(), time.time()
        if self._follows_clock and abs(wall_s - up_s - self._wall_offset_s) > CLOCK_STEP_S:
            self._wall_offset_s = wall_s - up_s
            boot_s.cache_clear()  # processes are timed by the same clock
        return round(up_s + self._wall_offset_s, 3)
