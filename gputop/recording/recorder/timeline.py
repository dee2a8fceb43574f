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
    """A segment with its place on the timeline."""

    segment: Segment
    shift_s: float  # added to its times, if the clock was wrong then
    next_start_s: float  # where the next segment starts, or infinity

    @property
    def start_s(self) -> float:
        return self.segment.start_s + self.shift_s

    def shifted(self, time_s: float) -> float:
        """Return where a time that is stored in this segment lies on the timeline."""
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
    """Place the segments in the order in which they were written, so that a clock that was set back loses nothing.

    Segments of a clock that was slow for a while are moved forward. After that the later clock is taken to be the
    right one, and what it would overlap is moved back.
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
    """Return the shift, zero or negative, that makes a segment end before the one that was written after it."""
    if following is None or following.start_s - segment.start_s >= SEGMENT_S:
        return 0.0
    has_same_clock = 0 <= following.segment.start_s - segment.start_s - SEGMENT_S < HANDOVER_S
    if has_same_clock and following.shift_s <= 0:
        return following.shift_s
    return min(round(following.start_s - TICK_S - _end_s(segment), 3), 0)


def _slow_clock_shifts(segments: Sequence[Segment], now_s: float) -> dict[Segment, float]:
    """Return how far to move each segment that was written while the clock was slow, as at boot before NTP sets it."""
    shifts_s: dict[Segment, float] = {}
    for index, (previous, segment) in enumerate(pairwise(segments), 1):
        may_overlap = segment.start_s - previous.start_s < SEGMENT_S  # known from the names alone
        if may_overlap and previous not in shifts_s:
            shifts_s |= _shifts_if_clock_was_slow(segments[:index], segments[index:], now_s)
    return shifts_s


def _shifts_if_clock_was_slow(
    earlier: Sequence[Segment], later: Sequence[Segment], now_s: float
) -> dict[Segment, float]:
    """Return the shifts that put the first of the `later` segments after the `earlier`, if their clock was slow.

    Such segments begin before the earlier ones end, and then the clock jumps forward again, far enough to leave room
    for them. Unless they just fill that room, a fast clock before them would look the same, and then the shorter of
    the two stretches is the one to be moved.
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
    fills_the_room = has_successor and next_start_s - earlier_end_s - span_s < REBOOT_S
    if fills_the_room or _overlaps_more_than(earlier, start_s, span_s):
        return dict.fromkeys(suspects, round(earlier_end_s + TICK_S - start_s, 3))
    return {}


def _overlaps_more_than(segments: Sequence[Segment], start_s: float, length_s: float) -> bool:
    """Return whether the segments that may reach past `start_s` hold more than `length_s` of recording in all."""
    overlapping = (segment for segment in reversed(segments) if segment.start_s + SEGMENT_S > start_s)
    running_totals_s = accumulate(_end_s(segment) - segment.start_s for segment in overlapping)
    return any(total_s > length_s for total_s in running_totals_s)  # which opens no more files than it must
