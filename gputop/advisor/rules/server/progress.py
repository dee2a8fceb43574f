"""A server that produces nothing is idle if nothing is asked of it, and has hung if it has requests."""

import json
import shlex

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.cost import describe_cost
from gputop.advisor.rules.py_spy import stack_dump_commands
from gputop.advisor.rules.server.window import server_advice
from gputop.advisor.serving.log import WINDOW_S, ServerLog
from gputop.units import count, duration

NOTICED_S = 10  # a shorter standstill is not mentioned
LIMIT_S = 60  # an idle SGLang takes up to 30 s to bring its gauges up to date
SPINNING_PCT = 90


def idle_or_hung(observation: Observation, log: ServerLog) -> Advice | None:
    """Return advice if the server is asleep, idle or stuck, or None if it works or has only just stopped."""
    counts, idle_s = log.last, observation.time_s - log.progressed_at_s
    if counts.asleep:
        return server_advice("idle-holder", "info", f"{log.name} has been put to sleep")
    if counts.running or counts.waiting:
        return _stuck(observation, log)
    has_recent_traffic = any(scrape.made_progress for scrape in log.scrapes)
    if counts.running is None or idle_s < (WINDOW_S if has_recent_traffic else NOTICED_S):
        return None
    advice = server_advice("idle-holder", "info", f"{log.name} has waited for a request for {duration(idle_s)}")
    if observation.tracks and idle_s >= WINDOW_S:
        return advice._replace(evidence=(describe_cost(observation, observation.tracks, idle_s),))
    return advice


def _stuck(observation: Observation, log: ServerLog) -> Advice | None:
    """Return advice if a server has requests but makes no progress on them, or else None.

    Time spent compiling does not count. Until the limit is reached, it is only a remark that a hang is suspected.
    """
    if log.last.output_tokens is None and log.last.kv_cache_pct is None:
        return None  # its progress would not show
    compiled_at_s = observation.job.compiled_at_s if observation.job else None
    since_s = max(log.stuck_since_s, compiled_at_s or 0)
    stuck_s = log.read_at_s - since_s
    if stuck_s < NOTICED_S:
        return None
    if stuck_s < LIMIT_S:
        title = f"{log.name} has requests and produces no token: it counts as a hang after {duration(LIMIT_S)}"
        return server_advice("hang", "info", title, waiting=True, decides_at_s=since_s + LIMIT_S)
    return _hang_advice(observation, log, stuck_s)


def _hang_advice(observation: Observation, log: ServerLog, stuck_s: float) -> Advice:
    """Return the advice for a server that has had requests but produced no token for `stuck_s`.

    Its counts of requests may only be stale, so the hang is certain only if something else shows that it has work.
    """
    running, waiting = log.last.running or 0, log.last.waiting or 0
    requests = f"{count(running, 'request')} running and {waiting:,} waiting"
    unchanged = f"{requests}, and neither its token counts nor its KV cache has changed"
    if proof := _proof_of_hang(observation, log):
        title = f"{log.name} has hung: no token for {duration(stuck_s)}"
        action, paste = "See its log and where it is stuck, then restart it.", stack_dump_commands(observation)
        return server_advice("hang", "critical", title, (unchanged, proof), action, paste, confidence="high")
    return server_advice(
        "hang",
        "warning" if waiting else "info",
        f"{log.name} may have hung: no token for {duration(stuck_s)}",
        (unchanged, "some versions leave these gauges as they were when clients cancel all their requests"),
        "Send it one request. If no answer comes, see its log and restart it.",
        _test_request_command(log),
        confidence="medium" if waiting else None,
    )


def _proof_of_hang(observation: Observation, log: ServerLog) -> str | None:
    """Return a line of evidence that the server really has work that it does not finish, or None."""
    if (log.last.waiting or 0) > log.waiting_at_last_progress:
        return "the queue still grows"
    own_gpus = (track for track in observation.tracks if track.server is log)
    if any((track.last_reading.util_pct or 0) >= SPINNING_PCT for track in own_gpus):
        return "its GPU is busy all the same"
    return None


def _test_request_command(log: ServerLog) -> str:
    """Return a curl command that asks the server for one token."""
    url = log.facts.url.removesuffix("/metrics") + "/v1/completions"
    body = json.dumps({"model": log.facts.model, "prompt": "Hi", "max_tokens": 1})
    return shlex.join(["curl", "-m", "30", "-H", "Content-Type: application/json", "-d", body, "--url", url])
