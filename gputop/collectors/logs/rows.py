"""Find the rows of a log with columns, among its headers, dates and noise."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple, Protocol

from gputop.collectors.logs.cells import CELLS_KEPT, BoundedCache, Column, is_value, looks_cut, value_or_none
from gputop.collectors.logs.lines import Batch, Diagnostics, is_blank
from gputop.collectors.logs.records import MEASUREMENTS
from gputop.collectors.logs.times import TimeParser

MAX_ROW_CHARS = 10_000  # a header of every field that nvidia-smi has takes 6,000
ROWS_COMPARED = 50  # how many earlier rows a last line is compared with, to see whether it was cut short
Cells = list[str]
Split = Callable[[str], Cells]


class Delimited:
    """Splits lines at one character, and respects CSV quotes."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter

    def __call__(self, line: str) -> Cells:
        if '"' not in line or len(line) > MAX_ROW_CHARS:
            return line.split(self.delimiter)
        return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))


def splitter(delimiter: str) -> Split:
    """Return a function that splits a line at this delimiter. A space stands for any run of whitespace."""
    if len(delimiter) > 1:
        return lambda line: line.split(delimiter)
    if delimiter == " ":
        return str.split
    return Delimited(delimiter)


def words_splitter(header: str) -> Split:
    """Return a function that splits a line at whitespace, and at the comma or semicolon if the header has one."""
    delimiter = next((char for char in ";," if char in header), None)  # a spreadsheet put it there
    if delimiter is None:
        return str.split
    return lambda line: line.replace(delimiter, " ").replace('"', " ").split()


class Layout(NamedTuple):
    """How to split a log's lines into cells, and which field each cell gives."""

    split: Split
    headings: Sequence[str]
    columns: dict[str, tuple[int, Column]]  # by field, with the position

    @property
    def measurement_position(self) -> int:
        """The position of the first measurement. A line with a value there is a row, and not a header."""
        return min(position for field, (position, _) in self.columns.items() if field in MEASUREMENTS)


def layout_of(split: Split, headings: Sequence[str], columns: Iterable[tuple[int, Column | None]]) -> Layout | None:
    """Build a layout from pairs of a position and a column, or return None if none of them is a measurement.

    If several columns give the same field, the first of them is used.
    """
    by_field = {column.field: (position, column) for position, column in reversed(list(columns)) if column}
    if "time_s" not in by_field and "date" in by_field:
        by_field["time_s"] = by_field.pop("date")
    return Layout(split, headings, by_field) if MEASUREMENTS & by_field.keys() else None


class Table(NamedTuple):
    """Consecutive rows of one layout."""

    layout: Layout
    rows: list[Cells]
    numbers: list[int]  # of their lines
    starts: dict[int, float | None]  # the rows that follow a header or a date, by position, with that date

    def cells(self) -> dict[str, Sequence[str]]:
        """Return the cells of each field. A date column and a time column are joined into one."""
        columns = list(zip(*self.rows))
        cells: dict[str, Sequence[str]] = {
            field: columns[position] for field, (position, _) in self.layout.columns.items()
        }
        if "date" in cells:
            cells["time_s"] = list(map("{} {}".format, cells.pop("date"), cells["time_s"]))
        return cells


def by_host(tables: Iterable[Table]) -> Iterator[tuple[str | None, Table]]:
    """Split each table into one for each host, and yield those with the host's name.

    A table's `starts` marks the rows that follow a header or a date line. Such a line applies to the next row of every
    host, not only to the row directly after it, so each host's table gets the mark.
    """
    host: str | None = None
    start_line, start_date_s = 0, None  # of the latest row that followed a header or a date
    applied_start_lines: dict[str | None, int] = {}  # by host
    for table in tables:
        if "host" not in table.layout.columns:
            yield host, table
            continue
        host_position, host_column = table.layout.columns["host"]
        host_names = BoundedCache(partial(value_or_none, host_column))
        host_tables: dict[str | None, Table] = {}
        for position, (row, number) in enumerate(zip(table.rows, table.numbers)):
            if position in table.starts:
                start_line, start_date_s = number, table.starts[position]
            host = host_names[row[host_position]] or host
            host_table = host_tables.get(host) or host_tables.setdefault(host, Table(table.layout, [], [], {}))
            if applied_start_lines.get(host, 0) != start_line:
                applied_start_lines[host] = start_line
                host_table.starts[len(host_table.rows)] = start_date_s
            host_table.rows.append(row)
            host_table.numbers.append(number)
        yield from host_tables.items()


