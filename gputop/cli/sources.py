"""Open the live source that the flags name, with its scope and export, and watch it without a screen."""

import asyncio
import contextlib
import math
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputop.advisor.session.session import Session
from gputop.cli.setup import CommandContext
from gputop.collectors.opening import begin_opening, require_process
from gputop.collectors.poller_thread import wait
from gputop.errors import GputopError
from gputop.samples import Origin
from gputop.scope import Scope
from gputop.watch.host import HostWatch

if TYPE_CHECKING:
    from gputop.collectors.servers.scraping import Servers
    from gputop.recording.snapshot.export import Export

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def scope_of(setup: CommandContext) -> Scope:
    return Scope(setup.args.only, setup.args.only_visible, setup.args.pid)


def export_of(setup: CommandContext, origin: Origin) -> "Export | None":
    args = setup.args
    if args.export is None:
        return None
    from gputop.recording.snapshot.export import Export

    path = None if args.export == "-" else Path(args.export)
    if path and args.file and path.exists() and path.samefile(args.file):
        raise GputopError("usage", f"--export would replace {path} while it is being read. Choose another name.")
    return Export(path, origin, args.force)


@contextlib.asynccontextmanager
async def scraping(setup: CommandContext) -> "AsyncIterator[Servers | None]":
    """The inference servers that the flags name, each of which has answered."""
    if not setup.args.server_metrics:
        yield None
        return
    from gputop.collectors.servers.scraping import Servers

    with contextlib.closing(Servers(setup.args.server_metrics, setup.config.interval)) as servers:
        await servers.start()
        yield servers


@contextlib.asynccontextmanager
async def watching(setup: CommandContext, meanwhile: Callable[[], object] = lambda: None) -> AsyncIterator[HostWatch]:
    """This machine, with the export finished however the watch ends. `meanwhile` runs while the driver starts."""
    require_process(setup.args.pid)
    async with scraping(setup) as servers:
        opening = begin_opening(setup.args.pid, servers)
        meanwhile()
        await wait([opening], math.inf)
        watch = HostWatch(opening.result(), scope_of(setup), setup.session())
        watch.live_export.start(lambda: export_of(setup, watch.session.origin))
        try:
            yield watch
        finally:
            watch.live_export.close()


def stop_signals() -> list[signal.Signals]:
    """Without those that are ignored, as under nohup."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C, a hang-up or SIGTERM ends the watching early. What was seen is still reported."""
    task, loop, numbers = asyncio.ensure_future(work), asyncio.get_running_loop(), stop_signals()
    for number in numbers:
        loop.add_signal_handler(number, task.cancel)
    try:
        await asyncio.wait([task])
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
    if not task.cancelled():
        task.result()


async def watch_until(
    watch: HostWatch,
    interval_s: float,
    duration_s: float = math.inf,
    done: Callable[[Session], object] = lambda _: False,
) -> None:
    async def follow() -> None:
        async with contextlib.aclosing(watch.samples(interval_s, duration_s)) as samples:
            async for _ in samples:
                if done(watch.session):
                    return

    await until_signalled(follow())
