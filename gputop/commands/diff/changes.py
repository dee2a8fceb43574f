"""Each figure of run B against run A: by how much it differs, and whether that is a change."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from gputop.commands.diff import metrics
from gputop.commands.diff.compared_run import REPRESENTATIVE_SHARE, ComparedRun
from gputop.commands.diff.metrics import LESSER_RISK, METRICS, POWER, UNITS, Metric
from gputop.commands.diff.speed import Estimate, Speed, crowding, ratio_interval
from gputop.estimate.uncertainty import Interval, Level, intervals

T = TypeVar("T")
Call = Literal["changed", "unchanged", "unknown"]
MIN_CHANGE = 0.02  # two runs of one job differ by this much through the card's temperature alone
MARGIN = 0.05  # a figure is unchanged once a difference this large is ruled out
MIN_WAIT_PCT = 10  # a busy host moves the share of data wait by up to this many points
MIN_SINGLE_CHANGE = 0.1  # for a figure seen once a run, whose spread is not known


class Change(NamedTuple):
    metric: Metric
    a: float | None
    b: float | None
    call: Call = "unknown"
    difference: Interval | None = None  # of b - a
    relative: Interval | None = None  # of b / a - 1
    estimated: tuple[bool, bool] = (False, False)
    at_work: "Change | None" = None  # of the level between pauses, where only that shows the change

    @property
    def share(self) -> float | None:
        return self.b / self.a - 1 if self.a and self.b is not None else None

    @property
    def direction(self) -> int:
        """1 if it is known to have risen, -1 to have fallen, else 0."""
        return 0 if self.call != "changed" else 1 if (self.b or 0) > (self.a or 0) else -1


def are_identical(a: ComparedRun, b: ComparedRun) -> bool:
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


def _between_pauses(change: Change, a: ComparedRun, b: ComparedRun) -> Change:
    """Pauses blur a mean. A change in the level between them counts, if the mean agrees as far as it can tell."""
    metric, name = change.metric, change.metric.name
    if change.call != "unknown" or not change.relative or name not in a.at_work or name not in b.at_work:
        return change
    busy = _tested(metric._replace(risk=LESSER_RISK), a.at_work[name], b.at_work[name], identical=False)
    agrees = (
        busy.direction * (change.share or 0) > 0 and change.relative.low <= (busy.share or 0) <= change.relative.high
    )
    return change._replace(call="changed", at_work=busy) if agrees else change


def _borne_out(change: Change, a: ComparedRun, b: ComparedRun) -> Change:
    """Where the stable phases are only a part of the work, all of it must point the same way."""
    if not change.direction or all(run.stable_s >= REPRESENTATIVE_SHARE * run.worked_s for run in (a, b)):
        return change
    before, after = a.overall[change.metric.name], b.overall[change.metric.name]
    return change if change.direction * (after - before) >= MIN_CHANGE * before else change._replace(call="unknown")


def _single(metric: Metric, a: float | None, b: float | None) -> Change:
    if a is None or b is None:
        return Change(metric, a, b)
    apart, size = abs(b - a), (a + b) / 2
    if apart <= max(MARGIN * size, metric.resolution):
        return Change(metric, a, b, "unchanged")
    return Change(metric, a, b, "changed" if apart >= MIN_SINGLE_CHANGE * size else "unknown")


def _rates(a: ComparedRun, b: ComparedRun, power: Change) -> list[Change]:
    """Of all of a job's GPUs together."""
    joules = [run.levels[POWER].times(3600 * len(run.gpus)) if POWER in run.levels else None for run in (a, b)]
    energy = _tested(metrics.ENERGY_RATE, joules[0], joules[1], are_identical(a, b))
    if len(a.gpus) == len(b.gpus):
        energy = energy._replace(call=power.call)
    cost = Change(metrics.COST_RATE, a.price and a.price.usd_per_hour, b.price and b.price.usd_per_hour)
    if a.price and b.price:
        cost = cost._replace(call="unchanged" if abs(cost.share or 0) < 1e-9 else "changed")
    return [energy, cost._replace(estimated=_listed(a, b))]


def _listed(a: ComparedRun, b: ComparedRun) -> tuple[bool, bool]:
    return bool(a.price and a.price.is_list_price), bool(b.price and b.price.is_list_price)


def _totals(a: ComparedRun, b: ComparedRun) -> list[Change]:
    if not a.whole or not b.whole or a.origin.interval_unknown or b.origin.interval_unknown:
        return []
    assumed = a.origin.clock_assumed, b.origin.clock_assumed
    usd = [run.price and run.whole and run.price.usd_per_hour * run.whole.seconds / 3600 for run in (a, b)]
    listed = _listed(a, b)
    return [
        _single(metrics.JOB_TIME, a.whole.seconds, b.whole.seconds)._replace(estimated=assumed),
        _single(metrics.JOB_ENERGY, a.whole.energy_j, b.whole.energy_j)._replace(estimated=(True, True)),
        _single(metrics.JOB_COST, *usd)._replace(estimated=(listed[0] or assumed[0], listed[1] or assumed[1])),
    ]


