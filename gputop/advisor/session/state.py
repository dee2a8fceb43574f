"""What is known about one host so far: its GPUs, jobs, servers and events."""

from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING

from gputop.advisor.accounting.billing import billing
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Event, Host, HostLoad, Origin

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog

LOADS_KEPT = 15
EVENTS_KEPT = 200


class HostState:
    """One host's GPUs, jobs, servers and events, with ways to look them up. `Session` fills it from samples."""

    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        self.origin, self.config, self.catalog = origin, config, catalog
        self.users = users  # those that -u names; empty means everyone
        self.users_seen: set[str] = set()  # those of `users` who have had a process
        self.began_s = self.time_s = 0.0
        self.samples = 0
        self.host, self.load = Host(), HostLoad()
        self.recent_loads: deque[HostLoad] = deque(maxlen=LOADS_KEPT)
        self.jobs: dict[str, Job] = {}
        self.ended_jobs: dict[str, Job] = {}
        self.attached: set[str] = set()  # the ids of the jobs of the pid that the user attached to
        self.servers: dict[str, ServerLog] = {}  # by URL
        self.events: deque[tuple[float, Event]] = deque(maxlen=EVENTS_KEPT)
        self.has_progress = False  # the latest sample had some job's progress
        self._tracks: dict[int, GpuTrack] = {}
        self._has_slurm_jobs = False

    @property
    def duration_s(self) -> float:
        return round(self.time_s - self.began_s, 3)

    @property
    def billing(self) -> str:
        """How this host's GPUs are paid for: `rented`, `owned` or `allocation`."""
        return billing(self.config, self.tracks, self._has_slurm_jobs)

    @property
    def tracks(self) -> list[GpuTrack]:
        """Every GPU with its history and totals, in order of index."""
        return [self._tracks[index] for index in sorted(self._tracks)]

    @property
    def shown_tracks(self) -> list[GpuTrack]:
        """The GPUs to show: all of them or, with -u, those on which the named users have had a job."""
        return [track for track in self.tracks if track.shown_shares or not self.users]

    def tracks_of(self, job: Job) -> list[GpuTrack]:
        """Return the job's GPUs, each with its history and totals."""
        return [self._tracks[index] for index in job.gpus if index in self._tracks]

    def job(self, job_id: str | None) -> Job | None:
        """Return the running or ended job with that id, if it is still remembered."""
        return self.jobs.get(job_id or "") or self.ended_jobs.get(job_id or "")

    @property
    def all_jobs(self) -> list[Job]:
        """The ended jobs, followed by the running ones."""
        return [*self.ended_jobs.values(), *self.jobs.values()]

    def shows(self, job: Job) -> bool:
        """Return whether the job passes the -p and -u filters. A hidden job still counts for the advice."""
        matches_pid = self.origin.attached_pid is None or job.id in self.attached
        return matches_pid and (not self.users or any(process.user in self.users for process in job.processes))

    def shown_jobs(self) -> list[Job]:
        """Return the running jobs that pass the -p and -u filters."""
        return list(filter(self.shows, self.jobs.values()))

    def shown_servers(self) -> "list[ServerLog]":
        """Return the inference servers, except those of a running job that the -p or -u filter hides."""
        if not self.servers:
            return []
        hidden_job_ids = {job.id for job in self.jobs.values() if not self.shows(job)}
        return [log for log in self.servers.values() if log.job_id not in hidden_job_ids]

    def has_own_gpus(self, job: Job) -> bool:
        """Return whether the job has whole GPUs to itself: no MIG, and no other compute job, even an idle one."""
        if any(track.gpu.health.mig_mode for track in self.tracks_of(job)):
            return False
        gpus = set(job.gpus)
        other_placements = (placed for other in self.jobs.values() if other is not job for placed in other.placements)
        return all(placed.only_draws for placed in other_placements if placed.gpu in gpus)
