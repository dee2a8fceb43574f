"""Daemon threads for calls that may never return.

asyncio.to_thread will not do: its threads are joined at exit, so one wedged GPU would keep gputop from quitting.
"""

import concurrent.futures
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast

T = TypeVar("T")
_blocks = ContextVar("blocks", default=False)


class PollerThreads:
    """With one thread, work is done in order."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._name, self._threads = name, 0
        self.widen(threads)

    def widen(self, threads: int) -> None:
        while self._threads < threads:
            self._threads += 1
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def run(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._work.put((work, future))
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._work.put(None)

    def _serve(self) -> None:
        while job := self._work.get():
            work, future = job
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)


def aside(name: str, work: Callable[[], T]) -> Future[T]:
    """On a thread that ends with it."""
    with contextlib.closing(PollerThreads(name)) as lane:
        return lane.run(work)


async def wait(futures: Collection[Future[Any]], timeout_s: float) -> None:
    """Until all of them are done. The event loop is woken once, not once for each."""
    if _blocks.get() or not futures:
        end = time.monotonic() + timeout_s
        with contextlib.suppress(concurrent.futures.TimeoutError):
            for future in futures:
                future.exception(max(end - time.monotonic(), 0))
        return
    import asyncio  # which takes longer than a poll

    loop, over, pending = asyncio.get_running_loop(), asyncio.Event(), set(futures)

    def check(done: Future[Any]) -> None:
        pending.discard(done)
        if not pending:
            with contextlib.suppress(RuntimeError):  # the loop has closed: gputop is on its way out
                loop.call_soon_threadsafe(over.set)

    for future in futures:
        future.add_done_callback(check)
    timer = loop.call_later(timeout_s, over.set)
    try:
        await over.wait()
    finally:
        timer.cancel()
        pending.clear()  # or a future and its callback keep each other, and its result, until garbage is collected


def without_loop(work: Coroutine[Any, Any, T]) -> T:
    """Runs what awaits nothing but `wait`, which then blocks."""
    context = copy_context()
    context.run(_blocks.set, True)
    try:
        context.run(work.send, None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError(f"{work} needs an event loop")
