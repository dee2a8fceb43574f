"""The FLOPs of steps that are not observed, and the formulas for operators that only a GPU runs."""

import importlib
import random
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from gputop.pytorch.api import load_watcher

load_watcher()
FlopEstimator = importlib.import_module("gputop_probe.flops").FlopEstimator
StepWork = importlib.import_module("gputop_probe.work").StepWork
formulas = importlib.import_module("gputop_probe.formulas")


def follow(steps, products=500, step_s=0.1):
    """Take steps of (length, FLOPs) as the probe does. Return the estimate over the truth, and the share observed."""
    flops, observed = FlopEstimator(), 0
    for length, count in steps:
        features = {"tokens": length, "samples": 1, "pairs": length**2}
        if flops.steps_until_observing == 0:
            observed += 1
            flops.add_observed(features, StepWork(count, products, "fp32", False, False, False, None), step_s)
        else:
            flops.add_unobserved(features, step_s)
    estimate, reason = flops.per_step(len(steps))
    return reason or estimate * len(steps) / sum(count for _, count in steps), observed / len(steps)


def transformer(length):
    return 10**9 * length + 10**6 * length**2 + 10**7


def test_lengths_that_vary_tenfold_are_followed_exactly_from_a_few_observed_steps():
    lengths = random.Random(0).choices(range(400, 4000), k=5000)
    ratio, observed = follow([(length, transformer(length)) for length in lengths])
    assert ratio == pytest.approx(1) and observed < 0.02


def test_work_that_the_inputs_do_not_show_is_sampled_once_the_budget_is_spent():
    dice = random.Random(0)
    ratio, observed = follow([(100, int(10**9 * dice.uniform(0.7, 1.3))) for _ in range(5000)])
    assert ratio == pytest.approx(1, abs=0.03) and observed < 0.2


@pytest.mark.parametrize("unfrozen_at", range(10, 300, 23))
def test_after_layers_are_unfrozen_the_mean_is_right_or_unknown(unfrozen_at):
    ratio, _ = follow([(100, 10**9 * (3 if step >= unfrozen_at else 1)) for step in range(400)])
    assert ratio == pytest.approx(1, abs=0.05) or "vary from step to step" in ratio


def test_a_long_run_outgrows_the_doubt_about_when_its_layers_were_unfrozen():
    assert follow([(100, 10**9 * (3 if step >= 200 else 1)) for step in range(3000)])[0] == pytest.approx(1, abs=0.02)


def test_one_huge_step_that_was_never_observed_makes_the_mean_unknown():
    lengths = [4000 if step == 21 else 100 for step in range(40)]
    assert "vary from step to step" in follow([(length, transformer(length)) for length in lengths])[0]


def tensor(*shape):
    return SimpleNamespace(shape=shape, ndim=len(shape))


@pytest.mark.parametrize(
    ("operator", "left", "right", "flops"),
    [
        ("_grouped_mm", (12, 8), (4, 8, 16), 2 * 12 * 8 * 16),  # each token goes to one of four experts
        ("_grouped_mm", (8, 12), (12, 16), 2 * 12 * 8 * 16),  # the gradients of those experts
        ("_scaled_mm", (12, 8), (8, 16), 2 * 12 * 8 * 16),
        ("mv", (12, 8), (8,), 2 * 12 * 8),
        ("dot", (8,), (8,), 2 * 8),
    ],
)
def test_a_product_takes_two_flops_for_each_multiplication(operator, left, right, flops):
    assert formulas.FORMULAS[f"aten::{operator}"]([tensor(*left), tensor(*right)], None).flops == flops


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_formulas_read_the_arguments_that_torchs_operators_have():
    """Most of these operators run only on a GPU, but their schemas are in every build."""
    import torch

    checked = 0
    for operator in formulas.FORMULAS:
        name = operator.removeprefix("aten::")
        arguments = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
        if "attention" in name:
            first = int(name.endswith("backward"))
            assert arguments[first : first + 3] == ["query", "key", "value"], name
            checked += 1
        elif "rnn" in name:
            assert arguments[0] == "input" and arguments[1].startswith("weight"), name
            checked += 1
    assert checked == 16
