"""Convert a remote host's times to this machine's clock.

The spacing of the host's own times is kept, since network delays distort the times of arrival.
"""

import time

MAX_DRIFT = 0.001  # seconds per second by which two clocks may drift apart: twice what NTP slews
# Samples that are this late, yet arrive at their usual pace this many times in a row, show a clock that was set back.
LATE_S = 1
LATE_SAMPLES = 5

_BOOT_TIME_S = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def now_s() -> float:
    """Return the Unix time, ignoring any change to the system clock since gputop started."""
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) + _BOOT_TIME_S, 3)


class ClockSkew:
    """Estimates the offset of one host's clock from the sample that arrived with the least delay.

    So no sample is ever dated after its arrival.
    """

    def __init__(self) -> None:
        self.offset_s = 0.0  # the local clock minus the remote one
        self._last_remote_s: float | None = None
        self._last_arrived_s = 0.0
        self._late_in_a_row = 0

    def local_time_s(self, remote_s: float, arrived_s: float) -> float:
        """Update the clock offset from a sample's remote time and its time of arrival, and return its local time.

        Network delay only makes the offset look larger, so the offset may fall at once but rise only as fast as clocks
        drift. Several late samples in a row at the usual pace show that the remote clock was set back, and the offset
        then jumps.
        """
        offset_s = arrived_s - remote_s
        if self._last_remote_s is not None and remote_s > self._last_remote_s:
            step_s = remote_s - self._last_remote_s
            is_at_usual_pace = step_s / 2 < arrived_s - self._last_arrived_s < step_s * 2
            is_late = offset_s - self.offset_s > LATE_S
            self._late_in_a_row = self._late_in_a_row + 1 if is_at_usual_pace and is_late else 0
            if self._late_in_a_row < LATE_SAMPLES:
                offset_s = min(offset_s, self.offset_s + MAX_DRIFT * step_s)
        self.offset_s, self._last_remote_s, self._last_arrived_s = offset_s, remote_s, arrived_s
        return round(remote_s + offset_s, 3)
