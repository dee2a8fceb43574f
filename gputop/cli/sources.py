"""Open the source that the flags name, and run it to its end without a screen."""

import asyncio
import contextlib
import math
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from gputop.advisor.session import Session
from gputop.cli.setup import Setup
from gputop.collectors.control import is_alive
from gputop.collectors.scope import Scope
from gputop.collectors.watch import Watch
from gputop.errors import GputopError
from gputop.snapshot.export import Export, write_error
from gputop.snapshot.recording import Recording

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def scope_of(setup: Setup) -> Scope:
    return Scope(setup.args.only, setup.args.only_visible, setup.args.pid)


def _export_of(setup: Setup, session: Session) -> Export | None:
    args = setup.args
    if args.export is None:
        return None
    path = None if args.export == "-" else Path(args.export)
    if path and args.file and path.exists() and path.samefile(args.file):
        raise GputopError("usage", f"--export would replace {path} while it is being read. Choose another name.")
    return Export(path, session.origin, args.force)


def fold_recording(setup: Setup, recording: Recording, each: Callable[[Session], None] | None = None) -> Session:
    session, scope, duration_s = setup.session(recording.origin), scope_of(setup), setup.args.duration
    export = _export_of(setup, session)
    try:
        for sample in map(scope.narrow, recording.samples()):
            if duration_s is not None and session.samples and sample.time_s - session.began_s > duration_s:
                break
            job_ended = scope.was_in_job and not scope.job_running and recording.origin.attached_pid != setup.args.pid
            if job_ended:
                sample = sample.without_gpus()
            session.add(sample)
            if export:
                export.add(sample)
            if each:
                each(session)
            if job_ended:
                break
        if export:
            export.close()
    except OSError as error:
        raise (write_error(export.path, error) if export and export.path else error) from None
    if not session.samples:
        raise GputopError("bad-file", " ".join([f"{setup.args.file} holds no samples.", *recording.notes]))
    if setup.args.pid and not session.attached:
        raise GputopError("no-such-process", f"No job in this recording has the pid {setup.args.pid}.")
    return session


@contextlib.asynccontextmanager
async def watching(setup: Setup) -> AsyncIterator[Watch]:
    """This machine, with the export finished however the watch ends."""
    pid = setup.args.pid
    if pid and not is_alive(pid):
        raise GputopError("no-such-process", f"There is no process {pid}. `gputop --once` lists those on the GPUs.")
    watch = await Watch.start(scope_of(setup), setup.session())
    watch.export = _export_of(setup, watch.session)
    try:
        yield watch
    finally:
        watch.close()


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C, a hang-up or SIGTERM ends the watching early. What was seen is still reported."""
    task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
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
    watch: Watch, interval_s: float, duration_s: float = math.inf, done: Callable[[Session], object] = lambda _: False
) -> None:
    async def follow() -> None:
        async with contextlib.aclosing(watch.samples(interval_s, duration_s)) as samples:
            async for _ in samples:
                if done(watch.session):
                    return

    await until_signalled(follow())
