"""Long logs, on which the rules run less often."""

import json
from pathlib import Path

import pytest

from benchmarks.long_log import write_log
from gputop.advisor import skim
from gputop.cli.main import main


def advised(capsys, *flags):
    assert main(["advise", "log.csv", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("load", ["steady", "starved"])
def test_skimming_says_so_keeps_the_totals_and_finds_a_late_leak(load, monkeypatch, capsys):
    monkeypatch.setattr(skim, "LOOKS", 10)
    write_log(Path("log.csv"), load, gpus=1, rows=4000)
    skimmed, exact = advised(capsys), advised(capsys, "--no-skim")
    assert any("skimmed" in note for note in skimmed["notes"]) and not exact["notes"]
    for report in (skimmed, exact):
        del report["gpus"][0]["summary"]["phase_s"]
    assert skimmed["gpus"][0]["summary"] == exact["gpus"][0]["summary"]
    warned = [{a["rule"] for a in each["advice"] if a["severity"] == "warning"} for each in (skimmed, exact)]
    assert warned[0] == warned[1] and "memory-leak" in warned[0]
    (leak,) = (item for item in skimmed["advice"] if item["rule"] == "memory-leak")
    assert 3600 < leak["from_s"] < 3600 + 180


def test_only_what_would_take_long_is_skimmed_and_never_at_more_than_the_longest_gap():
    assert skim.gap_for(3600, gpus=8, looks_unskimmed=720) is None
    assert skim.gap_for(86_400, gpus=1, looks_unskimmed=17_280) == 60
    assert skim.gap_for(10**7, gpus=1, looks_unskimmed=2 * 10**6) == 480
