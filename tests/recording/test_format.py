import gzip
import hashlib
import json
import stat
import tracemalloc
import zlib
from pathlib import Path

import psutil
import pytest

from gputop import __version__
from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from gputop.recording.snapshot import reader
from gputop.recording.snapshot.export import Export
from gputop.recording.spool import FILES, Spool
from gputop.render.json_report.host import report
from gputop.samples import Event, MigInstance, Origin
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


def exported(samples, close=True, origin=ORIGIN):
    export = Export(FILE, origin, overwrite=True)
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


def test_the_spool_holds_no_more_descriptors_once_it_is_full():
    spool, before, held = Spool(ORIGIN, 20_000), psutil.Process().num_fds(), []
    for sample in simulate(H100, 1, [FP32], 6000):
        spool.add(sample)
        held.append(psutil.Process().num_fds() - before)
    assert spool.saver()(FILE).dropped_s > 3000 and 1 < max(held) <= FILES


def test_an_hour_of_eight_busy_gpus_takes_a_24th_of_40_mb():
    exported(simulate(H100, 8, [PRETRAIN._replace(gpus=range(8), start_s=0)], 3600))
    assert FILE.stat().st_size < 40e6 / 24


@pytest.mark.parametrize("interval_s", [0.1, 1, 1.9, 2, 2.5, 3, 3.9, 10])
def test_a_kill_just_before_any_tick_loses_under_five_seconds(interval_s):
    export, (first, *_) = Export(FILE, ORIGIN), varied(71)
    for tick in range(45):
        export.add(first._replace(time_s=1000 + tick * interval_s))
        recording = open_recording(FILE)
        lost_s = 1000 + tick * interval_s - recording.end_s()
        assert (lost_s == 0 or lost_s + interval_s < 4.1) and "cut short" in recording.notes[0]  # a tick can be late
    export.close()
    assert len(list(recording.samples())) == 45 and not recording.notes


@pytest.mark.parametrize(
    "saved",
    [bytes, gzip.decompress, lambda data: gzip.compress(gzip.decompress(data)), lambda data: data[:-1500]],
    ids=["as written", "plain", "gzipped anew", "cut"],
)
def test_seeking_parses_only_the_minute_that_it_lands_in(saved, monkeypatch):
    samples = list(simulate(H100, 1, [FP32], 900))
    exported(samples)
    FILE.write_bytes(saved(FILE.read_bytes()))
    recording, parsed, parse = open_recording(FILE), [], reader.parse
    kept = list(recording.samples())
    assert kept == samples[: len(kept)] and len(kept) > 800 and recording.read_share() == 1
    monkeypatch.setattr(reader, "parse", lambda text: parsed.append(text) or parse(text))
    early, late = recording.samples(samples[100].time_s), recording.samples(samples[700].time_s)
    assert [next(early), next(late), next(early)] == [samples[101], samples[701], samples[102]]
    assert recording.end_s() == kept[-1].time_s and len(parsed) < 3 * 62


def test_the_share_that_was_read_follows_the_latest_pass_and_unchanged_parts_stay_the_same_objects():
    samples = varied()
    exported(samples)
    recording = open_recording(FILE)
    assert recording.read_share() is None
    read = [(sample, recording.read_share()) for sample in recording.samples()]
    assert 0.2 < read[10][1] < 0.4 < read[100][1] < 0.7
    (one, _), (other, _) = read[100], read[130]
    assert one.host is other.host and one.processes[0] is other.processes[0]
    assert one.gpus[0].device is other.gpus[0].device and one.gpus[0].health is other.gpus[0].health


