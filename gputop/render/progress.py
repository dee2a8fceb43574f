"""A job's progress as text: one line for its page and the summaries, and a cell for the tables of jobs."""

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.progress import Progress, usd_to_finish
from gputop.advisor.session.session import Session
from gputop.render.lines import Line

GAP = "   "


def progress_line(session: Session, job: Job) -> Line:
    """Return "Step 1,240 of 9,000   0.41 steps/s   ~5.3 h left   ~$15 to finish", without the parts that are unknown.

    The line is empty if the job's output shows no steps.
    """
    progress = job.progress
    if progress is None:
        return []
    parts = [f"Step {step_of_total(progress)}"]
    if progress.steps_per_s:
        parts.append(step_rate(progress.steps_per_s))
    elif progress.is_overdue and progress.stepped_at_s is not None and job.ended_s is None:
        parts.append(f"no step for {units.duration(session.time_s - progress.stepped_at_s)}")
    if progress.remaining_s:
        parts.append(f"~{units.duration(progress.remaining_s.value)} left")
    if usd := usd_to_finish(progress, session.tracks_of(job), session.billing):
        parts.append(f"~{units.dollars(usd.value)} to finish")
    return [(GAP.join(parts), "")]


def step_of_total(progress: Progress) -> str:
    """Write "1,240 of 9,000", or only the step if the total is unknown."""
    return f"{progress.step:,} of {progress.total_steps:,}" if progress.total_steps else f"{progress.step:,}"


def step_rate(steps_per_s: float) -> str:
    """Write a rate as "0.41 steps/s" or, if it is too slow for two decimals, as "25 s a step"."""
    if steps_per_s < 0.1:
        return f"{units.duration(1 / steps_per_s)} a step"
    return f"{units.three_digits(steps_per_s)} steps/s"
