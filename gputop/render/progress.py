"""A job's progress as text: one line for its page and the summaries, and a cell for the tables of jobs."""

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.progress import Progress, usd_to_finish
from gputop.advisor.session.session import Session
from gputop.render.lines import Line

GAP = "   "
ENDING_TEXTS = {"finished": "It finished", "cancelled": "It was cancelled", "unknown": "How it ended is unknown"}
NO_STEPS_AFTER_S = 15
NO_STEPS = "No steps seen in its output. If it prints them, start it with `python -u`."  # Python buffers a file's
PROGRESS_WIDTH = len("99%, ~59 min left")  # of a table's column


def progress_line(session: Session, job: Job) -> Line:
    """Return "Step 1,240 of 9,000   0.41 steps/s   ~5.3 h left   ~$15 to finish", without the parts that are unknown.

    It also says how a job ended that did not die, and why an attached job may show no steps. Otherwise it is empty.
    """
    parts = progress_parts(session, job)
    if job.ending and not job.ending.is_exiting and job.ending.ending in ENDING_TEXTS:
        parts.append(ENDING_TEXTS[job.ending.ending])
    if parts:
        return [(GAP.join(parts), "")]
    is_read_live = job.id in session.attached and job.ended_s is None and not (job.steps or job.server)
    has_waited = session.time_s - job.began_s >= NO_STEPS_AFTER_S
    return [(NO_STEPS, "dim")] if is_read_live and has_waited else []


def progress_parts(session: Session, job: Job) -> list[str]:
    """Return the job's step, rate, time left and cost to finish as texts, as far as they are known."""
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
    return parts


def step_of_total(progress: Progress) -> str:
    """Write "1,240 of 9,000", or only the step if the total is unknown."""
    return f"{progress.step:,} of {progress.total_steps:,}" if progress.total_steps else f"{progress.step:,}"


def step_rate(steps_per_s: float) -> str:
    """Write a rate as "0.41 steps/s" or, if it is too slow for two decimals, as "25 s a step"."""
    if steps_per_s < 0.1:
        return f"{units.duration(1 / steps_per_s)} a step"
    return f"{units.three_digits(steps_per_s)} steps/s"


def progress_summary(job: Job, is_hung: bool) -> str | None:
    """Write a job's progress for a table: "12%, 8 h left", "hung at 41%" or, with no total, "step 1.24k, 3.7/s"."""
    progress = job.progress
    if progress is None:
        return None
    done_pct, remaining_s = progress.done_pct, progress.remaining_s
    step = f"step {progress.step if progress.step < 1000 else units.large(progress.step)}"
    place = step if done_pct is None else f"{int(done_pct)}%"  # rounded down, so that 100% means done
    if is_hung:
        return f"hung at {place}"
    if progress.record.nan_since_step is not None:
        return f"{place}, NaN loss"
    if remaining_s:
        return f"{place}, ~{units.duration(remaining_s.value)} left"
    return f"{place}, {progress.steps_per_s:.3g}/s" if progress.steps_per_s and progress.steps_per_s < 999 else place


def hung_job_ids(session: Session) -> set[str | None]:
    """Return the ids of the jobs that are now reported as hung."""
    findings = session.findings.current
    return {finding.job for finding in findings if finding.advice.rule == "hang" and finding.advice.actionable}
