"""Write segments and their journals within a disk budget, and outlast a full disk."""

import contextlib
import errno
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path

from gputop.errors import GputopError, write_error
from gputop.recording.recorder.folder import BLOCK_BYTES, LOCK_NAME, SEGMENT_S, Segment, lock, open_private, segments_in
from gputop.recording.recorder.journal import Entry
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin, Sample
from gputop.units import count, duration

SEGMENTS_AT_LEAST = 8  # in the budget, so that deleting one costs little of the history
HEADROOM_BYTES = 32 * 1024  # kept free for what is being compressed, or twice the largest write if that is more
RETRY_S = 2
JUMP_S, JUMP_STEPS = 10, 3  # a sample that is this much later than usual may be of a clock that was set forward
ROOM_BYTES = 64 * 1024  # with less, the disk would be full again within minutes, and warn again
ENTRIES_HELD = 200  # while there is nowhere to write them
_FULL = (errno.ENOSPC, errno.EDQUOT)


class Writer:
    def __init__(self, folder: Path, budget_bytes: float, origin: Origin, say: Callable[[str], None]) -> None:
        self._folder, self._origin, self._say = folder, origin, say
        self._budget_bytes = budget_bytes - 2 * BLOCK_BYTES  # the lock, and the folder itself
        self._lock: int | None = None
        self._open: tuple[Segment, Export] | None = None
        self._closed: deque[tuple[Segment, int]] = deque()
        self._closed_bytes = self._open_bytes = self._number = 0
        self._headroom_bytes, self._room_bytes = HEADROOM_BYTES, ROOM_BYTES
        self._entries: deque[Entry] = deque(maxlen=ENTRIES_HELD)
        self._time_s = self._tried_s = 0.0
        self._step_s = math.inf  # between the last two samples
        self._failed_s: float | None = None
        self._overflowed = False
        try:
            self._hold_folder()
        except OSError as error:
            if error.errno not in _FULL:  # which is reported with the first sample
                raise write_error(folder, error) from None

    def add(self, sample: Sample) -> None:
        step_s, self._time_s = sample.time_s - self._time_s, sample.time_s
        has_jumped = step_s < 0 or step_s > JUMP_S + JUMP_STEPS * self._step_s  # a segment has one clock throughout
        self._step_s = abs(step_s)
        if self._failed_s is not None and abs(sample.time_s - self._tried_s) < RETRY_S:
            return
        try:
            if self._open and (has_jumped or self._is_complete(self._open[0])):
                self._end_segment()
            segment, export = self._open or self._begin_segment()
            export.add(sample)
            self._write_entries(segment)
        except (OSError, GputopError) as error:
            self._fail(error)
            return
        if self._failed_s is not None:
            self._say(f"Recording again, after {duration(max(sample.time_s - self._failed_s, 0))}.")
            self._failed_s = None

    def note(self, entry: Entry) -> None:
        self._entries.append(entry)
        try:
            if self._open:
                self._write_entries(self._open[0])
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        try:
            self._end_segment()
        except OSError as error:
            self._fail(error)
        if self._lock is not None:
            os.close(self._lock)

    def _hold_folder(self) -> None:
        """Anew, if someone has deleted it to make room."""
        if self._lock is None or not (self._folder / LOCK_NAME).exists():
            held, self._lock = self._lock, lock(self._folder)
            if held is not None:
                os.close(held)

    def _is_complete(self, segment: Segment) -> bool:
        """The first sample is on disk at once, so a segment with no bytes has been deleted."""
        large = self._open_bytes >= self._budget_bytes / SEGMENTS_AT_LEAST
        return large or self._time_s - segment.start_s >= SEGMENT_S or not self._open_bytes

    def _begin_segment(self) -> tuple[Segment, Export]:
        self._hold_folder()
        self._closed = deque((segment, segment.disk_bytes()) for segment in segments_in(self._folder))
        self._closed_bytes, self._open_bytes = sum(size for _, size in self._closed), 0
        self._number = max(self._number, self._closed[-1][0].number if self._closed else 0)
        over_bytes, had = self._closed_bytes - self._budget_bytes, len(self._closed)
        self._make_room()
        if over_bytes > 0:  # and not merely full, as it always is in the end
            deleted = f"the oldest {had - len(self._closed):,} of its {count(had, 'segment')}"
            self._say(f"Warning: the history was {over_bytes / 1e6:,.2f} MB over the disk budget. Deleted {deleted}.")
        if self._failed_s is not None:
            with tempfile.TemporaryFile(dir=self._folder) as trial:  # quotas show in no other way
                trial.write(os.urandom(self._room_bytes))
        segment = Segment.of(self._folder, self._number + 1, self._time_s)
        os.close(open_private(segment.path, os.O_WRONLY | os.O_EXCL))
        try:
            self._open = segment, Export(segment.path, self._origin)
        except GputopError:
            segment.path.unlink()
            raise
        self._number += 1
        return self._open

    def _end_segment(self) -> None:
        ending, self._open = self._open, None
        if ending:
            ending[1].close()

    def _write_entries(self, segment: Segment) -> None:
        """And count what the segment has come to."""
        self._account(segment)
        while self._entries:
            with os.fdopen(open_private(segment.journal, os.O_WRONLY | os.O_APPEND), "ab") as journal:
                journal.write(self._entries[0].as_line())
            self._entries.popleft()
            self._account(segment)

    def _account(self, segment: Segment) -> None:
        before, self._open_bytes = self._open_bytes, segment.disk_bytes()
        self._headroom_bytes = max(self._headroom_bytes, 2 * (self._open_bytes - before))
        self._make_room()
        if self._open_bytes > self._budget_bytes and not self._overflowed:
            self._overflowed = True
            self._say("Warning: the disk budget is too small for a few seconds of this machine. Raise --disk-mb.")

    def _make_room(self) -> None:
        while self._closed and self._closed_bytes + self._open_bytes + self._headroom_bytes > self._budget_bytes:
            oldest, size = self._closed[0]
            oldest.path.unlink(missing_ok=True)
            oldest.journal.unlink(missing_ok=True)
            self._closed.popleft()
            self._closed_bytes -= size

    def _fail(self, error: OSError | GputopError) -> None:
        if self._open and getattr(error, "errno", None) == errno.EFBIG:  # the next file would meet the limit too
            self._room_bytes = self._open[0].disk_bytes() + ROOM_BYTES
        with contextlib.suppress(OSError):
            self._end_segment()
        self._tried_s = self._time_s
        if self._failed_s is None:
            self._failed_s = self._time_s
            problem = write_error(self._folder, error) if isinstance(error, OSError) else error
            self._say(f"Warning: {problem} Monitoring and alerts go on, and recording resumes as soon as it can.")
