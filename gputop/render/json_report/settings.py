"""A job's "settings" in the JSON report."""

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json


def settings_of(job: Job, session: Session) -> Json:
    """Return the value and the source of each of a job's settings that is known."""
    return {setting.name: {"value": setting.value, "source": setting.source} for setting in job.settings.known}
