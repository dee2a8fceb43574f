"""Read a snapshot from any minute on, up to the damage if there is any."""

import math
import re
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.recording import MAX_LINE_BYTES, TICK_S, PartialNote, open_bytes
from gputop.recording.snapshot.codec import FLEET_SCHEMA, SCHEMA, Tally
from gputop.recording.snapshot.decoder import parse
from gputop.recording.snapshot.fleet import decoder_for
from gputop.recording.snapshot.lines import MAX_BUFFERED_BYTES, MINUTE_START, DamagedBytes, LineReader
from gputop.samples import Sample

MAX_LINES_WITHOUT_PROGRESS = 1000  # in a row without time going on: a real file has two, where it was joined to another
LAST_MINUTES_TRIED = 3  # to find the end: the last minute may be damaged, or have no whole line yet
BLOCK_OVERHEAD_BYTES = 100  # counted for each buffered block, so that empty ones cannot pile up
_DAMAGE_ERRORS = (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError)
_READABLE_SCHEMA = re.compile(rf"({re.escape(SCHEMA)}|{re.escape(FLEET_SCHEMA)})(\.\d+)*")
_LINE = re.compile(rb"[^\n]*\n")
_TRAILER_LABELS = {"bytes": "size", "samples": "sample count", "sha256": "checksum"}

FlawKind = Literal["unfinished", "damaged", "changed", "joined"]


class Flaw(NamedTuple):
    """One way in which a snapshot is not whole, with a sentence for the user."""

    kind: FlawKind
    note: str


class _IncompatibleSnapshot(Exception):
    """A second snapshot is concatenated to the first, and cannot be read as its continuation. The message says why."""


def snapshot_header(path: Path) -> dict[str, Any] | None:
    """Return a snapshot's parsed first line, or None if the file has no such line.

    Raise GputopError if the line names a schema that this version cannot read.
    """
    with open_bytes(path) as file:
        try:
            header = parse(file.readline(MAX_LINE_BYTES))
            schema = header["schema"]
        except _DAMAGE_ERRORS:
            return None
    if _READABLE_SCHEMA.fullmatch(str(schema)):
        return header
    for known in SCHEMA, FLEET_SCHEMA:
        if str(schema).startswith(known.rstrip("0123456789")):
            raise GputopError("newer-snapshot", f"{path} is {schema!r:.40}, and this gputop reads {known}. Upgrade it.")
    raise GputopError("bad-file", f"{path} is {schema!r:.40}, not a snapshot. `gputop --export FILE` records one.")


def _describe_damage(error: Exception) -> str:
    """Return a short, printable description of an error that a damaged file caused."""
    return printable(f"{error} is missing" if isinstance(error, KeyError) else str(error))[:100]


def _skip_minutes_before(blocks: Iterator[bytes], time_s: float) -> Iterator[bytes]:
    """Yield a snapshot's text from the last minute that begins by `time_s`, without parsing the minutes before it.

    Decoding can start only at the line that opens a minute. This is for files in which seeking cannot get that far,
    such as one that was unpacked and gzipped again. Skipping also stops where another snapshot is concatenated.
    """
    buffered: list[bytes] = []  # the text since the latest minute began
    buffered_bytes, latest_minute = 0, None
    try:
        for block in blocks:
            start, has_arrived = 0, False
            for minute in MINUTE_START.finditer(block):
                has_arrived = float(minute["time"]) > time_s or _starts_another_snapshot(latest_minute, minute)
                if has_arrived:
                    break
                buffered, buffered_bytes, start, latest_minute = [], 0, minute.start(), minute
            buffered.append(block[start:])
            buffered_bytes += len(block) + BLOCK_OVERHEAD_BYTES
            if has_arrived or buffered_bytes > MAX_BUFFERED_BYTES:
                break
    except DamagedBytes:
        yield from buffered
        raise
    yield from chain(buffered, blocks)


def _starts_another_snapshot(previous: re.Match[bytes] | None, minute: re.Match[bytes]) -> bool:
    """Return whether the line that opens a minute is from another, concatenated snapshot than the previous one.

    It is if its time is no later, or if its "source", which is its header's CRC and its host's name, differs.
    """
    if previous is None:
        return False
    return float(minute["time"]) <= float(previous["time"]) or minute["source"] != previous["source"]


