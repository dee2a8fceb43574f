"""The part of a recording that lies between two times."""

from collections.abc import Iterator
from itertools import takewhile

from gputop.recording.recording import TICK_S, Recording
from gputop.samples import Sample

FIRST_SEARCH_S, SEARCH_GROWTH = 60.0, 4


class Period:
    """A recording that holds only another's samples from `since_s` to `until_s`, both included."""

    def __init__(self, whole: Recording, since_s: float, until_s: float) -> None:
        self._whole, self._since_s, self._until_s = whole, since_s, until_s
        self.origin = whole.origin
        self.notes = whole.notes

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the period's samples that are later than `after_s`."""
        after_s = max(after_s, self._since_s - TICK_S / 2)  # half a tick early, to include a sample at `since_s`
        try:
            yield from takewhile(lambda sample: sample.time_s <= self._until_s, self._whole.samples(after_s))
        finally:  # a log file's notes are known only once reading it has stopped
            self.notes = self._whole.notes

    def end_s(self) -> float:
        """Return the time of the period's last sample."""
        end_s = self._whole.end_s()
        return end_s if end_s <= self._until_s else last_time_s(self, self._until_s, max(self._since_s, 0))

    def read_share(self) -> float | None:
        return self._whole.read_share()


def last_time_s(recording: Recording, until_s: float, start_s: float) -> float:
    """Return the time of the last sample of a recording that lies between `start_s` and `until_s`, or 0 if it is empty.

    It searches ever further back from `until_s`, which saves reading a long recording from its start.
    """
    span_s = FIRST_SEARCH_S
    while True:
        last_s = max((sample.time_s for sample in recording.samples(until_s - span_s)), default=0)
        if last_s or until_s - span_s < start_s:
            return last_s
        span_s *= SEARCH_GROWTH
