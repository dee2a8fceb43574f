"""How a log writes its numbers, by its own evidence: a spreadsheet changes their marks and scales."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gputop.collectors.logs.cells import (
    CELLS_KEPT,
    FRACTION,
    LOST,
    MEMORY,
    MHZ,
    Column,
    Memo,
    decimal_mark,
    grouping_mark,
    is_unknown,
    number_and_unit,
)
from gputop.collectors.logs.lines import Ledger
from gputop.collectors.logs.sweeps import MAX_GPUS
from gputop.units import GIB

BAD = object()  # in place of the value of a cell that belongs elsewhere


class Numbers:
    """`cells` are the first of each column."""

    def __init__(self, cells: Mapping[str, Sequence[str]], columns: Mapping[str, Column]) -> None:
        self.thousands: dict[str, str] = {}  # by field: the mark that sets them off
        self.fractions: Sequence[str] = ()  # the fields whose 0.45 is 45%
        self.notes: list[str] = []
        found = {
            field: [each for each in map(number_and_unit, dict.fromkeys(cells[field])) if each]
            for field, column in columns.items()
            if column.units
        }
        decimals = {field: {decimal_mark(digits) for digits, _ in each} - {None} for field, each in found.items()}
        in_file = set().union(*decimals.values())
        for field, numbers in found.items():
            digits, unit = next((each for each in numbers if grouping_mark(each[0])), ("", ""))
            mark, units = grouping_mark(digits), columns[field].units or {}
            if mark is None or mark in decimals[field]:
                continue
            is_whole = units.keys() >= MHZ.keys() or (units.keys() >= MEMORY.keys() and units.get(unit, 0) < GIB)
            if in_file - {mark} and mark not in in_file:
                self.thousands[field] = mark
            elif is_whole:  # nvidia-smi gives whole MiB and MHz
                self.thousands[field] = mark
                self.notes = [f"Numbers such as {digits} are read as {digits.replace(mark, '')}, with no decimals."]
        if len(in_file) == 1:  # for the columns whose first cells are all below a thousand
            other = "," if "." in in_file else "."
            self.thousands = dict.fromkeys(found, other) | self.thousands

    def look_for_fractions(self, fields: Sequence[str], cells: Iterable[Iterable[str]]) -> None:
        """`cells` are all that those percentages have in the file. Nearly every log shows its scale in the first."""
        has_fraction = False
        for digits, unit in filter(None, (number_and_unit(cell) for some in cells for cell in some)):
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


class Readers:
    """One pass's readers of cells, which remember what they have read."""

    def __init__(self, numbers: Numbers, ledger: Ledger) -> None:
        self._numbers, self._ledger = numbers, ledger
        self._memos: dict[str, tuple[Column, Memo[str]]] = {}
        self.failed: set[str] = set()  # the fields that have had a bad cell
        self.saw_lost = False

    def read(self, column: Column, heading: str, cells: Iterable[str]) -> list[Any]:
        known = self._memos.get(column.field)
        if known is None or known[0] != column:
            meant = Column(column.field, FRACTION) if column.field in self._numbers.fractions else column
            known = self._memos[column.field] = column, Memo(lambda cell: self._value(meant, heading, cell), CELLS_KEPT)
        return list(map(known[1].__getitem__, cells))

    def _value(self, column: Column, heading: str, cell: str) -> Any:
        try:
            value = column.read(cell, self._numbers.thousands.get(column.field, ""))
            if column.field == "index" and (value is None or value > MAX_GPUS):  # a torn row; MAX_GPUS is refused
                raise ValueError(cell)
        except ValueError:
            self.failed.add(column.field)
            return BAD
        if value is None:
            self.saw_lost |= bool(LOST.search(cell))
            if not is_unknown(cell) and any(digit in cell for digit in "123456789"):
                note = (
                    f"Values of {heading.strip()[:40]!r} such as {cell.strip()[:40]!r} are out of range, and unknown."
                )
                self._ledger.say(note, column.field)
        return value
