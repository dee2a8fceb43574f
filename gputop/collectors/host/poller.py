"""Read the host and its processes on a thread, since /proc blocks on a process that is stuck in the driver."""

from collections.abc import Sequence
from concurrent.futures import Future

from gputop.collectors.host.cgroups import OomKills
from gputop.collectors.host.reader import HostReader
from gputop.collectors.jobs.holders import in_own_pid_namespace
from gputop.collectors.jobs.process_list import ProcessList
from gputop.collectors.jobs.processes import ProcessReader
from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.samples import Gpu, HostLoad, Placement


class HostPoller:
    """Reads the processes and the host's load in the background, and keeps the latest result."""

    def __init__(self, attached_pid: int | None, since_s: float) -> None:
        self.machine = HostReader()
        self.oom_kills = OomKills()
        self.processes = ProcessReader(in_own_pid_namespace(), attached_pid, since_s)
        self._thread = PollerThreads("host")
        self._pending: Future[tuple[ProcessList, HostLoad]] | None = None
        self._process_list, self._load = ProcessList(), HostLoad()

    @property
    def is_late(self) -> bool:
        """Whether a read has timed out, and its result has not been collected yet."""
        return self._pending is not None

    def close(self) -> None:
        self._thread.close()

    async def poll(self, gpus: Sequence[Gpu], listed: Sequence[Placement], timeout_s: float) -> None:
        """Read the host, and the processes that the drivers `listed`, waiting no longer than the timeout.

        If an earlier read timed out, start no new one and do not wait: only collect that one if it has finished.
        """
        if self._pending is None:
            self._pending = self._thread.run(lambda: (self.processes.read(gpus, listed), self.machine.read_load()))
            await wait([self._pending], timeout_s)
        if self._pending.done():
            self._process_list, self._load = self._pending.result()
            self._pending = None

    def take_latest(self) -> tuple[ProcessList, HostLoad]:
        """Return the latest processes and host load.

        The list includes the reports of gputop's probes inside jobs. The final report of a job that has ended is
        returned only once, and is then dropped from the stored list.
        """
        latest = self._process_list
        if any(probe.counts.ended for probe in latest.probes):
            running = tuple(probe for probe in latest.probes if not probe.counts.ended)
            self._process_list = latest._replace(probes=running)
        return latest, self._load
