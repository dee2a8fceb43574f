"""Requests that wait while the KV cache has room are held back by the limit on sequences."""

from collections.abc import Mapping

from gputop import units
from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.rules.server.window import ServerWindow, median_of, round_down, server_advice
from gputop.estimate.ranges import up_to

RULE = "batch-size"
# A limit shows as nearly the same number of running requests in most readings. Slow prefill does not look like that.
AT_LIMIT_SHARE, READINGS_AT_LIMIT_SHARE = 0.97, 0.6
LEAST_FACTOR, MOST_FACTOR = 1.25, 4  # by which the limit is raised
MOST_SEQUENCES = 512  # by then decoding is bound by arithmetic, and a larger batch only slows each request


def sequence_limit(window: ServerWindow, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest a higher limit on sequences if that is what makes requests wait. Otherwise say what the queue does."""
    if not window.is_long_enough or first_actionable(earlier, "memory-pressure"):
        return None
    if not window.queued:
        return server_advice(RULE, "info", "No request has to wait")
    if not window.has_standing_queue:
        return server_advice(RULE, "info", "Requests queue only in short bursts", (window.queue_evidence(),))
    evidence = (window.queue_evidence(), *window.latency_evidence())
    reached = _reached_limit(window)
    if reached is None:
        return server_advice(RULE, "info", "Requests wait, but not for the limit on sequences", evidence)
    limit, cache_pct = reached
    if not cache_pct:
        return server_advice(RULE, "info", "Requests wait, and the room in the KV cache is not known", evidence)
    factor_to_fill_cache = window.engine.cache_full_pct / cache_pct
    new_limit = round_down(min(limit * min(factor_to_fill_cache, MOST_FACTOR), MOST_SEQUENCES))
    if new_limit < LEAST_FACTOR * limit:
        reason = "would gain little" if new_limit >= MOST_SEQUENCES else "would not fit in the KV cache"
        return server_advice(RULE, "info", f"Requests wait, but more sequences {reason}", evidence)
    return _raise_the_limit(window, limit, new_limit, cache_pct)


def _reached_limit(window: ServerWindow) -> tuple[float, float] | None:
    """Return the sequences per replica at which the server stops admitting, and its highest cache use there in percent.

    Return None if the number of running requests does not stay at a limit while others wait.
    """
    running = [(reading.running or 0) / window.replicas for reading in window.queued]
    limit = max(running)
    at_limit = [reading for reading, count in zip(window.queued, running) if count >= AT_LIMIT_SHARE * limit]
    is_below_stated = limit < AT_LIMIT_SHARE * (window.stated_sequence_limit or 0)
    if not limit or len(at_limit) < READINGS_AT_LIMIT_SHARE * len(running) or is_below_stated:
        return None
    return limit, max(reading.kv_cache_pct or 0 for reading in at_limit)


def _raise_the_limit(window: ServerWindow, limit: float, new_limit: int, cache_pct: float) -> Advice:
    """Return the suggestion to raise each replica's limit on sequences from `limit` to `new_limit`.

    A speedup is predicted only if enough requests wait to use the new room. `cache_pct` is the KV cache's use now.
    """
    running_and_waiting = limit + median_of(window.queued, "waiting") / window.replicas
    flag_value = new_limit * window.replicas_per_limit
    per_replica = " a replica" if window.replicas > 1 else ""
    return server_advice(
        RULE,
        "suggestion",
        f"Requests wait while the KV cache is {units.percent(100 - cache_pct)} free",
        (window.queue_evidence(), f"it never runs more than {limit:,.0f}{per_replica}", *window.latency_evidence()),
        "Let it run more sequences at once. Each then gets its tokens a little more slowly.",
        f"{window.engine.sequences_flag} {flag_value}",
        confidence="high" if window.stated_sequence_limit else "medium",
        suggest={"max_sequences": flag_value},
        effect={"speedup": up_to(min(new_limit, running_and_waiting) / limit)}
        if running_and_waiting >= LEAST_FACTOR * limit
        else {},
    )
