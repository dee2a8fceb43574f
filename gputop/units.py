"""Numbers written for people to read. An unknown one is written as a dash, never as zero."""

import math
import re
import time
from collections.abc import Iterable

MIB = 2**20
GIB = 2**30
UNKNOWN = "–"
MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86400
_JOULES_PER_WH = 3600
_ROUNDS_TO_1000 = 999.5  # from here on, a number is written in the next larger unit
_SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def number(value: float | None, unit: str = "", digits: int = 0) -> str:
    """Write a number with thousands separators and `digits` decimals, followed by `unit`."""
    return UNKNOWN if value is None else f"{value:,.{digits}f}{unit}"


def percent(value: float | None) -> str:
    return number(value, "%")


def gib(value_bytes: float | None) -> str:
    """Write a size in bytes as GiB, without the unit and in at most four characters."""
    if value_bytes is None:
        return UNKNOWN
    value = value_bytes / GIB
    return f"{value:.1f}" if value < 99.95 else f"{value:.0f}"


def size(value_bytes: float | None) -> str:
    """Write a size in bytes with the unit that suits it: "12 KiB", "340 MiB" or "26.8 GiB"."""
    if value_bytes is None:
        return UNKNOWN
    if 0 < value_bytes < _ROUNDS_TO_1000 * 1024:
        return f"{max(value_bytes / 1024, 1):.0f} KiB"
    return f"{value_bytes / MIB:.0f} MiB" if value_bytes < _ROUNDS_TO_1000 * MIB else f"{gib(value_bytes)} GiB"


def rate(mib_per_s: float | None) -> str:
    """Write a transfer rate, such as "340 MiB/s"."""
    return UNKNOWN if mib_per_s is None else f"{size(mib_per_s * MIB)}/s"


def watts(power_w: float | None) -> str:
    """Write a power as "350 W" or "2.1 kW"."""
    if power_w is not None and power_w >= _ROUNDS_TO_1000:
        return f"{power_w / 1000:.1f} kW"
    return number(power_w, " W")


def watt_hours(energy_j: float | None) -> str:
    """Write an energy in joules as "12.5 Wh" or "1.25 kWh"."""
    if energy_j is None:
        return UNKNOWN
    energy_wh = energy_j / _JOULES_PER_WH
    return f"{energy_wh / 1000:,.2f} kWh" if energy_wh >= 1000 else f"{energy_wh:.1f} Wh"


def dollars(usd: float | None) -> str:
    """Write an amount of money with cents below $100, and without them from there on."""
    if usd is None:
        return UNKNOWN
    return f"${usd:,.2f}" if usd < 99.995 else f"${usd:,.0f}"


def small_dollars(usd: float | None) -> str:
    """Write an amount of money with three significant digits if it is under a dollar, such as "$0.00412"."""
    if not usd or usd >= 1:
        return dollars(usd)
    decimals = 2 - math.floor(math.log10(usd))
    return f"${usd:.{decimals}f}"


def duration(seconds: float | None) -> str:
    """Write a duration for a sentence: "45 s", "6 min", "3.2 h" or "4.0 days"."""
    if seconds is None:
        return UNKNOWN
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * MINUTE_S:
        return f"{seconds / MINUTE_S:.0f} min"
    return f"{seconds / HOUR_S:.1f} h" if seconds < 2 * DAY_S else f"{seconds / DAY_S:.1f} days"


def short_time(seconds: float | None) -> str:
    """Write a short duration, such as that of a training step: "0.42 ms", "21.3 ms" or "1.25 s"."""
    if seconds is None or seconds >= 90:
        return duration(seconds)
    return f"{three_digits(1000 * seconds)} ms" if seconds < 0.9995 else f"{three_digits(seconds)} s"


def three_digits(value: float) -> str:
    """Write a number with fewer decimals the larger it is: "1.25", "12.5", "125" or "1,250"."""
    if value < 9.995:
        return f"{value:,.2f}"
    return f"{value:.1f}" if value < 99.95 else f"{value:,.0f}"


def flops(tflops: float) -> str:
    """Write a rate in TFLOPS with the prefix that suits it, down to MFLOPS."""
    if tflops >= 1:
        return f"{three_digits(tflops)} TFLOPS"
    return f"{three_digits(1e3 * tflops)} GFLOPS" if tflops >= 1e-3 else f"{three_digits(1e6 * tflops)} MFLOPS"


def large(value: float | None, unit: str = "") -> str:
    """Write a number with three digits and an SI prefix: "151", "77.3k" or "124M"."""
    if value is None:
        return UNKNOWN
    for power in range(len(_SI_PREFIXES) - 1, 0, -1):
        if value >= 0.9995 * 1000**power:  # so that 999,600 is "1.00M" and not "1,000k"
            return three_digits(value / 1000**power) + _SI_PREFIXES[power] + unit
    return (f"{value:.0f}" if value == int(value) else three_digits(value)) + unit


def amount(value: float | None) -> str:
    """Write a count of parameters or tokens, with B for a billion: "124M" or "7.00B"."""
    return large(value).replace("G", "B")


def length(seconds: float, counts_readings: bool) -> str:
    """Write a duration or, with `counts_readings`, a number of readings.

    A log with no timestamps and no known interval is loaded with one reading to each "second".
    """
    return count(round(seconds), "reading") if counts_readings else duration(seconds)


def elapsed(seconds: float | None) -> str:
    """Write a duration for a table's column, in its two largest units: "45s", "6m02", "3h12" or "4d01"."""
    if seconds is None:
        return UNKNOWN
    whole_s = max(int(seconds), 0)
    for letter, unit_s, smaller_unit_s in (("d", DAY_S, HOUR_S), ("h", HOUR_S, MINUTE_S), ("m", MINUTE_S, 1)):
        if whole_s >= unit_s:
            return f"{whole_s // unit_s}{letter}{whole_s % unit_s // smaller_unit_s:02}"
    return f"{whole_s}s"


def clock(time_s: float, utc_offset_s: int) -> str:
    """Write a Unix time as HH:MM:SS in the zone with that offset."""
    return time.strftime("%H:%M:%S", time.gmtime(time_s + utc_offset_s))


def count(n: int, noun: str) -> str:
    """Write a number with a noun that agrees with it: "1 step", "2 steps" or "2 passes"."""
    if n == 1:
        return f"{n} {noun}"
    return f"{n:,} {noun}es" if noun.endswith("s") else f"{n:,} {noun}s"


def index_ranges(indices: list[int]) -> str:
    """Write indices with consecutive ones as ranges: [0, 1, 2, 5] becomes "0-2,5"."""
    present = set(indices)
    firsts = sorted(i for i in present if i - 1 not in present)
    lasts = sorted(i for i in present if i + 1 not in present)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))


def gpus_are(indices: Iterable[int], verb: str = "is", plural: str = "are") -> str:
    """Write the start of a sentence about GPUs, with the verb in agreement: "GPU 3 is" or "GPUs 0-2 are"."""
    distinct = list(set(indices))
    return f"GPU {distinct[0]} {verb}" if len(distinct) == 1 else f"GPUs {index_ranges(distinct)} {plural}"


def natural_order(name: str) -> str:
    """Return a sort key that puts "node2" before "node10"."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
