"""Set the ranges and the margin of `gputop fit` from its errors on published peaks.

FOLDER holds peak_memory.csv. Only rows of allocated memory on one GPU count, as that is what is predicted.
"""

import argparse
import importlib.util
from pathlib import Path

from benchmarks.accuracy.scores import held_out, percentile
from benchmarks.fit.rows import Row, read
from gputop.estimate.memory import fitted
from gputop.estimate.memory.formula import formula
from gputop.estimate.memory.margin import uncertain_bytes
from gputop.estimate.memory.peak import ErrorFactors, Memory
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.traced import Source

SAFE_PERCENTILE = 98  # as for the safe bound of `gputop whatif`
UNSEEN = 1.05  # assumed: both methods were made with these same rows in view
Factor = tuple[str, float]  # a row's suite, and what was measured of its peak's doubtful part over what was predicted


def _factor(row: Row, predicted: Memory) -> Factor:
    return row.suite, 1 + (row.peak_bytes - predicted.peak_bytes) / uncertain_bytes(predicted)


def _factors(rows: list[Row]) -> dict[str, list[Factor]]:
    """Traces are of both the model's own class and the stand-in, since users have either."""
    found: dict[str, list[Factor]] = {"trace": [], "formula": []}
    with Tracer() as tracer:
        for row in rows:
            shape = row.model.shape
            assert shape
            found["formula"].append(_factor(row, formula(shape, row.recipe)))
            for config in (None, row.model.config):
                tracer.source = Source(config, shape)
                found["trace"].append(_factor(row, tracer.trace(row.recipe).memory))
    return found


def _errors(factors: list[Factor]) -> ErrorFactors:
    values = [factor for _, factor in factors]
    return ErrorFactors(
        *(
            round(each, 3)
            for each in (percentile(values, 10), percentile(values, 90), percentile(values, SAFE_PERCENTILE) * UNSEEN)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit_margins", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--write", action="store_true", help="replace gputop/estimate/memory/fitted.py")
    args = parser.parse_args()
    if importlib.util.find_spec("transformers") is None:
        parser.error("it needs transformers")
    print("| Method | Predictions | Range | Margin | Held out by suite: in range | Under the margin |")
    print("|---|--:|--:|--:|--:|--:|")
    lines = []
    for method, factors in _factors([row for row in read(args.folder)[0] if row.is_plain]).items():
        errors, others = _errors(factors), held_out(factors, lambda f: f[0], _errors)
        inside = sum(each.low <= factor <= each.high for each, (_, factor) in zip(others, factors))
        under = sum(factor <= each.safe for each, (_, factor) in zip(others, factors))
        ends = f"{errors.low - 1:+.1%} to {errors.high - 1:+.1%} | {errors.safe - 1:.1%}"
        print(f"| {method} | {len(factors)} | {ends} | {inside / len(factors):.0%} | {under / len(factors):.0%} |")
        lines.append(f'    "{method}": {errors},\n')
    if args.write:
        about = '"""Written by `python -m benchmarks.fit_margins FOLDER --write`, which says how."""'
        text = f"{about}\n\nfrom gputop.estimate.memory.peak import ErrorFactors\n\nERRORS = {{\n{''.join(lines)}}}\n"
        Path(fitted.__file__).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
