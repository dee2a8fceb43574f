"""Take the first sample of this machine on a thread, so that the caller can do its imports while the driver starts."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from gputop.collectors.gpus.makers import maker_names
from gputop.collectors.jobs.feed import feed_folder, is_private
from gputop.collectors.live import NO_DRIVERS, LiveCollector
from gputop.collectors.poller_thread import run_in_thread, run_without_event_loop
from gputop.errors import GputopError, SourceError
from gputop.samples import Sample

if TYPE_CHECKING:
    from gputop.collectors.servers.scraping import Servers


PROCESSES_LATE = "The processes could not be read in time, so the first readings list none. There may be some."


class FirstSample(NamedTuple):
    """A started collector, its first sample, and notes for the user on what that sample lacks."""

    collector: LiveCollector
    first: Sample
    notes: tuple[str, ...] = ()


def no_driver_note(error: SourceError) -> str:
    """Return a note which says that no GPU is watched, with the first sentence of the driver's error as the cause."""
    cause = f"There is no {maker_names()} driver" if error.code == "no-driver" else str(error).partition(". ")[0]
    return f"{cause}, so no GPU is watched."


def require_process(pid: int | None) -> None:
    """Raise a GputopError if a pid is given and no such process is running."""
    from gputop.collectors.jobs.control import is_alive  # late, so that the driver need not wait for psutil

    if pid and not is_alive(pid):
        raise GputopError("no-such-process", f"There is no process {pid}. `gputop --once` lists those on the GPUs.")


def start_first_sample(pid: int | None, servers: "Servers | None" = None) -> Future[FirstSample]:
    """Start a collector and take its first sample, on a thread. `pid` is the process that the user attached to."""
    return run_in_thread("opening", lambda: run_without_event_loop(_open(pid, servers)))


async def _open(pid: int | None, servers: "Servers | None") -> FirstSample:
    """Start a collector and take its first sample."""
    try:
        collector = await LiveCollector.start(pid)
    except SourceError as error:
        return await _open_without_gpus(error, pid, servers)
    collector.servers, collector.inspects_jobs = servers, True
    first = await collector.sample()
    notes = [str(failure) for failure in collector.driver_failures]
    if collector.processes_are_late:
        notes.append(PROCESSES_LATE)
    return FirstSample(collector, first, tuple(notes))


async def _open_without_gpus(driver_error: SourceError, pid: int | None, servers: "Servers | None") -> FirstSample:
    """Start a collector without a GPU driver, and take its first sample.

    It can still watch the job of `pid`, inference servers, and jobs that have gputop's probe (its code inside a
    training process) in them. If there is none of these, raise `driver_error`.
    """
    may_have_probes = is_private(feed_folder())  # the folder that probes write their reports to exists
    if not (pid or servers or may_have_probes):
        raise driver_error
    collector = LiveCollector(NO_DRIVERS, pid)
    collector.servers, collector.inspects_jobs = servers, True
    first = await collector.sample()
    has_something_to_watch = pid or servers or first.probes or collector.expects_probe(None)
    if not has_something_to_watch:
        raise driver_error
    return FirstSample(collector, first, (no_driver_note(driver_error),))
