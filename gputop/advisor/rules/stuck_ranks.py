"""The part of the hang rule that compares the ranks' stacks, to find the one that the others wait for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.job import AWAKE_CPU_PCT, Job
from gputop.samples.stacks import Place
from gputop.units import duration, index_ranges

if TYPE_CHECKING:
    from gputop.advisor.session.profile import ThreadProfile

RULE = "hang"
NOTICED_S = 5  # a shorter standstill is not mentioned
DEADLOCK_S = 20  # if every rank sleeps, and none saves or evaluates, nothing is left that could end the wait
FIRST_RANK_DEADLOCK_S = 120  # rank 0 also sleeps while it downloads or reports for the others
OVER_LONGEST_STANDSTILL = 1.5  # a hang must also last this many times the longest wait from which the job recovered
STALE_S = 60  # an older stack may no longer be where its rank is
# NCCL's calls return at once, so a rank may wait in the next line that needs a result, or in the backward pass.
WAITING = ("collective", "sync", "model", "tensor")


class RankStack(NamedTuple):
    """Where one rank has lately been."""

    rank: int
    pid: int
    place: Place
    thread: "ThreadProfile"


def rank_stacks(observation: Observation) -> list[RankStack]:
    """Return where each of the job's running ranks was last seen, in order of rank."""
    job = observation.job
    if job is None or job.profile is None:
        return []
    stacks = []
    for number, process in enumerate(process for process in job.processes if process.pid in job.profile.ranks):
        thread = job.profile.ranks[process.pid]
        if observation.time_s - thread.periods[-1].end_s <= STALE_S:
            place = thread.periods[-1].times.lines()[0].place
            stacks.append(RankStack(number if process.rank is None else process.rank, process.pid, place, thread))
    return sorted(stacks, key=lambda stack: stack.rank)


def describe_stacks(stacks: Iterable[RankStack]) -> list[str]:
    """Return a line for each group of ranks that are in the same place, the smallest group first."""
    return [f"{_ranks(group, 'is', 'are')} in {group[0].place.label}" for group in _groups(stacks)]


def stuck_ranks(observation: Observation, limit_s: float, progressed_at_s: float, has_hung: bool) -> Advice | None:
    """Report ranks that stand still while they wait for an odd one. Until that is sure, say when it will be.

    `limit_s` is how long any stop must last to be a hang, and `progressed_at_s` is the job's last other sign of life.
    `has_hung` says that the GPUs have already shown a hang.
    """
    job, stacks = observation.job, rank_stacks(observation)
    odd = _odd_ranks(stacks)
    waiting = [stack for stack in stacks if stack not in odd]
    standstills = [stack.thread.standstill for stack in waiting if stack.thread.standstill]
    if job is None or not odd or len(standstills) < len(waiting):
        return None
    since_s = max(progressed_at_s, *(standstill.since_s for standstill in standstills))
    seen_until_s = min(stack.thread.periods[-1].end_s for stack in stacks)
    decides_at_s = _decides_at_s(job, odd, waiting, since_s, limit_s)
    if has_hung or (decides_at_s is not None and seen_until_s >= decides_at_s):
        return _stuck_advice(odd, waiting, observation.time_s - since_s)
    if seen_until_s - since_s < NOTICED_S:
        return None
    title = f"The other ranks wait while {_ranks(odd, 'is', 'are')} in {odd[0].place.label}"
    remark = Advice(RULE, "info", title, _waits(waiting), grade="job")
    if decides_at_s is None:
        return remark
    return remark._replace(waiting=True, decides_at_s=max(decides_at_s, observation.time_s))


