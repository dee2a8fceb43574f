"""A trial's throughput from its probes' reports, and whether that is known well enough to stop."""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from typing import NamedTuple

from gputop.advisor.session.steps import StepLog, step_between
from gputop.estimate.ranges import Estimate
from gputop.estimate.uncertainty import error_of, level_of, student
from gputop.samples import Probe, ProbeCounts

PRECISION = 0.015  # half of the 80% range: small beside the 5% that the whole search may fall short by
ROUGH_PRECISION, FAR_BEHIND = 0.05, 0.85  # enough for a trial whose range ends under this share of the best
MIN_S, MIN_SLOTS = 3.0, 6
FEWEST_SLOTS = 3  # that give a range. Slow steps get no more than these, once the time for a trial is up
WARM_SHARE = 0.8  # an early slot with less than this share of the lowest later rate is warm-up, or compilation
EPOCH_SHARE = 0.03  # of a slot: a loader's restart that takes less is lost in the noise
RISK = 0.1  # for a range that holds 80% of the time: a short series hides some of its memory, and ends when it is calm


class Slot(NamedTuple):
    """From one report to the next."""

    steps: int
    seconds: float
    samples: float
    starts_epoch: bool = False


class Measure(NamedTuple):
    throughput: Estimate
    steps: int
    seconds: float
    slots: int
    samples_per_step: float

    def is_settled(self, best: float = 0) -> bool:
        value, _, high = self.throughput
        precision = ROUGH_PRECISION if high < FAR_BEHIND * best else PRECISION
        return self.slots >= MIN_SLOTS and self.seconds >= MIN_S and high - value <= precision * value


def _rate(slots: Sequence[Slot]) -> float:
    return sum(slot.samples for slot in slots) / sum(slot.seconds for slot in slots)


def _warm(slots: Sequence[Slot]) -> Sequence[Slot]:
    """Without the first, nor any up to the last slow one of the first half."""
    if len(slots) <= FEWEST_SLOTS:
        return slots
    half = len(slots) // 2
    usual = min((_rate([slot]) for slot in slots[half:] if not slot.starts_epoch), default=0)
    slow = [at for at, slot in enumerate(slots[:half]) if _rate([slot]) < WARM_SHARE * usual and not slot.starts_epoch]
    return slots[max(slow, default=0) + 1 :]


def _whole_epochs(slots: Sequence[Slot]) -> list[Sequence[Slot]]:
    starts = [at for at, slot in enumerate(slots) if slot.starts_epoch]
    return [slots[first:after] for first, after in pairwise(starts)]


def measure_of(slots: Sequence[Slot]) -> Measure:
    """Over whole epochs where there are several, so that their restarts count as often as in a long run."""
    slots = _warm(slots)
    parts = _whole_epochs(slots)
    if len(parts) >= FEWEST_SLOTS - 1:
        slots = [slot for epoch in parts for slot in epoch]
    if len(parts) < FEWEST_SLOTS:
        parts = [[slot] for slot in slots]
    rate, seconds, steps = _rate(slots), sum(slot.seconds for slot in slots), sum(slot.steps for slot in slots)
    half = 0.0
    if len(parts) >= FEWEST_SLOTS:
        surplus = [sum(slot.samples - rate * slot.seconds for slot in part) * len(parts) / seconds for part in parts]
        variance, degrees = error_of(level_of(surplus))
        half = student(RISK, degrees) * sqrt(variance)
    estimate = Estimate(rate, max(rate - half, 0), rate + half)
    return Measure(estimate, steps, seconds, len(slots), rate * seconds / steps)


class Meter:
    """`batch` is what the command was given. It stands in where the probe cannot count samples."""

    def __init__(self, batch: int) -> None:
        self.log, self._batch = StepLog(), batch
        self._counted: dict[int, ProbeCounts] = {}
        self._model_numbers: dict[int, int | None] = {}
        self._stepped_s: dict[int, float] = {}
        self._slots: dict[int, list[Slot]] = {}

    def add(self, time_s: float, probe: Probe) -> bool:
        """Whether it tells of new steps."""
        self.log.add(time_s, probe)
        facts, counts = probe
        before, slots = self._counted.get(facts.pid, ProbeCounts()), self._slots.setdefault(facts.pid, [])
        is_other_model = self._model_numbers.get(facts.pid) != facts.model_number
        self._model_numbers[facts.pid] = facts.model_number
        if counts.timed_steps < before.timed_steps or is_other_model:  # it has begun to count afresh
            before = self._counted[facts.pid] = ProbeCounts()
            slots.clear()
        if (step := step_between(before, counts)) is None:
            return False
        samples = step.samples or self._batch
        if facts.batch_size and facts.batch_shape[1:2] == (self._batch,) and self._is_sequence_first(probe):
            samples *= self._batch / facts.batch_size
        starts_epoch = (step.epoch_wait_s or 0) > EPOCH_SHARE * step.step_s
        slots.append(Slot(step.steps, step.steps * step.step_s, step.steps * samples, starts_epoch))
        self._counted[facts.pid], self._stepped_s[facts.pid] = counts, time_s
        return True

    def _is_sequence_first(self, probe: Probe) -> bool:
        """Its first dimension is no share of the batch, as a rank's or an accumulation step's would be."""
        facts = probe.facts
        whole = (facts.batch_size or 0) * (facts.world_size or 1) * (facts.accumulation_steps or 1)
        return self._batch > 1 and facts.workers is None and self._batch not in (facts.batch_size, whole)

    def measures(self) -> list[Measure]:
        """One for each rank that has timed a step, without processes that have long been at rest."""
        ranks = self.log.overall() if self.log.probes else []
        timed = {rank.facts.pid: slots for rank in ranks if (slots := self._slots[rank.facts.pid])}
        latest_s = max((self._stepped_s[pid] for pid in timed), default=0)
        return [
            measure_of(slots)
            for pid, slots in timed.items()
            if latest_s - self._stepped_s[pid] <= MIN_S + FEWEST_SLOTS * slots[-1].seconds
        ]


def together(ranks: Sequence[Measure]) -> Measure:
    """Ranks wait for each other, so their errors add up rather than cancel."""
    total = Estimate(*map(sum, zip(*(rank.throughput for rank in ranks))))
    least = min(ranks, key=lambda rank: rank.slots)
    return least._replace(throughput=total, samples_per_step=sum(rank.samples_per_step for rank in ranks))
