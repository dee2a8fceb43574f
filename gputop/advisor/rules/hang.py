"""A job whose GPUs have all stopped. A checkpoint or a compile looks the same, until it has gone on too long."""

from collections.abc import Mapping, Sequence
from math import inf

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.waste import burnt, stack_dumps
from gputop.advisor.session.activity import MAX_PAUSE_S
from gputop.advisor.session.job import AWAKE_CPU_PCT
from gputop.advisor.session.track import GpuTrack
from gputop.commandline import is_interactive
from gputop.units import count, duration, gpus_are, watts

RULE = "hang"
LIMIT_S = 255  # real saves have kept eight GPUs waiting for four minutes
BUSY_LIMIT_S = 900  # for a rank that rests its GPU but uses the CPU, where it may be tracing or loading a model
STARTING_S = 1800
OVER_LONGEST_PAUSE = 1.5
NOTICED_S = 10
WORKED_S = 10
HOST_WRITING_MIBS = 20


def hang(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    ranks = [track for track in seen.ranks if _answers(track, seen.time_s)]
    waiting = [track for track in ranks if track.activity.state == "waiting"]
    at_work = [track for track in ranks if track.activity.low_since_s is None] if seen.job is None and waiting else []
    ranks = [track for track in ranks if track not in at_work]  # several are another job's; one may be evaluating
    quiet = [track.activity.quiet_since_s for track in ranks]
    if None in quiet or not any(track in ranks for track in seen.tracks) or not (waiting or _stopped_training(seen)):
        return None
    since_s = max(time_s or 0 for time_s in (*quiet, *_signs_of_life(seen)))
    quiet_s, resting = seen.time_s - since_s, [track for track in ranks if track not in waiting]
    limit_s = MAX_PAUSE_S if len(at_work) == 1 else _limit_s(seen, ranks, resting)
    if quiet_s < NOTICED_S:
        return None
    if quiet_s < limit_s:
        title = f"No progress, which may be a save or a compile: it is a hang after {duration(limit_s)}"
        return Advice(RULE, "info", title, waiting=True, decides_at_s=since_s + limit_s)
    if len(seen.ranks) == 1 and not _is_evident(seen, ranks[0]):
        title = "100% utilization at low power: tiny kernels, or a job that hung before gputop began"
        return Advice(RULE, "info", title, action="See whether its log still moves.", paste=stack_dumps(seen))
    return Advice(
        RULE,
        "critical" if waiting else "warning",
        f"The job has hung: no progress for {duration(quiet_s)}",
        (*_evidence(seen, waiting, resting), burnt(seen, seen.tracks, quiet_s)),
        _action(seen, resting if waiting else ()),
        stack_dumps(seen, resting),
        confidence="high" if seen.job and waiting else "medium",
    )


def _answers(track: GpuTrack, time_s: float) -> bool:
    """A GPU that falls off the bus may just be missing from a log's later rows."""
    return track.gpu.status == "ok" and time_s - track.read_at_s <= max(NOTICED_S, 3 * track.history.interval_s)


def _stopped_training(seen: Observation) -> bool:
    """Ranks or loader workers that all fall asleep are stuck. One process that does so is idle-holder's to judge."""
    job = seen.job
    if job is None or seen.server or seen.from_commands(is_interactive):
        return False
    has_parts = len({placed.pid for placed in job.placements}) > 1 or bool(job.host_use and job.host_use.workers)
    return has_parts and any(track.activity.worked_s >= WORKED_S for track in seen.tracks)


def _signs_of_life(seen: Observation) -> Sequence[float | None]:
    if seen.job is None:
        return ()
    unreadable = all(usage.write_mibs is None for usage in seen.job.usage.values())  # another user's, or not visible
    host_writes = unreadable and (seen.around.load("disk_write_mibs") or 0) >= HOST_WRITING_MIBS
    stepped_at_s = seen.job.steps.stepped_at_s if seen.job.steps else None
    return stepped_at_s, seen.job.wrote_at_s, seen.job.compiled_at_s, seen.time_s if host_writes else None


def _limit_s(seen: Observation, ranks: Sequence[GpuTrack], resting: Sequence[GpuTrack]) -> float:
    longest_s = max((pause.length_s for track in ranks for pause in track.activity.pauses), default=0)
    age_s = seen.time_s - (seen.job.root.started_s or 0) if seen.job else inf
    starting = age_s < STARTING_S and not any(track.activity.worked_s >= WORKED_S for track in ranks)
    preparing = (starting or len(resting) == len(ranks)) and _uses_cpu(seen, resting)
    return max(BUSY_LIMIT_S if preparing else LIMIT_S, OVER_LONGEST_PAUSE * longest_s)


def _uses_cpu(seen: Observation, resting: Sequence[GpuTrack]) -> bool:
    """A rank that waits spins a core whether or not the job lives, so only those with a resting GPU count."""
    job = seen.job
    usage = [job.usage[process.pid] for track in resting for process in job.processes_on(track.index)] if job else []
    return any((each.cpu_pct or 0) + (each.workers_cpu_pct or 0) >= 5 * AWAKE_CPU_PCT for each in usage)


def _is_evident(seen: Observation, track: GpuTrack) -> bool:
    is_rank = seen.job is not None and any(process.rank is not None for process in seen.job.processes)
    return is_rank or track.activity.worked_s >= WORKED_S or track.last_reading.sm_active_pct is not None


def _evidence(seen: Observation, waiting: Sequence[GpuTrack], resting: Sequence[GpuTrack]) -> list[str]:
    evidence = []
    if waiting:
        power_w, before_w = waiting[0].last_reading.power_w or 0, waiting[0].activity.working_power_w
        fall = f", down from {watts(before_w)}" if before_w > 1.3 * power_w else ""
        evidence.append(f"{gpus_are([t.index for t in waiting])} at 100% but only {watts(power_w)}{fall}: waiting")
    if resting:
        evidence.append(f"{gpus_are([track.index for track in resting])} idle")
    if lost := [track.index for track in seen.ranks if not _answers(track, seen.time_s)]:
        evidence.append(f"{gpus_are(lost)} not answering")
    if seen.job and (blocked := sum(usage.blocked or 0 for usage in seen.job.usage.values())):
        evidence.append(f"{count(blocked, 'process')} stuck waiting for storage")
    elif seen.job and any(usage.write_mibs is not None for usage in seen.job.usage.values()):
        evidence.append("nothing is being written or compiled")
    return evidence


def _action(seen: Observation, awaited: Sequence[GpuTrack]) -> str:
    if lost := [track.index for track in seen.ranks if track.gpu.status == "lost"]:
        return (
            f"{gpus_are(lost)} lost, so it cannot go on. End it, and restart from the last checkpoint on another node."
        )
    first = f", first the one on GPU {awaited[0].index}, which the others wait for" if awaited else ""
    tool = "" if stack_dumps(seen) else " (`py-spy dump --pid PID` for Python)"
    return f"See where each rank is stuck{tool}{first}. Then restart from the last checkpoint."
