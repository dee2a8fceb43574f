"""Detect GPU memory use that climbs steadily, as opposed to an allocator's first steps or a single step up."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from math import isnan
from typing import NamedTuple

from gputop.advisor.session.history import TIME_SLACK_S, History
from gputop.units import MIB

SPANS_S = (14_000, 7000, 4500, 3000, 1200, 600, 290, 200, 120, 60, 40, 20)
PARTS = 5  # a span gives this many rates of growth
MIN_PART_SHARE = 0.4  # of the mean rate: each part must reach this, which a step or a levelling curve does not
MIN_GROWTH_BYTES = 64 * MIB
SLOWING_SHARE = 0.65  # the last two parts against the first two: an allocator that is settling
# A cache that was freed within the last ten minutes must grow by 1.7 times what it gave back.
RECENT_FALL_S, GROWTH_OVER_FALL = 600, 1.7


class Fall(NamedTuple):
    """A drop in a GPU's used memory."""

    time_s: float
    size_bytes: int


class Growth(NamedTuple):
    """Steady growth of a GPU's used memory over the last `span_s` seconds."""

    bytes_per_s: float
    slowest_bytes_per_s: float
    fastest_bytes_per_s: float
    span_s: float
    slowing: bool


def memory_growth(history: History, since_s: float, falls: Sequence[Fall]) -> Growth | None:
    """Return the growth over the longest recent span, after `since_s`, in which memory grew throughout.

    `falls` are earlier drops in used memory. Growth must well exceed the largest recent one, or it may only be a cache
    that fills again.
    """
    times, used_bytes = history.times, history.columns["memory_used_bytes"]
    if not times:
        return None
    earliest_s = max(since_s, times[0]) - TIME_SLACK_S
    freed_bytes = max((fall.size_bytes for fall in falls if fall.time_s >= times[-1] - RECENT_FALL_S), default=0)
    for span_s in SPANS_S:
        if times[-1] - span_s < earliest_s:
            continue
        first = bisect_left(times, times[-1] - span_s - TIME_SLACK_S)
        if used_bytes[-1] - used_bytes[first] >= MIN_GROWTH_BYTES:
            growth = _steady_growth(times[first:], used_bytes[first:], span_s)
            if growth and growth.bytes_per_s * span_s > GROWTH_OVER_FALL * freed_bytes:
                return growth
    return None


def _steady_growth(times: Sequence[float], used_bytes: Sequence[float], span_s: float) -> Growth | None:
    """Return the growth of these readings, if every part of them grew at near the mean rate.

    It compares the peak of each part, because it is at a peak that memory runs out.
    """
    if len(times) <= PARTS or isnan(sum(used_bytes)):
        return None
    edges = [len(times) * part // (PARTS + 1) for part in range(PARTS + 2)]
    peaks = [(times[stop - 1], max(used_bytes[start:stop])) for start, stop in pairwise(edges)]
    rates = [
        (to_bytes - from_bytes) / (to_s - from_s)
        for (from_s, from_bytes), (to_s, to_bytes) in pairwise(peaks)
        if to_s > from_s
    ]
    mean_rate = sum(rates) / PARTS
    if len(rates) < PARTS or min(rates) < MIN_PART_SHARE * mean_rate:
        return None
    return Growth(mean_rate, min(rates), max(rates), span_s, slowing=sum(rates[-2:]) < SLOWING_SHARE * sum(rates[:2]))
