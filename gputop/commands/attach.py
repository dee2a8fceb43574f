"""gputop attach: the monitor on one job."""

import argparse

from gputop.cli.monitor import run_monitor
from gputop.cli.shared_flags import parse_pid

SHARED_FLAGS = ("watch", "know", "results")
EXAMPLES = """\
  gputop attach 4242                      watch the job of process 4242
  gputop attach 4242 --export run.gz      and save a snapshot of it"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the PID operand, which sets the same value as -p."""
    parser.add_argument("pid", metavar="PID", type=parse_pid, help="a launcher, a rank or a worker")


def run(args: argparse.Namespace) -> int:
    """Run the monitor on the job of `args.pid`, and return the exit status."""
    return run_monitor(args)
