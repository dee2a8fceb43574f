"""Run the monitor or `advise` on several hosts, live or from a recording."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence

from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.session.session import Session
from gputop.cli.context import CommandContext, print_json, print_notes
from gputop.cli.exit_status import status_after_export
from gputop.cli.progress import Progress
from gputop.cli.read_recording import PROGRESS_AFTER_S, first_seconds, reading_progress, skim_note
from gputop.cli.remotes import open_remote
from gputop.cli.wait_for_advice import Wait, expected_wait, show_wait, watch_limit_s
from gputop.cli.watching import open_export, until_signalled
from gputop.errors import GputopError
from gputop.recording.live_export import LiveExport
from gputop.recording.recording import PartialNote, Recording
from gputop.render.fleet.notices import silent_host_notices
from gputop.render.json_report.fleet import fleet_report
from gputop.render.terminal import print_lines, text_width
from gputop.render.text_report import fleet as fleet_text
from gputop.render.view import View
from gputop.watch.fleet import FleetWatch

JITTER_SHARE = 0.05  # a report may come this share of the interval early, since samples are not evenly spaced
CHECK_WAIT_EVERY_S = 1  # each check looks at all hosts, which is too costly to do for each host's sample


class _FollowPrinter:
    """Prints the reports of --follow. Hosts' samples arrive one by one, but there is one report an interval."""

    def __init__(self, context: CommandContext) -> None:
        self._interval_s = context.config.interval
        self._reads_file = bool(context.args.file)
        self._due_s = -math.inf

    def print_if_due(self, fleet: Fleet, now_s: float) -> None:
        """Print a JSON report of all hosts if an interval has passed since the last one, by the sample time `now_s`."""
        # In a file, other hosts' samples with the same time may still follow, so wait for a later time.
        is_up_to_date = now_s > fleet.time_s if self._reads_file else now_s >= fleet.time_s
        if is_up_to_date and now_s >= self._due_s:
            self._due_s = now_s + self._interval_s * (1 - JITTER_SHARE)
            print_json(fleet_report(fleet, brief=True), one_line=True)


def print_recorded_fleet(context: CommandContext, recording: Recording) -> int:
    """Read a recording of several hosts to its end, print the result, and return the exit status."""
    fleet = fold_fleet(context, recording)
    return _print_result(context, fleet, recording.notes)


def fold_fleet(context: CommandContext, recording: Recording, each: Callable[[Session], None] | None = None) -> Fleet:
    """Read a recording of several hosts into a new Fleet and return it, serving --export and --follow on the way.

    `each` is called with a host's session after each of that host's samples.
    """
    args = context.args
    notes: list[str] = []
    fleet, follow_printer = context.new_fleet(recording.origin), _FollowPrinter(context)
    live_export = LiveExport(notes)
    live_export.start(lambda: open_export(context, fleet.origin))
    with reading_progress(context, recording) as update_progress:
        for sample in first_seconds(args.duration, recording.samples()):
            if args.follow and fleet.samples:
                follow_printer.print_if_due(fleet, sample.time_s)
            live_export.add(sample)
            fleet.add(sample)
            if each:
                each(fleet.sessions[sample.host.name or ""])
            update_progress(fleet)
    notes += _stop_skimming(fleet)
    live_export.close()
    if args.export and not live_export.export:  # the export failed. Unlike live data, a file can be read again
        raise GputopError("cannot-write", notes[0])
    recording.notes = [*recording.notes, *notes]
    if not fleet.samples:
        raise GputopError("bad-file", " ".join([f"{args.file or 'That period'} holds no samples.", *recording.notes]))
    if args.follow:
        follow_printer.print_if_due(fleet, math.inf)
    return fleet


def _stop_skimming(fleet: Fleet) -> list[str]:
    """End --skim, under which the advice rules ran only now and then, and return a warning if it was in effect."""
    notes = []
    if fleet.skim and fleet.first.tracks:
        notes.append(skim_note(fleet.skim.gap * fleet.first.tracks[0].history.interval_s))
    fleet.stop_skimming()
    return notes


def run_live_fleet(context: CommandContext) -> int:
    """Watch the hosts that the flags name, on the screen or to print a result, and return the exit status."""
    return asyncio.run(_run_live_fleet(context))


