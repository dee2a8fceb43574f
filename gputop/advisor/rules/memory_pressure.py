"""Pressure is growth toward the limit. Memory that is high and flat is how many frameworks work."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice, Estimate
from gputop.advisor.growth import Growth
from gputop.advisor.observation import Observation
from gputop.advisor.track import Track
from gputop.history import mean
from gputop.units import MIB, duration, gib, percent

RULE = "memory-pressure"
MAX_EXTRAPOLATION = 20  # times the span seen: slow growth must be watched for longer before it is believed
CRITICAL_S = 60
HIGH_SHARE = 0.92
WORKING_PCT = 20  # memory that climbs on a resting GPU is weights being loaded...
LOADING_S = 180  # ...unless it goes on for this long


def memory_pressure(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    running_out = [(left, track, track.growth) for track in seen.tracks if track.growth and (left := _time_left(track))]
    if running_out:
        return _warning(*min(running_out, key=lambda found: found[0].value), several=len(seen.tracks) > 1)
    used_bytes = max(track.last_reading.memory_used_bytes or 0 for track in seen.tracks)
    if seen.settled and seen.capacity_bytes and used_bytes >= HIGH_SHARE * seen.capacity_bytes:
        return Advice(
            RULE,
            "info",
            f"Memory is {percent(100 * used_bytes / seen.capacity_bytes)} full, but not growing",
            ("vLLM, JAX and TensorFlow take most of it at the start, and PyTorch keeps what it has freed",),
        )
    return None


def _time_left(track: Track) -> Estimate | None:
    growth, used_bytes, capacity_bytes = track.growth, track.last_reading.memory_used_bytes, track.capacity_bytes
    if growth is None or used_bytes is None or capacity_bytes is None:
        return None
    util_pct = mean(track.history.since("util_pct", track.read_at_s - growth.span_s))
    if growth.span_s < LOADING_S and (util_pct or 0) < WORKING_PCT:
        return None
    free_bytes = max(capacity_bytes - used_bytes, 0)
    left = Estimate(
        *(free_bytes / r for r in (growth.bytes_per_s, growth.fastest_bytes_per_s, growth.slowest_bytes_per_s))
    )
    return left if left.value <= MAX_EXTRAPOLATION * growth.span_s else None


def _warning(left: Estimate, track: Track, growth: Growth, several: bool) -> Advice:
    return Advice(
        RULE,
        "critical" if left.value < CRITICAL_S else "warning",
        f"{f'GPU {track.index} runs out' if several else 'Out'} of memory in ~{duration(left.value)} at this rate",
        (
            f"memory grew {growth.bytes_per_s / MIB:.3g} MiB/s for {duration(growth.span_s)}, "
            f"to {gib(track.last_reading.memory_used_bytes)} of {gib(track.capacity_bytes)} GiB",
        ),
        "Save a checkpoint, then look for tensors kept across steps: keep loss.item(), not loss.",
        confidence="high" if growth.span_s >= 60 else "medium",
        effect={"time_to_full_s": left},
    )
