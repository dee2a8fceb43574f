"""Findings, always in the same parts: seen, do, gain, how sure."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gputop import units
from gputop.advisor.advice import SEVERITIES, Advice
from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.render.lines import Block, Line, Target, cells, cut, ends, labelled, rule, width_of
from gputop.when import date_and_time

SYMBOLS = {"critical": "✖", "warning": "▲", "suggestion": "●", "info": "○"}
TOPICS = {
    "gpu-fault": "Hardware",
    "thermal-throttle": "Heat",
    "power-throttle": "Power",
    "link-degraded": "Link",
    "hang": "Progress",
    "straggler": "Ranks",
    "idle-holder": "Idle",
    "memory-leak": "Leak",
    "memory-pressure": "Memory",
    "input-starved": "Input",
    "pause-overhead": "Pauses",
    "precision": "Precision",
    "batch-size": "Batch size",
    "gpu-downgrade": "GPU",
    "gpu-upgrade": "GPU",
    "power-cap": "Energy",
}
GRADES = {
    "nvml": "from basic readings",
    "counters": "from counters",
    "probe": "from the probe",
    "server": "from its metrics",
}


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """GPUs with no known job are advised on one by one. Those that are told the same are shown as one."""
    groups: dict[object, Finding] = {}
    for finding in findings:
        advice = finding.advice
        general = advice.actionable and not advice.title.startswith("GPU")
        same = advice.rule, advice.severity, tuple(advice.suggest.items()), general or advice.title
        key = id(finding) if finding.job or finding.server else (same, finding.until_s is None)
        first = groups.setdefault(key, finding)
        if first is not finding and set(finding.gpus).isdisjoint(first.gpus):
            groups[key] = first.on(first.devices + finding.devices)
        elif first is not finding:
            groups[id(finding)] = finding
    return list(groups.values())


def is_worth_showing(finding: Finding) -> bool:
    """That a faster card or a thriftier limit exists is worth knowing, but is no reason to flag a healthy job."""
    advice = finding.advice  # a server is told of a faster card only when it is overloaded
    return advice.actionable and (advice.rule not in ("gpu-upgrade", "power-cap") or advice.grade == "server")


def address_of(url: str) -> str:
    return url.rpartition("://")[2].removesuffix("/metrics")


def where(finding: Finding, session: Session) -> str:
    if finding.server and not finding.job:
        return address_of(finding.server) if session.tracks or len(session.servers) > 1 else ""
    if not finding.gpus and (job := session.job(finding.job)):
        return job.root.label if len(session.jobs) > 1 else ""
    return f"GPU {units.index_ranges(finding.gpus)}" if len(session.tracks) > 1 else ""


def _when(finding: Finding, session: Session) -> str:
    span_s = (finding.until_s or session.time_s) - finding.from_s
    span, held = (units.length(seconds, session.origin.interval_unknown) for seconds in (span_s, finding.held_s))
    partly = f", in force for {held} of that" if finding.held_s < 0.8 * span_s - 15 else ""
    if finding.until_s is None:
        return f"advised for the last {span}{partly}" if span_s >= 1 else "just found"
    return period_of(finding.from_s, finding.until_s, session) + partly


def period_of(from_s: float, until_s: float, session: Session) -> str:
    if session.origin.interval_unknown:
        return f"from reading {round(from_s - session.began_s) + 1:,} to {round(until_s - session.began_s) + 1:,}"
    if session.origin.clock_assumed:
        began, ended = (units.elapsed(time_s - session.began_s) for time_s in (from_s, until_s))
        return f"from {began} to {ended} into the log"
    began, ended = (units.clock(time_s, session.host.utc_offset_s) for time_s in (from_s, until_s))
    if session.duration_s >= 86400:
        began = date_and_time(from_s, session.host.utc_offset_s)
    return (
        f"from {began} to {ended}"
        if until_s - from_s < 86400
        else f"from {began} for {units.duration(until_s - from_s)}"
    )


def effects(advice: Advice) -> list[tuple[str, str]]:
    if left := advice.effect.get("time_to_full_s"):
        value, low, high = map(units.duration, left)
        return [("Left", f"~{value}" + f" ({low} to {high})" * (low != high))]
    gains = "speedup" in advice.effect and advice.effect["speedup"].value >= 1
    names = {
        "speedup": ("Gain" if gains else "Speed", "the speed" * gains),
        "cost_factor": ("Cost", "as much to finish"),
        "energy_factor": ("Uses", "the energy"),
        "kv_cache_factor": ("Holds", "the tokens"),
    }
    return [(label, advice.effect[key].as_factor(what)) for key, (label, what) in names.items() if key in advice.effect]


def card(finding: Finding, session: Session, width: int, brief: bool = False, place: str | None = None) -> list[Line]:
    """`brief` keeps each part to one line."""
    advice, place = finding.advice, where(finding, session) if place is None else place
    symbol: Line = [(SYMBOLS[advice.severity] + " ", advice.severity)]
    title = advice.title if advice.actionable else f"{TOPICS[advice.rule]} – {advice.title}"
    lines = labelled(symbol, title, width - cells(place) - 2, "bold" if advice.actionable else "")
    lines[0] = ends(lines[0], [(place, "dim")], width)

    def part(label: str, text: str, style: str = "") -> list[Line]:
        heading: Line = [(f"  {label:<6}", "dim")]
        return [[*heading, (cut(text, width - 8), style)]] if brief else labelled(heading, text, width, style)

    for position, fact in enumerate(advice.evidence[: 1 if brief else None]):
        lines += part("" if position else "Seen", fact)
    if advice.action:
        lines += part("Do", advice.action)
    for code in (advice.paste or "").splitlines()[: 1 if brief else None]:
        lines += part("", code, "code")
    for label, text in effects(advice):
        lines += part(label, text, "bold")
    sure = advice.confidence and f"{advice.confidence} confidence, {GRADES[advice.grade]}"
    if sure and advice.effect and width_of(lines[-1]) + len(sure) + 2 <= width:
        lines[-1] = ends(lines[-1], [(sure, "dim")], width)
    elif sure and not brief:
        lines += part("Sure", sure, "dim")
    return lines


def full_card(finding: Finding, session: Session, width: int, place: str | None = None) -> list[Line]:
    lines = card(finding, session, width, place=place)
    if finding.advice.actionable or finding.until_s is not None:
        lines += labelled([("  When  ", "dim")], _when(finding, session), width, "dim")
    return lines


def summary(finding: Finding, width: int, aside: Line) -> list[Line]:
    """The topic and the title, with `aside` at the right of the first line."""
    advice = finding.advice
    topic = (f" {TOPICS[advice.rule]:<12}", "bold" if advice.actionable else "dim")
    label = [(SYMBOLS[advice.severity], advice.severity), topic]
    lines = labelled(label, advice.title, width - width_of(aside) - bool(aside), "" if advice.actionable else "dim")
    return [ends(lines[0], aside, width), *lines[1:]]


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """One reason often holds back several rules."""
    kept: dict[object, Finding] = {}
    for finding in findings:
        kept.setdefault(
            id(finding) if finding.advice.actionable else (finding.advice.title, finding.server, *finding.gpus), finding
        )
    return list(kept.values())


def in_focus(session: Session, gpus: Sequence[int]) -> list[Finding]:
    """What to act on, the selection's first within a severity; then the remarks on the selection."""

    def elsewhere(finding: Finding) -> bool:
        if finding.server and not finding.gpus:
            return False
        return bool(gpus or finding.gpus) and set(gpus).isdisjoint(finding.gpus)

    findings = [f for f in merged(session.findings.current) if f.advice.actionable or not elsewhere(f)]
    return sorted(
        findings,
        key=lambda f: (
            SEVERITIES.index(f.advice.severity),
            not is_worth_showing(f),
            elsewhere(f) and f.advice.severity != "critical",
        ),
    )


