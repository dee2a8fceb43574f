"""Where the app's session comes from: this machine, others, or a recording."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from gputop.advisor.session.session import Session
from gputop.watch.host import HostWatch

if TYPE_CHECKING:
    from gputop.advisor.fleet.fleet import Fleet
    from gputop.recording.spool import Saved, Spool
    from gputop.watch.fleet import FleetWatch

SETTLED_SAMPLES = 1500
F_co = TypeVar("F_co", covariant=True)


class Feed(Protocol[F_co]):
    @property
    def session(self) -> F_co: ...

    @property
    def notes(self) -> list[str]: ...

    async def play(self, changed: Callable[[], None]) -> None:
        """Returns when there is no more to show."""

    def saver(self) -> "Callable[[Path], Saved]": ...


class _Spooled:
    """Keeps what it shows, so that `s` can save it. The first frame does not wait for that code."""

    session: "Session | Fleet"

    @cached_property
    def _spool(self) -> "Spool":
        from gputop.recording.spool import Spool

        return Spool(self.session.origin, self.session.config.history_mb * 1e6)

    def saver(self) -> "Callable[[Path], Saved]":
        return self._spool.saver()


class LiveFeed(_Spooled):
    session: Session

    def __init__(self, watch: HostWatch, duration_s: float = math.inf) -> None:
        self.session, self.notes = watch.session, watch.notes
        self._watch, self._duration_s = watch, duration_s
        watch.begin()

    async def play(self, changed: Callable[[], None]) -> None:
        async with aclosing(self._watch.samples(self.session.config.interval, self._duration_s)) as samples:
            async for sample in samples:
                self._spool.add(sample)
                changed()


class FleetFeed(_Spooled):
    session: "Fleet"

    def __init__(self, watch: "FleetWatch", duration_s: float = math.inf) -> None:
        self.session, self.notes = watch.fleet, watch.notes
        self._watch, self._duration_s = watch, duration_s

    async def play(self, changed: Callable[[], None]) -> None:
        until_s = time.monotonic() + self._duration_s  # a source may begin with its last minutes
        async with aclosing(self._watch.samples()) as samples:
            async for sample in samples:
                self._spool.add(sample)
                self.session.sessions[sample.host.name or ""].review(exactly=False)  # or a frame would do it for all
                if self.session.samples == SETTLED_SAMPLES:
                    gc.freeze()  # the hosts' sessions stay, and a collection that walks them would hold a key up
                changed()
                if time.monotonic() >= until_s:
                    return
