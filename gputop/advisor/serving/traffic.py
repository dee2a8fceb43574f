"""What a server did over some time, computed from the differences of its running totals."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from gputop.samples import ServerCounts
from gputop.units import UNKNOWN

COUNTERS = ("preemptions", "requests", "prompt_tokens", "output_tokens")
HISTOGRAMS = ("first_tokens", "token_gaps", "prompts")


class Traffic(NamedTuple):
    """A server's counts over a period. A counter that it does not report is None, and such a histogram is empty."""

    seconds: float = 0
    preemptions: int | None = None
    requests: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    # Histograms, as a count for each bucket: of the time to the first token, between tokens, and of prompt lengths.
    first_tokens: tuple[int, ...] = ()
    token_gaps: tuple[int, ...] = ()
    prompts: tuple[int, ...] = ()

    def per_s(self, counter: str) -> float | None:
        """Return the rate of one of the `COUNTERS`."""
        count = getattr(self, counter)
        return count / self.seconds if count is not None and self.seconds else None

    def plus(self, other: "Traffic", sign: int = 1) -> "Traffic":
        """Return the sum of two periods' traffic, or with a sign of -1 their difference."""
        counters = (_add_counter(getattr(self, name), getattr(other, name), sign) for name in COUNTERS)
        histograms = (_add_histogram(getattr(self, name), getattr(other, name), sign) for name in HISTOGRAMS)
        return Traffic._make([self.seconds + sign * other.seconds, *counters, *histograms])

    def minus(self, other: "Traffic") -> "Traffic":
        return self.plus(other, -1)


def _add_counter(count: int | None, other: int | None, sign: int) -> int | None:
    """Add `sign` times `other`. SGLang has no series until it has something to count, so a missing one is zero."""
    return count if other is None else (count or 0) + sign * other


def _add_histogram(counts: tuple[int, ...], other: tuple[int, ...], sign: int) -> tuple[int, ...]:
    """Return `counts` plus `sign` times `other`, bucket by bucket.

    If their buckets differ they cannot be combined, and the later one is kept: in a sum that is `other`, unless it is
    empty, and in a difference it is `counts`.
    """
    if len(counts) == len(other):
        return tuple(count + sign * other_count for count, other_count in zip(counts, other))
    return other if other and sign > 0 else counts


def traffic_between(before: ServerCounts, now: ServerCounts) -> Traffic | None:
    """Return the traffic between two readings, or None if a counter fell or vanished, which means a restart."""
    if any((getattr(now, name) or 0) < (getattr(before, name) or 0) for name in COUNTERS):
        return None
    return _running_totals(now).minus(_running_totals(before))


def _running_totals(counts: ServerCounts) -> Traffic:
    return Traffic(counts.read_s or 0, *(getattr(counts, name) for name in COUNTERS + HISTOGRAMS))


def quantile(edges: Sequence[int], counts: Sequence[int], share: float) -> float | None:
    """Estimate a quantile of a histogram, or return None if the histogram is empty or does not match its edges.

    Values are taken to be spread evenly over their bucket. Those beyond the last edge count as that edge.
    """
    total = sum(counts)
    if len(counts) != len(edges) + 1 or not edges or total <= 0:
        return None
    for low, high, count, cumulative in zip((0, *edges), edges, counts, accumulate(counts)):
        if count > 0 and cumulative >= share * total:
            return high - (high - low) * (cumulative - share * total) / count
    return edges[-1]


def latency(seconds: float | None) -> str:
    """Return a latency as text. It has two significant digits, since the buckets that it comes from are wide."""
    if seconds is None:
        return UNKNOWN
    rounded = float(f"{seconds:.2g}")
    return f"~{1000 * rounded:g} ms" if rounded < 1 else f"~{rounded:g} s"
