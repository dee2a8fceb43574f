"""The folder was written by gputop 0.1.0 on the simulated driver: four GPUs for 12 s, and GPU 2 is lost after 2 s."""

import json

from gputop.cli.main import main
from gputop.commands.record.event_text import plain_event_line
from gputop.recording.recorder.journal import Entry
from tests.support import ROOT

RELEASED = ["--folder", str(ROOT / "tests/recording/released/recorder-simulated"), "--since", "2020-01-01"]


def test_a_folder_of_the_released_recorder_opens_whole(capsys):
    assert main(["advise", *RELEASED, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["notes"] == [] and round(report["duration_s"]) == 12
    assert [gpu["summary"]["samples"] for gpu in report["gpus"]] == [13, 13, 2, 13]
    assert (report["advice"][0]["rule"], report["advice"][0]["gpus"]) == ("gpu-fault", [2])


def test_the_released_recorders_journal_reads_as_it_did(capsys):
    assert main(["record", "--events", *RELEASED]) == 0
    assert capsys.readouterr().out.splitlines()[:2] == [
        "2027-01-01 02:13:02 ✖ critical   Xid 79 on GPU 2: it fell off the bus",
        "2027-01-01 02:13:02 ✖ critical   GPU 2 is lost",
    ]


def test_an_events_rule_and_not_its_title_decides_whether_its_gpus_are_added():
    def line(rule, title):
        return plain_event_line(Entry(0, "advice", "warning", title, rule=rule, gpus=(2, 3), job="1@0"))

    assert line("thermal-throttle", "Too hot: GPU 2-3").endswith("Too hot: GPU 2-3")
    assert line("memory-leak", "GPU memory grows").endswith("GPU memory grows (GPU 2-3)")
    assert line("rule-of-a-later-version", "Odd").endswith("Odd (GPU 2-3)")
