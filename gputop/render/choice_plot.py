"""Speed against the cost to finish, on logarithmic axes that cross at staying. Up and to the left is better."""

from collections.abc import Iterable, Mapping
from math import log
from typing import NamedTuple

from gputop.advisor.findings import Choice
from gputop.advisor.gpu_choice.pick import is_well_quoted, shortlist
from gputop.advisor.gpu_choice.ranking import Option
from gputop.estimate.ranges import Estimate
from gputop.render.choice_table import MARKS, mark_of, spend_name, spend_of
from gputop.render.lines import Block, Line, Target, ends, rule, width_of

AXIS_WIDTH = 6
TICKS = (1, 0.1, 10, 0.01, 100, 0.5, 2, 0.2, 5, 0.05, 20, 0.02, 50, 0.3, 3, 0.7, 1.5)  # the first that fit are drawn
FACTORS = {value: f"{value:g}×" for value in TICKS}
LEAST_REACH = 1.5  # an axis spans at least this factor either side of staying
PADDING = 1.12
ALL_FROM_ROWS = 16  # a lower plot has room for only the shortlist
SPARSE = 14  # among more points than this, a label that is not beside its own is read as another's
CELLS_PER_LABEL = 60  # more labels than this allows hide the points


class Axis(NamedTuple):
    low: float
    high: float
    cells: int

    @classmethod
    def over(cls, values: Iterable[float], cells: int) -> "Axis":
        reach = [1 / LEAST_REACH, LEAST_REACH, *values]
        return cls(min(reach) / PADDING, max(reach) * PADDING, cells)

    def cell(self, value: float) -> int:
        share = log(min(max(value, self.low), self.high) / self.low) / log(self.high / self.low)
        return round(share * (self.cells - 1))

    def ticks(self, apart: int, names: Mapping[float, str] = FACTORS) -> dict[int, str]:
        ticks: dict[int, str] = {}
        for value, name in names.items():
            if self.low <= value <= self.high and all(abs(self.cell(value) - cell) >= apart for cell in ticks):
                ticks[self.cell(value)] = name
        return ticks


