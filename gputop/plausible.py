"""The plausible range of each field of a sample.

A driver call can succeed and still return garbage. A value out of range counts as unknown, and is never clamped.
"""

from functools import cache
from math import inf

_BY_NAME = {
    "fan_pct": (0, 200),  # fans may run above their nominal top speed
    "power_w": (0.01, 5000),  # a running GPU never draws nothing
    "power_limit_w": (1, 5000),
    "default_power_limit_w": (1, 5000),
    "memory_total_bytes": (1, 2**43),
    "slowdown_temperature_c": (40, 150),  # from Ada on the call may give a margin instead
    "pstate": (0, 15),
    "pcie_gen": (1, 10),
    "pcie_width": (1, 32),
}
_BY_UNIT = {"pct": (0, 100), "bytes": (0, 2**43), "c": (1, 150), "mhz": (0, 50_000), "mibs": (0, 4e6)}

# A GPU's draw passes its limit for moments, by up to about half. A faulty sensor is off by five times or more.
MAX_POWER_OVER_LIMIT = 2
MAX_LAPTOP_LIMIT_W = 175  # of the largest laptop GPUs, with their boost


@cache
def range_of(field: str) -> tuple[float, float]:
    """Return the lowest and highest plausible value of a sample's field, such as "power_w".

    A field with no range of its own gets that of the unit at the end of its name, or else any value from 0 up.
    """
    return _BY_NAME.get(field) or _BY_UNIT.get(field.rpartition("_")[2], (0, inf))


def plausible(field: str, value: float) -> bool:
    """Return whether `value` is finite and within the range of that field."""
    low, high = range_of(field)
    return low <= value <= high and value != inf


def highest_power_limit_w(name: str | None, *limits_w: float | None) -> float:
    """Return the highest of a GPU's known power limits, or else the most that its name allows, or else infinity."""
    return max(filter(None, limits_w), default=MAX_LAPTOP_LIMIT_W if "Laptop" in (name or "") else inf)
