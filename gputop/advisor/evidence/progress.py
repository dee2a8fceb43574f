"""Evidence from a job's progress."""

from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample
from gputop.samples.progress import JobProgress

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState


def _anonymize(record: JobProgress, redactor: Redactor) -> JobProgress:
    return JobProgress(redactor.alias("job", record.job))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    return False


PROGRESS = EvidenceKind(
    field="progress",
    record_type=JobProgress,
    snapshot_parts={"progress": JobProgress},
    public_fields={JobProgress: ""},
    anonymize=_anonymize,
    fold=_add_to_session,
)
