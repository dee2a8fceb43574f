"""A scatter plot of GPUs: speed against the cost to finish. Its axes and grid serve `plan` and `tune` too.

The axes are logarithmic and cross at the current GPU. Up and to the left is better.
"""

from collections.abc import Iterable, Mapping
from math import log
from typing import NamedTuple

from gputop import units
from gputop.advisor.findings import Choice
from gputop.advisor.gpu_choice.pick import is_well_quoted, shortlist
from gputop.advisor.gpu_choice.ranking import Option
from gputop.estimate.ranges import Estimate
from gputop.render.choice_table import OPTION_SYMBOLS, spend_name, spend_of, symbol_of
from gputop.render.lines import Block, Line, MouseTarget, left_and_right, section_title, width_of

AXIS_WIDTH = 6
FRAME_ROWS = 3  # the title, the horizontal axis and the legend
TICKS = (1, 0.1, 10, 0.01, 100, 0.5, 2, 0.2, 5, 0.05, 20, 0.02, 50, 0.3, 3, 0.7, 1.5)  # the first that fit are drawn
FACTOR_LABELS = {value: f"{value:g}×" for value in TICKS}
MIN_AXIS_FACTOR = 1.5  # an axis spans at least this factor on either side of 1
AXIS_MARGIN_FACTOR = 1.12  # keeps the outermost points off the frame
MIN_ROWS_FOR_ALL_OPTIONS = 16  # a lower plot has room for only the shortlist
MAX_POINTS_FOR_LOOSE_LABELS = 14  # among more points, a label that is not beside its own is read as another's
CELLS_PER_LABEL = 60  # more labels than this allows would hide the points

Point = tuple[int, int]  # x and y in a grid


class Axis(NamedTuple):
    """A logarithmic axis that spreads the values from `low` to `high` over a number of terminal cells."""

    low: float
    high: float
    cells: int

    @classmethod
    def over(cls, values: Iterable[float], cells: int) -> "Axis":
        """Return an axis that covers the values and the factor 1, with a margin at each end."""
        covered = [1 / MIN_AXIS_FACTOR, MIN_AXIS_FACTOR, *values]
        return cls(min(covered) / AXIS_MARGIN_FACTOR, max(covered) * AXIS_MARGIN_FACTOR, cells)

    def cell(self, value: float) -> int:
        """Return the cell in which a value lies. A value beyond the axis gets the nearest end."""
        clamped = min(max(value, self.low), self.high)
        share = log(clamped / self.low) / log(self.high / self.low)
        return round(share * (self.cells - 1))

    def ticks(self, apart: int, names: Mapping[float, str] = FACTOR_LABELS) -> dict[int, str]:
        """Return tick labels by cell. `names` are tried in order, skipping any within `apart` cells of another."""
        ticks: dict[int, str] = {}
        for value, name in names.items():
            if self.low <= value <= self.high and all(abs(self.cell(value) - cell) >= apart for cell in ticks):
                ticks[self.cell(value)] = name
        return ticks


class LabelPlace(NamedTuple):
    """Where a label could be written, and the columns of that row which must be free for it."""

    x: int
    y: int
    free_columns: range


