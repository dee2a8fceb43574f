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
from benchmarks.plan.runs import MultiGpuRun, TransformerRun
from gputop.commands.plan.communication_time import data_parallel_time, replica_interconnect, straggler_factor
from gputop.commands.plan.step_time import SpeedModel
from gputop.commands.plan.uncertainty import spread_from_communication
from gputop.estimate.training.coefficients import Coefficients, CommunicationCoefficients, KernelCoefficients, Spread
from gputop.estimate.training.compute_time import Block

T = TypeVar("T", KernelCoefficients, CommunicationCoefficients)
START = Coefficients(
    KernelCoefficients(0.95, 1, 1, 1.3, 0.75, 1, 20, 15, 0.8),
    CommunicationCoefficients(0.7, 0.25, 0.2, 0.2, 0.5, 0.02),
    {},
)
PRIOR_WEIGHT = 0.05  # pulls toward START, which matters only for a coefficient that no run determines
USUAL_ERROR = 0.03  # larger ones count in proportion, not squared: some hosts were faulty
UPPER_BOUNDS = {"matmul_share": 1, "pcie_share": 0.8, "host_share": 0.8}  # PCIe's packets have headers
LEAST_SPREAD = 0.01
MOST_SPREAD = log(5)  # where communication takes next to no time, a larger miss is a loader's and not the link's


def _least_squares_fit(start: T, errors: Callable[[T], list[float]]) -> T:
    """Return the coefficients that minimize `errors`. They are fitted as logarithms, so that they stay positive."""
    start_logs: np.ndarray = np.log(start)
    bound_logs = np.log([UPPER_BOUNDS.get(name, np.inf) for name in start._fields])

    def residuals(logs: np.ndarray) -> list[float]:
        return [*errors(type(start)(*np.exp(logs).tolist())), *(PRIOR_WEIGHT * (logs - start_logs))]

    result = least_squares(
        residuals, start_logs, bounds=(-np.inf, bound_logs), loss="soft_l1", f_scale=USUAL_ERROR, ftol=1e-3
    )
    return type(start)(*np.exp(result.x).tolist())


def log_error(run: TransformerRun, coefficients: Coefficients) -> float:
    """Return the logarithm of a run's measured speed over its predicted speed."""
    return log(run.tokens_per_s / SpeedModel(run.shape, coefficients=coefficients).tokens_per_s(run.layout))


def predicted_speedup(run: MultiGpuRun, communication: CommunicationCoefficients) -> float:
    """Predict a run's speedup over one GPU, taking the whole model as one block whose compute time was measured."""
    recipe, interconnect = (
        run.layout.recipe,
        replica_interconnect(run.layout.nodes[0], run.layout.recipe, communication),
    )
    cost = data_parallel_time(
        Block(run.one_gpu_step_s, run.parameters, run.parameters), recipe, interconnect, communication
    )
    return recipe.gpus * run.one_gpu_step_s / (sum(cost) * straggler_factor(recipe.gpus, communication))


def fit_communication(runs: Sequence[MultiGpuRun]) -> CommunicationCoefficients:
    """Fit the coefficients of communication to the measured speedups."""
    return _least_squares_fit(
        START.communication,
        lambda communication: [log(run.speedup / predicted_speedup(run, communication)) for run in runs],
    )


def fit_kernels(
    llms: Sequence[TransformerRun], berts: Sequence[TransformerRun], communication: CommunicationCoefficients
) -> KernelCoefficients:
    """Fit the coefficients of the kernels to the speeds of LLMs and of BERT.

    BERT ran on older software, so only the differences between its cards count: each series has its mean removed.
    """

    def errors(kernels: KernelCoefficients) -> list[float]:
        coefficients, by_series = Coefficients(kernels, communication, {}), defaultdict(list)
        for run in berts:
            by_series[run.series].append(log_error(run, coefficients))
        levelled = (error - statistics.fmean(series) for series in by_series.values() for error in series)
        return [*(log_error(run, coefficients) for run in llms), *levelled]

    return _least_squares_fit(START.kernels, errors)


def spread_of(errors: Sequence[float]) -> Spread:
    """Return the spread that leaves TAIL of these logarithmic errors outside on each side."""
    low, high = percentile(errors, 100 * TAIL), percentile(errors, 100 - 100 * TAIL)
    return Spread(max(-low, LEAST_SPREAD), max(high, LEAST_SPREAD))


def link_spread(errors: Sequence[float], shares: Sequence[float], floor: Spread) -> Spread:
    """Fit the spread of the communication's time on one link, by minimizing the quantile loss of each end.

    Each run has a logarithmic error, and a share of its step in communication. Every range includes `floor` too.
    """

    def fit_end(side: str, misses: list[float]) -> float:
        def quantile_loss(width: float) -> float:
            spreads = (spread_from_communication(Spread(width, width), share) for share in shares)
            reaches = (hypot(getattr(floor, side), getattr(spread, side)) for spread in spreads)
            return sum(TAIL * reach + max(miss - reach, 0) for miss, reach in zip(misses, reaches))

        bounds = (LEAST_SPREAD, MOST_SPREAD)
        return float(minimize_scalar(quantile_loss, bounds=bounds, method="bounded", options={"xatol": 1e-3}).x)

    return Spread(fit_end("slower", [-error for error in errors]), fit_end("faster", list(errors)))
