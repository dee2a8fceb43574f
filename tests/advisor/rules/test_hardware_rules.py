import pytest

from gputop.samples import Event
from scripts.simulate import A100, H100, RTX4090, T4, Work, level, simulate
from tests.support import acted_on, edited, finding, fold, remarks, without_processes

BUSY = Work("python train.py --bf16", level(98), level(20_000))
RANKS = BUSY._replace(gpus=range(4), launcher="torchrun train.py")


def after(onset_s, work=BUSY, gpus=None, model=A100, seconds=90, **fields):
    return edited(
        simulate(model, len(work.gpus), [work], seconds), lambda t: dict(fields) if t >= onset_s else {}, gpus
    )


def faults(samples, **config):
    return {
        rule: a for rule, a in acted_on(fold(samples, **config)).items() if rule not in ("gpu-upgrade", "power-cap")
    }


@pytest.mark.parametrize(
    ("code", "severity"), [(79, "critical"), (31, "warning"), (63, "suggestion"), (999, "warning")]
)
def test_an_xid_is_reported_at_once_by_its_meaning_and_stays_on_record(code, severity):
    samples = list(simulate(A100, 2, [BUSY], 700))
    samples[41] = samples[41]._replace(events=(Event("xid", 1, code),))
    session = fold(samples)
    found = finding(session, "gpu-fault")
    assert (found.advice.severity, found.gpus, round(found.from_s - session.began_s)) == (severity, [1], 41)
    assert found.until_s is not None


def test_new_uncorrected_errors_are_critical_old_ones_a_warning_and_corrected_ones_nothing():
    assert faults(after(30, ecc_uncorrected=1))["gpu-fault"].severity == "critical"
    assert faults(after(0, ecc_uncorrected=1))["gpu-fault"].severity == "warning"
    assert not faults(after(30, ecc_corrected=50))


def test_heat_is_reported_within_30_s_with_the_speed_lost_and_ends_the_sizing_advice():
    session = fold(after(40, throttle_mask=0x20, sm_clock_mhz=705, temperature_c=88))
    found = finding(session, "thermal-throttle")
    assert found.advice.severity == "warning" and 40 < found.from_s - session.began_s <= 70
    assert found.advice.effect["speedup"].high == pytest.approx(2, rel=0.02)
    assert [f.advice.rule for f in session.findings.current if f.advice.actionable] == ["thermal-throttle"]


def test_a_log_without_reasons_needs_both_heat_and_a_fallen_clock():
    def log(**fields):
        return without_processes(edited(after(40, **fields), lambda t: {"throttle_mask": None}))

    assert "thermal-throttle" in faults(log(sm_clock_mhz=900, temperature_c=88))
    assert not faults(log(sm_clock_mhz=900)) and not faults(log(temperature_c=88))


def test_blips_and_the_default_power_limit_are_no_throttling():
    assert not faults(edited(after(0), lambda t: {"throttle_mask": 0x28, "sm_clock_mhz": 900} if 40 < t < 45 else {}))
    assert not faults(after(20, throttle_mask=0x4, sm_clock_mhz=1200, power_w=399))


def test_a_lowered_limit_counts_only_where_it_binds_and_a_brake_always():
    capped = faults(after(20, power_limit_w=200, throttle_mask=0x4, sm_clock_mhz=900))["power-throttle"]
    assert capped.paste == "sudo nvidia-smi -i 0 -pl 400"
    assert not faults(after(20, power_limit_w=200))
    assert list(faults(after(20, throttle_mask=0x88, sm_clock_mhz=400))) == ["power-throttle"]
    assert list(faults(after(20, throttle_mask=0x48, sm_clock_mhz=400))) == ["thermal-throttle"]


def test_a_link_is_judged_under_load_only():
    assert faults(after(0, pcie_gen=1))["link-degraded"].severity == "warning"
    assert "link-degraded" not in faults(after(0, BUSY._replace(util_pct=level(0)), pcie_gen=1))


def test_half_the_lanes_matter_only_if_they_are_busy_or_the_other_cards_have_more():
    narrow = {"pcie_width": 8, "max_pcie_width": 16}
    assert "enough" in remarks(fold(after(0, **narrow)))["link-degraded"].title
    assert "link-degraded" in faults(after(0, pcie_rx_mibs=11_000, **narrow))
    assert finding(fold(after(0, RANKS, [2], **narrow)), "link-degraded").gpus == [2]


def test_missing_nvlinks_and_climbing_replays_are_a_degraded_link():
    assert "4 NVLinks" in faults(after(0, model=H100, nvlinks=14))["link-degraded"].title
    assert not faults(after(0, model=H100, nvlinks=0)) and not faults(after(0, pcie_replays=5000))
    assert "link-degraded" in faults(edited(after(0), lambda t: {"pcie_replays": int(20 * t)}))


def test_a_hot_rank_is_the_straggler_too():
    waiting = after(30, RANKS, [0, 1, 3], power_w=260)
    session = fold(edited(waiting, lambda t: {"throttle_mask": 0x20, "sm_clock_mhz": 900} if t >= 30 else {}, [2]))
    slow = finding(session, "straggler")
    assert slow.gpus == finding(session, "thermal-throttle").gpus == [2] and "too hot" in slow.advice.title


def test_a_hot_card_in_a_log_is_no_straggler_unless_the_others_slow_down():
    assert list(faults(without_processes(after(30, RANKS, [2], throttle_mask=0x20, sm_clock_mhz=900)))) == [
        "thermal-throttle"
    ]


