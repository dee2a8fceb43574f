"""Fit the predictor to published measurements, and score it on what each fit left out.

    python -m benchmarks.accuracy FOLDER

FOLDER holds cross_gpu.csv and observed_runs.csv; docs/advice.md names their sources. The exit status is 1 if the
fit differs from the parameters in gputop/advisor/predict.py.
"""

import csv
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import permutations
from math import log
from pathlib import Path
from typing import NamedTuple

from gputop.advisor import predict
from gputop.advisor.advice import Estimate
from gputop.advisor.predict import FITTED, Fit
from gputop.catalog import Catalog

Row = dict[str, str]
CARDS = Catalog().cards


class Pair(NamedTuple):
    """Two runs that differ in one setting."""

    old: Row
    new: Row
    speedup: float

    @property
    def family(self) -> str:
        return re.split(r"[^a-z]", self.old["workload"].lower())[0]

    @property
    def load(self) -> float:
        return float(self.old["sm_active_pct"] or self.old["util_pct"]) / 100

    @property
    def batch_factor(self) -> float:
        return float(self.new["batch"]) / float(self.old["batch"])


def read(path: Path) -> list[Row]:
    with path.open() as file:
        return [row for row in csv.DictReader(file) if not row["note"].startswith("suspect")]


def pairs(rows: Iterable[Row], varied: str, fixed: str) -> list[Pair]:
    """Repeats of a run are merged by their median."""
    groups: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row[varied]:
            groups[tuple(row[key] for key in f"suite workload kind {fixed}".split())][row[varied]].append(row)
    found = []
    for group in groups.values():
        runs = [(repeats[0], statistics.median(float(r["throughput"]) for r in repeats)) for repeats in group.values()]
        found += [Pair(old, new, after / before) for (old, before), (new, after) in permutations(runs, 2)]
    return found


