"""Findings as cards and as the advice pane. A card says what was seen, what to do, the gain, and how sure that is."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from gputop import units
from gputop.advisor.advice import SEVERITIES, Advice
from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.render.lines import (
    Block,
    Line,
    MouseTarget,
    cell_count,
    left_and_right,
    section_title,
    truncate,
    width_of,
    wrap_beside_label,
)
from gputop.rule_list import RULES
from gputop.when import date_and_time

SYMBOLS = {"critical": "✖", "warning": "▲", "suggestion": "●", "info": "○"}
GRADES = {
    "nvml": "from basic readings",
    "counters": "from counters",
    "probe": "from the probe",
    "server": "from its metrics",
}
MOSTLY_HELD_SHARE = 0.8  # of its span: advice that held for less came and went
HOLD_SLACK_S = 15  # a finding is confirmed and withdrawn with a delay, which does not count as coming and going
LABEL_WIDTH = len("  Seen  ")
TOPIC_WIDTH = 12
ROWS_PER_SUMMARY = 2  # kept free in the pane for each finding that is still to come
MIN_CARD_ROWS = 3


def _merge_key(finding: Finding) -> Hashable:
    """Return a key that is equal for findings which give the same advice to GPUs with no known job."""
    if finding.job or finding.server:
        return id(finding)
    advice = finding.advice
    # The titles of one piece of advice may differ in their figures. Remarks, and titles that name GPUs, must be equal.
    title = advice.title if advice.title_names_gpus or not advice.actionable else None
    return advice.rule, advice.severity, tuple(advice.suggest.items()), title, finding.until_s is None


def merge_alike(findings: Iterable[Finding]) -> list[Finding]:
    """Join the findings that give the same advice to different GPUs. GPUs with no known job are judged one by one."""
    by_key: dict[Hashable, Finding] = {}
    for finding in findings:
        key = _merge_key(finding)
        earlier = by_key.get(key)
        if earlier is None:
            by_key[key] = finding
        elif set(finding.gpus).isdisjoint(earlier.gpus):
            by_key[key] = earlier.on(earlier.devices + finding.devices)
        else:  # the same advice for the same GPU at another time stays apart
            by_key[id(finding)] = finding
    return list(by_key.values())


def is_worth_showing(finding: Finding) -> bool:
    """Return whether a finding should flag its job. An optional trade-off, such as a faster card, should not."""
    advice = finding.advice
    server_is_overloaded = advice.grade == "server"  # only then is a server offered a faster card
    return advice.actionable and (not RULES[advice.rule].is_optional or server_is_overloaded)


def address_of(url: str) -> str:
    """Return a server's host and port, without the scheme and `/metrics`."""
    return url.rpartition("://")[2].removesuffix("/metrics")


def place_of(finding: Finding, session: Session) -> str:
    """Name the server, job or GPUs that a finding is about. Return nothing if the session has only that one."""
    if finding.server and not finding.job:
        return address_of(finding.server) if session.tracks or len(session.servers) > 1 else ""
    if not finding.gpus and (job := session.job(finding.job)):
        return job.root.label if len(session.jobs) > 1 else ""
    return f"GPU {units.index_ranges(finding.gpus)}" if len(session.tracks) > 1 else ""


def part_time_note(held_s: float, span_s: float, counts_readings: bool) -> str:
    """Return ", in force for 2 min of that" for advice that came and went during its span, and otherwise nothing."""
    if held_s >= MOSTLY_HELD_SHARE * span_s - HOLD_SLACK_S:
        return ""
    return f", in force for {units.length(held_s, counts_readings)} of that"


def _when(finding: Finding, session: Session) -> str:
    """Write how long a current finding has held, or the period of one that has ended."""
    counts_readings = session.origin.interval_unknown
    span_s = (finding.until_s or session.time_s) - finding.from_s
    note = part_time_note(finding.held_s, span_s, counts_readings)
    if finding.until_s is not None:
        return period_of(finding.from_s, finding.until_s, session) + note
    return f"advised for the last {units.length(span_s, counts_readings)}{note}" if span_s >= 1 else "just found"


