"""Guess which GPUs are ranks of one job where no process says so, and how much power a waiting rank draws."""

from collections.abc import Sequence

from gputop.advisor.session.track import GpuTrack
from gputop.units import GIB

SAME_MEMORY_SHARE = 0.15  # rank 0 holds a little more than the others
RESTING_PCT, RESTING_S = 10, 5  # a rank is at rest if its utilization has stayed this low for this long
OVER_RESTING_POWER = 1.4  # spinning adds little to what a GPU draws at rest with a context open
MIN_SHARE_OF_LIMIT, MAX_SHARE_OF_LIMIT = 0.25, 0.35  # of the power limit: the bounds of `waiting_ceiling_w`


def likely_ranks(track: GpuTrack, candidates: Sequence[GpuTrack]) -> list[GpuTrack]:
    """Return `track` and the candidates of the same model that hold about as much memory. They may share its job."""
    used_bytes = track.last_reading.memory_used_bytes or 0
    if used_bytes < GIB:
        return [track]
    return [
        other
        for other in candidates
        if other.gpu.device.name == track.gpu.device.name
        and abs((other.last_reading.memory_used_bytes or 0) - used_bytes) <= SAME_MEMORY_SHARE * used_bytes
    ]


def waiting_ceiling_w(track: GpuTrack, ranks: Sequence[GpuTrack]) -> float:
    """Return the power at or below which this GPU, at 100% utilization, is only waiting for the other ranks.

    Spinning adds little to idle power, so it is a margin above the lowest draw of the job's other GPUs that are idle
    now, kept within fixed shares of the power limit. It is 0 for a job with one GPU.
    """
    if len(ranks) < 2:
        return 0
    resting_powers_w = [
        min(other.history.since("power_w", other.read_at_s - RESTING_S), default=0)
        for other in ranks
        if other is not track and _is_resting(other)
    ]
    ceiling_w, limit_w = OVER_RESTING_POWER * min(resting_powers_w, default=0), track.power_limit_w
    if not limit_w:
        return ceiling_w
    return min(max(ceiling_w, MIN_SHARE_OF_LIMIT * limit_w), MAX_SHARE_OF_LIMIT * limit_w)


def _is_resting(track: GpuTrack) -> bool:
    """Return whether the GPU's utilization has been low for the last few seconds."""
    if (track.last_reading.mean_util_pct or 0) > RESTING_PCT:  # far cheaper than reading the history
        return False
    return max(track.history.since("util_pct", track.read_at_s - RESTING_S), default=100) <= RESTING_PCT
