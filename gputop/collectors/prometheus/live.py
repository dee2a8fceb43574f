"""Follow Prometheus as it scrapes. The last minutes are fetched first, so that there are graphs and advice at once."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial
from statistics import median

from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.collectors.prometheus.api import PrometheusApi, fetch_in_chunks
from gputop.collectors.prometheus.hosts import LOST_AFTER_S, HostStream, HostStreams
from gputop.collectors.prometheus.scrapes import Scrape, fetch_scrapes
from gputop.collectors.prometheus.survey import Survey
from gputop.errors import SourceError
from gputop.samples import HostStatus, Sample

LOOKS_BACK_S = 900  # no poll fetches anything older
BACKFILL_READINGS = 4000  # in the first poll, of all GPUs together; they take the advisor some seconds
MIN_BACKFILL_SCRAPES = 3
MAX_BACKFILL_SCRAPES = 300
POLLS_PER_SCRAPE = 2
MAX_POLL_INTERVAL_S = 15
FAILURES_TOLERATED = 1  # in a row, before the hosts are shown as stale


class PrometheusSource:
    """A live source of a fleet's samples, which polls Prometheus. Times are by the server's clock."""

    def __init__(
        self, api: PrometheusApi, survey: Survey, host: str | None, interval_s: float, notes: list[str]
    ) -> None:
        """`survey` says which GPU metrics the server has and how often it scrapes. `interval_s` limits the polling."""
        self.origin, self.notes = survey.origin, notes
        self._api, self._survey = api, survey
        self._min_poll_interval_s = interval_s
        self._hosts = HostStreams(survey.interval_s, host, api.add_note, survey.selects_work)
        self._fetched_until_s: float | None = None
        self._clock_offset_s = 0.0  # the server's clock minus the monotonic one
        self._ingest_lag_s = 0.0  # the longest delay with which samples have arrived, as they do through remote write
        self._deferred: set[tuple[str, float]] = set()  # the hosts and times of scrapes that seemed incomplete
        self._failures_in_a_row = 0

    @property
    def _poll_interval_s(self) -> float:
        """The time between polls: a fraction of the hosts' usual scrape interval, within limits."""
        intervals_s = [stream.interval_s for stream in self._hosts.streams.values()] or [self._survey.interval_s]
        return max(min(median(intervals_s) / POLLS_PER_SCRAPE, MAX_POLL_INTERVAL_S), self._min_poll_interval_s)

    @property
    def _shortest_stale_after_s(self) -> float:
        """The shortest silence after which any of the hosts counts as stale."""
        return min(stream.stale_after_s for stream in self._hosts.streams.values())

    async def samples(self) -> AsyncGenerator[list[Sample], None]:
        """Yield the new samples of each poll. Only a failure of the first poll raises: later ones make hosts stale."""
        thread = PollerThreads("prometheus")
        try:
            while True:
                began_at, fetching = time.monotonic(), thread.run(self._fetch)
                while not fetching.done():
                    if self._fetched_until_s is not None and time.monotonic() - began_at > self._shortest_stale_after_s:
                        yield self._mark_all_silent(f"{self._api.safe_url} is slow to answer")
                    await wait([fetching], self._poll_interval_s)
                try:
                    samples = self._to_samples(*fetching.result())
                except SourceError as error:
                    if self._fetched_until_s is None:
                        raise
                    self._failures_in_a_row += 1
                    samples = self._mark_all_silent(str(error)) if self._failures_in_a_row > FAILURES_TOLERATED else []
                if samples:
                    yield samples
                await asyncio.sleep(began_at + self._poll_interval_s - time.monotonic())
        finally:
            thread.close()

    def _fetch(self) -> tuple[float, list[Scrape]]:
        """Return the server's time, and the scrapes that may be new. This blocks."""
        now_s = self._api.now_s()
        self._clock_offset_s = now_s - time.monotonic()
        scrapes = self._fetch_between(max(self._fetch_start_s(now_s), now_s - LOOKS_BACK_S), now_s)
        if not scrapes and self._fetched_until_s is None:  # the exporters have stopped, so show them as they last were
            end_s = self._survey.spans[-1].end_s  # of the last period with samples, to the nearest `bucket_s`
            scrapes = self._fetch_between(end_s - self._survey.bucket_s, end_s)
        return now_s, scrapes

    def _fetch_start_s(self, now_s: float) -> float:
        """Return the time from which the next poll fetches.

        The first poll goes some way back, so that there are graphs at once. Later polls overlap the one before, because
        Prometheus stores a sample when its scrape ends but gives it the time at which the scrape began.
        """
        if self._fetched_until_s is None:
            scrape_count = BACKFILL_READINGS // self._survey.gpu_count
            return now_s - min(max(scrape_count, MIN_BACKFILL_SCRAPES), MAX_BACKFILL_SCRAPES) * self._survey.interval_s
        streams = self._hosts.streams.values()
        start_s = self._fetched_until_s - self._ingest_lag_s
        if self._failures_in_a_row or any(stream.last.host.status == "stale" for stream in streams):
            start_s -= 2 * self._shortest_stale_after_s  # to find samples that were missed
        return min([start_s, *(stream.scraped_s for stream in streams if stream.last.host.status == "ok")])

    def _fetch_between(self, after_s: float, until_s: float) -> list[Scrape]:
        """Return all the scrapes between two times, fetched in as many queries as the server needs."""
        survey, fetch = self._survey, partial(fetch_scrapes, self._api, self._survey.matchers)
        chunks = fetch_in_chunks(after_s, until_s, survey.interval_s, survey.steps_per_query, fetch)
        return [scrape for chunk in chunks for scrape in chunk]

    def _to_samples(self, now_s: float, scrapes: list[Scrape]) -> list[Sample]:
        """Return the new samples in one poll's scrapes, and a stale or lost one for each host that is silent."""
        self._hosts.assign_names(scrapes)
        newest_scrapes = {scrape.target: scrape for scrape in scrapes}
        deferred_before, self._deferred = self._deferred, set()
        samples = []
        for scrape in scrapes:
            stream = self._hosts.stream_of(scrape)
            self._measure_lag(stream, scrape, now_s)
            # Remote write delivers a scrape in pieces, so a newest scrape that lacks series waits one more poll.
            may_be_partial = scrape is newest_scrapes[scrape.target] and len(scrape.cells) < stream.series_count
            key = stream.name, scrape.time_s
            if may_be_partial and key not in deferred_before and self._fetched_until_s is not None:
                self._deferred.add(key)
            elif sample := stream.add(scrape):
                samples.append(sample)
        if not self._hosts.streams:
            raise SourceError("no-metrics", f"{self._api.safe_url} has no series that is of a GPU.")
        self._fetched_until_s, self._failures_in_a_row = now_s, 0
        return samples + self._mark_overdue_hosts(now_s)

    def _measure_lag(self, stream: HostStream, scrape: Scrape, now_s: float) -> None:
        """Update the estimate of how late samples reach Prometheus, from a scrape that arrived late.

        It is late if it is new, and yet its host has already been reported as silent at or after its time.
        """
        is_late = stream.scraped_s < scrape.time_s <= stream.last.time_s
        if is_late and not self._failures_in_a_row:
            self._ingest_lag_s = min(max(self._ingest_lag_s, now_s - scrape.time_s), LOST_AFTER_S)

    def _mark_overdue_hosts(self, fetched_until_s: float) -> list[Sample]:
        """For each host whose next scrape is overdue, return a sample with no readings that gives its status."""
        return [
            self._hosts.mark_no_samples(
                stream, self._silent_sample_time_s(stream), self._silent_status(stream, fetched_until_s)
            )
            for stream in self._hosts.streams.values()
            if fetched_until_s - stream.scraped_s > self._allowed_silence_s(stream)
        ]

    def _mark_all_silent(self, reason: str) -> list[Sample]:
        """Return a stale or lost sample for every host, because Prometheus itself cannot be read."""
        now_s = time.monotonic() + self._clock_offset_s
        return [
            stream.mark_silent(self._silent_sample_time_s(stream), self._silent_status(stream, now_s), reason)
            for stream in self._hosts.streams.values()
        ]

    def _allowed_silence_s(self, stream: HostStream) -> float:
        """Return how long a host may seem silent before it is stale, given how late samples have been arriving."""
        return stream.stale_after_s + self._ingest_lag_s

    def _silent_status(self, stream: HostStream, now_s: float) -> HostStatus:
        """Return "lost" for a host that has been silent for long, or else "stale"."""
        return "lost" if now_s - stream.scraped_s > self._allowed_silence_s(stream) + LOST_AFTER_S else "stale"

    def _silent_sample_time_s(self, stream: HostStream) -> float:
        """Return the time for a stale or lost sample. It lags the clock, to leave room for samples on their way."""
        return time.monotonic() + self._clock_offset_s - self._allowed_silence_s(stream)
