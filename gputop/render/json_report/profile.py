"""A job's "profile" in the JSON report."""

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json


def profile_of(job: Job, session: Session) -> Json | None:
    return None
