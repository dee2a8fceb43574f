"""The records of a job's progress."""

from collections.abc import Container
from typing import NamedTuple


class JobProgress(NamedTuple):
    """What was read of one job's progress."""

    job: str  # its id

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether this record is of one of `jobs`."""
        return self.job in jobs
