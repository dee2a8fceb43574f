"""Read one cell of a log as a number with its unit, as a word, or as unknown."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from gputop.plausible import plausible
from gputop.privacy.redact import printable
from gputop.recovery import action_of_text
from gputop.units import GIB, MIB

Row = dict[str, Any]  # values by the names of the fields in gputop.samples
R = TypeVar("R")
MAX_CELL_CHARS = 256
CELLS_KEPT = 70_000  # cached for each column: enough for every hundredth of a watt up to 700 W
REQUIRES_RESET = "GPU requires reset"
LOST = re.compile(f"GPU is lost|{REQUIRES_RESET}")
_UNKNOWN = re.compile(
    r"\[.*\]|#?N/A|NA|NaN|null|None|[-–—]?|Not Supported|Unknown Error|ERR!|.*deprecated|"
    r"#[\w/]+[!?]|#NV|#N/[BD]|##+|" + LOST.pattern,  # a spreadsheet's errors
    re.IGNORECASE,
)
_PLAIN_QUANTITY = re.compile(r" ?([0-9]+(?:\.[0-9]+)?) ?(%|MiB|W|MHz|)")
_QUANTITY = re.compile(r"([-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d{1,3})?) ?(\D*)")
_SPACE_IN_NUMBER = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_DCGM_BLANK = 0x7FFFFFF0  # DCGM's "no value" is this and the next few numbers, or their like in 64 bits

PERCENT = {"%": 1.0}
FRACTION = {"": 100.0, "%": 1.0}
MEMORY = {"mib": MIB, "mb": MIB, "gib": GIB, "gb": GIB, "kib": 1024, "kb": 1024, "b": 1, "bytes": 1}  # dmon's MB is MiB
WATTS = {"w": 1.0, "mw": 0.001, "kw": 1000.0}
CELSIUS = {"c": 1.0, "°c": 1.0}
MHZ = {"mhz": 1.0}
RATE = {"mib/s": 1.0, "mb/s": 1.0, "kb/s": 1 / 1024, "kib/s": 1 / 1024, "b/s": 1 / MIB}
COUNT = {"": 1.0, "x": 1.0}


def is_unknown(cell: str) -> bool:
    """Return whether the cell says that there is no value, as N/A does."""
    return len(cell) <= MAX_CELL_CHARS and bool(_UNKNOWN.fullmatch(cell.strip()))


def _normalized(cell: str) -> str:
    """Return the cell with Unicode variants folded, and each run of spaces as one space."""
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def is_value(cell: str) -> bool:
    """Return whether the cell is a number or a mark such as N/A. A heading is neither."""
    if _PLAIN_QUANTITY.fullmatch(cell):  # the usual case, and quick to test
        return True
    return bool(cell.strip()) and (number_and_unit(cell) is not None or is_unknown(cell))


def number_and_unit(cell: str) -> tuple[str, str] | None:
    """Split a cell such as `1 234 MiB` into its digits and its lower-case unit. Return None if it is no number."""
    text = _SPACE_IN_NUMBER.sub("", _normalized(cell[:MAX_CELL_CHARS]))
    match = _QUANTITY.fullmatch(text)
    return (match[1], match[2].lower()) if match else None


def grouping_mark(digits: str) -> str | None:
    """Return the comma or dot in a number such as 1,234, where it could separate thousands or decimals."""
    found = _GROUPED.fullmatch(digits)
    return found[1] if found else None


def decimal_mark(digits: str) -> str | None:
    """Return the comma or dot that certainly separates decimals in this number, or None if there is none."""
    if grouping_mark(digits):
        return None
    return next((char for char in reversed(digits) if char in ".,"), None)


def _number(digits: str, thousands: str) -> float:
    """Parse a number that may have a decimal comma. `thousands` is the log's thousands separator, or empty."""
    if "." in digits and "," in digits:
        digits = digits.replace("." if decimal_mark(digits) == "," else ",", "")
    elif thousands and grouping_mark(digits) == thousands:
        digits = digits.replace(thousands, "")
    return float(digits.replace(",", "."))


