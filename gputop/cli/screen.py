"""Run the Textual app. Only this module of the commands imports it."""

import asyncio
import contextlib
import signal
import sys
from typing import TYPE_CHECKING, Any

from gputop.cli import garbage
from gputop.cli.setup import CommandContext
from gputop.cli.sources import STOP_SIGNALS
from gputop.privacy.redact import printable
from gputop.render.view import View
from gputop.screens.app import Monitor
from gputop.screens.feeds import Feed, FleetFeed, LiveFeed
from gputop.screens.terminal import on_the_terminal
from gputop.watch.host import HostWatch

if TYPE_CHECKING:
    from gputop.watch.fleet import FleetWatch


async def show(setup: CommandContext, view: View, feed: Feed[Any]) -> int:
    kind: type[Monitor] = Monitor
    if feed.session.origin.fleet:
        from gputop.screens.fleet import FleetMonitor

        kind = FleetMonitor
    app = kind(feed, view, setup.look)
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, app.exit)
    garbage.for_the_long_run()
    with on_the_terminal():
        await app.run_async()
    with contextlib.suppress(OSError):  # after a hang-up there is no terminal to tell
        sys.stderr.writelines(f"Saved {printable(str(path))}\n" for path in app.saved)
    return app.return_code or 0


async def monitor(setup: CommandContext, view: View, watch: "HostWatch | FleetWatch", duration_s: float) -> int:
    feed = LiveFeed(watch, duration_s) if isinstance(watch, HostWatch) else FleetFeed(watch, duration_s)
    status = await show(setup, view, feed)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the export is still to be finished
    with contextlib.suppress(OSError):
        sys.stderr.writelines(f"gputop: {printable(note)}\n" for note in watch.notes)
    return status
