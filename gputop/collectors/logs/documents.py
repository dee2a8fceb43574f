"""The base of the formats that are a series of XML or JSON documents, each with one sample of all the GPUs."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gputop.collectors.logs.lines import MAX_DEPTH, MAX_PARTS, MAX_RECORD_CHARS, Batch, Diagnostics, is_blank, too_large
from gputop.collectors.logs.records import BuildersByHost, LogFormat, RawSample

# Up to the next bracket that is not in a string.
_TOKEN = re.compile(r'(?:[^"\[\]{}]+|"[^"\\]*(?:\\.[^"\\]*)*"?){0,100}([\[\]{}])?')
_BRACKET = re.compile(r"[\[\]{}]")


class Document(NamedTuple):
    """The text of one XML or JSON document in a log."""

    number: int  # of its first line
    line_count: int
    text: str
    date_s: float | None  # from a line that `date` printed before it


class DocumentCollector:
    """Collects the text of each document, while a format tells it where documents begin and end."""

    def __init__(self, log: "DocumentFormat", diagnostics: Diagnostics) -> None:
        self._log, self._diagnostics = log, diagnostics
        self._pieces: list[str] = []
        self._chars = self._parts = 0
        self._date_s: float | None = None
        self.number = 0  # of the line that is being read
        self.first_line: int | None = None  # of the open document, or None between documents
        self.depth = 0  # of the brackets that are open, in JSON

    @property
    def is_indented(self) -> bool:
        """Whether the open document is pretty-printed, judging by the three lines after its first."""
        return any(piece.startswith((" ", "\t")) for piece in self._pieces[1:4])

    def begin(self) -> None:
        """Open a document at the current line. One that is still open is dropped as cut short."""
        self.abandon()
        self.first_line = self.number

    def abandon(self) -> None:
        """Drop the open document, if there is one, and count its lines as skipped."""
        if self.first_line is not None:
            self._diagnostics.skip("of documents that are cut short", self.first_line, len(self._pieces))
        self._reset()

    def add(self, text: str) -> None:
        """Add text to the open document. Between documents, remember it if it is a date, and otherwise skip it."""
        if self.first_line is not None:
            self._pieces.append(text)
            self.count_part(len(text) + 1)
        elif (date_s := self._log.times.read_line(text)) is not None:
            self._date_s = date_s
        elif not is_blank(text) and not self._log.is_decoration(text):
            self._diagnostics.skip("outside the documents", self.number)

    def count_part(self, chars: int = 0) -> None:
        """Count one more line or bracket of the open document, and refuse a document that has grown too large."""
        self._chars, self._parts = self._chars + chars, self._parts + 1
        if self._chars > MAX_RECORD_CHARS or self._parts > MAX_PARTS:
            size = f"{MAX_RECORD_CHARS >> 20} MiB or {MAX_PARTS:,} lines and brackets"
            raise too_large(self._diagnostics.name, self.first_line or 0, f"a document of over {size}")

    def end(self) -> Document:
        """Close the open document, and return it."""
        document = Document(self.first_line or 0, len(self._pieces), "\n".join(self._pieces), self._date_s)
        self._date_s = None
        self._reset()
        return document

    def _reset(self) -> None:
        """Go back to the state between documents."""
        self.first_line = None
        self._pieces = []
        self._chars = self._parts = self.depth = 0


class DocumentFormat(LogFormat):
    """A format whose log is one document after another."""

    @abstractmethod
    def split_line(self, line: str, collector: DocumentCollector) -> Iterator[Document]:
        """Feed one line to the collector, and yield each document that ends in that line."""

    @abstractmethod
    def is_decoration(self, text: str) -> bool:
        """Return whether text between documents is a normal part of the format, and so is not reported as skipped."""

    def too_deep(self, number: int) -> Exception:
        """Return the error for a document that is nested too deeply at this line."""
        return too_large(self.source.name, number, f"a document nested over {MAX_DEPTH} deep")

    def documents(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[Document]:
        """Yield the log's whole documents."""
        collector = DocumentCollector(self, diagnostics)
        for batch in batches:
            for collector.number, line in enumerate(batch.lines, batch.first):
                yield from self.split_line(line, collector)
        collector.abandon()

    def parse_each(
        self, batches: Iterable[Batch], diagnostics: Diagnostics, parse: Callable[[Document, BuildersByHost], RawSample]
    ) -> Iterator[RawSample]:
        """Yield the sample that `parse` makes of each document. Skip those for which it raises ValueError."""
        builders = BuildersByHost(self, diagnostics)
        for document in self.documents(batches, diagnostics):
            try:
                raw_sample = parse(document, builders)
            except ValueError:
                diagnostics.skip("of documents that are damaged or list no GPU", document.number, document.line_count)
            else:
                yield raw_sample


class JsonFormat(DocumentFormat):
    """A format whose log is JSON objects: one a line, indented, or in an array."""

    @abstractmethod
    def begins_document(self, line: str) -> bool:
        """Return whether the line is certainly the start of a new object, even though another is still open."""

    def split_line(self, line: str, collector: DocumentCollector) -> Iterator[Document]:
        """Pass a line to the collector, and yield a JSON document whenever its outermost bracket closes."""
        if collector.depth and (self.begins_document(line) or (line == "{" and collector.is_indented)):
            collector.abandon()  # a new document begins, so the open one was cut short
        position = 0  # in the line, up to which the collector has the text
        tokens = _TOKEN.finditer(line) if _BRACKET.search(line) else ()
        for token in tokens:
            bracket = token[1]
            if bracket == "{" and not collector.depth:
                collector.add(line[position : token.start(1)])
                collector.begin()
                position = token.start(1)
            if not bracket or collector.first_line is None:
                continue
            collector.count_part()
            collector.depth += 1 if bracket in "[{" else -1
            if collector.depth > MAX_DEPTH:
                raise self.too_deep(collector.number)
            if not collector.depth:
                collector.add(line[position : token.end()])
                position = token.end()
                yield collector.end()
        collector.add(line[position:])

    def is_decoration(self, text: str) -> bool:
        """Return whether the text is only the brackets and commas of an array that holds the documents."""
        return not text.strip("[], \t")
