"""Choose which job of a recording is compared: the one that did the most work, on its own GPUs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import median
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.activity import IDLE_PCT
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import FREED_SHARE
from gputop.commands.diff.metrics import MEMORY, POWER, UTIL
from gputop.commands.diff.timeline import Series, Slot, mean_of_known, series_of

IDLE_UTIL_SHARE = 0.1  # of the busy level of utilization
IDLE_POWER_SHARE = 0.45  # of the busy level of power, for a log that has no utilization
BUSY_QUANTILE = 0.95
# A log does not say which GPUs run one job. Ranks are taken to be alike in memory, and to start and end together.
RANK_MEMORY_FACTOR, RANK_OVERLAP = 2, 0.7
MIN_RANK_WORK_SHARE = 0.2  # of the busiest GPU's work


class ChosenJob(NamedTuple):
    """The GPUs whose figures are compared, and the job on them if its processes are known."""

    gpus: list[int]
    job: Job | None = None
    notes: tuple[str, ...] = ()


def _busy_level(values: Iterable[float | None]) -> float:
    """Return the 95th percentile of the values that are above zero. Unlike the maximum, a spike does not move it."""
    ordered = sorted(filter(None, values))
    return ordered[int(BUSY_QUANTILE * len(ordered))] if ordered else 0


def load_series(slots: Sequence[Slot], gpus: Sequence[int]) -> Series:
    """Return the GPUs' load in each time slot, with 0 where they are idle: utilization if known, and else power."""
    load = series_of(slots, gpus, UTIL)
    idle_level = max(IDLE_PCT, IDLE_UTIL_SHARE * _busy_level(load))
    if mean_of_known(load) is None:
        load = series_of(slots, gpus, POWER)
        idle_level = IDLE_POWER_SHARE * _busy_level(load)
    return [value if value is None or value > idle_level else 0 for value in load]


def job_presence(slots: Sequence[Slot], chosen: ChosenJob, load: Series) -> list[bool | None]:
    """Return for each time slot whether the job is on its GPUs, or None where that is unknown.

    In a log that lists no processes, the job counts as present while a fair part of its usual memory is still held.
    """
    if chosen.job:
        return [any(chosen.job.id in gpu.job_ids for gpu in slot.on_gpus(chosen.gpus)) for slot in slots]
    memory = series_of(slots, chosen.gpus, MEMORY)
    memory_while_busy = [used for used, busy in zip(memory, load) if busy and used is not None]
    min_held_bytes = FREED_SHARE * median(memory_while_busy) if memory_while_busy else 0
    return [None if used is None else used >= min_held_bytes for used in memory]


class _GpuUsage(NamedTuple):
    """How one GPU was used over a whole run. The ranges hold indices of the run's time slots."""

    gpu_index: int
    work: float  # the sum of its load
    memory_bytes: float
    busy: range  # from its first work to its last
    allocated: range  # from when it first held its memory to when it last did

    def seems_same_job(self, busiest: "_GpuUsage", slot_count: int) -> bool:
        """Return whether this GPU behaves like another rank of the job on the `busiest` one.

        They must hold a similar amount of memory, and either hold it or work over mostly the same time. `slot_count` is
        the length of the whole run, in time slots.
        """
        less_bytes, more_bytes = sorted((self.memory_bytes, busiest.memory_bytes))
        if more_bytes > RANK_MEMORY_FACTOR * less_bytes:
            return False
        # Taking or freeing memory together is enough even for a GPU that does little, as one that saves checkpoints.
        saw_start_or_end = len(busiest.allocated) < slot_count
        if self.memory_bytes and saw_start_or_end and _mostly_overlap(self.allocated, busiest.allocated):
            return True
        return self.work > MIN_RANK_WORK_SHARE * busiest.work and _mostly_overlap(self.busy, busiest.busy)


def _first_to_last_true(flags: Iterable[object]) -> range:
    positions = [position for position, flag in enumerate(flags) if flag]
    return range(positions[0], positions[-1] + 1) if positions else range(0)


def _mostly_overlap(a: range, b: range) -> bool:
    return min(a.stop, b.stop) - max(a.start, b.start) >= RANK_OVERLAP * max(len(a), len(b))


