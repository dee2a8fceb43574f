"""Evidence from a job's output: its steps, and how it ended."""

from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample
from gputop.samples.progress import JobProgress

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState

OOM_KILL_WITHIN_S = 8  # of the job's end: a large process takes some seconds to go
_PUBLIC_FIELDS = """step total_steps counts stepped_at_s steps_per_s rate_error_pct is_rate_measured longest_gap_s
    wrote_at_s nan_since_step ending is_exiting"""


def _anonymize(record: JobProgress, redactor: Redactor) -> JobProgress:
    """Return the record without the name of the job's log and without its error."""
    return redactor.keep_public(record, job=redactor.alias("job", record.job))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    """Give each job its latest progress. Return whether the rules should run at once, because a job has ended."""
    if not (sample.progress or state.has_progress):
        return False
    from gputop.advisor.session.progress import job_progress  # reading a snapshot need not load the session

    state.has_progress = bool(sample.progress)
    for running in state.jobs.values():
        running.progress = running.ending = None
    is_urgent = False
    for record in sample.progress:
        if job := state.job(record.job):
            batch_size = job.settings.value("batch_size") if job.settings else None
            job.progress = job_progress(record, sample.time_s, job.ended_s is not None, batch_size)
            job.step_rates.add(record)
            if record.ending and job.ended_s is not None:
                earlier, job.ending = job.ending, _with_oom_kill(record, state, job.ended_s)
                is_urgent |= job.ending != earlier
    return is_urgent


def _with_oom_kill(record: JobProgress, state: "HostState", ended_s: float) -> JobProgress:
    """Put an unexplained ending down to the host's memory, if the kernel killed a process for it at that time."""
    is_unexplained = record.ending in ("killed", "stopped-short", "unknown")
    kill_times_s = (time_s for time_s, event in state.events if event.kind == "oom-kill")
    if is_unexplained and any(abs(time_s - ended_s) <= OOM_KILL_WITHIN_S for time_s in kill_times_s):
        return record._replace(ending="out-of-memory")
    return record


PROGRESS = EvidenceKind(
    field="progress",
    record_type=JobProgress,
    snapshot_parts={"progress": JobProgress},
    public_fields={JobProgress: _PUBLIC_FIELDS},
    anonymize=_anonymize,
    fold=_add_to_session,
)
