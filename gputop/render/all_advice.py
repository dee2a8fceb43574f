"""List all the advice of a session, with its evidence. The advice page and the text summary both show this."""

from collections import defaultdict
from collections.abc import Sequence

from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.render.advice import LABEL_WIDTH, full_card, merge_alike, without_repeats
from gputop.render.lines import Block, Line, section_title, stack, wrap_beside_label
from gputop.units import count, length

MAX_WIDTH = 110  # prose is hard to read any wider
NOTHING_TO_ADVISE: Line = [("No GPU has worked steadily for long enough to be advised on.", "dim")]


def other_times(others: Sequence[Finding], session: Session, width: int) -> list[Line]:
    """Say, under a card of past advice, how often and for how long it was also given."""
    total = length(sum(finding.held_s for finding in others), session.origin.interval_unknown)
    text = f"and {count(len(others), 'other time')}, for {total} in all; --json has each"
    return wrap_beside_label([(" " * LABEL_WIDTH, "")], text, width, "dim")


def worst_and_longest(occurrences: Sequence[Finding]) -> Finding:
    """Return the longest of the most severe findings. `occurrences` start with the most severe."""
    severity = occurrences[0].advice.severity
    most_severe = (finding for finding in occurrences if finding.advice.severity == severity)
    return max(most_severe, key=lambda finding: finding.held_s)


def _recurring_card(occurrences: Sequence[Finding], session: Session, width: int) -> list[Line]:
    """Draw advice that may have been given several times as one entry. `occurrences` start with the most severe.

    The entry shows the longest of the most severe occurrences, and says how many others there were and how long they
    lasted.
    """
    shown = worst_and_longest(occurrences)
    others = [finding for finding in occurrences if finding is not shown]
    return full_card(shown, session, width) + (other_times(others, session, width) if others else [])


def _group_occurrences(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group past advice that one rule gave on the same job and GPUs. Every other finding is a group of its own."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        is_past_advice = finding.advice.actionable and finding.until_s is not None
        key = (finding.advice.rule, finding.job, finding.server, *finding.gpus) if is_past_advice else id(finding)
        groups[key].append(finding)
    return list(groups.values())


def _section(title: str, findings: Sequence[Finding], session: Session, width: int) -> Block:
    """Return the findings under a title, or nothing if there are none. Those to act on get blank lines between."""
    if not findings:
        return Block()
    cards = [_recurring_card(group, session, width) for group in _group_occurrences(findings)]
    body = stack(*cards) if findings[0].advice.actionable else Block([line for card in cards for line in card])
    return Block([section_title(title, width)]).add(body)


def subjects_of(finding: Finding) -> Sequence[object]:
    """Return the GPUs that a finding is about, or else its job or its server."""
    return finding.gpus or [finding.job or finding.server]


def _past_remarks(findings: Sequence[Finding]) -> list[Finding]:
    """Return the informational findings that have ended, but are still their rule's last word on a GPU or job.

    This keeps "all is well" on show when a log ends with the GPU idle. A finding is superseded if its rule has advice
    to act on for the same GPU or job, or a current result other than "waiting for more readings".
    """
    superseded: set[tuple[str, object]] = set()
    for finding in findings:
        is_current_result = finding.until_s is None and not finding.advice.waiting
        if finding.advice.actionable or is_current_result:
            superseded.update((finding.advice.rule, subject) for subject in subjects_of(finding))
    ended = (finding for finding in findings if finding.until_s is not None and not finding.advice.actionable)
    return [finding for finding in ended if (finding.advice.rule, subjects_of(finding)[0]) not in superseded]


def all_advice(session: Session, width: int) -> Block:
    """Return every finding in four sections: to act on, earlier, also checked, and not judged yet."""
    width, findings = min(width, MAX_WIDTH), merge_alike(session.findings.all)
    sections = [_section(title, members, session, width) for title, members in findings_by_section(findings).items()]
    return stack(*sections) or Block([NOTHING_TO_ADVISE])


def findings_by_section(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    """Sort the findings into the list's sections, and return those by title."""
    to_act_on, earlier, checked, waiting = [], [], [], []
    for finding in findings:
        if finding.until_s is not None:
            if finding.advice.actionable:
                earlier.append(finding)
        elif finding.advice.actionable:
            to_act_on.append(finding)
        elif finding.advice.waiting:
            waiting.append(finding)
        else:
            checked.append(finding)
    return {
        "To act on": to_act_on,
        "Earlier": earlier,
        "Also checked": without_repeats(checked + _past_remarks(findings)),
        "Not judged yet": without_repeats(waiting),
    }
