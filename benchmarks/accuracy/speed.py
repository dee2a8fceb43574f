"""Fit and score the roofline: another card, slice, batch or precision."""

from collections.abc import Callable, Sequence
from math import log
from pathlib import Path

import numpy as np

from benchmarks.accuracy.cases import Case, cases
from benchmarks.accuracy.holdout import Groups, estimates, fit_spread, folds, misses, with_roofline
from benchmarks.accuracy.roofline import Fitter
from benchmarks.accuracy.runs import Run
from benchmarks.accuracy.scores import heading, lookup, print_row
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.memory import BITS
from gputop.estimate.speed.parameters import Fit

Results = list[tuple[Case, Estimate]]
Baselines = Callable[[Sequence[Case], Sequence[str]], dict[str, Sequence[float]]]
GROUPS: dict[str, Groups] = {
    "GPU": lambda case: case.cards,
    "architecture": lambda case: {run.card.architecture or "" for run in (case.old, case.new) if run.card},
    "suite": lambda case: (case.old.suite,),
    "workload": lambda case: (case.old.workload,),
    "model": lambda case: (case.old.model,),
}
OTHER_TASKS = ("batch", "precision", "observed gpu", "observed batch", "observed precision", "slice")


def _peaks(run: Run) -> tuple[float, float]:
    """Return the peak TFLOPS of a run's card in its precision, and the card's bandwidth."""
    card, precision = run.card, run.work.precision or "fp32"
    assert card and card.fp32_tflops and card.bandwidth_gbs
    tflops = getattr(card, f"{precision if BITS[precision] == 32 else 'fp16'}_tflops")
    return tflops or card.fp32_tflops, card.bandwidth_gbs


