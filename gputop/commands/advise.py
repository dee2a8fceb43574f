"""gputop advise: advice on a file; or live, once the jobs are stable."""

import argparse
import asyncio
from pathlib import Path

from gputop.cli.checks import with_export
from gputop.cli.folding import fold_recording
from gputop.cli.judging import (
    print_summary,
    watch_until_judged,
)
from gputop.cli.parser import FILE_HELP
from gputop.cli.recordings import recording_of
from gputop.cli.remotes import remote_modules
from gputop.cli.setup import CommandContext
from gputop.cli.sources import watching

SHARED_FLAGS = ("watch", "fleet", "know", "history", "results", "logs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)


def run(args: argparse.Namespace) -> int:
    setup = CommandContext.of(args)
    recording = recording_of(setup, takes_fleet=True) if setup.is_recorded else None
    if recording.origin.fleet if recording else remote_modules(args):
        from gputop.cli.fleet import run_live, run_recorded

        return run_recorded(setup, recording) if recording else run_live(setup)
    if recording:
        return print_summary(setup, fold_recording(setup, recording), recording.notes)
    return asyncio.run(_live(setup))


async def _live(setup: CommandContext) -> int:
    async with watching(setup) as watch:
        await watch_until_judged(setup, watch)
    heading = "The job has ended" if watch.job_ended else None
    return with_export(print_summary(setup, watch.session, watch.notes, heading), watch.live_export)
