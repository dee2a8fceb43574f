"""A job that saturates its card finishes sooner on a faster one."""

from collections.abc import Mapping
from functools import lru_cache

from gputop.advisor.advice import Advice
from gputop.advisor.gpu_choice.demand import choice_obstacle, is_saturated, ranking_for
from gputop.advisor.gpu_choice.pick import candidates, nothing_on_offer, recommendation, stay, thriftiest
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking
from gputop.advisor.observation import Observation

RULE = "gpu-upgrade"
MIN_SPEEDUP = 1.4  # a smaller gain does not pay for the move
MIN_SPEEDUP_LOW = 1.05  # faster even at the slow end of its range
BLACKWELL = 10  # its compute capability, for which older builds of PyTorch have no kernels


def gpu_upgrade(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if not is_saturated(seen, earlier):
        return None  # gpu-downgrade speaks
    ranking = ranking_for(seen, earlier)
    if ranking is None:
        return choice_obstacle(RULE, seen)
    if abstention := nothing_on_offer(RULE, seen, ranking):
        return abstention
    best = _pick(ranking)
    if best is None:
        among = "within the budget" if ranking.over_budget else "on offer"
        return stay(RULE, seen, ranking, f"Stay: the card is saturated, and none {among} is clearly faster")

    cost = f", at ~{best.cost.value:.1f}× the cost to finish" if best.cost else ""
    title = f"{best.label} would be ~{best.speedup.value:.1f}× as fast{cost}"
    action = f"To finish sooner, time a short run on {best.card.label}. The data loader has to keep up with it."
    if (best.card.compute_capability or 0) >= BLACKWELL > (seen.compute_capability or 0):
        action += " It needs a build for CUDA 12.8 or later."
    return recommendation(RULE, seen, ranking, best, title, action, informed=bool(seen.stated_precision))


@lru_cache(maxsize=RANKINGS_KEPT)
def _pick(ranking: Ranking) -> Option | None:
    picks = [o for o in candidates(ranking) if o.speedup.value >= MIN_SPEEDUP and o.speedup.low >= MIN_SPEEDUP_LOW]
    return thriftiest(picks, ranking) if picks else None
