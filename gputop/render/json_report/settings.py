"""A job's "settings" and "model" in the JSON report."""

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.json_values import Json, significant


def settings_of(job: Job, session: Session) -> Json:
    """Return the value and the source of each of a job's settings that is known."""
    return {setting.name: {"value": setting.value, "source": setting.source} for setting in job.settings.known}


def model_of(job: Job, session: Session) -> Json | None:
    """Return the estimates that follow from a job's model, or None if that is unknown."""
    if not job.settings.get("model"):
        return None
    from gputop.advisor.session.model_figures import model_figures  # slow to import

    figures = model_figures(session, job)
    if figures is None:
        return None
    return {
        name: significant(value) if isinstance(value, float) else value for name, value in figures._asdict().items()
    }
