"""Read a snapshot from any minute on, up to the damage if there is any."""

import math
import re
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.recording import MAX_LINE_BYTES, PartialNote, open_bytes
from gputop.recording.snapshot.codec import FLEET_SCHEMA, SCHEMA, Tally
from gputop.recording.snapshot.decoder import parse
from gputop.recording.snapshot.fleet import decoder_for
from gputop.recording.snapshot.members import HELD_BYTES, MINUTE_START, Damage, Members
from gputop.samples import Sample

MAX_IDLE_LINES = 1000  # in a row without time going on: a real file has two, where it was joined to another
_DAMAGE = (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError)
_THIS_MAJOR = re.compile(rf"({re.escape(SCHEMA)}|{re.escape(FLEET_SCHEMA)})(\.\d+)*")
_LINE = re.compile(rb"[^\n]*\n")
_TOTALS = {"bytes": "size", "samples": "sample count", "sha256": "checksum"}


class Flaw(NamedTuple):
    kind: Literal["unfinished", "damaged", "changed", "joined"]
    note: str


def snapshot_header(path: Path) -> dict[str, Any] | None:
    """None if the file is something else."""
    with open_bytes(path) as file:
        try:
            header = parse(file.readline(MAX_LINE_BYTES))
            schema = header["schema"]
        except _DAMAGE:
            return None
    if _THIS_MAJOR.fullmatch(str(schema)):
        return header
    for known in SCHEMA, FLEET_SCHEMA:
        if str(schema).startswith(known.rstrip("0123456789")):
            raise GputopError("newer-snapshot", f"{path} is {schema!r:.40}, and this gputop reads {known}. Upgrade it.")
    raise GputopError("bad-file", f"{path} is {schema!r:.40}, not a snapshot. `gputop --export FILE` records one.")


def _reason(error: Exception) -> str:
    return printable(f"{error} is missing" if isinstance(error, KeyError) else str(error))[:100]


def _from_minute(runs: Iterator[bytes], time_s: float) -> Iterator[bytes]:
    """For where the file cannot be bisected: passes over the minutes that end by then without parsing them."""
    held: deque[bytes] = deque()
    held_bytes, last = 0, None
    try:
        for run in runs:
            start, reached = 0, False
            for found in MINUTE_START.finditer(run):
                out_of_order = last and (float(found[1]) <= float(last[1]) or found[2] != last[2])
                if reached := bool(out_of_order or float(found[1]) > time_s):
                    break
                held.clear()
                held_bytes, start, last = 0, found.start(), found
            held.append(run[start:])
            if reached or (held_bytes := held_bytes + len(run) + 100) > HELD_BYTES:
                break
    except Damage:
        yield from held
        raise
    yield from chain(held, runs)