def period_of(from_s: float, until_s: float, session: Session) -> str:
    """Write a period in the best terms that the session has: clock times, time into the log, or reading numbers."""
    if session.origin.interval_unknown:
        return f"from reading {round(from_s - session.began_s) + 1:,} to {round(until_s - session.began_s) + 1:,}"
    if session.origin.clock_assumed:
        began, ended = (units.elapsed(time_s - session.began_s) for time_s in (from_s, until_s))
        return f"from {began} to {ended} into the log"
    offset_s = session.host.utc_offset_s
    began = date_and_time(from_s, offset_s) if session.duration_s >= units.DAY_S else units.clock(from_s, offset_s)
    if until_s - from_s >= units.DAY_S:
        return f"from {began} for {units.duration(until_s - from_s)}"
    return f"from {began} to {units.clock(until_s, offset_s)}"


def effects(advice: Advice) -> list[tuple[str, str]]:
    """Return what the advice predicts as (label, text) pairs, such as ("Gain", "~2.1× the speed (1.5 to 2.6)")."""
    effect = advice.effect
    if time_left := effect.get("time_to_full_s"):
        likely, low, high = map(units.duration, time_left)
        return [("Left", f"~{likely}" if low == high else f"~{likely} ({low} to {high})")]
    pairs = []
    if speedup := effect.get("speedup"):
        pairs.append(
            ("Gain", speedup.as_factor("the speed")) if speedup.value >= 1 else ("Speed", speedup.as_factor(""))
        )
    for key, label, quantity in (
        ("cost_factor", "Cost", "as much to finish"),
        ("energy_factor", "Uses", "the energy"),
        ("kv_cache_factor", "Holds", "the tokens"),
    ):
        if key in effect:
            pairs.append((label, effect[key].as_factor(quantity)))
    return pairs


def card_title(advice: Advice) -> str:
    """Return the title of a card. A mere remark, such as "Not the limit", needs its topic in front."""
    return advice.title if advice.actionable else f"{RULES[advice.rule].topic} – {advice.title}"


def confidence_text(advice: Advice) -> str:
    """Write how sure the advice is and what it rests on, or nothing if it does not say."""
    return f"{advice.confidence} confidence, {GRADES[advice.grade]}" if advice.confidence else ""


def _card_rows(advice: Advice, brief: bool) -> list[tuple[str, str, str]]:
    """Return the label, text and style of each row under a card's title. `brief` keeps one fact and one code line."""
    limit = 1 if brief else None
    rows = [("" if position else "Seen", fact, "") for position, fact in enumerate(advice.evidence[:limit])]
    if advice.action:
        rows.append(("Do", advice.action, ""))
    rows += [("", code, "code") for code in (advice.paste or "").splitlines()[:limit]]
    return rows + [(label, text, "bold") for label, text in effects(advice)]


def _card_label(label: str) -> Line:
    return [(f"  {label}".ljust(LABEL_WIDTH), "dim")]


def card(finding: Finding, session: Session, width: int, brief: bool = False, place: str | None = None) -> list[Line]:
    """Return a finding's card. `brief` cuts each row to one line, and `place` replaces the label at the top right."""
    advice = finding.advice
    if place is None:
        place = place_of(finding, session)
    symbol: Line = [(SYMBOLS[advice.severity] + " ", advice.severity)]
    lines = wrap_beside_label(
        symbol, card_title(advice), width - cell_count(place) - 2, "bold" if advice.actionable else ""
    )
    lines[0] = left_and_right(lines[0], [(place, "dim")], width)
    for label, text, style in _card_rows(advice, brief):
        if brief:
            lines.append([*_card_label(label), (truncate(text, width - LABEL_WIDTH), style)])
        else:
            lines += wrap_beside_label(_card_label(label), text, width, style)
    if confidence := confidence_text(advice):
        fits_beside_effect = advice.effect and width_of(lines[-1]) + len(confidence) + 2 <= width
        if fits_beside_effect:
            lines[-1] = left_and_right(lines[-1], [(confidence, "dim")], width)
        elif not brief:
            lines += wrap_beside_label(_card_label("Sure"), confidence, width, "dim")
    return lines


def full_card(finding: Finding, session: Session, width: int, place: str | None = None) -> list[Line]:
    """Return a finding's card with a last row that says when it held. A current remark gets no such row."""
    lines = card(finding, session, width, place=place)
    if finding.advice.actionable or finding.until_s is not None:
        lines += wrap_beside_label(_card_label("When"), _when(finding, session), width, "dim")
    return lines


