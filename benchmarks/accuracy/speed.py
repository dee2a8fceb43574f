"""Fit and score the roofline: another card, slice, batch or precision."""

from collections.abc import Callable, Sequence
from math import log
from pathlib import Path

import numpy as np

from benchmarks.accuracy.cases import Case, cases
from benchmarks.accuracy.holdout import Groups, estimates, fit_spread, folds, misses, with_roofline
from benchmarks.accuracy.roofline import Fitter
from benchmarks.accuracy.runs import Run
from benchmarks.accuracy.scores import lookup, print_scores, print_scores_header
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload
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
BLEND = "blend of both ratios"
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
    found = {"TFLOPS ratio": ratios[:, 0], "bandwidth ratio": ratios[:, 1], BLEND: blend}
    return {name: values.tolist() for name, values in found.items() if name != BLEND or len(set(news)) > 4}


def _constant(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return the baseline that predicts the median speedup of the other groups."""
    return {"median of other runs": lookup(groups, [0] * len(some), [case.speedup for case in some])}


def _batch_baselines(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return simple predictions for a larger batch: filling the GPU if its load was seen, or else a lookup table."""
    if all(case.work.load_pct for case in some):
        ideal = [min(case.change.batch_factor or 1, 100 / (case.work.load_pct or 100)) for case in some]
        return _constant(some, groups) | {"gain until fully busy": ideal}
    keys = [(case.work.kind, case.work.family, case.work.batch) for case in some]
    return {"median of similar runs": lookup(groups, keys, [case.speedup for case in some])}


def _slice_baselines(some: Sequence[Case], groups: Sequence[str]) -> dict[str, Sequence[float]]:
    """Return the baseline that a MIG slice's speed is its share of the SMs."""
    return {"share of the card": [(case.change.sevenths or 7) / 7 for case in some]}


def _batch_grows(factor: int, keep: Callable[[Workload], object] = lambda _: True) -> Callable[[Case], object]:
    """Return a filter for the cases whose batch grows by `factor`, and whose workload passes `keep`."""
    return lambda case: case.change.batch_factor == factor and keep(case.work)


def _print_tables(results: dict[str, Results]) -> None:
    """Print the tables of scores. `results` has the held-out predictions for each way of grouping the cases."""

    def rows(task: str, baselines: Baselines, by: str = "model") -> Callable[..., None]:
        def row(name: str, view: str = "all", keep: Callable[[Case], object] = lambda _: True) -> None:
            found = [each for each in results[by] if each[0][:2] == (task, view) and keep(each[0])]
            some = [case for case, _ in found]
            measured, pairs = [case.speedup for case in some], len(set(map(id, some)))
            groups = [min(GROUPS[by](case)) for case in some]
            print_scores(name, by, [estimate for _, estimate in found], measured, baselines(some, groups), pairs)

        return row

    print_scores_header("Another GPU")
    row = rows("gpu", _card_baselines, "GPU")
    row("Another GPU, given the workload, precision and batch sizes")
    row("Another GPU, without the new batch size", "old batch")
    row("Another GPU, without either batch size", "no batch")
    row("Another GPU, without batch sizes or model family", "no family")
    row("Another GPU, given only the two cards", "cards only")
    for kind in ("train", "infer", "llm-decode", "llm-prefill"):
        row(f"Another GPU, given all flags: {kind}", keep=lambda case, kind=kind: case.work.kind == kind)
    for by in ("architecture", "suite"):
        rows("gpu", _card_baselines, by)(f"Another GPU, given all flags, in a new {by}")
    row = rows("observed gpu", _card_baselines)
    row("Another GPU, for a running job with SM activity", "no memory", lambda case: case.work.sm_active_pct)
    row("Another GPU, from SM activity alone", "load only", lambda case: case.work.sm_active_pct)
    row("Another GPU, for a running job with utilization", "no memory", lambda case: case.work.util_pct)
    row("Another GPU, for a running job with memory use but no load", keep=lambda case: case.work.load_pct is None)
    row = rows("slice", _slice_baselines)
    row("A MIG slice, for a running job with utilization")
    row("A MIG slice, without readings", "no readings")

    print_scores_header("A larger batch")
    row = rows("batch", _batch_baselines, "workload")
    row("Twice the batch, given the workload", keep=_batch_grows(2))
    row = rows("batch", _batch_baselines)
    row("Twice the batch, for a new model", keep=_batch_grows(2))
    row("Twice the batch, without model family or precision", "batch only", _batch_grows(2))
    row("Four times the batch, given the workload", keep=_batch_grows(4))
    row = rows("observed batch", _batch_baselines)
    for source, view, keep in (
        ("for a running job with SM activity", "no memory", lambda work: work.sm_active_pct),
        ("from SM activity alone", "load only", lambda work: work.sm_active_pct),
        ("for a running job with utilization", "no memory", lambda work: work.util_pct),
        ("from utilization alone", "load only", lambda work: work.util_pct),
        ("from a utilization under 50%", "load only", lambda work: (work.util_pct or 100) < 50),
        ("from a utilization of 90% or more", "load only", lambda work: (work.util_pct or 0) >= 90),
        ("for a running job with memory use but no load", "all", lambda work: work.load_pct is None),
    ):
        row(f"Twice the batch, {source}", view, _batch_grows(2, keep))
    row("Four times the batch, from utilization alone", "load only", _batch_grows(4, lambda work: work.util_pct))

    print_scores_header("A narrower precision")
    row = rows("precision", _constant)

    def mixed(kind: str | None = None, start: str | None = None) -> Callable[[Case], bool]:
        return lambda case: (
            BITS[case.change.precision or ""] == 16
            and kind in (None, case.work.kind)
            and start in (None, case.work.precision)
        )

    rows("precision", _constant, "workload")("From fp32 or TF32 to mixed precision", keep=mixed())
    rows("precision", _constant, "workload")("To mixed precision, in training", keep=mixed("train"))
    rows("precision", _constant, "GPU")(
        "To mixed precision, on a new GPU", keep=lambda case: case.cards and mixed()(case)
    )
    row("To mixed precision, for a new model", keep=mixed())
    row("To mixed precision, in training a new model", keep=mixed("train"))
    row("To mixed precision in training, without the batch size", "no batch", mixed("train"))
    row("To mixed precision in training, without batch size or model family", "no family", mixed("train"))
    row("From plain fp32 to mixed precision, in training", keep=mixed("train", "fp32"))
    row("To mixed precision, in inference", keep=mixed("infer"))
    rows("observed precision", _constant)(
        "Any narrower precision, for a running job with utilization", keep=lambda case: case.work.util_pct
    )
    rows("observed precision", _constant)(
        "Any narrower precision, for a running job with memory use", keep=lambda case: not case.work.util_pct
    )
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
