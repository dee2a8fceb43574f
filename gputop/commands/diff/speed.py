"""How fast a probed run went, and how much faster or slower another run of the same job could be.

The noise within a run is measured. What stays put in a run and differs in the next cannot be, so it is allowed for:
more on a CPU than on a GPU, more for a short run, and more where the run itself was unsteady.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import exp, inf, log, sqrt
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.progress import StepTotals, all_ranks_factor
from gputop.advisor.session.session import Session
from gputop.advisor.session.throughput import throughput
from gputop.commands.diff import metrics
from gputop.commands.diff.metrics import UNITS, Metric
from gputop.estimate.uncertainty import Error, Interval, Level, error_of, level_of, student
from gputop.samples import ProbeFacts

LEAST_STEPS, LEAST_S = 5, 0.5  # fewer may all be warm-up
SETTLED_SHARE, MAX_SETTLING_SHARE = 0.97, 1 / 3  # of the usual speed, and of the reports
# From one run to the next, as standard deviations. A GPU has its clocks to itself; cores share caches and neighbours.
GPU_WANDER, CPU_WANDER = 0.005, 0.04
CROWDED_WANDER = 0.17  # of a step's CPU time, as measured where a job had half of a core or less
SHORT_S = 20  # a run this short has twice the variance, and its own unsteadiness counts in full
FEW_REPORTS, USUAL_NOISE, USUAL_DEGREES = 8, 0.05, 2  # with fewer, their scatter is weighed against this guess
ALLOWANCE_DEGREES = 50
MAX_CROWDING = 16  # arithmetic that takes more times its CPU time than this is asleep, not queueing for a core


class Estimate(NamedTuple):
    """A positive figure, with the independent errors of its logarithm."""

    value: float
    errors: tuple[Error, ...] = ()

    def times(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value * other.value, self.errors + other.errors)

    @property
    def inverse(self) -> "Estimate":
        return self._replace(value=1 / self.value)


class Speed(NamedTuple):
    facts: ProbeFacts
    steps: int
    from_s: float
    until_s: float
    timed_s: float
    figures: dict[Metric, Estimate]  # empty with too few steps
    data_wait: Level | None
    paused_pct: float | None
    pauses: int
    arithmetic: (
        tuple[float, float] | None
    )  # on a CPU: the share of a step that needs a core, and how many times its CPU time that takes
    allocated_peak_bytes: int | None
    out_of_memory_errors: int
    scaled: bool  # some ranks are on other hosts, and are taken to be as fast


def ratio_interval(a: Estimate, b: Estimate, risk: float) -> Interval:
    """Of b / a - 1, with Welch's degrees of freedom."""
    errors = [error for error in a.errors + b.errors if error.variance]
    variance = sum(error.variance for error in errors)
    degrees = variance**2 / sum(error.variance**2 / error.degrees for error in errors) if errors else inf
    reach = exp(min(student(risk, degrees) * sqrt(variance), log(1000)))
    return Interval(b.value / a.value / reach - 1, b.value / a.value * reach - 1)


def _settled(strides: list[StepTotals], unit: str) -> list[StepTotals]:
    """Without the rest of the warm-up: compiling, tuning and filling caches."""
    rates = [stride.total(unit) / stride.seconds for stride in strides]
    usual, most = median(rates), int(MAX_SETTLING_SHARE * len(strides))
    return strides[next((at for at in range(most) if rates[at] >= SETTLED_SHARE * usual), most) :]


def _ratio(strides: Sequence[StepTotals], field: str) -> tuple[float, list[float]]:
    """A total over the time, and how far each stride is from that. A longer stride has more of a say."""
    totals, seconds = [stride.total(field) for stride in strides], [stride.seconds for stride in strides]
    ratio, usual_s = sum(totals) / sum(seconds), fmean(seconds)
    return ratio, [(total - ratio * taken_s) / usual_s for total, taken_s in zip(totals, seconds)]


def _error(shares: Sequence[float]) -> Error:
    """Of the mean of deviations, each a share of the level."""
    if len(shares) >= FEW_REPORTS:
        return error_of(level_of(shares))
    degrees = len(shares) - 1 + USUAL_DEGREES
    return Error((sum(share**2 for share in shares) + USUAL_DEGREES * USUAL_NOISE**2) / degrees / len(shares), degrees)


def _rate(strides: Sequence[StepTotals], unit: str, wander: tuple[float, float]) -> Estimate | None:
    """`wander` is the usual one, and that of a crowded host."""
    rate, deviations = _ratio(strides, unit)
    if not rate:
        return None
    shares, brevity = [each / rate for each in deviations], SHORT_S / sum(stride.seconds for stride in strides)
    lasting = max(sum(a * b for a, b in pairwise(shares)), 0) / len(shares)  # the variance that carries over
    allowance = wander[0] ** 2 * (1 + min(brevity, 4)) + wander[1] ** 2 + lasting * min(brevity, 1) ** 2
    return Estimate(rate, (_error(shares), Error(allowance, ALLOWANCE_DEGREES)))


