"""A linear least-squares fit, which also says whether its observations determine a prediction."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from operator import mul
from typing import NamedTuple

TOLERANCE = 1e-9  # a smaller fraction of a value counts as rounding error
PREDICTION_TOLERANCE = 1000 * TOLERANCE  # looser, since a prediction adds up the rounding errors of the fit


class Prediction(NamedTuple):
    """A predicted value, and whether the observations are enough to determine it."""

    value: float
    is_determined: bool  # the features are a linear combination of observed ones


class _Column(NamedTuple):
    """One feature's values over all observations, expressed in the orthogonal basis."""

    name: Hashable
    coefficients: list[float]  # of its projections on the earlier basis vectors
    is_independent: bool  # of the earlier columns. If so, its residual is the next basis vector


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return float(sum(map(mul, left, right)))


class LinearFit:
    """A least-squares fit of a value to named features, by Gram-Schmidt orthogonalization.

    Where features are linearly dependent, the first of them explains the value.
    """

    def __init__(self, observations: Sequence[tuple[Mapping[Hashable, int], float]]) -> None:
        """Fit the observations, each of which is a pair of features and the value measured for them."""
        self._basis: list[list[float]] = []
        self._columns: list[_Column] = []
        self._names = dict.fromkeys(name for features, _ in observations for name in features)
        for name in self._names:
            column = [float(features.get(name, 0)) for features, _ in observations]
            coefficients, residual = self._project(column)
            is_independent = _dot(residual, residual) > TOLERANCE**2 * _dot(column, column)
            self._columns.append(_Column(name, coefficients, is_independent))
            if is_independent:
                self._basis.append(residual)
        self._coefficients, _ = self._project([value for _, value in observations])

    def _project(self, column: list[float]) -> tuple[list[float], list[float]]:
        """Return the column's coefficients on the basis, and the part of it that the basis does not span."""
        coefficients = []
        for direction in self._basis:
            coefficient = _dot(direction, column) / _dot(direction, direction)
            column = [value - coefficient * along for value, along in zip(column, direction)]
            coefficients.append(coefficient)
        return coefficients, column

    def predict(self, features: Mapping[Hashable, int]) -> Prediction:
        """Predict the value for these features.

        It is undetermined if a feature is new, or if features that were linearly dependent in all observations are not
        so here.
        """
        is_determined = bool(self._basis) and features.keys() <= self._names.keys()
        coordinates: list[float] = []  # of the features in the orthogonal basis, by forward substitution
        for name, coefficients, is_independent in self._columns:
            terms = list(map(mul, coefficients, coordinates))
            residual = features.get(name, 0) - sum(terms)
            if is_independent:
                coordinates.append(residual)
            elif abs(residual) > PREDICTION_TOLERANCE * (features.get(name, 0) + sum(map(abs, terms))):
                is_determined = False
        return Prediction(_dot(self._coefficients, coordinates), is_determined)
