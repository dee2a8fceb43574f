"""A page of vLLM's or SGLang's metrics as one reading. docs/servers.md lists the names, and the versions read."""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from math import inf

from prometheus_client.parser import text_string_to_metric_families

from gputop.plausible import plausible
from gputop.privacy.redact import printable
from gputop.samples import Server, ServerCounts, ServerFacts
from gputop.units import GIB

Series = list[tuple[dict[str, str], float]]
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
# For each figure, its names without the prefix. The first that a page has is used.
NAMES = {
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
SETTINGS = ("num_gpu_blocks", "block_size", "kv_cache_size_tokens", "kv_cache_memory_bytes", "gpu_memory_utilization")
RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")  # the ranks of one replica each report the same requests
REPLICA_LABELS = ("model_name", "engine", "dp_rank")
MOST_BUCKETS, MOST_CHARACTERS = 200, 200
LARGEST = 2**43  # no count comes near it, and sums of such are still exact
# Most of a page is of no use here.
_WANTED = re.compile(
    rf"^(?:{'|'.join(ENGINES)})[:_](?:{'|'.join(' '.join(NAMES.values()).split())})[{{ ][^\r\n]*", re.M
)


def read_page(url: str, text: str) -> Server | None:
    """None if it has none of the metrics. Raises ValueError if they are malformed."""
    by_name: dict[str, Series] = defaultdict(list)
    lines = _WANTED.findall(text)
    for line in lines:
        end = line.rfind("}") + 1 or line.index(" ")
        (name, labels), value = _series(line[:end]), float(line[end:].strip().partition(" ")[0])
        if 0 <= value < LARGEST:
            by_name[name].append((labels, value))
    if not by_name:
        return None
    page = {key: next(filter(None, map(by_name.get, names.split())), []) for key, names in NAMES.items()}
    histograms = [
        _histogram(page[key], unit) for key, unit in (("first_tokens", 1e6), ("token_gaps", 1e6), ("prompts", 1))
    ]
    (first_edges, first_tokens), (gap_edges, token_gaps), (prompt_edges, prompts) = histograms
    facts = _facts(url, ENGINES[re.split("[:_]", lines[0])[0]], page)._replace(
        first_token_edges_us=first_edges, token_gap_edges_us=gap_edges, prompt_edges_tokens=prompt_edges
    )
    return Server(facts, _counts(page)._replace(first_tokens=first_tokens, token_gaps=token_gaps, prompts=prompts))


@lru_cache(maxsize=4096)
def _series(text: str) -> tuple[str, dict[str, str]]:
    """Its name without the prefix, and its labels. Only the values change from one page to the next."""
    try:
        ((sample,),) = (family.samples for family in text_string_to_metric_families(f"{text} 0"))
    except IndexError:
        raise ValueError("a line is cut short") from None
    return re.sub("^[a-z]+[:_]", "", sample.name), sample.labels


def _total(series: Series) -> int | None:
    once: dict[object, float] = {}
    for labels, value in series:
        key = frozenset(pair for pair in labels.items() if pair[0] not in RANK_LABELS)
        once[key] = max(once.get(key, 0), value)
    return round(sum(once.values())) if once else None


def _most(series: Series) -> float | None:
    return max((value for _, value in series), default=None)


def _with(series: Series, label: str, value: str) -> Series:
    return [(labels, each) for labels, each in series if labels.get(label, "") == value]


def _counts(page: dict[str, Series]) -> ServerCounts:
    # With priorities, SGLang gives each its own series beside the total, whose priority is empty.
    running, waiting = (_total(_with(page[key], "priority", "") or page[key]) for key in ("running", "waiting"))
    share, preemptions = _most(page["kv_cache"]), _total(page["preemptions"])
    if preemptions is None and page["live_tokens"]:  # an SGLang this new has the counter from its first retraction on
        preemptions = 0
    # SGLang's other count of output grows only as requests end.
    output = _with(page["live_tokens"], "mode", "decode") if page["live_tokens"] else page["output_tokens"]
    return ServerCounts(
        asleep=any(value == 0 for _, value in _with(page["sleep"], "sleep_state", "awake")),
        kv_cache_pct=round(100 * share, 1) if share is not None and share <= 1 else None,
        running=running,
        waiting=None if waiting is None else waiting + (_total(page["swapped"]) or 0),
        preemptions=preemptions,
        requests=_total(page["requests"]),
        prompt_tokens=_total(page["prompt_tokens"]),
        output_tokens=_total(output or page["output_tokens"]),
    )


def _number(text: str | None) -> float | None:
    """vLLM's settings are labels, as Python prints them."""
    return float(text) if text and re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text) else None


def _whole(field: str, value: float | None, unit: float = 1) -> int | None:
    return round(value * unit) if value and plausible(field, value * unit) and value * unit < LARGEST else None


def _facts(url: str, engine: str, page: dict[str, Series]) -> ServerFacts:
    labelled = [labels for labels, _ in page["running"] or page["kv_cache"] or page["output_tokens"]]
    models = sorted({labels["model_name"] for labels in labelled if labels.get("model_name")})
    config = page["config"][0][0] if page["config"] else {}
    blocks, block_size, tokens, fixed_bytes, share = (_number(config.get(name)) for name in SETTINGS)
    engines = len({labels.get("engine") for labels in labelled}) or 1  # vLLM sums its blocks over them
    tokens = tokens or _most(page["kv_cache_tokens"]) or (blocks or 0) * (block_size or 0) / engines
    return ServerFacts(
        url,
        engine,
        printable(", ".join(models)[:MOST_CHARACTERS]) or None,
        replicas=len({tuple(map(labels.get, REPLICA_LABELS)) for labels in labelled}) or None,
        kv_cache_tokens=_whole("tokens", tokens),
        kv_cache_dtype=printable(config.get("cache_dtype", "")[:MOST_CHARACTERS]) or None,
        kv_cache_bytes=_whole("bytes", fixed_bytes) or _whole("bytes", _most(page["kv_cache_gib"]), GIB),
        weights_bytes=_whole("bytes", _most(page["weights_gib"]), GIB),
        memory_share_pct=round(100 * share, 1) if share and share <= 1 and not fixed_bytes else None,
        context_tokens=_whole("tokens", _most(page["context_tokens"])),
    )


def _histogram(series: Series, unit: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The edges, and the count in each bucket. Nothing, unless all its series have the same buckets."""
    by_edge: dict[float, Series] = defaultdict(list)
    for labels, value in series:
        by_edge[float(labels.get("le", "nan"))].append((labels, value))
    edges = sorted(edge for edge in by_edge if 0 <= edge * unit < LARGEST)
    if not 0 < len(edges) <= MOST_BUCKETS or inf not in by_edge or len(set(map(len, by_edge.values()))) > 1:
        return (), ()
    below = [_total(by_edge[edge]) or 0 for edge in (*edges, inf)]
    return tuple(round(edge * unit) for edge in edges), tuple(max(b - a, 0) for a, b in pairwise([0, *below]))
