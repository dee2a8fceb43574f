"""A running job, as it is handed to the readers of its settings, progress and stacks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.jobs.proctree import LocalProcess


class WatchedJob(NamedTuple):
    """The local processes of a job that computes. A job that only draws graphics is not watched."""

    id: str
    processes: Sequence[LocalProcess]  # its launcher first, if it has one, and then `ranks`
    ranks: Sequence[LocalProcess]  # the processes that do the work, lowest rank first. There is at least one
    workers: Mapping[int, Sequence[LocalProcess]]  # the descendants of each process, by its pid
    is_opened: bool = False  # the user attached to it or has its page open, or it looks hung
