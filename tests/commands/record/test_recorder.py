import contextlib
import json
import os
import resource
import shutil
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gputop.collectors import live
from gputop.collectors.host import cgroups
from gputop.collectors.host.cgroups import OomKills
from gputop.commands.record.alerts import AlertCommand, Alerts
from gputop.commands.record.idle_backoff import IdleBackoff
from gputop.commands.record.recorder import Recorder
from gputop.config import Config
from gputop.errors import GputopError
from gputop.recording.recorder.folder import recorder_in, segments_in
from gputop.recording.recorder.history import RecordedHistory
from gputop.recording.recorder.journal import Entry
from gputop.recording.recorder.timeline import place_segments
from gputop.recording.recorder.writer import Writer
from gputop.samples import Event, Origin
from scripts.simulate import RTX4090, START_S, Work, level, simulate
from tests.support import MIB, edited, fold

FOLDER = Path("state/history")
ALERT = Entry(START_S, "xid", "warning", "$(touch hit); `touch hit`")


@cache
def busy(seconds, interval_s=1, gpus=1):
    return list(
        simulate(RTX4090, gpus, [Work("python a.py", level(97), level(9000), range(gpus))], seconds, interval_s)
    )


@contextlib.contextmanager
def writing(budget_bytes=1e9):
    said = []
    with contextlib.closing(Writer(FOLDER, budget_bytes, Origin(simulated=True), said.append)) as writer:
        yield writer, said


def record(samples):
    told = []
    with writing() as (writer, _):
        recorder = Recorder(lambda: fold([], mute=("power-cap", "gpu-upgrade")), writer, told.append)
        for sample in samples:
            recorder.add(sample)
        recorder.finish()
    return told


def history():
    return RecordedHistory(place_segments(FOLDER))


def times():
    return [sample.time_s for sample in history().samples()]


def eases(samples):
    """For each sample: whether the recorder is then at ease, and whether its rules ran."""
    with writing() as (writer, _):
        recorder, seen = Recorder(lambda: fold([]), writer, lambda _: None), []
        for sample in samples:
            before = recorder.session.observations
            recorder.add(sample)
            seen.append((recorder.session.is_idle, recorder.session.observations is not before))
    return list(zip(*seen))


def test_a_steady_job_puts_the_recorder_at_ease_and_its_rules_then_run_every_15_s():
    is_idle, ran = eases(busy(240))
    assert not any(is_idle[:10]) and all(is_idle[120:])
    assert sum(ran[120:240]) == 8


def test_a_recorder_with_a_long_interval_is_never_at_ease():
    session, backoff = fold(samples := busy(240), interval=5), IdleBackoff()
    for sample in busy(270)[len(samples) :]:
        session.add(sample)
        assert not backoff.update(session)


@pytest.mark.parametrize(
    "change", [{"memory_used_bytes": 9300 * MIB}, {"util_pct": 0}, {"throttle_mask": 0x40}, {"memory_used_bytes": None}]
)
def test_a_change_ends_the_recorders_ease_within_two_readings(change):
    is_idle, _ = eases(edited(busy(240), lambda t: change if t >= 200 else None))
    assert is_idle[199] and not any(is_idle[201:209])


async def test_a_collector_at_ease_reads_processes_a_fifth_as_often(monkeypatch):
    collector, reads = live.LiveCollector(live.NO_DRIVERS, None), []
    monkeypatch.setattr(live, "PROCESSES_EVERY_S", 1900)
    monkeypatch.setattr(live, "time", clock := SimpleNamespace(time=time.time))
    monkeypatch.setattr(OomKills, "any_new", lambda _: reads.append(second))
    for second in range(20):
        clock.monotonic, collector.is_idle = lambda at=second: 1000 * at, 4 < second < 17
        await collector.sample()
    assert reads == [0, 2, 4, 14, 17, 19]


def test_a_small_budget_holds_after_every_write_and_only_its_own_oldest_files_go():
    FOLDER.mkdir(parents=True)
    (mine := FOLDER / "gputop-20260131-030000.jsonl.gz").write_text("saved with s")
    samples = busy(60, 0.1, gpus=8)
    with writing(100_000) as (writer, said):
        for n, sample in enumerate(samples):
            writer.add(sample)
            if n % 20 == 0:
                writer.note(ALERT._replace(time_s=sample.time_s))
            assert sum(path.stat().st_size for path in FOLDER.iterdir()) <= 100_000
    kept = times()
    assert 50 < len(kept) < len(samples) and kept == [sample.time_s for sample in samples[-len(kept) :]]
    assert (mine.read_text(), said) == ("saved with s", [])
    assert len(list(FOLDER.glob("*.events.jsonl"))) <= len(list(FOLDER.glob("*Z.jsonl.gz")))


