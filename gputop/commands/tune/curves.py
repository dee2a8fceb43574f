"""What throughput may be at settings that have not been tried.

Its logarithm is one of a family of curves over the batch, plus a Gaussian process for what the curve leaves out: its
level, its bumps, and the effect of the other placeholders. Each curve is weighed by how well it explains the trials.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import exp, log, log2, prod, sqrt
from operator import mul, sub
from typing import NamedTuple

from gputop.commands.tune.space import Setting, Space
from gputop.commands.tune.trial import Trial

# Standard deviations, as shares of throughput.
RUN_TO_RUN = 0.015  # between two trials of one setting, beyond their own ranges
NO_RANGE = 0.03  # assumed of a trial that was too short for a range
BUMPS = {0.015: 0.6, 0.05: 0.3, 0.2: 0.1}  # with how likely each is beforehand
EFFECT, INTERACTION = 0.25, 0.06  # of another placeholder, and of how its effect changes with the batch
INTERACTION_SHARE = 0.25  # of the largest effect seen
LEVEL = 3.0
BUMP_OCTAVES, INTERACTION_OCTAVES, NEIGHBOURS = 1.2, 3.0, 1.5  # over which each stays alike
KINK = 0.15  # of a number's effect, the share that its neighbours say nothing about
FALL_CHANCE = 0.5
DRAWS = 48
Z_80 = 1.2816


class Curve(NamedTuple):
    """A step takes a fixed time plus so much a sample, and a sample costs more once the batch outgrows a cache."""

    even_batch: float  # at which the two parts of a step are equal
    overlap: int  # 1 where they add up. More where the host and the device work side by side
    fall: float = 0
    fall_batch: float = 1

    def at(self, batch: int) -> float:
        dearer = 1 + self.fall / (1 + (self.fall_batch / batch) ** 2)
        return -log((self.even_batch / batch) ** self.overlap + dearer**self.overlap) / self.overlap


_FALLS = [(fall, 2.0**power) for fall in (0.12, 0.35, 1) for power in range(2, 14)]
_CURVES = [
    Curve(2 ** (half / 2), overlap, *fall)
    for half in range(-4, 23)
    for overlap in (1, 3)
    for fall in [(0, 1), *_FALLS]
    if not fall[0] or fall[1] > 2 ** (half / 2)
]
_PRIORS = [log(FALL_CHANCE / (len(_FALLS) / 2) if curve.fall else 1 - FALL_CHANCE) for curve in _CURVES]


@lru_cache(maxsize=256)
def _all_at(batch: int) -> list[float]:
    return [curve.at(batch) for curve in _CURVES]


def _interaction(trials: Sequence[Trial]) -> float:
    """A placeholder with a large effect has moved the bottleneck, as from the loader to the GPU, and so the curve."""
    effects = (log(a.rate / b.rate) for a in trials for b in trials if a.setting.batch == b.setting.batch)
    return INTERACTION + INTERACTION_SHARE * min(max(effects), 1)


def _near(distance: float, scale: float) -> float:
    return exp(-((distance / scale) ** 2) / 2)


def _whitened(lower: Sequence[Sequence[float]], values: Sequence[float]) -> list[float]:
    """Solves a triangular system."""
    solved: list[float] = []
    for row, value in zip(lower, values):
        solved.append((value - sum(map(mul, row, solved))) / row[-1])
    return solved


class Belief:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        """Of trials that were measured."""
        self._space, self._tried = space, [trial.setting for trial in trials]
        self._interaction = _interaction(trials)
        self._lower = {bumps: self._cholesky(trials, bumps) for bumps in BUMPS}
        logs = [log(trial.rate / trials[0].rate) for trial in trials]
        left = [list(map(sub, logs, curve)) for curve in zip(*(_all_at(batch) for batch, _ in self._tried))]
        fits, scores = [], []
        for bumps, lower in self._lower.items():
            base = log(BUMPS[bumps]) - sum(log(row[-1]) for row in lower)
            for index, residuals in enumerate(left):
                white = _whitened(lower, residuals)
                fits.append((bumps, index, white))
                scores.append(base + _PRIORS[index] - sum(map(mul, white, white)) / 2)
        top = max(scores)
        upto = list(accumulate(exp(score - top) for score in scores))
        self._draws = [fits[bisect_left(upto, (draw + 0.5) / DRAWS * upto[-1])] for draw in range(DRAWS)]

    def _covariance(self, a: Setting, b: Setting, bumps: float) -> float:
        octaves = log2(a.batch / b.batch)
        alike = [
            (1 - KINK) * _near(i - j, NEIGHBOURS) if choices.ordered and i != j else float(i == j)
            for choices, i, j in zip(self._space.others, a.variant, b.variant)
        ]
        shared = LEVEL**2 + bumps**2 * _near(octaves, BUMP_OCTAVES) + EFFECT**2 * sum(alike)
        own = (self._interaction**2 + bumps**2) * _near(octaves, INTERACTION_OCTAVES) * prod(alike)
        return shared + own if alike else shared

    def _cholesky(self, trials: Sequence[Trial], bumps: float) -> list[list[float]]:
        lower: list[list[float]] = []
        for trial in trials:
            row, rest = self._given(lower, trial.setting, bumps)
            own = (trial.throughput.high / trial.rate - 1) / Z_80 if trial.throughput and trial.has_range else NO_RANGE
            lower.append([*row, sqrt(rest + RUN_TO_RUN**2 + own**2)])
        return lower

    def _given(self, lower: list[list[float]], setting: Setting, bumps: float) -> tuple[list[float], float]:
        row = _whitened(lower, [self._covariance(setting, other, bumps) for other in self._tried])
        return row, max(self._covariance(setting, setting, bumps) - sum(map(mul, row, row)), 0)

    def means(self, setting: Setting) -> list[float]:
        """The logarithm of its throughput over the first trial's, in each of some equally likely cases."""
        rows = {bumps: self._given(lower, setting, bumps)[0] for bumps, lower in self._lower.items()}
        curves = _all_at(setting.batch)
        return [curves[index] + sum(map(mul, rows[bumps], white)) for bumps, index, white in self._draws]

    def doubts(self, setting: Setting, other: Setting) -> list[float]:
        """The standard deviation of the difference between the two, in each case."""
        doubts = {}
        for bumps, lower in self._lower.items():
            (ours, our_rest), (theirs, their_rest) = (self._given(lower, each, bumps) for each in (setting, other))
            shared = self._covariance(setting, other, bumps) - sum(map(mul, ours, theirs))
            doubts[bumps] = sqrt(max(our_rest + their_rest - 2 * shared, 1e-12))
        return [doubts[bumps] for bumps, _, _ in self._draws]
