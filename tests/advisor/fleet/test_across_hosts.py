"""The rules and the waste of simulated fleets."""

from random import Random

import pytest

from benchmarks.fleet import rules
from gputop.advisor.accounting import accounts
from gputop.advisor.accounting.goodput import HostLedger
from gputop.advisor.accounting.standings import fleet_waste
from gputop.advisor.fleet.fleet import Fleet, fleet_marks
from gputop.advisor.session.skim import Skim
from gputop.collectors.jobs.grouping import group_of
from gputop.config import Config
from gputop.recording.anonymize import Anonymizer
from gputop.samples import Origin
from scripts.simulate import H100, Work, level, simulate
from scripts.simulate_fleet import NOTEBOOK, STARVED, TRAINING, on_host, paced_by, silenced, together
from tests.support import catalog, fold

PAIR = TRAINING._replace(gpus=(0, 1))


def fleet_of(*hosts, price=None, skim=None, **config):
    fleet = Fleet(Origin(fleet=True, usd_per_hour=price), Config(**config), catalog())
    fleet.skim = skim
    for sample in together(hosts):
        fleet.add(sample)
    return fleet


def host(name, *works, gpus=2, seconds=120, interval_s=4, group=None):
    return on_host(name, simulate(H100, gpus, works, seconds, interval_s), group)


def found(fleet, rule):
    every = (finding for member in fleet.sessions.values() for finding in member.findings.all)
    return [(f.host, f.gpus, f.advice.severity) for f in every if f.advice.rule == rule]


def with_processes(samples, **fields):
    return (s._replace(processes=tuple(p._replace(**fields) for p in s.processes)) for s in samples)


@pytest.mark.parametrize(("kind", "seed"), [("heat, whole host", 0), ("host, one GPU", 2), ("hang", 1)])
def test_a_fault_is_found_where_it_is_and_the_hosts_that_wait_get_no_advice(kind, seed):
    delay_s, wrong = rules.score(kind, seed)
    assert (delay_s is not None, wrong) == (True, [])


def test_a_save_on_one_host_is_no_hang_on_the_others_though_it_would_be_to_each_alone():
    samples = list(rules.generate("long save", 2)[0])
    alone = fold(sample for sample in samples if sample.host.name == "node1")
    assert [f.onsets[0].severity for f in alone.findings.all if f.advice.rule == "hang"] == ["critical"]
    assert {severity for _, _, severity in found(fleet_of(samples), "hang")} <= {"info"}


@pytest.mark.parametrize(
    ("on_a", "on_b", "severities"),
    [
        ({"slurm_job": "7"}, {"slurm_job": "7"}, ["warning"]),
        ({"command": "t.py --nnodes 2 --node_rank 0"}, {"command": "t.py --nnodes 2 --node_rank 1"}, ["warning"]),
        ({}, {}, ["info"]),
        ({"group": "x"}, {"group": "y"}, []),
        ({"slurm_job": "7", "command": "python t.py --lr 1"}, {"slurm_job": "7", "command": "python t.py --lr 2"}, []),
    ],
)
def test_a_slow_host_is_blamed_only_as_surely_as_it_is_known_to_share_a_job(on_a, on_b, severities):
    slow = with_processes(paced_by(host("a", PAIR, seconds=80), [0, 1], 20), **on_a)
    fleet = fleet_of(slow, with_processes(paced_by(host("b", PAIR, seconds=80), [], 20), **on_b))
    assert found(fleet, "straggler") == [("a", [0, 1], severity) for severity in severities]


def test_silence_gives_no_finding_and_counts_for_no_waste_or_energy():
    def idle(is_silent):
        return fleet_of(silenced(host("a", NOTEBOOK, gpus=1, seconds=280), is_silent, "Gone."))

    whole, broken = idle(lambda t: False), idle(lambda t: 100 < t < 158)
    assert found(whole, "idle-holder") == [("a", [0], "warning")]
    assert [f for f in broken.first.findings.all if f.advice.actionable] == []
    assert fleet_waste(broken).whole.so_far.wasted_s == pytest.approx(280 - 62, abs=3)
    assert broken.first.tracks[0].energy_j == pytest.approx(H100.idle_w * (280 - 62), rel=0.03)


def test_waste_is_what_goodput_leaves_and_an_even_low_load_is_not_all_waste():
    light = TRAINING._replace(gpus=(2,), util_pct=level(45), launcher=None, user="light")
    works = STARVED, NOTEBOOK._replace(gpus=(1,)), light
    fleet = fleet_of(host("a", *works, gpus=4, seconds=600), price=3.6, mute=("batch-size", "gpu-downgrade"))
    ranked, member = fleet_waste(fleet), fleet.first
    wasted_usd = {user: standing.so_far.wasted_usd for user, standing in ranked.users.items()}
    assert wasted_usd == pytest.approx({"intern": 0.6, "vision": 0.6 * (1 - 0.96 * 0.38), "light": 0}, abs=0.02)
    assert [job.finding and job.finding.advice.rule for job in ranked.jobs.values()] == [
        "idle-holder",
        "input-starved",
        None,
    ]
    assert (ranked.unused.so_far.wasted_usd, ranked.unused.now.wasted_usd) == pytest.approx((0.6, 3.6), abs=0.01)
    assert ranked.whole.so_far.wasted_pct == pytest.approx(
        100 - HostLedger().totals(member, member.tracks).goodput_pct, abs=1
    )


