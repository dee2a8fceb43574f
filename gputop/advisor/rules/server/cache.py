"""A full KV cache makes requests wait, or evicts running ones, whose work is then done again."""

from collections.abc import Mapping
from math import floor
from typing import NamedTuple

from gputop import commandline, units
from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.rules.server.window import ServerWindow, median_of, round_down, server_advice
from gputop.advisor.serving.traffic import quantile
from gputop.estimate.ranges import Estimate

RULE = "memory-pressure"
LEAST_PREEMPTIONS, PREEMPTED_SHARE = 3, 0.01  # the share is of the requests
FIT_SHARE = 0.85  # of the sequences that filled the cache, so that longer ones fit too
KEPT_FREE_SHARE, LEAST_GAIN_SHARE = 0.06, 0.04  # of a GPU's memory
LEAST_PROMPTS = 50  # before their lengths are judged
USUAL_PROMPT_SHARE = 0.95  # a limit on the context must admit this share of the prompts
ANSWER_MARGIN = 4  # and leave room for this many times the mean answer
HUGE_PROMPT_CACHE_SHARE = 0.1  # a request that takes this share of the cache is worth refusing
FP8_CAPACITY = Estimate(2, 1.8, 2)  # layers with another kind of state keep their size


class CacheRemedy(NamedTuple):
    """What to change for a full KV cache."""

    action: str
    paste: str | None
    suggest: Mapping[str, float]


