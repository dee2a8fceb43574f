"""Guess which GPUs are ranks of one job where no process says so, and how much power a waiting rank draws."""

from collections.abc import Sequence
from itertools import combinations
from math import sqrt
from operator import mul

from gputop.advisor.session.history import known, mean
from gputop.advisor.session.track import GpuTrack
from gputop.units import GIB

SAME_MEMORY_SHARE = 0.15  # rank 0 holds a little more than the others
RESTING_PCT, RESTING_S = 10, 5  # a rank is at rest if its utilization has stayed this low for this long
OVER_RESTING_POWER = 1.4  # spinning adds little to what a GPU draws at rest with a context open
MIN_SHARE_OF_LIMIT, MAX_SHARE_OF_LIMIT = 0.25, 0.35  # of the power limit: the bounds of `waiting_ceiling_w`
MAX_SHARE_OF_WORKING = 0.62  # of the working power: a draw above this is neither at rest nor only spinning
COMPARED_READINGS, COMPARE_EVERY_READINGS = 60, 10
IN_STEP_CORRELATION = 0.8  # the loads of unrelated jobs seldom reach it over dozens of readings
LEAST_DEVIATION = {"util_pct": 2, "power_w": 5}  # a load that varies less is flat, and shows no rhythm
OTHER_LOAD_PCT = 25  # GPUs whose mean utilization differs by this much, and not in step, do different work


def compare_loads(tracks: Sequence[GpuTrack]) -> None:
    """Note which of these GPUs' loads have lately risen and fallen together, as those of one job's ranks do.

    While two loads are both flat and alike, what was seen of them earlier still stands.
    """
    tracks = [track for track in tracks if track.phase.name != "idle"]
    if len(tracks) < 2:
        return
    shapes = {track: [_shape(track, metric) for metric in LEAST_DEVIATION] for track in tracks}
    levels_pct = {track: mean(track.history.columns["util_pct"][-COMPARED_READINGS:]) or 0 for track in tracks}
    for one, other in combinations(tracks, 2):
        correlations = (
            sum(map(mul, *pair)) for pair in zip(shapes[one], shapes[other]) if len(pair[0]) == len(pair[1])
        )
        if one.gpu.device.name == other.gpu.device.name and max(correlations, default=0) >= IN_STEP_CORRELATION:
            one.in_step_with.add(other.index)
            other.in_step_with.add(one.index)
        elif abs(levels_pct[one] - levels_pct[other]) >= OTHER_LOAD_PCT:
            one.in_step_with.discard(other.index)
            other.in_step_with.discard(one.index)


def _shape(track: GpuTrack, metric: str) -> list[float]:
    """Return a metric's recent values less their mean, scaled so that the dot product of two is their correlation.

    The list is empty if the metric is flat or unknown.
    """
    values = known(track.history.columns[metric][-COMPARED_READINGS:])
    average = mean(values) or 0
    deviations = [value - average for value in values]
    norm = sqrt(sum(map(mul, deviations, deviations)))
    if norm <= LEAST_DEVIATION[metric] * sqrt(len(values)):
        return []
    return [deviation / norm for deviation in deviations]


def evident_ranks(track: GpuTrack, host_tracks: Sequence[GpuTrack]) -> list[GpuTrack]:
    """Return `track` and the working GPUs that the readings show to run the same job.

    Those are the GPUs whose loads move in step. Flat loads show that only if every GPU of the host has the same memory
    in use and the same load, as after one launch on all of them. Two runs of a sweep look alike too.
    """
    levels_pct = [other.activity.level_pct for other in host_tracks]
    is_even = max(levels_pct) - min(levels_pct) < OTHER_LOAD_PCT
    if is_even and len(likely_ranks(track, host_tracks)) == len(host_tracks):
        return list(host_tracks)
    working = [other for other in host_tracks if other.phase.name != "idle"]
    ranks = [track]
    for rank in ranks:  # the list grows, so that a GPU in step with any rank is found
        in_step = (other for other in working if other.index in rank.in_step_with and rank.index in other.in_step_with)
        ranks += [other for other in in_step if other not in ranks]
    return ranks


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
    now, or else were earlier, kept within fixed shares of the power limit. It is 0 for a job with one GPU.
    """
    if len(ranks) < 2:
        return 0
    resting_powers_w = [
        min(other.history.since("power_w", other.read_at_s - RESTING_S), default=0)
        for other in ranks
        if other is not track and _is_resting(other)
    ]
    ceiling_w, limit_w = OVER_RESTING_POWER * min(resting_powers_w, default=0), track.power_limit_w
    if not resting_powers_w:  # a short save is over before the rules run again, but the next will look the same
        earlier_w = min(other.activity.resting_power_w for other in ranks if other is not track)
        most_w = MAX_SHARE_OF_WORKING * track.activity.working_power_w
        if earlier_w <= most_w:
            ceiling_w = min(OVER_RESTING_POWER * earlier_w, most_w)
    if not limit_w:
        return ceiling_w
    return min(max(ceiling_w, MIN_SHARE_OF_LIMIT * limit_w), MAX_SHARE_OF_LIMIT * limit_w)


def _is_resting(track: GpuTrack) -> bool:
    """Return whether the GPU's utilization has been low for the last few seconds."""
    if (track.last_reading.mean_util_pct or 0) > RESTING_PCT:  # far cheaper than reading the history
        return False
    return max(track.history.since("util_pct", track.read_at_s - RESTING_S), default=100) <= RESTING_PCT
