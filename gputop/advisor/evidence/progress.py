"""Evidence from a job's output: its steps, and how it ended."""

from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample
from gputop.samples.progress import JobProgress

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState

_PUBLIC_FIELDS = """step total_steps counts stepped_at_s steps_per_s rate_error_pct is_rate_measured longest_gap_s
    wrote_at_s nan_since_step ending is_exiting"""


def _anonymize(record: JobProgress, redactor: Redactor) -> JobProgress:
    """Return the record without the name of the job's log and without its error."""
    return redactor.keep_public(record, job=redactor.alias("job", record.job))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    """Give each job its latest progress. Return whether the rules should run at once, because a job has ended."""
    if not (sample.progress or state.has_progress):
        return False
    from gputop.advisor.session.progress import Progress  # reading a snapshot need not load the session

    state.has_progress = bool(sample.progress)
    for running in state.jobs.values():
        running.progress = None
    is_urgent = False
    for record in sample.progress:
        if job := state.job(record.job):
            job.progress = None if record.step is None else Progress(record, record.step, sample.time_s)
            ending = record if record.ending and job.ended_s is not None else None
            is_urgent |= ending != job.ending
            job.ending = ending
    return is_urgent


PROGRESS = EvidenceKind(
    field="progress",
    record_type=JobProgress,
    snapshot_parts={"progress": JobProgress},
    public_fields={JobProgress: _PUBLIC_FIELDS},
    anonymize=_anonymize,
    fold=_add_to_session,
)
