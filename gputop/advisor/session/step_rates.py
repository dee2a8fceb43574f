"""A job's rate of steps through its whole run, from the steps that it logs."""

from itertools import pairwise
from typing import NamedTuple

from gputop.samples.progress import JobProgress

FIRST_SPACING_S = 10
POINTS_KEPT = 120  # beyond this, every other one is dropped and the spacing doubles


class StepRate(NamedTuple):
    """The rate between two logged steps."""

    start_s: float
    end_s: float
    steps_per_s: float


class StepRates:
    """Keeps the times of a spaced selection of a job's logged steps."""

    def __init__(self) -> None:
        self._counter: object = None  # what tells one stage's count of steps from another's
        self._points: list[tuple[float, int]] = []  # the time and the step
        self._spacing_s = FIRST_SPACING_S

    def add(self, record: JobProgress) -> None:
        """Take the job's latest step. Another log, another total or a lower step is a new stage, and starts afresh."""
        if record.step is None or record.stepped_at_s is None:
            return
        counter = record.source, record.total_steps, record.counts
        if counter != self._counter or record.step < self._points[-1][1]:
            self._counter, self._spacing_s = counter, FIRST_SPACING_S
            self._points = [(record.stepped_at_s, record.step)]
        last_s, last_step = self._points[-1]
        if record.step > last_step and record.stepped_at_s - last_s >= self._spacing_s:
            self._points.append((record.stepped_at_s, record.step))
        if len(self._points) > POINTS_KEPT:
            self._points, self._spacing_s = self._points[::2], 2 * self._spacing_s

    @property
    def rates(self) -> list[StepRate]:
        """The rate between each two kept steps, oldest first. An evaluation, however long, lowers only one."""
        return [
            StepRate(start_s, end_s, (last_step - first_step) / (end_s - start_s))
            for (start_s, first_step), (end_s, last_step) in pairwise(self._points)
        ]