class Pass:
    """One reading of a file. Its `flaws` are complete once `samples` has run to its end."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        self._members: Members | None = None
        self._decoder, self._tally = decoder_for(header), Tally(b"")
        self._number = 0
        self._ended = self._at_joint = False
        self.flaws: list[Flaw] = []
        self.last: Sample | None = None  # the latest in time
        self._last_on: dict[str | None, Sample] = {}  # by host, in a fleet
        self.minute_s: float | None = None  # where seeking took it

    @property
    def share(self) -> float:
        return min(self._members.offset / max(self._members.size, 1), 1) if self._members else 0

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        whole = after_s < 0
        try:
            file = self._path.open("rb", buffering=0)
        except OSError as error:
            raise GputopError("cannot-read", f"Cannot read {self._path}: {error.strerror}.") from None
        with file:
            members = self._members = Members(file, "crc" in self._header)
            try:
                if not whole:
                    next(Members(file, "crc" in self._header).runs(), None)  # the header must be sound
                    self.minute_s = members.seek(after_s)
                runs = members.runs() if whole else _from_minute(members.runs(), after_s)
                yield from (sample for sample in self._decoded(runs, whole) if sample.time_s > after_s)
            except _DAMAGE as error:
                where = f" at line {self._number + isinstance(error, Damage):,}" if whole else ""
                shown = "any value shown may be wrong" if members.is_suspect else "what precedes it is shown"
                self._flaw("damaged", f"The snapshot is damaged{where} ({_reason(error)}); {shown}.")

    def _flaw(self, kind: Any, note: str) -> None:
        if (kind, note) not in self.flaws:
            self.flaws.append(Flaw(kind, note))

    def _decoded(self, runs: Iterator[bytes], whole: bool) -> Iterator[Sample]:
        idle_lines = 0
        for found in chain.from_iterable(map(_LINE.finditer, runs)):
            self._number, idle_lines, text = self._number + 1, idle_lines + 1, found[0]
            if idle_lines > MAX_IDLE_LINES:
                raise ValueError(f"time stands still for {MAX_IDLE_LINES:,} lines")
            line = {} if text.isspace() else parse(text)
            if "t" not in line:
                if not self._follow(line, text, whole):
                    return
                continue
            sample = self._decoder.decode(line)
            last = self._last_on.get(on := sample.host.name if self._decoder.origin.fleet else None)
            if last and self._at_joint and (sample.time_s <= last.time_s or sample.host.name != last.host.name):
                self._refuse_joint("is of another host" if sample.host.name != last.host.name else "begins earlier")
                return
            if last and sample.time_s < last.time_s:
                raise ValueError("time runs backwards")
            if not last or sample.time_s > last.time_s:
                idle_lines = 0
            if whole:
                self._tally.add(text)
            self._last_on[on], self._ended, self._at_joint = sample, False, False
            if self.last is None or sample.time_s >= self.last.time_s:
                self.last = sample
            yield sample
        if not self._ended or (self._members and self._members.is_cut):
            self._unfinished()

    def _follow(self, line: dict[str, Any], text: bytes, whole: bool) -> bool:
        """A header, a trailer, or a kind of line from a later version. False if the rest cannot be read."""
        if "schema" in line:
            if self._number > 1:
                if not self._ended:
                    self._unfinished()
                if line != self._header:  # after a seek only the first is known, so it must do for the whole file
                    self._refuse_joint("is of another version or kind of session")
                    return False
                self._at_joint = True
            self._decoder, self._tally, self._ended = decoder_for(self._header), Tally(text), False
        elif line.get("end") is True:
            totals, self._ended = self._tally.totals(), True
            wrong = [name for key, name in _TOTALS.items() if line.get(key, totals[key]) != totals[key]]
            if whole and (wrong or "sha256" not in line):
                what = " and ".join(wrong or ["checksum"])
                self._flaw("changed", f"The snapshot does not match its {what}: it was changed or damaged.")
        else:
            self._tally.add(text, samples=0)
        return True

    def _refuse_joint(self, problem: str) -> None:
        self._flaw("joined", f"Another snapshot is joined to this one, and is not shown: it {problem}.")

    def _unfinished(self) -> None:
        problem = "it has no end mark, so it is still being written or was cut short"
        self._flaw("unfinished", f"The snapshot was read as far as it goes: {problem}.")


class Snapshot:
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        self._latest: Pass | None = None
        self.notes: list[str] = []
        try:
            self.origin = decoder_for(header).origin
        except _DAMAGE as error:
            raise GputopError("bad-file", f"{path} has a damaged header: {_reason(error)}.") from None

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        reading = self._latest = Pass(self._path, self._header)
        yield from reading.samples(after_s)
        self._note(reading, whole=after_s < 0)

    def end_s(self) -> float:
        """Of the file's last sound minute: damage before that is not looked for."""
        before_s = math.inf
        for _ in range(3):  # the last minute may be damaged, or have no whole line yet
            reading = Pass(self._path, self._header)
            deque(reading.samples(before_s), maxlen=0)
            self._note(reading, whole=False)
            if reading.last:
                return reading.last.time_s
            if reading.minute_s is None:
                return 0
            before_s = reading.minute_s - 0.0001
        return max((sample.time_s for sample in Pass(self._path, self._header).samples()), default=0)

    def read_share(self) -> float | None:
        """How far the latest `samples` has come, by bytes on disk."""
        return self._latest.share if self._latest else None

    def _note(self, reading: Pass, whole: bool) -> None:
        """A pass over all of the file knows best."""
        if whole or not self.notes:
            self.notes = [note if kind == "unfinished" else PartialNote(note) for kind, note in reading.flaws]
