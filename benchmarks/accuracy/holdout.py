"""Refit the roofline without one group at a time, and size its ranges on the errors that this leaves."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from math import log
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize

from benchmarks.accuracy.cases import Case
from benchmarks.accuracy.roofline import Array, Fitter, posed, unpack
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.machine import REFERENCE
from gputop.estimate.speed.parameters import Fit, Spread
from gputop.estimate.speed.speed import Prediction, change_kinds, half_widths, predict, speedup

Groups = Callable[[Case], Collection[str]]
START_SPREAD = Spread(floor=0.1, slope=0.1, reach=0.5, blind=1.3)
PULL = 0.05  # toward the start, which matters only where no error speaks of a parameter
TAIL = 0.1  # of an 80% range, on each side
MOST_ERRORS = 6000  # evenly spaced ones size a range as well as all of them


class Fold(NamedTuple):
    """A fit that was made without one group, and that group's cases, on which it is scored."""

    group: str
    fit: Fit
    cases: list[Case]


class Miss(NamedTuple):
    """A held-out prediction, and the logarithm of how far the truth was from it."""

    case: Case
    prediction: Prediction
    error: float


def with_roofline(fit: Fit, logs: Array) -> Fit:
    """Return the fit with the constants and profiles whose logarithms are `logs`."""
    constants, profiles = unpack(logs)
    return fit._replace(constants=constants, profiles=profiles)


def folds(cases: Sequence[Case], fitter: Fitter, logs: Array, groups: Groups, tasks: Collection[str]) -> list[Fold]:
    """Refit once for each group, leaving it out of every task. It is scored only on `tasks`.

    `logs` is where each search begins.
    """
    memberships = [groups(case) for case in cases]
    found = []
    for group in sorted({name for case, names in zip(cases, memberships) if case.task in tasks for name in names}):
        kept = np.array([group not in names for names in memberships])
        left_out = [case for case, is_kept in zip(cases, kept) if not is_kept and case.task in tasks]
        found.append(Fold(group, with_roofline(FITTED, fitter.fit(kept, logs)), left_out))
    return found


def misses(all_folds: Sequence[Fold]) -> dict[str, list[Miss]]:
    """Return the held-out errors by kind of change. A change of card together with others counts as the card's."""
    found = defaultdict(list)
    for fold in all_folds:
        for case in fold.cases:
            prediction = predict(posed(case), fold.fit)
            name = change_kinds(case.old.card or REFERENCE, case.work, case.change)[0]
            found[name].append(Miss(case, prediction, log(case.speedup) - prediction.value))
    return found


def fit_spread(some: Sequence[Miss], begin: Spread = START_SPREAD) -> Spread:
    """Return the spread whose ends best match the 10th and 90th percentile of the errors, by the quantile loss."""
    some = some[:: len(some) // MOST_ERRORS + 1]
    columns: Any = np.array([miss.prediction for miss in some], float).T.copy()
    prediction, errors, start = Prediction(*columns), np.array([miss.error for miss in some]), np.log(START_SPREAD)

    def loss(logs: Array) -> float:
        below, above = half_widths(prediction, Spread(*np.exp(logs)))
        outside = np.maximum(-below - errors, 0) + np.maximum(errors - above, 0)
        return float(np.sum(TAIL * (below + above) + outside) + PULL * np.sum((logs - start) ** 2))

    bounds = [(None, None), (None, None), (None, 0), (0, None)]  # reach is at most 1, and blind at least 1
    spread = Spread(*np.exp(minimize(loss, np.log(begin), method="L-BFGS-B", bounds=bounds).x).tolist())

    def shortfall(floor: float) -> float:
        below, above = half_widths(prediction, spread._replace(floor=floor))
        return 1 - 2 * TAIL - float(np.mean((-below <= errors) & (errors <= above)))

    # That loss hardly minds a near miss, so where those are many the floor is raised until 80% are inside.
    return spread._replace(floor=brentq(shortfall, spread.floor, 10)) if shortfall(spread.floor) > 0 else spread


def estimates(
    all_folds: Sequence[Fold], groups: Groups, errors: dict[str, list[Miss]], spreads: dict[str, Spread]
) -> list[tuple[Case, Estimate]]:
    """Predict each held-out case with the product's own code. A fold's ranges, too, are sized without its group."""
    found = []
    for fold in all_folds:
        own = dict(spreads)
        for name in {change_kinds(case.old.card or REFERENCE, case.work, case.change)[0] for case in fold.cases}:
            others = [miss for miss in errors[name] if fold.group not in groups(miss.case)]
            own[name] = fit_spread(others, spreads[name]) if others else START_SPREAD
        fit = fold.fit._replace(spreads=own)
        for case in fold.cases:
            estimate = speedup(case.old.card, case.work, case.change, fit)
            assert estimate
            found.append((case, estimate))
    return found
