"""Which GPUs work together where no process says so, as in a log."""

from collections.abc import Sequence

from gputop.advisor.session.track import GpuTrack
from gputop.units import GIB

SAME_MEMORY_SHARE = 0.15  # rank 0 holds a little more than the others
RESTING_PCT = 10
OVER_RESTING_POWER = 1.4  # spinning adds little to what a GPU draws at rest with a context open
OF_LIMIT, AT_MOST_OF_LIMIT = 0.25, 0.35


def lookalikes(track: GpuTrack, on_host: Sequence[GpuTrack]) -> list[GpuTrack]:
    """The cards of its kind that hold about as much memory, itself included. They may still be separate jobs."""
    used_bytes = track.last_reading.memory_used_bytes or 0
    return [
        other
        for other in on_host
        if other is track
        or (
            used_bytes >= GIB
            and other.gpu.device.name == track.gpu.device.name
            and abs((other.last_reading.memory_used_bytes or 0) - used_bytes) <= SAME_MEMORY_SHARE * used_bytes
        )
    ]


def waiting_ceiling_w(track: GpuTrack, ranks: Sequence[GpuTrack]) -> float:
    """At 100% utilization and no more than this power, the GPU only waits for the other ranks."""
    if len(ranks) < 2:
        return 0
    resting_now = (other for other in ranks if (other.last_reading.mean_util_pct or 0) <= RESTING_PCT)
    resting_w = [
        min(other.history.since("power_w", other.read_at_s - 5), default=0)
        for other in resting_now
        if other is not track and max(other.history.since("util_pct", other.read_at_s - 5), default=100) <= RESTING_PCT
    ]
    ceiling_w, limit_w = OVER_RESTING_POWER * min(resting_w, default=0), track.power_peak_w
    return min(max(ceiling_w, OF_LIMIT * limit_w), AT_MOST_OF_LIMIT * limit_w) if limit_w else ceiling_w
