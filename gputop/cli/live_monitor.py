"""The monitor on this machine's live readings, with or without a screen."""

import asyncio
from importlib import import_module

from gputop.cli import garbage
from gputop.cli.context import CommandContext
from gputop.cli.exit_status import status_after_export
from gputop.cli.watching import watching
from gputop.render.view import View


def monitor_this_host(context: CommandContext, view: View) -> int:
    """Watch this machine on the screen, or print what the flags ask for. Return the exit status."""
    monitor = _monitor_on_screen if context.wants_screen else _monitor_without_screen
    return asyncio.run(monitor(context, view))


async def _monitor_on_screen(context: CommandContext, view: View) -> int:
    """Run the app until the user quits or the time is up. If the attached job has ended, print its summary then."""
    async with watching(context, while_driver_starts=lambda: _import_ahead("gputop.cli.screen")) as watch:
        from gputop.cli.screen import monitor

        status = await monitor(context, view, watch, context.duration_s)
    if watch.job_ended:
        from gputop.cli.host_printing import print_live_result

        status = print_live_result(context, view, watch)
    return status_after_export(status, watch.live_export)


async def _monitor_without_screen(context: CommandContext, view: View) -> int:
    """Watch for as long as the output needs, and print it."""
    async with watching(context, while_driver_starts=lambda: _import_ahead("gputop.cli.host_printing")) as watch:
        from gputop.cli.host_printing import print_live_result, watch_without_screen

        await watch_without_screen(context, watch)
    return status_after_export(print_live_result(context, view, watch), watch.live_export)


def _import_ahead(module: str) -> None:
    """Import a slow module now, so that the time overlaps with the wait for the driver."""
    with garbage.paused():
        import_module(module)
