"""The recorder's journal: one JSON line for each event. Entries are also printed and handed to the alert command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from gputop.advisor.advice import SEVERITIES, Severity
from gputop.advisor.session.marks import Kind, Mark
from gputop.privacy.redact import printable
from gputop.recording.snapshot.decoder import MAX_TIME_S
from gputop.when import local_time

SCHEMA = "gputop.event/1"
MAX_ENTRY_BYTES = 2**16
DAY_S = 86_400


class Entry(NamedTuple):
    """One event in the journal. The field names are the keys of its JSON, as in docs/reference/recorder.md."""

    time_s: float
    kind: Kind
    severity: Severity
    title: str
    host: str | None = None
    utc_offset_s: int = 0
    rule: str | None = None
    evidence: tuple[str, ...] = ()
    action: str | None = None
    gpus: tuple[int, ...] = ()
    gpu_uuids: tuple[str | None, ...] = ()
    job: str | None = None
    user: str | None = None
    command: str | None = None
    slurm_job: str | None = None
    repeats: int = 0  # similar events that were left out since the last such entry
    simulated: bool = False

    @property
    def mark(self) -> Mark:
        """The entry as an event on a replay's timeline."""
        return Mark(self.time_s, self.kind, self.severity, self.title, self.gpus, self.job, self.rule)

    def as_json(self) -> dict[str, Any]:
        time = local_time(self.time_s, self.utc_offset_s).isoformat(timespec="seconds")
        return {"schema": SCHEMA, "time": time, **self._asdict()}

    def as_line(self) -> bytes:
        return json.dumps(self.as_json(), separators=(",", ":")).encode() + b"\n"


def entries_in(path: Path) -> Iterator[Entry]:
    """Yield a journal's entries. A damaged line is skipped: the samples that it came from are still recorded."""
    try:
        with path.open("rb") as file:
            while line := file.readline(MAX_ENTRY_BYTES):
                try:
                    yield _parse_entry(json.loads(line))
                except (ValueError, TypeError, AttributeError, RecursionError):
                    continue
    except OSError:  # an hour in which nothing happened has no journal
        return


def _parse_entry(fields: dict[str, Any]) -> Entry:
    """Return the entry for a parsed line. Raise ValueError or TypeError if a value is missing or cannot be right."""
    entry = Entry(**{name: _sanitized(value) for name, value in fields.items() if name in Entry._fields})
    has_known_words = entry.kind in get_args(Kind) and entry.severity in SEVERITIES
    has_valid_time = 0 <= entry.time_s < MAX_TIME_S and abs(entry.utc_offset_s) < DAY_S
    if not (has_known_words and has_valid_time and _has_valid_types(entry)):
        raise ValueError("not an entry")
    return entry._replace(title=printable(entry.title))  # unlike the action, a title has only one line


def _has_valid_types(entry: Entry) -> bool:
    """Return whether the entry's main texts are strings, and its GPUs and repeats are integers."""
    texts = (entry.title, entry.job or "", entry.rule or "", entry.action or "")
    numbers = (*entry.gpus, entry.repeats)
    return all(type(text) is str for text in texts) and all(type(number) is int for number in numbers)


def _sanitized(value: Any) -> Any:
    """Return a JSON value with lists as tuples, and strings made printable except for their line breaks."""
    if isinstance(value, list):
        return tuple(map(_sanitized, value))
    return "\n".join(map(printable, value.split("\n"))) if isinstance(value, str) else value
