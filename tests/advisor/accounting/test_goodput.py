"""The expected shares are worked out from the simulated jobs' scripts."""

import pytest

from gputop.advisor.accounting.goodput import HostLedger
from gputop.advisor.session.session import Session
from gputop.config import Config
from gputop.render.text_report import host as host_text
from gputop.samples import Origin
from scripts.simulate import A100, START_S, T4, Work, device_of, level, simulate, square
from tests.support import catalog, edited, fold, without_processes

TRAINING = Work("python train.py", level(95), level(30000))


def totals_of(samples, origin=None):
    session, ledger = Session(origin or Origin(), Config(), catalog()), HostLedger()
    for sample in samples:
        session.add(sample)
        ledger.add(session)
    return ledger.totals(session, session.tracks)


def near(pct):
    return pytest.approx(pct, abs=2.5)


def summary_of(session):
    return "\n".join("".join(part for part, _ in line) for line in host_text.summary(session, [], 80))


def test_idle_time_is_paid_for_and_not_productive():
    totals = totals_of(simulate(A100, 2, [TRAINING._replace(end_s=300)], 600, 2), Origin(usd_per_hour=3.6))
    assert (totals.goodput_pct, totals.pct("idle")) == (near(25), near(75))
    assert totals.usd == pytest.approx(1.2, abs=0.001)
    assert totals.uses["idle"].usd == pytest.approx(0.9, abs=0.03)
    assert not totals.estimated


# The driver is sampled five times a second, so 1.5 s of every 4 s is 8 samples in 20.
@pytest.mark.parametrize(
    ("load", "goodput_pct"),
    [(square(100, 4, 0.375), 40), (square(100, 20, 0.05), 5), (level(5), 5), (level(45), 100)],
    ids=["starved", "nearly always starved", "a trickle", "even and light"],
)
def test_a_stable_phase_is_productive_only_while_it_is_fed(load, goodput_pct):
    totals = totals_of(simulate(A100, 1, [TRAINING._replace(util_pct=load, noise_pct=0)], 300))
    assert totals.goodput_pct == near(goodput_pct)


def test_a_hung_job_at_full_utilization_is_not_productive():
    hung = {"util_pct": 100, "power_w": 85, "memory_bus_pct": 0}
    totals = totals_of(edited(simulate(A100, 1, [TRAINING], 800, 2), lambda t: t > 200 and hung))
    assert (totals.goodput_pct, totals.pct("stalled")) == (near(25), near(75))


def test_a_job_that_leaks_is_still_productive():
    totals = totals_of(simulate(A100, 1, [TRAINING._replace(memory_mib=lambda t: 9000 + 40 * t)], 600, 2))
    assert totals.goodput_pct == near(100)


def test_pauses_are_counted_long_after_the_history_has_dropped_them():
    saving = TRAINING._replace(util_pct=square(95, 100, 0.8))
    totals = totals_of(without_processes(simulate(A100, 1, [saving], 1210, 0.25)))
    assert (totals.goodput_pct, totals.pct("paused")) == (near(80), near(20))
    assert totals.gpu_s == pytest.approx(1210, abs=0.1)


def test_a_hole_in_the_recording_is_neither_paid_nor_idle():
    samples = simulate(A100, 1, [TRAINING], 1000, 2)
    totals = totals_of(sample for sample in samples if not 201 < sample.time_s - START_S < 799)
    assert (totals.gpu_s, totals.goodput_pct) == (pytest.approx(400, abs=0.1), near(100))


def test_a_lost_gpu_is_still_paid_for():
    def lose(sample):
        lost = sample.gpus[1]._replace(reading=None, status="lost")
        return sample._replace(gpus=(sample.gpus[0], lost)) if sample.time_s - START_S > 101 else sample

    totals = totals_of(map(lose, simulate(A100, 2, [TRAINING._replace(gpus=(0, 1))], 200, 2)))
    assert (totals.gpu_s, totals.pct("lost")) == (pytest.approx(400, abs=0.1), near(25))


def test_without_utilization_goodput_is_unknown_and_not_zero():
    samples = edited(simulate(A100, 1, [TRAINING], 100, 2), lambda _: {"util_pct": None})
    totals = totals_of(without_processes(samples))
    assert (totals.goodput_pct, totals.pct("unknown")) == (None, 100)


def test_each_gpu_costs_its_own_price_and_one_without_makes_the_sum_partial():
    devices = device_of(A100, 0), device_of(T4, 1), device_of(T4, 2)._replace(name="Prototype")
    samples = (
        sample._replace(gpus=tuple(gpu._replace(device=device) for gpu, device in zip(sample.gpus, devices)))
        for sample in simulate(A100, 3, [TRAINING], 360, 4)
    )
    totals = totals_of(samples)
    a100, t4 = (catalog().price(catalog().match(device)).usd_per_hour for device in devices[:2])
    assert totals.uses["productive"].usd == pytest.approx(a100 / 10, rel=0.03)
    assert totals.uses["idle"].usd == pytest.approx(t4 / 10, rel=0.03)
    assert (totals.estimated, totals.partial) == ({"cost"}, {"cost"})


@pytest.mark.parametrize(("assumed", "cost"), [(False, " $0.20"), (True, "~$0.20")])
def test_the_terminal_summary_has_goodput_and_marks_a_cost_over_an_assumed_clock(assumed, cost):
    samples = simulate(A100, 2, [TRAINING], 200, 2)
    lines = summary_of(fold(samples, Origin(clock_assumed=assumed, usd_per_hour=3.6))).splitlines()
    assert lines[2].endswith(cost)
    (goodput,) = (line for line in lines if line.startswith("Busy"))
    assert "50% of" in goodput and goodput.endswith("idle 50%") and len(goodput) <= 80