@pytest.mark.parametrize("umask", [0, 0o277])
def test_what_it_makes_is_private_whatever_the_umask(umask):
    before = os.umask(umask)
    try:
        record([busy(9)[0]._replace(events=(Event("xid", 0, 79),))])
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (FOLDER.parent, FOLDER)] == [0o700] * 2
    assert [path.stat().st_mode & 0o777 for path in FOLDER.iterdir()] == [0o600] * 3


def test_one_recorder_holds_a_folder_even_after_it_was_deleted():
    with writing() as (writer, said):
        writer.add(busy(9)[0])
        shutil.rmtree(FOLDER)
        for sample in busy(9)[1:]:
            writer.add(sample)
        with pytest.raises(GputopError, match=f"already .pid {os.getpid()}"), writing():
            pass
    assert (recorder_in(FOLDER), said, len(times())) == (None, [], 8)


def test_a_restart_at_the_very_same_time_overwrites_nothing():
    record(busy(9))
    first = segments_in(FOLDER)[0].path.read_bytes()
    record(busy(9))
    assert segments_in(FOLDER)[0].path.read_bytes() == first and len(times()) == 20


def test_a_suspension_and_a_clock_set_back_lose_nothing():
    steps_s = [0] * 3 + [86400] * 3 + [40000] * 4
    record(sample._replace(time_s=sample.time_s + step_s) for sample, step_s in zip(busy(9), steps_s))
    assert len(segments_in(FOLDER)) == 3
    assert len(set(times())) == 10 and times() == sorted(times())
    assert (times()[0], times()[-1]) == (START_S, pytest.approx(START_S + 40009, abs=0.01))


def test_a_full_disk_gives_one_warning_and_recording_resumes_with_what_happened_meanwhile():
    limits, samples = resource.getrlimit(resource.RLIMIT_FSIZE), busy(300)
    with writing() as (writer, said):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            for sample in samples[:250]:
                writer.add(sample)
            writer.note(ALERT._replace(time_s=samples[249].time_s))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert len(said) == 1 and "File too large" in said[0]
        for sample in samples[250:]:
            writer.add(sample)
    assert len(said) == 2 and said[1].startswith("Recording again")
    whole = history()
    assert [s.time_s for s in whole.samples()][-48:] == [sample.time_s for sample in samples[-48:]]
    assert (times()[0], whole.notes, len(whole.entries()), len(whole.gaps(START_S))) == (START_S, [], 1, 0)
    assert len(whole.gaps(whole.end_s())) == 1


def test_a_finding_is_news_as_it_begins_and_as_it_gets_worse_but_not_as_its_figures_change():
    leak = Work("python leak.py", level(95), lambda t: 4000 + 14 * t, start_s=20, end_s=1450)
    told = record(simulate(RTX4090, 1, [leak], 1470, 2))
    assert [(entry.kind, entry.rule, entry.severity) for entry in told] == [
        ("job-start", None, "info"),
        ("advice", "memory-leak", "warning"),
        ("advice", "memory-pressure", "warning"),
        ("advice", "memory-pressure", "critical"),
        ("job-end", None, "info"),
        ("out-of-memory", "memory-pressure", "critical"),
    ]
    warning = next(entry for entry in told if entry.rule == "memory-leak")
    assert (warning.command, warning.gpus) == ("python leak.py", (0,)) and warning.evidence and warning.action
    assert history().entries() == sorted(told, key=lambda entry: entry.time_s)


def test_an_xid_at_every_reading_is_counted_rather_than_told_each_time():
    told = record(sample._replace(events=(Event("xid", 0, 13),)) for sample in busy(700, 4))
    xids = [entry for entry in told if entry.kind == "xid"]
    assert len(xids) == 4 and sum(1 + entry.repeats for entry in xids) == 176
    assert sum(entry.rule == "gpu-fault" for entry in told) == 1


def test_the_alert_is_only_ever_input_and_a_storm_runs_the_command_a_few_times():
    said = []
    with contextlib.closing(Alerts(Config(alert_command="cat >> alerts"), said.append)) as alerts:
        for entry in [ALERT._replace(severity="suggestion"), *[ALERT] * 100, ALERT._replace(severity="critical")]:
            alerts.send(entry)
    sent = [json.loads(line) for line in Path("alerts").read_text().splitlines()]
    assert [alert["severity"] for alert in sent] == ["warning"] * 12 + ["critical"]
    assert sent[0]["title"] == ALERT.title and not Path("hit").exists()
    assert len(said) == 1 and "too many" in said[0]


