"""The advice of a session in a limited number of lines: what to do first for each job, with repeats merged.

Each piece of advice starts as a whole card. While the list is too long, `_CUTS` shorten the least important ones.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from gputop import units
from gputop.advisor.advice import at_least
from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.render.advice import (
    LABEL_WIDTH,
    card,
    full_card,
    is_worth_showing,
    merge_alike,
    place_of,
    short_card,
    summary,
)
from gputop.render.all_advice import NOTHING_TO_ADVISE, findings_by_section, other_times, subjects_of, worst_and_longest
from gputop.render.lines import Line, section_title, stack, wrap_beside_label
from gputop.render.verdict import healthy_gpus

Role = Literal["fault", "first", "later", "remark", "waiting"]  # "first" and "later" are a job's suggestions
Form = Literal["whole", "short", "title", "hidden"]
_CUTS: tuple[tuple[Role, Form], ...] = (
    ("remark", "title"),
    ("later", "short"),
    ("remark", "hidden"),
    ("later", "title"),
    ("first", "short"),
    ("fault", "short"),
    ("later", "hidden"),
    ("first", "title"),
    ("fault", "title"),
    ("first", "hidden"),
)
SECTIONS = ("To act on", "After that", "Earlier", "Also checked", "Not judged yet")
MORE_WITH_VERBOSE = "--verbose shows all the advice, its evidence, and the GPUs compared."


@dataclass
class _Entry:
    """One piece of advice in the list, which stands for all the `repeats` of it too."""

    finding: Finding
    repeats: list[Finding]
    section: str
    role: Role
    form: Form

    @property
    def gpus(self) -> list[int]:
        return sorted({gpu for finding in (self.finding, *self.repeats) for gpu in finding.gpus})


def _repeat_key(finding: Finding) -> Hashable:
    """Return a key that is equal for findings which would tell the reader the same thing."""
    advice = finding.advice
    if not finding.gpus:
        return advice.rule, advice.title, finding.job, finding.server
    if not advice.actionable:
        return advice.title, advice.action
    if finding.until_s is not None:  # one rule's past advice on the same GPUs, for one job or for several in turn
        return advice.rule, advice.cause, *finding.gpus
    is_same_change = advice.suggest and advice.severity == "suggestion" and not advice.title_names_gpus
    return advice.rule, advice.severity, advice.paste, tuple(advice.suggest.items()) if is_same_change else advice.title


def _with_repeats(findings: Sequence[Finding]) -> list[tuple[Finding, list[Finding]]]:
    """Return each finding to show, with the others that repeat it. Of past advice, the worst and longest is shown."""
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(_repeat_key(finding), []).append(finding)
    pairs = []
    for group in groups.values():
        shown = group[0] if group[0].until_s is None else worst_and_longest(group)
        pairs.append((shown, [finding for finding in group if finding is not shown]))
    return pairs


def _is_given_again(past: Finding, current: Finding) -> bool:
    """Return whether advice that has ended is in force again on the same GPUs, and is no less severe now."""
    is_same = (past.advice.rule, past.advice.cause) == (current.advice.rule, current.advice.cause)
    is_again = past.until_s is not None and current.until_s is None and past.gpus == current.gpus != []
    return is_same and is_again and at_least(current.advice.severity, past.advice.severity)


def _entries(session: Session) -> list[_Entry]:
    """Return the session's findings as entries, most important first, each in its longest form."""
    by_section = findings_by_section(merge_alike(session.findings.all))
    entries: list[_Entry] = []
    advised: set[object] = set()
    for section in ("To act on", "Earlier"):
        for finding, repeats in _with_repeats(by_section[section]):
            if current := next((entry for entry in entries if _is_given_again(finding, entry.finding)), None):
                current.repeats += [finding, *repeats]
                continue
            subjects = {subject for one in (finding, *repeats) for subject in subjects_of(one)}
            role: Role = "later" if subjects <= advised else "first"
            if at_least(finding.advice.severity, "warning"):
                role = "fault"
            advised |= subjects
            is_next = role == "later" and section == "To act on"
            entries.append(_Entry(finding, repeats, "After that" if is_next else section, role, "whole"))
    # A remark is of use if it has a step to take, or if there is no advice on its job.
    remarks = [one for one in by_section["Also checked"] if one.advice.action or advised.isdisjoint(subjects_of(one))]
    for finding, repeats in _with_repeats(remarks):
        entries.append(
            _Entry(finding, repeats, "Also checked", "remark", "whole" if finding.advice.action else "title")
        )
    for finding, repeats in _with_repeats(by_section["Not judged yet"]):
        entries.append(_Entry(finding, repeats, "Not judged yet", "waiting", "title"))
    return entries


