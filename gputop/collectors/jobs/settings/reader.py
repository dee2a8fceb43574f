"""Read the settings of the running jobs."""

from collections.abc import Sequence

from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.samples.settings import JobSettings


class SettingsReader:
    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobSettings, ...]:
        return ()

    def close(self) -> None:
        pass
