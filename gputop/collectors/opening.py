"""The first look at this machine. It is mostly waiting for the driver, so the caller can get on with its imports."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from gputop.collectors.jobs.feed import feed_folder, is_private
from gputop.collectors.live import NO_DRIVER, LiveCollector
from gputop.collectors.poller_thread import aside, without_loop
from gputop.errors import GputopError, SourceError
from gputop.samples import Sample
from gputop.scope import Scope

if TYPE_CHECKING:
    from gputop.collectors.servers.scraping import Servers


PROCESSES_LATE = "The processes could not be read in time, so the first readings list none. There may be some."


class Opening(NamedTuple):
    collector: LiveCollector
    first: Sample
    notes: tuple[str, ...] = ()


def without_driver(error: SourceError) -> str:
    cause = "There is no NVIDIA driver" if error.code == "no-driver" else str(error).partition(". ")[0]
    return f"{cause}, so no GPU is watched."


def require_process(pid: int | None) -> None:
    from gputop.collectors.jobs.control import is_alive  # with psutil, which the driver need not wait for

    if pid and not is_alive(pid):
        raise GputopError("no-such-process", f"There is no process {pid}. `gputop --once` lists those on the GPUs.")


def begin_opening(pid: int | None, servers: "Servers | None" = None) -> Future[Opening]:
    """A missing driver is an error, unless there are servers or probes to watch."""
    return aside("opening", lambda: without_loop(_open(pid, servers)))


async def _open(pid: int | None, servers: "Servers | None") -> Opening:
    try:
        collector = await LiveCollector.start(pid)
    except SourceError as error:
        if not (servers or is_private(feed_folder())):
            raise
        collector = LiveCollector(NO_DRIVER, pid)
        collector.servers = servers
        first = await collector.sample()
        if not (servers or Scope(pid=pid).narrow(first).probes or collector.expects_probe(pid)):
            raise
        return Opening(collector, first, (without_driver(error),))
    collector.servers = servers
    first = await collector.sample()
    return Opening(collector, first, (PROCESSES_LATE,) if collector.processes_are_late else ())
