"""Logs that are one document after another, each of them a whole sweep."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputop.collectors.logs.lines import MAX_DEPTH, MAX_PARTS, MAX_RECORD_CHARS, Batch, Ledger, is_blank, too_large
from gputop.collectors.logs.sweeps import Builders, Format, Sweep


class Document(NamedTuple):
    number: int  # of its first line
    lines: int
    text: str
    date_s: float | None  # that the shell printed before it


class Cutter:
    """Gathers one pass's documents, as a format finds their beginnings and ends."""

    def __init__(self, log: "Documents", ledger: Ledger) -> None:
        self._log, self._ledger = log, ledger
        self._pieces: list[str] = []
        self._chars = self._parts = 0
        self._date_s: float | None = None
        self.number = 0  # of the line at hand
        self.begun_at: int | None = None
        self.depth = 0

    @property
    def is_indented(self) -> bool:
        return any(piece.startswith((" ", "\t")) for piece in self._pieces[1:4])

    def begin(self) -> None:
        self.abandon()
        self.begun_at = self.number

    def abandon(self) -> None:
        if self.begun_at is not None:
            self._ledger.skip("of documents that are cut short", self.begun_at, len(self._pieces))
        self.begun_at, self._pieces, self._chars, self._parts, self.depth = None, [], 0, 0, 0

    def add(self, text: str) -> None:
        """Inside a document or between two."""
        if self.begun_at is not None:
            self._pieces.append(text)
            self.grow(len(text) + 1)
        elif (date_s := self._log.times.read_line(text)) is not None:
            self._date_s = date_s
        elif not is_blank(text) and not self._log.is_furniture(text):
            self._ledger.skip("outside the documents", self.number)

    def grow(self, chars: int = 0) -> None:
        self._chars, self._parts = self._chars + chars, self._parts + 1
        if self._chars > MAX_RECORD_CHARS or self._parts > MAX_PARTS:
            size = f"{MAX_RECORD_CHARS >> 20} MiB or {MAX_PARTS:,} lines and brackets"
            raise too_large(self._ledger.name, self.begun_at or 0, f"a document of over {size}")

    def end(self) -> Document:
        document = Document(self.begun_at or 0, len(self._pieces), "\n".join(self._pieces), self._date_s)
        self.begun_at = self._date_s = None
        self.abandon()
        return document


class Documents(Format):
    @abstractmethod
    def cut(self, line: str, cutter: Cutter) -> Iterator[Document]:
        """The documents that end in this line."""

    @abstractmethod
    def is_furniture(self, text: str) -> bool:
        """What the format has between its documents."""

    @abstractmethod
    def sweep(self, document: Document, builders: Builders) -> Sweep:
        """Raise ValueError if the document is damaged."""

    def too_deep(self, number: int) -> Exception:
        return too_large(self.source.name, number, f"a document nested over {MAX_DEPTH} deep")

    def sweeps(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        builders, cutter = Builders(self, ledger), Cutter(self, ledger)
        for batch in batches:
            for cutter.number, line in enumerate(batch.lines, batch.first):
                for document in self.cut(line, cutter):
                    try:
                        sweep = self.sweep(document, builders)
                    except ValueError:
                        ledger.skip("of documents that are damaged or list no GPU", document.number, document.lines)
                    else:
                        yield sweep
        cutter.abandon()
