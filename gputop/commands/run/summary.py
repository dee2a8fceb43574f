"""The few lines that end `gputop run`: the steps, the GPUs, and what to act on."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.accounting.goodput import Ledger
from gputop.advisor.findings import Finding
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render import advice, chrome
from gputop.render.lines import Line, rule, stack
from gputop.render.pages.advice import MAX_WIDTH
from gputop.render.steps import steps_pane
from gputop.render.terminal import note_lines
from gputop.render.text_report.host import gpu_figures, job_line

JOBS_SHOWN, CARDS_SHOWN, TITLES_SHOWN = 4, 2, 4
LEAST_READINGS = 3  # the last is from after the job's end


def _to_act_on(session: Session) -> list[Finding]:
    """Each once, however often it came and went."""
    kept: dict[object, Finding] = {}
    for finding in advice.merged(session.findings.all):
        if finding.advice.actionable:
            kept.setdefault((finding.advice.rule, finding.job or finding.gpus[0]), finding)
    return sorted(kept.values(), key=lambda finding: not advice.is_worth_showing(finding))


def _advice(session: Session, jobs: Sequence[Job], width: int) -> list[Line]:
    findings = _to_act_on(session)
    if not findings:
        judged = any(job.settled or session.phase_of(job) == "steady" for job in jobs)
        return [[("Nothing to act on." if judged else "Too little steady work to advise on.", "dim")]]
    cards = [finding for finding in findings if advice.is_worth_showing(finding)][:CARDS_SHOWN] or findings[:1]
    titles = findings[len(cards) :][:TITLES_SHOWN]
    shown = f"{len(cards) + len(titles)} of {len(findings)}" * (len(cards) + len(titles) < len(findings))

    def whose(finding: Finding) -> str:
        job = session.job(finding.job)
        return job.root.label if job and len(jobs) > 1 else ""

    def card(finding: Finding) -> list[Line]:
        job = session.job(finding.job)
        return [*([job_line(job, width)] if job and whose(finding) else []), *advice.card(finding, session, width)]

    rest = [line for finding in titles for line in advice.summary(finding, width, [(whose(finding), "dim")])]
    return [rule("Advice", width, shown), *stack(*map(card, cards), rest).lines]


def run_summary(
    session: Session, ledger: Ledger, jobs: Sequence[Job], outcome: str, notes: Sequence[str], width: int
) -> list[Line]:
    width = min(width, MAX_WIDTH)
    if not jobs:
        return [[(" ".join([f"gputop: {outcome}.", *notes]), "")]]
    probed = [job for job in jobs if job.steps]
    latest = f"the last {JOBS_SHOWN} of {units.count(len(probed), 'job')}" * (len(probed) > JOBS_SHOWN)
    top = rule("gputop", width, ", ".join(filter(None, (latest, chrome.cost_of(session.tracks)))), value=outcome)
    steps = [
        [job_line(job, width), *steps_pane(session, job, width, live=False, brief=len(probed) > 1)]
        for job in probed[-JOBS_SHOWN:]
    ]
    watched = any(track.samples >= LEAST_READINGS for track in session.tracks)
    figures, goodput = gpu_figures(session, width, ledger) if watched else ([], [])
    body = stack(*steps, [*figures, *goodput], _advice(session, jobs, width), note_lines(notes, width))
    return [[], top, *body.lines]
