"""The time axis that all of a host's charts share, and times in words."""

import time
from math import ceil

from gputop import units
from gputop.advisor.session.session import Session
from gputop.render.timeline import TICK_STEPS_S

MAX_TICKS = 7
# Unix times outside this range are not dates: a log's clock may count from its own start, or from boot.
EARLIEST_DATE_S, LATEST_DATE_S = 1e8, 1e11


class TimeAxis:
    """Places times along a session, and writes them: by the host's clock if known, else as time since the start."""

    def __init__(self, session: Session) -> None:
        origin = session.origin
        self.began_s, self.span_s = session.began_s, session.duration_s
        self.clock_assumed = origin.clock_assumed
        self.has_only_reading_numbers = origin.interval_unknown
        self.has_date = not origin.date_order_unknown
        has_real_times = EARLIEST_DATE_S < session.began_s <= session.time_s < LATEST_DATE_S
        self.has_clock = has_real_times and not origin.clock_assumed
        # Ticks fall on round times counted from this one: local midnight, or else the start of the session.
        self._zero_s = -session.host.utc_offset_s if self.has_clock else session.began_s
        self._is_within_one_day = self.clock(session.began_s, "%F") == self.clock(session.time_s, "%F")

    def pct(self, time_s: float) -> float:
        """Return a time's position along the axis, from 0 to 100. A session of one instant lies in the middle."""
        if self.span_s <= 0:
            return 50
        return round(min(max(100 * (time_s - self.began_s) / self.span_s, 0), 100), 2)

    def clock(self, time_s: float, pattern: str) -> str:
        """Write a time in the host's zone by a `strftime` pattern, or nothing if the session has no real clock."""
        return time.strftime(pattern, time.gmtime(time_s - self._zero_s)) if self.has_clock else ""

    def words(self, time_s: float) -> str:
        """Write a time by the clock, or else as the time since the start. A log without times gets "reading 12"."""
        if self.has_only_reading_numbers:
            return f"reading {round(time_s - self.began_s) + 1:,}"
        if self.has_clock:
            return self.clock(time_s, "%H:%M:%S" if self._is_within_one_day else "%b %d %H:%M:%S")
        elapsed = units.elapsed(time_s - self.began_s)
        return f"~{elapsed}" if self.clock_assumed else elapsed

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position in percent and the label of each tick. Ticks fall on round times."""
        if self.span_s <= 0:
            return [(self.pct(self.began_s), self.words(self.began_s))]
        whole_days_s = units.DAY_S * ceil(self.span_s / MAX_TICKS / units.DAY_S)  # if no fixed step is long enough
        step_s = next(step_s for step_s in (1, 2, *TICK_STEPS_S, whole_days_s) if self.span_s / step_s <= MAX_TICKS)
        first_s = self._zero_s + ceil((self.began_s - self._zero_s) / step_s) * step_s
        count = int((self.began_s + self.span_s - first_s) // step_s) + 1
        times_s = [first_s + tick * step_s for tick in range(count)] or [self.began_s]
        return [(self.pct(time_s), self._tick_label(time_s, step_s)) for time_s in times_s]

    def _tick_label(self, time_s: float, step_s: float) -> str:
        """Label a tick: with seconds if ticks are under a minute apart, and with the date if it falls on midnight."""
        if not self.has_clock:
            return self.words(time_s)
        if step_s < units.MINUTE_S:
            return self.clock(time_s, "%H:%M:%S")
        is_midnight = round(time_s - self._zero_s) % units.DAY_S == 0
        return self.clock(time_s, "%b %d" if is_midnight and self.has_date else "%H:%M")
