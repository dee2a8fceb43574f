"""Another GPU for a server. It is paid for by the hour, and must carry the peak load rather than the mean."""

from collections.abc import Mapping, Sequence
from math import ceil, inf

from gputop import units
from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.capabilities import capabilities_of
from gputop.advisor.gpu_choice.demand import choice_obstacle, demand_of
from gputop.advisor.gpu_choice.pick import candidates, is_well_quoted
from gputop.advisor.gpu_choice.ranking import Option, rank
from gputop.advisor.gpu_choice.wording import LIST_YOUR_GPUS
from gputop.advisor.rules.gpu_downgrade import MAX_COST
from gputop.advisor.rules.gpu_upgrade import is_clearly_faster
from gputop.advisor.rules.server.capacity import RUNTIME_BYTES, Footprint, carries_peak, footprint_of, peak_load_on
from gputop.advisor.rules.server.window import ServerWindow, server_advice
from gputop.advisor.session.history import mean
from gputop.catalog import Card
from gputop.estimate.speed import Workload
from gputop.rule_list import RULES
from gputop.units import GIB

DOWNGRADE, UPGRADE = "gpu-downgrade", "gpu-upgrade"
LEAST_WATCHED_S, LEAST_REQUESTS = 900, 100  # before a smaller GPU is sized on the peak
DAY_S = 86400  # traffic has a daily peak, which a shorter watch may miss
QUEUED_SHARE = 0.05  # a server with a queue for more of the time has no capacity to spare
MIN_SPEED = 0.4  # each token then takes two and a half times as long
OVERLOADED_S = 55  # a queue must stand for this long before a larger GPU is advised
BUSY_PCT = 80  # below this utilization, the GPU is not what the requests wait for
MORE_MEMORY = 1.3  # times the present memory, for a server whose KV cache is full
_HARDWARE_RULES = [rule.id for rule in RULES.values() if rule.is_hardware]


