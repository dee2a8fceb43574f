"""One session's advice against its truth."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks.rules.machines import catalog
from benchmarks.rules.stage import FAULTS, Expected, Stage, Truth
from gputop.advisor.advice import Advice, at_least
from gputop.advisor.session.session import Session
from gputop.advisor.session.skim import GAPS, Skim
from gputop.samples import Sample


class Given(NamedTuple):
    """Advice above `info` in the session's report, with times from the session's start."""

    advice: Advice
    gpus: Sequence[int]
    from_s: float
    until_s: float

    def __str__(self) -> str:
        where = f"GPU {','.join(map(str, self.gpus))}, {self.from_s:.0f} to {self.until_s:.0f} s"
        return f"{self.advice.severity} {self.advice.rule} ({where}: {self.advice.title})"


class Mark(NamedTuple):
    """Whether one piece of expected advice was given, and how soon."""

    expected: Expected
    delay_s: float | None  # None: missed
    cause_right: bool | None = None
    instead: str = ""


class Result(NamedTuple):
    """The score of one session's advice."""

    marks: list[Mark]
    wrong: list[str]
    warned: list[str]  # the rules that were at some time a warning or worse, and are in the report
    retracted: list[str]  # those that were on the screen as one, and that the report leaves out


def fold(stage: Stage, samples: Iterable[Sample], skimmed: bool = False) -> tuple[list[Given], set[str]]:
    """Run the advisor on the samples. Return the report's advice, and every rule ever shown as a warning or worse."""
    session = Session(stage.origin, stage.config, catalog())
    session.skim = Skim(GAPS[-1]) if skimmed else None
    warned: set[str] = set()
    for sample in samples:
        session.add(sample)
        warned.update(f.advice.rule for f in session.findings.current if at_least(f.advice.severity, "warning"))
    session.stop_skimming()
    given = [
        Given(f.advice, f.gpus, f.from_s - session.began_s, (f.until_s or session.time_s) - session.began_s)
        for f in session.findings.all
        if f.advice.actionable
    ]
    return given, warned


def _fits(given: Given, expected: Expected) -> bool:
    """Return whether advice is about the expected GPUs, and did not begin before the onset."""
    return set(given.gpus) <= set(expected.gpus) and given.from_s >= expected.onset_s - 0.01


def _mark(expected: Expected, given: list[Given]) -> Mark:
    """Return whether, and how soon, the expected advice was given."""
    named = [each for each in given if each.advice.rule in (expected.rule, expected.or_rule)]
    right = [each for each in named if _fits(each, expected)]
    if not right:
        return Mark(expected, None, instead="; ".join(map(str, (named or given)[:2])) or "nothing")
    delay_s = min(each.from_s for each in right) - expected.onset_s
    if expected.cause is None:
        return Mark(expected, delay_s)
    suggest = max(right, key=lambda each: each.until_s - each.from_s).advice.suggest
    # Workers also cure loading in the main thread, but they are suggested for that only if the job is set to have none.
    are_workers_right = expected.cause == "main-thread" or ("workers" in suggest) == (expected.cause == "workers")
    cause_right = suggest.get("cause") == expected.cause and are_workers_right
    return Mark(expected, delay_s, cause_right, str(dict(suggest)))


def _wrong(truth: Truth, given: list[Given], settling_s: float) -> Iterator[Given]:
    """Yield the advice that the session should not have got."""
    onset_s = min((expected.onset_s for expected in truth.expected), default=0)
    settled_s = onset_s and onset_s + settling_s
    ailing = {index for expected in truth.expected for index in expected.gpus}
    for each in given:
        rule = each.advice.rule
        if wanted := [expected for expected in truth.expected if rule in (expected.rule, expected.or_rule)]:
            is_wrong = not any(_fits(each, expected) for expected in wanted)
        elif rule in FAULTS:
            is_wrong = rule not in truth.excused
        else:
            concerned = not ailing or not ailing.isdisjoint(each.gpus)
            is_wrong = rule in truth.misleading and concerned and each.until_s > settled_s
        if is_wrong:
            yield each


def score(truth: Truth, given: list[Given], warned: set[str], settling_s: float) -> Result:
    """Compare a session's advice with its truth. Advice that was right before an onset has `settling_s` to end."""
    reported = {each.advice.rule for each in given}
    wrong = {each.advice.rule: str(each) for each in reversed(list(_wrong(truth, given, settling_s)))}
    marks = [_mark(expected, given) for expected in truth.expected]
    return Result(marks, list(wrong.values()), sorted(warned & reported), sorted(warned - reported))
