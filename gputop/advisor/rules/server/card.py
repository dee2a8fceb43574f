"""Another card for a server. It is paid for by the hour, and must carry the peak rather than the mean."""

from collections.abc import Mapping, Sequence
from math import ceil, inf
from typing import NamedTuple

from gputop import commandline, units
from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.gpu_choice.demand import choice_obstacle
from gputop.advisor.gpu_choice.pick import candidates, is_well_quoted
from gputop.advisor.gpu_choice.ranking import HEADROOM, Demand, Option, rank
from gputop.advisor.rules.gpu_downgrade import MAX_COST
from gputop.advisor.rules.gpu_upgrade import MIN_SPEEDUP, MIN_SPEEDUP_LOW
from gputop.advisor.rules.server.load import Load, server_advice
from gputop.advisor.session.history import mean
from gputop.catalog import Card
from gputop.estimate.speed import Workload
from gputop.units import GIB

DOWN, UP = "gpu-downgrade", "gpu-upgrade"
LEAST_WATCHED_S, LEAST_REQUESTS = 900, 100
DAY_S = 86400  # traffic has a daily peak, which a shorter watch may miss
QUEUED_SHARE = 0.05
MIN_SPEED = 0.4  # each token then takes two and a half times as long
NAME_MARGIN = 1.2  # models called 7B have up to 8.5 billion parameters
RUNTIME_BYTES = 2 * GIB  # the context, activations and CUDA graphs
REACHED_FLOPS, REACHED_BANDWIDTH = 0.5, 0.7  # of a card's peaks
MOST_BUSY = 0.6  # at the peak: beyond it, queues grow fast
OVERLOADED_S, BUSY_PCT = 55, 80
MORE_MEMORY = 1.3
FP4_CAPABILITY = 10
_SLOWED_BY = ("thermal-throttle", "power-throttle", "link-degraded", "gpu-fault")


class Footprint(NamedTuple):
    """Of one GPU."""

    weights_bytes: float
    cache_bytes: float  # all that is reserved
    parameters: float
    is_reported: bool


def _footprint(load: Load) -> Footprint | None:
    """Weights that are known only by the model's name are taken to be in 16 bits, which errs toward staying."""
    facts, held_bytes = load.facts, load.seen.memory_peak_bytes or 0
    named = 1e9 * (commandline.billions_in_name(facts.model or "") or 0) * load.replicas / len(load.seen.tracks)
    rest = facts.kv_cache_bytes and held_bytes - facts.kv_cache_bytes - RUNTIME_BYTES
    weights = facts.weights_bytes or rest or NAME_MARGIN * named * (4 if load.seen.stated_precision == "fp32" else 2)
    cache = facts.kv_cache_bytes or held_bytes - weights
    if weights <= 0 or cache <= 0:
        return None
    return Footprint(weights, cache, named or weights, bool(facts.weights_bytes or rest))  # at worst, a byte each


def _options(load: Load, card: Card, memory_bytes: float) -> Sequence[Option]:
    seen, model = load.seen, (load.facts.model or "").lower()
    rented, uses_fp8 = seen.billing == "rented", "fp8" in f"{model} {load.kv_cache_dtype}"
    batch = 1 << int((load.log.peaks.running or 1) / load.replicas).bit_length()
    demand = Demand(
        card,
        len(seen.tracks),
        Workload("llm-decode", "llm", batch=batch),
        ceil(memory_bytes / GIB) * GIB,
        frozenset({"tensor cores", "bf16", *["fp8"] * uses_fp8, *["NVLink"] * (len(seen.tracks) > load.replicas)}),
        rented,
        seen.tracks[0].price if rented else None,
        seen.config.available_gpus,
        seen.config.budget if rented else None,
    )
    offered = (o for o in candidates(rank(demand, seen.catalog)) if demand.available or is_well_quoted(o))
    return [o for o in offered if "fp4" not in model or (o.card.compute_capability or 0) >= FP4_CAPABILITY]


def _hourly(load: Load) -> float | None:
    prices = [track.price.usd_per_hour for track in load.seen.tracks if track.price]
    return sum(prices) if prices and load.seen.billing == "rented" else None


