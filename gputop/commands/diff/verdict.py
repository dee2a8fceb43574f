"""Whether B is better than A. The grounds are tried from the strongest down, and the first that applies decides."""

from collections.abc import Callable

from gputop import units
from gputop.commands.diff import speed_verdict
from gputop.commands.diff.changes import MARGIN, Change, are_identical
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import CLOCK, COST_RATE, COUNTERS, JOB_COST, JOB_ENERGY, JOB_TIME, POWER, UTIL
from gputop.commands.diff.settings import HARDWARE, amount_of_work_differs
from gputop.commands.diff.stretch import MIN_S, MIN_SLOTS
from gputop.commands.diff.wording import Verdict, listed, rules_in, size_of, went, word_for

NO_THROUGHPUT = "No throughput was recorded, and higher utilization alone is not speed."
TIME_IT = "Record both with `gputop run`, or record both jobs whole and say --same-work."
FAULTS = ("gpu-fault", "thermal-throttle", "power-throttle", "link-degraded", "hang", "memory-leak", "memory-pressure")
FATAL = ("gpu-fault", "hang", "memory-leak")  # no speed makes up for these
# Advice near its threshold comes and goes by chance, so these count only where the load moved with them.
WAITS = ("straggler", "input-starved", "pause-overhead", "batch-size")
SPINNING = frozenset({"straggler", "pause-overhead"})  # these can come and go in power alone; the others cannot
EXPLAINS = 2  # a load that rose by 10% accounts for a job that takes up to 20% less time
MAX_SAVING = 0.25  # at the same utilization, a larger change in power says that the GPU does other work, or waits


def _identical(seen: Comparison) -> Verdict | None:
    same = are_identical(seen.a, seen.b) and not (seen.unlike or seen.gone or seen.new or seen[COST_RATE].direction)
    return Verdict("same", "identical", "Both have the very same readings.") if same else None


def _fault(seen: Comparison) -> Verdict | None:
    gone, new = rules_in(seen.gone, FAULTS, True), rules_in(seen.new, FAULTS, True)
    if gone and new:
        grounds = f"B is rid of one fault ({listed(gone)}) and has another ({listed(new)})."
        return Verdict("inconclusive", "fault", grounds, next_step="Run `gputop advise` on B.")
    if new:
        return Verdict(
            "worse", "fault", f"B has a fault that A did not: {listed(new)}.", None, "Run `gputop advise` on B."
        )
    if gone and (seen.b.levels or seen.pace.relative):
        assumes = "B ran for long enough to show it."
        return Verdict("better", "fault", f"A had a fault that B does not show: {listed(gone)}.", assumes)
    return None


def _fatal(seen: Comparison) -> Verdict | None:
    ours, theirs = (bool(run.speed and run.speed.out_of_memory_errors) for run in (seen.a, seen.b))
    if theirs and not ours:
        grounds = "B ran out of memory, and A did not."
        return Verdict("worse", "fault", grounds, "B does not provoke that on purpose.", "Run `gputop advise` on B.")
    return _fault(seen) if rules_in(seen.gone + seen.new, FATAL, True) else None


def _sooner(seen: Comparison) -> Verdict | None:
    return _by_time(seen) if seen.same_work and seen[JOB_TIME].direction else None


def _untimed(seen: Comparison) -> Verdict | None:
    """A probe gave no speed to compare, and there is no load to fall back on."""
    lack = speed_verdict.lack_of_speed(seen)
    if not lack or (seen.a.levels and seen.b.levels):
        return None
    return Verdict("inconclusive", "no-common-figure", lack[0], next_step=lack[1])


def _too_short(seen: Comparison) -> Verdict | None:
    def lack(name: str, run: ComparedRun) -> str:
        if not run.worked_s:
            return f"{name} shows no GPU at work"
        return f"{name} has no stable phase in its {units.length(run.worked_s, run.origin.interval_unknown)} of work"

    lacks = [lack(name, run) for name, run in (("A", seen.a), ("B", seen.b)) if not run.levels]
    step = (
        f"Record utilization and power for 5 minutes or more after the warm-up; {MIN_S} s and {MIN_SLOTS} readings "
        "are the least."
    )
    return Verdict("inconclusive", "no-stable-phase", f"{listed(lacks)}.", next_step=step) if lacks else None


