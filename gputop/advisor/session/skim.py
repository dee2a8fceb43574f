"""Advising on a recording that is too long to run the rules every 5 s of.

Every reading still counts for the totals. The rules run at a routine gap, and sooner when a glance at the GPUs'
running figures shows trouble or a change, for as long as the looks saved up allow.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.advisor.session.growth import MIN_GROWTH_BYTES
from gputop.advisor.session.history import Mean
from gputop.advisor.session.phases import STABLE
from gputop.advisor.session.track import GpuTrack

GAPS = (30, 60, 120, 240, 480)  # in samples. The longest is within the ten minutes that phases look back
LOOKS = 4000  # at one GPU, in about six seconds. Half go to routine
GLANCE = 30  # samples: about what a log needs for a new phase to count
EXTRA_LOOKS = 0.5  # saved up for each routine one
SAVED_AT_MOST, KEPT_FOR_TROUBLE = 120, 60
LEVEL_CHANGE_PCT = 15


def gap_for(samples: float, gpus: int, looks_unskimmed: float) -> int | None:
    """For a recording of that many samples. None if it is short enough not to be skimmed."""
    if looks_unskimmed * gpus <= 2 * LOOKS:
        return None
    return next((gap for gap in GAPS if 2 * gpus * samples / gap <= LOOKS), GAPS[-1])


class Seen(NamedTuple):
    """A GPU at the last look."""

    time_s: float
    memory_peak_bytes: int
    level_pct: float | None  # between the two last looks
    util_pct: Mean


class Skim:
    def __init__(self, gap: int) -> None:
        self.gap = gap
        self._saved: float = SAVED_AT_MOST
        self._looked_at = 0
        self._seen: dict[int, Seen] = {}
        self._glanced: dict[int, Mean] = {}

    def wants_look(self, samples: int, tracks: Sequence[GpuTrack], undecided: bool) -> bool:
        """To be asked every `GLANCE` samples. `undecided` says that a finding is about to begin or end."""
        self._saved = min(self._saved + EXTRA_LOOKS * GLANCE / self.gap, SAVED_AT_MOST)
        changed = [self._has_changed(track) for track in tracks]
        if samples - self._looked_at < self.gap:
            reserve = (
                0 if any(map(self._in_trouble, tracks)) else KEPT_FOR_TROUBLE if undecided or any(changed) else None
            )
            if reserve is None or self._saved < reserve + 1:
                return False
            self._saved -= 1
        self._looked_at = samples
        self._seen = {track.index: self._see(track) for track in tracks}
        return True

    def _see(self, track: GpuTrack) -> Seen:
        before = self._seen.get(track.index)
        level_pct = track.util_pct.since(before.util_pct if before else Mean())
        return Seen(track.read_at_s, track.memory_peak_bytes or 0, level_pct, self._glanced[track.index])

    def _in_trouble(self, track: GpuTrack) -> bool:
        seen = self._seen.get(track.index)
        return (
            seen is None
            or track.growth is not None
            or (track.memory_peak_bytes or 0) >= seen.memory_peak_bytes + MIN_GROWTH_BYTES
            or track.hardware.hindered_at_s > seen.time_s
            or track.activity.state == "waiting"
        )

    def _has_changed(self, track: GpuTrack) -> bool:
        now_pct = track.util_pct.since(self._glanced.get(track.index, Mean()))
        self._glanced[track.index] = Mean(track.util_pct.total, track.util_pct.count)
        seen = self._seen.get(track.index)
        if seen is None or track.since_s > seen.time_s or track.phase.name not in (*STABLE, "idle"):
            return True
        if track.activity.pauses and track.activity.pauses[-1].end_s > seen.time_s:
            return True
        return now_pct is not None and seen.level_pct is not None and abs(now_pct - seen.level_pct) > LEVEL_CHANGE_PCT
