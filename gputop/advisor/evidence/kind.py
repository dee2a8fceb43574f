"""What a kind of evidence declares: how it is stored, anonymized and added to a session."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from gputop.samples import Sample

if TYPE_CHECKING:  # reading or writing a snapshot need not load the session
    from gputop.advisor.session.state import HostState

Record = TypeVar("Record")


class Redactor(Protocol):
    """What a kind of evidence may call to anonymize one of its records."""

    def keep_public(self, record: Record, **replacements: Any) -> Record:
        """Return a copy with only the record's public fields and `replacements`. The rest get their defaults."""

    def alias(self, category: str, name: str | None) -> str:
        """Return a stand-in for a name, such as "job-2", which is the same throughout the recording."""


class EvidenceKind(NamedTuple):
    """One kind of evidence, such as probes or inference servers."""

    field: str  # of `Sample`; it holds a tuple of records
    record_type: Any
    # The keys that it has in a snapshot's line, each with the type stored there. A key is written only when its value
    # changes. Give one key for the whole record, or one for each of its fields, in order.
    snapshot_parts: Mapping[str, Any]
    # For each record type, the names of the fields that `--anonymize` keeps, separated by spaces.
    public_fields: Mapping[Any, str]
    anonymize: Callable[[Any, Redactor], Any]  # returns the anonymous copy of one record
    # Adds a sample's records to the session, after its jobs. It is called for every sample of a host that answers,
    # with or without records, and returns whether the rules should run at once.
    fold: Callable[["HostState", Sample], bool]
    max_records: int | None = None  # in one sample of a snapshot, if lower than the limit on any list

    def split(self, records: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the records as a snapshot file stores them: whole in one sequence, or as one sequence per field."""
        if self._is_stored_whole:
            return [records]
        return [tuple(record[position] for record in records) for position in range(len(self.snapshot_parts))]

    def join(self, parts: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        """Return the records that `split` took apart. Raise ValueError if the parts do not fit together."""
        if len({len(part) for part in parts}) > 1:
            raise ValueError(f"its parts differ in their number of {self.field}")
        if self.max_records is not None and len(parts[0]) > self.max_records:
            raise ValueError(f"it has over {self.max_records} {self.field}")
        return tuple(parts[0] if self._is_stored_whole else map(self.record_type, *parts))

    @property
    def _is_stored_whole(self) -> bool:
        """Whether a snapshot file stores each record under one key, instead of each field under its own."""
        return self.record_type in self.snapshot_parts.values()
