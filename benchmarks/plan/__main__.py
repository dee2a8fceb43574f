"""Fit the planner to published measurements, and score it on what each fit left out.

FOLDER holds llm_training.csv and multi_gpu.csv; docs/accuracy.md says what each prediction is given. The exit status
is 1 if the fit differs from gputop/estimate/training/fitted.py.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Hashable, Sequence
from itertools import permutations
from math import exp, log
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.accuracy.__main__ import settle
from benchmarks.accuracy.scores import held_out, print_scores, print_scores_header
from benchmarks.plan.fitting import fit_communication, fit_kernels, link_spread, log_error, predicted_speedup, spread_of
from benchmarks.plan.runs import MultiGpuRun, TransformerRun, bert_runs, llm_runs, scaled_runs
from gputop.commands.plan.communication_time import straggler_factor
from gputop.commands.plan.memory_fit import fits
from gputop.commands.plan.step_time import SpeedModel
from gputop.commands.plan.uncertainty import estimate_speed, range_around, slowest_link, spread_from_communication
from gputop.estimate.training import fitted
from gputop.estimate.training.coefficients import Coefficients, CommunicationCoefficients, Spread

HEADER = '''"""Written by `python -m benchmarks.plan FOLDER --write`. coefficients.py explains each value."""

from gputop.estimate.training.coefficients import Coefficients, CommunicationCoefficients, KernelCoefficients, Spread

'''
USUAL_MFU = 0.4
LINKS = ("host", "nvlink", "pcie")


def _held_out_spreads(items: Sequence[Any], group: Callable[[Any], Hashable], errors: Sequence[float]) -> list[Spread]:
    """Return a spread for each item, fitted to the errors of the items in all the other groups."""
    return held_out(list(zip(items, errors)), lambda pair: group(pair[0]), lambda kept: spread_of([e for _, e in kept]))


class SpeedupPrediction(NamedTuple):
    """The predicted speedup of a multi-GPU run over one GPU."""

    run: MultiGpuRun
    speedup: float
    share: float  # of the step, that communication takes


def _predict_speedup(run: MultiGpuRun, communication: CommunicationCoefficients) -> SpeedupPrediction:
    """Predict a run's speedup, and work out from it the share of a step that goes to communication."""
    gpus, predicted = run.layout.recipe.gpus, predicted_speedup(run, communication)
    return SpeedupPrediction(run, predicted, 1 - predicted * straggler_factor(gpus, communication) / gpus)


def score_scaling(runs: Sequence[MultiGpuRun], floor: Spread) -> dict[str, Spread]:
    """Print the held-out errors of predicted speedups, and return the spread of each link.

    `floor` is the spread of a calibrated plan, which every range includes.
    """

    def spreads(kept: Sequence[SpeedupPrediction]) -> dict[str, Spread]:
        by_link = {
            link: [prediction for prediction in kept if slowest_link(prediction.run.layout) == link] for link in LINKS
        }
        errors = {
            link: [log(prediction.run.speedup / prediction.speedup) for prediction in by_link[link]] for link in LINKS
        }
        return {
            link: link_spread(errors[link], [prediction.share for prediction in by_link[link]], floor) for link in LINKS
        }

    for all_links_name, by, group in (
        ("Several GPUs of a new kind, from the speed of one", "GPU", "card"),
        ("Several GPUs, from the speed of one", "workload", "model"),
    ):
        cases = list(map(_predict_speedup, runs, held_out(runs, attrgetter(group), fit_communication)))
        estimates = [
            range_around(
                prediction.speedup,
                [floor, spread_from_communication(own[slowest_link(prediction.run.layout)], prediction.share)],
            )
            for prediction, own in zip(cases, held_out(cases, attrgetter(f"run.{group}"), spreads))
        ]
        for link in (None, *LINKS) if by == "workload" else (None,):
            some, predictions = zip(
                *(pair for pair in zip(runs, estimates) if link in (None, slowest_link(pair[0].layout)))
            )
            linear = {"in proportion": [run.layout.recipe.gpus for run in some]}
            name = f"Several GPUs linked by `{link}`" if link else all_links_name
            print_scores(name, by, predictions, [run.speedup for run in some], linear)
    return spreads(cases)


