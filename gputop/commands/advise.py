"""gputop advise: print advice on a recording, or on the running jobs once they are stable."""

import argparse
import asyncio
from pathlib import Path

from gputop.cli.context import CommandContext
from gputop.cli.exit_status import status_after_export
from gputop.cli.from_recording import recording_of
from gputop.cli.host_printing import JOB_ENDED_HEADING, print_summary
from gputop.cli.read_recording import fold_recording
from gputop.cli.remotes import remote_modules
from gputop.cli.shared_flags import FILE_HELP
from gputop.cli.wait_for_advice import watch_until_judged
from gputop.cli.watching import watching

SHARED_FLAGS = ("watch", "fleet", "know", "history", "results", "logs")
EXAMPLES = """\
  gputop advise                      watch until the jobs are stable, then advise
  gputop advise smi.csv              advise on a log of nvidia-smi
  gputop advise --fail-on warning    exit with 1 if there is a warning"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the FILE operand, and ask for a summary of advice in place of the screen."""
    parser.add_argument("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)
    parser.set_defaults(prints_advice=True)


def run(args: argparse.Namespace) -> int:
    """Print advice on a recording, on other machines or on this one, and return the exit status."""
    context = CommandContext.of(args)
    if context.is_recorded:
        return _advise_on_recording(context)
    if remote_modules(args):
        from gputop.cli.fleet import run_live_fleet

        return run_live_fleet(context)
    return asyncio.run(_advise_on_this_host(context))


def _advise_on_recording(context: CommandContext) -> int:
    """Read the recording of one host or several to its end, print the advice, and return the exit status."""
    recording = recording_of(context, takes_fleet=True)
    if recording.origin.fleet:
        from gputop.cli.fleet import print_recorded_fleet

        return print_recorded_fleet(context, recording)
    session = fold_recording(context, recording)
    return print_summary(context, session, recording.notes)


async def _advise_on_this_host(context: CommandContext) -> int:
    """Watch this machine until the advice rules have seen enough, print the advice, and return the exit status."""
    async with watching(context) as watch:
        await watch_until_judged(context, watch)
    heading = JOB_ENDED_HEADING if watch.job_ended else None
    status = print_summary(context, watch.session, watch.notes, heading)
    return status_after_export(status, watch.live_export)
