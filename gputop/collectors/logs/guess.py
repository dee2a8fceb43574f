"""Guess a --columns argument for a log that has no header, or a header in its author's own words.

The guess is shown to the user in an error message, and is never used without them.
"""

import re
import shlex
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from gputop.collectors.logs.cells import MEMORY, is_unknown, number_and_unit
from gputop.collectors.logs.columns import COLUMNS, column_of, name_and_unit
from gputop.collectors.logs.numbering import MAX_UNNAMED_GPUS
from gputop.collectors.logs.records import MEASUREMENTS
from gputop.collectors.logs.rows import MAX_ROW_CHARS, splitter
from gputop.collectors.logs.times import TimeParser
from gputop.errors import GputopError

DELIMITERS = ",;\t|"
LINES_TRIED = 2000
MAX_COLUMNS = 400  # nvidia-smi has about 200 fields
MAX_PLAUSIBLE_MIB = 2**20  # no GPU has a TiB, so more than this counts bytes
_MEMORY = r"(?=.*(?:mem|vram|\bfb\b))"
# A heading's words, and what they mean. The first that matches stands.
_NAMES_BY_HEADING_PATTERN = {
    r"\b(?:cpu|sys|system|host \w|ram|disk|swap|proc|process|energy|pcie|nvlink|step|epoch|loss|reserved)": "_",
    r"^(?:host|hostname|node)$": "hostname",
    r"^date$": "date",
    r"^(?:date ?)?time|stamp|^elapsed|^(?:t|ts|utc|unix|seconds?|secs?)\b|\btime\b": "timestamp",
    r"uuid": "uuid",
    r"^(?:gpu|device|dev|card)? ?(?:index|idx|id|no|num|number)?$": "index",
    r"\b(?:name|model)\b": "name",
    r"throttle|event reasons": "clocks_event_reasons.active",
    r"\bfan": "fan.speed",
    _MEMORY + r".*temp": "temperature.memory",
    r"temp": "temperature.gpu",
    _MEMORY + r".*(?:clock|clk|mhz)": "clocks.mem",
    r"clock|clk|mhz": "clocks.sm",
    r"(?=.*(?:power|pwr|watt)).*(?:limit|cap|max)": "power.limit",
    r"power|pwr|watt": "power.draw",
    _MEMORY + r".*total": "memory.total",
    _MEMORY + r".*(?:free|avail)": "memory.free",
    _MEMORY + r".*(?:util|pct|percent|%)": "utilization.memory",
    _MEMORY: "memory.used",
    r"util|usage|load|busy|^sm\b|^gpu (?:%|pct|percent)": "utilization.gpu",
}
_NAMES_BY_CELL_PATTERN = {
    r"GPU-[0-9a-f-]+": "uuid",
    r"[0-9A-Fa-f]{4,8}:\w\w:\w\w\.\d": "pci.bus_id",
    r"P\d\d?": "pstate",
    r"0x[0-9A-Fa-f]{16}": "clocks_event_reasons.active",
    r"\d{3}\.\d\d\d?\.\d\d": "driver_version",
    r"(?:NVIDIA|Tesla|GeForce|Quadro|GRID|TITAN|RTX|[AHLTV]\d{1,3}\b).*": "name",
}
# For columns of one kind, in the order in which people query them.
_USUAL_NAMES_BY_UNIT = {
    "%": ("utilization.gpu", "utilization.memory"),
    "mhz": ("clocks.sm", "clocks.mem"),
    "c": ("temperature.gpu", "temperature.memory"),
}


class ColumnValues(NamedTuple):
    """The known cells of one column, with their numbers and their most common unit."""

    cells: Sequence[str]
    numbers: Sequence[float]  # empty unless most of the cells are numbers
    unit: str

    @property
    def is_constant(self) -> bool:
        return len(set(self.numbers)) == 1


