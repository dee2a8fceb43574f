"""The host's part of each sample. It has a lane, since /proc blocks too: on a process that is stuck in the driver."""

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
    def __init__(self, attached_pid: int | None, since_s: float) -> None:
        self.machine, self.oom_kills = HostReader(), OomKills()
        self.processes = ProcessReader(in_own_pid_namespace(), attached_pid, since_s)
        self._lane = PollerThreads("host")
        self._poll: Future[tuple[ProcessList, HostLoad]] | None = None
        self._census, self._load = ProcessList(), HostLoad()

    @property
    def is_late(self) -> bool:
        return self._poll is not None

    def close(self) -> None:
        self._lane.close()

    async def poll(self, gpus: Sequence[Gpu], listed: Sequence[Placement], timeout_s: float) -> None:
        """A poll that is late is not waited for again."""
        if self._poll is None:
            self._poll = self._lane.run(lambda: (self.processes.read(gpus, listed), self.machine.read_load()))
            await wait([self._poll], timeout_s)
        if self._poll.done():
            (self._census, self._load), self._poll = self._poll.result(), None

    def take_latest(self) -> tuple[ProcessList, HostLoad]:
        """The latest. A probe's last report is given only once."""
        census = self._census
        if any(probe.counts.ended for probe in census.probes):
            self._census = census._replace(probes=tuple(probe for probe in census.probes if not probe.counts.ended))
        return census, self._load
