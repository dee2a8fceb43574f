"""The course of `gputop diff`: read each run in turn, compare them, and print the result."""

import argparse
from pathlib import Path

from gputop.cli.context import CommandContext, print_json
from gputop.cli.from_recording import recording_of
from gputop.cli.read_recording import fold_recording
from gputop.commands.diff.compared_run import ComparedRun, summarize_run
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.flags import arguments_for
from gputop.commands.diff.json_result import diff_json
from gputop.commands.diff.text import diff_text
from gputop.commands.diff.timeline import Timeline
from gputop.errors import GputopError
from gputop.render.terminal import print_lines, text_width


def diff(args: argparse.Namespace) -> int:
    """Compare the two files, print the result, and return the exit status that --fail-on gives run B."""
    context = CommandContext.of(args)
    path_a, path_b = args.files
    a, _ = read_run(context, "a", path_a)
    b, exit_status = read_run(context, "b", path_b)
    comparison, files = Comparison.of(a, b, args.same_work), [str(path_a), str(path_b)]
    if args.json:
        print_json(diff_json(comparison, files))
    else:
        print_lines(diff_text(comparison, files, text_width()), context.appearance)
    return exit_status


def read_run(context: CommandContext, side: str, path: Path) -> tuple[ComparedRun, int]:
    """Read run "a" or "b" from its file. Return its summary, and for "b" the exit status that --fail-on gives it."""
    args = arguments_for(context.args, side)
    args.file = path
    context = context._replace(args=args)
    timeline = Timeline()
    try:
        recording = recording_of(context, path)
        session = fold_recording(context, recording, timeline.add)
    except GputopError as error:
        hint = f" (write --columns-{side} for this run alone)" if "--columns" in str(error) else ""
        error.args = (f"Run {side.upper()}{hint}: {error}",)
        raise
    run = summarize_run(session, timeline, args.same_work)
    exit_status = context.exit_status(session, notes=recording.notes) if side == "b" else 0
    return run._replace(notes=(*recording.notes, *run.notes)), exit_status
