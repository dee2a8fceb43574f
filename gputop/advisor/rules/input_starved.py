"""A GPU that is idle between steps is waiting for the host, most often for its data loader."""

from collections.abc import Mapping
from typing import NamedTuple

from gputop.advisor.advice import Advice, Confidence
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.rules.host_cause import HostCause, find_host_cause, first_workers
from gputop.advisor.rules.loader import judge_timed_loader
from gputop.advisor.rules.obstacle import load_obstacle
from gputop.advisor.session.activity import IDLE_PCT, MIN_PAUSE_S
from gputop.advisor.session.history import mean
from gputop.advisor.session.phases import Gaps
from gputop.advisor.session.unseen_work import works_between_readings
from gputop.estimate.ranges import Estimate, up_to
from gputop.units import percent

RULE = "input-starved"
MIN_GAPS = 4
MIN_GAP_SHARE, WARNING_GAP_SHARE = 0.15, 0.3  # of the time
MAX_GAP_S = 120  # longer gaps lie between runs, not between steps
HIDDEN_GAPS_UTIL_PCT = 70  # steps shorter than the driver's samples blur their gaps into an even level below this
BUSY_MAIN_PCT = 75  # of a core
LEAST_UTIL_PCT = 0.1  # gains are divided by the utilization
MAX_HOST_SPEEDUP = 4  # beyond this, something else is likely to become the limit first
# A job that is idle for this share of the time may be starting, for this long after its process or its load began.
STARTING_IDLE_SHARE, STARTING_S, LOGGED_STARTING_S = 0.85, 600, 240
COMPILED_WITHIN_S, SAVED_WITHIN_S = 120, 30
# Where no job is known, a few irregular gaps may be a start-up or a server's rests. They must go on for this long to be
# reported, and be this many for a warning.
IRREGULAR_GAPS_S, IRREGULAR_WARNING_GAPS = 120, 10
SPARSE_READINGS, MIN_SPARSE_READINGS = 120, 20  # the latest ones are judged
MOSTLY_IDLE_SHARE = 0.6  # of the sparse readings
LOADING_GROWTH = 1.1  # a job whose memory has lately grown by this factor may still be loading its model
LOADER_CAUSES = ("workers", "cpu-quota", "storage")


class IdleTime(NamedTuple):
    """How much of the time the job's GPUs are idle."""

    share: float
    util_pct: float
    max_speedup: float  # the speedup if they never were
    evidence: str
    is_between_steps: bool  # the readings show distinct gaps between steps, not just a low level


