"""The checks for a verdict that have only the GPUs' load to go by. verdict.py puts them in order.

Each check returns a verdict, or None to leave it to the next.
"""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.advice import Advice
from gputop.commands.diff.changes import SAME_MARGIN, Change
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import CLOCK, COST_RATE, COUNTERS, POWER, UTIL
from gputop.commands.diff.settings import HARDWARE_SETTINGS
from gputop.commands.diff.speed_verdict import LONGER_FACTOR
from gputop.commands.diff.stable_phase import MIN_SLOTS, MIN_STABLE_S
from gputop.commands.diff.wording import (
    Verdict,
    better_or_worse,
    describe_change,
    describe_changes,
    join_with_and,
    percent_change,
)
from gputop.rule_list import RULES

HOW_TO_TIME = "Record both with `gputop run`, or record both jobs whole and give --same-work."
MAX_POWER_SAVING = 0.25  # at the same utilization, a larger change says that the GPU does other work, or waits
MIN_SUGGESTED_S = 300


def _why_no_stable_phase(name: str, run: ComparedRun) -> str:
    if not run.worked_s:
        return f"{name} shows no GPU at work"
    return f"{name} has no stable phase in its {units.length(run.worked_s, run.origin.interval_unknown)} of work"


def check_no_stable_phase(comparison: Comparison) -> Verdict | None:
    """Decline to judge if either run has no stable phase."""
    problems = [_why_no_stable_phase(name, run) for name, run in comparison.runs.items() if not run.stable_means]
    if not problems:
        return None
    next_step = (
        "Record utilization and power for 5 minutes or more after the warm-up. "
        f"The minimum is {MIN_STABLE_S} s and {MIN_SLOTS} readings."
    )
    return Verdict("inconclusive", "no-stable-phase", f"{join_with_and(problems)}.", next_step=next_step)


def _rules_about_waiting(advice_list: Sequence[Advice]) -> list[str]:
    """Return the ids of the rules behind this advice that say the GPU is kept waiting, as by a slow dataloader."""
    return [advice.rule for advice in advice_list if RULES[advice.rule].leaves_gpu_waiting]


def check_waiting(comparison: Comparison) -> Verdict | None:
    """Judge by advice about a waiting GPU that has gone away or appeared, if the load moved with it.

    Advice near its threshold comes and goes by chance, so it does not count alone.
    """
    resolved, new = _rules_about_waiting(comparison.resolved_advice), _rules_about_waiting(comparison.new_advice)
    only_went_or_only_came = bool(resolved) != bool(new)
    if not only_went_or_only_came or comparison.differing(*HARDWARE_SETTINGS):
        return None
    expected_direction = 1 if resolved else -1
    if not _load_confirms(comparison, expected_direction, resolved or new):
        return None
    load = describe_changes(
        change for change in comparison.changed(UTIL, POWER) if change.direction == expected_direction
    )
    if resolved:
        grounds = f"B waits less: {join_with_and(resolved)} went away, and {load}."
    else:
        grounds = f"B waits more: {join_with_and(new)} appeared, and {load}."
    assumes = "Both are the same job, so that time not spent waiting is progress."
    return Verdict(better_or_worse(expected_direction), "waiting", grounds, assumes)


def _load_confirms(comparison: Comparison, expected_direction: int, rule_ids: Sequence[str]) -> bool:
    """Return whether the GPU load rose (1) as these rules' waiting ended, or fell (-1) as it began, as expected.

    A rank that waits for other ranks reads 100% utilization. So power that moved the other way overrules utilization,
    and for rules about that kind of waiting, a move in power alone is enough.
    """
    if comparison[POWER].direction == -expected_direction:
        return False
    shows_in_power_alone = any(RULES[rule_id].waits_at_full_utilization for rule_id in rule_ids)
    return comparison[UTIL].direction == expected_direction or (
        shows_in_power_alone and comparison[POWER].direction == expected_direction
    )


def check_different_work(comparison: Comparison) -> Verdict | None:
    """Decline to judge by load if the hardware, the batch size, the precision or the memory in use differs."""
    if not comparison.signs_of_different_work:
        return None
    differences = join_with_and(comparison.signs_of_different_work)
    grounds = f"The runs differ in {differences}, so their load does not tell which is faster"
    if load := comparison.changed(UTIL, POWER):
        grounds += f": {describe_changes(load)}"
    return Verdict("inconclusive", "unlike-work", f"{grounds}.", next_step=HOW_TO_TIME)


