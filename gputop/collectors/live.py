"""Samples of this machine: its GPUs, their processes and the host, tick by tick."""

import math
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from gputop.collectors.census import Census
from gputop.collectors.cgroups import OomKills
from gputop.collectors.holders import in_own_pid_namespace
from gputop.collectors.lane import Lane, aside, wait
from gputop.collectors.nvml.driver import Driver, start_driver
from gputop.collectors.nvml.gpu import Wanted
from gputop.collectors.nvml.pool import POLL_TIMEOUT_S, GpuPool
from gputop.collectors.processes import ProcessReader
from gputop.collectors.procfs import boot_s, uptime_s
from gputop.errors import SourceError
from gputop.samples import Event, Gpu, HostLoad, Sample

if TYPE_CHECKING:
    from gputop.collectors.host import HostReader
    from gputop.collectors.servers.scraping import Servers

START_TIMEOUT_S = 30  # without persistence mode, starting NVML on eight GPUs takes several seconds
FIRST_ANSWER_TIMEOUT_S = 10
PROCESSES_EVERY_S, HEALTH_EVERY_S = 1.9, 4.9
AT_EASE_TIMES = 5  # as long between them
MIN_SPACING_S = 0.05
CLOCK_STEP_S = 2  # a smaller step of the wall clock is not worth a break in the session
NO_DRIVER = Driver(None, None, 0)  # probes need none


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
        self._processes = ProcessReader(in_own_pid_namespace(), attached_pid, since_s)
        self._host_lane = Lane("host")  # reading /proc can block too, on a process that is stuck in the driver
        self._host_poll: Future[tuple[Census, HostLoad]] | None = None
        self._host_state = Census(), HostLoad()
        self._began = self._sampled = time.monotonic()
        self._stopping = False
        self._alarm: Future[None] = Future()
        self._processes_at: float | None = None
        self._oom_kills = OomKills()
        self._follows_clock = follows_clock
        self._wall_offset_s = time.time() - uptime_s()

    @classmethod
    async def start(cls, attached_pid: int | None = None, follows_clock: bool = False) -> "LiveCollector":
        """A clock that is set does not bend the session, unless it `follows_clock`: then time may even run back."""
        return cls(await find_driver(), attached_pid, follows_clock)

    @cached_property
    def _host(self) -> "HostReader":
        from gputop.collectors.host import HostReader  # with psutil, which the first poll of the GPUs need not wait for

        return HostReader()

    def expects_probe(self, pid: int | None) -> bool:
        return self._processes.expects_probe(pid)

    def stop(self) -> None:
        """The next of the `samples` is taken at once, and is the last."""
        if not self._stopping:
            self._stopping = True
            self._alarm.set_result(None)

    def close(self) -> None:
        self.gpus.close()
        self._host_lane.close()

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
                    if self._host_poll:  # it is late, and from before the stop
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
            await self._poll_host(gpus, FIRST_ANSWER_TIMEOUT_S if first or self._stopping else POLL_TIMEOUT_S)
        census, load = self._host_state
        if any(probe.counts.ended for probe in census.probes):  # a last report is given once, and then its job ends
            running = tuple(probe for probe in census.probes if not probe.counts.ended)
            self._host_state, self._processes_at = (census._replace(probes=running), load), -math.inf
        events = tuple(event for poll in polls for event in poll.events)
        if with_processes and self._oom_kills.any_new():
            events += (Event("oom-kill"),)
        host = self._host.describe(time_s, self.gpus.driver.version, self.gpus.driver.cuda)
        sample = Sample(time_s, host, gpus, *census[:3], load, events, census.probes)
        return self.servers.add_to(sample) if self.servers else sample

    def _time_s(self) -> float:
        up_s, wall_s = uptime_s(), time.time()
        if self._follows_clock and abs(wall_s - up_s - self._wall_offset_s) > CLOCK_STEP_S:
            self._wall_offset_s = wall_s - up_s
            boot_s.cache_clear()  # processes are timed by the same clock
        return round(up_s + self._wall_offset_s, 3)

    async def _poll_host(self, gpus: tuple[Gpu, ...], timeout_s: float) -> None:
        if self._host_poll is None:
            listed, host = self.gpus.listed, self._host
            self._host_poll = self._host_lane.run(lambda: (self._processes.read(gpus, listed), host.read_load()))
            await wait([self._host_poll], timeout_s)
        if self._host_poll.done():
            self._host_state, self._host_poll = self._host_poll.result(), None