def _card_baselines(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return simple predictions for another card: the ratio of TFLOPS, that of bandwidth, and a blend.

    The blend has an exponent for each of the two ratios and each kind of work, fitted without the new card.
    """
    ratios = np.array([np.divide(_peaks(case.new), _peaks(case.old)) for case in some])
    measured, kinds = np.array([log(case.speedup) for case in some]), np.array([case.old.work.kind for case in some])
    olds, news = np.array([(case.old.row["gpu"], case.new.row["gpu"]) for case in some]).T
    blend = np.zeros(len(some))
    for kind, card in set(zip(kinds, news)):
        others, own = (kinds == kind) & (olds != card) & (news != card), (kinds == kind) & (news == card)
        exponents = np.linalg.lstsq(np.log(ratios[others]), measured[others], rcond=None)[0]
        blend[own] = np.exp(np.log(ratios[own]) @ exponents)
    found = {"TFLOPS": ratios[:, 0], "bandwidth": ratios[:, 1], "blend": blend}
    return {name: values.tolist() for name, values in found.items() if name != "blend" or len(set(news)) > 4}


def _constant(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return the baseline that predicts the median speedup of the other groups."""
    return {"constant": lookup(groups, [0] * len(some), [case.speedup for case in some])}


def _batch_baselines(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return simple predictions for a larger batch: filling the GPU if its load was seen, or else a lookup table."""
    if all(case.work.load_pct for case in some):
        ideal = [min(case.change.batch_factor or 1, 100 / (case.work.load_pct or 100)) for case in some]
        return _constant(some, groups) | {"full GPU": ideal}
    keys = [(case.work.kind, case.work.family, case.work.batch) for case in some]
    return {"lookup": lookup(groups, keys, [case.speedup for case in some])}


def _slice_baselines(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return the baseline that a MIG slice's speed is its share of the SMs."""
    return {"its share": [(case.change.sevenths or 7) / 7 for case in some]}


def _print_tables(results: dict[str, Results]) -> None:
    """Print the tables of scores. `results` has the held-out predictions for each way of grouping the cases."""

    def rows(task: str, baselines: Baselines, by: str = "model") -> Callable[..., None]:
        def row(name: str, view: str = "all", keep: Callable[[Case], object] = lambda _: True) -> None:
            found = [each for each in results[by] if each[0][:2] == (task, view) and keep(each[0])]
            some = [case for case, _ in found]
            measured, pairs = [case.speedup for case in some], len(set(map(id, some)))
            groups = [min(GROUPS[by](case)) for case in some]
            print_row(name, by, [estimate for _, estimate in found], measured, baselines(some, groups), pairs)

        return row

    heading("Another GPU")
    row = rows("gpu", _card_baselines, "GPU")
    row("Workload, family, precision and both batches")
    row("Without the new batch", "old batch")
    row("Without either batch", "no batch")
    row("Nor the family", "no family")
    row("The two cards alone", "cards only")
    for kind in ("train", "infer", "llm-decode", "llm-prefill"):
        row(f"All flags, {kind}", keep=lambda case, kind=kind: case.work.kind == kind)
    for by in ("architecture", "suite"):
        rows("gpu", _card_baselines, by)("All flags")
    row = rows("observed gpu", _card_baselines)
    row("SM activity seen", "no memory", lambda case: case.work.sm_active_pct)
    row("SM activity and nothing else", "load only", lambda case: case.work.sm_active_pct)
    row("Utilization seen", "no memory", lambda case: case.work.util_pct)
    row("Memory seen, but no load", keep=lambda case: case.work.load_pct is None)
    row = rows("slice", _slice_baselines)
    row("A MIG slice, utilization seen")
    row("A MIG slice, nothing seen", "no readings")

    heading("A larger batch")
    rows("batch", _batch_baselines, "workload")("Doubled, nothing seen", keep=lambda c: c.change.batch_factor == 2)
    for task, name, view, factor, keep in (
        ("batch", "Doubled, nothing seen", "all", 2, lambda work: True),
        ("batch", "Without family and precision", "batch only", 2, lambda work: True),
        ("batch", "Four times, nothing seen", "all", 4, lambda work: True),
        ("observed batch", "Doubled, SM activity seen", "no memory", 2, lambda work: work.sm_active_pct),
        ("observed batch", "SM activity and nothing else", "load only", 2, lambda work: work.sm_active_pct),
        ("observed batch", "Doubled, utilization seen", "no memory", 2, lambda work: work.util_pct),
        ("observed batch", "Utilization and nothing else", "load only", 2, lambda work: work.util_pct),
        ("observed batch", "The same, under 50%", "load only", 2, lambda work: (work.util_pct or 100) < 50),
        ("observed batch", "The same, from 90%", "load only", 2, lambda work: (work.util_pct or 0) >= 90),
        ("observed batch", "Four times, utilization alone", "load only", 4, lambda work: work.util_pct),
        ("observed batch", "Doubled, memory seen, but no load", "all", 2, lambda work: work.load_pct is None),
    ):
        rows(task, _batch_baselines)(name, view, lambda c, f=factor, k=keep: c.change.batch_factor == f and k(c.work))

    heading("A narrower precision")
    row = rows("precision", _constant)

    def mixed(kind: str | None = None, start: str | None = None) -> Callable[[Case], bool]:
        return lambda case: (
            BITS[case.change.precision or ""] == 16
            and kind in (None, case.work.kind)
            and start in (None, case.work.precision)
        )

    rows("precision", _constant, "workload")("fp32 or TF32 to mixed", keep=mixed())
    rows("precision", _constant, "workload")("Of these, training", keep=mixed("train"))
    rows("precision", _constant, "GPU")("fp32 or TF32 to mixed", keep=lambda case: case.cards and mixed()(case))
    row("fp32 or TF32 to mixed", keep=mixed())
    row("Of these, training", keep=mixed("train"))
    row("Training, without the batch", "no batch", mixed("train"))
    row("Training, nor the family", "no family", mixed("train"))
    row("Training, from plain fp32", keep=mixed("train", "fp32"))
    row("Inference", keep=mixed("infer"))
    rows("observed precision", _constant)("Any narrowing, utilization seen", keep=lambda case: case.work.util_pct)
    rows("observed precision", _constant)("Any narrowing, memory seen", keep=lambda case: not case.work.util_pct)
    row = rows("precision", lambda some, _: {"no change": [1] * len(some)}, "GPU")
    row("An LLM from fp16 to int4", keep=lambda case: case.change.precision == "int4")
    row("Training from bf16 to fp8", keep=lambda case: case.change.precision == "fp8")


def fit_and_score(folder: Path, fit: Fit) -> Fit:
    """Print the held-out scores for speed, and return the fit with its roofline and spreads refitted."""
    every = list(cases(folder))
    fitter = Fitter(every)
    logs = fitter.fit()
    tasks = {"GPU": ("gpu", "precision"), "architecture": ("gpu",), "suite": ("gpu",), "model": OTHER_TASKS}
    tasks["workload"] = ("batch", "precision")
    folded = {by: folds(every, fitter, logs, groups, tasks[by]) for by, groups in GROUPS.items()}
    # A new card's range comes from cards left out, and every other range from models left out.
    errors = misses(folded["model"]) | {name: found for name, found in misses(folded["GPU"]).items() if "gpu" in name}
    spreads = {name: fit_spread(found) for name, found in sorted(errors.items())}
    _print_tables({by: estimates(folded[by], groups, errors, spreads) for by, groups in GROUPS.items()})
    return with_roofline(fit, logs)._replace(spreads=spreads)