class ColumnsProposal(NamedTuple):
    """A guess at the names of a log's columns."""

    names: list[str]
    has_header: bool
    first_row: Sequence[str]

    @property
    def advice(self) -> str:
        """The sentence that asks the user to check the guess and pass it with --columns."""
        row = ", ".join(cell.strip() for cell in self.first_row)
        check = "its header" if self.has_header else f"its first row ({row[:200]})"
        argument = shlex.quote(",".join(self.names))
        return f"Check this guess against {check}, then add it; _ skips a column: --columns {argument}"


def needs_columns_error(file_name: str, lines: Sequence[str], times: TimeParser) -> GputopError | None:
    """Return an error that proposes a --columns argument, or None if the lines are not columns of numbers."""
    proposal = propose_columns(lines, times)
    if proposal is None:
        return None
    problem = "has column names that are not nvidia-smi's" if proposal.has_header else "has no header"
    return GputopError("needs-columns", f"{file_name} {problem}. {proposal.advice}")


def guess_column_name(heading: str) -> str | None:
    """Return nvidia-smi's name for a heading such as `gpuTemp`, `_` for a column to skip, or None if unsure."""
    name, _ = name_and_unit(heading)
    if name in COLUMNS:
        return next(usual_name for usual_name, column in COLUMNS.items() if column is COLUMNS[name])
    without_camel_case = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", heading[:100]).lower()
    words = " ".join(re.findall(r"[a-z0-9]+|%", without_camel_case))
    if not words:
        return None
    return next((guess for pattern, guess in _NAMES_BY_HEADING_PATTERN.items() if re.search(pattern, words)), None)


def propose_columns(lines: Sequence[str], times: TimeParser) -> ColumnsProposal | None:
    """Guess each column's name from its heading or its values. Return None if none seems to be a GPU measurement."""
    lines = [line.rstrip(",;\t") for line in lines[:LINES_TRIED] if line.strip() and len(line) <= MAX_ROW_CHARS]
    rows = _split_into_rows(lines)
    data_rows = [row for row in rows if _count_numbers(row)]
    if not data_rows:
        return None
    first_data_position = rows.index(data_rows[0])
    headings = rows[first_data_position - 1] if first_data_position else None
    columns = [_column_values(cells) for cells in zip(*data_rows)]
    names = _tidy(_names_from_headings(headings, columns) if headings else _names_from_values(columns, times))
    if not any(column and column.field in MEASUREMENTS for column in map(column_of, names)):
        return None
    return ColumnsProposal(names, bool(headings), data_rows[0])


def _tidy(names: list[str]) -> list[str]:
    """Make a date column the timestamp if there is no other, and replace each repeated name with `_`, to skip it."""
    if "timestamp" not in names:
        names = ["timestamp" if name == "date" else name for name in names]
    return ["_" if name.partition("[")[0] in names[:position] else name for position, name in enumerate(names)]


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(number_and_unit(cell) is not None for cell in cells)


def _split_into_rows(lines: Sequence[str]) -> list[list[str]]:
    """Split the lines with the delimiter that gives the most rows of one width, and return those rows.

    A comma may be a decimal mark, so it is tried late, and a later delimiter must give 1.5 times as many rows to win. A
    delimiter must split at least a quarter of the lines. If none does, lines of single numbers are one column.
    """
    best: list[list[str]] = []
    for delimiter in (";", "\t", ", ", ",", " "):
        rows = _candidate_rows(lines, delimiter)
        rows_by_width = Counter(len(row) for row in rows if _count_numbers(row))
        data_row_count = rows_by_width.total()
        if data_row_count > 1.5 * len(best) and data_row_count >= len(lines) / 4:
            common_widths = [width for width, n in rows_by_width.items() if n >= max(rows_by_width.values()) / 4]
            best = [row for row in rows if len(row) == min(common_widths)]
    is_single_column = not best and _count_numbers(lines) > len(lines) / 2
    return [[line] for line in lines] if is_single_column else best


