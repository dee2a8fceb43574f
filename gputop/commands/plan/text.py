"""Write the result of `gputop plan` as text: the verdict, the front as a plot and a table, and the pick's settings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import log
from string import ascii_letters

from gputop import units
from gputop.advisor.gpu_choice.pick import NEAR_FACTOR, WELL_QUOTED_OFFERS
from gputop.commands.plan.answer import Plan, PlanAnswer
from gputop.commands.plan.communication_time import link_between
from gputop.commands.plan.layout import Layout
from gputop.commands.plan.plot import plan_plot
from gputop.commands.plan.request import PlanRequest
from gputop.commands.plan.uncertainty import UNMEASURED_IN_WORDS
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.ranges import Estimate
from gputop.privacy.redact import printable
from gputop.render.lines import Line, cell_count, section_title, stack, truncate, with_style, wrap_beside_label
from gputop.render.table import text_table
from gputop.render.terminal import fact_lines, note_lines, verdict_in_view

MAX_WIDTH = 110  # longer lines are hard to read
MOST_ROWS = 8
SIMILAR_FACTOR = 1.15  # of layouts whose times and costs are both within this factor, only one gets a row
PLOT_HEIGHT = 11
LABEL_WIDTH = 10
MODEL_NAME_WIDTH = 40
LEAST_GPUS_WIDTH = 12  # of the table's column of GPUs
LABEL_AND_GAPS_WIDTH = 11  # of the table's first column, and the five gaps between its columns
_SHARDINGS = {
    "ddp": "plain DDP",
    "zero1": "ZeRO 1",
    "zero2": "ZeRO 2 (FSDP's SHARD_GRAD_OP)",
    "zero3": "ZeRO 3 (FSDP's FULL_SHARD)",
}
_LINKS = {"nvlink": "NVLink", "pcie": "PCIe", "host": "PCIe without peer-to-peer"}
_TIME_UNITS = {"s": (1, " s"), "min": (60, " min"), "h": (3600, " h"), "days": (86400, " d")}  # seconds, and suffix
_TABLE_KEY = "tp: tensor-parallel size; pp: pipeline stages; b: micro-batch; ckpt: checkpointing."


def _gpus_text(layout: Layout) -> str:
    """Name a layout's GPUs in the order of its stages, as in "8 × H100 + 16 × A100"."""
    runs = groupby(node.card.label for node in layout.nodes)
    return " + ".join(f"{len(list(stages)) * layout.width} × {label}" for label, stages in runs)


def _range_text(estimate: Estimate, unit: float = 1, prefix: str = "", suffix: str = "") -> str:
    """Write an estimate in multiples of `unit`, to about two digits, as in "~$1.2k (1.0–1.5)"."""
    if estimate.value >= 9.95 * unit:  # it rounds to 10 or more
        decimals = 0
    elif estimate.value >= 0.995 * unit:
        decimals = 2 if prefix == "$" and unit == 1 else 1  # cents are written with two digits
    else:
        decimals = 2

    def number(value: float) -> str:
        rounded = round(value / unit, -1 if value >= 1000 * unit else decimals)  # from 1,000 on, to tens
        return f"{rounded:,.{decimals}f}"

    return f"~{prefix}{number(estimate.value)}{suffix} ({number(estimate.low)}–{number(estimate.high)})"


def _time_text(plan: Plan) -> str:
    """Write a plan's time and its range, in the unit that `units.duration` chooses for the estimate."""
    _, unit_name = units.duration(plan.time_s.value).split()
    unit_s, suffix = _TIME_UNITS[unit_name]
    return _range_text(plan.time_s, unit_s, suffix=suffix)


def _spend_text(plan: Plan) -> str:
    """Write a plan's dollars or GPU-hours and their range, in thousands or millions if they are many."""
    prefix = "$" if plan.cost_usd else ""
    if plan.spend.value >= 1e6:
        return _range_text(plan.spend, 1e6, prefix, "M")
    if plan.spend.value >= 1e4:
        return _range_text(plan.spend, 1e3, prefix, "k")
    return _range_text(plan.spend, 1, prefix)


