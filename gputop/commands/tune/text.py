"""What `gputop tune` prints: the progress and summary of each trial, and the final table and recommendation."""

from gputop import units
from gputop.commands.tune.plot import mark_of, tune_plot
from gputop.commands.tune.search import Recommendation
from gputop.commands.tune.space import shell_line
from gputop.commands.tune.throughput import Measurement
from gputop.commands.tune.trial import Trial
from gputop.commands.tune.tuning import Tuning
from gputop.privacy.redact import MASK, printable
from gputop.render.lines import Line, section_title, stack, truncate, wrap_beside_label
from gputop.render.table import text_table
from gputop.render.terminal import PROSE_WIDTH

PLOT_ROWS = 14
VALUE_CELLS = 24
MARK_CELLS, REMARK_GAP_CELLS = 3, 2  # before a row of the table, and after it
_OUTCOME_WORDS = {"out-of-memory": "out of memory", "no-steps": "no steps", "capped": "same batch"}
_LIMIT_WORDS = {"flag": "the {} limit", "gpu": "the GPU's ~{} free", "host": "the host's {} free"}


def _format_rate(rate: float) -> str:
    return units.three_digits(rate) if rate >= 0.1 else f"{rate:.2g}"


def _range_text(trial: Trial) -> str:
    """Return the range of a measured trial's throughput, such as "790 to 810"."""
    if not (trial.throughput and trial.has_range):
        return units.UNKNOWN
    return f"{_format_rate(trial.throughput.low)} to {_format_rate(trial.throughput.high)}"


def _memory_text(trial: Trial) -> str:
    """Return a trial's peak memory, with ">" before it if the trial was cut short and so may have needed more."""
    size = units.size(trial.memory_bytes)
    return f">{size}" if trial.memory_bytes and not trial.throughput else size


def _outcome_text(trial: Trial) -> str:
    """Return what went wrong with a trial, or "" if nothing did. "unsettled" means that its speed is imprecise."""
    if trial.outcome == "ok":
        return "" if trial.settled or trial.script_finished else "unsettled"
    return _OUTCOME_WORDS.get(trial.outcome, trial.outcome)


def progress_text(measurement: Measurement | None, memory_bytes: int | None, ascii_only: bool) -> str:
    """Return the state of a running trial, such as "812/s ±1.2%, 1.6 GiB"."""
    text = "waiting for its first steps"
    if measurement:
        value, _, high = measurement.throughput
        text = f"{units.three_digits(value)}/s"
        if high > value and not ascii_only:
            text += f" ±{high / value - 1:.1%}"
    return f"{text}, {units.size(memory_bytes)}" if memory_bytes else text


def trial_summary(tuning: Tuning, trial: Trial) -> str:
    """Return how a finished trial went, such as "800 samples/s, 1.6 GiB, 5 s"."""
    outcome = _outcome_text(trial)
    if trial.rate:
        memory = _memory_text(trial) if trial.memory_bytes else ""
        parts = [f"{_format_rate(trial.rate)} {tuning.unit}/s", memory, outcome]
    elif tuning.error:  # the error's message will give the cause
        parts = [outcome]
    else:
        parts = [f"{outcome} ({trial.cause})"]
    return ", ".join(filter(None, [*parts, units.duration(trial.seconds)]))


def _trial_cells(tuning: Tuning, trial: Trial, fastest: Trial | None) -> list[str]:
    """Return a trial's row: its placeholders' values, throughput, range, share of the fastest, and memory."""
    values = [truncate(printable(value), VALUE_CELLS) for value in tuning.space.values(trial.setting).values()]
    if not trial.rate:
        return [*values, units.UNKNOWN, units.UNKNOWN, units.UNKNOWN, _memory_text(trial)]
    of_fastest = units.percent(100 * trial.rate / fastest.rate if fastest else None)
    return [*values, _format_rate(trial.rate), _range_text(trial), of_fastest, _memory_text(trial)]