def test_only_an_owner_is_told_of_a_power_cap_and_is_not_then_told_to_lift_it():
    advice = acted_on(fold(after(0, model=RTX4090, power_w=440)))["power-cap"]
    limit_w = advice.suggest["power_limit_w"]
    assert limit_w < 440 and advice.effect["energy_factor"].value < advice.effect["speedup"].value < 1
    assert "power-cap" not in acted_on(fold(after(0, model=RTX4090, power_w=440), billing="rented"))
    capped = after(0, model=RTX4090, power_w=limit_w, power_limit_w=limit_w, throttle_mask=0x4, sm_clock_mhz=2300)
    assert not acted_on(fold(capped))


def test_a_fault_that_eased_before_it_ended_is_remembered_at_its_worst():
    def heat(t):
        return {"throttle_mask": 0x20, "sm_clock_mhz": 700 if t < 80 else 1310} if 30 < t < 200 else {}

    found = finding(fold(edited(after(0, seconds=400), heat)), "thermal-throttle")
    assert found.until_s is not None and found.advice.severity == "warning"


def test_a_log_shows_heat_that_was_there_from_its_start_but_does_not_blame_it_for_the_power_limit():
    assert "thermal-throttle" in faults(after(0, throttle_mask=None, temperature_c=91, sm_clock_mhz=600))
    at_limit = after(40, sm_clock_mhz=1150, temperature_c=82, power_w=399)
    assert not faults(edited(at_limit, lambda t: {"throttle_mask": None}))


def test_a_clock_that_collapses_for_no_given_reason_is_reported():
    assert "stuck" in faults(after(30, sm_clock_mhz=210, power_w=100))["power-throttle"].title


def test_another_card_at_the_same_index_inherits_nothing():
    big = simulate(H100, 1, [Work("python a.py", level(98), level(70_000))], 30)
    small = simulate(T4, 1, [Work("python b.py", level(98), level(9000))], 30)
    session = fold([*big, *(sample._replace(time_s=sample.time_s + 31) for sample in small)])
    (track,) = session.tracks
    assert (track.label, track.samples, track.memory_used_bytes_max) == ("T4", 31, 9000 * 2**20)
    assert session.replaced_at_s == {0: session.began_s + 31} and track.tenants


# By the immediate action in NVIDIA's catalog. 43, 63 and 92, which it ignores, have a grade of gputop's own.
CATALOG_CLASSES = {
    "critical": [46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 149, 150, 151, 154, 155, 156, 158],
    "warning": [8, 11, 13, 25, 31, 32, 39, 40, 41, 60, *range(68, 73), 75, 76, 77, 80, *range(82, 87), 88, 89, 94],
    "info": [14, 37, 38, 44, 66, 67, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161],
}
CATALOG_CLASSES["warning"] += [*range(96, 106), *range(126, 136), 139]


def fault_after_xids(*codes, work=BUSY):
    """Return the finding after each GPU has reported its code."""
    (sample,) = list(simulate(A100, len(codes), [work], 1))[:1]
    events = tuple(Event("xid", gpu, code) for gpu, code in enumerate(codes))
    (found,) = (f for f in fold([sample._replace(events=events)]).findings.all if f.advice.rule == "gpu-fault")
    return found


@pytest.mark.parametrize(("severity", "codes"), CATALOG_CLASSES.items())
def test_each_xid_of_the_catalog_has_its_class_and_a_meaning(severity, codes):
    found = {code: fault_after_xids(code).advice for code in codes}
    assert [code for code, advice in found.items() if advice.severity != severity] == []
    assert [code for code, advice in found.items() if "does not describe" in advice.evidence[0]] == []


def test_a_harmless_xid_does_not_put_its_gpu_in_the_finding_about_another():
    found = fault_after_xids(121, 109, 121, 149, work=RANKS)
    assert (found.advice.severity, found.gpus) == ("critical", [1, 3])


@pytest.mark.parametrize(
    ("action", "title"),
    [("reset", "a reset"), ("reboot", "a reboot"), ("drain-and-reset", "a reset"), ("other", "recovery")],
)
def test_any_recovery_action_is_critical_and_ends_the_advice_on_sizing(action, title):
    found = acted_on(fold(after(0, recovery_action=action)))
    assert [(advice.severity, advice.title) for advice in found.values()] == [("critical", f"GPU 0 needs {title}")]


@pytest.mark.parametrize("device", [{"c2c": True}, {"unified_memory": True}, {"name": "NVIDIA GB10"}])
def test_the_dummy_pcie_link_of_a_gpu_that_is_joined_to_the_cpu_is_not_judged(device):
    session = fold(after(0, pcie_gen=1, pcie_width=1, **device))
    assert "link-degraded" not in [found.advice.rule for found in session.findings.all]


def test_a_slow_link_that_carries_nothing_is_a_remark_and_holds_back_no_advice():
    def advice(**fields):
        return fold(after(0, model=RTX4090, power_w=440, **{"pcie_rx_mibs": 1, "pcie_tx_mibs": 1} | fields))

    idle = advice(pcie_gen=1)
    assert "enough for this job" in remarks(idle)["link-degraded"].title
    assert "power-cap" in acted_on(idle) and acted_on(idle).keys() == acted_on(advice()).keys()
    for traffic in {"pcie_tx_mibs": 2000}, {"pcie_rx_mibs": None, "pcie_tx_mibs": None}:
        assert acted_on(advice(pcie_gen=1, **traffic))["link-degraded"].severity == "warning"


def test_a_storm_of_harmless_xids_does_not_end_a_critical_one():
    samples = simulate(H100, 1, [Work("python a.py", level(97), level(9000))], 90)
    session = fold(s._replace(events=(Event("xid", 0, 45 if at else 79),)) for at, s in enumerate(samples))
    assert "Xid 79" in session.findings.current[0].advice.title
