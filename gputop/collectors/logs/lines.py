"""A log as batches of clean lines, and the account of those that were not read."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import webencodings

from gputop.errors import GputopError
from gputop.privacy.redact import mask_text
from gputop.recording.recording import PartialNote
from gputop.recording.source import Damaged, Source
from gputop.units import count

MAX_RECORD_CHARS = 2 * 2**20  # of a line, or of one XML or JSON document: 16 GPUs take up to 1.6 MB of XML
MAX_PARTS = 50_000  # lines and brackets of a document: a GPU takes up to 2,500
MAX_DEPTH = 32  # of an XML or JSON document; real ones have 7 levels
MAX_BARREN_LINES = 50_000  # skipped in a row
MAX_REASONS = 12
# Colours, the zeros that a crash leaves, and the marks at the start and end of files that were joined.
_INVISIBLE = re.compile("\x1b\\[[0-9;?]{0,20}[A-Za-z]|[\0\x1a\u200b\ufeff]+")
_ODD_SPACE = re.compile("[\xa0\u2009\u202f\ufffd]")
HOST_LABEL = re.compile(r" *([\w.-]+)(?::| +\|) +")  # as pdsh, srun --label and docker compose begin each line


class Batch(NamedTuple):
    first: int  # the number of its first line
    lines: list[str]
    is_open: bool = False  # the last line of the file, with no line end: it may be cut short


def too_large(name: str, number: int, what: str) -> GputopError:
    return GputopError("too-large", f"{name} is not a log that gputop can read: at line {number:,} it has {what}.")


class Ledger:
    """What one pass over a log has to tell the user."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._skipped: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._said: dict[str, str] = {}
        self.barren_lines = 0

    def skip(self, reason: str, number: int, lines: int = 1, example: str | None = None) -> None:
        """`example` is a cell and never a whole line: notes go on pages, and a job's script may echo its secrets."""
        if reason not in self._skipped:
            reason = reason if len(self._skipped) < MAX_REASONS else "for other reasons"
            shown = "" if example is None else f", {mask_text(example)[:40]!r}"
            self._firsts.setdefault(reason, f"line {number:,}{shown}")
        self._skipped[reason] += lines
        self.barren_lines += lines
        if self.barren_lines > MAX_BARREN_LINES:
            raise too_large(self.name, number, f"had {MAX_BARREN_LINES:,} lines in a row with no reading")

    def say(self, note: str, topic: str | None = None) -> None:
        """The first note on a topic stands."""
        self._said.setdefault(topic or note, note)

    def restate(self, note: str, topic: str) -> None:
        self._said[topic] = note

    @property
    def skipped_lines(self) -> int:
        return self._skipped.total()

    @property
    def notes(self) -> list[str]:
        skips = (f"Skipped {count(n, 'line')} {why} (first: {self._firsts[why]})." for why, n in self._skipped.items())
        return [*skips, *self._said.values()]


def batches(source: Source, ledger: Ledger, start: int = 0, wait: bool = True) -> Iterator[Batch]:
    texts, _ = webencodings.iter_decode(_up_to_damage(source.chunks(start, wait), ledger), "utf-8")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, rest = 1, ""
    for piece in map(newlines.decode, texts):
        text, line_end, rest = (rest + piece).rpartition("\n")
        if len(rest) > MAX_RECORD_CHARS or text.find("\n", 0, MAX_RECORD_CHARS + 1) < 0 < len(text) - MAX_RECORD_CHARS:
            raise too_large(source.name, number, f"a line of over {MAX_RECORD_CHARS >> 20} MiB")
        if line_end:
            text = _cleaned(text)
            if not is_blank(text):  # a spreadsheet may pad a file to a million rows
                yield Batch(number, text.split("\n"))
            number += text.count("\n") + 1
    if rest := _cleaned(rest):
        yield Batch(number, [rest], is_open=not newlines.decode("", final=True))


def _up_to_damage(chunks: Iterable[bytes], ledger: Ledger) -> Iterator[bytes]:
    try:
        yield from chunks
    except Damaged as damage:
        ledger.say(PartialNote(f"The log was read as far as it goes: {damage}."))


def _cleaned(text: str) -> str:
    if text.isascii() and "\x1b" not in text and "\0" not in text and "\x1a" not in text:
        return text
    return _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text))


def is_blank(line: str) -> bool:
    """As a spreadsheet saves an empty row, too."""
    return not line.strip(' \t\n,;"')
