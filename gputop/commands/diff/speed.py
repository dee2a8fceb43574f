"""How fast a probed run went, and how much faster or slower another run of the same job could be.

The noise within a run is measured. What stays put in a run and differs in the next cannot be, so it is allowed for:
more on a CPU than on a GPU, more for a short run, and more where the run itself was unsteady.

A report here is the steps of one process between two writes of its probe.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import exp, log, sqrt
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.step_history import StepTotals, all_ranks_factor
from gputop.advisor.session.throughput import throughput
from gputop.commands.diff import metrics
from gputop.commands.diff.metrics import WORK_UNITS, Metric, WorkUnit
from gputop.estimate.uncertainty import (
    Interval,
    MeanEstimate,
    Uncertainty,
    combine,
    estimate_mean,
    t_quantile,
    uncertainty_of,
)
from gputop.render.job_settings import Value
from gputop.samples import ProbeFacts

MIN_STEPS, MIN_TIMED_S = 5, 0.5  # less may all be warm-up
SETTLED_SHARE, MAX_WARM_UP_SHARE = 0.97, 1 / 3  # of the usual speed, and of the reports
# From one run to the next, as shares of the speed. A GPU has its clocks to itself; cores share caches and neighbours.
GPU_RUN_TO_RUN_SD, CPU_RUN_TO_RUN_SD = 0.005, 0.04
CONTENTION_SD = 0.17  # of a step's CPU time, as measured where a job had half of a core or less
SHORT_RUN_S = 20  # a run this short has twice the variance, and its own unsteadiness counts in full
MAX_SHORTNESS = 4  # a run under a quarter of that gets no further allowance
FEW_REPORTS, PRIOR_NOISE_SD, PRIOR_DEGREES = 8, 0.05, 2  # with fewer, their scatter is averaged with this guess
MIN_REPORTS_FOR_INTERVAL = 3
ALLOWANCE_DEGREES = 50  # of freedom, for a variance that is assumed rather than measured
MAX_CONTENTION = 16  # computing that takes more times its CPU time than this is asleep, not waiting for a core
MAX_INTERVAL_FACTOR = 1000  # a wider interval says nothing more, and could overflow


class UncertainValue(NamedTuple):
    """A positive figure, with the independent uncertainties of its logarithm."""

    value: float
    uncertainties: tuple[Uncertainty, ...] = ()

    def times(self, other: "UncertainValue") -> "UncertainValue":
        return UncertainValue(self.value * other.value, self.uncertainties + other.uncertainties)

    def scaled(self, factor: float) -> "UncertainValue":
        return self._replace(value=self.value * factor)

    @property
    def inverse(self) -> "UncertainValue":
        return self._replace(value=1 / self.value)


class CpuContention(NamedTuple):
    """How much a job that runs on the CPU was held up by waiting for a core."""

    cpu_bound_share: float  # the fraction of a step that needs a core
    slowdown: float  # that part's wall time divided by its CPU time; 1 if it never waits


class ProbedSpeed(NamedTuple):
    """What gputop's probe measured inside a job after its warm-up. With too few steps, optional fields stay empty."""

    facts: ProbeFacts
    steps: int
    from_s: float
    until_s: float
    timed_s: float
    allocated_peak_bytes: int | None
    out_of_memory_errors: int
    figures: dict[Metric, UncertainValue]
    data_wait_pct: MeanEstimate | None = None
    paused_pct: float | None = None
    pause_count: int = 0
    contention: CpuContention | None = None
    is_extrapolated: bool = False  # some ranks are on other hosts, or the samples in a step come from its settings
    logged_settings: dict[str, Value] | None = None  # set if there is no probe, and the steps are those that it logged

    @property
    def is_logged(self) -> bool:
        return self.logged_settings is not None


def ratio_interval(a: UncertainValue, b: UncertainValue, alpha: float) -> Interval:
    """Return the interval for b / a - 1, with the confidence 1 - alpha."""
    variance, degrees = combine(a.uncertainties + b.uncertainties)
    factor = exp(min(t_quantile(alpha, degrees) * sqrt(variance), log(MAX_INTERVAL_FACTOR)))
    ratio = b.value / a.value
    return Interval(ratio / factor - 1, ratio * factor - 1)


def contention_bias(a: ProbedSpeed, b: ProbedSpeed) -> float:
    """Return how much of the ratio of B's speed to A's is explained by waiting for a CPU core on a busy host.

    The factor is over 1 if A waited longer, and 1 if the waiting of either is unknown.
    """
    if not a.contention or not b.contention:
        return 1
    least_slowdown = min(a.contention.slowdown, b.contention.slowdown)

    def time_left_without_extra_waiting(contention: CpuContention) -> float:
        """Return the fraction of its step time that a run would take if it waited no more than the other."""
        return 1 - contention.cpu_bound_share * (1 - least_slowdown / contention.slowdown)

    return time_left_without_extra_waiting(b.contention) / time_left_without_extra_waiting(a.contention)


