"""Survey a period with a few cheap queries: whether Prometheus has GPU metrics for it, when, and how many."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gputop.collectors.logs.dcgm import metrics_of
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.api import PrometheusApi, Series, fetch_in_chunks, promql_range
from gputop.collectors.prometheus.exposition import SIMULATED
from gputop.collectors.prometheus.labels import HOST_LABELS, OLD_WORKLOAD_LABELS, WORKLOAD_LABELS
from gputop.collectors.prometheus.selector import Matcher, promql_selector
from gputop.errors import SourceError
from gputop.samples import Origin
from gputop.units import duration

MAX_BUCKETS = 200  # a period is counted in buckets of time
MIN_BUCKET_S = 120  # longer than any usual scrape interval
READINGS_PER_QUERY = 6000
MIN_STEPS_PER_QUERY = 8  # each reply repeats every series' labels, which would outweigh fewer points
_WORK_LABELS = (*WORKLOAD_LABELS, *OLD_WORKLOAD_LABELS, "hpc_job")
# Every GPU has one of these. MIG lacks the utilization, and a lost GPU has only the last.
_GPU_METRICS = (*metrics_of("util_pct", "memory_used_bytes", "power_w"), exposition.GPU_INFO)


class TimeSpan(NamedTuple):
    """A stretch of time, in Unix seconds."""

    start_s: float
    end_s: float


class Survey(NamedTuple):
    """An overview of the GPU metrics that Prometheus has for a period: when there are any, and how many."""

    matchers: Sequence[Matcher]  # the user's, adapted to the server's labels and narrowed to the host
    period: TimeSpan
    spans: list[TimeSpan]  # the parts of the period that have samples
    reading_count: int  # one reading is one GPU in one scrape
    gpu_count: int  # the most at any one time
    interval_s: float  # between scrapes; an overestimate if no bucket was scraped throughout
    bucket_s: float  # the precision of `spans`
    origin: Origin

    @property
    def selects_work(self) -> bool:
        """Whether the matchers pick out certain pods or jobs, so that a host's series end when that work does."""
        return any(matcher.label.removeprefix("exported_") in _WORK_LABELS for matcher in self.matchers)

    @property
    def steps_per_query(self) -> int:
        """How many scrapes or steps to fetch in one query."""
        return max(READINGS_PER_QUERY // self.gpu_count, MIN_STEPS_PER_QUERY)


class _BucketCounter:
    """Splits a period into equal buckets of time, and counts the GPU readings and the GPUs in each."""

    def __init__(self, api: PrometheusApi, period: TimeSpan) -> None:
        self._api = api
        span_s = max(period.end_s - period.start_s, 1)
        self.bucket_s = MIN_BUCKET_S * math.ceil(span_s / MAX_BUCKETS / MIN_BUCKET_S)
        # Buckets begin at round times, to which a caching front end would move them anyway.
        self._start_s = period.start_s // self.bucket_s * self.bucket_s
        self._end_s = math.ceil(period.end_s / self.bucket_s) * self.bucket_s

    def count_readings(self, matchers: Sequence[Matcher]) -> list[Series]:
        """Return the number of GPU readings in each equal part of the period, for simulated and real hosts apart."""
        return self._query(f"sum by ({SIMULATED}) {self._readings_of_each_gpu(matchers)}")

    def count_gpus(self, matchers: Sequence[Matcher]) -> list[Series]:
        """Return the number of GPUs that have a reading in each bucket."""
        return self._query(f"count{self._readings_of_each_gpu(matchers)}")

    def _readings_of_each_gpu(self, matchers: Sequence[Matcher]) -> str:
        """Return PromQL, in parentheses, for the number of samples that each GPU has in one bucket of time.

        No one metric exists for every GPU, so `or` takes the first of several that the GPU has.
        """
        selectors = [promql_selector([metric], matchers) + promql_range(self.bucket_s) for metric in _GPU_METRICS]
        counts = [f"max by (job, instance, gpu, UUID, {SIMULATED}) (count_over_time({text}))" for text in selectors]
        return f"({' or '.join(counts)})"

    def _query(self, query: str) -> list[Series]:
        """Evaluate a query at the end of each bucket."""

        def fetch(after_s: float, until_s: float) -> list[Series]:
            return self._api.query_range(query, after_s + self.bucket_s, until_s, self.bucket_s)

        bucket_count = MAX_BUCKETS + 2  # rounding may add one at each end
        chunks = fetch_in_chunks(self._start_s, self._end_s, self.bucket_s, bucket_count, fetch)
        return [series for chunk in chunks for series in chunk]


def survey(api: PrometheusApi, matchers: Sequence[Matcher], host: str | None, since_s: float, until_s: float) -> Survey:
    """Find out with a few cheap queries when a period has GPU metrics, for how many GPUs, and how often scraped.

    Only series that fit `matchers`, and `host` if it is given, count. Raise a SourceError if there are none.
    """
    period = TimeSpan(since_s, until_s)
    counter = _BucketCounter(api, period)
    matchers = _adapt_workload_labels(api, counter, matchers)
    for host_matchers in _host_matcher_choices(host):
        narrowed = [*matchers, *host_matchers]
        if reading_series := counter.count_readings(narrowed):
            break
    readings_by_bucket = _totals_by_time(reading_series)
    gpus_by_bucket = _totals_by_time(counter.count_gpus(narrowed)) if readings_by_bucket else {}
    if not gpus_by_bucket:
        raise _no_metrics_error(api, matchers, host, until_s - since_s)
    spans = _join_buckets(sorted(readings_by_bucket), counter.bucket_s, period)
    simulated = {SIMULATED in series.labels for series in reading_series}
    if simulated == {True, False}:
        api.add_note(f"""Only some of these hosts are simulated. --selector '{SIMULATED}=""' leaves them out.""")
    price = _stated_price(api, narrowed, spans[-1].end_s, counter.bucket_s)
    return Survey(
        narrowed,
        period,
        spans,
        reading_count=sum(readings_by_bucket.values()),
        gpu_count=max(gpus_by_bucket.values()),
        interval_s=min(
            counter.bucket_s * gpus_by_bucket.get(end_s, 1) / count for end_s, count in readings_by_bucket.items()
        ),
        bucket_s=counter.bucket_s,
        origin=Origin(simulated=any(simulated), usd_per_hour=price, log_format="prometheus", fleet=True),
    )


def _adapt_workload_labels(
    api: PrometheusApi, counter: _BucketCounter, matchers: Sequence[Matcher]
) -> Sequence[Matcher]:
    """Return the matchers with pod, namespace and container changed to exported_..., if this server renames them so."""
    on_workload = [matcher for matcher in matchers if matcher.label in WORKLOAD_LABELS]
    if not on_workload or not counter.count_gpus([Matcher("exported_pod", "!=", "")]):
        return matchers
    label = on_workload[0].label
    api.add_note(f"Here the workload's {label} is in the label exported_{label}, so that was matched.")
    return [
        matcher._replace(label=f"exported_{matcher.label}") if matcher in on_workload else matcher
        for matcher in matchers
    ]


def _host_matcher_choices(host: str | None) -> list[list[Matcher]]:
    """Return the lists of matchers to try in turn for a host's name, which may be in any of several labels."""
    if host is None:
        return [[]]
    if "@" in host:  # NAME@INSTANCE, as gputop names one of two hosts that report the same name
        return [[Matcher("instance", "=", host.partition("@")[2])]]
    by_instance = Matcher("instance", "=~", re.escape(host) + r"(:\d+)?")
    return [*([Matcher(label, "=", host)] for label in HOST_LABELS), [by_instance]]


def _totals_by_time(counts: Sequence[Series]) -> dict[float, int]:
    """Add up series of counts at each time. Times at which the total is zero are left out."""
    totals: dict[float, int] = defaultdict(int)
    for series in counts:
        for time_s, text in series.points:
            if text.isdecimal() and int(text):
                totals[time_s] += int(text)
    return totals


def _join_buckets(bucket_ends_s: list[float], bucket_s: float, period: TimeSpan) -> list[TimeSpan]:
    """Merge adjacent buckets of time, given by their ends, into spans within the period.

    Each span starts a second early, as a margin.
    """
    spans: list[TimeSpan] = []
    for end_s in bucket_ends_s:
        if spans and spans[-1].end_s >= end_s - bucket_s:
            start_s = spans.pop().start_s
        else:
            start_s = max(end_s - bucket_s - 1, period.start_s)
        spans.append(TimeSpan(start_s, min(end_s, period.end_s)))
    return spans


def _stated_price(api: PrometheusApi, matchers: Sequence[Matcher], time_s: float, bucket_s: float) -> float | None:
    """Return the price of a GPU-hour that the user gave to `gputop serve`, if it is the same on every host."""
    prices = f"last_over_time({promql_selector([exposition.PRICE], matchers)}{promql_range(bucket_s)})"
    distinct_prices = api.query(f'count_values by (source) ("price", {prices})', time_s)
    if len(distinct_prices) != 1 or distinct_prices[0].labels.get("source") != "own":  # not the user's own price
        return None
    price = distinct_prices[0].labels.get("price", "")
    return float(price) if re.fullmatch(r"\d{1,5}(\.\d+)?", price) else None


def _no_metrics_error(api: PrometheusApi, matchers: Sequence[Matcher], host: str | None, span_s: float) -> SourceError:
    """Return the error for a period with no GPU metrics, which names any filters that the user gave."""
    filters = [str(matcher) for matcher in matchers]
    if host:
        filters.append(f"the host {host}")
    if filters:
        problem, advice = f"nothing for {' and '.join(filters)}", "Check the labels"
    else:
        problem, advice = "no GPU metrics", "Check that it scrapes dcgm-exporter or `gputop serve`"
    return SourceError(
        "no-metrics", f"{api.safe_url} has {problem} in those {duration(span_s)}. {advice}, or give another --since."
    )
