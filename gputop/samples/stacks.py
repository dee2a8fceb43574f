"""The records of a job's Python stacks."""

from collections.abc import Container
from typing import NamedTuple


class JobStacks(NamedTuple):
    """What was read of one job's Python stacks."""

    job: str  # its id

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether this record is of one of `jobs`."""
        return self.job in jobs
