"""Read the progress of the running jobs."""

from collections.abc import Sequence

from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.samples.progress import JobProgress


class ProgressReader:
    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobProgress, ...]:
        return ()

    def close(self) -> None:
        pass
