"""Predict the throughput of settings that have not been tried.

The logarithm of throughput is one of a family of curves over the batch size, plus a Gaussian process for what the curve
leaves out: the overall level, bumps at some batch sizes, and the effect of the other placeholders. Each pair of a curve
and a bump size is a hypothesis, and is weighted by how well it explains the trials.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import exp, log, log2, prod, sqrt
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.special import softmax

from gputop.commands.tune.space import Choices, SearchSpace, Setting
from gputop.commands.tune.trial import Trial
from gputop.estimate.uncertainty import Floats

# Standard deviations, as shares of throughput.
RUN_TO_RUN_SD = 0.015  # between two trials of one setting, beyond their own ranges
NO_RANGE_SD = 0.03  # assumed for a trial that was too short for a range
BUMP_PRIORS = {0.015: 0.6, 0.05: 0.3, 0.2: 0.1}  # for each size of bumps, its prior probability
EFFECT_SD, INTERACTION_SD = 0.25, 0.06  # of another placeholder's effect, and of how that changes with the batch
LEVEL_SD = 3.0  # so wide that the trials alone set the overall level

INTERACTION_SHARE = 0.25  # of the largest effect seen, which is added to INTERACTION_SD
# Length scales: in doublings of the batch size, and in places along a numeric placeholder's values.
BUMP_DOUBLINGS, INTERACTION_DOUBLINGS, NEIGHBOUR_PLACES = 1.2, 3.0, 1.5
UNSHARED_EFFECT = 0.15  # the share of a numeric value's effect that its neighbours say nothing about
SLOWDOWN_PRIOR = 0.5  # the probability that a sample costs more in a large batch
DRAWS = 48  # hypotheses that are drawn to stand for all
Z_80 = 1.2816  # standard deviations from the middle of an 80% range to its end
MIN_VARIANCE = 1e-12  # keeps a standard deviation safe to divide by


class Curve(NamedTuple):
    """One possible shape of throughput against batch size.

    A step takes a fixed time plus a time for each sample. A sample may cost more once the batch outgrows a cache.
    """

    break_even_batch: float  # at which the two parts of a step take equally long
    overlap: int  # the p of the p-norm of the two parts: 1 adds them; more if host and device work side by side
    slowdown: float = 0  # the share by which a sample costs more in a very large batch
    slowdown_batch: float = 1  # at which half of the slowdown has set in

    def log_throughput(self, batch: int) -> float:
        """Return the logarithm of the throughput at this batch size, apart from a constant.

        The time for one sample is the p-norm, with p = `overlap`, of its share of the step's fixed time and its own
        time. Its own time rises from 1 to 1 + `slowdown` as the batch grows past `slowdown_batch`.
        """
        fixed_time = self.break_even_batch / batch  # both times are for one sample
        sample_time = 1 + self.slowdown / (1 + (self.slowdown_batch / batch) ** 2)
        return -log(fixed_time**self.overlap + sample_time**self.overlap) / self.overlap


def _curves_with_priors() -> dict[Curve, float]:
    """Return a grid of possible curves of throughput against batch size, each with its prior weight.

    The curves in which a sample costs more in a large batch share the weight SLOWDOWN_PRIOR. The plain one has the
    rest.
    """
    break_even_batches = [2 ** (half_doublings / 2) for half_doublings in range(-4, 23)]  # from 1/4 to 2048
    slowdowns = [(slowdown, 2.0**power) for slowdown in (0.12, 0.35, 1) for power in range(2, 14)]
    priors = {}
    for break_even_batch in break_even_batches:
        for overlap in (1, 3):
            priors[Curve(break_even_batch, overlap)] = 1 - SLOWDOWN_PRIOR
            for slowdown, slowdown_batch in slowdowns:
                if slowdown_batch > break_even_batch:  # true of about half of `slowdowns`, hence the / 2
                    curve = Curve(break_even_batch, overlap, slowdown, slowdown_batch)
                    priors[curve] = SLOWDOWN_PRIOR / (len(slowdowns) / 2)
    return priors


_CURVE_PRIORS = _curves_with_priors()


@lru_cache(maxsize=256)
def _curve_values(batch: int) -> Floats:
    """Return the log throughput at this batch size under each candidate curve of throughput against batch size."""
    return np.array([curve.log_throughput(batch) for curve in _CURVE_PRIORS])


def _interaction_sd(trials: Sequence[Trial]) -> float:
    """Return the prior standard deviation of how the effect of a setting such as {workers} varies with the batch size.

    It grows with the largest log speed-up seen between two trials of one batch size, since a large effect moves the
    bottleneck, as from the dataloader to the GPU.
    """
    largest_effect = max(log(a.rate / b.rate) for a in trials for b in trials if a.setting.batch == b.setting.batch)
    return INTERACTION_SD + INTERACTION_SHARE * min(largest_effect, 1)


def _noise_variance(trial: Trial) -> float:
    """Return the variance of a trial's log throughput: its measuring error, plus what differs between runs.

    The measuring error comes from the trial's 80% confidence interval, or is NO_RANGE_SD if it was too short for one.
    """
    own_sd = (trial.throughput.high / trial.rate - 1) / Z_80 if trial.throughput and trial.has_range else NO_RANGE_SD
    return RUN_TO_RUN_SD**2 + own_sd**2


def _gaussian_kernel(distance: float, length_scale: float) -> float:
    return exp(-((distance / length_scale) ** 2) / 2)


def _value_correlation(choices: Choices, index_a: int, index_b: int) -> float:
    """Return the prior correlation between the effects on throughput of two values of one command-line placeholder.

    Neighbouring numbers, such as 4 and 8 workers, should run alike. Words, such as "fp32" and "bf16", are unrelated.
    """
    if index_a == index_b:
        return 1
    if not choices.is_numeric:
        return 0
    return (1 - UNSHARED_EFFECT) * _gaussian_kernel(index_a - index_b, NEIGHBOUR_PLACES)


class _GaussianProcess:
    """A Gaussian process on the residuals of the trials' log throughputs from each candidate curve over batch size.

    `bump_sd` is the prior standard deviation of bumps: local deviations from a smooth curve at some batch sizes.
    """

    def __init__(self, space: SearchSpace, trials: Sequence[Trial], bump_sd: float) -> None:
        self._space, self._bump_sd, self._interaction_sd = space, bump_sd, _interaction_sd(trials)
        self._tried = [trial.setting for trial in trials]
        covariances = np.array([[self._covariance(a, b) for b in self._tried] for a in self._tried])
        self._cholesky = cholesky(covariances + np.diag([_noise_variance(trial) for trial in trials]), lower=True)
        # A row for each trial, and a column for each curve.
        residuals = [log(trial.rate / trials[0].rate) - _curve_values(trial.setting.batch) for trial in trials]
        self._whitened_residuals: Floats = solve_triangular(self._cholesky, residuals, lower=True)

    def _covariance(self, a: Setting, b: Setting) -> float:
        """Return the prior covariance of two settings' log throughputs.

        Its terms are the overall level, which all settings share; bumps, which nearby batch sizes share; the effects of
        the placeholders other than the batch size; and the interaction of those effects with the batch size.
        """
        doublings = log2(a.batch / b.batch)
        covariance = LEVEL_SD**2 + self._bump_sd**2 * _gaussian_kernel(doublings, BUMP_DOUBLINGS)
        if not self._space.others:
            return covariance
        correlations = list(map(_value_correlation, self._space.others, a.variant, b.variant))
        interaction_variance = self._interaction_sd**2 + self._bump_sd**2
        interaction = interaction_variance * _gaussian_kernel(doublings, INTERACTION_DOUBLINGS) * prod(correlations)
        return covariance + EFFECT_SD**2 * sum(correlations) + interaction

    def _whitened_covariances(self, setting: Setting) -> Floats:
        """Return a setting's covariance with each trial, multiplied by the inverse of the Cholesky factor."""
        covariances = [self._covariance(setting, tried) for tried in self._tried]
        return np.asarray(solve_triangular(self._cholesky, covariances, lower=True))

    def log_likelihoods(self) -> Floats:
        """Return the trials' log-likelihood, apart from a constant, under each candidate curve over batch size."""
        return np.asarray(-np.log(np.diag(self._cholesky)).sum() - (self._whitened_residuals**2).sum(axis=0) / 2)

    def means(self, setting: Setting, curves: Sequence[int]) -> Floats:
        """Return the posterior mean of a setting's log throughput under each of these curves, given by index."""
        corrections = self._whitened_covariances(setting) @ self._whitened_residuals[:, curves]
        return np.asarray(_curve_values(setting.batch)[curves] + corrections)

    def difference_sd(self, a: Setting, b: Setting) -> float:
        """Return the posterior standard deviation of the difference between two settings' log throughputs."""
        prior_variance = self._covariance(a, a) + self._covariance(b, b) - 2 * self._covariance(a, b)
        explained = self._whitened_covariances(a) - self._whitened_covariances(b)
        return sqrt(max(prior_variance - float(explained @ explained), MIN_VARIANCE))


