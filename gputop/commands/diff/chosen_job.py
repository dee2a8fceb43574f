"""Which job of a recording is compared: the one that did the most work, on its own GPUs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.activity import IDLE_PCT
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import FREED_SHARE
from gputop.commands.diff.metrics import MEMORY, METRICS, POWER, UTIL, Metric
from gputop.commands.diff.trace import Slot, mean

Series = list[float | None]
RESTING_SHARE = 0.1  # of the busy level of utilization
RESTING_POWER_SHARE = 0.45  # likewise of power, where a log has nothing else
BUSY_QUANTILE = 0.95
# A log does not say which GPUs run one job. Ranks are taken to be alike in memory, and to start and end together.
RANK_MEMORY_FACTOR, RANK_OVERLAP = 2, 0.7
BYSTANDER_SHARE = 0.2  # of the busiest GPU's work


class ChosenJob(NamedTuple):
    gpus: list[int]
    job: Job | None = None
    notes: tuple[str, ...] = ()


def series(slots: Sequence[Slot], gpus: Sequence[int], metric: Metric) -> Series:
    """The mean of those GPUs in each slot."""
    at = METRICS.index(metric)
    return [mean([slot.gpus[index].means[at] for index in gpus if index in slot.gpus]) for slot in slots]


def _high(values: Iterable[float | None]) -> float:
    """The busy level, which a spike does not move."""
    known = sorted(filter(None, values))
    return known[int(BUSY_QUANTILE * len(known))] if known else 0


def work(slots: Sequence[Slot], gpus: Sequence[int]) -> Series:
    """The load in each slot, and zero at rest. It is utilization, or where that is not known, power."""
    load = series(slots, gpus, UTIL)
    floor = max(IDLE_PCT, RESTING_SHARE * _high(load))
    if mean(load) is None:
        load = series(slots, gpus, POWER)
        floor = RESTING_POWER_SHARE * _high(load)
    return [value and value * (value > floor) for value in load]


def holding(slots: Sequence[Slot], gpus: Sequence[int], load: Series) -> list[bool | None]:
    """Whether a job has its memory in each slot."""
    used = series(slots, gpus, MEMORY)
    at_work = [value for value, busy in zip(used, load) if busy and value is not None]
    floor = FREED_SHARE * median(at_work) if at_work else 0
    return [None if value is None else value >= floor for value in used]


class _Use(NamedTuple):
    index: int  # type: ignore[assignment]
    work: float
    memory_bytes: float
    busy: range  # from its first slot of work to its last
    held: range

    def runs_with(self, lead: "_Use", slots: int) -> bool:
        low, high = sorted((self.memory_bytes, lead.memory_bytes))
        if high > RANK_MEMORY_FACTOR * low:
            return False
        if self.memory_bytes and len(lead.held) < slots and _overlap(self.held, lead.held):
            return True  # even at rest, like a rank that saves
        return self.work > BYSTANDER_SHARE * lead.work and _overlap(self.busy, lead.busy)


def _extent(flags: Iterable[object]) -> range:
    at = [i for i, flag in enumerate(flags) if flag]
    return range(at[0], at[-1] + 1) if at else range(0)


def _overlap(a: range, b: range) -> bool:
    return min(a.stop, b.stop) - max(a.start, b.start) >= RANK_OVERLAP * max(len(a), len(b))


def _use(slots: Sequence[Slot], index: int) -> _Use:
    load = work(slots, [index])
    used = series(slots, [index], MEMORY)
    memory_bytes = _high(used)
    held = _extent(value and value >= FREED_SHARE * memory_bytes for value in used)
    return _Use(index, sum(filter(None, load)), memory_bytes, _extent(load), held)


def _by_likeness(slots: Sequence[Slot], indices: list[int]) -> ChosenJob:
    left = sorted((_use(slots, index) for index in indices), key=lambda use: -use.work)
    groups = []
    while left and left[0].work:
        groups.append([left[0], *(use for use in left[1:] if use.runs_with(left[0], len(slots)))])
        left = [use for use in left if use not in groups[-1]]
    if not groups:
        return ChosenJob(indices)
    chosen = max(groups, key=lambda group: sum(use.work for use in group))
    others = [use.index for group in groups if group is not chosen for use in group]
    notes = [f"{units.gpus_are(others, 'seems', 'seem')} to run other work, left out; --only picks."] if others else []
    return ChosenJob(sorted(use.index for use in chosen), None, tuple(notes))


def _choice(jobs: int, job: Job) -> tuple[str, ...]:
    return (f"Of {jobs} jobs, the busiest is taken ({job.root.label}); --pid picks.",) * (jobs > 1)


def subject_of(session: Session, slots: Sequence[Slot]) -> ChosenJob:
    """Where no process is listed or none can be read, as in a log or a container, the GPUs that behave alike."""
    jobs = {job.id: job for job in session.all_jobs}
    if session.attached:
        jobs = {job_id: job for job_id, job in jobs.items() if job_id in session.attached}
    elif session.users:
        jobs = {job_id: job for job_id, job in jobs.items() if job.root.user in session.users}
    else:
        jobs = {job_id: job for job_id, job in jobs.items() if job.commands or job.steps}
    indices = [track.index for track in session.tracks]
    done: Counter[tuple[str, int]] = Counter()
    for index in indices if jobs else ():
        for slot, load in zip(slots, work(slots, [index])):
            for job_id in slot.gpus[index].tenants & jobs.keys() if index in slot.gpus else ():
                done[job_id, index] += round(load or 0)
    totals: Counter[str] = Counter()
    for (job_id, _), amount in done.items():
        totals[job_id] += amount
    totals = +totals
    if not totals and (probed := [job for job in jobs.values() if job.steps]):
        job = max(probed, key=lambda job: (job.steps and job.steps.most("timed_s")) or 0)
        return ChosenJob(job.gpus, job, _choice(len(probed), job))
    if not totals:
        picked = session.attached or session.users
        return ChosenJob([]) if picked else _by_likeness(slots, indices)
    job = jobs[totals.most_common(1)[0][0]]
    gpus = [index for index in indices if (job.id, index) in done]
    return ChosenJob(gpus, job, _choice(len(totals), job))
