"""The verdict of `gputop bench`, and its comparison with earlier runs. The measurements are made up."""

import pytest

from gputop.advisor.advice import Advice
from gputop.commands.bench.comparison import compare
from gputop.commands.bench.load import summarize_load
from gputop.commands.bench.results import TESTS, BenchResult, Measurement, plan_durations
from gputop.commands.bench.verdict import DeviceFacts, judge
from gputop.samples import Device, Gpu, Health, Reading
from tests.support import catalog


def a_run(noise=0.0, setup=None, **values):
    def measured(test, value):
        rounds = value if isinstance(value, tuple) else tuple(value * (1 + noise * (n % 3 - 1)) for n in range(15))
        return Measurement(test, "ok", 2, rounds, test.removeprefix("matmul-").replace("sustained", "fp16") + ", n")

    names = {name: f"matmul-{name}" if f"matmul-{name}" in TESTS else name.replace("_", "-") for name in values}
    return BenchResult(
        0, 0, "GPU-1", "card", setup or {}, tuple(measured(names[name], each) for name, each in values.items())
    )


def on(card_id, advice=(), **health):
    card = catalog().cards.get(card_id)
    return DeviceFacts(
        Gpu(Device(0, default_power_limit_w=card and card.tdp_w), health=Health(**health)), card, None, advice
    )


@pytest.mark.parametrize(
    ("card", "health", "values", "verdict"),
    [
        ("h100-sxm5-80gb", {}, {"bf16": 660, "fp16": 630, "fp8": 900, "sustained": 610, "memory": 2800}, "healthy"),
        ("h100-sxm5-80gb", {}, {"bf16": 450, "fp16": 440, "memory": 2800}, "slow"),
        ("h100-sxm5-80gb", {}, {"bf16": 720, "memory": 1400}, "slow"),
        ("h100-sxm5-80gb", {}, {"bf16": 720, "sustained": 400}, "slow"),
        ("h100-sxm5-80gb", {}, {"bf16": 720, "fp16": 300}, "healthy"),  # one poor kernel
        ("h100-sxm5-80gb", {}, {"sustained": (790,) * 8 + (520,) * 2}, "slow"),
        ("h100-sxm5-80gb", {}, {"encoder_1": 9, "transfer_in": 3}, "unjudged"),
        ("h100-sxm5-80gb", {"power_limit_w": 300}, {"bf16": 380, "sustained": 350, "memory": 2400}, "healthy"),
        ("h100-sxm5-80gb", {"power_limit_w": 600}, {"bf16": 380}, "slow"),
        ("h100-sxm5-80gb", {"mig_mode": True}, {"bf16": 95, "memory": 370}, "unjudged"),
        ("rtx-4090", {}, {"fp16": 160, "bf16": 160, "fp32": 47, "memory": 900}, "healthy"),  # half of the famous 330
        ("rtx-4090", {}, {"fp16": 95, "bf16": 95}, "slow"),
        ("t4", {}, {"fp16": 22, "fp32": 3.6, "sustained": (24,) * 5 + (19,) * 5, "memory": 235}, "healthy"),
        ("l4", {}, {"fp16": 52, "bf16": 55, "fp32": 11, "sustained": 48, "memory": 230}, "healthy"),
        ("l40s", {}, {"fp16": 180, "bf16": 190, "memory": 640}, "healthy"),
        ("p40", {}, {"fp32": 10, "sustained": 9.5}, "healthy"),
        ("p40", {}, {"fp32": 2}, "slow"),
        ("unheard-of", {}, {"bf16": 1, "memory": 1}, "unjudged"),
    ],
)
def test_only_what_no_healthy_card_does_counts_against_one(card, health, values, verdict):
    judgement = judge(a_run(**values), on(card, **health))
    assert (judgement.verdict, judgement.exit_status) == (verdict, {"healthy": 0, "slow": 1, "unjudged": 3}[verdict])


def test_it_says_what_the_verdict_rests_on():
    run = a_run(bf16=160)
    assert "no published measurement" in judge(run, on("rtx-4090")).remarks[0]
    assert judge(run, on("rtx-4090")).reasons == ["Matmul bf16 reaches 97% of its peak."]
    capped = judge(run, on("a100-sxm4-80gb", power_limit_w=200))
    assert "200 W of 400 W" in capped.reasons[0] and "59% of the best published" in capped.reasons[0]
    assert not capped.remarks


