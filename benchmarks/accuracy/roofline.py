"""Fit the roofline's constants and profiles: robust least squares on the logarithm of the speed-up."""

from collections.abc import Sequence
from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.accuracy.cases import Case
from gputop.estimate.speed.machine import REFERENCE, Machine
from gputop.estimate.speed.roofline import Constants, JobFeatures, Profile, Times, model_step, step_speedup, work_times
from gputop.estimate.speed.speed import Scenario, scenario_of

Array = NDArray[np.float64]

# Where the search starts, and where a parameter stays that no run speaks of
START = Constants(
    power_exponent=0.4,
    bandwidth_exponent=1,
    large_cache=1,
    inline_ecc=1,
    shared_lanes=1,
    no_tensor_cores=1,
    halved_weights=0.5,
    fp8_traffic=1,
    default_tf32=1,
    host_generation=1,
    casts=1,
    overlap=3,
    sm_overlap=1,
    loader_size=3,
    usual_size=10,
    usual_inference=3,
    batch_exponent=1,
    inference_sample=0.2,
    inference_fixed=0.2,
    fixed_exponent=0.5,
    memory_size=3,
    memory_exponent=1,
    memory_weight=1,
    load_exponent=1,
    util_size=1,
    util_weight=1,
    sm_size=3,
    sm_weight=1,
)
_ANY = Profile(matrix=0.5, traffic=1, wide_traffic=2, filling=0.5, sample=3, fixed=1)
START_PROFILES = dict.fromkeys(("unknown", "cnn", "transformer", "speech", "other"), _ANY) | {
    "recommender": _ANY._replace(sample=0.01),  # a sample is a few lookups
    "llm-prefill": _ANY._replace(matrix=1, traffic=0.5, sample=300),
    "llm-decode": _ANY._replace(matrix=0.05, traffic=2, sample=300),
}
PULL = 0.1  # toward the start, for each squared logarithm: about as much as a few pairs
KINSHIP = 0.3  # likewise, of a family's profile toward that of all families together
# Errors beyond this count linearly. Cards are judged on their worst tenth too, and the rest on their median.
ROBUST_BEYOND, CARDS_ROBUST_BEYOND = 0.1, 0.4
SETTLED = 1e-3  # of the loss: less than one pair of cards adds that is 10% off
NUDGE = 1e-6


def posed(case: Case) -> Scenario:
    """Return a case in the roofline model's terms."""
    found = scenario_of(case.old.card or REFERENCE, case.work, case.change)
    assert found
    return found


def unpack(logs: Array) -> tuple[Constants, dict[str, Profile]]:
    """Return the constants and the profiles from one vector of their logarithms."""
    values = np.exp(logs)
    table = values[len(START) :].reshape(len(START_PROFILES), -1).tolist()
    return Constants(*values[: len(START)].tolist()), {name: Profile(*row) for name, row in zip(START_PROFILES, table)}


def _columns(rows: Sequence[Sequence[float]]) -> Any:
    """Return rows of numbers as an array with one row for each of their columns."""
    return np.ascontiguousarray(np.array(rows, float).T)


def _prior() -> Array:
    """Return the matrix of the quadratic cost of moving the parameters away from their starting values."""
    ties = np.zeros((len(START_PROFILES), len(START_PROFILES)))
    for index, name in enumerate(START_PROFILES):
        if name != "unknown" and not name.startswith("llm"):
            ties[index, [0, index]] = -1, 1
    prior = PULL * np.eye(len(START) + len(START_PROFILES) * len(Profile._fields))
    prior[len(START) :, len(START) :] += KINSHIP * np.kron(ties.T @ ties, np.eye(len(Profile._fields)))
    return prior


