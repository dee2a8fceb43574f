"""Daemon threads for calls that may never return.

asyncio.to_thread will not do: its threads are joined at exit, so one hung GPU would keep gputop from quitting.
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
_has_no_event_loop = ContextVar("has_no_event_loop", default=False)  # true inside `run_without_event_loop`


class PollerThreads:
    """A pool of daemon threads. With one thread, the work is done in the order in which it was given."""

    def __init__(self, name: str, thread_count: int = 1) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._name = name
        self._thread_count = 0
        self.grow_to(thread_count)

    def grow_to(self, thread_count: int) -> None:
        """Start threads until there are at least `thread_count`."""
        while self._thread_count < thread_count:
            self._thread_count += 1
            threading.Thread(target=self._work_until_closed, name=self._name, daemon=True).start()

    def run(self, work: Callable[[], T]) -> Future[T]:
        """Queue a call for the next free thread, and return the future of its result."""
        future: Future[T] = Future()
        self._queue.put((work, future))
        return future

    def close(self) -> None:
        """Let the threads end once the queued work is done. This does not wait for them."""
        for _ in range(self._thread_count):
            self._queue.put(None)

    def _work_until_closed(self) -> None:
        """Run queued calls, and pass each one's result or exception to its future, until `close` queues a None."""
        while item := self._queue.get():
            work, future = item
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)


def run_in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Run one call on a new daemon thread with that name, and return the future of its result."""
    with contextlib.closing(PollerThreads(name)) as thread:
        return thread.run(work)


async def wait(futures: Collection[Future[Any]], timeout_s: float) -> None:
    """Wait until all the futures are done or the timeout has passed. A timeout raises nothing and cancels nothing."""
    if _has_no_event_loop.get() or not futures:
        _block_until_done(futures, timeout_s)
        return
    import asyncio  # late, because importing it takes longer than a poll

    loop, wake_up, pending = asyncio.get_running_loop(), asyncio.Event(), set(futures)

    def on_done(future: Future[Any]) -> None:
        """Wake the event loop when the last future is done, rather than once for each."""
        pending.discard(future)
        if not pending:
            with contextlib.suppress(RuntimeError):  # the loop has closed, because gputop is exiting
                loop.call_soon_threadsafe(wake_up.set)

    for future in futures:
        future.add_done_callback(on_done)
    timer = loop.call_later(timeout_s, wake_up.set)
    try:
        await wake_up.wait()
    finally:
        timer.cancel()
        pending.clear()  # break the reference cycle between the futures and `on_done`, which would keep their results


def _block_until_done(futures: Collection[Future[Any]], timeout_s: float) -> None:
    """Block this thread until all the futures are done or the timeout has passed."""
    deadline = time.monotonic() + timeout_s
    with contextlib.suppress(concurrent.futures.TimeoutError):
        for future in futures:
            future.exception(max(deadline - time.monotonic(), 0))  # waits like `result`, but raises no failure


def run_without_event_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end without an event loop, and return its result.

    The coroutine may await only this module's `wait`, which then blocks the thread instead of suspending. Not importing
    asyncio saves about 25 ms, a tenth of the time that `gputop --json` takes.
    """
    context = copy_context()
    context.run(_has_no_event_loop.set, True)
    try:
        context.run(work.send, None)
    except StopIteration as finished:
        return cast(T, finished.value)
    raise RuntimeError(f"{work} needs an event loop")