class RowFormat(Protocol):
    """What `RowScanner` needs from a log's format. `TabularFormat` describes each member."""

    times: TimeParser
    layout: Layout  # from the log's first header
    has_given_columns: bool  # the user named them with --columns, which overrides the log's headers

    def header(self, line: str) -> Layout | None: ...

    def is_decoration(self, line: str) -> bool: ...

    def split_again(self, line: str, layout: Layout) -> Cells | None: ...


class RowScanner:
    """Picks the rows out of a log's lines during one pass, and follows any change of header."""

    def __init__(self, log_format: RowFormat, diagnostics: Diagnostics) -> None:
        self._format, self._diagnostics = log_format, diagnostics
        self._table = Table(log_format.layout, rows=[], numbers=[], starts={})  # rows not yet yielded
        # A log repeats its headers and cells, so the results of parsing them are cached.
        self._headers = BoundedCache(log_format.header)
        self._is_value = BoundedCache(is_value, CELLS_KEPT)
        self._is_past_header = log_format.has_given_columns  # with --columns, the file needs no header
        self._header_line: str | None = None
        self._recent_rows: list[Cells] = []  # to tell whether the file's last row was cut short

    def tables(self, batches: Iterable[Batch]) -> Iterator[Table]:
        """Yield the rows of each batch as a table, or as several if the header changes within the batch."""
        for batch in batches:
            if not self._add_all_if_plain(batch):
                yield from self._add_line_by_line(batch)
            yield from self._flush(self._table.layout)

    def _add_all_if_plain(self, batch: Batch) -> bool:
        """If every line is a well-formed row with no quotes, add them all at once, and return True.

        Most batches are like that, and this is several times as fast as going line by line.
        """
        layout, rows, numbers, _ = self._table
        if not self._is_past_header or batch.is_unterminated:
            return False
        if not isinstance(layout.split, Delimited) or '"' in "".join(batch.lines):
            return False
        new_rows = list(map(str.split, batch.lines, repeat(layout.split.delimiter)))
        if set(map(len, new_rows)) != {len(layout.headings)}:
            return False
        measurements = map(itemgetter(layout.measurement_position), new_rows)
        if not all(map(self._is_value.__getitem__, measurements)):
            return False
        rows += new_rows
        numbers += range(batch.first, batch.first + len(new_rows))
        return True

    def _add_line_by_line(self, batch: Batch) -> Iterator[Table]:
        """Add the batch's rows. When a different header comes, yield the rows above it and change the layout."""
        layout, rows, numbers, _ = self._table
        measurement_position = layout.measurement_position
        for number, line in enumerate(batch.lines, batch.first):
            cells = layout.split(line)
            is_well_formed = len(cells) == len(layout.headings) and self._is_value[cells[measurement_position]]
            if is_well_formed and self._is_past_header and not batch.is_unterminated:
                rows.append(cells)
                numbers.append(number)
            elif header := self._take_unusual_line(number, line, cells, batch.is_unterminated):
                if header.headings != layout.headings or not self._is_past_header:
                    yield from self._flush(header)
                    self._is_past_header = True
                    layout, rows, numbers, _ = self._table
                    measurement_position = layout.measurement_position
                self._table.starts.setdefault(len(rows), None)  # mark the next row as following a header

    def _flush(self, next_layout: Layout) -> Iterator[Table]:
        """Yield the rows collected so far, if there are any, and begin a new table."""
        table, row_count = self._table, len(self._table.rows)
        self._table = Table(next_layout, [], [], {})
        if row_count in table.starts:  # a header or a date came after the last row, so it belongs to the next
            self._table.starts[0] = table.starts[row_count]
        if table.rows:
            self._recent_rows = (self._recent_rows + table.rows[-ROWS_COMPARED:])[-ROWS_COMPARED:]
            yield table

    def _take_unusual_line(self, number: int, line: str, cells: Cells, is_unterminated: bool) -> Layout | None:
        """Handle a line that may not be a plain row: a header, a date, a row to repair, or noise to skip.

        If it is a header, return the layout for the rows below it. Otherwise return None.
        """
        log_format, (layout, rows, _, starts) = self._format, self._table
        if self._header_line and line.endswith(self._header_line):
            if line != self._header_line:  # the logger was killed in the middle of a row, and started again
                self._diagnostics.skip("cut short", number)
            return layout
        if is_blank(line) or log_format.is_decoration(line):
            return None
        if len(line) > MAX_ROW_CHARS:
            self._diagnostics.skip(f"of over {MAX_ROW_CHARS:,} characters", number)
            return None
        header: Layout | None = self._headers[line]
        if header or self._is_replaced_header(cells):
            self._header_line = line
            return layout if log_format.has_given_columns else header
        if "time_s" not in layout.columns and (date_s := log_format.times.read_line(line)) is not None:
            starts[len(rows)] = date_s  # the date belongs to the next row
        elif self._is_past_header:
            self._add_if_repairable(number, line, cells, is_unterminated)
        else:
            self._diagnostics.skip("above the header", number)
        return None

    def _is_replaced_header(self, cells: Cells) -> bool:
        """Return whether these are the file's own headings, above the first row, which --columns replaces."""
        if not self._format.has_given_columns or self._recent_rows or self._table.rows:
            return False
        return len(cells) >= len(self._table.layout.headings) and not any(map(is_value, cells))

    def _add_if_repairable(self, number: int, line: str, cells: Cells, is_unterminated: bool) -> None:
        """Add a line as a row if it can be given the right number of cells and is not cut short. Otherwise skip it."""
        row = self._repaired(line, cells)
        width = len(self._table.layout.headings)
        if row:
            earlier_last_cells = [earlier[-1] for earlier in self._recent_rows]
            if is_unterminated and earlier_last_cells and looks_cut(row[-1], earlier_last_cells):
                self._diagnostics.skip("cut short", number)
            else:
                self._table.rows.append(row)
                self._table.numbers.append(number)
        elif len(cells) >= width:
            self._diagnostics.skip(f"with more than {width} columns", number)
        else:
            self._diagnostics.skip("cut short" if is_unterminated else f"with fewer than {width} columns", number)

    def _repaired(self, line: str, cells: Cells) -> Cells | None:
        """Return a line's cells, repaired so that there are as many as headings, or None if they cannot be.

        Empty cells at the end are dropped, and so is a date or a label in front. Failing that, the format may split the
        line in another way.
        """
        layout, rows, _, starts = self._table
        width = len(layout.headings)
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if len(cells) == width:
            return cells
        prefix, row = cells[:-width], cells[-width:]
        if prefix and "time_s" not in layout.columns:  # `ts` or awk may put a date before each line
            date_s = self._format.times.read_line(" ".join(prefix))
            if date_s is not None:
                starts[len(rows)] = date_s
                return row
        if prefix and all(cell.strip()[:1].isalpha() for cell in prefix) and self._has_time_in_place(row):
            self._diagnostics.note("Some rows begin with more words than the others. Those words are left out.")
            return row
        return self._format.split_again(line, layout)

    def _has_time_in_place(self, row: Cells) -> bool:
        """Return whether the row's time column holds a time, which shows that its other cells are aligned too."""
        if "time_s" not in self._table.layout.columns:
            return False
        position, _ = self._table.layout.columns["time_s"]
        return ":" in row[position] and self._format.times.read(row[position]) is not None
