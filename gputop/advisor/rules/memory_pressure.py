"""Pressure is growth toward the limit. Memory that is high and flat is how many frameworks work."""

from collections.abc import Mapping
from math import inf

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.allocator import allocator_trouble
from gputop.advisor.rules.memory import Climb, growing, levelled_off
from gputop.advisor.session.growth import Growth
from gputop.estimate.ranges import Estimate
from gputop.units import duration, percent

RULE = "memory-pressure"
MAX_EXTRAPOLATION = 20  # times the span seen: slow growth must be watched for longer before it is believed
EVEN_SHARE, UNEVEN_SPAN_S = 0.75, 120
SOON_S = 900  # further off than this, it is memory-leak's to tell
CRITICAL_S = 60
ENDED_WITHIN_S = 15
HIGH_SHARE = 0.92


def memory_pressure(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if (measured := allocator_trouble(seen)) or not seen.tracks:
        return measured
    climbs = growing(seen)
    for climb in climbs:
        if climb.left and climb.left.value <= min(_trusted_for(climb.growth) * climb.growth.span_s, SOON_S):
            return _warning(seen, climb, climb.left, "memory-leak" in earlier and earlier["memory-leak"].actionable)
    if any(map(levelled_off, seen.tracks)) or any(
        c.growth.slowing and c.growth.span_s >= UNEVEN_SPAN_S for c in climbs
    ):
        return Advice(RULE, "info", "Memory is levelling off", retracts_s=SOON_S)
    full = max((track.last_reading.memory_used_bytes or 0) / (track.capacity_bytes or inf) for track in seen.tracks)
    if full >= HIGH_SHARE and seen.settled:
        return Advice(
            RULE,
            "info",
            f"Memory is {percent(100 * full)} full, but not growing",
            ("vLLM, JAX and TensorFlow take most of it at the start, and PyTorch keeps what it has freed",),
        )
    return None


def _trusted_for(growth: Growth) -> float:
    """An allocator that is still settling grows in uneven steps, and ever more slowly."""
    even = growth.slowest_bytes_per_s >= EVEN_SHARE * growth.fastest_bytes_per_s
    return MAX_EXTRAPOLATION if even or (growth.span_s >= UNEVEN_SPAN_S and not growth.slowing) else 1


def _warning(seen: Observation, climb: Climb, left: Estimate, leaks: bool) -> Advice:
    action = "Save a checkpoint now." + " If it is a leak, look for tensors kept across steps." * (not leaks)
    if culprits := climb.culprits(seen):
        action = f"Have {culprits[0].label} fixed or moved, and checkpoint every job on this GPU: any may fail."
    elif seen.server:
        action = "Lower the number of requests that it takes at once, or the memory that it may use."
    who = f"GPU {climb.track.index} runs out" if len(seen.tracks) > 1 else "Out"
    return Advice(
        RULE,
        "critical" if left.value < CRITICAL_S else "warning",
        f"{who} of memory in ~{duration(left.value)} at this rate",
        climb.evidence(seen),
        action,
        confidence="high" if leaks else "medium",
        effect={"time_to_full_s": left},
        title_names_gpus=len(seen.tracks) > 1,
        title_if_job_ends="The job probably ran out of memory" if left.value < ENDED_WITHIN_S else None,
    )