def _pauses(strides: Sequence[StepTotals]) -> tuple[Estimate, int]:
    """The time with pauses over the time without. A run may have caught one pause more or less."""
    pauses = [paused_s for stride in strides if (paused_s := stride.total("paused_s"))]
    timed_s = sum(stride.seconds for stride in strides)
    error = Error((max(pauses, default=0) / (timed_s + sum(pauses))) ** 2 / 4, ALLOWANCE_DEGREES)
    return Estimate(1 + sum(pauses) / timed_s, (error,)), len(pauses)


def _arithmetic(strides: Sequence[StepTotals], facts: ProbeFacts) -> tuple[float, float] | None:
    """Arithmetic never sleeps, so it shows the queue for a core. Ranks are left out, as they wait for each other."""
    share = sum(_ratio(strides, part)[0] for part in ("forward_s", "backward_s", "optimizer_s"))
    cpu_share = _ratio(strides, "cpu_s")[0]
    on_cpu = cpu_share - _ratio(strides, "data_cpu_s")[0]
    if facts.device != "cpu" or (facts.world_size or 1) > 1 or not 0 < share <= MAX_CROWDING * on_cpu:
        return None
    stretch = max(share / on_cpu, 1)
    return min(stretch * cpu_share, 1), stretch


def crowding(a: Speed, b: Speed) -> float:
    """The factor by which B's speed over A's is raised by A's longer queueing for a core, or lowered by its own."""
    if not a.arithmetic or not b.arithmetic:
        return 1
    least = min(a.arithmetic[1], b.arithmetic[1])
    ours, theirs = (1 - share * (1 - least / stretch) for share, stretch in (a.arithmetic, b.arithmetic))
    return theirs / ours


def _figures(
    session: Session, job: Job, strides: Sequence[StepTotals], elsewhere: float, spent: tuple[float | None, list[float]]
) -> dict[Metric, Estimate]:
    assert job.steps
    (usd_per_hour, watts), ranks = spent, job.steps.overall()
    usual = CPU_WANDER if ranks[0].facts.device == "cpu" else GPU_WANDER
    share, stretch = _arithmetic(strides, ranks[0].facts) or (0, 1)
    wander = usual, CROWDED_WANDER * share * min(stretch - 1, 1)
    mean_w = fmean(watts) if watts else 0
    power = Estimate(mean_w, (_error([each / mean_w - 1 for each in watts]),)) if mean_w else None
    figures: dict[Metric, Estimate] = {}
    for unit in UNITS:
        if rate := _rate(strides, unit.name, wander):
            rate = rate.times(Estimate(all_ranks_factor(job, unit.name)))
            figures[unit.rate] = rate.times(Estimate(elsewhere))
            million_s = rate.inverse.times(_pauses(strides)[0]).times(Estimate(1e6))
            figures |= {unit.cost: million_s.times(Estimate(usd_per_hour / 3600))} if usd_per_hour else {}
            figures |= {unit.energy: million_s.times(power)} if power else {}
    if steps := _rate(strides, "steps", wander):
        figures |= {metrics.STEP_RATE: steps, metrics.STEP_TIME: steps.inverse}
        if (mfu_pct := throughput(session, job, ranks).mfu_pct) and ranks[0].step:
            figures[metrics.MFU] = steps.times(Estimate(mfu_pct * ranks[0].step.step_s))
    return figures


def speed_of(
    session: Session,
    job: Job,
    strides: list[StepTotals],
    usd_per_hour: float | None,
    power: Sequence[tuple[float, float]],
) -> Speed | None:
    """`power` is that of all the job's GPUs, by the time."""
    if not job.steps:
        return None
    facts, ranks = job.steps.facts, len(job.steps.overall())
    if strides:
        strides = _settled(strides, "tokens" if strides[-1].step.tokens else "steps")
    steps, timed_s = sum(stride.step.steps for stride in strides), sum(stride.seconds for stride in strides)
    from_s, until_s = (strides[0].from_s, strides[-1].until_s) if strides else (0, 0)
    elsewhere = max((facts.world_size or 1) / ranks, 1)
    memory = job.steps.most("allocated_peak_bytes"), job.steps.total("out_of_memory_errors") or 0
    if steps < LEAST_STEPS or timed_s < LEAST_S:
        return Speed(facts, steps, from_s, until_s, timed_s, {}, None, None, 0, None, *memory, False)
    watts = [each for time_s, each in power if from_s < time_s <= until_s]
    figures = _figures(session, job, strides, elsewhere, (usd_per_hour, watts))
    wait, deviations = _ratio(strides, "data_wait_s")
    data_wait = level_of([100 * (wait + each) for each in deviations]) if len(strides) >= 3 else Level(100 * wait)
    with_pauses, pauses = _pauses(strides)
    return Speed(
        facts,
        steps,
        from_s,
        until_s,
        timed_s,
        figures,
        None if strides[-1].step.data_wait_s is None else data_wait,
        None if strides[-1].step.paused_s is None else 100 * (1 - 1 / with_pauses.value),
        pauses,
        _arithmetic(strides, facts),
        *memory,
        elsewhere > 1,
    )