def _gpu_usage(slots: Sequence[Slot], index: int) -> _GpuUsage:
    """Sum up how much one GPU worked, how much memory it held, and when."""
    load, memory = load_series(slots, [index]), series_of(slots, [index], MEMORY)
    memory_bytes = _busy_level(memory)
    allocated = _first_to_last_true(used and used >= FREED_SHARE * memory_bytes for used in memory)
    return _GpuUsage(index, sum(filter(None, load)), memory_bytes, _first_to_last_true(load), allocated)


def _group_by_job(slots: Sequence[Slot], indices: list[int]) -> list[list[_GpuUsage]]:
    """Group the GPUs that behave like ranks of one job, around the busiest first. Idle GPUs start no group."""
    ungrouped = sorted((_gpu_usage(slots, index) for index in indices), key=lambda usage: -usage.work)
    groups = []
    while ungrouped and ungrouped[0].work:
        busiest, *rest = ungrouped
        group = [busiest, *(usage for usage in rest if usage.seems_same_job(busiest, len(slots)))]
        groups.append(group)
        ungrouped = [usage for usage in rest if usage not in group]
    return groups


def _busiest_group_of_gpus(slots: Sequence[Slot], indices: list[int]) -> ChosenJob:
    """Choose the GPUs that seem to run the job with the most work, or all of them if none does any."""
    groups = _group_by_job(slots, indices)
    if not groups:
        return ChosenJob(indices)
    chosen, *other_groups = sorted(groups, key=lambda group: -sum(usage.work for usage in group))
    gpus = sorted(usage.gpu_index for usage in chosen)
    if not other_groups:
        return ChosenJob(gpus)
    others = units.gpus_are([usage.gpu_index for group in other_groups for usage in group], "seems", "seem")
    return ChosenJob(gpus, notes=(f"{others} to run another job, which is left out. --only picks the GPUs.",))


def _candidate_jobs(session: Session) -> dict[str, Job]:
    """Return the jobs that --pid or --user selects, or else all whose command or steps are known, by id."""
    if session.attached:
        return {job.id: job for job in session.all_jobs if job.id in session.attached}
    if session.users:
        return {job.id: job for job in session.all_jobs if job.root.user in session.users}
    return {job.id: job for job in session.all_jobs if job.commands or job.steps}


def _work_by_job(slots: Sequence[Slot], indices: list[int], job_ids: Collection[str]) -> dict[str, Counter[int]]:
    """Return for each of these jobs the summed load of each GPU while the job was on it. Idle jobs are left out."""
    work: dict[str, Counter[int]] = defaultdict(Counter)
    for index in indices:
        for slot, load in zip(slots, load_series(slots, [index])):
            if index in slot.gpus:
                for job_id in slot.gpus[index].job_ids.intersection(job_ids):
                    work[job_id][index] += round(load or 0)
    return {job_id: by_gpu for job_id, by_gpu in work.items() if by_gpu.total()}


def _chosen_among(job_count: int, job: Job, gpus: list[int]) -> ChosenJob:
    """Return the choice of this job, with a note if there were others."""
    if job_count == 1:
        return ChosenJob(gpus, job)
    note = f"Of {job_count} jobs, the busiest is compared ({job.root.label}). --pid picks another."
    return ChosenJob(gpus, job, (note,))


def _timed_s(job: Job) -> float:
    """Return for how many seconds the job's training steps were timed."""
    return (job.steps.most("timed_s") or 0) if job.steps else 0


def choose_job(session: Session, slots: Sequence[Slot]) -> ChosenJob:
    """Choose the job with the most GPU work, or failing that the one whose training steps were timed for longest.

    Where no process is listed or none can be read, as in a log or a container, choose GPUs that behave like one job.
    """
    jobs, indices = _candidate_jobs(session), [track.index for track in session.tracks]
    if jobs and (work := _work_by_job(slots, indices, jobs)):
        job_id = max(work, key=lambda job_id: work[job_id].total())
        return _chosen_among(len(work), jobs[job_id], list(work[job_id]))
    if timed_jobs := [job for job in jobs.values() if job.steps or job.progress]:
        job = max(timed_jobs, key=_timed_s)
        return _chosen_among(len(timed_jobs), job, job.gpus)
    if session.attached or session.users:  # the job that the user asked for did nothing
        return ChosenJob([])
    return _busiest_group_of_gpus(slots, indices)
