"""Read the Python stacks of the jobs that are opened. While none is, this costs nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.samples.stacks import JobStacks

if TYPE_CHECKING:
    from gputop.collectors.jobs.stacks.sampler import StackSampler


class StacksReader:
    """Starts the sampler when the first job is opened, and collects its records."""

    def __init__(self) -> None:
        self._sampler: StackSampler | None = None

    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobStacks, ...]:
        """Return the stacks that were sampled since the last call."""
        opened_jobs = [job for job in jobs if job.is_opened]
        if opened_jobs and self._sampler is None:
            from gputop.collectors.jobs.stacks.sampler import StackSampler

            self._sampler = StackSampler()
        return self._sampler.take_records(opened_jobs, time_s) if self._sampler else ()

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()
