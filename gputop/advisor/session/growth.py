"""Memory that climbs steadily, as opposed to an allocator's first steps or one step up."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from math import isnan
from typing import NamedTuple

from gputop.advisor.session.history import History
from gputop.units import MIB

SPANS_S = (14_000, 7000, 4500, 3000, 1200, 600, 290, 200, 120, 60, 40, 20)
PARTS = 5
MIN_PART_SHARE = 0.4  # of the mean growth: each part must add this much, which a step or a levelling curve does not
MIN_GROWTH_BYTES = 64 * MIB
SLOWING_SHARE = 0.65  # the last two parts against the first two: an allocator that is settling
OVER_FALLS, FALLS_S = 1.7, 600  # a cache that has been freed before must outgrow what it gave back by this much


class Fall(NamedTuple):
    time_s: float
    size_bytes: int


class Growth(NamedTuple):
    bytes_per_s: float
    slowest_bytes_per_s: float
    fastest_bytes_per_s: float
    span_s: float
    slowing: bool


def memory_growth(history: History, since_s: float, falls: Sequence[Fall]) -> Growth | None:
    """Over the longest span in which every part grew."""
    times, used = history.times, history.columns["memory_used_bytes"]
    for span_s in SPANS_S:
        if not times or times[-1] - span_s < max(since_s, times[0]) - 0.05:
            continue
        first = bisect_left(times, times[-1] - span_s - 0.05)
        if not used[-1] - used[first] >= MIN_GROWTH_BYTES or len(times) - first <= PARTS or isnan(sum(used[first:])):
            continue
        edges = [first + (len(times) - first) * part // (PARTS + 1) for part in range(PARTS + 2)]
        peaks = [(times[b - 1], max(used[a:b])) for a, b in pairwise(edges)]  # it is the peaks that run out
        rates = [(b - a) / (t1 - t0) for (t0, a), (t1, b) in pairwise(peaks) if t1 > t0]
        rate = sum(rates) / PARTS
        freed_bytes = max((fall.size_bytes for fall in falls if fall.time_s >= times[-1] - FALLS_S), default=0)
        if len(rates) == PARTS and rate * span_s > OVER_FALLS * freed_bytes and min(rates) >= MIN_PART_SHARE * rate:
            return Growth(rate, min(rates), max(rates), span_s, sum(rates[-2:]) < SLOWING_SHARE * sum(rates[:2]))
    return None
