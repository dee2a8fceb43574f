"""A verdict, and the phrases that its grounds are made of."""

from typing import Literal, NamedTuple

from gputop.advisor.advice import Advice, at_least
from gputop.commands.diff.changes import Change
from gputop.commands.diff.comparison import in_a_sentence

Word = Literal["better", "worse", "same", "inconclusive"]


class Verdict(NamedTuple):
    word: Word
    basis: str
    grounds: str
    assumes: str | None = None
    next_step: str | None = None


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def went(change: Change) -> str:
    shown = change.at_work or change
    before, after = ("~" * rough + change.metric.show(v) for rough, v in zip(change.estimated, (shown.a, shown.b)))
    verb = "rose" if (change.b or 0) > (change.a or 0) else "fell"
    name = change.metric.phrase or in_a_sentence(change.metric.label.removeprefix("Whole job: "))
    return f"{name}{' between pauses' * bool(change.at_work)} {verb} from {before} to {after}"


def size_of(change: Change) -> str:
    return f"{abs((change.at_work or change).share or 0):.0%}"


def word_for(gain: int) -> Word:
    return "better" if gain > 0 else "worse"


def rules_in(advice: list[Advice], among: tuple[str, ...], warnings_only: bool = False) -> list[str]:
    return [a.rule for a in advice if a.rule in among and (not warnings_only or at_least(a.severity, "warning"))]