def _candidate_rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Return the lines that this delimiter splits into a plausible number of cells."""
    rows = [row for row in map(splitter(delimiter), lines) if 1 < len(row) <= MAX_COLUMNS]
    if delimiter == " ":  # spaces split any sentence, so most of the cells must be numbers
        return [row for row in rows if _count_numbers(row) > len(row) / 2]
    return rows


def _column_values(cells: Sequence[str]) -> ColumnValues:
    """Parse one column's cells. It counts as numeric if more than half of its known cells are numbers."""
    known = [cell.strip() for cell in cells if not is_unknown(cell)]
    numbers, units = [], Counter[str]()
    for digits, unit in filter(None, map(number_and_unit, known)):
        with suppress(ValueError):
            numbers.append(float(digits.replace(",", ".")))
            units[unit] += 1
    if len(numbers) <= len(known) / 2:
        return ColumnValues(known, [], "")
    return ColumnValues(known, numbers, units.most_common(1)[0][0])


def _names_from_headings(headings: Sequence[str], columns: Sequence[ColumnValues]) -> list[str]:
    """Guess each column's name from its heading, and correct the guess where the values contradict it.

    The names are nvidia-smi's, and `_` stands for a column to skip.
    """
    names = []
    for heading, values in zip(headings, columns):
        name = guess_column_name(heading) or "_"
        if name == "index" and not values.numbers:
            name = _name_from_text(values) or "_"
        elif name == "memory.used" and values.unit == "%":
            name = "utilization.memory"
        elif name in COLUMNS and COLUMNS[name].units:
            name = name + _unit_suffix(name, heading, values) if values.numbers else "_"
        names.append(name)
    return names


def _unit_suffix(name: str, heading: str, values: ColumnValues) -> str:
    """Return a suffix such as `[gib]` if the column's bare numbers are not in nvidia-smi's unit, or else nothing."""
    units = COLUMNS[name].units or {}
    _, stated_unit = name_and_unit(heading)
    candidates = [stated_unit, *reversed(re.findall("[a-z]+", heading.lower()))]
    unit = next((candidate for candidate in candidates if candidate in units), "")
    if not unit and units is MEMORY:
        unit = _memory_unit(values.numbers)
    if values.unit or not unit:
        return ""
    default_scale = next(iter(units.values()))
    return "" if units[unit] == default_scale else f"[{unit}]"


def _memory_unit(numbers: Sequence[float]) -> str:
    """Guess that huge memory figures are in bytes, and small ones with decimals in GiB. Otherwise return nothing."""
    if max(numbers) > MAX_PLAUSIBLE_MIB:
        return "bytes"
    return "gib" if max(numbers) < 200 and any(number % 1 for number in numbers) else ""


def _name_from_text(values: ColumnValues) -> str | None:
    """Return the column's name if its first cell has a telling form, such as that of a UUID or a bus id."""
    if not values.cells:
        return None
    return next((name for form, name in _NAMES_BY_CELL_PATTERN.items() if re.fullmatch(form, values.cells[0])), None)


def _names_from_values(columns: Sequence[ColumnValues], times: TimeParser) -> list[str]:
    """Guess nvidia-smi's name for each column of a log without headings, or `_` for a column to skip.

    Each column first gets a name or only a unit, such as "%", "c" (Celsius), "w" or "mib", from its values. Columns
    with the same unit are then named in the order in which people usually query them.
    """
    names_or_units = [_name_or_unit(values, times) for values in columns]
    if (
        "index" not in names_or_units
        and (index_position := _constant_index_position(columns, names_or_units)) is not None
    ):
        names_or_units[index_position] = "index"
    # If no column is a percentage, a unitless one that looked like a temperature is taken for a steady utilization.
    for position in range(1, len(names_or_units)):
        if names_or_units[position] == "c" and not columns[position].unit and "%" not in names_or_units:
            names_or_units[position] = "%"
    names = {position: name_or_unit for position, name_or_unit in enumerate(names_or_units) if name_or_unit in COLUMNS}
    for unit, usual_names in _USUAL_NAMES_BY_UNIT.items():
        names.update(zip(_positions_of(unit, names_or_units), usual_names))
    varying_power_first = sorted(_positions_of("w", names_or_units), key=lambda position: columns[position].is_constant)
    names.update(zip(varying_power_first, ("power.draw", "power.limit")))
    names.update(_memory_names(columns, _positions_of("mib", names_or_units)))
    return [names.get(position, "_") for position in range(len(names_or_units))]


