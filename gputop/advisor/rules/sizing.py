"""What the sizing rules (precision, batch size, choice of GPU) all need before they speak."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice, acts, at_least
from gputop.advisor.observation import Observation

BARELY_USED_PCT, BARELY_USED_IN_LOG_PCT = 5, 10
WAITING_SHARE, RESTING_SHARE = 0.5, 0.3
_COME_FIRST = {  # these distort the load that the sizing rules judge by
    "thermal-throttle": "the card runs at its own speed",
    "power-throttle": "the card runs at its own speed",
    "link-degraded": "the link is repaired",
    "hang": "the job runs again",
    "idle-holder": "there is work on the GPU",
    "straggler": "the ranks keep pace",
    "input-starved": "the GPU stops waiting for the host",
    "pause-overhead": "the pauses are shorter",
}
_ONLY_AS_WARNINGS = ("link-degraded", "idle-holder", "pause-overhead")


def held_back(rule: str, seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    for first, reason in _COME_FIRST.items():
        if (found := acts(earlier, first)) and (first not in _ONLY_AS_WARNINGS or at_least(found.severity, "warning")):
            return Advice(rule, "info", f"Held back until {reason}")
    if obstacle := seen.obstacle(rule):
        return obstacle
    if any(
        track.activity.waiting_share(seen.time_s - seen.window_s, seen.readings) > WAITING_SHARE
        for track in seen.tracks
    ):
        return Advice(rule, "info", "Much of the utilization is waiting for a rank, which is no load", waiting=True)
    if seen.gaps and seen.gaps.share >= RESTING_SHARE:
        return Advice(rule, "info", "The GPU rests for much of the time, which no size of batch or card would change")
    if (seen.util_pct or 0) < (BARELY_USED_PCT if seen.job else BARELY_USED_IN_LOG_PCT):
        return Advice(rule, "info", "The GPU is barely used, which says little about the job", (seen.load_seen,))
    if not seen.is_usual_load:
        return Advice(rule, "info", "This is not the job's usual load: it may be evaluating", waiting=True)
    return None


def not_python(rule: str, seen: Observation) -> Advice | None:
    if seen.is_other_program:
        return Advice(rule, "info", "Not a Python program, so its settings are not judged")
    return None
