import random

import pytest

from benchmarks.tune_curves import CASES, job_of, searched
from gputop.commands.tune.memory_model import MemoryModel
from gputop.commands.tune.search import next_setting, recommend
from gputop.commands.tune.space import (
    Choices,
    SearchSpace,
    Setting,
    default_precisions,
    default_workers,
    fill_placeholders,
    round_batches,
)
from gputop.commands.tune.throughput import Period, ThroughputMeter, measure
from gputop.commands.tune.trial import MemoryBudget, Trial
from gputop.estimate.ranges import Estimate
from gputop.samples import Probe, ProbeCounts, ProbeFacts


def ran(batch, rate, memory=None, variant=()):
    return Trial(Setting(batch, variant), "ok", Estimate(rate, rate, rate), memory)


def periods(*seconds, starts=lambda _: False):
    return [Period(10, each, 100, starts(each)) for each in seconds]


def test_only_placeholders_with_values_are_filled():
    words = ["--bs={batch}", '{"n":{batch}}', "${batch}", "{lr}", "{}", "{name}"]
    expected = ["--bs=8", '{"n":8}', "${batch}", "{lr}", "{}", "{batch}\\1"]
    assert fill_placeholders(words, {"batch": "8", "name": "{batch}\\1"}) == expected


def test_the_usual_values_follow_the_range_the_cores_and_the_card():
    assert round_batches(6, 100) == (6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 72, 80, 88, 96, 100)
    assert default_workers(6.5) == ["0", "1", "2", "4", "6"]
    assert (default_precisions(7.5), default_precisions(9.0)) == (["fp32", "fp16"], ["fp32", "bf16"])


def test_a_steady_job_settles_but_not_at_once():
    assert not measure(periods(*[0.5] * 5)).is_settled()
    assert measure(periods(*[0.5] * 7)).is_settled()


def test_warm_up_and_a_late_compilation_are_left_out():
    assert measure(periods(2, 0.5, 30, *[0.5] * 6)).throughput.value == 200


def test_a_job_that_is_still_speeding_up_has_not_settled():
    assert not measure(periods(*(0.6 - 0.01 * n for n in range(12)))).is_settled()


def test_epoch_restarts_count_as_often_as_in_a_long_run():
    epochs = periods(0.5, 0.5, *[2, 0.5, 0.5, 0.5] * 3, 2, starts=lambda seconds: seconds > 1)
    assert measure(epochs).throughput.value == pytest.approx(400 / 3.5) and measure(epochs).is_settled()


def test_a_trial_that_is_far_behind_needs_less_precision():
    rng = random.Random(1)
    rough = measure(periods(*(rng.gauss(0.5, 0.03) for _ in range(9))))
    assert not rough.is_settled(best_rate=200) and rough.is_settled(best_rate=400)


@pytest.mark.parametrize("memory", [0, 0.7])
def test_the_range_holds_the_truth_about_four_times_in_five_even_when_noise_lasts(memory):
    rng, held = random.Random(2), 0
    for _ in range(100):
        noise = rng.gauss(0, 0.02)
        seconds = [0.5 + (noise := memory * noise + rng.gauss(0, 0.02 * (1 - memory**2) ** 0.5)) for _ in range(24)]
        _, low, high = measure(periods(*seconds)).throughput
        held += low <= 200 <= high
    assert 68 <= held <= 95


def test_the_batch_given_stands_in_where_the_probe_sees_none_or_a_sequence_first():
    for facts, samples in ((ProbeFacts(1), None), (ProbeFacts(1, batch_size=35, batch_shape=(35, 20)), 350)):
        meter = ThroughputMeter(batch=20)
        meter.add(0, Probe(facts, ProbeCounts(12, 10, 2.0, samples=samples)))
        assert meter.measurements()[0].throughput.value == 100


def test_a_process_that_has_stopped_stepping_is_left_out_of_the_sum():
    meter = ThroughputMeter(batch=1)
    meter.add(0, Probe(ProbeFacts(1), ProbeCounts(12, 10, 0.5, samples=900)))
    for n in range(1, 20):
        meter.add(n / 2, Probe(ProbeFacts(2), ProbeCounts(10 * n, 10 * n, n / 2, samples=100 * n)))
    assert [rank.throughput.value for rank in meter.measurements()] == [200]


def test_the_knee_is_the_smallest_setting_near_the_best_with_a_margin():
    trials = [ran(16, 90, 50), ran(64, 98.5, 70), ran(256, 100, 85), ran(512, 120, 95)]
    assert recommend(trials, MemoryBudget(100, "gpu")).trial == trials[1]
    assert recommend(trials, MemoryBudget(96)) == (trials[3], trials[3], True)  # the user's own limit may be approached


def test_the_memory_line_rules_out_hopeless_trials():
    model = MemoryModel([ran(8, 1, 1080), ran(32, 2, 1320)], MemoryBudget(2000))
    assert model.peak_bytes(Setting(64)).mean == 1640
    assert model.chance_to_run(Setting(80)) > 0.99 and model.chance_to_run(Setting(128)) == 0


def test_a_value_that_crashes_the_script_is_not_tried_again():
    space = SearchSpace(round_batches(1, 256), (Choices.of("precision", ["fp32", "fp8"]),))
    trials = [ran(32, 32 / 48, variant=(0,)), Trial(Setting(32, (1,)), "crashed")]
    while setting := next_setting(space, trials, MemoryBudget()):
        assert setting.variant == (0,)
        trials.append(ran(setting.batch, setting.batch / (16 + setting.batch), variant=(0,)))
    assert recommend(trials, MemoryBudget()).trial.setting.batch >= 192


@pytest.mark.parametrize("case", ["powers of two", "multiples of 8", "with precision"])
def test_on_simulated_curves_it_lands_within_5_percent_in_half_the_trials(case):
    others, batches, swept = CASES[case]
    for seed in range(5):  # one of each shape
        job = job_of(seed, others)
        (knee, trials), (best, settings) = searched(job, batches, 0.01, seed), job.best(swept)
        assert job.rate(knee) >= 0.95 * best and 2 * len(trials) <= settings
