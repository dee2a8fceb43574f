"""A session on its way through a recording."""

import copy
import time
from collections.abc import Iterator
from typing import NamedTuple

from gputop.advisor.session import Session
from gputop.collectors.scope import Scope
from gputop.samples import Sample
from gputop.snapshot.recording import Recording


class Kept(NamedTuple):
    """A session only folds forwards, so going back starts from a copy."""

    session: Session
    scope: Scope

    def copy(self) -> "Kept":
        return copy.deepcopy(self, {id(self.session.catalog): self.session.catalog})


class Cursor:
    def __init__(self, recording: Recording, kept: Kept, after_s: float = -1) -> None:
        """Goes on from where `kept` is; an empty one begins after `after_s`."""
        self.session, self._scope = kept.copy()
        self._after_s = self.session.time_s if self.session.samples else after_s
        # A log is read from its start either way, and doing that here keeps to the deadlines.
        self._samples: Iterator[Sample] = recording.samples(-1 if recording.origin.log_format else self._after_s)
        self.next = next(self._samples, None)

    def has_reached(self, time_s: float) -> bool:
        """In a hole, one that has folded nothing goes on to the sample after it."""
        return self.next is None or (self.next.time_s > time_s and self.session.samples > 0)

    def advance(self, time_s: float, deadline: float) -> None:
        """`deadline` is by the monotonic clock."""
        while self.next and not self.has_reached(time_s) and time.monotonic() < deadline:
            if self.next.time_s > self._after_s:
                self.session.add(self._scope.narrow(self.next))
            self.next = next(self._samples, None)

    def kept(self) -> Kept:
        return Kept(self.session, self._scope).copy()
