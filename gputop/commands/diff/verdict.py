"""Decide whether B is better than A. Checks are tried from the strongest evidence down, and the first verdict wins.

The checks here are about faults and whole jobs. The others are in speed_verdict.py and load_verdict.py.
"""

from collections.abc import Callable, Sequence

from gputop.advisor.advice import Advice, at_least
from gputop.commands.diff import load_verdict, speed_verdict
from gputop.commands.diff.changes import SAME_MARGIN, Change, are_identical
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import COST_RATE, JOB_COST, JOB_ENERGY, JOB_TIME
from gputop.commands.diff.settings import run_length_differs
from gputop.commands.diff.wording import (
    Verdict,
    better_or_worse,
    describe_changes,
    join_with_and,
    outcome_by_costs,
    percent_change,
)
from gputop.rule_list import RULES

NO_THROUGHPUT = "No throughput was recorded, and higher utilization alone is not speed."
ADVISE_ON_B = "Run `gputop advise` on B."
LOAD_LEVERAGE = 2  # a load that rose by 10% accounts for a job that takes up to 20% less time

Check = Callable[[Comparison], Verdict | None]


def _check_identical(comparison: Comparison) -> Verdict | None:
    """Call the runs the same if they have the very same readings, and their set-up, advice and price agree too."""
    advice_differs = comparison.resolved_advice or comparison.new_advice
    setup_differs = comparison.signs_of_different_work or comparison[COST_RATE].direction
    if advice_differs or setup_differs or not are_identical(comparison.a, comparison.b):
        return None
    return Verdict("same", "identical", "Both have the very same readings.")


def _fault_rules(advice_list: Sequence[Advice]) -> list[str]:
    """Return the ids of the rules behind this advice that warn of a fault, as against poor tuning."""
    return [
        advice.rule for advice in advice_list if RULES[advice.rule].is_fault and at_least(advice.severity, "warning")
    ]


def _check_faults(comparison: Comparison) -> Verdict | None:
    """Judge by the faults that only one run has, or return None if there are none.

    A fault that is gone in B counts only if B ran for long enough to have a stable phase or a measured speed.
    """
    resolved, new = _fault_rules(comparison.resolved_advice), _fault_rules(comparison.new_advice)
    if resolved and new:
        grounds = f"B is rid of one fault ({join_with_and(resolved)}) and has another ({join_with_and(new)})."
        return Verdict("inconclusive", "fault", grounds, next_step=ADVISE_ON_B)
    if new:
        return Verdict("worse", "fault", f"B has a fault that A did not: {join_with_and(new)}.", next_step=ADVISE_ON_B)
    if resolved and (comparison.b.stable_means or comparison.has_speed):
        grounds = f"A had a fault that B does not show: {join_with_and(resolved)}."
        return Verdict("better", "fault", grounds, assumes="B ran for long enough to show it.")
    return None


def _check_fatal_faults(comparison: Comparison) -> Verdict | None:
    """Judge by faults if only one run has a fault that no speed makes up for, or if only B ran out of memory."""
    a_ran_out, b_ran_out = (run.speed and run.speed.out_of_memory_errors for run in (comparison.a, comparison.b))
    if b_ran_out and not a_ran_out:
        grounds = "B ran out of memory, and A did not."
        return Verdict("worse", "fault", grounds, "B does not provoke that on purpose.", ADVISE_ON_B)
    changed_faults = _fault_rules(comparison.resolved_advice + comparison.new_advice)
    return _check_faults(comparison) if any(RULES[rule_id].is_fatal for rule_id in changed_faults) else None


def _describe_time(time: Change) -> str:
    more_or_less = "more" if time.direction > 0 else "less"
    return f"B took {percent_change(time)} {more_or_less} time from start to end"


def _verdict_by_time(comparison: Comparison) -> Verdict:
    """Call the job that finished sooner the better one, and mention any change in its energy or cost."""
    time = comparison[JOB_TIME]
    grounds = _describe_time(time)
    if costs := comparison.changed(JOB_ENERGY, JOB_COST):
        grounds += f"; its {describe_changes(costs)}"
    assumes = "Both did the same work, and finished it."
    return Verdict(better_or_worse(-time.direction), "whole-job", f"{grounds}.", assumes)


def _check_same_work_time_changed(comparison: Comparison) -> Verdict | None:
    """With --same-work, judge by the whole jobs' durations if they clearly differ."""
    return _verdict_by_time(comparison) if comparison.same_work and comparison[JOB_TIME].direction else None