def _positions_of(wanted: str, names_or_units: Sequence[str]) -> list[int]:
    return [position for position, name_or_unit in enumerate(names_or_units) if name_or_unit == wanted]


def _memory_names(columns: Sequence[ColumnValues], positions: list[int]) -> dict[int, str]:
    """Return nvidia-smi's names for the memory columns at these positions.

    Of several columns, the largest is the total if it is constant. The others are used and then free memory.
    """
    names = {}
    if len(positions) > 1:
        largest = max(positions, key=lambda position: min(columns[position].numbers))
        if columns[largest].is_constant:
            names[largest] = "memory.total"
    others = [position for position in positions if position not in names]
    return names | dict(zip(others, ("memory.used", "memory.free")))


def _constant_index_position(columns: Sequence[ColumnValues], names_or_units: Sequence[str]) -> int | None:
    """Return the position of the GPU index column in a headerless log of one GPU, or None if it seems to have none.

    It is the first numeric column, if that is a small constant with no unit, which was so far guessed to be a "%". An
    idle GPU's utilization looks the same, so a later column must be the GPU's name, have a unit, or be a percentage
    above zero.
    """
    numeric = (
        position
        for position, values in enumerate(columns)
        if values.numbers and names_or_units[position] != "timestamp"
    )
    position = next(numeric, None)
    if position is None:
        return None
    first = columns[position]
    if names_or_units[position] != "%" or first.unit or not first.is_constant or first.numbers[0] >= MAX_UNNAMED_GPUS:
        return None
    for values, name_or_unit in zip(columns[position + 1 :], names_or_units[position + 1 :]):
        if name_or_unit == "name" or values.unit or (name_or_unit == "%" and max(values.numbers) > 0):
            return position
    return None


def _name_or_unit(values: ColumnValues, times: TimeParser) -> str:
    """Return a column's name if its values show that, or else its likely unit, or else nothing."""
    if name := _name_from_text(values):
        return name
    if values.unit:
        return {"mb": "mib", "gib": "mib", "°c": "c"}.get(values.unit, values.unit)
    if values.numbers:
        return _name_or_unit_of_bare_numbers(values)
    if not values.cells:
        return ""
    if times.read(values.cells[0]) is not None:
        return "timestamp"
    return "date" if times.read(values.cells[0] + " 00:00") else ""


def _name_or_unit_of_bare_numbers(values: ColumnValues) -> str:
    """Guess what a column of numbers with no unit holds, from their size and how they change.

    Return the name "timestamp" or "index", or else a unit: "w" (watts), "mib", "c" (Celsius) or "%".
    """
    numbers = values.numbers
    if min(numbers) > 10**9 and list(numbers) == sorted(numbers):  # Unix times
        return "timestamp"
    gpu_count = int(min(max(numbers), 64)) + 1
    if gpu_count > 1 and all(number == (numbers[0] + row) % gpu_count for row, number in enumerate(numbers[:200])):
        return "index"  # it counts 0, 1, 2, 0, 1, 2
    if any("." in cell or "," in cell for cell in values.cells):  # nvidia-smi writes power with decimals
        return "w" if max(numbers) < 2000 else "mib"
    if max(numbers) > 100:
        return "mib"
    steps = [abs(later - earlier) for earlier, later in pairwise(numbers)]
    is_like_a_temperature = min(numbers) >= 15 and max(numbers) < 95 and statistics.median(steps or [0]) <= 1
    return "c" if is_like_a_temperature else "%"