class ThroughputModel:
    """The Bayesian posterior over the throughput of any setting, given the measured trials.

    A hypothesis is a curve of throughput against batch size, with a size for the bumps (local deviations) from that
    curve. DRAWS equally likely hypotheses are drawn to stand for the posterior.
    """

    def __init__(self, space: SearchSpace, trials: Sequence[Trial]) -> None:
        """Weigh each pair of a curve over batch size and a size of deviations ("bumps") by the trials, then sample."""
        processes = [_GaussianProcess(space, trials, bump_sd) for bump_sd in BUMP_PRIORS]
        # A row for each size of bumps, and a column for each curve.
        log_priors = np.log(np.outer(list(BUMP_PRIORS.values()), list(_CURVE_PRIORS.values())))
        posterior = softmax(log_priors + [process.log_likelihoods() for process in processes])
        # The draws are evenly spaced quantiles, so the same trials always give the same search.
        drawn = np.searchsorted(posterior.cumsum(), (np.arange(DRAWS) + 0.5) / DRAWS)
        rows, curves = np.unravel_index(drawn, posterior.shape)
        self._drawn_curves = {processes[row]: curves[rows == row].tolist() for row in np.unique(rows)}

    def log_throughputs(self, setting: Setting) -> Floats:
        """Return log(a setting's throughput / the first trial's), under each model drawn from the posterior."""
        return np.concatenate([process.means(setting, curves) for process, curves in self._drawn_curves.items()])

    def difference_sds(self, a: Setting, b: Setting) -> Floats:
        """Return the standard deviation of log(a's throughput / b's), under each model drawn from the posterior."""
        return np.concatenate(
            [np.full(len(curves), process.difference_sd(a, b)) for process, curves in self._drawn_curves.items()]
        )
