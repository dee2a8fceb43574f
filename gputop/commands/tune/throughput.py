"""Measure a trial's throughput from its probes' reports, and tell when it is known well enough to stop."""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from typing import NamedTuple

from gputop.advisor.session.steps import StepLog, step_between
from gputop.estimate.ranges import Estimate
from gputop.estimate.uncertainty import estimate_mean, t_quantile, uncertainty_of
from gputop.samples import Probe, ProbeCounts, ProbeFacts

PRECISION = 0.015  # half of the 80% range: small beside the 5% that the whole search may fall short by
ROUGH_PRECISION, FAR_BEHIND_SHARE = 0.05, 0.85  # enough for a trial whose range ends under this share of the best
MIN_SETTLED_S, MIN_SETTLED_PERIODS = 3.0, 6
MIN_PERIODS_FOR_RANGE = 3  # slow steps get no more than these, once the time for a trial is up
MIN_WHOLE_EPOCHS = 2  # with fewer, too much of the trial would be left out for their sake
WARM_SHARE = 0.8  # an early period with less than this share of the lowest later rate is warm-up, or compilation
EPOCH_WAIT_SHARE = 0.03  # of a period: a dataloader's restart that takes less is lost in the noise
# Nominally 90%, for a range that holds 80% of the time: a short series hides some of its autocorrelation, and a trial
# tends to end at a calm moment.
ALPHA = 0.1


class Period(NamedTuple):
    """The training steps that one process took between two successive reports from gputop's probe inside it."""

    steps: int
    seconds: float
    samples: float
    starts_epoch: bool = False

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class Measurement(NamedTuple):
    """A throughput in samples a second, with its 80% confidence interval and what it was measured over."""

    throughput: Estimate
    steps: int
    seconds: float
    period_count: int  # how many intervals between step reports it covers
    samples_per_step: float

    @property
    def has_range(self) -> bool:
        """Whether there were enough step reports to give the throughput a confidence interval."""
        return self.period_count >= MIN_PERIODS_FOR_RANGE

    def is_settled(self, best_rate: float = 0) -> bool:
        """Return whether the measurement is long and precise enough for the trial to stop.

        Less precision is needed if the throughput is far below `best_rate`, the best of the earlier trials.
        """
        value, _, high = self.throughput
        precision = ROUGH_PRECISION if high < FAR_BEHIND_SHARE * best_rate else PRECISION
        is_long_enough = self.period_count >= MIN_SETTLED_PERIODS and self.seconds >= MIN_SETTLED_S
        return is_long_enough and high - value <= precision * value


def _without_warm_up(periods: Sequence[Period]) -> Sequence[Period]:
    """Return the periods of steps that follow the warm-up, or all of them if there are very few.

    The warm-up is the first period, and lasts until the last period in the first half that is clearly slower than any
    in the second half. Periods that start an epoch are slow anyway, and are left out of that comparison.
    """
    if len(periods) <= MIN_PERIODS_FOR_RANGE:
        return periods
    half = len(periods) // 2
    lowest_later_rate = min((period.rate for period in periods[half:] if not period.starts_epoch), default=0)
    last_dropped = 0
    for index, period in enumerate(periods[:half]):
        if period.rate < WARM_SHARE * lowest_later_rate and not period.starts_epoch:
            last_dropped = index
    return periods[last_dropped + 1 :]


def _whole_epochs(periods: Sequence[Period]) -> list[Sequence[Period]]:
    """Return the periods of each epoch whose start and end were both seen."""
    starts = [index for index, period in enumerate(periods) if period.starts_epoch]
    return [periods[start:next_start] for start, next_start in pairwise(starts)]


def _half_range(groups: Sequence[Sequence[Period]], rate: float, seconds: float) -> float:
    """Return the half-width of the confidence interval for `rate`, the samples a second over all `seconds`.

    Each group of periods, such as an epoch, is one observation. Return 0 if there are too few groups.
    """
    if len(groups) < MIN_PERIODS_FOR_RANGE:
        return 0
    mean_group_s = seconds / len(groups)
    deviations = [sum(period.samples - rate * period.seconds for period in group) / mean_group_s for group in groups]
    variance, degrees = uncertainty_of(estimate_mean(deviations))
    return t_quantile(ALPHA, degrees) * sqrt(variance)


