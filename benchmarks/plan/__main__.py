"""Fit the planner to published measurements, and score it on what each fit left out.

FOLDER holds llm_training.csv and multi_gpu.csv; docs/plan.md says what each prediction is given. The exit status is 1
if the fit differs from gputop/commands/plan/fitted.py.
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
from benchmarks.accuracy.scores import HEADINGS, held_out, print_row
from benchmarks.plan.fitting import error, fit_exchanges, fit_kernels, link_spread, speedup, spread_of
from benchmarks.plan.runs import Scaled, Trained, bert_runs, llm_runs, scaled_runs
from gputop.commands.plan import fitted
from gputop.commands.plan.exchange import waiting
from gputop.commands.plan.memory_fit import fits
from gputop.commands.plan.parameters import Exchanges, Fit, Spread
from gputop.commands.plan.step import Predictor
from gputop.commands.plan.uncertainty import around, exchange_spread, link_class, speed

HEADER = '''"""Written by `python -m benchmarks.plan FOLDER --write`. The classes explain each value."""

from gputop.commands.plan.parameters import Exchanges, Fit, Kernels, Spread

'''
USUAL_MFU = 0.4
LINKS = ("host", "nvlink", "pcie")


def _spreads_without(items: Sequence[Any], group: Callable[[Any], Hashable], errors: Sequence[float]) -> list[Spread]:
    """A group's ranges, too, are sized without it."""
    return held_out(list(zip(items, errors)), lambda pair: group(pair[0]), lambda kept: spread_of([e for _, e in kept]))


class Guess(NamedTuple):
    run: Scaled
    speedup: float
    share: float  # of the step, that the exchanges take


def _guess(run: Scaled, x: Exchanges) -> Guess:
    gpus, predicted = run.layout.recipe.gpus, speedup(run, x)
    return Guess(run, predicted, 1 - predicted * waiting(gpus, x) / gpus)


def score_scaling(runs: Sequence[Scaled], floor: Spread) -> dict[str, Spread]:
    """The range is that of a calibrated plan."""

    def spreads(kept: Sequence[Guess]) -> dict[str, Spread]:
        of = {link: [guess for guess in kept if link_class(guess.run.layout) == link] for link in LINKS}
        errors = {link: [log(guess.run.speedup / guess.speedup) for guess in of[link]] for link in LINKS}
        return {link: link_spread(errors[link], [guess.share for guess in of[link]], floor) for link in LINKS}

    groups = {"GPU": "card", "workload": "model"}
    for by, group in groups.items():
        cases = list(map(_guess, runs, held_out(runs, attrgetter(group), fit_exchanges)))
        estimates = [
            around(guess.speedup, [floor, exchange_spread(own[link_class(guess.run.layout)], guess.share)])
            for guess, own in zip(cases, held_out(cases, attrgetter(f"run.{group}"), spreads))
        ]
        for link in (None, *LINKS) if by == "workload" else (None,):
            some, guesses = zip(*(pair for pair in zip(runs, estimates) if link in (None, link_class(pair[0].layout))))
            linear = {"in proportion": [run.layout.recipe.gpus for run in some]}
            name = f"Of these, link `{link}`" if link else "Several GPUs, from the speed of one"
            print_row(name, by, guesses, [run.speedup for run in some], linear)
    return spreads(cases)


def score_calibrated(name: str, by: str, runs: Sequence[Trained], folds: Sequence[Fit]) -> Spread:
    """Each run is predicted from each other one of its series."""
    group: Callable[[Trained], str] = (lambda run: run.card) if by == "GPU" else (lambda run: run.shape.name)
    pairs = [(a, b, fit) for (a, _), (b, fit) in permutations(zip(runs, folds), 2) if a.series == b.series]
    guesses = [
        Predictor(a.shape, fit=fit).calibrated(a.layout, a.tokens_per_s)._replace(shape=b.shape).tokens_per_s(b.layout)
        for a, b, fit in pairs
    ]
    errors = [log(b.tokens_per_s / guess) for (_, b, _), guess in zip(pairs, guesses)]
    spreads = _spreads_without([b for _, b, _ in pairs], group, errors)
    by_peaks = [a.tokens_per_s * _by_rule(b) / _by_rule(a) for a, b, _ in pairs]
    estimates = [around(guess, [spread]) for guess, spread in zip(guesses, spreads)]
    print_row(name, by, estimates, [b.tokens_per_s for _, b, _ in pairs], {"by the peaks": by_peaks})
    return spread_of(errors)


