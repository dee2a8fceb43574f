"""A GPU's clock, links and error counts earlier in the session, for the rules to compare the present with."""

import re
from collections import deque
from math import inf
from typing import Literal, NamedTuple

from gputop.samples import FAULT_SLOWDOWN, POWER_CAP, Device, Health, Reading

LOADED_PCT = 30  # an idle card lowers its clock and its PCIe link to save power
HOT_C = 80  # no card slows down for heat below this
LOWERED_LIMIT_SHARE = 0.9  # of the default: boards of one model differ by a few percent
STUCK_CLOCK_SHARE, FULL_PCT = 0.5, 90  # only a light load lets a card halve its clock by choice
# A clock is pinned at these shares of the rated one. A T4 at its default power limit still keeps over a third.
IDLE_CLOCK_SHARE, CAPPED_CLOCK_SHARE = 0.27, 0.8
PINNED_LOAD_PCT = 80  # under a lighter load, the driver may choose a low clock
FAR_UNDER_LIMIT_SHARE = 0.75  # of the power limit: a GPU that its limit holds back draws nearly all of it
USUAL_SHARE_OF_MAX_CLOCK = 0.75  # stands in for the boost clock. A GeForce never reaches the driver's maximum
FIRST_IDLE_PSTATE = 5  # CUDA work runs in P0 to P3
CLOCK_SMOOTHING = 0.1  # the weight of each new reading in the moving average
LINK_HELD_S = 11  # the link is read every 5 s, and retrains only once the load has begun
LINK_SLEEPS_S = 4  # after this long without load, the link may have slowed down to save power
FAR_BELOW_SHARE = 0.3  # many hosts give a card half its lanes, or one generation less, by design
REPLAYS_WINDOW_S = 60
XIDS_KEPT = 20
# Logs and older snapshots say nothing of how a GPU is attached, so there its name has to tell.
_NAMES_WITH_UNIFIED_MEMORY = re.compile(r"\b(?:GB10|Thor|Orin|Tegra)\b")
_NAMES_WITH_C2C = re.compile(r"\b(?:GH200|GB200|GB300)\b")

PinnedBy = Literal["power-cap", "idle-state", "unknown"]


class Link(NamedTuple):
    """A PCIe link's generation and number of lanes."""

    gen: int
    width: int

    @property
    def mibs(self) -> float:
        """The bandwidth in one direction. A lane of generation 1 carries 238 MiB/s, and each generation doubles it."""
        return 238 * 2.0 ** (self.gen - 1) * self.width

    def is_far_below(self, rated: "Link") -> bool:
        """Return whether this link is so much slower than `rated` that the host's design cannot explain it."""
        return self.mibs <= FAR_BELOW_SHARE * rated.mibs

    def __str__(self) -> str:
        return f"gen {self.gen} x{self.width}"


class _ReplayCount(NamedTuple):
    """The driver's count of PCIe packets that were sent again, from the time at which it changed to that."""

    time_s: float
    total: int


