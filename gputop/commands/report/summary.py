"""The top of a run's section: its headline figures, its facts, and the notes on what those assume."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputop import __version__, units
from gputop.advisor.accounting.goodput import Totals
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.commands.report.advice import MAX_TEXT_CHARS
from gputop.commands.report.tables import Figure
from gputop.commands.report.time_axis import TimeAxis
from gputop.privacy.command_summary import shared_form
from gputop.render.job_settings import LABELS, in_words, read_settings
from gputop.render.lines import truncate
from gputop.render.text_report import totals

NOTABLE_MISSING_SHARE = 0.01  # of the session: less time without readings is not worth a note
MAX_JOBS_WITH_SETTINGS = 8  # one for each GPU of a host


class Fact(NamedTuple):
    """One line under the headline figures, such as the host's name."""

    name: str
    text: str | None
    is_code: bool = False


def _goodput_basis(session: Session, gpu_totals: Totals) -> str:
    """Return the caption for goodput, the productive share of GPU time: what it is a share of, or why it is unknown."""
    readings = sum(track.util_pct.count for track in session.shown_tracks)
    if gpu_totals.goodput_pct is None:
        return "too little could be judged" if readings else "utilization was not recorded"
    basis = "of the paid GPU time" if session.billing == "rented" else "of the GPU time"
    if readings:
        mean_util_pct = sum(track.util_pct.total for track in session.shown_tracks) / readings
        basis += f"; mean utilization {units.percent(mean_util_pct)}"
    return basis


def _price_basis(tracks: Sequence[GpuTrack]) -> str:
    """Return the caption for the cost: which prices it uses, or else which flags would give a price."""
    prices = {track.price for track in tracks if track.price}
    if not prices:
        every_model_is_known = all(track.gpu.device.name for track in tracks)
        return "no price is known: give --price" if every_model_is_known else "no price is known: give --price or --gpu"
    kinds = {"list price" if price.is_list_price else "your price" for price in prices}
    if len(prices) > 1:
        return "at " + " and ".join(f"{kind}s" for kind in sorted(kinds))
    return f"at {units.dollars(prices.pop().usd_per_hour)} a GPU-hour, {kinds.pop()}"


def _energy_basis(session: Session, gpu_totals: Totals) -> str:
    """Say how the energy was measured, or else why it is unknown."""
    if gpu_totals.energy_j is None:
        return "power was not recorded" if session.samples > 1 else "one reading spans no time"
    source = "readings of power" if "energy" in gpu_totals.estimated else "the driver's counter"
    return f"GPUs only, from {source}"


def _gpu_hours_basis(session: Session) -> str:
    """Say how many GPUs were watched, and the longest that any was, such as "8 GPUs for 3.2 h".

    With -u, only the chosen users' part of each GPU's time (`shown_s`) counts.
    """
    tracks = session.shown_tracks
    longest_s = max(track.shown_s if session.users else track.watched_s for track in tracks)
    return f"{units.count(len(tracks), 'GPU')} for {totals.watched(session.origin, longest_s)}"


def headline_figures(session: Session, gpu_totals: Totals) -> list[Figure]:
    """Return the goodput, the cost if the GPUs are rented, the energy and the GPU-hours. All need GPUs and a clock."""
    if not session.shown_tracks or not gpu_totals.is_timed:
        return []
    figures = [Figure("Goodput", totals.goodput(gpu_totals), _goodput_basis(session, gpu_totals))]
    if session.billing == "rented":
        figures.append(Figure("Cost", totals.cost(gpu_totals), _price_basis(session.shown_tracks)))
    figures.append(Figure("Energy", totals.energy(gpu_totals), _energy_basis(session, gpu_totals)))
    figures.append(Figure("GPU-hours", totals.gpu_hours(gpu_totals), _gpu_hours_basis(session)))
    return figures


