"""Results as text: one frame of the monitor, and the summary of a session with its advice."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.accounting.goodput import Ledger, Totals
from gputop.advisor.findings import choices
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render import chrome
from gputop.render.advice import advice_pane, merged
from gputop.render.gpu_table import gpu_table
from gputop.render.job_table import job_table, table_entries
from gputop.render.lines import Block, Line, fit, labelled, rule, stack, width_of
from gputop.render.pages.advice import MAX_WIDTH, all_advice
from gputop.render.pages.page import host_page
from gputop.render.steps import steps_pane
from gputop.render.terminal import note_lines, table
from gputop.render.text_report import totals
from gputop.render.verdict import verdict
from gputop.render.view import View

UNLIMITED_ROWS = 10**6
PROBED_JOBS_SHOWN = 8


def _servers(session: Session, width: int, live: bool) -> list[list[Line]]:
    past = () if live else (job.server for job in session.ended_jobs.values() if job.server)
    if not (logs := dict.fromkeys((*past, *session.shown_servers()))):
        return []
    from gputop.render.server import server_pane

    return [server_pane(session, log, min(width, MAX_WIDTH), live) for log in logs]


def frame(session: Session, view: View, notes: Sequence[str], width: int) -> list[Line]:
    tracks = session.tracks
    top = [
        *chrome.banner(session, view, width),
        chrome.title(session, tracks, host_page(session, Block()).subject, width),
    ]
    view.tree = True
    jobs = job_table(session, view, table_entries(session, view), width, UNLIMITED_ROWS)
    actionable = any(finding.advice.actionable for finding in session.findings.current)
    return stack(
        [*top, fit(verdict(session, tracks), width)],
        gpu_table(session, view, tracks, width, UNLIMITED_ROWS, None) if tracks else [],
        jobs,
        *(steps_pane(session, job, min(width, MAX_WIDTH), brief=True) for job in session.shown_jobs()),
        *_servers(session, width, live=True),
        advice_pane(session, [], width, UNLIMITED_ROWS) if actionable else [],
        note_lines(notes, width),
    ).lines


def _summary_row(track: GpuTrack, sums: Totals) -> list[str]:
    named = {name: seconds for name, seconds in track.seconds_in.items() if name != "unknown"}
    mostly = max(named, key=named.__getitem__, default=None)
    return [
        str(track.index),
        track.label if track.gpu.device.name else units.UNKNOWN,
        f"{mostly} {units.percent(100 * named[mostly] / (track.watched_s or 1))}" if mostly else units.UNKNOWN,
        units.percent(track.util_pct.value),
        units.size(track.memory_used_bytes_max),
        units.watts(track.power_w.value),
        totals.energy(sums),
        totals.cost(sums),
    ]


def _goodput(session: Session, sums: Totals, width: int) -> list[Line]:
    if sums.goodput_pct is None:
        return []
    spent = ", ".join(text for text in (totals.cost(sums), totals.energy(sums)) if text != units.UNKNOWN)
    rest = ", ".join(f"{totals.NAMES[use]} {units.percent(sums.pct(use))}" for use in totals.losses(sums))
    text = f"{totals.goodput(sums)} of {totals.gpu_hours(sums)} GPU-hours" + f" ({spent})" * bool(spent)
    return labelled([("Goodput  ", "dim")], text + f"; {rest}" * bool(rest), width)


def job_line(job: Job, width: int) -> Line:
    where = f"GPU {units.index_ranges(job.gpus)}, " if job.gpus else ""
    return fit([(f"{where}{job.root.label}  ", "dim"), (job.root.command or "", "")], width)


def gpu_figures(session: Session, width: int, ledger: Ledger | None) -> tuple[list[Line], list[Line]]:
    """The table of GPUs, and the goodput."""
    tracks = session.shown_tracks
    headings = ("GPU", "Name", "Mostly", "Mean util", "Peak memory", "Mean power", "Energy", "Cost")
    whole = ledger is not None or all(len(track.history.times) == track.samples for track in tracks)
    ledger = ledger or Ledger()
    rows = [_summary_row(track, ledger.totals(session, [track])) for track in tracks]
    goodput = _goodput(session, ledger.totals(session, tracks), min(width, MAX_WIDTH)) if whole else []
    figures = table(headings, rows, left=3) if tracks else []
    if figures and width_of(figures[0]) > width:  # the phase is the least missed
        figures = table([*headings[:2], *headings[3:]], [[*row[:2], *row[3:]] for row in rows], left=2)
    return figures, goodput


def summary(
    session: Session, notes: Sequence[str], width: int, heading: str | None = None, ledger: Ledger | None = None
) -> list[Line]:
    """A session that is longer than its history needs a `ledger` that followed it, or it has no goodput."""
    from gputop.render.choice_table import short_table  # and the predictor, which a single frame does not need

    watched = totals.watched(session.origin, session.duration_s)
    about = ", ".join(filter(None, (session.host.name, watched, chrome.cost_of(session.shown_tracks))))
    top = [*chrome.banner(session, View(), width), rule(heading or "Session", min(width, MAX_WIDTH), about)]
    jobs = {job.id: job for job in session.all_jobs if session.shows(job)}
    advised = {finding.job for finding in session.findings.all} | session.attached
    commands = [
        job_line(job, width) for job in jobs.values() if job.id in advised and job.root.command and not job.steps
    ]
    probed = [
        [job_line(job, width), *steps_pane(session, job, min(width, MAX_WIDTH), live=False)]
        for job in jobs.values()
        if job.steps
    ]
    figures, goodput = gpu_figures(session, width, ledger)
    ranked = choices(merged(finding for finding, _ in choices(session.findings.all)))
    tables = [short_table(session, finding, choice, min(width, MAX_WIDTH)) for finding, choice in ranked]
    advice = all_advice(session, width)
    inside = [*probed[-PROBED_JOBS_SHOWN:], *_servers(session, width, live=False)]
    notes = [*notes, *totals.whose_notes(session), *session.dropped_notes]
    if len(probed) > PROBED_JOBS_SHOWN:
        notes.append(f"The last {PROBED_JOBS_SHOWN} of {len(probed)} probed jobs are shown. --json has the others.")
    return stack([*top, *figures], goodput, commands, *inside, advice, *tables, note_lines(notes, width)).lines
