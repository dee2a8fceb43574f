"""The verdict, the advice and the events of a whole session, in the terminal's words."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.goodput import Totals
from gputop.advisor.advice import SEVERITIES, Severity
from gputop.advisor.findings import HOLD_S, Finding
from gputop.advisor.session.marks import Mark, marks
from gputop.advisor.session.session import Session
from gputop.advisor.session.unjudged import unjudged
from gputop.commands.report.charts import Axis
from gputop.render.advice import GRADES, SYMBOLS, card_title, effects, is_worth_showing, merged, where, without_repeats
from gputop.render.lines import cut
from gputop.render.playback import symbol
from gputop.render.text_report import totals

MOST_CARDS, MOST_EVENTS = 30, 100
MOST_CHARACTERS = 600  # of a command
MOSTLY_IDLE_PCT, LOW_GOODPUT_PCT = 90, 60  # a run that is this idle, or under this goodput, gets no green verdict
MOSTLY_HELD = 0.8  # of its span: advice that held for less came and went
TOGETHER_S, TOGETHER_SHARE = 15, 0.005  # of the session: marks this close would be drawn on top of each other
_LOAD_WORDS = {"job-start": "Work began", "job-end": "Work ended"}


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
    severity: Severity
    symbol: str
    gpus: Sequence[int]
    text: str

    @property
    def place(self) -> str:
        return units.index_ranges(list(self.gpus))

    @property
    def rank(self) -> int:
        """The most severe, 0, is drawn on top."""
        return SEVERITIES.index(self.severity)

    def is_urgent_on(self, gpu: int | None) -> bool:
        """Those get a line through the charts."""
        return self.severity in ("critical", "warning") and (gpu in self.gpus or not self.gpus)


def _lasting(findings: Sequence[Finding]) -> Finding:
    """Of those that are as severe as the first."""
    return max((f for f in findings if f.advice.severity == findings[0].advice.severity), key=lambda f: f.held_s)


def _spells(session: Session) -> list[list[Finding]]:
    """What to act on, the most urgent first. Advice that came and went, or is the same for a log's GPUs, is one."""
    spells: dict[object, list[Finding]] = defaultdict(list)
    for finding in session.findings.all:
        advice = finding.advice
        if advice.actionable:
            own_gpus = advice.title.startswith("GPU") and tuple(finding.gpus)
            spells[advice.rule, own_gpus, finding.job or tuple(advice.suggest.items())].append(finding)
    return list(spells.values())


def _on_all_gpus(spells: Sequence[Finding]) -> Finding:
    devices = {device.index: device for finding in spells for device in finding.devices}
    return _lasting(spells).on(devices.values())


def verdict(session: Session, sums: Totals) -> Verdict:
    if news := [_on_all_gpus(spells) for spells in _spells(session) if is_worth_showing(spells[0])]:
        first = _lasting(news) if news[0].advice.severity == "suggestion" else news[0]
        advice, place = first.advice, where(first, session)
        title = advice.title
        if place and len(first.gpus) < len(session.tracks) and not title.startswith("GPU"):
            title = place + title.removeprefix("The GPU") if title.startswith("The GPU") else f"{place}: {title}"
        return Verdict(advice.severity, SYMBOLS[advice.severity], title)
    if session.origin.interval_unknown:
        return Verdict("info", SYMBOLS["info"], "Not fully judged: the log has no timestamps, and needs --interval")
    if not session.tracks and any(job.steps and session.phase_of(job) == "steady" for job in session.all_jobs):
        return Verdict("good", "●", "No fault was found")
    if (sums.pct("idle") or 0) >= MOSTLY_IDLE_PCT:
        return Verdict("info", SYMBOLS["info"], f"Idle for {units.percent(sums.pct('idle'))} of the time")
    if sums.goodput_pct is None or all(finding.advice.waiting for finding in session.findings.all):
        return Verdict("info", SYMBOLS["info"], "Too little steady work was seen to advise on")
    if reasons := unjudged([session], "warning"):
        return Verdict("info", SYMBOLS["info"], f"No fault was found, but not all could be judged. {reasons[0]}")
    if sums.goodput_pct + (sums.pct("unknown") or 0) < LOW_GOODPUT_PCT:
        most = totals.losses(sums)[0]
        lost = f"{totals.NAMES[most]}: {units.percent(sums.pct(most))} of the GPU time"
        return Verdict("info", SYMBOLS["info"], f"No fault was found, but goodput is low ({lost})")
    return Verdict("good", "●", "No fault was found")


