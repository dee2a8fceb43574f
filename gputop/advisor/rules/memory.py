"""What the two memory rules share: the GPUs whose memory climbs, and how long each has left."""

from math import inf
from typing import NamedTuple

from gputop.advisor.observation import Observation
from gputop.advisor.session.growth import Growth
from gputop.advisor.session.history import mean
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import Estimate
from gputop.privacy.command_summary import shared_form
from gputop.samples import Process
from gputop.units import duration, gib, size

LEVELLED_FOR_S = 60
ALLOCATING_S, ALLOCATING_SHARE = 60, 0.4  # a short climb that accounts for much of all the memory in use is a start-up
WORKING_PCT = 20  # memory that climbs on a resting GPU is weights being loaded...
LOADING_S = 240  # ...unless it goes on for this long
EXHAUSTED_SHARE = 0.98  # growth that stopped only here has run out
LEAST_DOUBT = 1.15  # however even the growth: an allocator fails a little before the limit, or frees its cache there
KEPT_SHARE = 0.25  # a cache that is freed leaves the weights behind; a job that dies leaves less


class Climb(NamedTuple):
    track: GpuTrack
    growth: Growth
    left: Estimate | None  # seconds; unknown where a log gives no total

    def culprits(self, seen: Observation) -> list[Process]:
        """The neighbours that grow, if the job itself does not."""

        def grows(job: Job | None) -> bool:
            return job is not None and seen.time_s - (job.grew_at_s or 0) < self.growth.span_s / 2

        others = [job.root for job in seen.neighbours if grows(job) and self.track.index in job.gpus]
        return [] if grows(seen.job) else others

    def evidence(self, seen: Observation) -> tuple[str, ...]:
        room = f" of the {gib(self.track.capacity_bytes)} GiB usable" if self.track.capacity_bytes else " GiB"
        return (
            f"memory grew {size(60 * self.growth.bytes_per_s)} a minute for {duration(self.growth.span_s)}, "
            f"to {gib(self.track.last_reading.memory_used_bytes)}{room}",
            *(
                f"{each.label} is growing: {shared_form(each.command) or 'not visible here'}"
                for each in self.culprits(seen)[:3]
            ),
        )


def growing(seen: Observation) -> list[Climb]:
    """The first to run out comes first."""
    return sorted(filter(None, map(_climb, seen.tracks)), key=lambda climb: climb.left.value if climb.left else inf)


def _climb(track: GpuTrack) -> Climb | None:
    growth, used_bytes = track.growth, track.last_reading.memory_used_bytes
    if growth is None or used_bytes is None:
        return None
    util_pct = mean(track.history.since("util_pct", track.read_at_s - growth.span_s))
    if growth.span_s < LOADING_S and (util_pct or 0) < WORKING_PCT:
        return None
    if growth.span_s < ALLOCATING_S and growth.bytes_per_s * growth.span_s > ALLOCATING_SHARE * used_bytes:
        return None
    capacity_bytes = track.capacity_bytes or (track.card and track.card.usable_bytes)
    if not capacity_bytes:
        return Climb(track, growth, None)
    rate = growth.bytes_per_s
    rates = (
        rate,
        max(growth.fastest_bytes_per_s, rate * LEAST_DOUBT),
        min(growth.slowest_bytes_per_s, rate / LEAST_DOUBT),
    )
    return Climb(track, growth, Estimate(*(max(capacity_bytes - used_bytes, 0) / each for each in rates)))


def levelled_off(track: GpuTrack) -> bool:
    """Or was freed while the work went on, rather than fallen as it does when the job dies."""
    if track.growth or track.grew_at_s is None or not 0 < track.read_at_s - track.grew_at_s < LEVELLED_FOR_S:
        return False
    used = track.history.since("memory_used_bytes", track.grew_at_s)
    if used and max(used) >= EXHAUSTED_SHARE * (track.capacity_bytes or inf):
        return False
    if used and used[-1] < used[0]:
        return min(used) >= KEPT_SHARE * used[0] and track.activity.state == "working"
    return bool(used)
