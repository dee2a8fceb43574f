"""Place the recorder's segments on one timeline, even if the clock was wrong while some of them were written."""

import math
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from gputop.errors import GputopError
from gputop.recording.recorder.folder import SEGMENT_S, Segment, segments_in
from gputop.recording.recording import TICK_S, Recording
from gputop.recording.snapshot.reader import Snapshot, snapshot_header

HANDOVER_S = 60  # a segment that begins this soon after a full one continues it
REBOOT_S = 900  # from the last sample before a reboot to the first one after it


class PlacedSegment(NamedTuple):
    """One of the recorder's files of up to an hour, with its times corrected if the system clock was wrong then."""

    segment: Segment
    shift_s: float  # added to its times, if the clock was wrong then
    next_start_s: float  # where the next segment starts, or infinity

    @property
    def start_s(self) -> float:
        return self.segment.start_s + self.shift_s

    def shifted(self, time_s: float) -> float:
        """Return a time that is stored in this file, corrected for a wrong system clock, to the millisecond."""
        return round(time_s + self.shift_s, 3)

    def overlaps(self, since_s: float, until_s: float) -> bool:
        return self.next_start_s > since_s and self.start_s <= until_s


def open_segment(segment: Segment) -> Recording:
    """Open a segment's snapshot. Raise GputopError if it is missing or its header cannot be read."""
    header = snapshot_header(segment.path)
    if header is None:
        raise GputopError("bad-file", f"{segment.path} is damaged at its start.")
    return Snapshot(segment.path, header)


def last_sample_s(segment: Segment) -> float | None:
    """Return the stored time of a segment's last sample, or None if it has none or cannot be read."""
    try:
        return open_segment(segment).end_s() or None
    except GputopError:
        return None


def _end_s(segment: Segment) -> float:
    """Return the stored time at which a segment ends. One without samples ends where it starts."""
    return last_sample_s(segment) or segment.start_s


def place_segments(folder: Path) -> list[PlacedSegment]:
    """Return the recorder's files in the order in which they were written, with time shifts so that none overlap.

    They overlap if the system clock was set back. Files from a clock that was slow for a while are moved forward. In
    any other overlap the later clock is taken to be right, and the earlier files are moved back.
    """
    segments = segments_in(folder)
    forward_shifts_s = _slow_clock_shifts(segments, time.time())
    newest_first: list[PlacedSegment] = []
    for segment in reversed(segments):
        following = newest_first[-1] if newest_first else None
        shift_s = forward_shifts_s.get(segment) or _backward_shift_s(segment, following)
        newest_first.append(PlacedSegment(segment, shift_s, following.start_s if following else math.inf))
    return newest_first[::-1]


def _backward_shift_s(segment: Segment, following: PlacedSegment | None) -> float:
    """Return the shift, zero or negative, that makes a recorded file end before the one that was written after it.

    A file spans at most `SEGMENT_S`. If the next one simply continues a full file, both get the same shift.
    """
    if following is None or following.start_s - segment.start_s >= SEGMENT_S:
        return 0.0
    has_same_clock = 0 <= following.segment.start_s - segment.start_s - SEGMENT_S < HANDOVER_S
    if has_same_clock and following.shift_s <= 0:
        return following.shift_s
    return min(round(following.start_s - TICK_S - _end_s(segment), 3), 0)


def _slow_clock_shifts(segments: Sequence[Segment], now_s: float) -> dict[Segment, float]:
    """Return how far forward to move each recorded file that was written while the system clock was slow.

    That happens at boot, before NTP sets the clock.
    """
    shifts_s: dict[Segment, float] = {}
    for index, (previous, segment) in enumerate(pairwise(segments), 1):
        may_overlap = segment.start_s - previous.start_s < SEGMENT_S  # known from the names alone
        if may_overlap and previous not in shifts_s:
            shifts_s |= _shifts_if_clock_was_slow(segments[:index], segments[index:], now_s)
    return shifts_s


def _shifts_if_clock_was_slow(
    earlier: Sequence[Segment], later: Sequence[Segment], now_s: float
) -> dict[Segment, float]:
    """Return forward shifts for the first of the `later` recorded files, if the system clock was slow during them.

    The suspects are files that were written after `earlier` but are dated before its end. They can be moved only if the
    clock then jumped forward, leaving a gap that they fit in. If they just fill that gap, the clock was slow. Otherwise
    a fast clock during `earlier` would look the same, so they are moved only if they are shorter than what they
    overlap.
    """
    earlier_end_s = _end_s(earlier[-1])
    suspects = list(takewhile(lambda segment: segment.start_s < earlier_end_s, later))
    if not suspects or not all(first.start_s < second.start_s for first, second in pairwise(suspects)):
        return {}
    start_s = suspects[0].start_s
    span_s = _end_s(suspects[-1]) - start_s
    has_successor = len(suspects) < len(later)
    next_start_s = later[len(suspects)].start_s if has_successor else now_s
    if earlier_end_s + span_s + 2 * TICK_S > next_start_s:
        return {}
    fills_the_gap = has_successor and next_start_s - earlier_end_s - span_s < REBOOT_S
    if fills_the_gap or _overlaps_more_than(earlier, start_s, span_s):
        return dict.fromkeys(suspects, round(earlier_end_s + TICK_S - start_s, 3))
    return {}


def _overlaps_more_than(segments: Sequence[Segment], start_s: float, length_s: float) -> bool:
    """Return whether the segments that may reach past `start_s` hold more than `length_s` of recording in all."""
    overlapping = (segment for segment in reversed(segments) if segment.start_s + SEGMENT_S > start_s)
    running_totals_s = accumulate(_end_s(segment) - segment.start_s for segment in overlapping)
    # Lazily, so that it opens no more files than it must.
    return any(total_s > length_s for total_s in running_totals_s)
