"""Confidence intervals for the mean of a series whose readings are not independent.

The mean is the series' cosine coefficient at frequency zero, so its variance is the noise spectrum there. That is
estimated from the next coefficients. Each of a family of spectra (white noise, AR(1) noise with a correlation time from
short to a third of the run, and mixtures of the two) is weighted by how well it explains them. Disagreement among the
spectra costs degrees of freedom. Two runs whose noise looks alike weight the spectra together. Fast periodic swings lie
above these frequencies, and do not widen the interval.

This imports numpy and scipy, so only the commands that need it may import it.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import exp, inf, log, sqrt
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct
from scipy.special import softmax, stdtrit

Floats = NDArray[np.float64]

MAX_BLOCKS, MAX_COEFFICIENTS = 192, 96  # a longer series is averaged into this many blocks before it is transformed
RUN_LENGTHS = (3, 5, 8, 12, 18, 27, 40, 60, 90, 140, 220, 400)  # the run's length, in correlation times of the noise
WHITE_LEVELS = (0, 0.01, 0.05, 0.2)  # white noise added to AR(1) noise, as a share of its spectrum at zero
# Prior weights, against 1 for AR(1) noise. They were tuned on the benchmark's low seeds.
WHITE_PRIOR, MIXTURE_PRIOR = 4, 0.03
SHORT_RUN_LENGTH, SHORT_RUN_POWER = 30, 1.3  # under this many correlation times, the prior falls with this power
PEAK_FACTOR, PEAK_NEIGHBOURS = 25, 8  # a squared coefficient this far above its neighbours' median is a cycle
SHARED_SPECTRUM_MARGIN = 4  # two runs share a spectrum unless that lowers their log-likelihood by this much
MIN_DEGREES, MAX_DEGREES = 2, 200


class MeanEstimate(NamedTuple):
    """The mean of a noisy series, with its variance under each of several models of the noise's spectrum.

    A constant series has no noise, so only `mean` is set.
    """

    mean: float
    coefficient_count: int = 0  # the cosine coefficients that the rest is estimated from
    variances: tuple[float, ...] = ()  # of the mean, under each spectrum
    log_likelihoods: tuple[float, ...] = ()  # of each spectrum

    def times(self, factor: float) -> "MeanEstimate":
        """Return the estimate for the same series multiplied by `factor`."""
        variances = tuple(variance * factor**2 for variance in self.variances)
        return self._replace(mean=self.mean * factor, variances=variances)


class Uncertainty(NamedTuple):
    """The variance of an estimate, and the degrees of freedom with which that variance is known."""

    variance: float
    degrees: float


class Interval(NamedTuple):
    """A confidence interval."""

    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return not self.low <= 0 <= self.high

    @property
    def largest_magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


def _ar1_coefficient_variances(count: int, run_length: float) -> Floats:
    """Return the relative variances of cosine coefficients 0 to `count` of AR(1) noise.

    `run_length` is in correlation times. The second factor corrects the spectrum for the run's two ends.
    """
    frequencies = np.arange(count + 1)
    spectrum = 1 / (1 + (np.pi * frequencies / run_length) ** 2)
    end_effect = np.where(frequencies == 0, 1, 2) * (1 - np.cos(np.pi * frequencies) * exp(-run_length)) / run_length
    return np.asarray(spectrum * (1 - spectrum * end_effect))


@lru_cache(maxsize=8)
def _candidate_spectra(count: int) -> tuple[Floats, Floats]:
    """Return the candidate noise spectra, one a row, and the logarithm of each one's prior weight.

    A row has the variances of cosine coefficients 1 to `count`, divided by the variance of the mean.
    """
    spectra, log_priors = [np.ones(count)], [log(WHITE_PRIOR)]
    for run_length in RUN_LENGTHS:
        ar1 = _ar1_coefficient_variances(count, run_length)
        log_prior = SHORT_RUN_POWER * log(min(run_length / SHORT_RUN_LENGTH, 1))
        for white in WHITE_LEVELS:
            spectra.append((white + ar1[1:]) / (white + ar1[0]))
            log_priors.append(log_prior + log(MIXTURE_PRIOR) if white else log_prior)
    return np.array(spectra), np.array(log_priors)


def _block_means(values: Floats) -> Floats:
    """Average a long series into MAX_BLOCKS blocks of equal length. A value on a boundary counts in part for both."""
    if len(values) <= MAX_BLOCKS:
        return values
    running_sums = np.concatenate([[0], np.cumsum(values)])
    edges = np.linspace(0, len(values), MAX_BLOCKS + 1)
    sums_at_edges = np.interp(edges, np.arange(len(running_sums)), running_sums)
    return np.asarray(np.diff(sums_at_edges) * MAX_BLOCKS / len(values))


def _without_peaks(squares: list[float]) -> Floats:
    """Cap the squared coefficients that stand far above their neighbours, except at the lowest frequencies.

    Such a peak is a cycle that repeats many times in the run, which moves the mean very little.
    """
    capped = squares[:PEAK_NEIGHBOURS]
    for index in range(PEAK_NEIGHBOURS, len(squares)):
        neighbours = squares[index - PEAK_NEIGHBOURS : index + PEAK_NEIGHBOURS + 1]
        capped.append(min(squares[index], PEAK_FACTOR * median(neighbours)))
    return np.array(capped)


def estimate_mean(values: Sequence[float]) -> MeanEstimate:
    """Return the mean of three values or more, with its variance under each candidate spectrum of the noise.

    Neighbouring values may be correlated, so the noise is measured from the series' low-frequency cosine coefficients.
    Each candidate spectrum turns those into a variance of the mean, and gets a likelihood for how well it explains
    them.
    """
    if min(values) == max(values):
        return MeanEstimate(values[0])
    mean = sum(values) / len(values)
    blocks = _block_means(np.array(values) - mean)
    # With this scale, each coefficient of white noise has the same variance as the mean.
    coefficients = dct(blocks, norm="ortho")[1 : MAX_COEFFICIENTS + 1] / sqrt(len(blocks))
    squares = _without_peaks((coefficients**2).tolist())
    if not squares.any():
        return MeanEstimate(mean)
    count = len(squares)
    spectra, _ = _candidate_spectra(count)
    variances = (squares / spectra).mean(axis=1)
    log_likelihoods = -(count * np.log(variances) + np.log(spectra).sum(axis=1)) / 2
    return MeanEstimate(mean, count, tuple(variances.tolist()), tuple(log_likelihoods.tolist()))


def uncertainty_of(*means: MeanEstimate) -> Uncertainty:
    """Return the uncertainty of one mean, or of the sum or difference of means whose noise has the same spectrum.

    Each mean comes with a variance under each candidate spectrum of its noise. The result is their geometric mean over
    the spectra, weighted by each spectrum's posterior probability.
    """
    noisy = [mean for mean in means if mean.coefficient_count]
    if not noisy:
        return Uncertainty(0, inf)
    _, log_priors = _candidate_spectra(noisy[0].coefficient_count)
    weights = softmax(log_priors + np.sum([mean.log_likelihoods for mean in noisy], axis=0))
    variances = np.array([mean.variances for mean in noisy])  # a row for each mean, a column for each spectrum
    log_totals = np.log(variances.sum(axis=0))
    log_variance = np.average(log_totals, weights=weights)
    # Two things cost degrees of freedom: spectra that disagree, and few coefficients (the Welch-Satterthwaite formula).
    disagreement = np.average((log_totals - log_variance) ** 2, weights=weights)
    likeliest = variances[:, weights.argmax()]
    sampling = np.sum((likeliest / likeliest.sum()) ** 2 / [mean.coefficient_count for mean in noisy])
    return Uncertainty(exp(log_variance), max(float(1 / (sampling + disagreement / 2)), MIN_DEGREES))


def combine(uncertainties: Sequence[Uncertainty]) -> Uncertainty:
    """Return the uncertainty of a sum of independent estimates, with Welch's degrees of freedom."""
    variance = sum(part.variance for part in uncertainties)
    if not variance:
        return Uncertainty(0, inf)
    return Uncertainty(variance, variance**2 / sum(part.variance**2 / part.degrees for part in uncertainties))


