"""A job whose GPUs or steps have stopped. A checkpoint or a compile looks the same, until it goes on too long."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from gputop.advisor.advice import Advice, Resumed
from gputop.advisor.observation import Observation
from gputop.advisor.rules.cost import describe_cost
from gputop.advisor.rules.py_spy import stack_dump_commands
from gputop.advisor.rules.stuck_ranks import describe_stacks, rank_stacks, stuck_ranks
from gputop.advisor.session.activity import MAX_PAUSE_S
from gputop.advisor.session.job import AWAKE_CPU_PCT
from gputop.advisor.session.progress import OVERDUE_GAPS
from gputop.advisor.session.track import GpuTrack
from gputop.commandline import is_interactive
from gputop.units import clock, count, duration, gpus_are, watts

RULE = "hang"
LIMIT_S = 255  # real checkpoints have kept eight GPUs waiting for four minutes
BUSY_LIMIT_S = 900  # for a rank whose GPU is idle while it uses the CPU: it may be tracing or loading a model
STARTING_S = 1800  # a younger job that has not yet worked may still be starting
OVER_LONGEST_PAUSE = 1.5  # a hang must also last this many times the job's longest pause so far
NOTICED_S = 10  # a shorter stop is not mentioned
WORKED_S = 10  # a GPU that has worked for this long has really run the job
HOST_WRITING_MIBS = 20  # a host that writes this fast may be saving the job's checkpoint
BUSY_CPU_PCT = 5 * AWAKE_CPU_PCT
FINISHED_PCT = 99.5  # of its steps: the last ones may not be logged, and what follows is no training
POWER_FALL = 1.3  # the earlier power is worth quoting if it was this many times the present one


class Stop(NamedTuple):
    """The GPUs of a job that makes no progress."""

    waiting: Sequence[GpuTrack]  # at full utilization and low power, spinning for another rank
    idle: Sequence[GpuTrack]
    since_s: float
    limit_s: float  # the stop is a hang once it has lasted this long


def hang(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a job that has hung. If its ranks' stacks show which of them is stuck, the advice names that one."""
    stop = _find_stop(observation)
    from_stop = _judge_stop(observation, stop) if stop else None
    if any(track.gpu.status == "lost" for track in observation.ranks):  # that is the cause, wherever the ranks are
        return from_stop
    progressed_at_s = max((time_s or 0 for time_s in _last_signs_of_life_s(observation)), default=0)
    has_hung = from_stop is not None and from_stop.actionable
    from_stacks = stuck_ranks(observation, stop.limit_s if stop else LIMIT_S, progressed_at_s, has_hung)
    if stop is None or from_stop is None or from_stacks is None:
        return from_stacks or from_stop
    if from_stacks.actionable:
        evidence = (*from_stacks.evidence, *_evidence(observation, stop))
        return from_stacks._replace(
            evidence=evidence, if_resumed=_stall(observation, observation.time_s - stop.since_s)
        )
    sooner = min(from_stacks, from_stop, key=lambda remark: remark.decides_at_s or inf)
    return from_stacks._replace(waiting=sooner.waiting, decides_at_s=sooner.decides_at_s)


def _judge_stop(observation: Observation, stop: Stop) -> Advice | None:
    """Report a job that has stopped for too long. Until then, say when the stop will count as a hang.

    A GPU that spins while it waits for another rank reads 100% at low power. On a single GPU, many tiny kernels can
    look the same, and then this is only a remark.
    """
    if (stopped_s := observation.time_s - stop.since_s) < NOTICED_S:
        return None
    if stopped_s < stop.limit_s:
        title = f"No progress, which may be a save or a compile: it counts as a hang after {duration(stop.limit_s)}"
        return Advice(RULE, "info", title, waiting=True, decides_at_s=stop.since_s + stop.limit_s)
    is_alone = len(observation.ranks) == 1 and not _steps_stopped_s(observation)
    if is_alone and not _rules_out_tiny_kernels(observation, observation.ranks[0]):
        title = "100% utilization at low power: tiny kernels, or a job that hung before gputop began"
        action = "See whether its log still grows."
        return Advice(RULE, "info", title, action=action, paste=stack_dump_commands(observation))
    return Advice(
        RULE,
        "critical" if stop.waiting else "warning",
        f"The job has hung: no progress for {duration(stopped_s)}",
        (*describe_stacks(rank_stacks(observation)), *_evidence(observation, stop)),
        _action(observation, stop),
        stack_dump_commands(observation, stop.idle),
        confidence="high" if observation.job and stop.waiting else "medium",
        grade="job" if _steps_stopped_s(observation) else "nvml",
        if_resumed=_stall(observation, stopped_s),
    )


