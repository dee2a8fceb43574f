"""Each server has a daemon thread that reads its page. A sample takes the latest reading, and waits for none."""

import os
import re
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from gputop.collectors.poller_thread import PollerThreads, wait
from gputop.collectors.servers.owner import Listener, find_listener, jobs_serving
from gputop.collectors.servers.page import read_page
from gputop.collectors.web import PORTS, Access, Endpoint
from gputop.errors import GputopError, SourceError
from gputop.samples import Sample, Server, ServerCounts

TOKEN_VARIABLE = "GPUTOP_SERVER_TOKEN"
EVERY_S = (0.5, 5)  # a page costs the server's own event loop some milliseconds; and a reading should be fresh
TIMEOUT_S = 8
LATE_S = 3
LISTENER_EVERY_S = 60
MOST_BYTES = 16 << 20
HINT = "SGLang needs --enable-metrics, and vLLM has none under --disable-log-stats. Name the server, not its router."


def metrics_url(url: str) -> str:
    """From the address that a client of the server would be given."""
    address, mark, query = url.strip().partition("?")
    address = address.rstrip("/")
    if not re.search(r"[^/]/metrics$", address):
        address = re.sub(r"(?<=[^/])/v1(/models|(/chat)?/completions)?$", "", address) + "/metrics"
    return address + mark + query


class Heard(NamedTuple):
    server: Server
    at_s: float  # on the monotonic clock


class Scraper:
    def __init__(self, url: str) -> None:
        self.endpoint = Endpoint(metrics_url(url), Access(os.environ.get(TOKEN_VARIABLE)), TIMEOUT_S, MOST_BYTES)
        self._address = parts = urlsplit(self.endpoint.shown)
        self.listener = Listener(parts.port or PORTS[parts.scheme], is_local=False)
        self.heard: Heard | None = None
        self.failure: str | None = None
        self._listener_due_s = 0.0

    def read(self) -> None:
        shown, reply = self.endpoint.shown, self.endpoint.request()
        at_s = time.monotonic()
        if reply.status == 404:
            raise SourceError("no-metrics", f"{shown} does not exist (HTTP 404). {HINT}")
        if reply.status != 200:
            raise self.endpoint.failure(reply)
        try:
            server = read_page(shown, reply.body.decode(errors="replace"))
        except ValueError:
            raise SourceError("bad-reply", f"The metrics of {shown} are not in Prometheus's text format.") from None
        if server is None:
            raise SourceError("no-metrics", f"{shown} has no metrics of vLLM or SGLang. {HINT}")
        if at_s >= self._listener_due_s or self.failure:  # after a restart, another process has the port
            self.listener = find_listener(self._address.hostname or "", self.listener.port)
            self._listener_due_s = at_s + LISTENER_EVERY_S
        self.heard, self.failure = Heard(server, at_s), None

    def keep_reading(self, every_s: float, closed: threading.Event) -> None:
        while not closed.wait(every_s - time.monotonic() % every_s):
            try:
                self.read()
            except GputopError as error:
                self.failure = str(error).removesuffix(HINT).strip()


class Servers:
    def __init__(self, urls: Sequence[str], interval_s: float) -> None:
        self._scrapers = list({each.endpoint.shown: each for each in map(Scraper, urls)}.values())
        self._every_s = min(max(interval_s, EVERY_S[0]), EVERY_S[1])
        self._closed = threading.Event()
        self._dated: dict[Scraper, tuple[Heard, ServerCounts]] = {}
        self._jobs: tuple[object, list[str | None]] = None, []

    async def start(self) -> None:
        """Each must answer once."""
        lanes = [PollerThreads("server") for _ in self._scrapers]
        try:
            firsts = [lane.run(scraper.read) for lane, scraper in zip(lanes, self._scrapers)]
            await wait(firsts, 2 * TIMEOUT_S)
            for first, scraper in zip(firsts, self._scrapers):
                if not first.done():  # looking a name up has no time limit
                    raise SourceError("timeout", f"{scraper.endpoint.shown} did not answer within {2 * TIMEOUT_S} s.")
                first.result()
            for lane, scraper in zip(lanes, self._scrapers):
                lane.run(partial(scraper.keep_reading, self._every_s, self._closed))
        finally:
            for lane in lanes:
                lane.close()

    def close(self) -> None:
        self._closed.set()

    def add_to(self, sample: Sample) -> Sample:
        latest = [(scraper, heard) for scraper in self._scrapers if (heard := scraper.heard)]
        known = [(heard.server.facts, scraper.listener) for scraper, heard in latest]
        if (sample.processes, known) != self._jobs[0]:
            self._jobs = (sample.processes, known), jobs_serving(sample, known)
        servers = (
            Server(facts._replace(job=job, is_local=listener.is_local), self._counts(*each, sample.time_s))
            for (facts, listener), job, each in zip(known, self._jobs[1], latest)
        )
        return sample._replace(servers=tuple(servers))

    def _counts(self, scraper: Scraper, heard: Heard, time_s: float) -> ServerCounts:
        age_s = time.monotonic() - heard.at_s
        if scraper not in self._dated or self._dated[scraper][0] is not heard:  # once, so that it is not taken for new
            self._dated[scraper] = heard, heard.server.counts._replace(read_s=round(time_s - age_s, 3))
        elif scraper.failure or age_s > self._every_s + LATE_S:
            return ServerCounts(reason=scraper.failure or "It is frozen, or slow to answer.")
        return self._dated[scraper][1]
