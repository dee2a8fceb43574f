"""What a log can and cannot show: its readings may be far apart, and it does not say which GPUs run which job."""

import random

import pytest

from gputop.advisor.accounting.goodput import HostLedger
from gputop.advisor.session.session import Session
from gputop.advisor.session.skim import Skim
from gputop.config import Config
from gputop.samples import Gpu, Health, Host, Origin, Reading, Sample
from scripts.simulate import A100, START_S, device_of
from tests.support import GIB, acted_on, catalog, finding, fold, remarks

LOG = Origin(log_format="nvidia-smi-csv")
BUSY, IDLE, SPINS = (97, 330), (0, 70), (100, 95)  # utilization in percent, and power in watts
HEALTH = Health(power_limit_w=400)


def log(seconds, interval_s, *loads, held_gib=30, health=HEALTH, **fields):
    """Yield a log with a GPU for each load, which gives the utilization and the power at a second.

    `fields` are further fields of the readings, also as functions of the second.
    """
    devices = [device_of(A100, index) for index in range(len(loads))]
    for tick in range(int(seconds / interval_s) + 1):
        second = tick * interval_s
        others = {"memory_used_bytes": held_gib * GIB} | {name: value(second) for name, value in fields.items()}
        levels = (load(second) for load in loads)
        readings = (Reading(util_pct=util_pct, power_w=power_w, **others) for util_pct, power_w in levels)
        yield Sample(START_S + second, Host("node"), tuple(Gpu(*gpu, health) for gpu in zip(devices, readings)))


def advice_on(samples):
    return acted_on(fold(samples, LOG))


@pytest.mark.parametrize("seed", range(4))
def test_scatter_in_sparse_readings_is_no_pause(seed):
    draw = random.Random(seed)
    session = fold(log(4500, 45, lambda _: draw.choices([BUSY, (35, 170)], [7, 3])[0]), LOG)
    assert len(session.tracks[0].pauses) <= 1  # one log in twenty has six low readings in a row
    assert "pause-overhead" not in acted_on(session)


def test_pauses_that_span_many_sparse_readings_are_found():
    advice = advice_on(log(3000, 20, lambda second: IDLE if second % 600 >= 420 else BUSY))
    assert advice["pause-overhead"].title.startswith("30% of the time is spent paused")


@pytest.mark.parametrize("busy_share", [0, 0.05, 0.25])
def test_a_gpu_whose_power_moves_between_sparse_zeros_waits_and_is_neither_idle_nor_paused(busy_share):
    draw = random.Random(1)
    advice = advice_on(log(2000, 20, lambda _: BUSY if draw.random() < busy_share else (0, draw.uniform(85, 130))))
    assert list(advice) == ["input-starved"] and advice["input-starved"].suggest["cause"] == "unknown"


def test_two_zeros_half_an_hour_apart_are_no_idle_spell():
    assert "idle-holder" not in advice_on(log(36_000, 1800, lambda second: IDLE if second > 33_000 else BUSY))


def test_every_idle_spell_counts():
    def load(second):
        return IDLE if 200 <= second < 1700 or second >= 2600 else BUSY

    advice = finding(fold(log(3200, 10, load), LOG), "idle-holder").advice
    assert advice.title == "Idle for 35 min in all, with 30.0 GiB held"
    assert advice.evidence[0].startswith("2 spells: 25 min (") and "10 min (" in advice.evidence[0]
    assert "stuck" not in advice.action


def test_a_log_of_a_server_that_gets_a_request_after_an_hour_has_no_warning():
    advice = advice_on(log(3800, 20, lambda second: BUSY if 3600 <= second < 3660 else IDLE))
    assert {rule: each.severity for rule, each in advice.items()} == {"idle-holder": "suggestion"}


def test_a_few_bursts_of_requests_are_no_starvation():
    bursts_s = (5, 6, 14, 15, 16, 27, 28, 33, 34, 35, 44, 45)
    assert not advice_on(log(50, 0.25, lambda second: BUSY if int(second) in bursts_s else IDLE))


def test_skimming_does_not_shorten_an_idle_spell():
    session = Session(LOG, Config(), catalog())
    session.skim = Skim(120)
    samples = list(log(40_000, 60, lambda second: IDLE if 6000 <= second <= 6000 + 5.5 * 3600 else BUSY))
    for first in range(0, len(samples), 30):
        session.add_all(samples[first : first + 30])
    session.stop_skimming()
    assert finding(session, "idle-holder").advice.title.startswith("Idle for 5.5 h")


@pytest.mark.parametrize(("until_s", "severity"), [(900, "info"), (2700, "warning"), (9000, "critical")])
def test_a_hang_that_ends_was_a_stall(until_s, severity):
    def load(second):
        return SPINS if 300 <= second < until_s else BUSY

    hangs = [each.advice for each in fold(log(3000, 30, load, load), LOG).findings.all if each.advice.rule == "hang"]
    assert {advice.severity for advice in hangs} == {severity}
    assert all(("has hung" if severity == "critical" else "stalled for") in advice.title for advice in hangs)


def test_short_saves_on_rank_0_are_pauses_and_no_straggler():
    def rank(in_save):
        return lambda second: in_save if second % 18 >= 13 else BUSY

    advice = advice_on(log(150, 0.5, rank((6, 90)), rank(SPINS)))
    assert "pause-overhead" in advice and advice.keys().isdisjoint({"straggler", "input-starved"})


@pytest.mark.parametrize(("hot_w", "is_reported"), [((398, 355, 401), False), ((300, 290, 305), True)])
def test_a_hot_gpu_that_reaches_its_power_limit_is_not_slowed_by_heat(hot_w, is_reported):
    samples = log(
        900,
        15,
        lambda second: (99, 330 if second < 300 else hot_w[second // 15 % 3]),
        temperature_c=lambda second: 70 if second < 300 else 84,
        sm_clock_mhz=lambda second: 1410 if second < 300 else 1100,
    )
    assert ("thermal-throttle" in advice_on(samples)) == is_reported


def test_gpus_are_priced_together_only_if_their_loads_move_in_step():
    def dips_every(period_s):
        return lambda second: (80, 280) if second % period_s == 0 else BUSY

    session = fold(log(900, 10, dips_every(70), dips_every(70), dips_every(110), lambda _: IDLE), LOG)
    upgrades = (each for each in session.findings.current if each.advice.rule == "gpu-upgrade")
    assert {each.gpus[0]: each.advice.ranking.demand.gpus for each in upgrades} == {0: 2, 1: 2, 2: 1}


@pytest.mark.parametrize(("seconds", "rules"), [(100, []), (400, ["barely-used"])])
def test_a_gpu_at_a_few_percent_for_minutes_gets_advice(seconds, rules):
    assert list(advice_on(log(seconds, 2, lambda _: (7, 95)))) == rules


def test_a_gpu_that_decodes_video_is_not_idle():
    session = fold(log(400, 2, lambda _: IDLE, health=Health(encoder_pct=0, decoder_pct=65)), LOG)
    assert not acted_on(session) and "decoder 65%" in remarks(session)["idle-holder"].title
    assert session.tracks[0].phase.name == "steady"
    assert HostLedger().totals(session, session.tracks).goodput_pct == 100


def test_memory_that_no_listed_process_holds_comes_with_a_way_to_find_its_holder():
    session = fold(log(300, 2, lambda _: IDLE, lambda _: IDLE))
    pastes = {each.gpus[0]: each.advice.paste for each in session.findings.of_rule("idle-holder")}
    assert pastes == {0: "sudo fuser -v /dev/nvidia0", 1: "sudo fuser -v /dev/nvidia1"}
