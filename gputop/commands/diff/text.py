"""The result of `gputop diff` as text: the verdict, the table of metrics, and then what lies behind them."""

from collections.abc import Sequence

from gputop import units
from gputop.commands.diff.changes import SAME_MARGIN, Change
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import DATA_WAIT, JOINT_LEVEL, PAUSED
from gputop.commands.diff.verdict import caveat_of, verdict_of
from gputop.commands.diff.wording import format_values
from gputop.privacy.redact import printable
from gputop.render.advice import SYMBOLS
from gputop.render.job_settings import in_words
from gputop.render.lines import Line, section_title, stack, wrap_beside_label
from gputop.render.table import text_table
from gputop.render.terminal import PROSE_WIDTH, fact_lines
from gputop.render.text_report import totals

STRETCHES_SHOWN = 3
MIN_BASE_RESOLUTIONS = 4  # a percentage change is not shown for a value under this many times its resolution
VERDICT_LABEL_CELLS = 8
STATUS_CELLS = len("  ↑ higher")
_HEADLINES = {  # the words and style for each outcome
    "better": ("● B is better than A", "good"),
    "worse": ("▲ B is worse than A", "warning"),
    "same": ("○ B is the same as A", ""),
    "inconclusive": ("○ Inconclusive", ""),
}


def diff_text(comparison: Comparison, files: Sequence[str], width: int) -> list[Line]:
    """Return the whole result. `files` are the names of A's file and B's."""
    width = min(width, PROSE_WIDTH)
    run_lines = []
    for (name, run), file in zip(comparison.runs.items(), files):
        run_lines += wrap_beside_label([(f"{name}  ", "bold")], printable(file), width)
        run_lines += wrap_beside_label([("   ", "")], printable(_describe_run(run)), width, "dim")
    return stack(
        [*_simulation_banner(comparison), *_verdict_lines(comparison, width)],
        _metric_table(comparison, width),
        _section("Set-up", _setup_lines(comparison, width), width),
        _section("Advice", _advice_lines(comparison, width), width),
        _section("Compared", run_lines, width),
        _note_lines(comparison, width),
    ).lines


def _section(title: str, lines: list[Line], width: int) -> list[Line]:
    """Return the lines under a title, or nothing if there are none."""
    return [section_title(title, width), *lines] if lines else []


def _simulation_banner(comparison: Comparison) -> list[Line]:
    """Return a line that names the runs that are simulated, if any is."""
    names = " and ".join(name for name, run in comparison.runs.items() if run.origin.simulated)
    return [[(" SIMULATED ", "banner"), (f" {names}: not measured", "dim")]] if names else []


def _verdict_lines(comparison: Comparison, width: int) -> list[Line]:
    """Return the headline, followed by its grounds, assumption, caveat and next step, as far as it has them."""
    verdict = verdict_of(comparison)
    headline, style = _HEADLINES[verdict.outcome]
    facts = [
        ("  Seen", verdict.grounds),
        ("  If", verdict.assumes),
        ("  Note", caveat_of(comparison)),
        ("  Do", verdict.next_step),
    ]
    return [[(headline, f"bold {style}")], *fact_lines(facts, VERDICT_LABEL_CELLS, width)]


def _signed_percent(share: float) -> str:
    """Return a share as a percentage with its sign and no unit: "+4.2", "-120", or "0.0"."""
    pct = round(100 * share, 1)
    if not pct:
        return "0.0"
    return f"{pct:+.1f}" if abs(pct) < 100 else f"{pct:+,.0f}"


def _change_and_interval(change: Change) -> tuple[str, str]:
    """Return the table cells for the size of a change and for its confidence interval.

    Metrics that are percentages of time change by percentage points. The cells are empty if A's value is too small for
    a relative change to mean anything.
    """
    if change.metric in (DATA_WAIT, PAUSED) and change.a is not None and change.b is not None:
        return f"{_signed_percent((change.b - change.a) / 100)} pt", ""
    if change.relative_change is None or (change.a or 0) <= MIN_BASE_RESOLUTIONS * change.metric.resolution:
        return "", ""
    size = _signed_percent(change.relative_change)
    low, high = map(_signed_percent, change.relative_interval) if change.relative_interval else (size, size)
    return f"{size}%", "" if low == high == size else f"{low} to {high}%"


def _status_and_style(change: Change) -> tuple[str, str]:
    """Return the word that ends a metric's row, and its style. A metric that only one run has gets none."""
    if change.a is None or change.b is None:
        return "", ""
    if change.direction:
        return "↑ higher" if change.direction > 0 else "↓ lower", "bold"
    return ("  same", "dim") if change.status == "unchanged" else ("  unsure", "")


