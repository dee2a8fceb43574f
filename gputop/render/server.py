"""What an inference server's own metrics say: its cache, queue, token rates, latencies and cost."""

import re

from gputop import units
from gputop.advisor.serving.cost import token_cost
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import Traffic, latency
from gputop.advisor.session.session import Session
from gputop.render.advice import address_of
from gputop.render.lines import Line, cut, labelled, rule
from gputop.render.meters import bar
from gputop.units import small_dollars

LABEL_WIDTH, BAR_WIDTH = 13, 20
LATENCIES = {"first_token": "first token", "between_tokens": "then each"}


def _label(text: str) -> Line:
    return [(f" {text}".ljust(LABEL_WIDTH), "")]


def rate(traffic: Traffic, counter: str) -> str:
    per_s = traffic.per_s(counter)
    return units.large(round(per_s) if per_s and per_s >= 10 else per_s)


def _cache(log: ServerLog) -> str:
    size = log.facts.kv_cache_tokens
    each = " a replica" * ((log.facts.replicas or 1) > 1)
    return f"peak {units.percent(log.peaks.kv_cache_pct)}" + f", of {units.large(size)} tokens{each}" * bool(size)


def _requests(log: ServerLog, traffic: Traffic, live: bool) -> str:
    running, waiting = (units.number(getattr(log.now if live else log.peaks, f)) for f in ("running", "waiting"))
    done = f"{units.number(traffic.requests)} ended"
    done += "" if traffic.preemptions is None else f" and {traffic.preemptions:,} preempted"
    state = f"{'' if live else 'up to '}{running} running, {waiting} waiting"
    return state + f"; {done} in {units.duration(traffic.seconds)}" * bool(traffic.seconds)


def _tokens(log: ServerLog, traffic: Traffic) -> str:
    peak = log.peaks.output_tokens_per_s
    most = f" (peak {units.large(round(peak))})" if peak else ""
    return f"{rate(traffic, 'output_tokens')} output{most}, {rate(traffic, 'prompt_tokens')} prompt"


def _latencies(log: ServerLog, traffic: Traffic) -> str:
    return ", ".join(
        f"{LATENCIES[what]} {latency(each['p50'])}" + f" (p95 {latency(each['p95'])})" * (each["p95"] is not None)
        for what, each in log.latencies(traffic).items()
    )


def cost(session: Session, log: ServerLog, traffic: Traffic) -> str:
    found = token_cost(session, log, traffic)
    if usd := found.usd_per_million_output_tokens:
        output, every = small_dollars(usd), small_dollars(found.usd_per_million_tokens)
        return f"{output}{' ~list' * found.at_list_price} a million output tokens, {every} counting prompts"
    if usd := found.usd_per_million_tokens:
        return f"{small_dollars(usd)} a million prompt tokens" + " ~list" * found.at_list_price
    if hours := found.gpu_hours_per_million_output_tokens:
        every = f"{found.gpu_hours_per_million_tokens:.3g}" if found.gpu_hours_per_million_tokens else units.UNKNOWN
        return f"{hours:.3g} GPU-hours a million output tokens, {every} counting prompts"
    if hours := found.gpu_hours_per_million_tokens:
        return f"{hours:.3g} GPU-hours a million prompt tokens"
    if traffic.output_tokens or traffic.prompt_tokens:
        return f"{units.UNKNOWN} (no GPU here is known to be its own)"
    return units.UNKNOWN + " (no tokens)" * (traffic.output_tokens == 0)


def setup(log: ServerLog) -> str:
    facts = log.facts
    words = (
        (facts.replicas or 1) > 1 and units.count(facts.replicas or 1, "replica"),
        facts.memory_share_pct and f"reserves {units.percent(facts.memory_share_pct)} of a GPU",
        facts.weights_bytes and f"weights {units.size(facts.weights_bytes)}",
        facts.kv_cache_bytes and f"cache {units.size(facts.kv_cache_bytes)}",
        facts.kv_cache_dtype not in (None, "auto") and f"cache in {facts.kv_cache_dtype}",
        facts.context_tokens and f"context {facts.context_tokens:,}",
        log.restarts and f"restarted {units.count(log.restarts, 'time')}",
    )
    return ", ".join(word for word in words if isinstance(word, str))


def server_pane(session: Session, log: ServerLog, width: int, live: bool = True, brief: bool = False) -> list[Line]:
    """`live` shows the last half minute rather than the whole session. `brief` keeps to the main lines."""
    address = address_of(log.facts.url)
    model = cut(log.facts.model or "", max(width - len(address) - len(log.name) - 10, 12))
    lines = [rule(log.name, width, address, value=model)]
    if log.reason:
        silent = f"No answer for {units.duration(session.time_s - log.read_at_s)}. {log.reason}"
        lines += labelled([("▲ ", "warning")], silent, width, "warning")
        if live:
            return lines
    traffic = log.traffic() if live else log.total
    if live:
        used_pct = log.now.kv_cache_pct
        meter = bar(used_pct, 100, min(BAR_WIDTH, max(width - 56, 4)), "memory")
        now: Line = [*_label("KV cache"), *meter, (units.percent(used_pct).rjust(5) + "  ", "bold")]
        lines += labelled(now, _cache(log), width, "dim")
    rows = {
        "KV cache": "" if live else _cache(log),
        "Requests": _requests(log, traffic, live),
        "Tokens/s": _tokens(log, traffic) if traffic.seconds else "",
        "Latency": _latencies(log, traffic) if traffic.seconds else "",
        "Cost": cost(session, log, traffic) if traffic.seconds and (log.job_id or not brief) else "",
        "Set-up": "" if brief else setup(log),
    }
    return lines + [line for name, text in rows.items() if text for line in labelled(_label(name), text, width)]


def state_of(session: Session, logs: list[ServerLog]) -> tuple[str, str]:
    """A verdict, for when no rule has one."""
    who = f"{logs[0].name} is" if len(logs) == 1 else f"{len(logs)} servers are"
    if stuck := next((f for f in session.findings.current if f.server and f.advice.rule == "hang"), None):
        return "info", stuck.advice.title
    running, waiting = (sum(getattr(log.now, field) or 0 for log in logs) for field in ("running", "waiting"))
    per_s = sum(log.traffic().per_s("output_tokens") or 0 for log in logs)
    if not (running or waiting):
        return "info", f"{who} waiting for requests"
    speed = f" at {units.large(round(per_s))} tokens/s" * (per_s >= 1)
    return "good", f"{who} serving {units.count(running, 'request')}{speed}" + f"; {waiting:,} waiting" * bool(waiting)


def server_lines(logs: list[ServerLog], session: Session, width: int) -> list[Line]:
    """A line each, where there is no room for more."""
    lines = []
    for log in logs:
        now, traffic = log.now, log.traffic()
        queue = f"{units.number(now.running)} running, {units.number(now.waiting)} waiting"
        first = latency(log.latencies(traffic)["first_token"]["p50"])
        text = (
            f"KV {units.percent(now.kv_cache_pct)}, {queue}, {rate(traffic, 'output_tokens')} tokens/s, first {first}"
        )
        if log.reason:
            text = f"no answer for {units.duration(session.time_s - log.read_at_s)}"
        name = f" {log.name} {re.sub('^(127.0.0.1|localhost):', ':', address_of(log.facts.url))}  "
        lines.append([(name, "bold"), (cut(text, width - len(name)), "warning" if log.reason else "")])
    return lines
