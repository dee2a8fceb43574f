"""What the driver said of a card under the sustained load."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.session.hardware import Link, uses_pcie
from gputop.commands.bench.results import END_SHARE
from gputop.samples import Gpu, throttle_names


class Load(NamedTuple):
    readings: int
    util_pct: float | None
    power_w: float | None
    power_limit_w: float | None
    temperature_c: float | None  # the highest
    slowdown_temperature_c: float | None
    first_sm_clock_mhz: float | None
    last_sm_clock_mhz: float | None
    throttle_pct: dict[str, float] | None  # by reason: the share of the readings
    link: Link | None

    @property
    def power_headroom_w(self) -> float | None:
        return max(self.power_limit_w - self.power_w, 0) if self.power_limit_w and self.power_w else None

    @property
    def thermal_headroom_c(self) -> float | None:
        limit_c = self.slowdown_temperature_c
        return max(limit_c - self.temperature_c, 0) if limit_c and self.temperature_c else None


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def load_of(gpus: Sequence[Gpu]) -> Load | None:
    """Of one GPU, tick by tick."""
    readings = [gpu.reading for gpu in gpus if gpu.reading]
    if not readings:
        return None
    device, health = gpus[-1].device, gpus[-1].health
    utils, powers = _known(each.mean_util_pct for each in readings), _known(each.power_w for each in readings)
    clocks, masks = _known(each.sm_clock_mhz for each in readings), _known(each.throttle_mask for each in readings)
    reasons = Counter(name for mask in masks for name in throttle_names(int(mask)))
    end = max(round(END_SHARE * len(clocks)), 1)
    links = [
        Link(gpu.health.pcie_gen, gpu.health.pcie_width)
        for gpu in gpus
        if gpu.health.pcie_gen and gpu.health.pcie_width
    ]
    return Load(
        len(readings),
        round(fmean(utils), 1) if utils else None,
        round(median(powers), 1) if powers else None,
        health.power_limit_w,
        max(_known(each.temperature_c for each in readings), default=None),
        device.slowdown_temperature_c,
        median(clocks[:end]) if clocks else None,
        median(clocks[-end:]) if clocks else None,
        {name: round(100 * count / len(masks), 1) for name, count in reasons.most_common()} if masks else None,
        links[-1] if links and uses_pcie(device) else None,
    )
