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
from gputop.samples import Event
from gputop.units import gpus_are

Kind = Literal["job-start", "job-end", "out-of-memory", "xid", "throttling", "advice"]
_THROTTLING = ("thermal-throttle", "power-throttle")


class Mark(NamedTuple):
    time_s: float
    kind: Kind
    severity: Severity
    text: str
    gpus: tuple[int, ...] = ()
    job: str | None = None
    rule: str | None = None


def marks(session: Session) -> list[Mark]:
    """Without those of jobs that the user did not ask to see."""
    hidden = {job.id for job in session.all_jobs if not session.shows(job)}
    return [mark for mark in all_marks(session) if mark.job not in hidden]


def all_marks(session: Session) -> list[Mark]:
    """Oldest first. A session keeps only its last few hundred jobs, events and findings."""
    jobs = session.all_jobs
    with_jobs = {gpu for job in jobs for gpu in job.gpus_used}
    found = [
        *(mark for job in jobs for mark in _of_job(job, session.began_s)),
        *_of_loads([track for track in session.tracks if track.index not in with_jobs]),
        *(_of_event(time_s, event) for time_s, event in session.events if event.kind in ("xid", "oom-kill")),
        *(mark for finding in session.findings.all if finding.advice.actionable for mark in _of_finding(finding)),
    ]
    return sorted(found, key=lambda mark: mark.time_s)


def joined(found: Iterable[Mark]) -> list[Mark]:
    """For showing. A log's GPUs are advised on one by one, and often alike."""
    alike: dict[Mark, Mark] = {}
    for mark in found:
        first = alike.setdefault(key := mark._replace(text="", gpus=()) if mark.rule else mark, mark)
        alike[key] = first._replace(gpus=tuple(sorted({*first.gpus, *mark.gpus})))
    return list(alike.values())


def _of_job(job: Job, session_began_s: float) -> Iterator[Mark]:
    name, gpus = shared_form(job.root.command) or job.root.label, tuple(sorted(job.gpus_used))
    if job.began_s > session_began_s:
        yield Mark(job.began_s, "job-start", "info", f"Started: {name}", gpus, job.id)
    if job.ended_s is not None:
        yield Mark(job.ended_s, "job-end", "info", f"Ended: {name}", gpus, job.id)


def _of_loads(tracks: list[GpuTrack]) -> Iterator[Mark]:
    """Where no process is listed, a job shows only as load that comes and goes."""
    changes: dict[tuple[float, bool], list[int]] = {}
    for track in tracks:
        named = [(time_s, name == "idle") for time_s, name in track.phase_changes if name != "unknown"]
        for (_, was_idle), change in pairwise(named):
            if change[1] != was_idle:
                changes.setdefault(change, []).append(track.index)
    for (time_s, idle), gpus in changes.items():
        text = f"{gpus_are(gpus)} {'idle' if idle else 'in use'}"
        yield Mark(time_s, "job-end" if idle else "job-start", "info", text, tuple(gpus))


def _of_event(time_s: float, event: Event) -> Mark:
    gpus = () if event.gpu is None else (event.gpu,)
    if event.kind == "oom-kill":
        return Mark(time_s, "out-of-memory", "critical", "The kernel killed a process for want of host memory")
    severity, meaning, _ = about_xid(event.code)
    return Mark(
        time_s, "xid", severity, f"Xid {event.code}{''.join(f' on GPU {gpu}' for gpu in gpus)}: {meaning}", gpus
    )


def _of_finding(finding: Finding) -> Iterator[Mark]:
    """Yield a mark for its start and for each time that it got worse, each in the words of that time."""
    rule = finding.advice.rule
    for time_s, severity, title, gpus, ran_out_of_memory in finding.onsets:
        kind: Kind = "out-of-memory" if ran_out_of_memory else "throttling" if rule in _THROTTLING else "advice"
        yield Mark(time_s, kind, severity, title, gpus, finding.job, rule)
    if finding.was_fatal and finding.until_s is not None:
        advice, gpus = finding.advice, tuple(finding.gpus)
        yield Mark(finding.until_s, "out-of-memory", advice.severity, advice.title, gpus, finding.job, rule)
