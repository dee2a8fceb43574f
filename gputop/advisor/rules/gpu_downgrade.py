"""A job that leaves its card underused can finish for less on a smaller one."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.choice import Option, choice_obstacle, is_saturated, is_underused, options, recommendation, use_seen
from gputop.advisor.observation import Observation
from gputop.advisor.rules.sizing import held_back
from gputop.catalog import Card

RULE = "gpu-downgrade"
MIN_SPEED = 0.5  # time is worth something too
MIN_SPEED_UNPRICED = 0.75  # with no money to save, only a card that is nearly as fast is worth the move
MAX_COST = 0.8


def gpu_downgrade(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if abstention := held_back(RULE, seen, earlier):
        return abstention
    if is_saturated(seen, earlier):
        return None  # gpu-upgrade speaks
    if not is_underused(seen, earlier):
        return Advice(RULE, "info", "Stay: the card is neither underused nor saturated", (use_seen(seen),))
    if abstention := choice_obstacle(RULE, seen):
        return abstention
    price, rented = seen.tracks[0].price, seen.billing == "rented"
    if rented and price is None:
        return Advice(
            RULE, "info", "The card is underused, but has no price on file", action="Give it with --price USD."
        )

    found = options(seen, earlier)
    picks = sorted(
        (option for option in found if (_saves_money(option) if rented else _frees_the_card(option, seen.card))),
        key=lambda option: option.cost.value if option.cost else -option.speedup.value,
    )
    if not picks:
        return Advice(RULE, "info", "Stay: no smaller card that holds the job is clearly better", (use_seen(seen),))
    best = picks[0]
    saving = f", at ~{best.cost.value:.2f}× the cost to finish" if best.cost else ", and this card would be free"
    title = f"{best.card.label} would do: ~{best.speedup.value:.1f}× the speed{saving}"
    action = f"Time a short run on {best.card.label} before you move: the host's CPU matters too."
    return recommendation(RULE, seen, picks, best, title, action, informed=seen.has_counters)


def _saves_money(option: Option) -> bool:
    """Even at the slow end of its range."""
    cost = option.cost
    cheaper_per_hour = cost is not None and cost.value * option.speedup.value < 1
    return bool(
        cost and cheaper_per_hour and option.speedup.value >= MIN_SPEED and cost.value <= MAX_COST and cost.high < 1
    )


def _frees_the_card(option: Option, card: Card | None) -> bool:
    return (
        card is not None and MIN_SPEED_UNPRICED <= option.speedup.value <= 1 and option.card.memory_gb <= card.memory_gb
    )
