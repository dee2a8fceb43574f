"""What the page says of one recording, as plain text and numbers. The templates lay it out, and escape all of it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputop import __version__, units
from gputop.advisor.accounting.goodput import USES, Ledger, Totals, Use
from gputop.advisor.session.history import Mean
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.commands.report import advice
from gputop.commands.report.charts import Axis, Chart, Spot, charts, phase_band
from gputop.commands.report.series import Series
from gputop.commands.report.server import cache_chart, served
from gputop.commands.report.steps import MOST_PROBED, Probed, probed, step_charts
from gputop.commands.report.tables import Figure, Slice, Table, table_of
from gputop.privacy.command_summary import shared_form
from gputop.render.lines import cut
from gputop.render.text_report import totals

MOST_JOBS = 50
HOLES_SHARE = 0.01  # of the session: less without readings is not worth a note
_MEANINGS: dict[Use, str] = {
    "productive": "at work, in a steady phase or a changing one",
    "gaps": "a job ran, but gave the GPU nothing to do",
    "paused": "as for checkpoints and evaluations",
    "stalled": "at 100% but low power: waiting for another rank",
    "warming": "loading, compiling and allocating",
    "idle": "no work",
    "lost": "the GPU could not be read",
    "unknown": "too few readings, or none of utilization",
}


class Section(NamedTuple):
    name: str
    simulated: str | None
    verdict: advice.Verdict
    figures: list[Figure]
    facts: dict[str, str]
    slices: list[Slice]  # one for each row of `uses`
    uses: Table
    probed: list[Probed]
    advice: list[advice.Card]
    checked: list[advice.Card]
    ticks: list[tuple[float, str]]
    bands: dict[int, list[Spot]]
    charts: list[Chart]
    events: list[advice.Event]
    gpus: Table
    jobs: Table
    notes: list[str]


def _price_basis(session: Session) -> str:
    prices = {track.price for track in session.shown_tracks if track.price}
    if not prices:
        return "no price is known: give --price" + " or --gpu" * any(
            not t.gpu.device.name for t in session.shown_tracks
        )
    whose = {"list price" if price.is_list_price else "your price" for price in prices}
    if len(prices) > 1:
        return "at " + " and ".join(f"{kind}s" for kind in sorted(whose))
    return f"at {units.dollars(prices.pop().usd_per_hour)} a GPU-hour, {whose.pop()}"


def _figures(session: Session, sums: Totals, billing: str) -> list[Figure]:
    if not session.shown_tracks or not sums.is_timed:
        return []
    basis = f"of the {'paid ' * (billing == 'rented')}GPU time"
    util = Mean(
        sum(t.util_pct.total for t in session.shown_tracks), sum(t.util_pct.count for t in session.shown_tracks)
    )
    if sums.goodput_pct is None:
        basis = "too little could be judged" if util.count else "utilization was not recorded"
    elif util.count:
        basis += f"; mean utilization {units.percent(util.value)}"
    source = "GPUs only, from " + ("readings of power" if "energy" in sums.estimated else "the driver's counter")
    longest_s = max(track.shown_s if session.users else track.watched_s for track in session.shown_tracks)
    watched = totals.watched(session.origin, longest_s)
    if sums.energy_j is None:
        source = "power was not recorded" if session.samples > 1 else "one reading spans no time"
    figures = [
        Figure("Goodput", totals.goodput(sums), basis),
        Figure("Cost", totals.cost(sums), _price_basis(session)),
        Figure("Energy", totals.energy(sums), source),
        Figure("GPU-hours", totals.gpu_hours(sums), f"{units.count(len(session.shown_tracks), 'GPU')} for {watched}"),
    ]
    return [figure for figure in figures if billing == "rented" or figure.name != "Cost"]


def _when(session: Session, axis: Axis) -> str:
    length = totals.watched(session.origin, session.duration_s) if session.samples > 1 else "one reading"
    if not axis.is_dated:
        return f"{length}, with no date" + "; the clock is assumed" * (axis.assumed and not axis.counts_readings)
    if not axis.has_date:
        from_time, to_time = (axis.dated(time_s, "%H:%M") for time_s in (session.began_s, session.time_s))
        return f"{from_time} to {to_time} by the clock of the log ({length}). Its date needs --date-order"
    began, ended = (axis.dated(time_s, "%F %H:%M") or "" for time_s in (session.began_s, session.time_s))
    hours, minutes = divmod(abs(session.host.utc_offset_s) // 60, 60)
    zone = "UTC" + f"{'-' if session.host.utc_offset_s < 0 else '+'}{hours:02}:{minutes:02}" * bool(hours or minutes)
    until = f" to {ended.removeprefix(began[:11])}" * (ended != began)
    return f"{began}{until} {'by the clock of the log' if session.origin.log_format else zone} ({length})"


def _facts(session: Session, axis: Axis, jobs: Sequence[Job], full_commands: bool) -> dict[str, str]:
    host, origin = session.host, session.origin
    models = Counter(track.label for track in session.shown_tracks)
    facts = {
        "When": _when(session, axis),
        "Host": host.name,
        "GPUs": ", ".join(f"{count} × {label}" for label, count in models.items()),
        "Driver": ", ".join(filter(None, (host.driver, host.cuda and f"CUDA {host.cuda}"))),
        "Command": _command(jobs[0], full_commands) if len(jobs) == 1 else None,
        "Commit": _commit(jobs[0]) if len(jobs) == 1 else None,
        "Slurm job": host.slurm_job,
        "Source": f"{origin.log_format} log" if origin.log_format else f"gputop {origin.recorded_by or __version__}",
    }
    return {name: text for name, text in facts.items() if text}


def _command(job: Job, in_full: bool) -> str:
    return cut(shared_form(job.root.command, in_full) or "", advice.MOST_CHARACTERS)


def _commit(job: Job) -> str | None:
    return next(filter(None, (process.git_commit for process in job.processes)), None)


def _uses(sums: Totals, dropped: Sequence[str]) -> tuple[list[Slice], Table]:
    slices, rows, left = [], [], 0.0
    for use in USES:
        if (pct := sums.pct(use) or 0) >= totals.NOTABLE_PCT:
            slices.append(Slice(use, round(left, 2), round(pct, 2)))
            amounts = units.percent(pct), totals.gpu_hours(sums, use), totals.cost(sums, use)
            rows.append([totals.NAMES[use].capitalize(), *amounts, _MEANINGS[use]])
            left += pct
    columns = {"Time": "text", "Share": "number", "GPU-hours": "number", "Cost": "number", "Meaning": "aside"}
    return slices, table_of(columns, rows, dropped)


def _gpu_row(track: GpuTrack, sums: Totals) -> list[str]:
    return [
        str(track.index),
        track.label + f" ({track.gpu.status})" * (track.gpu.status != "ok"),
        totals.goodput(sums),
        units.percent(track.util_pct.value),
        units.size(track.memory_used_bytes_max),
        units.watts(track.power_w.value),
        totals.energy(sums),
        totals.cost(sums),
    ]


def _jobs(session: Session, jobs: Sequence[Job], axis: Axis, full_commands: bool) -> Table:
    longest = sorted(jobs, key=lambda job: job.began_s - (job.ended_s or session.time_s))[:MOST_JOBS]
    rows = [
        [
            units.index_ranges(sorted(job.gpus_used)),
            str(job.root.known_pid or job.root.label),
            job.root.user or units.UNKNOWN,
            axis.words(job.began_s),
            "the end" if job.ended_s is None else axis.words(job.ended_s),
            (_commit(job) or units.UNKNOWN)[:12],
            _command(job, full_commands) or units.UNKNOWN,
        ]
        for job in sorted(longest, key=lambda job: job.began_s)
    ]
    columns = dict.fromkeys(("GPU", "PID", "User", "From", "Until", "Commit"), "text") | {"Command": "code"}
    shown = {"Commit": any(map(_commit, jobs)), "GPU": session.shown_tracks}
    return table_of(columns, rows, [heading for heading, known in shown.items() if not known])


def _assumptions(session: Session, sums: Totals, billing: str) -> list[str]:
    tracks, notes = session.shown_tracks, []
    whole_s = session.duration_s * len(tracks)
    if sums.is_timed and not session.users and whole_s - sums.gpu_s > HOLES_SHARE * whole_s:
        missing = units.percent(100 * (1 - sums.gpu_s / whole_s))
        notes.append(f"{missing} of the period has no readings. Time, cost, energy and goodput leave that part out.")
    if billing != "rented":
        notes.append(
            f"Billing is taken to be '{billing}', so no cost is shown. --price, or billing in the config, changes that."
        )
    elif dates := [track.price.date for track in tracks if track.price and track.price.date and sums.is_timed]:
        notes.append(f"List prices are on-demand medians from {min(dates)} on. --price gives your own.")
    if billing == "rented" and sums.usd is not None and "cost" in sums.partial:
        notes.append(
            f"{units.gpus_are(t.index for t in tracks if not t.price)} left out of the cost, for want of a price."
        )
    if sums.energy_j is not None and "energy" in sums.partial:
        unread = units.gpus_are(track.index for track in tracks if track.energy_j is None)
        notes.append(f"{unread} left out of the energy, for want of readings.")
    return notes


def _left_out_notes(session: Session, items: int, events: int, jobs: int, probed_jobs: int) -> list[str]:
    """Take how many of each the session has kept. A long one has dropped its oldest, so it had "at least" as many."""
    at_least = "at least " if session.dropped_notes else ""
    notes = [
        f"Of {at_least}{count:,} {what}, the {most} {which} are shown."
        for count, most, what, which in (
            (items, advice.MOST_CARDS, "items of advice", "most severe"),
            (events, advice.MOST_EVENTS, "events", "most severe"),
            (probed_jobs, MOST_PROBED, "probed jobs", "longest"),
        )
        if count > most
    ]
    if session.jobs_dropped:
        shown = f"the {min(jobs, MOST_JOBS)} longest of the most recent"
        notes.append(f"Of {jobs + session.jobs_dropped:,} jobs, {shown} are shown. --until shows earlier ones.")
    elif jobs > MOST_JOBS:
        notes.append(f"Of {jobs:,} jobs, the {MOST_JOBS} longest are shown.")
    return notes


def shown_jobs(session: Session) -> list[Job]:
    """With those that have ended."""
    return list(filter(session.shows, session.all_jobs))


def section(
    name: str, session: Session, series: Series, ledger: Ledger, notes: Sequence[str], full_commands: bool = False
) -> Section:
    tracks, axis, billing = session.shown_tracks, Axis(session), session.billing
    sums = ledger.totals(session, tracks)
    dropped = () if billing == "rented" and sums.usd is not None else ("Cost",)
    series.flush()
    jobs = shown_jobs(session)
    with_steps = [(job, job.steps) for job in jobs if job.steps]
    longest = sorted(with_steps, key=lambda pair: -(pair[1].most("timed_s") or 0))[:MOST_PROBED]
    stepping, alone = [pair for pair in with_steps if pair in longest], len(jobs) == 1
    servers = [*dict.fromkeys((*(job.server for job in jobs if job.server), *session.shown_servers()))][-MOST_PROBED:]
    (to_do, checked), (events, event_count) = advice.cards(session, axis), advice.events(session, axis)
    left_out = _left_out_notes(session, len(to_do), event_count, len(jobs), len(with_steps))
    figures = ("Goodput", "Mean util", "Peak memory", "Mean power", "Energy", "Cost")
    gpu_columns = {"GPU": "text", "Name": "text"} | dict.fromkeys(figures, "number")
    return Section(
        name,
        (session.origin.about or "Nothing here is a measurement.") if session.origin.simulated else None,
        advice.verdict(session, sums),
        _figures(session, sums, billing),
        _facts(session, axis, jobs, full_commands),
        *_uses(sums, dropped),
        [
            *(probed(session, job, log, None if alone else _command(job, full_commands)) for job, log in stepping),
            *(served(session, log) for log in servers),
        ],
        to_do[: advice.MOST_CARDS],
        checked[: advice.MOST_CARDS],
        axis.ticks,
        {track.index: phase_band(series, series.lanes[track.index], axis) for track in tracks},
        [
            *(chart for job, _ in stepping for chart in step_charts(series.progress, job, axis, alone)),
            *(chart for log in servers for chart in cache_chart(session, log, axis, len(servers) == 1)),
            *charts(session, series, axis),
        ],
        events,
        table_of(gpu_columns, [_gpu_row(track, ledger.totals(session, [track])) for track in tracks], dropped),
        _jobs(session, jobs, axis, full_commands),
        [*notes, *totals.user_filter_notes(session), *_assumptions(session, sums, billing), *left_out],
    )


def overview(sections: Sequence[Section]) -> Table:
    figures = ("Throughput", "Goodput", "GPU-hours", "Energy", "Cost")
    rows = []
    for each in sections:
        values = {figure.name: figure.value for figure in each.figures}
        if len(each.probed) == 1 and each.probed[0].figures:
            rate = each.probed[0].figures[0]
            values[rate.name] = f"{rate.value} {rate.basis.split()[0]}/s"
        name, gpus = each.name + " (simulated)" * bool(each.simulated), each.facts.get("GPUs", units.UNKNOWN)
        rows.append([name, *(values.get(figure, units.UNKNOWN) for figure in figures), gpus, each.verdict.text])
    columns = {"Run": "link"} | dict.fromkeys(figures, "number") | {"GPUs": "text", "Verdict": "long"}
    unknown = [heading for heading, *cells in zip(columns, *rows) if set(cells) == {units.UNKNOWN}]
    return table_of(columns, rows, unknown)