def _took(time: Change) -> str:
    return f"B took {size_of(time)} {'more' if time.direction > 0 else 'less'} time from start to end"


def _same_work(seen: Comparison) -> Verdict | None:
    time = seen[JOB_TIME]
    if not seen.same_work or time.share is None:
        return None
    if time.direction:
        return _by_time(seen)
    if time.call == "unknown":
        grounds = f"{_took(time)}, which two runs of one job can differ by."
        return Verdict("inconclusive", "whole-job", grounds, next_step="Run each again, and see whether it repeats.")
    grounds = f"Both took the same time, within {MARGIN:.0%}"
    if spent := _spent(seen):
        grounds += f", and B's {listed([*map(went, spent)])}."
        agree = len({change.direction for change in spent}) == 1
        return Verdict(word_for(-spent[0].direction) if agree else "inconclusive", "whole-job", grounds)
    return Verdict("same", "whole-job", f"{grounds}.")


def _spent(seen: Comparison) -> list[Change]:
    return [seen[metric] for metric in (JOB_ENERGY, JOB_COST) if seen[metric].direction]


def _by_time(seen: Comparison) -> Verdict:
    time, spent = seen[JOB_TIME], _spent(seen)
    grounds = _took(time) + (f"; its {listed([*map(went, spent)])}." if spent else ".")
    return Verdict(word_for(-time.direction), "whole-job", grounds, "Both did the same work, and finished it.")


def _whole_job(seen: Comparison) -> Verdict | None:
    time = seen[JOB_TIME]
    if not time.direction or any(time.estimated) or amount_of_work_differs(seen.setup):
        return None
    explained = any(
        change.direction == -time.direction and EXPLAINS * abs(change.share or 1) >= abs(time.share or 0)
        for change in seen.moved
    )
    if not (seen.unlike or explained):
        if seen.moved:
            return None
        grounds = f"{_took(time)}, with no change found in its load. It may have done another amount of work."
        return Verdict("inconclusive", "whole-job", grounds, next_step="If the work was the same, say --same-work.")
    return _by_time(seen)


def _shared(seen: Comparison) -> Verdict | None:
    names = [name for name, run in (("A", seen.a), ("B", seen.b)) if run.shared]
    if not names:
        return None
    grounds = f"The GPU was shared in {listed(names)}, so its figures are not the job's own."
    return Verdict("inconclusive", "shared-gpu", grounds, next_step="Record the job on a GPU of its own.")


def _waiting(seen: Comparison) -> Verdict | None:
    gone, new = rules_in(seen.gone, WAITS), rules_in(seen.new, WAITS)
    if bool(gone) == bool(new) or seen.differing(*HARDWARE):
        return None
    gain = 1 if gone else -1
    load = [seen[metric] for metric in (UTIL, POWER) if seen[metric].direction == gain]
    if not load or seen[POWER].direction == -gain:  # a rank that waits reads 100%, so power has the last word
        return None
    if seen[UTIL].direction != gain and SPINNING.isdisjoint(gone or new):
        return None
    advice = f"{listed(gone)} went away" if gone else f"{listed(new)} appeared"
    grounds = f"B waits {'less' if gone else 'more'}: {listed([advice, *map(went, load)])}."
    return Verdict(
        word_for(gain), "waiting", grounds, "Both are the same job, so that time not spent waiting is progress."
    )


def _unlike(seen: Comparison) -> Verdict | None:
    if not seen.unlike:
        return None
    load = [went(seen[metric]) for metric in (UTIL, POWER) if seen[metric].direction]
    grounds = f"The runs differ in {listed(seen.unlike)}, so their load does not tell which is faster"
    return Verdict("inconclusive", "unlike-work", grounds + (f": {listed(load)}." if load else "."), next_step=TIME_IT)


