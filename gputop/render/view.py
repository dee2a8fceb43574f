"""What the user has chosen to look at on one host: the selection, the graphs' span and the order of the jobs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Process

SPANS_S = (30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 12 * 3600, 86400, 7 * 86400)  # that a graph can cover
LONGEST_AUTOMATIC_SPAN_S = 600
READINGS_IN_AUTOMATIC_SPAN = 120  # if they are far apart, the span may grow further, to hold this many


class Row(NamedTuple):
    """Something that can be selected: a GPU, a job, or one process of a job."""

    gpu: int | None = None
    job: str | None = None
    pid: int | None = None


@dataclass
class View:
    """The choices that a host's tables and graphs are drawn by, on the screen or as text."""

    page: str = "overview"  # the page that is drawn; the monitor starts on it
    selected: Row = field(default_factory=Row)
    scroll: int = 0  # the first row that the table of jobs shows
    span_s: float | None = None  # of the graphs; None grows with the session
    pointer: float | None = None  # where the mouse is on a graph: 0 is the left edge, 1 the right
    sort: str = "Memory"  # the column that the jobs are sorted by
    reverse: bool = False
    filter: str = ""
    tree: bool = False  # whether jobs are unfolded into their processes
    toggled: set[str] = field(default_factory=set)  # jobs that are folded the other way than `tree` says
    tagged: set[Row] = field(default_factory=set)
    banner: str | None = None  # replaces the description of a simulated source
    readonly: bool = False  # forbids signals

    def span_of(self, session: Session) -> float:
        """Return the seconds that the graphs cover: the user's choice, or else a preset span that the data fills.

        The automatic span has an upper limit, which is higher when the readings are far apart.
        """
        if self.span_s:
            return self.span_s
        interval_s = session.tracks[0].history.interval_s if session.tracks else 1
        limit_s = min(session.duration_s, max(LONGEST_AUTOMATIC_SPAN_S, READINGS_IN_AUTOMATIC_SPAN * interval_s))
        return max((span_s for span_s in SPANS_S if span_s <= limit_s), default=SPANS_S[0])

    def job_of(self, session: Session) -> Job | None:
        """Return the selected job, or else the selected GPU's main job. With no GPUs, return one with timed steps."""
        if self.selected.job:
            return session.job(self.selected.job)
        if track := self.track_of(session):
            return _main_job(session, track)
        running_then_latest = (*session.shown_jobs(), *reversed(session.ended_jobs.values()))
        return next((job for job in running_then_latest if job.steps), None)

    def process_of(self, session: Session) -> Process | None:
        """Return the selected process, or else the root process of the job that `job_of` gives."""
        job = self.job_of(session)
        if job is None:
            return None
        return next((process for process in job.processes if process.pid == self.selected.pid), job.root)

    def track_of(self, session: Session) -> GpuTrack | None:
        """Return the selected GPU. If there is none, return the first that has a job, or else the first of all."""
        index = self._selected_gpu_index(session)
        selected = [track for track in session.tracks if track.index == index]
        with_jobs = [track for track in session.tracks if track.tenants]
        return next(iter(selected or with_jobs or session.tracks), None)

    def _selected_gpu_index(self, session: Session) -> int | None:
        """Return the index of the selected GPU, or of the first GPU of the selected process or job."""
        job = session.job(self.selected.job)
        if job is None:
            return self.selected.gpu
        process_gpus = [placement.gpu for placement in job.placements if placement.pid == self.selected.pid]
        return next(iter(process_gpus or job.gpus), None)


def _main_job(session: Session, track: GpuTrack) -> Job | None:
    """Return the job that holds the most memory on a GPU, preferring its `tenants`: the jobs that cause its load."""
    candidates = [
        (job.id in track.tenants, placement.memory_bytes or 0, job.id)
        for job in session.shown_jobs()
        for placement in job.placements
        if placement.gpu == track.index
    ]
    if not candidates:
        return None
    _is_tenant, _memory_bytes, job_id = max(candidates)
    return session.job(job_id)
