"""The page's verdict and its cards of advice, for a whole session and in the terminal's words."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import inf
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.goodput import Totals
from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.advisor.session.unjudged import unjudged
from gputop.commands.report.time_axis import TimeAxis
from gputop.render.advice import (
    SYMBOLS,
    card_title,
    confidence_text,
    effects,
    is_worth_showing,
    merge_alike,
    part_time_note,
    place_of,
    without_repeats,
)
from gputop.render.lines import truncate
from gputop.render.text_report import totals

MAX_CARDS = 30
MAX_TEXT_CHARS = 600  # of a command, or of a text that may quote one
MOSTLY_IDLE_PCT, LOW_GOODPUT_PCT = 90, 60  # a run that is this idle, or under this goodput, gets no green verdict


class Verdict(NamedTuple):
    """The sentence at the top of a run's section."""

    severity: str  # or "good"
    text: str

    @property
    def symbol(self) -> str:
        return SYMBOLS.get(self.severity, "●")


NO_FAULT = Verdict("good", "No fault was found")


class Card(NamedTuple):
    """One piece of advice, or one remark, as the page shows it."""

    severity: str
    symbol: str
    title: str
    place: str
    evidence: Sequence[str]
    action: str | None
    paste: list[str]  # lines of code
    effects: list[tuple[str, str]]  # a label and a text, such as the gain
    context: list[tuple[str, str]]  # likewise: how sure it is, and when it held


def _longest_held(findings: Sequence[Finding]) -> Finding:
    """Return the piece of advice that applied for longest, among those that are as severe as the first."""
    severity = findings[0].advice.severity
    return max((finding for finding in findings if finding.advice.severity == severity), key=lambda f: f.held_s)


def _advice_groups(session: Session) -> list[list[Finding]]:
    """Group the findings (advice, with when it applied) that call for an action, the most urgent first.

    A group is one piece of advice: all the times that one rule gave it for one job. In a log that lists no jobs, it is
    all the GPUs for which the rule suggests the same. Advice whose title names GPUs is grouped only for those GPUs.
    """
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in session.findings.all:
        advice = finding.advice
        if advice.actionable:
            named_gpus = tuple(finding.gpus) if advice.title_names_gpus else None
            groups[advice.rule, named_gpus, finding.job or tuple(advice.suggest.items())].append(finding)
    return list(groups.values())


def _representative(group: Sequence[Finding]) -> Finding:
    """Return one finding for a group that gives the same advice: the one that applied longest, with all their GPUs."""
    devices = {device.index: device for finding in group for device in finding.devices}
    return _longest_held(group).on(devices.values())


def verdict(session: Session, gpu_totals: Totals) -> Verdict:
    """Return the verdict on a whole session: its most important advice or, without any, how well it went."""
    findings = [_representative(group) for group in _advice_groups(session) if is_worth_showing(group[0])]
    if not findings:
        return _verdict_without_advice(session, gpu_totals)
    # Faults are in the order of urgency. Among mere suggestions, the one that held longest matters most.
    top = _longest_held(findings) if findings[0].advice.severity == "suggestion" else findings[0]
    place = place_of(top, session)
    is_about_part_of_host = place and len(top.gpus) < len(session.tracks)
    return Verdict(top.advice.severity, top.advice.title_at(place) if is_about_part_of_host else top.advice.title)


def _verdict_without_advice(session: Session, gpu_totals: Totals) -> Verdict:
    """Return "No fault was found" if the session could be judged and was mostly productive, or else say why not."""
    if session.origin.interval_unknown:
        return Verdict("info", "Not fully judged: the log has no timestamps, and needs --interval")
    if not session.tracks and any(job.steps and session.phase_of(job) == "steady" for job in session.all_jobs):
        return NO_FAULT  # a probed job on the CPU has no GPU time to judge
    if (gpu_totals.pct("idle") or 0) >= MOSTLY_IDLE_PCT:
        return Verdict("info", f"Idle for {units.percent(gpu_totals.pct('idle'))} of the time")
    if gpu_totals.goodput_pct is None or all(finding.advice.waiting for finding in session.findings.all):
        return Verdict("info", "Too little steady work was seen to advise on")
    if reasons := unjudged([session], "warning"):
        return Verdict("info", f"No fault was found, but not all could be judged. {reasons[0]}")
    if gpu_totals.goodput_pct + (gpu_totals.pct("unknown") or 0) < LOW_GOODPUT_PCT:
        main_loss = totals.losses(gpu_totals)[0]
        lost = f"{totals.NAMES[main_loss]}: {units.percent(gpu_totals.pct(main_loss))} of the GPU time"
        return Verdict("info", f"No fault was found, but goodput is low ({lost})")
    return NO_FAULT


def _when(group: Sequence[Finding], session: Session, axis: TimeAxis) -> str:
    """Write when a piece of advice applied: from its first time to its last and, if it came and went, for how long.

    `group` has a finding for each time that it applied.
    """
    held_s_by_gpu: dict[int | None, float] = defaultdict(float)  # the same time on two GPUs must not count twice
    for finding in group:
        held_s_by_gpu[finding.gpus[0] if finding.gpus else None] += finding.held_s
    from_s = min(finding.from_s for finding in group)
    until_s = max(finding.until_s or inf for finding in group)
    until = "the end" if until_s == inf else axis.words(until_s)
    note = part_time_note(
        max(held_s_by_gpu.values()), min(until_s, session.time_s) - from_s, axis.has_only_reading_numbers
    )
    return f"from {axis.words(from_s)} to {until}{note}"


def _card(group: Sequence[Finding], session: Session, axis: TimeAxis) -> Card:
    """Return the page's box for one piece of advice. `group` has a finding for each time or GPU that it applied to."""
    finding = _representative(group)
    advice = finding.advice
    context = []
    if advice.confidence:
        context.append(("Sure", confidence_text(advice)))
    if advice.actionable:
        context.append(("When", _when(group, session, axis)))
    return Card(
        severity=advice.severity,
        symbol=SYMBOLS[advice.severity],
        title=card_title(advice),
        place=place_of(finding, session),
        evidence=[truncate(fact, MAX_TEXT_CHARS) for fact in advice.evidence],
        action=advice.action,
        paste=(advice.paste or "").splitlines(),
        effects=effects(advice),
        context=context,
    )


def advice_cards(session: Session, axis: TimeAxis) -> list[Card]:
    """Return a card for each piece of advice to act on, the most urgent first."""
    return [_card(group, session, axis) for group in _advice_groups(session)]


def _rule_and_subjects(finding: Finding) -> set[tuple[str, object]]:
    """Return the id of the rule that gave this advice, paired with each GPU that it is about, or else with its job."""
    subjects: Sequence[object] = finding.gpus or [finding.job]
    return {(finding.advice.rule, subject) for subject in subjects}


def remark_cards(session: Session, axis: TimeAxis) -> list[Card]:
    """Return the page's boxes on what else was checked: remarks from the advice rules that call for no action.

    Each rule gets one remark for each GPU on which it had no advice. Remarks that only say that a rule is still waiting
    for readings are left out.
    """
    findings = merge_alike(session.findings.all)  # the current ones come first
    covered = {pair for finding in findings if finding.advice.actionable for pair in _rule_and_subjects(finding)}
    remarks = []
    for finding in findings:
        pairs = _rule_and_subjects(finding)
        if not finding.advice.waiting and not pairs <= covered:
            remarks.append(finding)
            covered |= pairs
    return [_card([remark], session, axis) for remark in without_repeats(remarks)]
