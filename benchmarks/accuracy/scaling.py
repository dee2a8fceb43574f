"""Fit and score the throughput on another number of GPUs."""

from collections import defaultdict
from collections.abc import Sequence
from math import log
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.runs import pairs, read
from benchmarks.accuracy.scores import held_out, percentile, print_scores, print_scores_header
from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload, scaling_speedup
from gputop.estimate.speed.parameters import Fit
from gputop.estimate.speed.scaling import scaling_class


class Scaled(NamedTuple):
    """The measured speedup of one job from `gpus` to `to_gpus` GPUs."""

    model: str
    card: Card
    gpus: int
    to_gpus: int
    work: Workload
    speedup: float


def _fit(some: Sequence[Scaled]) -> dict[str, Estimate]:
    """Return, for each class of job, the median and the 80% range of the exponent on the number of GPUs."""
    found = defaultdict(list)
    for case in some:
        found[scaling_class(case.card, case.work)].append(log(case.speedup) / log(case.to_gpus / case.gpus))
    return {name: Estimate(*(percentile(found[name], which) for which in (50, 10, 90))) for name in sorted(found)}


def fit_and_score(folder: Path, fit: Fit) -> Fit:
    """Print the held-out scores for the number of GPUs, and return the fit with its exponents refitted."""
    every = [
        Scaled(
            old.model, old.card, int(old.row["gpus"]), int(new.row["gpus"]), old.work, new.throughput / old.throughput
        )
        for old, new in pairs(read(folder / "multi_gpu.csv"), "gpus", "gpu precision")
        if old.card
    ]
    print_scores_header("More or fewer GPUs")
    training, generating = ([case for case in every if case.work.generates == which] for which in (False, True))
    for name, by, some, fits in (
        ("Training on more or fewer GPUs", "model", training, held_out(training, lambda case: case.model, _fit)),
        (
            "Training on more or fewer GPUs of a new kind",
            "GPU",
            training,
            held_out(training, lambda case: case.card, _fit),
        ),
        (
            "An LLM split by layers over more or fewer GPUs",
            "GPU",
            generating,
            held_out(generating, lambda case: case.card, _fit),
        ),
    ):
        estimates = [scaling_speedup(c.card, c.gpus, c.to_gpus, c.work, exponents) for c, exponents in zip(some, fits)]
        linear = [case.to_gpus / case.gpus for case in some]
        print_scores(name, by, estimates, [case.speedup for case in some], {"in proportion": linear})
    return fit._replace(scaling=_fit(every))
