"""The trials' throughput against their memory. Throughput starts at zero, so that a plateau looks like one."""

from itertools import pairwise
from math import ceil

from gputop import units
from gputop.commands.tune.trial import Trial
from gputop.commands.tune.tuning import Tuning
from gputop.privacy.redact import printable
from gputop.render.choice_plot import Grid
from gputop.render.lines import Line, ends, rule, width_of

AXIS_WIDTH = 8
SPARE, LEAST_SPAN = 0.1, 0.1  # beside the points, as a share of their span; and that span, of the largest peak
LIMIT_WITHIN = 2.5  # times the largest peak: a limit further off would squeeze the trials together
TICK_CELLS = 9
_MARKS = {
    "recommended": ("★", "good"),
    "measured": ("●", "suggestion"),
    "out of memory": ("✖", "critical"),
    "limit": ("┊", "warning"),
}


def mark_of(tuning: Tuning, trial: Trial) -> tuple[str, str]:
    verdict = tuning.verdict
    if verdict and trial is verdict.knee:
        return _MARKS["recommended"]
    return _MARKS["measured"] if trial.rate else _MARKS["out of memory"] if _ran_out(trial) else ("○", "dim")


def _ran_out(trial: Trial) -> bool:
    return trial.outcome == "out-of-memory"


def _ticks(low: float, high: float, most: int, base: int = 1) -> list[float]:
    steps = (base * each * 10.0**power for power in range(-4, 13) for each in (1, 2, 5))
    step = next((step for step in steps if (high - low) / step <= most), high)
    return [n * step for n in range(ceil(low / step), int(high / step) + 1)]


def _label(tuning: Tuning, trial: Trial) -> str:
    text = printable("/".join(tuning.space.values(trial.setting).values()))
    return text.encode("ascii", "replace").decode()  # a cell a character


def tune_plot(tuning: Tuning, width: int, height: int) -> list[Line]:
    """Nothing unless two trials have both figures. Those that ran out stand at the limit, or at the right edge."""
    peaks = {trial: trial.memory_bytes for trial in tuning.measured if trial.memory_bytes}
    if len(peaks) < 2 or width < 4 * AXIS_WIDTH:
        return []
    grid, limit = Grid(width - AXIS_WIDTH, height - 3), tuning.room.limit_bytes
    limit = limit if limit and limit <= LIMIT_WITHIN * max(peaks.values()) else None
    least, most = min(peaks.values()), max(limit or 0, *peaks.values())
    spare = SPARE * max(most - least, LEAST_SPAN * most)
    left, right, top = max(least - spare, 0), most + spare, max(trial.rate for trial in peaks)

    def across(value: float) -> int:
        return round((value - left) / (right - left) * (grid.width - 1))

    def up(value: float) -> int:
        return round(value / top * (grid.height - 1))

    at = {trial: (across(peak), up(trial.rate)) for trial, peak in peaks.items()}
    in_order = sorted(at, key=lambda trial: (trial.setting.variant, trial.setting.batch))
    for a, b in pairwise(in_order):
        for x in range(at[a][0] + 1, at[b][0]) if a.setting.variant == b.setting.variant else ():
            share = (x - at[a][0]) / (at[b][0] - at[a][0])
            grid.write(x, up(a.rate + share * (b.rate - a.rate)), "·", "faint", guide=True)
    for y in range(grid.height * bool(limit)):
        grid.write(across(limit or 0), y, *_MARKS["limit"], guide=True)
    failed = sorted(filter(_ran_out, tuning.trials), key=lambda trial: trial.setting)[: grid.height // 3]
    at |= {trial: (across(limit or right), y) for y, trial in enumerate(failed)}
    shown = sorted(at, key=lambda trial: (mark_of(tuning, trial) != _MARKS["recommended"], -trial.rate))
    for trial in shown:
        grid.write(*at[trial], *mark_of(tuning, trial))
    for place in dict.fromkeys(at[trial] for trial in shown):
        trial = next(trial for trial in shown if at[trial] == place)
        grid.label(*place, _label(tuning, trial), "bold" if trial is shown[0] else "dim", insist=True)

    ticks = {
        up(value): f"{value:,.0f}" if 1000 <= value < 10**5 else units.large(value)
        for value in _ticks(0, top, grid.height // 2)
    }
    lines = [rule(f"{tuning.unit.capitalize()} a second against memory", width, "/".join(tuning.space.names))]
    for y in reversed(range(grid.height)):
        axis = [(ticks.get(y, "").rjust(AXIS_WIDTH - 2) + " ", "dim"), ("┤" if y in ticks else "│", "faint")]
        lines.append([*axis, *grid.rows[y]])
    foot = Grid(grid.width, 1)
    foot.write(0, 0, "─" * grid.width, "faint", guide=True)
    unit, name = (units.GIB, "GiB") if right > 2 * units.GIB else (units.MIB, "MiB")
    for value in _ticks(left, right, max(grid.width // TICK_CELLS, 1), unit):
        text = f" {value / unit:,g} "
        foot.write(min(max(across(value) - len(text) // 2, 0), grid.width - len(text)), 0, text, "dim")
    used = {mark_of(tuning, trial) for trial in at} | ({_MARKS["limit"]} if limit else set())
    legend: Line = [("  ", "")]
    for meaning, mark in _MARKS.items():
        legend += [mark, (f" {meaning}  ", "dim")] * (mark in used)
    title: Line = [(f"{'host' if tuning.on_host else 'GPU'} peak, {name} →", "dim")]
    key = ends(legend, title if width_of([*legend, *title]) < width else [], width)
    return [*lines, [("└".rjust(AXIS_WIDTH), "faint"), *foot.rows[0]], key]
