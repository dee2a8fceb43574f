"""Score predictions on held-out runs, and print their errors beside that of the best simple baseline."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from benchmarks.tables import print_header, print_row
from gputop.estimate.ranges import Estimate

T = TypeVar("T")
F = TypeVar("F")


def print_scores_header(title: str) -> None:
    """Print a title, and start a table of rows from `print_scores`."""
    print(f"\n{title}")
    titles = "Prediction", "Held out", "Cases", "Median error", "p90 error", "In range", "Best baseline's median error"
    print_header(*titles, text_columns=2)


def percentile(values: Iterable[float], which: float) -> float:
    return float(np.percentile(list(values), which))


def _errors(predicted: Iterable[float], measured: Sequence[float]) -> list[float]:
    """Return the size of each prediction's error, as a share of the measured value."""
    return [abs(guess / truth - 1) for guess, truth in zip(predicted, measured, strict=True)]


def _best_baseline(baselines: Mapping[str, Sequence[float]], measured: Sequence[float]) -> str:
    """Return a table cell with the lowest median error of any baseline, and that baseline's name."""
    if not baselines:
        return "–"
    medians = {name: percentile(_errors(guesses, measured), 50) for name, guesses in baselines.items()}
    best = min(medians, key=medians.__getitem__)
    return f"{medians[best]:.0%} ({best})"


def print_scores(
    name: str,
    held_out_by: str,
    estimates: Sequence[Estimate],
    measured: Sequence[float],
    baselines: Mapping[str, Sequence[float]],
    pairs: int | None = None,
) -> None:
    """Print one table row of errors. `pairs` is the number of distinct cases, if some were predicted twice."""
    errors = _errors((estimate.value for estimate in estimates), measured)
    in_range = statistics.mean(estimate.low <= truth <= estimate.high for estimate, truth in zip(estimates, measured))
    print_row(
        name,
        held_out_by,
        f"{pairs or len(measured):,}",
        f"{percentile(errors, 50):.1%}",
        f"{percentile(errors, 90):.1%}",
        f"{in_range:.0%}",
        _best_baseline(baselines, measured),
    )


def held_out(items: Sequence[T], group: Callable[[T], Hashable], fit: Callable[[list[T]], F]) -> list[F]:
    """Return, for each item, the fit to the items of all the other groups."""
    fits = {name: fit([item for item in items if group(item) != name]) for name in set(map(group, items))}
    return [fits[group(item)] for item in items]


def lookup(groups: Sequence[Hashable], keys: Sequence[Hashable], measured: Sequence[float]) -> list[float]:
    """Predict each value as the median of the other groups' values with the same key, or else of all their values."""

    def medians(others: list[int]) -> dict[Hashable, float]:
        by_key = defaultdict(list)
        for index in others:
            by_key[keys[index]].append(measured[index])
        overall = statistics.median([measured[index] for index in others] or [1])
        return defaultdict(lambda: overall, {key: statistics.median(values) for key, values in by_key.items()})

    return [table[key] for table, key in zip(held_out(range(len(keys)), groups.__getitem__, medians), keys)]