async def _run_live_fleet(context: CommandContext) -> int:
    """Connect to the hosts, watch them, and disconnect before any result is printed."""
    args, on_screen = context.args, context.wants_screen
    watch = await FleetWatch.start(open_remote(context), context.new_fleet)
    try:
        watch.live_export.start(lambda: open_export(context, watch.fleet.origin))
        if on_screen:
            from gputop.cli.screen import monitor

            status = await monitor(context, View(), watch, context.duration_s)
        else:
            with Progress(context.appearance, math.inf if args.follow else PROGRESS_AFTER_S) as progress:
                await until_signalled(_watch_without_screen(context, watch, progress))
    finally:
        await watch.close()
    if not on_screen:
        status = _print_result(context, watch.fleet, watch.notes)
    return status_after_export(status, watch.live_export)


async def _watch_without_screen(context: CommandContext, watch: FleetWatch, progress: Progress) -> None:
    """Take the hosts' samples for as long as the output needs. With --follow, print a report each interval.

    That is until --duration has passed or, without it, until the advice rules have had enough readings to decide.
    """
    args, fleet, follow_printer = context.args, watch.fleet, _FollowPrinter(context)
    limit_s = _live_limit_s(context)
    # Prometheus starts with its last few minutes, which must not count towards --duration.
    must_add_backlog = bool(args.prometheus) and args.duration is not None
    next_check_s = -math.inf
    async with contextlib.aclosing(watch.samples()) as samples:
        async for _ in samples:
            # Wait for every host to answer. With --follow, wait only a while for the slow ones.
            if not watch.is_complete and not (args.follow and watch.is_under_way):
                progress.show(None, "Connecting")
                continue
            if must_add_backlog:
                limit_s += fleet.duration_s
                must_add_backlog = False
            if args.follow:
                print_notes(watch.notes)  # at once, because the stream may never end
                watch.notes.clear()
                follow_printer.print_if_due(fleet, fleet.time_s)
            if fleet.duration_s >= limit_s:
                return
            if fleet.time_s >= next_check_s and limit_s < math.inf:
                next_check_s = fleet.time_s + CHECK_WAIT_EVERY_S
                wait = _longest_wait(fleet, limit_s) if args.duration is None else Wait(limit_s)
                if not wait.until_s:  # there is nothing left to wait for
                    return
                show_wait(progress, fleet.duration_s, wait)


def _live_limit_s(context: CommandContext) -> float:
    """Return the longest time to watch without a screen. It is 0 if one sample from each host will do."""
    args = context.args
    if args.duration is not None or (context.wants_advice and not args.follow):
        return watch_limit_s(context)
    is_endless = args.follow or (args.export == "-" and not args.once)
    return math.inf if is_endless else 0


def _longest_wait(fleet: Fleet, limit_s: float) -> Wait:
    """Return the longest time that any answering host must be watched for its advice, or `limit_s` if none answers."""
    waits = [expected_wait(session, limit_s) for session in fleet.sessions.values() if session.host.status == "ok"]
    return max(waits, default=Wait(limit_s))


def _print_result(context: CommandContext, fleet: Fleet, notes: Sequence[str]) -> int:
    """Print a finished fleet session in the form that the flags ask for, and return the exit status."""
    if context.streams_to_stdout:
        print_notes(notes)
    elif context.args.json:
        print_json(fleet_report(fleet, notes))
    elif context.wants_advice:
        print_lines(fleet_text.summary(fleet, notes, text_width(), context.args.verbose), context.appearance)
    else:
        print_lines(fleet_text.frame(fleet, notes, text_width()), context.appearance)
    return fleet_status(context, fleet, notes)


def fleet_status(context: CommandContext, fleet: Fleet, notes: Sequence[str]) -> int:
    """Return the exit status for --fail-on over all hosts. A host that does not answer keeps the check from passing."""
    silent_hosts = (
        [PartialNote(notice.sentence) for notice in silent_host_notices(fleet)] if context.args.fail_on else []
    )
    return context.exit_status(*fleet.sessions.values(), notes=[*notes, *silent_hosts])
