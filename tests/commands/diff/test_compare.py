import math
import random

import pytest

from gputop.advisor.session.session import Session
from gputop.commands.diff import timeline as timelines
from gputop.commands.diff.compared_run import summarize_run
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import COST_RATE, ENERGY_RATE, JOB_TIME, MEMORY, POWER, UTIL
from gputop.commands.diff.verdict import verdict_of
from gputop.config import Config
from gputop.estimate.uncertainty import change_intervals, estimate_mean, t_quantile
from gputop.samples import Origin
from scripts.simulate import A100, H100, Work, level, simulate, square
from tests.support import catalog, edited, without_processes

JOB = Work("python train.py --batch-size 32 --workers 8", level(80), level(20000))


def summed(samples, origin=None, whole=False):
    session, timeline = Session(origin or Origin(), Config(), catalog()), timelines.Timeline()
    for sample in samples:
        session.add(sample)
        timeline.add(session)
    return summarize_run(session, timeline, whole)


def ran(seed=0, seconds=150, gpus=1, model=A100, log=False, edit=None, beside=(), whole=False, **work):
    samples = simulate(model, gpus, [JOB._replace(**work), *beside], seconds, seed=seed)
    samples = edited(samples, edit) if edit else samples
    return summed(without_processes(samples) if log else samples, whole=whole)


def judged(a, b, same_work=False):
    return verdict_of(Comparison.of(a, b, same_work))[:2]


def ar1(rng, phi, n):
    values = [rng.gauss(0, 1)]
    while len(values) < n:
        values.append(phi * values[-1] + math.sqrt(1 - phi**2) * rng.gauss(0, 1))
    return values


@pytest.mark.parametrize(("alpha", "degrees", "t"), [(0.05, 2, 4.303), (0.01, 5, 4.032), (0.002, 30, 3.385)])
def test_quantiles_are_those_of_the_tables(alpha, degrees, t):
    assert t_quantile(alpha, degrees) == pytest.approx(t, rel=0.005)


@pytest.mark.parametrize("phi", [0, 0.9])
def test_intervals_hold_and_are_as_wide_as_theory_says(phi):
    rng, n = random.Random(1), 500
    found = [
        change_intervals(estimate_mean(ar1(rng, phi, n)), estimate_mean(ar1(rng, phi, n)), 0.05)[0] for _ in range(60)
    ]
    assert sum(low <= 0 <= high for low, high in found) >= 53
    half = sum(high - low for low, high in found) / 120
    assert half == pytest.approx(1.96 * math.sqrt(2 * (1 + phi) / (1 - phi) / n), rel=0.25)


@pytest.mark.parametrize("log", [False, True])
def test_idle_time_warm_up_and_tail_are_left_out(log):
    run = ran(seconds=300, log=log, start_s=30, end_s=260, util_pct=lambda t: 80 * min(t / 40, 1, (230 - t) / 10))
    ((from_s, until_s),) = run.stretches
    assert 66 <= from_s <= 80 and 240 <= until_s <= 252
    assert run.stable_means[UTIL].mean == pytest.approx(80, abs=0.5)
    assert run.whole_job.seconds == pytest.approx(230, abs=2)


def test_an_earlier_phase_is_left_out():
    run = ran(seconds=300, util_pct=lambda t: 40 if t < 100 else 80)
    assert run.stretches[0][0] >= 99 and run.stable_means[UTIL].mean == pytest.approx(80, abs=0.5)


def test_recurring_pauses_count_in_whole_cycles_and_a_lone_rest_does_not():
    saving = ran(seconds=370, util_pct=square(80, 60, 0.75))
    assert saving.cycle_count == 5 and saving.stable_means[UTIL].mean == pytest.approx(60, abs=0.5)
    resting = ran(seconds=300, util_pct=lambda t: 0 if 100 < t < 180 else 80)
    assert len(resting.stretches) == 2 and resting.stable_means[UTIL].mean == pytest.approx(80, abs=0.5)


@pytest.mark.parametrize("log", [False, True])
def test_idle_gpus_and_other_jobs_do_not_dilute_the_job(log):
    other = Work("python embed.py", level(30), level(3000), gpus=(3,))
    run = summed((without_processes if log else iter)(simulate(A100, 4, [JOB._replace(gpus=(0, 1)), other], 90)))
    assert run.gpus == [0, 1] and run.stable_means[UTIL].mean == pytest.approx(80, abs=0.5)
    assert "picks" in run.notes[0]