def _busier(seen: Comparison) -> Verdict | None:
    """A busier GPU may get through more steps, or take longer over each. Its load does not show which."""
    gain = seen[UTIL].direction
    if not gain or any(seen[metric].direction == -gain for metric in (POWER, CLOCK, *COUNTERS)):
        return None
    load = [went(seen[metric]) for metric in (UTIL, POWER) if seen[metric].direction]
    grounds = (
        f"B leaves the GPU idle for {'less' if gain > 0 else 'more'} of the time: {listed(load)}. That does not show "
        "which is faster, since slower kernels raise utilization too, and faster ones lower it."
    )
    return Verdict("inconclusive", "utilization", grounds, next_step=TIME_IT)


def _power(seen: Comparison) -> Verdict | None:
    power, util = seen[POWER], seen[UTIL]
    low_w, high_w = sorted((power.a or 0, power.b or 0))
    if not power.direction or util.direction or util.share is None or low_w < (1 - MAX_SAVING) * high_w:
        return None
    with_the_load = util.call == "unknown" and power.direction * util.share > abs(power.share or 0) / 2
    if with_the_load or any(seen[metric].direction == power.direction for metric in (CLOCK, *COUNTERS)):
        return None
    load = "at the same utilization" if util.call == "unchanged" else "with no change found in utilization"
    grounds = (
        f"B draws {size_of(power)} {'more' if power.direction > 0 else 'less'} power {load}. The run that draws less "
        "may be more efficient, or may get less done."
    )
    return Verdict("inconclusive", "power", grounds, next_step=TIME_IT)


def _equivalent(seen: Comparison) -> Verdict | None:
    main = [seen[metric] for metric in (UTIL, POWER) if seen[metric].difference]
    if seen.moved or not main or any(change.call != "unchanged" for change in main):
        return None
    names = listed([change.metric.label.lower() for change in main])
    if (cost := seen[COST_RATE]).direction:
        grounds = f"The load is the same, and the {went(cost)}."
        return Verdict(word_for(-cost.direction), "price", grounds, "Both run at the same speed.")
    return Verdict(
        "same",
        "equivalent",
        f"Any difference in {names} is under {MARGIN:.0%} or mere rounding, and no other figure moved.",
    )


def _undecided(seen: Comparison) -> Verdict:
    if seen.moved:
        moved = listed([*map(went, seen.moved)])
        grounds = f"The load changed in a way that a faster job and a slower one could both show: {moved}."
        return Verdict("inconclusive", "mixed", grounds, next_step=TIME_IT)
    unsure = [seen[metric] for metric in (UTIL, POWER) if seen[metric].difference and seen[metric].call == "unknown"]
    if not unsure:
        step = "Record both with `gputop --export FILE`."
        return Verdict("inconclusive", "no-common-figure", "Neither utilization nor power is in both.", None, step)
    names = listed([change.metric.label.lower() for change in unsure])
    grounds = f"No change was found, but the load varies too much to rule out {MARGIN:.0%} in {names}."
    longer = units.duration(max(4 * min(seen.a.stable_s, seen.b.stable_s), 300))  # which halves the interval
    return Verdict("inconclusive", "noise", grounds, next_step=f"Record {longer} or more of steady work in each.")


_GROUNDS: tuple[Callable[[Comparison], Verdict | None], ...] = (
    _identical,
    _fault,
    _same_work,
    _untimed,
    _too_short,
    _whole_job,
    _shared,
    _waiting,
    _unlike,
    _busier,
    _power,
    _equivalent,
)
_TIMED_GROUNDS: tuple[Callable[[Comparison], Verdict | None], ...] = (
    _identical,
    _fatal,
    _sooner,
    _shared,
    speed_verdict.other_work,
    speed_verdict.pauses,
    speed_verdict.faster,
    _fault,
    speed_verdict.as_fast,
)


def caveat_of(seen: Comparison) -> str | None:
    if seen.pace.relative or _untimed(seen):
        return None
    lack = speed_verdict.lack_of_speed(seen)
    return f"{lack[0]} Higher utilization alone is not speed." if lack else NO_THROUGHPUT


def verdict_of(seen: Comparison) -> Verdict:
    if seen.pace.relative:
        return next(filter(None, (ground(seen) for ground in _TIMED_GROUNDS)), None) or speed_verdict.unsure(seen)
    return next(filter(None, (ground(seen) for ground in _GROUNDS)), None) or _undecided(seen)
