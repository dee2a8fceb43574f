"""What happened, a JSON line each: kept beside a segment, printed, and handed to the alert command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from gputop.advisor.advice import SEVERITIES, Severity
from gputop.advisor.session.marks import Kind, Mark
from gputop.privacy.redact import printable
from gputop.when import local_time

SCHEMA = "gputop.event/1"
MAX_ENTRY_BYTES = 2**16


class Entry(NamedTuple):
    """The field names are the JSON's, which docs/recorder.md describes."""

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
    repeats: int = 0  # like events that were left out since the last such entry
    simulated: bool = False

    @property
    def mark(self) -> Mark:
        return Mark(self.time_s, self.kind, self.severity, self.title, self.gpus, self.job, self.rule)

    def as_json(self) -> dict[str, Any]:
        time = local_time(self.time_s, self.utc_offset_s).isoformat(timespec="seconds")
        return {"schema": SCHEMA, "time": time, **self._asdict()}

    def as_line(self) -> bytes:
        return json.dumps(self.as_json(), separators=(",", ":")).encode() + b"\n"


def entries_in(path: Path) -> Iterator[Entry]:
    """A line that was cut short or damaged is passed over: the segment still holds what it was drawn from."""
    try:
        with path.open("rb") as file:
            while line := file.readline(MAX_ENTRY_BYTES):
                try:
                    yield _entry(json.loads(line))
                except (ValueError, TypeError, AttributeError, RecursionError):
                    continue
    except OSError:  # an hour in which nothing happened has no journal
        return


def _entry(fields: dict[str, Any]) -> Entry:
    entry = Entry(**{name: _safe(value) for name, value in fields.items() if name in Entry._fields})
    known = entry.kind in get_args(Kind) and entry.severity in SEVERITIES
    timed = 0 <= entry.time_s < 2**36 and abs(entry.utc_offset_s) < 86400
    texts = (entry.title, entry.job or "", entry.rule or "", entry.action or "")
    typed = all(type(text) is str for text in texts) and all(type(n) is int for n in (*entry.gpus, entry.repeats))
    if not (known and timed and typed):
        raise ValueError("not an entry")
    return entry._replace(title=printable(entry.title))


def _safe(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_safe, value))
    return "\n".join(map(printable, value.split("\n"))) if isinstance(value, str) else value
