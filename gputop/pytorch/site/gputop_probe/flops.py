"""The FLOPs of a model's steps: counted in the steps that are observed, and worked out from their inputs for the rest.

Observing costs some microseconds for each product, so it goes on only until a fit predicts each new step's count from
the sizes of its inputs. A step is still observed now and then, to check the fit. If the checks leave the total too
uncertain, the FLOPs are unknown.
"""

from __future__ import annotations

import os
import sys
from collections import Counter, deque
from collections.abc import Hashable
from math import hypot, sqrt
from typing import Mapping  # noqa: UP035 - in Python 3.8, only this one can be subscripted

from .fit import LinearFit, Prediction
from .work import StepWork

FITTED_STEPS = 32  # the fit uses this many of the latest observed steps
MAX_PREDICTION_ERROR = 0.005
PREDICTIONS_TO_TRUST, PREDICTIONS_AFTER_A_MISS = 4, 16  # right ones in a row, before observing stops
STEPS_TO_AWAIT_AN_INPUT = 128  # how long input sizes that the fit cannot predict get to recur in an observed step
# A check comes after a quarter of the steps so far, within these limits. The prime avoids the job's own cycles.
CHECK_SHARE, FEWEST_BETWEEN_CHECKS, MOST_BETWEEN_CHECKS = 0.25, 4, 2039
# After the first steps, checks are also this far apart in time, so that they do not weigh on a job of tiny steps.
FIRST_STEPS, LEAST_BETWEEN_CHECKS_S = 48, 2.0
MAX_UNCERTAINTY = 0.02  # as a standard error of the total; an error of 5% is then rare
# Observing may take this long, and this share of the time of the steps.
BUDGET_S, BUDGET_SHARE = 3.0, 0.002
PRODUCT_COST_S, STEP_COST_S, START_COST_S, ALL_OPERATORS_START_COST_S = 10e-6, 200e-6, 2e-3, 20e-3  # on a 2 GHz core

Features = Mapping[Hashable, int]  # sizes of a step's inputs, in which its FLOPs are expected to be linear


