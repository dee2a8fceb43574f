"""Memory that climbs steadily, as opposed to an allocator's first steps or one step up."""

from bisect import bisect_left
from itertools import pairwise
from math import isnan
from typing import NamedTuple

from gputop.history import History
from gputop.units import MIB

SPANS_S = (1800, 600, 180, 60, 40, 20)
PARTS = 5
MIN_PART_SHARE = 0.4  # of the mean growth: each part must add this much, which a step or a levelling curve does not
MIN_GROWTH_BYTES = 64 * MIB


class Growth(NamedTuple):
    bytes_per_s: float
    slowest_bytes_per_s: float
    fastest_bytes_per_s: float
    span_s: float


def memory_growth(history: History, since_s: float) -> Growth | None:
    """Over the longest span in which every part grew."""
    times, used = history.times, history.columns["memory_used_bytes"]
    for span_s in SPANS_S:
        if not times or times[-1] - span_s < max(since_s, times[0]) - 0.05:
            continue
        first = bisect_left(times, times[-1] - span_s - 0.05)
        edges = [first + (len(times) - first) * part // (PARTS + 1) for part in range(PARTS + 2)]
        if len(set(edges)) < len(edges) or not used[-1] - used[first] >= MIN_GROWTH_BYTES or isnan(sum(used[first:])):
            continue
        peaks = [(times[b - 1], max(used[a:b])) for a, b in pairwise(edges)]  # it is the peaks that run out
        rates = [(b - a) / (t1 - t0) for (t0, a), (t1, b) in pairwise(peaks) if t1 > t0]
        rate = sum(rates) / PARTS
        if len(rates) == PARTS and rate > 0 and min(rates) >= MIN_PART_SHARE * rate:
            return Growth(rate, min(rates), max(rates), span_s)
    return None
