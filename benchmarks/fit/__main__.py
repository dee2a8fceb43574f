"""Score `gputop fit` on published peaks, beside the rule of four times the weights.

FOLDER holds peak_memory.csv; docs/accuracy.md names its sources. The exit status is 1 if a target is missed.
"""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.scores import percentile
from benchmarks.fit.rows import Row, read
from benchmarks.tables import print_header
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.states import FP32, matmul_element_bytes
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.spread import memory_per_gpu
from gputop.pytorch.trace.traced import ModelSource
from gputop.units import GIB

PLAIN_MEDIAN, ALL_MEDIAN, ALL_P90 = 0.04, 0.08, 0.2  # the targets for a trace's error
RULE = "4 × weights"
PLAIN_GROUP, ALL_GROUP = "Allocated memory on one GPU", "All published runs"
METHOD_TITLES = {"transformers": "Trace", "stand-in": "Trace without transformers", "formula": "Formula", RULE: RULE}


class Score(NamedTuple):
    """The size of one method's relative errors on a group of rows."""

    median: float
    p90: float


def _by_formula(row: Row) -> float:
    """Return the formula's prediction of the bytes that the row measured."""
    assert row.model.shape
    return row.as_measured(peak_by_formula(row.model.shape, row.recipe))


def _by_rule(row: Row) -> float:
    """Return the rule of thumb: four times the bytes of the weights."""
    assert row.model.shape
    return 4 * row.model.shape.parameters * (FP32 if row.recipe.mixed else matmul_element_bytes(row.recipe))


def _by_trace(tracer: Tracer, rows: Sequence[Row], kind: str) -> Iterator[float]:
    """Yield the traced prediction for each row. `kind` is "transformers" for the real class, or "stand-in"."""
    for row in rows:
        # Without transformers, only the shape counts.
        tracer.source = ModelSource(row.model.config if kind == "transformers" else None, row.model.shape)
        traced = tracer.trace(row.recipe)
        if traced.kind != kind:
            raise SystemExit(f"{row.label} was traced as {traced.what}. {' '.join(traced.notes)}")
        yield row.as_measured(memory_per_gpu(traced, row.model.shape, row.recipe))


def _relative_errors(rows: Sequence[Row], trace_kinds: Sequence[str]) -> dict[str, list[float]]:
    """Return, for each method of prediction, its error on each row as a share of the published peak."""
    with Tracer() as tracer:
        predicted = {kind: list(_by_trace(tracer, rows, kind)) for kind in trace_kinds}
    predicted |= {"formula": list(map(_by_formula, rows)), RULE: list(map(_by_rule, rows))}
    return {
        method: [peak / row.peak_bytes - 1 for peak, row in zip(peaks, rows)] for method, peaks in predicted.items()
    }


def _print_errors(rows: Sequence[Row], errors: dict[str, list[float]]) -> None:
    """Print a table with a line for each published peak, and a column for each method's error."""
    print(f"| Suite | Run | GiB | {' | '.join(errors)} |\n|---|---|--:|{'--:|' * len(errors)}")
    for row, *row_errors in zip(rows, *errors.values()):
        figures = " | ".join(f"{error:+.1%}" for error in row_errors)
        print(f"| {row.suite} | {row.label} | {row.peak_bytes / GIB:.2f} | {figures} |")


def _score(errors: Sequence[float], indexes: Sequence[int]) -> Score:
    sizes = [abs(errors[index]) for index in indexes]
    return Score(percentile(sizes, 50), percentile(sizes, 90))


def _print_scores(rows: Sequence[Row], errors: dict[str, list[float]]) -> dict[str, dict[str, Score]]:
    """Print each method's score on the plain rows, on all rows and on each suite. Return them by group and method."""
    groups = {PLAIN_GROUP: [index for index, row in enumerate(rows) if row.is_plain], ALL_GROUP: [*range(len(rows))]}
    for index, row in enumerate(rows):
        groups.setdefault(row.suite, []).append(index)
    print_header("Median / p90 error", "Runs", *(METHOD_TITLES[method] for method in errors))
    scores = {}
    for title, indexes in groups.items():
        if indexes:
            scores[title] = {method: _score(errors[method], indexes) for method in errors}
            figures = " | ".join(f"{score.median:.1%} / {score.p90:.1%}" for score in scores[title].values())
            print(f"| {title} | {len(indexes)} | {figures} |")
    return scores


def _misses_a_target(plain: Score, overall: Score) -> bool:
    return plain.median > PLAIN_MEDIAN or overall.median > ALL_MEDIAN or overall.p90 > ALL_P90


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fit", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--formula", action="store_true", help="score the formula alone, which takes no time")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose suite or label has this text")
    args = parser.parse_args()
    rows, left_out = read(args.folder)
    rows = [row for row in rows if args.only in f"{row.suite} {row.label}"]
    trace_kinds = []
    if not args.formula:
        trace_kinds = ["transformers", "stand-in"] if importlib.util.find_spec("transformers") else ["stand-in"]
    errors = _relative_errors(rows, trace_kinds)
    _print_errors(rows, errors)
    scores = _print_scores(rows, errors)
    print(f"\nLeft out: {'; '.join(left_out) or 'none'}.")
    if args.only:
        return 0
    missed = [kind for kind in trace_kinds if _misses_a_target(scores[PLAIN_GROUP][kind], scores[ALL_GROUP][kind])]
    for kind in missed:
        print(f"\nThe trace of the {kind} model misses a target.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