class FlopEstimator:
    """Estimates the FLOPs per step of one model, and decides which steps must be observed for that.

    Observing a step means intercepting its matrix products to count their FLOPs, which slows the job. The other steps
    are predicted from the sizes of their inputs, by a linear fit to the observed ones.
    """

    def __init__(self) -> None:
        """Start with no steps. FLOPs are counted in a few observed steps, and a linear fit predicts the rest."""
        self.is_switched_off = os.environ.get("GPUTOP_FLOPS") == "0"
        self.problem: str | None = None  # why some of the job's arithmetic cannot be seen
        self.latest_work: StepWork | None = None
        self._observations: deque[tuple[Features, float]] = deque(maxlen=FITTED_STEPS)
        self._fit = LinearFit(())
        self._last_prediction: tuple[Features, Prediction] | None = None
        self._predictions_to_verify = PREDICTIONS_TO_TRUST
        self._last_relative_error = 0.0  # of the last prediction that was checked
        self._observing_budget_s = BUDGET_S  # the time that counting products may still cost the job
        self._has_too_many_products = False  # some step had too many products to count
        self._ran_out_of_budget = False  # before the fit was trusted, so only some steps are observed
        self._steps = self._last_observed_step = 0
        self._guess_after_step = 0  # when to stop waiting for the fit to cover `_unpredicted_steps`
        # The rest cover only the timed steps, which are those after the warm-up.
        self._total_flops = self._uncertainty_flops = self._timed_s = 0.0
        self._unchecked_flops = 0.0  # predicted since the last observed step, and not yet in the total
        # How many steps with each set of input sizes the fit could not predict.
        self._unpredicted_steps: Counter[tuple[tuple[Hashable, int], ...]] = Counter()

    @property
    def _is_fit_trusted(self) -> bool:
        """Say whether the linear fit of FLOPs to input sizes can stand in for counting each step's FLOPs.

        It must have been right several times in a row, and no step that it could not predict may be waiting.
        """
        return not self._predictions_to_verify and not self._unpredicted_steps

    @property
    def needs_all_operators(self) -> bool:
        """Say whether to also intercept the operators that have no FLOP formula, to find work that cannot be counted.

        That is slow to set up. So it is done only while the model is new or has just changed, which shows in the fit
        not being trusted, and while the time budget lasts.
        """
        return not self._is_fit_trusted and not self._ran_out_of_budget

    @property
    def steps_until_observing(self) -> int:
        """Return how many steps may run before one has its FLOPs counted: 0 for the next step, sys.maxsize for never.

        Every step is counted until the fit that predicts FLOPs is trusted. After that one is counted only to check the
        fit, at intervals that grow with the length of the run.
        """
        if self.is_switched_off or self._observing_budget_s <= 0 or self.problem:
            return sys.maxsize
        if not self._is_fit_trusted:
            return 0
        gap = min(max(int(CHECK_SHARE * self._last_observed_step), FEWEST_BETWEEN_CHECKS), MOST_BETWEEN_CHECKS)
        if self._last_observed_step > FIRST_STEPS and self._timed_s:  # keep checks seconds apart if steps are tiny
            gap = max(gap, int(LEAST_BETWEEN_CHECKS_S * self._steps / self._timed_s))
        return max(self._last_observed_step + gap - self._steps, 0)

    def add_observed(self, features: Features, work: StepWork, timed_s: float | None) -> None:
        """Add a step whose matrix products were counted, check the prediction for it, and refit FLOPs to input sizes.

        `features` are the step's input sizes. `timed_s` is its duration, or None for a warm-up step, which is in no
        total. The estimated time that the counting cost the job is taken from the budget.
        """
        was_observing = self._last_observed_step == self._steps
        cost_s = work.products * PRODUCT_COST_S + STEP_COST_S
        if not was_observing:
            cost_s += ALL_OPERATORS_START_COST_S if self.needs_all_operators else START_COST_S
        self._observing_budget_s -= cost_s
        self._count_step(timed_s)
        self._last_observed_step, self.latest_work = self._steps, work
        self.problem = work.problem or self.problem
        if timed_s is not None:
            self._total_flops += work.flops
        self._check_prediction(self._predict(features), work.flops)
        self._observations.append((features, work.flops))
        self._fit, self._last_prediction = LinearFit(self._observations), None
        if not self._predictions_to_verify:
            self._add_unpredicted_steps(only_if_predictable=True)
        self._ran_out_of_budget = not self._is_fit_trusted and (
            self._ran_out_of_budget or self._observing_budget_s <= 0
        )

    def add_unobserved(self, features: Features, timed_s: float | None) -> None:
        """Add a step whose FLOPs were not counted, and so must be predicted from its input sizes, `features`.

        If the fit cannot predict such sizes yet, the step is set aside and counting resumes. `timed_s` is the step's
        duration, or None for a warm-up step, which is in no total.
        """
        self._count_step(timed_s)
        if timed_s is None or self.is_switched_off or self.problem:
            return
        prediction = self._predict(features)
        if prediction.is_determined:
            self._unchecked_flops += prediction.value
        else:
            if not self._unpredicted_steps:
                self._guess_after_step = self._steps + STEPS_TO_AWAIT_AN_INPUT
            self._unpredicted_steps[tuple(features.items())] += 1
            self._predictions_to_verify = max(self._predictions_to_verify, PREDICTIONS_TO_TRUST)

    def observed_too_many(self, products: int) -> None:
        """Note that a step had too many matrix products to count, and take their cost from the time budget."""
        self._has_too_many_products = True
        self._observing_budget_s -= products * PRODUCT_COST_S

    def include(self, other: FlopEstimator) -> None:
        """Add the FLOPs of another estimator, whose model has turned out to be trained together with this one."""
        total, uncertainty = other._estimate()
        self._total_flops += total
        self._uncertainty_flops = hypot(self._uncertainty_flops, uncertainty)
        self.problem = self.problem or other.problem

    def per_step(self, timed_steps: int) -> tuple[int | None, str | None]:
        """Return the mean FLOPs per step after the warm-up and None, or None and the reason why they are unknown.

        Until some step's FLOPs have been counted, both are None.
        """
        if self.is_switched_off:
            return None, "GPUTOP_FLOPS=0 turns the count off"
        if self.problem:
            return None, self.problem
        if self.latest_work is None:
            return None, "a step has too many products to count" if self._has_too_many_products else None
        total, uncertainty = self._estimate() if timed_steps else (self.latest_work.flops, 0)
        if uncertainty > MAX_UNCERTAINTY * total:
            return None, "they vary from step to step in a way that the sizes of the inputs do not explain"
        if not total:
            return None, "no matrix product, convolution or attention was seen"
        return round(total / max(timed_steps, 1)), None

    def _count_step(self, timed_s: float | None) -> None:
        """Count a step, and add a share of its duration to the time that counting FLOPs may cost the job.

        Steps that have waited too long for the fit to be able to predict them are now guessed.
        """
        self._steps += 1
        if timed_s:
            self._timed_s += timed_s
            self._observing_budget_s += BUDGET_SHARE * timed_s
        if self._unpredicted_steps and self._steps > self._guess_after_step:
            self._add_unpredicted_steps(only_if_predictable=False)

    def _predict(self, features: Features) -> Prediction:
        """Return the fit's prediction, cached for as long as the same features object is passed."""
        if self._last_prediction is None or self._last_prediction[0] is not features:
            self._last_prediction = features, self._fit.predict(features)
        return self._last_prediction[1]

    def _check_prediction(self, prediction: Prediction, flops: int) -> None:
        """Compare a step's predicted FLOPs with its counted `flops`, and update how many more checks the fit needs.

        The steps that were only predicted since the last check are then added to the total, corrected by the error
        found.
        """
        if prediction.is_determined:
            error = (flops - prediction.value) / max(prediction.value, 1)
            is_right = abs(error) <= MAX_PREDICTION_ERROR
            self._predictions_to_verify = (
                max(self._predictions_to_verify - 1, 0) if is_right else PREDICTIONS_AFTER_A_MISS
            )
        else:
            error = self._last_relative_error
            self._predictions_to_verify = max(self._predictions_to_verify, PREDICTIONS_TO_TRUST)
        # The error changed at an unknown step between the two checks. So correct by the mean of the two errors, and
        # count their difference as uncertainty.
        self._total_flops += self._unchecked_flops * (1 + (self._last_relative_error + error) / 2)
        self._uncertainty_flops = hypot(
            self._uncertainty_flops, self._unchecked_flops * (error - self._last_relative_error) / sqrt(2)
        )
        self._unchecked_flops, self._last_relative_error = 0.0, error

    def _add_unpredicted_steps(self, only_if_predictable: bool) -> None:
        """Add to the total FLOPs the steps that were set aside because the fit could not predict their input sizes.

        With `only_if_predictable`, those that it still cannot predict keep waiting. Otherwise they are guessed.
        """
        for features, steps in list(self._unpredicted_steps.items()):
            prediction = self._fit.predict(dict(features))
            if prediction.is_determined or not only_if_predictable:
                flops, uncertainty = self._guess(prediction)
                self._total_flops += steps * flops
                self._uncertainty_flops += steps * uncertainty
                del self._unpredicted_steps[features]

    def _guess(self, prediction: Prediction) -> tuple[float, float]:
        """Return the FLOPs of a step that was not counted, and by how many FLOPs that may be wrong.

        If the fit's data do not determine the prediction, it may be wrong by a whole step's FLOPs.
        """
        if prediction.is_determined:
            return prediction.value, abs(self._last_relative_error * prediction.value)
        return max(prediction.value, 0), max(prediction.value, self.latest_work.flops if self.latest_work else 0)

    def _estimate(self) -> tuple[float, float]:
        """Return the FLOPs of all steps after the warm-up, and by how many FLOPs that may be wrong.

        To the total so far it adds the steps predicted since the last check, and a guess for those that could not be
        predicted.
        """
        total = self._total_flops + self._unchecked_flops
        uncertainty = hypot(self._uncertainty_flops, self._unchecked_flops * self._last_relative_error)
        for features, steps in self._unpredicted_steps.items():
            flops, step_uncertainty = self._guess(self._fit.predict(dict(features)))
            total, uncertainty = total + steps * flops, uncertainty + steps * step_uncertainty
        return total, uncertainty
