"""The page's figures as JSON. docs/report.md describes it; its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.accounting.goodput import Ledger, Totals
from gputop.advisor.session.job import Job
from gputop.advisor.session.marks import marks
from gputop.advisor.session.progress import StepHistory, all_ranks_factor
from gputop.advisor.session.session import Session
from gputop.commands.report.content import shown_jobs
from gputop.privacy.command_summary import shared_form
from gputop.render.json_report.host import mark_json, report
from gputop.render.json_values import Json, rounded, significant

SCHEMA = "gputop.page/1"


def _totals(sums: Totals) -> Json:
    return {
        "goodput_pct": rounded(sums.goodput_pct),
        "gpu_s": rounded(sums.gpu_s) if sums.is_timed else None,
        "cost_usd": rounded(sums.usd, 4),
        "energy_j": rounded(sums.energy_j),
        "estimated": sorted(sums.estimated),
        "partial": sorted(sums.partial),
        "uses": {
            use: {"gpu_s": rounded(gpu_s) if sums.is_timed else None, "cost_usd": rounded(usd, 4)}
            for use, (gpu_s, usd) in sums.uses.items()
        },
    }


def _throughput(job: Job, progress: StepHistory) -> Json:
    factors = {unit: all_ranks_factor(job, unit) for unit in ("samples", "tokens")}
    strides = [
        {
            "from_s": round(from_s, 3),
            "until_s": until_s,
            "step_s": significant(step.step_s),
            "data_wait_pct": rounded(step.pct(step.data_wait_s)),
            **{
                f"{unit}_per_s": (count := getattr(step, unit)) and round(factor * count / step.step_s, 3)
                for unit, factor in factors.items()
            },
        }
        for from_s, until_s, step in progress.strides(job)
    ]
    return {"job": job.id, "pid": job.root.pid, "strides": strides}


def run_figures(
    name: str, session: Session, ledger: Ledger, progress: StepHistory, notes: Sequence[str], full_commands: bool
) -> Json:
    jobs, details = shown_jobs(session), report(session, notes)
    for entry in (*details["processes"], *details["jobs"]):
        entry["command"] = shared_form(entry["command"], full_commands)
    return {
        "name": name,
        "simulated": session.origin.simulated,
        "billing": session.billing,
        **_totals(ledger.totals(session, session.shown_tracks)),
        "gpus": [{"index": track.index, **_totals(ledger.totals(session, [track]))} for track in session.shown_tracks],
        "throughput": [_throughput(job, progress) for job in jobs if job.steps],
        "marks": [mark_json(mark, session) for mark in marks(session)],
        "report": details,
    }


def page_figures(runs: Sequence[Json], output: str | None) -> Json:
    return {"schema": SCHEMA, "gputop": __version__, "output": output, "runs": runs}
