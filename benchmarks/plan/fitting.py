"""Fit the planner's constants and the widths of its ranges."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import hypot, log
from typing import TypeVar

import numpy as np
from scipy.optimize import least_squares, minimize_scalar

from benchmarks.accuracy.holdout import TAIL
from benchmarks.accuracy.scores import percentile
from benchmarks.plan.runs import Scaled, Trained
from gputop.commands.plan.compute import Block
from gputop.commands.plan.exchange import data_bus, replicated, waiting
from gputop.commands.plan.parameters import Exchanges, Fit, Kernels, Spread
from gputop.commands.plan.step import Predictor
from gputop.commands.plan.uncertainty import exchange_spread

T = TypeVar("T", Kernels, Exchanges)
START = Fit(Kernels(0.95, 1, 1, 1.3, 0.75, 1, 20, 15, 0.8), Exchanges(0.7, 0.25, 0.2, 0.2, 0.5, 0.02), {})
PULL = 0.05  # toward the start, which matters only where no run speaks of a constant
USUAL_ERROR = 0.03  # larger ones count in proportion, not squared: some hosts were faulty
MOST = {"matrix": 1, "pcie": 0.8, "host": 0.8}  # shares of a peak; PCIe's packets have headers
LEAST_SPREAD = 0.01
MOST_SPREAD = log(5)  # where exchanges take next to no time, a larger miss is a loader's and not the link's


def _solve(start: T, errors: Callable[[T], list[float]]) -> T:
    begin: np.ndarray = np.log(start)
    most = np.log([MOST.get(name, np.inf) for name in start._fields])

    def residuals(logs: np.ndarray) -> list[float]:
        return [*errors(type(start)(*np.exp(logs).tolist())), *(PULL * (logs - begin))]

    found = least_squares(residuals, begin, bounds=(-np.inf, most), loss="soft_l1", f_scale=USUAL_ERROR, ftol=1e-3)
    return type(start)(*np.exp(found.x).tolist())


def error(run: Trained, fit: Fit) -> float:
    return log(run.tokens_per_s / Predictor(run.shape, fit=fit).tokens_per_s(run.layout))


def speedup(run: Scaled, x: Exchanges) -> float:
    """The whole model is one block of the planner's, whose compute was measured."""
    recipe, bus = run.layout.recipe, data_bus(run.layout.nodes[0], run.layout.recipe, x)
    cost = replicated(Block(run.alone_s, run.parameters, run.parameters), recipe, bus, x)
    return recipe.gpus * run.alone_s / (sum(cost) * waiting(recipe.gpus, x))


def fit_exchanges(runs: Sequence[Scaled]) -> Exchanges:
    return _solve(START.exchanges, lambda x: [log(run.speedup / speedup(run, x)) for run in runs])


def fit_kernels(llms: Sequence[Trained], berts: Sequence[Trained], exchanges: Exchanges) -> Kernels:
    """BERT ran on other software, so only how its cards differ counts: each series has a level of its own."""

    def errors(kernels: Kernels) -> list[float]:
        fit, by_series = Fit(kernels, exchanges, {}), defaultdict(list)
        for run in berts:
            by_series[run.series].append(error(run, fit))
        levelled = (each - statistics.fmean(found) for found in by_series.values() for each in found)
        return [*(error(run, fit) for run in llms), *levelled]

    return _solve(START.kernels, errors)


def spread_of(errors: Sequence[float]) -> Spread:
    low, high = percentile(errors, 100 * TAIL), percentile(errors, 100 - 100 * TAIL)
    return Spread(max(-low, LEAST_SPREAD), max(high, LEAST_SPREAD))


def link_spread(errors: Sequence[float], shares: Sequence[float], floor: Spread) -> Spread:
    """Of the time that exchanges take: each end by the quantile loss. A range has `floor` besides."""

    def end(side: int) -> float:
        def loss(width: float) -> float:
            reaches = (hypot(floor[side], exchange_spread(Spread(width, width), share)[side]) for share in shares)
            return sum(TAIL * reach + max((each if side else -each) - reach, 0) for each, reach in zip(errors, reaches))

        return float(
            minimize_scalar(loss, bounds=(LEAST_SPREAD, MOST_SPREAD), method="bounded", options={"xatol": 1e-3}).x
        )

    return Spread(end(0), end(1))
