"""Plot the trials' throughput against their memory. Throughput starts at zero, so that a plateau looks like one."""

from itertools import pairwise
from math import ceil

from gputop import units
from gputop.commands.tune.trial import Trial
from gputop.commands.tune.tuning import Tuning
from gputop.privacy.redact import printable
from gputop.render.choice_plot import Grid
from gputop.render.lines import Line, left_and_right, section_title, width_of

AXIS_WIDTH = 8
MIN_WIDTH = 4 * AXIS_WIDTH
FRAME_ROWS = 3  # the title, the memory axis and the legend
PADDING_SHARE = 0.1  # on each side of the points, as a share of their span
MIN_SPAN_SHARE = 0.1  # of the largest peak: the padding is worked out for at least this span
MAX_LIMIT_FACTOR = 2.5  # times the largest peak: a limit further off would squeeze the trials together
TICK_CELLS = 9

Mark = tuple[str, str]  # a symbol and its style
RECOMMENDED, MEASURED, OUT_OF_MEMORY = ("★", "good"), ("●", "suggestion"), ("✖", "critical")
OTHER_FAILURE, LIMIT = ("○", "dim"), ("┊", "warning")
_LEGEND = {RECOMMENDED: "recommended", MEASURED: "measured", OUT_OF_MEMORY: "out of memory", LIMIT: "limit"}


def mark_of(tuning: Tuning, trial: Trial) -> Mark:
    """Return the symbol and style that stand for a trial, in the plot and in the table."""
    recommendation = tuning.recommendation
    if recommendation and trial is recommendation.trial:
        return RECOMMENDED
    if trial.rate:
        return MEASURED
    return OUT_OF_MEMORY if trial.outcome == "out-of-memory" else OTHER_FAILURE


def tune_plot(tuning: Tuning, width: int, height: int) -> list[Line]:
    """Return the plot, or no lines if the terminal is too narrow or fewer than two trials have both figures."""
    peaks = {trial: trial.memory_bytes for trial in tuning.measured if trial.memory_bytes}
    if len(peaks) < 2 or width < MIN_WIDTH:
        return []
    return _TrialPlot(tuning, peaks, width, height).lines()


def _round_ticks(low: float, high: float, max_count: int, unit: int = 1) -> list[float]:
    """Return about `max_count` tick values at most, spaced by `unit` times 1, 2 or 5 times a power of ten."""
    steps = (unit * digit * 10.0**power for power in range(-4, 13) for digit in (1, 2, 5))
    step = next((step for step in steps if (high - low) / step <= max_count), high)
    return [multiple * step for multiple in range(ceil(low / step), int(high / step) + 1)]


