"""Write segments and their journals within a disk budget, and outlast a full disk."""

import contextlib
import errno
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gputop.errors import GputopError, write_error
from gputop.recording.recorder.folder import BLOCK_BYTES, LOCK_NAME, SEGMENT_S, Segment, lock, open_private, segments_in
from gputop.recording.recorder.journal import Entry
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin, Sample
from gputop.units import count, duration

SEGMENTS_AT_LEAST = 8  # in the budget, so that deleting one costs little of the history
HEADROOM_BYTES = 32 * 1024  # kept free for what is being compressed, or twice the largest write if that is more
RETRY_S = 2
JUMP_S, JUMP_INTERVALS = 10, 3  # a sample that is this much later than usual may be of a clock that was set forward
RESUME_BYTES = 64 * 1024  # must be free before recording resumes: with less, the disk would soon be full again
MAX_PENDING_ENTRIES = 200  # while there is nowhere to write them
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class _OpenSegment(NamedTuple):
    """The segment that is being written."""

    segment: Segment
    export: Export


class _ClosedSegment(NamedTuple):
    """A finished segment, with its size on disk."""

    segment: Segment
    size_bytes: int


class Writer:
    """Writes samples and journal entries to the recorder's folder. After a write error it warns once and retries."""

    def __init__(self, folder: Path, budget_bytes: float, origin: Origin, say: Callable[[str], None]) -> None:
        """Lock the folder. `say` is called with each message for the user."""
        self._folder, self._origin, self._say = folder, origin, say
        self._budget_bytes = budget_bytes - 2 * BLOCK_BYTES  # the lock, and the folder itself
        self._lock: int | None = None
        self._open_segment: _OpenSegment | None = None
        self._closed_segments: deque[_ClosedSegment] = deque()  # oldest first
        self._closed_bytes = self._open_bytes = self._last_number = 0
        self._headroom_bytes, self._free_bytes_to_resume = HEADROOM_BYTES, RESUME_BYTES
        self._pending_entries: deque[Entry] = deque(maxlen=MAX_PENDING_ENTRIES)
        self._time_s = self._last_failure_s = 0.0
        self._interval_s = math.inf  # between the last two samples
        self._failing_since_s: float | None = None
        self._warned_of_budget = False
        try:
            self._lock_folder()
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRORS:  # a full disk is reported with the first sample
                raise write_error(folder, error) from None

    def add(self, sample: Sample) -> None:
        """Write a sample, in a new file if the open one is complete or the system clock has jumped.

        After a write error, samples are dropped for `RETRY_S` before the next try.
        """
        interval_s, self._time_s = sample.time_s - self._time_s, sample.time_s
        has_jumped = interval_s < 0 or interval_s > JUMP_S + JUMP_INTERVALS * self._interval_s
        self._interval_s = abs(interval_s)
        if self._failing_since_s is not None and abs(sample.time_s - self._last_failure_s) < RETRY_S:
            return
        try:
            if self._open_segment and (has_jumped or self._is_complete(self._open_segment.segment)):
                self._end_segment()
            segment, export = self._open_segment or self._begin_segment()
            export.add(sample)
            self._write_entries(segment)
        except (OSError, GputopError) as error:
            self._fail(error)
            return
        if self._failing_since_s is not None:
            self._say(f"Recording again, after {duration(max(sample.time_s - self._failing_since_s, 0))}.")
            self._failing_since_s = None

    def note(self, entry: Entry) -> None:
        """Append an entry to the open segment's journal. While no segment is open, the entry waits for one."""
        self._pending_entries.append(entry)
        try:
            if self._open_segment:
                self._write_entries(self._open_segment.segment)
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        """Finish the open segment and release the folder's lock."""
        try:
            self._end_segment()
        except OSError as error:
            self._fail(error)
        if self._lock is not None:
            os.close(self._lock)

    def _lock_folder(self) -> None:
        """Take the folder's lock, or take it again if someone has deleted the lock file to make room."""
        if self._lock is None or not (self._folder / LOCK_NAME).exists():
            old_lock, self._lock = self._lock, lock(self._folder)
            if old_lock is not None:
                os.close(old_lock)

    def _is_complete(self, segment: Segment) -> bool:
        """Return whether the open file should end: it is large, an hour old, or someone has deleted it."""
        is_large = self._open_bytes >= self._budget_bytes / SEGMENTS_AT_LEAST
        was_deleted = not self._open_bytes  # a file that exists is never empty, as its first sample is flushed at once
        return is_large or was_deleted or self._time_s - segment.start_s >= SEGMENT_S

    def _scan_folder(self) -> None:
        """List and measure the finished files anew, and delete the oldest to fit the disk budget.

        Warn only if they were over the budget itself, and not when deleting merely made room for the next write.
        """
        self._closed_segments = deque(
            _ClosedSegment(segment, segment.disk_bytes()) for segment in segments_in(self._folder)
        )
        self._closed_bytes, self._open_bytes = sum(closed.size_bytes for closed in self._closed_segments), 0
        if self._closed_segments:
            self._last_number = max(self._last_number, self._closed_segments[-1].segment.number)
        over_bytes, count_before = self._closed_bytes - self._budget_bytes, len(self._closed_segments)
        self._delete_oldest()
        if over_bytes > 0:
            deleted = (
                f"the oldest {count_before - len(self._closed_segments):,} of its {count(count_before, 'segment')}"
            )
            self._say(f"Warning: the history was {over_bytes / 1e6:,.2f} MB over the disk budget. Deleted {deleted}.")

    def _begin_segment(self) -> _OpenSegment:
        """Create the next segment and return it. After a failure, first make sure that the disk has room again."""
        self._lock_folder()
        self._scan_folder()
        if self._failing_since_s is not None:
            with tempfile.TemporaryFile(dir=self._folder) as trial:  # only writing shows whether a quota has room
                trial.write(os.urandom(self._free_bytes_to_resume))
        segment = Segment.of(self._folder, self._last_number + 1, self._time_s)
        os.close(open_private(segment.path, os.O_WRONLY | os.O_EXCL))
        try:
            self._open_segment = _OpenSegment(segment, Export(segment.path, self._origin))
        except GputopError:
            segment.path.unlink()
            raise
        self._last_number += 1
        return self._open_segment

    def _end_segment(self) -> None:
        """Close the open segment, if any. It no longer counts as open even if closing fails."""
        ending, self._open_segment = self._open_segment, None
        if ending:
            ending.export.close()

    def _write_entries(self, segment: Segment) -> None:
        """Append the pending entries to the segment's journal, and keep the folder within its budget."""
        self._enforce_budget(segment)
        while self._pending_entries:
            with os.fdopen(open_private(segment.journal, os.O_WRONLY | os.O_APPEND), "ab") as journal:
                journal.write(self._pending_entries[0].as_line())
            self._pending_entries.popleft()
            self._enforce_budget(segment)

    def _enforce_budget(self, segment: Segment) -> None:
        """Measure the open segment and delete old ones to make room. Warn once if it alone exceeds the budget."""
        before_bytes, self._open_bytes = self._open_bytes, segment.disk_bytes()
        self._headroom_bytes = max(self._headroom_bytes, 2 * (self._open_bytes - before_bytes))
        self._delete_oldest()
        if self._open_bytes > self._budget_bytes and not self._warned_of_budget:
            self._warned_of_budget = True
            self._say("Warning: the disk budget is too small for a few seconds of this machine. Raise --disk-mb.")

    def _delete_oldest(self) -> None:
        """Delete the oldest segments until the rest, with headroom for the next write, fit the budget."""
        while (
            self._closed_segments and self._closed_bytes + self._open_bytes + self._headroom_bytes > self._budget_bytes
        ):
            oldest, size = self._closed_segments[0]
            oldest.path.unlink(missing_ok=True)
            oldest.journal.unlink(missing_ok=True)
            self._closed_segments.popleft()
            self._closed_bytes -= size

    def _fail(self, error: OSError | GputopError) -> None:
        """Handle a failed write: end the segment, note the time for the retry, and warn if this is the first."""
        # A new file would hit a limit on file size too, so resume only once a larger file can be written.
        if self._open_segment and getattr(error, "errno", None) == errno.EFBIG:
            self._free_bytes_to_resume = self._open_segment.segment.disk_bytes() + RESUME_BYTES
        with contextlib.suppress(OSError):
            self._end_segment()
        self._last_failure_s = self._time_s
        if self._failing_since_s is None:
            self._failing_since_s = self._time_s
            problem = write_error(self._folder, error) if isinstance(error, OSError) else error
            self._say(f"Warning: {problem} Monitoring and alerts go on, and recording resumes as soon as it can.")
