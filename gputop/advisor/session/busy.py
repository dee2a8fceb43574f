"""A GPU's mean utilization and power without its idle spells, for a session in which it was mostly idle."""

from collections.abc import Sequence
from math import inf

from gputop.advisor.session.activity import IDLE_PCT
from gputop.advisor.session.history import Mean

LONGEST_GAP_S = 60  # a longer time without work ends a busy stretch, and a shorter one counts as part of it


class BusyStretches:
    """Running means over the stretches in which a GPU worked, with the short gaps inside them."""

    def __init__(self) -> None:
        self.util_pct, self.power_w = Mean(), Mean()
        self._worked_at_s = -inf
        self._gap: list[tuple[float, float | None]] = []  # the utilization and power of each reading since then

    def add(self, time_s: float, util_pct: float, power_w: float | None) -> None:
        """Add one reading. An idle one counts only if work follows it soon."""
        if util_pct > IDLE_PCT:
            for gap_util_pct, gap_power_w in self._gap:
                self.util_pct.add(gap_util_pct)
                self.power_w.add(gap_power_w)
            self._gap.clear()
            self.util_pct.add(util_pct)
            self.power_w.add(power_w)
            self._worked_at_s = time_s
        elif time_s - self._worked_at_s <= LONGEST_GAP_S:
            self._gap.append((util_pct, power_w))
        else:
            self._gap.clear()

    def extend(self, times: Sequence[float], utils_pct: Sequence[float], powers_w: Sequence[float]) -> None:
        """Add several readings, whose power is either all known or all None. This is quicker if all show work."""
        if self._gap or min(utils_pct) <= IDLE_PCT or powers_w[0] is None:
            for reading in zip(times, utils_pct, powers_w):
                self.add(*reading)
        else:
            self.util_pct.extend(utils_pct)
            self.power_w.extend(powers_w)
            self._worked_at_s = times[-1]
