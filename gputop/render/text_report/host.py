"""One host as text: a single frame of the monitor, and the summary of a session with its advice."""

from collections.abc import Iterable, Sequence

from gputop import units
from gputop.advisor.accounting.goodput import HostLedger, Totals
from gputop.advisor.advice import at_least
from gputop.advisor.findings import choices
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render import chrome
from gputop.render.advice import advice_pane, merge_alike
from gputop.render.all_advice import MAX_WIDTH, all_advice
from gputop.render.gpu_table import gpu_table
from gputop.render.job_table import job_table, table_entries
from gputop.render.lines import Line, fit_to_width, section_title, stack, wrap_beside_label
from gputop.render.profile import SUMMARY_ROWS, profile_pane
from gputop.render.progress import progress_line
from gputop.render.settings import settings_pane
from gputop.render.steps import steps_pane
from gputop.render.table import text_table
from gputop.render.terminal import note_lines
from gputop.render.text_report import totals
from gputop.render.text_report.short_advice import short_advice
from gputop.render.verdict import verdict
from gputop.render.view import View

UNLIMITED_ROWS = 10**6
PROBED_JOBS_SHOWN = 8
SUMMARY_LINES = 60  # without --verbose, the advice is shortened to keep the summary within this
MIN_ADVICE_LINES, MAX_ADVICE_LINES = 28, 45  # the limits of that shortening, however long or short the rest is
COVERED_SHARE = 0.9  # if the readings cover less of a session, its heading says so
FEW_JOBS = 3  # without --verbose, more jobs than this get one line each, and fewer details of their steps
MOSTLY_IDLE_SHARE = 0.5  # a GPU that worked for less of the time also gets figures for just that part
GPU_HEADINGS = ("GPU", "Name", "Mostly", "Mean util", "Peak memory", "Mean power", "Energy", "Cost")


def _server_panes(session: Session, width: int, live: bool) -> list[list[Line]]:
    """Return a pane for each inference server. Unless `live`, the servers that have ended are included."""
    ended = [] if live else [job.server for job in session.ended_jobs.values() if job.server]
    logs = dict.fromkeys((*ended, *session.shown_servers()))
    if not logs:
        return []
    from gputop.render.server import server_pane  # only a session with servers pays for this import

    return [server_pane(session, log, min(width, MAX_WIDTH), live) for log in logs]


def frame(session: Session, view: View, notes: Sequence[str], width: int) -> list[Line]:
    """Return the monitor's overview as text of any height, with every job unfolded, for `gputop -1`."""
    tracks = session.tracks
    top = [
        *chrome.banner(session, view, width),
        chrome.title(session, tracks, chrome.host_name_and_gpus(session), width),
    ]
    view.tree = True
    jobs = job_table(session, view, table_entries(session, view), width, UNLIMITED_ROWS)
    has_advice = any(finding.advice.actionable for finding in session.findings.current)
    return stack(
        [*top, fit_to_width(verdict(session, tracks), width)],
        gpu_table(session, view, tracks, width, UNLIMITED_ROWS, None) if tracks else [],
        jobs,
        *(steps_pane(session, job, min(width, MAX_WIDTH), brief=True) for job in session.shown_jobs()),
        *_server_panes(session, width, live=True),
        advice_pane(session, [], width, UNLIMITED_ROWS) if has_advice else [],
        note_lines(notes, width),
    ).lines


def _main_phase(track: GpuTrack) -> str:
    """Write the kind of load under which a GPU spent the most time, with its share, such as "steady 92%"."""
    seconds_by_phase = {phase: seconds for phase, seconds in track.seconds_in.items() if phase != "unknown"}
    if not seconds_by_phase:
        return units.UNKNOWN
    phase = max(seconds_by_phase, key=seconds_by_phase.__getitem__)
    return f"{phase} {units.percent(100 * seconds_by_phase[phase] / (track.watched_s or 1))}"


