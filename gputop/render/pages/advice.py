"""All the advice of the session, with its evidence."""

from collections import defaultdict
from collections.abc import Sequence

from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.render.advice import full_card, merged, without_repeats
from gputop.render.lines import Block, Line, labelled, rule, stack
from gputop.render.pages.page import Page, host_page
from gputop.render.view import View
from gputop.units import count, length

MAX_WIDTH = 110  # prose is hard to read any wider


def _card(spells: Sequence[Finding], session: Session, width: int) -> list[Line]:
    """Of a finding that came and went, the longest of its worst spells."""
    worst = max((f for f in spells if f.advice.severity == spells[0].advice.severity), key=lambda f: f.held_s)
    lines = full_card(worst, session, width)
    if len(spells) > 1:
        others_s = sum(finding.held_s for finding in spells) - worst.held_s
        in_all = length(others_s, session.origin.interval_unknown)
        others = f"and {count(len(spells) - 1, 'other time')}, for {in_all} in all; --json has each"
        lines += labelled([(" " * 8, "")], others, width, "dim")
    return lines


def _section(title: str, findings: Sequence[Finding], session: Session, width: int) -> Block:
    if not findings:
        return Block()
    spells: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        recurs = finding.advice.actionable and finding.until_s is not None
        spells[(finding.advice.rule, finding.job, finding.server, *finding.gpus) if recurs else id(finding)].append(
            finding
        )
    cards = [_card(group, session, width) for group in spells.values()]
    body = stack(*cards) if findings[0].advice.actionable else Block([line for card in cards for line in card])
    return Block([rule(title, width)]).add(body)


def _subjects(finding: Finding) -> Sequence[object]:
    return finding.gpus or [finding.job or finding.server]


def all_advice(session: Session, width: int) -> Block:
    """Past remarks are shown only where a rule has nothing to say now, as at the idle end of a log."""
    width, findings = min(width, MAX_WIDTH), merged(session.findings.all)
    current = [finding for finding in findings if finding.until_s is None]
    spoken = {
        (f.advice.rule, gpu)
        for f in findings
        if f.advice.actionable or (f in current and not f.advice.waiting)
        for gpu in _subjects(f)
    }
    past = [
        f
        for f in findings
        if f.until_s is not None and not f.advice.actionable and (f.advice.rule, _subjects(f)[0]) not in spoken
    ]
    checked = [f for f in current if not f.advice.actionable and not f.advice.waiting] + past
    sections = {
        "To act on": [finding for finding in current if finding.advice.actionable],
        "Earlier": [finding for finding in findings if finding.advice.actionable and finding.until_s is not None],
        "Also checked": without_repeats(checked),
        "Not judged yet": without_repeats(f for f in current if f.advice.waiting),
    }
    nothing: list[Line] = [[("No GPU has worked steadily for long enough to be advised on.", "dim")]]
    return stack(*(_section(title, found, session, width) for title, found in sections.items())) or Block(nothing)


def advice_page(session: Session, view: View, width: int, height: int) -> Page:
    return host_page(session, all_advice(session, width))
