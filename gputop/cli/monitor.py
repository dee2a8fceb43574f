"""Start the monitor for `gputop`, `gputop attach` and `gputop replay`, on the source that the flags name.

Each source's code is imported only when it is chosen, because imports are most of the time that a start takes.
"""

import argparse
import sys

from gputop.cli import garbage
from gputop.cli.remotes import remote_modules
from gputop.errors import SourceError

NO_DRIVER_BANNER = "There is no NVIDIA driver here, so this is the demo."
# With any of these flags, --json needs more than one reading of this machine.
_SESSION_FLAGS = ("file", "demo", "since", "until", "at", "folder", "duration", "export", "fail_on")


def run_monitor(args: argparse.Namespace) -> int:
    """Show the monitor, or print one frame or JSON if the flags or a pipe call for that. Return the exit status."""
    if _wants_instant_report(args):
        with garbage.paused():
            from gputop.cli.instant_report import print_instant_report

        return print_instant_report(args)
    with garbage.paused():
        from gputop.cli.context import CommandContext
        from gputop.cli.live_monitor import monitor_this_host
        from gputop.render.view import View

    context = CommandContext.of(args)
    view = View(readonly=context.config.readonly, page="job" if args.pid else "overview")
    if not context.is_recorded:
        if remote_modules(args):
            from gputop.cli.fleet import run_live_fleet

            return run_live_fleet(context)
        try:
            return monitor_this_host(context, view)
        except SourceError as error:
            if not args.or_demo or error.code not in ("no-driver", "no-gpu"):
                raise
            print(f"gputop: {error}", file=sys.stderr)
            args.demo = ""  # the default demo
            view.banner = NO_DRIVER_BANNER
    from gputop.cli.replay import replay

    return replay(context, view)


def _wants_instant_report(args: argparse.Namespace) -> bool:
    """Return whether the flags ask only for JSON of this machine as it is now."""
    if not args.json or any(getattr(args, flag) is not None for flag in _SESSION_FLAGS):
        return False
    return not (args.follow or args.or_demo or args.server_metrics or remote_modules(args))