def test_a_shared_card_is_not_blamed_for_its_speed_or_for_another_programs_xid():
    run, xid = a_run(bf16=300), [Advice("gpu-fault", "warning", "GPU 0 is reporting Xid 31")]
    assert judge(run._replace(shared=True), on("h100-sxm5-80gb", xid)).verdict == "unjudged"
    assert judge(run, on("h100-sxm5-80gb", xid)).verdict == "faulty"


def test_a_lowered_limit_is_a_setting_but_a_brake_is_not():
    capped = Advice("power-throttle", "warning", "capped", cause="lowered-limit")
    brake = Advice("power-throttle", "warning", "slowed by a hardware brake")
    verdicts = [judge(a_run(bf16=170), on("a100-sxm4-80gb", [each], power_limit_w=200)) for each in (capped, brake)]
    assert [each.verdict for each in verdicts] == ["healthy", "slow"]


def test_a_card_is_not_called_healthy_while_a_rule_still_watches_its_heat():
    waiting = Advice("thermal-throttle", "info", "GPU 0 is slowed by heat: seeing whether it lasts", waiting=True)
    judgement = judge(a_run(bf16=700), on("h100-sxm5-80gb", [waiting]))
    assert judgement.verdict == "unjudged" and 'too short to settle this: "GPU 0 is slowed' in judgement.reasons[0]


@pytest.mark.parametrize(
    ("earlier", "now", "real"),
    [
        ([a_run(bf16=700)], a_run(bf16=690), False),
        ([a_run(bf16=700)], a_run(bf16=640), True),
        ([a_run(0.03, bf16=700)], a_run(bf16=640), False),
        ([a_run(bf16=value) for value in (650, 740, 700)], a_run(bf16=640), False),  # it has always wandered
        ([a_run(bf16=value, setup={"driver": str(value)}) for value in (650, 740, 700)], a_run(bf16=640), True),
        ([a_run(encoder_1=2)], a_run(encoder_1=2.2), False),
    ],
)
def test_a_difference_is_real_only_beyond_the_noise(earlier, now, real):
    (change,) = compare(now, earlier).tests.values()
    assert change.is_real is real and change.gain < 0


def test_a_run_is_compared_with_the_last_that_is_like_it():
    full = a_run(bf16=700, memory=2900, sustained=650, setup={"driver": "570", "torch": "2.13"})
    others = [a_run(memory=1), full._replace(shared=True), full._replace(device_id="GPU-2")]
    now = full._replace(setup={"driver": "580", "torch": "2.13", "link": "gen 5 x16"})
    comparison = compare(now, [full._replace(time_s=-1), full, *others])
    assert comparison.baseline is full and comparison.setup == {"driver": ("570", "580")}
    product, memory, load = full.measurements
    unlike = now._replace(measurements=(product._replace(size="smaller"), memory, load._replace(seconds=60)))
    assert list(compare(unlike, [full]).tests) == ["memory"]
    assert compare(now._replace(shared=True), [full]) is None


@pytest.mark.parametrize(("duration_s", "sustained_s"), [(60, 36), (600, 550)])
def test_the_sustained_load_gets_most_of_the_time(duration_s, sustained_s):
    plan = plan_durations(list(TESTS), duration_s)
    assert (sum(plan.values()), plan["sustained"]) == pytest.approx((duration_s, sustained_s))


@pytest.mark.parametrize(("outcome", "verdict", "status"), [("failed", "unjudged", 3), ("skipped", "healthy", 0)])
def test_a_card_is_not_healthy_if_a_test_that_it_supports_did_not_run(outcome, verdict, status):
    run = a_run(memory=2900)
    run = run._replace(measurements=(*run.measurements, Measurement("matmul-bf16", outcome, detail="why")))
    judgement = judge(run, on("h100-sxm5-80gb"))
    assert (judgement.verdict, judgement.exit_status) == (verdict, status)
    assert judge(run._replace(device_id="cpu-here"), DeviceFacts()).exit_status == status


@pytest.mark.parametrize(("device", "verdict"), [({}, "unjudged"), ({"unified_memory": True}, "healthy")])
def test_a_slow_link_is_not_passed_in_a_run_too_short_for_the_rule_unless_it_is_a_dummy(device, verdict):
    gpu = Gpu(Device(0, max_pcie_gen=5, max_pcie_width=16, **device), Reading(100), Health(pcie_gen=1, pcie_width=1))
    facts = DeviceFacts(gpu, catalog().cards["h100-sxm5-80gb"], summarize_load([gpu]))
    assert judge(a_run(bf16=700), facts).verdict == verdict
