"""A job's "progress" in the JSON report."""

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json


def progress_of(job: Job, session: Session) -> Json | None:
    return None