def test_a_damaged_minute_is_shown_up_to_the_damage():
    samples = list(simulate(H100, 1, [FP32], 55))
    exported(samples)
    data = bytearray(FILE.read_bytes())
    data[len(data) * 3 // 4] ^= 0x10
    FILE.write_bytes(data)
    recording = open_recording(FILE)
    read = list(recording.samples())
    assert 25 < len(read) < 45 and read == samples[: len(read)] and recording.end_s() == read[-1].time_s
    assert f"damaged at line {len(read) + 2}" in recording.notes[0]


def test_a_damaged_minute_without_line_crcs_is_not_shown_at_all():
    data = bytearray((ROOT / "tests/recording/released/v1-simulated.jsonl.gz").read_bytes())
    data[-1000] ^= 1
    FILE.write_bytes(data)
    recording = open_recording(FILE)
    assert len(list(recording.samples())) == 60 and "damaged at line 62" in recording.notes[0]


def test_files_joined_with_cat_are_read_on_or_say_why_not():
    samples = varied(250)

    def part(samples, origin=ORIGIN):
        exported(samples, origin=origin)
        return FILE.read_bytes()

    first, second = part(samples[:120]), part(samples[120:])
    elsewhere = part(sample._replace(host=sample.host._replace(name="other")) for sample in samples[120:])
    for data, shown, note in [
        (first + second, samples, ""),
        (second + first, samples[120:], "it begins earlier"),
        (first + elsewhere, samples[:120], "it is of another host"),
        (first + part(samples[120:], Origin()), samples[:120], "kind of session"),
    ]:
        FILE.write_bytes(data)
        recording = open_recording(FILE)
        assert list(recording.samples()) == shown and note in "".join(recording.notes)
        assert bool(note) == bool(recording.notes) and recording.end_s() == shown[-1].time_s
        assert list(recording.samples(shown[-9].time_s)) == shown[-8:]


@pytest.mark.parametrize(
    ("line", "times", "note"),
    [
        (b"0" * 2**20, 200, "expands over 200 times"),
        (b"\n" * 2**20, 200, "time stands still|expands"),
        (b'{"t":1890000000}\n' * 2**12, 20, "time stands still"),
        (b"".join(b"%x" % (n * n) for n in range(110_000)), 10, "longer than 8 MiB"),
        (b'{"t":1890000000,"x":' + b"[" * 100_000 + b"\n", 1, "nested too deeply"),
        (b'{"t":1890000000,"x":[' + b"{}," * 10**6 + b"{}]}\n", 1, "over 250,000 values"),
        (b'{"t":1890000000,"readings":[' + b"[]," * 256 + b"[]]}\n", 1, "readings is not a list of at most 256"),
        (b'{"t":1890000000,"usage":[' + b"[1]," * 4096 + b"[1]]}\n", 1, "usage is not a list of at most 4,096"),
    ],
    ids=["bomb", "blank lines", "one instant", "long", "deep", "wide", "GPUs", "processes"],
)
def test_what_would_take_all_the_time_or_memory_is_refused(line, times, note):
    samples = varied(71)[:3]
    exported(samples)
    start, packer = gzip.decompress(FILE.read_bytes()).rpartition(b'{"end"')[0], zlib.compressobj(wbits=31)
    opening, piece = (packer.compress(line) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    whole = opening + piece * (times - 1) if times > 10 else gzip.compress(line, 1) * times
    FILE.write_bytes(gzip.compress(start.replace(b'"crc"', b'"old"')) + whole)
    tracemalloc.start()
    for after_s in (-1, samples[0].time_s, 2e9):
        recording = open_recording(FILE)
        assert sum(1 for _ in recording.samples(after_s)) < 1010
        assert any(each in recording.notes[0] for each in note.split("|"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6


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


def test_what_a_later_minor_version_adds_is_ignored():
    samples = varied(80)
    exported(samples)
    header, *lines, trailer = map(json.loads, gzip.decompress(FILE.read_bytes()).splitlines())
    header |= {"schema": "gputop.snapshot/1.4", "gputop": "9.0", "precision": "fp4", "new": [1]}
    header["columns"]["readings"].insert(0, "new")
    header["columns"]["steps"] = ["new"]
    for line in lines:
        line |= {"steps": [[1]], "readings": [row and [{"new": 1}, *row] for row in line["readings"]]}
        for entry in (*line.get("devices", ()), *line.get("processes", ()), *line.get("events", ())):
            entry["new"] = {"newer": 1}
    text = "".join(json.dumps(line) + "\n" for line in (header, lines[0], {"remark": "new"}, *lines[1:]))
    text = text.replace('"ok"', '"boosted"').replace('"compute"', '"tensor"').encode()
    trailer |= {"new": 1, "bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()}
    FILE.write_bytes(text + json.dumps(trailer).encode())
    recording = open_recording(FILE)
    assert (list(recording.samples()), recording.notes) == (samples, [])
    assert recording.origin == ORIGIN._replace(recorded_by="9.0")


def test_a_newer_major_version_is_refused_by_name():
    exported(varied(71))
    with pytest.raises(GputopError, match="snapshot/12"):
        rewrite(lambda text: text.replace(b"snapshot/1", b"snapshot/12"))


def test_every_released_version_has_a_file_here_that_opens_whole():
    versions = set()
    for path in ROOT.glob("tests/recording/released/*.gz"):
        recording = open_recording(path)
        assert len(list(recording.samples())) > 60 and not recording.notes
        versions.add(recording.origin.recorded_by or __version__)
    assert __version__ in versions


def test_the_first_released_format_still_opens():
    recording = open_recording(ROOT / "tests/recording/released/v1-simulated.jsonl.gz")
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
