import csv
import gzip
import json
from itertools import islice
from pathlib import Path

import jsonschema
import pytest

from gputop.cli.main import main
from gputop.collectors.files import demo_path, open_recording
from gputop.collectors.fleet_source import connecting, silent_sample
from gputop.recording.snapshot import fleet
from gputop.recording.snapshot.export import Export
from gputop.recording.spool import Spool
from gputop.samples import Host, Origin, Sample
from tests.support import ROOT

FILE = Path("fleet.jsonl.gz")
ORIGIN = Origin(simulated=True, fleet=True)
BEGAN_S = 1_800_000_000


@pytest.fixture(scope="module")
def samples():
    """Two hosts with the same pids, out of step. One comes late and falls silent, and a third never answers."""

    def host(name, demo, late_s):
        for second, sample in enumerate(islice(open_recording(demo_path(demo)).samples(), 140)):
            yield sample._replace(time_s=BEGAN_S + late_s + second, host=sample.host._replace(name=name))

    early, late = list(host("node10", "starved", 0)), list(host("node2", "leak", 10.5))
    late[130:] = [silent_sample(late[129], each.time_s, "lost", "secret.example refused") for each in late[130:]]
    arrived = sorted([*early, *late], key=lambda sample: sample.time_s - 0.7 * (sample.host.name == "node2"))
    return [connecting("node3", BEGAN_S, "ssh"), *arrived]


def write(samples, path=FILE):
    export = Export(path, ORIGIN)
    for sample in samples:
        export.add(sample)
    export.close()


def printed(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_a_fleet_reads_back_as_it_was_from_an_export_and_from_the_spool(samples):
    write(samples)
    spool = Spool(ORIGIN, 1e8)
    for sample in samples:
        spool.add(sample)
    spool.saver()(saved := Path("saved.jsonl.gz"))
    for path in FILE, saved:
        recording = open_recording(path)
        assert (list(recording.samples()), recording.notes, recording.origin) == (samples, [], ORIGIN)
        assert recording.end_s() == BEGAN_S + 149.5


@pytest.mark.parametrize("after_s", [30, 61, 125])
def test_every_host_is_whole_from_any_minute_on(samples, after_s):
    write(samples)
    later = [sample for sample in samples if sample.time_s > BEGAN_S + after_s]
    assert list(open_recording(FILE).samples(BEGAN_S + after_s)) == later


def test_its_lines_meet_the_schema_under_a_name_that_a_reader_of_one_host_refuses(samples):
    write(samples[:40])
    lines = list(map(json.loads, gzip.decompress(FILE.read_bytes()).splitlines()))
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "gputop/schemas/snapshot.schema.json").read_text()))
    assert lines[0]["schema"] == "gputop.fleet/1" and all(map(validator.is_valid, lines))


def test_a_killed_recording_has_every_host_of_its_last_round(samples):
    export, rounds = Export(FILE, ORIGIN), []
    for second in 0, 30, 60, 90:
        rounds += [samples[1]._replace(time_s=BEGAN_S + second, host=each.host) for each in samples[:2]]
    for sample in rounds:
        export.add(sample)
    assert list(open_recording(FILE).samples()) == rounds
    export.close()


@pytest.mark.parametrize("limit, note", [("MAX_HOSTS", "over 1 hosts"), ("MAX_GPUS_IN_ALL", "over 1 GPUs")])
def test_reading_stops_at_the_limits(samples, monkeypatch, limit, note):
    write(samples)
    monkeypatch.setattr(fleet, limit, 1)
    recording = open_recording(FILE)
    assert 0 < len(list(recording.samples())) < 20 and note in recording.notes[0]


def test_time_must_not_run_backwards_on_one_host(samples):
    write([*samples[:30], samples[5]])
    recording = open_recording(FILE)
    assert list(recording.samples()) == samples[:30] and "time runs backwards" in recording.notes[0]