def bursts(t):
    return 90 * (Random(t // 9).random() < 0.4)


@pytest.mark.parametrize(
    ("command", "memory_mib", "is_server"),
    [("vllm serve m", 9000, True), ("python app.py --port 80", 9000, True), (None, 75_000, True), (None, 9000, False)],
)
def test_a_server_between_requests_is_on_standby_and_ranks_below_a_job_that_can_be_mended(
    command, memory_mib, is_server
):
    server = Work("x", bursts, level(memory_mib), (0, 1), workers=0, user="web")
    hosts = with_processes(host("a", server, seconds=400), command=command), host("b", STARVED, gpus=1, seconds=400)
    ranked = fleet_waste(fleet_of(*hosts))
    spend = ranked.users["web"].so_far
    assert list(ranked.users) == (["vision", "web"] if is_server else ["web", "vision"])
    assert (spend.wasted_pct < 5 and 45 < spend.standby_pct < 70) if is_server else not spend.standby_s


@pytest.mark.parametrize(("seconds", "wasted_pct"), [(1500, 0), (3000, 100)])
def test_a_server_without_a_request_for_half_an_hour_is_idle_like_any_job(seconds, wasted_pct):
    server = NOTEBOOK._replace(command="vllm serve m")
    (job,) = fleet_waste(fleet_of(host("a", server, gpus=1, seconds=seconds, interval_s=30))).jobs.values()
    assert (job.so_far.wasted_pct, job.now.wasted_pct) == pytest.approx((wasted_pct,) * 2, abs=3)


def test_a_straggler_wastes_the_time_of_every_host_of_its_job_and_owned_cards_cost_no_money():
    hosts = (paced_by(host(name, PAIR, group="g"), hot, 20) for name, hot in (("a", [1]), ("b", [])))
    ranked = fleet_waste(fleet_of(*hosts, billing="owned"))
    (job,) = ranked.jobs.values()
    assert (job.gpus, job.finding.advice.rule, ranked.is_priced) == (4, "straggler", False)
    assert 25 < ranked.hosts["b"].now.wasted_pct < 40  # it runs at 1,200 of 1,980 MHz


def test_days_of_jobs_are_ranked_in_bounded_memory_and_their_users_lose_nothing(monkeypatch):
    for module in ("accounting.accounts", "fleet.fleet"):
        monkeypatch.setattr(f"gputop.advisor.{module}.JOBS_KEPT", 10)
    monkeypatch.setattr(accounts, "DROPPED_AT_ONCE", 2)
    busy, hour_s = TRAINING._replace(gpus=(0,), launcher=None), 3600
    works = [
        (NOTEBOOK if n in (3, 20) else busy)._replace(start_s=3 * n * hour_s, end_s=3 * (n + 1) * hour_s)
        for n in range(30)
    ]
    ranked = fleet_waste(
        fleet_of(host("a", *works, gpus=1, seconds=89 * hour_s, interval_s=300), price=2, skim=Skim(15))
    )
    assert len(ranked.jobs) < 15
    worst = [(job.account.user, job.finding.advice.rule) for job in list(ranked.jobs.values())[:2]]
    assert worst == [("intern", "idle-holder")] * 2
    assert ranked.users["intern"].so_far.wasted_usd == pytest.approx(12, rel=0.05)
    assert ranked.users["llm"].so_far.gpu_s == pytest.approx(83 * hour_s, rel=0.01)
    assert ranked.users["llm"].so_far.wasted_pct < 2


def test_a_lost_gpu_of_a_host_that_answers_is_waste():
    def lost(sample):
        return sample._replace(gpus=(sample.gpus[0], sample.gpus[1]._replace(reading=None, status="lost")))

    samples = list(host("a", PAIR))
    spend = fleet_waste(fleet_of([*samples[:15], *map(lost, samples[15:])])).whole.so_far
    assert (spend.lost, spend.gpu_s) == pytest.approx((60, 240), abs=5)


def test_anonymized_slurm_jobs_stay_apart():
    hidden, jobs = Anonymizer(fleet=True), (("a", "1"), ("b", "1"), ("c", "2"))
    hosts = (map(hidden.anonymous, with_processes(host(name, PAIR, seconds=4), slurm_job=job)) for name, job in jobs)
    assert sorted(job.gpus for job in fleet_waste(fleet_of(*hosts)).jobs.values()) == [2, 4]


def test_a_group_is_a_rendezvous_or_a_step_that_reaches_beyond_the_host():
    def group(**environment):
        return group_of(type("Process", (), {"environment": environment}))

    world = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
    step = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}
    assert group(**world, RANK="0") == group(**world, RANK="9")
    assert len({None, group(**world), group(**world | {"MASTER_PORT": "1"}), group(**step)}) == 4
    local = group(**world | {"MASTER_ADDR": "127.0.0.1"}), group(**world | step | {"WORLD_SIZE": "8"}), group()
    assert local == (None, None, None)


def test_a_mark_of_a_fleet_names_its_host_once_even_if_the_name_occurs_in_other_words():
    hosts = (paced_by(host(name, PAIR, group="g"), hot, 20) for name, hot in (("o", [1]), ("b", [])))
    texts = {mark.rule: mark.text for mark in fleet_marks(fleet_of(*hosts))}
    assert texts["straggler"].startswith("GPU 1 of o holds")
    assert texts["thermal-throttle"].startswith("o: ")