def without_warm_up(reports: list[StepTotals]) -> list[StepTotals]:
    """Drop the first step reports while they are slower than usual, as during compilation and autotuning.

    At most MAX_WARM_UP_SHARE of the reports are dropped.
    """
    if not reports:
        return reports
    unit = "tokens" if reports[-1].step.tokens else "steps"
    rates = [report.total(unit) / report.seconds for report in reports]
    settled_rate, max_dropped = SETTLED_SHARE * median(rates), int(MAX_WARM_UP_SHARE * len(reports))
    dropped = next((index for index in range(max_dropped) if rates[index] >= settled_rate), max_dropped)
    return reports[dropped:]


def _per_second(reports: Sequence[StepTotals], field: str) -> float:
    """Return the total of a field of `Step`, such as "samples" or "cpu_s", divided by the steps' total seconds."""
    return sum(report.total(field) for report in reports) / sum(report.seconds for report in reports)


def _deviations(reports: Sequence[StepTotals], field: str) -> list[float]:
    """Return how far each step report's rate of `field` per second is from the overall rate, weighted by duration."""
    rate, mean_s = _per_second(reports, field), fmean(report.seconds for report in reports)
    return [(report.total(field) - rate * report.seconds) / mean_s for report in reports]


def _uncertainty_of_mean(deviations: Sequence[float]) -> Uncertainty:
    """Return the relative uncertainty of a mean, given each value's deviation from it as a fraction of it.

    With few values, their variance is unreliable, and is pooled with a prior guess.
    """
    if len(deviations) >= FEW_REPORTS:
        return uncertainty_of(estimate_mean(deviations))
    degrees = len(deviations) - 1 + PRIOR_DEGREES
    variance = (sum(deviation**2 for deviation in deviations) + PRIOR_DEGREES * PRIOR_NOISE_SD**2) / degrees
    return Uncertainty(variance / len(deviations), degrees)


def _run_to_run_variance(reports: Sequence[StepTotals], facts: ProbeFacts, deviations: Sequence[float]) -> float:
    """Return the relative variance to allow for how much the speed would differ if the same job were run again.

    One run cannot measure it, so it is the sum of three allowances: one for the kind of device, one for waiting for a
    CPU core, and one for slow drift, which is the lag-1 autocovariance of `deviations`, the relative deviations of the
    reports' speeds. The first and the last are larger for a short run.
    """
    shortness = SHORT_RUN_S / sum(report.seconds for report in reports)
    device_sd = CPU_RUN_TO_RUN_SD if facts.device == "cpu" else GPU_RUN_TO_RUN_SD
    variance = device_sd**2 * (1 + min(shortness, MAX_SHORTNESS))
    if contention := _cpu_contention(reports, facts):
        variance += (CONTENTION_SD * contention.cpu_bound_share * min(contention.slowdown - 1, 1)) ** 2
    autocovariance = max(sum(a * b for a, b in pairwise(deviations)), 0) / len(deviations)  # from a report to the next
    return variance + autocovariance * min(shortness, 1) ** 2


def rate_of(reports: Sequence[StepTotals], unit: str, facts: ProbeFacts) -> UncertainValue | None:
    """Return one process's "tokens", "samples" or "steps" a second, or None if none were counted.

    Its uncertainty is the noise within this run, plus an allowance for what would differ in another run.
    """
    rate = _per_second(reports, unit)
    if not rate:
        return None
    deviations = [deviation / rate for deviation in _deviations(reports, unit)]
    run_to_run = Uncertainty(_run_to_run_variance(reports, facts, deviations), ALLOWANCE_DEGREES)
    return UncertainValue(rate, (_uncertainty_of_mean(deviations), run_to_run))


def _pauses_s(reports: Sequence[StepTotals]) -> list[float]:
    """Return the length of each pause between steps. All the paused time within one step report counts as one pause."""
    return [paused_s for report in reports if (paused_s := report.total("paused_s"))]


def _pause_factor(reports: Sequence[StepTotals]) -> UncertainValue:
    """Return the run's time with its pauses, such as for checkpoints, divided by its time in steps alone.

    The recording may have just caught or just missed a pause, so the standard deviation is half of the longest one.
    """
    pauses_s, timed_s = _pauses_s(reports), sum(report.seconds for report in reports)
    sd = max(pauses_s, default=0) / 2 / (timed_s + sum(pauses_s))
    return UncertainValue(1 + sum(pauses_s) / timed_s, (Uncertainty(sd**2, ALLOWANCE_DEGREES),))


def _cpu_contention(reports: Sequence[StepTotals], facts: ProbeFacts) -> CpuContention | None:
    """Return how much a job on the CPU waited for a core, or None if that cannot be told.

    The forward pass, the backward pass and the optimizer never sleep, so any time beyond their CPU time is waiting.
    That does not hold with several ranks, which also wait for each other.
    """
    if facts.device != "cpu" or (facts.world_size or 1) > 1:
        return None
    compute_share = sum(_per_second(reports, part) for part in ("forward_s", "backward_s", "optimizer_s"))
    cpu_share = _per_second(reports, "cpu_s")
    compute_cpu_share = cpu_share - _per_second(reports, "data_cpu_s")
    if not 0 < compute_share <= MAX_CONTENTION * compute_cpu_share:  # beyond that, the job sleeps after all
        return None
    slowdown = max(compute_share / compute_cpu_share, 1)
    return CpuContention(min(slowdown * cpu_share, 1), slowdown)


