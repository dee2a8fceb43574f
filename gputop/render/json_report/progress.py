"""A job's "progress" in the JSON report."""

from gputop.advisor.session.job import Job
from gputop.advisor.session.progress import usd_to_finish
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json, estimate_json


def progress_of(job: Job, session: Session) -> Json | None:
    """Describe how far a job has come and what it needs to finish, or return None if its output shows no steps."""
    progress = job.progress
    if progress is None:
        return None
    return {
        "step": progress.step,
        "total_steps": progress.total_steps,
        "counts": progress.counts,
        "steps_per_s": progress.steps_per_s,
        "source": progress.source,
        "stepped_at_s": progress.stepped_at_s,
        "remaining_s": estimate_json(progress.remaining_s, round, 1),
        "usd_to_finish": estimate_json(usd_to_finish(progress, session.tracks_of(job), session.billing), round, 4),
    }
