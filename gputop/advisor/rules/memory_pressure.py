"""Pressure is growth toward the limit. Memory that is high and flat is how many frameworks work."""

from collections.abc import Mapping
from math import inf

from gputop.advisor.advice import Advice, Estimate
from gputop.advisor.growth import Growth
from gputop.advisor.job import Job
from gputop.advisor.observation import Observation
from gputop.advisor.track import Track
from gputop.history import mean
from gputop.units import duration, gib, percent, size

RULE = "memory-pressure"
MAX_EXTRAPOLATION = 20  # times the span seen: slow growth must be watched for longer before it is believed
CRITICAL_S = 60
ENDED_WITHIN_S = 15
HIGH_SHARE = 0.92
LEVELLED_FOR_S = 60
ALLOCATING_S, ALLOCATING_SHARE = 60, 0.4  # a short climb that accounts for much of all the memory in use is a start-up
WORKING_PCT = 20  # memory that climbs on a resting GPU is weights being loaded...
LOADING_S = 180  # ...unless it goes on for this long


def memory_pressure(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    running_out = [(left, track, track.growth) for track in seen.tracks if track.growth and (left := _time_left(track))]
    if running_out:
        return _warning(seen, *min(running_out, key=lambda found: found[0].value))
    full = max((track.last_reading.memory_used_bytes or 0) / (track.capacity_bytes or inf) for track in seen.tracks)
    if full < HIGH_SHARE and any(map(_levelled_off, seen.tracks)):
        return Advice(RULE, "info", f"Memory grew, and has levelled off at {percent(100 * full)}", retracts=True)
    if full >= HIGH_SHARE and seen.settled:
        return Advice(
            RULE,
            "info",
            f"Memory is {percent(100 * full)} full, but not growing",
            ("vLLM, JAX and TensorFlow take most of it at the start, and PyTorch keeps what it has freed",),
        )
    return None


def _levelled_off(track: Track) -> bool:
    """Rather than fallen, as it does when the job dies."""
    if track.growth or track.grew_at_s is None or not 0 < track.read_at_s - track.grew_at_s < LEVELLED_FOR_S:
        return False
    used = track.history.since("memory_used_bytes", track.grew_at_s)
    return bool(used) and used[-1] >= used[0]


def _time_left(track: Track) -> Estimate | None:
    growth, used_bytes, capacity_bytes = track.growth, track.last_reading.memory_used_bytes, track.capacity_bytes
    if growth is None or used_bytes is None or capacity_bytes is None:
        return None
    util_pct = mean(track.history.since("util_pct", track.read_at_s - growth.span_s))
    if growth.span_s < LOADING_S and (util_pct or 0) < WORKING_PCT:
        return None
    if growth.span_s < ALLOCATING_S and growth.bytes_per_s * growth.span_s > ALLOCATING_SHARE * used_bytes:
        return None
    rates = growth.bytes_per_s, growth.fastest_bytes_per_s, growth.slowest_bytes_per_s
    left = Estimate(*(max(capacity_bytes - used_bytes, 0) / bytes_per_s for bytes_per_s in rates))
    return left if left.value <= MAX_EXTRAPOLATION * growth.span_s else None


def _warning(seen: Observation, left: Estimate, track: Track, growth: Growth) -> Advice:
    def grows(job: Job | None) -> bool:
        return job is not None and seen.time_s - (job.grew_at_s or 0) < growth.span_s / 2

    evidence = [
        f"memory grew {size(60 * growth.bytes_per_s)} a minute for {duration(growth.span_s)}, "
        f"to {gib(track.last_reading.memory_used_bytes)} of the {gib(track.capacity_bytes)} GiB usable"
    ]
    action = "Look for tensors kept across steps: keep loss.item(), not loss. Checkpoint often until then."
    who = f"GPU {track.index} runs out" if len(seen.tracks) > 1 else "Out"
    others = [job.root for job in seen.neighbours if grows(job) and track.index in job.gpus]
    if others and not grows(seen.job):
        evidence += [f"pid {process.pid} is growing: {process.command or 'not visible here'}" for process in others[:3]]
        action = f"Have pid {others[0].pid} fixed or moved, and checkpoint every job on this GPU: any of them may fail."
    return Advice(
        RULE,
        "critical" if left.value < CRITICAL_S else "warning",
        f"{who} of memory in ~{duration(left.value)} at this rate",
        tuple(evidence),
        action,
        confidence="high" if growth.span_s >= LOADING_S else "medium",
        effect={"time_to_full_s": left},
        title_if_job_ends="The job probably ran out of memory" if left.value < ENDED_WITHIN_S else None,
    )