class Grid:
    """The cells of a plot, with y counted upwards. A guide line may be drawn over, but a point or a label may not."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.rows: list[Line] = [[(" ", "")] * width for _ in range(height)]
        self.taken: set[Point] = set()

    def write(self, x: int, y: int, text: str, style: str, guide: bool = False) -> None:
        """Write `text` rightwards from (x, y), skipping occupied cells. A `guide` may be overwritten later."""
        for column, char in enumerate(text, x):
            if (column, y) not in self.taken:
                self.rows[y][column] = char, style
                if not guide:
                    self.taken.add((column, y))

    def label(self, x: int, y: int, text: str, style: str, insist: bool) -> None:
        """Write a label beside the point at (x, y) if there is room. With `insist`, try the rows near it too."""
        for place in self._label_places(x, y, len(text), insist):
            is_inside = 0 <= place.x <= self.width - len(text) and 0 <= place.y < self.height
            needed = [(column, place.y) for column in place.free_columns]
            if is_inside and self.taken.isdisjoint(needed):
                self.write(place.x, place.y, text, style)
                self.taken.update(needed)
                return

    def _label_places(self, x: int, y: int, length: int, other_rows_too: bool) -> list[LabelPlace]:
        """List the places for a label of the point at (x, y), the best first.

        Each keeps blank cells around the label, so that it cannot be read as that of another point.
        """
        right_x, left_x = x + 2, x - length - 1
        places = [
            LabelPlace(right_x, y, range(x + 1, right_x + length + 2)),
            LabelPlace(left_x, y, range(left_x - 2, x)),
        ]
        if other_rows_too:
            centred_x = min(max(x - length // 2, 0), self.width - length)
            for row in (y + 1, y - 1, y + 2, y - 2):
                for start in (centred_x, right_x, left_x):
                    places.append(LabelPlace(start, row, range(start - 1, start + length + 1)))
        return places


def _range_characters(axis: Axis, estimate: Estimate, line: str, caps: str, arrows: str) -> dict[int, str]:
    """Return the characters, by cell, of an error bar from an estimate's low end to its high end.

    `line` fills the bar. Each end gets one of the two `caps` or, if it runs off the axis, one of the two `arrows`.
    """
    first, last = axis.cell(estimate.low), axis.cell(estimate.high)
    characters = dict.fromkeys(range(first, last), line)
    characters[first] = arrows[0] if estimate.low < axis.low else caps[0]
    characters[last] = arrows[-1] if estimate.high > axis.high else caps[-1]
    return characters


def whiskers(grid: Grid, at: Point, *ranges: tuple[Axis, Estimate]) -> None:
    """Draw error bars through a point: the horizontal range, and the vertical one if a second is given.

    A bar ends in an arrow where the range goes on beyond the plot.
    """
    point_x, point_y = at
    horizontal, *vertical = ranges
    for x, char in _range_characters(*horizontal, line="─", caps="├┤", arrows="←→").items():
        grid.write(x, point_y, char, "suggestion")
    for axis, estimate in vertical:
        for y, char in _range_characters(axis, estimate, line="│", caps="││", arrows="↓↑").items():
            grid.write(point_x, y, char, "suggestion")


def framed(grid: Grid, across: dict[int, str], up: dict[int, str], margin: int = AXIS_WIDTH) -> list[Line]:
    """Return the grid's lines with an axis on the left and one below. `across` and `up` are their labels by cell."""
    lines = [
        [(up.get(y, "").rjust(margin - 1), "dim"), ("┤" if y in up else "│", "faint"), *grid.rows[y]]
        for y in reversed(range(grid.height))
    ]
    bottom_axis = Grid(grid.width, 1)
    bottom_axis.write(0, 0, "─" * grid.width, "faint", guide=True)
    for x, text in across.items():
        label = f" {text} "
        centred_x = x - len(label) // 2
        bottom_axis.write(min(max(centred_x, 0), grid.width - len(label)), 0, label, "dim")
    return [*lines, [("└".rjust(margin), "faint"), *bottom_axis.rows[0]]]


def _short_label(option: Option) -> str:
    """Return a point's label: "stay" for the current GPU, or else a smaller GPU count, a MIG profile or a model."""
    if option.kind == "stay":
        return "stay"
    if option.kind == "fewer":
        return units.count(option.gpus, "GPU")
    return option.profile or option.card.label


def _drawing_order(option: Option) -> tuple[bool, bool, bool, str]:
    """Return a sort key for GPU options. Where several fall on one cell of the plot, the first is the one drawn.

    First come those that keep every feature that the job may use, then those with a reliable price, and then data
    centre cards.
    """
    has_few_offers = option.kind == "card" and not is_well_quoted(option)
    return not option.is_safe, has_few_offers, not option.card.is_data_centre, _short_label(option)


def _grid_with_guides(x_axis: Axis, y_axis: Axis) -> Grid:
    """Return an empty grid with dotted lines that cross at the current GPU, whose factors are both 1."""
    grid = Grid(x_axis.cells, y_axis.cells)
    grid.write(0, y_axis.cell(1), "·" * grid.width, "faint", guide=True)
    for y in range(grid.height):
        grid.write(x_axis.cell(1), y, "┊", "faint", guide=True)
    return grid