class Fitter:
    """Fits the roofline to some cases. Many share a scenario, which is computed once for all of them."""

    def __init__(self, cases: Sequence[Case]) -> None:
        distinct: dict[Scenario, int] = {}
        self.weights = np.array([case.weight for case in cases], float)
        self.which = np.array([distinct.setdefault(posed(c), len(distinct)) if c.weight else 0 for c in cases])
        self.measured = np.array([log(case.speedup) for case in cases])
        self.scale = np.array([CARDS_ROBUST_BEYOND if case.task == "gpu" else ROBUST_BEYOND for case in cases])
        self.profile = np.array([list(START_PROFILES).index(each.profile) for each in distinct])
        jobs = [each.job for each in distinct]
        self.job = JobFeatures(*_columns(jobs))
        # Fewer still are the machines to time: `work_times` reads only these three fields of the job.
        timed: dict[tuple[Any, ...], int] = {}
        self.sides = np.array(
            [
                [
                    timed.setdefault((on, profile, job.decodes, job.convolves, job.maybe_tf32), len(timed))
                    for on in machines
                ]
                for profile, job, *machines in distinct
            ]
        ).T
        self.machines = Machine(*_columns([key[0] for key in timed]))
        self.timed_for = np.zeros(len(timed), int)
        self.timed_for[self.sides] = np.arange(len(distinct))
        self.timed_job = JobFeatures(*_columns([jobs[index] for index in self.timed_for]))
        self.prior = _prior()
        self.start = np.log([*START, *(value for profile in START_PROFILES.values() for value in profile)])

    def _predict(self, logs: Array) -> Array:
        """Return the logarithm of the predicted speedup in each distinct scenario."""
        values = np.exp(logs)
        constants = Constants(*values[: len(START)])
        profiles: Any = values[len(START) :].reshape(len(START_PROFILES), -1).T.take(self.profile, axis=1)
        both: Any = np.array(
            work_times(self.machines, self.timed_job, Profile(*profiles[:, self.timed_for]), constants)
        )
        old, new = (Times(*both.take(side, axis=1)) for side in self.sides)
        now = model_step(old, new, self.job, Profile(*profiles), constants)
        return np.asarray(np.log(step_speedup(now, self.job, constants)))

    def _slopes(self, logs: Array, predicted: Array) -> Array:
        """Return the Jacobian of `_predict`, by finite differences.

        A scenario has one profile, so a field can be nudged in all of the profiles at once.
        """
        slopes, rows, fields = np.zeros((len(predicted), len(logs))), np.arange(len(predicted)), len(Profile._fields)
        for column in range(len(START) + fields):
            nudged, shared = logs.copy(), column < len(START)
            nudged[column :: len(logs) if shared else fields] += NUDGE
            slopes[rows, column + (not shared) * fields * self.profile] = (self._predict(nudged) - predicted) / NUDGE
        return slopes

    def _loss(self, logs: Array, predicted: Array, weights: Array) -> float:
        """Return the weighted robust loss of the predictions, plus the cost of the prior."""
        errors = (predicted[self.which] - self.measured) / self.scale
        away = logs - self.start
        return float(weights @ (self.scale**2 * np.hypot(1, errors)) + away @ self.prior @ away / 2)

    def fit(self, kept: NDArray[np.bool_] | None = None, begin: Array | None = None) -> Array:
        """Return the logarithms of the parameters that best fit the cases that are `kept`.

        It takes Gauss-Newton steps from `begin`, and halves each until it lowers the loss.
        """
        weights = self.weights if kept is None else self.weights * kept
        logs = self.start if begin is None else begin
        while True:
            predicted = self._predict(logs)
            slopes, errors = self._slopes(logs, predicted), predicted[self.which] - self.measured
            softening = np.hypot(1, errors / self.scale)
            pull = np.bincount(self.which, weights * errors / softening, len(predicted))
            bend = np.bincount(self.which, weights / softening**2, len(predicted))
            gradient = slopes.T @ pull + self.prior @ (logs - self.start)
            move = -np.linalg.solve((slopes.T * bend) @ slopes + self.prior, gradient)
            move /= max(np.abs(move).max(), 1)
            loss = self._loss(logs, predicted, weights)
            while (gain := loss - self._loss(logs + move, self._predict(logs + move), weights)) < 0:
                move /= 2
            logs = logs + move
            if gain < SETTLED:
                return logs