def _plan_summary(plan: Plan) -> str:
    """Describe a plan in one line: its GPUs, its time and its cost."""
    summary = f"{_gpus_text(plan.layout)}: {_time_text(plan)}, {_spend_text(plan)}"
    return summary if plan.cost_usd else f"{summary} GPU-hours"


def _abbreviated_settings(recipe: Recipe) -> str:
    """Write a recipe's parallelism and batch in the table's abbreviations, as in "zero1 tp2 b4 ckpt"."""
    parts = [recipe.sharding] if recipe.data > 1 else []
    if recipe.tensor > 1:
        parts.append(f"tp{recipe.tensor}")
    if recipe.pipeline > 1:
        parts.append(f"pp{recipe.pipeline}")
    parts.append(f"b{recipe.batch}")
    if recipe.checkpointing:
        parts.append("ckpt")
    return " ".join(parts)


def _fact(label: str, text: str, width: int, style: str = "") -> list[Line]:
    """Return a text that wraps beside its label, or no lines if the text is empty."""
    return fact_lines([(label, printable(text))], LABEL_WIDTH, width, style)


def _dim_lines(texts: Sequence[str], width: int) -> list[Line]:
    return [line for text in texts for line in wrap_beside_label([], printable(text), width, "dim")]


def _overruns_text(request: PlanRequest, time_s: float, spend: float) -> str:
    """Say by how much a time and a cost in dollars miss the deadline and the budget. Return "" if they miss neither."""
    overruns = []
    if request.deadline_s and time_s > request.deadline_s:
        overruns.append(f"{units.duration(time_s - request.deadline_s)} past the deadline")
    if request.budget_usd and spend > request.budget_usd:
        overruns.append(f"{units.dollars(spend - request.budget_usd)} over the budget")
    return " and ".join(overruns)


def _limits_text(request: PlanRequest) -> str:
    """Write the deadline and the budget, as in "3 days and $2,000". Return "" if there is neither."""
    limits = []
    if request.deadline_s:
        limits.append(units.duration(request.deadline_s))
    if request.budget_usd:
        limits.append(units.dollars(request.budget_usd))
    return " and ".join(limits)


def _reason_for_pick(request: PlanRequest, answer: PlanAnswer, pick: Plan) -> str:
    """Say why `pick` is the recommended plan, and whether it may miss the deadline or the budget.

    Return "" if there is no such limit, and only one plan to choose from.
    """
    limits = _limits_text(request)
    if not answer.within_limits:
        overruns = _overruns_text(request, pick.time_s.value, pick.spend.value)
        return f"Nothing finishes within {limits}. This is ~{overruns}."
    if limits:
        reason = f"The {'cheapest' if request.deadline_s else 'fastest'} within {limits}."
        overruns = _overruns_text(request, pick.time_s.high, pick.spend.high)
        return f"{reason} At the slow end of its range, it is {overruns}." if overruns else reason
    if len(answer.front) == 1:
        return ""
    return f"The simplest and fastest within {NEAR_FACTOR - 1:.0%} of the lowest cost, counting start-up."


def _headline(answer: PlanAnswer, pick: Plan, width: int) -> list[Line]:
    """Return the first line: the recommended plan, labelled "Nearest" if it misses the deadline or the budget."""
    return _fact("Pick" if answer.within_limits else "Nearest", _plan_summary(pick), width, "bold")


