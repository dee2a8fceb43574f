import gzip
import hashlib
import json
import stat
from pathlib import Path

import pytest

from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from gputop.output.report import report
from gputop.samples import Event, MigInstance, Origin
from gputop.snapshot.export import Export
from gputop.snapshot.spool import Spool
from scripts.make_demos import FP32, LEAK, PRETRAIN, STARVED
from scripts.simulate import H100, simulate
from tests.support import ROOT, acted_on, fold

FILE = Path("session.gz")
ORIGIN = Origin(simulated=True, usd_per_hour=2.5)


def varied(seconds=200):
    samples = list(simulate(H100, 5, [PRETRAIN._replace(end_s=150), STARVED._replace(gpus=(4,))], seconds))
    first, second, *rest = samples[70].gpus
    odd = first._replace(reading=None, status="lost"), second._replace(mig=(MigInstance(1, profile="1g.10gb"),)), *rest
    samples[70] = samples[70]._replace(gpus=odd, events=(Event("xid", 0, 79),))
    return samples


def exported(samples, close=True):
    export = Export(FILE, ORIGIN)
    for sample in samples:
        export.add(sample)
    if close:
        export.close()
    return export


def rewrite(change):
    FILE.write_bytes(change(gzip.decompress(FILE.read_bytes())))
    return open_recording(FILE)


def test_every_sample_comes_back_exactly_from_any_point():
    samples = varied()
    exported(samples)
    recording = open_recording(FILE)
    assert (recording.origin, list(recording.samples()), recording.notes) == (ORIGIN, samples, [])
    assert list(recording.samples(after_s=samples[130].time_s)) == samples[131:]
    assert recording.end_s() == samples[-1].time_s
    assert stat.S_IMODE(FILE.stat().st_mode) == 0o600


def test_saving_after_hours_gives_the_live_report_with_findings_long_past():
    works = [LEAK._replace(memory_mib=lambda t: 50_000 + 60 * t, end_s=500), FP32._replace(start_s=900)]
    samples, spool = list(simulate(H100, 1, works, 3 * 3600)), Spool(ORIGIN, 1e8)
    for sample in samples:
        spool.add(sample)
    assert spool.saver()(FILE) == (pytest.approx(3 * 3600, abs=0.1), 0)
    recording = open_recording(FILE)
    replayed = fold(recording.samples(), recording.origin)
    assert report(replayed) == report(fold(samples, ORIGIN)) and not recording.notes
    assert {"memory-pressure", "precision"} <= set(acted_on(replayed))


def test_past_its_budget_the_spool_drops_the_oldest_and_says_how_much():
    samples, spool = list(simulate(H100, 1, [FP32], 3000)), Spool(ORIGIN, 40_000)
    for sample in samples:
        spool.add(sample)
    saved = spool.saver()(FILE)
    assert 0 < saved.dropped_s < 3000 and 25_000 < FILE.stat().st_size < 45_000
    assert list(open_recording(FILE).samples()) == samples[round(saved.dropped_s) :]


def test_an_hour_of_eight_busy_gpus_takes_a_24th_of_40_mb():
    exported(simulate(H100, 8, [PRETRAIN._replace(gpus=range(8), start_s=0)], 3600))
    assert FILE.stat().st_size < 40e6 / 24


def test_a_recording_that_was_killed_opens_up_to_its_last_seconds():
    samples = varied(100)
    still_open = exported(samples, close=False)
    recording = open_recording(FILE)
    read = list(recording.samples())
    assert len(read) >= 96 and read == samples[: len(read)] and "cut short" in recording.notes[0]
    still_open.close()


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        (b'"ml"', b'"me"', "checksum"),
        (b'"lost"', b"404", "damaged at line 72"),
        (b'"profile":"1g.10gb"', b'"profile":7', "profile cannot be 7"),
    ],
)
def test_a_changed_file_says_so(old, new, note):
    exported(varied())
    recording = rewrite(lambda text: text.replace(old, new))
    assert len(list(recording.samples())) >= 70 and note in recording.notes[0]


def test_someone_elses_file_cannot_carry_terminal_escapes():
    exported(varied(80))
    recording = rewrite(lambda text: text.replace(b"torchrun", rb"\u001b[2J"))
    assert list(recording.samples())[-1].processes[0].command.startswith(r"\x1b[2J")


def test_unknown_fields_are_ignored_and_a_newer_version_is_refused_by_name():
    samples = varied(80)
    exported(samples)
    assert list(rewrite(lambda text: text.replace(b'"index":', b'"new":1,"index":')).samples()) == samples
    FILE.write_bytes(FILE.read_bytes().replace(b"snapshot/1", b"snapshot/2"))
    with pytest.raises(GputopError, match="snapshot/2"):
        open_recording(FILE)


def test_the_first_released_format_still_opens():
    recording = open_recording(ROOT / "tests/snapshot/released/v1-simulated.jsonl.gz")
    session = fold(recording.samples(), recording.origin)
    assert not recording.notes and session.samples == 91 and session.tracks[4].price.usd_per_hour == 2.5
    assert session.tracks[0].memory_used_bytes_max == 70 * 2**30 and session.events[0][1].code == 79
    assert acted_on(session)["input-starved"].suggest["workers"] > 2


def test_the_demos_are_what_their_manifest_says_and_are_marked_simulated():
    manifest = json.loads((ROOT / "snapshots/manifest.json").read_text())
    assert {entry["file"] for entry in manifest} == {path.name for path in ROOT.glob("snapshots/*.gz")}
    for entry in manifest:
        path = ROOT / "snapshots" / entry["file"]
        assert (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()) == (entry["bytes"], entry["sha256"])
        assert open_recording(path).origin.simulated and entry["simulated"]