def _spend(option: Option) -> tuple[float, float, str]:
    return option.price.usd_per_hour if option.price else inf, option.card.memory_gb, option.card.id


def _at_peak(load: Load, size: Footprint, option: Option) -> tuple[float, float]:
    """The share of the card's time that the peak's tokens take, and the memory that a GPU then needs.

    A step reads the weights once, whatever the load. Each token adds its arithmetic, and each one of output a read of
    its request's cache. On a slower card requests stay longer, so more of them are in the cache at once.
    """
    peaks, card = load.log.peaks, option.card
    used_bytes = size.cache_bytes * (peaks.kv_cache_pct or 0) / 100
    output, prompt = ((rate or 0) / load.replicas for rate in (peaks.output_tokens_per_s, peaks.prompt_tokens_per_s))
    request_bytes = used_bytes / max((peaks.running or 1) / load.replicas, 1)
    if not card.fp16_tflops or not card.bandwidth_gbs:
        return inf, inf
    busy = 2 * size.parameters * (output + prompt) / (REACHED_FLOPS * card.fp16_tflops * 1e12)
    busy += output * request_bytes / (REACHED_BANDWIDTH * card.bandwidth_gbs * 1e9)
    longer = max(1 / option.speedup.low, 1) / (1 - min(busy, MOST_BUSY))
    return busy, size.weights_bytes + RUNTIME_BYTES + used_bytes * longer


def _obstacle(rule: str, load: Load, earlier: Mapping[str, Advice]) -> Advice | None:
    if not load.seen.tracks:
        return server_advice(rule, "info", "No GPU here is known to be its own, so cards are not compared")
    if not load.has_own_gpus or any(track.gpu.health.mig_mode for track in load.seen.tracks):
        return server_advice(rule, "info", "It has only a part of its GPU, so cards are not compared")
    if first_actionable(earlier, *_SLOWED_BY):
        return server_advice(rule, "info", "Not judged while a hardware problem slows the GPU")
    return choice_obstacle(rule, load.seen)


def _stay(title: str, *evidence: str, action: str | None = None) -> Advice:
    return server_advice(DOWN, "info", title, evidence, action)


def downgrade(load: Load, earlier: Mapping[str, Advice]) -> Advice | None:
    seen, peaks = load.seen, load.log.peaks
    if not load.is_judged or load.mostly(load.queued) or first_actionable(earlier, "memory-pressure"):
        return None
    if (obstacle := _obstacle(DOWN, load, earlier)) or seen.card is None:
        return obstacle
    traffic, watched = load.log.total.minus(peaks.began), units.duration(peaks.watched_s)
    if peaks.watched_s < LEAST_WATCHED_S or (traffic.requests or 0) < LEAST_REQUESTS:
        needs = f"{units.duration(LEAST_WATCHED_S)} and {LEAST_REQUESTS} requests"
        action = f"Watch it through its busiest time, for at least {needs}."
        return _stay(f"A smaller card is sized on the peak, and {watched} shows too little of it", action=action)
    if peaks.kv_cache_pct is None or peaks.output_tokens_per_s is None:
        return _stay("Without its KV cache's use and its token rate, its peak is not known")
    rate = units.large(round(peaks.output_tokens_per_s))
    peak = f"the peaks of {watched}: {units.percent(peaks.kv_cache_pct)} of the KV cache, {rate} output tokens/s"
    if traffic.preemptions or peaks.queued_s > QUEUED_SHARE * peaks.watched_s:
        return _stay("Stay: at its peak, requests wait or are preempted", peak)
    if (size := _footprint(load)) is None:
        return _stay("Neither its metrics nor the model's name give the size of the weights", peak)
    hourly = _hourly(load)
    if hourly is None and not seen.config.available_gpus:
        action = (
            "List the cards that you can get under available_gpus in the config. If you rent this one, give --price."
        )
        return _stay("No other cards to compare", peak, action=action)
    picks = [o for o in _options(load, seen.card, size.weights_bytes + RUNTIME_BYTES) if _would_do(load, size, o)]
    return (
        _move_down(load, size, min(picks, key=_spend), peak)
        if picks
        else _stay("Stay: no cheaper card carries its peak", peak)
    )