def _remark(trial: Trial, fastest: Trial | None) -> str:
    """Return the words after a trial's row: what went wrong, "too tight", or "".

    `fastest` is the fastest trial within the memory budget, so a trial that beats it must have used too much memory.
    """
    if outcome := _outcome_text(trial):
        return outcome
    return "too tight" if fastest and trial.rate > fastest.rate else ""


def _trial_table(tuning: Tuning, width: int) -> list[Line]:
    """Return the table of trials, each with its mark and remark. A narrow terminal loses the "Of best" column."""
    trials = sorted(tuning.trials, key=lambda trial: (trial.setting.variant, trial.setting.batch))
    fastest = tuning.recommendation.fastest if tuning.recommendation else None
    headings = [*map(printable, tuning.space.names), f"{tuning.unit.capitalize()}/s", "80% range", "Of best", "Memory"]
    rows = [_trial_cells(tuning, trial, fastest) for trial in trials]
    remarks = [_remark(trial, fastest) for trial in trials]
    table_width = width - MARK_CELLS - REMARK_GAP_CELLS - max(map(len, remarks))
    of_best_column = len(headings) - 2
    heading_line, *row_lines = text_table(headings, rows, left=0, width=table_width, priorities={of_best_column: 1})
    lines: list[Line] = [[(" " * MARK_CELLS, ""), *heading_line]]
    for trial, row_line, remark in zip(trials, row_lines, remarks):
        styled_remark = (" " * REMARK_GAP_CELLS + remark, "dim" if trial.rate else "warning")
        lines.append([(" ", ""), mark_of(tuning, trial), (" ", ""), *row_line, styled_remark])
    return lines


def _recommendation_reason(tuning: Tuning, recommendation: Recommendation) -> str:
    """Return a sentence with the recommended trial's speed and memory, and why it was chosen."""
    trial, fastest, _ = recommendation
    text = f"{_format_rate(trial.rate)} {tuning.unit}/s"
    if trial.ranks > 1:
        text += f" over {trial.ranks} ranks"
    if trial.memory_bytes:
        text += f", in {units.size(trial.memory_bytes)}"
        limit_bytes, source = tuning.memory_budget
        if limit_bytes:
            text += " of " + _LIMIT_WORDS[source].format(units.size(limit_bytes))
    if len(tuning.measured) == 1:
        return f"{text}: the only setting that was measured, so another may be faster."
    if trial is fastest:
        return f"{text}: the fastest setting measured."
    return f"{text}: the smallest setting within {1 - trial.rate / fastest.rate:.1%} of the fastest."


def _recommendation_lines(tuning: Tuning, recommendation: Recommendation, width: int) -> list[Line]:
    """Return the setting to use, the reason, and the notes."""
    notes = tuning.notes()
    if MASK in shell_line(tuning.template):
        notes.append(f"Secrets in the command are shown as {MASK}.")
    headline = printable(f"Use {tuning.space.label(recommendation.trial.setting)}")
    return [
        *wrap_beside_label([("★ ", "good")], headline, width, "bold"),
        *wrap_beside_label([("  ", "")], _recommendation_reason(tuning, recommendation), width),
        *(line for note in notes for line in wrap_beside_label([("  Note: ", "warning")], note, width)),
    ]


def tune_text(tuning: Tuning, width: int) -> list[Line]:
    """Return the table of trials, the plot and the recommendation. The caller prints the command to run after them."""
    width = min(width, PROSE_WIDTH)
    totals = f"{units.count(len(tuning.trials), 'trial')} in {units.duration(tuning.seconds)}"
    sections = [[section_title("Trials", width, totals), *_trial_table(tuning, width)]]
    if recommendation := tuning.recommendation:
        sections += [tune_plot(tuning, width, PLOT_ROWS), _recommendation_lines(tuning, recommendation, width)]
    return stack(*sections).lines
