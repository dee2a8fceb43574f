"""Find the rows of a log with columns, among its headers, dates and noise."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple, Protocol

from gputop.collectors.logs.cells import CELLS_KEPT, Column, Memo, is_value, looks_cut, value_or_none
from gputop.collectors.logs.lines import Batch, Ledger, is_blank
from gputop.collectors.logs.sweeps import MEASURES
from gputop.collectors.logs.times import Times

MAX_ROW_CHARS = 10_000  # a header of every field that nvidia-smi has takes 6,000
ROWS_COMPARED = 50  # with a last line that may be cut
Cells = list[str]
Split = Callable[[str], Cells]


class Delimited:
    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter

    def __call__(self, line: str) -> Cells:
        if '"' not in line or len(line) > MAX_ROW_CHARS:
            return line.split(self.delimiter)
        return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))


def splitter(delimiter: str) -> Split:
    """A space stands for any run of them."""
    if len(delimiter) > 1:
        return lambda line: line.split(delimiter)
    if delimiter == " ":
        return str.split
    return Delimited(delimiter)


def words_splitter(header: str) -> Split:
    """For columns of single words, which a spreadsheet may have given the delimiter that the header has."""
    delimiter = next((each for each in ";," if each in header), None)
    return (lambda line: line.replace(delimiter, " ").replace('"', " ").split()) if delimiter else str.split


class Layout(NamedTuple):
    split: Split
    headings: Sequence[str]
    columns: dict[str, tuple[int, Column]]  # by field, with the position

    @property
    def probe(self) -> int:
        """A column that tells a reading from a header."""
        return min(at for field, (at, column) in self.columns.items() if field in MEASURES)


def layout_of(split: Split, headings: Sequence[str], columns: Iterable[tuple[int, Column | None]]) -> Layout | None:
    """Of several columns for a field, the first stands. None if there is no measurement among them."""
    found = {column.field: (at, column) for at, column in reversed(list(columns)) if column}
    if "time_s" not in found and "date" in found:
        found["time_s"] = found.pop("date")
    return Layout(split, headings, found) if MEASURES & found.keys() else None


class Table(NamedTuple):
    """Consecutive rows of one layout."""

    layout: Layout
    rows: list[Cells]
    numbers: list[int]  # of their lines
    starts: dict[int, float | None]  # the rows that follow a header or a date, by position, with that date

    def cells(self) -> dict[str, Sequence[str]]:
        columns = list(zip(*self.rows))
        cells: dict[str, Sequence[str]] = {field: columns[at] for field, (at, _) in self.layout.columns.items()}
        if "date" in cells:
            cells["time_s"] = list(map("{} {}".format, cells.pop("date"), cells["time_s"]))
        return cells


def by_host(tables: Iterable[Table]) -> Iterator[tuple[str | None, Table]]:
    """Split each table into one for each host. A header or a date counts for the next row of every host."""
    name: str | None = None
    start_line, start_date_s = 0, None
    started_at: dict[str | None, int] = {}  # by host: the latest `start_line` that it has had a row after
    for table in tables:
        if "host" not in table.layout.columns:
            yield name, table
            continue
        at, column = table.layout.columns["host"]
        names = Memo(partial(value_or_none, column))
        parts: dict[str | None, Table] = {}
        for position, (row, number) in enumerate(zip(table.rows, table.numbers)):
            if position in table.starts:
                start_line, start_date_s = number, table.starts[position]
            name = names[row[at]] or name
            part = parts.get(name) or parts.setdefault(name, Table(table.layout, [], [], {}))
            if started_at.get(name, 0) != start_line:
                started_at[name], part.starts[len(part.rows)] = start_line, start_date_s
            part.rows.append(row)
            part.numbers.append(number)
        yield from parts.items()


class Dialect(Protocol):
    """What differs between the formats."""

    times: Times
    layout: Layout  # the first
    is_given: bool  # by --columns, so it holds whatever the headers say

    def header(self, line: str) -> Layout | None: ...

    def is_furniture(self, line: str) -> bool: ...

    def mended(self, line: str, layout: Layout) -> Cells | None: ...


class Scanner:
    """One pass."""

    def __init__(self, dialect: Dialect, ledger: Ledger) -> None:
        self._dialect, self._ledger = dialect, ledger
        self._table = Table(dialect.layout, [], [], {})
        self._headers = Memo(dialect.header)
        self._is_value = Memo(is_value, CELLS_KEPT)
        self._has_begun = dialect.is_given
        self._header_line: str | None = None
        self._recent: list[Cells] = []

    def tables(self, batches: Iterable[Batch]) -> Iterator[Table]:
        known = self._is_value
        for batch in batches:
            split, width, probe, rows, numbers = self._at_hand(batch)
            if isinstance(split, Delimited) and '"' not in "".join(batch.lines):  # most batches are nothing but rows
                rows += map(str.split, batch.lines, repeat(split.delimiter))
                if set(map(len, rows)) == {width} and all(map(known.__getitem__, map(itemgetter(probe), rows))):
                    numbers += range(batch.first, batch.first + len(rows))
                    yield from self._finished(self._table.layout)
                    continue
                rows.clear()
            for number, line in enumerate(batch.lines, batch.first):
                cells = split(line)
                if len(cells) == width and known[cells[probe]]:
                    rows.append(cells)
                    numbers.append(number)
                elif layout := self._take_odd(number, line, cells, batch.is_open):
                    if layout.headings != self._table.layout.headings or not self._has_begun:
                        yield from self._finished(layout)
                        self._has_begun = True
                        split, width, probe, rows, numbers = self._at_hand(batch)
                    self._table.starts.setdefault(len(rows), None)
            yield from self._finished(self._table.layout)

    def _at_hand(self, batch: Batch) -> tuple[Split, int, int, list[Cells], list[int]]:
        """No line has the width -1, so each gets a closer look."""
        layout, rows, numbers, _ = self._table
        return (
            layout.split,
            len(layout.headings) if self._has_begun and not batch.is_open else -1,
            layout.probe,
            rows,
            numbers,
        )

    def _finished(self, next_layout: Layout) -> Iterator[Table]:
        table, end = self._table, len(self._table.rows)
        self._table = Table(next_layout, [], [], {0: table.starts[end]} if end in table.starts else {})
        if table.rows:
            self._recent = (self._recent + table.rows[-ROWS_COMPARED:])[-ROWS_COMPARED:]
            yield table

    def _take_odd(self, number: int, line: str, cells: Cells, is_open: bool) -> Layout | None:
        """Keeps or skips a line that is not plainly a row. If it is a header, the layout from there on."""
        dialect, (layout, rows, numbers, starts) = self._dialect, self._table
        if line == self._header_line:
            return layout
        if self._header_line and line.endswith(self._header_line):  # a log that was killed, and then appended to
            self._ledger.skip("cut short", number)
            return layout
        if is_blank(line) or dialect.is_furniture(line):
            return None
        if len(line) > MAX_ROW_CHARS:
            self._ledger.skip(f"of over {MAX_ROW_CHARS:,} characters", number)
            return None
        if found := self._headers[line] or self._own_header(cells):
            self._header_line = line
            return layout if dialect.is_given else found
        if "time_s" not in layout.columns and (date_s := dialect.times.read_line(line)) is not None:
            starts[len(rows)] = date_s
        elif not self._has_begun:
            self._ledger.skip("above the header", number)
        elif not (row := self._fitted(line, cells)):
            width = len(layout.headings)
            reason = f"with {'fewer' if len(cells) < width else 'more'} than {width} columns"
            self._ledger.skip("cut short" if is_open and len(cells) < width else reason, number)
        elif is_open and self._recent and looks_cut(row[-1], (each[-1] for each in self._recent)):
            self._ledger.skip("cut short", number)
        else:
            rows.append(row)
            numbers.append(number)
        return None

    def _own_header(self, cells: Cells) -> Layout | None:
        """The one that --columns replaces."""
        layout = self._table.layout
        is_first = self._dialect.is_given and not (self._recent or self._table.rows)
        is_words = is_first and len(cells) >= len(layout.headings) and not any(map(is_value, cells))
        return layout if is_words else None

    def _fitted(self, line: str, cells: Cells) -> Cells | None:
        layout, rows, _, starts = self._table
        width = len(layout.headings)
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if len(cells) == width:
            return cells
        if len(cells) > width and "time_s" not in layout.columns:  # as `ts` or awk puts a date before each line
            date_s = self._dialect.times.read_line(" ".join(cells[:-width]))
            if date_s is not None:
                starts[len(rows)] = date_s
                return cells[-width:]
        if len(cells) > width and self._are_labels(cells[:-width], cells[-width:]):
            self._ledger.say("Some rows begin with more words than the others. Those words are left out.")
            return cells[-width:]
        return self._dialect.mended(line, layout)

    def _are_labels(self, extra: Cells, row: Cells) -> bool:
        """The time must stand where it belongs, so that the other columns do too."""
        at = self._table.layout.columns.get("time_s", (None,))[0]
        has_time = at is not None and ":" in row[at] and self._dialect.times.read(row[at]) is not None
        return has_time and all(cell.strip()[:1].isalpha() for cell in extra)
