"""Read the Python stacks of the running jobs."""

from collections.abc import Sequence

from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.samples.stacks import JobStacks


class StacksReader:
    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobStacks, ...]:
        return ()

    def close(self) -> None:
        pass
