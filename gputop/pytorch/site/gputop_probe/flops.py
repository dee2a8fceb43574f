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

FITTED_STEPS = 32  # the latest that were observed
MAX_PREDICTION_ERROR = 0.005
PREDICTIONS_TO_TRUST, PREDICTIONS_AFTER_A_MISS = 4, 16  # right ones in a row, before observing stops
STEPS_TO_AWAIT_AN_INPUT = 128  # of a kind that came in an unobserved step, and that the fit does not determine
# A check comes after a quarter of the steps so far, within these limits. The prime avoids the job's own cycles.
CHECK_SHARE, FEWEST_BETWEEN_CHECKS, MOST_BETWEEN_CHECKS = 0.25, 4, 2039
# After the first steps, checks are also this far apart in time, so that they do not weigh on a job of tiny steps.
FIRST_STEPS, LEAST_BETWEEN_CHECKS_S = 48, 2.0
MAX_UNCERTAINTY = 0.02  # as a standard error of the total; an error of 5% is then rare
# Observing may take this long, and this share of the time of the steps.
BUDGET_S, BUDGET_SHARE = 3.0, 0.002
PRODUCT_COST_S, STEP_COST_S, START_COST_S, THOROUGH_START_COST_S = 10e-6, 200e-6, 2e-3, 20e-3  # on a 2 GHz core

Features = Mapping[Hashable, int]  # sizes of a step's inputs, in which its FLOPs are expected to be linear


