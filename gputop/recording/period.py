"""Part of a recording."""

from collections.abc import Iterator
from itertools import takewhile

from gputop.recording.recorder.history import TICK_S, last_time_s
from gputop.recording.recording import Recording
from gputop.samples import Sample


class Period:
    def __init__(self, whole: Recording, since_s: float, until_s: float) -> None:
        self._whole, self._since_s, self._until_s = whole, since_s, until_s
        self.origin = whole.origin
        self.notes = whole.notes

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        after_s = max(after_s, self._since_s - TICK_S / 2)
        try:
            yield from takewhile(lambda sample: sample.time_s <= self._until_s, self._whole.samples(after_s))
        finally:  # a log gives its notes as the pass over it is let go
            self.notes = self._whole.notes

    def end_s(self) -> float:
        end_s = self._whole.end_s()
        return end_s if end_s <= self._until_s else last_time_s(self, self._until_s, max(self._since_s, 0))

    def read_share(self) -> float | None:
        return self._whole.read_share()