def _decides_at_s(
    job: Job, odd: Sequence[RankStack], waiting: Sequence[RankStack], since_s: float, limit_s: float
) -> float | None:
    """Return when a wait that began at `since_s` counts as a hang, or None while an odd rank moves through its code.

    That is long before `limit_s` is over if the odd ranks do nothing, and the waiting ones do not even wake.
    """
    odd_standstills = [stack.thread.standstill for stack in odd if stack.thread.standstill]
    if len(odd_standstills) < len(odd):
        return None
    since_s = max(since_s, *(standstill.since_s for standstill in odd_standstills))
    decides_at_s = since_s + limit_s
    if not any(_may_be_at_work(job, stack) for stack in odd):
        asleep_since_s = (stack.thread.standstill.asleep_since_s for stack in waiting if stack.thread.standstill)
        may_serve_others = odd[0].rank == 0 and not _is_collective(odd)
        deadlock_s = FIRST_RANK_DEADLOCK_S if may_serve_others else DEADLOCK_S
        decides_at_s = min(decides_at_s, max(since_s, *asleep_since_s) + deadlock_s)
    longest_wait_s = max(stack.thread.longest_standstill_s for stack in waiting)
    return max(decides_at_s, since_s + OVER_LONGEST_STANDSTILL * longest_wait_s)


def _may_be_at_work(job: Job, stack: RankStack) -> bool:
    """Return whether a rank that stands still saves, evaluates, compiles, uses the CPU or waits for storage."""
    usage, activity = job.usage[stack.pid], stack.place.activity
    if activity == "collective":  # in one of NCCL's, a rank keeps a core spinning while it only waits
        return False
    uses_cpu = (usage.cpu_pct or 0) + (usage.workers_cpu_pct or 0) >= AWAKE_CPU_PCT
    return uses_cpu or bool(usage.blocked) or activity in ("saving", "evaluating", "framework")


def _stuck_advice(odd: Sequence[RankStack], waiting: Sequence[RankStack], still_s: float) -> Advice:
    """Return the advice on a job that has hung, which names the odd ranks and their line."""
    place = odd[0].place
    return Advice(
        RULE,
        "critical",
        f"Restart from the last checkpoint: {_ranks(odd, 'is', 'are')} stuck in {place.address}",
        (*_waits(waiting), *describe_stacks(odd), f"the stacks have stood still for at least {duration(still_s)}"),
        "End the job. Find why that line does not return, or why the ranks take different paths, before you restart.",
        f"py-spy dump --pid {odd[0].pid}",
        confidence="high",
        grade="job",
        suggest={"rank": odd[0].rank, "file": place.file, "line": place.line},
    )


def _waits(waiting: Sequence[RankStack]) -> tuple[str, ...]:
    """Return a line such as "rank 0 waits for it in all_reduce, at train.py:40" for each group of waiting ranks."""
    lines = []
    for group in _groups(waiting):
        place = group[0].place
        where = f"{place.call}, at {place.address}" if place.call else place.label
        lines.append(f"{_ranks(group, 'waits', 'wait')} for it in {where}")
    return tuple(lines)


def _groups(stacks: Iterable[RankStack]) -> list[list[RankStack]]:
    """Group the ranks that are in the same place. The smallest group comes first, and of equals the higher ranks."""
    groups = defaultdict(list)
    for stack in stacks:
        groups[stack.place].append(stack)
    return sorted(groups.values(), key=lambda group: (len(group), -group[0].rank))


def _odd_ranks(stacks: Sequence[RankStack]) -> list[RankStack]:
    """Return the ranks that the others wait for, or none if all are in one place or none waits.

    They are those that do not wait themselves or, if all do, the smallest group. One outside a collective comes first.
    """
    groups = _groups(stacks)
    if len(groups) < 2 or not any(stack.place.activity in WAITING for stack in stacks):
        return []
    return min(groups, key=lambda group: (group[0].place.activity in WAITING, len(group), _is_collective(group)))


def _is_collective(group: Sequence[RankStack]) -> bool:
    return group[0].place.activity == "collective"


def _ranks(stacks: Sequence[RankStack], verb: str, plural_verb: str) -> str:
    """Return words such as "rank 1 is" or "ranks 0,2-7 are"."""
    numbers = index_ranges([stack.rank for stack in stacks])
    return f"rank {numbers} {verb}" if len(stacks) == 1 else f"ranks {numbers} {plural_verb}"