def downgrade(window: ServerWindow, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest a cheaper GPU that would carry the server's peak load, or say why it should stay."""
    if not window.is_long_enough or window.has_standing_queue or first_actionable(earlier, "memory-pressure"):
        return None
    card = window.observation.card
    remark = _obstacle(DOWNGRADE, window, earlier) or _peak_unknown(window)
    if remark or card is None:
        return remark
    return _downgrade_from(card, window)


def _downgrade_from(card: Card, window: ServerWindow) -> Advice:
    """Suggest the cheapest GPU that would carry the server's peak load instead of `card`, or say why none is."""
    peaks = window.log.peaks
    if window.log.traffic_since_start.preemptions or peaks.queued_s > QUEUED_SHARE * peaks.watched_s:
        return _keep_gpu_remark(window, "Stay: at its peak, requests wait or are preempted")
    footprint = footprint_of(window)
    if footprint is None:
        return _keep_gpu_remark(window, "Neither its metrics nor the model's name give the size of the weights")
    if _usd_per_hour(window) is None and not window.observation.config.available_gpus:
        return _keep_gpu_remark(window, "No other cards to compare", LIST_YOUR_GPUS)
    options = [
        option
        for option in _options(window, card, footprint.weights_bytes + RUNTIME_BYTES)
        if _is_worthwhile_saving(window, card, option) and carries_peak(option, window, footprint)
    ]
    if not options:
        return _keep_gpu_remark(window, "Stay: no cheaper card carries its peak")
    return _downgrade_advice(window, footprint, min(options, key=_price_then_size))


def _obstacle(rule: str, window: ServerWindow, earlier: Mapping[str, Advice]) -> Advice | None:
    """Return a remark that says why other GPUs cannot be compared with the server's, or None if they can."""
    tracks = window.observation.tracks
    if not tracks:
        return server_advice(rule, "info", "No GPU here is known to be its own, so cards are not compared")
    if not window.has_own_gpus or any(track.gpu.health.mig_mode for track in tracks):
        return server_advice(rule, "info", "It has only a part of its GPU, so cards are not compared")
    if first_actionable(earlier, *_HARDWARE_RULES):
        return server_advice(rule, "info", "Not judged while a hardware problem slows the GPU")
    return choice_obstacle(rule, window.observation)


def _peak_unknown(window: ServerWindow) -> Advice | None:
    """Return a remark if too little of the server's traffic has been seen to know its peak."""
    peaks = window.log.peaks
    if peaks.watched_s < LEAST_WATCHED_S or (window.log.traffic_since_start.requests or 0) < LEAST_REQUESTS:
        watched = units.duration(peaks.watched_s)
        title = f"A smaller card must carry the peak load, and {watched} is too short to show it"
        needed = f"{units.duration(LEAST_WATCHED_S)} and {LEAST_REQUESTS} requests"
        action = f"Watch it through its busiest time, for at least {needed}."
        return server_advice(DOWNGRADE, "info", title, action=action)
    if peaks.kv_cache_pct is None or peaks.output_tokens_per_s is None:
        return server_advice(DOWNGRADE, "info", "Its peak load is unknown: it reports no KV cache use or token rate")
    return None


def _peak_evidence(window: ServerWindow) -> str:
    """Return a line with the server's highest cache use and token rate."""
    peaks = window.log.peaks
    cache, rate = units.percent(peaks.kv_cache_pct), units.large(round(peaks.output_tokens_per_s or 0))
    return f"the peaks of {units.duration(peaks.watched_s)}: {cache} of the KV cache, {rate} output tokens/s"


def _keep_gpu_remark(window: ServerWindow, title: str, action: str | None = None) -> Advice:
    """Return a remark that recommends no smaller GPU, with the server's peaks as its evidence."""
    return server_advice(DOWNGRADE, "info", title, (_peak_evidence(window),), action)


def _options(window: ServerWindow, card: Card, memory_bytes: float) -> Sequence[Option]:
    """Return the other GPUs that have `memory_bytes` and the features that the server's model needs.

    Unless the user lists the GPUs that they can get, only those with a reliable price count.
    """
    observation, model = window.observation, (window.facts.model or "").lower()
    gpu_count = len(observation.tracks)
    features = {"tensor cores", "bf16"}
    if "fp8" in model or "fp8" in (window.kv_cache_dtype or ""):
        features.add("fp8")
    if gpu_count > window.replicas:  # each replica spans several GPUs
        features.add("NVLink")
    # The batch is rounded up to a power of two, and the memory to whole GiB, so that `rank` can reuse its results.
    batch = 1 << int((window.log.peaks.running or 1) / window.replicas).bit_length()
    workload = Workload("llm-decode", "llm", batch=batch)
    demand = demand_of(observation, card, gpu_count, workload, ceil(memory_bytes / GIB) * GIB, frozenset(features))
    options = candidates(rank(demand, observation.catalog))
    if "fp4" in model:
        options = [option for option in options if capabilities_of(option.card).has_fp4]
    return [option for option in options if demand.available or is_well_quoted(option)]


def _usd_per_hour(window: ServerWindow) -> float | None:
    """Return what the server's GPUs cost together, or None if they are not rented at a known price."""
    prices = [track.price.usd_per_hour for track in window.observation.tracks if track.price]
    return sum(prices) if prices and window.observation.billing == "rented" else None


def _price_then_size(option: Option) -> tuple[float, float, str]:
    return option.price.usd_per_hour if option.price else inf, option.card.memory_gb, option.card.id


def _is_worthwhile_saving(window: ServerWindow, card: Card, option: Option) -> bool:
    """Return whether an option is not too slow, and is clearly cheaper than `card` or, without prices, smaller."""
    if option.speedup.value < MIN_SPEED:
        return False
    if usd_per_hour := _usd_per_hour(window):
        return option.price is not None and option.price.usd_per_hour <= MAX_COST * usd_per_hour
    return option.speedup.value <= 1 and option.card.memory_gb <= card.memory_gb


def _downgrade_advice(window: ServerWindow, footprint: Footprint, best: Option) -> Advice:
    """Return the suggestion to move the server to the smaller GPU `best`."""
    load, watched_s = peak_load_on(best, window, footprint), window.log.peaks.watched_s
    source = "by its metrics" if footprint.is_reported else "by the model's name"
    evidence = [
        _peak_evidence(window),
        f"there it needs ~{units.gib(load.memory_bytes)} of ~{units.gib(best.card.usable_bytes)} GiB, "
        f"of which weights are ~{units.gib(footprint.weights_bytes)} {source}; "
        f"the peak's tokens take ~{units.percent(100 * load.busy_share)} of its time",
    ]
    saving = "and this card would be free"
    usd_per_hour, price = _usd_per_hour(window), window.observation.tracks[0].price
    if usd_per_hour and price and best.price:
        saving = f"at ~{best.price.usd_per_hour / usd_per_hour:.2f}× the price"
        evidence.append(f"{best.price} ({best.price.basis}) against {price._replace(usd_per_hour=usd_per_hour)} now")
    action = (
        f"Load-test it first: each token takes ~{1 / best.speedup.value:.1f}× as long, and fewer prefixes stay cached. "
        f"It may need a lower {window.engine.context_flag}."
    )
    if watched_s < DAY_S:
        action += " A busier hour may be still to come."
    return server_advice(
        DOWNGRADE,
        "suggestion",
        f"{best.label} would carry the peak of {units.duration(watched_s)}, {saving}",
        tuple(evidence),
        action,
        confidence="medium" if watched_s >= DAY_S else "low",
        suggest={"catalog_id": best.card.id},
        effect={"speedup": best.speedup},
    )


def upgrade(window: ServerWindow, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest a larger GPU or another replica, for a server whose requests queue most of the time.

    Return None if the `earlier` rules advise a setting that may fix that: more memory, more sequences or an fp8 cache.
    """
    pressure = first_actionable(earlier, "memory-pressure")
    can_use_more_memory = pressure is not None and "memory_share" in pressure.suggest
    if can_use_more_memory or first_actionable(earlier, "batch-size", "precision"):
        return None
    if not window.has_standing_queue or window.traffic.seconds < OVERLOADED_S:
        return None
    card, obstacle = window.observation.card, _obstacle(UPGRADE, window, earlier)
    if obstacle or card is None:
        return obstacle
    evidence = (window.queue_evidence(), *window.latency_evidence())
    util_pct = _mean_util_pct(window)
    if not pressure and (util_pct or 0) < BUSY_PCT:
        title = "Requests wait while the GPU has time to spare: the limit is elsewhere, as on the host's CPU"
        return server_advice(UPGRADE, "info", title, (*evidence, f"utilization {units.percent(util_pct)}"))
    return _upgrade_advice(window, card, evidence, needs_memory=pressure is not None)


def _mean_util_pct(window: ServerWindow) -> float | None:
    """Return the mean utilization of the server's GPUs over the window."""
    since_s = window.observation.time_s - window.traffic.seconds
    return mean([value for track in window.observation.tracks for value in track.history.since("util_pct", since_s)])


def _upgrade_advice(window: ServerWindow, card: Card, evidence: tuple[str, ...], needs_memory: bool) -> Advice:
    """Return the suggestion for an overloaded server, with the cheapest GPU that is larger or faster than `card`."""

    def would_help(option: Option) -> bool:
        if needs_memory:
            return option.card.memory_gb >= MORE_MEMORY * card.memory_gb and option.speedup.value >= 1
        return option.card.memory_gb >= card.memory_gb and is_clearly_faster(option)

    title = "The server is overloaded"
    best = min(filter(would_help, _options(window, card, memory_bytes=0)), key=_price_then_size, default=None)
    if best is None:
        return server_advice(UPGRADE, "suggestion", title, evidence, "Add a replica.", confidence="medium")
    if best.price:
        evidence = (*evidence, f"{best.label}: {best.price} ({best.price.basis})")
    gain = f"has {best.card.memory_gb:g} GB" if needs_memory else f"is ~{best.speedup.value:.1f}× as fast"
    return server_advice(
        UPGRADE,
        "suggestion",
        f"{title}: {best.card.label} {gain}",
        evidence,
        f"Add a replica, or load-test it on {best.label}.",
        confidence="medium",
        suggest={"catalog_id": best.card.id},
        effect={"speedup": best.speedup},
    )
