"""Draw findings as cards and as the advice pane.

A finding is one rule's advice about a job or GPU, with the time for which it held. One that needs no action is a
remark. A card is a few lines of text: what was seen, what to do, the gain, and how sure that is.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from gputop import units
from gputop.advisor.advice import SEVERITIES, Advice, at_least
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
EVIDENCE_SOURCES = {
    "nvml": "from basic readings",
    "counters": "from counters",
    "job": "from the job's settings, output or stacks",
    "probe": "from the probe",
    "server": "from its metrics",
}
MOSTLY_HELD_SHARE = 0.8  # of its span: advice that held for less came and went
CONFIRMATION_DELAY_S = 15  # a finding is confirmed and withdrawn with a delay, which does not count as coming and going
SAME_TIME_S, SAME_TIME_SHARE = 60, 0.25  # findings that begin and end within either of these are of one event
LABEL_WIDTH = len("  Seen  ")
TOPIC_WIDTH = 12
ROWS_PER_SUMMARY = 2  # kept free in the pane for each finding that is still to come
MIN_CARD_ROWS = 3


def _merge_key(finding: Finding) -> Hashable:
    """Return a key that is equal for findings which give the same advice, and so can be shown as one.

    Only findings about GPUs with no known job are merged. One about a job or a server gets a unique key.
    """
    if finding.job or finding.server:
        return id(finding)
    advice = finding.advice
    # The same advice may quote different figures for each GPU, so its title is usually left out of the key.
    titles_must_match = advice.title_names_gpus or not advice.actionable
    title = advice.title if titles_must_match else None
    is_current = finding.until_s is None
    return advice.rule, advice.severity, tuple(advice.suggest.items()), title, is_current


def _are_separate_troubles(one: Finding, other: Finding) -> bool:
    """Return whether two warnings or idle spells differ in figures and in time, so that merging would hide one."""
    is_trouble = at_least(one.advice.severity, "warning") or one.advice.sums_since_s is not None
    slack_s = max(SAME_TIME_S, SAME_TIME_SHARE * max(one.held_s, other.held_s))
    apart_s = max(abs(one.from_s - other.from_s), abs((one.until_s or 0) - (other.until_s or 0)))
    return is_trouble and one.advice.title != other.advice.title and apart_s > slack_s


def merge_alike(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the findings that give the same advice to different GPUs into one that lists all those GPUs.

    Such repeats arise because GPUs with no known job are analysed one by one.
    """
    by_key: dict[Hashable, Finding] = {}
    for finding in findings:
        key = _merge_key(finding)
        earlier = by_key.get(key)
        if earlier is None:
            by_key[key] = finding
        elif set(finding.gpus).isdisjoint(earlier.gpus) and not _are_separate_troubles(earlier, finding):
            by_key[key] = merged = earlier.on(earlier.devices + finding.devices)
            whose = f"these figures are those of GPU {earlier.gpus[0]}"
            if finding.advice.title != earlier.advice.title and whose not in earlier.advice.evidence:
                merged.advice = earlier.advice._replace(evidence=(*earlier.advice.evidence, whose))
        else:  # advice about another time stays apart
            by_key[id(finding)] = finding
    return list(by_key.values())


def is_worth_showing(finding: Finding) -> bool:
    """Return whether a finding is a problem that should flag its job, and not just an optional trade-off."""
    advice = finding.advice
    # Optional advice that rests on an inference server's metrics is given only when that server is overloaded.
    server_is_overloaded = advice.grade == "server"
    return advice.actionable and (not RULES[advice.rule].is_optional or server_is_overloaded)


def address_of(url: str) -> str:
    """Return a server's host and port, without the scheme and `/metrics`."""
    return url.rpartition("://")[2].removesuffix("/metrics")


def place_of(finding: Finding, session: Session) -> str:
    """Name the server, job or GPUs that a finding is about, or return "" if gputop is watching no others."""
    if finding.server and not finding.job:
        return address_of(finding.server) if session.tracks or len(session.servers) > 1 else ""
    if not finding.gpus and (job := session.job(finding.job)):
        return job.root.label if len(session.jobs) > 1 else ""
    return f"GPU {units.index_ranges(finding.gpus)}" if len(session.tracks) > 1 else ""


def part_time_note(held_s: float, span_s: float, counts_readings: bool) -> str:
    """Return a note such as ", in force for 2 min of that", or "" if the advice applied for most of its span.

    Advice that came and went applied for only `held_s` of the `span_s` from its start to its end. `counts_readings` is
    for a log with no clock, whose times are numbers of readings.
    """
    if held_s >= MOSTLY_HELD_SHARE * span_s - CONFIRMATION_DELAY_S:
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
    """Return the advice's title. One that needs no action, such as "Not the limit", gets its rule's topic in front."""
    return advice.title if advice.actionable else f"{RULES[advice.rule].topic} – {advice.title}"


def confidence_text(advice: Advice) -> str:
    """Write how sure the advice is and what it rests on, or nothing if it does not say."""
    return f"{advice.confidence} confidence, {EVIDENCE_SOURCES[advice.grade]}" if advice.confidence else ""


def _card_rows(advice: Advice, brief: bool) -> list[tuple[str, str, str]]:
    """Return the label, text and style of each row under the advice's title: the evidence, action, code and effects.

    `brief` keeps only the first piece of evidence and the first line of code.
    """
    limit = 1 if brief else None
    rows = [("" if position else "Seen", fact, "") for position, fact in enumerate(advice.evidence[:limit])]
    if advice.action:
        rows.append(("Do", advice.action, ""))
    for position, code in enumerate((advice.paste or "").splitlines()[:limit]):
        rows.append(("" if position or advice.action else "Do", code, "code"))
    return rows + [(label, text, "bold") for label, text in effects(advice)]


