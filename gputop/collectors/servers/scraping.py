"""Scrape inference servers, each on a daemon thread. A sample takes the latest readings, and waits for none."""

import os
import re
import threading
import time
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.collectors.servers.owner import Listener, find_listener, jobs_serving
from gputop.collectors.servers.page import read_page
from gputop.collectors.web import DEFAULT_PORTS, Access, Endpoint
from gputop.errors import GputopError, SourceError
from gputop.samples import Sample, Server, ServerCounts, ServerFacts

TOKEN_VARIABLE = "GPUTOP_SERVER_TOKEN"
MIN_INTERVAL_S = 0.5  # each page costs the server's own event loop some milliseconds
MAX_INTERVAL_S = 5  # so that a reading is fresh, however seldom gputop samples
TIMEOUT_S = 8
LATE_S = 3  # a reading that is this much older than the interval is no longer shown
FIND_LISTENER_EVERY_S = 60
MAX_PAGE_BYTES = 16 * 2**20
HINT = "SGLang needs --enable-metrics, and vLLM has none under --disable-log-stats. Name the server, not its router."


def metrics_url(url: str) -> str:
    """Return the URL of a server's metrics page, given that page, the server's address or its OpenAI API's URL."""
    address, question_mark, query = url.strip().partition("?")
    address = address.rstrip("/")
    if not re.search(r"[^/]/metrics$", address):
        address = re.sub(r"(?<=[^/])/v1(/models|(/chat)?/completions)?$", "", address) + "/metrics"
    return address + question_mark + query


class ServerReading(NamedTuple):
    """The result of one scrape."""

    server: Server
    read_at: float  # on the monotonic clock


class Scraper:
    """Reads one server's metrics page, and keeps the latest reading."""

    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(metrics_url(url), Access(os.environ.get(TOKEN_VARIABLE)), TIMEOUT_S, MAX_PAGE_BYTES)
        address = urlsplit(self.endpoint.safe_url)
        self._hostname = address.hostname or ""
        self.listener = Listener(address.port or DEFAULT_PORTS[address.scheme], is_local=False)
        self.latest: ServerReading | None = None
        self._failure: str | None = None  # why the last scrape failed, if it did
        self._find_listener_at = 0.0
        self._reported: ServerReading | None = None  # the reading that `_reported_counts` came from
        self._reported_counts = ServerCounts()

    def scrape(self) -> None:
        """Read the page into `latest`, or raise a SourceError. Now and then, look up which process has the port."""
        url, reply = self.endpoint.safe_url, self.endpoint.request()
        read_at = time.monotonic()
        if reply.status == HTTPStatus.NOT_FOUND:
            raise SourceError("no-metrics", f"{url} does not exist (HTTP 404).")
        if reply.status != HTTPStatus.OK:
            raise self.endpoint.status_error(reply)
        try:
            server = read_page(url, reply.body.decode(errors="replace"))
        except ValueError:
            raise SourceError("bad-reply", f"The metrics of {url} are not in Prometheus's text format.") from None
        if server is None:
            raise SourceError("no-metrics", f"{url} has no metrics of vLLM or SGLang.")
        if read_at >= self._find_listener_at or self._failure:  # after a restart, another process has the port
            self.listener = find_listener(self._hostname, self.listener.port)
            self._find_listener_at = read_at + FIND_LISTENER_EVERY_S
        self.latest, self._failure = ServerReading(server, read_at), None

    def scrape_until(self, closed: threading.Event, interval_s: float) -> None:
        """Scrape at each interval until `closed` is set. A failure is kept for `counts` to report."""
        while not closed.wait(interval_s - time.monotonic() % interval_s):
            try:
                self.scrape()
            except GputopError as error:
                self._failure = str(error)

    def counts(self, reading: ServerReading, sample_time_s: float, max_age_s: float) -> ServerCounts:
        """Return a server's counters for a sample, or a record with only the reason why they are unavailable.

        A reading is always returned the first time. It is repeated in later samples until it is older than `max_age_s`
        or a scrape fails. Its time, `read_s`, is set only once, so that a repeat is not taken for a new reading.
        """
        age_s = time.monotonic() - reading.read_at
        if reading is not self._reported:
            self._reported = reading
            self._reported_counts = reading.server.counts._replace(read_s=round(sample_time_s - age_s, 3))
        elif self._failure or age_s > max_age_s:
            return ServerCounts(reason=self._failure or "It is frozen, or slow to answer.")
        return self._reported_counts


class Servers:
    """The inference servers that the user named."""

    def __init__(self, urls: Sequence[str], interval_s: float) -> None:
        scrapers_by_url = {scraper.endpoint.safe_url: scraper for scraper in map(Scraper, urls)}
        self._scrapers = list(scrapers_by_url.values())
        self._interval_s = min(max(interval_s, MIN_INTERVAL_S), MAX_INTERVAL_S)
        self._closed = threading.Event()
        self._jobs: list[str | None] = []  # the job of each server
        self._jobs_inputs: object = None  # what `_jobs` was worked out from

    async def start(self) -> None:
        """Scrape each server once, and go on in the background. Raise a SourceError if any first scrape fails."""
        threads = [PollerThreads("server") for _ in self._scrapers]
        try:
            first_scrapes = [thread.run(scraper.scrape) for thread, scraper in zip(threads, self._scrapers)]
            timeout_s = 2 * TIMEOUT_S  # the request's own timeout does not cover the look-up of the host's name
            await wait(first_scrapes, timeout_s)
            for scrape, scraper in zip(first_scrapes, self._scrapers):
                if not scrape.done():
                    raise SourceError("timeout", f"{scraper.endpoint.safe_url} did not answer within {timeout_s} s.")
                scrape.result()
            for thread, scraper in zip(threads, self._scrapers):
                thread.run(partial(scraper.scrape_until, self._closed, self._interval_s))
        except SourceError as error:
            if error.code == "no-metrics":
                raise SourceError(error.code, f"{error} {HINT}") from None
            raise
        finally:
            for thread in threads:
                thread.close()

    def close(self) -> None:
        self._closed.set()

    def add_to(self, sample: Sample) -> Sample:
        """Return the sample with each server's latest reading, and the job that serves it."""
        readings = {scraper: reading for scraper in self._scrapers if (reading := scraper.latest)}
        jobs = self._jobs_of(
            sample, [(reading.server.facts, scraper.listener) for scraper, reading in readings.items()]
        )
        servers = []
        for (scraper, reading), job in zip(readings.items(), jobs):
            facts = reading.server.facts._replace(job=job, is_local=scraper.listener.is_local)
            servers.append(Server(facts, scraper.counts(reading, sample.time_s, self._interval_s + LATE_S)))
        return sample._replace(servers=tuple(servers))

    def _jobs_of(self, sample: Sample, servers: list[tuple[ServerFacts, Listener]]) -> list[str | None]:
        """Return each server's job, working it out again only when the processes or the servers have changed."""
        if (sample.processes, servers) != self._jobs_inputs:
            self._jobs_inputs = sample.processes, servers
            self._jobs = jobs_serving(sample, servers)
        return self._jobs
