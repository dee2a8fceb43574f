"""The quantities that meters and graphs show for a GPU: where each is read, its limit, and how it is written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.history import History
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Reading


class Metric(NamedTuple):
    """One quantity that is drawn over time, such as utilization."""

    title: str
    short_title: str
    field: str  # its name in a `Reading`, and so in a `History`
    style: str
    peak: Callable[[GpuTrack], float | None]  # returns the most that it can be on a GPU, if that is known
    digits: Callable[[float | None], str]  # writes a value without the unit
    unit: str

    @property
    def is_percentage(self) -> bool:
        return self.unit == "%"

    def history(self, track: GpuTrack) -> History:
        """Return the readings that hold this metric: the inference server's for the KV cache, and else the GPU's."""
        return track.server.history if self is KV_CACHE and track.server else track.history

    def value(self, track: GpuTrack, reading: Reading | None) -> float | None:
        """Return the metric's value in `reading`. The KV cache's comes from the GPU's inference server instead."""
        if self is KV_CACHE:
            return track.server.now.kv_cache_pct if track.server else None
        return getattr(reading, self.field, None)

    def scale(self, track: GpuTrack) -> float:
        """Return the value at the top of a graph: the GPU's limit or, where a log gives none, the highest seen."""
        if peak := self.peak(track):
            return peak
        _, highest = track.history.extremes(self.field, start_s=0) or (0, 0)
        return highest or 1


def _memory_capacity_bytes(track: GpuTrack) -> float | None:
    return track.gpu.device.memory_total_bytes or track.capacity_bytes


UTIL = Metric("Utilization", "Util", "util_pct", "util", lambda _: 100, units.number, "%")
MEMORY = Metric("Memory", "Mem", "memory_used_bytes", "memory", _memory_capacity_bytes, units.gib, " GiB")
POWER = Metric("Power", "Power", "power_w", "power", lambda track: track.power_limit_w, units.number, " W")
# A server's history keeps the use of its cache in the field `util_pct`.
KV_CACHE = Metric("KV cache", "KV", "util_pct", "memory", lambda _: 100, units.number, "%")


def metrics_of(tracks: Sequence[GpuTrack]) -> tuple[Metric, Metric, Metric]:
    """Return the metrics to show for these GPUs: utilization, memory and power.

    An inference server reserves its memory at start, so if all the GPUs serve, the KV cache takes memory's place.
    """
    if tracks and all(has_data(KV_CACHE, track) for track in tracks):
        return UTIL, KV_CACHE, POWER
    return UTIL, MEMORY, POWER


def has_data(metric: Metric, track: GpuTrack) -> bool:
    """Return whether the metric has ever been read for this GPU."""
    if metric is KV_CACHE:
        return track.server is not None and track.server.last.kv_cache_pct is not None
    if metric is MEMORY:
        return track.memory_used_bytes_max is not None
    running_mean = track.util_pct if metric is UTIL else track.power_w
    return running_mean.count > 0