def _card_label(label: str) -> Line:
    return [(f"  {label}".ljust(LABEL_WIDTH), "dim")]


def card(finding: Finding, session: Session, width: int, brief: bool = False, place: str | None = None) -> list[Line]:
    """Return the lines that present a finding: its title, evidence, action, predicted effect and confidence.

    `brief` cuts each row to one line. `place`, such as "GPU 0-3", replaces the label at the top right.
    """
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
    """Return a piece of advice in full, as lines of text. `place`, such as "GPU 0-3", labels it.

    A last row says when it applied. That row is left out for a remark that still holds.
    """
    lines = card(finding, session, width, place=place)
    if finding.advice.actionable or finding.until_s is not None:
        lines += wrap_beside_label(_card_label("When"), _when(finding, session), width, "dim")
    return lines


def short_card(finding: Finding, session: Session, width: int, place: str) -> list[Line]:
    """Return a card without its evidence. Where the code to paste is the whole action, the words are left out too."""
    advice, shorter = finding.advice, finding.on(finding.devices)
    code_says_it_all = RULES[advice.rule].is_free_change and advice.paste and not advice.changes_results
    shorter.advice = advice._replace(evidence=(), action=None if code_says_it_all else advice.action)
    return (card if finding.until_s is None else full_card)(shorter, session, width, place=place)


def summary(finding: Finding, width: int, aside: Line) -> list[Line]:
    """Return a finding as only its topic and title, with `aside` at the right of the first line."""
    advice = finding.advice
    topic = (f" {RULES[advice.rule].topic:<{TOPIC_WIDTH}}", "bold" if advice.actionable else "dim")
    label = [(SYMBOLS[advice.severity], advice.severity), topic]
    text_width = width - width_of(aside) - 3 if aside else width
    first, *rest = wrap_beside_label(label, advice.title, text_width, "" if advice.actionable else "dim")
    return [left_and_right(first, aside, width), *rest]


def without_repeats(findings: Iterable[Finding]) -> list[Finding]:
    """Drop each informational finding that repeats an earlier one's title for the same GPUs. Keep all real advice.

    Several rules often report the same thing, such as "Not judged while the job is hung".
    """
    kept: dict[Hashable, Finding] = {}
    for finding in findings:
        key = id(finding) if finding.advice.actionable else (finding.advice.title, finding.server, *finding.gpus)
        kept.setdefault(key, finding)
    return list(kept.values())


def _is_about_other_gpus(finding: Finding, gpus: Sequence[int]) -> bool:
    """Return whether a finding is unrelated to the selected `gpus`.

    One that names no GPU is unrelated whenever some are selected, unless it is about an inference server.
    """
    if not finding.gpus:
        return bool(gpus) and not finding.server
    return set(gpus).isdisjoint(finding.gpus)


def findings_for_pane(session: Session, gpus: Sequence[int]) -> list[Finding]:
    """Return the current findings for the advice pane: all that need action, and the rest only on the selected `gpus`.

    The most severe come first. Within a severity, problems come before optional trade-offs and then, unless they are
    critical, those about the selected GPUs come before the others.
    """

    def order(finding: Finding) -> tuple[int, bool, bool]:
        severity = finding.advice.severity
        can_wait = severity != "critical" and _is_about_other_gpus(finding, gpus)
        return SEVERITIES.index(severity), not is_worth_showing(finding), can_wait

    findings = merge_alike(session.findings.current)
    shown = [finding for finding in findings if finding.advice.actionable or not _is_about_other_gpus(finding, gpus)]
    return sorted(shown, key=order)


def _summary_with_place(finding: Finding, session: Session, width: int) -> list[Line]:
    """Return a finding's topic and title, with its GPUs, job or server named at the right."""
    place = place_of(finding, session)
    return summary(finding, width, [(place, "dim")] if place else [])


def _largest_form(
    finding: Finding, session: Session, width: int, rows_left: int, rows_reserved: int, is_first: bool
) -> list[Line]:
    """Draw a finding as fully as it fits in `rows_left`, with `rows_reserved` kept free for later findings.

    The forms are the full text, one line for each of its parts, or only the title.
    """
    room = rows_left - rows_reserved
    full = card(finding, session, width)
    if len(full) < room:
        return [*full, []]
    brief = card(finding, session, width, brief=True)
    if len(brief) < room:
        return [*brief, []]
    if is_first and rows_left >= MIN_CARD_ROWS:  # the top advice is cut instead, but keeps its last row: the gain
        *upper_rows, last_row = brief
        return [*upper_rows[: rows_left - 1], last_row]
    return _summary_with_place(finding, session, width)


def _pane_body(session: Session, findings: list[Finding], width: int, height: int) -> tuple[list[Line], int]:
    """Return the lines of as many findings as fit in `height`, and how many pieces of advice did not fit."""
    title_counts = Counter(finding.advice.title for finding in findings)
    actionable_not_drawn = sum(finding.advice.actionable for finding in findings)
    lines: list[Line] = []
    for finding in without_repeats(findings):
        rows_left = height - len(lines)
        if finding.advice.actionable:
            rows_reserved = ROWS_PER_SUMMARY * (actionable_not_drawn - 1)
            form = _largest_form(finding, session, width, rows_left, rows_reserved, is_first=not lines)
        elif title_counts[finding.advice.title] > 1:  # several rules say this, so no one rule's topic is shown
            form = wrap_beside_label([("○ ", "info")], finding.advice.title, width, "dim")
        else:
            form = _summary_with_place(finding, session, width)
        if lines and len(form) > rows_left:
            break
        lines += form
        if finding.advice.actionable:
            actionable_not_drawn -= 1
    return lines, actionable_not_drawn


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
