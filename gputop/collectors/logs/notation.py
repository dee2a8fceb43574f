"""Work out how a log writes its numbers, and read its cells that way. A spreadsheet changes separators and scales."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from gputop.collectors.logs.cells import (
    CELLS_KEPT,
    FRACTION,
    LOST,
    MEMORY,
    MHZ,
    BoundedCache,
    Column,
    decimal_mark,
    grouping_mark,
    is_unknown,
    number_and_unit,
)
from gputop.collectors.logs.lines import Diagnostics
from gputop.collectors.logs.records import MAX_GPUS
from gputop.units import GIB

BAD_CELL = object()  # stands for a cell that cannot belong in its column


def _decimal_marks(quantities: Iterable[tuple[str, str]]) -> set[str]:
    """Return the marks that certainly separate decimals in these pairs of digits and a unit."""
    return {mark for digits, _ in quantities if (mark := decimal_mark(digits))}


def _has_whole_numbers(column: Column, unit: str) -> bool:
    """Return whether nvidia-smi writes no decimals in this column, as for MHz and for memory in units below a GiB."""
    units = column.units or {}
    is_clock = units.keys() >= MHZ.keys()
    is_memory = units.keys() >= MEMORY.keys()
    return is_clock or (is_memory and units.get(unit, 0) < GIB)


class NumberNotation:
    """A log's thousands separators, and whether its percentages are written as fractions."""

    def __init__(self, cells: Mapping[str, Sequence[str]], columns: Mapping[str, Column]) -> None:
        """Find each numeric field's thousands separator from `cells`, which has the first cells of each field."""
        self.thousands: dict[str, str] = {}  # the separator, by field
        self.fractions: Sequence[str] = ()  # the fields in which 0.45 means 45%
        self.notes: list[str] = []
        quantities = {
            field: list(filter(None, map(number_and_unit, dict.fromkeys(cells[field]))))
            for field, column in columns.items()
            if column.units
        }
        decimal_marks = _decimal_marks(chain.from_iterable(quantities.values()))
        for field, field_quantities in quantities.items():
            self._find_separator(columns[field], field_quantities, decimal_marks)
        if len(decimal_marks) == 1:  # this also settles the columns whose first cells are all below a thousand
            separator = "," if "." in decimal_marks else "."
            self.thousands = dict.fromkeys(quantities, separator) | self.thousands

    def _find_separator(
        self, column: Column, quantities: Sequence[tuple[str, str]], log_decimal_marks: set[str]
    ) -> None:
        """If the column has a number such as 1,234, decide whether its mark separates thousands, and record that.

        It does not if the column uses that mark for decimals. It does if the log uses only the other mark for decimals,
        or if nvidia-smi writes only whole numbers in this column. `quantities` are the column's digits and units.
        """
        digits, unit = next(((digits, unit) for digits, unit in quantities if grouping_mark(digits)), ("", ""))
        mark = grouping_mark(digits)
        if mark is None or mark in _decimal_marks(quantities):
            return
        if log_decimal_marks and mark not in log_decimal_marks:
            self.thousands[column.field] = mark
        elif _has_whole_numbers(column, unit):
            self.thousands[column.field] = mark
            self.notes = [f"Numbers such as {digits} are read as {digits.replace(mark, '')}, with no decimals."]

    def detect_fractions(self, fields: Sequence[str], cells: Iterable[Iterable[str]]) -> None:
        """Treat these percentage fields as fractions if none of their cells is above 1 and some are between 0 and 1.

        `cells` covers the whole file, but is read lazily: nearly every log has a value above 1 in its first rows.
        """
        has_fraction = False
        for digits, unit in filter(None, map(number_and_unit, chain.from_iterable(cells))):
            try:
                value = float(digits.replace(",", "."))
            except ValueError:
                continue
            if unit or value > 1:
                return
            has_fraction |= 0 < value < 1
        if has_fraction:
            self.fractions = fields
            self.notes.append("No percentage in the log is above 1, so they are read as fractions: 0.45 is 45%.")


class CellReaders:
    """Reads columns of cells during one pass over a log, with a cache for each field."""

    def __init__(self, numbers: NumberNotation, diagnostics: Diagnostics) -> None:
        self._numbers, self._diagnostics = numbers, diagnostics
        self._caches: dict[str, tuple[Column, BoundedCache[str]]] = {}
        self.failed: set[str] = set()  # the fields that have had a bad cell
        self.saw_lost_gpu = False

    def read(self, column: Column, heading: str, cells: Iterable[str]) -> list[Any]:
        """Return the value of each cell: None if it is unknown, and BAD_CELL if it cannot belong in the column."""
        cached_column, cache = self._caches.get(column.field, (None, None))
        if cache is None or cached_column != column:  # a new header may have changed the column's unit
            scaled = Column(column.field, FRACTION) if column.field in self._numbers.fractions else column
            cache = BoundedCache(lambda cell: self._value(scaled, heading, cell), CELLS_KEPT)
            self._caches[column.field] = column, cache
        return list(map(cache.__getitem__, cells))

    def _value(self, column: Column, heading: str, cell: str) -> Any:
        """Read one cell, and take note if it is bad, is out of range, or says that the GPU is lost."""
        try:
            value = column.read(cell, self._numbers.thousands.get(column.field, ""))
        except ValueError:
            value = BAD_CELL
        else:
            if column.field == "index" and (value is None or value > MAX_GPUS):  # two lines have run together
                value = BAD_CELL
        if value is BAD_CELL:
            self.failed.add(column.field)
        elif value is None:
            self.saw_lost_gpu |= bool(LOST.search(cell))
            if not is_unknown(cell) and any(digit in cell for digit in "123456789"):
                note = (
                    f"Values of {heading.strip()[:40]!r} such as {cell.strip()[:40]!r} are out of range, and unknown."
                )
                self._diagnostics.note(note, column.field)
        return value