def test_a_command_for_one_host_asks_which_and_gets_what_the_fleet_has_for_it(samples, capsys):
    write(samples)
    status, refusal = printed(capsys, "whatif", FILE, "--to", "l40s")
    assert status == 2 and "--host with one of: node2, node3, node10" in refusal["error"]["message"]
    assert printed(capsys, "advise", FILE, "--host", "node4")[1]["error"]["code"] == "no-such-host"
    whole, one = printed(capsys, "advise", FILE)[1], printed(capsys, "advise", FILE, "--host", "node10")[1]
    assert [host["status"] for host in whole["hosts"]] == ["lost", "connecting", "ok"]
    assert [gpu["summary"]["energy_j"] for gpu in one["gpus"]] == [whole["gpus"][-1]["summary"]["energy_j"]]
    for report in whole, one:
        assert ("node10", "input-starved") in {(advice["host"], advice["rule"]) for advice in report["advice"]}
    assert printed(capsys, "verify", FILE)[1]["files"][0]["hosts"] == ["node2", "node3", "node10"]


def test_anonymized_hosts_stay_apart_and_lose_their_names(samples):
    write(samples)
    for name in "bug.jsonl.gz", "bug.csv":
        assert main(["export", str(FILE), "--anonymize", "--output", name]) == 0
    text = gzip.decompress(Path("bug.jsonl.gz").read_bytes()).decode() + Path("bug.csv").read_text()
    assert "node" not in text and "secret" not in text
    assert len({sample.host.name for sample in open_recording(Path("bug.jsonl.gz")).samples()}) == 3
    rows = list(csv.DictReader(Path("bug.csv").read_text().splitlines()))
    assert len(rows) == 280 and len({row["host"] for row in rows}) == 2


def test_any_host_of_a_log_can_be_chosen(capsys):
    rows = (f"2026/01/01 10:00:0{t}, {host}, 0, {util} %" for t in range(5) for host, util in (("a", 10), ("b", 90)))
    Path("log.csv").write_text("\n".join(["timestamp, hostname, index, utilization.gpu [%]", *rows, ""]))
    for flags, expected in ([], [("a", 10), ("b", 90)]), (["--host", "b"], [("b", 90)]):
        report = printed(capsys, "advise", "log.csv", *flags)[1]
        assert [(gpu["host"], gpu["summary"]["util_pct_mean"]) for gpu in report["gpus"]] == expected
    status, refusal = printed(capsys, "advise", "log.csv", "--host", "c")
    assert status == 2 and "The recording has a, b." in refusal["error"]["message"]


@pytest.mark.parametrize("flags, code", [(["-o", "0"], "several-hosts"), (["--export", "/dev/full"], "cannot-write")])
def test_what_cannot_be_done_with_a_fleets_recording_is_an_error(samples, capsys, flags, code):
    write(samples[:40])
    status, refusal = printed(capsys, "advise", FILE, *flags)
    assert (status, refusal["error"]["code"]) == (2, code)


def test_an_export_stops_before_it_has_more_hosts_than_can_be_read(monkeypatch):
    monkeypatch.setattr("gputop.recording.snapshot.export.MAX_HOSTS", 2)
    export = Export(Path("fleet.gz"), Origin(fleet=True))
    with pytest.raises(OSError, match="at most 2 hosts"):
        for second, name in enumerate("abac"):
            export.add(Sample(second, Host(name)))
    export.close()
    assert export.samples == 3


@pytest.mark.parametrize(
    ("stored", "work_has_left"),
    [
        (Host("n1", status="lost", reason="Job 42 has left it."), True),  # as released versions wrote it
        (Host("n1", status="stale", reason="It is silent, or the selected work has left it."), True),
        (Host("n1", status="lost", reason="In any words.", work_has_left=True), True),
        (Host("n1", status="lost", reason="Connection refused."), False),
    ],
)
def test_a_snapshot_says_whether_the_work_has_left_a_host(stored, work_has_left):
    write([Sample(BEGAN_S, stored)])
    (sample,) = open_recording(FILE).samples()
    assert sample.host == stored._replace(work_has_left=work_has_left)
