"""`gputop diff` as text: the verdict, the figures, and then what lies behind them."""

from collections.abc import Sequence

from gputop import units
from gputop.commands.diff.changes import MARGIN, Change
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import DATA_WAIT, JOINT_LEVEL, MAIN_RISK, PAUSED
from gputop.commands.diff.verdict import caveat_of, verdict_of
from gputop.privacy.redact import printable
from gputop.render.advice import SYMBOLS
from gputop.render.job_settings import in_words
from gputop.render.lines import Line, labelled, rule, stack, width_of
from gputop.render.terminal import PROSE_WIDTH, fact_lines, table
from gputop.render.text_report import totals

STRETCHES_SHOWN = 3
SMALL = 4  # times a figure's resolution: a share of less than this means nothing
_HEADLINES = {
    "better": ("● B is better than A", "good"),
    "worse": ("▲ B is worse than A", "warning"),
    "same": ("○ B is the same as A", ""),
    "inconclusive": ("○ Inconclusive", ""),
}


def diff_text(seen: Comparison, files: Sequence[str], width: int) -> list[Line]:
    width = min(width, PROSE_WIDTH)
    runs = list(zip("AB", (seen.a, seen.b), files))
    simulated = " and ".join(name for name, run, _ in runs if run.origin.simulated)
    banner: list[Line] = [[(" SIMULATED ", "banner"), (f" {simulated}: not measured", "dim")]] if simulated else []
    notes = [
        line
        for note in dict.fromkeys((*seen.a.notes, *seen.b.notes))
        for whose in [" and ".join(name for name, run, _ in runs if note in run.notes)]
        for line in labelled([(f"Note on {whose}: ", "warning")], printable(note), width)
    ]
    compared = [line for name, run, file in runs for line in _run(name, run, file, width)]
    return stack(
        [*banner, *_verdict(seen, width)],
        _figures(seen, width),
        _section("Set-up", _setup(seen, width), width),
        _section("Advice", _advice(seen, width), width),
        _section("Compared", compared, width),
        notes,
    ).lines


def _section(title: str, lines: list[Line], width: int) -> list[Line]:
    return [rule(title, width), *lines] if lines else []


def _verdict(seen: Comparison, width: int) -> list[Line]:
    verdict = verdict_of(seen)
    headline, style = _HEADLINES[verdict.word]
    parts = {"Seen": verdict.grounds, "If": verdict.assumes, "Mind": caveat_of(seen), "Do": verdict.next_step}
    facts = fact_lines(((f"  {label}", text) for label, text in parts.items()), 8, width)
    return [[(headline, f"bold {style}")], *facts]


def _signed(share: float) -> str:
    pct = round(100 * share, 1) + 0.0
    return f"{pct:+,.{int(abs(pct) < 99.95)}f}" if pct else "0.0"


def _row(change: Change) -> list[str]:
    metric, share = change.metric, change.share
    values = [
        "~" * (rough and value is not None) + metric.show(value)
        for rough, value in zip(change.estimated, (change.a, change.b))
    ]
    moved = span = ""
    if metric in (DATA_WAIT, PAUSED) and change.a is not None and change.b is not None:
        moved = f"{_signed((change.b - change.a) / 100)} pt"
    elif share is not None and (change.a or 0) > SMALL * metric.resolution:
        moved = f"{_signed(share)}%"
        span = "{} to {}%".format(*map(_signed, change.relative)) if change.relative else ""
        span = "" if span.startswith(f"{moved[:-1]} to {moved}") else span  # a constant
    call = {1: "↑ higher", -1: "↓ lower"}.get(change.direction, "  same" if change.call == "unchanged" else "  unsure")
    return [metric.label, *values, moved, span, "" if change.a is None or change.b is None else call]


def _with_its_part(change: Change) -> list[Change]:
    if not (part := change.at_work):
        return [change]
    return [change, part._replace(metric=part.metric._replace(label="  between pauses"))]


def _figures(seen: Comparison, width: int) -> list[Line]:
    changes = [row for change in seen.changes.values() for row in _with_its_part(change)]
    if not changes:
        return []
    rows = [_row(change) for change in changes]
    headings = ["Per GPU" if max(len(seen.a.gpus), len(seen.b.gpus)) > 1 else "", "A", "B", "Change", "Interval"]
    for columns in (5, 4):  # a narrow terminal loses the intervals
        heading, *lines = table(headings[:columns], [row[:columns] for row in rows])
        if width_of(heading) + len("  ↑ higher") <= width:
            break
    styles = ["bold" if change.direction else "" if change.call == "unknown" else "dim" for change in changes]
    body = [[*line, (f"  {row[-1]}", style)] for line, row, style in zip(lines, rows, styles)]
    legend = (
        f"Intervals are {1 - MAIN_RISK:.1%} or more each, {JOINT_LEVEL:.0%} together, and allow for autocorrelation"
        f"{' and for what differs from run to run' * bool(seen.pace.relative)}. "
        f'"Same" is within {MARGIN:.0%}.' + " Energy and cost are of all the GPUs." * bool(headings[0])
    )
    tested = any(change.difference for change in changes)
    return [heading, *body, *(labelled([], legend, width, "dim") if tested else [])]


def _setup(seen: Comparison, width: int) -> list[Line]:
    lines = []
    indent = max((len(each.label) for each in seen.setup), default=0) + 2
    for each in seen.setup:
        a, b = in_words(each.name, each.a), in_words(each.name, each.b)
        if each.name == "command":
            sides = [(f"only in {side}: ", words) for side, words in (("A", a), ("B", b)) if words]
            for label, (side, words) in zip((each.label, ""), sides):
                lines += labelled([(label.ljust(indent), ""), (side, "dim")], words, width, "code")
        else:
            lines += labelled([(each.label.ljust(indent), "")], f"{a} in A, {b} in B", width)
    return lines


def _advice(seen: Comparison, width: int) -> list[Line]:
    return [
        line
        for label, style, found in (("Gone", "good", seen.gone), ("New", "bold", seen.new), ("Still", "dim", seen.kept))
        for each in found
        for line in labelled(
            [(f"{label:<7}", style), (f"{SYMBOLS[each.severity]} ", each.severity)],
            printable(f"{each.rule}: {each.title}"),
            width,
        )
    ]


def _run(name: str, run: ComparedRun, file: str, width: int) -> list[Line]:
    rough = "~" * run.origin.clock_assumed
    spans = [f"{rough}{units.elapsed(start)} to {rough}{units.elapsed(end)}" for start, end in run.stretches]
    if len(spans) > STRETCHES_SHOWN:
        spans[STRETCHES_SHOWN - 1 :] = [f"and {len(spans) - STRETCHES_SHOWN + 1} more"]
    timed = run.speed and run.speed.steps and (run.speed.from_s, run.speed.until_s)
    if timed:
        spans = ["{} to {}".format(*map(units.elapsed, timed))]
    compared = f"{', '.join(spans) or 'nothing'} of {rough}{units.elapsed(run.duration_s)}"
    if run.origin.interval_unknown:
        compared = f"{round(run.stable_s):,} of {totals.watched(run.origin, run.duration_s)}"
    parts = (
        run.gpus and f"GPU {units.index_ranges(run.gpus)}",
        run.settings["gpu"],
        run.pid and f"pid {run.pid}",
        compared,
        run.speed and units.count(run.speed.steps, "step"),
        not timed and run.cycles and f"{run.cycles} whole cycles",
    )
    about = printable(", ".join(str(part) for part in parts if part))
    return [*labelled([(f"{name}  ", "bold")], printable(file), width), *labelled([("   ", "")], about, width, "dim")]
