"""The advisor, live, through the stand-in driver."""

import json

import pytest

from tests.support import catalog, report, rig, run


@pytest.mark.parametrize(
    ("scenario", "rule", "number", "never"),
    [
        ("a100-starved", "input-starved", "speedup", {"batch-size", "gpu-downgrade"}),
        ("a100-small-batch", "batch-size", "batch_size", {"input-starved"}),
        ("h100-fp32-oversized", "precision", "precision", {"batch-size", "gpu-upgrade"}),
        ("h100-small-bf16", "gpu-downgrade", "catalog_id", {"precision", "gpu-upgrade"}),
        ("t4-saturated", "gpu-upgrade", "catalog_id", {"batch-size", "gpu-downgrade"}),
        ("rtx4090-leak", "memory-pressure", "time_to_full_s", {"batch-size"}),
        ("h100x8-training", None, None, {"input-starved", "memory-pressure", "batch-size", "precision"}),
    ],
)
def test_each_job_is_diagnosed_in_30_s_and_its_export_says_the_same(scenario, rule, number, never):
    live = report("advise", "--duration", 30, "--export", "run.gz", "--price", 3, under=rig(scenario))
    found = {advice["rule"]: advice for advice in live["advice"] if advice["severity"] != "info"}
    assert never.isdisjoint(found)
    if rule:
        assert (found[rule]["suggest"] | found[rule]["effect"])[number] and found[rule]["evidence"]
        assert found[rule]["suggest"].get("catalog_id", "t4") in catalog().cards
    else:
        assert {gpu["phase"] for gpu in live["gpus"]} == {"steady"}
    assert report("advise", "run.gz") == live


def test_without_a_duration_it_waits_for_a_fault_to_be_judged_and_fails_the_check():
    done = run("advise", "--json", "--fail-on", "warning", under=rig("h100x8-straggler"))
    found = json.loads(done.stdout)
    warned = {advice["rule"]: advice["gpus"] for advice in found["advice"] if advice["severity"] == "warning"}
    assert (done.returncode, warned["thermal-throttle"]) == (1, [5]) and found["duration_s"] < 120
