"""The JSON report of one host. Its fields are a public interface, which `schemas/report.schema.json` describes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gputop import __version__
from gputop.advisor.findings import Choice, Finding, choices
from gputop.advisor.refusals import refusal_notes
from gputop.advisor.session.job import Job
from gputop.advisor.session.marks import Mark, marks
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.json_report.probe import probe_of
from gputop.render.json_report.profile import profile_of
from gputop.render.json_report.progress import progress_of
from gputop.render.json_report.settings import model_of, settings_of
from gputop.render.json_values import Json, estimate_json, rounded
from gputop.samples import Gpu, Health, Host, Origin, Reading, Usage, throttle_names

if TYPE_CHECKING:
    from gputop.advisor.gpu_choice.ranking import Option
    from gputop.advisor.serving.log import ServerLog

SCHEMA = "gputop.report/1"
BRIEF_MARKS = 10
PEAKS = (
    "fp32_tflops",
    "tf32_tflops",
    "fp16_tflops",
    "bf16_tflops",
    "fp8_tflops",
    "bandwidth_gbs",
    "memory_gb",
    "tdp_w",
)


def report(session: Session, notes: Sequence[str] = (), brief: bool = False) -> Json:
    """Return the JSON report on one host: its GPUs, processes, jobs, advice and timeline.

    `brief` keeps only the best few GPUs of each comparison and the timeline's latest entries ("marks"), so that each
    line that --follow prints is short.
    """
    jobs = session.shown_jobs()
    uuids = {track.index: track.gpu.device.uuid for track in session.tracks}
    return {
        "schema": SCHEMA,
        "gputop": __version__,
        "simulated": session.origin.simulated,
        "clock_assumed": session.origin.clock_assumed,
        "log_format": session.origin.log_format,
        "provenance": provenance(session.origin, session.host, _commits(session)),
        "time_s": unix_time(session.time_s, session),
        "duration_s": None if session.origin.interval_unknown else session.duration_s,
        "hosts": [_host(session)],
        "gpus": [_gpu(track) for track in session.tracks],
        "processes": [entry for job in jobs for entry in _processes(job, uuids)],
        "jobs": [_job(job, session, uuids) for job in (*jobs, *_ended_jobs(session))],
        "servers": [_server(log, session) for log in session.shown_servers()],
        "advice": [_advice(finding, session) for finding in session.findings.all],
        "choices": [_choice(finding, choice, session, brief) for finding, choice in choices(session.findings.all)],
        "events": [{"at_s": _since_start(time_s, session), **event._asdict()} for time_s, event in session.events],
        "marks": _marks(session, brief),
        "notes": [*notes, *session.dropped_notes, *refusal_notes(session)],
    }


def provenance(origin: Origin, host: Host, commits: Mapping[str, str]) -> Json:
    """Say where the readings come from. "gputop" is the version that took them, or null for another tool's log."""
    version = origin.recorded_by or __version__
    return {
        "gputop": None if origin.log_format else version,
        "host": host.name,
        "driver": host.driver,
        "cuda": host.cuda,
        "git_commits": [{"job": job, "commit": commit} for job, commit in commits.items()],
    }


def _host(session: Session) -> Json:
    """Describe the host and its present CPU, memory, disk and network load."""
    facts = session.host._asdict()
    for field in ("work_has_left", "has_other_gpus"):  # used inside gputop only, and not part of the JSON schema
        facts.pop(field, None)
    return facts | {"now": session.load._asdict()}


def _ended_jobs(session: Session) -> list[Job]:
    """Return the ended jobs to report: those that the user chose by pid, died, had timed steps or served a model."""
    ended = filter(session.shows, session.ended_jobs.values())
    return [
        job
        for job in ended
        if job.id in session.attached or job.steps or job.server or (job.ending and job.ending.has_died)
    ]


def _commits(session: Session) -> dict[str, str]:
    """Return the git commit of each shown job that has one, by the job's id."""
    return {job.id: job.root.git_commit for job in session.all_jobs if job.root.git_commit and session.shows(job)}


def mark_json(mark: Mark, session: Session) -> Json:
    """Describe one mark of the timeline, such as the start of a job or of a finding."""
    return {
        "time_s": unix_time(mark.time_s, session),
        "kind": mark.kind,
        "severity": mark.severity,
        "text": mark.text,
        "gpus": mark.gpus,
        "job": mark.job,
        "rule": mark.rule,
    }


