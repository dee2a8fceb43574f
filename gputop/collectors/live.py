"""Take samples of this machine: its GPUs, their processes and the host."""

import math
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import TYPE_CHECKING

from gputop.collectors.gpus.backend import PollRequest
from gputop.collectors.gpus.makers import Drivers, start_drivers
from gputop.collectors.gpus.poller import POLL_TIMEOUT_S, GpuPoller
from gputop.collectors.host.procfs import boot_s, uptime_s
from gputop.collectors.poller_thread import wait
from gputop.samples import Event, Gpu, Sample

if TYPE_CHECKING:
    from gputop.collectors.host.poller import HostPoller
    from gputop.collectors.jobs.inspector import JobInspector
    from gputop.collectors.servers.scraping import Servers

FIRST_AND_LAST_TIMEOUT_S = 10  # for reading the processes of those two samples, which no other can make up for
INSPECT_TIMEOUT_S = 0.25  # what is read from inside jobs after this long goes into a later sample
FIRST_AND_LAST_INSPECT_TIMEOUT_S = 2
PROCESSES_EVERY_S = 1.9  # just under a round figure, so that jitter does not put it off by a whole interval
HEALTH_EVERY_S = 4.9
IDLE_SLOWDOWN = 5  # while `is_idle`, processes and health are read this many times less often
MIN_SPACING_S = 0.05  # between two samples
CLOCK_STEP_S = 2  # a smaller step of the wall clock is not worth a break in the session
NO_DRIVERS = Drivers()  # for watching only probes and inference servers


