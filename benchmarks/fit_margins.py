"""Set the ranges and the margin of `gputop fit` from its errors on published peaks.

FOLDER holds peak_memory.csv. Only rows of allocated memory on one GPU count, as that is what is predicted.
"""

import argparse
import importlib.util
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.scores import held_out, percentile
from benchmarks.fit.rows import Row, read
from benchmarks.tables import print_header
from gputop.estimate.memory import fitted
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.margin import uncertain_bytes
from gputop.estimate.memory.peak import ErrorFactors, Memory
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.traced import ModelSource

SAFE_PERCENTILE = 98  # as for the safe bound of `gputop whatif`
UNSEEN_DATA_FACTOR = 1.05  # assumed: both methods were made with these same rows in view


class Factor(NamedTuple):
    """The measured over the predicted memory, for the uncertain part of one published peak."""

    suite: str
    ratio: float


def _factor(row: Row, predicted: Memory) -> Factor:
    return Factor(row.suite, 1 + (row.peak_bytes - predicted.peak_bytes) / uncertain_bytes(predicted))


def _factors(rows: list[Row]) -> dict[str, list[Factor]]:
    """Return each method's factors. A row is traced both as its own class and as the stand-in, as users get either."""
    factors: dict[str, list[Factor]] = {"trace": [], "formula": []}
    with Tracer() as tracer:
        for row in rows:
            shape = row.model.shape
            assert shape
            factors["formula"].append(_factor(row, peak_by_formula(shape, row.recipe)))
            for config in (None, row.model.config):
                tracer.source = ModelSource(config, shape)
                factors["trace"].append(_factor(row, tracer.trace(row.recipe).memory))
    return factors


def _fit_error_factors(factors: list[Factor]) -> ErrorFactors:
    """Return the 80% range of the ratios, and the safe bound above them."""
    ratios = [factor.ratio for factor in factors]
    safe = percentile(ratios, SAFE_PERCENTILE) * UNSEEN_DATA_FACTOR
    return ErrorFactors(round(percentile(ratios, 10), 3), round(percentile(ratios, 90), 3), round(safe, 3))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit_margins", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--write", action="store_true", help="replace gputop/estimate/memory/fitted.py")
    args = parser.parse_args()
    if importlib.util.find_spec("transformers") is None:
        parser.error("it needs transformers")
    print_header("Method", "Predictions", "Range", "Margin", "In range, held out", "Under the margin, held out")
    lines = []
    for method, factors in _factors([row for row in read(args.folder)[0] if row.is_plain]).items():
        errors, folds = _fit_error_factors(factors), held_out(factors, lambda factor: factor.suite, _fit_error_factors)
        inside = sum(fold.low <= factor <= fold.high for fold, (_, factor) in zip(folds, factors))
        under = sum(factor <= fold.safe for fold, (_, factor) in zip(folds, factors))
        ends = f"{errors.low - 1:+.1%} to {errors.high - 1:+.1%} | {errors.safe - 1:.1%}"
        print(f"| {method} | {len(factors)} | {ends} | {inside / len(factors):.0%} | {under / len(factors):.0%} |")
        lines.append(f'    "{method}": {errors},\n')
    if args.write:
        about = '"""Written by `python -m benchmarks.fit_margins FOLDER --write`, which says how."""'
        text = f"{about}\n\nfrom gputop.estimate.memory.peak import ErrorFactors\n\nERRORS = {{\n{''.join(lines)}}}\n"
        Path(fitted.__file__).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