def check_utilization_changed(comparison: Comparison) -> Verdict | None:
    """Report a change in utilization that no other reading contradicts. It does not show which run is faster."""
    direction = comparison[UTIL].direction
    if not direction or any(comparison[metric].direction == -direction for metric in (POWER, CLOCK, *COUNTERS)):
        return None
    load = describe_changes(comparison.changed(UTIL, POWER))
    grounds = (
        f"B leaves the GPU idle for {'less' if direction > 0 else 'more'} of the time: {load}. That does not show "
        "which is faster, since slower kernels raise utilization too, and faster ones lower it."
    )
    return Verdict("inconclusive", "utilization", grounds, next_step=HOW_TO_TIME)


def _only_power_changed(comparison: Comparison) -> bool:
    """Return whether power changed, and neither utilization, the clock nor a counter went along with it."""
    power, util = comparison[POWER], comparison[UTIL]
    if not power.direction or util.direction or util.relative_change is None:
        return False
    # An unsure change in utilization may still account for the power, if it is over half as large.
    util_may_explain_it = (
        util.status == "unknown" and power.direction * util.relative_change > abs(power.relative_change or 0) / 2
    )
    others_explain_it = any(comparison[metric].direction == power.direction for metric in (CLOCK, *COUNTERS))
    return not (util_may_explain_it or others_explain_it)


def check_power_changed(comparison: Comparison) -> Verdict | None:
    """Report a moderate change in power alone. It does not show which run is faster."""
    power = comparison[POWER]
    low_w, high_w = sorted((power.a or 0, power.b or 0))
    is_moderate = low_w >= (1 - MAX_POWER_SAVING) * high_w
    if not (_only_power_changed(comparison) and is_moderate):
        return None
    util = (
        "at the same utilization" if comparison[UTIL].status == "unchanged" else "with no change found in utilization"
    )
    grounds = (
        f"B draws {percent_change(power)} {'more' if power.direction > 0 else 'less'} power {util}. "
        "The run that draws less may be more efficient, or may get less done."
    )
    return Verdict("inconclusive", "power", grounds, next_step=HOW_TO_TIME)


def _tested_util_and_power(comparison: Comparison) -> list[Change]:
    """Return the changes in utilization and in power, as far as both runs have them."""
    return [comparison[metric] for metric in (UTIL, POWER) if comparison[metric].difference_interval]


def _metric_names(changes: Sequence[Change]) -> str:
    return join_with_and([change.metric.label.lower() for change in changes])


def check_load_unchanged(comparison: Comparison) -> Verdict | None:
    """If the load is known to be unchanged, judge by the hourly price, or else call the runs the same."""
    tested = _tested_util_and_power(comparison)
    if comparison.load_changes or not tested or any(change.status != "unchanged" for change in tested):
        return None
    cost = comparison[COST_RATE]
    if cost.direction:
        grounds = f"The load is the same, and the {describe_change(cost)}."
        return Verdict(better_or_worse(-cost.direction), "price", grounds, "Both run at the same speed.")
    names = _metric_names(tested)
    grounds = f"Any difference in {names} is under {SAME_MARGIN:.0%} or mere rounding, and no other figure moved."
    return Verdict("same", "equivalent", grounds)


def undecided(comparison: Comparison) -> Verdict:
    """Return the verdict when no check applies: the changes are ambiguous, or the load is missing or too noisy."""
    if comparison.load_changes:
        changes = describe_changes(comparison.load_changes)
        grounds = f"The load changed in a way that a faster job and a slower one could both show: {changes}."
        return Verdict("inconclusive", "mixed", grounds, next_step=HOW_TO_TIME)
    unsure = [change for change in _tested_util_and_power(comparison) if change.status == "unknown"]
    if not unsure:
        grounds, next_step = "Neither utilization nor power is in both.", "Record both with `gputop --export FILE`."
        return Verdict("inconclusive", "no-common-figure", grounds, next_step=next_step)
    names = _metric_names(unsure)
    grounds = f"No change was found, but the load varies too much to rule out {SAME_MARGIN:.0%} in {names}."
    longer = units.duration(max(LONGER_FACTOR * min(comparison.a.stable_s, comparison.b.stable_s), MIN_SUGGESTED_S))
    return Verdict("inconclusive", "noise", grounds, next_step=f"Record {longer} or more of steady work in each.")
