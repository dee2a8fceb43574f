"""Compare each metric of run B with run A: by how much it differs, and whether that counts as a change."""

from typing import Literal, NamedTuple

from gputop.commands.diff import metrics
from gputop.commands.diff.compared_run import REPRESENTATIVE_SHARE, ComparedRun
from gputop.commands.diff.metrics import LOAD_METRICS, MINOR_ALPHA, POWER, WORK_UNITS, Metric
from gputop.commands.diff.speed import contention_bias, ratio_interval
from gputop.estimate.uncertainty import Interval, MeanEstimate, change_intervals

ChangeStatus = Literal["changed", "unchanged", "unknown"]
MIN_CHANGE = 0.02  # two runs of one job differ by this much through the card's temperature alone
SAME_MARGIN = 0.05  # a metric is unchanged once a difference this large is ruled out
MIN_DATA_WAIT_POINTS = 10  # a busy host moves the share of data wait by up to this many percentage points
MIN_SINGLE_CHANGE = 0.1  # for a metric with one value a run, whose spread is not known
ROUNDING_ERROR = 1e-9  # in a sum of prices


class Change(NamedTuple):
    """One metric in both runs, and whether it has changed."""

    metric: Metric
    a: float | None
    b: float | None
    status: ChangeStatus = "unknown"
    difference_interval: Interval | None = None  # the confidence interval of b - a
    relative_interval: Interval | None = None  # the confidence interval of b / a - 1
    estimated: tuple[bool, bool] = (False, False)  # whether a, and b, is an estimate rather than a measurement
    between_pauses: "Change | None" = None  # the same without the pauses, where only that shows the change

    @property
    def relative_change(self) -> float | None:
        """The relative change, b / a - 1, if both are known and a is not 0."""
        return self.b / self.a - 1 if self.a and self.b is not None else None

    @property
    def direction(self) -> int:
        """1 if the metric is known to have risen, -1 if it is known to have fallen, and otherwise 0."""
        if self.status != "changed":
            return 0
        return 1 if (self.b or 0) > (self.a or 0) else -1


def are_identical(a: ComparedRun, b: ComparedRun) -> bool:
    """Return whether two runs have the very same readings, as when a file is compared with itself."""
    return a.fingerprint is not None and a.fingerprint == b.fingerprint and len(a.gpus) == len(b.gpus)


def compare_metrics(a: ComparedRun, b: ComparedRun) -> dict[str, Change]:
    """Return the change in each metric that either run has, by name, in the order in which they are shown."""
    # The metrics share one budget of false alarms. If both runs' steps were timed, the verdict rests on speed, which
    # then gets most of that budget, and the GPU load metrics are tested at a stricter significance level.
    are_both_timed = all(run.speed and run.speed.figures for run in (a, b))
    loads = {
        metric: _load_change(metric, MINOR_ALPHA if are_both_timed else metric.alpha, a, b) for metric in LOAD_METRICS
    }
    power = loads.pop(POWER)
    changes = [
        *_probe_changes(a, b),
        *loads.values(),
        _compare_single_values(metrics.PEAK_MEMORY, a.peak_bytes, b.peak_bytes),
        power,
        _energy_rate_change(a, b, power),
        _cost_rate_change(a, b),
        *_whole_job_changes(a, b),
    ]
    return {change.metric.name: change for change in changes if change.a is not None or change.b is not None}


def _compare_means(metric: Metric, a: MeanEstimate | None, b: MeanEstimate | None, identical: bool) -> Change:
    """Compare two means. A change must be both significant and large enough; "unchanged" needs a narrow interval.

    `identical` says that both runs have the very same readings.
    """
    if a is None or b is None:
        return Change(metric, a.mean if a else None, b.mean if b else None)
    if identical:  # the noise is the same too, and cancels
        a, b = MeanEstimate(a.mean), MeanEstimate(b.mean)
    difference, relative = change_intervals(a, b, metric.alpha)
    midpoint = (a.mean + b.mean) / 2
    status: ChangeStatus = "unknown"
    if difference.excludes_zero and abs(b.mean - a.mean) >= max(MIN_CHANGE * midpoint, metric.resolution):
        status = "changed"
    elif difference.largest_magnitude < max(SAME_MARGIN * midpoint, 2 * metric.resolution):
        status = "unchanged"
    return Change(metric, a.mean, b.mean, status, difference, relative)


def _compare_single_values(metric: Metric, a: float | None, b: float | None) -> Change:
    """Compare a metric that has one value a run, and so no interval, by fixed thresholds."""
    if a is None or b is None:
        return Change(metric, a, b)
    distance, midpoint = abs(b - a), (a + b) / 2
    if distance <= max(SAME_MARGIN * midpoint, metric.resolution):
        return Change(metric, a, b, "unchanged")
    return Change(metric, a, b, "changed" if distance >= MIN_SINGLE_CHANGE * midpoint else "unknown")


