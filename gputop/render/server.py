"""The pane for an inference server, from its own metrics: KV cache, queue, token rates, latencies and cost."""

import re

from gputop import units
from gputop.advisor.serving.cost import token_cost
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import Traffic, latency
from gputop.advisor.session.session import Session
from gputop.render.advice import address_of
from gputop.render.lines import Line, section_title, truncate, wrap_beside_label
from gputop.render.meters import bar
from gputop.render.steps import labelled_rows, row_label
from gputop.units import small_dollars

MIN_BAR_WIDTH, MAX_BAR_WIDTH = 4, 20
CACHE_TEXT_CELLS = 56  # of the KV cache's line: all but its bar
MIN_MODEL_WIDTH = 12
TITLE_PADDING_CELLS = 10  # the spaces and dashes around the three texts of the title
LATENCY_LABELS = {"first_token": "first token", "between_tokens": "between tokens"}
_LOCAL_HOST = re.compile(r"^(127\.0\.0\.1|localhost)(?=:)")


def rate_text(traffic: Traffic, counter: str) -> str:
    """Write how fast one of the server's counters grows each second, with decimals only below 10."""
    per_s = traffic.per_s(counter)
    return units.large(round(per_s) if per_s and per_s >= 10 else per_s)


def _cache_text(log: ServerLog) -> str:
    """Write the KV cache's highest use and its capacity, such as "peak 92%, of 410k tokens"."""
    text = f"peak {units.percent(log.peaks.kv_cache_pct)}"
    if log.facts.kv_cache_tokens:
        text += f", of {units.large(log.facts.kv_cache_tokens)} tokens"
        if (log.facts.replicas or 1) > 1:
            text += " a replica"
    return text


def _requests_text(log: ServerLog, traffic: Traffic, live: bool) -> str:
    """Write how many requests are running and waiting: now if `live`, and otherwise at their peaks.

    Then add how many ended or were preempted in the period that `traffic` covers.
    """
    if live:
        queue = f"{units.number(log.now.running)} running, {units.number(log.now.waiting)} waiting"
    else:
        queue = f"up to {units.number(log.peaks.running)} running, {units.number(log.peaks.waiting)} waiting"
    if not traffic.seconds:
        return queue
    ended = f"{units.number(traffic.requests)} ended"
    if traffic.preemptions is not None:
        ended += f" and {traffic.preemptions:,} preempted"
    return f"{queue}; {ended} in {units.duration(traffic.seconds)}"


def _token_rates_text(log: ServerLog, traffic: Traffic) -> str:
    """Write the tokens a second, such as "1.2k output (peak 1.5k), 8.0k prompt"."""
    output = f"{rate_text(traffic, 'output_tokens')} output"
    if peak_per_s := log.peaks.output_tokens_per_s:
        output += f" (peak {units.large(round(peak_per_s))})"
    return f"{output}, {rate_text(traffic, 'prompt_tokens')} prompt"


def _latencies_text(log: ServerLog, traffic: Traffic) -> str:
    """Write the median time to the first token and between tokens, each with its 95th percentile."""
    parts = []
    for kind, quantiles_s in log.latencies(traffic).items():
        text = f"{LATENCY_LABELS[kind]} {latency(quantiles_s['p50'])}"
        if quantiles_s["p95"] is not None:
            text += f" (p95 {latency(quantiles_s['p95'])})"
        parts.append(text)
    return ", ".join(parts)


def cost_text(session: Session, log: ServerLog, traffic: Traffic) -> str:
    """Write what a million tokens cost: in dollars if a price is known, else in GPU-hours, or else why not."""
    cost = token_cost(session, log, traffic)
    list_price_mark = " ~list" if cost.at_list_price else ""
    if cost.usd_per_million_output_tokens:
        output = small_dollars(cost.usd_per_million_output_tokens) + list_price_mark
        return f"{output} a million output tokens, {small_dollars(cost.usd_per_million_tokens)} counting prompts"
    if cost.usd_per_million_tokens:  # with no output, as for embeddings, all tokens are prompt tokens
        return f"{small_dollars(cost.usd_per_million_tokens)} a million prompt tokens{list_price_mark}"
    output_hours, all_hours = cost.gpu_hours_per_million_output_tokens, cost.gpu_hours_per_million_tokens
    if output_hours:
        with_prompts = f"{all_hours:.3g}" if all_hours else units.UNKNOWN
        return f"{output_hours:.3g} GPU-hours a million output tokens, {with_prompts} counting prompts"
    if all_hours:
        return f"{all_hours:.3g} GPU-hours a million prompt tokens"
    if traffic.output_tokens or traffic.prompt_tokens:
        return f"{units.UNKNOWN} (its GPUs are unknown)"
    return f"{units.UNKNOWN} (no tokens)" if traffic.output_tokens == 0 else units.UNKNOWN


