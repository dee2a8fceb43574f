"""Chooses from a ranking: the GPUs that can be recommended, the best of them, and those worth showing."""

from collections.abc import Sequence
from functools import lru_cache

from gputop.advisor.findings import Choice
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking

WELL_QUOTED_OFFERS = 3  # with fewer, the median is one provider's price, and the GPU may be hard to get
NEAR_FACTOR, NEAR_SHARE = 1.15, 0.1  # costs within this factor, or this share of the present cost, are a tie
SHORTLIST = 8
USEFUL_SPEED = 0.5  # a slower option is in the ranking, but is not worth pointing out


@lru_cache(maxsize=RANKINGS_KEPT)
def candidates(ranking: Ranking) -> Sequence[Option]:
    """Return the options of moving to another model of GPU that lacks no feature that the job may need.

    A desktop card counts only if the job is on one, or the user lists the GPUs. Under a budget, a GPU needs a price.
    """
    demand = ranking.demand
    allows_desktops = demand.card.desktop or bool(demand.available)
    options = [option for option in ranking.options if option.kind == "card" and option.is_safe]
    if not allows_desktops:
        options = [option for option in options if not option.card.desktop]
    return [option for option in options if option.price] if demand.budget else options


def is_well_quoted(option: Option) -> bool:
    """Return whether an option's price is reliable: the user's own, or the median of enough providers' offers."""
    return option.price is not None and (not option.price.offers or option.price.offers >= WELL_QUOTED_OFFERS)


def best_value(options: Sequence[Option], ranking: Ranking) -> Option:
    """Return the option that is cheapest to finish on, or without prices the one that takes the fewest GPU-hours.

    Options with a reliable price are preferred, unless the user lists the GPUs that they can get. Costs close to the
    lowest count as a tie, which is broken by facts that do not change from one reading to the next.
    """
    demand, present_price = ranking.demand, ranking.stay.price
    if not demand.available:
        options = [option for option in options if is_well_quoted(option)] or options
    costs = {option: option.price.usd_per_hour / option.speedup.value for option in options if option.price}
    tie_margin = NEAR_SHARE * present_price.usd_per_hour if present_price and costs else 0
    costs = costs or {option: option.gpu_hours.value for option in options}
    lowest = min(costs.values())
    tied = [option for option, cost in costs.items() if cost <= max(lowest * NEAR_FACTOR, lowest + tie_margin)]
    return max(tied, key=lambda option: _tie_break(option, demand.card.is_data_centre))


def _tie_break(option: Option, prefers_data_centre: bool) -> tuple[bool, int, float, str]:
    """Return a key that is highest for the preferred one of equally cheap options.

    It goes by data-centre class if that is preferred, then the number of rental offers, then memory bandwidth. No
    reading affects it, so the recommendation does not flicker.
    """
    card, offers = option.card, option.price.offers if option.price else None
    return prefers_data_centre and card.is_data_centre, offers or 0, card.bandwidth_gbs or 0, card.id


def shortlist(choice: Choice) -> list[Option]:
    """Return the few options worth showing, in the ranking's order.

    Places go first to the present GPU, the recommended one, the best data-centre card, the fastest card, the cheapest
    option that is not too slow, a MIG slice, and a smaller number of GPUs. Other cards fill the rest, those with a
    reliable price first.
    """
    ranking = choice.ranking
    fast_enough = [option for option in ranking.options if option.speedup.value >= USEFUL_SPEED]
    cards = [option for option in candidates(ranking) if option in fast_enough]
    cards.sort(key=lambda option: not is_well_quoted(option))
    by_priority = (
        ranking.stay,
        choice.pick,
        next((option for option in cards if option.card.is_data_centre), None),
        max(cards, key=lambda option: option.speedup.value, default=None),
        fast_enough[0],
        _best_of_kind("slice", fast_enough, ranking),
        _best_of_kind("fewer", fast_enough, ranking),
        *cards,
        *ranking.options,
    )
    chosen = list(dict.fromkeys(filter(None, by_priority)))[:SHORTLIST]
    return [option for option in ranking.options if option in chosen]


def _best_of_kind(kind: str, fast_enough: Sequence[Option], ranking: Ranking) -> Option | None:
    """Return the cheapest option of a kind ("slice" of MIG, or "fewer" GPUs) among those that are `fast_enough`.

    If there is none, return the ranking's most expensive option of that kind, which is the largest, or else None.
    """
    return next((option for option in (*fast_enough, *reversed(ranking.options)) if option.kind == kind), None)
