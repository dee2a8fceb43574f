import json
import subprocess
import sys
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.samples import Reading
from scripts.simulate import H100 as SIMULATED_H100
from scripts.simulate import Work, level, simulate
from tests.commands.report.pages import snapshot
from tests.support import GIB, ROOT, report

A100, H100 = "a100-sxm4-80gb", "h100-sxm5-80gb"
BERT = "--workload train --family transformer --precision bf16"


@pytest.fixture
def whatif(capsys):
    def ask(flags, status=0):
        assert main(["whatif", *flags.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return ask


def write_log(*stretches):
    """Each is (seconds, utilization, MiB)."""
    readings = [(util, mib) for seconds, util, mib in stretches for _ in range(seconds)]
    rows = (
        f"2026/01/05 10:{t // 60:02}:{t % 60:02}.000, {util} %, {mib} MiB" for t, (util, mib) in enumerate(readings)
    )
    Path("log.csv").write_text("\n".join(["timestamp, utilization.gpu [%], memory.used [MiB]", *rows, ""]))


def test_flags_stand_on_either_side_and_no_driver_is_needed():
    answer = report("--gpu", A100, "--to", H100, "whatif", *BERT.split())
    assert answer["schema"] == "gputop.whatif/1" and answer["memory_bytes"] is None
    assert 1 < answer["speedup"]["low"] < answer["speedup"]["value"] < answer["speedup"]["high"]


def test_changes_add_up(whatif):
    job = f"--gpu {A100} --family transformer --precision tf32 --util 99"
    card, precision, both = (
        whatif(f"{job} {change}")["speedup"]["value"]
        for change in (f"--to {H100}", "--to-precision bf16", f"--to {H100} --to-precision bf16")
    )
    assert both == pytest.approx(card * precision, rel=0.15)


def test_the_cost_to_finish_is_the_price_ratio_over_the_speed(whatif):
    answer = whatif(f"--gpu {A100} --gpus 4 --price 1 --to {H100} --to-gpus 2 --to-price 3 {BERT}")
    assert (answer["from"]["usd_per_hour"], answer["to"]["usd_per_hour"]) == (4, 6)
    assert answer["cost_factor"]["value"] == pytest.approx(1.5 / answer["speedup"]["value"], rel=0.001)
    assert answer["cost_factor"]["high"] == pytest.approx(1.5 / answer["speedup"]["low"], rel=0.001)


def test_without_a_price_the_cost_is_unknown(whatif):
    assert whatif(f"--gpu {A100} --to gtx-1080-ti")["cost_factor"] is None


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ("--to-batch 16", "yes"),
        ("--to-batch 64", "no"),
        ("--to t4", "no"),
        ("--to l40s", "yes"),
        ("--to l40s --to-batch 32", "no"),
        ("--to-slice 3g", "yes"),
        ("--to-slice 1g", "no"),
    ],
)
def test_it_says_whether_20_gib_still_fit(whatif, change, fits):
    assert whatif(f"--gpu {A100} --batch 8 --memory-mib 20480 {change}")["fits"] == fits


def test_a_batch_needs_no_card(whatif):
    answer = whatif("--batch 8 --to-batch 16 --util 30 --memory-mib 10240")
    assert answer["fits"] is None and 19 * GIB < answer["memory_bytes"]["high"] <= 20 * GIB


def test_a_power_limit_saves_energy_and_an_unknown_draw_widens_its_range(whatif):
    known, unknown = (whatif(f"--gpu {H100} --to-power-limit 450 {draw}") for draw in ("--power-w 595", ""))
    assert known["energy_factor"]["value"] == pytest.approx(450 / 595 / known["speedup"]["value"], rel=0.001)
    assert unknown["speedup"]["low"] < known["speedup"]["low"] and unknown["energy_factor"] is None


def test_a_job_that_allows_tf32_can_move_to_a_card_without_it(whatif):
    assert "runs it as fp32" in " ".join(whatif(f"--gpu {A100} --precision tf32 --to t4")["assumed"])


