"""Each figure of run B against run A: by how much it differs, and whether that is a change."""

from typing import Literal, NamedTuple

from gputop.advisor.compare import metrics
from gputop.advisor.compare.metrics import METRICS, POWER, Metric
from gputop.advisor.compare.run import REPRESENTATIVE_SHARE, Run
from gputop.advisor.compare.uncertainty import Interval, Level, intervals

Call = Literal["changed", "unchanged", "unknown"]
MIN_CHANGE = 0.02  # two runs of one job differ by this much through the card's temperature alone
MARGIN = 0.05  # a figure is unchanged once a difference this large is ruled out
MIN_SINGLE_CHANGE = 0.1  # for a figure seen once a run, whose spread is not known


class Change(NamedTuple):
    metric: Metric
    a: float | None
    b: float | None
    call: Call = "unknown"
    difference: Interval | None = None  # of b - a
    relative: Interval | None = None  # of b / a - 1
    estimated: tuple[bool, bool] = (False, False)

    @property
    def share(self) -> float | None:
        return self.b / self.a - 1 if self.a and self.b is not None else None

    @property
    def direction(self) -> int:
        """1 if it is known to have risen, -1 to have fallen, else 0."""
        return 0 if self.call != "changed" else 1 if (self.b or 0) > (self.a or 0) else -1


def are_identical(a: Run, b: Run) -> bool:
    return a.fingerprint is not None and a.fingerprint == b.fingerprint and len(a.gpus) == len(b.gpus)


def _tested(metric: Metric, a: Level | None, b: Level | None, identical: bool) -> Change:
    if a is None or b is None:
        return Change(metric, a and a.mean, b and b.mean)
    if identical:  # the noise is the same too
        a, b = Level(a.mean), Level(b.mean)
    difference, relative = intervals(a, b, metric.risk)
    size = (a.mean + b.mean) / 2
    call: Call = "unknown"
    if not difference.low <= 0 <= difference.high and abs(b.mean - a.mean) >= max(MIN_CHANGE * size, metric.resolution):
        call = "changed"
    elif max(map(abs, difference)) < max(MARGIN * size, 2 * metric.resolution):
        call = "unchanged"
    return Change(metric, a.mean, b.mean, call, difference, relative)


def _borne_out(change: Change, a: Run, b: Run) -> Change:
    """Where the stable phases are only a part of the work, all of it must point the same way."""
    if not change.direction or all(run.stable_s >= REPRESENTATIVE_SHARE * run.worked_s for run in (a, b)):
        return change
    before, after = a.overall[change.metric], b.overall[change.metric]
    return change if change.direction * (after - before) >= MIN_CHANGE * before else change._replace(call="unknown")


def _single(metric: Metric, a: float | None, b: float | None) -> Change:
    if a is None or b is None:
        return Change(metric, a, b)
    apart, size = abs(b - a), (a + b) / 2
    if apart <= max(MARGIN * size, metric.resolution):
        return Change(metric, a, b, "unchanged")
    return Change(metric, a, b, "changed" if apart >= MIN_SINGLE_CHANGE * size else "unknown")


def _rates(a: Run, b: Run, power: Change) -> list[Change]:
    """Of all of a job's GPUs together."""
    joules = [run.levels[POWER].times(3600 * len(run.gpus)) if POWER in run.levels else None for run in (a, b)]
    energy = _tested(metrics.ENERGY_RATE, joules[0], joules[1], are_identical(a, b))
    if len(a.gpus) == len(b.gpus):
        energy = energy._replace(call=power.call)
    cost = Change(metrics.COST_RATE, a.price and a.price.usd_per_hour, b.price and b.price.usd_per_hour)
    if a.price and b.price:
        cost = cost._replace(call="unchanged" if abs(cost.share or 0) < 1e-9 else "changed")
    return [energy, cost._replace(estimated=_listed(a, b))]


def _listed(a: Run, b: Run) -> tuple[bool, bool]:
    return bool(a.price and a.price.is_list), bool(b.price and b.price.is_list)


def _totals(a: Run, b: Run) -> list[Change]:
    if not a.whole or not b.whole:
        return []
    assumed = a.origin.clock_assumed, b.origin.clock_assumed
    usd = [run.price and run.whole and run.price.usd_per_hour * run.whole.seconds / 3600 for run in (a, b)]
    listed = _listed(a, b)
    return [
        _single(metrics.JOB_TIME, a.whole.seconds, b.whole.seconds)._replace(estimated=assumed),
        _single(metrics.JOB_ENERGY, a.whole.energy_j, b.whole.energy_j)._replace(estimated=(True, True)),
        _single(metrics.JOB_COST, *usd)._replace(estimated=(listed[0] or assumed[0], listed[1] or assumed[1])),
    ]


def changes_of(a: Run, b: Run) -> dict[Metric, Change]:
    """Without the figures that neither run has."""
    identical = are_identical(a, b)
    found = [_borne_out(_tested(m, a.levels.get(m), b.levels.get(m), identical), a, b) for m in METRICS]
    power = found.pop(METRICS.index(POWER))
    found += [_single(metrics.PEAK_MEMORY, a.peak_bytes, b.peak_bytes), power, *_rates(a, b, power), *_totals(a, b)]
    return {change.metric: change for change in found if (change.a, change.b) != (None, None)}
