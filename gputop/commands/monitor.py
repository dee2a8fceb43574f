"""gputop, with no command named: the monitor."""

import argparse

from gputop.cli.monitor import run_monitor

SHARED_FLAGS = ("watch", "fleet", "know", "history", "results")
EXAMPLES = """\
  gputop                      watch this machine's GPUs, with advice
  gputop --demo               try it on a simulated machine
  gputop --ssh gpu[01-16]     watch several machines
  gputop --json               print one reading for a script"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the monitor's flags are the shared ones."""


def run(args: argparse.Namespace) -> int:
    """Run the monitor, and return the exit status."""
    return run_monitor(args)
