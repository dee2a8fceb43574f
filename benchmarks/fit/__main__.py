"""Score `gputop fit` on published peaks, beside the rule of four times the weights.

FOLDER holds peak_memory.csv; docs/fit-accuracy.md names its sources. The exit status is 1 if a target is missed.
"""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.accuracy.scores import percentile
from benchmarks.fit.rows import Row, read
from gputop.estimate.memory.formula import formula
from gputop.estimate.memory.states import FP32, compute_bytes
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.spread import spread
from gputop.pytorch.trace.traced import Source
from gputop.units import GIB

PLAIN_MEDIAN, ALL_MEDIAN, ALL_P90 = 0.04, 0.08, 0.2  # the targets, for a trace
RULE = "4 × weights"


def _by_formula(row: Row) -> float:
    assert row.model.shape
    return row.as_measured(formula(row.model.shape, row.recipe))


def _by_rule(row: Row) -> float:
    assert row.model.shape
    return 4 * row.model.shape.parameters * (FP32 if row.recipe.mixed else compute_bytes(row.recipe))


def _by_trace(tracer: Tracer, rows: Sequence[Row], kind: str) -> Iterator[float]:
    for row in rows:
        # Without transformers, only the shape counts.
        tracer.source = Source(row.model.config if kind == "transformers" else None, row.model.shape)
        traced = tracer.trace(row.recipe)
        if traced.kind != kind:
            raise SystemExit(f"{row.label} was traced as {traced.what}. {' '.join(traced.notes)}")
        yield row.as_measured(spread(traced, row.model.shape, row.recipe))


def _scores(errors: Sequence[float]) -> tuple[float, float]:
    return percentile(map(abs, errors), 50), percentile(map(abs, errors), 90)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fit", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--formula", action="store_true", help="score the formula alone, which takes no time")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose suite or label has this text")
    args = parser.parse_args()
    rows, left_out = read(args.folder)
    rows = [row for row in rows if args.only in f"{row.suite} {row.label}"]
    kinds = [] if args.formula else ["transformers"] * bool(importlib.util.find_spec("transformers")) + ["stand-in"]
    with Tracer() as tracer:
        predicted = {kind: list(_by_trace(tracer, rows, kind)) for kind in kinds}
    predicted |= {"formula": list(map(_by_formula, rows)), RULE: list(map(_by_rule, rows))}
    errors = {name: [value / row.peak_bytes - 1 for value, row in zip(each, rows)] for name, each in predicted.items()}

    print(f"| Suite | Run | GiB | {' | '.join(errors)} |\n|---|---|--:|{'--:|' * len(errors)}")
    for row, *each in zip(rows, *errors.values()):
        print(f"| {row.suite} | {row.label} | {row.peak_bytes / GIB:.2f} | {' | '.join(f'{e:+.1%}' for e in each)} |")
    groups = {"Allocated, one GPU": [row.is_plain for row in rows], "All": [True] * len(rows)}
    groups |= {suite: [row.suite == suite for row in rows] for suite in dict.fromkeys(row.suite for row in rows)}
    print(f"\n| Error, median / p90 | Rows | {' | '.join(errors)} |\n|---|--:|{'--:|' * len(errors)}")
    scores = {}
    for title, members in groups.items():
        if any(members):
            scores[title] = {name: _scores([e for e, m in zip(each, members) if m]) for name, each in errors.items()}
            figures = " | ".join("{:.1%} / {:.1%}".format(*score) for score in scores[title].values())
            print(f"| {title} | {sum(members)} | {figures} |")
    print(f"\nLeft out: {'; '.join(left_out) or 'none'}.")
    if args.only:
        return 0
    plain, every = scores["Allocated, one GPU"], scores["All"]
    missed = [k for k in kinds if plain[k][0] > PLAIN_MEDIAN or every[k][0] > ALL_MEDIAN or every[k][1] > ALL_P90]
    print(*(f"\nThe trace of the {kind} model misses a target." for kind in missed), sep="", end="\n" * bool(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
