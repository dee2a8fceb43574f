"""gputop replay: the monitor on a recording."""

import argparse
from pathlib import Path

from gputop.cli.monitor import run_monitor
from gputop.cli.shared_flags import FILE_HELP
from gputop.errors import usage_error

SHARED_FLAGS = ("watch", "fleet", "know", "history", "results", "logs", "replay")
EXAMPLES = """\
  gputop replay run.jsonl.gz      play a snapshot
  gputop replay --since 3h        play what `gputop record` has kept
  gputop replay --at 03:00        open that history at 3 a.m."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the FILE operand."""
    parser.add_argument("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)


def run(args: argparse.Namespace) -> int:
    """Run the monitor on the recording that the arguments name, and return the exit status."""
    names_history = args.since or args.until or args.at or args.folder
    if not (args.file or names_history or args.demo is not None):
        raise usage_error("Give a file, or --since 3h for what `gputop record` has kept.")
    return run_monitor(args)
