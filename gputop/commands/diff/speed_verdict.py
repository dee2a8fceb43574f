"""The checks for a verdict where the steps of both runs were timed. verdict.py puts them in order.

Each check returns a verdict, or None to leave it to the next.
"""

from typing import NamedTuple

from gputop import units
from gputop.commands.diff.changes import MIN_CHANGE, MIN_SINGLE_CHANGE, SAME_MARGIN, Change
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import DATA_WAIT, PAUSED, PEAK_ALLOCATED, STEP_RATE, TOKENS, WORK_UNITS
from gputop.commands.diff.settings import MODEL_SETTINGS
from gputop.commands.diff.speed import contention_bias
from gputop.commands.diff.wording import (
    Verdict,
    better_or_worse,
    describe_change,
    describe_changes,
    join_with_and,
    outcome_by_costs,
    percent_change,
)

MIN_PAUSES = 3  # fewer do not show how often they come
BUSY_HOST_SLOWDOWN = 1.5  # computing that takes this many times its CPU time shows a busy host
MIN_RATIO_AS_FACTOR = 1.5  # from here on, a speed-up reads better as a factor than as a percentage
LONGER_FACTOR = 4  # a run this many times as long halves the measured part of an interval
MIN_SUGGESTED_S = 60
CONVERGENCE_SETTINGS = ("batch_size", "accumulation_steps", "precision", "ranks")  # they change what a sample teaches


class MissingSpeed(NamedTuple):
    """Why two runs have no speed to compare although at least one reported its steps, and what to do about it."""

    reason: str
    next_step: str


def _cost_changes(comparison: Comparison) -> list[Change]:
    """Return the known changes in the cost and the energy of a million of whatever the speed is counted in."""
    for unit in WORK_UNITS:
        if unit.rate == comparison.speed.metric:
            return comparison.changed(unit.cost, unit.energy)
    return []


def _describe_speed(speed: Change) -> str:
    """Return words such as "B is 12% slower" or "B is 2.0 times as fast"."""
    ratio = 1 + (speed.relative_change or 0)
    if ratio >= MIN_RATIO_AS_FACTOR:
        return f"B is {ratio:.1f} times as fast"
    return f"B is {percent_change(speed)} {'faster' if ratio > 1 else 'slower'}"


def _gain_with_pauses(comparison: Comparison) -> float:
    """Return how much more work B does than A in an hour that includes their pauses: 0.1 is a tenth more."""
    paused = comparison[PAUSED]
    stepping_share_a, stepping_share_b = 1 - (paused.a or 0) / 100, 1 - (paused.b or 0) / 100
    return (1 + (comparison.speed.relative_change or 0)) * stepping_share_b / stepping_share_a - 1


def check_different_model(comparison: Comparison) -> Verdict | None:
    """Decline to rank runs whose model, workload or sample shape differs, unless the user says --same-work."""
    speed, names = comparison.speed, set(MODEL_SETTINGS)
    if speed.metric == TOKENS.rate:  # counting tokens makes up for another length of sample
        names.remove("sample_shape")
    differing = comparison.differing(*names)
    if comparison.same_work or not differing:
        return None
    speed_text = "No change in speed was found"
    if speed.direction:
        speed_text = f"{_describe_speed(speed)} ({describe_change(speed)})"
    grounds = f"{speed_text}, but the runs differ in {join_with_and(differing)}, so they do not do the same work."
    return Verdict("inconclusive", "other-work", grounds, next_step="If one can stand for the other, give --same-work.")


def check_pauses(comparison: Comparison) -> Verdict | None:
    """Judge by the time in pauses, such as for checkpoints, if that has changed.

    Return None if the steps' own speed changed too, and still decides which run does more in an hour. The verdict is
    inconclusive unless the pauses recur and change the work done in an hour by a clear amount.
    """
    paused, speed, overall_gain = comparison[PAUSED], comparison.speed, _gain_with_pauses(comparison)
    step_speed_decides = speed.direction * overall_gain >= MIN_CHANGE
    if not paused.direction or step_speed_decides:
        return None
    steps = f"In its steps {_describe_speed(speed)}" if speed.direction else "No change was found in the steps"
    amount = f"{abs(overall_gain):.0%} {'more' if overall_gain > 0 else 'less'}"
    grounds = f"{steps}, but {describe_change(paused)}: B does {amount} in an hour."
    run_that_pauses_more = comparison.b if paused.direction > 0 else comparison.a
    pauses_recur = run_that_pauses_more.speed and run_that_pauses_more.speed.pause_count >= MIN_PAUSES
    pauses_clearly_matter = -paused.direction * overall_gain >= MIN_SINGLE_CHANGE  # more pauses, less work, or reverse
    if pauses_recur and pauses_clearly_matter:
        return Verdict(better_or_worse(-paused.direction), "pauses", grounds, "The pauses go on as they did here.")
    return Verdict("inconclusive", "pauses", grounds, next_step="Record four or more of the pauses in each.")