@dataclass(frozen=True, eq=False)  # so that a column is quick to look up
class Column:
    """How to read one column of a log into a field of a sample.

    A numeric column has `units`, which maps each unit's name to its scale. A cell with no unit has the first of them.
    Any other column is read by `convert`.
    """

    field: str
    units: Mapping[str, float] | None = None
    is_integer: bool = False  # whether to round to an integer
    convert: Callable[[str], Any] = printable

    def with_default_unit(self, unit: str) -> "Column":
        """Return a copy of the column that reads cells with no unit as having this one."""
        if not self.units or unit not in self.units:
            return self
        return replace(self, units={**self.units, "": self.units[unit]})

    def read(self, cell: str, thousands: str = "") -> Any:
        """Return the cell's value, or None if it is unknown or out of range.

        `thousands` is the log's thousands separator, if known. Raise ValueError if the cell cannot belong in this
        column, as when it has another column's unit.
        """
        if len(cell) > MAX_CELL_CHARS:
            raise ValueError(cell)
        if self.units and thousands != "." and (plain := _PLAIN_QUANTITY.fullmatch(cell)):  # the quick, usual case
            number, unit = float(plain[1]), plain[2].lower()
        elif is_unknown(cell):
            return None
        elif self.units is None:
            return self.convert(_normalized(cell))
        else:
            digits, unit = number_and_unit(cell) or ("", "")
            number = _number(digits, thousands)
        if unit and unit not in self.units:
            raise ValueError(cell)
        default_scale = next(iter(self.units.values()))
        value = number * self.units.get(unit, default_scale)
        # DCGM writes a number near the largest 32-bit or 64-bit integer where it has no value.
        is_dcgm_blank = _DCGM_BLANK <= number < 2**31 or number >= 2**62
        if is_dcgm_blank or not plausible(self.field, value):
            return None
        return round(value) if self.is_integer else round(value, 2)


def text_column(field: str, convert: Callable[[str], Any] = printable) -> Column:
    """Return a column of text, which `convert` turns into the field's value."""
    return Column(field, convert=convert)


def integer_column(field: str, units: Mapping[str, float] = COUNT) -> Column:
    """Return a column of numbers that are rounded to integers."""
    return Column(field, units, is_integer=True)


RECOVERY_ACTION = text_column("recovery_action", action_of_text)


def row_of(cells: Iterable[tuple[Column, object]]) -> Row:
    """Read pairs of a column and a cell into a row. A bad cell is unknown, and a field's first known value wins."""
    row: Row = {}
    for column, cell in cells:
        if cell is not None and row.get(column.field) is None:
            row[column.field] = value_or_none(column, str(cell)[: MAX_CELL_CHARS + 1])
    return row


def record(kind: type[R], row: Row) -> R:
    """Build a record of gputop.samples, such as `Reading`, from the row's known values for its fields."""
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(**{name: value for name in fields if (value := row.get(name)) is not None})


@lru_cache(2**14)
def value_or_none(column: Column, cell: str) -> Any:
    """Read a cell, and return None instead of raising an error if it does not belong in the column."""
    try:
        return column.read(cell)
    except ValueError:
        return None


def looks_cut(cell: str, earlier_cells: Iterable[str]) -> bool:
    """Return whether a file's last cell seems cut short, as `23` does below `231.50 W` and `229.75 W`.

    Cells are compared with every digit replaced by 9. One is cut if it is then the start of an earlier cell, or lacks
    their unit. A plain 0 among whole numbers is taken as complete.
    """
    pattern = _digit_pattern(cell)
    earlier_patterns = {_digit_pattern(earlier) for earlier in earlier_cells}
    is_plain_zero = cell.strip() == "0" and any(map(str.isdigit, earlier_patterns))
    if pattern in earlier_patterns or is_plain_zero:
        return False
    digits, unit = number_and_unit(cell) or ("", "")
    earlier_units = {quantity[1] for quantity in map(number_and_unit, earlier_patterns) if quantity}
    has_lost_its_unit = bool(digits and earlier_units) and unit not in earlier_units
    return has_lost_its_unit or any(earlier.startswith(pattern) for earlier in earlier_patterns)


def _digit_pattern(cell: str) -> str:
    """Return the cell with every digit as a 9, so that `231.50 W` and `229.75 W` are equal."""
    return re.sub(r"\d", "9", cell.strip())


Key = TypeVar("Key")


class BoundedCache(dict[Key, Any]):
    """A function's results, read as `cache[argument]`. Logs repeat their values, and this is quicker than parsing.

    It is a dict so that a hit runs no Python code. It is emptied when full, and does not keep long strings.
    """

    def __init__(
        self, function: Callable[[Key], Any], max_entries: int = 2000, max_key_chars: int = MAX_CELL_CHARS
    ) -> None:
        self._function, self._max_entries, self._max_key_chars = function, max_entries, max_key_chars

    def __missing__(self, key: Key) -> Any:
        value = self._function(key)
        if len(self) >= self._max_entries:
            self.clear()
        if not isinstance(key, str) or len(key) <= self._max_key_chars:
            self[key] = value
        return value
