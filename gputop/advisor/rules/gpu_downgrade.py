"""A job that leaves its card underused can finish for less on a smaller one."""

from collections.abc import Mapping
from functools import lru_cache

from gputop.advisor.advice import Advice
from gputop.advisor.gpu_choice.demand import choice_obstacle, is_saturated, is_underused, ranking_for
from gputop.advisor.gpu_choice.pick import (
    candidates,
    is_well_quoted,
    nothing_on_offer,
    recommendation,
    stay,
    thriftiest,
)
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking
from gputop.advisor.observation import Observation
from gputop.catalog import Card

RULE = "gpu-downgrade"
MIN_SPEED = 0.5  # time is worth something too
MIN_SPEED_UNPRICED = 0.75  # with no money to save, only a card that is nearly as fast is worth the move
MAX_COST = 0.8  # a smaller saving does not pay for the move
THIN_PRICE_MARGIN = 1.5  # a card's median offer is about this much above its cheapest, and a lone offer may be that


def gpu_downgrade(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if is_saturated(seen, earlier):
        return None  # gpu-upgrade speaks
    ranking = ranking_for(seen, earlier)
    if not is_underused(seen, earlier):
        return stay(RULE, seen, ranking, "Stay: the card is neither underused nor saturated")
    if ranking is None:
        return choice_obstacle(RULE, seen)
    if abstention := nothing_on_offer(RULE, seen, ranking):
        return abstention
    if ranking.demand.rented and not ranking.is_priced:
        return stay(RULE, seen, ranking, "The card is underused, but has no price on file", "Give it with --price USD.")

    best = _pick(ranking)
    if best is None:
        return stay(RULE, seen, ranking, "Stay: no smaller card that holds the job is clearly better")
    saving = f", at ~{best.cost.value:.2f}× the cost to finish" if best.cost else ", and this card would be free"
    title = f"{best.label} would do: ~{best.speedup.value:.1f}× the speed{saving}"
    action = f"Time a short run on {best.card.label} before you move: the host's CPU matters too."
    return recommendation(RULE, seen, ranking, best, title, action, informed=seen.has_counters)


@lru_cache(maxsize=RANKINGS_KEPT)
def _pick(ranking: Ranking) -> Option | None:
    demand = ranking.demand
    if demand.rented:  # a saving that rests on one provider's price is advised only to a user who lists that card
        picks = [o for o in candidates(ranking) if _saves_money(o) and (is_well_quoted(o) or demand.available)]
    else:
        picks = [o for o in candidates(ranking) if _frees_the_card(o, demand.card)]
    return thriftiest(picks, ranking) if picks else None


def _saves_money(option: Option) -> bool:
    """Even at the slow end of its range, and even if a price that rests on few offers is too low."""
    cost, margin = option.cost, 1 if is_well_quoted(option) else THIN_PRICE_MARGIN
    if cost is None or option.speedup.value < MIN_SPEED:
        return False
    cheaper_per_hour = cost.value * option.speedup.value < 1
    return cheaper_per_hour and cost.value * margin <= MAX_COST and cost.high * margin < 1


def _frees_the_card(option: Option, card: Card) -> bool:
    return MIN_SPEED_UNPRICED <= option.speedup.value <= 1 and option.card.memory_gb <= card.memory_gb
