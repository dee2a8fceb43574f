"""The reasons why a rule cannot judge a job's load. Each is returned as `info` advice, with the reason as its title."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from math import inf

from gputop.advisor.advice import Advice, at_least
from gputop.advisor.observation import Observation
from gputop.advisor.session.phases import STABLE
from gputop.rule_list import RULES

BARELY_USED_PCT = 5
BARELY_USED_IN_LOG_PCT = 10  # higher, since a log does not show whether the load is a job's at all
MAX_WAITING_SHARE = 0.5  # of the readings, spent spinning for another rank
MAX_IDLE_SHARE = 0.3  # of the time, spent in gaps between steps
# Utilization is still falling if each quarter of the job's run is under this share of the one before.
FALLING_SHARE, FALLING_LEAST_S = 0.95, 60
SERVERS_WITH_METRICS = ("vLLM", "SGLang")


def load_obstacle(rule: str, observation: Observation) -> Advice | None:
    """Return a remark on why the GPU's utilization says nothing about the job now, or None if it can be judged."""
    return _readings_obstacle(rule, observation) or _phase_obstacle(rule, observation)


def _readings_obstacle(rule: str, observation: Observation) -> Advice | None:
    """Return why there is no utilization that belongs to this job alone, or None if there is."""
    remark, tracks = partial(Advice, rule, "info"), observation.tracks
    if any(track.gpu.health.recovery_action for track in tracks):
        return remark("Not judged until the GPU has recovered from its fault")
    if any(track.gpu.status != "ok" for track in tracks):
        return remark("A GPU cannot be read", waiting=True)
    if any(track.gpu.health.mig_mode for track in tracks):
        return remark("MIG reports no utilization to judge by")
    if observation.is_shared:
        job_count = max(len(track.tenants) for track in tracks)
        return remark("The GPU is shared, so its load cannot be attributed to one job", (f"{job_count} jobs use it",))
    if not any(track.util_pct.count for track in tracks):
        return remark("There is no utilization to judge by")
    return None


def _phase_obstacle(rule: str, observation: Observation) -> Advice | None:
    """Return a remark on why the load is not the stable load of a training or batch job, or None if it is."""
    remark = partial(Advice, rule, "info")
    if not observation.settled:
        return remark(f"Waiting for a stable phase: {_describe_unsettled(observation)}", waiting=True)
    if observation.util_pct is None:
        return remark("There is no utilization to judge by")
    if any(track.phase.name == "stalled" for track in observation.ranks):
        return remark("Other GPUs are stalled, and may be waiting for this one", waiting=True)
    if observation.may_be_desktop:
        return remark("The load and memory use are so low that this may be only a desktop")
    if server := observation.server:
        could_read_metrics = server in SERVERS_WITH_METRICS and not observation.surroundings.server_on_unknown_gpus
        action = "For advice on its own settings, give --server-metrics URL." if could_read_metrics else None
        return remark(f"{server} is a server: its load follows its requests, not these settings", action=action)
    return None


def _describe_unsettled(observation: Observation) -> str:
    """Return a few words on the phase of a load that has not been stable for long enough."""
    if observation.phase == "unknown":
        return "too little seen so far"
    return "settling" if observation.phase in STABLE else observation.phase


def sizing_obstacle(rule: str, observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Return a remark on why the batch size, the precision and the choice of GPU cannot be judged, or else None.

    `rule` is the id to put on the remark, and `earlier` has the advice of the rules that have already run.
    """
    if not observation.tracks:  # a job without GPU readings is judged by its step times alone
        return None
    return (
        _distorted_by_earlier_problem(rule, earlier)
        or load_obstacle(rule, observation)
        or _unusual_load(rule, observation)
    )


def settings_obstacle(rule: str, observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Return a remark on why settings such as checkpointing cannot be judged, or else None.

    They cost the same share of the GPU's work however long it waits in between, so waiting is no obstacle.
    """
    others = {rule_id: advice for rule_id, advice in earlier.items() if not RULES[rule_id].leaves_gpu_waiting}
    return _distorted_by_earlier_problem(rule, others) or load_obstacle(rule, observation)


def waiting_evidence(earlier: Mapping[str, Advice]) -> tuple[str, ...]:
    """Return a line of evidence that qualifies a predicted gain if an earlier rule found the GPU waiting, or none."""
    is_waiting = _distorted_by_earlier_problem("", earlier) is not None
    return ("the gain comes in full only once the GPU no longer waits",) if is_waiting else ()


def obstacle_remark(rule: str, observation: Observation, obstacle: Advice) -> Advice:
    """Return what a rule says when it cannot judge the load: the remark `obstacle`, under the rule's own id."""
    if rule == "precision" and observation.probe and observation.probe.precision == "fp64":
        return probed_precision("fp64")  # fp64 was seen inside the job, and is not advised against at any load
    rests_on_low_utilization = rule in ("batch-size", "gpu-downgrade")
    retracts_s = min(obstacle.retracts_s, observation.watched_s) if rests_on_low_utilization else 0
    return obstacle._replace(rule=rule, retracts_s=retracts_s)


def _distorted_by_earlier_problem(rule: str, earlier: Mapping[str, Advice]) -> Advice | None:
    """Return a remark if an earlier rule found a problem that distorts the load, such as throttling.

    Such a rule has `holds_sizing`. The rules run in order of urgency, so the most urgent problem is named.
    """
    for rule_id, advice in earlier.items():
        hold = RULES[rule_id].holds_sizing
        if hold and at_least(advice.severity, hold.least_severity):
            return Advice(rule, "info", f"Not judged while {hold.reason}", retracts_s=inf if hold.withdraws else 0)
    return None


def _unusual_load(rule: str, observation: Observation) -> Advice | None:
    """Return a remark if the load is stable, but does not show what the job needs from its GPU."""
    remark = partial(Advice, rule, "info")
    start_s, readings = observation.window_start_s, observation.window_readings
    if any(track.activity.waiting_share(start_s, readings) > MAX_WAITING_SHARE for track in observation.tracks):
        return remark("Much of the utilization is waiting for another rank, not work", waiting=True)
    if observation.gaps and observation.gaps.share >= MAX_IDLE_SHARE:
        return remark("The GPU is idle for much of the time, which no other batch size or GPU would change")
    if (observation.util_pct or 0) < (BARELY_USED_PCT if observation.job else BARELY_USED_IN_LOG_PCT):
        return remark("The GPU is barely used, which says little about the job", (observation.load_summary,))
    if not observation.is_usual_load:
        return remark("This is not the job's usual load: it may be evaluating", waiting=True)
    if _is_load_falling(observation):
        return remark("Utilization keeps falling: the job may be slowing down", waiting=True)
    return None


def _is_load_falling(observation: Observation) -> bool:
    """Return whether utilization has fallen all through the job's run, even if too slowly to end a stable phase."""
    track = observation.working[0]
    began_s = track.activity.began_s
    if began_s is None or observation.time_s - began_s < FALLING_LEAST_S:
        return False
    levels_pct = track.history.part_means("util_pct", began_s, observation.time_s, 4)
    return len(levels_pct) == 4 and all(later < FALLING_SHARE * earlier for earlier, later in pairwise(levels_pct))


def probed_precision(precision: str) -> Advice:
    """Return a remark that only states the precision that gputop's probe saw inside the job."""
    return Advice("precision", "info", f"It computes in {precision}", grade="probe")


def not_python(rule: str) -> Advice:
    """Return the remark for a program whose batch size and precision gputop cannot advise on."""
    return Advice(rule, "info", "Not a Python program, so its settings are not judged")