def _draw_points(
    grid: Grid, choice: Choice, points: Mapping[Option, Point], key_options: list[Option], selected: Option
) -> dict[Point, Option]:
    """Draw each GPU option's symbol, and return the option that is visible at each point.

    `key_options` (the selected, current and recommended ones) are drawn first, so that no other hides them.
    """
    others = sorted((option for option in points if option not in key_options), key=_drawing_order)
    visible: dict[Point, Option] = {}
    for option in (*key_options, *others):
        mark = symbol_of(option, choice)
        grid.write(*points[option], mark.symbol, "key" if option == selected else mark.style)
        visible.setdefault(points[option], option)
    return visible


def _draw_labels(
    grid: Grid, points: Mapping[Option, Point], key_options: list[Option], others: list[Option], selected: Option
) -> None:
    """Label the points. `key_options` (the selected, current and recommended GPUs) go first.

    Their labels may move to a nearby row. Those of the `others` may only if the plot has few points, since in a crowd
    such a label would be read as another point's.
    """
    for option in key_options:
        grid.label(*points[option], _short_label(option), "key" if option == selected else "bold", insist=True)
    has_few_points = len(points) <= MAX_POINTS_FOR_LOOSE_LABELS
    for option in others:
        grid.label(*points[option], _short_label(option), "dim", insist=has_few_points)


def _spends_to_plot(choice: Choice, selected: Option, height: int) -> dict[Option, Estimate]:
    """Return the GPU options to plot, each with its cost or GPU-hours relative to the current GPU.

    A plot with few rows gets only the best few options and the selected one.
    """
    options = choice.ranking.options if height >= MIN_ROWS_FOR_ALL_OPTIONS else (*shortlist(choice), selected)
    return {option: spend for option in options if (spend := spend_of(option, choice.ranking))}


def _mouse_targets(visible: Mapping[Point, Option], grid: Grid) -> list[MouseTarget]:
    """Return a target that selects the option at each point. The screen counts rows downwards, from the title."""
    return [
        MouseTarget(AXIS_WIDTH + x, grid.height - y, 1, 1, "option", option.label) for (x, y), option in visible.items()
    ]


def choice_plot(choice: Choice, selected: Option, width: int, height: int) -> Block:
    """Return a scatter plot of the GPUs that a job could use, as speed against cost. `selected` gets error bars.

    Both axes are relative to the current GPU. The cost is in GPU-hours if there are no prices.
    """
    costs = _spends_to_plot(choice, selected, height)
    x_axis = Axis.over((cost.value for cost in costs.values()), width - AXIS_WIDTH)
    y_axis = Axis.over((option.speedup.value for option in costs), height - FRAME_ROWS)
    points = {option: (x_axis.cell(cost.value), y_axis.cell(option.speedup.value)) for option, cost in costs.items()}
    current, recommended = choice.ranking.stay, choice.pick
    key_options = [option for option in dict.fromkeys((selected, current, recommended)) if option and option in points]

    grid = _grid_with_guides(x_axis, y_axis)
    visible = _draw_points(grid, choice, points, key_options, selected)
    if selected in points and selected != current:
        whiskers(grid, points[selected], (x_axis, costs[selected]), (y_axis, selected.speedup))
    others = [option for option in visible.values() if option not in key_options]
    _draw_labels(grid, points, key_options, others[: width * height // CELLS_PER_LABEL], selected)

    plot = framed(grid, x_axis.ticks(apart=8), y_axis.ticks(apart=2))
    return Block([_title(choice, len(points), width), *plot, _legend(choice, width)], _mouse_targets(visible, grid))


def _title(choice: Choice, options_plotted: int, width: int) -> Line:
    """Return the plot's title, which says how many of the options are plotted if that is not all."""
    note = "up and left is better"
    if options_plotted < len(choice.ranking.options):
        note += f"; {options_plotted} of {len(choice.ranking.options)}"
    return section_title(f"Speed against {spend_name(choice.ranking)} to finish", width, note)


def _legend(choice: Choice, width: int) -> Line:
    """Return the meaning of each symbol in use and, if there is room, the name of the horizontal axis."""
    in_use = {symbol_of(option, choice) for option in choice.ranking.options}
    line: Line = [("  ", "")]
    for mark in OPTION_SYMBOLS:
        if mark in in_use:
            line += [(mark.symbol, mark.style), (f" {mark.meaning}  ", "dim")]
    axis_name: Line = [(f"{spend_name(choice.ranking)} →", "dim")]
    return left_and_right(line, axis_name if width_of(line + axis_name) < width else [], width)
