"""The record of a verdict, and the phrases that its grounds are made of."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from gputop.commands.diff.changes import Change
from gputop.commands.diff.comparison import in_a_sentence

Outcome = Literal["better", "worse", "same", "inconclusive"]


class Verdict(NamedTuple):
    """Whether B is better than A, and why."""

    outcome: Outcome
    basis: str  # a stable id for the kind of evidence, such as "throughput"
    grounds: str  # the evidence, in words
    assumes: str | None = None
    next_step: str | None = None


def better_or_worse(gain: int) -> Outcome:
    return "better" if gain > 0 else "worse"


def outcome_by_costs(costs: Sequence[Change]) -> Outcome:
    """Return "better" if these costs, in money or energy, all fell, "worse" if all rose, and else "inconclusive"."""
    directions = {change.direction for change in costs}
    return better_or_worse(-directions.pop()) if len(directions) == 1 else "inconclusive"


def join_with_and(phrases: Sequence[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    *leading, last = phrases
    return f"{', '.join(leading)} and {last}" if leading else last


def format_values(change: Change) -> list[str]:
    """Return a metric's value in A and in B, with "~" before one that is an estimate."""
    return [
        f"~{change.metric.format(value)}" if is_estimate and value is not None else change.metric.format(value)
        for value, is_estimate in zip((change.a, change.b), change.estimated)
    ]


def describe_change(change: Change) -> str:
    """Return words such as "power rose from 250 W to 300 W"."""
    name = change.metric.phrase or in_a_sentence(change.metric.label)
    if change.between_pauses:
        name += " between pauses"
    before, after = format_values(change.between_pauses or change)
    verb = "rose" if (change.b or 0) > (change.a or 0) else "fell"
    return f"{name} {verb} from {before} to {after}"


def describe_changes(changes: Iterable[Change]) -> str:
    """Return words such as "utilization rose from 60% to 80% and power rose from 250 W to 300 W"."""
    return join_with_and([describe_change(change) for change in changes])


def percent_change(change: Change) -> str:
    """Return the size of a relative change without its sign, such as "12%"."""
    return f"{abs((change.between_pauses or change).relative_change or 0):.0%}"
