"""Run the monitor on a recording: a file, a demo or the recorder's history."""

import asyncio
import sys
from typing import Any

from gputop.cli import garbage
from gputop.cli.context import CommandContext
from gputop.cli.from_recording import recording_of, time_in_recording
from gputop.cli.host_printing import print_report_line, print_result
from gputop.cli.read_recording import fold_recording
from gputop.cli.watching import scope_of
from gputop.errors import GputopError
from gputop.recording.one_host import first_hosts
from gputop.recording.period import Period
from gputop.recording.playback.player import Player
from gputop.recording.recorder.history import RecordedHistory
from gputop.recording.recording import Recording, unknown_interval
from gputop.render.view import View
from gputop.scope import Scope
from gputop.units import duration

LEAD_IN_S = 300  # how much of a recording is read, up to --at, to print a frame or a report of that moment
DEMO_START_S = 125  # so that the first frame has graphs and advice
COUNT_HOSTS_FOR_S = 5  # a fleet's hosts are counted in this much of the recording's start
PIPED_NOTE = "The keys need standard input, so this is only the last frame. `gputop replay <(COMMAND)` plays it."


def replay(context: CommandContext, view: View) -> int:
    """Play the recording that the flags name on the screen, or print its result. Return the exit status."""
    recording = recording_of(context, takes_fleet=True)
    if not context.wants_screen:
        return _print_recording(context, view, recording)
    end_s = _read_ahead(context, recording)
    if recording.origin.attached_pid:
        view.page = "job"  # as when it was recorded
    return asyncio.run(_play(context, view, recording, end_s))


def _print_recording(context: CommandContext, view: View, recording: Recording) -> int:
    """Print the recording as it stands at its end, or at --at. Return the exit status."""
    args = context.args
    if args.at is not None:
        recording = _lead_in_to(recording, args.at)
    if recording.origin.fleet:
        from gputop.cli.fleet import print_recorded_fleet

        return print_recorded_fleet(context, recording)
    session = fold_recording(context, recording, print_report_line if args.follow else None)
    notes = list(recording.notes)
    expected_a_screen = sys.stdout.isatty() and not (args.once or args.json)
    if expected_a_screen and str(args.file) == "-":
        notes.append(PIPED_NOTE)
    return print_result(context, view, session, notes)


def _lead_in_to(recording: Recording, at_text: str) -> Recording:
    """Return the last minutes of the recording before the time that --at gives."""
    at_s = time_in_recording(recording, at_text)
    period = Period(recording, at_s - LEAD_IN_S, at_s)
    if next(period.samples(), None) is None:
        raise GputopError("empty-period", f"Nothing was recorded in the {duration(LEAD_IN_S)} before {at_text}.")
    return period


def _read_ahead(context: CommandContext, recording: Recording) -> float | None:
    """Read the recording before the screen opens, if that is needed to write --export, check -p or apply --duration.

    Return the time at which the replay ends, or None if the recording was not read.
    """
    args = context.args
    if not (args.export or args.pid or args.duration):
        return None
    if recording.origin.fleet:
        from gputop.cli.fleet import fold_fleet

        return fold_fleet(context, recording).time_s
    return fold_recording(context, recording).time_s


async def _play(context: CommandContext, view: View, recording: Recording, end_s: float | None) -> int:
    """Open the screen on the recording, paused at --at if that is given, and return the exit status."""
    with garbage.paused():
        from gputop.cli.screen import show

    if recording.origin.interval_unknown:
        raise unknown_interval("a replay")
    player = _new_player(context, recording, end_s)
    player.speed = context.args.speed or 1
    if context.args.at is not None:
        player.toggle_pause()
        player.seek(time_in_recording(recording, context.args.at) - player.began_s)
    elif context.args.demo is not None:
        player.seek(DEMO_START_S)
    return await show(context, view, player)


def _new_player(context: CommandContext, recording: Recording, end_s: float | None) -> Player[Any]:
    """Return a player that replays the recording up to `end_s`, set up for one host or for several."""
    if recording.origin.fleet:
        from gputop.advisor.fleet.fleet import fleet_marks

        hosts = max(len(first_hosts(recording, COUNT_HOSTS_FOR_S)), 1)
        return Player(recording, Scope(), context.new_fleet(recording.origin), end_s, marks_of=fleet_marks, hosts=hosts)
    # Marks are the events on the timeline. `gputop record` lists them in its journal, but any other recording must be
    # scanned for them.
    marks = recording.known_marks() if isinstance(recording, RecordedHistory) else None
    return Player(recording, scope_of(context), context.new_session(recording.origin), end_s, marks)
