"""The GPUs that a job could run on, as a ranked table, and one of those options in words."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gputop import units
from gputop.advisor.findings import Choice, Finding
from gputop.advisor.gpu_choice.pick import WELL_QUOTED_OFFERS, is_well_quoted, shortlist
from gputop.advisor.gpu_choice.ranking import Option, Ranking
from gputop.advisor.session.session import Session
from gputop.estimate.ranges import Estimate
from gputop.render.advice import period_of
from gputop.render.lines import Block, Line, MouseTarget, fit_to_width, section_title, with_style, wrap_beside_label
from gputop.render.table import Column, fit_columns, heading_line, row_line, sized_to_content

SYMBOL_WIDTH = 2
LOSSES_WIDTH = 10  # the least room worth giving to the last column, which runs on to the edge


class OptionSymbol(NamedTuple):
    """How one kind of option is marked, in the table and in the plot."""

    symbol: str
    style: str
    meaning: str  # for the legend
    row_style: str = ""


CURRENT = OptionSymbol("◆", "bold", "stay", row_style="bold")
ADVISED = OptionSymbol("★", "bold suggestion", "advised", row_style="bold")
FITS = OptionSymbol("●", "counter", "fits")
FEW_OFFERS = OptionSymbol("•", "counter", "few offers")
MAY_NOT_SUIT = OptionSymbol("○", "dim", "may not suit", row_style="dim")
OPTION_SYMBOLS = (CURRENT, ADVISED, FITS, FEW_OFFERS, MAY_NOT_SUIT)


def symbol_of(option: Option, choice: Choice) -> OptionSymbol:
    """Return the symbol for a GPU option: current, recommended, lacking a feature, with few price quotes, or fine."""
    if option.kind == "stay":
        return CURRENT
    if option == choice.pick:
        return ADVISED
    if not option.is_safe:
        return MAY_NOT_SUIT
    is_priced_card = option.kind == "card" and option.price is not None
    return FEW_OFFERS if is_priced_card and not is_well_quoted(option) else FITS


def spend_of(option: Option, ranking: Ranking) -> Estimate | None:
    """Return what the job would cost on this option, relative to the current GPU: in money, or else in GPU-hours."""
    return option.cost if ranking.is_priced else option.gpu_hours


def spend_name(ranking: Ranking) -> str:
    """Return the name of what the options are ranked by."""
    return "cost" if ranking.is_priced else "GPU-hours"


def _two_digits(factor: float) -> str:
    """Write a factor as 0.43, 2.1 or 12."""
    if factor < 0.995:
        return f"{factor:.2f}"
    return f"{factor:.1f}" if factor < 9.95 else f"{factor:.0f}"


def _factor_text(option: Option, estimate: Estimate | None) -> str:
    """Write an estimate as "~2.1×". The current GPU is the baseline, so its factor is exactly 1."""
    if option.kind == "stay":
        return "1×"
    return f"~{_two_digits(estimate.value)}×" if estimate else units.UNKNOWN


def _range_text(option: Option, estimate: Estimate | None) -> str:
    """Write an estimate's range as "1.5-2.6". The current GPU is the baseline, and has none."""
    if estimate is None or option.kind == "stay":
        return ""
    return f"{_two_digits(estimate.low)}-{_two_digits(estimate.high)}"


def _factor_in_words(estimate: Estimate, quantity: str) -> str:
    """Write an estimate as "~2.1× the speed (1.5 to 2.6)"."""
    return (
        f"~{_two_digits(estimate.value)}× the {quantity} ({_two_digits(estimate.low)} to {_two_digits(estimate.high)})"
    )


def _label_text(option: Option) -> str:
    """Return the option's name. The current GPU is marked "stay", since choosing it means not moving the job."""
    return f"{option.label}, stay" if option.kind == "stay" else option.label


def _price_text(option: Option) -> str:
    """Write the option's price per hour. That of a MIG slice is an estimate: its share of the card's."""
    if option.price is None:
        return units.UNKNOWN
    return f"~{option.price.usd_per_hour:.2f}" if option.profile else option.price.table_text


def _offers_text(option: Option) -> str:
    """Write how many providers' offers the price rests on, "share" for a MIG slice, or "yours" for the user's own."""
    if option.price is None:
        return units.UNKNOWN
    return "share" if option.profile else str(option.price.offers or "yours")


def _price_date_text(option: Option) -> str:
    return str(option.price.date) if option.price and option.price.date else units.UNKNOWN


def _losses_text(option: Option) -> str:
    """List the features that the job has on its current GPU and would lose on this option."""
    return ", ".join(loss.name for loss in option.losses)


def _cell(text_of: Callable[[Option], str], style: str = "") -> Callable[[Option], Line]:
    """Return a cell function that shows `text_of` an option in one style."""
    return lambda option: [(text_of(option), style)]