def _when(spells: Sequence[Finding], session: Session, axis: Axis) -> str:
    held_s: dict[int | None, float] = defaultdict(float)
    for finding in spells:
        held_s[next(iter(finding.gpus), None)] += finding.held_s
    from_s, until_s = min(f.from_s for f in spells), max(f.until_s or inf for f in spells)
    most_s = max(held_s.values())
    partly = most_s < MOSTLY_HELD * (min(until_s, session.time_s) - from_s) - HOLD_S
    held = units.length(most_s, axis.counts_readings)
    until = "the end" if until_s == inf else axis.words(until_s)
    return f"from {axis.words(from_s)} to {until}" + f", in force for {held} of that" * partly


def _card(spells: Sequence[Finding], session: Session, axis: Axis) -> Card:
    finding = _on_all_gpus(spells)
    advice, parts = finding.advice, effects(finding.advice)
    if advice.confidence:
        parts.append(("Sure", f"{advice.confidence} confidence, {GRADES[advice.grade]}"))
    if advice.actionable:
        parts.append(("When", _when(spells, session, axis)))
    return Card(
        advice.severity,
        SYMBOLS[advice.severity],
        card_title(advice),
        where(finding, session),
        [cut(fact, MOST_CHARACTERS) for fact in advice.evidence],
        advice.action,
        (advice.paste or "").splitlines(),
        parts,
    )


def _places(finding: Finding) -> Sequence[object]:
    return finding.gpus or [finding.job]


def cards(session: Session, axis: Axis) -> tuple[list[Card], list[Card]]:
    """What to act on, and what else was checked."""
    findings = merged(session.findings.all)
    spoken = {(f.advice.rule, gpu) for f in findings if f.advice.actionable for gpu in _places(f)}
    remarks = []
    for finding in findings:  # the current ones come first, and a rule gets one word on each GPU
        about = {(finding.advice.rule, gpu) for gpu in _places(finding)}
        if not finding.advice.waiting and not about <= spoken:
            remarks.append(finding)
            spoken |= about
    checked = [_card([finding], session, axis) for finding in without_repeats(remarks)]
    return [_card(group, session, axis) for group in _spells(session)], checked


def _together(found: Sequence[Mark], within_s: float) -> list[Mark]:
    """A log's GPUs are judged one by one, so what happens to all of them is marked for each, moments apart."""
    joined: list[Mark] = []
    latest: dict[object, int] = {}
    for mark in found:
        if mark.job is None and mark.kind in _LOAD_WORDS:
            mark = mark._replace(text=_LOAD_WORDS[mark.kind])
        key = mark.kind, mark.job, mark.severity, mark.rule if mark.rule and mark.text[:3] != "GPU" else mark.text
        first = joined[latest[key]] if key in latest else None
        if first and mark.time_s - first.time_s <= within_s and set(mark.gpus).isdisjoint(first.gpus):
            joined[latest[key]] = first._replace(gpus=first.gpus + mark.gpus)
        else:
            latest[key] = len(joined)
            joined.append(mark)
    return joined


def events(session: Session, axis: Axis) -> tuple[list[Event], int]:
    """The most severe, in the order of time, and how many there were in all."""
    found = _together(marks(session), max(TOGETHER_S, TOGETHER_SHARE * session.duration_s))
    kept = sorted(found, key=lambda mark: SEVERITIES.index(mark.severity))[:MOST_EVENTS]
    return [
        Event(
            axis.pct(mark.time_s),
            axis.words(mark.time_s),
            mark.severity,
            symbol(mark)[0],
            mark.gpus,
            cut(mark.text, MOST_CHARACTERS),
        )
        for mark in sorted(kept, key=lambda mark: mark.time_s)
    ], len(found)