def _check_same_work_time_similar(comparison: Comparison) -> Verdict | None:
    """With --same-work, judge two jobs whose durations do not clearly differ.

    If the durations are known to be the same, energy and cost decide. If that is unclear, the verdict is inconclusive.
    """
    time = comparison[JOB_TIME]
    if not comparison.same_work or time.relative_change is None or time.direction:
        return None
    if time.status == "unknown":
        grounds = f"{_describe_time(time)}, which two runs of one job can differ by."
        return Verdict("inconclusive", "whole-job", grounds, next_step="Run each again, and see whether it repeats.")
    grounds = f"Both took the same time, within {SAME_MARGIN:.0%}"
    if costs := comparison.changed(JOB_ENERGY, JOB_COST):
        return Verdict(outcome_by_costs(costs), "whole-job", f"{grounds}, and B's {describe_changes(costs)}.")
    return Verdict("same", "whole-job", f"{grounds}.")


def _check_explained_time_change(comparison: Comparison) -> Verdict | None:
    """Judge by the whole jobs' durations, if a change of set-up or of GPU load explains why they differ.

    Without such a cause, the shorter job may simply have done less. Load explains it if it moved opposite to the time,
    by at least 1 / LOAD_LEVERAGE as much. Return None to leave the verdict to a later check.
    """
    time = comparison[JOB_TIME]
    if not time.direction or any(time.estimated) or run_length_differs(comparison.setup):
        return None
    load_explains_it = any(
        change.direction == -time.direction
        and LOAD_LEVERAGE * abs(change.relative_change or 1) >= abs(time.relative_change or 0)
        for change in comparison.load_changes
    )
    if comparison.signs_of_different_work or load_explains_it:
        return _verdict_by_time(comparison)
    if comparison.load_changes:
        return None
    grounds = f"{_describe_time(time)}, with no change found in its load. It may have done a different amount of work."
    return Verdict("inconclusive", "whole-job", grounds, next_step="If the work was the same, give --same-work.")


def _check_no_speed_or_load(comparison: Comparison) -> Verdict | None:
    """Decline to judge if steps were reported but give no comparable speed, and a run has no steady GPU load either."""
    missing = speed_verdict.missing_speed(comparison)
    if not missing or (comparison.a.stable_means and comparison.b.stable_means):
        return None
    return Verdict("inconclusive", "no-common-figure", missing.reason, next_step=missing.next_step)


def _check_shared_gpu(comparison: Comparison) -> Verdict | None:
    """Decline to judge if another job used a GPU of either run."""
    names = [name for name, run in comparison.runs.items() if run.shared]
    if not names:
        return None
    grounds = f"The GPU was shared in {join_with_and(names)}, so its figures are not the job's own."
    return Verdict("inconclusive", "shared-gpu", grounds, next_step="Record the job on a GPU of its own.")


_CHECKS_WITH_SPEED: tuple[Check, ...] = (
    _check_identical,
    _check_fatal_faults,
    _check_same_work_time_changed,
    _check_shared_gpu,
    speed_verdict.check_different_model,
    speed_verdict.check_pauses,
    speed_verdict.check_speed_changed,
    _check_faults,
    speed_verdict.check_speed_unchanged,
)
_CHECKS_WITHOUT_SPEED: tuple[Check, ...] = (
    _check_identical,
    _check_faults,
    _check_same_work_time_changed,
    _check_same_work_time_similar,
    _check_no_speed_or_load,
    load_verdict.check_no_stable_phase,
    _check_explained_time_change,
    _check_shared_gpu,
    load_verdict.check_waiting,
    load_verdict.check_different_work,
    load_verdict.check_utilization_changed,
    load_verdict.check_power_changed,
    load_verdict.check_load_unchanged,
)


def verdict_of(comparison: Comparison) -> Verdict:
    """Return the verdict of the first check that has one, or else an inconclusive one that says what is missing."""
    for check in _CHECKS_WITH_SPEED if comparison.has_speed else _CHECKS_WITHOUT_SPEED:
        if verdict := check(comparison):
            return verdict
    return speed_verdict.too_noisy(comparison) if comparison.has_speed else load_verdict.undecided(comparison)


def caveat_of(comparison: Comparison) -> str | None:
    """Return a warning that the runs were compared by GPU load and not by measured speed, or None if they were not."""
    if comparison.has_speed or _check_no_speed_or_load(comparison):
        return None
    missing = speed_verdict.missing_speed(comparison)
    return f"{missing.reason} Higher utilization alone is not speed." if missing else NO_THROUGHPUT
