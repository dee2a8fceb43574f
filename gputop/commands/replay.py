"""gputop replay: the monitor on a recording."""

import argparse
from pathlib import Path

from gputop.cli.parser import FILE_HELP

SHARED_FLAGS = ("watch", "fleet", "know", "history", "results", "logs", "replay")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)


def run(args: argparse.Namespace) -> int:
    from gputop.commands import monitor

    return monitor.run(args)
