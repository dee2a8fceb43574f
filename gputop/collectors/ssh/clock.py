"""A host's times on this machine's clock. Its steps are kept, since the network bends the times of arrival."""

import time

DRIFT = 0.001  # how fast two clocks may part: twice what NTP slews
LATE_S = 1  # lines that are later than this, yet come at their own pace, show a clock that was set back
LATE_LINES = 5

_WALL_OFFSET_S = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def now_s() -> float:
    """The wall clock, were it never set."""
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) + _WALL_OFFSET_S, 3)


class Skew:
    """The line that came the quickest gives the offset, so none is ever placed after its arrival."""

    def __init__(self) -> None:
        self.offset_s = 0.0
        self._last: tuple[float, float] | None = None
        self._late = 0

    def local_s(self, remote_s: float, arrived_s: float) -> float:
        offset_s = arrived_s - remote_s
        if self._last and (step_s := remote_s - self._last[0]) > 0:
            is_paced = step_s / 2 < arrived_s - self._last[1] < step_s * 2
            self._late = self._late + 1 if is_paced and offset_s - self.offset_s > LATE_S else 0
            if self._late < LATE_LINES:
                offset_s = min(offset_s, self.offset_s + DRIFT * step_s)
        self.offset_s, self._last = offset_s, (remote_s, arrived_s)
        return round(remote_s + offset_s, 3)