def _gpu_row(track: GpuTrack, sums: Totals) -> list[str]:
    """Return a GPU's cells under `GPU_HEADINGS`."""
    return [
        str(track.index),
        track.label if track.gpu.device.name else units.UNKNOWN,
        _main_phase(track),
        units.percent(track.util_pct.value),
        units.size(track.memory_used_bytes_max),
        units.watts(track.power_w.value),
        totals.energy(sums),
        totals.cost(sums),
    ]


def _goodput_lines(sums: Totals, gpu_count: int, width: int) -> list[Line]:
    """Say how the GPU time was spent, such as "Busy 55% of 24 s ($0.03, 2.1 Wh); gaps in the work 45%"."""
    if sums.goodput_pct is None:
        return []
    text = f"{totals.goodput(sums)} of {totals.gpu_time(sums, gpu_count)}"
    if spent := ", ".join(amount for amount in (totals.cost(sums), totals.energy(sums)) if amount != units.UNKNOWN):
        text += f" ({spent})"
    if losses := ", ".join(f"{totals.NAMES[use]} {units.percent(sums.pct(use))}" for use in totals.losses(sums)):
        text += f"; {losses}"
    return wrap_beside_label([("Busy ", "dim")], text, width)


def _busy_stretch_lines(session: Session, width: int) -> list[Line]:
    """Give the figures of each mostly idle GPU for the time in which it worked, since its means say little."""
    lines: list[Line] = []
    for track in session.shown_tracks:
        busy = track.busy
        share = busy.util_pct.count / (track.util_pct.count or 1)
        if busy.util_pct.count > 1 and share < MOSTLY_IDLE_SHARE:
            length = units.length(share * track.watched_s, session.origin.interval_unknown)
            power = f" and {units.watts(busy.power_w.value)}" if busy.power_w.count else ""
            text = f"worked for ~{length}, at a mean of {units.percent(busy.util_pct.value)} utilization{power}"
            lines += wrap_beside_label([(f"GPU {track.index} ", "dim")], text, width)
    return lines


def job_line(job: Job, width: int) -> Line:
    """Return one line that names a job: its GPUs, its label and its command."""
    gpus = f"GPU {units.index_ranges(job.gpus)}, " if job.gpus else ""
    return fit_to_width([(f"{gpus}{job.root.label}  ", "dim"), (job.root.command or "", "")], width)


def gpu_figures(session: Session, width: int, ledger: HostLedger | None) -> tuple[list[Line], list[Line]]:
    """Return the table of each GPU's totals, and the line on how busy they were.

    A `ledger` has added up the GPUs' time as the samples arrived. Without one, only the readings still in memory can be
    counted, so the line is left out if older ones have been dropped.
    """
    tracks = session.shown_tracks
    if not tracks:
        return [], []
    knows_whole_session = ledger is not None or all(len(track.history.times) == track.samples for track in tracks)
    ledger = ledger or HostLedger()
    rows = [_gpu_row(track, ledger.totals(session, [track])) for track in tracks]
    headings: Sequence[str] = GPU_HEADINGS
    if all(row[-1] == units.UNKNOWN for row in rows):  # nobody pays by the hour, or no price is known
        headings, rows = headings[:-1], [row[:-1] for row in rows]
    table = text_table(headings, rows, left=3, width=width, priorities={GPU_HEADINGS.index("Mostly"): 1})
    prose_width = min(width, MAX_WIDTH)
    goodput = _goodput_lines(ledger.totals(session, tracks), len(tracks), prose_width) if knows_whole_session else []
    return table, [*goodput, *_busy_stretch_lines(session, prose_width)]


def job_heading(session: Session, job: Job, width: int) -> list[Line]:
    """Return the line that names a job and, if its output shows steps, one with its progress."""
    progress = progress_line(session, job)
    return [job_line(job, width), *([fit_to_width(progress, width)] if progress else [])]


