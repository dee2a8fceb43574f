"""gputop plan, as it is typed."""

import json
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.samples import Origin
from scripts.simulate import H100, Work, level, simulate
from tests.commands.report.pages import snapshot
from tests.support import probed

PINNED = "7b --gpu h100-sxm5-80gb --gpus 8 --batch 2 --sharding fsdp --global-batch 64"
SEARCHED = "1b --gpu h100-sxm5-80gb,a100-sxm4-80gb --max-gpus 16 --tensor 1 --pipeline 1 --batch 4 --tokens 10B"
ONE = "1b --gpu h100-sxm5-80gb --gpus 1 --batch 4 --accumulation 1"
INVENTORY = """nodes:
  - gpu: a100-sxm4-80gb
    gpus: 2
    node_price: 4
  - gpu: RTX 4090
    gpus: 1
    price: 0.4
"""


@pytest.fixture
def plan(capsys):
    def ask(words):
        status = main(["plan", *words.split(), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == 2 * ("error" in found)
        return found["error"]["message"] if status else found

    return ask


def test_a_pinned_layout_gives_its_speed_and_what_follows_from_it(plan):
    found = plan(f"{PINNED} --samples 500k --epochs 2 --price 3")
    (pick,), speed = found["front"], found["tokens_per_s"]
    assert (pick["data"], pick["sharding"], pick["accumulation"], pick["checkpointing"]) == (8, "zero3", 4, False)
    assert speed["low"] < speed["value"] < speed["high"]
    assert 0.3 < 6 * 7e9 * speed["value"] / (8 * 989e12) < 0.6  # of the peak, as published runs reach
    assert found["time_s"]["high"] == pytest.approx(1e6 * 2048 / speed["low"], rel=1e-4)
    assert found["cost_usd"]["value"] == pytest.approx(8 * 3 * found["time_s"]["value"] / 3600, rel=1e-4)


def test_the_pick_follows_the_deadline_and_the_budget(plan):
    front = plan(SEARCHED)["front"]
    middle = front[len(front) // 2]
    assert len(front) > 2
    assert plan(f"{SEARCHED} --deadline {middle['time_s']['value'] + 1:.0f}s")["pick"] == middle
    assert plan(f"{SEARCHED} --budget {middle['cost_usd']['value'] + 0.01:.2f}")["pick"] == middle
    missed = plan(f"{SEARCHED} --deadline 1m")
    assert (missed["pick"], missed["within_limits"]) == (front[0], False)


def test_a_card_with_one_offer_is_tried_only_by_name(plan):
    job = "350m --gpus 1 --batch 4 --no-checkpointing --no-mixed"
    cards = {each["stages"][0]["catalog_id"] for each in plan(job)["front"]}
    assert cards and "rtx-a5000" not in cards
    assert plan(f"{job} --gpu rtx-a5000,l40s")["cheapest"]["stages"][0]["catalog_id"] == "rtx-a5000"


def test_a_short_job_is_not_spread_over_gpus_that_would_mostly_start_up(plan):
    job = "1b --gpu h100-sxm5-80gb --max-gpus 8 --tensor 1 --pipeline 1 --batch 4 --tokens"
    assert [plan(f"{job} {tokens}")["pick"]["gpus"] for tokens in ("10M", "100B")] == [1, 8]


def test_a_pick_that_needs_a_pipeline_comes_with_one_that_does_not(plan):
    found = plan("7b --gpu rtx-4090 --gpus 8 --batch 1 --tokens 1B")
    assert found["pick"]["pipeline"] > 1 and found["plain"]["data"] == 8
    assert plan(PINNED)["plain"] is None


def test_the_text_begins_with_the_verdict_and_fits_80_columns_in_ascii(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["plan", *SEARCHED.split(), "--budget", "10", "--ascii"]) == 0
    text = capsys.readouterr().out
    assert text.isascii() and max(map(len, text.splitlines())) <= 80
    assert text.splitlines()[1].startswith("Nearest") and "over the budget" in " ".join(text.split())
    assert "Cost against time" in text and "~list" in text


def test_what_does_not_fit_keeps_its_speed_and_says_what_would(plan):
    found = plan("7b --gpu rtx-4090 --gpus 1 --batch 1 --checkpointing")
    assert (found["fits"], found["front"], found["too_large"]["fits"]) == (False, [], False)
    assert found["tokens_per_s"]["value"] > 0
    assert found["would_fit_with"] == ["--mode lora"]


def test_an_inventory_is_mixed_and_a_whole_node_is_paid_whole(plan):
    Path("nodes.yaml").write_text(INVENTORY)
    assert plan("1b --inventory nodes.yaml --gpus 1 --gpu a100 --batch 1")["pick"]["usd_per_hour"] == 4
    pick = plan("1b --inventory nodes.yaml --gpus 3 --batch 1")["pick"]
    assert (pick["usd_per_hour"], pick["machines"]) == (4.4, 2) and "mixed" in pick["unmeasured"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpus: 1", "gpus: two", "line 6: gpus must be a whole number"),
        ("price: 0.4", "prise: 0.4", "line 7: unknown key 'prise'. Did you mean price"),
        ("RTX 4090", "rtx-4091", "line 5: No GPU in the catalog"),
        ("price: 0.4", "link: nvlink", "line 7: the RTX 4090 has no NVLink"),
        ("    gpus: 2\n", "", "line 2: gpus is missing"),
    ],
)
def test_a_fault_in_an_inventory_is_named_with_its_line(plan, old, new, message):
    Path("nodes.yaml").write_text(INVENTORY.replace(old, new))
    assert message in plan("1b --inventory nodes.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1b --deadline 3d", "how much work"),
        ("1b --tokens 2X", "not an amount"),
        ("1b --tokens 2B --deadline 3", "not a length of time"),
        ("1b --price 2", "one kind of GPU"),
        ("1b --gpu t4 --precision bf16", "no bf16 rate for the T4"),
        ("1b --gpu l4 --gpus 3 --pipeline 1 --global-batch 8", "No layout"),
    ],
)
def test_a_question_that_has_no_answer_says_why(plan, words, message):
    assert message in plan(words)