def measure(periods: Sequence[Period]) -> Measurement:
    """Return one process's throughput after its warm-up.

    Where there are several whole epochs only those count, so that restarts weigh as much as they do in a long run.
    """
    periods = _without_warm_up(periods)
    epochs = _whole_epochs(periods)
    if len(epochs) >= MIN_WHOLE_EPOCHS:
        periods = [period for epoch in epochs for period in epoch]
    seconds = sum(period.seconds for period in periods)
    steps = sum(period.steps for period in periods)
    rate = sum(period.samples for period in periods) / seconds
    groups = epochs if len(epochs) >= MIN_PERIODS_FOR_RANGE else [[period] for period in periods]
    half_range = _half_range(groups, rate, seconds)
    throughput = Estimate(rate, max(rate - half_range, 0), rate + half_range)
    return Measurement(throughput, steps, seconds, len(periods), rate * seconds / steps)


def sum_ranks(ranks: Sequence[Measurement]) -> Measurement:
    """Return the whole job's measurement. Ranks wait for each other, so their errors add up rather than cancel."""
    total = Estimate(
        sum(rank.throughput.value for rank in ranks),
        sum(rank.throughput.low for rank in ranks),
        sum(rank.throughput.high for rank in ranks),
    )
    least_measured = min(ranks, key=lambda rank: rank.period_count)
    return least_measured._replace(throughput=total, samples_per_step=sum(rank.samples_per_step for rank in ranks))


class ThroughputMeter:
    """Turns the step reports from a trial's processes into throughput.

    `batch` is the batch size that the trial was given. It is used where the reports count no samples.
    """

    def __init__(self, batch: int) -> None:
        self.log = StepLog()
        self._given_batch = batch
        # All of these are by pid.
        self._last_counts: dict[int, ProbeCounts] = {}
        self._model_numbers: dict[int, int | None] = {}
        self._last_step_s: dict[int, float] = {}
        self._periods: dict[int, list[Period]] = {}

    def add(self, time_s: float, probe: Probe) -> bool:
        """Record the latest report from gputop's probe in one process, and return whether it has new steps.

        The steps since that process's previous report become one `Period`.
        """
        self.log.add(time_s, probe)
        facts, counts = probe
        previous = self._last_counts.get(facts.pid, ProbeCounts())
        periods = self._periods.setdefault(facts.pid, [])
        is_other_model = self._model_numbers.get(facts.pid) != facts.model_number
        self._model_numbers[facts.pid] = facts.model_number
        if counts.timed_steps < previous.timed_steps or is_other_model:  # the probe has begun to count afresh
            previous = self._last_counts[facts.pid] = ProbeCounts()
            periods.clear()
        step = step_between(previous, counts)
        if step is None:
            return False
        samples_per_step = step.samples or self._given_batch
        if facts.batch_size and self._is_sequence_first(facts):  # the probe took the sequence's length for the batch
            samples_per_step *= self._given_batch / facts.batch_size
        starts_epoch = (step.epoch_wait_s or 0) > EPOCH_WAIT_SHARE * step.step_s
        periods.append(Period(step.steps, step.steps * step.step_s, step.steps * samples_per_step, starts_epoch))
        self._last_counts[facts.pid], self._last_step_s[facts.pid] = counts, time_s
        return True

    def _is_sequence_first(self, facts: ProbeFacts) -> bool:
        """Return whether the model's input is shaped (sequence, batch, ...), as an RNN's often is.

        `facts.batch_size` is the input's first dimension. It is taken for a sequence length if the second dimension
        equals the batch size that the trial was given, no DataLoader made the input, and the first dimension is neither
        the given batch size nor the part of it that one rank or accumulation step would get.
        """
        if self._given_batch == 1 or facts.batch_shape[1:2] != (self._given_batch,) or facts.workers is not None:
            return False
        global_batch = (facts.batch_size or 0) * (facts.world_size or 1) * (facts.accumulation_steps or 1)
        return self._given_batch not in (facts.batch_size, global_batch)

    def measurements(self) -> list[Measurement]:
        """Return a measurement for each rank that has timed a step, except those that stopped long before the rest."""
        ranks = self.log.overall() if self.log.probes else []
        pids = [rank.facts.pid for rank in ranks if self._periods[rank.facts.pid]]
        latest_step_s = max((self._last_step_s[pid] for pid in pids), default=0)
        measurements = []
        for pid in pids:
            periods = self._periods[pid]
            max_silence_s = MIN_SETTLED_S + MIN_PERIODS_FOR_RANGE * periods[-1].seconds
            if latest_step_s - self._last_step_s[pid] <= max_silence_s:
                measurements.append(measure(periods))
        return measurements
