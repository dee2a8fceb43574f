"""Where the app's data comes from: this machine or other hosts. A recording's `Player` is a feed as well."""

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

GC_FREEZE_AFTER_SAMPLES = 1500  # by then even a large fleet has a session for every host
SessionT_co = TypeVar("SessionT_co", covariant=True)


class Feed(Protocol[SessionT_co]):
    """A source of data for the monitor."""

    @property
    def session(self) -> SessionT_co:
        """The analysed data so far: a `Session` for one host, or a `Fleet` for several."""

    @property
    def notes(self) -> list[str]:
        """Warnings about the source, for the user. The list may grow."""

    async def play(self, changed: Callable[[], None]) -> None:
        """Keep the session up to date, and call `changed` after each update. Return when there is no more data."""

    def saver(self) -> "Callable[[Path], Saved]":
        """Return a function that writes the data so far to a snapshot file. It may run in another thread."""


class _SpooledFeed:
    """The base of the live data sources. It keeps all samples in temporary files, so that a snapshot can be saved."""

    session: "Session | Fleet"

    @cached_property
    def _spool(self) -> "Spool":
        """The temporary files of samples. They are set up on first use, so that the first frame is not delayed."""
        from gputop.recording.spool import Spool

        return Spool(self.session.origin, self.session.config.history_mb * 1e6)

    def saver(self) -> "Callable[[Path], Saved]":
        """Return a function that writes the samples so far to a snapshot file. It may run in another thread."""
        return self._spool.saver()


class LiveFeed(_SpooledFeed):
    """The samples of this machine, for at most `duration_s`."""

    session: Session

    def __init__(self, watch: HostWatch, duration_s: float = math.inf) -> None:
        self.session, self.notes = watch.session, watch.notes
        self._watch, self._duration_s = watch, duration_s
        watch.begin()  # adds the first sample, so that a frame can be drawn at once

    def open_job(self, job_id: str | None) -> None:
        """Sample the stacks of this job from now on, as its page is open. None stops that."""
        self._watch.opened_job_id = job_id

    async def play(self, changed: Callable[[], None]) -> None:
        """Store each of this machine's samples for a later snapshot, and call `changed`, until the duration is over.

        `HostWatch.samples` has already added each sample to the session that the pages draw.
        """
        async with aclosing(self._watch.samples(self.session.config.interval, self._duration_s)) as samples:
            async for sample in samples:
                self._spool.add(sample)
                changed()


class FleetFeed(_SpooledFeed):
    """The samples of other hosts, for at most `duration_s`."""

    session: "Fleet"

    def __init__(self, watch: "FleetWatch", duration_s: float = math.inf) -> None:
        self.session, self.notes = watch.fleet, watch.notes
        self._watch, self._duration_s = watch, duration_s

    async def play(self, changed: Callable[[], None]) -> None:
        """Store each of the hosts' samples for a later snapshot, and call `changed`, until the duration is over.

        The duration is measured on the real clock, since a source such as Prometheus may begin with past samples.
        """
        until_s = time.monotonic() + self._duration_s
        async with aclosing(self._watch.samples()) as samples:
            async for sample in samples:
                self._spool.add(sample)
                # Update this host's waste figures now if they are due, or the next frame would do all hosts at once.
                self.session.sessions[sample.host.name or ""].review(exactly=False)
                if self.session.samples == GC_FREEZE_AFTER_SAMPLES:
                    gc.freeze()  # the hosts' data is long-lived, and collections that scan it would delay key presses
                changed()
                if time.monotonic() >= until_s:
                    return
