"""The `waste` part of a fleet's JSON report. Its fields are a public interface."""

from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.ledger import CAUSES, total
from gputop.advisor.accounting.standings import WasteShare, fleet_waste
from gputop.advisor.accounting.waste import WASTE_DEFINITION
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.render.json_values import Json
from gputop.units import HOUR_S, natural_order


def _hours(seconds: float) -> float:
    return round(seconds / HOUR_S, 4)


def _figures(waste: WasteShare) -> Json:
    """Give the GPU time, cost and waste of a job, user or GPU.

    The waste is null if too little of the time could be classed as useful or wasted, and the money is null if there is
    no price. `waste.now` is one hour at the present rate, so its GPU-hours are a number of GPUs.
    """
    so_far, now = waste.so_far, waste.now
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
    """Describe a job's main finding briefly. The report's "advice" has it in full."""
    advice = finding.advice
    return {
        "rule": advice.rule,
        "severity": advice.severity,
        "title": advice.title,
        "action": advice.whole_action,
        "host": finding.host,
        "gpus": finding.gpus,
    }


def _job(fleet: Fleet, waste: WasteShare, account: Account) -> Json:
    """Describe a job and its waste. A job may span hosts, and "parts" gives its id on each of them."""
    parts = sorted(account.parts, key=lambda host_and_job: natural_order(host_and_job[0]))
    return {
        "id": account.key,
        "name": account.process.name,
        "command": account.process.command,
        "user": account.user,
        "slurm_job": account.slurm_job,
        "parts": [{"host": host, "job": job} for host, job in parts],
        "gpu_count": len(account.gpus),
        "from_s": round(account.began_s - fleet.began_s, 1),
        "until_s": None if waste.gpus else round(account.seen_s - fleet.began_s, 1),
        **_figures(waste),
        "finding": _finding(waste.finding) if waste.finding else None,
    }


def _gpus(fleet: Fleet) -> list[Json]:
    """Give the time and waste of each GPU of each host."""
    entries = []
    for host, member in fleet.sessions.items():
        for index, meter in sorted(member.meters.items()):
            so_far = total((meter.booked, meter.recent))  # the time already classed for good, and the time since
            waste = WasteShare(so_far=so_far, now=meter.now, gpus=1)
            entries.append({"host": host, "index": index, **_figures(waste)})
    return entries


def waste_of(fleet: Fleet, brief: bool = False) -> Json:
    """Return a fleet's waste in all, by job, by user and by GPU. `brief` leaves out ended jobs and the GPUs."""
    totals = fleet_waste(fleet)
    jobs = [job for job in totals.jobs.values() if job.gpus or not brief]
    return {
        "basis": WASTE_DEFINITION,
        "ranked_by": "wasted_usd" if totals.is_priced else "wasted_gpu_hours",
        "list_prices": totals.uses_list_prices,
        "total": _figures(totals.whole),
        "without_job": _figures(totals.unused),
        "jobs": [_job(fleet, job, job.account) for job in jobs if job.account],
        "jobs_left_out": fleet.accounts.jobs_dropped,
        "users": [{"user": user, **_figures(waste)} for user, waste in totals.users.items()],
        "gpus": [] if brief else _gpus(fleet),
    }
