"""A position in a recording, with the session or fleet built from the samples up to it."""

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

MAX_DISORDER_S = 30  # in a fleet, one host's sample may follow another's that is this much later


class SessionOrFleet(Protocol):
    """What playback needs of a `Session` or a `Fleet`, which gather the samples of one host or of several."""

    origin: Origin
    catalog: Catalog
    samples: int
    began_s: float
    time_s: float
    skim: Skim | None

    def add(self, sample: Sample) -> None: ...

    def skim_if_long(self, done_share: float) -> None: ...

    def stop_skimming(self) -> None: ...


SessionT = TypeVar("SessionT", bound=SessionOrFleet)


@dataclass
class Checkpoint(Generic[SessionT]):
    """The monitor's state at one time of a recording. State only moves forwards, so a seek back starts from a copy."""

    session: SessionT
    scope: Scope
    reached_s: dict[str | None, float] = field(default_factory=dict)  # in a fleet: each host's last sample

    def copy(self) -> "Checkpoint[SessionT]":
        """Return a deep copy, which shares only the catalog of GPU specifications with the original."""
        return copy.deepcopy(self, {id(self.session.catalog): self.session.catalog})


class Cursor(Generic[SessionT]):
    """Reads a recording forwards, and adds its samples to a session (the monitor's state) of its own."""

    def __init__(self, recording: Recording, checkpoint: Checkpoint[SessionT], after_s: float = -1) -> None:
        """Continue from a copy of `checkpoint` or, if that is empty, begin after `after_s`."""
        self._state = checkpoint.copy()
        self.session = self._state.session
        self._after_s_by_host = checkpoint.reached_s
        if self.session.samples:
            # Several hosts' samples may be out of order, so then start earlier, and skip what each host already has.
            after_s = self.session.time_s - MAX_DISORDER_S if checkpoint.reached_s else self.session.time_s
        self._after_s = after_s
        # A text log cannot seek. Its early samples are skipped in `advance`, which can stop at a deadline, not here.
        self._samples: Iterator[Sample] = recording.samples(-1 if recording.origin.log_format else after_s)
        self.next = next(self._samples, None)

    def has_reached(self, time_s: float) -> bool:
        """Return whether every sample up to `time_s` has been added. At least one must be, even if it is later."""
        return self.next is None or (self.next.time_s > time_s and self.session.samples > 0)

    def advance(self, time_s: float, deadline: float) -> None:
        """Add the samples up to `time_s`, but stop when `time.monotonic()` reaches `deadline`."""
        while (sample := self.next) and not self.has_reached(time_s) and time.monotonic() < deadline:
            if sample.time_s > self._after_s_by_host.get(sample.host.name, self._after_s):
                self.session.add(self._state.scope.narrow(sample))
                if self.session.origin.fleet:
                    self._state.reached_s[sample.host.name] = sample.time_s
            self.next = next(self._samples, None)

    def checkpoint(self) -> Checkpoint[SessionT]:
        """Return a checkpoint from which another cursor can continue."""
        return self._state.copy()
