"""The grounds for a verdict where the probe has timed both runs. verdict.py puts them in order."""

from gputop import units
from gputop.commands.diff.changes import MARGIN, MIN_CHANGE, MIN_SINGLE_CHANGE, Change
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import DATA_WAIT, PAUSED, PEAK_ALLOCATED, UNITS
from gputop.commands.diff.settings import MODEL
from gputop.commands.diff.speed import crowding
from gputop.commands.diff.wording import Verdict, listed, size_of, went, word_for

LEAST_PAUSES = 3  # fewer do not show how often they come
CROWDED = 1.5  # times its CPU time that the arithmetic takes
MANY_TIMES = 1.5  # from here on, a speed-up reads better as a factor
LEARNING = ("batch_size", "accumulation_steps", "precision", "ranks")  # these change what a sample teaches
PROBE_IT = "Record both with `gputop run --export FILE -- CMD`."


def _spent(seen: Comparison) -> list[Change]:
    """Cost and then energy, for a million of what the speed is counted in."""
    unit = next((unit for unit in UNITS if unit.rate == seen.pace.metric), None)
    return [seen[metric] for metric in (unit.cost, unit.energy) if seen[metric].direction] if unit else []


def _how_fast(pace: Change) -> str:
    ratio = 1 + (pace.share or 0)
    if ratio >= MANY_TIMES:
        return f"B is {ratio:.1f} times as fast"
    return f"B is {size_of(pace)} {'faster' if ratio > 1 else 'slower'}"


def _with_pauses(seen: Comparison) -> float:
    """B's work in an hour over A's, less 1."""
    ours, theirs = (1 - (pct or 0) / 100 for pct in (seen[PAUSED].a, seen[PAUSED].b))
    return (1 + (seen.pace.share or 0)) * theirs / ours - 1


def other_work(seen: Comparison) -> Verdict | None:
    """Tokens make up for another length of sample."""
    names = [name for name in MODEL if name != "sample_shape" or seen.pace.metric != UNITS[0].rate]
    if seen.same_work or not (unlike := seen.differing(*names)):
        return None
    pace = f"{_how_fast(seen.pace)} ({went(seen.pace)})" if seen.pace.direction else "No change in speed was found"
    grounds = f"{pace}, but the runs differ in {listed(unlike)}, so they do not do the same work."
    return Verdict("inconclusive", "other-work", grounds, next_step="If one can stand for the other, say --same-work.")


def pauses(seen: Comparison) -> Verdict | None:
    """Where they, and not the steps, make the difference."""
    paused, gain, overall = seen[PAUSED], seen.pace.direction, _with_pauses(seen)
    if not paused.direction or gain * overall >= MIN_CHANGE:
        return None
    steps = f"In its steps {_how_fast(seen.pace)}" if gain else "No change was found in the steps"
    grounds = f"{steps}, but {went(paused)}: B does {abs(overall):.0%} {'more' if overall > 0 else 'less'} in an hour."
    more = (seen.b if paused.direction > 0 else seen.a).speed
    if more and more.pauses >= LEAST_PAUSES and -paused.direction * overall >= MIN_SINGLE_CHANGE:
        return Verdict(word_for(-paused.direction), "pauses", grounds, "The pauses go on as they did here.")
    return Verdict("inconclusive", "pauses", grounds, next_step="Record four or more of the pauses in each.")


def faster(seen: Comparison) -> Verdict | None:
    if not (gain := seen.pace.direction):
        return None
    along = [change for change in (seen[DATA_WAIT], *_spent(seen)) if change.direction == -gain]
    against = [change for change in _spent(seen) if change.direction == gain]
    grounds = f"{_how_fast(seen.pace)}: {listed([*map(went, (seen.pace, *along))])}."
    assumes = []
    if against:
        grounds += f" But {listed([*map(went, against)])}."
        assumes.append("Time matters more than what the work costs.")
    if seen.a.speed and seen.a.speed.facts.workload == "train" and (learning := seen.differing(*LEARNING)):
        assumes.append(f"The model learns as much from a sample after the change in {listed(learning)}.")
    return Verdict(word_for(gain), "throughput", grounds, " ".join(assumes) or None)


def as_fast(seen: Comparison) -> Verdict | None:
    if seen.pace.call != "unchanged":
        return None
    grounds = f"Any difference in {seen.pace.metric.phrase} is under {MARGIN:.0%}"
    if spent := _spent(seen):
        agree = len({change.direction for change in spent}) == 1
        word = word_for(-spent[0].direction) if agree else "inconclusive"
        return Verdict(word, "efficiency", f"{grounds}, and {listed([*map(went, spent)])}.")
    memory = f", though {went(seen[PEAK_ALLOCATED])}" if seen[PEAK_ALLOCATED].direction else ""
    return Verdict("same", "throughput", f"{grounds}{memory}.")


def unsure(seen: Comparison) -> Verdict:
    a, b, pace = seen.a.speed, seen.b.speed, seen.pace
    assert a and b and pace.relative
    span = f"between {1 + pace.relative.low:.2f} and {1 + pace.relative.high:.2f} times as fast"
    grounds = f"No change in speed was found: B is {span}, as far as two runs can tell."
    if abs((factor := crowding(a, b)) - 1) >= MARGIN:
        grounds += f" {'A' if factor > 1 else 'B'} queued longer for a core, as it would beside other programs."
    if any(each.arithmetic and each.arithmetic[1] >= CROWDED for each in (a, b)) or abs(factor - 1) >= MARGIN:
        return Verdict("inconclusive", "busy-host", grounds, next_step="Run both again while the host is quiet.")
    longer = units.duration(max(4 * min(a.timed_s, b.timed_s), 60))  # which halves the measured part of the interval
    step = f"Record {longer} or more of steps in each."
    if "cpu" in (a.facts.device, b.facts.device):
        step += " On a CPU, a change of under 20% needs several runs of each."
    return Verdict("inconclusive", "noise", grounds, next_step=step)


def lack_of_speed(seen: Comparison) -> tuple[str, str] | None:
    """Where there is a probe and yet no speed to compare: why, and what to do."""
    speeds = {"A": seen.a.speed, "B": seen.b.speed}
    probed = {name: speed for name, speed in speeds.items() if speed}
    if not probed or seen.pace.relative:
        return None
    if len(probed) == 1:
        return f"Only {next(iter(probed))} has a probe, so the speeds cannot be compared.", PROBE_IT
    if few := [f"{units.count(each.steps, 'step')} in {name}" for name, each in probed.items() if not each.figures]:
        return f"The probe timed too little to compare: {listed(few)}.", "Record 5 s or more of steps in each."
    why = "The probe counted no samples, and a step may be another amount of work in each."
    return why, "If a step is the same work in both, say --same-work."