def cache_pressure(window: ServerWindow, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report a KV cache that overflows or makes requests wait. Otherwise say how full it gets."""
    log, traffic = window.log, window.traffic
    if not window.is_long_enough:
        return server_advice(RULE, "info", f"Watching {log.name}'s traffic", waiting=True)
    if _keeps_preempting(window):
        return _full_cache_advice(window, preempts=True)
    if window.are_most(window.with_full_cache(window.queued)):
        return _full_cache_advice(window, preempts=False)
    peak_pct = log.peaks.kv_cache_pct
    if peak_pct is None:
        return server_advice(RULE, "info", f"{log.name} does not report the use of its KV cache")
    evidence = []
    if traffic.preemptions:
        preempted = f"{units.count(traffic.preemptions, 'request')} {window.engine.preempted_word}"
        evidence.append(f"{preempted} in {units.duration(traffic.seconds)}, too few to matter")
    state = "has room" if peak_pct < window.engine.cache_full_pct else "fills only at times"
    return server_advice(RULE, "info", f"The KV cache {state}: {units.percent(peak_pct)} at its peak", tuple(evidence))


def _keeps_preempting(window: ServerWindow) -> bool:
    """Return whether a notable share of the requests was preempted, and on more than one occasion."""
    occasions = sum(bool(scrape.change.preemptions) for scrape in window.log.scrapes)
    least = max(LEAST_PREEMPTIONS, PREEMPTED_SHARE * (window.traffic.requests or 0))
    return occasions > 1 and (window.traffic.preemptions or 0) >= least


def _full_cache_advice(window: ServerWindow, preempts: bool) -> Advice:
    """Return the advice for a full cache: a warning if running requests are preempted, or else a suggestion."""
    traffic, preempted = window.traffic, window.engine.preempted_word
    title, evidence = "Requests wait for room in the KV cache", []
    if preempts:
        per_minute = units.large(round(60 * (traffic.per_s("preemptions") or 0)))
        title = f"The KV cache overflows: {per_minute} requests {preempted} a minute"
        ended = "" if traffic.requests is None else f", while {traffic.requests:,} ended"
        evidence.append(f"{traffic.preemptions:,} {preempted} in {units.duration(traffic.seconds)}{ended}")
    if full := window.with_full_cache(window.readings):
        size = f" of {units.large(window.facts.kv_cache_tokens)} tokens" if window.facts.kv_cache_tokens else ""
        evidence.append(f"the cache{size} was typically {units.percent(median_of(full, 'kv_cache_pct'))} full")
    if window.queued:
        evidence.append(window.queue_evidence())
    remedy = _remedy(window, preempts)
    return server_advice(
        RULE,
        "warning" if preempts else "suggestion",
        title,
        (*evidence, *window.latency_evidence()),
        remedy.action,
        remedy.paste,
        confidence="high" if preempts and full else "medium",
        suggest=remedy.suggest,
    )


def _remedy(window: ServerWindow, preempts: bool) -> CacheRemedy:
    """Return the settings that would relieve a full cache: more memory or fewer sequences, and a shorter context."""
    engine = window.engine
    sentences, flags, suggest = [], [], {}
    fitting_sequences = median_of(window.with_full_cache(window.readings), "running") / window.replicas
    if memory_share := _larger_memory_share(window):
        suggest["memory_share"] = memory_share
        flags.append(f"{engine.memory_share_flag} {memory_share:g}")
        sentences.append("Give it the memory that its GPU has free.")
    elif preempts and fitting_sequences >= 2:  # only if the cache cannot grow, which would change what fits
        suggest["max_sequences"] = sequences = round_down(FIT_SHARE * fitting_sequences) * window.replicas_per_limit
        flags.append(f"{engine.sequences_flag} {sequences}")
        sentences.append("Admit fewer sequences, so that none stalls midway: this may cost some throughput.")
    if shorter := _shorter_context(window):
        tokens, refused_share = shorter
        suggest["context_tokens"] = tokens
        refused_pct = max(100 * refused_share, 1)
        flags.append(f"{engine.context_flag} {tokens}  # refuses the longest ~{refused_pct:.0f}% of prompts")
        sentences.append("A few very long prompts take much of the cache: refuse them, if you can.")
    if not sentences:
        return CacheRemedy("It needs a larger cache or another replica.", None, {})
    return CacheRemedy(" ".join([*sentences, "Beyond that it needs another replica."]), "\n".join(flags), suggest)


def _larger_memory_share(window: ServerWindow) -> float | None:
    """Return a larger share of GPU memory for the server, if enough is seen to be free on GPUs that only it uses."""
    observation, reported_pct = window.observation, window.facts.memory_share_pct
    share = reported_pct / 100 if reported_pct else observation.from_commands(commandline.memory_share_option)
    free_shares = [
        1 - track.memory_peak_bytes / track.capacity_bytes
        for track in observation.tracks
        if track.memory_peak_bytes and track.capacity_bytes
    ]
    if not share or not window.has_own_gpus or len(free_shares) < len(observation.tracks):
        return None
    larger = min(share + min(free_shares) - KEPT_FREE_SHARE, window.engine.max_memory_share)
    larger = floor(100 * larger + 1e-6) / 100  # down to a whole percent, without losing one to rounding error
    return larger if larger - share >= LEAST_GAIN_SHARE else None


def _shorter_context(window: ServerWindow) -> tuple[int, float] | None:
    """Return a limit on the context in tokens, and the share of the prompts that it may refuse.

    The limit admits the usual prompts with a long answer. Return None unless the longest prompts are far above it and
    take much of the KV cache: the cache is paged, so a limit that no request reaches frees nothing.
    """
    traffic, edges = window.log.traffic_since_start, window.facts.prompt_edges_tokens
    prompt_count = sum(traffic.prompts)
    usual_tokens = quantile(edges, traffic.prompts, USUAL_PROMPT_SHARE)
    if usual_tokens is None or prompt_count < LEAST_PROMPTS or not window.facts.kv_cache_tokens:
        return None
    usual_edge = next(edge for edge in edges if edge >= usual_tokens)
    answer_tokens = (traffic.output_tokens or 0) / prompt_count
    limit = 1 << int(usual_edge + ANSWER_MARGIN * answer_tokens).bit_length()  # the next power of two
    # Bucket i of the histogram ends at edges[i], and the last bucket has no end.
    longest_prompt_at_least = max((edge for edge, count in zip(edges, traffic.prompts[1:]) if count > 0), default=0)
    if longest_prompt_at_least < max(2 * limit, HUGE_PROMPT_CACHE_SHARE * window.facts.kv_cache_tokens):
        return None
    prompts_maybe_refused = (
        sum(count for edge, count in zip(edges, traffic.prompts) if edge > limit) + traffic.prompts[-1]
    )
    return limit, prompts_maybe_refused / prompt_count


def cache_precision(window: ServerWindow, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest keeping the KV cache in fp8, if the cache is what limits the server."""
    if not first_actionable(earlier, RULE):
        return None
    observation, dtype = window.observation, window.kv_cache_dtype
    if dtype not in (None, "auto", "float16", "bfloat16", "bf16"):
        return server_advice("precision", "info", f"The KV cache is in {dtype} already")
    paste = f"--kv-cache-dtype {window.engine.fp8_cache_dtype}"
    if not observation.capabilities.is_known:
        title = "On Ada or a later card, a KV cache in fp8 would hold twice as much"
        return server_advice("precision", "info", title, paste=paste)
    if not observation.capabilities.has_fp8:
        return server_advice("precision", "info", "This card has no fp8, so a smaller KV cache may not run well")
    is_dtype_known = dtype or (observation.job and observation.job.root.command)
    return server_advice(
        "precision",
        "suggestion",
        "A KV cache in fp8 would hold about twice the tokens",
        ("the cache is what limits it, and is in the model's own precision", f"{observation.tracks[0].label} has fp8"),
        "Check the answers' quality first. It gains nothing if the checkpoint asks for an fp8 cache itself.",
        paste,
        confidence="medium" if is_dtype_known else "low",
        suggest={"precision": "fp8"},
        effect={"kv_cache_factor": FP8_CAPACITY},
    )