def setup_text(log: ServerLog) -> str:
    """List what is known of the server's configuration, and how often it has restarted."""
    facts = log.facts
    parts = []
    if facts.replicas and facts.replicas > 1:
        parts.append(units.count(facts.replicas, "replica"))
    if facts.memory_share_pct:
        parts.append(f"reserves {units.percent(facts.memory_share_pct)} of a GPU")
    if facts.weights_bytes:
        parts.append(f"weights {units.size(facts.weights_bytes)}")
    if facts.kv_cache_bytes:
        parts.append(f"cache {units.size(facts.kv_cache_bytes)}")
    if facts.kv_cache_dtype not in (None, "auto"):
        parts.append(f"cache in {facts.kv_cache_dtype}")
    if facts.context_tokens:
        parts.append(f"context {facts.context_tokens:,}")
    if log.restarts:
        parts.append(f"restarted {units.count(log.restarts, 'time')}")
    return ", ".join(parts)


def _title(log: ServerLog, width: int) -> Line:
    """Return the pane's title: the server's name, its model as far as there is room, and its address."""
    address = address_of(log.facts.url)
    room = width - len(address) - len(log.name) - TITLE_PADDING_CELLS
    return section_title(log.name, width, address, value=truncate(log.facts.model or "", max(room, MIN_MODEL_WIDTH)))


def _cache_meter_lines(log: ServerLog, width: int) -> list[Line]:
    """Return a bar of the KV cache's present use, followed by its peak and capacity."""
    used_pct = log.now.kv_cache_pct
    bar_width = min(max(width - CACHE_TEXT_CELLS, MIN_BAR_WIDTH), MAX_BAR_WIDTH)
    meter = [*row_label("KV cache"), *bar(used_pct, 100, bar_width, "memory")]
    return wrap_beside_label([*meter, (f"{units.percent(used_pct):>5}  ", "bold")], _cache_text(log), width, "dim")


def server_pane(session: Session, log: ServerLog, width: int, live: bool = True, brief: bool = False) -> list[Line]:
    """Return the pane of one inference server: its KV cache, requests, token rates, latency, cost and set-up.

    `live` shows the last half minute rather than all the time watched. `brief` leaves out the set-up, and the cost too
    if the server's job is unknown.
    """
    lines = [_title(log, width)]
    if log.reason:  # why its metrics cannot be read now
        warning = f"No answer for {units.duration(session.time_s - log.read_at_s)}. {log.reason}"
        lines += wrap_beside_label([("▲ ", "warning")], warning, width, "warning")
        if live:
            return lines
    traffic = log.traffic() if live else log.total
    lines += (
        _cache_meter_lines(log, width) if live else wrap_beside_label(row_label("KV cache"), _cache_text(log), width)
    )
    rows = [("Requests", _requests_text(log, traffic, live))]
    if traffic.seconds:
        rows += [("Tokens/s", _token_rates_text(log, traffic)), ("Latency", _latencies_text(log, traffic))]
        if log.job_id or not brief:
            rows.append(("Cost", cost_text(session, log, traffic)))
    if not brief:
        rows.append(("Set-up", setup_text(log)))
    return lines + labelled_rows(rows, width)


def serving_summary(logs: list[ServerLog]) -> str | None:
    """Write what the servers are doing together, such as "serving 12 requests at 1.2k tokens/s". None if idle."""
    running = sum(log.now.running or 0 for log in logs)
    waiting = sum(log.now.waiting or 0 for log in logs)
    if not running and not waiting:
        return None
    text = f"serving {units.count(running, 'request')}"
    tokens_per_s = sum(log.traffic().per_s("output_tokens") or 0 for log in logs)
    if tokens_per_s >= 1:
        text += f" at {units.large(round(tokens_per_s))} tokens/s"
    return f"{text}; {waiting:,} waiting" if waiting else text


def _one_line_status(session: Session, log: ServerLog) -> str:
    """Write a server's cache use, queue, token rate and time to first token, or how long it has been silent."""
    if log.reason:  # why its metrics cannot be read now
        return f"no answer for {units.duration(session.time_s - log.read_at_s)}"
    now, traffic = log.now, log.traffic()
    queue = f"{units.number(now.running)} running, {units.number(now.waiting)} waiting"
    speed = f"{rate_text(traffic, 'output_tokens')} tokens/s"
    first_token = latency(log.latencies(traffic)["first_token"]["p50"])
    return f"KV {units.percent(now.kv_cache_pct)}, {queue}, {speed}, first {first_token}"


def server_lines(servers: list[ServerLog], session: Session, width: int) -> list[Line]:
    """Return one line for each server, for a screen with no room for their panes. A local one shows only its port."""
    lines = []
    for server in servers:
        name = f" {server.name} {_LOCAL_HOST.sub('', address_of(server.facts.url))}  "
        status = truncate(_one_line_status(session, server), width - len(name))
        lines.append([(name, "bold"), (status, "warning" if server.reason else "")])
    return lines