def _command_lines(session: Session, jobs: Iterable[Job], width: int, verbose: bool) -> list[Line]:
    """Return a line with the command of each job that has advice or progress, or that the user chose by pid.

    Jobs whose steps were timed are left out, because their commands are printed above their step timings.
    Unless `verbose`, so are the ended jobs of a long list that had no warning.
    """
    job_ids = {finding.job for finding in session.findings.all} | session.attached
    listed = [job for job in jobs if job.id in job_ids or (job.progress and job.ended_s is None)]
    listed = [job for job in listed if job.root.command and not job.steps]
    if verbose or len(listed) <= FEW_JOBS:
        return [line for job in listed for line in job_heading(session, job, width)]
    warned = {finding.job for finding in session.findings.all if at_least(finding.advice.severity, "warning")}
    return [job_line(job, width) for job in listed if job.ended_s is None or job.id in warned]


def _choice_tables(session: Session, width: int) -> list[list[Line]]:
    """Return a table of the best few GPUs for each job whose GPUs were compared. Equal advice shares one table."""
    from gputop.render.choice_table import short_table  # slow to import, and a single frame does not need it

    findings = merge_alike(finding for finding, _ in choices(session.findings.all))
    return [short_table(session, finding, choice, width) for finding, choice in choices(findings)]


def _time_watched(session: Session) -> str:
    """Write how long the session lasted and, if the readings cover much less than that, how much they cover."""
    whole = totals.watched(session.origin, session.duration_s)
    covered_s = max((track.watched_s for track in session.tracks), default=session.duration_s)
    has_breaks = covered_s < COVERED_SHARE * session.duration_s and not session.origin.interval_unknown
    return f"{units.duration(covered_s)} of readings over {whole}" if has_breaks else whole


def summary(
    session: Session, notes: Sequence[str], width: int, heading: str | None = None, verbose: bool = False
) -> list[Line]:
    """Return the summary of all the time that one host was watched: its GPUs' totals, its jobs, its advice, and notes.

    With `verbose` it has every finding in full, and the tables of other GPUs.
    """
    prose_width = min(width, MAX_WIDTH)
    about = ", ".join(filter(None, (session.host.name, _time_watched(session), chrome.cost_of(session.shown_tracks))))
    top = [*chrome.banner(session, View(), width), section_title(heading or "Session", prose_width, about)]
    gpus, goodput = gpu_figures(session, width, ledger=None)
    jobs = {job.id: job for job in session.all_jobs if session.shows(job)}.values()
    timed_jobs = [job for job in jobs if job.steps]
    is_brief = len(timed_jobs) > FEW_JOBS and not verbose
    step_panes = [
        [*job_heading(session, job, width), *steps_pane(session, job, prose_width, live=False, brief=is_brief)]
        for job in timed_jobs[-PROBED_JOBS_SHOWN:]
    ]
    notes = [*notes, *totals.user_filter_notes(session), *session.dropped_notes]
    if len(timed_jobs) > PROBED_JOBS_SHOWN:
        notes.append(f"The last {PROBED_JOBS_SHOWN} of {len(timed_jobs)} probed jobs are shown. --json has the others.")
    figures = stack(
        [*top, *gpus],
        goodput,
        _command_lines(session, jobs, width, verbose),
        *(settings_pane(session, job, prose_width) for job in jobs if job.id in session.attached and not job.steps),
        *step_panes,
        *(profile_pane(session, job, prose_width, SUMMARY_ROWS, live=False) for job in jobs),
        *_server_panes(session, width, live=False),
    )
    last_lines = note_lines(notes, width)
    if verbose:
        return stack(figures, all_advice(session, width), *_choice_tables(session, prose_width), last_lines).lines
    room = SUMMARY_LINES - len(stack(figures, last_lines).lines) - 1
    advice = short_advice(session, prose_width, min(max(room, MIN_ADVICE_LINES), MAX_ADVICE_LINES))
    return stack(figures, advice, last_lines).lines