class HardwareLog:
    """One GPU's Xid errors, normal clock, best links and error counts during a session."""

    def __init__(self) -> None:
        self.xids: deque[tuple[float, int | None]] = deque(maxlen=XIDS_KEPT)  # the time and the code of each
        self.first_ecc_uncorrected: int | None = None
        self.unthrottled_clock_mhz: float | None = None  # under load, while nothing but the default power limit held it
        self.limit_lowered = False
        self.pinned_by: PinnedBy | None = None  # what held its clock far too low, when that last happened under load
        self.pinned_at_s = -inf
        self.rated_clock_mhz: float | None = None
        self._power_limit_w: float | None = None
        self.throttled_at_s = -inf  # when heat, a power brake, a lowered limit or a stuck clock last slowed it
        self.link: Link | None = None  # the last that held under load
        self.best_link: Link | None = None
        self.most_nvlinks = 0
        self._replays: deque[_ReplayCount] = deque()
        self._health: Health | None = None
        self._loaded_link: Link | None = None  # the link under the present load, which may not have held yet
        self._loaded_link_since_s = 0.0
        self._loaded_at_s = 0.0

    def set_ratings(self, device: Device, boost_mhz: float | None, power_limit_w: float | None) -> None:
        """Set what the GPU should reach under load. `boost_mhz` is the catalog's boost clock, if it has one."""
        max_mhz = device.max_sm_clock_mhz
        if boost_mhz:
            self.rated_clock_mhz = min(boost_mhz, max_mhz or inf)
        else:
            self.rated_clock_mhz = max_mhz and USUAL_SHARE_OF_MAX_CLOCK * max_mhz
        self._power_limit_w = power_limit_w

    def add(self, time_s: float, health: Health, reading: Reading, working_pct: float | None) -> None:
        """Note any throttling in a reading and, if the GPU is under load, its normal clock and its PCIe link.

        `working_pct` is the utilization, or None if the GPU is not working. Without load, a GPU lowers its clock and
        its link to save power, so those readings say nothing about either.
        """
        if health is not self._health:
            self._add_health(time_s, health)
        is_throttled = self.limit_lowered or self._shows_throttling(reading)
        pinned_by = self._what_pins_the_clock(health, reading)
        if pinned_by and (reading.mean_util_pct or 0) >= PINNED_LOAD_PCT:
            self.pinned_by, self.pinned_at_s, is_throttled = pinned_by, time_s, True
        if is_throttled:
            self.throttled_at_s = time_s
        if working_pct is None or working_pct < LOADED_PCT:
            if time_s - self._loaded_at_s > LINK_SLEEPS_S:
                self._loaded_link = None
            return
        self._loaded_at_s = time_s
        if reading.sm_clock_mhz and not (is_throttled or pinned_by):
            average_mhz = self.unthrottled_clock_mhz or reading.sm_clock_mhz
            self.unthrottled_clock_mhz = average_mhz + CLOCK_SMOOTHING * (reading.sm_clock_mhz - average_mhz)
        if health.pcie_gen and health.pcie_width:
            self._add_link(time_s, health.pcie_gen, health.pcie_width)

    def _shows_throttling(self, reading: Reading) -> bool:
        """Return whether heat or a power brake may be slowing the GPU, or its clock is stuck low under full load."""
        if reading.throttle_mask is None:
            if (reading.temperature_c or 0) >= HOT_C:
                return True
        elif reading.throttle_mask & FAULT_SLOWDOWN:
            return True
        if not (reading.sm_clock_mhz and self.unthrottled_clock_mhz):
            return False
        return (
            reading.sm_clock_mhz <= STUCK_CLOCK_SHARE * self.unthrottled_clock_mhz
            and (reading.util_pct or 0) >= FULL_PCT
        )

    def _what_pins_the_clock(self, health: Health, reading: Reading) -> PinnedBy | None:
        """Return what holds the clock far below its rating, unless heat, a brake or the power limit explains that."""
        if not (reading.sm_clock_mhz and self.rated_clock_mhz):
            return None
        clock_share, mask = reading.sm_clock_mhz / self.rated_clock_mhz, reading.throttle_mask
        if clock_share > CAPPED_CLOCK_SHARE:
            return None
        may_be_hot = mask is None and (reading.temperature_c or 0) >= HOT_C
        if may_be_hot or (mask or 0) & FAULT_SLOWDOWN:
            return None
        has_power_to_spare = (reading.power_w or inf) < FAR_UNDER_LIMIT_SHARE * (self._power_limit_w or 0)
        is_at_idle_speed = clock_share <= IDLE_CLOCK_SHARE and not self.limit_lowered
        if (mask or 0) & POWER_CAP:
            return "power-cap" if has_power_to_spare or is_at_idle_speed else None
        if clock_share > STUCK_CLOCK_SHARE:
            return None
        if is_in_idle_state(health):
            return "idle-state"
        return "unknown" if has_power_to_spare or is_at_idle_speed else None

    def _add_link(self, time_s: float, gen: int, width: int) -> None:
        """Record the PCIe link seen under load. It becomes `link` once it has held for long enough."""
        if self._loaded_link != (gen, width):
            link = self._loaded_link = Link(gen, width)
            self._loaded_link_since_s = time_s
            if self.best_link is None or link.mibs > self.best_link.mibs:
                self.best_link = link
        if time_s - self._loaded_link_since_s >= LINK_HELD_S:
            self.link = self._loaded_link

    def _add_health(self, time_s: float, health: Health) -> None:
        """Record the first ECC count, the most NVLinks seen, and the last minute's counts of PCIe replays."""
        self._health = health
        if self.first_ecc_uncorrected is None:
            self.first_ecc_uncorrected = health.ecc_uncorrected
        self.most_nvlinks = max(self.most_nvlinks, health.nvlinks or 0)
        if health.pcie_replays is not None and (not self._replays or health.pcie_replays != self._replays[-1].total):
            self._replays.append(_ReplayCount(time_s, health.pcie_replays))
            # One count from before the window stays, as the baseline.
            while len(self._replays) > 1 and self._replays[1].time_s < time_s - REPLAYS_WINDOW_S:
                self._replays.popleft()

    def add_xid(self, time_s: float, code: int | None) -> None:
        """Record an Xid error. Only the latest of each code is kept, so that a storm cannot push a worse one out."""
        others = [(other_s, other_code) for other_s, other_code in self.xids if other_code != code]
        self.xids = deque([*others, (time_s, code)], maxlen=XIDS_KEPT)

    def recent_replays(self, time_s: float) -> int:
        """Return how many PCIe packets had to be sent again in the last minute."""
        if not self._replays:
            return 0
        before_window = [count for count in self._replays if count.time_s < time_s - REPLAYS_WINDOW_S]
        baseline = before_window[-1] if before_window else self._replays[0]
        return max(self._replays[-1].total - baseline.total, 0)


def is_limit_lowered(health: Health, default_w: float | None) -> bool:
    """Return whether the power limit has been set well below the card's default."""
    return bool(health.power_limit_w and default_w and health.power_limit_w < LOWERED_LIMIT_SHARE * default_w)


def is_in_idle_state(health: Health) -> bool:
    """Return whether the GPU is in a power-saving state such as P8, which lowers its clocks and its PCIe generation."""
    return (health.pstate or 0) >= FIRST_IDLE_PSTATE


def shares_host_memory(device: Device) -> bool:
    """Return whether the GPU has no memory of its own, and uses the host's."""
    return bool(device.unified_memory or _NAMES_WITH_UNIFIED_MEMORY.search(device.name or ""))


def uses_pcie(device: Device) -> bool:
    """Return whether data reaches the GPU over PCIe. If it does not, the driver's figures are of a dummy link."""
    has_c2c = device.c2c or _NAMES_WITH_C2C.search(device.name or "")
    return not (has_c2c or shares_host_memory(device))
