"""Print one host's session without a screen: one frame, a summary of advice, or JSON."""

from collections.abc import Sequence

from gputop.advisor.session.session import Session
from gputop.cli.context import CommandContext, print_json, print_notes
from gputop.cli.wait_for_advice import watch_until_judged
from gputop.cli.watching import watch_until
from gputop.render.json_report.host import report
from gputop.render.terminal import print_lines, text_width
from gputop.render.text_report import host as host_text
from gputop.render.view import View
from gputop.watch.host import HostWatch

SECOND_READING_AFTER_S = 0.2  # CPU shares and counters are differences, so even one frame needs two readings
JOB_ENDED_HEADING = "The job has ended"


async def watch_without_screen(context: CommandContext, watch: HostWatch) -> None:
    """Take samples for as long as the printed output needs. With --follow, print a JSON line for each.

    Without a flag that asks for more, text takes two readings, since rates are differences, and JSON takes one.
    """
    args, interval_s, duration_s = context.args, context.config.interval, context.duration_s

    def print_notes_and_report(session: Session) -> None:
        print_notes(watch.notes)  # at once, because the stream may never end
        watch.notes.clear()
        print_report_line(session)

    if args.follow:
        await watch_until(watch, interval_s, duration_s, print_notes_and_report)
    elif args.fail_on:
        await watch_until_judged(context, watch)
    elif args.duration is not None or (args.export == "-" and not args.once):
        await watch_until(watch, interval_s, duration_s)
    else:
        await watch_until(watch, SECOND_READING_AFTER_S, 0 if args.json else SECOND_READING_AFTER_S)
        if args.export and not (args.once or args.json):
            watch.notes.append("Off a terminal only one frame is recorded. Give --duration S to record more.")


def print_report_line(session: Session) -> None:
    """Print the brief JSON report on one line, as --follow does for each sample."""
    print_json(report(session, brief=True), one_line=True)


def print_live_result(context: CommandContext, view: View, watch: HostWatch) -> int:
    """Print the result of a live session, which is a summary if the attached job has ended. Return the exit status."""
    if watch.job_ended and not context.args.follow:
        return print_summary(context, watch.session, watch.notes, JOB_ENDED_HEADING)
    return print_result(context, view, watch.session, watch.notes)


def print_result(context: CommandContext, view: View, session: Session, notes: Sequence[str]) -> int:
    """Print a finished session in the form that the flags ask for, and return the exit status."""
    args = context.args
    if context.streams_to_stdout:
        print_notes(notes)
    elif args.json or args.fail_on:
        return print_summary(context, session, notes)
    else:
        print_lines(host_text.frame(session, view, notes, text_width()), context.appearance)
    return context.exit_status(session, notes=notes)


def print_summary(context: CommandContext, session: Session, notes: Sequence[str], heading: str | None = None) -> int:
    """Print the session's advice as text or as the JSON report, and return the exit status."""
    if context.args.json:
        print_json(report(session, notes))
    elif context.args.export != "-":
        lines = host_text.summary(session, notes, text_width(), heading, context.args.verbose)
        print_lines(lines, context.appearance)
    return context.exit_status(session, notes=notes)
