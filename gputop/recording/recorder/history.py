"""The recorder's segments, read as one recording."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from gputop.advisor.session.marks import Mark
from gputop.collectors.files import open_recording
from gputop.errors import GputopError
from gputop.recording.recorder.folder import SEGMENT_S, Segment, segments_in
from gputop.recording.recorder.journal import Entry, entries_in
from gputop.recording.recording import PartialNote, Recording
from gputop.recording.snapshot.reader import snapshot_header
from gputop.samples import Origin, Sample
from gputop.units import duration
from gputop.when import date_and_time

TICK_S = 0.001  # the precision of a sample's time
SEAM_S = 60  # a segment that begins this soon after a full one carries it on
EMPTY_BYTES = 400  # less than a header takes: the recorder was stopped as it made the file
LATE_S = 900  # an entry may be journalled this long after its time, and so beside a later segment
REBOOT_S = 900  # from the last sample before a reboot to the first one after it
GAP_S = 60  # a restart takes less


class Part(NamedTuple):
    """A segment's place in the history."""

    segment: Segment
    shift_s: float  # by which its times are moved, if the clock was wrong then
    before_s: float  # where the next one starts

    @property
    def start_s(self) -> float:
        return self.segment.start_s + self.shift_s


def parts_in(folder: Path) -> list[Part]:
    """Place the segments in the order in which they were written, so that a clock that was set back loses nothing.

    Segments of a clock that was slow for a while are moved forward. After that the later clock is taken to be the
    right one, and what it would overlap is moved back.
    """
    segments, parts = segments_in(folder), list[Part]()
    forward_s = _slow_clock_shifts(segments, time.time())
    for segment in reversed(segments):
        before_s, shift_s = parts[-1].start_s if parts else math.inf, forward_s.get(segment, 0.0)
        if not shift_s and before_s - segment.start_s < SEGMENT_S:
            if _carries_on(parts[-1].segment, segment) and parts[-1].shift_s <= 0:
                shift_s = parts[-1].shift_s
            else:
                shift_s = min(round(before_s - TICK_S - _end_or_start_s(segment), 3), 0)
        parts.append(Part(segment, shift_s, before_s))
    return parts[::-1]


def _carries_on(later: Segment, earlier: Segment) -> bool:
    return 0 <= later.start_s - earlier.start_s - SEGMENT_S < SEAM_S


def _slow_clock_shifts(segments: Sequence[Segment], now_s: float) -> dict[Segment, float]:
    """Return how far to move each segment that was written while the clock was slow, as at boot before NTP sets it.

    Such segments begin before the end of the history, and then the clock jumps forward again, far enough to leave room
    for them. Unless they just fill that room, a fast clock before them would look the same, and then the shorter of
    the two stretches is the one to be moved.
    """
    shifts_s: dict[Segment, float] = {}
    for at, (before, first) in enumerate(pairwise(segments), 1):
        if before in shifts_s or first.start_s - before.start_s >= SEGMENT_S:
            continue
        if first.start_s >= (ended_s := _end_or_start_s(before)):
            continue
        stop = next((later for later in range(at, len(segments)) if segments[later].start_s >= ended_s), len(segments))
        slow, next_s = segments[at:stop], segments[stop].start_s if stop < len(segments) else now_s
        span_s = _end_or_start_s(slow[-1]) - first.start_s
        has_room = ended_s + span_s + 2 * TICK_S <= next_s and all(a.start_s < b.start_s for a, b in pairwise(slow))
        fills_the_room = stop < len(segments) and next_s - ended_s - span_s < REBOOT_S
        overlapped = (each for each in reversed(segments[:at]) if each.start_s + SEGMENT_S > first.start_s)
        overlapped_s = accumulate(_end_or_start_s(each) - each.start_s for each in overlapped)
        if has_room and (fills_the_room or any(total_s > span_s for total_s in overlapped_s)):
            shifts_s |= dict.fromkeys(slow, round(ended_s + TICK_S - first.start_s, 3))
    return shifts_s


def _end_or_start_s(segment: Segment) -> float:
    return _end_s(segment) or segment.start_s


def _open(segment: Segment) -> Recording:
    if snapshot_header(segment.path) is None:
        raise GputopError("bad-file", f"{segment.path} is damaged at its start.")
    return open_recording(segment.path)


def _end_s(segment: Segment) -> float | None:
    try:
        return _open(segment).end_s() or None
    except GputopError:
        return None


def _written_at(segment: Segment, time_s: float) -> bool:
    """Last written about then, which spares reading where it ends."""
    try:
        return abs(segment.path.stat().st_mtime - time_s) < GAP_S
    except OSError:
        return False


