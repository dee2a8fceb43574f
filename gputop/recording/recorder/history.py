"""The recorder's segments, read as one recording."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

from gputop.advisor.session.marks import Mark
from gputop.errors import GputopError
from gputop.recording.period import last_time_s
from gputop.recording.recorder.journal import Entry, entries_in
from gputop.recording.recorder.timeline import PlacedSegment, last_sample_s, open_segment
from gputop.recording.recording import TICK_S, PartialNote, Recording
from gputop.samples import Origin, Sample
from gputop.units import duration
from gputop.when import date_and_time

EMPTY_BYTES = 400  # less than a header takes: the recorder was stopped as it made the file
LATE_ENTRY_S = 900  # an entry may be journalled this long after its time, and so beside a later segment
MIN_GAP_S = 60  # a restart of the recorder takes less


class RecordedHistory:
    """A period of what `gputop record` has stored in its folder, read as one recording.

    Its end is fixed when it is opened, so that every pass over it sees the same samples while the recorder writes on.
    """

    def __init__(self, parts: Sequence[PlacedSegment], since_s: float = -math.inf, until_s: float = math.inf) -> None:
        """Keep those of `parts`, the recorder's files of up to an hour each, that overlap the period."""
        self._since_s, self._until_s = since_s, until_s
        self.parts = [part for part in parts if part.overlaps(since_s, until_s)]
        # An event may be written to the journal late, and so be in the file after the period's last.
        self._journal_parts = [part for part in parts if part.overlaps(since_s, until_s + LATE_ENTRY_S)]
        self.notes: list[str] = []
        self._start_s = max(since_s, self.parts[0].start_s) if self.parts else 0
        self._end_s = min(_end_of_last_readable_s(self.parts), until_s)
        self._read_until_s = self._start_s
        self.origin = self._choose_origin()
        dated_within = [part for part in parts if since_s <= part.segment.start_s <= until_s]
        self.notes += _clock_notes([*self.parts, *dated_within])

    def _choose_origin(self) -> Origin:
        """Return the header (how the samples were made) of the newest file, or that of a simulated one if there is any.

        Simulated data must never be shown without its label.
        """
        origins = [recording.origin for part in self.parts if (recording := self._try_to_open(part))]
        newest = origins[-1] if origins else Origin()
        return next((origin for origin in origins if origin.simulated), newest)

    def _try_to_open(self, part: PlacedSegment) -> Recording | None:
        """Open a segment. If that fails, return None and add a note, unless the file is too small to hold anything."""
        try:
            return open_segment(part.segment)
        except GputopError as error:
            try:
                if part.segment.path.stat().st_size >= EMPTY_BYTES:
                    self._note_missing(f"{error} It is left out.")
            except OSError:
                self._note_missing("Part of the history has been deleted meanwhile, as happens at the disk budget.")
            return None

    def _note_missing(self, text: str) -> None:
        """Add a note, once, that part of the history could not be read."""
        if text not in self.notes:
            self.notes.append(PartialNote(text))

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the period's samples after `after_s`, in order, with their times corrected for a wrong clock."""
        after_s = max(after_s, self._since_s - TICK_S / 2)  # half a tick early, to include a sample at `since_s`
        for part in self.parts:
            if part.next_start_s <= after_s or not (recording := self._try_to_open(part)):
                continue
            for sample in _shifted_samples(recording, part, after_s):
                if sample.time_s > self._end_s:
                    return
                if sample.time_s > after_s:
                    after_s = self._read_until_s = sample.time_s
                    yield sample
            for note in recording.notes:
                if isinstance(note, PartialNote):  # only lost data: a file that is still being written is normal
                    self._note_missing(f"{part.segment.path.name}: {note}")

    def end_s(self) -> float:
        return self._last_sample_s

    @cached_property
    def _last_sample_s(self) -> float:
        """The time of the period's last sample. It must be searched for if the history goes on after the period."""
        if self._end_s < self._until_s:
            return self._end_s
        return last_time_s(self, self._end_s, self._start_s)

    def read_share(self) -> float:
        """Return how far the latest pass over the samples has come, from 0 to 1 by time."""
        return min((self._read_until_s - self._start_s) / max(self._end_s - self._start_s, TICK_S), 1)

    def entries(self) -> list[Entry]:
        """Return the period's journal entries, oldest first."""
        shifted = (
            entry._replace(time_s=part.shifted(entry.time_s))
            for part in self._journal_parts
            for entry in entries_in(part.segment.journal)
        )
        in_period = (entry for entry in shifted if self._since_s <= entry.time_s <= self._until_s)
        return sorted(in_period, key=lambda entry: entry.time_s)

    def known_marks(self) -> list[Mark]:
        """Return the events for a replay's timeline from the recorder's journal, without reading any sample."""
        return [entry.mark for entry in self.entries()]

    def gaps(self, now_s: float) -> list[str]:
        """Return "from ... to ..." for each gap in the period, in which no recorder ran or it could not write."""
        return [f"from {self._local_time(start)} to {self._local_time(end)}" for start, end in self._gap_times_s(now_s)]

    def _gap_times_s(self, now_s: float) -> Iterator[tuple[float, float]]:
        """Yield the start and end of each unrecorded gap: before the first file, or between one file and the next."""
        if self._since_s > 0 and self._start_s - self._since_s > MIN_GAP_S:
            yield self._since_s, self._start_s
        for part in self.parts:
            if _was_written_until_next(part):
                continue
            last_s = last_sample_s(part.segment) or part.segment.start_s
            start_s = max(last_s + part.shift_s, self._since_s)
            end_s = min(part.next_start_s, self._until_s, now_s)
            if end_s - start_s > MIN_GAP_S + self._interval_s(part):
                yield start_s, end_s

    def _local_time(self, time_s: float) -> str:
        return date_and_time(time_s, utc_offset_s(self.parts, time_s))

    def _interval_s(self, part: PlacedSegment) -> float:
        """Return the time between a segment's first two samples, or 0 if it has fewer."""
        recording = self._try_to_open(part)
        times_s = [sample.time_s for sample in islice(recording.samples(), 2)] if recording else []
        return times_s[1] - times_s[0] if len(times_s) == 2 else 0


