"""Findings, always in the same parts: seen, do, gain, how sure."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gputop import units
from gputop.advisor.advice import Advice
from gputop.advisor.findings import Finding
from gputop.advisor.session import Session
from gputop.draw.lines import Block, Line, Target, cells, ends, fit, labelled, rule, wrap

SYMBOLS = {"critical": "✖", "warning": "▲", "suggestion": "●", "info": "○"}
TOPICS = {
    "memory-pressure": "Memory",
    "input-starved": "Input",
    "precision": "Precision",
    "batch-size": "Batch size",
    "gpu-downgrade": "GPU",
    "gpu-upgrade": "GPU",
}
_GRADES = {"nvml": "from basic readings", "counters": "from counters"}


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """GPUs with no known job are advised on one by one. Those that are told the same are shown as one."""
    groups: dict[object, Finding] = {}
    for finding in findings:
        advice = finding.advice
        same = advice.rule, advice.severity, tuple(advice.suggest.items()), advice.actionable or advice.title
        key = id(finding) if finding.job else (same, finding.until_s is None)
        first = groups.setdefault(key, finding)
        if first is not finding and set(finding.gpus).isdisjoint(first.gpus):
            groups[key] = replace(first, devices=first.devices + finding.devices)
        elif first is not finding:
            groups[id(finding)] = finding
    return list(groups.values())


def where(finding: Finding, session: Session) -> str:
    return f"GPU {units.index_ranges(finding.gpus)}" if len(session.tracks) > 1 else ""


def _when(finding: Finding, session: Session) -> str:
    if finding.until_s is None:
        return f"for {units.duration(session.time_s - finding.from_s)}"
    began, ended = (units.elapsed(time_s - session.began_s) for time_s in (finding.from_s, finding.until_s))
    return f"from {began} to {ended} into the session; ended"


def _gain(advice: Advice) -> tuple[str, str] | None:
    if left := advice.effect.get("time_to_full_s"):
        return "Left", f"~{units.duration(left.value)} ({units.duration(left.low)} to {units.duration(left.high)})"
    names = {"speedup": "the speed", "cost_factor": "the cost"}
    parts = [advice.effect[key].as_factor(name) for key, name in names.items() if key in advice.effect]
    return ("Gain", ", ".join(parts)) if parts else None


def card(finding: Finding, session: Session, width: int, brief: bool = False) -> list[Line]:
    """`brief` keeps each part to one line."""
    advice, place = finding.advice, where(finding, session)
    symbol: Line = [(SYMBOLS[advice.severity] + " ", advice.severity)]
    title = advice.title if advice.actionable else f"{TOPICS[advice.rule]} – {advice.title}"
    lines = labelled(symbol, title, width - cells(place) - 2, "bold" if advice.actionable else "")
    lines[0] = ends(lines[0], [(place, "dim")], width)

    def part(label: str, text: str, style: str = "") -> list[Line]:
        heading: Line = [(f"  {label:<6}", "dim")]
        return [fit([*heading, (text, style)], width)] if brief else labelled(heading, text, width, style)

    for position, fact in enumerate(advice.evidence[: 1 if brief else None]):
        lines += part("" if position else "Seen", fact)
    if advice.action and not (brief and advice.paste):
        lines += part("Do", advice.action)
    if advice.paste:
        lines += part("Do" if brief else "", advice.paste, "code")
    gain, sure = _gain(advice), advice.confidence and f"{advice.confidence} confidence, {_GRADES[advice.grade]}"
    if gain and sure and len(gain[1]) + len(sure) + 10 <= width:
        lines.append(ends([(f"  {gain[0]:<6}", "dim"), (gain[1], "bold")], [(sure, "dim")], width))
    elif gain:
        lines += part(*gain, "bold") + (part("Sure", sure, "dim") if sure and not brief else [])
    return lines


def full_card(finding: Finding, session: Session, width: int) -> list[Line]:
    lines = card(finding, session, width)
    if finding.advice.actionable or finding.until_s is not None:
        lines += labelled([("  When  ", "dim")], _when(finding, session), width, "dim")
    return lines


def summary(finding: Finding, session: Session, width: int, wrapped: bool = False) -> list[Line]:
    """The topic and the title."""
    advice = finding.advice
    label: Line = [
        (SYMBOLS[advice.severity], advice.severity),
        (f" {TOPICS[advice.rule]:<11}", "bold" if advice.actionable else "dim"),
    ]
    speedup = advice.effect.get("speedup") if advice.actionable and "catalog_id" not in advice.suggest else None
    style = "" if advice.actionable else "dim"
    if not wrapped:
        return [ends([*label, (advice.title, style)], [(where(finding, session), "dim")], width)]
    gain = speedup.as_factor() if speedup else ""
    lines = labelled(label, advice.title, width - len(gain) - bool(gain), style)
    lines[0] = ends(lines[0], [(gain, "bold")] if gain else [], width)
    if advice.actionable and advice.paste:
        lines += [[(" " * 13, ""), (row, "code")] for row in wrap(advice.paste, width - 13)]
    return lines


def in_focus(session: Session, gpus: Sequence[int]) -> list[Finding]:
    """What to act on, the selection's first within a severity; then the remarks on the selection."""
    findings = merged(session.findings.current)
    mine = [finding for finding in findings if not set(gpus).isdisjoint(finding.gpus)]
    actionable = [finding for finding in findings if finding.advice.actionable]
    actionable.sort(key=lambda finding: (list(SYMBOLS).index(finding.advice.severity), finding not in mine))
    return actionable + [finding for finding in mine if not finding.advice.actionable]


def advice_pane(session: Session, gpus: Sequence[int], width: int, height: int) -> Block:
    findings = in_focus(session, gpus)
    actionable = [finding for finding in findings if finding.advice.actionable]
    lines: list[Line] = []
    shown, room = 0, height - 1
    for finding in actionable:
        full = card(finding, session, width)
        left = room - len(lines) - (len(actionable) - shown - 1)
        if len(full) > left and shown:
            break
        lines += full if len(full) <= left else card(finding, session, width, brief=True)[:room]
        shown += 1
        if room - len(lines) > len(findings) - shown > 0:
            lines.append([])
    remarks = {finding.advice.title for finding in findings[shown:]}
    if len(remarks) == 1 and len(findings) - shown > 1 and shown == len(actionable):  # one reason for every rule
        lines += labelled([("○ ", "info")], remarks.pop(), width, "dim")
    else:
        for position, finding in enumerate(findings[shown:], start=shown):
            rows = summary(finding, session, width, wrapped=not finding.advice.actionable)
            fits = len(lines) + len(rows) + len(findings) - position - 1 <= room
            lines += rows if fits else summary(finding, session, width)
            shown += finding.advice.actionable and len(lines) <= room
    note = f"{shown} of {len(actionable)}" if shown < len(actionable) else ""
    lines = [rule("Advice", width, note), *(lines or [[("  Nothing runs here to advise on.", "dim")]])][:height]
    return Block(lines, [Target(0, 0, width, len(lines), "show", "advice")])
