"""The monitor and `advise` on several hosts: live, or from a recording."""

import asyncio
import contextlib
import math
import sys
from collections.abc import Callable, Sequence

from gputop import units
from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.session.session import Session
from gputop.cli.checks import with_export
from gputop.cli.folding import PROGRESS_AFTER_S, pacing, skim_note, within
from gputop.cli.judging import goal_of, limit_of
from gputop.cli.progress import Progress
from gputop.cli.remotes import remote_of
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import export_of, until_signalled
from gputop.errors import GputopError
from gputop.recording.live_export import LiveExport
from gputop.recording.recording import PartialNote, Recording
from gputop.render.fleet.notices import silences
from gputop.render.json_report.fleet import fleet_report
from gputop.render.terminal import print_lines, text_width
from gputop.render.text_report import fleet as fleet_text
from gputop.render.view import View
from gputop.watch.fleet import FleetWatch

JITTER_SHARE = 0.05  # of the interval


def run_live(setup: CommandContext) -> int:
    return asyncio.run(_live(setup))


def run_recorded(setup: CommandContext, recording: Recording) -> int:
    if not setup.wants_screen:
        return _print_result(setup, fold_fleet(setup, recording), recording.notes)
    from gputop.cli.replay import play

    # Before the screen opens: write the export, and find where the replay ends.
    end_s = fold_fleet(setup, recording).time_s if setup.args.export or setup.args.duration else None
    return asyncio.run(play(setup, View(), recording, end_s))


def fold_fleet(setup: CommandContext, recording: Recording, each: Callable[[Session], None] | None = None) -> Fleet:
    """Read a recording to its end. `each` is given a host's session after each of its samples."""
    args, notes = setup.args, list[str]()
    fleet, live_export, follow = setup.fleet(recording.origin), LiveExport(notes), _follower(setup, [])
    live_export.start(lambda: export_of(setup, fleet.origin))
    with pacing(setup, recording) as keep_pace:
        for sample in within(args.duration, recording.samples()):
            if args.follow and fleet.samples:
                follow(fleet, sample.time_s)
            live_export.add(sample)
            fleet.add(sample)
            if each:
                each(fleet.sessions[sample.host.name or ""])
            keep_pace(fleet)
    if fleet.skim and fleet.first.tracks:
        notes.append(skim_note(fleet.skim.gap * fleet.first.tracks[0].history.interval_s))
    fleet.stop_skimming()
    live_export.close()
    if args.export and not live_export.export:  # unlike a live session, a recording can be read again
        raise GputopError("cannot-write", notes[0])
    recording.notes = [*recording.notes, *notes]
    if not fleet.samples:
        raise GputopError("bad-file", " ".join([f"{args.file or 'That period'} holds no samples.", *recording.notes]))
    if args.follow:
        follow(fleet, math.inf)
    return fleet


def _follower(setup: CommandContext, notes: list[str]) -> Callable[[Fleet, float], None]:
    """A function that prints a report if one is due by then: hosts come one by one, and a line has them all."""
    due_s, interval_s = -math.inf, setup.config.interval

    def follow(fleet: Fleet, time_s: float) -> None:
        nonlocal due_s
        while notes:
            print(f"gputop: {notes.pop(0)}", file=sys.stderr)
        if time_s >= max(due_s, fleet.time_s) and (time_s > fleet.time_s or not setup.args.file):
            due_s = time_s + interval_s * (1 - JITTER_SHARE)
            print_json(fleet_report(fleet, brief=True), one_line=True)

    return follow


async def _live(setup: CommandContext) -> int:
    watch, status = await FleetWatch.start(remote_of(setup), setup.fleet), None
    try:
        watch.live_export.start(lambda: export_of(setup, watch.fleet.origin))
        if setup.wants_screen:
            from gputop.cli.screen import monitor

            duration_s = math.inf if setup.args.duration is None else setup.args.duration
            status = await monitor(setup, View(), watch, duration_s)
        else:
            with Progress(setup.look, math.inf if setup.args.follow else PROGRESS_AFTER_S) as progress:
                await until_signalled(_watch(setup, watch, progress))
    finally:
        await watch.close()
    return with_export(_print_result(setup, watch.fleet, watch.notes) if status is None else status, watch.live_export)


async def _watch(setup: CommandContext, watch: FleetWatch, progress: Progress) -> None:
    args, fleet, follow = setup.args, watch.fleet, _follower(setup, watch.notes)
    endless = args.follow or (args.export == "-" and not args.once)
    judges = (args.command == "advise" or args.fail_on) and not args.follow
    limit_s = limit_of(setup) if judges or args.duration is not None else math.inf if endless else 0
    look_s, past_s = -math.inf, None
    async with contextlib.aclosing(watch.samples()) as samples:
        async for _ in samples:
            if not watch.is_complete and not (args.follow and watch.is_under_way):
                progress.show(None, "Connecting")
                continue
            if past_s is None and args.prometheus and args.duration is not None:  # it begins with its last minutes
                limit_s += (past_s := fleet.duration_s)
            if args.follow:
                follow(fleet, fleet.time_s)
            if fleet.duration_s >= limit_s:
                return
            if fleet.time_s >= look_s and limit_s < math.inf:
                look_s, heard = fleet.time_s + 1, (s for s in fleet.sessions.values() if s.host.status == "ok")
                goals = [goal_of(session, limit_s) for session in heard] if args.duration is None else []
                goal_s, awaited = max(goals, default=(limit_s, "Watching"))
                if not goal_s:
                    return
                times = f"{units.elapsed(fleet.duration_s)} of {units.elapsed(goal_s)}"
                progress.show(fleet.duration_s / goal_s, f"{times}  Ctrl-C reports now. {awaited}")


def _print_result(setup: CommandContext, fleet: Fleet, notes: Sequence[str]) -> int:
    args = setup.args
    if args.follow or args.export == "-":
        sys.stderr.writelines(f"gputop: {note}\n" for note in notes)
    elif args.json:
        print_json(fleet_report(fleet, notes))
    else:
        draw = fleet_text.summary if args.command == "advise" or args.fail_on else fleet_text.frame
        print_lines(draw(fleet, notes, text_width()), setup.look)
    return fleet_status(setup, fleet, notes)


def fleet_status(setup: CommandContext, fleet: Fleet, notes: Sequence[str]) -> int:
    """A check cannot pass a host that it does not see."""
    unseen = [PartialNote(notice.sentence) for notice in silences(fleet)] if setup.args.fail_on else []
    return setup.exit_status(*fleet.sessions.values(), notes=[*notes, *unseen])
