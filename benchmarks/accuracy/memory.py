"""Fit and score the memory at another batch or precision."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.accuracy.cases import batch_factor
from benchmarks.accuracy.runs import Run, pairs, read, series
from benchmarks.accuracy.scores import held_out, percentile, print_scores, print_scores_header
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload, memory_at_batch, memory_in_precision
from gputop.estimate.speed.memory import BITS, LEAST_CONTEXT_BYTES, growing_odds, memory_class, memory_on_another_card
from gputop.estimate.speed.parameters import Fit, MemoryCurve

LINE_BOUND_PERCENTILE = 99.5  # the bound is to hold for 98% of jobs that the fit has not seen
PULL = 0.02  # toward exponents of 0, where the runs do not say


class Grown(NamedTuple):
    """A job's measured memory at `factor` times its batch. `earlier` is the batch and bytes of a third run."""

    model: str
    work: Workload
    factor: float
    earlier: tuple[int, float] | None
    memory_bytes: float

    @property
    def before_bytes(self) -> float:
        return self.work.memory_bytes or 0

    @property
    def on_line_bytes(self) -> float:
        """The memory that a straight line through the earlier run and the present one predicts."""
        assert self.earlier and self.work.batch
        per_sample = (self.before_bytes - self.earlier[1]) / (self.work.batch - self.earlier[0])
        return self.before_bytes + per_sample * self.work.batch * (self.factor - 1)


def _grown(old: Run, new: Run, earlier: Run | None = None) -> Grown:
    """Return the case of going from the batch of `old` to that of `new`."""
    point = (earlier.work.batch or 0, earlier.work.memory_bytes or 0) if earlier else None
    return Grown(old.model, old.work, batch_factor(old, new) or 1, point, new.work.memory_bytes or 0)


def _without_batch(some: Sequence[Grown]) -> list[Grown]:
    return [case._replace(work=case.work._replace(batch=None)) for case in some]


def _fit_curve(some: Sequence[Grown]) -> MemoryCurve:
    """Fit the share of memory that grows with the batch, and how far below it a tenth of jobs lie."""
    columns: Any = np.array([(c.before_bytes, c.work.batch or 16, c.factor, c.memory_bytes) for c in some]).T
    before, batch, factor, after = columns
    most = (factor - 1) * (before - LEAST_CONTEXT_BYTES)

    def odds(values: Any) -> Any:
        return growing_odds(before, batch, MemoryCurve(np.exp(values[0]), values[1], values[2], 1))

    def errors(values: Any) -> Any:
        return np.append(np.log((before + most / (1 + 1 / odds(values))) / after), PULL * values[1:])

    values = least_squares(errors, (0, 0.5, 0.5), bounds=((-np.inf, 0, 0), np.inf), loss="soft_l1", f_scale=0.03).x
    shares = np.clip((after - before) / most, 0.001, 0.999)
    doubt = percentile(odds(values) * (1 / shares - 1), 90)
    return MemoryCurve(float(np.exp(values[0])), float(values[1]), float(values[2]), doubt)


def _fit(fit: Fit, some: Sequence[Grown]) -> Fit:
    """Return the fit with new memory curves, and a new margin for the line through two runs."""
    single = [case for case in some if not case.earlier]
    single += _without_batch(single)
    names = sorted({memory_class(case.work) for case in single})
    curves = {name: _fit_curve([case for case in single if memory_class(case.work) == name]) for name in names}
    over = [c.memory_bytes / c.on_line_bytes for c in some if c.earlier and c.earlier[1] < c.before_bytes]
    return fit._replace(memory=curves, line_margin=percentile(over, LINE_BOUND_PERCENTILE))


def _fit_narrow(fit: Fit, some: Sequence[tuple[Run, Run]]) -> Fit:
    """Return the fit with a new ratio of memory in mixed precision to memory in 32 bits."""
    ratios = [(new.work.memory_bytes or 0) / (old.work.memory_bytes or 1) for old, new in some]
    return fit._replace(narrow_memory=Estimate(*(percentile(ratios, which) for which in (50, 10, 90))))


def _print(
    name: str,
    found: Sequence[Estimate | None],
    measured: list[float],
    simple: dict[str, list[float]],
    by: str = "model",
) -> str:
    """Print a table row of errors. Return a line, for below the table, on how often the upper bound was too low."""
    estimates = [estimate for estimate in found if estimate]
    too_low = sum(estimate.high < truth for estimate, truth in zip(estimates, measured, strict=True))
    print_scores(name, by, estimates, measured, simple)
    return f"{too_low / len(measured):6.1%}  {name}"


def fit_and_score(folder: Path, fit: Fit) -> Fit:
    """Print the held-out scores for memory, and return the fit with its memory parameters refitted."""
    rows = [row for row in read(folder / "observed_runs.csv") if row["memory_used_mib"] and row["sevenths"] == "7"]
    both_ways = pairs(rows, "batch", "gpu precision workers")
    every = [_grown(old, new) for old, new in both_ways if batch_factor(old, new) in (2, 4)]
    for runs in series(rows, "batch", "gpu precision workers"):
        triples = combinations(sorted(runs, key=lambda run: run.work.batch or 0), 3)
        every += [_grown(b, c, a) for a, b, c in triples if (batch_factor(a, b) or 0) >= 2 and batch_factor(b, c) == 2]
    fits = held_out(every, lambda case: case.model, lambda others: _fit(fit, others))

    print_scores_header("Memory")
    bound_lines = []
    doubled = [index for index, case in enumerate(every) if case.factor == 2 and not case.earlier]
    for name, indices, with_batch in (
        ("Memory at twice the batch", doubled, True),
        ("Memory at twice the batch, in training", [index for index in doubled if every[index].work.trains], True),
        ("Memory at twice the batch, in inference", [index for index in doubled if not every[index].work.trains], True),
        ("Memory at twice a batch of unknown size", doubled, False),
        ("Memory at four times the batch", [index for index, case in enumerate(every) if case.factor == 4], True),
        (
            "Memory at twice the batch, after two sizes were seen",
            [index for index, case in enumerate(every) if case.earlier],
            True,
        ),
    ):
        some = [every[index] for index in indices]
        some = some if with_batch else _without_batch(some)
        found = [memory_at_batch(c.work, c.factor, c.earlier, fits[index]) for c, index in zip(some, indices)]
        simple = {"in proportion": [case.before_bytes * case.factor for case in some]}
        bound_lines.append(_print(name, found, [case.memory_bytes for case in some], simple))

    moved = pairs(rows, "gpu", "precision batch workers")
    before, after = ([pair[side].work.memory_bytes or 0 for pair in moved] for side in (0, 1))
    found = [memory_on_another_card(old.work) for old, _ in moved]
    bound_lines.append(_print("Memory on another GPU", found, after, {}, "not fitted"))

    narrowed = [
        (old, new)
        for old, new in pairs(rows, "precision", "gpu batch workers")
        if BITS[old.work.precision or ""] > BITS[new.work.precision or ""]
    ]
    fits = held_out(narrowed, lambda pair: pair[0].model, lambda others: _fit_narrow(fit, others))
    found = [memory_in_precision(old.work, "fp16", each) for (old, _), each in zip(narrowed, fits)]
    before, after = ([pair[side].work.memory_bytes or 0 for pair in narrowed] for side in (0, 1))
    bound_lines.append(_print("Memory in mixed precision", found, after, {"no change": before}))
    print("\nHow often the job needed more memory than the upper bound:", *bound_lines, sep="\n")
    return _fit_narrow(_fit(fit, every), narrowed)
