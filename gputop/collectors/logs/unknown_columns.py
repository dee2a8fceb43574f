"""The error for a table of numbers whose columns gputop does not know. It shows the first row, and guesses nothing."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputop.collectors.logs.cells import number_and_unit
from gputop.collectors.logs.rows import MAX_ROW_CHARS, Cells, splitter
from gputop.errors import GputopError
from gputop.privacy.redact import mask_text, printable

LINES_TRIED = 2000
MAX_COLUMNS = 400  # nvidia-smi has about 200 fields
COLUMNS_SHOWN, CELL_CHARS_SHOWN = 40, 40
MAX_UNIT_CHARS = 5  # a number before a longer text is the start of a sentence
_LABELLED_NUMBER = re.compile(r'[A-Za-z]"? ?[:=] *\d')  # as in `util: 70%` or in JSON
_DECIMAL_COMMA = re.compile(r"\d{1,3},\d\d(?: W)?")
_HOW_TO_NAME = (
    "Name them all in order with --columns NAME,NAME,... and skip one with _. The usual names are timestamp, index, "
    "name, utilization.gpu, memory.used, memory.total and power.draw. Memory is in MiB, unless you write a unit as in "
    "'memory.used[GiB]'."
)


class FirstRow(NamedTuple):
    """The first row of numbers in a table, and the headings above it if there are any."""

    cells: Cells
    headings: Cells | None

    @property
    def listing(self) -> str:
        """The cells with the numbers and headings of their columns, as in `[1] load = 90, [2] watts = 231.5`."""
        shown = [_shown(cell) for cell in self.cells[:COLUMNS_SHOWN]]
        if self.headings:
            shown = [f"{_shown(heading)} = {cell}" for heading, cell in zip(self.headings, shown)]
        listing = ", ".join(f"[{number}] {text}" for number, text in enumerate(shown, 1))
        return listing + (", …" if len(self.cells) > COLUMNS_SHOWN else "")


def _shown(cell: str) -> str:
    return printable(mask_text(cell.strip()))[:CELL_CHARS_SHOWN]


def needs_columns_error(file_name: str, row: FirstRow) -> GputopError:
    """Return the error that asks the user to name a table's columns."""
    problem = "has column names that are not nvidia-smi's" if row.headings else "has no header"
    return GputopError("needs-columns", f"{file_name} {problem}. Its first row is {row.listing}. {_HOW_TO_NAME}")


def first_row_of_numbers(lines: Sequence[str]) -> FirstRow | None:
    """Return the first row of the table in these lines, or None if they are not a table of numbers."""
    lines = [line.rstrip(",;\t") for line in lines[:LINES_TRIED] if line.strip() and len(line) <= MAX_ROW_CHARS]
    rows = _split_into_rows(lines)
    position = next((position for position, row in enumerate(rows) if _count_numbers(row)), None)
    if position is None or any(map(_LABELLED_NUMBER.search, rows[position])):
        return None
    return FirstRow(rows[position], rows[position - 1] if position else None)


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(len(unit) <= MAX_UNIT_CHARS for _, unit in filter(None, map(number_and_unit, cells)))


def _split_into_rows(lines: Sequence[str]) -> list[Cells]:
    """Split the lines with the delimiter that gives the most rows of one width, and return those rows.

    A comma may be a decimal mark, so it is tried late, and a later delimiter must give 1.5 times as many rows to win. A
    delimiter must split at least a quarter of the lines. If none does, lines of single numbers are one column.
    """
    best: list[Cells] = []
    best_count = 0
    for delimiter in ";\t, ":
        rows = _candidate_rows(lines, delimiter)
        rows_by_width = Counter(len(row) for row in rows if _count_numbers(row))
        data_row_count = rows_by_width.total()
        if data_row_count > 1.5 * best_count and data_row_count >= len(lines) / 4:
            common_widths = [width for width, n in rows_by_width.items() if n >= max(rows_by_width.values()) / 4]
            best = [row for row in rows if len(row) == min(common_widths)]
            best_count = data_row_count
    is_single_column = not best and _count_numbers(lines) > len(lines) / 2
    return [[line] for line in lines] if is_single_column else best


def _candidate_rows(lines: Sequence[str], delimiter: str) -> list[Cells]:
    """Return the lines that this delimiter splits into a plausible number of cells."""
    split = _split_at_commas if delimiter == "," else splitter(delimiter)
    rows = [row for row in map(split, lines) if 1 < len(row) <= MAX_COLUMNS]
    if delimiter == " ":  # spaces split any sentence, so most of the cells must be numbers
        return [row for row in rows if _count_numbers(row) > len(row) / 2]
    return rows


def _split_at_commas(line: str) -> Cells:
    """Split a line at its commas, except for the decimal commas that nvidia-smi writes in some locales."""
    first, *others = line.split(", ")
    has_only_decimal_commas = "," not in first and all(_DECIMAL_COMMA.fullmatch(cell) for cell in others if "," in cell)
    return [first, *others] if has_only_decimal_commas and '"' not in line else splitter(",")(line)
