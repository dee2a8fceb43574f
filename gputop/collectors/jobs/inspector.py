"""Read jobs' settings, progress and stacks in the background, and add the latest of each to every sample."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from gputop.collectors.jobs.progress.reader import ProgressReader
from gputop.collectors.jobs.settings.reader import SettingsReader
from gputop.collectors.jobs.stacks.reader import StacksReader
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.samples import Sample


class JobReader(Protocol):
    """Reads one kind of evidence from running jobs."""

    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[Any, ...]:
        """Return the records for the sample of `time_s`. They are repeated in each sample until the next call."""

    def close(self) -> None:
        """Release what the reader holds. This is called on another thread than `read`, and must not block."""


class JobInspector:
    """Runs each reader on a thread of its own, since a job's files may lie on a file server that hangs."""

    def __init__(self) -> None:
        self.opened_job_ids: Collection[str] = ()  # set by the caller, for jobs that are worth a closer look
        self._readers: dict[str, JobReader] = {  # by the field of Sample that each fills
            "settings": SettingsReader(),
            "progress": ProgressReader(),
            "stacks": StacksReader(),
        }
        self._threads = {field: PollerThreads(field) for field in self._readers}
        self._pending: dict[str, Future[tuple[Any, ...]]] = {}
        self._latest: dict[str, Any] = {}
        self._failed_fields: set[str] = set()
        self._notes: list[str] = []

    async def poll(self, jobs: Sequence[WatchedJob], time_s: float, timeout_s: float) -> None:
        """Start each reader that is not still busy from an earlier call, and wait for those up to the timeout."""
        if self.opened_job_ids:
            jobs = [job._replace(is_opened=True) if job.id in self.opened_job_ids else job for job in jobs]
        started = {
            field: self._threads[field].run(partial(reader.read, jobs, time_s))
            for field, reader in self._readers.items()
            if field not in self._pending
        }
        self._pending |= started
        await wait(started.values(), timeout_s)

    def add_to(self, sample: Sample) -> Sample:
        """Return the sample with the latest records of each reader.

        The readers parse whatever any job writes. If one fails on that, it gives no records, and the monitor goes on.
        """
        for field in [field for field, future in self._pending.items() if future.done()]:
            future = self._pending.pop(field)
            self._latest[field] = () if future.exception() else future.result()
            if future.exception() and field not in self._failed_fields:
                self._failed_fields.add(field)
                error = type(future.exception()).__name__  # its message may quote the job's text
                self._notes.append(f"Reading the jobs' {field} failed with {error}, which is a fault in gputop.")
        return sample._replace(**self._latest)

    def take_notes(self) -> list[str]:
        """Return a note for each reader that has failed for the first time since the last call."""
        notes, self._notes = self._notes, []
        return notes

    def close(self) -> None:
        for field, reader in self._readers.items():
            self._threads[field].close()
            reader.close()
