"""A ranking of GPUs as a table, and one of its options in words."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.findings import Choice, Finding
from gputop.advisor.gpu_choice.pick import WELL_QUOTED_OFFERS, is_well_quoted, shortlist
from gputop.advisor.gpu_choice.ranking import Option, Ranking
from gputop.advisor.session.session import Session
from gputop.estimate.ranges import Estimate
from gputop.render.advice import period_of
from gputop.render.lines import Block, Line, Target, cells, fit, labelled, rule, with_style

LOSSES_WIDTH = 10  # the last column may run on to the edge
GAP = "  "


class Mark(NamedTuple):
    symbol: str
    style: str
    meaning: str


PICK, STAY = Mark("★", "bold suggestion", "advised"), Mark("◆", "bold", "stay")
SAFE, THIN = Mark("●", "counter", "fits"), Mark("•", "counter", "few offers")
LOSSY = Mark("○", "dim", "may not suit")
MARKS = (STAY, PICK, SAFE, THIN, LOSSY)


def mark_of(option: Option, choice: Choice) -> Mark:
    if option.kind == "stay" or option == choice.pick:
        return STAY if option.kind == "stay" else PICK
    thin = option.kind == "card" and option.price is not None and not is_well_quoted(option)
    return LOSSY if not option.is_safe else THIN if thin else SAFE


def spend_of(option: Option, ranking: Ranking) -> Estimate | None:
    """What the options are ranked by."""
    return option.cost if ranking.is_priced else option.gpu_hours


def spend_name(ranking: Ranking) -> str:
    return "cost" if ranking.is_priced else "GPU-hours"


def _factor(value: float) -> str:
    return f"{value:.{2 if value < 0.995 else 1 if value < 9.95 else 0}f}"


def _value(option: Option, estimate: Estimate | None) -> str:
    return "1×" if option.kind == "stay" else f"~{_factor(estimate.value)}×" if estimate else units.UNKNOWN


def _range(option: Option, estimate: Estimate | None) -> str:
    return f"{_factor(estimate.low)}-{_factor(estimate.high)}" if estimate and option.kind != "stay" else ""


def _in_words(estimate: Estimate, what: str) -> str:
    return f"~{_factor(estimate.value)}× the {what} ({_factor(estimate.low)} to {_factor(estimate.high)})"


def _price(option: Option) -> str:
    price = option.price
    return f"~{price.usd_per_hour:.2f}" if price and option.profile else price.in_a_column if price else units.UNKNOWN


def _offers(option: Option) -> str:
    price = option.price
    return units.UNKNOWN if price is None else "share" if option.profile else str(price.offers or "yours")


class Column(NamedTuple):
    heading: str
    cell: Callable[[Option], str]
    drop: int = 0  # the highest goes first in a narrow terminal
    right: bool = True
    style: str = ""


def _columns(ranking: Ranking) -> list[Column]:
    columns = [
        Column("GPU", lambda o: o.label + ", stay" * (o.kind == "stay"), right=False),
        Column("Speed", lambda o: _value(o, o.speedup), 1),
        Column("range", lambda o: _range(o, o.speedup), 5, right=False, style="dim"),
        Column("Cost" if ranking.is_priced else "GPU-hours", lambda o: _value(o, spend_of(o, ranking)), 2),
        Column("range", lambda o: _range(o, spend_of(o, ranking)), 7, right=False, style="dim"),
        Column("$/h", _price, 4),
        Column("Offers", _offers, 6, style="dim"),
        Column("Dated", lambda o: str((o.price and o.price.date) or units.UNKNOWN), 9, style="dim"),
        Column("GB", lambda o: f"{o.memory_gb:g}", 8),
        Column("Loses", lambda o: ", ".join(loss.name for loss in o.losses), 3, right=False),
    ]
    return [column for column in columns if any(column.cell(o) not in ("", units.UNKNOWN) for o in ranking.options)]


def ranked_table(choice: Choice, options: Sequence[Option], width: int, selected: Option | None = None) -> Block:
    """Columns are as wide as the whole ranking needs, so that they keep their place as it scrolls."""
    ranking = choice.ranking
    sized = [(c, max(len(c.heading), *(cells(c.cell(o)) for o in ranking.options))) for c in _columns(ranking)]
    sized = [(column, min(size, LOSSES_WIDTH) if column.heading == "Loses" else size) for column, size in sized]
    while len(sized) > 1 and sum(size + len(GAP) for _, size in sized) > width:
        sized.remove(max(sized, key=lambda entry: entry[0].drop))

    def row(start: Line, texts: Iterable[str], style: str) -> Line:
        line = list(start)
        for (column, size), text in zip(sized, texts):
            padded = text.rjust(size) if column.right else text.ljust(size)
            line.append((GAP * (len(line) > 1) + padded, style or column.style))
        return fit(line, width)

    block = Block([row([("  ", "")], (column.heading for column, _ in sized), "dim")])
    for option in options:
        mark = mark_of(option, choice)
        style = {PICK: "bold", STAY: "bold", LOSSY: "dim"}.get(mark, "")
        line = row([(f"{mark.symbol} ", mark.style)], [column.cell(option) for column, _ in sized], style)
        line = with_style(line, "selected") if option == selected else line
        block.add(Block([line], [Target(0, 0, width, 1, "option", option.label)]))
    return block


def facts_of(option: Option, choice: Choice) -> list[tuple[str, str]]:
    """Headings and sentences."""
    ranking = choice.ranking
    demand, price, spend = ranking.demand, option.price, spend_of(option, ranking)
    gains = [_in_words(option.speedup, "speed"), spend and _in_words(spend, spend_name(ranking))]
    facts = [("Gain", ", ".join(filter(None, gains)))] if option.kind != "stay" else []
    if option == choice.pick:
        facts.append(("Why", _why(choice, option)))
    elif option.kind == "stay" and choice.pick is None:
        facts += [("Why", choice.advice.title), *([("Do", choice.advice.action)] if choice.advice.action else [])]
    if option.kind == "slice":
        share = f"~{units.dollars(price.usd_per_hour)}/h is its share of the card's price" if price else "A MIG slice"
        facts.append(("Price" if price else "Note", f"{share}: it saves only if the rest is used"))
    elif price:
        thin = "" if is_well_quoted(option) else ": too few to rely on"
        over = "; over the budget" if demand.budget and price.usd_per_hour > demand.budget else ""
        facts.append(("Price", f"{price}{' for all' * (option.gpus > 1)} ({price.basis}){thin}{over}"))
    lost = [
        loss.detail + ", and the job may use it" * (loss.matters and loss.name != "headroom") for loss in option.losses
    ]
    if lost:
        facts.append(("Loses", "; ".join(lost)))
    if option.kind == "fewer" and not lost:
        facts.append(("Note", "if its state is sharded, which the driver cannot see, each GPU needs more memory"))
    if option.kind == "card" and option.card.desktop and not demand.card.desktop and not demand.available:
        facts.append(("Note", "a desktop card, which is advised only if it is in available_gpus"))
    return [*facts, ("Holds", f"the peak so far, {units.gib(demand.memory_bytes)} GiB, in {option.memory_gb:g} GB")]


def _why(choice: Choice, pick: Option) -> str:
    if pick.price is None:
        return "about the fastest that will do"
    among = "clearly faster" if choice.advice.rule == "gpu-upgrade" else "fast enough"
    quoted = is_well_quoted(pick) and not choice.ranking.demand.available
    return f"about the cheapest that is {among}" + f" and has {WELL_QUOTED_OFFERS} offers or more" * quoted


def footnote(ranking: Ranking) -> str:
    demand = ranking.demand
    reasons = {
        "too small": ranking.too_small,
        "without a price": ranking.unpriced,
        f"over the budget of {units.dollars(demand.budget)}/h": ranking.over_budget,
    }
    left_out = ", ".join(f"{count} {reason}" for reason, count in reasons.items() if count)
    sentences = (
        demand.one_job_assumed and f"The {demand.gpus} busy GPUs are taken to run one job.",
        demand.available and "Only available_gpus are compared.",
        not demand.rented and not demand.available and "List other cards under available_gpus to compare them.",
        left_out and f"Left out: {left_out}.",
    )
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence)


def whose(session: Session, finding: Finding) -> str:
    """The GPUs, and the time if it has passed."""
    place = f"GPU {units.index_ranges(finding.gpus)}"
    if finding.until_s is None:
        return place
    return f"{place}, {period_of(finding.from_s, finding.until_s, session)}"


def short_table(session: Session, finding: Finding, choice: Choice, width: int) -> list[Line]:
    ranking, shown = choice.ranking, shortlist(choice)
    notes = [
        f"{len(shown)} of {len(ranking.options)} options; --json has them all." * (len(shown) < len(ranking.options)),
        "A slice is priced as its share of the card." * any(o.profile and o.price for o in shown),
        "Sharded state takes more memory on fewer GPUs." * any(o.kind == "fewer" for o in shown),
        footnote(ranking),
    ]
    return [
        rule(f"Which GPU, by {spend_name(ranking)} to finish", width, whose(session, finding)),
        *ranked_table(choice, shown, width).lines,
        *(labelled([("  ", "")], " ".join(filter(None, notes)), width, "dim") if any(notes) else []),
    ]
