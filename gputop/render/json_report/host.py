"""The JSON report. docs/json.md describes it; its fields are a public interface."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gputop import __version__
from gputop.advisor.findings import Choice, Finding, choices
from gputop.advisor.session.job import Job
from gputop.advisor.session.marks import marks
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.json_report.probe import probe_of
from gputop.render.json_values import Json, ranged, rounded
from gputop.samples import Health, Host, Origin, Reading, Usage, throttle_names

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
    """`brief` keeps the best few of each ranking and the latest marks, which would fill a line of --follow."""
    jobs = session.shown_jobs()
    past = filter(session.shows, session.ended_jobs.values())
    ended = [job for job in past if job.id in session.attached or job.steps or job.server]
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
        "gpus": [_gpu(track, session) for track in session.tracks],
        "processes": [entry for job in jobs for entry in _processes(job, uuids)],
        "jobs": [_job(job, session, uuids) for job in (*jobs, *ended)],
        "servers": [_server(log, session) for log in session.shown_servers()],
        "advice": [_advice(finding, session) for finding in session.findings.all],
        "choices": [_choice(finding, choice, session, brief) for finding, choice in choices(session.findings.all)],
        "events": [{"at_s": _since_start(time_s, session), **event._asdict()} for time_s, event in session.events],
        "marks": _marks(session, brief),
        "notes": [*notes, *session.dropped_notes],
    }


def provenance(origin: Origin, host: Host, commits: Mapping[str, str]) -> Json:
    """`gputop` is the version that took the readings, which for another tool's log is none."""
    return {
        "gputop": None if origin.log_format else origin.recorded_by or __version__,
        "host": host.name,
        "driver": host.driver,
        "cuda": host.cuda,
        "git_commits": [{"job": job, "commit": commit} for job, commit in commits.items()],
    }


def _host(session: Session) -> Json:
    """Describe the host and its present load."""
    facts = session.host._asdict()
    facts.pop("work_has_left", None)  # internal to the accounting
    return facts | {"now": session.load._asdict()}


def _commits(session: Session) -> dict[str, str]:
    return {job.id: job.root.git_commit for job in session.all_jobs if job.root.git_commit and session.shows(job)}


def _marks(session: Session, brief: bool) -> list[Json]:
    shown = marks(session)
    return [
        {"at_s": _since_start(mark.time_s, session), **mark._asdict(), "time_s": unix_time(mark.time_s, session)}
        for mark in (shown[-BRIEF_MARKS:] if brief else shown)
    ]


def _since_start(time_s: float | None, session: Session) -> float | None:
    return None if time_s is None or session.origin.interval_unknown else round(time_s - session.began_s, 1)


def unix_time(time_s: float, session: Session) -> float | None:
    """Return None where that time rests on an interval or an order of dates that the log does not show."""
    return None if session.origin.interval_unknown or session.origin.date_order_unknown else time_s


def _gpu(track: GpuTrack, session: Session) -> Json:
    gpu, card, price = track.gpu, track.card, track.price
    identity = gpu.device._asdict()
    now = (gpu.reading or Reading())._asdict() | (gpu.health if gpu.reading else Health())._asdict()
    phase_s = {name: round(seconds, 1) for name, seconds in track.seconds_in.items()}
    mask = now.pop("throttle_mask")
    del now["energy_j"]
    now |= {
        "memory_total_bytes": identity.pop("memory_total_bytes"),
        "recovery_action": gpu.health.recovery_action,  # which is known of a lost GPU too
        "throttle": None if mask is None else throttle_names(mask),
    }
    return {
        "host": track.host.name,
        **identity,
        "catalog_id": card and card.id,
        "status": gpu.status,
        "phase": track.phase.name,
        "peaks": card and {peak: getattr(card, peak) for peak in PEAKS},
        "usd_per_hour": price and price.usd_per_hour,
        "price_source": price and price.source,
        "mig": [instance._asdict() for instance in gpu.mig],
        "now": now,
        "summary": {
            "samples": track.samples,
            "util_pct_mean": rounded(track.util_pct.value),
            "memory_used_bytes_max": track.memory_used_bytes_max,
            "power_w_mean": rounded(track.power_w.value),
            "energy_j": rounded(track.energy_j, 1),
            "energy_estimated": None if track.energy_j is None else track.energy_estimated,
            "phase_s": phase_s if track.is_timed else None,
        },
    }


def _processes(job: Job, uuids: dict[int, str | None]) -> list[Json]:
    """One for each process on each GPU."""
    processes = {process.pid: process for process in job.processes}
    entries = []
    for placed in job.placements:
        process, usage = processes[placed.pid], job.usage.get(placed.pid, Usage(placed.pid))
        entries.append(
            {
                "pid": process.known_pid,
                "job": job.id,
                "gpu": placed.gpu,
                "gpu_uuid": uuids.get(placed.gpu),
                "user": process.user,
                "command": process.command,
                "gpu_memory_bytes": placed.memory_bytes,
                "gpu_util_pct": placed.util_pct,
                "gpu_instance": placed.gpu_instance,
                "kind": placed.kind,
                "attribution": placed.attribution,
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
        "probe": probe_of(job, session),
        "server": job.server and _server(job.server, session),
    }


def _server(log: "ServerLog", session: Session) -> Json:
    from gputop.render.json_report.server import server_of

    return server_of(log, session)


def _advice(finding: Finding, session: Session) -> Json:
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
        "effect": {name: ranged(estimate, round, 3) for name, estimate in advice.effect.items()},
        "from_s": _since_start(finding.from_s, session),
        "until_s": _since_start(finding.until_s, session),
    }


def _choice(finding: Finding, choice: Choice, session: Session, brief: bool) -> Json:
    from gputop.advisor.gpu_choice.pick import shortlist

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
            _option(option, option == choice.pick) for option in (shortlist(choice) if brief else ranking.options)
        ],
        "left_out": {"too_small": ranking.too_small, "unpriced": ranking.unpriced, "over_budget": ranking.over_budget},
    }


def _option(option: "Option", picked: bool) -> Json:
    price = option.price
    return {
        "kind": option.kind,
        "label": option.label,
        "catalog_id": option.card.id,
        "gpu_count": option.gpus,
        "mig_profile": option.profile,
        "picked": picked,
        "speedup": ranged(option.speedup, round, 3),
        "cost_factor": ranged(option.cost, round, 3),
        "gpu_hours_factor": ranged(option.gpu_hours, round, 3),
        "usd_per_hour": price and price.usd_per_hour,
        "price_source": price and ("share" if option.kind == "slice" else price.source),
        "price_date": price and price.date and price.date.isoformat(),
        "price_offers": price and price.offers,
        "memory_gb": option.memory_gb,
        "loses": [{"what": loss.name, "detail": loss.detail, "may_matter": loss.matters} for loss in option.losses],
    }
