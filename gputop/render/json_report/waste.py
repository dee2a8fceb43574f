"""The `waste` of a fleet's JSON report. docs/json.md describes it."""

from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.standings import WasteShare, standings
from gputop.advisor.accounting.waste import BASIS, CAUSES, HOUR_S, total
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.render.json_values import Json
from gputop.units import natural_order


def _hours(seconds: float) -> float:
    return round(seconds / HOUR_S, 4)


def _figures(standing: WasteShare) -> Json:
    so_far, now, _, _ = standing
    return {
        "gpu_hours": _hours(so_far.gpu_s),
        "unjudged_gpu_hours": _hours(so_far.unjudged_s),
        "standby_gpu_hours": _hours(so_far.standby_s),
        "usd": round(so_far.usd, 4) if so_far.priced_s else None,
        "wasted_gpu_hours": _hours(so_far.wasted_s) if so_far.is_judged else None,
        "wasted_usd": round(so_far.wasted_usd, 4) if so_far.is_judged and so_far.priced_s else None,
        "wasted_pct": None if so_far.wasted_pct is None else round(so_far.wasted_pct, 1),
        "wasted_gpus_now": _hours(now.wasted_s) if now.is_judged else None,
        "wasted_usd_per_hour": round(now.wasted_usd, 4) if now.is_judged and now.priced_s else None,
        "causes_gpu_hours": {cause: _hours(value) for cause in CAUSES if (value := getattr(so_far, cause))},
    }


def _finding(finding: Finding) -> Json:
    advice = finding.advice
    told = {"rule": advice.rule, "severity": advice.severity, "title": advice.title, "action": advice.whole_action}
    return told | {"host": finding.host, "gpus": finding.gpus}


def _job(fleet: Fleet, standing: WasteShare, account: Account) -> Json:
    finding = standing.finding
    return {
        "id": account.key,
        "name": account.process.name,
        "command": account.process.command,
        "user": account.user,
        "slurm_job": account.slurm_job,
        "parts": [{"host": host, "job": job} for host, job in sorted(account.parts, key=lambda p: natural_order(p[0]))],
        "gpu_count": len(account.gpus),
        "from_s": round(account.began_s - fleet.began_s, 1),
        "until_s": None if standing.gpus else round(account.seen_s - fleet.began_s, 1),
        **_figures(standing),
        "finding": finding and _finding(finding),
    }


def waste_of(fleet: Fleet, brief: bool = False) -> Json:
    """`brief` leaves out the jobs that have ended, and each GPU."""
    found = standings(fleet)
    jobs = [job for job in found.jobs.values() if job.gpus or not brief]
    return {
        "basis": BASIS,
        "ranked_by": "wasted_usd" if found.is_priced else "wasted_gpu_hours",
        "list_prices": found.uses_list_prices,
        "total": _figures(found.whole),
        "without_job": _figures(found.unused),
        "jobs": [_job(fleet, job, job.account) for job in jobs if job.account],
        "jobs_left_out": fleet.accounts.jobs_dropped,
        "users": [{"user": user, **_figures(standing)} for user, standing in found.users.items()],
        "gpus": [
            {"host": name, "index": index, **_figures(WasteShare(total((meter.booked, meter.recent)), meter.now, 1))}
            for name, member in fleet.sessions.items()
            for index, meter in sorted(member.meters.items())
            if not brief
        ],
    }
