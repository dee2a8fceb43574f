"""The monitor on a recording: a file, a demo or the recorder's history."""

import asyncio
import sys
from typing import Any

from gputop.cli.folding import fold_recording
from gputop.cli.printing import print_line, print_result
from gputop.cli.recordings import known_marks, moment_of, recording_of
from gputop.cli.setup import CommandContext
from gputop.cli.sources import scope_of
from gputop.errors import GputopError
from gputop.recording.one_host import first_hosts
from gputop.recording.period import Period
from gputop.recording.playback.player import Player
from gputop.recording.recording import Recording, unknown_interval
from gputop.render.view import View
from gputop.scope import Scope
from gputop.units import duration

LEAD_S = 300  # of a recording, read for one frame or report of a moment in it
PIPED = "The keys need standard input, so this is only the last frame. `gputop replay <(COMMAND)` plays it."
DEMO_START_S = 125  # so that the first frame has graphs and advice
ROLL_CALL_S = 5  # in which the hosts of a recording are counted


def replay(setup: CommandContext, view: View) -> int:
    recording = recording_of(setup, takes_fleet=True)
    if setup.args.at is not None and not setup.wants_screen:
        recording = _leading_up_to(recording, setup.args.at)
    if recording.origin.fleet:
        from gputop.cli.fleet import run_recorded

        return run_recorded(setup, recording)
    if setup.wants_screen:
        # Before the screen opens: write the export, check the pid, and find where the replay ends.
        args = setup.args
        end_s = fold_recording(setup, recording).time_s if args.export or args.pid or args.duration else None
        return asyncio.run(play(setup, view, recording, end_s))
    session = fold_recording(setup, recording, print_line if setup.args.follow else None)
    piped = sys.stdout.isatty() and str(setup.args.file) == "-" and not (setup.args.once or setup.args.json)
    return print_result(setup, view, session, [*recording.notes, *[PIPED] * piped])


def _leading_up_to(recording: Recording, when: str) -> Recording:
    at_s = moment_of(recording, when)
    period = Period(recording, at_s - LEAD_S, at_s)
    if next(period.samples(), None) is None:
        raise GputopError("empty-period", f"Nothing was recorded in the {duration(LEAD_S)} before {when}.")
    return period


def _player(setup: CommandContext, recording: Recording, end_s: float | None) -> Player[Any]:
    if not recording.origin.fleet:
        return Player(recording, scope_of(setup), setup.session(recording.origin), end_s, known_marks(recording))
    from gputop.advisor.fleet.fleet import fleet_marks

    hosts = max(len(first_hosts(recording, ROLL_CALL_S)), 1)
    return Player(recording, Scope(), setup.fleet(recording.origin), end_s, marks_of=fleet_marks, hosts=hosts)


async def play(setup: CommandContext, view: View, recording: Recording, end_s: float | None) -> int:
    from gputop.cli.screen import show

    if recording.origin.interval_unknown:
        raise unknown_interval("a replay")
    player = _player(setup, recording, end_s)
    player.speed = setup.args.speed or 1
    if setup.args.at is not None:
        player.toggle_pause()
        player.seek(moment_of(recording, setup.args.at) - player.began_s)
    elif setup.args.demo is not None:
        player.seek(DEMO_START_S)
    return await show(setup, view, player)
