"""Evidence from a job's Python stacks."""

from collections import defaultdict
from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample
from gputop.samples.stacks import JobStacks, Place

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState

_PUBLIC_FIELDS = {
    JobStacks: "pid is_worker age_ms samples span_places spans_ms model_ran wakeups refusal",
    Place: "line activity is_library",
}


def _anonymize(record: JobStacks, redactor: Redactor) -> JobStacks:
    """Return the record with aliases for its job, and for the names of files, functions and library calls."""
    places = tuple(
        redactor.keep_public(
            place,
            file=redactor.alias("file", place.file),
            function=redactor.alias("function", place.function),
            call=place.call and redactor.alias("call", place.call),
        )
        for place in record.places
    )
    return redactor.keep_public(record, job=redactor.alias("job", record.job), places=places)


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    """Add the sample's stacks to their jobs' profiles, and its GPUs' utilization to every job that has a profile."""
    for record in sample.stacks:
        job = state.jobs.get(record.job)
        if job and job.profile is None:
            from gputop.advisor.session.profile import Profile  # most sessions read no stacks, and need not load this

            job.profile = Profile()
    for job in state.jobs.values():
        if job.profile:
            gpus_by_pid = defaultdict(list)
            for gpu in job.gpus:
                for process in job.processes_on(gpu):
                    gpus_by_pid[process.pid].append(gpu)
            job.profile.add(job.id, gpus_by_pid, sample)
    return False


STACKS = EvidenceKind(
    field="stacks",
    record_type=JobStacks,
    snapshot_parts={"stacks": JobStacks},
    public_fields=_PUBLIC_FIELDS,
    anonymize=_anonymize,
    fold=_add_to_session,
)