def _entry_lines(entry: _Entry, session: Session, width: int) -> list[Line]:
    """Draw an entry in its present form, and say whose figures it shows if it stands for several GPUs."""
    finding, own_place = entry.finding, place_of(entry.finding, session)
    is_for_other_gpus = entry.gpus != sorted(finding.gpus)
    place = f"GPU {units.index_ranges(entry.gpus)}" if is_for_other_gpus else own_place
    if entry.form == "hidden":
        return []
    if entry.form == "title":
        if is_for_other_gpus and any(other.advice.title != finding.advice.title for other in entry.repeats):
            other_gpus = [gpu for gpu in entry.gpus if gpu not in finding.gpus]
            place = f"{own_place}; similar: {units.index_ranges(other_gpus)}"
        return summary(finding, width, [(place, "dim")] if place else [])
    if entry.form == "short":
        lines = short_card(finding, session, width, place)
    else:
        lines = (full_card if finding.advice.actionable else card)(finding, session, width, place=place)
    if is_for_other_gpus and finding.advice.actionable:
        lines += wrap_beside_label([(" " * LABEL_WIDTH, "")], f"The figures are those of {own_place}.", width, "dim")
    if past := [other for other in entry.repeats if other.until_s is not None and other.advice.actionable]:
        lines += other_times(past, session, width)
    return lines


def _list_lines(entries: Sequence[_Entry], healthy: list[Line], session: Session, width: int) -> list[Line]:
    """Draw the entries under their sections' titles, with a last line on what was left out.

    The lines on the `healthy` GPUs come first, unless another GPU has a problem.
    """
    sections: list[list[Line]] = []
    for title in SECTIONS:
        lines: list[Line] = []
        follows_whole_card = False
        for entry in entries:
            if entry.section == title and entry.form != "hidden":
                if follows_whole_card:
                    lines.append([])
                lines += _entry_lines(entry, session, width)
                follows_whole_card = entry.form == "whole" and entry.finding.advice.actionable
        sections.append([section_title(title, width), *lines] if lines else [])
    has_problem = any(is_worth_showing(entry.finding) for entry in entries)
    sections.insert(len(sections) if has_problem else 0, healthy)
    hidden = sum(entry.form == "hidden" and entry.finding.advice.actionable for entry in entries)
    left_out = f"Left out: {units.count(hidden, 'suggestion')}. " if hidden else ""
    return stack(*sections, wrap_beside_label([], left_out + MORE_WITH_VERBOSE, width, "dim")).lines


def _healthy_lines(session: Session, width: int) -> list[Line]:
    """Name the GPUs that were kept busy and have no problem, if there are any."""
    gpus = healthy_gpus(session)
    if not gpus:
        return []
    subject = units.gpus_are(gpus, "was", "were") if len(session.tracks) > 1 else "the GPU was"
    return wrap_beside_label([("● ", "good")], f"Healthy: {subject} kept busy, and no fault was found", width)


def short_advice(session: Session, width: int, height: int) -> list[Line]:
    """Return the session's advice in at most `height` lines. Only the titles of warnings can make it longer."""
    entries, healthy = _entries(session), _healthy_lines(session, width)
    if not entries:
        return [NOTHING_TO_ADVISE]
    cuts = ((entry, form) for role, form in _CUTS for entry in reversed(entries) if entry.role == role)
    lines = _list_lines(entries, healthy, session, width)
    for entry, form in cuts:
        if len(lines) <= height:
            break
        entry.form = form
        lines = _list_lines(entries, healthy, session, width)
    return lines
