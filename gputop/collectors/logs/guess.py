"""A --columns line for a log with no header, or one of its author's own. It is only ever proposed, never used."""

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
from gputop.collectors.logs.rows import MAX_ROW_CHARS, splitter
from gputop.collectors.logs.sweeps import MEASURES
from gputop.collectors.logs.times import Times
from gputop.errors import GputopError

DELIMITERS = ",;\t|"
LINES_TRIED = 2000
MAX_COLUMNS = 400  # nvidia-smi has about 200 fields
MOST_MIB = 2**20  # no GPU has a TiB, so more than this counts bytes
_MEMORY = r"(?=.*(?:mem|vram|\bfb\b))"
# A heading's words, and what they mean. The first that matches stands.
_HEADINGS = {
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
_TEXTS = {
    r"GPU-[0-9a-f-]+": "uuid",
    r"[0-9A-Fa-f]{4,8}:\w\w:\w\w\.\d": "pci.bus_id",
    r"P\d\d?": "pstate",
    r"0x[0-9A-Fa-f]{16}": "clocks_event_reasons.active",
    r"\d{3}\.\d\d\d?\.\d\d": "driver_version",
    r"(?:NVIDIA|Tesla|GeForce|Quadro|GRID|TITAN|RTX|[AHLTV]\d{1,3}\b).*": "name",
}
# For columns of one kind, in the order in which people query them.
_IN_ORDER = {
    "%": ("utilization.gpu", "utilization.memory"),
    "mhz": ("clocks.sm", "clocks.mem"),
    "c": ("temperature.gpu", "temperature.memory"),
}


class Values(NamedTuple):
    cells: Sequence[str]
    numbers: Sequence[float]  # none unless most of the cells are
    unit: str

    @property
    def is_constant(self) -> bool:
        return len(set(self.numbers)) == 1


class Proposal(NamedTuple):
    names: list[str]
    has_header: bool
    first_row: Sequence[str]

    @property
    def advice(self) -> str:
        row = ", ".join(cell.strip() for cell in self.first_row)
        check = "its header" if self.has_header else f"its first row ({row[:200]})"
        return f"Check this guess against {check}, then add it; _ skips a column: --columns {self.argument}"

    @property
    def argument(self) -> str:
        return shlex.quote(",".join(self.names))


def refusal(name: str, lines: Sequence[str], times: Times) -> GputopError | None:
    """None if the lines do not look like columns of numbers."""
    found = proposal(lines, times)
    if found is None:
        return None
    problem = "has column names that are not nvidia-smi's" if found.has_header else "has no header"
    return GputopError("needs-columns", f"{name} {problem}. {found.advice}")


def name_for(heading: str) -> str | None:
    name, _ = name_and_unit(heading)
    if name in COLUMNS:
        return next(first for first, column in COLUMNS.items() if column is COLUMNS[name])
    words = " ".join(re.findall(r"[a-z0-9]+|%", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", heading[:100]).lower()))
    return next((meant for pattern, meant in _HEADINGS.items() if words and re.search(pattern, words)), None)


def proposal(lines: Sequence[str], times: Times) -> Proposal | None:
    lines = [line.rstrip(",;\t") for line in lines[:LINES_TRIED] if line.strip() and len(line) <= MAX_ROW_CHARS]
    rows = _commonest_rows(lines)
    data = [row for row in rows if any(map(number_and_unit, row))]
    if not data:
        return None
    headings = rows[rows.index(data[0]) - 1] if rows[0] != data[0] else None
    columns = [_values(cells) for cells in zip(*data)]
    names = _by_headings(headings, columns) if headings else _by_values(columns, times)
    if "timestamp" not in names:
        names = ["timestamp" if name == "date" else name for name in names]
    names = [name if name.partition("[")[0] not in names[:at] else "_" for at, name in enumerate(names)]
    has_measure = any(column.field in MEASURES for column in map(column_of, names) if column)
    return Proposal(names, bool(headings), data[0]) if has_measure else None


def _commonest_rows(lines: Sequence[str]) -> list[list[str]]:
    """The most cells that one delimiter gives in rows of one width. A comma may also be a decimal's."""
    best: list[list[str]] = []
    for delimiter in (";", "\t", ", ", ",", " "):
        rows = [row for row in map(splitter(delimiter), lines) if 1 < len(row) <= MAX_COLUMNS]
        if delimiter == " ":
            rows = [row for row in rows if sum(bool(number_and_unit(cell)) for cell in row) > len(row) / 2]
        widths = Counter(len(row) for row in rows if any(map(number_and_unit, row)))
        if widths and sum(widths.values()) > len(best) * 1.5 and sum(widths.values()) >= len(lines) / 4:
            width = min(width for width, n in widths.items() if n >= max(widths.values()) / 4)
            best = [row for row in rows if len(row) == width]
    single = [[line] for line in lines]
    return best or (single if sum(bool(number_and_unit(line)) for line in lines) > len(lines) / 2 else [])


def _values(cells: Sequence[str]) -> Values:
    known = [cell.strip() for cell in cells if not is_unknown(cell)]
    numbers, units = [], Counter[str]()
    for digits, unit in filter(None, map(number_and_unit, known)):
        with suppress(ValueError):
            numbers.append(float(digits.replace(",", ".")))
            units[unit] += 1
    return (
        Values(known, numbers, units.most_common(1)[0][0]) if len(numbers) > len(known) / 2 else Values(known, [], "")
    )


def _by_headings(headings: Sequence[str], columns: Sequence[Values]) -> list[str]:
    names = []
    for heading, values in zip(headings, columns):
        name = name_for(heading) or "_"
        if name == "index" and not values.numbers:
            name = _by_text(values) or "_"
        elif name == "memory.used" and values.unit == "%":
            name = "utilization.memory"
        elif name in COLUMNS and COLUMNS[name].units:
            name = name + _unit_of(name, heading, values) if values.numbers else "_"
        names.append(name)
    return names


def _unit_of(name: str, heading: str, values: Values) -> str:
    """In brackets, where it is not nvidia-smi's."""
    units = COLUMNS[name].units or {}
    unit = next((word for word in reversed(re.findall("[a-z]+", heading.lower())) if word in units), "")
    unit = name_and_unit(heading)[1] if name_and_unit(heading)[1] in units else unit
    if not unit and units is MEMORY:
        most = max(values.numbers)
        unit = "bytes" if most > MOST_MIB else "gib" if most < 200 and any(n % 1 for n in values.numbers) else ""
    is_usual = values.unit or not unit or units[unit] == next(iter(units.values()))
    return "" if is_usual else f"[{unit}]"


def _by_text(values: Values) -> str | None:
    return next((name for form, name in _TEXTS.items() if values.cells and re.fullmatch(form, values.cells[0])), None)


def _by_values(columns: Sequence[Values], times: Times) -> list[str]:
    kinds = [_kind(values, times) for values in columns]
    if "index" not in kinds and (lone := _lone_index(columns, kinds)) is not None:
        kinds[lone] = "index"
    for at in range(1, len(kinds)):  # nothing tells a bare temperature from a bare percentage, but its narrow range
        if kinds[at] == "c" and not columns[at].unit and "%" not in kinds:
            kinds[at] = "%"
    names = [kind if kind in COLUMNS else "_" for kind in kinds]
    for kind, meant in _IN_ORDER.items():
        for at, name in zip((at for at, each in enumerate(kinds) if each == kind), meant):
            names[at] = name
    power = sorted((at for at, kind in enumerate(kinds) if kind == "w"), key=lambda at: columns[at].is_constant)
    for at, name in zip(power, ("power.draw", "power.limit")):
        names[at] = name
    memory = [at for at, kind in enumerate(kinds) if kind == "mib"]
    total = max(memory, key=lambda at: min(columns[at].numbers), default=0)
    if len(memory) > 1 and columns[total].is_constant:
        names[total] = "memory.total"
        memory.remove(total)
    for at, name in zip(memory, ("memory.used", "memory.free")):
        names[at] = name
    return names


def _lone_index(columns: Sequence[Values], kinds: Sequence[str]) -> int | None:
    """Of one GPU: the first number, if it is small and constant, and what follows shows that it is no idle load."""
    at = next((at for at, values in enumerate(columns) if values.numbers and kinds[at] != "timestamp"), None)
    if at is None or kinds[at] != "%" or columns[at].unit or not columns[at].is_constant:
        return None
    later = zip(columns[at + 1 :], kinds[at + 1 :])
    is_shown = any(kind == "name" or values.unit or (kind == "%" and max(values.numbers) > 0) for values, kind in later)
    return at if is_shown and columns[at].numbers[0] < MAX_UNNAMED_GPUS else None


def _kind(values: Values, times: Times) -> str:
    """A column's name, or else its unit."""
    numbers = values.numbers
    if name := _by_text(values):
        return name
    if not numbers:
        is_time = values.cells and times.read(values.cells[0]) is not None
        return "timestamp" if is_time else "date" if values.cells and times.read(values.cells[0] + " 00:00") else ""
    if values.unit:
        return {"mb": "mib", "gib": "mib", "°c": "c"}.get(values.unit, values.unit)
    if min(numbers) > 10**9 and list(numbers) == sorted(numbers):
        return "timestamp"
    period = int(min(max(numbers), 64)) + 1
    if period > 1 and all(n == (numbers[0] + at) % period for at, n in enumerate(numbers[:200])):
        return "index"
    if any("." in cell or "," in cell for cell in values.cells):
        return "w" if max(numbers) < 2000 else "mib"
    if max(numbers) > 100:
        return "mib"
    steps = [abs(later - earlier) for earlier, later in pairwise(numbers)]
    return "c" if min(numbers) >= 15 and max(numbers) < 95 and statistics.median(steps or [0]) <= 1 else "%"