def test_a_long_run_is_held_in_a_fixed_size_with_the_same_means(monkeypatch):
    monkeypatch.setattr(timelines, "MAX_SLOTS", 64)
    monkeypatch.setattr(timelines, "MAX_PENDING", 4)
    session, timeline = Session(Origin(), Config(), catalog()), timelines.Timeline()
    for sample in edited(simulate(A100, 1, [JOB], 900), lambda t: {"memory_used_bytes": 2**34 + (round(t) == 411)}):
        session.add(sample)
        timeline.add(session)
    run = summarize_run(session, timeline)
    assert len(timeline.slots) < 64 and run.stable_s > 800 and run.peak_bytes == 2**34 + 1
    assert run.stable_means[POWER].mean == pytest.approx(session.tracks[0].power_w.value, rel=0.002)


@pytest.mark.parametrize(
    ("b", "expected"),
    [
        ({}, ("same", "equivalent")),
        ({"util_pct": level(84)}, ("inconclusive", "utilization")),
        ({"power": 0.78}, ("inconclusive", "power")),
        ({"power": 0.92}, ("inconclusive", "power")),
        ({"util_pct": level(99), "power": 0.3}, ("inconclusive", "mixed")),  # as a rank that waits
        ({"power": 0.7, "edit": lambda t: {"sm_clock_mhz": 1100}}, ("inconclusive", "mixed")),
        ({"util_pct": level(95), "command": "python train.py --batch-size 64"}, ("inconclusive", "unlike-work")),
        ({"model": H100}, ("inconclusive", "unlike-work")),
        ({"util_pct": square(80, 6.3, 0.4), "worker_cpu_pct": 96, "main_cpu_pct": 18}, ("worse", "waiting")),
        ({"memory_mib": lambda t: 20000 + 200 * t}, ("worse", "fault")),
        ({"seconds": 15}, ("inconclusive", "no-stable-phase")),
        ({"util_pct": level(0)}, ("inconclusive", "no-stable-phase")),
        ({"beside": [JOB]}, ("inconclusive", "shared-gpu")),
    ],
)
def test_the_verdict_and_its_mirror_image(b, expected):
    a, b = ran(), ran(seed=1, **b)
    word, basis = expected
    assert judged(a, b) == expected
    assert judged(b, a) == ({"better": "worse", "worse": "better"}.get(word, word), basis)


def test_same_needs_evidence_but_a_run_equals_itself():
    def wandering(seed):
        noise = ar1(random.Random(seed), 0.95, 160)
        return ran(seed, util_pct=lambda t: 70 + 8 * noise[round(t)])

    a, b = wandering(1), wandering(2)
    assert judged(a, b) == ("inconclusive", "noise")
    assert judged(a, a) == ("same", "identical")


def test_a_whole_job_that_ended_sooner_is_better_only_with_a_cause():
    a = ran(seconds=220, start_s=10, end_s=210)
    sooner = {"seconds": 130, "start_s": 10, "end_s": 120}
    bf16 = ran(command=f"{JOB.command} --bf16", util_pct=level(60), **sooner)
    assert judged(a, bf16) == ("better", "whole-job")
    assert Comparison.of(a, bf16)[JOB_TIME].relative_change == pytest.approx(-0.45, abs=0.01)
    assert judged(a, ran(**sooner)) == ("inconclusive", "whole-job")
    assert judged(a, ran(command=f"{JOB.command} --bf16 --epochs 1", **sooner))[0] == "inconclusive"
    assert judged(ran(seconds=200, whole=True), ran(seconds=110, whole=True), True) == ("better", "whole-job")
    assert JOB_TIME not in Comparison.of(a, ran()).changes


def test_load_is_of_one_gpu_and_energy_and_cost_of_all():
    comparison = Comparison.of(ran(), summed(simulate(A100, 2, [JOB._replace(gpus=(0, 1))], 150)))
    assert [comparison[metric].status for metric in (UTIL, MEMORY, POWER)] == ["unchanged"] * 3
    assert [comparison[metric].relative_change for metric in (ENERGY_RATE, COST_RATE)] == pytest.approx(
        [1, 1], abs=0.02
    )


def test_the_order_of_flags_is_no_change_in_set_up():
    reordered = ran(command="python train.py --workers=4 --batch-size=32")
    assert Comparison.of(ran(), reordered).setup == [("workers", 8, 4), ("command", "--workers 8", "--workers 4")]


def test_the_settings_that_differ_are_listed():
    command = "python run_clm.py --do_train"
    setup = Comparison.of(ran(command=f"{command} --gradient_checkpointing"), ran(command=command)).setup
    assert ("gradient_checkpointing", True, False) in setup
