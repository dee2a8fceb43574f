"""Play a recording: pause, seek, speed, and jump between its marks.

A far seek folds only the last few minutes, so that it is quick. In the background a longer fold then catches up and
takes its place, and a survey of the whole recording finds the marks and keeps copies to start from.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic

from gputop.advisor.advice import SEVERITIES
from gputop.advisor.session.marks import Mark, joined, marks
from gputop.advisor.session.skim import GAPS, Skim
from gputop.errors import GputopError, write_error
from gputop.recording.playback.cursor import Cursor, F, Kept
from gputop.recording.recording import Recording
from gputop.recording.snapshot.export import Export
from gputop.recording.spool import Saved
from gputop.scope import Scope

SPEEDS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 1000)
COPIES_KEPT = 16
FRAME_S = 0.1
WORK_SLICE_S = 0.04  # folding pauses this often, so that keys are answered
SURVEY_SHOWN_EVERY_S = 0.5
MARKED_EVERY_S = 5  # without a survey, marks are those that have been played
LONGEST_WAIT_S = 2  # a hole in the recording is not sat through
QUICK_READINGS, CONTEXT_READINGS = 300, 3600  # what a far seek folds at once, and what catches up with it
UNSKIMMED_READINGS = 15  # the last before the position
QUICK_SAMPLES, LEAST_QUICK_READINGS = 1200, 20  # a fleet's far seek folds fewer of each host
SURVEYED_HOSTS = 16  # of more, copies would take too long and too much memory: there is no work in the background
SLACK_S = 0.002  # of the times' rounding


class Player(Generic[F]):
    def __init__(
        self,
        recording: Recording,
        scope: Scope,
        session: F,
        end_s: float | None = None,
        known_marks: Sequence[Mark] | None = None,
        marks_of: Callable[[Any], Sequence[Mark]] = marks,
        hosts: int = 1,
    ) -> None:
        """`session` is empty, and may be a fleet of that many `hosts`. With `known_marks` there is no survey."""
        self.recording, self._empty, self._marks_of = recording, Kept(session, scope), marks_of
        self._is_large = hosts > SURVEYED_HOSTS
        self._quick_readings = max(min(QUICK_READINGS, QUICK_SAMPLES // hosts), LEAST_QUICK_READINGS)
        self.speed: float = 1
        self.paused = self.seeking = False
        self._shown = Cursor(recording, self._empty)
        if self._shown.next is None:
            raise GputopError("bad-file", " ".join(["The file holds no samples.", *recording.notes]))
        self.began_s = self._shown.next.time_s
        self._shown.advance(self.began_s, math.inf)
        self.session = self._shown.session
        self.length_s = (end_s or recording.end_s()) - self.began_s
        self._end_may_move = not end_s and bool(recording.origin.log_format)  # its tail does not show a clock set back
        self.position_s = 0.0
        self.marks = self._within(known_marks or ())
        self._mark: Mark | None = None
        self._copies = [self._shown.kept()]
        self._survey = Cursor(recording, self._copies[0]) if known_marks is None and not self._is_large else None
        self._chaser: Cursor[F] | None = None
        self._aimed_at_s = self._goal_s
        self._has_context = False
        self._marked_s = self.began_s
        self._interval_s = max(min(self._shown.next.time_s - self.began_s, 60), 1) if self._shown.next else 1
        self._wake = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self._shown.next is None or self.session.time_s >= self.began_s + self.length_s - SLACK_S

    @property
    def is_partial(self) -> bool:
        """Whether the session lacks the start of the recording."""
        return self.session.began_s > self.began_s

    @property
    def surveyed_share(self) -> float:
        return min((self._survey.session.time_s - self.began_s) / (self.length_s or 1), 0.99) if self._survey else 1

    @property
    def notes(self) -> list[str]:
        return self.recording.notes

    def seek(self, position_s: float) -> None:
        self.position_s = min(max(position_s, 0), self.length_s)
        self._wake.set()

    def mark_after(self, step: int) -> Mark | None:
        """The next one, or with a step of -1 the one before."""
        now_s, ordered = self.began_s + self.position_s, self.marks[::step]
        if self._mark in ordered and abs(self._mark.time_s - now_s) <= SLACK_S:  # others may share its time
            return next(iter(ordered[ordered.index(self._mark) + 1 :]), None)
        return next((mark for mark in ordered if (mark.time_s - now_s) * step >= -SLACK_S), None)

    def mark_at(self, share: float, tolerance: float) -> Mark | None:
        """The most severe of those near that share of the way."""
        near = (
            mark for mark in self.marks if abs((mark.time_s - self.began_s) / (self.length_s or 1) - share) <= tolerance
        )
        return min(near, key=lambda mark: SEVERITIES.index(mark.severity), default=None)

    def go_to(self, mark: Mark) -> None:
        self.paused, self._mark = True, mark
        self.seek(mark.time_s - self.began_s)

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
            following = self._shown.next
            gap_s = math.inf if following is None else following.time_s - self.began_s - self.position_s
            wait_s = math.inf if self.paused or self.ended else min(max(gap_s / self.speed, FRAME_S), LONGEST_WAIT_S)
            if not await self._is_woken_within(wait_s, changed):
                self.position_s = min(self.position_s + max(gap_s, FRAME_S * self.speed), self.length_s)

    @property
    def _last_mark_s(self) -> float:
        return self.marks[-1].time_s if self.marks else -math.inf

    @property
    def _goal_s(self) -> float:
        return self.began_s + self.position_s + SLACK_S

    async def _catch_up(self, changed: Callable[[], None]) -> None:
        while True:
            self._jump()
            self.seeking = not self._bring_up(self._shown)
            if self._shown.session.samples:
                self.session = self._shown.session
            if not self.seeking:
                if self._is_large and self.session.time_s >= self._marked_s + MARKED_EVERY_S:
                    found, self._marked_s = self._marks_of(self.session), self.session.time_s
                    self.marks = [*self.marks, *(m for m in self._within(found) if m.time_s > self._last_mark_s)]
                return
            changed()
            await asyncio.sleep(0.001)

    def _jump(self) -> None:
        """Unless the session that is shown has only a little way to go."""
        goal_s, reach_s, following = self._goal_s, self._quick_readings * self._interval_s, self._shown.next
        is_near = self._shown.session.time_s <= goal_s <= (following.time_s if following else math.inf) + reach_s
        if goal_s != self._aimed_at_s and not (is_near and self._shown.session.samples):
            self._shown, self._chaser, self._has_context = self._start_within(reach_s), None, False
        self._aimed_at_s = goal_s

    def _start_within(self, reach_s: float) -> Cursor[F]:
        kept = self._copy_within(reach_s)
        cursor = Cursor(self.recording, kept or self._empty, self._goal_s - reach_s)
        if kept is None:
            cursor.session.skim = Skim(GAPS[1])
        return cursor

    def _copy_within(self, reach_s: float) -> Kept[F] | None:
        near = [kept for kept in self._copies if 0 <= self._goal_s - kept.session.time_s <= reach_s]
        return near[-1] if near else None

    def _bring_up(self, cursor: Cursor[F]) -> bool:
        """One slice of work towards the position. Whether it is there."""
        deadline, goal_s = time.monotonic() + WORK_SLICE_S, self._goal_s
        if cursor.session.skim:
            cursor.advance(skimmed_s := goal_s - UNSKIMMED_READINGS * self._interval_s, deadline)
            if cursor.has_reached(skimmed_s):
                cursor.session.stop_skimming()
        cursor.advance(goal_s, deadline)
        return cursor.has_reached(goal_s) and not cursor.session.skim

    async def _is_woken_within(self, wait_s: float, changed: Callable[[], None]) -> bool:
        """The wait is spent on the work in the background, while there is any."""
        now = time.monotonic()
        until, show_at = now + wait_s, now + SURVEY_SHOWN_EVERY_S
        while not self._wake.is_set() and (now := time.monotonic()) < until:
            if not (self._chase() or self._go_on_surveying()):
                changed()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), None if until == math.inf else until - now)
                break
            if now >= show_at:
                show_at = now + SURVEY_SHOWN_EVERY_S
                changed()
            await asyncio.sleep(0.001)
        return self._wake.is_set()

    def _chase(self) -> bool:
        """Whether there was a better session to work on than the one that is shown."""
        if self._chaser is None and self.is_partial and not self._is_large:
            context_s = CONTEXT_READINGS * self._interval_s
            if self._copy_within(reach_s := max(context_s, 1.1 * self._copy_spacing_s)):
                self._chaser = self._start_within(reach_s)
            elif not self._has_context:
                self._chaser = self._start_within(context_s)
        if self._chaser is None:
            return False
        if self._bring_up(self._chaser):
            self._shown, self._chaser, self._has_context = self._chaser, None, True
            self.session = self._shown.session
        return True

    @property
    def _copy_spacing_s(self) -> float:
        return max(self.length_s / COPIES_KEPT, 60)

    def _go_on_surveying(self) -> bool:
        """Whether there was any left to do."""
        if self._survey is None:
            return False
        session, end_s = (
            self._survey.session,
            math.inf if self._end_may_move else self.began_s + self.length_s + SLACK_S,
        )
        copy_s = self.began_s + len(self._copies) * self._copy_spacing_s
        self._survey.advance(min(copy_s, end_s), time.monotonic() + WORK_SLICE_S)
        self.length_s = max(self.length_s, session.time_s - self.began_s)
        session.skim_if_long(self.surveyed_share)
        if self._survey.has_reached(end_s):
            session.stop_skimming()
            self._survey = None
        elif self._survey.has_reached(copy_s):
            self._copies.append(self._survey.kept())
        self.marks = self._within(self._marks_of(session))
        return True

    def _within(self, found: Sequence[Mark]) -> list[Mark]:
        return [mark for mark in joined(found) if -SLACK_S <= mark.time_s - self.began_s <= self.length_s + SLACK_S]

    def saver(self) -> Callable[[Path], Saved]:
        """A function that saves the recording up to the present position. It may run in another thread."""
        origin, until_s, scope = self.session.origin, self.session.time_s, self._empty.copy().scope

        def save(path: Path) -> Saved:
            try:
                export = Export(path, origin)
                for sample in takewhile(lambda sample: sample.time_s <= until_s, self.recording.samples()):
                    export.add(scope.narrow(sample))
                export.close()
            except OSError as error:
                raise write_error(path, error) from None
            return Saved(until_s - self.began_s, 0)

        return save
