"""Requests that wait while the cache has room are held back by the limit on sequences."""

from collections.abc import Mapping

from gputop import units
from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.rules.server.load import Load, round_down, server_advice, typical
from gputop.estimate.ranges import up_to

RULE = "batch-size"
AT_LIMIT_SHARE, PINNED_SHARE = 0.97, 0.6  # a limit shows as the same count in most readings; slow prefill does not
LEAST_FACTOR, MOST_FACTOR = 1.25, 4
MOST_SEQUENCES = 512  # by then decoding is bound by arithmetic, and a larger batch only slows each request


def sequences(load: Load, earlier: Mapping[str, Advice]) -> Advice | None:
    if not load.is_judged or first_actionable(earlier, "memory-pressure"):
        return None
    if not load.mostly(load.queued):
        title = "Bursts queue, and are worked off" if load.queued else "No request has to wait"
        return server_advice(RULE, "info", title, (load.queue_seen(),) if load.queued else ())
    running = [(each.running or 0) / load.replicas for each in load.queued]
    limit = max(running)
    pinned = [each for each, n in zip(load.queued, running) if n >= AT_LIMIT_SHARE * limit]
    stated, evidence = load.limit, (load.queue_seen(), *load.latency_seen())
    if not limit or len(pinned) < PINNED_SHARE * len(running) or limit < AT_LIMIT_SHARE * (stated or 0):
        return server_advice(RULE, "info", "Requests wait, but not for the limit on sequences", evidence)
    fullest_pct = max(each.kv_cache_pct or 0 for each in pinned)
    if not fullest_pct:
        return server_advice(RULE, "info", "Requests wait, and the room in the KV cache is not known", evidence)
    more = round_down(min(limit * min(load.flags.full_pct / fullest_pct, MOST_FACTOR), MOST_SEQUENCES))
    if more < LEAST_FACTOR * limit:
        why = "would gain little" if more >= MOST_SEQUENCES else "would not fit in the KV cache"
        return server_advice(RULE, "info", f"Requests wait, but more sequences {why}", evidence)
    wanted = limit + typical(load.queued, "waiting") / load.replicas
    return server_advice(
        RULE,
        "suggestion",
        f"Requests wait while the KV cache is {units.percent(100 - fullest_pct)} free",
        (evidence[0], f"it never runs more than {limit:,.0f}{' a replica' * (load.replicas > 1)}", *evidence[1:]),
        "Let it run more sequences at once. Each then gets its tokens a little more slowly.",
        f"{load.flags.sequences} {more * load.flag_replicas}",
        confidence="high" if stated else "medium",
        suggest={"max_sequences": more * load.flag_replicas},
        effect={"speedup": up_to(min(more, wanted) / limit)} if wanted >= LEAST_FACTOR * limit else {},
    )
