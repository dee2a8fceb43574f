"""Watch this machine live: open the driver, the servers and the export, and take samples until a signal comes."""

import asyncio
import contextlib
import math
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gputop.advisor.session.session import Session
from gputop.cli.context import CommandContext
from gputop.collectors.first_sample import require_process, start_first_sample
from gputop.collectors.poller_thread import wait
from gputop.errors import usage_error
from gputop.samples import Origin
from gputop.scope import Scope
from gputop.watch.host import HostWatch

if TYPE_CHECKING:
    from gputop.collectors.servers.scraping import Servers
    from gputop.recording.snapshot.export import Export

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def scope_of(context: CommandContext) -> Scope:
    """Return the filter that keeps only the GPUs and the job that -o, -ov and -p choose."""
    return Scope(context.args.only, context.args.only_visible, context.args.pid)


def open_export(context: CommandContext, origin: Origin) -> "Export | None":
    """Return a writer for the snapshot that --export names, or None without that flag."""
    args = context.args
    if args.export is None:
        return None
    from gputop.recording.snapshot.export import Export

    if args.export == "-":
        return Export(None, origin, args.force)
    path = Path(args.export)
    if args.file and path.exists() and path.samefile(args.file):
        raise usage_error(f"--export would replace {path} while it is being read. Choose another name.")
    return Export(path, origin, args.force)


@contextlib.asynccontextmanager
async def scraping_servers(context: CommandContext) -> "AsyncIterator[Servers | None]":
    """Yield the inference servers of --server-metrics once each has answered, or None without that flag."""
    if not context.args.server_metrics:
        yield None
        return
    from gputop.collectors.servers.scraping import Servers

    with contextlib.closing(Servers(context.args.server_metrics, context.config.interval)) as servers:
        await servers.start()
        yield servers


@contextlib.asynccontextmanager
async def watching(
    context: CommandContext, while_driver_starts: Callable[[], None] | None = None
) -> AsyncIterator[HostWatch]:
    """Yield a HostWatch, which samples this machine live, and finish its --export file however the block ends.

    The NVIDIA driver starts on another thread, which can take seconds. `while_driver_starts` is called in that time.
    """
    require_process(context.args.pid)
    async with scraping_servers(context) as servers:
        first_sample = start_first_sample(context.args.pid, servers)
        if while_driver_starts:
            while_driver_starts()
        await wait([first_sample], math.inf)
        watch = HostWatch(first_sample.result(), scope_of(context), context.new_session())
        watch.live_export.start(lambda: open_export(context, watch.session.origin))
        try:
            yield watch
        finally:
            watch.live_export.close()


def stop_signals() -> list[signal.Signals]:
    """Return the signals that should stop gputop. One that the caller set to be ignored, as nohup does, stays so."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Run `work`. On Ctrl-C, a hang-up or SIGTERM, cancel it and return normally, so the caller can still report."""
    task = asyncio.ensure_future(work)
    loop = asyncio.get_running_loop()
    signals = stop_signals()
    for number in signals:
        loop.add_signal_handler(number, task.cancel)
    try:
        await asyncio.wait([task])
    finally:
        for number in signals:
            loop.remove_signal_handler(number)
    if not task.cancelled():
        task.result()  # raises the work's exception, if it had one


async def watch_until(
    watch: HostWatch,
    interval_s: float,
    duration_s: float = math.inf,
    after_sample: Callable[[Session], bool | None] = lambda _: False,
) -> None:
    """Take samples until `duration_s` has passed, a stop signal comes, or `after_sample` returns True."""

    async def take_samples() -> None:
        async with contextlib.aclosing(watch.samples(interval_s, duration_s)) as samples:
            async for _ in samples:
                if after_sample(watch.session):
                    return

    await until_signalled(take_samples())
