"""What a GPU's clock, links and error counts were earlier in the session, to hold the present against."""

import re
from collections import deque
from math import inf
from typing import NamedTuple

from gputop.samples import FAULT_SLOWDOWN, Device, Health, Reading

LOADED_PCT = 30  # an idle card lowers its clock and its PCIe link to save power
HOT_C = 80  # no card slows down for heat below this
LOWERED_LIMIT_SHARE = 0.9  # of the default: boards of one model differ by a few percent
STUCK_CLOCK_SHARE, FULL_PCT = 0.5, 90  # only a light load lets a card halve its clock by choice
CLOCK_SMOOTHING = 0.1
LINK_HELD_S, DOZES_S = 11, 4  # the link is read every 5 s, and retrains only once the load has begun
FAR_BELOW_SHARE = 0.3  # many hosts give a card half its lanes, or one generation less, by design
REPLAYS_WINDOW_S = 60
XIDS_KEPT = 20
# Logs and older snapshots say nothing of how a GPU is attached, so there its name has to tell.
_NAMES_WITH_UNIFIED_MEMORY = re.compile(r"\b(?:GB10|Thor|Orin|Tegra)\b")
_NAMES_WITH_C2C = re.compile(r"\b(?:GH200|GB200|GB300)\b")


class Link(NamedTuple):
    gen: int
    width: int

    @property
    def mibs(self) -> float:
        """In one direction. A lane of generation 1 carries 250 MB/s, and each generation about doubles that."""
        return 238 * 2.0 ** (self.gen - 1) * self.width

    def is_far_below(self, rated: "Link") -> bool:
        return self.mibs <= FAR_BELOW_SHARE * rated.mibs

    def __str__(self) -> str:
        return f"gen {self.gen} x{self.width}"


class HardwareLog:
    def __init__(self) -> None:
        self.xids: deque[tuple[float, int | None]] = deque(maxlen=XIDS_KEPT)
        self.first_ecc_uncorrected: int | None = None
        self.free_clock_mhz: float | None = None  # under load, while nothing but the default power limit held it
        self.limit_lowered = False
        self.hindered_at_s = -inf  # something else last may have
        self.link: Link | None = None  # the last that held under load
        self.best_link: Link | None = None
        self.most_nvlinks = 0
        self._replays: deque[tuple[float, int]] = deque()
        self._health: Health | None = None
        self._trial: tuple[Link, float] | None = None  # a link under load, and since when
        self._loaded_at_s = 0.0

    def add(self, time_s: float, health: Health, reading: Reading, working_pct: float | None) -> None:
        """`working_pct` is the utilization, unless the GPU rests or waits."""
        if health is not self._health:
            self._add_health(time_s, health)
        mask, clock_mhz = reading.throttle_mask, reading.sm_clock_mhz
        braked = (reading.temperature_c or 0) >= HOT_C if mask is None else mask & FAULT_SLOWDOWN
        slow = clock_mhz and clock_mhz <= STUCK_CLOCK_SHARE * (self.free_clock_mhz or 0)
        if hindered := braked or self.limit_lowered or (slow and (reading.util_pct or 0) >= FULL_PCT):
            self.hindered_at_s = time_s
        if working_pct is None or working_pct < LOADED_PCT:
            if self._trial and time_s - self._loaded_at_s > DOZES_S:
                self._trial = None
            return
        self._loaded_at_s = time_s
        if clock_mhz and not hindered:
            free_mhz = self.free_clock_mhz or clock_mhz
            self.free_clock_mhz = free_mhz + CLOCK_SMOOTHING * (clock_mhz - free_mhz)
        if health.pcie_gen and health.pcie_width:
            self._add_link(time_s, health.pcie_gen, health.pcie_width)

    def _add_link(self, time_s: float, gen: int, width: int) -> None:
        if self._trial is None or self._trial[0] != (gen, width):
            link = Link(gen, width)
            self._trial = link, time_s
            self.best_link = max(self.best_link or link, link, key=lambda each: each.mibs)
        if time_s - self._trial[1] >= LINK_HELD_S:
            self.link = self._trial[0]

    def _add_health(self, time_s: float, health: Health) -> None:
        self._health = health
        if self.first_ecc_uncorrected is None:
            self.first_ecc_uncorrected = health.ecc_uncorrected
        self.most_nvlinks = max(self.most_nvlinks, health.nvlinks or 0)
        if health.pcie_replays is not None and (not self._replays or health.pcie_replays != self._replays[-1][1]):
            self._replays.append((time_s, health.pcie_replays))
            while len(self._replays) > 1 and self._replays[1][0] < time_s - REPLAYS_WINDOW_S:
                self._replays.popleft()

    def add_xid(self, time_s: float, code: int | None) -> None:
        """Keep only the latest of each code, so that a storm of one cannot push a worse one out."""
        self.xids = deque((*(each for each in self.xids if each[1] != code), (time_s, code)), maxlen=XIDS_KEPT)

    def recent_replays(self, time_s: float) -> int:
        """PCIe packets that had to be sent again, in the last minute."""
        counts = [count for _, count in self._replays]
        older = sum(at_s < time_s - REPLAYS_WINDOW_S for at_s, _ in self._replays)
        return max(counts[-1] - counts[max(older - 1, 0)], 0) if counts else 0


def is_limit_lowered(health: Health, default_w: float | None) -> bool:
    return bool(health.power_limit_w and default_w and health.power_limit_w < LOWERED_LIMIT_SHARE * default_w)


def shares_host_memory(device: Device) -> bool:
    return bool(device.unified_memory or _NAMES_WITH_UNIFIED_MEMORY.search(device.name or ""))


def uses_pcie(device: Device) -> bool:
    """Return whether data reaches the GPU over PCIe. If it does not, the driver's figures are of a dummy link."""
    has_c2c = device.c2c or _NAMES_WITH_C2C.search(device.name or "")
    return not (has_c2c or shares_host_memory(device))
