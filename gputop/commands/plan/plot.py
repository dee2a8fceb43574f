"""Time against cost, on the logarithmic axes of the choice of GPU. Down and to the left is better."""

from collections.abc import Iterable, Mapping

from gputop import units
from gputop.commands.plan.answer import Answer, Plan, Question
from gputop.render.choice_plot import Axis, Grid, framed, whiskers
from gputop.render.lines import Line, rule

AXIS_WIDTH = 8
PADDING = 1.1
NEAR_LIMIT = 3  # a budget or a deadline further than this from the front would squeeze it into a corner
_DAY_S = 86400
TIME_TICKS: dict[float, str] = {  # the first that fit are drawn
    count * unit_s: f"{count} {unit}"
    for counts in ((1,), (10, 100, 1000), (3, 30, 300), (2, 6, 12, 20, 5, 50), (4, 8, 15, 18, 40, 70, 200, 500))
    for unit, unit_s, most in (("h", 3600, 18), ("d", _DAY_S, 1000), ("min", 60, 40), ("s", 1, 30))
    for count in counts
    if count <= most
}
ROUND_NUMBERS = [
    n * 10.0**power for n in (1, 5, 2, 3, 1.5, 7, 4, 6, 8) for power in range(-2, 10) if n % 1 == 0 or power > -2
]


def _axis(values: Iterable[float], limit: float | None, cells: int) -> Axis:
    low, *_, high = sorted(values)
    if limit and low / NEAR_LIMIT < limit < high * NEAR_LIMIT:
        low, high = min(low, limit), max(high, limit)
    return Axis(low / PADDING, high * PADDING, cells)


def _amount(n: float) -> str:
    return f"{n:.2f}" if n < 10 and n % 1 else f"{n:,g}" if n < 10**4 else units.large(n)


def plan_plot(question: Question, answer: Answer, labels: Mapping[Plan, str], width: int, height: int) -> list[Line]:
    """Time runs across, as it has the wider range. `labels` are of the plans that the table lists."""
    pick, grid = answer.pick or answer.front[0], Grid(width - AXIS_WIDTH, height - 2)
    across = _axis([*pick.time_s, *(plan.time_s.value for plan in answer.front)], question.deadline_s, grid.width)
    up = _axis([*pick.spend, *(plan.spend.value for plan in answer.front)], question.budget_usd, grid.height)
    at = {plan: (across.cell(plan.time_s.value), up.cell(plan.spend.value)) for plan in answer.front}
    limits = []
    if question.budget_usd and up.low < question.budget_usd < up.high:
        grid.write(0, up.cell(question.budget_usd), "·" * grid.width, "warning", guide=True)
        limits.append("··· budget")
    if question.deadline_s and across.low < question.deadline_s < across.high:
        for y in range(grid.height):
            grid.write(across.cell(question.deadline_s), y, "┊", "warning", guide=True)
        limits.append("┊ deadline")
    grid.write(*at[pick], "★", "key")
    for plan in (*labels, *answer.front):
        grid.write(*at[plan], *((labels[plan], "bold") if plan in labels else ("•", "counter")))
    whiskers(grid, at[pick], (across, pick.time_s), (up, pick.spend))

    amounts = {n: "$" * bool(pick.cost_usd) + _amount(n) for n in ROUND_NUMBERS}
    ticks = across.ticks(8, TIME_TICKS), up.ticks(2, amounts)
    title = f"{'Cost' if pick.cost_usd else 'GPU-hours'} against time"
    return [rule(title, width, "  ".join([*limits, "down and left is better"])), *framed(grid, *ticks, AXIS_WIDTH)]
