"""A job that saturates its GPU finishes sooner on a faster one."""

from collections.abc import Mapping
from functools import lru_cache

from gputop.advisor.advice import Advice
from gputop.advisor.capabilities import capabilities_of
from gputop.advisor.gpu_choice.demand import choice_obstacle, is_saturated, ranking_for
from gputop.advisor.gpu_choice.pick import best_value, candidates
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking
from gputop.advisor.gpu_choice.wording import move_advice, nothing_on_offer, stay_remark
from gputop.advisor.observation import Observation

RULE = "gpu-upgrade"
MIN_SPEEDUP = 1.4  # a smaller gain does not pay for the move
MIN_SPEEDUP_LOW = 1.05  # at the slow end of its range


def gpu_upgrade(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest a faster GPU for a job that saturates its own, or say why it should stay."""
    if not is_saturated(observation, earlier):
        return None  # that case is left to gpu-downgrade
    ranking = ranking_for(observation, earlier)
    if ranking is None:
        return choice_obstacle(RULE, observation)
    if remark := nothing_on_offer(RULE, observation, ranking):
        return remark
    best = _best_faster_gpu(ranking)
    if best is None:
        among = "within the budget" if ranking.over_budget else "on offer"
        title = f"Stay: the card is saturated, and none {among} is clearly faster"
        return stay_remark(RULE, observation, ranking, title)

    cost = f", at ~{best.cost.value:.1f}× the cost to finish" if best.cost else ""
    title = f"{best.label} would be ~{best.speedup.value:.1f}× as fast{cost}"
    action = f"To finish sooner, time a short run on {best.card.label}. The data loader has to keep up with it."
    if capabilities_of(best.card).needs_cuda_12_8 and not observation.capabilities.needs_cuda_12_8:
        action += " It needs a build for CUDA 12.8 or later."
    knows_precision = bool(observation.stated_precision)
    return move_advice(RULE, observation, ranking, best, title, action, has_key_evidence=knows_precision)


def is_clearly_faster(option: Option) -> bool:
    """Return whether an option is likely to be much faster, and is faster even at the slow end of its range."""
    return option.speedup.value >= MIN_SPEEDUP and option.speedup.low >= MIN_SPEEDUP_LOW


@lru_cache(maxsize=RANKINGS_KEPT)
def _best_faster_gpu(ranking: Ranking) -> Option | None:
    """Return the best value among the GPUs that are clearly faster, or None if there is none."""
    options = [option for option in candidates(ranking) if is_clearly_faster(option)]
    return best_value(options, ranking) if options else None