def _verdict_lines(request: PlanRequest, answer: PlanAnswer, pick: Plan, width: int) -> list[Line]:
    """Return the lines on the recommended plan (`pick`) and its reason, and on the fastest and the cheapest plan.

    If the recommended plan needs tensor or pipeline parallelism, add the best plan that does not.
    """
    lines = _headline(answer, pick, width)
    lines += _fact("", _reason_for_pick(request, answer, pick), width, "" if answer.within_limits else "warning")
    if len(answer.front) > 1:
        for label, plan in (("Fastest", answer.front[0]), ("Cheapest", answer.front[-1])):
            lines += _fact(label, "The pick" if plan == pick else _plan_summary(plan), width)
    if answer.data_parallel_pick:
        lines += _fact("Simpler", _plan_summary(answer.data_parallel_pick), width)
        lines += _fact("", "With no tensor or pipeline parallelism: --tensor 1 --pipeline 1", width)
    return lines


def _log_distance(plan: Plan, other: Plan) -> float:
    """Return the logarithm of the larger of the factors by which two plans' times and costs differ."""
    return max(abs(log(plan.time_s.value / other.time_s.value)), abs(log(plan.spend.value / other.spend.value)))


def _plans_worth_showing(front: Sequence[Plan], pick: Plan) -> list[Plan]:
    """Choose the table's rows from the Pareto front, which runs from the fastest plan to the cheapest.

    Take both ends and the recommended plan, `pick`. Then keep adding the plan that is least like those chosen, until
    the table is full or the rest are all similar to one of them.
    """
    chosen = {front[0], front[-1], pick}

    def distance_to_chosen(plan: Plan) -> float:
        return min(_log_distance(plan, other) for other in chosen)

    while len(chosen) < MOST_ROWS:
        furthest = max(front, key=distance_to_chosen)
        if distance_to_chosen(furthest) <= log(SIMILAR_FACTOR):
            break
        chosen.add(furthest)
    return [plan for plan in front if plan in chosen]


def _figure_cells(plan: Plan) -> list[str]:
    """Return a plan's table cells for its settings, time and cost, and "?" if no measured run had its features."""
    mark = "?" if plan.speed.unmeasured else ""
    return [_abbreviated_settings(plan.layout.recipe), _time_text(plan), _spend_text(plan), mark]


def _table_lines(labels: Mapping[Plan, str], pick: Plan, width: int) -> list[Line]:
    """Return the table of the plans in `labels`, with the recommended one, `pick`, highlighted.

    If a plan's list of GPU types is too wide for its column, it continues on the rows below.
    """
    headings = ["", "GPUs", "Layout", "Time", "Cost" if pick.cost_usd else "GPU-hours", ""]
    figures = {plan: _figure_cells(plan) for plan in labels}
    figures_width = sum(max(map(cell_count, column)) for column in zip(*figures.values()))
    gpus_width = max(width - LABEL_AND_GAPS_WIDTH - figures_width, LEAST_GPUS_WIDTH)
    rows, plan_of_row = [], []
    for plan, label in labels.items():
        gpus = printable(_gpus_text(plan.layout))
        first_gpus, *more_gpus = [gpus] if cell_count(gpus) <= gpus_width else gpus.replace(" + ", "\n+ ").split("\n")
        rows.append([label, truncate(first_gpus, gpus_width), *figures[plan]])
        rows += [["", truncate(text, gpus_width), "", "", "", ""] for text in more_gpus]
        plan_of_row += [plan] * (1 + len(more_gpus))
    heading, *lines = text_table(headings, rows, left=len(headings))
    return [heading, *(with_style(line, "key") if plan == pick else line for plan, line in zip(plan_of_row, lines))]


def _machines_text(plan: Plan) -> str:
    """Describe a plan's machines: their GPUs, the links and the network that it uses, and their hourly price."""
    layout, gpus = plan.layout, plan.layout.recipe.gpus
    parts = [f"{_gpus_text(layout)} in {units.count(layout.machines, 'machine')}"]
    parts += dict.fromkeys(_LINKS[link_between(node, gpus)] for node in layout.nodes if min(gpus, node.gpus) > 1)
    if layout.machines > 1:
        parts.append(f"{min(node.network_gbits for node in layout.nodes):,g} Gbit/s each")
    if plan.cost_usd:
        uses_list_prices = any(node.price and node.price.is_list_price for node in layout.nodes)
        parts.append(f"{units.dollars(layout.usd_per_hour)}/h" + (" ~list" if uses_list_prices else ""))
    return ", ".join(parts)


