"""A job's "profile" in the JSON report: where its first rank's main thread and its loader's workers spend the time."""

from typing import TYPE_CHECKING

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json

if TYPE_CHECKING:
    from gputop.advisor.session.place_times import LineShare

MAX_LINES = 20


def profile_of(job: Job, session: Session) -> Json | None:
    """Return the lines that took most of the job's time since it began to work, or None if no stack was read."""
    if job.profile is None or job.profile.main is None:
        return None
    times = job.profile.main.overall
    waiting_shares = {line.place.address: line.share for line in times.waiting_lines()}
    knows_gpu = bool(times.joined_s)
    return {
        "samples": times.samples,
        "sampled_s": round(times.sampled_s, 1),
        "lines": [
            _line(line) | {"gpu_waits_pct": _pct(waiting_shares.get(line.place.address, 0)) if knows_gpu else None}
            for line in times.lines()[:MAX_LINES]
        ],
        "worker_lines": [_line(line) for line in job.profile.workers.overall.lines()[:MAX_LINES]],
    }


def _line(line: "LineShare") -> Json:
    return {**line.place._asdict(), "share_pct": _pct(line.share)}


def _pct(share: float) -> float:
    return round(100 * share, 1)
