"""nvidia-smi's query fields, and the cells that it prints for them."""

import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, NamedTuple

from gputop.plausible import plausible
from gputop.redact import printable
from gputop.units import GIB, MIB


class Column(NamedTuple):
    """`parse` gives None for an unknown value, and raises ValueError for a cell that belongs elsewhere."""

    field: str
    parse: Callable[[str], Any]


_UNKNOWN = re.compile(r"\[.*\]|N/A|NaN|-|Not Supported|Unknown Error|ERR!|", re.IGNORECASE)
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) ?(\S*)")
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)[ T](\d\d?):(\d\d):(\d\d)(\.\d+)?(Z|[-+]\d\d:?\d\d)?")


def _quantity(field: str, units: dict[str, float], whole: bool = False) -> Column:
    """The first unit is the one meant when a cell has none."""
    scales = {"": next(iter(units.values()))} | units

    def parse(cell: str) -> float | None:
        found = _QUANTITY.fullmatch(cell.replace(",", "."))
        if not found or found[2] not in scales:
            if _UNKNOWN.fullmatch(cell):
                return None
            raise ValueError(cell)
        value = float(found[1]) * scales[found[2]]
        return (round(value) if whole else round(value, 2)) if plausible(field, value) else None

    return Column(field, parse)


def _percent(field: str) -> Column:
    return _quantity(field, {"%": 1})


def _fraction(field: str) -> Column:
    return _quantity(field, {"": 100, "%": 1})


def _memory(field: str) -> Column:
    return _quantity(field, {"MiB": MIB, "GiB": GIB}, whole=True)


def _count(field: str, unit: str = "") -> Column:
    return _quantity(field, {unit: 1}, whole=True)


def _text(field: str, parse: Callable[[str], Any] = printable) -> Column:
    return Column(field, lambda cell: None if _UNKNOWN.fullmatch(cell) else parse(cell))


def parse_time(cell: str) -> float:
    """Seconds. A date is taken as UTC, so that the screens show the log's own clock wherever it is replayed."""
    found = _DATE.fullmatch(cell)
    if not found:
        if not 0 <= (seconds := float(cell)) < 2**36:
            raise ValueError(cell)
        return seconds
    year, month, day, hour, minute, second = map(int, found.groups()[:6])
    return datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp() + float(found[7] or 0)


_SPELLINGS = {
    "timestamp": Column("time_s", parse_time),
    "index": _count("index"),
    "uuid gpu_uuid": _text("uuid"),
    "name gpu_name": _text("name"),
    "pci.bus_id gpu_bus_id": _text("bus_id"),
    "pci.device_id": _text("pci_device_id", lambda cell: f"{int(cell[:6], 16):04x}"),
    "driver_version": _text("driver"),
    "compute_cap": _quantity("compute_capability", {"": 1}),
    "utilization.gpu": _percent("util_pct"),
    "utilization.memory": _percent("memory_bus_pct"),
    "memory.used": _memory("memory_used_bytes"),
    "memory.free": _memory("memory_free_bytes"),
    "memory.total": _memory("memory_total_bytes"),
    "power.draw power.draw.average power.draw.instant": _quantity("power_w", {"W": 1}),
    "enforced.power.limit power.limit power.max_limit": _quantity("power_limit_w", {"W": 1}),
    "power.default_limit": _quantity("default_power_limit_w", {"W": 1}),
    "temperature.gpu": _quantity("temperature_c", {"C": 1, "°C": 1}),
    "temperature.memory": _quantity("memory_temperature_c", {"C": 1, "°C": 1}),
    "fan.speed": _percent("fan_pct"),
    "pstate": _text("pstate", lambda cell: int(cell.removeprefix("P")) % 16),
    "clocks.current.sm clocks.sm clocks.current.graphics clocks.gr": _count("sm_clock_mhz", "MHz"),
    "clocks.current.memory clocks.mem": _count("memory_clock_mhz", "MHz"),
    "clocks.max.sm": _count("max_sm_clock_mhz", "MHz"),
    "clocks_event_reasons.active clocks_throttle_reasons.active": _text(
        "throttle_mask", lambda cell: abs(int(cell, 0))
    ),
    "pcie.link.gen.current pcie.link.gen.gpucurrent": _count("pcie_gen"),
    "pcie.link.gen.max": _count("max_pcie_gen"),
    "pcie.link.width.current": _count("pcie_width"),
    "pcie.link.width.max": _count("max_pcie_width"),
    "ecc.errors.corrected.volatile.total": _count("ecc_corrected"),
    "ecc.errors.uncorrected.volatile.total": _count("ecc_uncorrected"),
    "mig.mode.current": _text("mig_mode", lambda cell: cell == "Enabled"),
    "sm_active": _fraction("sm_active_pct"),
    "tensor_active": _fraction("tensor_pct"),
    "dram_active": _fraction("dram_pct"),
}
# Where a log has several columns for one field, the spelling that comes first above wins.
COLUMNS = {name: column for names, column in _SPELLINGS.items() for name in names.split()}


def column_name(heading: str) -> str:
    return re.sub(r"\s*\[.*\]$", "", heading.strip()).lower()
