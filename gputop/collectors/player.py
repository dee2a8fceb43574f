"""Play a recording: pause, seek and speed. A session only folds forwards, so going back starts from a kept copy."""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from gputop.advisor.session import Session
from gputop.collectors.scope import Scope
from gputop.errors import GputopError
from gputop.samples import Sample
from gputop.snapshot.export import Export, write_error
from gputop.snapshot.recording import Recording
from gputop.snapshot.spool import Saved

SPEEDS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 1000)
COPIES_KEPT = 16
FRAME_S = 0.1
WORK_SLICE_S = 0.05  # folding pauses this often, so that keys are answered
LONGEST_WAIT_S = 2  # a hole in the recording is not sat through


class Player:
    def __init__(self, recording: Recording, scope: Scope, session: Session, end_s: float | None = None) -> None:
        self.recording, self._scope, self.session = recording, scope, session
        self.speed: float = 1
        self.paused = self.seeking = False
        self._samples: Iterator[Sample] = recording.samples()
        self._next = next(self._samples, None)
        if self._next is None:
            raise GputopError("bad-file", " ".join(["The file holds no samples.", *recording.notes]))
        self._fold_next()
        self.length_s = (end_s or recording.end_s()) - session.began_s
        self.position_s = 0.0
        self._copies = [self._copy(session)]
        self._wake = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self._next is None or self.session.duration_s >= self.length_s - 0.002

    @property
    def notes(self) -> list[str]:
        return self.recording.notes

    def seek(self, position_s: float) -> None:
        self.position_s = min(max(position_s, 0), self.length_s)
        self._wake.set()

    def toggle_pause(self) -> None:
        self.paused = not self.paused
        self._wake.set()

    def change_speed(self, steps: int) -> None:
        nearest = min(range(len(SPEEDS)), key=lambda i: abs(SPEEDS[i] - self.speed))
        self.speed = SPEEDS[min(max(nearest + steps, 0), len(SPEEDS) - 1)]
        self._wake.set()

    async def play(self, changed: Callable[[], None]) -> None:
        while True:
            self._wake.clear()
            await self._catch_up(changed)
            changed()
            gap_s = math.inf if self._next is None else self._next.time_s - self.session.began_s - self.position_s
            wait_s = None if self.paused or self.ended else min(max(gap_s / self.speed, FRAME_S), LONGEST_WAIT_S)
            try:
                await asyncio.wait_for(self._wake.wait(), wait_s)
            except asyncio.TimeoutError:
                self.position_s = min(self.position_s + max(gap_s, FRAME_S * self.speed), self.length_s)

    async def _catch_up(self, changed: Callable[[], None]) -> None:
        while True:
            self._jump()
            deadline, goal_s = time.monotonic() + WORK_SLICE_S, self.session.began_s + self.position_s + 0.002
            while self._next and self._next.time_s <= goal_s and time.monotonic() < deadline:
                self._fold_next()
                if self.session.time_s - self._copies[-1].time_s >= max(self.length_s / COPIES_KEPT, 60):
                    self._copies.append(self._copy(self.session))
            self.seeking = self._next is not None and self._next.time_s <= goal_s
            if not self.seeking:
                return
            changed()
            await asyncio.sleep(0.005)

    def _jump(self) -> None:
        """To the kept copy that is nearest before the position, if that is better than where the session is."""
        goal_s = self.position_s + 0.002
        kept = [each for each in self._copies if each.duration_s <= goal_s][-1]
        if self.session.duration_s > goal_s or kept.time_s > self.session.time_s:
            self.session = self._copy(kept)
            self._samples = self.recording.samples(after_s=kept.time_s)
            self._next = next(self._samples, None)

    def _fold_next(self) -> None:
        if self._next:
            self.session.add(self._scope.narrow(self._next))
            self._next = next(self._samples, None)

    @staticmethod
    def _copy(session: Session) -> Session:
        return copy.deepcopy(session, {id(session.catalog): session.catalog})

    def saver(self) -> Callable[[Path], Saved]:
        """A function that saves the recording up to the present position. It may run in another thread."""
        origin, until_s, span_s = self.session.origin, self.session.time_s, self.session.duration_s

        def save(path: Path) -> Saved:
            try:
                export = Export(path, origin)
                for sample in takewhile(lambda sample: sample.time_s <= until_s, self.recording.samples()):
                    export.add(self._scope.narrow(sample))
                export.close()
            except OSError as error:
                raise write_error(path, error) from None
            return Saved(span_s, 0)

        return save