class LiveCollector:
    """Takes samples of this machine."""

    def __init__(
        self, drivers: Drivers, attached_pid: int | None, follows_clock: bool = False, since_s: float | None = None
    ) -> None:
        """Prepare to read the GPUs of `drivers`. `attached_pid` is the process that the user asked to watch, if any.

        Reports from gputop's probes inside jobs are ignored if the job had ended by `since_s`, which defaults to now.
        The samples' times ignore changes to the system clock, unless `follows_clock`: then they may even run backwards.
        """
        self.gpus = GpuPoller(drivers.backends)
        self.driver_failures = drivers.failures  # of makers whose GPUs are missing from the samples
        self.servers: Servers | None = None  # inference servers whose metrics are added to each sample
        self.inspects_jobs = False  # set by a caller that needs the jobs' settings, progress and stacks
        self.is_idle = False  # set by the caller while the machine is idle, to read less
        self._attached_pid = attached_pid
        self._since_s = time.time() if since_s is None else since_s
        self._started_at = self._sampled_at = time.monotonic()
        self._processes_read_at: float | None = None
        self._is_stopping = False
        self._wake_up: Future[None] = Future()  # `stop` completes it, to cut the wait for the next sample short
        self._follows_clock = follows_clock
        self._boot_time_s = time.time() - uptime_s()

    @classmethod
    async def start(cls, attached_pid: int | None = None, follows_clock: bool = False) -> "LiveCollector":
        """Start the GPU drivers and return a collector. Raise a SourceError if no driver starts."""
        return cls(await start_drivers(), attached_pid, follows_clock)

    @cached_property
    def _host(self) -> "HostPoller":
        """The poller of the host and its processes. It is made late, so that the GPUs need not wait for psutil."""
        from gputop.collectors.host.poller import HostPoller

        return HostPoller(self._attached_pid, self._since_s)

    @cached_property
    def inspector(self) -> "JobInspector":
        """The reader of the jobs' settings, progress and stacks."""
        from gputop.collectors.jobs.inspector import JobInspector

        return JobInspector()

    @property
    def processes_are_late(self) -> bool:
        """Whether the last read of the processes timed out, so that the samples show older ones or none."""
        return self._host.is_late

    def expects_probe(self, pid: int | None) -> bool:
        """Return whether gputop's probe inside a job may yet report, because `gputop run` has a live Python process.

        If `pid` is given, only that process and its descendants count.
        """
        return self._host.processes.expects_probe(pid)

    def stop(self) -> None:
        """Make `samples` take one last sample at once, and end. A signal handler may call this."""
        if not self._is_stopping:
            self._is_stopping = True
            self._wake_up.set_result(None)

    def close(self) -> None:
        self.gpus.close()
        self._host.close()
        if self.inspects_jobs:
            self.inspector.close()

    async def samples(self, interval_s: float, duration_s: float = math.inf) -> AsyncGenerator[Sample, None]:
        """Yield a sample at each interval and one at the end of the duration, and then close the collector.

        Times count from the collector's creation. The caller takes the sample for that moment itself, with `sample`.
        """
        due_at, end_at = self._started_at, self._started_at + duration_s
        try:
            while due_at < end_at:
                missed_intervals = max((time.monotonic() - due_at) // interval_s, 0)
                due_at += (missed_intervals + 1) * interval_s
                if due_at > end_at - MIN_SPACING_S:
                    due_at = end_at
                await self._sleep_until(due_at)
                if self._is_stopping:
                    # A timed-out read of the processes blocks a new one. An extra sample collects it, so that the
                    # last sample can read them afresh.
                    if self._host.is_late:
                        yield await self.sample(with_processes=True)
                    due_at = end_at
                yield await self.sample(with_processes=due_at == end_at)
        finally:
            self.close()

    async def _sleep_until(self, due_at: float) -> None:
        """Sleep until that monotonic time. After `stop`, sleep only until MIN_SPACING_S after the last sample."""
        self._wake_up = Future()  # before `_is_stopping` is checked, since a signal may call `stop` at any moment
        if not self._is_stopping:
            await wait([self._wake_up], due_at - time.monotonic())
        if self._is_stopping:
            never_done: Future[None] = Future()  # unlike asyncio.sleep, waiting for this needs no event loop
            await wait([never_done], self._sampled_at + MIN_SPACING_S - time.monotonic())

    async def sample(self, with_processes: bool = False) -> Sample:
        """Read the machine now. The processes are read again only if they are due, or `with_processes` is set."""
        now, time_s = time.monotonic(), self._unix_time_s()
        self._sampled_at = now
        period_factor = IDLE_SLOWDOWN if self.is_idle else 1
        is_first = self._processes_read_at is None
        if self._processes_read_at is None or now - self._processes_read_at >= period_factor * PROCESSES_EVERY_S:
            with_processes = True

        results = await self.gpus.poll(PollRequest(with_processes, period_factor * HEALTH_EVERY_S), is_first)
        gpus = tuple(result.gpu for result in results)
        events = tuple(event for result in results for event in result.events)
        if with_processes:
            self._processes_read_at = now
            await self._read_processes(gpus, time_s, is_first_or_last=is_first or self._is_stopping)
            if self._host.oom_kills.any_new():
                events += (Event("oom-kill"),)

        (processes, usage, placements, probes), load = self._host.take_latest()
        # When gputop's probe inside a job has sent its final report, read the processes again in the next sample, so
        # that the job is seen to end.
        if any(probe.counts.ended for probe in probes):
            self._processes_read_at = -math.inf
        host = self._host.machine.describe(time_s, self.gpus.driver_version, self.gpus.cuda_version)
        sample = Sample(time_s, host, gpus, processes, usage, placements, load, events, probes)
        if self.inspects_jobs:
            sample = self.inspector.add_to(sample)
        return self.servers.add_to(sample) if self.servers else sample

    async def _read_processes(self, gpus: Sequence[Gpu], time_s: float, is_first_or_last: bool) -> None:
        """Read the host's processes, and then what is inside the jobs. The first and the last sample wait longer."""
        timeout_s = FIRST_AND_LAST_TIMEOUT_S if is_first_or_last else POLL_TIMEOUT_S
        await self._host.poll(gpus, self.gpus.placements, timeout_s)
        if self.inspects_jobs:
            timeout_s = FIRST_AND_LAST_INSPECT_TIMEOUT_S if is_first_or_last else INSPECT_TIMEOUT_S
            await self.inspector.poll(self._host.processes.watched_jobs, time_s, timeout_s)

    def _unix_time_s(self) -> float:
        """Return the Unix time as the boot time plus the uptime, so that setting the system clock does not affect it.

        With `_follows_clock`, a large step of the system clock is followed instead, by moving the boot time.
        """
        up_s, wall_s = uptime_s(), time.time()
        if self._follows_clock and abs(wall_s - up_s - self._boot_time_s) > CLOCK_STEP_S:
            self._boot_time_s = wall_s - up_s
            boot_s.cache_clear()  # so that the start times of processes move with it
        return round(up_s + self._boot_time_s, 3)