def input_starved(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a GPU that waits for its host, most often for the data loader.

    The loader's times, as measured by gputop's probe inside the job, decide if they show a problem. Otherwise the rule
    goes by gaps in the GPU's utilization, and by the job's use of the CPU.
    """
    loader_advice = judge_timed_loader(observation)
    if not observation.tracks:
        return loader_advice or (_loader_not_timed(observation) if observation.probe else None)
    if loader_advice and loader_advice.actionable:
        return loader_advice
    if advice := _judge_sparse_readings(observation):
        return advice
    if obstacle := load_obstacle(RULE, observation):
        return loader_advice or obstacle
    idle = _measure_idle_time(observation)
    needed_speedup = min(idle.max_speedup, MAX_HOST_SPEEDUP)
    cause = find_host_cause(observation, idle.share, needed_speedup, is_loader_cleared=loader_advice is not None)
    if idle.is_between_steps or _host_hides_gaps(observation, idle, cause):
        return _judge_idle_time(observation, idle, cause)
    if loader_advice is None and (advice := _judge_loading_in_main_process(observation, idle)):
        return advice
    verdict = "no gaps between steps" if observation.gaps else "no gaps in utilization"
    return loader_advice or Advice(RULE, "info", f"Not the limit: {verdict}", (observation.load_summary,))


def _judge_sparse_readings(observation: Observation) -> Advice | None:
    """Return advice on a GPU that most of a log's sparse readings find idle, although it works between them.

    Such a load has no stable level to wait for. The readings give the share of the time that it waits, and no more.
    """
    track = observation.tracks[0]
    if observation.job or not works_between_readings(track):
        return None
    utils_pct = track.history.since("util_pct", max(track.since_s, track.activity.began_s or 0))[-SPARSE_READINGS:]
    if len(utils_pct) < MIN_SPARSE_READINGS:
        utils_pct = track.history.since("util_pct", track.since_s)[-MIN_SPARSE_READINGS:]
    idle_count = sum(util_pct <= IDLE_PCT for util_pct in utils_pct)
    if len(utils_pct) < MIN_SPARSE_READINGS or idle_count < MOSTLY_IDLE_SHARE * len(utils_pct):
        return None
    used_bytes = track.history.since("memory_used_bytes", track.since_s)[-MIN_SPARSE_READINGS:]
    is_loading = bool(used_bytes) and used_bytes[-1] > LOADING_GROWTH * used_bytes[0]
    if is_loading or observation.is_shared or observation.may_be_desktop or observation.may_serve:
        return None
    evidence = (
        f"idle in {idle_count} of {len(utils_pct)} readings, {observation.length(track.history.interval_s)} apart, "
        "while its power shows work between them"
    )
    util_pct = max(mean(utils_pct) or 0, 100 / len(utils_pct))  # less than one busy reading cannot be measured
    idle = IdleTime(1 - util_pct / 100, util_pct, min(100 / util_pct, MAX_HOST_SPEEDUP), evidence, True)
    cause = find_host_cause(observation, idle.share, idle.max_speedup, is_loader_cleared=False)
    return _starved_advice(observation, idle, cause, is_warning=len(utils_pct) - idle_count >= MIN_GAPS)


def rests_like_a_server(observation: Observation) -> bool:
    """Return whether the GPU's idle gaps come at random, as between requests. Training steps are regular.

    In readings that are far apart, gaps can look regular by chance. Counters that suggest LLM decoding then count.
    """
    if not observation.working or not observation.gaps:
        return False
    are_readings_sparse = observation.working[0].history.interval_s >= MIN_PAUSE_S
    return not observation.gaps.regular or (are_readings_sparse and observation.looks_like_decoding)


def _loader_not_timed(observation: Observation) -> Advice:
    """Return the remark for a job without GPU readings, in which gputop's probe has not timed a DataLoader."""
    if observation.step is None:
        return Advice(RULE, "info", "Waiting for the probe to time enough steps", waiting=True)
    return Advice(RULE, "info", "No DataLoader feeds the steps, so any loading counts as other time", grade="probe")


def _measure_idle_time(observation: Observation) -> IdleTime:
    """Return the GPUs' idle time: from the gaps in utilization if there are enough, or else from its mean."""
    gaps = observation.gaps
    if not gaps or not _are_frequent(gaps, observation.window_s):
        util_pct = max(observation.util_pct or 0, LEAST_UTIL_PCT)
        return IdleTime(1 - util_pct / 100, util_pct, 100 / util_pct, observation.load_summary, is_between_steps=False)
    util_pct = _util_pct_with_pauses(observation)
    evidence = (
        f"{gaps.gap_count} gaps in {observation.length(observation.window_s)}: "
        f"{percent(gaps.busy_pct)} when busy, {percent(util_pct)} on average"
    )
    is_between_steps = not gaps.have_ceased and not _gaps_are_pauses(observation, gaps.share)
    return IdleTime(gaps.share, util_pct, max(gaps.busy_pct / util_pct, 1), evidence, is_between_steps)


def _are_frequent(gaps: Gaps, window_s: float) -> bool:
    """Return whether the gaps are many, take a notable share of the time, and are short enough to be between steps."""
    are_short = gaps.share <= gaps.gap_count * MAX_GAP_S / window_s  # at most MAX_GAP_S each, on average
    return gaps.gap_count >= MIN_GAPS and gaps.share >= MIN_GAP_SHARE and are_short


def _util_pct_with_pauses(observation: Observation) -> float:
    """Return the mean utilization over all of the stable phase, pauses included. It is never quite zero."""
    means = [mean(track.history.since("util_pct", observation.window_start_s)) or 0 for track in observation.working]
    return max(mean(means) or 0, LEAST_UTIL_PCT)


def _gaps_are_pauses(observation: Observation, gap_share: float) -> bool:
    """Return whether the gaps are mostly long pauses, such as checkpoints, which the pause-overhead rule judges."""
    activity, start_s = observation.working[-1].activity, observation.window_start_s
    last_pauses = (track.activity.pauses[-1] for track in observation.ranks if track.activity.pauses)
    if observation.job is None and any(pause.kind == "waiting" and pause.end_s > start_s for pause in last_pauses):
        return True  # other GPUs in the log have waited, so this is the rank that saves the checkpoints
    paused_s = sum(max(pause.end_s - max(pause.start_s, start_s), 0) for pause in activity.pauses)
    if paused_s and activity.low_since_s:  # a pause that is still going on counts too
        paused_s += observation.time_s - activity.low_since_s
    gap_share_outside_pauses = gap_share - paused_s / observation.window_s
    return gap_share_outside_pauses < max(MIN_GAP_SHARE, gap_share / 2)


def _host_hides_gaps(observation: Observation, idle: IdleTime, cause: HostCause) -> bool:
    """Return whether low utilization without visible gaps is still due to a host that is plainly at its limit."""
    job = observation.job
    if cause.name == "threads":  # they delay every launch a little, and so leave no distinct gaps
        return idle.util_pct < SATURATED_PCT
    if job is None or cause.name not in LOADER_CAUSES or idle.util_pct >= HIDDEN_GAPS_UTIL_PCT:
        return False
    if (job.wrote_at_s or 0) >= observation.time_s - SAVED_WITHIN_S:  # a checkpoint blocks on storage too
        return False
    return bool(job.host_use and job.host_use.workers) and not observation.is_not_python


def _judge_loading_in_main_process(observation: Observation, idle: IdleTime) -> Advice | None:
    """Return advice on a job that has no loader workers and a low, even utilization. For any other job, return None.

    Its loading and its kernels take turns too quickly for the readings to show gaps, so it looks like a small batch.
    Workers are advised if the job is set to have none and its main process is busy. That is not so for a language
    model, whose samples take next to no time to load.
    """
    host_use, setting = observation.job.host_use if observation.job else None, observation.settings.get("workers")
    if host_use is None or host_use.workers or observation.is_not_python or idle.util_pct >= HIDDEN_GAPS_UTIL_PCT:
        return None
    is_busy_loading = host_use.main_cpu_pct >= BUSY_MAIN_PCT and not observation.settings.is_on_text
    if setting is None or setting.value != 0 or not is_busy_loading:
        title = "Not ruled out: the job has no loader workers, and short waits do not show as gaps"
        return Advice(RULE, "info", title, (idle.evidence,), "`gputop run` times the loader.")
    workers, paste = first_workers(observation)
    evidence = (
        idle.evidence,
        f"it is set to have no workers ({setting.source}), and its main process takes {percent(host_use.main_cpu_pct)}"
        " of a core",
    )
    return Advice(
        RULE,
        "suggestion",
        f"Give the data loader workers: it has none, and the GPU is idle {percent(100 * idle.share)} of the time",
        evidence,
        "The GPU waits while the main process loads each batch. If workers do not help, the batch is too small.",
        paste,
        confidence="low",
        grade="job",
        suggest={"cause": "workers", "workers": workers},
        effect={"speedup": _uncertain_speedup(idle)},
    )


def _uncertain_speedup(idle: IdleTime) -> Estimate:
    """Return the speedup from a remedy that may remove all the idle time or none. Its value is the geometric middle."""
    return Estimate(value=idle.max_speedup**0.5, low=1, high=idle.max_speedup)


def _judge_idle_time(observation: Observation, idle: IdleTime, cause: HostCause) -> Advice:
    """Return the advice for a GPU that waits, or only a remark if the job may be starting or may be a server."""
    is_loader = cause.name in LOADER_CAUSES
    may_be_starting = not is_loader and _may_be_starting(observation, idle.share)
    if may_be_starting and observation.job:
        title = "The GPU is mostly idle: the job may still be compiling"
        return Advice(RULE, "info", title, (idle.evidence,), waiting=True)
    may_serve = not is_loader and observation.may_serve
    if may_serve and rests_like_a_server(observation):
        title = f"The GPU is idle {percent(100 * idle.share)} of the time, irregularly: a server that lacks requests?"
        return Advice(RULE, "info", title, (idle.evidence,), "If it is no server, find what the host does meanwhile.")
    gaps = observation.gaps
    may_be_chance = observation.job is None and gaps is not None and _are_few_and_irregular(observation, gaps)
    if may_be_chance and observation.window_s < IRREGULAR_GAPS_S:
        title = "A few irregular gaps, as at a start or between a server's requests: seeing whether they go on"
        return Advice(RULE, "info", title, (idle.evidence,), waiting=True)
    is_warning = idle.share >= WARNING_GAP_SHARE and not (may_serve or may_be_starting or may_be_chance)
    return _starved_advice(observation, idle, cause, is_warning)


def _are_few_and_irregular(observation: Observation, gaps: Gaps) -> bool:
    """Return whether the gaps are few and show no cycle. Sparse readings cannot show one."""
    is_cycle = gaps.regular and not observation.working[0].activity.is_sparse
    return gaps.gap_count < IRREGULAR_WARNING_GAPS and not is_cycle


def _starved_advice(observation: Observation, idle: IdleTime, cause: HostCause, is_warning: bool) -> Advice:
    """Return the advice that the GPU waits for its host. The speedup is less certain if the cause is unknown."""
    confidence: Confidence = "medium" if observation.job else "low"
    if cause.name == "unknown":
        speedup = _uncertain_speedup(idle)
    else:
        speedup = up_to(min(idle.max_speedup, MAX_HOST_SPEEDUP))
        if idle.is_between_steps:
            confidence = "high"
    waits = f"waits {percent(100 * idle.share)} of the time{cause.title_end}"
    suggest: dict[str, str | float | None] = {"cause": cause.name, "workers": cause.workers, "cores": cause.cores}
    return Advice(
        RULE,
        "warning" if is_warning else "suggestion",
        f"The GPU {waits}",
        (idle.evidence, cause.evidence),
        cause.action,
        cause.paste,
        confidence=confidence,
        suggest={name: value for name, value in suggest.items() if value},
        effect={"speedup": speedup},
        title_after_gpus=waits,
    )


def _may_be_starting(observation: Observation, idle_share: float) -> bool:
    """Return whether the GPU may be idle only because the job is starting: it just compiled, or is young.

    A young job must also be nearly idle. It need not be wholly so, because a compiler times a kernel now and then.
    """
    job, time_s = observation.job, observation.time_s
    if job and (job.compiled_at_s or 0) >= time_s - min(observation.window_s, COMPILED_WITHIN_S):
        return True
    if idle_share < STARTING_IDLE_SHARE:
        return False
    if job and job.root.started_s is not None:
        return time_s - job.root.started_s < STARTING_S
    return time_s - (observation.working[0].activity.began_s or 0) < LOGGED_STARTING_S