def test_the_text_marks_estimates_and_names_the_flags_that_narrow_them(capsys):
    assert main(["whatif", "--gpu", A100, "--to", H100, "--memory-mib", "9000", "--ascii"]) == 0
    text = capsys.readouterr().out
    assert text.isascii() and all(part in text for part in ("Speed    ~", "fits in", "--family", "--precision"))


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ("--gpu t4", "usage", "Nothing to change"),
        ("--to t4", "usage", "--gpu ID"),
        ("--gpu t4 --to-batch 8", "usage", "--batch"),
        ("--gpu t4 --to l4 --util 101", "usage", "--util"),
        ("--gpu t4 --to l4 --memory-mib 99000", "usage", "16 GB"),
        ("--gpu t4 --to h100", "unknown-gpu", H100),
        ("--gpu v100-sxm2-16gb --to-precision bf16", "unsupported", "has no bf16"),
        (f"--gpu {A100} --precision bf16 --to t4", "unsupported", "--to-precision fp16"),
        ("--gpu t4 --to-slice 1g", "unsupported", "MIG"),
        (f"--gpu {A100} --gpus 2 --to-slice 1g", "unsupported", "--to-gpus 1"),
        (f"--gpu {A100} --to-precision int4", "no-estimate", "llm-decode"),
        (f"--gpu {H100} --to-power-limit 100", "no-estimate", "231 W"),
        ("absent.csv --to t4", "cannot-read", "absent.csv"),
    ],
)
def test_a_question_without_an_answer_is_an_error_that_says_why(whatif, flags, code, cause):
    error = whatif(flags, status=2)["error"]
    assert error["code"] == code and cause in error["message"]


def test_a_card_of_the_users_without_peaks_is_an_error(whatif, config_dir):
    (config_dir / "gpus.yaml").write_text("mine: {names: [Mine], memory_gb: 8}")
    assert "bandwidth_gbs" in whatif("--gpu t4 --to mine", status=2)["error"]["message"]


def test_a_snapshot_supplies_the_job_and_flags_override_it(whatif):
    file = ROOT / "snapshots/fp32.jsonl.gz"
    answer = whatif(f"{file} --to-batch 64")
    assert answer["simulated"] and answer["from"]["catalog_id"] == H100 and answer["speedup"]["value"] < 1.2
    answer = whatif(f"{file} --gpu {A100} --batch 16 --util 20 --to-batch 32")
    assert (answer["from"]["catalog_id"], answer["from"]["batch_size"]) == (A100, 16)
    assert answer["speedup"]["value"] > 1.5


def test_a_recorded_job_that_waits_for_its_loader_gains_nothing_from_a_batch(whatif):
    assert whatif("--demo starved --to-batch 512")["speedup"]["value"] == pytest.approx(1, abs=0.05)


def test_a_log_gives_its_longest_stable_load_and_its_highest_memory(whatif):
    write_log((1500, 40, 6000), (900, 95, 9000), (60, 0, 0))
    answer = whatif("log.csv --gpu t4 --to l4")
    assert answer["observed"]["util_pct"] == pytest.approx(40, abs=3)
    assert answer["observed"]["memory_bytes"] == 9000 * 2**20


def test_a_log_too_short_to_be_stable_lends_no_load(whatif):
    write_log((8, 40, 6000))
    answer = whatif("log.csv --gpu t4 --to l4")
    assert answer["observed"]["util_pct"] is None and "no stable phase" in " ".join(answer["notes"])


def test_an_idle_log_has_no_job(whatif):
    write_log((60, 0, 0))
    assert whatif("log.csv --gpu t4 --to l4", status=2)["error"]["code"] == "no-job"


def test_predicting_imports_no_screen_and_no_numerical_library():
    code = "from gputop.cli.main import main; import sys; main('whatif --gpu t4 --to l4'.split()); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8", check=True)
    assert not {"textual", "numpy", "scipy", "torch"} & set(done.stdout.split())


def test_a_job_of_70_gib_fits_an_h100_whose_driver_offers_79(capsys):
    assert main(["whatif", "--gpu", "h200-sxm-141gb", "--to", "h100-sxm5-80gb", "--memory-mib", "71680", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["usable_bytes"] / 2**30 == pytest.approx(79.2, abs=0.3) and answer["fits"] != "no"


@pytest.mark.parametrize(("workload", "fits"), [("llm-decode", "no"), ("train", "likely")])
def test_memory_that_several_gpus_may_share_is_not_promised_to_fit_one(whatif, workload, fits):
    answer = whatif(f"--gpu {A100} --gpus 2 --workload {workload} --memory-mib 51200 --to-gpus 1")
    assert (answer["fits"], answer["memory_bytes"]["high"]) == (fits, 100 * GIB)


def test_a_job_that_never_ran_steadily_keeps_the_gpu_of_an_idle_rank(whatif):
    def with_rank_1_idle(sample):
        working, rank = sample.gpus
        return sample._replace(gpus=(working, rank._replace(reading=Reading(util_pct=0, memory_used_bytes=30 * GIB))))

    job = Work("python train.py", level(97), level(30_000), gpus=(0, 1))
    file = snapshot("short.gz", map(with_rank_1_idle, simulate(SIMULATED_H100, 2, [job], 12)))
    assert whatif(f"{file} --to l40s")["from"]["gpus"] == 2
