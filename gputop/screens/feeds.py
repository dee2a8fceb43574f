"""Where the app's session comes from: this machine, or a recording."""

import math
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

from gputop.advisor.session import Session
from gputop.collectors.watch import Watch
from gputop.snapshot.spool import Saved, Spool


class Feed(Protocol):
    @property
    def session(self) -> Session: ...

    @property
    def notes(self) -> list[str]: ...

    async def play(self, changed: Callable[[], None]) -> None:
        """Returns when there is no more to show."""

    def saver(self) -> Callable[[Path], Saved]: ...


class LiveFeed:
    def __init__(self, watch: Watch, duration_s: float = math.inf) -> None:
        self.session, self.notes = watch.session, watch.notes
        self._watch, self._duration_s = watch, duration_s
        self._spool = Spool(self.session.origin, self.session.config.history_mb * 1e6)

    async def play(self, changed: Callable[[], None]) -> None:
        async with aclosing(self._watch.samples(self.session.config.interval, self._duration_s)) as samples:
            async for sample in samples:
                self._spool.add(sample)
                changed()

    def saver(self) -> Callable[[Path], Saved]:
        return self._spool.saver()
