"""A GPU that rests between steps is waiting for the host, most often for its data loader."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.host import find_cause
from gputop.advisor.rules.loader import starved_loader
from gputop.advisor.rules.obstacle import load_obstacle
from gputop.advisor.session.activity import MIN_PAUSE_S
from gputop.advisor.session.history import mean
from gputop.estimate.ranges import Estimate, up_to
from gputop.units import percent

RULE = "input-starved"
MIN_GAPS = 4
MIN_GAP_SHARE = 0.15
MAX_GAP_S = 120  # longer ones lie between runs, not between steps
WARNING_GAP_SHARE = 0.3
HIDDEN_GAPS_UTIL_PCT = 70  # steps shorter than the driver's samples blur their gaps into a low, even level
MAX_HOST_GAIN = 4  # beyond this, something else is likely to give out first
STARTING_SHARE, STARTING_S, LOGGED_START_S = 0.85, 600, 240
COMPILED_WITHIN_S, SAVED_WITHIN_S = 120, 30
LOADER_CAUSES = ("workers", "cpu-quota", "storage")


def rests_like_a_server(seen: Observation) -> bool:
    """Steps keep their length, and requests come at random."""
    if not (seen.working and (gaps := seen.gaps)):
        return False
    is_blurred = seen.working[0].history.interval_s >= MIN_PAUSE_S  # gaps then look regular by chance
    return not gaps.regular or (is_blurred and seen.decodes)


def input_starved(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    measured = starved_loader(seen)
    if (measured and measured.actionable) or not seen.tracks:
        return measured or _unmeasured(seen)
    if obstacle := load_obstacle(RULE, seen):
        return measured or obstacle
    gaps, start_s = seen.gaps, seen.time_s - seen.window_s
    util_pct = max(mean([mean(track.history.since("util_pct", start_s)) or 0 for track in seen.working]) or 0, 0.1)
    if gaps and gaps.runs >= MIN_GAPS and MIN_GAP_SHARE <= gaps.share <= gaps.runs * MAX_GAP_S / seen.window_s:
        waiting, best_gain = gaps.share, max(gaps.busy_pct / util_pct, 1)
        evidence = (
            f"{gaps.runs} gaps in {seen.length(seen.window_s)}: "
            f"{percent(gaps.busy_pct)} when busy, {percent(util_pct)} on average"
        )
        evident = not gaps.outlasted and not _gaps_are_pauses(seen, gaps.share)
    else:
        util_pct = max(seen.util_pct or 0, 0.1)
        waiting, best_gain, evidence, evident = 1 - util_pct / 100, 100 / util_pct, seen.load_seen, False

    cause = find_cause(seen, waiting, min(best_gain, MAX_HOST_GAIN), loader_cleared=measured is not None)
    if not evident and not (cause.name in LOADER_CAUSES and util_pct < HIDDEN_GAPS_UTIL_PCT and _loads(seen)):
        verdict = "no gaps in utilization" if not gaps else "no gaps between steps"
        return measured or Advice(RULE, "info", f"Not the limit: {verdict}", (seen.load_seen,))
    known = cause.name != "unknown"
    starting = cause.name not in LOADER_CAUSES and _may_be_starting(seen, waiting)
    if starting and seen.job:
        return Advice(RULE, "info", "The GPU mostly rests: the job may still be compiling", (evidence,), waiting=True)
    serving = cause.name not in LOADER_CAUSES and seen.may_serve
    if serving and rests_like_a_server(seen):
        title = f"The GPU rests {percent(100 * waiting)} of the time, in uneven spells: a server that lacks requests?"
        return Advice(RULE, "info", title, (evidence,), "If it is no server, find what the host does meanwhile.")
    waits = f"waits {percent(100 * waiting)} of the time{cause.title}"
    numbers = {"workers": cause.workers, "cores": cause.cores}
    return Advice(
        RULE,
        "warning" if waiting >= WARNING_GAP_SHARE and not (serving or starting) else "suggestion",
        f"The GPU {waits}",
        (evidence, cause.evidence),
        cause.action,
        cause.paste,
        confidence="high" if known and evident else "medium" if seen.job else "low",
        title_after_gpus=waits,
        suggest={"cause": cause.name} | {name: value for name, value in numbers.items() if value},
        effect={"speedup": up_to(min(best_gain, MAX_HOST_GAIN)) if known else Estimate(best_gain**0.5, 1, best_gain)},
    )


def _unmeasured(seen: Observation) -> Advice:
    if seen.step is None:
        return Advice(RULE, "info", "Waiting for the probe to time enough steps", waiting=True)
    return Advice(RULE, "info", "No DataLoader feeds the steps, so any loading counts as other time", grade="probe")


def _gaps_are_pauses(seen: Observation, gap_share: float) -> bool:
    """Long rests between long stretches of work, which pause-overhead judges. One still going on counts too."""
    activity, start_s = seen.working[-1].activity, seen.time_s - seen.window_s
    lasts = (track.activity.pauses[-1] for track in seen.ranks if track.activity.pauses)
    if any(pause.kind == "waiting" and pause.end_s > start_s for pause in lasts) and seen.job is None:
        return True  # this is the rank that saves
    paused_s = sum(max(pause.end_s - max(pause.start_s, start_s), 0) for pause in activity.pauses)
    if paused_s and activity.low_since_s:
        paused_s += seen.time_s - activity.low_since_s
    return gap_share - paused_s / seen.window_s < max(MIN_GAP_SHARE, gap_share / 2)


def _may_be_starting(seen: Observation, waiting: float) -> bool:
    """A compiler runs a kernel now and then to time it."""
    if seen.job and (seen.job.compiled_at_s or 0) >= seen.time_s - min(seen.window_s, COMPILED_WITHIN_S):
        return True
    started_s = seen.job.root.started_s if seen.job else None
    if started_s is None:
        return waiting >= STARTING_SHARE and seen.time_s - (seen.working[0].activity.began_s or 0) < LOGGED_START_S
    return waiting >= STARTING_SHARE and seen.time_s - started_s < STARTING_S


def _loads(seen: Observation) -> bool:
    """Without gaps to show it, only a loader that is plainly at its limit counts."""
    if seen.job is None or (seen.job.wrote_at_s or 0) >= seen.time_s - SAVED_WITHIN_S:  # a save blocks on storage too
        return False
    return bool(seen.job.host_use and seen.job.host_use.workers) and not seen.is_other_program
