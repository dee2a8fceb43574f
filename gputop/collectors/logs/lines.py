"""Read a log as batches of clean lines, and keep count of the lines that were skipped."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import webencodings

from gputop.collectors.logs.windows_batch import BATCH_OUTPUT, BatchOutput
from gputop.errors import GputopError
from gputop.privacy.redact import mask_text
from gputop.recording.recording import PartialNote
from gputop.recording.source import Damaged, Source
from gputop.units import count

MAX_RECORD_CHARS = 2 * 2**20  # of a line, or of one XML or JSON document: 16 GPUs take up to 1.6 MB of XML
MAX_PARTS = 50_000  # lines and brackets of a document: a GPU takes up to 2,500
MAX_DEPTH = 32  # of an XML or JSON document; real ones have 7 levels
MAX_SKIPPED_IN_A_ROW = 50_000
MAX_REASONS = 12
LINES_TO_TELL_WINDOWS = 100  # a batch file's log shows within this many lines that it is one
# A crash leaves zeros where the end of a line was to be. Fewer in a row are part of a wide encoding's characters.
_LOST_LINE_END = re.compile("(?<=[^\n\0])\0{4,}(?=[^\n\0])")
# Colours, other zeros, and the marks at the start and end of files that were joined.
_INVISIBLE = re.compile("\x1b\\[[0-9;?]{0,20}[A-Za-z]|[\0\x1a\u200b\ufeff]+")
_ODD_SPACE = re.compile("[\xa0\u2009\u202f\ufffd]")
HOST_LABEL = re.compile(r" *([\w.-]+)(?::| +\|) +")  # as pdsh, srun --label and docker compose begin each line


class Batch(NamedTuple):
    """Consecutive lines of a log."""

    first: int  # the number of its first line
    lines: list[str]
    is_unterminated: bool = False  # it is the file's last line and has no line end, so it may be cut short


def too_large(name: str, number: int, what: str) -> GputopError:
    """Return the error for a log that breaks one of gputop's limits at a line."""
    return GputopError("too-large", f"{name} is not a log that gputop can read: at line {number:,} it has {what}.")


class Diagnostics:
    """The lines that one pass over a log skipped, and its other notes for the user."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._skipped: Counter[str] = Counter()
        self._first_examples: dict[str, str] = {}
        self._notes_by_topic: dict[str, str] = {}
        self.skipped_in_a_row = 0

    def skip(self, reason: str, number: int, lines: int = 1, example: str | None = None) -> None:
        """Count lines as skipped for a reason, and refuse a log that has too many in a row.

        `example` must be one cell and never a whole line, because notes go on shared pages and a line may hold a
        secret.
        """
        if reason not in self._skipped:
            reason = reason if len(self._skipped) < MAX_REASONS else "for other reasons"
            shown = "" if example is None else f", {mask_text(example)[:40]!r}"
            self._first_examples.setdefault(reason, f"line {number:,}{shown}")
        self._skipped[reason] += lines
        self.skipped_in_a_row += lines
        if self.skipped_in_a_row > MAX_SKIPPED_IN_A_ROW:
            raise too_large(self.name, number, f"had {MAX_SKIPPED_IN_A_ROW:,} lines in a row with no reading")

    def note(self, note: str, topic: str | None = None) -> None:
        """Add a note, unless there already is one on that topic."""
        self._notes_by_topic.setdefault(topic or note, note)

    def replace_note(self, note: str, topic: str) -> None:
        """Add a note in place of any earlier one on that topic."""
        self._notes_by_topic[topic] = note

    @property
    def skipped_lines(self) -> int:
        return self._skipped.total()

    @property
    def notes(self) -> list[str]:
        """A note for each reason for which lines were skipped, and then the other notes."""
        skips = (
            f"Skipped {count(n, 'line')} {why} (first: {self._first_examples[why]})."
            for why, n in self._skipped.items()
        )
        return [*skips, *self._notes_by_topic.values()]


def batches(source: Source, diagnostics: Diagnostics, start: int = 0, wait: bool = True) -> Iterator[Batch]:
    """Decode the source from byte `start`, and yield its lines in batches. With `wait`, wait for a pipe's next data."""
    texts, _ = webencodings.iter_decode(up_to_damage(source.chunks(start, wait), diagnostics), "utf-8")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, partial_line = 1, ""
    windows: BatchOutput | None = None
    for piece in map(newlines.decode, texts):
        text, line_end, partial_line = (partial_line + piece).rpartition("\n")
        first_line_is_too_long = len(text) > MAX_RECORD_CHARS and "\n" not in text[: MAX_RECORD_CHARS + 1]
        if first_line_is_too_long or len(partial_line) > MAX_RECORD_CHARS:
            raise too_large(source.name, number, f"a line of over {MAX_RECORD_CHARS >> 20} MiB")
        if line_end:
            text = _cleaned(text)
            if not windows and number < LINES_TO_TELL_WINDOWS and BATCH_OUTPUT.search(text):
                windows = BatchOutput(text.split("\n"))
            if not is_blank(text):  # a spreadsheet may pad a file to a million rows
                lines = text.split("\n")
                yield Batch(number, list(map(windows.tidy, lines)) if windows else lines)
            number += text.count("\n") + 1
    if last_line := _cleaned(partial_line).rpartition("\n")[2]:
        ended_with_carriage_return = newlines.decode("", final=True)
        yield Batch(number, [last_line], is_unterminated=not ended_with_carriage_return)


def up_to_damage(chunks: Iterable[bytes], diagnostics: Diagnostics) -> Iterator[bytes]:
    """Yield the chunks of a file, and stop with a note if its compression turns out to be damaged."""
    try:
        yield from chunks
    except Damaged as damage:
        diagnostics.note(PartialNote(f"The log was read as far as it goes: {damage}."))


def _cleaned(text: str) -> str:
    """Remove colour codes and invisible characters, and turn unusual spaces into plain ones."""
    has_control_code = "\x1b" in text or "\0" in text or "\x1a" in text
    if text.isascii() and not has_control_code:  # the usual case, and much quicker
        return text
    return _ODD_SPACE.sub(" ", _INVISIBLE.sub("", _LOST_LINE_END.sub("\n", text)))


def is_blank(line: str) -> bool:
    """Return whether a line is empty, or has only the delimiters of a spreadsheet's empty row."""
    return not line.strip(' \t\n,;"')
