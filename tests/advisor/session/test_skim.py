"""Long logs, on which the rules run less often."""

import json
from pathlib import Path

import pytest

from benchmarks.long_log import write_log
from gputop.advisor.session import skim
from gputop.cli.main import main
from gputop.collectors.files import open_recording
from gputop.render.json_report.host import report
from gputop.samples import Reading
from tests.support import fold


def advised(capsys, *flags):
    assert main(["advise", "log.csv", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("load", ["steady", "starved"])
def test_skimming_says_so_keeps_the_totals_and_finds_a_late_leak(load, monkeypatch, capsys):
    monkeypatch.setattr(skim, "RULE_RUN_BUDGET", 10)
    write_log(Path("log.csv"), load, gpus=1, rows=4000)
    skimmed, exact = advised(capsys, "--skim"), advised(capsys)
    assert any("skimmed" in note for note in skimmed["notes"]) and not exact["notes"]
    for each in (skimmed, exact):
        del each["gpus"][0]["summary"]["phase_s"]
    assert skimmed["gpus"][0]["summary"] == exact["gpus"][0]["summary"]
    warned = [{a["rule"] for a in each["advice"] if a["severity"] == "warning"} for each in (skimmed, exact)]
    assert warned[0] == warned[1] and "memory-leak" in warned[0]
    (leak,) = (item for item in skimmed["advice"] if item["rule"] == "memory-leak")
    assert 3600 < leak["from_s"] < 3600 + 180


def test_only_what_would_take_long_is_skimmed_and_never_at_more_than_the_longest_gap():
    assert skim.gap_for(3600, gpu_count=8, usual_rule_runs=720) is None
    assert skim.gap_for(86_400, gpu_count=1, usual_rule_runs=17_280) == 60
    assert skim.gap_for(10**7, gpu_count=1, usual_rule_runs=2 * 10**6) == 480


def test_rows_that_are_folded_together_give_what_each_alone_gives():
    write_log(Path("log.csv"), "changing", gpus=2, rows=6000)
    samples = list(open_recording(Path("log.csv")).samples())
    del samples[1000:1100]
    samples[500] = samples[500]._replace(gpus=samples[500].gpus[:1])
    samples[700] = samples[700]._replace(gpus=tuple(gpu._replace(reading=Reading()) for gpu in samples[700].gpus))
    singly, together = fold([]), fold([])
    singly.skim, together.skim = skim.Skim(120), skim.Skim(120)
    for sample in samples:
        singly.add(sample)
    for start in range(0, len(samples), skim.CHECK_EVERY_SAMPLES):
        together.add_all(samples[start : start + skim.CHECK_EVERY_SAMPLES])
    assert report(together) == report(singly) and report(singly)["advice"]