def percentile(values: Iterable[float], which: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[which - 1]


def spread_of(values: Sequence[float]) -> Estimate:
    return Estimate(*(round(percentile(values, which), 2) for which in (50, 10, 90)))


def batch_estimate(pair: Pair, fit: Fit) -> Estimate:
    return predict.batch_gain(float(pair.old["util_pct"]), pair.batch_factor, fit)


def gpu_estimate(pair: Pair, fit: Fit, load: float = 1) -> Estimate:
    estimate = predict.gpu_gain(CARDS[pair.old["gpu"]], CARDS[pair.new["gpu"]], pair.old["precision"], load, fit)
    assert estimate is not None
    return estimate


def light_estimate(pair: Pair, fit: Fit) -> Estimate:
    return gpu_estimate(pair, fit, pair.load)


def fit_batch(cases: Sequence[Pair], fit: Fit) -> Fit:
    shares = defaultdict(list)
    for pair in cases:
        util_pct = float(pair.old["util_pct"])
        shares[util_pct < predict.BATCH_ROOM_PCT].append(
            pair.speedup / predict.ideal_batch_gain(util_pct, pair.batch_factor)
        )
    return fit._replace(batch_with_room=spread_of(shares[True]), batch_near_full=spread_of(shares[False]))


def fit_precision(cases: Sequence[Pair], fit: Fit) -> Fit:
    return fit._replace(mixed_precision=spread_of([pair.speedup for pair in cases]))


def fit_gpu(cases: Sequence[Pair], fit: Fit) -> Fit:
    """Least squares on logarithms, for each arithmetic."""
    points = defaultdict(list)
    for pair in cases:
        arithmetic = predict.arithmetic_of(pair.old["precision"])
        if ratios := predict.peak_ratios(CARDS[pair.old["gpu"]], CARDS[pair.new["gpu"]], arithmetic):
            points[arithmetic].append((log(ratios[0]), log(ratios[1]), log(pair.speedup)))
    exponents = {}
    for arithmetic in fit.exponents:
        xx, xy, yy, xz, yz = (
            sum(p[i] * p[j] for p in points[arithmetic]) for i, j in ((0, 0), (0, 1), (1, 1), (0, 2), (1, 2))
        )
        determinant = xx * yy - xy * xy
        exponents[arithmetic] = round((xz * yy - yz * xy) / determinant, 2), round((yz * xx - xz * xy) / determinant, 2)
    fit = fit._replace(exponents=exponents)
    logs = [(log(gpu_estimate(pair, fit).value), log(pair.speedup)) for pair in cases]
    return fit._replace(gpu_spread=round(percentile((abs(a - b) / (1 + abs(a)) for a, b in logs), 80), 2))


def covers(estimate: Estimate, pair: Pair) -> bool:
    return estimate.low <= pair.speedup <= estimate.high


class Task(NamedTuple):
    name: str
    cases: list[Pair]
    held_out_by: str
    fit: Callable[[Sequence[Pair], Fit], Fit]
    estimate: Callable[[Pair, Fit], Estimate]


def score(task: Task, fit: Fit) -> str:
    def groups(pair: Pair) -> tuple[str, ...]:
        return (pair.new["gpu"], pair.old["gpu"]) if task.held_out_by == "GPU" else (pair.family,)

    results = []
    for group in sorted({groups(pair)[0] for pair in task.cases}):
        without = task.fit([pair for pair in task.cases if group not in groups(pair)], fit)
        results += [(task.estimate(pair, without), pair) for pair in task.cases if groups(pair)[0] == group]
    errors = [abs(estimate.value / pair.speedup - 1) for estimate, pair in results]
    covered = statistics.mean(covers(*result) for result in results)
    figures = f"{percentile(errors, 50):.0%} | {percentile(errors, 90):.0%} | {covered:.0%}"
    return f"| {task.name} | {len(errors):,} | {task.held_out_by} | {figures} |"


def tasks(folder: Path) -> list[Task]:
    observed = [row for row in read(folder / "observed_runs.csv") if not re.search(r"^mig-.*-[1-6]g$", row["suite"])]
    crossed = [row for row in read(folder / "cross_gpu.csv") if row["gpu"] in CARDS]
    batches = [
        p for p in pairs(observed, "batch", "gpu precision workers") if p.old["util_pct"] and p.batch_factor in (2, 4)
    ]
    precisions = [
        pair
        for pair in pairs(crossed, "precision", "gpu") + pairs(observed, "precision", "gpu batch workers")
        if (pair.old["kind"], pair.old["precision"]) == ("train", "fp32")
        and pair.new["precision"] in ("fp16", "bf16")
        and (pair.old["gpu"] not in CARDS or CARDS[pair.old["gpu"]].fp16_tflops)
        and float(pair.old.get("util_pct") or 100) >= 90
    ]
    light = [
        pair
        for pair in pairs((row for row in observed if row["gpu"] in CARDS), "gpu", "precision batch workers")
        if pair.old["sm_active_pct"] or pair.old["util_pct"]
    ]
    return [
        Task("Batch, 2× and 4×", batches, "model family", fit_batch, batch_estimate),
        Task("fp32 to mixed precision", precisions, "model family", fit_precision, lambda _, fit: fit.mixed_precision),
        Task("Another GPU, saturated", pairs(crossed, "gpu", "precision"), "GPU", fit_gpu, gpu_estimate),
        Task("Another GPU, load observed", light, "never fitted", lambda _, fit: fit, light_estimate),
    ]


def main(folder: Path) -> int:
    print("| Prediction | Pairs | Held out by | Median error | p90 | In the 80% range |\n|---|--:|---|--:|--:|--:|")
    fit = FITTED
    for task in tasks(folder):
        fit = task.fit(task.cases, fit)
        print(score(task, fit))
    if fit != FITTED:
        print(f"\nThe fit differs from predict.FITTED. It is now:\n{fit}")
    return int(fit != FITTED)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