def _metric_table(comparison: Comparison, width: int) -> list[Line]:
    """Return a row for each metric, and a legend. A narrow terminal loses the intervals."""
    changes = []
    for change in comparison.changes.values():
        changes.append(change)
        if without_pauses := change.between_pauses:
            changes.append(without_pauses._replace(metric=without_pauses.metric._replace(label="  between pauses")))
    if not changes:
        return []
    has_several_gpus = len(comparison.a.gpus) > 1 or len(comparison.b.gpus) > 1
    headings = ["Per GPU" if has_several_gpus else "", "A", "B", "Change", "Interval"]
    rows = [[change.metric.label, *format_values(change), *_change_and_interval(change)] for change in changes]
    heading, *row_lines = text_table(headings, rows, width=width - STATUS_CELLS, priorities={len(headings) - 1: 1})
    lines = [heading]
    for row_line, change in zip(row_lines, changes):
        status, style = _status_and_style(change)
        lines.append([*row_line, (f"  {status}", style)])
    if any(change.difference_interval for change in changes):
        lines += wrap_beside_label([], _legend(comparison, has_several_gpus), width, "dim")
    return lines


def _legend(comparison: Comparison, has_several_gpus: bool) -> str:
    """Return the explanation of the table's intervals and of "same"."""
    text = f"With {JOINT_LEVEL:.0%} confidence, every true change lies in its interval. The intervals allow for noise"
    if comparison.has_speed:
        text += " and for what differs from run to run"
    text += f'. "Same" is within {SAME_MARGIN:.0%}.'
    if has_several_gpus:
        text += " Energy and cost are of all the GPUs."
    return text


def _setup_lines(comparison: Comparison, width: int) -> list[Line]:
    """Return each setting that differs, with its two values. The command shows the words that only one run has."""
    lines = []
    indent = max((len(difference.label) for difference in comparison.setup), default=0) + 2
    for difference in comparison.setup:
        label = difference.label
        in_a, in_b = in_words(difference.name, difference.a), in_words(difference.name, difference.b)
        if difference.name != "command":
            lines += wrap_beside_label([(label.ljust(indent), "")], f"{in_a} in A, {in_b} in B", width)
            continue
        for name, arguments in (("A", in_a), ("B", in_b)):
            if arguments:
                lines += wrap_beside_label(
                    [(label.ljust(indent), ""), (f"only in {name}: ", "dim")], arguments, width, "code"
                )
                label = ""  # it stands before the first line only
    return lines


def _advice_lines(comparison: Comparison, width: int) -> list[Line]:
    """Return the titles of the advice that has gone, is new, or is still there in B."""
    groups = [
        ("Gone   ", "good", comparison.resolved_advice),
        ("New    ", "bold", comparison.new_advice),
        ("Still  ", "dim", comparison.remaining_advice),
    ]
    lines = []
    for label, style, advice_list in groups:
        for advice in advice_list:
            prefix = [(label, style), (f"{SYMBOLS[advice.severity]} ", advice.severity)]
            lines += wrap_beside_label(prefix, printable(f"{advice.rule}: {advice.title}"), width)
    return lines


def _note_lines(comparison: Comparison, width: int) -> list[Line]:
    """Return each run's notes. One that both have is shown once."""
    lines = []
    for note in dict.fromkeys((*comparison.a.notes, *comparison.b.notes)):
        names = " and ".join(name for name, run in comparison.runs.items() if note in run.notes)
        lines += wrap_beside_label([(f"Note on {names}: ", "warning")], printable(note), width)
    return lines


def _describe_compared_part(run: ComparedRun) -> str:
    """Return which part of a run's file is compared, such as "0:40 to 4:10 of 5:00". "~" marks an assumed clock."""
    if run.origin.interval_unknown:  # a log without times counts each reading as one second
        return f"{round(run.stable_s):,} of {totals.watched(run.origin, run.duration_s)}"
    about = "~" if run.origin.clock_assumed else ""
    if run.speed and run.speed.steps:
        parts = [f"{units.elapsed(run.speed.from_s)} to {units.elapsed(run.speed.until_s)}"]
    else:
        parts = [f"{about}{units.elapsed(start)} to {about}{units.elapsed(end)}" for start, end in run.stretches]
    if len(parts) > STRETCHES_SHOWN:
        shown = parts[: STRETCHES_SHOWN - 1]
        parts = [*shown, f"and {len(parts) - len(shown)} more"]
    return f"{', '.join(parts) or 'nothing'} of {about}{units.elapsed(run.duration_s)}"


def _describe_run(run: ComparedRun) -> str:
    """Return a run's GPUs and pid, the part that is compared, and its count of steps or of periodic load cycles."""
    parts = []
    if run.gpus:
        parts.append(f"GPU {units.index_ranges(run.gpus)}")
    if gpu_name := run.settings["gpu"]:
        parts.append(str(gpu_name))
    if run.pid:
        parts.append(f"pid {run.pid}")
    parts.append(_describe_compared_part(run))
    if run.speed:
        parts.append(units.count(run.speed.steps, "logged step" if run.speed.is_logged else "step"))
    if run.cycle_count and not (run.speed and run.speed.steps):
        parts.append(f"{run.cycle_count} whole cycles")
    return ", ".join(parts)
