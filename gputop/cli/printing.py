"""The monitor without a screen: one frame, a summary, or JSON."""

import sys
from collections.abc import Sequence

from gputop.advisor.session.session import Session
from gputop.cli.judging import print_summary, watch_until_judged
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import watch_until
from gputop.render.json_report.host import report
from gputop.render.terminal import print_lines, text_width
from gputop.render.text_report import host as host_text
from gputop.render.view import View
from gputop.watch.host import HostWatch

ONCE_S = 0.2  # a second reading, so that one frame has CPU shares and counters


def print_line(session: Session, notes: list[str] | None = None) -> None:
    while notes:  # they are told at once, as the stream may never end
        print(f"gputop: {notes.pop(0)}", file=sys.stderr)
    print_json(report(session, brief=True), one_line=True)


def print_result(setup: CommandContext, view: View, session: Session, notes: Sequence[str]) -> int:
    args = setup.args
    if args.follow or args.export == "-":
        sys.stderr.writelines(f"gputop: {note}\n" for note in notes)
    elif args.json or args.fail_on:
        return print_summary(setup, session, notes)
    else:
        print_lines(host_text.frame(session, view, notes, text_width()), setup.look)
    return setup.exit_status(session, notes=notes)


async def watch_unseen(setup: CommandContext, watch: HostWatch, until_stopped: float) -> None:
    """For as long as what is to be printed needs."""
    args, interval_s = setup.args, setup.config.interval
    if args.follow:
        await watch_until(watch, interval_s, until_stopped, lambda session: print_line(session, watch.notes))
    elif args.fail_on:
        await watch_until_judged(setup, watch)
    elif args.duration is not None or (args.export == "-" and not args.once):
        await watch_until(watch, interval_s, until_stopped)
    else:
        await watch_until(watch, ONCE_S, 0 if args.json else ONCE_S)
        if args.export and not (args.once or args.json):
            watch.notes.append("Off a terminal only one frame is recorded. Give --duration S to record more.")


def print_watched(setup: CommandContext, view: View, watch: HostWatch) -> int:
    if watch.job_ended and not setup.args.follow:
        return print_summary(setup, watch.session, watch.notes, "The job has ended")
    return print_result(setup, view, watch.session, watch.notes)
