"""gputop attach: the monitor on one job."""

import argparse

from gputop.cli.values import number

SHARED_FLAGS = ("watch", "know", "results")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "attach_pid", metavar="PID", type=number(int, 1, 2**31 - 1), help="a launcher, a rank or a worker"
    )


def run(args: argparse.Namespace) -> int:
    from gputop.commands import monitor

    return monitor.run(args)
