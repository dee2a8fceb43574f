"""Read the progress of the running jobs, and how each one ends."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.samples.progress import JobProgress

if TYPE_CHECKING:
    from gputop.collectors.jobs.progress.follower import JobFollower

MAX_JOBS = 64  # each holds a few open files. Jobs that the user has opened are followed in any case


class ProgressReader:
    """Follows the output of each job from when it is first listed until shortly after its processes have ended."""

    def __init__(self) -> None:
        self._followers: dict[str, JobFollower] = {}  # by job id

    def read(self, jobs: Sequence[WatchedJob], time_s: float) -> tuple[JobProgress, ...]:
        """Return a record for each job of whose steps or ending something is known."""
        if not (jobs or self._followers):
            return ()
        from gputop.collectors.jobs.progress.discovery import Search  # a machine without jobs need not load these
        from gputop.collectors.jobs.progress.follower import JobFollower

        listed = {job.id: job for job in jobs}
        for job in jobs:
            if job.id not in self._followers and (job.is_opened or len(self._followers) < MAX_JOBS):
                self._followers[job.id] = JobFollower(job)
        search = Search()
        for job_id, follower in self._followers.items():
            follower.update(listed.get(job_id), search, time_s)
        running = [follower for follower in self._followers.values() if follower.is_running]
        writers = Counter(identity for follower in running for identity in follower.logs)
        shared = {identity for identity, count in writers.items() if count > 1}
        for job_id, follower in list(self._followers.items()):
            follower.read(shared, time_s)
            if follower.is_done(time_s):
                self._followers.pop(job_id).close()
        return tuple(follower.record for follower in self._followers.values() if follower.record)

    def close(self) -> None:
        """Do nothing, since closing a file can block. The files close when the reader is dropped."""
