"""What one cell of a log means: a number with its unit, a word, or unknown."""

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

Row = dict[str, Any]  # values by the names of the fields in samples.py
R = TypeVar("R")
MAX_CELL_CHARS = 256
CELLS_KEPT = 70_000  # of a column: the hundredths of a watt that one GPU can draw
REQUIRES_RESET = "GPU requires reset"
LOST = re.compile(f"GPU is lost|{REQUIRES_RESET}")
_UNKNOWN = re.compile(
    r"\[.*\]|#?N/A|NA|NaN|null|None|[-–—]?|Not Supported|Unknown Error|ERR!|.*deprecated|"
    r"#[\w/]+[!?]|#NV|#N/[BD]|##+|" + LOST.pattern,  # a spreadsheet's errors
    re.IGNORECASE,
)
_AS_TOOLS_WRITE = re.compile(r" ?([0-9]+(?:\.[0-9]+)?) ?(%|MiB|W|MHz|)")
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
    return len(cell) <= MAX_CELL_CHARS and bool(_UNKNOWN.fullmatch(cell.strip()))


def _plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def is_value(cell: str) -> bool:
    """Whether it is a number or says that there is none, as a heading never does."""
    return bool(_AS_TOOLS_WRITE.fullmatch(cell) or (cell.strip() and (number_and_unit(cell) or is_unknown(cell))))


def number_and_unit(cell: str) -> tuple[str, str] | None:
    found = _QUANTITY.fullmatch(_SPACE_IN_NUMBER.sub("", _plain(cell[:MAX_CELL_CHARS])))
    return (found[1], found[2].lower()) if found else None


def grouping_mark(digits: str) -> str | None:
    """The mark in a number such as 1,234, which may set off either thousands or decimals."""
    found = _GROUPED.fullmatch(digits)
    return found[1] if found else None


def decimal_mark(digits: str) -> str | None:
    """The mark that can only set off decimals."""
    return None if grouping_mark(digits) else next((char for char in reversed(digits) if char in ".,"), None)


def _number(digits: str, thousands: str) -> float:
    if "." in digits and "," in digits:
        digits = digits.replace("." if decimal_mark(digits) == "," else ",", "")
    elif thousands and grouping_mark(digits) == thousands:
        digits = digits.replace(thousands, "")
    return float(digits.replace(",", "."))


@dataclass(frozen=True, eq=False)  # so that a column is quick to look up
class Column:
    """A number has `units`, of which the first is meant where none is given. Anything else has `convert`."""

    field: str
    units: Mapping[str, float] | None = None
    whole: bool = False
    convert: Callable[[str], Any] = printable

    def meaning(self, unit: str) -> "Column":
        """With another unit for cells that give none."""
        if not self.units or unit not in self.units:
            return self
        return replace(self, units={**self.units, "": self.units[unit]})

    def read(self, cell: str, thousands: str = "") -> Any:
        """None for an unknown value or one out of range. ValueError for a cell that belongs elsewhere."""
        if len(cell) > MAX_CELL_CHARS:
            raise ValueError(cell)
        if self.units and thousands != "." and (usual := _AS_TOOLS_WRITE.fullmatch(cell)):
            number, unit = float(usual[1]), usual[2].lower()
        elif is_unknown(cell):
            return None
        elif self.units is None:
            return self.convert(_plain(cell))
        else:
            digits, unit = number_and_unit(cell) or ("", "")
            number = _number(digits, thousands)
        if unit and unit not in self.units:
            raise ValueError(cell)
        value = number * self.units.get(unit, next(iter(self.units.values())))
        if not plausible(self.field, value) or _DCGM_BLANK <= number < 2**31 or number >= 2**62:
            return None
        return round(value) if self.whole else round(value, 2)


def word(field: str, convert: Callable[[str], Any] = printable) -> Column:
    return Column(field, convert=convert)


def whole(field: str, units: Mapping[str, float] = COUNT) -> Column:
    return Column(field, units, whole=True)


RECOVERY_ACTION = word("recovery_action", action_of_text)


def row_of(cells: Iterable[tuple[Column, object]]) -> Row:
    """For formats that label each value, so that a bad one costs only itself. A field's first known value stands."""
    row: Row = {}
    for column, cell in cells:
        if cell is not None and row.get(column.field) is None:
            row[column.field] = value_or_none(column, str(cell)[: MAX_CELL_CHARS + 1])
    return row


def record(kind: type[R], row: Row) -> R:
    """One of samples.py, from what the row knows of its fields."""
    fields: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(**{name: value for name in fields if (value := row.get(name)) is not None})


@lru_cache(2**14)
def value_or_none(column: Column, cell: str) -> Any:
    try:
        return column.read(cell)
    except ValueError:
        return None


def looks_cut(cell: str, earlier: Iterable[str]) -> bool:
    """Whether the last cell of a file has only the beginning of the shape that those above it have."""
    shapes = {_shape(each) for each in earlier}
    if _shape(cell) in shapes or (cell.strip() == "0" and any(map(str.isdigit, shapes))):
        return False
    digits, unit = number_and_unit(cell) or ("", "")
    units = {found[1] for found in map(number_and_unit, shapes) if found}
    lost_unit = bool(digits and units) and unit not in units
    return lost_unit or any(shape.startswith(_shape(cell)) for shape in shapes)


def _shape(cell: str) -> str:
    return re.sub(r"\d", "9", cell.strip())


Key = TypeVar("Key")


class Memo(dict[Key, Any]):
    """A function's results, in bounded memory. Logs repeat themselves, and a look-up is far quicker than a parse."""

    def __init__(self, function: Callable[[Key], Any], kept: int = 2000, key_chars: int = MAX_CELL_CHARS) -> None:
        self._function, self._kept, self._key_chars = function, kept, key_chars

    def __missing__(self, key: Key) -> Any:
        value = self._function(key)
        if len(self) >= self._kept:
            self.clear()
        if not isinstance(key, str) or len(key) <= self._key_chars:
            self[key] = value
        return value