def _stall(observation: Observation, stopped_s: float) -> Resumed:
    """Return what to say of a stop that ends, and so was no hang. A log cannot tell it from a save or an evaluation."""
    may_be_pause = observation.job is None and stopped_s <= MAX_PAUSE_S
    return Resumed(
        "info" if may_be_pause else "warning",
        f"The job stalled for {duration(stopped_s)}, and then went on",
        "See in its log what it did then: a save, an evaluation on one rank, or a wait for storage or the network.",
    )


def _find_stop(observation: Observation) -> Stop | None:
    """Return which of the job's GPUs spin or idle, since when, and after how long that counts as a hang.

    Return None if the job makes progress. If no GPU spins, only a job whose logged steps have stopped counts, or a
    training job with several processes.
    """
    if not observation.ranks:
        return _stop_without_gpus(observation)
    answering = [track for track in observation.ranks if _is_answering(track, observation.time_s)]
    waiting = [track for track in answering if track.activity.state == "waiting"]
    # Without a known job, as in a log, GPUs that still work are left out, since they may be another job's. But one
    # of them may be a rank that evaluates while the others wait: if it alone works, or if no idle GPU explains the
    # waiting. The stop is then given longer.
    ranks = answering if observation.job else [track for track in answering if track.activity.low_since_s is not None]
    since_s = _stopped_since_s(observation, ranks)
    silent_since_s = _steps_stopped_s(observation)
    if since_s is None or not (waiting or silent_since_s or _is_multiprocess_training(observation)):
        return None
    has_watched_it_stand = observation.watched_s >= NOTICED_S and not any(track.activity.worked_s for track in ranks)
    if silent_since_s and has_watched_it_stand:  # its output tells how long before gputop began it had stopped
        since_s = silent_since_s
    idle = [track for track in ranks if track not in waiting]
    working_count = len(answering) - len(ranks)
    may_be_evaluating = working_count == 1 or (working_count > 1 and not idle)
    return Stop(
        waiting, idle, since_s, MAX_PAUSE_S if may_be_evaluating else _hang_threshold_s(observation, ranks, idle)
    )


def _stop_without_gpus(observation: Observation) -> Stop | None:
    """Return the stop of a job on no GPU, if its logged steps have stopped."""
    job, since_s = observation.job, _steps_stopped_s(observation)
    if job is None or job.gpus or since_s is None or observation.time_s - job.began_s < NOTICED_S:
        return None
    return Stop((), (), since_s, _hang_threshold_s(observation, (), ()))


def _steps_stopped_s(observation: Observation) -> float | None:
    """Return when the job last gave a sign of life, if its output has since been silent for far longer than usual.

    Return None if it has taken its last step, or if its usual silence is unknown, as it is until buffered output has
    been written twice.
    """
    progress = observation.job.progress if observation.job else None
    if progress is None or progress.record.longest_gap_s is None or observation.from_commands(is_interactive):
        return None
    if observation.server or (progress.done_pct or 0) >= FINISHED_PCT:
        return None
    since_s = max(time_s or 0 for time_s in (progress.record.wrote_at_s, *_last_signs_of_life_s(observation)))
    return since_s if observation.time_s - since_s > OVERDUE_GAPS * progress.record.longest_gap_s else None


def _stopped_since_s(observation: Observation, ranks: Sequence[GpuTrack]) -> float | None:
    """Return when the GPUs `ranks` and their job last made progress.

    Return None if one of those GPUs still works, or if none of them belongs to this observation.
    """
    stop_times_s = [track.activity.quiet_since_s for track in ranks]
    if any(time_s is None for time_s in stop_times_s) or set(ranks).isdisjoint(observation.tracks):
        return None
    return max(time_s or 0 for time_s in (*stop_times_s, *_last_signs_of_life_s(observation)))


def _is_answering(track: GpuTrack, time_s: float) -> bool:
    """Return whether a GPU has a recent reading. One that falls off the bus may just be missing from a log's rows."""
    return track.gpu.status == "ok" and time_s - track.read_at_s <= max(NOTICED_S, 3 * track.history.interval_s)


def _is_multiprocess_training(observation: Observation) -> bool:
    """Return whether the job has several ranks or loader workers, and has worked.

    If those all fall asleep, they are stuck. A single process that sleeps is left to the idle-holder rule.
    """
    job = observation.job
    if job is None or observation.server or observation.from_commands(is_interactive):
        return False
    has_ranks = len({placement.pid for placement in job.placements}) > 1
    has_workers = bool(job.host_use and job.host_use.workers)
    return (has_ranks or has_workers) and _has_worked(observation.tracks)


def _has_worked(tracks: Sequence[GpuTrack]) -> bool:
    return any(track.activity.worked_s >= WORKED_S for track in tracks)


def _last_signs_of_life_s(observation: Observation) -> Iterator[float | None]:
    """Yield when the job last wrote to storage, compiled and took a step. Each is None if it never did."""
    job = observation.job
    if job is None:
        return
    yield job.wrote_at_s
    yield job.compiled_at_s
    if job.steps:
        yield job.steps.stepped_at_s
    if job.progress:
        yield job.progress.stepped_at_s
    # The writes of another user's job cannot be read, so the host's stand in for them.
    are_writes_hidden = all(usage.write_mibs is None for usage in job.usage.values())
    if are_writes_hidden and (observation.surroundings.mean_load("disk_write_mibs") or 0) >= HOST_WRITING_MIBS:
        yield observation.time_s


