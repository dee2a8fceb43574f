"""Measure a job's steps per second from the times at which its steps were written."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

WINDOW_S = 600  # long enough to include the usual evaluations and saves, which count towards the time left
POINTS_KEPT, LEAST_POINTS = 400, 3
STATED_KEPT = 21
LEAST_SPAN_S = 3  # a shorter time between two writes gives no rate
TRUSTED_SPAN_S = 10  # until then, a rate that the job prints is the better one
LEAST_ERROR_PCT = 5
UNCHECKED_ERROR_PCT = 25  # of a rate that was printed or seen only briefly, and so leaves out the job's pauses


class Rate(NamedTuple):
    """A job's steps per second, and how far the rest of the job may be from that."""

    steps_per_s: float
    error_pct: float
    is_measured: bool


class RateMeter:
    """Keeps the recent (time, step) points of one counter, and the step times that the job printed."""

    def __init__(self) -> None:
        self.stated_step_s: deque[float] = deque(maxlen=STATED_KEPT)
        self._points: deque[tuple[float, int]] = deque(maxlen=POINTS_KEPT)
        self._earlier: Rate | None = None  # from before the counter last jumped

    def add(self, time_s: float, step: int) -> None:
        """Record that a step was written at that time. A step below the last one starts the measurement again."""
        if self._points and step < self._points[-1][1]:
            self.restart()
        self._points.append((time_s, step))
        while len(self._points) > LEAST_POINTS and time_s - self._points[0][0] > WINDOW_S:
            self._points.popleft()

    def restart(self) -> None:
        """Forget the points, because the counter has jumped. Their rate serves until there is a new one."""
        self._earlier = self._measured(LEAST_SPAN_S) or self._earlier
        self._points.clear()

    def rate(self) -> Rate | None:
        """Return the measured rate or, until there is enough of that, the median of those that the job printed."""
        return self._measured(TRUSTED_SPAN_S) or self._stated() or self._earlier or self._measured(LEAST_SPAN_S)

    @property
    def has_rate(self) -> bool:
        """Whether `rate` is likely to give one. This costs far less."""
        return bool(self.stated_step_s or self._earlier) or len(self._points) > 1

    def _stated(self) -> Rate | None:
        step_s = sorted(self.stated_step_s)
        return Rate(1 / step_s[len(step_s) // 2], UNCHECKED_ERROR_PCT, is_measured=False) if step_s else None

    def _measured(self, least_span_s: float) -> Rate | None:
        """Return the rate of the points. Its error is the difference between their earlier and their later half."""
        points = list(self._points)
        if not points or points[-1][0] - points[0][0] < least_span_s or not (whole := _slope(points)):
            return None
        middle = len(points) // 2
        earlier, later = _slope(points[: middle + 1]), _slope(points[middle:])
        error_pct = 100 * abs(later - earlier) / whole if earlier and later else UNCHECKED_ERROR_PCT
        return Rate(whole, min(max(round(error_pct), LEAST_ERROR_PCT), 100), is_measured=True)


def _slope(points: Sequence[tuple[float, int]]) -> float | None:
    """Return the least-squares slope of the steps over time, or None unless it is positive."""
    mean_s = sum(time_s for time_s, _ in points) / len(points)
    first_step = points[0][1]
    covariance = sum((time_s - mean_s) * (step - first_step) for time_s, step in points)
    variance = sum((time_s - mean_s) ** 2 for time_s, _ in points)
    return covariance / variance if covariance > 0 else None