def score_calibrated(name: str, by: str, runs: Sequence[TransformerRun], folds: Sequence[Coefficients]) -> Spread:
    """Print the errors of predicting each run from each other run of its series, and return their spread.

    `folds` has each run's coefficients, fitted without the runs that share its `by`: its GPU or its model size.
    """
    group: Callable[[TransformerRun], str] = (lambda run: run.card) if by == "GPU" else (lambda run: run.shape.name)
    pairs = [
        (given, target, fit)
        for (given, _), (target, fit) in permutations(zip(runs, folds), 2)
        if given.series == target.series
    ]
    predictions = [
        SpeedModel(given.shape, coefficients=fit)
        .calibrated(given.layout, given.tokens_per_s)
        ._replace(shape=target.shape)
        .tokens_per_s(target.layout)
        for given, target, fit in pairs
    ]
    errors = [log(target.tokens_per_s / prediction) for (_, target, _), prediction in zip(pairs, predictions)]
    spreads = _held_out_spreads([target for _, target, _ in pairs], group, errors)
    by_peaks = [
        given.tokens_per_s * _speed_by_6nd_rule(target) / _speed_by_6nd_rule(given) for given, target, _ in pairs
    ]
    estimates = [range_around(prediction, [spread]) for prediction, spread in zip(predictions, spreads)]
    print_scores(name, by, estimates, [target.tokens_per_s for _, target, _ in pairs], {"TFLOPS ratio": by_peaks})
    return spread_of(errors)


def _speed_by_6nd_rule(run: TransformerRun) -> float:
    """Return the tokens a second by the rule of thumb: six operations a parameter and token, at USUAL_MFU."""
    card, recipe = run.layout.nodes[0].card, run.layout.recipe
    peak_tflops: float = getattr(card, f"{recipe.precision}_tflops")
    return USUAL_MFU * recipe.gpus * 1e12 * peak_tflops / 6 / run.shape.parameters


def fit_and_score(
    llms: Sequence[TransformerRun], berts: Sequence[TransformerRun], scaled: Sequence[MultiGpuRun]
) -> Coefficients:
    """Print the table of held-out errors, and return the coefficients fitted to all the runs."""
    communication = fit_communication(scaled)

    def fit_to(kept: Sequence[TransformerRun]) -> Coefficients:
        return Coefficients(
            fit_kernels(
                [run for run in kept if run.shape.causal], [run for run in kept if not run.shape.causal], communication
            ),
            communication,
            {},
        )

    all_runs = [*llms, *berts]
    by_size, by_card = (
        held_out(all_runs, lambda run: run.shape.name, fit_to),
        held_out(all_runs, lambda run: run.card, fit_to),
    )
    spreads = {
        "calibrated": score_calibrated(
            "An LLM, from another run on its card", "model size", llms, by_size[: len(llms)]
        ),
        "card": score_calibrated("BERT, from a run on another card", "GPU", berts, by_card[len(llms) :]),
    }
    spreads |= score_scaling(scaled, spreads["calibrated"])
    errors = [log_error(run, fit) for run, fit in zip(llms, by_size)]
    own = _held_out_spreads(llms, lambda run: run.shape.name, errors)
    measured, rule = [run.tokens_per_s for run in llms], {"40% of peak TFLOPS": [*map(_speed_by_6nd_rule, llms)]}
    for name, by, folds in (
        ("An LLM, from its config alone", "model size", by_size),
        ("An LLM on a new GPU, from its config alone", "GPU", by_card),
    ):
        estimates = [
            estimate_speed(
                SpeedModel(run.shape, coefficients=fit._replace(spreads=spreads | {"model": spread})), run.layout
            ).tokens_per_s
            for run, fit, spread in zip(llms, folds, own)
        ]
        print_scores(name, by, estimates, measured, rule)
    fit = fit_to(all_runs)
    level = exp(statistics.median(log_error(run, fit) for run in berts))
    print(f"\nBERT, on its older software, ran at a median of {level:.0%} of the uncalibrated prediction.")
    return fit._replace(spreads=dict(sorted((spreads | {"model": spread_of(errors)}).items())))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.plan", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--write", action="store_true", help="replace fitted.py with this fit")
    args = parser.parse_args()
    llms, (scaled, left_out) = llm_runs(args.folder), scaled_runs(args.folder)
    print_scores_header("Throughput")
    fit = fit_and_score(llms, bert_runs(args.folder), scaled)
    print("\nRows of multi_gpu.csv that are not scored:", *(f"{n:5} {why}" for why, n in left_out.items()), sep="\n")
    print(f"\nOf {len(llms)} LLM runs, which all fitted, the formula with its margin would drop:")
    for flags, chunked in (("by default", False), ("with --chunked-loss and --fused-optimizer", True)):
        asked = [
            (run.shape, run.layout, run.layout.recipe._replace(chunked_loss=chunked, fused_optimizer=chunked))
            for run in llms
        ]
        print(f"{sum(not fits(shape, layout._replace(recipe=recipe)) for shape, layout, recipe in asked):5} {flags}")
    return settle(fit, fitted, HEADER, args.write)


if __name__ == "__main__":
    sys.exit(main())