def _hang_threshold_s(observation: Observation, ranks: Sequence[GpuTrack], idle: Sequence[GpuTrack]) -> float:
    """Return how long a stop must last to be a hang, which is always well over the job's longest pause so far.

    It is longer if a process on an `idle` GPU uses the CPU, and the job is either starting or idle on all its GPUs.
    """
    longest_pause_s = max((pause.length_s for track in ranks for pause in track.activity.pauses), default=0)
    if observation.job and observation.job.progress:
        longest_pause_s = max(longest_pause_s, observation.job.progress.record.longest_gap_s or 0)
    age_s = observation.time_s - (observation.job.root.started_s or 0) if observation.job else inf
    is_starting = age_s < STARTING_S and not _has_worked(ranks)
    may_be_preparing = (is_starting or len(idle) == len(ranks)) and _uses_cpu(observation, idle)
    return max(BUSY_LIMIT_S if may_be_preparing else LIMIT_S, OVER_LONGEST_PAUSE * longest_pause_s)


def _uses_cpu(observation: Observation, idle: Sequence[GpuTrack]) -> bool:
    """Return whether a process on one of the `idle` GPUs, or any of a job on no GPU, is busy on the CPU.

    Ranks that wait in a collective are not checked, because they keep a core spinning anyway.
    """
    job = observation.job
    if job is None:
        return False
    on_idle_gpus = [process for track in idle for process in job.processes_on(track.index)]
    usages = (job.usage[process.pid] for process in (on_idle_gpus if job.gpus else job.processes))
    return any((usage.cpu_pct or 0) + (usage.workers_cpu_pct or 0) >= BUSY_CPU_PCT for usage in usages)


def _rules_out_tiny_kernels(observation: Observation, track: GpuTrack) -> bool:
    """Return whether full utilization at low power on a single GPU must be waiting, and not many tiny kernels.

    It must if the process is a rank of a distributed job, if the GPU worked normally before, or if profiling counters
    are available, which would have shown the kernels' work.
    """
    is_rank = observation.job is not None and any(process.rank is not None for process in observation.job.processes)
    return is_rank or _has_worked([track]) or track.last_reading.sm_active_pct is not None


def _evidence(observation: Observation, stop: Stop) -> Iterator[str]:
    """Yield a line for each group of stopped GPUs, and lines on the job's last step, its storage and the cost."""
    if stop.waiting:
        power_w, before_w = stop.waiting[0].last_reading.power_w or 0, stop.waiting[0].activity.working_power_w
        fall = f", down from {watts(before_w)}" if before_w > POWER_FALL * power_w else ""
        yield f"{gpus_are(track.index for track in stop.waiting)} at 100% but only {watts(power_w)}{fall}: waiting"
    if stop.idle:
        yield f"{gpus_are(track.index for track in stop.idle)} idle"
    if silent := [track.index for track in observation.ranks if not _is_answering(track, observation.time_s)]:
        yield f"{gpus_are(silent)} not answering"
    progress = observation.job.progress if observation.job else None
    if progress and progress.stepped_at_s is not None:
        at = clock(progress.stepped_at_s, observation.surroundings.host.utc_offset_s)
        yield f"its last logged step, {progress.step:,}, was at {at}"
    yield from _storage_evidence(observation)
    if observation.tracks:
        yield describe_cost(observation, observation.tracks, observation.time_s - stop.since_s)


def _storage_evidence(observation: Observation) -> Iterator[str]:
    """Yield a line if the job's processes are blocked on storage, or are known to write nothing."""
    usages = list(observation.job.usage.values()) if observation.job else []
    if blocked := sum(usage.blocked or 0 for usage in usages):
        yield f"{count(blocked, 'process')} stuck waiting for storage"
    elif any(usage.write_mibs is not None for usage in usages):
        yield "nothing is being written or compiled"


def _action(observation: Observation, stop: Stop) -> str:
    """Return what to do about a hang. If some GPUs wait and others are idle, the idle one is the place to look."""
    if lost := [track.index for track in observation.ranks if track.gpu.status == "lost"]:
        restart = "End it, and restart from the last checkpoint on another node."
        return f"{gpus_are(lost)} lost, so the job cannot go on. {restart}"
    tool = "" if stack_dump_commands(observation) else " (`py-spy dump --pid PID` for Python)"
    first = ""
    if stop.waiting and stop.idle:
        first = f", first the one on GPU {stop.idle[0].index}, which the others wait for"
    who = "it" if observation.job and len(observation.job.processes) == 1 else "each rank"
    return f"See where {who} is stuck{tool}{first}. Then restart from the last checkpoint."