class Grid:
    """Cells, with y counted upwards. Guides may be drawn over, and points and labels may not."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.rows: list[Line] = [[(" ", "")] * width for _ in range(height)]
        self.taken: set[tuple[int, int]] = set()

    def write(self, x: int, y: int, text: str, style: str, guide: bool = False) -> None:
        for column, char in enumerate(text, x):
            if (column, y) not in self.taken:
                self.rows[y][column] = char, style
                self.taken.update([] if guide else [(column, y)])

    def label(self, x: int, y: int, text: str, style: str, insist: bool) -> None:
        """Beside its point, with a cell to spare so that it cannot be read as another's; or if it must, near it."""
        size = len(text)
        places = [(x + 2, y, x + 1, size + 3), (x - 1 - size, y, x - 3 - size, size + 3)]
        if insist:
            starts = (min(max(x - size // 2, 0), self.width - size), x + 2, x - size - 1)
            places += [(start, row, start - 1, size + 2) for row in (y + 1, y - 1, y + 2, y - 2) for start in starts]
        for start, row, clear_from, clear in places:
            inside = 0 <= start <= self.width - size and 0 <= row < self.height
            if inside and self.taken.isdisjoint((column, row) for column in range(clear_from, clear_from + clear)):
                self.write(start, row, text, style)
                self.taken.update((column, row) for column in range(clear_from, clear_from + clear))
                return


def _short(option: Option) -> str:
    if option.kind == "fewer":
        return f"{option.gpus} GPU{'s' * (option.gpus > 1)}"
    return "stay" if option.kind == "stay" else option.profile or option.card.label


def choice_plot(choice: Choice, selected: Option, width: int, height: int) -> Block:
    ranking = choice.ranking
    shown = ranking.options if height >= ALL_FROM_ROWS else (*shortlist(choice), selected)
    spends = {option: spend for option in shown if (spend := spend_of(option, ranking))}
    grid = Grid(width - AXIS_WIDTH, height - 3)
    across = Axis.over((spend.value for spend in spends.values()), grid.width)
    up = Axis.over((option.speedup.value for option in spends), grid.height)
    at = {option: (across.cell(spend.value), up.cell(option.speedup.value)) for option, spend in spends.items()}

    grid.write(0, up.cell(1), "·" * grid.width, "faint", guide=True)
    for y in range(grid.height):
        grid.write(across.cell(1), y, "┊", "faint", guide=True)
    chief = [option for option in dict.fromkeys((selected, ranking.stay, choice.pick)) if option and option in at]
    rest = sorted(
        (option for option in at if option not in chief),
        key=lambda o: (not o.is_safe, o.kind == "card" and not is_well_quoted(o), not o.card.data_centre, _short(o)),
    )
    drawn: dict[tuple[int, int], Option] = {}
    for option in (*chief, *rest):
        mark = mark_of(option, choice)
        grid.write(*at[option], mark.symbol, "key" if option == selected else mark.style)
        drawn.setdefault(at[option], option)
    if selected in at and selected.kind != "stay":
        whiskers(grid, at[selected], (across, spends[selected]), (up, selected.speedup))
    for option in chief:
        grid.label(*at[option], _short(option), "key" if option == selected else "bold", insist=True)
    for option in [option for option in drawn.values() if option not in chief][: width * height // CELLS_PER_LABEL]:
        grid.label(*at[option], _short(option), "dim", insist=len(at) <= SPARSE)

    targets = [Target(AXIS_WIDTH + x, grid.height - y, 1, 1, "option", o.label) for (x, y), o in drawn.items()]
    part = f"; {len(at)} of {len(ranking.options)}" * (len(at) < len(ranking.options))
    heading = rule(f"Speed against {spend_name(ranking)} to finish", width, "up and left is better" + part)
    return Block([heading, *framed(grid, across.ticks(apart=8), up.ticks(apart=2)), _legend(choice, width)], targets)


def whiskers(grid: Grid, at: tuple[int, int], *ranges: tuple[Axis, Estimate]) -> None:
    """The ranges across and up. An arrow says that one goes on beyond the plot."""
    for upright, (axis, estimate), (line, caps, arrows) in zip(
        (False, True), ranges, (("─", "├┤", "←→"), ("│", "││", "↓↑"))
    ):
        first, last = axis.cell(estimate.low), axis.cell(estimate.high)
        chars = dict.fromkeys(range(first, last), line)
        chars[first] = (arrows if estimate.low < axis.low else caps)[0]
        chars[last] = (arrows if estimate.high > axis.high else caps)[1]
        for cell, char in chars.items():
            grid.write(*((at[0], cell) if upright else (cell, at[1])), char, "suggestion")


def framed(grid: Grid, across: dict[int, str], up: dict[int, str], margin: int = AXIS_WIDTH) -> list[Line]:
    """With the ticks of each axis."""
    lines = [
        [(up.get(y, "").rjust(margin - 1), "dim"), ("┤" if y in up else "│", "faint"), *grid.rows[y]]
        for y in reversed(range(grid.height))
    ]
    foot = Grid(grid.width, 1)
    foot.write(0, 0, "─" * grid.width, "faint", guide=True)
    for x, text in across.items():
        foot.write(min(max(x - len(text) // 2 - 1, 0), grid.width - len(text) - 2), 0, f" {text} ", "dim")
    return [*lines, [("└".rjust(margin), "faint"), *foot.rows[0]]]


def _legend(choice: Choice, width: int) -> Line:
    used = {mark_of(option, choice) for option in choice.ranking.options}
    line: Line = [("  ", "")]
    for mark in MARKS:
        line += [(mark.symbol, mark.style), (f" {mark.meaning}  ", "dim")] * (mark in used)
    across: Line = [(f"{spend_name(choice.ranking)} →", "dim")]
    return ends(line, across if width_of([*line, *across]) < width else [], width)