def test_owned_cards_are_ranked_by_gpu_hours(plan, config_dir):
    (config_dir / "config.yaml").write_text("billing: owned\navailable_gpus: [l40s]\n")
    found = plan("1b --max-gpus 1")
    assert (found["ranked_by"], found["cost_usd"]) == ("gpu_hours", None)
    assert found["pick"]["stages"][0]["catalog_id"] == "l40s"


def recorded(name, probe=True, **facts):
    samples = simulate(H100, 1, [Work("python train.py", level(98), level(30000))], 8)
    step, facts = {"samples": 4, "tokens": 4 * 1024}, {"batch_size": 4, "precision": "bf16", **facts}
    return snapshot(name, probed(samples, 0.2, lambda _: step, **facts) if probe else samples, Origin(simulated=True))


def test_a_real_run_sets_the_speed_and_narrows_the_range(plan):
    before, after = plan(f"{ONE} --seq-len 1024"), plan(f"{ONE} --calibrate {recorded('run.jsonl.gz')}")
    assert after["tokens_per_s"]["value"] == pytest.approx(4 * 1024 / 0.2, rel=1e-3)
    assert (after["calibrated"], after["simulated"], after["seq_len"]) == (True, True, 1024)
    wide, narrow = (found["tokens_per_s"]["high"] / found["tokens_per_s"]["low"] for found in (before, after))
    assert narrow < wide


def test_a_run_that_cannot_calibrate_says_why(plan):
    assert "no job with a probe" in plan(f"{ONE} --calibrate {recorded('a.jsonl.gz', probe=False)}")
    assert "124M parameters" in plan(f"{ONE} --calibrate {recorded('b.jsonl.gz', parameters=124_000_000)}")
    assert "no GPU" in plan(f"{ONE} --calibrate {recorded('c.jsonl.gz', on_cpu=True)}")
