"""A full KV cache makes requests wait, or evicts running ones, whose work is then done again."""

from collections.abc import Mapping
from math import floor

from gputop import commandline, units
from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.rules.server.load import Load, round_down, server_advice, typical
from gputop.advisor.serving.traffic import quantile
from gputop.estimate.ranges import Estimate

RULE = "memory-pressure"
LEAST_PREEMPTIONS, PREEMPTED_SHARE = 3, 0.01  # of the requests
FIT_SHARE = 0.85  # of the sequences that filled the cache, so that longer ones fit too
KEPT_FREE_SHARE, LEAST_GAIN_SHARE = 0.06, 0.04  # of a GPU's memory
LEAST_PROMPTS, USUAL_SHARE = 50, 0.95
HOG_SHARE = 0.1  # of the cache, in one request
FP8_CAPABILITY = 8.9
FP8_ROOM = Estimate(2, 1.8, 2)  # layers with another kind of state keep their size


def cache_pressure(load: Load, earlier: Mapping[str, Advice]) -> Advice | None:
    log, traffic = load.log, load.traffic
    if not load.is_judged:
        return server_advice(RULE, "info", f"Watching {log.name}'s traffic", waiting=True)
    preempted, span = traffic.preemptions or 0, units.duration(traffic.seconds)
    recurs = sum(bool(moment.step.preemptions) for moment in log.moments) > 1
    if recurs and preempted >= max(LEAST_PREEMPTIONS, PREEMPTED_SHARE * (traffic.requests or 0)):
        return _full(load, preempts=True)
    if load.mostly([each for each in load.queued if (each.kv_cache_pct or 0) >= load.flags.full_pct]):
        return _full(load, preempts=False)
    if (peak_pct := log.peaks.kv_cache_pct) is None:
        return server_advice(RULE, "info", f"{log.name} does not report the use of its KV cache")
    few = (f"{units.count(preempted, 'request')} {load.flags.preempted} in {span}, too few to matter",) * bool(
        preempted
    )
    state = "has room" if peak_pct < load.flags.full_pct else "fills only at times"
    return server_advice(RULE, "info", f"The KV cache {state}: {units.percent(peak_pct)} at its peak", few)


def _full(load: Load, preempts: bool) -> Advice:
    flags, traffic, facts = load.flags, load.traffic, load.facts
    full = [each for each in load.readings if (each.kv_cache_pct or 0) >= flags.full_pct]
    size = f" of {units.large(facts.kv_cache_tokens)} tokens" if facts.kv_cache_tokens else ""
    evidence = [f"the cache{size} was typically {units.percent(typical(full, 'kv_cache_pct'))} full"] if full else []
    evidence += [load.queue_seen()] if load.queued else []
    suggest: dict[str, float] = {}
    settings, steps = [], []
    if share := _larger_share(load):
        suggest["memory_share"] = share
        settings.append(f"{flags.memory_share} {share:g}")
        steps.append("Give it the memory that its GPU has free")
    fitting = typical(full, "running") / load.replicas
    if preempts and fitting >= 2 and not share:  # with a larger cache, what fits is not known yet
        suggest["max_sequences"] = sequences = round_down(FIT_SHARE * fitting) * load.flag_replicas
        settings.append(f"{flags.sequences} {sequences}")
        steps.append("Admit fewer sequences, so that none stalls midway: this may cost some throughput")
    paste = [" ".join(settings)] * bool(settings)
    if shorter := _shorter_context(load):
        suggest["context_tokens"], refused = shorter
        paste.append(f"{flags.context} {shorter[0]}  # refuses the longest ~{max(100 * refused, 1):.0f}% of prompts")
        steps.append("A few very long prompts take much of the cache: refuse them, if you can")
    steps.append("Beyond that it needs another replica" if steps else "It needs a larger cache or another replica")
    title = "Requests wait for room in the KV cache"
    if preempts:
        title = f"The KV cache overflows: {units.large(round(60 * (traffic.per_s('preemptions') or 0)))} requests"
        title += f" {flags.preempted} a minute"
        ended = f", while {traffic.requests:,} ended" if traffic.requests is not None else ""
        evidence.insert(0, f"{traffic.preemptions:,} {flags.preempted} in {units.duration(traffic.seconds)}{ended}")
    return server_advice(
        RULE,
        "warning" if preempts else "suggestion",
        title,
        (*evidence, *load.latency_seen()),
        ". ".join(steps) + ".",
        "\n".join(paste) or None,
        confidence="high" if preempts and full else "medium",
        suggest=suggest,
    )


def _larger_share(load: Load) -> float | None:
    """Only memory that is seen to be free, on GPUs that no one else uses."""
    stated_pct = load.facts.memory_share_pct
    share = stated_pct / 100 if stated_pct else load.seen.from_commands(commandline.memory_share_option)
    sizes = [(track.memory_peak_bytes, track.capacity_bytes) for track in load.seen.tracks]
    free = [1 - used / size for used, size in sizes if used and size]
    if not share or not load.has_own_gpus or len(free) < len(sizes):
        return None
    larger = floor(100 * min(share + min(free) - KEPT_FREE_SHARE, load.flags.most_share) + 1e-6) / 100
    return larger if larger - share >= LEAST_GAIN_SHARE else None


def _shorter_context(load: Load) -> tuple[int, float] | None:
    """A limit, and the share that it refuses. The cache is paged, so a limit that no request reaches frees nothing."""
    traffic, edges = load.log.total.minus(load.log.peaks.began), load.facts.prompt_edges_tokens
    usual = quantile(edges, traffic.prompts, USUAL_SHARE)
    if usual is None or sum(traffic.prompts) < LEAST_PROMPTS or not load.facts.kv_cache_tokens:
        return None
    answer = (traffic.output_tokens or 0) / sum(traffic.prompts)
    limit = 1 << int(next(edge for edge in edges if edge >= usual) + 4 * answer).bit_length()
    longer = [(low, count) for low, count in zip(edges, traffic.prompts[1:]) if low >= limit and count > 0]
    if not longer or longer[-1][0] < max(2 * limit, HOG_SHARE * load.facts.kv_cache_tokens):
        return None
    may_exceed = sum(count for high, count in zip(edges, traffic.prompts) if high > limit) + traffic.prompts[-1]
    return limit, may_exceed / sum(traffic.prompts)


def cache_precision(load: Load, earlier: Mapping[str, Advice]) -> Advice | None:
    pressure, dtype, seen = first_actionable(earlier, RULE), load.kv_cache_dtype, load.seen
    if pressure is None:
        return None
    if dtype not in (None, "auto", "float16", "bfloat16", "bf16"):
        return server_advice("precision", "info", f"The KV cache is in {dtype} already")
    paste = f"--kv-cache-dtype {load.flags.fp8_cache}"
    capability = seen.compute_capability if seen.tracks else None
    if capability is None:
        return server_advice(
            "precision", "info", "On Ada or a later card, a KV cache in fp8 would hold twice as much", paste=paste
        )
    if capability < FP8_CAPABILITY:
        return server_advice("precision", "info", "This card has no fp8, so a smaller KV cache may not run well")
    return server_advice(
        "precision",
        "suggestion",
        "A KV cache in fp8 would hold about twice the tokens",
        ("the cache is what limits it, and is in the model's own precision", f"{seen.tracks[0].label} has fp8"),
        "Check the answers' quality first. It gains nothing if the checkpoint asks for an fp8 cache itself.",
        paste,
        confidence="medium" if dtype or (seen.job and seen.job.root.command) else "low",
        suggest={"precision": "fp8"},
        effect={"kv_cache_factor": FP8_ROOM},
    )
