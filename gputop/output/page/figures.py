"""The page's figures as JSON. docs/report.md describes it; its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.goodput import Ledger, Totals, billing_of
from gputop.advisor.marks import marks
from gputop.advisor.session import Session
from gputop.output.report import Json, report

SCHEMA = "gputop.page/1"


def _totals(sums: Totals) -> Json:
    def rounded(value: float | None, digits: int = 2) -> float | None:
        return None if value is None else round(value, digits)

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


def run_figures(name: str, session: Session, ledger: Ledger, notes: Sequence[str]) -> Json:
    return {
        "name": name,
        "simulated": session.origin.simulated,
        "billing": billing_of(session),
        **_totals(ledger.totals(session, session.tracks)),
        "gpus": [{"index": track.index, **_totals(ledger.totals(session, [track]))} for track in session.tracks],
        "marks": [mark._asdict() for mark in marks(session)],
        "report": report(session, notes),
    }


def page_figures(runs: Sequence[Json], output: str | None) -> Json:
    return {"schema": SCHEMA, "gputop": __version__, "output": output, "runs": runs}
