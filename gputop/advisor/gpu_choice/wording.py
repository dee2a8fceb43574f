"""Turns a ranking and its pick into advice: to stay on this GPU, or to move to another."""

from collections.abc import Sequence
from functools import lru_cache

from gputop.advisor.advice import Advice
from gputop.advisor.gpu_choice.pick import USEFUL_SPEED, best_value, candidates, is_well_quoted
from gputop.advisor.gpu_choice.ranking import RANKINGS_KEPT, Option, Ranking
from gputop.advisor.observation import Observation
from gputop.advisor.session.progress import usd_to_finish
from gputop.units import dollars, duration, gib, percent

NOTABLY_FASTER = 1.3  # an option this many times as fast as the pick is named beside it
LIST_YOUR_GPUS = (
    "List the cards that you can get under available_gpus in the config. If you rent this one, give --price."
)


def stay_remark(
    rule: str, observation: Observation, ranking: Ranking | None, title: str, action: str | None = None
) -> Advice:
    """Return a remark that the job should stay on its GPU, with the ranking of other options if there are any."""
    if ranking is None or len(ranking.options) == 1:
        return Advice(rule, "info", title, (_describe_use(observation),), action)
    return Advice(rule, "info", title, _job_evidence(observation, ranking), action, ranking=ranking)


def nothing_on_offer(rule: str, observation: Observation, ranking: Ranking) -> Advice | None:
    """Return a remark if the GPU is not rented and the user lists no others, so that there is nothing to move to."""
    if ranking.demand.rented or ranking.demand.available:
        return None
    whose = "your own" if observation.billing == "owned" else "a Slurm allocation"
    title = f"No other cards to compare: this one is taken to be {whose}"
    return stay_remark(rule, observation, ranking, title, LIST_YOUR_GPUS)


def move_advice(
    rule: str, observation: Observation, ranking: Ranking, best: Option, title: str, action: str, has_key_evidence: bool
) -> Advice:
    """Return the suggestion to move to the GPU `best`.

    Its confidence is low unless its price is reliable and the rule had the evidence that it needs most
    (`has_key_evidence`): profiling counters for a smaller GPU, or the job's precision for a faster one.
    """
    is_cost_reliable = is_well_quoted(best) or not best.cost
    return Advice(
        rule,
        "suggestion",
        title,
        (*_job_evidence(observation, ranking), *_to_finish(observation, best), *_comparison(ranking, best)),
        action,
        confidence="medium" if has_key_evidence and is_cost_reliable else "low",
        grade="counters" if observation.has_counters else "nvml",
        suggest={"catalog_id": best.card.id},
        effect=best.effect,
        ranking=ranking,
        pick=best,
    )


def _to_finish(observation: Observation, best: Option) -> tuple[str, ...]:
    """Return a line with the time and money that this job needs to finish, here and on the GPU `best`, if known."""
    progress = observation.job.progress if observation.job else None
    if progress is None or progress.remaining_s is None:
        return ()
    seconds, usd = progress.remaining_s.value, usd_to_finish(progress, observation.tracks, observation.billing)
    here, there = f"~{duration(seconds)}", f"~{duration(seconds / best.speedup.value)}"
    if usd and best.cost:
        here, there = f"{here} and ~{dollars(usd.value)}", f"{there} and ~{dollars(usd.value * best.cost.value)}"
    return (f"to finish this job: {here} here, or {there} on {best.label}, without the move itself",)


def _describe_use(observation: Observation) -> str:
    """Return a line of evidence with the job's utilization, SM activity and peak memory."""
    sm_active_pct = observation.mean("sm_active_pct")
    sms = "" if sm_active_pct is None else f", {percent(sm_active_pct)} of the SMs active"
    peak_bytes = observation.memory_peak_bytes
    memory = "" if peak_bytes is None else f"; memory peaked at {gib(peak_bytes)} GiB"
    return f"{observation.load_summary}{sms}{memory}"


def _job_evidence(observation: Observation, ranking: Ranking) -> tuple[str, ...]:
    """Return the lines on how the job uses its GPUs, and on whether they were only assumed to be one job's."""
    if ranking.demand.one_job_assumed:
        return _describe_use(observation), f"{ranking.demand.gpus} GPUs with like loads are taken to run one job"
    return (_describe_use(observation),)


@lru_cache(maxsize=RANKINGS_KEPT)
def _comparison(ranking: Ranking, best: Option) -> tuple[str, ...]:
    """Return a line of evidence each for the present price, the recommended option `best`, and two alternatives.

    Where they exist, those are a data-centre GPU, and a much faster GPU for an upgrade or else a MIG slice.
    """
    # `cost` is the factor on the cost to finish, so multiplying it by the speedup gives that on the hourly price.
    is_cheaper_per_hour = best.cost is not None and best.cost.value * best.speedup.value < 1
    is_upgrade = best.speedup.value > 1 and not is_cheaper_per_hour
    options = (
        ranking.stay if ranking.is_priced else None,
        best,
        _data_centre_alternative(ranking, best, NOTABLY_FASTER if is_upgrade else USEFUL_SPEED),
        _much_faster_gpu(ranking, best) if is_upgrade else _useful_slice(ranking.options),
    )
    return tuple(map(_describe_option, dict.fromkeys(filter(None, options))))


def _data_centre_alternative(ranking: Ranking, best: Option, least_speedup: float) -> Option | None:
    """Return the best-value data-centre GPU, if the job runs on one and the recommended `best` is not one.

    Those that lack no feature that the job may need, and then those that reach `least_speedup`, are preferred.
    """
    if not ranking.demand.card.is_data_centre or best.card.is_data_centre:
        return None
    options = [option for option in candidates(ranking) if option.card.is_data_centre]
    options = options or [option for option in ranking.options if option.kind == "card" and option.card.is_data_centre]
    fast_enough = [option for option in options if option.speedup.value >= least_speedup]
    return best_value(fast_enough or options, ranking) if options else None


def _much_faster_gpu(ranking: Ranking, best: Option) -> Option | None:
    """Return the fastest GPU that could be recommended, if it is notably faster than the recommended `best`."""
    fastest = max(candidates(ranking), key=lambda option: option.speedup.value)
    return fastest if fastest.speedup.value >= NOTABLY_FASTER * best.speedup.value else None


def _useful_slice(options: Sequence[Option]) -> Option | None:
    """Return the first MIG slice that holds the job and is not too slow."""
    slices = (option for option in options if option.kind == "slice" and option.is_safe)
    return next((option for option in slices if option.speedup.value >= USEFUL_SPEED), None)


def _describe_option(option: Option) -> str:
    """Return a line of evidence with an option's speed, cost and price, and the features that it lacks."""
    price = None
    if option.price:
        price = f"{option.price} ({'its share of the card' if option.kind == 'slice' else option.price.basis})"
    if option.kind == "stay":
        return f"now: {price}"
    if option.cost:
        figures = f"~{option.speedup.value:.1f}× speed, ~{option.cost.value:.2f}× cost"
    else:
        figures = option.speedup.as_factor("the speed")
    line = f"MIG slice {option.profile}: {figures}" if option.profile else f"{option.label}: {figures}"
    if price:
        line += f", {price}"
    if option.losses:
        line += f"; loses {', '.join(loss.name for loss in option.losses)}"
    return line
