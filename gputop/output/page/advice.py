"""The verdict, the advice and the events of a whole session, in the terminal's words."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.advice import SEVERITIES
from gputop.advisor.findings import Finding
from gputop.advisor.goodput import Totals
from gputop.advisor.marks import Mark, marks
from gputop.advisor.session import Session
from gputop.draw.advice import _GRADES, SYMBOLS, TOPICS, _effects, is_news, merged, where, without_repeats
from gputop.draw.lines import cut
from gputop.output import totals
from gputop.output.page.charts import Axis

MOST_CARDS, MOST_EVENTS = 30, 100
MOST_CHARACTERS = 600  # of a command
MOSTLY_IDLE_PCT, LOW_GOODPUT_PCT = 90, 60  # a run that is this idle, or under this goodput, gets no green verdict
_EVENT_SYMBOLS = {"job-start": "▸", "job-end": "▪"}


class Verdict(NamedTuple):
    severity: str
    symbol: str
    text: str


class Card(NamedTuple):
    severity: str
    symbol: str
    title: str
    place: str
    seen: Sequence[str]
    action: str | None
    paste: list[str]
    parts: list[tuple[str, str]]  # gain, how sure and when


class Event(NamedTuple):
    left: float
    when: str
    severity: str
    symbol: str
    gpus: Sequence[int]
    text: str

    @property
    def place(self) -> str:
        return units.index_ranges(list(self.gpus))

    def is_urgent_on(self, gpu: int) -> bool:
        """Those get a line through the charts."""
        return self.severity in ("critical", "warning") and (gpu in self.gpus or not self.gpus)


def _lasting(findings: Sequence[Finding]) -> Finding:
    """Of those that are as severe as the first."""
    return max((f for f in findings if f.advice.severity == findings[0].advice.severity), key=lambda f: f.held_s)


def verdict(session: Session, sums: Totals) -> Verdict:
    findings = merged(session.findings.all)
    if news := [finding for finding in findings if is_news(finding)]:
        first = _lasting(news) if news[0].advice.severity == "suggestion" else news[0]
        advice, place = first.advice, where(first, session)
        title = advice.title
        if len(first.gpus) < len(session.tracks) and not title.startswith("GPU"):
            title = place + title.removeprefix("The GPU") if title.startswith("The GPU") else f"{place}: {title}"
        return Verdict(advice.severity, SYMBOLS[advice.severity], title)
    if (sums.pct("idle") or 0) >= MOSTLY_IDLE_PCT:
        return Verdict("info", SYMBOLS["info"], f"Idle for {units.percent(sums.pct('idle'))} of the time")
    if sums.goodput_pct is None or all(finding.advice.waiting for finding in findings):
        return Verdict("info", SYMBOLS["info"], "Too little steady work was seen to advise on")
    if sums.goodput_pct < LOW_GOODPUT_PCT:
        most = totals.losses(sums)[0]
        lost = f"{totals.NAMES[most]}: {totals.share(sums.pct(most))} of the GPU time"
        return Verdict("info", SYMBOLS["info"], f"No fault was found, but goodput is low ({lost})")
    return Verdict("good", "●", "No fault was found")


def _card(spells: Sequence[Finding], session: Session, axis: Axis) -> Card:
    finding = _lasting(spells)
    advice, parts = finding.advice, _effects(finding.advice)
    if advice.confidence:
        parts.append(("Sure", f"{advice.confidence} confidence, {_GRADES[advice.grade]}"))
    if advice.actionable:
        until = "the end" if finding.until_s is None else axis.words(finding.until_s)
        others_s = sum(spell.held_s for spell in spells) - finding.held_s
        others = f", and {units.count(len(spells) - 1, 'other time')} for {units.duration(others_s)} in all"
        parts.append(("When", f"from {axis.words(finding.from_s)} to {until}" + others * (len(spells) > 1)))
    return Card(
        advice.severity,
        SYMBOLS[advice.severity],
        advice.title if advice.actionable else f"{TOPICS[advice.rule]} – {advice.title}",
        where(finding, session),
        [cut(fact, MOST_CHARACTERS) for fact in advice.evidence],
        advice.action,
        (advice.paste or "").splitlines(),
        parts,
    )


def cards(session: Session, axis: Axis) -> tuple[list[Card], list[Card]]:
    """What to act on, with one card for advice that came and went; and what else was checked."""
    findings = merged(session.findings.all)
    spells: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.advice.actionable:
            spells[finding.advice.rule, finding.job, tuple(finding.gpus)].append(finding)
    spoken = {(f.advice.rule, gpu) for f in findings if f.advice.actionable for gpu in f.gpus}
    remarks = []
    for finding in findings:  # the current ones come first, and a rule gets one word on each GPU
        about = {(finding.advice.rule, gpu) for gpu in finding.gpus}
        if not finding.advice.waiting and not about <= spoken:
            remarks.append(finding)
            spoken |= about
    checked = [_card([finding], session, axis) for finding in without_repeats(remarks)]
    return [_card(group, session, axis) for group in spells.values()], checked


def events(session: Session, axis: Axis) -> tuple[list[Event], int]:
    """The most severe, in the order of time, and how many there were in all."""
    alike: dict[object, Mark] = {}
    for mark in marks(session):  # a log's GPUs are advised on one by one
        key = (
            mark.time_s,
            mark.kind,
            mark.job,
            mark.rule if mark.rule and not mark.text.startswith("GPU") else mark.text,
        )
        first = alike.setdefault(key, mark)
        alike[key] = first._replace(gpus=tuple({*first.gpus, *mark.gpus}))
    kept = sorted(alike.values(), key=lambda mark: SEVERITIES.index(mark.severity))[:MOST_EVENTS]
    return [
        Event(
            axis.pct(mark.time_s),
            axis.words(mark.time_s),
            mark.severity,
            _EVENT_SYMBOLS.get(mark.kind, SYMBOLS[mark.severity]),
            mark.gpus,
            cut(mark.text, MOST_CHARACTERS),
        )
        for mark in sorted(kept, key=lambda mark: mark.time_s)
    ], len(alike)
