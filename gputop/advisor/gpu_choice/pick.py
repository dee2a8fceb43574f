"""From a ranking to one card and its evidence."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from gputop.advisor.advice import Advice
from gputop.advisor.findings import Choice
from gputop.advisor.gpu_choice.demand import use_seen
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking
from gputop.advisor.observation import Observation

WELL_QUOTED_OFFERS = 3  # with fewer, the median is one provider's price, and the card may be hard to get
NEAR_FACTOR, NEAR_SHARE = 1.15, 0.1  # costs this close, or apart by this share of the present cost, are a tie
NOTABLY_FASTER = 1.3  # than the pick, to be named beside it
SHORTLIST = 8
USEFUL_SPEED = 0.5  # a slower alternative is in the ranking, but not worth a line of evidence


@lru_cache(maxsize=RANKINGS_KEPT)
def candidates(ranking: Ranking) -> Sequence[Option]:
    """Other cards that lose nothing that the job may be using. A GeForce needs to be asked for, or in use already."""
    demand = ranking.demand
    desktops_too = demand.card.desktop or bool(demand.available)
    return [
        option
        for option in ranking.options
        if option.kind == "card"
        and option.is_safe
        and (desktops_too or not option.card.desktop)
        and (option.price or not demand.budget)
    ]


def is_well_quoted(option: Option) -> bool:
    return option.price is not None and (option.price.offers or WELL_QUOTED_OFFERS) >= WELL_QUOTED_OFFERS


def thriftiest(picks: Sequence[Option], ranking: Ranking) -> Option:
    """The cheapest to finish on, or without prices the fastest. Ties go by an order that no reading can change."""
    demand, present = ranking.demand, ranking.stay.price
    trusted = picks if demand.available else [option for option in picks if is_well_quoted(option)] or picks
    spend = {o: o.price.usd_per_hour / o.speedup.value for o in trusted if o.price} or {
        o: o.gpu_hours.value for o in trusted
    }
    least = min(spend.values())
    slack = NEAR_SHARE * present.usd_per_hour if present and next(iter(spend)).price else 0

    def standing(option: Option) -> tuple[bool, int, float, str]:
        card, offers = option.card, option.price.offers if option.price else None
        return card.data_centre and demand.card.data_centre, offers or 0, card.bandwidth_gbs or 0, card.id

    return max((o for o in spend if spend[o] <= max(least * NEAR_FACTOR, least + slack)), key=standing)


def shortlist(choice: Choice) -> list[Option]:
    """Staying, the pick, the best of each other kind, and then the best cards that can be relied on."""
    ranking = choice.ranking
    useful = [option for option in ranking.options if option.speedup.value >= USEFUL_SPEED]
    cards = sorted((o for o in candidates(ranking) if o in useful), key=lambda o: not is_well_quoted(o))
    kinds = [
        next((o for o in (*useful, *reversed(ranking.options)) if o.kind == kind), None) for kind in ("slice", "fewer")
    ]
    centre = next((option for option in cards if option.card.data_centre), None)
    fastest = max(cards, key=lambda option: option.speedup.value, default=None)
    firsts = (ranking.stay, choice.pick, centre, fastest, useful[0], *kinds, *cards, *ranking.options)
    wanted = list(dict.fromkeys(filter(None, firsts)))[:SHORTLIST]
    return [option for option in ranking.options if option in wanted]


def stay(rule: str, seen: Observation, ranking: Ranking | None, title: str, action: str | None = None) -> Advice:
    if ranking is None or len(ranking.options) == 1:
        return Advice(rule, "info", title, (use_seen(seen),), action)
    return Advice(rule, "info", title, _seen(seen, ranking), action, ranking=ranking)


def nothing_on_offer(rule: str, seen: Observation, ranking: Ranking) -> Advice | None:
    if ranking.demand.rented or ranking.demand.available:
        return None
    whose = "your own" if seen.billing == "owned" else "a Slurm allocation"
    action = "List the cards that you can get under available_gpus in the config. If you rent this one, give --price."
    return stay(rule, seen, ranking, f"No other cards to compare: this one is taken to be {whose}", action)


def recommendation(
    rule: str, seen: Observation, ranking: Ranking, best: Option, title: str, action: str, informed: bool
) -> Advice:
    """`informed` says that the rule had what it most needs to know, which is all that lifts its confidence."""
    return Advice(
        rule,
        "suggestion",
        title,
        (*_seen(seen, ranking), *_compared(ranking, best)),
        action,
        confidence="medium" if informed and (is_well_quoted(best) or not best.cost) else "low",
        grade="counters" if seen.has_counters else "nvml",
        suggest={"catalog_id": best.card.id},
        effect=best.effect,
        ranking=ranking,
        pick=best,
    )


def _seen(seen: Observation, ranking: Ranking) -> tuple[str, ...]:
    assumed = f"the {ranking.demand.gpus} busy GPUs are taken to run one job"
    return (use_seen(seen), assumed) if ranking.demand.one_job_assumed else (use_seen(seen),)


@lru_cache(maxsize=RANKINGS_KEPT)
def _compared(ranking: Ranking, best: Option) -> tuple[str, ...]:
    shown = [*[ranking.stay] * ranking.is_priced, best, *_alternatives(ranking, best)]
    return tuple(map(_described, dict.fromkeys(shown)))


def _alternatives(ranking: Ranking, best: Option) -> Iterator[Option]:
    """A data-centre card for a job that is on one; and a much faster card, or else a slice of this one."""
    upgrade = best.speedup.value > 1 and (best.cost is None or best.cost.value * best.speedup.value >= 1)
    others = candidates(ranking)
    if ranking.demand.card.data_centre and not best.card.data_centre:
        alike = [option for option in others if option.card.data_centre]
        alike = alike or [option for option in ranking.options if option.kind == "card" and option.card.data_centre]
        useful = [option for option in alike if option.speedup.value >= (NOTABLY_FASTER if upgrade else USEFUL_SPEED)]
        if alike:
            yield thriftiest(useful or alike, ranking)
    if upgrade:
        fastest = max(others, key=lambda option: option.speedup.value)
        yield from [fastest] * (fastest.speedup.value >= NOTABLY_FASTER * best.speedup.value)
    else:
        yield from [o for o in ranking.options if o.kind == "slice" and o.is_safe and o.speedup.value >= USEFUL_SPEED][
            :1
        ]


def _described(option: Option) -> str:
    price = option.price
    basis = "its share of the card" if option.kind == "slice" else price and price.basis
    if option.kind == "stay":
        return f"now: {price} ({basis})"
    lost = "; loses " + ", ".join(loss.name for loss in option.losses) if option.losses else ""
    name = f"MIG slice {option.profile}" if option.profile else option.label
    if option.cost is None:
        return f"{name}: {option.speedup.as_factor('the speed')}" + (f", {price} ({basis})" if price else "") + lost
    return f"{name}: ~{option.speedup.value:.1f}× speed, ~{option.cost.value:.2f}× cost, {price} ({basis}){lost}"
