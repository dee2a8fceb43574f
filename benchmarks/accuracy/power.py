"""Fit and score the speed under a power limit, against the same job at the card's highest."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq, least_squares

from benchmarks.accuracy.runs import Run, read, series
from benchmarks.accuracy.scores import held_out, print_scores, print_scores_header
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import power_cap_speedup
from gputop.estimate.speed.parameters import Fit, PowerCurve
from gputop.estimate.speed.power import LOWEST_LIMIT_SHARE, slowdown


class Capped(NamedTuple):
    """The measured speed under a power limit, as a factor of the run `free` at the highest limit."""

    free: Run
    limit_w: float
    speedup: float


def _estimate(case: Capped, curve: PowerCurve) -> Estimate:
    estimate = power_cap_speedup(case.free.card, case.free.work, case.limit_w, curve)
    assert estimate
    return estimate


def _fit_curve(some: Sequence[Capped]) -> PowerCurve:
    """Fit the slowdown under a limit, without its spread."""
    shares: Any = np.array([np.divide((c.limit_w, c.free.work.power_w or 0), _tdp_w(c)) for c in some]).T
    measured = np.log([case.speedup for case in some])

    def errors(values: Any) -> Any:
        return np.log1p(slowdown(shares[0], shares[1], PowerCurve(values[0], values[1], values[2], 1))) + measured

    bounds = (0, 0, 0), (LOWEST_LIMIT_SHARE - 0.01, 10, 10)
    floor, loss, exponent = least_squares(errors, (0.2, 0.2, 1), bounds=bounds, loss="soft_l1", f_scale=0.03).x.tolist()
    return PowerCurve(floor, loss, exponent, 1)


def _tdp_w(case: Capped) -> float:
    assert case.free.card and case.free.card.tdp_w
    return case.free.card.tdp_w


def _fit(some: Sequence[Capped]) -> PowerCurve:
    """Fit the slowdown, with the spread that covers 80% of the speeds when each is predicted without its card."""
    curves = held_out(some, lambda case: case.free.card, _fit_curve)

    def excess(spread: float) -> float:
        ranges = (_estimate(case, curve._replace(spread=spread)) for case, curve in zip(some, curves))
        return sum(each.low <= case.speedup <= each.high for each, case in zip(ranges, some)) / len(some) - 0.8

    return _fit_curve(some)._replace(spread=brentq(excess, 1, 20, xtol=0.001))


def fit_and_score(folder: Path, fit: Fit) -> Fit:
    """Print the held-out scores for a power limit, and return the fit with its power curve refitted."""
    binding = []
    for runs in series(read(folder / "power_cap.csv"), "power_limit_w", "gpu batch"):
        free = max(runs, key=lambda run: float(run.row["power_limit_w"]))
        capped = (Capped(free, float(run.row["power_limit_w"]), run.throughput / free.throughput) for run in runs)
        binding += [case for case in capped if case.limit_w < (free.work.power_w or 0)]
    print_scores_header("A power limit")
    measured = [case.speedup for case in binding]
    baselines = {
        "no change": [1.0] * len(binding),
        "in proportion": [case.limit_w / (case.free.work.power_w or 0) for case in binding],
    }
    for name, by, curves in (
        ("A power limit below the job's draw", "model", held_out(binding, lambda case: case.free.model, _fit)),
        ("A power limit, on a new GPU", "GPU", held_out(binding, lambda case: case.free.card, _fit)),
    ):
        print_scores(name, by, list(map(_estimate, binding, curves)), measured, baselines)
    return fit._replace(power=_fit(binding))
