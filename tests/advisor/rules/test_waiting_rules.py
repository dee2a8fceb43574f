"""Hangs, pauses, idle holders, late ranks and starvation: each is a GPU that waits, and not for the same."""

import random

import pytest

from gputop.samples import Origin
from scripts.make_demos import STARVED
from scripts.simulate import A100, Work, level, simulate
from tests.support import acted_on, edited, finding, fold, remarks, without_processes

RANKS = Work("python train.py --bf16", level(98), level(60_000), gpus=range(4), launcher="torchrun train.py")
SPINS = {"util_pct": 100, "power_w": 95, "memory_bus_pct": 0}
RESTS = {"util_pct": 0, "power_w": 80, "memory_bus_pct": 0, "cpu_pct": 0, "workers_cpu_pct": 0, "write_mibs": 0}
HOLDER = Work("python -m ipykernel_launcher", level(0), level(30_000), main_cpu_pct=2, workers=0)


def stopping(when, seconds, rank_2=RESTS):
    """Rank 2 does something else, and the others wait for it."""
    others = edited(simulate(A100, 4, [RANKS], seconds), lambda t: when(t) and dict(SPINS), [0, 1, 3])
    return edited(others, lambda t: when(t) and dict(rank_2), [2])


def troubles(samples, origin=None):
    return {rule: advice for rule, advice in acted_on(fold(samples, origin)).items() if rule != "gpu-upgrade"}


def test_a_hang_is_called_within_five_minutes_with_a_dump_for_each_rank_and_the_awaited_one_first():
    session = fold(stopping(lambda t: t > 60, 400))
    found = finding(session, "hang")
    assert found.advice.severity == "critical" and 240 < found.from_s - session.began_s - 60 < 300
    assert found.advice.paste.splitlines() == [f"py-spy dump --pid {4220 + 20 * n}  # GPU {n}" for n in (2, 0, 1, 3)]
    assert [f.advice.rule for f in session.findings.current if f.advice.actionable] == ["hang"]


def test_a_log_shows_a_hang_too():
    assert list(troubles(without_processes(stopping(lambda t: t > 60, 400)))) == ["hang"]


@pytest.mark.parametrize("life", [{"write_mibs": 200}, {"compiler_cpu_pct": 400}], ids=["saving", "compiling"])
def test_a_long_save_or_compile_is_no_hang(life):
    assert not troubles(stopping(lambda t: t > 60, 700, RESTS | life))


def test_saves_back_to_back_are_overhead_and_no_hang_though_steps_show_only_in_power():
    blips = edited(stopping(lambda t: True, 600), lambda t: {"power_w": 190} if round(t) % 70 == 5 else {})
    assert list(troubles(without_processes(blips))) == ["pause-overhead"]


def test_pauses_are_reported_by_their_share_of_the_time():
    advice = troubles(stopping(lambda t: t % 120 > 80, 600))
    assert list(advice) == ["pause-overhead"] and advice["pause-overhead"].severity == "warning"
    assert advice["pause-overhead"].effect["speedup"].high == pytest.approx(1.5, abs=0.05)
    session = fold(stopping(lambda t: t % 250 > 230, 800))
    assert set(acted_on(session)) == {"gpu-upgrade"} and "8%" in remarks(session)["pause-overhead"].title
    assert session.observations[0].util_pct == pytest.approx(98, abs=1)


def test_a_rank_that_waits_for_its_host_is_the_straggler():
    others = edited(simulate(A100, 4, [RANKS], 90), lambda t: {"util_pct": 100, "power_w": 240}, [0, 1, 2])
    found = finding(fold(edited(others, lambda t: {"util_pct": 60, "power_w": 225}, [3])), "straggler")
    assert (found.gpus, found.advice.paste) == ([3], "py-spy top --subprocesses --pid 4280")


def test_a_light_pipeline_stage_is_no_straggler():
    assert not troubles(edited(simulate(A100, 4, [RANKS], 90), lambda t: {"util_pct": 70, "power_w": 220}, [3]))