class FlopEstimator:
    """Estimates the FLOPs per step of one model, and decides which steps must be observed for that."""

    def __init__(self) -> None:
        self.is_switched_off = os.environ.get("GPUTOP_FLOPS") == "0"
        self.problem: str | None = None  # why some of the job's arithmetic cannot be seen
        self.latest: StepWork | None = None
        self._observations: deque[tuple[Features, float]] = deque(maxlen=FITTED_STEPS)
        self._fit = LinearFit(())
        self._last_prediction: tuple[Features, Prediction] | None = None
        self._predictions_to_verify = PREDICTIONS_TO_TRUST
        self._error = 0.0  # of the last prediction that was checked, as a share of it
        self._budget_s = BUDGET_S  # the time that observing may still take
        self._has_too_many_products = False  # some step had too many products to count
        self._is_sampling = False  # the budget ran out before the fit settled
        self._steps = self._last_observed_step = 0
        self._awaited_until = 0  # the step after which undetermined steps are guessed
        # Of the timed steps:
        self._total = self._uncertainty = self._timed_s = 0.0
        self._unchecked = 0.0  # predicted since the last observed step, and not yet in the total
        self._undetermined: Counter[tuple[tuple[Hashable, int], ...]] = Counter()  # steps, by their features

    @property
    def _is_settled(self) -> bool:
        """Say whether the fit has been predicting the steps, so that observing one is only a check."""
        return not self._predictions_to_verify and not self._undetermined

    @property
    def needs_thorough_observing(self) -> bool:
        """Say whether the model is new or has just changed, and so may run operators that have no formula."""
        return not self._is_settled and not self._is_sampling

    @property
    def steps_until_observing(self) -> int:
        """Return how many steps may run before the next observed one: 0 for the next step, sys.maxsize for never."""
        if self.is_switched_off or self._budget_s <= 0 or self.problem:
            return sys.maxsize
        if not self._is_settled:
            return 0
        gap = min(max(int(CHECK_SHARE * self._last_observed_step), FEWEST_BETWEEN_CHECKS), MOST_BETWEEN_CHECKS)
        if self._last_observed_step > FIRST_STEPS and self._timed_s:
            gap = max(gap, int(LEAST_BETWEEN_CHECKS_S * self._steps / self._timed_s))
        return max(self._last_observed_step + gap - self._steps, 0)

    def add_observed(self, features: Features, work: StepWork, timed_s: float | None) -> None:
        """Add a step whose products were counted. `timed_s` is None for a warm-up step, which is in no total."""
        was_observing = self._last_observed_step == self._steps
        cost_s = work.products * PRODUCT_COST_S + STEP_COST_S
        if not was_observing:
            cost_s += THOROUGH_START_COST_S if self.needs_thorough_observing else START_COST_S
        self._budget_s -= cost_s
        self._advance(timed_s)
        self._last_observed_step, self.latest = self._steps, work
        self.problem = work.problem or self.problem
        if timed_s is not None:
            self._total += work.flops
        self._check(self._predict(features), work.flops)
        self._observations.append((features, work.flops))
        self._fit, self._last_prediction = LinearFit(self._observations), None
        if not self._predictions_to_verify:
            self._settle_undetermined(only_determined=True)
        self._is_sampling = not self._is_settled and (self._is_sampling or self._budget_s <= 0)

    def add_unobserved(self, features: Features, timed_s: float | None) -> None:
        """Add a step whose FLOPs must be predicted. If the fit cannot do so yet, keep the step and resume observing."""
        self._advance(timed_s)
        if timed_s is None or self.is_switched_off or self.problem:
            return
        prediction = self._predict(features)
        if prediction.is_determined:
            self._unchecked += prediction.value
        else:
            if not self._undetermined:
                self._awaited_until = self._steps + STEPS_TO_AWAIT_AN_INPUT
            self._undetermined[tuple(features.items())] += 1
            self._predictions_to_verify = max(self._predictions_to_verify, PREDICTIONS_TO_TRUST)

    def observed_too_many(self, products: int) -> None:
        """Note that a step had too many products to count, and charge the budget for observing them."""
        self._has_too_many_products = True
        self._budget_s -= products * PRODUCT_COST_S

    def include(self, other: FlopEstimator) -> None:
        """Add the steps of another model, which has turned out to be part of the same job."""
        total, uncertainty = other._estimate()
        self._total += total
        self._uncertainty = hypot(self._uncertainty, uncertainty)
        self.problem = self.problem or other.problem

    def per_step(self, timed_steps: int) -> tuple[int | None, str | None]:
        """Return the mean FLOPs of the timed steps and None, or None and the reason why they are unknown.

        Until a step has been observed, both are None.
        """
        if self.is_switched_off:
            return None, "GPUTOP_FLOPS=0 turns the count off"
        if self.problem:
            return None, self.problem
        if self.latest is None:
            return None, "a step has too many products to count" if self._has_too_many_products else None
        total, uncertainty = self._estimate() if timed_steps else (self.latest.flops, 0)
        if uncertainty > MAX_UNCERTAINTY * total:
            return None, "they vary from step to step in a way that the sizes of the inputs do not explain"
        if not total:
            return None, "no matrix product, convolution or attention was seen"
        return round(total / max(timed_steps, 1)), None

    def _advance(self, timed_s: float | None) -> None:
        """Count a step, add its share to the observing budget, and guess the undetermined steps if they are overdue."""
        self._steps += 1
        if timed_s:
            self._timed_s += timed_s
            self._budget_s += BUDGET_SHARE * timed_s
        if self._undetermined and self._steps > self._awaited_until:
            self._settle_undetermined(only_determined=False)

    def _predict(self, features: Features) -> Prediction:
        """Return the fit's prediction, cached for as long as the same features object is passed."""
        if self._last_prediction is None or self._last_prediction[0] is not features:
            self._last_prediction = features, self._fit.predict(features)
        return self._last_prediction[1]

    def _check(self, prediction: Prediction, flops: int) -> None:
        """Compare a prediction with the observed FLOPs, and move the steps since the last check into the total."""
        if prediction.is_determined:
            error = (flops - prediction.value) / max(prediction.value, 1)
            is_right = abs(error) <= MAX_PREDICTION_ERROR
            self._predictions_to_verify = (
                max(self._predictions_to_verify - 1, 0) if is_right else PREDICTIONS_AFTER_A_MISS
            )
        else:
            error = self._error
            self._predictions_to_verify = max(self._predictions_to_verify, PREDICTIONS_TO_TRUST)
        # The error changed at an unknown step between the two checks. Take the mean, and count the rest as uncertainty.
        self._total += self._unchecked * (1 + (self._error + error) / 2)
        self._uncertainty = hypot(self._uncertainty, self._unchecked * (error - self._error) / sqrt(2))
        self._unchecked, self._error = 0.0, error

    def _settle_undetermined(self, only_determined: bool) -> None:
        """Add to the total the waiting steps that the fit could not predict when they ran.

        With `only_determined`, those that it still cannot predict keep waiting. Otherwise they are guessed.
        """
        for features, steps in list(self._undetermined.items()):
            prediction = self._fit.predict(dict(features))
            if prediction.is_determined or not only_determined:
                flops, uncertainty = self._guess(prediction)
                self._total += steps * flops
                self._uncertainty += steps * uncertainty
                del self._undetermined[features]

    def _guess(self, prediction: Prediction) -> tuple[float, float]:
        """Return the FLOPs of a step that was not observed, and by how much they may be wrong."""
        if prediction.is_determined:
            return prediction.value, abs(self._error * prediction.value)
        return max(prediction.value, 0), max(prediction.value, self.latest.flops if self.latest else 0)

    def _estimate(self) -> tuple[float, float]:
        """Return the FLOPs of all the timed steps, and by how much they may be wrong."""
        total = self._total + self._unchecked
        uncertainty = hypot(self._uncertainty, self._unchecked * self._error)
        for features, steps in self._undetermined.items():
            flops, step_uncertainty = self._guess(self._fit.predict(dict(features)))
            total, uncertainty = total + steps * flops, uncertainty + steps * step_uncertainty
        return total, uncertainty
