"""One server's readings, folded."""

from collections import deque
from typing import NamedTuple

from gputop.advisor.serving.traffic import Traffic, between, quantile
from gputop.advisor.session.history import History
from gputop.samples import Reading, Server, ServerCounts, ServerFacts

WINDOW_S, LEAST_KEPT = 120, 12  # what the rules judge by
NOW_S = 30  # what the present rates and latencies are of
PEAK_S = 10  # a shorter burst only makes a short queue
LONGEST_STEP_S = 60  # between readings: more of it than this was not watched
QUANTILES = {"p50": 0.5, "p95": 0.95}


class Moment(NamedTuple):
    counts: ServerCounts
    total: Traffic  # of the session so far
    step: Traffic  # since the reading before
    moved: bool  # in that time


class Peaks(NamedTuple):
    """Since the server last started, as its settings may have been others before."""

    watched_s: float = 0
    queued_s: float = 0
    began: Traffic = Traffic()
    kv_cache_pct: float | None = None
    running: int | None = None
    waiting: int | None = None
    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None


class ServerLog:
    def __init__(self, facts: ServerFacts, time_s: float) -> None:
        self.facts = facts
        self.job_id = facts.job  # it stays when the job ends
        self.last = ServerCounts()
        self.reason: str | None = None  # why it is stale
        self.read_at_s = self.moved_at_s = self.stuck_since_s = time_s
        self.waiting_when_moved = 0
        self.restarts = 0
        self.total, self.peaks = Traffic(), Peaks()
        self.moments: deque[Moment] = deque()
        self.history = History()  # of the KV cache's use, as `util_pct`

    @property
    def now(self) -> ServerCounts:
        return ServerCounts() if self.reason else self.last

    @property
    def name(self) -> str:
        return self.facts.engine

    def add(self, time_s: float, server: Server) -> bool:
        """Whether it went stale or came back."""
        (self.facts, counts), was_stale = server, self.reason is not None
        self.job_id = self.facts.job or self.job_id
        self.reason = None if counts.read_s is not None else counts.reason or "It does not answer."
        if counts.read_s is not None:
            self.history.add(time_s, Reading(util_pct=counts.kv_cache_pct))
            if counts.read_s != self.last.read_s:
                self._fold(time_s, counts, was_stale)
        return was_stale != (self.reason is not None)

    def _fold(self, time_s: float, counts: ServerCounts, after_gap: bool) -> None:
        before, self.last, self.read_at_s = self.last, counts, time_s
        step = None if before.read_s is None else between(before, counts)
        if step is None or step.seconds <= 0:
            self.restarts += step is None and before.read_s is not None
            step, moved, self.peaks = Traffic(), False, Peaks(began=self.total)
            self.moments.clear()
        else:  # a long prompt shows only in the cache, and so does all of an older SGLang's work
            moved = any(step[1:5]) or any(step.token_gaps) or counts.kv_cache_pct != before.kv_cache_pct
        self.total = self.total.plus(step)
        if moved or not step.seconds:
            self.moved_at_s, self.waiting_when_moved = time_s, counts.waiting or 0
        if moved or not step.seconds or not (before.running or before.waiting) or before.asleep:
            self.stuck_since_s = time_s
        self.moments.append(Moment(counts, self.total, step, moved))
        while len(self.moments) > LEAST_KEPT and self.total.seconds - self.moments[1].total.seconds >= WINDOW_S:
            self.moments.popleft()
        self._note_peaks(0 if after_gap else min(step.seconds, LONGEST_STEP_S), moved)

    def _note_peaks(self, watched_s: float, moved: bool) -> None:
        peaks, counts, burst = self.peaks, self.last, self.traffic(PEAK_S)
        rates = (burst.per_s(name) if burst.seconds >= PEAK_S else None for name in ("prompt_tokens", "output_tokens"))
        latest = (counts.kv_cache_pct, counts.running, counts.waiting, *rates)
        most = (a if b is None else max(a or 0, b) for a, b in zip(peaks[3:], latest))
        queued_s = peaks.queued_s + watched_s * bool(moved and counts.waiting)
        self.peaks = Peaks._make([peaks.watched_s + watched_s, queued_s, peaks.began, *most])

    def traffic(self, span_s: float = NOW_S) -> Traffic:
        """Of at least that long, if it has been watched for so long."""
        if self.reason or len(self.moments) < 2:
            return Traffic()
        earlier = (each for each in reversed(self.moments) if self.total.seconds - each.total.seconds >= span_s)
        return self.total.minus(next(earlier, self.moments[0]).total)

    def latencies(self, traffic: Traffic) -> dict[str, dict[str, float | None]]:
        """In seconds, by what is timed and by quantile."""
        histograms = {
            "first_token": (self.facts.first_token_edges_us, traffic.first_tokens),
            "between_tokens": (self.facts.token_gap_edges_us, traffic.token_gaps),
        }
        return {
            what: {name: (us := quantile(*histogram, share)) and us / 1e6 for name, share in QUANTILES.items()}
            for what, histogram in histograms.items()
        }