def _parallelism_text(recipe: Recipe) -> str:
    """Describe the data, tensor and pipeline parallelism. Return "" for a single GPU."""
    parts = []
    if recipe.data > 1:
        parts.append(f"{recipe.data} replicas with {_SHARDINGS[recipe.sharding]}")
    if recipe.tensor > 1:
        parts.append(f"tensor-parallel size {recipe.tensor}")
    if recipe.pipeline > 1:
        parts.append(f"{recipe.pipeline} pipeline stages")
    return ", ".join(parts)


def _layer_split_text(layout: Layout) -> str:
    """List the layers of each pipeline stage, as in "10, 10 on H100; then 6, 6 on A100"."""
    parts = []
    for label, stages in groupby(range(len(layout.nodes)), key=lambda stage: layout.nodes[stage].card.label):
        parts.append(f"{', '.join(str(layout.layers[stage]) for stage in stages)} on {label}")
    return "; then ".join(parts)


def _memory_text(plan: Plan) -> str:
    """Say how much memory the fullest stage needs, and how much its card has."""
    stages = [(needed, capacity_bytes(node.card)) for needed, node in zip(plan.needed_bytes, plan.layout.nodes)]
    shares = [needed / usable for needed, usable in stages]
    needed_bytes, usable_bytes = stages[shares.index(max(shares))]
    return f"~{units.size(needed_bytes)} with its margin, of ~{units.size(usable_bytes)}"


def _speed_text(plan: Plan) -> str:
    """Give the tokens a second and, with several GPUs, the share of a step that goes to communication."""
    rate = plan.speed.tokens_per_s
    text = f"~{units.amount(rate.value)} tokens/s ({units.amount(rate.low)}–{units.amount(rate.high)})"
    if plan.layout.recipe.gpus > 1:
        text += f"; communication takes ~{max(plan.speed.communication_share, 0.01):.0%} of a step"
    return text


def _settings_lines(plan: Plan, width: int) -> list[Line]:
    """Return the labelled lines that say how to set a plan up, and what to expect of it."""
    layout, recipe = plan.layout, plan.layout.recipe
    batch = f"{recipe.batch} a pass, {units.count(recipe.accumulation, 'pass')} a step: {layout.global_batch:,} in all"
    rows = {
        "Machines": _machines_text(plan),
        "Parallel": _parallelism_text(recipe),
        "Layers": _layer_split_text(layout) if recipe.pipeline > 1 else "",
        "Batch": f"{batch}. Checkpointing {'on' if recipe.checkpointing else 'off'}",
        "Memory": _memory_text(plan),
        "Speed": _speed_text(plan),
    }
    return [line for label, text in rows.items() for line in _fact(label, text, width)]


def _unmeasured_features(labels: Mapping[Plan, str]) -> Iterator[str]:
    """Yield each feature of the plans, such as a pipeline, for which the speed model was never checked on a real run.

    `labels` has each plan's label in the table. Unless all plans have the feature, the labels of those that do follow
    it.
    """
    for feature, words in UNMEASURED_IN_WORDS.items():
        rows = [label for plan, label in labels.items() if feature in plan.speed.unmeasured]
        if rows:
            yield words if len(rows) == len(labels) else f"{words} ({', '.join(rows)})"


def _list_price_caveat(plans: Iterable[Plan]) -> str | None:
    """Return a sentence on the age of the list prices that the plans use, and on those that rest on few offers."""
    nodes = [node for plan in plans if plan.cost_usd for node in plan.layout.nodes]
    prices = {node.card.label: node.price for node in nodes if node.price and node.price.is_list_price}
    if not prices:
        return None
    sentence = f"Prices marked ~list are list prices as of {min(str(price.date) for price in prices.values())}"
    scarce = ", ".join(card for card, price in prices.items() if (price.offers or 0) < WELL_QUOTED_OFFERS)
    return f"{sentence}, with few offers for the {scarce}." if scarce else f"{sentence}."