def _marks(session: Session, brief: bool) -> list[Json]:
    """List the timeline's entries, such as job starts and faults, oldest first. `brief` keeps only the latest few."""
    listed = marks(session)[-BRIEF_MARKS:] if brief else marks(session)
    return [{"at_s": _since_start(mark.time_s, session), **mark_json(mark, session)} for mark in listed]


def _since_start(time_s: float | None, session: Session) -> float | None:
    """Return a time as seconds since the first sample. Return None if it is unknown, or the log has no real times."""
    return None if time_s is None or session.origin.interval_unknown else round(time_s - session.began_s, 1)


def unix_time(time_s: float, session: Session) -> float | None:
    """Return `time_s`, or None if it is only a guess: the log's interval is unknown, or its dates are ambiguous."""
    return None if session.origin.interval_unknown or session.origin.date_order_unknown else time_s


def _gpu_now(gpu: Gpu) -> Json:
    """Give a GPU's latest reading and health. If it does not answer, only memory size and recovery action are set."""
    reading = gpu.reading or Reading()
    health = gpu.health if gpu.reading else Health()
    now = reading._asdict() | health._asdict()
    del now["throttle_mask"]  # "throttle" below names its bits instead
    del now["energy_j"]  # the GPU's "summary" has the total instead
    del now["util_samples_age_ms"]  # it serves only to join the samples with a job's stacks
    return now | {
        "memory_total_bytes": gpu.device.memory_total_bytes,
        "recovery_action": gpu.health.recovery_action,
        "throttle": None if reading.throttle_mask is None else throttle_names(reading.throttle_mask),
    }


def _gpu_summary(track: GpuTrack) -> Json:
    """Give a GPU's means and totals over the whole session."""
    phase_s = {phase: round(seconds, 1) for phase, seconds in track.seconds_in.items()}
    return {
        "samples": track.samples,
        "util_pct_mean": rounded(track.util_pct.value),
        "memory_used_bytes_max": track.memory_used_bytes_max,
        "power_w_mean": rounded(track.power_w.value),
        "busy_util_pct_mean": rounded(track.busy.util_pct.value),
        "busy_power_w_mean": rounded(track.busy.power_w.value),
        "energy_j": rounded(track.energy_j, 1),
        "energy_estimated": None if track.energy_j is None else track.energy_estimated,
        "phase_s": phase_s if track.is_timed else None,
    }


def _gpu(track: GpuTrack) -> Json:
    """Describe a GPU: its identity, what the catalog says of it, its latest reading, and its totals."""
    gpu, card, price = track.gpu, track.card, track.price
    identity = gpu.device._asdict()
    del identity["memory_total_bytes"]  # it stands beside the other sizes, under "now"
    return {
        "host": track.host.name,
        **identity,
        "catalog_id": card.id if card else None,
        "status": gpu.status,
        "phase": track.phase.name,
        "peaks": {peak: getattr(card, peak) for peak in PEAKS} if card else None,
        "usd_per_hour": price.usd_per_hour if price else None,
        "price_source": price.source if price else None,
        "mig": [instance._asdict() for instance in gpu.mig],
        "now": _gpu_now(gpu),
        "summary": _gpu_summary(track),
    }


def _processes(job: Job, uuids: dict[int, str | None]) -> list[Json]:
    """List a job's processes, with one entry for each GPU that a process is on. `uuids` are by GPU index."""
    processes = {process.pid: process for process in job.processes}
    entries = []
    for placement in job.placements:
        process, usage = processes[placement.pid], job.usage.get(placement.pid, Usage(placement.pid))
        entries.append(
            {
                "pid": process.known_pid,
                "job": job.id,
                "gpu": placement.gpu,
                "gpu_uuid": uuids.get(placement.gpu),
                "user": process.user,
                "command": process.command,
                "gpu_memory_bytes": placement.memory_bytes,
                "gpu_util_pct": placement.util_pct,
                "gpu_instance": placement.gpu_instance,
                "kind": placement.kind,
                "attribution": placement.attribution,
                "parent_pid": process.ancestors[0] if process.ancestors else None,
                "worker_pids": process.worker_pids,
                "started_s": process.started_s,
                "rank": process.rank,
                "container": process.container,
                "slurm_job": process.slurm_job,
                "cpu_pct": usage.cpu_pct,
                "workers_cpu_pct": usage.workers_cpu_pct,
                "rss_bytes": usage.rss_bytes,
            }
        )
    return entries


