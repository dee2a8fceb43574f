"""The one table: columns, which of them fit the terminal, their headings, their rows, and sorting.

A table is a list of `Column`s and a list of rows of any type. To draw one, pass the columns through `fit_columns`,
then call `heading_line` once and `row_line` for each row. `text_table` does all of that for rows of plain strings.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from gputop.render.lines import Line, MouseTarget, cell_count, fit_to_width, width_of

RowT = TypeVar("RowT")


@dataclass(frozen=True)
class Column(Generic[RowT]):
    """One column of a table whose rows are of type `RowT`."""

    name: str  # unique in its table: what a sort order or a choice of columns refers to
    cell: Callable[[RowT], Line]  # returns a row's content, without padding
    width: int = 0
    priority: int = 0  # a narrow terminal drops the highest first, and never 0
    heading: str | None = None  # if it differs from the name
    align_left: bool = False
    gap: int = 2  # blank cells before the column
    runs_to_edge: bool = False  # for a last column whose text may be longer than `width`
    sort_value: Callable[[RowT], Any] | None = None  # returns None where a row's value is unknown
    largest_first: bool = True

    @property
    def title(self) -> str:
        return self.name if self.heading is None else self.heading


def sized_to_content(column: Column[RowT], rows: Iterable[RowT]) -> Column[RowT]:
    """Return the column, made as wide as its title and its widest cell."""
    widest_cell = max((width_of(column.cell(row)) for row in rows), default=0)
    return replace(column, width=max(widest_cell, cell_count(column.title)))


def table_width(columns: Iterable[Column[RowT]]) -> int:
    """Return the terminal cells that the columns take, with the gaps before them."""
    return sum(column.gap + column.width for column in columns)


def fit_columns(columns: Iterable[Column[RowT]], width: int, drop_from_priority: int = 1) -> list[Column[RowT]]:
    """Drop columns, the highest priority number first, until the rest fit in `width`.

    A column whose priority is below `drop_from_priority` is always kept, so the result may still be too wide.
    """
    kept = list(columns)
    while kept and table_width(kept) > width:
        least_important = max(kept, key=lambda column: column.priority)
        if least_important.priority < drop_from_priority:
            break
        kept = [column for column in kept if column is not least_important]
    return kept


def _aligned(column: Column[RowT], content: Line) -> Line:
    """Return a cell with its gap and padding. Left-aligned text is cut to fit, but a number never is."""
    if column.align_left:
        return [(" " * column.gap, ""), *(content if column.runs_to_edge else fit_to_width(content, column.width))]
    padding = max(column.width - width_of(content), 0)
    return [(" " * (column.gap + padding), ""), *content]


def row_line(columns: Sequence[Column[RowT]], row: RowT, style: str = "") -> Line:
    """Return one row of the table. A `style`, if given, replaces the styles of the cells."""
    line: Line = []
    for column in columns:
        line += _aligned(column, column.cell(row))
    return [(text, style) for text, _ in line] if style else line


def heading_line(columns: Sequence[Column[RowT]], sorted_by: str | None = None, reverse: bool = False) -> Line:
    """Return the columns' titles. The one named `sorted_by` is bold, and followed by an arrow for the direction."""
    line: Line = []
    end_x = 0
    for column in columns:
        end_x += column.gap + column.width
        title = column.title
        start_x = end_x - (column.width if column.align_left else cell_count(title))
        line.append((" " * (start_x - width_of(line)), ""))
        if column.name == sorted_by:  # after a right-aligned title, the arrow stands in the next column's gap
            line.append((title + ("▽" if column.largest_first != reverse else "△"), "bold"))
        else:
            line.append((title, "dim"))
    return [*line, (" " * (end_x - width_of(line)), "")]


def sort_targets(columns: Sequence[Column[RowT]], left_margin: int = 0) -> list[MouseTarget]:
    """Return a mouse target over the heading of each column that can be sorted by."""
    targets = []
    x = left_margin
    for column in columns:
        x += column.gap
        if column.sort_value:
            width_with_arrow = column.width + 1
            targets.append(MouseTarget(x, 0, width_with_arrow, 1, "sort_by", column.name))
        x += column.width
    return targets


def sort_rows(rows: Iterable[RowT], column: Column[RowT], reverse: bool = False) -> list[RowT]:
    """Return the rows in the column's order, or its opposite. Rows whose value is unknown come last either way."""
    if column.sort_value is None:
        return list(rows)
    known, unknown = [], []
    for row in rows:
        value = column.sort_value(row)
        if value is None:
            unknown.append(row)
        else:
            known.append((value, row))
    known.sort(key=lambda value_and_row: value_and_row[0], reverse=column.largest_first != reverse)
    return [row for _, row in known] + unknown


def _text_column(position: int, heading: str, align_left: bool, priority: int) -> Column[Sequence[str]]:
    """Return the column that shows the string at `position` of each row."""
    return Column(
        str(position),
        lambda row: [(row[position], "")],
        priority=priority,
        heading=heading,
        align_left=align_left,
        gap=2 if position else 0,
    )


def text_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[str]],
    left: int = 1,
    width: int | None = None,
    priorities: Mapping[int, int] | None = None,
) -> list[Line]:
    """Return a heading line and a line for each row of strings, with each column as wide as its content.

    The first `left` columns are aligned left, and the others right. If the table is wider than `width`, the columns
    whose positions are in `priorities` are dropped, the highest number first.
    """
    priorities = priorities or {}
    columns = [
        sized_to_content(_text_column(position, heading, position < left, priorities.get(position, 0)), rows)
        for position, heading in enumerate(headings)
    ]
    if width is not None:
        columns = fit_columns(columns, width)

    def as_one_span(line: Line, style: str) -> Line:
        return [("".join(text for text, _ in line), style)]

    return [as_one_span(heading_line(columns), "dim"), *(as_one_span(row_line(columns, row), "") for row in rows)]