def _mean_power(powers_w: Sequence[float]) -> UncertainValue | None:
    if not any(powers_w):
        return None
    mean_w = fmean(powers_w)
    return UncertainValue(mean_w, (_uncertainty_of_mean([power_w / mean_w - 1 for power_w in powers_w]),))


def cost_figures(
    unit: WorkUnit, seconds_per_million: UncertainValue, usd_per_hour: float | None, powers_w: Sequence[float]
) -> dict[Metric, UncertainValue]:
    """Return the cost and the energy of a million tokens or samples, as far as known."""
    figures = {}
    if usd_per_hour:
        figures[unit.cost] = seconds_per_million.scaled(usd_per_hour / 3600)
    if power := _mean_power(powers_w):
        figures[unit.energy] = seconds_per_million.times(power)
    return figures


def _work_figures(
    job: Job, reports: Sequence[StepTotals], host_factor: float, usd_per_hour: float | None, powers_w: Sequence[float]
) -> dict[Metric, UncertainValue]:
    """Return the rates of tokens and of samples, and the cost and energy of a million of each, as far as known.

    `host_factor` scales a rate from this host's ranks to the whole job's. Cost and energy include the pauses.
    """
    assert job.steps
    first_rank = job.steps.overall()[0]
    figures = {}
    for unit in WORK_UNITS:
        if rank_rate := rate_of(reports, unit.name, first_rank.facts):
            host_rate = rank_rate.scaled(all_ranks_factor(job, unit.name))
            figures[unit.rate] = host_rate.scaled(host_factor)
            seconds_per_million = host_rate.inverse.times(_pause_factor(reports)).scaled(1e6)
            figures |= cost_figures(unit, seconds_per_million, usd_per_hour, powers_w)
    return figures


def _step_figures(session: Session, job: Job, reports: Sequence[StepTotals]) -> dict[Metric, UncertainValue]:
    """Return the step rate, the step time and, if the FLOPs are known, the MFU."""
    assert job.steps
    ranks = job.steps.overall()
    step_rate = rate_of(reports, "steps", ranks[0].facts)
    if step_rate is None:
        return {}
    figures = {metrics.STEP_RATE: step_rate, metrics.STEP_TIME: step_rate.inverse}
    overall_mfu_pct, overall_step = throughput(session, job, ranks).mfu_pct, ranks[0].step
    if overall_mfu_pct and overall_step:  # MFU is proportional to the step rate, so rescale the whole run's MFU
        figures[metrics.MFU] = step_rate.scaled(overall_mfu_pct * overall_step.step_s)
    return figures


def _data_wait_pct(reports: Sequence[StepTotals]) -> MeanEstimate | None:
    """Return the percentage of step time spent waiting for data, or None if it was not measured.

    With too few step reports, the estimate has a mean but no uncertainty.
    """
    if reports[-1].step.data_wait_s is None:
        return None
    share = _per_second(reports, "data_wait_s")
    if len(reports) < MIN_REPORTS_FOR_INTERVAL:
        return MeanEstimate(100 * share)
    return estimate_mean([100 * (share + deviation) for deviation in _deviations(reports, "data_wait_s")])


def measure_speed(
    session: Session,
    job: Job,
    reports: list[StepTotals],
    usd_per_hour: float | None,
    power: Sequence[tuple[float, float]],
) -> ProbedSpeed | None:
    """Return a job's speed after its warm-up, or None if gputop's probe inside the job reported no steps.

    `reports` are the steps of its first rank. `power` has pairs of a time and the watts of all its GPUs. Ranks on other
    hosts are taken to be as fast as those on this one.
    """
    if not job.steps:
        return None
    reports = without_warm_up(reports)
    speed = ProbedSpeed(
        facts=job.steps.facts,
        steps=sum(report.step.steps for report in reports),
        from_s=reports[0].from_s if reports else 0,
        until_s=reports[-1].until_s if reports else 0,
        timed_s=sum(report.seconds for report in reports),
        allocated_peak_bytes=job.steps.most("allocated_peak_bytes"),
        out_of_memory_errors=job.steps.total("out_of_memory_errors") or 0,
        figures={},
    )
    if speed.steps < MIN_STEPS or speed.timed_s < MIN_TIMED_S:
        return speed
    host_factor = max((speed.facts.world_size or 1) / len(job.steps.overall()), 1)
    powers_w = [power_w for time_s, power_w in power if speed.from_s < time_s <= speed.until_s]
    measures_pauses = reports[-1].step.paused_s is not None
    return speed._replace(
        figures=_work_figures(job, reports, host_factor, usd_per_hour, powers_w) | _step_figures(session, job, reports),
        data_wait_pct=_data_wait_pct(reports),
        paused_pct=100 * (1 - 1 / _pause_factor(reports).value) if measures_pauses else None,
        pause_count=len(_pauses_s(reports)),
        contention=_cpu_contention(reports, speed.facts),
        is_extrapolated=host_factor > 1,
    )
