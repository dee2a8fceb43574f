"""Numbers as people read them. An unknown one is a dash, never zero."""

import math
import re
import time
from collections.abc import Iterable

MIB = 2**20
GIB = 2**30
UNKNOWN = "–"


def number(value: float | None, unit: str = "", digits: int = 0) -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}{unit}"


def percent(value: float | None) -> str:
    return number(value, "%")


def gib(value_bytes: float | None) -> str:
    """GiB without the unit, in at most four characters."""
    if value_bytes is None:
        return UNKNOWN
    value = value_bytes / GIB
    return f"{value:.1f}" if value < 99.95 else f"{value:.0f}"


def size(value_bytes: float | None) -> str:
    if value_bytes is None:
        return UNKNOWN
    if 0 < value_bytes < 999.5 * 1024:
        return f"{max(value_bytes / 1024, 1):.0f} KiB"
    return f"{value_bytes / MIB:.0f} MiB" if value_bytes < 999.5 * MIB else f"{gib(value_bytes)} GiB"


def rate(mib_per_s: float | None) -> str:
    return UNKNOWN if mib_per_s is None else f"{size(mib_per_s * MIB)}/s"


def watts(power_w: float | None) -> str:
    return f"{power_w / 1000:.1f} kW" if power_w is not None and power_w >= 999.5 else number(power_w, " W")


def watt_hours(energy_j: float | None) -> str:
    if energy_j is None:
        return UNKNOWN
    return f"{energy_j / 3.6e6:,.2f} kWh" if energy_j >= 3.6e6 else f"{energy_j / 3600:.1f} Wh"


def dollars(usd: float | None) -> str:
    return UNKNOWN if usd is None else f"${usd:,.2f}" if usd < 99.995 else f"${usd:,.0f}"


def duration(seconds: float | None) -> str:
    """For sentences: 45 s, 6 min, 3.2 h, 4.0 days."""
    if seconds is None:
        return UNKNOWN
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


def short_time(seconds: float | None) -> str:
    """For steps: 0.42 ms, 21.3 ms, 1.25 s."""
    if seconds is None or seconds >= 90:
        return duration(seconds)
    return f"{three_digits(1000 * seconds)} ms" if seconds < 0.9995 else f"{three_digits(seconds)} s"


def three_digits(value: float) -> str:
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def flops(tflops: float) -> str:
    if tflops >= 1:
        return f"{three_digits(tflops)} TFLOPS"
    return f"{three_digits(1e3 * tflops)} GFLOPS" if tflops >= 1e-3 else f"{three_digits(1e6 * tflops)} MFLOPS"


def large(value: float | None, unit: str = "") -> str:
    """151, 77.3k, 124M."""
    if value is None:
        return UNKNOWN
    power = next((power for power in range(6, 0, -1) if value >= 0.9995 * 1000**power), 0)
    digits = f"{value:.0f}" if power == 0 and value == int(value) else three_digits(value / 1000**power)
    return digits + " kMGTPE"[power].strip() + unit


def amount(value: float | None) -> str:
    """Of parameters or tokens: 124M, 7.00B."""
    return large(value).replace("G", "B")


def length(seconds: float, counts_readings: bool) -> str:
    """Return a duration. In a log whose interval is unknown, time only counts readings, so it is given in those."""
    return count(round(seconds), "reading") if counts_readings else duration(seconds)


def elapsed(seconds: float | None) -> str:
    """For columns: 45s, 6m02, 3h12, 4d01."""
    if seconds is None:
        return UNKNOWN
    whole = max(int(seconds), 0)
    for unit, length, part in (("d", 86400, 3600), ("h", 3600, 60), ("m", 60, 1)):
        if whole >= length:
            return f"{whole // length}{unit}{whole % length // part:02}"
    return f"{whole}s"


def clock(time_s: float, utc_offset_s: int) -> str:
    return time.strftime("%H:%M:%S", time.gmtime(time_s + utc_offset_s))


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" + ("" if n == 1 else "es" if noun.endswith("s") else "s")


def index_ranges(indices: list[int]) -> str:
    """[0, 1, 2, 5] is 0-2,5."""
    present = set(indices)
    firsts = sorted(i for i in present if i - 1 not in present)
    lasts = sorted(i for i in present if i + 1 not in present)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts))


def gpus_are(indices: Iterable[int], verb: str = "is", plural: str = "are") -> str:
    distinct = list(set(indices))
    return f"GPU {distinct[0]} {verb}" if len(distinct) == 1 else f"GPUs {index_ranges(distinct)} {plural}"


def natural_order(name: str) -> str:
    """A key that sorts node2 before node10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def small_dollars(usd: float | None) -> str:
    """With three digits, however little it is."""
    return f"${usd:.{2 - math.floor(math.log10(usd))}f}" if usd and usd < 1 else dollars(usd)
