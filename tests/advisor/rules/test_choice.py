import pytest

from gputop.advisor.findings import choices
from gputop.advisor.gpu_choice.ranking import rank
from gputop.catalog import Catalog
from gputop.config import load_config
from gputop.errors import GputopError
from gputop.render.json_report.host import report
from gputop.render.text_report.host import summary
from gputop.samples import Origin
from scripts.simulate import A100, H100, RTX4090, T4, Work, level, simulate
from tests.support import acted_on, catalog, fold, without_processes

SMALL = Work("python x.py --bf16", level(42), level(4000), power=0.2, sm_active=0.4, tensor=0.1, bus=0.1)
SATURATED = Work("python x.py --bf16", level(98), level(12_000))
FOUR_RANKS = SMALL._replace(gpus=range(4), launcher="torchrun x.py")


def watch(model, work, seconds=45, origin=None, **config):
    return fold(simulate(model, len(work.gpus), [work], seconds), origin, **config)


def choice_of(session):
    return choices(session.findings.all)[0][1]


def options_of(session, kind=None):
    return {o.label: o for o in choice_of(session).ranking.options if kind in (None, o.kind)}


def lost(option):
    return {loss.name: loss.matters for loss in option.losses}


def test_options_are_ranked_by_the_cost_to_finish_and_not_by_the_price():
    options = list(options_of(watch(A100, SATURATED)).values())
    (stay,) = (option for option in options if option.kind == "stay")
    costs = [option.cost.value for option in options]
    prices = [option.price.usd_per_hour for option in options]
    assert costs == sorted(costs) and prices != sorted(prices) and stay.cost == stay.speedup == (1, 1, 1)
    for option in options:
        an_hours_work_usd = option.price.usd_per_hour / option.speedup.value
        assert option.cost.value == pytest.approx(an_hours_work_usd / stay.price.usd_per_hour, rel=0.001)
        assert option.cost.low <= option.cost.value <= option.cost.high and option.price.date


def test_a_card_that_is_too_small_is_left_out_and_a_tight_one_loses_headroom():
    options = options_of(watch(H100, SMALL._replace(memory_mib=level(19 * 1024))))
    assert "T4" not in options and lost(options["L4"]) == {"headroom": True} and not lost(options["L40S"])


@pytest.mark.parametrize(
    ("flag", "losses"),
    [
        ("--bf16", {"bf16": True, "fp8": False}),
        ("--fp16", {"bf16": False, "fp8": False}),
        ("--fp8", {"bf16": True, "fp8": True}),
    ],
)
def test_a_loss_is_always_listed_and_matters_if_the_job_may_use_it(flag, losses):
    session = watch(H100, SMALL._replace(command=f"python x.py {flag}"))
    assert lost(options_of(session)["T4"]) == losses and choice_of(session).pick.is_safe


def test_a_card_that_lacks_what_the_job_uses_is_not_picked_even_if_it_is_the_only_one():
    session = watch(A100, SMALL._replace(util_pct=level(10)), available_gpus=("t4",))
    assert "T4" in options_of(session) and "gpu-downgrade" not in acted_on(session)


def test_more_than_two_ranks_lose_nvlink_on_cards_in_slots():
    options = options_of(watch(H100, FOUR_RANKS))
    assert lost(options["4 × L40S"])["NVLink"] and lost(options["4 × H100 PCIe"])["NVLink"]
    assert "NVLink" not in lost(options["4 × A100 SXM 80GB"])
    assert "NVLink" not in lost(options_of(watch(H100, SMALL))["L40S"])


def test_slices_that_hold_the_job_are_priced_as_a_share_of_the_card():
    session = watch(A100, SMALL._replace(memory_mib=level(12_000)), origin=Origin(usd_per_hour=7))
    slices = {option.profile: option.price.usd_per_hour for option in options_of(session, "slice").values()}
    assert slices == {"2g.20gb": 2, "3g.40gb": 3.5}
    assert not options_of(watch(T4, SMALL), "slice") and not options_of(watch(A100, FOUR_RANKS), "slice")


def test_fewer_gpus_are_offered_with_the_memory_that_sharded_state_would_need():
    fewer = options_of(watch(A100, FOUR_RANKS._replace(memory_mib=level(25 * 1024))), "fewer")
    assert {option.gpus: option.is_safe for option in fewer.values()} == {2: True, 1: False}
    assert "sharded" in (detail := fewer["1 × A100 SXM 80GB"].losses[0].detail) and "100 GiB" in detail


