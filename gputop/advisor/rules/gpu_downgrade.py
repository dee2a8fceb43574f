"""A job that leaves its GPU underused can finish for less on a smaller one."""

from collections.abc import Mapping
from functools import lru_cache

from gputop.advisor.advice import Advice
from gputop.advisor.gpu_choice.demand import choice_obstacle, is_saturated, is_underused, ranking_for
from gputop.advisor.gpu_choice.pick import best_value, candidates, is_well_quoted
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking
from gputop.advisor.gpu_choice.wording import move_advice, nothing_on_offer, stay_remark
from gputop.advisor.observation import Observation
from gputop.catalog import Card

RULE = "gpu-downgrade"
MIN_SPEED = 0.5  # time is worth something too
MIN_SPEED_UNPRICED = 0.75  # with no money to save, only a GPU that is nearly as fast is worth the move
MAX_COST = 0.8  # a smaller saving does not pay for the move
FEW_OFFERS_MARGIN = 1.5  # a GPU's median offer is about this much above its cheapest, and a lone offer may be that one


def gpu_downgrade(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest a smaller GPU for a job that underuses its own, or say why it should stay."""
    if is_saturated(observation, earlier):
        return None  # that case is left to gpu-upgrade
    ranking = ranking_for(observation, earlier)
    if not is_underused(observation, earlier):
        return stay_remark(RULE, observation, ranking, "Stay: the card is neither underused nor saturated")
    if ranking is None:
        return choice_obstacle(RULE, observation)
    if remark := nothing_on_offer(RULE, observation, ranking):
        return remark
    if ranking.demand.rented and not ranking.is_priced:
        title = "The card is underused, but has no price on file"
        return stay_remark(RULE, observation, ranking, title, "Give it with --price USD.")

    best = _best_smaller_gpu(ranking)
    if best is None:
        title = "Stay: no smaller card that holds the job is clearly better"
        return stay_remark(RULE, observation, ranking, title)
    saving = f"at ~{best.cost.value:.2f}× the cost to finish" if best.cost else "and this card would be free"
    title = f"{best.label} would do: ~{best.speedup.value:.1f}× the speed, {saving}"
    action = f"Time a short run on {best.card.label} before you move: the host's CPU matters too."
    return move_advice(RULE, observation, ranking, best, title, action, has_key_evidence=observation.has_counters)


@lru_cache(maxsize=RANKINGS_KEPT)
def _best_smaller_gpu(ranking: Ranking) -> Option | None:
    """Return the best other GPU that saves money or, if the present one is not rented, that is smaller.

    The smaller GPU must be nearly as fast, since the only gain is to free the present one.
    """
    demand = ranking.demand
    if demand.rented:
        # A saving that rests on one provider's price is advised only to a user who lists that GPU.
        trusted = (option for option in candidates(ranking) if is_well_quoted(option) or demand.available)
        options = [option for option in trusted if _saves_money(option)]
    else:
        options = [option for option in candidates(ranking) if _is_smaller_and_nearly_as_fast(option, demand.card)]
    return best_value(options, ranking) if options else None


def _saves_money(option: Option) -> bool:
    """Return whether an option is not too slow, is cheaper per hour, and is clearly cheaper to finish on.

    It must save even at the slow end of its estimate. A price that rests on few offers is first raised by a margin.
    """
    cost = option.cost
    if cost is None or option.speedup.value < MIN_SPEED:
        return False
    margin = 1 if is_well_quoted(option) else FEW_OFFERS_MARGIN
    is_cheaper_per_hour = cost.value * option.speedup.value < 1  # cost to finish × speed = hourly price
    return is_cheaper_per_hour and cost.value * margin <= MAX_COST and cost.high * margin < 1


def _is_smaller_and_nearly_as_fast(option: Option, card: Card) -> bool:
    return MIN_SPEED_UNPRICED <= option.speedup.value <= 1 and option.card.memory_gb <= card.memory_gb
