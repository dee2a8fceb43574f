"""Memory use that grows steadily for minutes ends in an out-of-memory error."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.memory_growth import GrowingGpu, growing_gpus, has_levelled_off
from gputop.units import duration, size

RULE = "memory-leak"
MIN_SPAN_S = 120  # allocators grow for the first steps of any healthy job
WARNING_WITHIN_S = 6 * 3600  # a leak that fills the GPU later than this is only a suggestion


def memory_leak(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report memory use that keeps growing, and withdraw a brief report if the growth ends."""
    leaking = [gpu for gpu in growing_gpus(observation) if gpu.growth.span_s >= MIN_SPAN_S and not gpu.growth.slowing]
    if leaking:
        return _advice(observation, leaking)
    if any(map(has_levelled_off, observation.tracks)):
        return Advice(RULE, "info", "Memory has levelled off", retracts_s=MIN_SPAN_S)
    return None


def _advice(observation: Observation, leaking: list[GrowingGpu]) -> Advice:
    """Return the advice about leaking GPUs, with the figures of the first, which runs out soonest."""
    worst, time_to_full_s = leaking[0], leaking[0].time_to_full_s
    title = f"Memory leaks {size(60 * worst.growth.bytes_per_s)} a minute"
    if time_to_full_s:
        title += f": out of memory in ~{duration(time_to_full_s.value)}"
    paste = None
    if neighbours := worst.growing_neighbours(observation):
        action = f"Have {neighbours[0].label} fixed or moved."
    elif observation.server or observation.is_not_python:
        action = "Restart it before it runs out, and look for a cache that has no bound."
    else:
        action = "Look for tensors kept across steps: keep loss.item(), not loss, and detach() what goes into a list."
        paste = "torch.cuda.memory._record_memory_history()"
    return Advice(
        RULE,
        "warning" if time_to_full_s and time_to_full_s.value <= WARNING_WITHIN_S else "suggestion",
        title,
        worst.evidence(observation),
        action,
        paste,
        confidence="high" if worst.growth.span_s > 2 * MIN_SPAN_S else "medium",
        effect={"time_to_full_s": time_to_full_s} if time_to_full_s else {},
        gpus=tuple(sorted(gpu.track.index for gpu in leaking)),
    )
