"""Parse the metrics page of vLLM or SGLang into a Server record."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from math import inf
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gputop.plausible import plausible
from gputop.privacy.redact import printable
from gputop.samples import Server, ServerCounts, ServerFacts
from gputop.units import GIB

Labels = dict[str, str]
Series = list[tuple[Labels, float]]  # all series of one metric, each with its value
Page = dict[str, Series]  # by the keys of METRIC_NAMES

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}  # by the prefix of their metrics
# The names that each metric has had, without the prefix. The first that a page has is used.
METRIC_NAMES = {
    "kv_cache": "kv_cache_usage_perc gpu_cache_usage_perc token_usage",
    "running": "num_requests_running num_running_reqs",
    "waiting": "num_requests_waiting num_queue_reqs",
    "swapped": "num_requests_swapped",
    "preemptions": "num_preemptions_total num_retracted_requests_total total_retracted_reqs num_retractions_sum",
    "requests": "request_success_total num_requests_total",
    "prompt_tokens": "prompt_tokens_total",
    "output_tokens": "generation_tokens_total",
    "live_tokens": "realtime_tokens_total",
    "first_tokens": "time_to_first_token_seconds_bucket",
    "token_gaps": "inter_token_latency_seconds_bucket time_per_output_token_seconds_bucket",
    "prompts": "request_prompt_tokens_bucket prompt_tokens_histogram_bucket",
    "config": "cache_config_info",
    "sleep": "engine_sleep_state",
    "kv_cache_tokens": "max_total_num_tokens",
    "kv_cache_gib": "kv_cache_memory_usage_gb",
    "weights_gib": "weight_memory_usage_gb",
    "context_tokens": "context_len",
}
RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")  # the ranks of one replica each report the same requests
REPLICA_LABELS = ("model_name", "engine", "dp_rank")
MAX_BUCKETS = 200
MAX_LABEL_CHARS = 200
MAX_VALUE = 2**43  # no real count comes near it, and sums of such values are still exact as floats
US_PER_S = 1e6
_ALL_NAMES = " ".join(METRIC_NAMES.values()).split()
# Picks out the lines to parse, since most of a page is of no use here.
_WANTED_LINE = re.compile(rf"^(?:{'|'.join(ENGINES)})[:_](?:{'|'.join(_ALL_NAMES)})[{{ ][^\r\n]*", re.MULTILINE)


class Histogram(NamedTuple):
    """A histogram whose counts are of each bucket alone, not cumulative as in Prometheus."""

    edges: tuple[int, ...] = ()  # the upper edge of each bucket but the last, which has none
    counts: tuple[int, ...] = ()


def read_page(url: str, text: str) -> Server | None:
    """Parse a metrics page. Return None if it has none of the known metrics. Raise ValueError if it is malformed."""
    lines = _WANTED_LINE.findall(text)
    series_by_name: dict[str, Series] = defaultdict(list)
    for line in lines:
        value_start = line.rfind("}") + 1 if "}" in line else line.index(" ")
        name, labels = _parse_name_and_labels(line[:value_start])
        value = float(line[value_start:].strip().partition(" ")[0])  # a timestamp may follow it
        if 0 <= value < MAX_VALUE:
            series_by_name[name].append((labels, value))
    if not series_by_name:
        return None
    page = {
        key: next((series_by_name[name] for name in names.split() if name in series_by_name), [])
        for key, names in METRIC_NAMES.items()
    }
    first_tokens = _histogram(page["first_tokens"], US_PER_S)
    token_gaps = _histogram(page["token_gaps"], US_PER_S)
    prompts = _histogram(page["prompts"], 1)
    prefix = re.split("[:_]", lines[0])[0]
    facts = _facts(url, ENGINES[prefix], page)._replace(
        first_token_edges_us=first_tokens.edges, token_gap_edges_us=token_gaps.edges, prompt_edges_tokens=prompts.edges
    )
    counts = _counts(page)._replace(
        first_tokens=first_tokens.counts, token_gaps=token_gaps.counts, prompts=prompts.counts
    )
    return Server(facts, counts)


@lru_cache(maxsize=4096)
def _parse_name_and_labels(text: str) -> tuple[str, Labels]:
    """Parse `vllm:name{labels}` into the name without its prefix, and the labels.

    This is cached, because only the values change from one page to the next.
    """
    try:
        (family,) = text_string_to_metric_families(f"{text} 0")
    except IndexError:
        raise ValueError("a line is cut short") from None
    (sample,) = family.samples
    return re.sub("^[a-z]+[:_]", "", sample.name), sample.labels


def _total(series: Series) -> int | None:
    """Return the sum of the series, or None if there are none.

    Series that differ only in a rank label count once, because the ranks of one replica all report the same requests.
    """
    by_other_labels: dict[object, float] = {}
    for labels, value in series:
        key = frozenset((label, text) for label, text in labels.items() if label not in RANK_LABELS)
        by_other_labels[key] = max(by_other_labels.get(key, 0), value)
    return round(sum(by_other_labels.values())) if by_other_labels else None


def _maximum(series: Series) -> float | None:
    return max((value for _, value in series), default=None)


def _where(series: Series, label: str, wanted: str) -> Series:
    """Return the series whose `label` has the wanted value. A missing label counts as empty."""
    return [(labels, value) for labels, value in series if labels.get(label, "") == wanted]


def _request_count(series: Series) -> int | None:
    """Return the total of a gauge of requests.

    SGLang may give a series for each priority as well as one for all of them. Only the latter is then counted.
    """
    return _total(_where(series, "priority", "") or series)


def _counts(page: Page) -> ServerCounts:
    """Return the page's gauges and counters, without its histograms."""
    waiting = _request_count(page["waiting"])
    if waiting is not None:
        waiting += _total(page["swapped"]) or 0
    preemptions = _total(page["preemptions"])
    # The versions of SGLang that have a live token count leave out the preemption counter until it is above 0.
    if preemptions is None and page["live_tokens"]:
        preemptions = 0
    # SGLang's live count of decoded tokens is preferred, as its other count grows only when requests end.
    output_tokens = _where(page["live_tokens"], "mode", "decode") or page["output_tokens"]
    cache_share = _maximum(page["kv_cache"])
    return ServerCounts(
        asleep=any(value == 0 for _, value in _where(page["sleep"], "sleep_state", "awake")),
        kv_cache_pct=round(100 * cache_share, 1) if cache_share is not None and cache_share <= 1 else None,
        running=_request_count(page["running"]),
        waiting=waiting,
        preemptions=preemptions,
        requests=_total(page["requests"]),
        prompt_tokens=_total(page["prompt_tokens"]),
        output_tokens=_total(output_tokens),
    )