def utc_offset_s(parts: Sequence[PlacedSegment], time_s: float) -> int:
    """Return the host's offset from UTC at that time, from the nearest segment that has a sample, or else 0."""
    nearest_first = sorted(parts, key=lambda part: max(part.start_s - time_s, time_s - part.next_start_s))
    for part in nearest_first:
        history = RecordedHistory([part])
        if sample := next(history.samples(min(time_s, history.end_s() - 1)), None):
            return sample.host.utc_offset_s
    return 0


def _shifted_samples(recording: Recording, part: PlacedSegment, after_s: float) -> Iterator[Sample]:
    """Yield the samples of one of the recorder's files, with their times corrected if the clock was wrong then.

    It seeks to `after_s`, a corrected time, if that lies within the file.
    """
    samples = recording.samples(after_s - part.shift_s if after_s >= part.start_s else -1)
    if not part.shift_s:
        return samples
    return (sample._replace(time_s=part.shifted(sample.time_s)) for sample in samples)


def _end_of_last_readable_s(parts: Sequence[PlacedSegment]) -> float:
    """Return the time of the last readable sample in the recorder's files, corrected for a wrong clock, or else 0."""
    for part in reversed(parts):
        if end_s := last_sample_s(part.segment):
            return part.shifted(end_s)
    return 0


def _clock_notes(parts: Sequence[PlacedSegment]) -> list[str]:
    """Return a note for each direction in which any of these segments was moved because the clock was wrong."""
    shifts_s = [0, *(part.shift_s for part in parts)]
    notes = []
    if back_s := -min(shifts_s):
        effect = f"what was recorded before that is shown up to {duration(back_s)} earlier than it was dated"
        notes.append(f"The clock was set back: {effect}.")
    if forward_s := max(shifts_s):
        effect = "what was recorded meanwhile is shown right after the history before it"
        notes.append(f"For a while the clock was at least {duration(forward_s)} slow: {effect}.")
    return notes


def _was_written_until_next(part: PlacedSegment) -> bool:
    """Return whether one of the recorder's files was last modified as the next began, so that no gap lies between.

    Using the modification time saves reading the file to find its last sample.
    """
    try:
        return abs(part.segment.path.stat().st_mtime - (part.next_start_s - part.shift_s)) < MIN_GAP_S
    except OSError:
        return False
