"""The page's figures as JSON. docs/report.md describes it; its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.goodput import Ledger, Totals, billing_of
from gputop.advisor.job import Job
from gputop.advisor.marks import marks
from gputop.advisor.progress import Progress, all_ranks_factor
from gputop.advisor.session import Session
from gputop.output.json_values import Json, rounded, significant
from gputop.output.page.content import shown_jobs
from gputop.output.report import report

SCHEMA = "gputop.page/1"


def _totals(sums: Totals) -> Json:
    return {
        "goodput_pct": rounded(sums.goodput_pct),
        "gpu_s": rounded(sums.gpu_s),
        "cost_usd": rounded(sums.usd, 4),
        "energy_j": rounded(sums.energy_j),
        "estimated": sorted(sums.estimated),
        "partial": sorted(sums.partial),
        "uses": {
            use: {"gpu_s": rounded(gpu_s), "cost_usd": rounded(usd, 4)} for use, (gpu_s, usd) in sums.uses.items()
        },
    }


def _throughput(job: Job, progress: Progress) -> Json:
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


def run_figures(name: str, session: Session, ledger: Ledger, progress: Progress, notes: Sequence[str]) -> Json:
    jobs = shown_jobs(session)
    return {
        "name": name,
        "simulated": session.origin.simulated,
        "billing": billing_of(session),
        **_totals(ledger.totals(session, session.tracks)),
        "gpus": [{"index": track.index, **_totals(ledger.totals(session, [track]))} for track in session.tracks],
        "throughput": [_throughput(job, progress) for job in jobs if job.steps],
        "marks": [mark._asdict() for mark in marks(session)],
        "report": report(session, notes),
    }


def page_figures(runs: Sequence[Json], output: str | None) -> Json:
    return {"schema": SCHEMA, "gputop": __version__, "output": output, "runs": runs}