@pytest.mark.parametrize("model", [A100, H100])
def test_a_downgrade_rests_on_several_offers_and_shows_a_data_centre_card(model):
    choice = choice_of(watch(model, SMALL._replace(util_pct=level(25))))
    evidence = choice.advice.evidence
    assert choice.pick.price.offers >= 3 and f"{choice.pick.price.offers} offers, 2026-" in " ".join(evidence)
    named = [o for o in choice.ranking.options if any(line.startswith(f"{o.label}:") for line in evidence)]
    assert any(option.kind == "card" and option.card.is_data_centre for option in named)


def test_a_lone_offer_is_picked_with_low_confidence_if_the_user_lists_that_card():
    choice = choice_of(watch(H100, SMALL._replace(util_pct=level(25)), available_gpus=("rtx-a5000",)))
    assert (choice.advice.suggest, choice.advice.confidence) == ({"catalog_id": "rtx-a5000"}, "low")
    assert [option.label for option in choice.ranking.options if option.kind == "card"] == ["RTX A5000"]


def test_the_budget_is_for_the_whole_job():
    work = SATURATED._replace(gpus=(0, 1), launcher="torchrun x.py")
    choice = choice_of(watch(A100, work, budget=10))
    labels = [option.label for option in choice.ranking.options]
    assert "2 × H100 SXM" in labels and "2 × H200 SXM" not in labels and choice.ranking.over_budget
    assert "budget" in choice_of(watch(A100, work, budget=1)).advice.title


def test_a_budget_is_a_positive_number(tmp_path):
    (path := tmp_path / "config.yaml").write_text("budget: 2.5")
    assert load_config(catalog(), path).budget == 2.5
    path.write_text("budget: -1")
    with pytest.raises(GputopError, match="budget"):
        load_config(catalog(), path)


def test_cards_that_are_not_rented_are_ranked_by_gpu_hours_without_prices():
    (entry,) = report(watch(RTX4090, SATURATED, available_gpus=("t4", "b200")))["choices"]
    assert entry["ranked_by"] == "gpu_hours_factor"
    assert [(o["catalog_id"], o["usd_per_hour"]) for o in entry["options"]] == [
        ("b200", None),
        ("rtx-4090", None),
        ("t4", None),
    ]


def test_a_bare_log_that_ends_idle_keeps_its_ranking_in_the_report_and_the_text():
    session = fold(without_processes(simulate(A100, 1, [SMALL._replace(end_s=120)], 240)))
    found = report(session)
    (entry,), (advice,) = found["choices"], (a for a in found["advice"] if "catalog_id" in a["suggest"])
    assert 115 < entry["until_s"] < 140
    assert [o["catalog_id"] for o in entry["options"] if o["picked"]] == [advice["suggest"]["catalog_id"]]
    assert {option["kind"] for option in entry["options"]} == {"stay", "card", "slice"}
    assert "A100 SXM 80GB, stay" in "".join(
        text for line in summary(session, [], 100, verbose=True) for text, _ in line
    )


def test_the_busy_gpus_of_a_log_are_taken_for_one_job_and_share_one_table():
    session = fold(without_processes(simulate(A100, 4, [FOUR_RANKS], 60)))
    text = "".join(text for line in summary(session, [], 200, verbose=True) for text, _ in line)
    assert text.count("4 × A100 SXM 80GB, stay") == 1 and "taken to run one job" in text


@pytest.mark.parametrize("util_pct", [22.5, 37.5, 52.5])
def test_a_noisy_job_keeps_its_pick_and_is_seldom_ranked_again(util_pct):
    work, session, picks = SMALL._replace(util_pct=level(util_pct), noise_pct=10), fold([]), set()
    rank.cache_clear()
    for sample in simulate(A100, 1, [work], 400):
        session.add(sample)
        picks |= {choice.pick and choice.pick.label for _, choice in choices(session.findings.current)}
    assert len(picks) == 1 and rank.cache_info().misses <= 10


def test_a_price_of_ones_own_for_another_card_is_trusted(tmp_path):
    (tmp_path / "prices.yaml").write_text("a100-pcie-40gb: 0.05")
    session = fold([])
    session.catalog = Catalog(tmp_path)
    for sample in simulate(H100, 1, [SMALL], 45):
        session.add(sample)
    choice = choice_of(session)
    assert choice.pick.card.id == "a100-pcie-40gb" and "$0.05/h (your price)" in " ".join(choice.advice.evidence)


def test_a_card_with_a_lone_offer_is_ranked_but_is_no_reason_to_move():
    session = watch(T4, SMALL._replace(command="python x.py --fp16"))
    assert options_of(session)["RTX A5000"].cost.high < 1
    assert (choice_of(session).advice.suggest or {}).get("catalog_id") != "rtx-a5000"