def _load_change(metric: Metric, alpha: float, a: ComparedRun, b: ComparedRun) -> Change:
    """Compare a GPU metric such as utilization over the steady parts of two runs, at the significance level `alpha`.

    An unclear result is tested again without the jobs' pauses. A change that the whole runs do not confirm becomes
    "unknown".
    """
    mean_a, mean_b = a.stable_means.get(metric), b.stable_means.get(metric)
    change = _compare_means(metric._replace(alpha=alpha), mean_a, mean_b, are_identical(a, b))
    if change.status == "unknown":
        change = _recheck_between_pauses(change, a, b)
    if change.direction and not _holds_for_whole_runs(change, a, b):
        change = change._replace(status="unknown")
    return change


def _recheck_between_pauses(change: Change, a: ComparedRun, b: ComparedRun) -> Change:
    """Test an unclear metric again on its means without the jobs' pauses, such as those for checkpoints.

    Pauses make a mean noisy, and so can hide a change. The metric counts as changed if it has changed without them, and
    the means with the pauses are consistent with that.
    """
    metric = change.metric
    mean_a, mean_b = a.means_between_pauses.get(metric.name), b.means_between_pauses.get(metric.name)
    if not (change.relative_interval and mean_a and mean_b):
        return change
    between_pauses = _compare_means(metric._replace(alpha=MINOR_ALPHA), mean_a, mean_b, identical=False)
    has_same_sign = between_pauses.direction * (change.relative_change or 0) > 0
    is_within_interval = (
        change.relative_interval.low <= (between_pauses.relative_change or 0) <= change.relative_interval.high
    )
    if has_same_sign and is_within_interval:
        return change._replace(status="changed", between_pauses=between_pauses)
    return change


def _holds_for_whole_runs(change: Change, a: ComparedRun, b: ComparedRun) -> bool:
    """Return whether a change between the steady parts of two runs can stand for the whole runs.

    It can if those parts are most of both jobs, or if the means over the whole jobs moved the same way.
    """
    if all(run.stable_s >= REPRESENTATIVE_SHARE * run.worked_s for run in (a, b)):
        return True
    before, after = a.overall_means[change.metric.name], b.overall_means[change.metric.name]
    return change.direction * (after - before) >= MIN_CHANGE * before


def _joules_per_hour(run: ComparedRun) -> MeanEstimate | None:
    """Return the energy that all of a run's GPUs use in an hour of its stable phase."""
    power_w = run.stable_means.get(POWER)
    return power_w.times(3600 * len(run.gpus)) if power_w else None


def _energy_rate_change(a: ComparedRun, b: ComparedRun, power: Change) -> Change:
    """Compare the energy an hour of all GPUs. With as many GPUs in both, it has changed exactly if `power` has."""
    energy = _compare_means(metrics.ENERGY_RATE, _joules_per_hour(a), _joules_per_hour(b), are_identical(a, b))
    return energy._replace(status=power.status) if len(a.gpus) == len(b.gpus) else energy


def _uses_list_price(run: ComparedRun) -> bool:
    return bool(run.price and run.price.is_list_price)


def _cost_rate_change(a: ComparedRun, b: ComparedRun) -> Change:
    """Compare the hourly prices. They have no noise, so any difference is a change."""
    usd_a, usd_b = (run.price.usd_per_hour if run.price else None for run in (a, b))
    change = Change(metrics.COST_RATE, usd_a, usd_b, estimated=(_uses_list_price(a), _uses_list_price(b)))
    if not (a.price and b.price):
        return change
    return change._replace(status="unchanged" if abs(change.relative_change or 0) < ROUNDING_ERROR else "changed")


def _job_cost_usd(run: ComparedRun) -> float | None:
    return run.price.usd_per_hour * run.whole_job.seconds / 3600 if run.price and run.whole_job else None


def _whole_job_changes(a: ComparedRun, b: ComparedRun) -> list[Change]:
    """Compare the time, energy and cost of the whole jobs, if both were recorded whole and their times are known."""
    if not (a.whole_job and b.whole_job) or a.origin.interval_unknown or b.origin.interval_unknown:
        return []
    time = _compare_single_values(metrics.JOB_TIME, a.whole_job.seconds, b.whole_job.seconds)
    energy = _compare_single_values(metrics.JOB_ENERGY, a.whole_job.energy_j, b.whole_job.energy_j)
    cost = _compare_single_values(metrics.JOB_COST, _job_cost_usd(a), _job_cost_usd(b))
    is_cost_a_estimated, is_cost_b_estimated = (_uses_list_price(run) or run.origin.clock_assumed for run in (a, b))
    return [
        time._replace(estimated=(a.origin.clock_assumed, b.origin.clock_assumed)),
        energy._replace(estimated=(True, True)),
        cost._replace(estimated=(is_cost_a_estimated, is_cost_b_estimated)),
    ]


def _has_figure(run: ComparedRun, metric: Metric) -> bool:
    """Return whether this speed metric was measured by gputop's probe inside the run's job."""
    return bool(run.speed and metric in run.speed.figures)