class SnapshotPass:
    """One pass over a snapshot's samples. Its `flaws` are complete once `samples` has run to its end."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        self._reader: LineReader | None = None
        self._decoder, self._tally = decoder_for(header), Tally(b"")
        self._line_number = 0
        self._is_from_start = True
        self._after_trailer = self._after_second_header = False
        self._last_by_host: dict[str | None, Sample] = {}  # a snapshot of one host uses the key None
        self.flaws: list[Flaw] = []
        self.last: Sample | None = None  # the latest in time
        self.seeked_to_s: float | None = None  # the start of the minute that seeking found

    @property
    def share(self) -> float:
        """How much of the file has been read, from 0 to 1."""
        return min(self._reader.offset / max(self._reader.size, 1), 1) if self._reader else 0

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the samples after `after_s`. Damage ends them, and is recorded in `flaws` rather than raised."""
        self._is_from_start = after_s < 0
        with self._open() as file:
            reader = self._reader = LineReader(file, "crc" in self._header)
            try:
                blocks = reader.blocks() if self._is_from_start else self._seek(file, reader, after_s)
                yield from (sample for sample in self._decode(blocks) if sample.time_s > after_s)
            except _IncompatibleSnapshot as problem:
                self._add_flaw("joined", f"Another snapshot is joined to this one, and is not shown: it {problem}.")
            except _DAMAGE_ERRORS as error:
                self._add_damage(error, reader.is_suspect)
            else:
                if reader.is_cut or not self._after_trailer:
                    self._add_unfinished()

    def _open(self) -> BinaryIO:
        try:
            return self._path.open("rb", buffering=0)
        except OSError as error:
            raise GputopError("cannot-read", f"Cannot read {self._path}: {error.strerror}.") from None

    def _seek(self, file: BinaryIO, reader: LineReader, time_s: float) -> Iterator[bytes]:
        """Return the file's text from the last minute that begins by `time_s`, where decoding can start.

        Raise DamagedBytes if the file's header is damaged.
        """
        next(LineReader(file, "crc" in self._header).blocks(), None)  # reading the first block checks the header's CRC
        self.seeked_to_s = reader.seek(time_s)
        return _skip_minutes_before(reader.blocks(), time_s)

    def _decode(self, blocks: Iterator[bytes]) -> Iterator[Sample]:
        """Yield the sample of each line that has one, and follow the headers and trailers between them."""
        lines_without_progress = 0
        for match in chain.from_iterable(map(_LINE.finditer, blocks)):
            text = match.group()
            self._line_number += 1
            lines_without_progress += 1
            if lines_without_progress > MAX_LINES_WITHOUT_PROGRESS:
                raise ValueError(f"time stands still for {MAX_LINES_WITHOUT_PROGRESS:,} lines")
            line = {} if text.isspace() else parse(text)
            if "t" not in line:  # only a sample has a time
                self._read_other_line(line, text)
                continue
            sample = self._decoder.decode(line)
            if self._accept(sample):
                lines_without_progress = 0
            if self._is_from_start:
                self._tally.add(text)
            yield sample

    def _accept(self, sample: Sample) -> bool:
        """Check that a sample may follow its host's last one, and remember it. Return whether its time is later.

        Just after a second header, it is the first sample of a concatenated snapshot, which must continue the same
        host.
        """
        host = sample.host.name if self._decoder.origin.fleet else None
        previous = self._last_by_host.get(host)
        if previous and self._after_second_header:
            if sample.host.name != previous.host.name:
                raise _IncompatibleSnapshot("is of another host")
            if sample.time_s <= previous.time_s:
                raise _IncompatibleSnapshot("begins earlier")
        if previous and sample.time_s < previous.time_s:
            raise ValueError("time runs backwards")
        self._last_by_host[host] = sample
        self._after_trailer = self._after_second_header = False
        if self.last is None or sample.time_s >= self.last.time_s:
            self.last = sample
        return previous is None or sample.time_s > previous.time_s

    def _read_other_line(self, line: dict[str, Any], text: bytes) -> None:
        """Handle a line that is no sample: a header, a trailer, or a kind of line from a later version."""
        if "schema" in line:
            self._read_header(line, text)
        elif line.get("end") is True:
            self._after_trailer = True
            if self._is_from_start:
                self._check_trailer(line)
        else:
            self._tally.add(text, samples=0)

    def _read_header(self, line: dict[str, Any], text: bytes) -> None:
        """Start decoding afresh at a header line. Any but the first begins another, concatenated snapshot."""
        if self._line_number > 1:
            if not self._after_trailer:
                self._add_unfinished()
            if line != self._header:  # a reader that seeks knows only the first header, so all must be equal
                raise _IncompatibleSnapshot("is of another version or kind of session")
            self._after_second_header = True
        self._decoder, self._tally, self._after_trailer = decoder_for(self._header), Tally(text), False

    def _check_trailer(self, trailer: dict[str, Any]) -> None:
        """Record that the file was changed if its last line lacks the checksum, or its totals are wrong."""
        totals = self._tally.totals()
        wrong = [label for key, label in _TRAILER_LABELS.items() if trailer.get(key, totals[key]) != totals[key]]
        if wrong or "sha256" not in trailer:
            labels = " and ".join(wrong or ["checksum"])
            self._add_flaw("changed", f"The snapshot does not match its {labels}: it was changed or damaged.")

    def _add_damage(self, error: Exception, earlier_lines_are_suspect: bool) -> None:
        """Add the flaw for an error that ended the pass, with its line number if that is known."""
        # Damaged bytes are met before their line has been counted.
        line_number = self._line_number + 1 if isinstance(error, DamagedBytes) else self._line_number
        place = f" at line {line_number:,}" if self._is_from_start else ""
        effect = "any value shown may be wrong" if earlier_lines_are_suspect else "what precedes it is shown"
        self._add_flaw("damaged", f"The snapshot is damaged{place} ({_describe_damage(error)}); {effect}.")

    def _add_unfinished(self) -> None:
        problem = "it has no end mark, so it is still being written or was cut short"
        self._add_flaw("unfinished", f"The snapshot was read as far as it goes: {problem}.")

    def _add_flaw(self, kind: FlawKind, note: str) -> None:
        if Flaw(kind, note) not in self.flaws:
            self.flaws.append(Flaw(kind, note))