def check_speed_changed(comparison: Comparison) -> Verdict | None:
    """Call the faster run the better one, and say if it costs more or may converge differently."""
    speed, costs = comparison.speed, _cost_changes(comparison)
    if not speed.direction:
        return None
    # Data wait and costs support the verdict if they moved opposite to the speed.
    supporting = [change for change in (comparison[DATA_WAIT], *costs) if change.direction == -speed.direction]
    opposing = [change for change in costs if change.direction == speed.direction]
    grounds = f"{_describe_speed(speed)}: {describe_changes([speed, *supporting])}."
    assumptions = []
    if opposing:
        grounds += f" But {describe_changes(opposing)}."
        assumptions.append("Time matters more than what the work costs.")
    if speed.metric == STEP_RATE and comparison.a.speed and comparison.a.speed.is_logged and not comparison.same_work:
        assumptions.append("A logged step is the same work in both.")
    is_training = comparison.a.speed and comparison.a.speed.facts.workload == "train"
    if is_training and (settings := comparison.differing(*CONVERGENCE_SETTINGS)):
        assumptions.append(f"The model learns as much from a sample after the change in {join_with_and(settings)}.")
    return Verdict(better_or_worse(speed.direction), "throughput", grounds, " ".join(assumptions) or None)


def check_speed_unchanged(comparison: Comparison) -> Verdict | None:
    """If the speed is known to be unchanged, judge by cost and energy, or else call the runs the same."""
    if comparison.speed.status != "unchanged":
        return None
    grounds = f"Any difference in {comparison.speed.metric.phrase} is under {SAME_MARGIN:.0%}"
    if costs := _cost_changes(comparison):
        return Verdict(outcome_by_costs(costs), "efficiency", f"{grounds}, and {describe_changes(costs)}.")
    if comparison[PEAK_ALLOCATED].direction:
        grounds += f", though {describe_change(comparison[PEAK_ALLOCATED])}"
    return Verdict("same", "throughput", f"{grounds}.")


def too_noisy(comparison: Comparison) -> Verdict:
    """Return the verdict when no check applies: the range that the speed may lie in, and how to narrow it."""
    a, b, interval = comparison.a.speed, comparison.b.speed, comparison.speed.relative_interval
    assert a and b and interval
    speed_range = f"between {1 + interval.low:.2f} and {1 + interval.high:.2f} times as fast"
    grounds = f"No change in speed was found: B is {speed_range}, as far as two runs can tell."
    bias = contention_bias(a, b)
    one_waited_longer = abs(bias - 1) >= SAME_MARGIN
    if one_waited_longer:
        grounds += f" {'A' if bias > 1 else 'B'} waited longer for a CPU core, as it would beside other programs."
    if one_waited_longer or any(run.contention and run.contention.slowdown >= BUSY_HOST_SLOWDOWN for run in (a, b)):
        return Verdict("inconclusive", "busy-host", grounds, next_step="Run both again while the host is quiet.")
    longer = units.duration(max(LONGER_FACTOR * min(a.timed_s, b.timed_s), MIN_SUGGESTED_S))
    next_step = f"Record {longer} or more of steps in each."
    if "cpu" in (a.facts.device, b.facts.device):
        next_step += " On a CPU, a change of under 20% needs several runs of each."
    return Verdict("inconclusive", "noise", grounds, next_step=next_step)


def missing_speed(comparison: Comparison) -> MissingSpeed | None:
    """Explain why there is no speed to compare. Return None if there is one, or if neither run has a probe.

    Speed comes from the probe, which `gputop run` loads into a job to time its steps.
    """
    probed = {name: run.speed for name, run in comparison.runs.items() if run.speed}
    if not probed or comparison.has_speed:
        return None
    if len(probed) == 1:
        reason = f"Only {next(iter(probed))} has a probe, so the speeds cannot be compared."
        return MissingSpeed(reason, "Record both with `gputop run --export FILE -- CMD`.")
    too_short = [f"{units.count(speed.steps, 'step')} in {name}" for name, speed in probed.items() if not speed.figures]
    if too_short:
        reason = f"The probe timed too little to compare: {join_with_and(too_short)}."
        return MissingSpeed(reason, "Record 5 s or more of steps in each.")
    reason = "No samples were counted, and a step may be a different amount of work in each run."
    return MissingSpeed(reason, "If a step is the same work in both, give --same-work.")
