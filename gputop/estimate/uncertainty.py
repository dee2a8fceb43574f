"""How far the mean of a series may be from the level of the process behind it, when its readings are not independent.

The mean is the series' cosine coefficient at frequency zero, so its variance is the spectrum there. That is read off
the next coefficients. Each of a family of spectra (white noise, plus noise with a memory from none to longer than the
run) is weighed by how well it explains them, and doubt among the spectra costs degrees of freedom. Two runs whose
noise looks alike weigh the spectra together. Quick periodic swings lie above these frequencies, and cost nothing.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import cos, exp, inf, log, pi, sqrt, tan
from operator import add, mul, truediv
from statistics import median
from typing import NamedTuple

BLOCKS, COEFFICIENTS = 192, 96
MEMORIES = (3, 5, 8, 12, 18, 27, 40, 60, 90, 140, 220, 400)  # how many times the noise's memory fits in the run
WHITE_SHARES = (0.01, 0.05, 0.2)  # of the spectrum at zero, in a mixture
# Weights before the data, against 1 for AR(1) noise. They were tuned on the benchmark's low seeds.
WHITE_PRIOR, MIXTURE_PRIOR = 4, 0.03
LONG_MEMORY, LONG_MEMORY_POWER = 30, 1.3  # a memory that fits fewer times is the less likely, the longer it is
LINE_FACTOR, LINE_NEIGHBOURS = 25, 8  # a coefficient this far above its neighbours' median is a cycle, not noise
ALIKE_LOG_LIKELIHOOD = 4  # two runs share a spectrum unless that explains them this much worse
MAX_DEGREES, ANGLES = 200, 2000


class Level(NamedTuple):
    mean: float
    coefficients: int = 0  # none for a constant
    variances: Sequence[float] = ()  # of the mean, under each spectrum
    likelihoods: Sequence[float] = ()  # the log of each spectrum's

    def times(self, factor: float) -> "Level":
        return self._replace(mean=self.mean * factor, variances=[each * factor**2 for each in self.variances])


class Error(NamedTuple):
    variance: float
    degrees: float  # of freedom


class Interval(NamedTuple):
    low: float
    high: float


@lru_cache(maxsize=4)
def _cosines(n: int) -> list[list[float]]:
    frequencies = range(1, min(COEFFICIENTS, n - 1) + 1)
    return [[sqrt(2) / n * cos(pi * j * (i + 0.5) / n) for i in range(n)] for j in frequencies]


def _coloured(j: int, fits: float) -> float:
    """The variance of the jth coefficient of AR(1) noise, in a run of finite length."""
    gain = 1 / (1 + (pi * j / fits) ** 2)
    return gain * (1 - (2 if j else 1) * gain * (1 - cos(pi * j) * exp(-fits)) / fits)


_FAMILY = [(fits, white) for fits in MEMORIES for white in (0, *WHITE_SHARES)]
_PRIORS = [
    log(WHITE_PRIOR),
    *(
        log(MIXTURE_PRIOR if white else 1) + LONG_MEMORY_POWER * log(min(fits / LONG_MEMORY, 1))
        for fits, white in _FAMILY
    ),
]


@lru_cache(maxsize=8)
def _spectra(count: int) -> list[list[float]]:
    """The variances of the coefficients over that of the mean. White noise comes first."""
    coloured = {fits: [_coloured(j, fits) for j in range(count + 1)] for fits in MEMORIES}
    shapes = ([(white + each) / (white + coloured[fits][0]) for each in coloured[fits][1:]] for fits, white in _FAMILY)
    return [[1.0] * count, *shapes]


def _blocks(values: Sequence[float]) -> Sequence[float]:
    """Equal in length, so that a reading on a boundary counts in part for both."""
    if len(values) <= BLOCKS:
        return values
    sums, length = [0.0, *accumulate(values)], len(values) / BLOCKS
    edges = (divmod(block * length, 1) for block in range(BLOCKS))
    upto = [*(sums[int(whole)] + part * values[int(whole)] for whole, part in edges), sums[-1]]
    return [(after - before) / length for before, after in pairwise(upto)]


def _without_lines(squares: list[float]) -> list[float]:
    """A cycle that fits in the run many times moves its mean very little."""
    kept = squares[:LINE_NEIGHBOURS]
    for at in range(LINE_NEIGHBOURS, len(squares)):
        usual = median(squares[at - LINE_NEIGHBOURS : at + LINE_NEIGHBOURS + 1])
        kept.append(min(squares[at], LINE_FACTOR * usual))
    return kept


def level_of(values: Sequence[float]) -> Level:
    """Of three values or more."""
    if min(values) == max(values):
        return Level(values[0])
    mean = sum(values) / len(values)
    blocks = _blocks([value - mean for value in values])
    squares = _without_lines([sum(map(mul, row, blocks)) ** 2 for row in _cosines(len(blocks))])
    if not any(squares):
        return Level(mean)
    count, spectra = len(squares), _spectra(len(squares))
    variances = [sum(map(truediv, squares, shape)) / count for shape in spectra]
    likelihoods = [-(count * log(each) + sum(map(log, shape))) / 2 for each, shape in zip(variances, spectra)]
    return Level(mean, count, variances, likelihoods)


def error_of(*levels: Level) -> Error:
    """Of the sum or difference of means whose noise has one spectrum, if not one size."""
    levels = tuple(level for level in levels if level.coefficients)
    if not levels:
        return Error(0, inf)
    scores = list(map(sum, zip(_PRIORS, *(level.likelihoods for level in levels))))
    best = max(scores)
    weights = [exp(score - best) for score in scores]
    parts = list(zip(*(level.variances for level in levels)))
    logs, likeliest = [log(sum(part)) for part in parts], parts[scores.index(best)]
    centre = sum(map(mul, weights, logs)) / sum(weights)
    doubt = sum(weight * (each - centre) ** 2 for weight, each in zip(weights, logs)) / sum(weights)
    scatter = sum((part / sum(likeliest)) ** 2 / level.coefficients for part, level in zip(likeliest, levels))
    return Error(exp(centre), max(1 / (scatter + doubt / 2), 2))


def _errors(a: Level, b: Level) -> tuple[float, float, float]:
    """The variance of each mean, and the degrees of freedom of their difference."""
    (ours, our_degrees), (theirs, their_degrees) = error_of(a), error_of(b)
    if not ours or not theirs:
        return ours, theirs, min(our_degrees, their_degrees)
    together = max(map(add, a.likelihoods, b.likelihoods))
    if together < max(a.likelihoods) + max(b.likelihoods) - ALIKE_LOG_LIKELIHOOD:
        return ours, theirs, (ours + theirs) ** 2 / (ours**2 / our_degrees + theirs**2 / their_degrees)
    variance, degrees = error_of(a, b)
    return variance * ours / (ours + theirs), variance * theirs / (ours + theirs), degrees


def student(risk: float, degrees: float) -> float:
    """The t that is exceeded in size with that probability. With t = √ν tan θ, the density of θ is cos θ ^ (ν - 1)."""
    degrees, step = min(degrees, MAX_DEGREES), pi / 2 / ANGLES
    mass = list(accumulate(cos((i + 0.5) * step) ** (degrees - 1) for i in range(ANGLES)))
    return sqrt(degrees) * tan((bisect_left(mass, (1 - risk) * mass[-1]) + 0.5) * step)


def intervals(a: Level, b: Level, risk: float) -> tuple[Interval, Interval | None]:
    """Student's for b - a, and Fieller's for b / a - 1 unless a may be zero. Both hold zero, or neither does."""
    ours, theirs, degrees = _errors(a, b)
    t = student(risk, degrees)
    half = t * sqrt(ours + theirs)
    difference = Interval(b.mean - a.mean - half, b.mean - a.mean + half)
    below = a.mean**2 - t**2 * ours
    if below <= 0:
        return difference, None
    reach = t * sqrt(ours * b.mean**2 + theirs * below)
    return difference, Interval(max((a.mean * b.mean - reach) / below, 0) - 1, (a.mean * b.mean + reach) / below - 1)
