"""gputop, gputop attach and gputop replay: the monitor, or one frame, or JSON."""

import argparse
import asyncio
import math
import sys
from importlib import import_module

from gputop.cli import garbage
from gputop.cli.remotes import remote_modules
from gputop.cli.setup import CommandContext
from gputop.cli.sources import watching
from gputop.errors import SourceError
from gputop.render.view import View

NO_DRIVER_BANNER = "There is no NVIDIA driver here, so this is the demo."


def run(args: argparse.Namespace) -> int:
    setup = CommandContext.of(args)
    view = View(readonly=setup.config.readonly, page="job" if args.pid else "overview")
    if remote_modules(args) and not setup.is_recorded:
        from gputop.cli.fleet import run_live

        return run_live(setup)
    if not setup.is_recorded:
        try:
            return asyncio.run(_live(setup, view))
        except SourceError as error:
            if not args.or_demo or error.code not in ("no-driver", "no-gpu"):
                raise
            print(f"gputop: {error}", file=sys.stderr)
            args.demo, view.banner = "", NO_DRIVER_BANNER
    from gputop.cli.replay import replay

    return replay(setup, view)


def _import_ahead(name: str) -> None:
    with garbage.late_imports():
        import_module(f"gputop.cli.{name}")


async def _live(setup: CommandContext, view: View) -> int:
    """What only the screen or only printing needs is imported while the driver starts."""
    args, on_screen, status = setup.args, setup.wants_screen, 0
    until_stopped = math.inf if args.duration is None else args.duration
    async with watching(setup, lambda: _import_ahead("screen" if on_screen else "printing")) as watch:
        if on_screen:
            from gputop.cli.screen import monitor

            status = await monitor(setup, view, watch, until_stopped)
        else:
            from gputop.cli.printing import watch_unseen

            await watch_unseen(setup, watch, until_stopped)
    from gputop.cli.checks import with_export

    if on_screen and not watch.job_ended:
        return with_export(status, watch.live_export)
    from gputop.cli.printing import print_watched

    return with_export(print_watched(setup, view, watch), watch.live_export)
