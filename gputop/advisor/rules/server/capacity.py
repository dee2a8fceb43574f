"""Estimates whether another GPU would carry a server's peak load, in memory and in speed."""

from math import inf
from typing import NamedTuple

from gputop import commandline
from gputop.advisor.gpu_choice.ranking import HEADROOM, Option
from gputop.advisor.rules.server.window import ServerWindow
from gputop.units import GIB

NAME_MARGIN = 1.2  # models called 7B have up to 8.5 billion parameters
RUNTIME_BYTES = 2 * GIB  # the context, activations and CUDA graphs
REACHED_FLOPS, REACHED_BANDWIDTH = 0.5, 0.7  # the shares of a GPU's peak rates that a server reaches
MOST_BUSY_SHARE = 0.6  # of a GPU's time at the peak: beyond it, queues grow fast


class Footprint(NamedTuple):
    """What a server keeps on one of its GPUs."""

    weights_bytes: float
    cache_bytes: float  # all that is reserved for the KV cache
    parameters: float
    is_reported: bool  # the size of the weights follows from the server's metrics, not from the model's name


class PeakLoad(NamedTuple):
    """What the server's peak traffic would take on some GPU."""

    busy_share: float  # of the GPU's time
    memory_bytes: float


def footprint_of(window: ServerWindow) -> Footprint | None:
    """Return the sizes of the server's weights and KV cache on one GPU, or None if they cannot be told apart.

    The weights come from its metrics, or from its memory less a reported cache, or else from a size in the model's
    name, such as 7B.
    """
    observation, facts = window.observation, window.facts
    held_bytes = observation.memory_peak_bytes or 0
    billions = commandline.billions_in_name(facts.model or "") or 0
    named_parameters = 1e9 * billions * window.replicas / len(observation.tracks)
    reported_bytes: float | None = facts.weights_bytes
    if not reported_bytes and facts.kv_cache_bytes:
        reported_bytes = held_bytes - facts.kv_cache_bytes - RUNTIME_BYTES
    # Weights known only by the model's name are taken not to be quantized, so that too small a GPU is not advised.
    bytes_per_parameter = 4 if observation.stated_precision == "fp32" else 2
    weights_bytes = reported_bytes or NAME_MARGIN * named_parameters * bytes_per_parameter
    cache_bytes = facts.kv_cache_bytes or held_bytes - weights_bytes
    if weights_bytes <= 0 or cache_bytes <= 0:
        return None
    parameters = named_parameters or weights_bytes  # if unknown, assume the most: one for each byte
    return Footprint(weights_bytes, cache_bytes, parameters, bool(reported_bytes))


def peak_load_on(option: Option, window: ServerWindow, footprint: Footprint) -> PeakLoad:
    """Predict the share of its time and the memory that the server's peak traffic would take on the option's GPU.

    The time is the arithmetic for every token, plus a read of its request's KV cache for each output token. Reading the
    weights is left out, as each step does that whatever the load. On a slower or busier GPU requests take longer, so
    more of them are in the cache at once.
    """
    peaks, card = window.log.peaks, option.card
    if not card.fp16_tflops or not card.bandwidth_gbs:
        return PeakLoad(inf, inf)
    used_cache_bytes = footprint.cache_bytes * (peaks.kv_cache_pct or 0) / 100
    request_bytes = used_cache_bytes / max((peaks.running or 1) / window.replicas, 1)
    output_per_s = (peaks.output_tokens_per_s or 0) / window.replicas
    prompt_per_s = (peaks.prompt_tokens_per_s or 0) / window.replicas
    flops = 2 * footprint.parameters * (output_per_s + prompt_per_s)
    busy_share = flops / (REACHED_FLOPS * card.fp16_tflops * 1e12)
    busy_share += output_per_s * request_bytes / (REACHED_BANDWIDTH * card.bandwidth_gbs * 1e9)
    request_time_factor = max(1 / option.speedup.low, 1) / (1 - min(busy_share, MOST_BUSY_SHARE))
    return PeakLoad(busy_share, footprint.weights_bytes + RUNTIME_BYTES + used_cache_bytes * request_time_factor)


def carries_peak(option: Option, window: ServerWindow, footprint: Footprint) -> bool:
    """Return whether the option's GPU has the time and the memory for the server's peak traffic.

    On a slower GPU more requests run at once, and they must also stay within the server's limit on sequences.
    """
    load = peak_load_on(option, window, footprint)
    running = (window.log.peaks.running or 0) / window.replicas / option.speedup.low
    fits = HEADROOM * load.memory_bytes <= option.card.usable_bytes
    return fits and load.busy_share <= MOST_BUSY_SHARE and running <= (window.stated_sequence_limit or inf)
