"""Prometheus as it goes on scraping. The last minutes come first, so that there are graphs and advice at once."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial
from statistics import median

from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.collectors.prometheus.api import Api, in_parts
from gputop.collectors.prometheus.hosts import LOST_S, Hosts
from gputop.collectors.prometheus.scrapes import Scrape, as_scraped
from gputop.collectors.prometheus.survey import Survey
from gputop.errors import SourceError
from gputop.samples import Sample

LOOKS_BACK_S = 900
FIRST_READINGS = 4000  # of all GPUs together: some seconds of advising
FIRST_SCRAPES = (3, 300)  # at least, and at most
POLLS_PER_SCRAPE, SLOWEST_POLL_S = 2, 15
FAILURES_BORNE = 1  # in a row


class Live:
    def __init__(self, api: Api, found: Survey, host: str | None, interval_s: float, notes: list[str]) -> None:
        self._api, self._found, self._least_poll_s = api, found, interval_s
        self.origin, self.notes = found.origin, notes
        self._hosts = Hosts(found.interval_s, host, api.say, found.left_reason)
        scrapes = min(max(FIRST_READINGS // found.gpus, FIRST_SCRAPES[0]), FIRST_SCRAPES[1])
        self._first_s = scrapes * found.interval_s
        self._read_s: float | None = None  # up to when
        self._ahead_s = 0.0  # of the server's clock, over the monotonic one
        self._lag_s = 0.0  # how late samples have come, as they do through remote write
        self._held: set[tuple[str, float]] = set()
        self._failures = 0

    @property
    def _poll_s(self) -> float:
        scrape_s = median([stream.interval_s for stream in self._hosts.streams.values()] or [self._found.interval_s])
        return max(min(scrape_s / POLLS_PER_SCRAPE, SLOWEST_POLL_S), self._least_poll_s)

    async def samples(self) -> AsyncGenerator[list[Sample], None]:
        """While the server keeps a poll waiting, hosts still turn stale."""
        lane = PollerThreads("prometheus")
        try:
            while True:
                began, fetching = time.monotonic(), lane.run(self._fetch)
                while not fetching.done():
                    if self._read_s is not None and time.monotonic() - began > self._patience_s:
                        yield self._silent(f"{self._api.shown} is slow to answer")
                    await wait([fetching], self._poll_s)
                try:
                    arrived = self._take(*fetching.result())
                except SourceError as error:
                    if self._read_s is None:
                        raise
                    self._failures += 1
                    arrived = self._silent(str(error)) if self._failures > FAILURES_BORNE else []
                if arrived:
                    yield arrived
                await asyncio.sleep(began + self._poll_s - time.monotonic())
        finally:
            lane.close()

    @property
    def _patience_s(self) -> float:
        return min(stream.patience_s for stream in self._hosts.streams.values())

    def _fetch(self) -> tuple[float, list[Scrape]]:
        """Blocks. A sample is stored once its scrape has ended, but has the time at which that began."""
        found, now_s = self._found, self._api.now_s()
        self._ahead_s = now_s - time.monotonic()
        if self._read_s is None:
            after_s = now_s - self._first_s
        else:
            streams = list(self._hosts.streams.values())
            oldest_s = min((each.heard_s for each in streams if each.last.host.status == "ok"), default=self._read_s)
            is_missed = self._failures or any(each.last.host.status == "stale" for each in streams)
            after_s = min(oldest_s, self._read_s - (2 * self._patience_s if is_missed else 0) - self._lag_s)
        scrapes = self._between(max(after_s, now_s - LOOKS_BACK_S), now_s)
        if not scrapes and self._read_s is None:  # they have stopped, and show as they last were
            scrapes = self._between(found.spans[-1][1] - found.bucket_s, found.spans[-1][1])
        return now_s, scrapes

    def _between(self, after_s: float, until_s: float) -> list[Scrape]:
        found, fetch = self._found, partial(as_scraped, self._api, self._found.matchers)
        return [
            scrape for part in in_parts(after_s, until_s, found.interval_s, found.at_once, fetch) for scrape in part
        ]

    def _take(self, now_s: float, scrapes: list[Scrape]) -> list[Sample]:
        hosts, is_first, held = self._hosts, self._read_s is None, self._held
        hosts.meet(scrapes)
        newest, arrived, self._held = {scrape.target: scrape for scrape in scrapes}, [], set()
        for scrape in scrapes:
            stream = hosts.stream_of(scrape)
            if stream.heard_s < scrape.time_s <= stream.last.time_s and not self._failures:
                self._lag_s = min(max(self._lag_s, now_s - scrape.time_s), LOST_S)
            key = stream.name, scrape.time_s
            if (
                scrape is newest[scrape.target]
                and len(scrape.cells) < stream.series
                and key not in held
                and not is_first
            ):
                self._held.add(key)  # remote write delivers a scrape in pieces
            elif sample := stream.take(scrape):
                arrived.append(sample)
        if not hosts.streams:
            raise SourceError("no-metrics", f"{self._api.shown} has no series that is of a GPU.")
        self._read_s, self._failures = now_s, 0
        return arrived + self._silent()

    def _silent(self, trouble: str | None = None) -> list[Sample]:
        """With `trouble`, all hosts. The marks lag the clock, to leave room for samples that are still on their way."""
        now_s, marks = time.monotonic() + self._ahead_s, []
        for stream in self._hosts.streams.values():
            patience_s = stream.patience_s + self._lag_s
            silent_s = (now_s if trouble else self._read_s or now_s) - stream.heard_s
            if trouble or silent_s > patience_s:
                reason = trouble or self._hosts.why_silent
                marks.append(
                    stream.mark(now_s - patience_s, "lost" if silent_s > patience_s + LOST_S else "stale", reason)
                )
        return marks
