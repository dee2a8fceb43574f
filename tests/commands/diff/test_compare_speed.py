"""`diff` on simulated probed runs."""

import pytest

from benchmarks.diff import probed as generated
from gputop.advisor.session import step_history
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.json_result import diff_json
from gputop.commands.diff.text import diff_text
from gputop.commands.diff.verdict import verdict_of
from gputop.render.lines import width_of
from gputop.samples import Origin
from scripts.simulate import A100, Work, level, simulate, square
from tests.commands.diff.test_compare import summed
from tests.support import probed

JOB = Work("python train.py --batch-size 8", level(80), level(20000))


def ran(step_s=0.1, seconds=40, step=None, price=None, work=JOB, skip=0, **options):
    samples = probed(simulate(A100, 1, [work], seconds), step_s, lambda _: step or {}, **options)
    return summed(list(samples)[skip:], Origin(usd_per_hour=price))


def judged(a, b, same_work=False):
    return verdict_of(Comparison.of(a, b, same_work))


def test_throughput_overrules_utilization():
    busier = ran(0.125, work=JOB._replace(util_pct=level(95)), price=3.6)
    result = diff_json(Comparison.of(ran(price=3.6), busier), "AB")
    assert (result["verdict"], result["basis"], result["caveat"]) == ("worse", "throughput", None)
    rate, cost = result["metrics"]["samples_per_s"], result["metrics"]["usd_per_million_samples"]
    assert (rate["a"], rate["b"], cost["a"]) == (320, 256, 3.125)
    assert -25 < rate["change_pct"]["low"] < -20 < rate["change_pct"]["high"] < -15
    power_w = result["metrics"]["power_w"]["a"]
    assert result["metrics"]["energy_j_per_million_samples"]["a"] == pytest.approx(1e6 * power_w / 320, rel=0.03)


def test_tokens_count_before_samples_and_samples_before_steps():
    assert judged(ran(step={"tokens": 1000}), ran(0.2, step={"tokens": 4000})).outcome == "better"
    larger = judged(ran(), ran(0.2, step={"samples": 128}, batch_size=128))
    assert larger.outcome == "better" and "batch size" in larger.assumes


def test_steps_count_only_with_the_same_batch():
    a, b = (ran(step_s, 10, {"samples": 0}, on_cpu=True) for step_s in (0.2, 0.1))
    assert judged(a, b).outcome == "better"
    smaller = ran(0.1, 10, {"samples": 0}, on_cpu=True, batch_size=16)
    assert judged(a, smaller)[:2] == ("inconclusive", "no-common-figure")


def test_three_seconds_on_a_cpu_show_three_times_the_speed_but_not_a_tenth_more():
    slow = ran(0.09, 9, on_cpu=True)
    assert judged(slow, ran(0.03, 3, on_cpu=True))[:2] == ("better", "throughput")
    assert judged(slow, ran(0.082, 3, on_cpu=True))[:2] == ("inconclusive", "noise")
    assert "too little" in judged(slow, ran(1, 3, on_cpu=True)).grounds


def test_a_job_that_only_queued_for_a_core_is_not_worse():
    def taking(cpu_s):
        return ran(0.2, 10, {"forward_s": 0.2, "cpu_s": cpu_s}, on_cpu=True)

    quiet = ran(0.1, 10, {"forward_s": 0.1, "cpu_s": 0.1}, on_cpu=True)
    assert judged(quiet, taking(0.1))[:2] == ("inconclusive", "busy-host")
    assert judged(quiet, taking(0.2)).outcome == "worse"


def test_the_price_of_speed_is_named_and_decides_at_the_same_speed():
    dearer = judged(ran(price=1), ran(0.05, price=4))
    assert (
        dearer.outcome == "better" and "But the cost of a million samples rose from $0.868 to $1.74" in dearer.grounds
    )
    assert judged(ran(price=1), ran(price=2))[:2] == ("worse", "efficiency")


@pytest.mark.parametrize("other", [{"parameters": 10**6}, {"workload": "infer"}, {"batch_shape": (32, 64)}])
def test_another_model_is_no_improvement_unless_the_user_says_so(other):
    model = {"parameters": 10**8, "batch_shape": (32, 128), "on_cpu": True}
    a, b = ran(0.1, 10, **model), ran(0.05, 10, **model | other)
    assert judged(a, b)[:2] == ("inconclusive", "other-work") and "2.0 times as fast" in judged(a, b).grounds
    assert judged(a, b, same_work=True).outcome == "better"


def test_a_probe_in_one_run_is_no_change_of_set_up():
    comparison = Comparison.of(summed(simulate(A100, 1, [JOB], 40)), ran(precision="bf16"))
    assert not comparison.setup and "Only B has a probe" in diff_json(comparison, "AB")["caveat"]
    assert "Only B has a probe" in judged(comparison.a, ran(seconds=5, on_cpu=True)).grounds


def test_the_probe_gives_the_set_up_and_the_text_fits():
    a, b = ran(compiled=False, torch="2.1"), ran(0.05, compiled=True, torch="2.2\x1b[2J", batch_size=64)
    lines = diff_text(Comparison.of(a, b), "AB", 80)
    words = [" ".join("".join(text for text, _ in line).split()) for line in lines]
    assert {"Compiled no in A, yes in B", "Batch size 32 in A, 64 in B"} <= set(words)
    assert max(map(width_of, lines)) <= 80 and "\x1b" not in "".join(words)


def test_running_out_of_memory_is_worse_at_any_speed():
    assert judged(ran(), ran(0.05, totals=lambda _: {"out_of_memory_errors": 1}))[:2] == ("worse", "fault")


def test_pauses_that_recur_count_and_one_alone_does_not_decide():
    a = ran(on_cpu=True, step={"paused_s": 0})
    assert judged(a, ran(on_cpu=True, totals=lambda steps: {"paused_s": steps // 50 * 4}))[:2] == ("worse", "pauses")
    once = ran(on_cpu=True, totals=lambda steps: {"paused_s": 20 * (steps > 200)})
    assert judged(a, once)[:2] == ("inconclusive", "pauses")


def test_a_part_of_a_file_has_only_its_own_steps_however_thinned(monkeypatch):
    monkeypatch.setattr(step_history, "MOST_REPORTS", 8)
    speed = ran(seconds=100, skip=50, on_cpu=True).speed
    assert speed.steps == pytest.approx(500, abs=10) and speed.timed_s == pytest.approx(speed.steps / 10)


def test_the_benchmark_scores_a_probed_pair(tmp_path):
    counts = generated.score(generated.KINDS["white noise"]._replace(seconds=(60, 60), noise=(0.01, 0.01)), 1, tmp_path)
    assert (counts["false"], counts["found"], counts["judged"]) == (0, 1, 1)


def test_a_change_that_pauses_blur_shows_between_them():
    a, b = (summed(simulate(A100, 1, [JOB._replace(util_pct=square(high, 55, 0.8))], 150)) for high in (80, 85))
    util = diff_json(Comparison.of(a, b), "AB")["metrics"]["util_pct"]
    assert util["change_pct"]["low"] < 0 and util["call"] == "changed"
    assert util["between_pauses"]["change_pct"]["value"] == pytest.approx(6.25, abs=1)
