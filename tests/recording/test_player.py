"""Seeking in recordings that are too long to fold on the way."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from gputop.collectors.files import open_recording
from gputop.recording.playback import player as playing
from gputop.recording.playback.player import Player
from gputop.recording.snapshot.export import Export
from gputop.render.json_report.host import report
from gputop.samples import Device, Event, Gpu, Host, Origin, Reading, Sample
from gputop.scope import Scope
from tests.support import fold

BEGAN_S = 1_800_000_000


def recorded(seconds, origin=None):
    """Its power is its time, and it has an Xid at 700 s."""
    export = Export(Path("run.jsonl.gz"), origin or Origin())
    for t in seconds:
        gpu = Gpu(Device(0), Reading(util_pct=0, power_w=1 + t / 100))
        export.add(Sample(BEGAN_S + t, Host(), (gpu,), events=(Event("xid", 0, 79),) * (t == 700)))
    export.close()
    return open_recording(Path("run.jsonl.gz"))


@contextlib.asynccontextmanager
async def paused(recording, **options):
    """Gives the player, and what each of its frames showed once it had stopped seeking."""
    player, frames = Player(recording, Scope(), fold([], recording.origin), **options), []
    player.toggle_pause()

    def changed():
        if not player.seeking:
            frames.append((player.session.time_s - BEGAN_S, player.session.samples))

    task = asyncio.create_task(player.play(changed))
    try:
        yield player, frames
    finally:
        task.cancel()


async def until(condition):
    for _ in range(3000):
        if condition():
            return
        await asyncio.sleep(0.01)
    pytest.fail("it never came about")


@pytest.mark.parametrize("origin", [Origin(), Origin(log_format="nvidia-smi-csv")])
async def test_a_far_seek_shows_the_last_minutes_first_and_then_the_whole_past(origin):
    recording = recorded(range(1500), origin)
    async with paused(recording) as (player, frames):
        player.seek(1200)
        await until(lambda: frames and not player.is_partial and player.surveyed_share == 1)
    assert frames[0] == (1200, playing.QUICK_READINGS)
    assert report(player.session) == report(
        fold([s for s in recording.samples() if s.time_s <= BEGAN_S + 1200], origin)
    )
    assert [(mark.time_s - BEGAN_S, mark.text) for mark in player.marks if mark.kind == "xid"] == [
        (700, "Xid 79 on GPU 0: it fell off the bus")
    ]


async def test_with_its_marks_known_only_a_bounded_past_is_ever_read(monkeypatch):
    monkeypatch.setattr(playing, "BACKFILL_READINGS", 500)
    async with paused(recorded(range(1500)), known_marks=[]) as (player, _):
        player.seek(1400)
        await until(lambda: player.session.samples == 500)
        await asyncio.sleep(0.1)
    assert (player.session.samples, player.session.time_s - BEGAN_S, player.marks) == (500, 1400, [])


async def test_a_hole_can_be_crossed_both_ways():
    async with paused(recorded([*range(100), *range(90_000, 90_100)]), known_marks=[]) as (player, frames):
        for position_s, shown_s in ((50_000, 90_000), (50, 50), (90_050, 90_050), (99, 99)):
            player.seek(position_s)
            await until(lambda shown_s=shown_s: frames and frames[-1][0] == shown_s)
        player.speed = 1000
        player.toggle_pause()
        await until(lambda: player.ended)
    assert player.session.time_s == BEGAN_S + 90_099