def _zone_name(utc_offset_s: int) -> str:
    """Write an offset from UTC as "UTC" or "UTC+05:30"."""
    hours, minutes = divmod(abs(utc_offset_s) // 60, 60)
    if hours == minutes == 0:
        return "UTC"
    return f"UTC{'-' if utc_offset_s < 0 else '+'}{hours:02}:{minutes:02}"


def _period(session: Session, axis: TimeAxis) -> str:
    """Write when the session ran and for how long, as far as its clock and date are known."""
    length = totals.watched(session.origin, session.duration_s) if session.samples > 1 else "one reading"
    if not axis.has_clock:
        was_given_interval = axis.clock_assumed and not axis.has_only_reading_numbers
        return f"{length}, with no date; the clock is assumed" if was_given_interval else f"{length}, with no date"
    from_time, to_time = axis.clock(session.began_s, "%H:%M"), axis.clock(session.time_s, "%H:%M")
    if not axis.has_date:
        return f"{from_time} to {to_time} by the clock of the log ({length}). Its date needs --date-order"
    from_date, to_date = axis.clock(session.began_s, "%F"), axis.clock(session.time_s, "%F")
    period = f"{from_date} {from_time}"
    if to_date != from_date:
        period += f" to {to_date} {to_time}"
    elif to_time != from_time:
        period += f" to {to_time}"
    zone = "by the clock of the log" if session.origin.log_format else _zone_name(session.host.utc_offset_s)
    return f"{period} {zone} ({length})"


def gpu_models(session: Session) -> str:
    """Write how many GPUs there are of each model, such as "8 × H100 SXM"."""
    counts = Counter(track.label for track in session.shown_tracks)
    return ", ".join(f"{count} × {model}" for model, count in counts.items())


def shared_command(job: Job, in_full: bool) -> str:
    """Return a job's command as a page for other people may show it: summarized unless `in_full`, and not too long."""
    return truncate(shared_form(job.root.command, in_full) or "", MAX_TEXT_CHARS)


def git_commit(job: Job) -> str | None:
    """Return the git commit of the first of the job's processes that has one."""
    return next((process.git_commit for process in job.processes if process.git_commit), None)


def _settings_text(job: Job, full_commands: bool) -> str:
    """Return the settings that were read of a job. A model's name may be private, so it needs `full_commands`."""
    settings = read_settings(job)
    if not full_commands:
        settings.pop("model", None)
    return " · ".join(f"{LABELS[name]} {in_words(name, value)}" for name, value in settings.items())


def facts_of(session: Session, axis: TimeAxis, jobs: Sequence[Job], full_commands: bool) -> list[Fact]:
    """Return what is known of when, where and what was run. A command and a commit are given if there is one job."""
    host, origin = session.host, session.origin
    versions = (host.driver, f"CUDA {host.cuda}" if host.cuda else None)
    facts = [
        Fact("When", _period(session, axis)),
        Fact("Host", host.name),
        Fact("GPUs", gpu_models(session)),
        Fact("Driver", ", ".join(filter(None, versions))),
    ]
    if len(jobs) == 1:
        facts.append(Fact("Command", shared_command(jobs[0], full_commands), is_code=True))
        facts.append(Fact("Commit", git_commit(jobs[0]), is_code=True))
    source = f"{origin.log_format} log" if origin.log_format else f"gputop {origin.recorded_by or __version__}"
    with_settings = [job for job in jobs if job.settings.known][-MAX_JOBS_WITH_SETTINGS:]
    for job in with_settings:
        name = "Settings" if len(jobs) == 1 else f"Settings of {job.root.label}"
        facts.append(Fact(name, _settings_text(job, full_commands)))
    facts += [Fact("Slurm job", host.slurm_job), Fact("Source", source)]
    return [fact for fact in facts if fact.text]


def _missing_time_notes(session: Session, gpu_totals: Totals) -> list[str]:
    """Return a note if a notable part of the session has no readings."""
    if not gpu_totals.is_timed or session.users:  # with -u, the other users' time is left out on purpose
        return []
    whole_s = session.duration_s * len(session.shown_tracks)
    if whole_s - gpu_totals.gpu_s <= NOTABLE_MISSING_SHARE * whole_s:
        return []
    missing = units.percent(100 * (1 - gpu_totals.gpu_s / whole_s))
    return [f"{missing} of the period has no readings. Time, cost, energy and goodput leave that part out."]


def _cost_notes(session: Session, gpu_totals: Totals) -> list[str]:
    """Return notes on why no cost is shown, or on its list prices and the GPUs that it leaves out."""
    if session.billing != "rented":
        remedy = "--price, or billing in the config, changes that."
        return [f"Billing is taken to be '{session.billing}', so no cost is shown. {remedy}"]
    tracks, notes = session.shown_tracks, []
    dates = [track.price.date for track in tracks if track.price and track.price.date]
    if dates and gpu_totals.is_timed:
        notes.append(f"List prices are on-demand medians from {min(dates)} on. --price gives your own.")
    if gpu_totals.usd is not None and "cost" in gpu_totals.partial:
        unpriced = units.gpus_are(track.index for track in tracks if not track.price)
        notes.append(f"{unpriced} left out of the cost: no price is known.")
    return notes


def assumption_notes(session: Session, gpu_totals: Totals) -> list[str]:
    """Return notes on what the time, the cost and the energy assume or leave out."""
    notes = [*_missing_time_notes(session, gpu_totals), *_cost_notes(session, gpu_totals)]
    if gpu_totals.energy_j is not None and "energy" in gpu_totals.partial:
        unread = units.gpus_are(track.index for track in session.shown_tracks if track.energy_j is None)
        notes.append(f"{unread} left out of the energy: power was not read.")
    return notes
