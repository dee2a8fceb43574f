"""A server in the JSON report: `now` is its last half minute, and `summary` the whole session."""

from gputop.advisor.serving.cost import token_cost
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import COUNTERS, Traffic
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json, significant

GAUGES = ("kv_cache_pct", "running", "waiting")
RATES = ("requests", "prompt_tokens", "output_tokens")
PEAKS = (*GAUGES, "prompt_tokens_per_s", "output_tokens_per_s")
HISTOGRAM_EDGES = ("first_token_edges_us", "token_gap_edges_us", "prompt_edges_tokens")


def _all_significant(figures: Json, digits: int = 5) -> Json:
    """Round each of the figures to `digits` significant digits."""
    return {name: significant(value, digits) for name, value in figures.items()}


def _traffic(session: Session, log: ServerLog, traffic: Traffic) -> Json:
    """Give a server's counts, rates, latencies and cost over the period of `traffic`."""
    latencies_s = {
        f"{kind}_{quantile}_s_estimate": seconds
        for kind, by_quantile in log.latencies(traffic).items()
        for quantile, seconds in by_quantile.items()
    }
    return {
        "span_s": round(traffic.seconds, 1),
        **{name: getattr(traffic, name) for name in COUNTERS},
        **_all_significant({f"{name}_per_s": traffic.per_s(name) for name in RATES}),
        **_all_significant(latencies_s, digits=3),
        **_all_significant(token_cost(session, log, traffic)._asdict()),
    }


def server_of(log: ServerLog, session: Session) -> Json:
    """Describe an inference server: its configuration, its status, its last half minute, and its whole session."""
    peaks = {f"{name}_max": getattr(log.peaks, name) for name in PEAKS}
    return {
        **{name: value for name, value in log.facts._asdict().items() if name not in HISTOGRAM_EDGES},
        "job": log.job_id,
        "status": "stale" if log.reason else "ok",
        "reason": log.reason,
        "restarts": log.restarts,
        "now": {name: getattr(log.now, name) for name in GAUGES} | _traffic(session, log, log.traffic()),
        "summary": _traffic(session, log, log.total) | _all_significant(peaks),
    }
