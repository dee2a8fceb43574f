"""Memory that is about to run out. Use that is high but flat is no problem: that is how many frameworks work."""

from collections.abc import Mapping
from math import inf

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.rules.allocator import allocator_trouble
from gputop.advisor.rules.memory_growth import GrowingGpu, growing_gpus, has_levelled_off
from gputop.advisor.session.growth import Growth
from gputop.estimate.ranges import Estimate
from gputop.units import duration, percent

RULE = "memory-pressure"
MAX_EXTRAPOLATION = 20  # steady growth is projected no further than this many times the period observed
EVEN_SHARE = 0.75  # growth is even if its slowest rate is at least this share of its fastest
UNEVEN_SPAN_S = 120  # uneven growth counts as steady once it has lasted this long without slowing
SOON_S = 900  # memory that runs out later than this is left to the memory-leak rule
CRITICAL_S = 60
FATAL_WITHIN_S = 15  # a job that ends with less time left than this probably ran out of memory
HIGH_SHARE = 0.92  # memory this full gets a remark that it is no problem


def memory_pressure(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report memory that has run out or soon will: by PyTorch's own errors and retries, or else by its growth.

    If the growth slows or stops, recent warnings are withdrawn as false alarms (`retracts_s`).
    """
    if measured := allocator_trouble(observation):
        return measured
    if not observation.tracks:
        return None
    growing = growing_gpus(observation)
    for gpu in growing:
        if gpu.time_to_full_s and gpu.time_to_full_s.value <= min(_projection_limit_s(gpu.growth), SOON_S):
            is_leak = first_actionable(earlier, "memory-leak") is not None
            return _running_out(observation, gpu, gpu.time_to_full_s, is_leak)
    is_slowing = any(gpu.growth.slowing and gpu.growth.span_s >= UNEVEN_SPAN_S for gpu in growing)
    if is_slowing or any(map(has_levelled_off, observation.tracks)):
        return Advice(RULE, "info", "Memory is levelling off", retracts_s=SOON_S)
    return _full_but_flat(observation)


def _projection_limit_s(growth: Growth) -> float:
    """Return how many seconds ahead memory growth may be extrapolated.

    Steady growth may be for many times the period observed. Other growth may be only for that period, since it may be
    an allocator that is still warming up.
    """
    is_even = growth.slowest_bytes_per_s >= EVEN_SHARE * growth.fastest_bytes_per_s
    is_steady = is_even or (growth.span_s >= UNEVEN_SPAN_S and not growth.slowing)
    return MAX_EXTRAPOLATION * growth.span_s if is_steady else growth.span_s


def _running_out(observation: Observation, gpu: GrowingGpu, time_to_full_s: Estimate, is_leak: bool) -> Advice:
    """Return the warning that a GPU will soon be full. `is_leak` says that the memory-leak rule reports it too."""
    if neighbours := gpu.growing_neighbours(observation):
        action = f"Have {neighbours[0].label} fixed or moved, and checkpoint every job on this GPU: any may fail."
    elif observation.server:
        action = "Lower the number of requests that it takes at once, or the memory that it may use."
    elif is_leak:
        action = "Save a checkpoint now."
    else:
        action = "Save a checkpoint now. If it is a leak, look for tensors kept across steps."
    has_several_gpus = len(observation.tracks) > 1
    subject = f"GPU {gpu.track.index} runs out" if has_several_gpus else "Out"
    return Advice(
        RULE,
        "critical" if time_to_full_s.value < CRITICAL_S else "warning",
        f"{subject} of memory in ~{duration(time_to_full_s.value)} at this rate",
        gpu.evidence(observation),
        action,
        confidence="high" if is_leak else "medium",
        effect={"time_to_full_s": time_to_full_s},
        title_names_gpus=has_several_gpus,
        title_if_job_ends="The job probably ran out of memory" if time_to_full_s.value < FATAL_WITHIN_S else None,
    )


def _full_but_flat(observation: Observation) -> Advice | None:
    """Return a reassuring remark if a stable job nearly fills a GPU's memory."""
    used_share = max(
        (track.last_reading.memory_used_bytes or 0) / (track.capacity_bytes or inf) for track in observation.tracks
    )
    if used_share < HIGH_SHARE or not observation.settled:
        return None
    evidence = "vLLM, JAX and TensorFlow take most of it at the start, and PyTorch keeps what it has freed"
    return Advice(RULE, "info", f"Memory is {percent(100 * used_share)} full, but not growing", (evidence,))
