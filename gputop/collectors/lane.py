"""A daemon thread for calls that may never return.

asyncio.to_thread will not do: its threads are joined at exit, so one wedged GPU would keep gputop from quitting.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    def __init__(self, name: str) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        future = asyncio.get_running_loop().create_future()
        self._work.put((work, future))
        return future

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        while job := self._work.get():
            work, future = job
            try:
                settle = partial(future.set_result, work())
            except Exception as error:
                settle = partial(future.set_exception, error)
            with contextlib.suppress(RuntimeError):  # the loop has closed: gputop is on its way out
                future.get_loop().call_soon_threadsafe(settle)
