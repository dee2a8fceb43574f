"""A session, or a fleet, on its way through a recording."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from gputop.advisor.session.skim import Skim
from gputop.catalog import Catalog
from gputop.recording.recording import Recording
from gputop.samples import Origin, Sample
from gputop.scope import Scope

DISORDER_S = 30  # by which one host's sample may follow a later one of another's


class Fold(Protocol):
    origin: Origin
    catalog: Catalog
    samples: int
    began_s: float
    time_s: float
    skim: Skim | None

    def add(self, sample: Sample) -> None: ...

    def skim_if_long(self, done_share: float) -> None: ...

    def stop_skimming(self) -> None: ...


F = TypeVar("F", bound=Fold)


@dataclass
class Kept(Generic[F]):
    """A session only folds forwards, so going back starts from a copy."""

    session: F
    scope: Scope
    reached_s: dict[str | None, float] = field(default_factory=dict)  # by each host of a fleet

    def copy(self) -> "Kept[F]":
        return copy.deepcopy(self, {id(self.session.catalog): self.session.catalog})


class Cursor(Generic[F]):
    def __init__(self, recording: Recording, kept: Kept[F], after_s: float = -1) -> None:
        """Goes on from where `kept` is; an empty one begins after `after_s`."""
        self._kept = kept.copy()
        self.session, self._resumed_s = self._kept.session, kept.reached_s
        self._after_s = self.session.time_s - DISORDER_S * bool(kept.reached_s) if self.session.samples else after_s
        # A log is read from its start either way, and doing that here keeps to the deadlines.
        self._samples: Iterator[Sample] = recording.samples(-1 if recording.origin.log_format else self._after_s)
        self.next = next(self._samples, None)

    def has_reached(self, time_s: float) -> bool:
        """In a hole, one that has folded nothing goes on to the sample after it."""
        return self.next is None or (self.next.time_s > time_s and self.session.samples > 0)

    def advance(self, time_s: float, deadline: float) -> None:
        """`deadline` is by the monotonic clock."""
        while (sample := self.next) and not self.has_reached(time_s) and time.monotonic() < deadline:
            if sample.time_s > self._resumed_s.get(sample.host.name, self._after_s):
                self.session.add(self._kept.scope.narrow(sample))
                if self.session.origin.fleet:
                    self._kept.reached_s[sample.host.name] = sample.time_s
            self.next = next(self._samples, None)

    def kept(self) -> Kept[F]:
        return self._kept.copy()