def summary(finding: Finding, width: int, aside: Line) -> list[Line]:
    """Return a finding as only its topic and title, with `aside` at the right of the first line."""
    advice = finding.advice
    topic = (f" {RULES[advice.rule].topic:<{TOPIC_WIDTH}}", "bold" if advice.actionable else "dim")
    label = [(SYMBOLS[advice.severity], advice.severity), topic]
    text_width = width - width_of(aside) - 1 if aside else width
    first, *rest = wrap_beside_label(label, advice.title, text_width, "" if advice.actionable else "dim")
    return [left_and_right(first, aside, width), *rest]


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Keep only the first of equal remarks about the same GPUs: one reason often stops several rules from judging."""
    kept: dict[Hashable, Finding] = {}
    for finding in findings:
        key = id(finding) if finding.advice.actionable else (finding.advice.title, finding.server, *finding.gpus)
        kept.setdefault(key, finding)
    return list(kept.values())


def _is_about_other_gpus(finding: Finding, gpus: Sequence[int]) -> bool:
    """Return whether a finding concerns none of the selected `gpus`. One about a server on no known GPU never does."""
    if not finding.gpus:
        return bool(gpus) and not finding.server
    return set(gpus).isdisjoint(finding.gpus)


def findings_for_pane(session: Session, gpus: Sequence[int]) -> list[Finding]:
    """Return the current findings for the advice pane: all advice to act on, and the remarks on the selected `gpus`.

    The most severe come first. Within a severity below critical, those about the selected GPUs do.
    """

    def order(finding: Finding) -> tuple[int, bool, bool]:
        severity = finding.advice.severity
        can_wait = severity != "critical" and _is_about_other_gpus(finding, gpus)
        return SEVERITIES.index(severity), not is_worth_showing(finding), can_wait

    findings = merge_alike(session.findings.current)
    return sorted((f for f in findings if f.advice.actionable or not _is_about_other_gpus(f, gpus)), key=order)


def _summary_with_place(finding: Finding, session: Session, width: int) -> list[Line]:
    """Return a finding's topic and title, with its GPUs, job or server named at the right."""
    place = place_of(finding, session)
    return summary(finding, width, [(place, "dim")] if place else [])


def _largest_form(
    finding: Finding, session: Session, width: int, rows_left: int, rows_reserved: int, is_first: bool
) -> list[Line]:
    """Return the fullest form of a piece of advice that leaves `rows_reserved` free: card, brief card or summary."""
    room = rows_left - rows_reserved
    full = card(finding, session, width)
    if len(full) < room:
        return [*full, []]
    brief = card(finding, session, width, brief=True)
    if len(brief) < room:
        return [*brief, []]
    if is_first and rows_left >= MIN_CARD_ROWS:  # the top advice stays a card, and keeps its last row: the gain
        *upper_rows, last_row = brief
        return [*upper_rows[: rows_left - 1], last_row]
    return _summary_with_place(finding, session, width)


def _pane_body(session: Session, findings: list[Finding], width: int, height: int) -> tuple[list[Line], int]:
    """Return the lines of as many findings as fit in `height`, and how many pieces of advice did not fit."""
    title_counts = Counter(finding.advice.title for finding in findings)
    advice_left = sum(finding.advice.actionable for finding in findings)
    lines: list[Line] = []
    for finding in without_repeats(findings):
        rows_left = height - len(lines)
        if finding.advice.actionable:
            rows_reserved = ROWS_PER_SUMMARY * (advice_left - 1)
            form = _largest_form(finding, session, width, rows_left, rows_reserved, is_first=not lines)
        elif title_counts[finding.advice.title] > 1:  # a remark that several rules make has no one topic
            form = wrap_beside_label([("○ ", "info")], finding.advice.title, width, "dim")
        else:
            form = _summary_with_place(finding, session, width)
        if lines and len(form) > rows_left:
            break
        lines += form
        if finding.advice.actionable:
            advice_left -= 1
    return lines, advice_left


def advice_pane(session: Session, gpus: Sequence[int], width: int, height: int) -> Block:
    """Return the titled pane of current findings, in at most `height` lines. `gpus` are the selected ones."""
    findings = findings_for_pane(session, gpus)
    body, left_out = _pane_body(session, findings, width, height - 1)
    if not findings:
        why = "the GPU is not in use" if session.tracks else "no job is running steps"
        body = [[(f"  Nothing to advise on: {why}.", "dim")]]
    elif not body[-1]:
        body.pop()  # the blank line after the last card
    total = sum(finding.advice.actionable for finding in findings)
    title = section_title("Advice", width, f"{total - left_out} of {total}" if left_out else "")
    lines = [title, *body][:height]
    return Block(lines, [MouseTarget(0, 0, width, len(lines), "show", "advice")])
