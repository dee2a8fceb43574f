import json
import time
from functools import cache
from pathlib import Path

import pytest

from gputop.cli.main import main
from gputop.recording.recorder.folder import Segment, default_folder
from gputop.recording.recorder.history import RecordedHistory
from gputop.recording.recorder.journal import Entry
from gputop.recording.recorder.timeline import place_segments
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin
from scripts.simulate import H100, Work, level, simulate

NIGHT_S = 1769817600  # 2026-01-31 00:00 UTC


@pytest.fixture
def folder():
    default_folder().mkdir(parents=True)
    return default_folder()


@cache
def a_sample():
    return next(simulate(H100, 1, [Work("python train.py", level(95), level(9000))], 1))


def write(folder, number, times, offset_s=0, finished=True, simulated=False):
    segment = Segment.of(folder, number, times[0])
    export = Export(segment.path, Origin(simulated=simulated))
    for time_s in times:
        export.add(a_sample()._replace(time_s=time_s, host=a_sample().host._replace(utc_offset_s=offset_s)))
    before_the_end = segment.path.read_bytes()
    export.close()
    if not finished:
        segment.path.write_bytes(before_the_end)
    return segment


def hours(folder, n, start_s=NIGHT_S, **options):
    return [write(folder, i + 1, range(start_s + 3600 * i, start_s + 3600 * (i + 1), 300), **options) for i in range(n)]


def times(history, after_s=-1):
    return [sample.time_s for sample in history.samples(after_s)]


def ask(capsys, *argv):
    main([*map(str, argv), "--json"])
    return json.loads(capsys.readouterr().out)


def test_segments_are_one_recording_and_those_left_unfinished_need_no_note(folder):
    hours(folder, 3, finished=False)
    Segment.of(folder, 4, NIGHT_S + 3 * 3600).path.touch()
    history = RecordedHistory(place_segments(folder))
    assert times(history) == list(range(NIGHT_S, NIGHT_S + 3 * 3600, 300))
    assert times(history, NIGHT_S + 6900)[0] == NIGHT_S + 7200
    assert (history.end_s(), history.read_share(), history.notes) == (NIGHT_S + 10500, 1, [])


def test_a_segment_that_is_damaged_or_deleted_meanwhile_is_passed_over_with_a_note(folder):
    segments = hours(folder, 4)
    history = RecordedHistory(place_segments(folder))
    segments[0].path.unlink()
    segments[1].path.write_bytes(bytes(500))
    content = segments[2].path.read_bytes()
    segments[2].path.write_bytes(content[:2000] + bytes(50) + content[2050:])
    assert times(history)[0] == NIGHT_S + 7200 and times(history)[-1] == NIGHT_S + 14100
    deleted, start, middle = history.notes
    assert "deleted" in deleted and segments[1].path.name in start and segments[2].path.name in middle


def test_a_clock_that_was_set_back_loses_no_sample(folder):
    write(folder, 1, [NIGHT_S, NIGHT_S + 10])
    write(folder, 2, [NIGHT_S + 10**8, NIGHT_S + 10**8 + 10]).journal.write_bytes(
        Entry(NIGHT_S + 10**8, "xid", "warning", "Xid 79").as_line()
    )
    write(folder, 3, [NIGHT_S + 100, NIGHT_S + 110])
    history = RecordedHistory(place_segments(folder))
    assert [round(time_s - NIGHT_S) for time_s in times(history)] == [0, 10, 90, 100, 100, 110]
    assert [round(mark.time_s - NIGHT_S) for mark in history.known_marks()] == [90]
    assert "set back" in history.notes[0]


def test_since_counts_back_from_now_and_simulated_history_stays_labelled(folder, capsys):
    hours(folder, 4, int(time.time()) - 4 * 3600 + 100, simulated=True)
    for command in ("replay", "advise"):
        report = ask(capsys, command, "--since", "90m", "--until", "30m")
        assert (report["gpus"][0]["summary"]["samples"], report["simulated"]) == (12, True)


