"""The summary that ends `gputop run`: the steps, the GPUs, and what to act on."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.accounting.goodput import HostLedger
from gputop.advisor.findings import Finding
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render import advice, chrome
from gputop.render.all_advice import MAX_WIDTH
from gputop.render.lines import Line, section_title, stack
from gputop.render.profile import SUMMARY_ROWS, profile_pane
from gputop.render.steps import steps_pane
from gputop.render.terminal import note_lines
from gputop.render.text_report.host import gpu_figures, job_line

JOBS_SHOWN, CARDS_SHOWN, TITLES_SHOWN = 4, 2, 4
MIN_READINGS = 3  # for a GPU's figures to be shown; the last is from after the job's end


def _actionable_findings(session: Session) -> list[Finding]:
    """Return the advice to act on, once for each rule and job (or GPU), however often it came and went.

    Optional trade-offs, such as renting a faster GPU, come last.
    """
    by_rule_and_job: dict[object, Finding] = {}
    for finding in advice.merge_alike(session.findings.all):
        if finding.advice.actionable:
            by_rule_and_job.setdefault((finding.advice.rule, finding.job or finding.gpus[0]), finding)
    return sorted(by_rule_and_job.values(), key=lambda finding: not advice.is_worth_showing(finding))


def _advice_lines(session: Session, jobs: Sequence[Job], width: int) -> list[Line]:
    """Return the first pieces of advice in full and the next few as titles, or a line that says why there are none."""
    findings = _actionable_findings(session)
    if not findings:
        had_steady_work = any(job.settled or session.phase_of(job) == "steady" for job in jobs)
        return [[("Nothing to act on." if had_steady_work else "Too little steady work to advise on.", "dim")]]
    in_full = [finding for finding in findings if advice.is_worth_showing(finding)][:CARDS_SHOWN] or findings[:1]
    as_titles = findings[len(in_full) : len(in_full) + TITLES_SHOWN]
    shown_count = len(in_full) + len(as_titles)
    heading = section_title("Advice", width, f"{shown_count} of {len(findings)}" if shown_count < len(findings) else "")
    with_job_names = len(jobs) > 1
    cards = [_card_lines(session, finding, with_job_names, width) for finding in in_full]
    titles = [line for finding in as_titles for line in _title_lines(session, finding, with_job_names, width)]
    return [heading, *stack(*cards, titles).lines]


def _card_lines(session: Session, finding: Finding, with_job_name: bool, width: int) -> list[Line]:
    """Return a piece of advice in full, under a line for its job if `with_job_name` is set."""
    job, card = session.job(finding.job), advice.card(finding, session, width)
    return [job_line(job, width), *card] if job and with_job_name else card


def _title_lines(session: Session, finding: Finding, with_job_name: bool, width: int) -> list[Line]:
    """Return the title of a piece of advice, with its job's name if `with_job_name` is set."""
    job = session.job(finding.job)
    return advice.summary(finding, width, [(job.root.label if job and with_job_name else "", "dim")])


def _heading(session: Session, timed_job_count: int, outcome: str, width: int) -> Line:
    """Return the summary's first line: how the command ended, whether jobs are left out, and what the run cost."""
    left_out = f"the last {JOBS_SHOWN} of {units.count(timed_job_count, 'job')}" if timed_job_count > JOBS_SHOWN else ""
    return section_title(
        "gputop", width, ", ".join(filter(None, (left_out, chrome.cost_of(session.tracks)))), value=outcome
    )


def run_summary(
    session: Session, ledger: HostLedger, jobs: Sequence[Job], outcome: str, notes: Sequence[str], width: int
) -> list[Line]:
    """Return the summary of the command's jobs, or a single line if it had none. `outcome` says how it ended."""
    width = min(width, MAX_WIDTH)
    if not jobs:
        return [[(" ".join([f"gputop: {outcome}.", *notes]), "")]]
    timed_jobs = [job for job in jobs if job.steps]
    step_sections = [
        [
            job_line(job, width),
            *steps_pane(session, job, width, live=False, brief=len(timed_jobs) > 1),
            *(profile_pane(session, job, width, SUMMARY_ROWS, live=False) if len(timed_jobs) == 1 else ()),
        ]
        for job in timed_jobs[-JOBS_SHOWN:]
    ]
    has_gpu_readings = any(track.samples >= MIN_READINGS for track in session.tracks)
    figures, goodput = gpu_figures(session, width, ledger) if has_gpu_readings else ([], [])
    body = stack(*step_sections, [*figures, *goodput], _advice_lines(session, jobs, width), note_lines(notes, width))
    return [[], _heading(session, len(timed_jobs), outcome, width), *body.lines]
