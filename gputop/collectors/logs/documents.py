"""The base of the formats that are a series of XML or JSON documents, each with one sample of all the GPUs."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputop.collectors.logs.lines import MAX_DEPTH, MAX_PARTS, MAX_RECORD_CHARS, Batch, Diagnostics, is_blank, too_large
from gputop.collectors.logs.records import BuildersByHost, LogFormat, RawSample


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

    @abstractmethod
    def raw_sample(self, document: Document, builders: BuildersByHost) -> RawSample:
        """Parse a document into a raw sample. Raise ValueError if the document is damaged."""

    def too_deep(self, number: int) -> Exception:
        """Return the error for a document that is nested too deeply at this line."""
        return too_large(self.source.name, number, f"a document nested over {MAX_DEPTH} deep")

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample, still with the log's own timestamp, for each XML or JSON document. Skip damaged ones."""
        builders, collector = BuildersByHost(self, diagnostics), DocumentCollector(self, diagnostics)
        for batch in batches:
            for collector.number, line in enumerate(batch.lines, batch.first):
                for document in self.split_line(line, collector):
                    try:
                        raw_sample = self.raw_sample(document, builders)
                    except ValueError:
                        diagnostics.skip(
                            "of documents that are damaged or list no GPU", document.number, document.line_count
                        )
                    else:
                        yield raw_sample
        collector.abandon()
