"""Evidence from a job's settings."""

from typing import TYPE_CHECKING

from gputop.advisor.evidence.kind import EvidenceKind, Redactor
from gputop.samples import Sample
from gputop.samples.settings import JobSettings

if TYPE_CHECKING:
    from gputop.advisor.session.state import HostState


def _anonymize(record: JobSettings, redactor: Redactor) -> JobSettings:
    return JobSettings(redactor.alias("job", record.job))


def _add_to_session(state: "HostState", sample: Sample) -> bool:
    return False


SETTINGS = EvidenceKind(
    field="settings",
    record_type=JobSettings,
    snapshot_parts={"settings": JobSettings},
    public_fields={JobSettings: ""},
    anonymize=_anonymize,
    fold=_add_to_session,
)
