"""One row of the table: the error of some predictions, beside that of simple baselines."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from gputop.estimate.ranges import Estimate

T = TypeVar("T")
F = TypeVar("F")
HEADINGS = "| Pairs | Held out by | Median | p90 | In range | Baselines, median / p90 |\n|---|--:|---|--:|--:|--:|---|"


def heading(title: str) -> None:
    """Print the head of a table of scores."""
    print(f"\n| {title} {HEADINGS}")


def percentile(values: Iterable[float], which: float) -> float:
    return float(np.percentile(list(values), which))


def _errors(predicted: Iterable[float], measured: Sequence[float]) -> tuple[float, float]:
    """Return the median and the 90th percentile of the relative errors."""
    errors = [abs(guess / truth - 1) for guess, truth in zip(predicted, measured, strict=True)]
    return percentile(errors, 50), percentile(errors, 90)


def print_row(
    name: str,
    held_out_by: str,
    estimates: Sequence[Estimate],
    measured: Sequence[float],
    baselines: Mapping[str, Sequence[float]],
    pairs: int | None = None,
) -> None:
    """Print a row with the estimates' errors, how often their ranges held the truth, and each baseline's errors."""
    median, p90 = _errors((estimate.value for estimate in estimates), measured)
    covered = statistics.mean(each.low <= truth <= each.high for each, truth in zip(estimates, measured))
    simple = "; ".join(
        "{} {:.0%} / {:.0%}".format(title, *_errors(guesses, measured)) for title, guesses in baselines.items()
    )
    figures = f"{median:.1%} | {p90:.1%} | {covered:.0%}"
    print(f"| {name} | {pairs or len(measured):,} | {held_out_by} | {figures} | {simple} |", flush=True)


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
