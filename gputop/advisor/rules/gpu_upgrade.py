"""A job that saturates its card finishes sooner on a faster one."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.choice import choice_obstacle, is_saturated, options, recommendation, use_seen
from gputop.advisor.observation import Observation
from gputop.advisor.rules.sizing import held_back

RULE = "gpu-upgrade"
MIN_SPEEDUP = 1.4
MIN_SPEEDUP_LOW = 1.05  # faster even at the slow end of its range


def gpu_upgrade(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if held_back(RULE, seen, earlier) or not is_saturated(seen, earlier):
        return None  # gpu-downgrade speaks
    if abstention := choice_obstacle(RULE, seen):
        return abstention
    picks = [o for o in options(seen, earlier) if o.speedup.value >= MIN_SPEEDUP and o.speedup.low >= MIN_SPEEDUP_LOW]
    if not picks:
        return Advice(
            RULE, "info", "Stay: the card is saturated, and none on offer is clearly faster", (use_seen(seen),)
        )

    fastest = max(picks, key=lambda option: option.speedup.value)
    priced = [(option.price.usd_per_hour / option.speedup.value, option) for option in picks if option.price]
    best = min(priced, key=lambda entry: entry[0])[1] if priced else fastest
    cost = f", at ~{best.cost.value:.1f}× the cost to finish" if best.cost else ""
    title = f"{best.card.label} would be ~{best.speedup.value:.1f}× as fast{cost}"
    action = f"To finish sooner, time a short run on {best.card.label}. The data loader has to keep up with it."
    return recommendation(RULE, seen, picks, best, title, action, informed=bool(seen.stated_precision))