def _has_content(column: Column[Option], options: Sequence[Option]) -> bool:
    """Return whether any option has a known value in the column."""
    return any(text not in ("", units.UNKNOWN) for option in options for text, _ in column.cell(option))


def choice_columns(ranking: Ranking) -> list[Column[Option]]:
    """Return the columns that have something to show, sized for the whole ranking so that scrolling moves none."""
    speed = _cell(lambda option: _factor_text(option, option.speedup))
    speed_range = _cell(lambda option: _range_text(option, option.speedup), "dim")
    spend = _cell(lambda option: _factor_text(option, spend_of(option, ranking)))
    spend_range = _cell(lambda option: _range_text(option, spend_of(option, ranking)), "dim")
    columns = [
        Column("GPU", _cell(_label_text), align_left=True, gap=0),
        Column("Speed", speed, priority=1),
        Column("Speed range", speed_range, priority=5, heading="range", align_left=True),
        Column("Cost", spend, priority=2, heading="Cost" if ranking.is_priced else "GPU-hours"),
        Column("Cost range", spend_range, priority=7, heading="range", align_left=True),
        Column("Price", _cell(_price_text), priority=4, heading="$/h"),
        Column("Offers", _cell(_offers_text, "dim"), priority=6),
        Column("Dated", _cell(_price_date_text, "dim"), priority=9),
        Column("Memory", _cell(lambda option: f"{option.memory_gb:g}"), priority=8, heading="GB"),
        Column("Loses", _cell(_losses_text), priority=3, align_left=True, runs_to_edge=True),
    ]
    sized = [sized_to_content(column, ranking.options) for column in columns if _has_content(column, ranking.options)]
    return [
        replace(column, width=min(column.width, LOSSES_WIDTH)) if column.runs_to_edge else column for column in sized
    ]


def ranked_table(choice: Choice, options: Sequence[Option], width: int, selected: Option | None = None) -> Block:
    """Return a heading and a row for each of `options`, which are some or all of the choice's ranking."""
    columns = fit_columns(choice_columns(choice.ranking), width - SYMBOL_WIDTH)
    block = Block([fit_to_width([(" " * SYMBOL_WIDTH, ""), *heading_line(columns)], width)])
    for option in options:
        mark = symbol_of(option, choice)
        line = fit_to_width([(f"{mark.symbol} ", mark.style), *row_line(columns, option, mark.row_style)], width)
        block.targets.append(MouseTarget(0, len(block), width, 1, "option", option.label))
        block.add([with_style(line, "selected") if option == selected else line])
    return block


Fact = tuple[str, str]  # a label and a sentence
LABELS_BY_IMPORTANCE = LOSES, WHY, DO, PRICE, NOTE, HOLDS, GAIN = "Loses", "Why", "Do", "Price", "Note", "Holds", "Gain"


def facts_of(option: Option, choice: Choice) -> list[Fact]:
    """Return (label, sentence) pairs on one GPU option: its gain, the advice, its price, what it lacks, its memory."""
    ranking = choice.ranking
    memory = f"{option.memory_gb:g} GB; the job's peak so far is {units.gib(ranking.demand.memory_bytes)} GiB"
    return [
        *_gain_facts(option, ranking),
        *_advice_facts(option, choice),
        *_price_facts(option, ranking),
        *_caveat_facts(option, ranking),
        (HOLDS, memory),
    ]


def facts_by_importance(option: Option, choice: Choice) -> list[Fact]:
    """Return the (label, sentence) pairs on a GPU option, the most important first, for where only a few fit.

    The features that the option lacks come first if the job may be using one of them, and are left out if not.
    """
    facts = facts_of(option, choice)
    labels = [label for label in LABELS_BY_IMPORTANCE if label != LOSES or not option.is_safe]
    return [(label, text) for wanted in labels for label, text in facts if label == wanted]


def _gain_facts(option: Option, ranking: Ranking) -> list[Fact]:
    """Give the option's speed and cost relative to the current GPU. The current GPU itself gets nothing."""
    if option.kind == "stay":
        return []
    gain = _factor_in_words(option.speedup, "speed")
    if spend := spend_of(option, ranking):
        gain += f", {_factor_in_words(spend, spend_name(ranking))}"
    return [(GAIN, gain)]


def _advice_facts(option: Option, choice: Choice) -> list[Fact]:
    """Say why this option is the recommended one (`choice.pick`).

    If none is recommended, the option of keeping the current GPU ("stay") says why not, and what to do instead.
    """
    if option == choice.pick:
        return [(WHY, _why_recommended(option, choice))]
    if option.kind != "stay" or choice.pick is not None:
        return []
    facts = [(WHY, choice.advice.title)]
    if choice.advice.action:
        facts.append((DO, choice.advice.action))
    return facts