def _compared(metric: Metric, a: Estimate | None, b: Estimate | None, luck: float, identical: bool) -> Change:
    """`luck` is the factor in b / a that may be the host's doing."""
    if a is None or b is None:
        return Change(metric, a and a.value, b and b.value)
    low, high = (0.0, 0.0) if identical and a == b else ratio_interval(a, b, metric.risk)
    relative = Interval((1 + low) / max(luck, 1) - 1, (1 + high) / min(luck, 1) - 1)
    call: Call = "unknown"
    if not relative.low <= 0 <= relative.high and abs(b.value / a.value - 1) >= MIN_CHANGE:
        call = "changed"
    elif max(map(abs, relative)) < MARGIN:
        call = "unchanged"
    return Change(metric, a.value, b.value, call, Interval(*(a.value * end for end in relative)), relative)


def _share_of_time(change: Change) -> Change:
    """Its points count, and not its ratio. A few of them are within the difference of two runs."""
    if change.a is None or change.b is None:
        return change
    apart, most = abs(change.b - change.a), max(map(abs, change.difference or [change.b - change.a]))
    sure = change.call == "changed" and apart >= (
        MIN_WAIT_PCT if change.metric == metrics.DATA_WAIT else change.metric.resolution
    )
    call: Call = "changed" if sure else "unchanged" if most < change.metric.resolution else "unknown"
    return change._replace(call=call, relative=None)


def _probed(a: ComparedRun, b: ComparedRun) -> list[Change]:
    """Cost and energy are given for the best unit that both have."""
    speeds, identical = (a.speed, b.speed), are_identical(a, b)
    ours, theirs = (speed.figures if speed else {} for speed in speeds)
    luck = crowding(a.speed, b.speed) if a.speed and b.speed else 1

    def both(read: Callable[[Speed], T]) -> tuple[T | None, T | None]:
        return read(a.speed) if a.speed else None, read(b.speed) if b.speed else None

    def compared(metric: Metric, way: int, rough: tuple[bool, bool] = (False, False)) -> Change:
        return _compared(metric, ours.get(metric), theirs.get(metric), luck**way, identical)._replace(estimated=rough)

    shared = [unit for unit in UNITS if unit.rate in ours and unit.rate in theirs]
    best = shared[:1] or [unit for unit in UNITS if unit.rate in ours | theirs][:1]
    scaled = bool(a.speed and a.speed.scaled), bool(b.speed and b.speed.scaled)
    waits = both(lambda speed: speed.data_wait)
    wait = _tested(metrics.DATA_WAIT, *waits, identical)
    if any(level and level.mean and not level.coefficients for level in waits):  # too few reports for an interval
        wait = _single(wait.metric, wait.a, wait.b)
    paused = both(lambda speed: speed.paused_pct)
    return [
        *(compared(unit.rate, 1, scaled) for unit in UNITS),
        *([] if shared else [compared(metrics.STEP_RATE, 1)]),
        compared(metrics.STEP_TIME, -1),
        _share_of_time(wait),
        *([_share_of_time(_single(metrics.PAUSED, *paused))] if any(paused) else []),
        compared(metrics.MFU, 1, (True, True)),
        _single(metrics.PEAK_ALLOCATED, *both(lambda speed: speed.allocated_peak_bytes)),
        *(compared(unit.cost, -1, _listed(a, b)) for unit in best),
        *(compared(unit.energy, -1, (True, True)) for unit in best),
    ]


def changes_of(a: ComparedRun, b: ComparedRun) -> dict[str, Change]:
    """By name, without the figures that neither run has. Where there is a speed, it takes the load's share of risk."""
    identical, timed = are_identical(a, b), all(run.speed and run.speed.figures for run in (a, b))
    tested = (
        _tested(m._replace(risk=LESSER_RISK) if timed else m, a.levels.get(m), b.levels.get(m), identical)
        for m in METRICS
    )
    found = [_borne_out(_between_pauses(change, a, b), a, b) for change in tested]
    power = found.pop(METRICS.index(POWER))
    found += [_single(metrics.PEAK_MEMORY, a.peak_bytes, b.peak_bytes), power, *_rates(a, b, power), *_totals(a, b)]
    return {change.metric.name: change for change in (*_probed(a, b), *found) if (change.a, change.b) != (None, None)}