class Snapshot:
    """A snapshot file as a `Recording`. `header` is what `snapshot_header` returned for it."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        self._latest_pass: SnapshotPass | None = None
        self.notes: list[str] = []
        try:
            self.origin = decoder_for(header).origin
        except _DAMAGE_ERRORS as error:
            raise GputopError("bad-file", f"{path} has a damaged header: {_describe_damage(error)}.") from None

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the samples after `after_s`, and then set `notes` to what was wrong with the file."""
        file_pass = self._latest_pass = SnapshotPass(self._path, self._header)
        yield from file_pass.samples(after_s)
        self._update_notes(file_pass, is_from_start=after_s < 0)

    def end_s(self) -> float:
        """Return the time of the last sample, or 0 if there is none.

        It seeks to the file's last minute, and steps back a minute if that has no readable sample. After a few tries it
        reads the whole file.
        """
        before_s = math.inf
        for _ in range(LAST_MINUTES_TRIED):
            file_pass = SnapshotPass(self._path, self._header)
            deque(file_pass.samples(before_s), maxlen=0)  # runs the pass to its end
            self._update_notes(file_pass, is_from_start=False)
            if file_pass.last:
                return file_pass.last.time_s
            if file_pass.seeked_to_s is None:
                return 0
            before_s = file_pass.seeked_to_s - TICK_S / 10  # just before that minute began
        return max((sample.time_s for sample in SnapshotPass(self._path, self._header).samples()), default=0)

    def read_share(self) -> float | None:
        """Return how far the latest pass over the samples has come, from 0 to 1 by bytes on disk."""
        return self._latest_pass.share if self._latest_pass else None

    def _update_notes(self, file_pass: SnapshotPass, is_from_start: bool) -> None:
        """Set `notes` from the flaws that a read of the file found. A partial read does not replace earlier notes.

        Every flaw but a missing end means that data was lost, and becomes a PartialNote, which keeps --fail-on from
        passing.
        """
        if is_from_start or not self.notes:
            self.notes = [note if kind == "unfinished" else PartialNote(note) for kind, note in file_pass.flaws]
