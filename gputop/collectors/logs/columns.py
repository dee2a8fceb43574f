"""The columns of `nvidia-smi --query-gpu`. Every other format maps its own column names onto these."""

import re
from functools import lru_cache

from gputop.collectors.logs.cells import (
    CELSIUS,
    FRACTION,
    MEMORY,
    MHZ,
    PERCENT,
    RATE,
    RECOVERY_ACTION,
    WATTS,
    Column,
    integer_column,
    text_column,
)
from gputop.samples import SMI_SLOWDOWNS

SLOWDOWN = "slowdown "  # a field named "slowdown 4" is the bit with value 4 in `throttle_mask`


def _read_flag(cell: str) -> bool:
    """Read a cell such as Active, Disabled or 0 as true or false."""
    if cell.lower() in ("active", "enabled", "yes", "true"):
        return True
    return cell.lower() not in ("not active", "disabled", "no", "false") and float(cell) > 0


def _read_mask(cell: str) -> int:
    """Read a 32-bit mask that is written in hexadecimal or decimal."""
    return int(cell, 16 if cell.lower().startswith("0x") else 10) % 2**32


def _read_pstate(cell: str) -> int | None:
    """Read a performance state, P0 to P15, as its number."""
    state = int(cell.upper().removeprefix("P"))
    return state if 0 <= state < 16 else None


_SPELLINGS = {
    "timestamp time": text_column("time_s"),
    "date": text_column("date"),
    "hostname host": text_column("host"),
    "index": integer_column("index"),
    "count": integer_column("count"),
    "uuid gpu_uuid": text_column("uuid"),
    "name gpu_name": text_column("name"),
    "pci.bus_id gpu_bus_id": text_column("bus_id"),
    "pci.device_id": text_column("pci_device_id", lambda cell: f"{int(cell.lower().removeprefix('0x')[:4], 16):04x}"),
    "driver_version": text_column("driver"),
    "compute_cap": Column("compute_capability", {"": 1}),
    "utilization.gpu gpu.load": Column("util_pct", PERCENT),
    "utilization.memory memory.controller.load": Column("memory_bus_pct", PERCENT),
    "utilization.encoder": Column("encoder_pct", PERCENT),
    "utilization.decoder": Column("decoder_pct", PERCENT),
    "memory.used memory.used.(dedicated)": integer_column("memory_used_bytes", MEMORY),
    "memory.free": integer_column("memory_free_bytes", MEMORY),
    "memory.total": integer_column("memory_total_bytes", MEMORY),
    "power.draw power.draw.average power.draw.instant board.power.draw": Column("power_w", WATTS),
    "enforced.power.limit power.limit power.max_limit": Column("power_limit_w", WATTS),
    "power.default_limit": Column("default_power_limit_w", WATTS),
    "temperature.gpu gpu.temperature": Column("temperature_c", CELSIUS),
    "temperature.memory": Column("memory_temperature_c", CELSIUS),
    "fan.speed": Column("fan_pct", PERCENT),
    "pstate": text_column("pstate", _read_pstate),
    "clocks.current.sm clocks.sm clocks.current.graphics clocks.gr gpu.clock": integer_column("sm_clock_mhz", MHZ),
    "clocks.current.memory clocks.mem": integer_column("memory_clock_mhz", MHZ),
    "clocks.max.sm clocks.max.graphics clocks.max.gr": integer_column("max_sm_clock_mhz", MHZ),
    "clocks.max.memory clocks.max.mem": integer_column("max_memory_clock_mhz", MHZ),
    "clocks_event_reasons.active clocks_throttle_reasons.active": text_column("throttle_mask", _read_mask),
    **{
        f"clocks_event_reasons.{name} clocks_throttle_reasons.{name}": text_column(f"{SLOWDOWN}{bit}", _read_flag)
        for name, bit in SMI_SLOWDOWNS.items()
    },
    "pcie.link.gen.current pcie.link.gen.gpucurrent": integer_column("pcie_gen"),
    "pcie.link.gen.max": integer_column("max_pcie_gen"),
    "pcie.link.width.current": integer_column("pcie_width"),
    "pcie.link.width.max": integer_column("max_pcie_width"),
    "ecc.errors.corrected.volatile.total": integer_column("ecc_corrected"),
    "ecc.errors.uncorrected.volatile.total": integer_column("ecc_uncorrected"),
    "remapped_rows.pending": text_column("remap_pending", _read_flag),
    "remapped_rows.failure": text_column("remap_failed", _read_flag),
    "mig.mode.current": text_column("mig_mode", _read_flag),
    "gpu_recovery_action": RECOVERY_ACTION,
    # What nvidia-smi's queries lack: DCGM's fractions, and traffic.
    **{f"{unit}_active": Column(f"{unit}_pct", FRACTION) for unit in ("tensor", "dram", "fp64", "fp32", "fp16")},
    "sm_active": Column("sm_active_pct", FRACTION),
    "sm_occupancy": Column("occupancy_pct", FRACTION),
    **{f"{link}.{way}": Column(f"{link}_{way}_mibs", RATE) for link in ("pcie", "nvlink") for way in ("rx", "tx")},
    "pcie.replays": integer_column("pcie_replays"),
}
# Where a log has several columns for one field, the spelling that comes first above wins. Those such as gpu.load and
# board.power.draw are GPU-Z's headings.
COLUMNS = {name: column for names, column in _SPELLINGS.items() for name in names.split()}
_UNIT_AT_END = re.compile(r"[\[(]([^\[\]()]*)[\])]$")
_UNIT_WORDS = {"": "", "pct": "%", "percent": "%"} | {unit: unit for unit in (*MEMORY, *PERCENT, *WATTS, *MHZ, "c")}
_BETWEEN_WORDS = re.compile(r"[ ._-]")
_NAME_AND_UNIT_BY_SPELLING = {
    _BETWEEN_WORDS.sub("", name) + ending: (name, unit)
    for name, column in COLUMNS.items()
    for ending, unit in _UNIT_WORDS.items()
    if not unit or unit in (column.units or ())
}


@lru_cache(1024)
def name_and_unit(heading: str) -> tuple[str, str]:
    """Return nvidia-smi's name for a heading, and its unit.

    `Memory Used (GiB)` and `memory_used_gib` both give ("memory.used", "gib"). An unknown name is only lower-cased.
    """
    name = heading[:100].strip().lstrip("# ").lower()
    bracketed_unit = _UNIT_AT_END.search(name)
    if bracketed_unit:
        name = name[: bracketed_unit.start()].strip()
    name, unit = _NAME_AND_UNIT_BY_SPELLING.get(_BETWEEN_WORDS.sub("", name), (name, ""))
    if bracketed_unit:
        unit = bracketed_unit[1].replace(" ", "")
    return name, unit


def column_of(heading: str) -> Column | None:
    """Return the column that a heading names, or None if its name or its unit is unknown."""
    name, unit = name_and_unit(heading)
    column = COLUMNS.get(name)
    if column is None:
        return None
    has_wrong_unit = column.units and unit and unit not in column.units
    return None if has_wrong_unit else column.with_default_unit(unit)
