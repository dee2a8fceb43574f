"""The advisor, live, through the stand-in driver."""

import pytest

from tests.support import catalog, report, rig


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
