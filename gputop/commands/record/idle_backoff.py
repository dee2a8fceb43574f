"""Notice when nothing is changing, so that the recorder can list processes and run the rules less often.

A machine is in that state most of the time, and backing off saves the recorder 40 to 60% of its CPU time.
"""

from typing import NamedTuple

from gputop.advisor.session.phases import STABLE
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.samples import FAULT_SLOWDOWN

BACK_OFF_AFTER_S = 10
# A new job is listed only at the reading after its memory shows. With a longer interval, that would be too late.
MAX_INTERVAL_S = 1.5


class _GpuState(NamedTuple):
    """The readings of one GPU in which any change ends the backoff."""

    status: str
    activity: str
    memory_used_bytes: int | None  # no process can come or go without changing this
    fault_throttle_bits: int

    @classmethod
    def of(cls, track: GpuTrack) -> "_GpuState":
        """Return the state of this GPU at its latest reading."""
        reading = track.last_reading
        fault_throttle_bits = (reading.throttle_mask or 0) & FAULT_SLOWDOWN
        return cls(track.gpu.status, track.activity.state, reading.memory_used_bytes, fault_throttle_bits)


class IdleBackoff:
    """Tracks how long all GPUs have been unchanged."""

    def __init__(self) -> None:
        self._states: list[_GpuState] | None = None
        self._changed_at_s = 0.0

    def update(self, session: Session) -> bool:
        """Return whether so little changes that the recorder may list processes and run the advice rules less often.

        Call this after every sample, so that it sees each change.
        """
        if session.config.interval > MAX_INTERVAL_S:  # backing off as well would notice a new job too late
            return False
        states = [_GpuState.of(track) for track in session.tracks]
        if states != self._states:
            self._states = states
            self._changed_at_s = session.time_s
        if session.time_s - self._changed_at_s < BACK_OFF_AFTER_S or session.findings.undecided:
            return False
        all_stable_or_idle = all(track.phase.name in (*STABLE, "idle") for track in session.tracks)
        would_notice_new_process = all(state.memory_used_bytes is not None for state in states)
        return all_stable_or_idle and would_notice_new_process