def _would_do(load: Load, size: Footprint, option: Option) -> bool:
    (busy, need_bytes), hourly, now = _at_peak(load, size, option), _hourly(load), load.seen.card
    if hourly:
        saves = _spend(option)[0] <= MAX_COST * hourly
    else:
        saves = now is not None and option.speedup.value <= 1 and option.card.memory_gb <= now.memory_gb
    running = (load.log.peaks.running or 0) / load.replicas / option.speedup.low
    carries = busy <= MOST_BUSY and running <= (load.limit or inf) and HEADROOM * need_bytes <= option.card.usable_bytes
    return saves and carries and option.speedup.value >= MIN_SPEED


def _move_down(load: Load, size: Footprint, best: Option, peak: str) -> Advice:
    (busy, need_bytes), hourly, watched_s = _at_peak(load, size, best), _hourly(load), load.log.peaks.watched_s
    source = "by its metrics" if size.is_reported else "by the model's name"
    evidence = [
        peak,
        f"there it needs ~{units.gib(need_bytes)} of ~{units.gib(best.card.usable_bytes)} GiB, of which weights are "
        f"~{units.gib(size.weights_bytes)} {source}; the peak's tokens take ~{units.percent(100 * busy)} of its time",
    ]
    saving = ", and this card would be free"
    if hourly and best.price and (price := load.seen.tracks[0].price):
        saving = f", at ~{best.price.usd_per_hour / hourly:.2f}× the price"
        evidence.append(f"{best.price} ({best.price.basis}) against {price._replace(usd_per_hour=hourly)} now")
    action = (
        f"Load-test it first: each token takes ~{1 / best.speedup.value:.1f}× as long, and fewer prefixes stay cached."
    )
    action += f" It may need a lower {load.flags.context}." + " A busier hour may be still to come." * (
        watched_s < DAY_S
    )
    return server_advice(
        DOWN,
        "suggestion",
        f"{best.label} would carry the peak of {units.duration(watched_s)}{saving}",
        tuple(evidence),
        action,
        confidence="medium" if watched_s >= DAY_S else "low",
        suggest={"catalog_id": best.card.id},
        effect={"speedup": best.speedup},
    )


def upgrade(load: Load, earlier: Mapping[str, Advice]) -> Advice | None:
    """For a standing queue that no setting mends."""
    seen, pressure = load.seen, first_actionable(earlier, "memory-pressure")
    mendable = first_actionable(earlier, "batch-size", "precision") or (pressure and "memory_share" in pressure.suggest)
    if not load.mostly(load.queued) or mendable or load.traffic.seconds < OVERLOADED_S:
        return None
    evidence = (load.queue_seen(), *load.latency_seen())
    if (obstacle := _obstacle(UP, load, earlier)) or seen.card is None:
        return obstacle
    since_s = seen.time_s - load.traffic.seconds
    util_pct = mean([each for track in seen.tracks for each in track.history.since("util_pct", since_s)])
    if not pressure and (util_pct or 0) < BUSY_PCT:
        title = "Requests wait while the GPU has time to spare: the limit is elsewhere, as on the host's CPU"
        return server_advice(UP, "info", title, (*evidence, f"utilization {units.percent(util_pct)}"))
    least_gb = seen.card.memory_gb * (MORE_MEMORY if pressure else 1)
    picks = [
        option
        for option in _options(load, seen.card, 0)
        if option.card.memory_gb >= least_gb
        and option.speedup.value >= (1 if pressure else MIN_SPEEDUP)
        and (pressure or option.speedup.low >= MIN_SPEEDUP_LOW)
    ]
    title = "More is asked of it than it can serve"
    if not picks:
        return server_advice(UP, "suggestion", title, evidence, "Add a replica.", confidence="medium")
    best = min(picks, key=_spend)
    price = (f"{best.label}: {best.price} ({best.price.basis})",) if best.price else ()
    gain = f"has {best.card.memory_gb:g} GB" if pressure else f"is ~{best.speedup.value:.1f}× as fast"
    return server_advice(
        UP,
        "suggestion",
        f"{title}: {best.card.label} {gain}",
        (*evidence, *price),
        f"Add a replica, or load-test it on {best.label}.",
        confidence="medium",
        suggest={"catalog_id": best.card.id},
        effect={"speedup": best.speedup},
    )