def _facts(url: str, engine: str, page: Page) -> ServerFacts:
    """Return what the page says of the server's set-up, without the edges of its histograms."""
    label_sets = [labels for labels, _ in page["running"] or page["kv_cache"] or page["output_tokens"]]
    models = sorted({labels.get("model_name", "") for labels in label_sets} - {""})
    replicas = {tuple(map(labels.get, REPLICA_LABELS)) for labels in label_sets}
    config = next((labels for labels, _ in page["config"]), {})
    fixed_cache_bytes = _numeric_setting(config, "kv_cache_memory_bytes")
    memory_share = _numeric_setting(config, "gpu_memory_utilization")
    share_applies = 0 < memory_share <= 1 and not fixed_cache_bytes  # a fixed size of cache overrides the share
    return ServerFacts(
        url,
        engine,
        _label_text(", ".join(models)),
        replicas=len(replicas) or None,
        kv_cache_tokens=_valid_int("tokens", _kv_cache_tokens(page, config, label_sets)),
        kv_cache_dtype=_label_text(config.get("cache_dtype", "")),
        kv_cache_bytes=_valid_int("bytes", fixed_cache_bytes) or _gib_as_bytes(page["kv_cache_gib"]),
        weights_bytes=_gib_as_bytes(page["weights_gib"]),
        memory_share_pct=round(100 * memory_share, 1) if share_applies else None,
        context_tokens=_valid_int("tokens", _maximum(page["context_tokens"])),
    )


def _kv_cache_tokens(page: Page, config: Labels, label_sets: list[Labels]) -> float:
    """Return how many tokens one replica's KV cache holds, or 0 if the page does not say."""
    if stated := _numeric_setting(config, "kv_cache_size_tokens") or _maximum(page["kv_cache_tokens"]):
        return stated
    engine_count = len({labels.get("engine") for labels in label_sets}) or 1  # vLLM sums its blocks over the engines
    return _numeric_setting(config, "num_gpu_blocks") * _numeric_setting(config, "block_size") / engine_count


def _numeric_setting(config: Labels, name: str) -> float:
    """Return one of vLLM's settings, which it gives as labels, or 0 if it is missing or not a number."""
    text = config.get(name, "")
    return float(text) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text) else 0


def _label_text(text: str) -> str | None:
    """Return a label's value cut short and made printable, or None if it is empty."""
    return printable(text[:MAX_LABEL_CHARS]) or None


def _valid_int(unit: str, value: float | None) -> int | None:
    """Return the value rounded, or None if it is zero, unknown, or implausible as a number of that unit."""
    return round(value) if value and plausible(unit, value) and value < MAX_VALUE else None


def _gib_as_bytes(series: Series) -> int | None:
    """Return the largest value of a metric in GiB as bytes, or None if there is no valid one."""
    return _valid_int("bytes", (_maximum(series) or 0) * GIB)


def _histogram(series: Series, edge_scale: float) -> Histogram:
    """Sum a histogram's bucket series, and multiply the edges by `edge_scale`.

    The result is empty unless every set of labels has the same buckets, including the one for infinity.
    """
    by_edge: dict[float, Series] = defaultdict(list)
    for labels, value in series:
        by_edge[float(labels.get("le", "nan"))].append((labels, value))
    edges = sorted(edge for edge in by_edge if 0 <= edge * edge_scale < MAX_VALUE)
    has_same_buckets = len({len(bucket) for bucket in by_edge.values()}) == 1
    if not (0 < len(edges) <= MAX_BUCKETS and inf in by_edge and has_same_buckets):
        return Histogram()
    cumulative = [_total(by_edge[edge]) or 0 for edge in (*edges, inf)]
    counts = tuple(max(upper - lower, 0) for lower, upper in pairwise([0, *cumulative]))
    return Histogram(tuple(round(edge * edge_scale) for edge in edges), counts)
