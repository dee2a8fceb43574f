"""What the two memory rules share: the GPUs whose memory use grows, and how long each has until it is full."""

from math import inf
from typing import NamedTuple

from gputop.advisor.observation import Observation, usable_bytes
from gputop.advisor.session.growth import Growth
from gputop.advisor.session.history import mean
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import Estimate
from gputop.privacy.command_summary import shared_form
from gputop.samples import Process
from gputop.units import duration, gib, size

LEVELLED_FOR_S = 60  # for how long after its growth ends a GPU counts as having just levelled off
ALLOCATING_S, ALLOCATING_SHARE = 60, 0.4  # short growth that accounts for much of the memory in use is a start-up
WORKING_PCT, LOADING_S = 20, 240  # growth at a lower utilization is weights being loaded, unless it lasts this long
EXHAUSTED_SHARE = 0.98  # growth that stopped only at this share of the memory has run out
LEAST_SPREAD = 1.15  # of the time left: an allocator fails a little before the limit, or frees its cache there
KEPT_SHARE = 0.25  # a cache that is freed leaves the weights behind; a job that dies leaves less


class GrowingGpu(NamedTuple):
    """A GPU whose memory use grows."""

    track: GpuTrack
    growth: Growth
    time_to_full_s: Estimate | None  # None if the GPU's size is unknown

    def growing_neighbours(self, observation: Observation) -> list[Process]:
        """Return the main processes of other jobs whose memory on this GPU grew lately, and so are to blame.

        Return none if the observed job's own memory grew too.
        """

        def grows(job: Job) -> bool:
            return observation.time_s - (job.grew_at_s or 0) < self.growth.span_s / 2

        if observation.job and grows(observation.job):
            return []
        return [job.root for job in observation.neighbours if grows(job) and self.track.index in job.gpus]

    def evidence(self, observation: Observation) -> tuple[str, ...]:
        """Return a line on the growth, and one for each other job that causes it."""
        used, capacity_bytes = gib(self.track.last_reading.memory_used_bytes), self.track.capacity_bytes
        level = f"{used} of the {gib(capacity_bytes)} GiB usable" if capacity_bytes else f"{used} GiB"
        per_minute, span = size(60 * self.growth.bytes_per_s), duration(self.growth.span_s)
        lines = [f"memory grew {per_minute} a minute for {span}, to {level}"]
        for process in self.growing_neighbours(observation)[:3]:
            lines.append(f"{process.label} is growing: {shared_form(process.command) or 'not visible here'}")
        return tuple(lines)


def growing_gpus(observation: Observation) -> list[GrowingGpu]:
    """Return the job's GPUs whose memory use grows, beginning with the first to run out."""
    growing = [
        GrowingGpu(track, track.growth, _time_to_full_s(track, track.growth))
        for track in observation.tracks
        if track.growth and _is_past_start_up(track, track.growth)
    ]
    return sorted(growing, key=lambda gpu: gpu.time_to_full_s.value if gpu.time_to_full_s else inf)


def _is_past_start_up(track: GpuTrack, growth: Growth) -> bool:
    """Return whether the growth is known to be more than a job that loads its weights or allocates its buffers."""
    used_bytes = track.last_reading.memory_used_bytes
    if used_bytes is None:
        return False
    util_pct = mean(track.history.since("util_pct", track.read_at_s - growth.span_s))
    is_loading = growth.span_s < LOADING_S and (util_pct or 0) < WORKING_PCT
    is_allocating = growth.span_s < ALLOCATING_S and growth.bytes_per_s * growth.span_s > ALLOCATING_SHARE * used_bytes
    return not is_loading and not is_allocating


def _time_to_full_s(track: GpuTrack, growth: Growth) -> Estimate | None:
    """Return the seconds until a GPU's memory is full, with a range from the fastest and slowest growth seen."""
    if not (capacity_bytes := usable_bytes(track)):
        return None
    free_bytes = max(capacity_bytes - (track.last_reading.memory_used_bytes or 0), 0)
    fastest = max(growth.fastest_bytes_per_s, growth.bytes_per_s * LEAST_SPREAD)
    slowest = min(growth.slowest_bytes_per_s, growth.bytes_per_s / LEAST_SPREAD)
    return Estimate(free_bytes / growth.bytes_per_s, free_bytes / fastest, free_bytes / slowest)


def has_levelled_off(track: GpuTrack) -> bool:
    """Return whether a GPU's memory has just stopped growing, without having run out and without its job dying."""
    if track.growth or track.grew_at_s is None or not 0 < track.read_at_s - track.grew_at_s < LEVELLED_FOR_S:
        return False
    used_bytes = track.history.since("memory_used_bytes", track.grew_at_s)
    if not used_bytes or max(used_bytes) >= EXHAUSTED_SHARE * (track.capacity_bytes or inf):
        return False
    if used_bytes[-1] < used_bytes[0]:  # a fall is harmless if only a cache was freed, and the work goes on
        return min(used_bytes) >= KEPT_SHARE * used_bytes[0] and track.activity.state == "working"
    return True
