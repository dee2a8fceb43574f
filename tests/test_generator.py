"""The simulated sessions that the rules are scored on, and the scoring itself."""

from functools import cache
from itertools import islice, pairwise

import pytest

from benchmarks.rules.activity import Load, Timeline
from benchmarks.rules.generate import FAULTY, SESSIONS, generate, plan
from benchmarks.rules.healthy import KINDS as HEALTHY
from benchmarks.rules.score import Given, score
from benchmarks.rules.stage import SIMULATED_RULES, Expected, Truth
from benchmarks.scenarios import ROWS, judge, unmatched
from gputop.advisor.advice import Advice
from gputop.plausible import plausible

ONE_OF_EACH_KIND = {plan(number)[0].__name__: number for number in reversed(range(SESSIONS))}


@cache
def truths():
    return [(session.stage.counters, session.truth) for session in (generate(0, n) for n in range(SESSIONS))]


def test_a_seed_gives_the_same_samples_and_another_seed_others():
    first, again, other = (list(islice(generate(seed, 7).samples(), 40)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_third_are_healthy_and_every_rule_has_cases_that_show_with_and_without_counters():
    assert len(ONE_OF_EACH_KIND) == len({*HEALTHY, *FAULTY})
    assert sum(not truth.expected for _, truth in truths()) * 3 == SESSIONS >= 300
    shown = [(each.rule, counters) for counters, truth in truths() for each in truth.expected if each.shows]
    assert min(shown.count((rule, counters)) for rule in SIMULATED_RULES for counters in (True, False)) >= 5


@pytest.mark.parametrize("kind", ONE_OF_EACH_KIND)
def test_samples_are_ones_that_a_source_could_yield(kind):
    session = generate(0, ONE_OF_EACH_KIND[kind])
    samples, view = list(islice(session.samples(), 60)), session.stage.view
    assert all(a.time_s < b.time_s for a, b in pairwise(samples))
    assert any(sample.processes for sample in samples) == view.live
    assert any(process.command for sample in samples for process in sample.processes) == view.host
    readings = [gpu.reading for sample in samples for gpu in sample.gpus if gpu.reading]
    assert any(reading.util_samples_pct for reading in readings) == view.live
    assert any(reading.tensor_pct is not None for reading in readings) == session.stage.counters
    model = session.stage.machine.model
    for reading in readings:
        assert all(plausible(name, v) for name, v in reading._asdict().items() if isinstance(v, int | float))
        assert reading.power_w < 1.03 * model.limit_w and reading.memory_used_bytes < model.total_mib * 2**20


def test_a_sensor_averages_over_its_window():
    timeline = Timeline()
    timeline.add(0, Load(util=100, power=1))
    timeline.add(3, Load(util=20))
    assert (timeline.util(0, 4), timeline.mean(2, 4).power, timeline.util(5, 6)) == (80, 0.5, 20)


@pytest.mark.parametrize(
    ("rule", "gpus", "from_s", "until_s", "delay_s", "wrong"),
    [
        ("straggler", [2], 130, 400, 30, False),
        ("straggler", [1], 130, 400, None, True),
        ("straggler", [1, 2], 130, 400, None, True),
        ("straggler", [2], 50, 400, None, True),
        ("hang", [2], 130, 140, None, True),
        ("thermal-throttle", [2], 130, 400, None, False),
        ("gpu-upgrade", [1, 2], 30, 400, None, True),
        ("gpu-upgrade", [1, 2], 30, 120, None, False),
    ],
)
def test_advice_counts_only_on_the_right_gpu_and_after_the_onset(rule, gpus, from_s, until_s, delay_s, wrong):
    truth = Truth("", (Expected("straggler", (2,), 100),), misleading={"gpu-upgrade"}, excused={"thermal-throttle"})
    result = score(truth, [Given(Advice(rule, "warning", ""), gpus, from_s, until_s)], {rule}, 60)
    assert (result.marks[0].delay_s, bool(result.wrong), result.warned) == (delay_s, wrong, [rule])


def test_every_rig_scenario_has_its_expected_diagnosis():
    assert unmatched() == set()


@pytest.mark.parametrize(("from_s", "gpu", "passed"), [(47, 1, True), (49, 1, False), (10, 1, False), (47, 0, False)])
def test_a_rig_diagnosis_is_timed_on_the_scenarios_clock(from_s, gpu, passed):
    """The link degrades at 20 s, and gputop's first sample is at 2 s."""
    advice = {"rule": "link-degraded", "severity": "warning", "title": "", "suggest": {}, "until_s": None}
    report = {"time_s": 1062, "duration_s": 60, "advice": [advice | {"gpus": [gpu], "from_s": from_s}]}
    assert all(line.passed for line in judge(ROWS["link-degraded"], report, launched_s=1000)) == passed