class RecordedHistory:
    """What there is as it is opened, so that every pass over it sees the same while the recorder writes on."""

    def __init__(self, parts: Sequence[Part], since_s: float = -math.inf, until_s: float = math.inf) -> None:
        self.parts = [part for part in parts if part.before_s > since_s and part.start_s <= until_s]
        self._journals = [part for part in parts if part.before_s > since_s and part.start_s <= until_s + LATE_S]
        self.notes: list[str] = []
        self._since_s, self._until_s = since_s, until_s
        ends = ((_end_s(part.segment), part.shift_s) for part in reversed(self.parts))
        self._end_s = min(next((round(end_s + shift_s, 3) for end_s, shift_s in ends if end_s), 0), until_s)
        self._read_s = self._start_s = max(since_s, self.parts[0].start_s) if self.parts else 0
        self.origin = self._origin()
        dated_within = [part for part in parts if since_s <= part.segment.start_s <= until_s]
        shifts_s = [0, *(part.shift_s for part in (*self.parts, *dated_within))]
        if back_s := -min(shifts_s):
            moved = f"what was recorded before that is shown up to {duration(back_s)} earlier than it was dated"
            self.notes.append(f"The clock was set back: {moved}.")
        if forward_s := max(shifts_s):
            moved = "what was recorded meanwhile is shown right after the history before it"
            self.notes.append(f"For a while the clock was at least {duration(forward_s)} slow: {moved}.")

    def _origin(self) -> Origin:
        origins = [recording.origin for part in self.parts if (recording := self._opened(part))]
        return next((origin for origin in origins if origin.simulated), origins[-1] if origins else Origin())

    def _opened(self, part: Part) -> Recording | None:
        try:
            return _open(part.segment)
        except GputopError as error:
            try:
                if part.segment.path.stat().st_size >= EMPTY_BYTES:
                    self._note(PartialNote(f"{error} It is left out."))
            except OSError:
                self._note(
                    PartialNote("Part of the history has been deleted meanwhile, as happens at the disk budget.")
                )
            return None

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        after_s = max(after_s, self._since_s - TICK_S / 2)
        for part in self.parts:
            if part.before_s <= after_s or not (recording := self._opened(part)):
                continue
            for sample in recording.samples(after_s - part.shift_s if after_s >= part.start_s else -1):
                if part.shift_s:
                    sample = sample._replace(time_s=round(sample.time_s + part.shift_s, 3))
                if sample.time_s > self._end_s:
                    return
                if sample.time_s > after_s:
                    after_s = self._read_s = sample.time_s
                    yield sample
            for note in recording.notes:
                if isinstance(note, PartialNote):  # a missing end mark is normal: the segment may still be written
                    self._note(PartialNote(f"{part.segment.path.name}: {note}"))

    def end_s(self) -> float:
        return self._last_s

    @cached_property
    def _last_s(self) -> float:
        if self._end_s < self._until_s:
            return self._end_s
        return last_time_s(self, self._end_s, self._start_s)

    def read_share(self) -> float:
        return min((self._read_s - self._start_s) / max(self._end_s - self._start_s, TICK_S), 1)

    def entries(self) -> list[Entry]:
        """The journal of the period, oldest first."""
        found = (
            entry._replace(time_s=round(entry.time_s + part.shift_s, 3))
            for part in self._journals
            for entry in entries_in(part.segment.journal)
        )
        within = (entry for entry in found if self._since_s <= entry.time_s <= self._until_s)
        return sorted(within, key=lambda entry: entry.time_s)

    def gaps(self, now_s: float) -> list[str]:
        """Words for each stretch in which no recorder ran, or it could not write."""
        late = self.parts and self._since_s > 0 and self._start_s - self._since_s > GAP_S
        gaps = [(self._since_s, self._start_s)] if late else []
        for part in self.parts:
            next_s = min(part.before_s, self._until_s, now_s)
            if not _written_at(part.segment, part.before_s - part.shift_s):
                end_s = max((_end_s(part.segment) or part.segment.start_s) + part.shift_s, self._since_s)
                if next_s - end_s > GAP_S + self._interval_s(part):
                    gaps.append((end_s, next_s))
        return ["from {} to {}".format(*(date_and_time(s, utc_offset_s(self.parts, s)) for s in ends)) for ends in gaps]

    def _interval_s(self, part: Part) -> float:
        recording = self._opened(part)
        times_s = [sample.time_s for sample in islice(recording.samples(), 2)] if recording else [0]
        return max(times_s, default=0) - min(times_s, default=0)

    def known_marks(self) -> list[Mark]:
        """What the recorder saw happen, known without reading a sample."""
        return [entry.mark for entry in self.entries()]


def utc_offset_s(parts: Sequence[Part], time_s: float) -> int:
    """As it was then, or else as near to then as is known."""
    for part in sorted(parts, key=lambda part: max(part.start_s - time_s, time_s - part.before_s)):
        history = RecordedHistory([part])
        for sample in history.samples(min(time_s, history.end_s() - 1)):
            return sample.host.utc_offset_s
    return 0


def last_time_s(recording: Recording, until_s: float, start_s: float) -> float:
    """Of a recording that ends at `until_s` or before, and seeks quickly: looks ever further back for a sample."""
    span_s = 60.0
    while not (last_s := max((sample.time_s for sample in recording.samples(until_s - span_s)), default=0)):
        if until_s - span_s < start_s:
            break
        span_s *= 4
    return last_s
