"""The history of one inference server's metrics: its totals, its peaks and its recent readings."""

from collections import deque
from typing import NamedTuple, TypeVar

from gputop.advisor.serving.traffic import COUNTERS, Traffic, quantile, traffic_between
from gputop.advisor.session.history import History
from gputop.samples import Reading, Server, ServerCounts, ServerFacts

Number = TypeVar("Number", int, float)

WINDOW_S, LEAST_KEPT = 120, 12  # the rules judge by this many seconds, and by at least this many readings
NOW_S = 30  # the period of the present rates and latencies
PEAK_S = 10  # the period of a peak rate: a shorter burst only makes a short queue
LONGEST_STEP_S = 60  # of a longer time between two readings, only this much counts as watched
QUANTILES = {"p50": 0.5, "p95": 0.95}


class Scrape(NamedTuple):
    """One reading of a server's metrics."""

    counts: ServerCounts
    total: Traffic  # of the session so far
    change: Traffic  # since the reading before
    made_progress: bool  # since the reading before


class Peaks(NamedTuple):
    """A server's highest figures since it last started. Before that, its settings may have been different."""

    watched_s: float = 0
    queued_s: float = 0  # of the time watched, that in which requests waited
    total_at_start: Traffic = Traffic()
    kv_cache_pct: float | None = None
    running: int | None = None
    waiting: int | None = None
    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class ServerLog:
    """All that a session knows of one inference server."""

    def __init__(self, facts: ServerFacts, time_s: float) -> None:
        self.facts = facts
        self.job_id = facts.job  # it stays when the job ends
        self.last = ServerCounts()  # the latest reading that succeeded
        self.reason: str | None = None  # why the metrics cannot be read at present
        self.read_at_s = time_s
        self.progressed_at_s = time_s
        self.stuck_since_s = time_s  # since when it has had requests and made no progress
        self.waiting_at_last_progress = 0
        self.restarts = 0
        self.total, self.peaks = Traffic(), Peaks()
        self.scrapes: deque[Scrape] = deque()
        self.history = History()  # of the KV cache's use, stored as `util_pct`

    @property
    def now(self) -> ServerCounts:
        """The latest metrics, or all unknown while the server does not answer (`reason` then says why)."""
        return ServerCounts() if self.reason else self.last

    @property
    def name(self) -> str:
        return self.facts.engine

    @property
    def traffic_since_start(self) -> Traffic:
        """The traffic that was seen since the server last started."""
        return self.total.minus(self.peaks.total_at_start)

    def add(self, time_s: float, server: Server) -> bool:
        """Take in a sample of the server. Return whether it has just stopped answering, or answers again."""
        self.facts, counts = server
        self.job_id = self.facts.job or self.job_id
        was_silent = self.reason is not None
        if counts.read_s is None:
            self.reason = counts.reason or "It does not answer."
            return not was_silent
        self.reason = None
        self.history.add(time_s, Reading(util_pct=counts.kv_cache_pct))
        if counts.read_s != self.last.read_s:  # samples may come more often than the metrics are read
            self._add_scrape(time_s, counts, was_silent)
        return was_silent

    def _add_scrape(self, time_s: float, counts: ServerCounts, was_silent: bool) -> None:
        """Add a new reading of the server's metrics to the totals, the recent readings and the peaks.

        A counter that fell shows a restart, after which the recent readings and the peaks begin afresh. `was_silent`
        says that the server did not answer just before, so that the time since the last reading was not watched.
        """
        before, self.last, self.read_at_s = self.last, counts, time_s
        change = None if before.read_s is None else traffic_between(before, counts)
        if change is None and before.read_s is not None:
            self.restarts += 1
        if change is None or change.seconds <= 0:
            change, made_progress, is_first = Traffic(), False, True
            self.peaks = Peaks(total_at_start=self.total)
            self.scrapes.clear()
        else:
            made_progress, is_first = _made_progress(before, counts, change), False
        if made_progress or is_first:
            self.progressed_at_s = self.stuck_since_s = time_s
            self.waiting_at_last_progress = counts.waiting or 0
        elif not _has_requests(before):
            self.stuck_since_s = time_s
        self.total = self.total.plus(change)
        self._keep(Scrape(counts, self.total, change, made_progress))
        self._update_peaks(0 if was_silent else min(change.seconds, LONGEST_STEP_S), made_progress)

    def _keep(self, scrape: Scrape) -> None:
        """Store a reading, and drop those that are no longer needed to cover the rules' window."""
        self.scrapes.append(scrape)
        while len(self.scrapes) > LEAST_KEPT and self.total.seconds - self.scrapes[1].total.seconds >= WINDOW_S:
            self.scrapes.popleft()

    def _update_peaks(self, watched_s: float, made_progress: bool) -> None:
        """Update the highest figures with the latest reading, and add its `watched_s` seconds to the time watched.

        Token rates count only if they were measured over a full `PEAK_S`. Time counts as queued only if the server
        `made_progress`, because its gauges stand still once it stops working.
        """
        peaks, counts, recent = self.peaks, self.last, self.traffic(PEAK_S)
        if recent.seconds < PEAK_S:
            recent = Traffic()
        self.peaks = Peaks(
            watched_s=peaks.watched_s + watched_s,
            queued_s=peaks.queued_s + (watched_s if made_progress and counts.waiting else 0),
            total_at_start=peaks.total_at_start,
            kv_cache_pct=_higher(peaks.kv_cache_pct, counts.kv_cache_pct),
            running=_higher(peaks.running, counts.running),
            waiting=_higher(peaks.waiting, counts.waiting),
            prompt_tokens_per_s=_higher(peaks.prompt_tokens_per_s, recent.per_s("prompt_tokens")),
            output_tokens_per_s=_higher(peaks.output_tokens_per_s, recent.per_s("output_tokens")),
        )

    def traffic(self, span_s: float = NOW_S) -> Traffic:
        """Return the recent traffic: of at least `span_s` seconds, or of all the readings that are kept."""
        if self.reason or len(self.scrapes) < 2:
            return Traffic()
        for scrape in reversed(self.scrapes):
            if self.total.seconds - scrape.total.seconds >= span_s:
                return self.total.minus(scrape.total)
        return self.total.minus(self.scrapes[0].total)

    def latencies(self, traffic: Traffic) -> dict[str, dict[str, float | None]]:
        """Return the seconds to the first token and between tokens, each at the `QUANTILES`."""
        return {
            "first_token": _quantiles_s(self.facts.first_token_edges_us, traffic.first_tokens),
            "between_tokens": _quantiles_s(self.facts.token_gap_edges_us, traffic.token_gaps),
        }


def _has_requests(counts: ServerCounts) -> bool:
    """Return whether a server has requests that it should be working on."""
    return bool(counts.running or counts.waiting) and not counts.asleep


def _made_progress(before: ServerCounts, now: ServerCounts, change: Traffic) -> bool:
    """Return whether a server worked between two readings: a counter rose, or the use of its KV cache changed.

    Work on a long prompt shows only in the cache, and so does all the work of older versions of SGLang.
    """
    has_counted = any(getattr(change, name) for name in COUNTERS) or any(change.token_gaps)
    return has_counted or now.kv_cache_pct != before.kv_cache_pct


def _higher(peak: Number | None, value: Number | None) -> Number | None:
    return peak if value is None else max(peak or 0, value)


def _quantiles_s(edges_us: tuple[int, ...], counts: tuple[int, ...]) -> dict[str, float | None]:
    """Return the `QUANTILES`, in seconds, of a histogram whose edges are in microseconds."""
    quantiles_us = {name: quantile(edges_us, counts, share) for name, share in QUANTILES.items()}
    return {name: None if value is None else value / 1e6 for name, value in quantiles_us.items()}
