"""The page's figures as JSON, for `gputop report --json`. Its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.accounting.goodput import HostLedger, Totals
from gputop.advisor.session.job import Job
from gputop.advisor.session.marks import marks
from gputop.advisor.session.session import Session
from gputop.advisor.session.step_history import StepHistory, StepTotals, all_ranks_factor
from gputop.commands.report.content import shown_jobs
from gputop.privacy.command_summary import shared_form
from gputop.render.json_report.host import mark_json, report
from gputop.render.json_values import Json, rounded, significant

SCHEMA = "gputop.page/1"


def _totals(gpu_totals: Totals) -> Json:
    """Give the goodput, time, cost and energy of some GPUs, and their time and cost by use (productive, idle...)."""
    return {
        "goodput_pct": rounded(gpu_totals.goodput_pct),
        "gpu_s": rounded(gpu_totals.gpu_s) if gpu_totals.is_timed else None,
        "cost_usd": rounded(gpu_totals.usd, 4),
        "energy_j": rounded(gpu_totals.energy_j),
        "estimated": sorted(gpu_totals.estimated),
        "partial": sorted(gpu_totals.partial),
        "uses": {
            use: {"gpu_s": rounded(gpu_s) if gpu_totals.is_timed else None, "cost_usd": rounded(usd, 4)}
            for use, (gpu_s, usd) in gpu_totals.uses.items()
        },
    }


def _period_speed(job: Job, period: StepTotals) -> Json:
    """Give a job's speed between two successive step reports. The rates are those of all its ranks together."""
    step = period.step

    def per_s(unit: str) -> float | None:
        per_step = getattr(step, unit)
        return None if per_step is None else round(all_ranks_factor(job, unit) * per_step / step.step_s, 3)

    return {
        "from_s": round(period.from_s, 3),
        "until_s": period.until_s,
        "step_s": significant(step.step_s),
        "data_wait_pct": rounded(step.pct(step.data_wait_s)),
        "samples_per_s": per_s("samples"),
        "tokens_per_s": per_s("tokens"),
    }


def _throughput(job: Job, progress: StepHistory) -> Json:
    """Give a job's speed over the course of the session. Each of "strides" is the period between two step reports."""
    return {
        "job": job.id,
        "pid": job.root.pid,
        "strides": [_period_speed(job, period) for period in progress.step_totals(job)],
    }


def run_figures(
    name: str, session: Session, ledger: HostLedger, progress: StepHistory, notes: Sequence[str], full_commands: bool
) -> Json:
    """Give the figures of one run, with its whole JSON report. Commands are summarized unless `full_commands`.

    `ledger` has accounted for the GPUs' time, and `progress` has the jobs' training steps. "marks" are the events on
    the run's timeline.
    """
    jobs, host_report = shown_jobs(session), report(session, notes)
    for entry in (*host_report["processes"], *host_report["jobs"]):
        entry["command"] = shared_form(entry["command"], full_commands)
    return {
        "name": name,
        "simulated": session.origin.simulated,
        "billing": session.billing,
        **_totals(ledger.totals(session, session.shown_tracks)),
        "gpus": [{"index": track.index, **_totals(ledger.totals(session, [track]))} for track in session.shown_tracks],
        "throughput": [_throughput(job, progress) for job in jobs if job.steps],
        "marks": [mark_json(mark, session) for mark in marks(session)],
        "report": host_report,
    }


def page_figures(runs: Sequence[Json], output: str | None) -> Json:
    """Return the whole JSON result. `output` is the file that the page was written to, if any."""
    return {"schema": SCHEMA, "gputop": __version__, "output": output, "runs": runs}
