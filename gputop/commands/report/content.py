"""What the page says of each run, as plain text and numbers. The templates lay it out, and escape all of it."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.categories import CATEGORIES, Category
from gputop.advisor.accounting.goodput import HostLedger, Totals
from gputop.advisor.serving.log import ServerLog
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import StepLog
from gputop.advisor.session.track import GpuTrack
from gputop.commands.report import summary
from gputop.commands.report.advice import MAX_CARDS, Card, Verdict, advice_cards, remark_cards, verdict
from gputop.commands.report.charts import Chart, HoverArea, gpu_charts, phase_band
from gputop.commands.report.events import MAX_EVENTS, Event, events_of
from gputop.commands.report.profile import profile_workload
from gputop.commands.report.series import HostSeries
from gputop.commands.report.server import cache_charts, server_workload
from gputop.commands.report.steps import Workload, probed_workload, step_charts
from gputop.commands.report.tables import BarSegment, ColumnKind, Figure, Table, bar_segments, table_of
from gputop.commands.report.time_axis import TimeAxis
from gputop.render.job_settings import COMMIT_DIGITS
from gputop.render.progress import progress_parts
from gputop.render.text_report import totals

MAX_JOBS = 50
MAX_WORKLOADS = 10  # of probed jobs, and again of servers
_USE_MEANINGS: dict[Category, str] = {
    "productive": "at work, in a steady phase or a changing one",
    "gaps": "a job ran, but gave the GPU nothing to do",
    "paused": "as for checkpoints and evaluations",
    "stalled": "at 100% but low power: waiting for another rank",
    "warming": "loading, compiling and allocating",
    "idle": "no work",
    "lost": "the GPU could not be read",
    "unknown": "too few readings, or none of utilization",
}
_USE_COLUMNS: dict[str, ColumnKind] = {
    "Time": "text",
    "Share": "number",
    "GPU-hours": "number",
    "Cost": "number",
    "Meaning": "aside",
}
_GPU_COLUMNS: dict[str, ColumnKind] = {
    "GPU": "text",
    "Name": "text",
    **dict.fromkeys(("Goodput", "Mean util", "Peak memory", "Mean power", "Energy", "Cost"), "number"),
}
_JOB_COLUMNS: dict[str, ColumnKind] = {
    **dict.fromkeys(("GPU", "PID", "User", "From", "Until", "Progress", "Commit"), "text"),
    "Command": "code",
}
_OVERVIEW_FIGURES = ("Goodput", "GPU-hours", "Energy", "Cost")  # by their names in a section
_OVERVIEW_COLUMNS: dict[str, ColumnKind] = {
    "Run": "link",
    **dict.fromkeys(("Throughput", *_OVERVIEW_FIGURES), "number"),
    "GPUs": "text",
    "Verdict": "long",
}


class Section(NamedTuple):
    """Everything that the page shows of one run, which is one host of one recording."""

    name: str
    simulated: str | None  # what the simulation is of, if it is one
    verdict: Verdict
    figures: list[Figure]
    facts: list[summary.Fact]
    gpu_models: str
    uses: Table  # where the GPU time went
    segments: list[BarSegment]  # one for each row of `uses`
    workloads: list[Workload]
    advice: list[Card]
    remarks: list[Card]
    ticks: list[tuple[float, str]]
    bands: dict[int, list[HoverArea]]  # the phases, by GPU
    charts: list[Chart]
    events: list[Event]
    gpus: Table
    jobs: Table
    notes: list[str]


def _uses_table_and_bar(gpu_totals: Totals, hidden_columns: Sequence[str]) -> tuple[Table, list[BarSegment]]:
    """Return where the GPU time went, as a table and a stacked bar.

    Each category of use (productive, idle, paused...) that took a notable share gets a row and a segment.
    """
    shares = {use: pct for use in CATEGORIES if (pct := gpu_totals.pct(use) or 0) >= totals.NOTABLE_PCT}
    rows = [
        [
            totals.NAMES[use].capitalize(),
            units.percent(pct),
            totals.gpu_hours(gpu_totals, use),
            totals.cost(gpu_totals, use),
            _USE_MEANINGS[use],
        ]
        for use, pct in shares.items()
    ]
    return table_of(_USE_COLUMNS, rows, hidden_columns), bar_segments(shares.items())


def _gpu_row(track: GpuTrack, gpu_totals: Totals) -> list[str]:
    """Return a GPU's cells under `_GPU_COLUMNS`."""
    return [
        str(track.index),
        track.label if track.gpu.status == "ok" else f"{track.label} ({track.gpu.status})",
        totals.goodput(gpu_totals),
        units.percent(track.util_pct.value),
        units.size(track.memory_used_bytes_max),
        units.watts(track.power_w.value),
        totals.energy(gpu_totals),
        totals.cost(gpu_totals),
    ]


