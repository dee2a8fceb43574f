"""A server in the JSON report: `now` is its last half minute, and `summary` the whole session."""

from typing import Any

from gputop.advisor.serving.cost import token_cost
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import COUNTERS, Traffic
from gputop.advisor.session.session import Session
from gputop.render.json_values import significant

GAUGES = ("kv_cache_pct", "running", "waiting")
RATES = ("requests", "prompt_tokens", "output_tokens")
PEAKS = (*GAUGES, "prompt_tokens_per_s", "output_tokens_per_s")
EDGES = ("first_token_edges_us", "token_gap_edges_us", "prompt_edges_tokens")


def _significant(figures: dict[str, Any], digits: int = 5) -> dict[str, Any]:
    return {name: significant(x, digits) for name, x in figures.items()}


def _traffic(session: Session, log: ServerLog, traffic: Traffic) -> dict[str, Any]:
    latencies = log.latencies(traffic)
    return {
        "span_s": round(traffic.seconds, 1),
        **{name: getattr(traffic, name) for name in COUNTERS},
        **_significant({f"{name}_per_s": traffic.per_s(name) for name in RATES}),
        **_significant({f"{what}_{q}_s_estimate": s for what, each in latencies.items() for q, s in each.items()}, 3),
        **_significant(token_cost(session, log, traffic)._asdict()),
    }


def server_of(log: ServerLog, session: Session) -> dict[str, Any]:
    peaks = {f"{name}_max": getattr(log.peaks, name) for name in PEAKS}
    return {
        **{name: value for name, value in log.facts._asdict().items() if name not in EDGES},
        "job": log.job_id,
        "status": "stale" if log.reason else "ok",
        "reason": log.reason,
        "restarts": log.restarts,
        "now": {name: getattr(log.now, name) for name in GAUGES} | _traffic(session, log, log.traffic()),
        "summary": _traffic(session, log, log.total) | _significant(peaks),
    }