def _probe_changes(a: ComparedRun, b: ComparedRun) -> list[Change]:
    """Compare what gputop's probe measured inside the two jobs: speed, step time, data wait, pauses, MFU and memory.

    Cost and energy are given for a million tokens or else samples, preferring a unit that both runs have.
    """
    common_units = [unit for unit in WORK_UNITS if _has_figure(a, unit.rate) and _has_figure(b, unit.rate)]
    known_units = [unit for unit in WORK_UNITS if _has_figure(a, unit.rate) or _has_figure(b, unit.rate)]
    extrapolated = bool(a.speed and a.speed.is_extrapolated), bool(b.speed and b.speed.is_extrapolated)
    changes = [_speed_change(unit.rate, a, b)._replace(estimated=extrapolated) for unit in WORK_UNITS]
    if not common_units:
        changes.append(_speed_change(metrics.STEP_RATE, a, b))
    changes += [
        _speed_change(metrics.STEP_TIME, a, b, falls_with_speed=True),
        _data_wait_change(a, b),
        _paused_change(a, b),
        _speed_change(metrics.MFU, a, b)._replace(estimated=(True, True)),
        _allocated_peak_change(a, b),
    ]
    if units := common_units or known_units:
        cost = _speed_change(units[0].cost, a, b, falls_with_speed=True)
        energy = _speed_change(units[0].energy, a, b, falls_with_speed=True)
        changes.append(cost._replace(estimated=(_uses_list_price(a), _uses_list_price(b))))
        changes.append(energy._replace(estimated=(True, True)))
    return changes


def _speed_change(metric: Metric, a: ComparedRun, b: ComparedRun, falls_with_speed: bool = False) -> Change:
    """Compare a metric that is proportional to the speed or, with `falls_with_speed`, to its inverse.

    If one job waited longer for a CPU core on a busy host, the confidence interval is widened on one side by as much as
    that could explain.
    """
    of_a, of_b = (run.speed.figures.get(metric) if run.speed else None for run in (a, b))
    if of_a is None or of_b is None:
        return Change(metric, of_a.value if of_a else None, of_b.value if of_b else None)
    assert a.speed and b.speed
    low, high = (0.0, 0.0) if are_identical(a, b) and of_a == of_b else ratio_interval(of_a, of_b, metric.alpha)
    contention_factor = contention_bias(a.speed, b.speed)
    if falls_with_speed:
        contention_factor = 1 / contention_factor
    relative = Interval((1 + low) / max(contention_factor, 1) - 1, (1 + high) / min(contention_factor, 1) - 1)
    difference = Interval(of_a.value * relative.low, of_a.value * relative.high)
    return Change(
        metric, of_a.value, of_b.value, _status_of_ratio(of_b.value / of_a.value, relative), difference, relative
    )


def _status_of_ratio(ratio: float, relative: Interval) -> ChangeStatus:
    """Say whether a ratio b / a is a change, given `relative`, the confidence interval for b / a - 1."""
    if relative.excludes_zero and abs(ratio - 1) >= MIN_CHANGE:
        return "changed"
    return "unchanged" if relative.largest_magnitude < SAME_MARGIN else "unknown"


def _data_wait_change(a: ComparedRun, b: ComparedRun) -> Change:
    """Compare the percentages of step time spent waiting for data."""
    wait_a, wait_b = (run.speed.data_wait_pct if run.speed else None for run in (a, b))
    change = _compare_means(metrics.DATA_WAIT, wait_a, wait_b, are_identical(a, b))
    lacks_interval = any(wait and wait.mean and not wait.coefficient_count for wait in (wait_a, wait_b))
    if lacks_interval:  # a run had too few step reports to estimate its noise, so fixed thresholds decide
        change = _compare_single_values(metrics.DATA_WAIT, change.a, change.b)
    return _judge_by_points(change, MIN_DATA_WAIT_POINTS)


def _paused_change(a: ComparedRun, b: ComparedRun) -> Change:
    """Compare the percentages of time spent in pauses. If neither run paused, the change has no values."""
    pct_a, pct_b = (run.speed.paused_pct if run.speed else None for run in (a, b))
    if not (pct_a or pct_b):
        return Change(metrics.PAUSED, None, None)
    return _judge_by_points(_compare_single_values(metrics.PAUSED, pct_a, pct_b), metrics.PAUSED.resolution)


def _allocated_peak_change(a: ComparedRun, b: ComparedRun) -> Change:
    bytes_a, bytes_b = (run.speed.allocated_peak_bytes if run.speed else None for run in (a, b))
    return _compare_single_values(metrics.PEAK_ALLOCATED, bytes_a, bytes_b)


def _judge_by_points(change: Change, min_points: float) -> Change:
    """Judge a change in a percentage of time again, by percentage points: from 1% to 2% is double, but hardly a change.

    It stays "changed" only if it moved by `min_points`. It is "unchanged" if it cannot have moved by the metric's
    resolution.
    """
    if change.a is None or change.b is None:
        return change
    points = abs(change.b - change.a)
    largest_possible_points = change.difference_interval.largest_magnitude if change.difference_interval else points
    status: ChangeStatus = "unknown"
    if change.status == "changed" and points >= min_points:
        status = "changed"
    elif largest_possible_points < change.metric.resolution:
        status = "unchanged"
    return change._replace(status=status, relative_interval=None)