def _job_row(session: Session, job: Job, axis: TimeAxis, full_commands: bool) -> list[str]:
    """Return a job's cells under `_JOB_COLUMNS`."""
    return [
        units.index_ranges(sorted(job.gpus_used)),
        str(job.root.known_pid or job.root.label),
        job.root.user or units.UNKNOWN,
        axis.words(job.began_s),
        "the end" if job.ended_s is None else axis.words(job.ended_s),
        ", ".join(progress_parts(session, job)) or units.UNKNOWN,
        (summary.git_commit(job) or units.UNKNOWN)[:COMMIT_DIGITS],
        summary.shared_command(job, full_commands) or units.UNKNOWN,
    ]


def _jobs_table(session: Session, jobs: Sequence[Job], axis: TimeAxis, full_commands: bool) -> Table:
    """Return the table of the `MAX_JOBS` jobs that ran longest, in the order in which they began."""
    longest = sorted(jobs, key=lambda job: (job.ended_s or session.time_s) - job.began_s, reverse=True)[:MAX_JOBS]
    rows = [_job_row(session, job, axis, full_commands) for job in sorted(longest, key=lambda job: job.began_s)]
    hidden_columns = []
    if not any(map(summary.git_commit, jobs)):
        hidden_columns.append("Commit")
    if not any(job.progress for job in jobs):
        hidden_columns.append("Progress")
    if not session.shown_tracks:
        hidden_columns.append("GPU")
    return table_of(_JOB_COLUMNS, rows, hidden_columns)


def _left_out_notes(session: Session, jobs: Sequence[Job], advice_count: int, event_count: int) -> list[str]:
    """Return a note for each list that the page cuts short: advice, events, jobs with step timings, and all jobs."""
    at_least = "at least " if session.dropped_notes else ""  # a long session has already dropped its oldest
    notes = [
        f"Of {at_least}{count:,} {items}, the {limit} {kept} are shown."
        for count, limit, items, kept in (
            (advice_count, MAX_CARDS, "items of advice", "most severe"),
            (event_count, MAX_EVENTS, "events", "most severe"),
            (sum(1 for job in jobs if job.steps), MAX_WORKLOADS, "probed jobs", "longest"),
        )
        if count > limit
    ]
    if session.jobs_dropped:
        shown = f"the {min(len(jobs), MAX_JOBS)} longest of the most recent"
        notes.append(f"Of {len(jobs) + session.jobs_dropped:,} jobs, {shown} are shown. --until shows earlier ones.")
    elif len(jobs) > MAX_JOBS:
        notes.append(f"Of {len(jobs):,} jobs, the {MAX_JOBS} longest are shown.")
    return notes


def shown_jobs(session: Session) -> list[Job]:
    """Return the jobs that the user asked to see, those that have ended included."""
    return list(filter(session.shows, session.all_jobs))


def _longest_probed(jobs: Sequence[Job]) -> list[tuple[Job, StepLog]]:
    """Return the `MAX_WORKLOADS` jobs whose steps were timed for longest, with their steps, in the given order."""
    timed_jobs = [(job, job.steps) for job in jobs if job.steps]
    longest = sorted((log for _, log in timed_jobs), key=lambda log: log.most("timed_s") or 0, reverse=True)[
        :MAX_WORKLOADS
    ]
    return [(job, log) for job, log in timed_jobs if log in longest]


def _latest_servers(session: Session, jobs: Sequence[Job]) -> list[ServerLog]:
    """Return the last `MAX_WORKLOADS` inference servers of the session, those of ended jobs included."""
    servers = [*(job.server for job in jobs if job.server), *session.shown_servers()]
    return list(dict.fromkeys(servers))[-MAX_WORKLOADS:]