def advice_pane(session: Session, gpus: Sequence[int], width: int, height: int) -> Block:
    """Full cards while there is room to name what comes after them, and then a line each."""
    findings = in_focus(session, gpus)
    titles = Counter(finding.advice.title for finding in findings)
    findings = without_repeats(findings)
    actionable = unshown = sum(finding.advice.actionable for finding in findings)
    lines = [rule("Advice", width)]
    for finding in findings:
        room, place = height - len(lines), where(finding, session)
        forms = [summary(finding, width, [(place, "dim")] if place else [])]
        if finding.advice.actionable:
            brief = card(finding, session, width, brief=True)
            forms = [[*card(finding, session, width), []], [*brief, []], *forms]
            forms = [form for form in forms if len(form) + 2 * (unshown - 1) <= room] or forms[-1:]
            if len(lines) == 1 and len(forms) == 1 and room >= 3:  # the first keeps its parts, gain included
                forms = [[*brief[:-1][: room - 1], brief[-1]]]
        elif titles[finding.advice.title] > 1:
            forms = [labelled([("○ ", "info")], finding.advice.title, width, "dim")]
        if len(forms[0]) > room and len(lines) > 1:
            break
        lines += forms[0]
        unshown -= finding.advice.actionable
    if unshown:
        lines[0] = rule("Advice", width, f"{actionable - unshown} of {actionable}")
    if not findings:
        why = "the GPU is not at work" if session.tracks else "no job is stepping"
        lines.append([(f"  Nothing to advise on: {why}.", "dim")])
    lines = (lines if lines[-1] else lines[:-1])[:height]
    return Block(lines, [Target(0, 0, width, len(lines), "show", "advice")])