def _paired_variances(a: MeanEstimate, b: MeanEstimate) -> tuple[float, float, float]:
    """Return the variance of each of two means, and the degrees of freedom of their difference.

    If one noise spectrum explains both series nearly as well as a separate one for each, the two series are pooled to
    estimate it, and both variances are scaled to add up to the pooled result.
    """
    of_a, of_b = uncertainty_of(a), uncertainty_of(b)
    if not of_a.variance or not of_b.variance:
        return of_a.variance, of_b.variance, min(of_a.degrees, of_b.degrees)
    best_shared_fit = np.add(a.log_likelihoods, b.log_likelihoods).max()
    best_separate_fit = max(a.log_likelihoods) + max(b.log_likelihoods)
    if best_shared_fit < best_separate_fit - SHARED_SPECTRUM_MARGIN:
        return of_a.variance, of_b.variance, combine([of_a, of_b]).degrees
    shared = uncertainty_of(a, b)
    scale = shared.variance / (of_a.variance + of_b.variance)
    return scale * of_a.variance, scale * of_b.variance, shared.degrees


def t_quantile(alpha: float, degrees: float) -> float:
    """Return the critical value of Student's t for a two-sided test at the significance level `alpha`."""
    return float(stdtrit(min(degrees, MAX_DEGREES), 1 - alpha / 2))


def change_intervals(a: MeanEstimate, b: MeanEstimate, alpha: float) -> tuple[Interval, Interval | None]:
    """Return Student's interval for b - a, and Fieller's for b / a - 1, each with the confidence 1 - alpha.

    The second is None if a may be zero. Either both intervals contain zero, or neither does.
    """
    variance_a, variance_b, degrees = _paired_variances(a, b)
    t = t_quantile(alpha, degrees)
    half_width = t * sqrt(variance_a + variance_b)
    difference = Interval(b.mean - a.mean - half_width, b.mean - a.mean + half_width)
    denominator = a.mean**2 - t**2 * variance_a
    if denominator <= 0:
        return difference, None
    spread = t * sqrt(variance_a * b.mean**2 + variance_b * denominator)
    low_ratio = max((a.mean * b.mean - spread) / denominator, 0)
    high_ratio = (a.mean * b.mean + spread) / denominator
    return difference, Interval(low_ratio - 1, high_ratio - 1)