def test_a_time_of_day_is_in_the_clock_that_the_recording_had_then(folder, capsys):
    write(folder, 1, range(NIGHT_S, NIGHT_S + 3600, 300), offset_s=3600)
    write(folder, 2, range(NIGHT_S + 3600, NIGHT_S + 7200, 300), offset_s=7200)
    report = ask(capsys, "advise", "--since", "2026-01-31 01:30", "--until", "03:30")
    assert (report["time_s"], report["duration_s"]) == (NIGHT_S + 5400, 3600)


def test_a_file_is_cut_back_from_its_own_end(folder, capsys):
    path = hours(folder, 1)[0].path
    assert ask(capsys, "advise", path, "--since", "10m")["duration_s"] == 600
    assert ask(capsys, "advise", path, "--since", "00:10", "--until", "00:22")["time_s"] == NIGHT_S + 1200
    message = ask(capsys, "advise", path, "--since", "2026-02-01")["error"]["message"]
    assert "from 2026-01-31 00:00:00 to 2026-01-31 00:55:00" in message


def test_a_log_is_cut_by_its_own_timestamps(capsys):
    rows = (f"2026/01/31 03:{minute:02}:00.000, 50 %\n" for minute in range(30))
    Path("log.csv").write_text("timestamp, utilization.gpu [%]\n" + "".join(rows))
    assert ask(capsys, "advise", "log.csv", "--since", "03:10", "--until", "5m")["duration_s"] == 14 * 60
    Path("log.csv").write_text(Path("log.csv").read_text().replace("2026/01/31 03:05:00.000, 50 %", "noise"))
    assert "Skipped 1 line" in ask(capsys, "advise", "log.csv", "--until", "2026-01-31T03:20Z")["notes"][-1]


def test_with_no_history_or_none_in_the_period_it_says_what_to_do(folder, capsys):
    assert "`gputop record` starts" in ask(capsys, "replay", "--since", "3h")["error"]["message"]
    hours(folder, 1, NIGHT_S - 10**8)
    assert "it runs from 2022-" in ask(capsys, "replay", "--since", "3h")["error"]["message"]
    assert "is not after" in ask(capsys, "replay", "--since", "1h", "--until", "2h")["error"]["message"]


def test_a_journal_gives_the_marks_of_the_period_and_only_as_text(folder):
    lines = [Entry(NIGHT_S + s, "job-start", "info", "Started: \x1b[2J", gpus=(0,)).as_line() for s in (5, 700, 2000)]
    hours(folder, 1)[0].journal.write_bytes(b"".join([b'{"time_s":"x"}\n[]\n', *lines, lines[1][:40]]))
    (mark,) = RecordedHistory(place_segments(folder), NIGHT_S + 600, NIGHT_S + 900).known_marks()
    assert (mark.time_s, mark.gpus, mark.text) == (NIGHT_S + 700, (0,), "Started: \\x1b[2J")


@pytest.mark.parametrize("slow_s", [600, 3600, 10**9])
@pytest.mark.parametrize("records_again", [True, False])
def test_a_clock_that_was_slow_for_a_moment_moves_only_what_it_dated(folder, slow_s, records_again):
    hours(folder, 3)
    right, boot_s = times(RecordedHistory(place_segments(folder))), NIGHT_S + 3 * 3600
    write(folder, 4, [boot_s - slow_s, boot_s - slow_s + 2])
    later = [boot_s + 5, boot_s + 9] if records_again else []
    if later:
        write(folder, 5, later)
    history = RecordedHistory(place_segments(folder))
    found = times(history)
    assert (found[: len(right)], found[len(right) + 2 :]) == (right, later)
    assert len(found) == len(right) + 2 + len(later) and "slow" in history.notes[0]


def test_a_clock_that_was_fast_for_a_moment_moves_only_what_it_dated(folder):
    write(folder, 1, [NIGHT_S, NIGHT_S + 100])
    write(folder, 2, [NIGHT_S + 3700, NIGHT_S + 3702])
    write(folder, 3, [NIGHT_S + 200, NIGHT_S + 900])
    write(folder, 4, [NIGHT_S + 86400])
    found = [round(time_s - NIGHT_S) for time_s in times(RecordedHistory(place_segments(folder)))]
    assert found == [0, 100, 198, 200, 200, 900, 86400]
