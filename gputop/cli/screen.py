"""Run the Textual app. No other module outside `screens` imports it, so the other commands start without Textual."""

import asyncio
import contextlib
import signal
import sys
from typing import TYPE_CHECKING, Any

import gputop.screens.host.overview  # noqa: F401  (the first page: load it with this module, while the driver starts)
from gputop.cli.context import CommandContext, print_notes
from gputop.cli.watching import STOP_SIGNALS
from gputop.privacy.redact import printable
from gputop.render.view import View
from gputop.screens.app import Monitor
from gputop.screens.feeds import Feed, FleetFeed, LiveFeed
from gputop.screens.terminal import guarded_terminal
from gputop.watch.host import HostWatch

if TYPE_CHECKING:
    from gputop.watch.fleet import FleetWatch


async def show(context: CommandContext, view: View, feed: Feed[Any]) -> int:
    """Run the interactive monitor until `feed`, its supply of live or replayed samples, ends or the user quits.

    Then print the paths of the snapshots that the user saved, and return the exit status.
    """
    app = Monitor(feed, view, context.appearance)
    for signal_number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, app.exit)
    with guarded_terminal():
        await app.run_async()
    with contextlib.suppress(OSError):  # after a hang-up there is no terminal to write to
        sys.stderr.writelines(f"Saved {printable(str(path))}\n" for path in app.saved_paths)
    return app.return_code or 0


async def monitor(context: CommandContext, view: View, watch: "HostWatch | FleetWatch", duration_s: float) -> int:
    """Run the interactive monitor on one or more live hosts. Then print any notes, and return the exit status."""
    feed = LiveFeed(watch, duration_s) if isinstance(watch, HostWatch) else FleetFeed(watch, duration_s)
    status = await show(context, view, feed)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a hang-up must not stop the caller from finishing the export
    with contextlib.suppress(OSError):
        print_notes(watch.notes)
    return status
