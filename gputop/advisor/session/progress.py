"""How far a job has come by its own output, and the time and money that it needs to finish."""

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING

from gputop.advisor.accounting.billing import cost_usd, hourly_price
from gputop.estimate.ranges import Estimate
from gputop.samples.progress import BATCHES, SAMPLES, JobProgress

if TYPE_CHECKING:
    from gputop.advisor.session.track import GpuTrack

LEAST_OVERDUE_S = 60  # a shorter wait for the next step is taken for an evaluation or a save
OVERDUE_GAPS = 3  # and so is one of less than this many times the longest wait so far


class Progress:
    """A job's step and rate, as of the latest sample. `JobProgress` says what each field means."""

    def __init__(self, record: JobProgress, step: int, time_s: float, has_ended: bool) -> None:
        self.record, self.step, self.time_s, self.has_ended = record, step, time_s, has_ended
        self.total_steps, self.counts, self.source = record.total_steps, record.counts, record.source
        self.stepped_at_s = record.stepped_at_s

    @property
    def is_overdue(self) -> bool:
        """Whether the job has logged no step for much longer than it usually takes."""
        if self.stepped_at_s is None or self.record.longest_gap_s is None or self.has_ended:
            return False
        return self.time_s - self.stepped_at_s > max(LEAST_OVERDUE_S, OVERDUE_GAPS * self.record.longest_gap_s)

    @property
    def steps_per_s(self) -> float | None:
        """The recent rate, pauses included. It is None while the next step is overdue."""
        return None if self.is_overdue else self.record.steps_per_s

    @property
    def done_pct(self) -> float | None:
        """The share of the whole job's steps that have been taken."""
        return min(100 * self.step / self.total_steps, 100) if self.total_steps else None

    @property
    def remaining_s(self) -> Estimate | None:
        """The time to the last step at the recent rate. It is None if the job has ended."""
        if not (self.total_steps and self.steps_per_s) or self.has_ended:
            return None
        seconds = max(self.total_steps - self.step, 0) / self.steps_per_s
        error = (self.record.rate_error_pct or 0) / 100
        return Estimate(seconds, seconds / (1 + error), seconds * (1 + error))


def job_progress(record: JobProgress, time_s: float, has_ended: bool, batch_size: int | None) -> Progress | None:
    """Return the progress in a job's record, or None if that shows no steps."""
    if record.counts == SAMPLES:
        record = _in_batches(record, batch_size)
    return None if record.step is None else Progress(record, record.step, time_s, has_ended)


def _in_batches(record: JobProgress, batch_size: int | None) -> JobProgress:
    """Convert the record of a log that counts samples. Without the batch size, its steps are unknown."""
    if not batch_size or record.step is None:
        return record._replace(step=None)
    return record._replace(
        counts=BATCHES,
        step=record.step // batch_size,
        total_steps=record.total_steps and ceil(record.total_steps / batch_size),
        steps_per_s=record.steps_per_s and record.steps_per_s / batch_size,
        nan_since_step=record.nan_since_step and record.nan_since_step // batch_size,
    )


def usd_to_finish(progress: Progress | None, tracks: "Sequence[GpuTrack]", billing: str) -> Estimate | None:
    """Return the rent of a job's GPUs, `tracks`, until its last step. It is None unless all are rented and priced."""
    remaining_s = progress.remaining_s if progress else None
    prices = [hourly_price(track, billing) for track in tracks]
    if remaining_s is None or not prices or None in prices:
        return None
    usd_per_hour = sum(filter(None, prices))
    return Estimate(*(cost_usd(seconds, usd_per_hour) for seconds in remaining_s))
