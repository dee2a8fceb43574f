"""What the page says of a job whose stacks were sampled."""

from gputop.advisor.session.job import Job
from gputop.commands.report.steps import Workload
from gputop.commands.report.tables import table_of
from gputop.render.profile import profile_summary

MAX_ROWS = 10


def profile_workload(job: Job, is_only_job: bool) -> Workload | None:
    """Return the table of the lines in which the job's main thread spent its time, or None if it has none."""
    summary = profile_summary(job, MAX_ROWS, live=False)
    if summary is None or not summary.rows:
        return None
    return Workload(
        title=summary.title if is_only_job else f"{summary.title}: pid {job.root.pid}",
        figures=[],
        throughput=None,
        hint=f"The shares are of all the time, from {summary.basis} of its stack.",
        setup={},
        lines=table_of({"Share": "number", "Line": "text", "In": "aside"}, [list(row) for row in summary.rows]),
    )
