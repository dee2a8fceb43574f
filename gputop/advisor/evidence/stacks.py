"""Evidence from a job's Python stacks."""

from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample
from gputop.samples.stacks import JobStacks

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState


def _anonymize(record: JobStacks, redactor: Redactor) -> JobStacks:
    return JobStacks(redactor.alias("job", record.job))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    return False


STACKS = EvidenceKind(
    field="stacks",
    record_type=JobStacks,
    snapshot_parts={"stacks": JobStacks},
    public_fields={JobStacks: ""},
    anonymize=_anonymize,
    fold=_add_to_session,
)
