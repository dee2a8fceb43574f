"""Whether nothing is happening. Most of a recorder's weeks are so, and then it can look less often."""

from gputop.advisor.session.phases import STABLE
from gputop.advisor.session.session import Session
from gputop.samples import FAULT_SLOWDOWN

CALM_AFTER_S = 10
MOST_INTERVAL_S = 1.5  # a new job is listed at the reading after its memory shows, which must come soon


class IdleBackoff:
    def __init__(self) -> None:
        self._signs: object = None
        self._since_s = 0.0

    def holds(self, session: Session) -> bool:
        """To be asked at each sample. A process cannot come to a GPU, or leave it, without a change in its memory."""
        if session.config.interval > MOST_INTERVAL_S:
            return False
        tracks = session.tracks
        signs = [
            (track.gpu.status, track.activity.state, now.memory_used_bytes, (now.throttle_mask or 0) & FAULT_SLOWDOWN)
            for track in tracks
            for now in [track.last_reading]
        ]
        if signs != self._signs:
            self._signs, self._since_s = signs, session.time_s
        if session.time_s - self._since_s < CALM_AFTER_S or session.findings.undecided:
            return False
        return all(t.phase.name in (*STABLE, "idle") and t.last_reading.memory_used_bytes is not None for t in tracks)