def test_a_command_that_hangs_is_ended_with_its_children_and_holds_nothing_up():
    said, config = [], Config(alert_command="echo $$ > pid; sleep 60 & echo $! > child; wait", alert_timeout_s=0.5)
    with contextlib.closing(Alerts(config, said.append)) as alerts:
        alerts.send(ALERT)
        assert said == []
    assert "ended after 0.5 s" in said[0] and not psutil.pid_exists(int(Path("pid").read_text()))
    with contextlib.suppress(psutil.NoSuchProcess):  # the orphan is init's to reap
        child, deadline_s = psutil.Process(int(Path("child").read_text())), time.monotonic() + 10
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline_s


@pytest.mark.parametrize(("command", "problem"), [("exit 3", "exited with 3"), (("./absent",), "No such file")])
def test_a_command_that_fails_says_how(command, problem):
    assert problem in AlertCommand(Config(alert_command=command)).run(ALERT)


@pytest.mark.parametrize("follows", [False, True])
async def test_samples_count_a_suspension_and_summer_time_but_only_the_recorders_follow_a_set_clock(
    follows, monkeypatch
):
    clocks = {"wall": 1774740000, "up": 50}  # 2026-03-28 23:20 UTC, the night on which Berlin's summer time began
    monkeypatch.setattr(time, "time", lambda: clocks["wall"])
    monkeypatch.setattr(time, "clock_gettime", lambda which: clocks["up"] if which == time.CLOCK_BOOTTIME else 50)
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    try:
        collector, seen = live.LiveCollector(live.NO_DRIVERS, None, follows), []
        for wall_s, up_s in ((0, 0), (7200, 7200), (-600, 1)):
            clocks["wall"], clocks["up"] = clocks["wall"] + wall_s, clocks["up"] + up_s
            sample = await collector.sample()
            seen.append((sample.time_s - 1774740000, sample.host.utc_offset_s))
    finally:
        monkeypatch.undo()
        time.tzset()
        live.boot_s.cache_clear()
    assert seen == [(0, 3600), (7200, 7200), (6600 if follows else 7201, 7200)]


async def test_a_kill_for_want_of_memory_is_one_event(monkeypatch):
    monkeypatch.setattr(cgroups, "MOUNT", Path("absent"))
    monkeypatch.setattr(cgroups, "VMSTAT", vmstat := Path("vmstat"))
    vmstat.write_text("pgfault 7\noom_kill 4\n")
    collector, events = live.LiveCollector(live.NO_DRIVERS, None, False), []
    for kills in (4, 5, 5):
        vmstat.write_text(f"pgfault 9\noom_kill {kills}\n")
        events.append((await collector.sample(with_processes=True)).events)
    assert events == [(), (Event("oom-kill"),), ()]


def test_a_slurm_job_or_a_container_counts_only_its_own_kills():
    job = "system.slice/slurmstepd.scope/job_7"
    assert cgroups.oom_counters(f"0::/{job}/step_0/user", Path("m"))[0] == Path("m", job, "memory.events")
    job = "system.slice/slurmstepd.scope/sEKNKTV3WPV500"
    assert cgroups.oom_counters(f"0::/{job}/step_0/user", Path("m"))[0] == Path("m", job, "memory.events")
    assert Path("m/memory/memory.oom_control") in cgroups.oom_counters("4:memory:/docker/abc", Path("m"))
    Path("m/memory/user.slice").mkdir(parents=True)
    assert Path("m/memory/memory.oom_control") not in cgroups.oom_counters("4:memory:/user.slice", Path("m"))


def test_a_recorder_that_boots_with_a_slow_clock_leaves_the_history_as_it_was_dated():
    samples = busy(60)
    record(samples[:40])
    record([*(sample._replace(time_s=sample.time_s - 600) for sample in samples[45:50]), *samples[50:]])
    right = [sample.time_s for sample in samples]
    assert (times()[:40], times()[45:]) == (right[:40], right[50:])


def test_a_recorder_that_starts_over_its_budget_says_what_it_deletes():
    samples = busy(60, 0.1, gpus=8)
    record(samples[:-1])
    with writing(20_000) as (writer, said):
        writer.add(samples[-1])
    assert "over the disk budget. Deleted the oldest 1 of its 1 segment" in said[0]
