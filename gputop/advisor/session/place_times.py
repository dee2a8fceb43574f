"""The time that a thread spent in each place, and how much of it the GPU spent waiting."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gputop.samples.stacks import Place

IDLE_PCT, BUSY_PCT = 10, 90  # one of the driver's samples below or above these shows what the GPU did throughout it
HOST_WORK = ("host", "loading", "loader-wait", "saving", "evaluating")
GPU_WAITS = ("sync", "collective")
RUNS_AHEAD_SHARE = 0.05  # a thread that waits for the GPU for this share of its time runs ahead of it
SHARE_SLACK = 0.1  # the error that is allowed in a sampled share of the time


class Utilization(NamedTuple):
    """A GPU's utilization at some moment."""

    pct: float
    is_timed: bool  # it is one of the driver's own samples, and so covers a known fraction of a second


class LineShare(NamedTuple):
    """A line of code with its share of a thread's time."""

    place: Place  # the commonest of the places on the line
    share: float
    place_share: float  # that of the commonest place alone


class PlaceTimes:
    """Seconds by place, over some period.

    A sample of utilization is idle, busy, or mixed. A mixed one does not show when within it the GPU worked.
    """

    def __init__(self, samples: int = 0) -> None:
        self.samples = samples
        self.seconds: dict[Place, float] = defaultdict(float)
        self.joined_s = 0.0  # the time for which the GPU's utilization is known
        self._idle_s: dict[Place, float] = defaultdict(float)
        self._mixed_s: dict[Place, float] = defaultdict(float)
        self._mixed_idle_s = 0.0  # how much of all the mixed time the GPU was idle

    def add(self, place: Place, span_s: float, utilization: Utilization | None) -> None:
        """Add some time in a place, with the GPU's utilization during it if that is known."""
        self.seconds[place] += span_s
        if utilization is None:
            return
        self.joined_s += span_s
        if utilization.is_timed and utilization.pct <= IDLE_PCT:
            self._idle_s[place] += span_s
        elif utilization.pct < BUSY_PCT or not utilization.is_timed:
            self._mixed_s[place] += span_s
            self._mixed_idle_s += span_s * (1 - utilization.pct / 100)

    def include(self, other: "PlaceTimes") -> None:
        """Add the times of another period."""
        self.samples += other.samples
        self.joined_s += other.joined_s
        self._mixed_idle_s += other._mixed_idle_s
        for own, others in (
            (self.seconds, other.seconds),
            (self._idle_s, other._idle_s),
            (self._mixed_s, other._mixed_s),
        ):
            for place, seconds in others.items():
                own[place] += seconds

    @property
    def sampled_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def idle_share(self) -> float | None:
        """The share of the time for which the GPU was idle, or None if its utilization is unknown."""
        return (sum(self._idle_s.values()) + self._mixed_idle_s) / self.joined_s if self.joined_s else None

    @property
    def has_work(self) -> bool:
        """Whether the model ran or the GPU worked."""
        gpu_worked = self.idle_share is not None and self.idle_share < 1 - IDLE_PCT / 100
        return gpu_worked or any(place.activity == "model" for place in self.seconds)

    def lines(self) -> list[LineShare]:
        """Return each line's share of the time, largest first."""
        return _by_line(self.seconds, self.sampled_s)

    def host_lines(self) -> list[LineShare]:
        """Return each line's share of the time, counting only what is neither the model's work nor a wait for ranks.

        This is for a job on the CPU, where `.item()` does not wait and so is work like any other.
        """
        seconds = {place: span_s for place, span_s in self.seconds.items() if place.activity in (*HOST_WORK, "sync")}
        return _by_line(seconds, self.sampled_s)

    def waiting_lines(self) -> list[LineShare]:
        """Return the share of all time in which the GPU waited for each line, largest first.

        The model's own lines are left out. A GPU that idles while they launch kernels needs a larger batch.
        """
        seconds = self._share_out_mixed_idle_time()
        for place, idle_s in self._idle_s.items():
            if place.activity in (*HOST_WORK, "sync", "tensor"):
                seconds[place] += idle_s
        return _by_line(seconds, self.joined_s)

    def _share_out_mixed_idle_time(self) -> dict[Place, float]:
        """Divide the idle time within mixed samples among the places that do host work, the largest first.

        A place that took longer than the GPU was idle must have overlapped the GPU's work. If the thread runs ahead
        of the GPU, that place is hidden behind queued work and gets nothing. Otherwise it gets what is left.
        """
        mixed_s, left_s = self._mixed_s, self._mixed_idle_s
        total_s = sum(mixed_s.values())
        waits_s = sum(span_s for place, span_s in mixed_s.items() if place.activity in GPU_WAITS)
        longest_s = left_s + SHARE_SLACK * total_s
        places = [place for place in mixed_s if place.activity in HOST_WORK]
        if waits_s >= RUNS_AHEAD_SHARE * total_s:
            places = [place for place in places if mixed_s[place] <= longest_s]
        seconds: dict[Place, float] = defaultdict(float)
        for place in sorted(places, key=lambda place: (mixed_s[place] > longest_s, -mixed_s[place])):
            seconds[place] = min(mixed_s[place], left_s)
            left_s -= seconds[place]
        return seconds


def _by_line(seconds: Mapping[Place, float], total_s: float) -> list[LineShare]:
    """Add up the places that are on one line, and return each line's share of `total_s`, largest first."""
    lines: dict[str, LineShare] = {}
    for place in sorted(filter(seconds.get, seconds), key=seconds.__getitem__, reverse=True):
        share = seconds[place] / total_s
        line = lines.get(place.address) or LineShare(place, 0, share)
        lines[place.address] = line._replace(share=line.share + share)
    return sorted(lines.values(), key=lambda line: line.share, reverse=True)
