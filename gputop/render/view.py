"""What the user has chosen to look at."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Process

PageName = Literal["overview", "gpu", "job", "advice", "choice", "events", "environment", "help", "confirm"]
SPANS_S = (30, 60, 120, 300, 600, 1800, 3600, 3 * 3600, 12 * 3600, 86400, 7 * 86400)
LONGEST_AUTOMATIC_SPAN_S = 600


class Row(NamedTuple):
    """Something that can be selected: a GPU, a job, or one process of a job."""

    gpu: int | None = None
    job: str | None = None
    pid: int | None = None


class Playback(NamedTuple):
    position_s: float
    length_s: float
    speed: float
    state: Literal["playing", "paused", "seeking", "ended"]
    began_s: float = 0
    marks: Sequence[Mark] = ()
    surveyed_share: float = 1  # of the recording, in which marks have been looked for


@dataclass
class View:
    page: PageName = "overview"
    selected: Row = field(default_factory=Row)
    scroll: int = 0  # of the page; on the overview, of the process table
    span_s: float | None = None  # None: grow with the session
    pointer: float | None = None  # where the mouse is on a graph: 0 is the left edge, 1 the right
    option: str | None = None  # the label of the selected choice of GPU; None follows the advice
    mark: Mark | None = None  # the selected event; None follows the time
    sort: str = "Memory"
    reverse: bool = False
    filter: str = ""
    typing: bool = False
    tree: bool = False
    toggled: set[str] = field(default_factory=set)  # jobs that are folded the other way than `tree` says
    tagged: set[Row] = field(default_factory=set)
    message: tuple[str, str] | None = None  # text and role
    banner: str | None = None
    playback: Playback | None = None
    readonly: bool = False
    in_fleet: bool = False  # Esc leads from the overview to the other hosts
    environment: dict[str, str] | str = ""  # or why it cannot be read
    signal: tuple[str, list[Process]] | None = None  # awaiting confirmation

    def span_of(self, session: Session) -> float:
        if self.span_s:
            return self.span_s
        slow_s = 120 * max((track.history.interval_s for track in session.tracks[:1]), default=1)
        filled_s = min(session.duration_s, max(LONGEST_AUTOMATIC_SPAN_S, slow_s))
        return max((span_s for span_s in SPANS_S if span_s <= filled_s), default=SPANS_S[0])

    def job_of(self, session: Session) -> Job | None:
        """The selected job, or else the one that holds the most of the selected GPU."""
        if self.selected.job:
            return session.job(self.selected.job)
        track = self.track_of(session)
        held = [
            (job.id in track.tenants, placed.memory_bytes or 0, job.id)
            for job in session.shown_jobs()
            for placed in job.placements
            if track and placed.gpu == track.index
        ]
        if track is None:
            jobs = *session.shown_jobs(), *reversed(session.ended_jobs.values())
            return next((job for job in jobs if job.steps), None)
        return session.job(max(held)[2]) if held else None

    def process_of(self, session: Session) -> Process | None:
        job = self.job_of(session)
        return next((p for p in job.processes if p.pid == self.selected.pid), job.root) if job else None

    def track_of(self, session: Session) -> GpuTrack | None:
        job, tracks = session.job(self.selected.job), session.tracks
        own = [placed.gpu for placed in job.placements if placed.pid == self.selected.pid] if job else []
        index = next(iter(own or job.gpus), None) if job else self.selected.gpu
        return min(tracks, key=lambda track: (track.index != index, not track.tenants), default=None)
