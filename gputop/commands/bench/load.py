"""Summarize the driver's readings of a card during the sustained test."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.session.hardware import Link, uses_pcie
from gputop.commands.bench.results import start_and_end
from gputop.samples import Gpu, Reading, throttle_names


class SustainedLoad(NamedTuple):
    """How a card behaved during the sustained test. The field names are keys of the JSON."""

    readings: int
    util_pct: float | None  # the mean
    power_w: float | None  # the median
    power_limit_w: float | None
    temperature_c: float | None  # the highest
    slowdown_temperature_c: float | None
    first_sm_clock_mhz: float | None
    last_sm_clock_mhz: float | None
    throttle_pct: dict[str, float] | None  # by reason: the share of the readings
    link: Link | None

    @property
    def power_headroom_w(self) -> float | None:
        """How far its power was under its limit."""
        return max(self.power_limit_w - self.power_w, 0) if self.power_limit_w and self.power_w else None

    @property
    def thermal_headroom_c(self) -> float | None:
        """How far its highest temperature was under the one at which it throttles."""
        limit_c = self.slowdown_temperature_c
        return max(limit_c - self.temperature_c, 0) if limit_c and self.temperature_c else None


def summarize_load(history: Sequence[Gpu]) -> SustainedLoad | None:
    """Summarize one GPU's state at successive samples. Return None if it has no readings."""
    readings = [gpu.reading for gpu in history if gpu.reading]
    if not readings:
        return None
    utils_pct = _without_none(reading.mean_util_pct for reading in readings)
    powers_w = _without_none(reading.power_w for reading in readings)
    temperatures_c = _without_none(reading.temperature_c for reading in readings)
    clocks_mhz = _without_none(reading.sm_clock_mhz for reading in readings)
    first_clock_mhz, last_clock_mhz = start_and_end(clocks_mhz) if clocks_mhz else (None, None)
    latest = history[-1]
    return SustainedLoad(
        readings=len(readings),
        util_pct=round(fmean(utils_pct), 1) if utils_pct else None,
        power_w=round(median(powers_w), 1) if powers_w else None,
        power_limit_w=latest.health.power_limit_w,
        temperature_c=max(temperatures_c, default=None),
        slowdown_temperature_c=latest.device.slowdown_temperature_c,
        first_sm_clock_mhz=first_clock_mhz,
        last_sm_clock_mhz=last_clock_mhz,
        throttle_pct=_throttle_pct(readings),
        link=_latest_link(history) if uses_pcie(latest.device) else None,
    )


def _without_none(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _throttle_pct(readings: Sequence[Reading]) -> dict[str, float] | None:
    """Return the percentage of readings with each throttle reason, the most common first, or None if none tells."""
    masks = [reading.throttle_mask for reading in readings if reading.throttle_mask is not None]
    if not masks:
        return None
    counts = Counter(name for mask in masks for name in throttle_names(mask))
    return {name: round(100 * count / len(masks), 1) for name, count in counts.most_common()}


def _latest_link(history: Sequence[Gpu]) -> Link | None:
    """Return the PCIe link from the last sample that has both its generation and its width."""
    for gpu in reversed(history):
        if gpu.health.pcie_gen and gpu.health.pcie_width:
            return Link(gpu.health.pcie_gen, gpu.health.pcie_width)
    return None