def _why_recommended(recommended: Option, choice: Choice) -> str:
    """Return in words why this GPU was recommended over the others that could run the job."""
    if recommended.price is None:
        return "about the fastest that will do"
    speed = "clearly faster" if choice.advice.rule == "gpu-upgrade" else "fast enough"
    reason = f"about the cheapest that is {speed}"
    user_listed_gpus = bool(choice.ranking.demand.available)  # then the number of price offers plays no part
    if is_well_quoted(recommended) and not user_listed_gpus:
        reason += f" and has {WELL_QUOTED_OFFERS} offers or more"
    return reason


def _price_facts(option: Option, ranking: Ranking) -> list[Fact]:
    """Give the option's price and its source, with a caveat for a MIG slice, too few offers, or a broken budget."""
    price = option.price
    if option.kind == "slice":
        caveat = "it saves only if the rest is used"
        if price is None:
            return [(NOTE, f"A MIG slice: {caveat}")]
        return [(PRICE, f"~{units.dollars(price.usd_per_hour)}/h is its share of the card's price: {caveat}")]
    if price is None:
        return []
    text = f"{price} for all ({price.basis})" if option.gpus > 1 else f"{price} ({price.basis})"
    if not is_well_quoted(option):
        text += ": too few to rely on"
    budget = ranking.demand.budget
    if budget and price.usd_per_hour > budget:
        text += "; over the budget"
    return [(PRICE, text)]


def _caveat_facts(option: Option, ranking: Ranking) -> list[Fact]:
    """List the features that the job would lose on this GPU option, and any warning on fewer GPUs or a desktop card."""
    facts = []
    # "headroom" is the loss of spare memory, which is no feature that a job could "use".
    losses = [
        f"{loss.detail}, and the job may use it" if loss.matters and loss.name != "headroom" else loss.detail
        for loss in option.losses
    ]
    if losses:
        facts.append((LOSES, "; ".join(losses)))
    elif option.kind == "fewer":
        facts.append((NOTE, "if its state is sharded, which the driver cannot see, each GPU needs more memory"))
    demand = ranking.demand
    moves_to_desktop_card = option.kind == "card" and option.card.desktop and not demand.card.desktop
    if moves_to_desktop_card and not demand.available:
        facts.append((NOTE, "a desktop card, which is advised only if it is in available_gpus"))
    return facts


def footnote(ranking: Ranking) -> str:
    """Return the sentences under the table: what the ranking assumes, and which cards it leaves out."""
    demand = ranking.demand
    sentences = []
    if demand.one_job_assumed:
        sentences.append(f"The {demand.gpus} busy GPUs are assumed to run one job.")
    if demand.available:  # the config's `available_gpus`
        sentences.append("Only available_gpus are compared.")
    elif not demand.rented:
        sentences.append("List other cards under available_gpus to compare them.")
    counts_and_reasons = (
        (ranking.too_small, "too small"),
        (ranking.unpriced, "without a price"),
        (ranking.over_budget, f"over the budget of {units.dollars(demand.budget)}/h"),
    )
    if left_out := ", ".join(f"{count} {reason}" for count, reason in counts_and_reasons if count):
        sentences.append(f"Left out: {left_out}.")
    return " ".join(sentences)


def gpus_and_period(session: Session, finding: Finding) -> str:
    """Return which GPUs a finding is about and, if it has ended, when it held."""
    gpus = f"GPU {units.index_ranges(finding.gpus)}"
    if finding.until_s is None:
        return gpus
    return f"{gpus}, {period_of(finding.from_s, finding.until_s, session)}"


def short_table(session: Session, finding: Finding, choice: Choice, width: int) -> list[Line]:
    """Return a table of the best few GPUs for a job, with a title and notes, for the printed summary."""
    ranking, options = choice.ranking, shortlist(choice)
    marks = {symbol_of(option, choice) for option in options}
    notes = [", ".join(f"{mark.symbol} {mark.meaning}" for mark in OPTION_SYMBOLS if mark in marks) + "."]
    if len(options) < len(ranking.options):
        notes.append(f"{len(options)} of {len(ranking.options)} options; --json has them all.")
    if any(option.profile and option.price for option in options):
        notes.append("A slice is priced as its share of the card.")
    if any(option.kind == "fewer" for option in options):
        notes.append("Sharded state takes more memory on fewer GPUs.")
    if assumptions := footnote(ranking):
        notes.append(assumptions)
    lines = [section_title(f"Which GPU, by {spend_name(ranking)} to finish", width, gpus_and_period(session, finding))]
    lines += ranked_table(choice, options, width).lines
    return lines + wrap_beside_label([("  ", "")], " ".join(notes), width, "dim")
