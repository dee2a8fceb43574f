"""Plot the cost of each plan against its time, on logarithmic axes. Down and to the left is better."""

from collections.abc import Iterable, Mapping

from gputop import units
from gputop.commands.plan.answer import Plan, PlanAnswer
from gputop.commands.plan.request import PlanRequest
from gputop.render.choice_plot import Axis, Grid, framed, whiskers
from gputop.render.lines import Line, section_title

AXIS_WIDTH = 8
PADDING = 1.1  # the factor by which an axis reaches beyond its values
LIMIT_IN_VIEW_FACTOR = 3  # a budget or a deadline further from the plans would squeeze them into a corner
TIME_TICK_GAP, COST_TICK_GAP = 8, 2  # the least cells between two ticks
# Ticks are listed from the roundest, and each is drawn if there is room for it.
_TICK_COUNTS = ((1,), (10, 100, 1000), (3, 30, 300), (2, 6, 12, 20, 5, 50), (4, 8, 15, 18, 40, 70, 200, 500))
_TICK_UNITS = (("h", 3600, 18), ("d", 86400, 1000), ("min", 60, 40), ("s", 1, 30))  # name, seconds, largest count
TIME_TICKS: dict[float, str] = {
    count * unit_s: f"{count} {unit}"
    for counts in _TICK_COUNTS
    for unit, unit_s, largest_count in _TICK_UNITS
    for count in counts
    if count <= largest_count
}
COST_TICKS = [
    digits * 10.0**power
    for digits in (1, 5, 2, 3, 1.5, 7, 4, 6, 8)
    for power in range(-2, 10)
    if (digits, power) != (1.5, -2)  # that is not a whole number of cents
]


def _axis(values: Iterable[float], limit: float | None, cells: int) -> Axis:
    """Return an axis of `cells` characters that spans the values, and `limit` (a budget or deadline) if it is near."""
    low, *_, high = sorted(values)
    if limit and low / LIMIT_IN_VIEW_FACTOR < limit < high * LIMIT_IN_VIEW_FACTOR:
        low, high = min(low, limit), max(high, limit)
    return Axis(low / PADDING, high * PADDING, cells)


def _cost_label(cost: float) -> str:
    """Write a tick of the cost axis, as in "0.50", "1,500" or "20k"."""
    if cost < 10 and cost % 1:
        return f"{cost:.2f}"
    return f"{cost:,g}" if cost < 10**4 else units.large(cost)


def _draw_limits(grid: Grid, request: PlanRequest, time_axis: Axis, cost_axis: Axis) -> list[str]:
    """Draw the budget and the deadline as lines, if they are in view, and return their entries for the legend."""
    legend = []
    if request.budget_usd and cost_axis.low < request.budget_usd < cost_axis.high:
        grid.write(0, cost_axis.cell(request.budget_usd), "·" * grid.width, "warning", guide=True)
        legend.append("··· budget")
    if request.deadline_s and time_axis.low < request.deadline_s < time_axis.high:
        for y in range(grid.height):
            grid.write(time_axis.cell(request.deadline_s), y, "┊", "warning", guide=True)
        legend.append("┊ deadline")
    return legend


def plan_plot(
    request: PlanRequest, answer: PlanAnswer, labels: Mapping[Plan, str], width: int, height: int
) -> list[Line]:
    """Plot the cost of each plan on the Pareto front against its time, in characters.

    The recommended plan (`pick`) is a star with error bars. The plans in `labels` get their letter from the table.
    """
    pick, grid = answer.pick or answer.front[0], Grid(width - AXIS_WIDTH, height - 2)
    time_axis = _axis([*pick.time_s, *(plan.time_s.value for plan in answer.front)], request.deadline_s, grid.width)
    cost_axis = _axis([*pick.spend, *(plan.spend.value for plan in answer.front)], request.budget_usd, grid.height)
    cell_of = {plan: (time_axis.cell(plan.time_s.value), cost_axis.cell(plan.spend.value)) for plan in answer.front}
    legend = _draw_limits(grid, request, time_axis, cost_axis)
    # A cell keeps the first mark that is written to it, so the most important go first.
    grid.write(*cell_of[pick], "★", "key")
    for plan, label in labels.items():
        grid.write(*cell_of[plan], label, "bold")
    for plan in answer.front:
        grid.write(*cell_of[plan], "•", "counter")
    whiskers(grid, cell_of[pick], (time_axis, pick.time_s), (cost_axis, pick.spend))

    title, prefix = ("Cost against time", "$") if pick.cost_usd else ("GPU-hours against time", "")
    cost_ticks = cost_axis.ticks(COST_TICK_GAP, {cost: prefix + _cost_label(cost) for cost in COST_TICKS})
    heading = section_title(title, width, "  ".join([*legend, "down and left is better"]))
    return [heading, *framed(grid, time_axis.ticks(TIME_TICK_GAP, TIME_TICKS), cost_ticks, AXIS_WIDTH)]
