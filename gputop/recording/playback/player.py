"""Play a recording: pause, seek, change speed, and jump between its marks.

A far seek reads only the last few minutes before the position, so that it is quick. Two things run in the background.
A backfill builds a session with more history, which then replaces the one on screen. A scan reads the whole
recording once, to find the marks and to save checkpoints to seek from.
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
from gputop.advisor.session.marks import Mark, marks, merge_marks
from gputop.advisor.session.skim import Skim
from gputop.errors import GputopError, write_error
from gputop.recording.playback.cursor import Checkpoint, Cursor, SessionT
from gputop.recording.recording import Recording
from gputop.recording.snapshot.export import Export
from gputop.recording.spool import Saved
from gputop.scope import Scope

SPEEDS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 1000)
CHECKPOINTS_KEPT, MIN_CHECKPOINT_SPACING_S = 16, 60
CHECKPOINT_REACH = 1.1  # times their spacing: with this margin, every scanned position has a checkpoint within reach
FRAME_S = 0.1
WORK_SLICE_S, YIELD_S = 0.04, 0.001  # work pauses this often, for this long, so that keys are answered
SCAN_SHOWN_EVERY_S = 0.5
COLLECT_MARKS_EVERY_S = 5  # without a scan, the marks are collected as the recording plays
LONGEST_WAIT_S = 2  # a longer hole in the recording is skipped
MAX_INTERVAL_S = 60  # a longer time between the first two samples is a hole, and not the interval
QUICK_READINGS, BACKFILL_READINGS = 300, 3600  # the history that a far seek reads at once, and in the background
QUICK_SAMPLES, MIN_QUICK_READINGS = 1200, 20  # a fleet's far seek reads fewer of each host
# After a far seek, the advice rules run only every SEEK_SKIM_GAP samples, except for the last few readings.
SEEK_SKIM_GAP, FULLY_ADVISED_READINGS = 60, 15
MAX_SCANNED_HOSTS = 16  # with more, checkpoints would cost too much time and memory, so nothing runs in the background
SLACK_S = 0.002  # allows for the rounding of times


class Player(Generic[SessionT]):
    """Keeps `session`, the state that the monitor shows, at the playing position of a recording.

    `play` does the work, and the other methods steer it. Marks are the events on the timeline, such as a job's start.
    """

    def __init__(
        self,
        recording: Recording,
        scope: Scope,
        session: SessionT,
        end_s: float | None = None,
        known_marks: Sequence[Mark] | None = None,
        marks_of: Callable[[Any], Sequence[Mark]] = marks,
        hosts: int = 1,
    ) -> None:
        """Open the recording at its first sample. `session` is the empty state to fill, for that many `hosts`.

        Marks are the events on the timeline, which `marks_of` lists for a session. Unless `known_marks` gives them, the
        whole recording is scanned for them in the background.
        """
        self.recording, self._empty_checkpoint, self._marks_of = recording, Checkpoint(session, scope), marks_of
        self._has_too_many_hosts_to_scan = hosts > MAX_SCANNED_HOSTS
        self._readings_before_seek = max(min(QUICK_READINGS, QUICK_SAMPLES // hosts), MIN_QUICK_READINGS)
        self._shown = Cursor(recording, self._empty_checkpoint)
        if self._shown.next is None:
            raise GputopError("bad-file", " ".join(["The file holds no samples.", *recording.notes]))
        self.began_s = self._shown.next.time_s
        self._shown.advance(self.began_s, math.inf)
        self.session = self._shown.session
        second_sample = self._shown.next
        self._interval_s = max(min(second_sample.time_s - self.began_s, MAX_INTERVAL_S), 1) if second_sample else 1
        self.length_s = (end_s or recording.end_s()) - self.began_s
        # A log's end is read from its tail, which does not show whether its clock was set back on the way.
        self._end_may_move = not end_s and bool(recording.origin.log_format)

        self.speed: float = 1
        self.paused = self.seeking = False
        self.position_s = 0.0  # since `began_s`
        self._last_goal_s = self._goal_s
        self._wake = asyncio.Event()

        self.marks = self._marks_in_range(known_marks or ())
        self._chosen_mark: Mark | None = None
        self._marks_collected_s = self.began_s

        self._checkpoints = [self._shown.checkpoint()]
        self._mark_scan = (
            Cursor(recording, self._checkpoints[0])
            if known_marks is None and not self._has_too_many_hosts_to_scan
            else None
        )
        self._backfill: Cursor[SessionT] | None = None
        self._is_backfilled = False

    @property
    def ended(self) -> bool:
        """Whether the session on screen has reached the end of the recording."""
        return self._shown.next is None or self.session.time_s >= self.began_s + self.length_s - SLACK_S

    @property
    def is_partial(self) -> bool:
        """Whether the state on screen lacks the start of the recording, as it does after a far seek."""
        return self.session.began_s > self.began_s

    @property
    def surveyed_share(self) -> float:
        """The share of the recording that has been scanned for timeline events. It is 1 only once the scan is over."""
        if self._mark_scan is None:
            return 1
        return min((self._mark_scan.session.time_s - self.began_s) / (self.length_s or 1), 0.99)

    @property
    def notes(self) -> list[str]:
        return self.recording.notes

    def seek(self, position_s: float) -> None:
        """Move to that many seconds after the start, within the recording."""
        self.position_s = min(max(position_s, 0), self.length_s)
        self._wake.set()

    def mark_after(self, step: int) -> Mark | None:
        """Return the next event on the timeline from the position if `step` is 1, or the previous one if it is -1."""
        now_s, ordered = self.began_s + self.position_s, self.marks[::step]
        if self._chosen_mark in ordered and abs(self._chosen_mark.time_s - now_s) <= SLACK_S:
            following = ordered[ordered.index(self._chosen_mark) + 1 :]  # by index, as others may have the same time
        else:
            following = [mark for mark in ordered if (mark.time_s - now_s) * step >= -SLACK_S]
        return following[0] if following else None

    def mark_at(self, share: float, tolerance: float) -> Mark | None:
        """Return the most severe event near a point of the timeline. Both arguments are fractions of its length."""
        length_s = self.length_s or 1
        near = [mark for mark in self.marks if abs((mark.time_s - self.began_s) / length_s - share) <= tolerance]
        return min(near, key=lambda mark: SEVERITIES.index(mark.severity), default=None)

    def go_to(self, mark: Mark) -> None:
        """Seek to that event on the timeline, and pause there."""
        self.paused, self._chosen_mark = True, mark
        self.seek(mark.time_s - self.began_s)

    def toggle_pause(self) -> None:
        self.paused = not self.paused
        self._wake.set()

    def change_speed(self, steps: int) -> None:
        """Move that many places up `SPEEDS`, or down if `steps` is negative."""
        nearest = min(range(len(SPEEDS)), key=lambda index: abs(SPEEDS[index] - self.speed))
        self.speed = SPEEDS[min(max(nearest + steps, 0), len(SPEEDS) - 1)]
        self._wake.set()

    async def play(self, redraw: Callable[[], None]) -> None:
        """Play until cancelled, and call `redraw` whenever there is something new to show."""
        while True:
            self._wake.clear()
            await self._catch_up(redraw)
            redraw()
            until_next_sample_s = self._next_sample_s - self.began_s - self.position_s
            if self.paused or self.ended:
                wait_s = math.inf
            else:
                wait_s = min(max(until_next_sample_s / self.speed, FRAME_S), LONGEST_WAIT_S)
            await self._wait(wait_s, redraw)
            if not self._wake.is_set():  # the wait ran out without a seek, pause or change of speed, so move on
                self.position_s = min(self.position_s + max(until_next_sample_s, FRAME_S * self.speed), self.length_s)

    @property
    def _next_sample_s(self) -> float:
        """The time of the first sample that is not on screen yet, or infinity at the end of the recording."""
        return self._shown.next.time_s if self._shown.next else math.inf

    @property
    def _goal_s(self) -> float:
        """The playing position as a Unix time, just late enough to include a sample at the position itself."""
        return self.began_s + self.position_s + SLACK_S

    async def _catch_up(self, redraw: Callable[[], None]) -> None:
        """Read samples until the state on screen is at the playing position, pausing often to answer keys."""
        while True:
            self._restart_if_far()
            self.seeking = not self._advance_briefly(self._shown)
            if self._shown.session.samples:
                self.session = self._shown.session
            if not self.seeking:
                break
            redraw()
            await asyncio.sleep(YIELD_S)
        if self._has_too_many_hosts_to_scan and self.session.time_s >= self._marks_collected_s + COLLECT_MARKS_EVERY_S:
            self._collect_played_marks()

    def _collect_played_marks(self) -> None:
        """Add to the timeline the new events among the samples played so far.

        This is for a recording with too many hosts to scan for events in the background.
        """
        self._marks_collected_s = self.session.time_s
        last_known_s = self.marks[-1].time_s if self.marks else -math.inf
        played = self._marks_in_range(self._marks_of(self.session))
        self.marks = [*self.marks, *(mark for mark in played if mark.time_s > last_known_s)]

    def _restart_if_far(self) -> None:
        """If the position has moved back or far ahead, drop the state on screen and read again from just before it."""
        goal_s, reach_s = self._goal_s, self._readings_before_seek * self._interval_s
        session = self._shown.session
        is_just_ahead = session.samples > 0 and session.time_s <= goal_s <= self._next_sample_s + reach_s
        if goal_s != self._last_goal_s and not is_just_ahead:
            self._shown = self._cursor_within(reach_s)
            self._backfill, self._is_backfilled = None, False
        self._last_goal_s = goal_s

    def _cursor_within(self, reach_s: float) -> Cursor[SessionT]:
        """Return a reader that starts at most `reach_s` before the playing position.

        It continues from a saved checkpoint if there is one. Otherwise it starts empty, and for speed it skims: it runs
        the advice rules only every `SEEK_SKIM_GAP` samples.
        """
        if checkpoint := self._checkpoint_within(reach_s):
            return Cursor(self.recording, checkpoint)
        cursor = Cursor(self.recording, self._empty_checkpoint, self._goal_s - reach_s)
        cursor.session.skim = Skim(SEEK_SKIM_GAP)
        return cursor

    def _checkpoint_within(self, reach_s: float) -> Checkpoint[SessionT] | None:
        """Return the latest checkpoint that is at most `reach_s` before the position, if there is one."""
        near = [saved for saved in self._checkpoints if 0 <= self._goal_s - saved.session.time_s <= reach_s]
        return near[-1] if near else None

    def _advance_briefly(self, cursor: Cursor[SessionT]) -> bool:
        """Move the cursor towards the playing position for at most `WORK_SLICE_S`. Return whether it has arrived.

        A cursor that skims, running the advice rules only now and then, stops doing so for the last few readings.
        """
        deadline, goal_s = time.monotonic() + WORK_SLICE_S, self._goal_s
        if cursor.session.skim:
            skim_until_s = goal_s - FULLY_ADVISED_READINGS * self._interval_s
            cursor.advance(skim_until_s, deadline)
            if cursor.has_reached(skim_until_s):
                cursor.session.stop_skimming()
        cursor.advance(goal_s, deadline)
        return cursor.has_reached(goal_s) and not cursor.session.skim

    async def _wait(self, wait_s: float, redraw: Callable[[], None]) -> None:
        """Wait that long, or until the user seeks, pauses or changes speed, and do background work meanwhile.

        That work is first to load the history that a far seek skipped, and then to scan the recording for timeline
        events.
        """
        now = time.monotonic()
        deadline, redraw_at = now + wait_s, now + SCAN_SHOWN_EVERY_S
        while not self._wake.is_set() and (now := time.monotonic()) < deadline:
            if not (self._backfill_briefly() or self._scan_for_marks_briefly()):
                redraw()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), None if deadline == math.inf else deadline - now)
                return
            if now >= redraw_at:
                redraw_at = now + SCAN_SHOWN_EVERY_S
                redraw()
            await asyncio.sleep(YIELD_S)

    def _backfill_briefly(self) -> bool:
        """Load a little more of the history that a far seek skipped, and put the result on screen when it is complete.

        Return False if there is no such work to do.
        """
        if self._backfill is None and self.is_partial and not self._has_too_many_hosts_to_scan:
            self._backfill = self._start_backfill()
        if self._backfill is None:
            return False
        if self._advance_briefly(self._backfill):
            self._shown, self._backfill, self._is_backfilled = self._backfill, None, True
            self.session = self._shown.session
        return True

    def _start_backfill(self) -> Cursor[SessionT] | None:
        """Return a cursor with which to load the history that a far seek skipped, or None if there is no more to gain.

        One from a nearby checkpoint has all the history. Without a checkpoint, it starts `BACKFILL_READINGS` back,
        which is done only once for each seek.
        """
        history_s = BACKFILL_READINGS * self._interval_s
        reach_s = max(history_s, CHECKPOINT_REACH * self._checkpoint_spacing_s)
        if self._checkpoint_within(reach_s):
            return self._cursor_within(reach_s)
        return None if self._is_backfilled else self._cursor_within(history_s)

    @property
    def _checkpoint_spacing_s(self) -> float:
        return max(self.length_s / CHECKPOINTS_KEPT, MIN_CHECKPOINT_SPACING_S)

    def _scan_for_marks_briefly(self) -> bool:
        """Scan a little more of the recording in the background, for timeline events and checkpoints to seek from.

        Return False if there is no scan left to do.
        """
        scan = self._mark_scan
        if scan is None:
            return False
        end_s = math.inf if self._end_may_move else self.began_s + self.length_s + SLACK_S
        next_checkpoint_s = self.began_s + len(self._checkpoints) * self._checkpoint_spacing_s
        scan.advance(min(next_checkpoint_s, end_s), time.monotonic() + WORK_SLICE_S)
        self.length_s = max(self.length_s, scan.session.time_s - self.began_s)
        scan.session.skim_if_long(self.surveyed_share)  # in a long recording, run the advice rules less often
        if scan.has_reached(end_s):
            scan.session.stop_skimming()
            self._mark_scan = None
        elif scan.has_reached(next_checkpoint_s):
            self._checkpoints.append(scan.checkpoint())
        self.marks = self._marks_in_range(self._marks_of(scan.session))
        return True

    def _marks_in_range(self, timeline: Sequence[Mark]) -> list[Mark]:
        """Return the timeline events that lie within the recording, merging those of one advice rule at one time."""
        return [
            mark for mark in merge_marks(timeline) if -SLACK_S <= mark.time_s - self.began_s <= self.length_s + SLACK_S
        ]

    def saver(self) -> Callable[[Path], Saved]:
        """Return a function that saves the recording up to the present position. It may run in another thread."""
        origin, until_s, scope = self.session.origin, self.session.time_s, self._empty_checkpoint.copy().scope

        def save(path: Path) -> Saved:
            try:
                export = Export(path, origin)
                for sample in takewhile(lambda sample: sample.time_s <= until_s, self.recording.samples()):
                    export.add(scope.narrow(sample))
                export.close()
            except OSError as error:
                raise write_error(path, error) from None
            return Saved(span_s=until_s - self.began_s, dropped_s=0)

        return save
