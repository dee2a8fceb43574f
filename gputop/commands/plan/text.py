"""gputop plan as text: the verdict, the front as a plot and a table, and the pick as settings."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import log
from string import ascii_letters

from gputop import units
from gputop.advisor.gpu_choice.pick import NEAR_FACTOR, WELL_QUOTED_OFFERS
from gputop.commands.plan.answer import Answer, Plan, Question, excess
from gputop.commands.plan.exchange import link_between
from gputop.commands.plan.nodes import Layout
from gputop.commands.plan.plot import plan_plot
from gputop.commands.plan.uncertainty import MEANINGS
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.ranges import Estimate
from gputop.privacy.redact import printable
from gputop.render.lines import Line, cells, cut, labelled, rule, stack, with_style
from gputop.render.pages.advice import MAX_WIDTH
from gputop.render.terminal import fact_lines, note_lines, table, verdict_in_view

ROWS = 8
ALIKE = 1.15  # layouts whose times and costs are both within this factor are one row
PLOT_HEIGHT = 11
LABEL_WIDTH = 10
LEAST_NAME = 12
_SHARDINGS = {
    "ddp": "plain DDP",
    "zero1": "ZeRO 1",
    "zero2": "ZeRO 2 (FSDP's SHARD_GRAD_OP)",
    "zero3": "ZeRO 3 (FSDP's FULL_SHARD)",
}
_LINKS = {"nvlink": "NVLink", "pcie": "PCIe", "host": "PCIe without peer-to-peer"}


def _cards(layout: Layout) -> str:
    runs = groupby(node.card.label for node in layout.nodes)
    return " + ".join(f"{len(list(stages)) * layout.width} × {label}" for label, stages in runs)


def _ranged(estimate: Estimate, scale: float = 1, before: str = "", after: str = "") -> str:
    digits = 0 if estimate.value >= 9.95 * scale else 1 if estimate.value >= 0.995 * scale else 2
    digits += digits == 1 and before == "$" and scale == 1  # cents come in twos
    value, low, high = (
        f"{round(each / scale, -1 if each >= 1000 * scale else digits):,.{digits}f}" for each in estimate
    )
    return f"~{before}{value}{after} ({low}–{high})"


def _time(plan: Plan) -> str:
    """In the unit that `units.duration` gives its middle."""
    unit = units.duration(plan.time_s.value).split()[1]
    return _ranged(
        plan.time_s, {"s": 1, "min": 60, "h": 3600, "days": 86400}[unit], after=" " + unit.replace("days", "d")
    )


def _spend(plan: Plan) -> str:
    value = plan.spend.value
    scale, after = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e4 else (1, "")
    return _ranged(plan.spend, scale, "$" * bool(plan.cost_usd), after)


def _in_brief(plan: Plan) -> str:
    return f"{_cards(plan.layout)}: {_time(plan)}, {_spend(plan)}" + " GPU-hours" * (not plan.cost_usd)


def _code(layout: Layout) -> str:
    recipe = layout.recipe
    parts = [recipe.sharding] * (recipe.data > 1) + [f"tp{recipe.tensor}"] * (recipe.tensor > 1)
    parts += [f"pp{recipe.pipeline}"] * (recipe.pipeline > 1) + [f"b{recipe.batch}"] + ["ckpt"] * recipe.checkpointing
    return " ".join(parts)


def _rows(width: int, *entries: tuple[str, str, str]) -> list[Line]:
    parts = (fact_lines([(title, printable(text))], LABEL_WIDTH, width, style) for title, text, style in entries)
    return [line for part in parts for line in part]


def _overruns(question: Question, time_s: float, spend: float) -> str:
    late, dear = excess(question, time_s, spend)
    misses = [f"{units.duration(time_s - (question.deadline_s or 0))} past the deadline"] * (late > 1)
    return " and ".join(misses + [f"{units.dollars(spend - (question.budget_usd or 0))} over the budget"] * (dear > 1))


def _why(question: Question, answer: Answer, pick: Plan) -> str:
    limits = [units.duration(question.deadline_s)] * bool(question.deadline_s)
    within = " and ".join(limits + [units.dollars(question.budget_usd)] * bool(question.budget_usd))
    if not answer.within_limits:
        return f"Nothing finishes within {within}. This is ~{_overruns(question, pick.time_s.value, pick.spend.value)}."
    if not within:
        return f"The plainest and soonest within {NEAR_FACTOR - 1:.0%} of the cheapest, with start-up." * (
            len(answer.front) > 1
        )
    risk = _overruns(question, pick.time_s.high, pick.spend.high)
    verdict = f"The {'cheapest' if question.deadline_s else 'soonest'} within {within}."
    return verdict + f" At the slow end of its range, it is {risk}." * bool(risk)


def _headline(answer: Answer, pick: Plan, width: int) -> list[Line]:
    return _rows(width, ("Pick" if answer.within_limits else "Nearest", _in_brief(pick), "bold"))


def _verdict(question: Question, answer: Answer, pick: Plan, width: int) -> list[Line]:
    ends = {"Soonest": answer.front[0], "Cheapest": answer.front[-1]} if len(answer.front) > 1 else {}
    return _headline(answer, pick, width) + _rows(
        width,
        ("", _why(question, answer, pick), "" if answer.within_limits else "warning"),
        *((title, "The pick" if plan == pick else _in_brief(plan), "") for title, plan in ends.items()),
        ("Plain", _in_brief(answer.plain) if answer.plain else "", ""),
        ("", "With no tensor or pipeline parallelism: --tensor 1 --pipeline 1" * bool(answer.plain), ""),
    )


def _thinned(answer: Answer, pick: Plan) -> list[Plan]:
    """The ends and the pick, and then whichever is least like those chosen."""
    chosen = {answer.front[0], answer.front[-1], pick}

    def distance(plan: Plan) -> float:
        factors = ((plan.time_s.value / each.time_s.value, plan.spend.value / each.spend.value) for each in chosen)
        return min(max(abs(log(factor)) for factor in pair) for pair in factors)

    while len(chosen) < ROWS and distance(furthest := max(answer.front, key=distance)) > log(ALIKE):
        chosen.add(furthest)
    return [plan for plan in answer.front if plan in chosen]


def _table(labels: dict[Plan, str], pick: Plan, width: int) -> list[Line]:
    """Names that do not fit go on below their row."""
    headings = ["", "GPUs", "Layout", "Time", "Cost" if pick.cost_usd else "GPU-hours", ""]
    figures = {p: [_code(p.layout), _time(p), _spend(p), "?" * bool(p.speed.unmeasured)] for p in labels}
    room = max(width - 11 - sum(max(map(cells, column)) for column in zip(*figures.values())), LEAST_NAME)
    rows, owners = [], []
    for plan, label in labels.items():
        whole = printable(_cards(plan.layout))
        first, *others = [whole] if cells(whole) <= room else whole.replace(" + ", "\n+ ").split("\n")
        rows += [[label, cut(first, room), *figures[plan]], *(["", cut(name, room), *[""] * 4] for name in others)]
        owners += [plan] * (1 + len(others))
    heading, *lines = table(headings, rows, left=6)
    return [heading, *(with_style(line, "key") if plan == pick else line for plan, line in zip(owners, lines))]


def _settings(plan: Plan, width: int) -> list[Line]:
    layout, recipe = plan.layout, plan.layout.recipe
    links = dict.fromkeys(_LINKS[link_between(n, recipe.gpus)] for n in layout.nodes if min(recipe.gpus, n.gpus) > 1)
    gbits = min(node.network_gbits for node in layout.nodes)
    machines = [f"{_cards(layout)} in {units.count(layout.machines, 'machine')}", *links]
    machines += [f"{gbits:,g} Gbit/s each"] * (layout.machines > 1)
    if plan.cost_usd:
        machines.append(
            f"{units.dollars(layout.usd_per_hour)}/h"
            + " ~list" * any(n.price and n.price.is_list_price for n in layout.nodes)
        )
    degrees = [f"{recipe.data} replicas with {_SHARDINGS[recipe.sharding]}"] * (recipe.data > 1)
    degrees += [f"tensor-parallel size {recipe.tensor}"] * (recipe.tensor > 1)
    degrees += [f"{recipe.pipeline} pipeline stages"] * (recipe.pipeline > 1)
    runs = groupby(zip(layout.nodes, layout.layers), lambda pair: pair[0].card.label)
    split = "; then ".join(f"{', '.join(str(n) for _, n in stages)} on {label}" for label, stages in runs)
    batch = f"{recipe.batch} a pass, {units.count(recipe.accumulation, 'pass')} a step: {layout.global_batch:,} in all"
    needed, node = max(zip(plan.needed_bytes, layout.nodes), key=lambda pair: pair[0] / capacity_bytes(pair[1].card))
    speed, share = plan.speed.tokens_per_s, plan.speed.exchange_share
    rate = f"~{units.amount(speed.value)} tokens/s ({units.amount(speed.low)}–{units.amount(speed.high)})"
    return _rows(
        width,
        ("Machines", ", ".join(machines), ""),
        ("Parallel", ", ".join(degrees), ""),
        ("Layers", split * (recipe.pipeline > 1), ""),
        ("Batch", f"{batch}. Checkpointing {'on' if recipe.checkpointing else 'off'}", ""),
        ("Memory", f"~{units.size(needed)} with its margin, of ~{units.size(capacity_bytes(node.card))}", ""),
        ("Speed", rate + f"; exchanges take ~{max(share, 0.01):.0%}" * (recipe.gpus > 1), ""),
    )


def _remarks(plans: Sequence[Plan], labels: dict[Plan, str]) -> Iterator[str]:
    def where(name: str) -> str:
        rows = [labels[plan] for plan in plans if name in plan.speed.unmeasured]
        return "" if len(rows) == len(plans) else f" ({', '.join(rows)})"

    if names := [name for name in MEANINGS if any(name in plan.speed.unmeasured for plan in plans)]:
        yield f"? No measurement backs {'; '.join(MEANINGS[name] + where(name) for name in names)}."
    listed = {
        n.card.label: n.price for p in plans if p.cost_usd for n in p.layout.nodes if n.price and n.price.is_list_price
    }
    if listed:
        thin = ", ".join(label for label, price in listed.items() if (price.offers or 0) < WELL_QUOTED_OFFERS)
        date = min(str(price.date) for price in listed.values())
        yield f"Prices are ~list, of {date}" + f", with few offers for the {thin}" * bool(thin) + "."
    yield "Estimates for tuned code, without start-up, evaluation or saving. A range holds about 80% of outcomes."


def plan_lines(question: Question, answer: Answer, width: int, everything: bool = False) -> list[Line]:
    width, job, shape = min(width, MAX_WIDTH), question.space.job, question.predictor.shape
    about = (
        f"{job.mode}, {'amp-' * job.mixed}{job.precision}, {units.amount(question.tokens)} tokens, length {job.seq_len}"
    )
    top = [[(" SIMULATED ", "banner")]] * question.simulated + [rule(cut(printable(shape.name), 40), width, about)]
    notes = note_lines(question.notes, width)
    if (pick := answer.pick) is None:
        large = answer.too_large
        verdict = f"Does not fit: {_cards(large.layout)}, {_code(large.layout)}." if large else "Nothing fits."
        verdict = f"Unknown. {answer.reason}" if answer.reason else verdict
        ways = ", or with ".join(answer.remedies)
        remedy = f"It would fit with {ways}." if ways else "No one change is enough: it needs more, or larger, GPUs."
        top += [
            *labelled([], printable(verdict), width, "warning" if answer.reason else "critical"),
            *labelled([], remedy, width),
        ]
        return stack(top, _settings(large, width) if large else [], notes).lines
    shown = answer.front if everything else _thinned(answer, pick)
    names = iter(ascii_letters)
    labels = {plan: "★" if plan == pick else next(names, "•") for plan in shown}
    hidden = [f"--all lists all {len(answer.front)}."] * (len(shown) < len(answer.front))
    key = ["tp: tensor degree; pp: pipeline stages; b: micro-batch; ckpt: checkpointing."]
    front = len(answer.front) > 1
    lines = stack(
        [*top, *_verdict(question, answer, pick, width)],
        plan_plot(question, answer, labels, width, PLOT_HEIGHT) if front else [],
        [*_table(labels, pick, width), *_dim([*hidden, *key], width)] if front else [],
        [rule("Settings" + " for ★" * front, width), *_settings(pick, width)],
        [*notes, *_dim(list(_remarks(shown, labels)), width)],
    ).lines
    return verdict_in_view(lines, _headline(answer, pick, width))


def unknown_lines(reason: str, width: int) -> list[Line]:
    return labelled(
        [], printable(f"Unknown: no layout can be promised to fit. {reason}"), min(width, MAX_WIDTH), "warning"
    )


def _dim(texts: Sequence[str], width: int) -> list[Line]:
    return [line for text in texts for line in labelled([], printable(text), width, "dim")]