class _TrialPlot:
    """One drawing of the plot. `peaks` has the peak memory of each measured trial."""

    def __init__(self, tuning: Tuning, peaks: dict[Trial, int], width: int, height: int) -> None:
        self._tuning, self._width = tuning, width
        self._grid = Grid(width - AXIS_WIDTH, height - FRAME_ROWS)
        limit_bytes = tuning.memory_budget.limit_bytes
        is_limit_near = limit_bytes and limit_bytes <= MAX_LIMIT_FACTOR * max(peaks.values())
        self._limit_bytes = limit_bytes if is_limit_near else None
        least_bytes, most_bytes = min(peaks.values()), max(self._limit_bytes or 0, *peaks.values())
        padding_bytes = PADDING_SHARE * max(most_bytes - least_bytes, MIN_SPAN_SHARE * most_bytes)
        self._left_bytes, self._right_bytes = max(least_bytes - padding_bytes, 0), most_bytes + padding_bytes
        self._top_rate = max(trial.rate for trial in peaks)
        self._cells = {trial: (self._column(peak), self._row(trial.rate)) for trial, peak in peaks.items()}

    def _column(self, memory_bytes: float) -> int:
        share = (memory_bytes - self._left_bytes) / (self._right_bytes - self._left_bytes)
        return round(share * (self._grid.width - 1))

    def _row(self, rate: float) -> int:
        """Return the row for a throughput, counted from the bottom."""
        return round(rate / self._top_rate * (self._grid.height - 1))

    def lines(self) -> list[Line]:
        """Draw the plot, and return it with its title, axes and legend."""
        self._draw_connections()
        self._draw_limit()
        self._place_out_of_memory_trials()
        self._draw_trials()
        title = f"{self._tuning.unit.capitalize()} a second against memory"
        unit_bytes, unit_name = (units.GIB, "GiB") if self._right_bytes > 2 * units.GIB else (units.MIB, "MiB")
        return [
            section_title(title, self._width, "/".join(self._tuning.space.names)),
            *self._rows_with_axis(),
            self._memory_axis(unit_bytes),
            self._legend(unit_name),
        ]

    def _draw_connections(self) -> None:
        """Draw a dotted line through the trials that differ only in their batch size, that is, of one `variant`."""
        in_order = sorted(self._cells, key=lambda trial: (trial.setting.variant, trial.setting.batch))
        for smaller, larger in pairwise(in_order):
            if smaller.setting.variant != larger.setting.variant:
                continue
            (start, _), (end, _) = self._cells[smaller], self._cells[larger]
            for column in range(start + 1, end):
                rate = smaller.rate + (column - start) / (end - start) * (larger.rate - smaller.rate)
                self._grid.write(column, self._row(rate), "·", "faint", guide=True)

    def _draw_limit(self) -> None:
        """Draw a vertical line at the memory limit, if that is in the plot."""
        if self._limit_bytes:
            for row in range(self._grid.height):
                self._grid.write(self._column(self._limit_bytes), row, *LIMIT, guide=True)

    def _place_out_of_memory_trials(self) -> None:
        """Choose cells for the trials that ran out of memory, which have no throughput to plot.

        They are stacked at the memory limit, or else at the right edge: the smallest first, as many as fit in the
        bottom third.
        """
        ran_out = [trial for trial in self._tuning.trials if trial.outcome == "out-of-memory"]
        ran_out.sort(key=lambda trial: trial.setting)
        column = self._column(self._limit_bytes or self._right_bytes)
        for row, trial in enumerate(ran_out[: self._grid.height // 3]):
            self._cells[trial] = (column, row)

    def _draw_trials(self) -> None:
        """Draw each trial's mark and label. Of those in one cell, the recommended or else the fastest is shown."""
        marks = {trial: mark_of(self._tuning, trial) for trial in self._cells}
        by_priority = sorted(marks, key=lambda trial: (marks[trial] != RECOMMENDED, -trial.rate))
        shown: dict[tuple[int, int], Trial] = {}
        for trial in by_priority:
            self._grid.write(*self._cells[trial], *marks[trial])
            shown.setdefault(self._cells[trial], trial)
        for (column, row), trial in shown.items():
            label = printable("/".join(self._tuning.space.values(trial.setting).values()))
            label = label.encode("ascii", "replace").decode()  # so that each character takes one cell
            self._grid.label(column, row, label, "bold" if trial is by_priority[0] else "dim", insist=True)

    def _rows_with_axis(self) -> list[Line]:
        """Return the grid's rows from the top down, each after its part of the throughput axis."""
        tick_labels = {
            self._row(rate): f"{rate:,.0f}" if 1000 <= rate < 100_000 else units.large(rate)
            for rate in _round_ticks(0, self._top_rate, self._grid.height // 2)
        }
        lines: list[Line] = []
        for row in reversed(range(self._grid.height)):
            label = tick_labels.get(row, "").rjust(AXIS_WIDTH - 2) + " "
            lines.append([(label, "dim"), ("┤" if row in tick_labels else "│", "faint"), *self._grid.rows[row]])
        return lines

    def _memory_axis(self, unit_bytes: int) -> Line:
        """Return the bottom axis, with each tick's number centred on its column as far as the edges allow."""
        width = self._grid.width
        axis = Grid(width, 1)
        axis.write(0, 0, "─" * width, "faint", guide=True)
        for tick_bytes in _round_ticks(self._left_bytes, self._right_bytes, max(width // TICK_CELLS, 1), unit_bytes):
            label = f" {tick_bytes / unit_bytes:,g} "
            centred = self._column(tick_bytes) - len(label) // 2
            axis.write(min(max(centred, 0), width - len(label)), 0, label, "dim")
        return [("└".rjust(AXIS_WIDTH), "faint"), *axis.rows[0]]

    def _legend(self, unit_name: str) -> Line:
        """Return the meaning of each mark that is in the plot, and the memory axis's title if there is room."""
        used_marks = {mark_of(self._tuning, trial) for trial in self._cells}
        if self._limit_bytes:
            used_marks.add(LIMIT)
        legend: Line = [("  ", "")]
        for mark, meaning in _LEGEND.items():
            if mark in used_marks:
                legend += [mark, (f" {meaning}  ", "dim")]
        title: Line = [(f"{'host' if self._tuning.uses_host_memory else 'GPU'} peak, {unit_name} →", "dim")]
        return left_and_right(legend, title if width_of([*legend, *title]) < self._width else [], self._width)