def _workloads_and_charts(
    session: Session, jobs: Sequence[Job], series: HostSeries, axis: TimeAxis, full_commands: bool
) -> tuple[list[Workload], list[Chart]]:
    """Return the description and the charts of each job whose steps were timed, and of each inference server."""
    workloads: list[Workload] = []
    charts: list[Chart] = []
    is_only_job = len(jobs) == 1
    for job, log in _longest_probed(jobs):
        command = None if is_only_job else summary.shared_command(job, full_commands)
        workloads.append(probed_workload(session, job, log, command))
        charts += step_charts(series.steps, job, axis, is_only_job)
    workloads += list(filter(None, (profile_workload(job, is_only_job) for job in jobs)))[-MAX_WORKLOADS:]
    servers = _latest_servers(session, jobs)
    for server in servers:
        workloads.append(server_workload(session, server))
        charts += cache_charts(session, server, axis, is_only_server=len(servers) == 1)
    return workloads, charts


def section(
    name: str,
    session: Session,
    series: HostSeries,
    ledger: HostLedger,
    notes: Sequence[str],
    full_commands: bool = False,
) -> Section:
    """Return the page's section on one host of a recording that has been read to its end.

    `series` (the data for the charts) and `ledger` (the account of where GPU time went) must have been given every
    sample.
    """
    tracks, jobs, axis = session.shown_tracks, shown_jobs(session), TimeAxis(session)
    gpu_totals = ledger.totals(session, tracks)  # this also passes the GPUs' final phases of work on to `series`
    series.flush()
    hidden_columns = () if session.billing == "rented" and gpu_totals.usd is not None else ("Cost",)
    uses, segments = _uses_table_and_bar(gpu_totals, hidden_columns)
    workloads, workload_charts = _workloads_and_charts(session, jobs, series, axis, full_commands)
    advice = advice_cards(session, axis)
    events, event_count = events_of(session, axis)
    return Section(
        name=name,
        simulated=(session.origin.about or "Nothing here is a measurement.") if session.origin.simulated else None,
        verdict=verdict(session, gpu_totals),
        figures=summary.headline_figures(session, gpu_totals),
        facts=summary.facts_of(session, axis, jobs, full_commands),
        gpu_models=summary.gpu_models(session),
        uses=uses,
        segments=segments,
        workloads=workloads,
        advice=advice[:MAX_CARDS],
        remarks=remark_cards(session, axis)[:MAX_CARDS],
        ticks=axis.ticks,
        bands={track.index: phase_band(series, track.index, axis) for track in tracks},
        charts=[*workload_charts, *gpu_charts(session, series, axis)],
        events=events,
        gpus=table_of(
            _GPU_COLUMNS, [_gpu_row(track, ledger.totals(session, [track])) for track in tracks], hidden_columns
        ),
        jobs=_jobs_table(session, jobs, axis, full_commands),
        notes=[
            *notes,
            *totals.user_filter_notes(session),
            *summary.assumption_notes(session, gpu_totals),
            *_left_out_notes(session, jobs, len(advice), event_count),
        ],
    )


def _overview_row(run: Section) -> list[str]:
    """Return a run's cells under `_OVERVIEW_COLUMNS`. Throughput is given only if it has exactly one job or server."""
    values = {figure.name: figure.value for figure in run.figures}
    throughputs = [workload.throughput for workload in run.workloads if workload.throughput]
    return [
        f"{run.name} (simulated)" if run.simulated else run.name,
        throughputs[0] if len(throughputs) == 1 else units.UNKNOWN,
        *(values.get(name, units.UNKNOWN) for name in _OVERVIEW_FIGURES),
        run.gpu_models or units.UNKNOWN,
        run.verdict.text,
    ]


def overview(sections: Sequence[Section]) -> Table:
    """Return the table that compares several runs, without the columns that are unknown for all of them."""
    rows = [_overview_row(run) for run in sections]
    empty_columns = [heading for heading, *cells in zip(_OVERVIEW_COLUMNS, *rows) if set(cells) == {units.UNKNOWN}]
    return table_of(_OVERVIEW_COLUMNS, rows, empty_columns)