def _by_rule(run: Trained) -> float:
    """Six operations for each parameter and token, at a usual share of the peak."""
    card, recipe = run.layout.nodes[0].card, run.layout.recipe
    peak_tflops: float = getattr(card, f"{recipe.precision}_tflops")
    return USUAL_MFU * recipe.gpus * 1e12 * peak_tflops / 6 / run.shape.parameters


def fit_and_score(llms: Sequence[Trained], berts: Sequence[Trained], scaled: Sequence[Scaled]) -> Fit:
    x = fit_exchanges(scaled)

    def fit_to(kept: Sequence[Trained]) -> Fit:
        return Fit(
            fit_kernels([run for run in kept if run.shape.causal], [r for r in kept if not r.shape.causal], x), x, {}
        )

    every = [*llms, *berts]
    by_size, by_card = held_out(every, lambda run: run.shape.name, fit_to), held_out(every, lambda r: r.card, fit_to)
    spreads = {
        "calibrated": score_calibrated(
            "An LLM, from another run on its card", "model size", llms, by_size[: len(llms)]
        ),
        "card": score_calibrated("BERT, from a run on another card", "GPU", berts, by_card[len(llms) :]),
    }
    spreads |= score_scaling(scaled, spreads["calibrated"])
    errors = [error(run, fit) for run, fit in zip(llms, by_size)]
    own = _spreads_without(llms, lambda run: run.shape.name, errors)
    measured, rule = [run.tokens_per_s for run in llms], {"6ND at 40% of peak": [*map(_by_rule, llms)]}
    for by, folds in (("model size", by_size), ("GPU", by_card)):
        estimates = [
            speed(Predictor(run.shape, fit=fit._replace(spreads=spreads | {"model": spread})), run.layout).tokens_per_s
            for run, fit, spread in zip(llms, folds, own)
        ]
        print_row("An LLM, from its config alone", by, estimates, measured, rule)
    fit = fit_to(every)
    level = exp(statistics.median(error(run, fit) for run in berts))
    print(f"\nBERT, on its older software, ran at a median of {level:.0%} of the uncalibrated prediction.")
    return fit._replace(spreads=dict(sorted((spreads | {"model": spread_of(errors)}).items())))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.plan", description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--write", action="store_true", help="replace fitted.py with this fit")
    args = parser.parse_args()
    llms, (scaled, left_out) = llm_runs(args.folder), scaled_runs(args.folder)
    print("| Throughput", HEADINGS.replace("Pairs", "Cases"))
    fit = fit_and_score(llms, bert_runs(args.folder), scaled)
    print("\nRows of multi_gpu.csv that are not scored:", *(f"{n:5} {why}" for why, n in left_out.items()), sep="\n")
    print(f"\nOf {len(llms)} LLM runs, which all fitted, the formula with its margin would drop:")
    for flags, chunked in (("by default", False), ("with --chunked-loss and --fused-optimizer", True)):
        asked = [
            (r.shape, r.layout, r.layout.recipe._replace(chunked_loss=chunked, fused_optimizer=chunked)) for r in llms
        ]
        print(f"{sum(not fits(shape, layout._replace(recipe=recipe)) for shape, layout, recipe in asked):5} {flags}")
    return settle(fit, fitted, HEADER, args.write)


if __name__ == "__main__":
    sys.exit(main())