def test_an_idle_holder_is_named_with_the_money_burnt():
    advice = troubles(simulate(A100, 1, [HOLDER], 600), Origin(usd_per_hour=3))["idle-holder"]
    assert advice.severity == "warning" and "$0.50 so far, and $72.00 a day" in advice.evidence[0]
    assert "pid 4200" in advice.evidence[1]


@pytest.mark.parametrize(
    "work",
    [HOLDER._replace(command="vllm serve m"), HOLDER._replace(main_cpu_pct=100), HOLDER._replace(end_s=100)],
    ids=["a server", "busy on the CPU", "gone"],
)
def test_not_every_idle_gpu_has_an_idle_holder(work):
    assert not troubles(simulate(A100, 1, [work], 600))


def test_a_job_that_holds_gpus_it_never_uses_is_told_to_hide_them():
    session = fold(edited(simulate(A100, 4, [RANKS], 300), lambda t: dict(RESTS), [1, 2, 3]))
    found = finding(session, "idle-holder")
    assert found.gpus == [1, 2, 3] and found.advice.paste.endswith("CUDA_VISIBLE_DEVICES=0")


RESTING_WORKERS = {"workers": 8, "workers_cpu_pct": 80, "busy_workers": 0, "cpu_pct": 40}


@pytest.mark.parametrize(
    ("cause", "usage"),
    [
        ("cpu-quota", {"quota_cores": 1.5, "cores": 1.5, "throttled_pct": 90}),
        ("cpu-quota", {"cores": 2, "workers_cpu_pct": 160}),
        ("threads", {"cpu_pct": 590, "cores": 6, "workers": 0, "workers_cpu_pct": 0}),
        ("main-thread", {"cpu_pct": 590, "cores": 32, "workers": 0, "workers_cpu_pct": 0}),
        ("storage", {"blocked": 6}),
        ("main-thread", {"cpu_pct": 100}),
        ("unknown", {}),
    ],
)
def test_starvation_that_more_workers_would_not_cure_gets_its_own_cause(cause, usage):
    advice = troubles(edited(simulate(A100, 1, [STARVED], 90), lambda t: RESTING_WORKERS | usage))["input-starved"]
    assert advice.suggest["cause"] == cause and "workers" not in advice.suggest


def test_a_desktop_in_a_log_is_not_starved():
    desktop = Work("", lambda t: 25 * (t % 20 < 4), level(900))
    log = edited(without_processes(simulate(A100, 1, [desktop], 400)), lambda t: {"name": "NVIDIA GeForce RTX 3090"})
    assert not troubles(edited(log, lambda t: {"pci_device_id": None}))


def test_in_a_log_one_rank_that_evaluates_while_the_others_wait_is_no_hang():
    assert not troubles(without_processes(stopping(lambda t: 60 < t < 460, 500, {"util_pct": 85})))


def test_noise_in_power_does_not_end_a_hang():
    noise = random.Random(0)
    noisy = edited(stopping(lambda t: t > 60, 900), lambda t: t > 60 and {"power_w": noise.gauss(100, 6)}, [0, 1, 3])
    assert finding(fold(noisy), "hang").until_s is None


def test_in_a_log_the_ranks_that_wait_for_a_straggler_get_no_sizing_advice():
    lighter = edited(simulate(A100, 4, [RANKS], 200), lambda t: t > 60 and {"util_pct": 100, "power_w": 220}, [0, 1, 2])
    current = fold(without_processes(lighter)).findings.current
    assert [(f.advice.rule, f.gpus) for f in current if f.advice.actionable] == [("straggler", [3])]


def test_starvation_that_begins_later_is_found_at_an_interval_near_its_period():
    work = STARVED._replace(
        util_pct=lambda t: 98 * (t < 200 or t % 3.2 < (2.3 if t % 21 < 3 else 1.4)), worker_cpu_pct=5
    )
    assert list(troubles(simulate(A100, 1, [work], 500, interval_s=3))) == ["input-starved"]


def test_a_hole_in_the_readings_is_no_pause():
    work = RANKS._replace(gpus=(0,), util_pct=lambda t: 98 * (not 98 < t < 102))
    samples = list(simulate(A100, 1, [work], 200))
    assert not fold(samples[:101] + samples[125:]).tracks[0].pauses
