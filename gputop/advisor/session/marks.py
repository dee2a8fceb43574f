"""What happened in a session, and when: the marks of a replay's timeline and a report's charts, and the alerts."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from gputop.advisor.advice import Severity
from gputop.advisor.findings import Finding
from gputop.advisor.rules.gpu_fault import about_xid
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.privacy.command_summary import shared_form
from gputop.rule_list import RULES
from gputop.samples import Event
from gputop.units import gpus_are

Kind = Literal["job-start", "job-end", "out-of-memory", "xid", "throttling", "advice"]


class Mark(NamedTuple):
    """One moment on a session's timeline, such as a job's start, an error or a new finding."""

    time_s: float
    kind: Kind
    severity: Severity
    text: str
    gpus: tuple[int, ...] = ()
    job: str | None = None
    rule: str | None = None
    names_gpus: bool = False  # whether a finding's `text` already says which GPUs it is about


def marks(session: Session) -> list[Mark]:
    """Return the events on the session's timeline, oldest first, without those of jobs that -p or -u hides."""
    hidden = {job.id for job in session.all_jobs if not session.shows(job)}
    return [mark for mark in all_marks(session) if mark.job not in hidden]


def all_marks(session: Session) -> list[Mark]:
    """Return the session's timeline, oldest first: job starts and ends, errors, and the advice to act on."""
    timeline: list[Mark] = []
    gpus_with_jobs: set[int] = set()
    for job in session.all_jobs:
        timeline += _job_marks(job, session.began_s)
        gpus_with_jobs |= job.gpus_used
    timeline += _load_marks([track for track in session.tracks if track.index not in gpus_with_jobs])
    timeline += [_event_mark(time_s, event) for time_s, event in session.events if event.kind in ("xid", "oom-kill")]
    for finding in session.findings.all:
        if finding.advice.actionable:
            timeline += _finding_marks(finding)
    return sorted(timeline, key=lambda mark: mark.time_s)


def merge_marks(timeline: Iterable[Mark]) -> list[Mark]:
    """Merge the timeline entries that one rule gave to several GPUs at one moment into one that lists them all.

    That happens with a log that lists no jobs, where each GPU is judged alone.
    """
    merged: dict[Mark, Mark] = {}
    for mark in timeline:
        key = mark._replace(text="", gpus=()) if mark.rule else mark
        first = merged.get(key, mark)
        merged[key] = first._replace(gpus=tuple(sorted({*first.gpus, *mark.gpus})))
    return list(merged.values())


def _job_marks(job: Job, session_began_s: float) -> Iterator[Mark]:
    """Yield marks for the job's start and end, where those fell within the session."""
    name, gpus = shared_form(job.root.command) or job.root.label, tuple(sorted(job.gpus_used))
    if job.began_s > session_began_s:
        yield Mark(job.began_s, "job-start", "info", f"Started: {name}", gpus, job.id)
    if job.ended_s is not None:
        yield Mark(job.ended_s, "job-end", "info", f"Ended: {name}", gpus, job.id)


def _load_marks(tracks: list[GpuTrack]) -> Iterator[Mark]:
    """Yield a timeline entry whenever GPUs become idle or busy, which stands for a job's end or start.

    This is for GPUs on which no process is listed. Those that change at the same time share one entry.
    """
    gpus_by_change: dict[tuple[float, bool], list[int]] = {}
    for track in tracks:
        idleness = [(time_s, name == "idle") for time_s, name in track.phase_changes if name != "unknown"]
        for (_, was_idle), (time_s, is_idle) in pairwise(idleness):
            if is_idle != was_idle:
                gpus_by_change.setdefault((time_s, is_idle), []).append(track.index)
    for (time_s, is_idle), gpus in gpus_by_change.items():
        if is_idle:
            yield Mark(time_s, "job-end", "info", f"{gpus_are(gpus)} idle", tuple(gpus))
        else:
            yield Mark(time_s, "job-start", "info", f"{gpus_are(gpus)} in use", tuple(gpus))


def _event_mark(time_s: float, event: Event) -> Mark:
    """Return the mark for an Xid error or for the kernel's killing of a process."""
    if event.kind == "oom-kill":
        return Mark(time_s, "out-of-memory", "critical", "The kernel killed a process: the host ran out of memory")
    severity, meaning, _ = about_xid(event.code)
    if event.gpu is None:
        return Mark(time_s, "xid", severity, f"Xid {event.code}: {meaning}")
    return Mark(time_s, "xid", severity, f"Xid {event.code} on GPU {event.gpu}: {meaning}", (event.gpu,))


def _finding_marks(finding: Finding) -> Iterator[Mark]:
    """Yield timeline entries for when a problem began, each time it got worse, and when its job died of it."""
    rule = finding.advice.rule
    usual_kind: Kind = "throttling" if RULES[rule].is_throttling else "advice"
    for onset in finding.onsets:
        kind: Kind = "out-of-memory" if onset.ran_out_of_memory else usual_kind
        yield Mark(
            onset.time_s, kind, onset.severity, onset.title, onset.gpus, finding.job, rule, onset.title_names_gpus
        )
    if finding.was_fatal and finding.until_s is not None:
        advice, gpus = finding.advice, tuple(finding.gpus)
        yield Mark(finding.until_s, "out-of-memory", advice.severity, advice.title, gpus, finding.job, rule)