def _caveats(labels: Mapping[Plan, str]) -> Iterator[str]:
    """Yield the sentences that end the output: what was not measured, where prices come from, and what is left out."""
    if features := "; ".join(_unmeasured_features(labels)):
        yield f"? Not checked against any measurement: {features}."
    if price_caveat := _list_price_caveat(labels):
        yield price_caveat
    yield "Estimates for tuned code, without start-up, evaluation or saving. A range holds about 80% of outcomes."


def _title_lines(request: PlanRequest, width: int) -> list[Line]:
    """Return the line that names the model and the job, under a banner if a simulated run calibrated the plan."""
    job = request.space.job
    precision = f"amp-{job.precision}" if job.mixed else job.precision
    description = f"{job.mode}, {precision}, {units.amount(request.tokens)} tokens, length {job.seq_len}"
    title = section_title(truncate(printable(request.speed_model.shape.name), MODEL_NAME_WIDTH), width, description)
    return [[(" SIMULATED ", "banner")], title] if request.simulated else [title]


def _nothing_fits_lines(request: PlanRequest, answer: PlanAnswer, width: int) -> list[Line]:
    """Return the whole text if nothing fits: the verdict, what would fit, and any layout that the flags asked for."""
    too_large = answer.too_large
    verdict, style = "Nothing fits.", "critical"
    if answer.reason:
        verdict, style = f"Unknown. {answer.reason}", "warning"
    elif too_large:
        verdict = f"Does not fit: {_gpus_text(too_large.layout)}, {_abbreviated_settings(too_large.layout.recipe)}."
    remedy = "No one change is enough: it needs more, or larger, GPUs."
    if answer.remedies:
        remedy = f"It would fit with {', or with '.join(answer.remedies)}."
    return stack(
        [
            *_title_lines(request, width),
            *wrap_beside_label([], printable(verdict), width, style),
            *wrap_beside_label([], remedy, width),
        ],
        _settings_lines(too_large, width) if too_large else [],
        note_lines(request.notes, width),
    ).lines


def plan_lines(request: PlanRequest, answer: PlanAnswer, width: int, show_all: bool = False) -> list[Line]:
    """Return the whole text of `gputop plan`, in which a star marks the recommended plan (`pick`).

    With `show_all`, the table has every plan on the Pareto front of time against cost, and not a selection.
    """
    width, pick = min(width, MAX_WIDTH), answer.pick
    if pick is None:
        return _nothing_fits_lines(request, answer, width)
    shown, letters = answer.front if show_all else _plans_worth_showing(answer.front, pick), iter(ascii_letters)
    labels = {plan: "★" if plan == pick else next(letters, "•") for plan in shown}
    sections = [[*_title_lines(request, width), *_verdict_lines(request, answer, pick, width)]]
    has_choice = len(answer.front) > 1
    if has_choice:
        hints = (
            [f"--all lists all {len(answer.front)}.", _TABLE_KEY] if len(shown) < len(answer.front) else [_TABLE_KEY]
        )
        sections.append(plan_plot(request, answer, labels, width, PLOT_HEIGHT))
        sections.append([*_table_lines(labels, pick, width), *_dim_lines(hints, width)])
    sections.append(
        [section_title("Settings for ★" if has_choice else "Settings", width), *_settings_lines(pick, width)]
    )
    sections.append([*note_lines(request.notes, width), *_dim_lines(list(_caveats(labels)), width)])
    return verdict_in_view(stack(*sections).lines, _headline(answer, pick, width))


def unknown_lines(reason: str, width: int) -> list[Line]:
    """Return the whole text for a model whose memory cannot be counted."""
    text = printable(f"Unknown: the memory cannot be estimated, so no layout is known to fit. {reason}")
    return wrap_beside_label([], text, min(width, MAX_WIDTH), "warning")
