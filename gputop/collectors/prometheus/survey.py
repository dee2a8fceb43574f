"""A first, cheap look at a period: whether it holds anything, when, and how much."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from gputop.collectors.logs.dcgm import metrics_of
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.api import Api, Series, in_parts, window
from gputop.collectors.prometheus.labels import HOST_LABELS, WORKLOAD_LABELS
from gputop.collectors.prometheus.selector import Matcher, select
from gputop.errors import SourceError
from gputop.samples import HAS_LEFT, Origin
from gputop.units import duration

BUCKETS = 200
LEAST_BUCKET_S = 120  # longer than any usual scrape interval
READINGS_AT_ONCE = 6000
LEAST_STEPS_AT_ONCE = 8  # each reply repeats every series' labels, which outweigh fewer points
_OF_WORK = (*WORKLOAD_LABELS, "pod_name", "pod_namespace", "container_name", "hpc_job")
# Every GPU has one of these. MIG lacks the utilization, and a lost GPU has only the last.
_SIGNS = (*metrics_of("util_pct", "memory_used_bytes", "power_w"), exposition.GPU_INFO)


class Survey(NamedTuple):
    matchers: Sequence[Matcher]
    period: tuple[float, float]
    spans: list[tuple[float, float]]  # outside these there is nothing
    readings: int
    gpus: int  # at most, at one time
    interval_s: float  # between scrapes; too long if the fullest bucket is not full
    bucket_s: float  # what the spans are exact to
    origin: Origin

    @property
    def left_reason(self) -> str | None:
        """Why a host falls silent, if the selector is of work: its series end with that work."""
        labels = {matcher.label.removeprefix("exported_") for matcher in self.matchers}
        return None if labels.isdisjoint(_OF_WORK) else f"It is silent, or the selected work {HAS_LEFT}"

    @property
    def at_once(self) -> int:
        """How many scrapes or steps to fetch in one call."""
        return max(READINGS_AT_ONCE // self.gpus, LEAST_STEPS_AT_ONCE)


def survey(api: Api, matchers: Sequence[Matcher], host: str | None, since_s: float, until_s: float) -> Survey:
    bucket_s = LEAST_BUCKET_S * math.ceil(max(until_s - since_s, 1) / BUCKETS / LEAST_BUCKET_S)

    def over_buckets(query: str) -> list[Series]:
        """On round times, to which a caching front end would move them anyway."""
        first_s, last_s = since_s // bucket_s * bucket_s, math.ceil(until_s / bucket_s) * bucket_s
        parts = in_parts(
            first_s, last_s, bucket_s, BUCKETS + 2, lambda a, b: api.stepped(query, a + bucket_s, b, bucket_s)
        )
        return [series for part in parts for series in part]

    def counts(chosen: Sequence[Matcher]) -> str:
        each = f"max by (job, instance, gpu, UUID, {exposition.SIMULATED}) (count_over_time(%s{window(bucket_s)}))"
        return "(" + " or ".join(each % select([metric], chosen) for metric in _SIGNS) + ")"

    plain = [matcher for matcher in matchers if matcher.label in WORKLOAD_LABELS]
    if plain and over_buckets(f"count({counts([Matcher('exported_pod', '!=', '')])})"):
        matchers = [each._replace(label="exported_" * (each in plain) + each.label) for each in matchers]
        api.say(f"Here the workload's {plain[0].label} is in the label exported_{plain[0].label}, so that was matched.")
    for narrowing in _ways_to_name(host):
        if found := over_buckets(f"sum by ({exposition.SIMULATED}) {counts(chosen := [*matchers, *narrowing])}"):
            break
    else:
        raise _nothing(api, matchers, host, until_s - since_s)
    readings, gpus = _by_time(found), _by_time(over_buckets(f"count{counts(chosen)}"))
    if not (readings and gpus):
        raise _nothing(api, matchers, host, until_s - since_s)
    spans: list[tuple[float, float]] = []
    for end_s in sorted(readings):
        start_s = spans.pop()[0] if spans and spans[-1][1] >= end_s - bucket_s else max(end_s - bucket_s - 1, since_s)
        spans.append((start_s, min(end_s, until_s)))
    interval_s = min(bucket_s * gpus.get(end_s, 1) / count for end_s, count in readings.items())
    marked = {exposition.SIMULATED in series.labels for series in found}
    if len(marked) > 1:
        api.say(f"""Only some of these hosts are simulated. --selector '{exposition.SIMULATED}=""' leaves them out.""")
    origin = Origin(
        True in marked,
        usd_per_hour=_own_price(api, chosen, spans[-1][1], bucket_s),
        log_format="prometheus",
        fleet=True,
    )
    return Survey(
        chosen,
        (since_s, until_s),
        spans,
        round(sum(readings.values())),
        round(max(gpus.values())),
        interval_s,
        bucket_s,
        origin,
    )


def _by_time(found: Sequence[Series]) -> dict[float, float]:
    totals: dict[float, float] = {}
    for time_s, text in (point for series in found for point in series.points):
        if text.isdecimal() and int(text):
            totals[time_s] = totals.get(time_s, 0) + int(text)
    return totals


def _ways_to_name(host: str | None) -> list[list[Matcher]]:
    if host is None:
        return [[]]
    if "@" in host:
        return [[Matcher("instance", "=", host.partition("@")[2])]]
    return [
        *([Matcher(label, "=", host)] for label in HOST_LABELS),
        [Matcher("instance", "=~", re.escape(host) + r"(:\d+)?")],
    ]


def _own_price(api: Api, matchers: Sequence[Matcher], time_s: float, bucket_s: float) -> float | None:
    """What `gputop serve` was told that a GPU costs, if that is the same everywhere."""
    prices = f"last_over_time({select([exposition.PRICE], matchers)}{window(bucket_s)})"
    found = api.at(f'count_values by (source) ("price", {prices})', time_s)
    price = found[0].labels.get("price", "") if len(found) == 1 and found[0].labels.get("source") == "own" else ""
    return float(price) if re.fullmatch(r"\d{1,5}(\.\d+)?", price) else None


def _nothing(api: Api, matchers: Sequence[Matcher], host: str | None, span_s: float) -> SourceError:
    narrowed = [*map(str, matchers), *([f"the host {host}"] if host else [])]
    what = f"nothing for {' and '.join(narrowed)}" if narrowed else "no GPU metrics"
    advice = "Check the labels" if narrowed else "Check that it scrapes dcgm-exporter or `gputop serve`"
    return SourceError(
        "no-metrics", f"{api.shown} has {what} in those {duration(span_s)}. {advice}, or give another --since."
    )