def _job(job: Job, session: Session, uuids: dict[int, str | None]) -> Json:
    """Describe a job, and all that was read from inside it. `uuids` are by GPU index."""
    return {
        "id": job.id,
        "host": job.host,
        "name": job.root.name,
        "command": job.root.command,
        "pids": job.pids,
        "gpus": job.gpus,
        "gpu_uuids": [uuids.get(index) for index in job.gpus],
        "slurm_job": job.slurm_job,
        "git_commit": job.root.git_commit,
        "phase": session.phase_of(job),
        "ended_s": _since_start(job.ended_s, session),
        "ending": {"how": job.ending.ending, "error": job.ending.error} if job.ending else None,
        "program": job.settings.program,
        "libraries": job.settings.libraries,
        "settings": settings_of(job, session),
        "model": model_of(job, session),
        "progress": progress_of(job, session),
        "profile": profile_of(job, session),
        "probe": probe_of(job, session),
        "server": _server(job.server, session) if job.server else None,
    }


def _server(log: "ServerLog", session: Session) -> Json:
    from gputop.render.json_report.server import server_of  # only a session with servers pays for this import

    return server_of(log, session)


def _advice(finding: Finding, session: Session) -> Json:
    """Describe a finding: its advice, what it is about, and when it held."""
    advice = finding.advice
    return {
        "rule": advice.rule,
        "severity": advice.severity,
        "host": finding.host,
        "job": finding.job,
        "gpus": finding.gpus,
        "gpu_uuids": [device.uuid for device in finding.devices],
        "server": finding.server,
        "title": advice.title,
        "evidence": advice.evidence,
        "action": advice.whole_action,
        "confidence": advice.confidence,
        "grade": advice.grade,
        "suggest": dict(advice.suggest),
        "effect": {name: estimate_json(estimate, round, 3) for name, estimate in advice.effect.items()},
        "from_s": _since_start(finding.from_s, session),
        "until_s": _since_start(finding.until_s, session),
    }


def _choice(finding: Finding, choice: Choice, session: Session, brief: bool) -> Json:
    """Describe the ranking of the GPUs that a job could run on. `brief` keeps only the best few options."""
    from gputop.advisor.gpu_choice.pick import shortlist  # slow to import, and few reports need it

    ranking = choice.ranking
    return {
        "host": finding.host,
        "job": finding.job,
        "gpus": finding.gpus,
        "gpu_uuids": [device.uuid for device in finding.devices],
        "from_s": _since_start(finding.from_s, session),
        "until_s": _since_start(finding.until_s, session),
        "ranked_by": "cost_factor" if ranking.is_priced else "gpu_hours_factor",
        "one_job_assumed": ranking.demand.one_job_assumed,
        "options": [
            _option(option, is_recommended=option == choice.pick)
            for option in (shortlist(choice) if brief else ranking.options)
        ],
        "left_out": {"too_small": ranking.too_small, "unpriced": ranking.unpriced, "over_budget": ranking.over_budget},
    }


def _option_price(option: "Option") -> Json:
    """Give an option's price and where it comes from. That of a MIG slice is its "share" of the card's."""
    price = option.price
    if price is None:
        return dict.fromkeys(("usd_per_hour", "price_source", "price_date", "price_offers"))
    return {
        "usd_per_hour": price.usd_per_hour,
        "price_source": "share" if option.kind == "slice" else price.source,
        "price_date": price.date.isoformat() if price.date else None,
        "price_offers": price.offers,
    }


def _option(option: "Option", is_recommended: bool) -> Json:
    """Describe one option in a ranking of GPUs. Its factors are relative to staying on the current GPU."""
    return {
        "kind": option.kind,
        "label": option.label,
        "catalog_id": option.card.id,
        "gpu_count": option.gpus,
        "mig_profile": option.profile,
        "picked": is_recommended,
        "speedup": estimate_json(option.speedup, round, 3),
        "cost_factor": estimate_json(option.cost, round, 3),
        "gpu_hours_factor": estimate_json(option.gpu_hours, round, 3),
        **_option_price(option),
        "memory_gb": option.memory_gb,
        "loses": [{"what": loss.name, "detail": loss.detail, "may_matter": loss.matters} for loss in option.losses],
    }
