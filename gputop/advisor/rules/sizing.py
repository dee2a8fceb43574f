"""The sizing rules (precision, batch size, choice of GPU, power cap), and what they all need before they speak."""

from collections.abc import Mapping
from functools import partial

from gputop.advisor.advice import Advice, acts, at_least
from gputop.advisor.observation import Observation
from gputop.advisor.rules.obstacle import load_obstacle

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


def advise_sizing(seen: Observation, found: dict[str, Advice]) -> None:
    """They bring in the predictor, which a report of one instant never needs."""
    if seen.tracks and (reason := _held_back(seen, found)):
        is_fp64 = seen.probe and seen.probe.precision == "fp64"
        found["precision"] = computes_in("fp64") if is_fp64 else reason._replace(rule="precision")
        found |= {rule: reason._replace(rule=rule) for rule in ("batch-size", "gpu-downgrade")}
        return
    from gputop.advisor.rules.batch_size import batch_size
    from gputop.advisor.rules.gpu_downgrade import gpu_downgrade
    from gputop.advisor.rules.gpu_upgrade import gpu_upgrade
    from gputop.advisor.rules.power_cap import power_cap
    from gputop.advisor.rules.precision import precision

    for rule in (precision, batch_size, *((gpu_downgrade, gpu_upgrade, power_cap) if seen.tracks else ())):
        if advice := rule(seen, found):
            found[advice.rule] = advice


def computes_in(precision: str) -> Advice:
    return Advice("precision", "info", f"It computes in {precision}", grade="probe")


def _held_back(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    abstain = partial(Advice, "", "info")
    for first, reason in _COME_FIRST.items():
        if (found := acts(earlier, first)) and (first not in _ONLY_AS_WARNINGS or at_least(found.severity, "warning")):
            return abstain(f"Held back until {reason}")
    if obstacle := load_obstacle("", seen):
        return obstacle
    if any(
        track.activity.waiting_share(seen.time_s - seen.window_s, seen.readings) > WAITING_SHARE
        for track in seen.tracks
    ):
        return abstain("Much of the utilization is waiting for a rank, which is no load", waiting=True)
    if seen.gaps and seen.gaps.share >= RESTING_SHARE:
        return abstain("The GPU rests for much of the time, which no size of batch or card would change")
    if (seen.util_pct or 0) < (BARELY_USED_PCT if seen.job else BARELY_USED_IN_LOG_PCT):
        return abstain("The GPU is barely used, which says little about the job", (seen.load_seen,))
    if not seen.is_usual_load:
        return abstain("This is not the job's usual load: it may be evaluating", waiting=True)
    return None


def not_python(rule: str, seen: Observation) -> Advice | None:
    if seen.is_other_program:
        return Advice(rule, "info", "Not a Python program, so its settings are not judged")
    return None
