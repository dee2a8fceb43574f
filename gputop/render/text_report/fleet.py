"""Several hosts as text: one frame, and the summary with its jobs ranked by their waste."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.accounting.standings import WasteShare
from gputop.advisor.accounting.waste import BASIS, CAUSES, HOUR_S, GpuTime
from gputop.advisor.advice import at_least
from gputop.advisor.fleet.fleet import Fleet
from gputop.render import chrome
from gputop.render.advice import SYMBOLS, period_of
from gputop.render.fleet import advice_pane, title, verdict
from gputop.render.fleet.figures import CAUSE_NAMES, Moment, share
from gputop.render.fleet.heat import heat_map
from gputop.render.fleet.names import short_list
from gputop.render.fleet.notices import HARDWARE, notices, silences
from gputop.render.fleet.tables import NOTABLE_PCT, hosts_of, job_name, job_table, user_rows, user_table
from gputop.render.fleet.view import FleetView
from gputop.render.lines import Block, Line, cut, fit, labelled, rule, stack, width_of
from gputop.render.pages.advice import MAX_WIDTH
from gputop.render.terminal import note_lines, table
from gputop.render.text_report import host as host_text
from gputop.render.text_report import totals
from gputop.render.text_report.host import UNLIMITED_ROWS
from gputop.render.view import View

JOBS_SHOWN, NOTICES_SHOWN, USERS_SHOWN = 20, 12, 20  # --json has them all
LEAST_CAUSE_PCT = 1


def frame(fleet: Fleet, notes: Sequence[str], width: int) -> list[Line]:
    if len(fleet.sessions) == 1:
        return host_text.frame(fleet.first, View(), notes, width)
    if fleet.origin.interval_unknown:
        return summary(fleet, notes, width)
    moment, view = Moment.of(fleet), FleetView(is_screen=False)
    return stack(
        [*chrome.banner(fleet.first, view.common, width), title(moment, width), verdict(moment, width)],
        heat_map(moment, view, width, UNLIMITED_ROWS),
        job_table(moment, view, width, UNLIMITED_ROWS, ended_too=False),
        user_table(moment, view, width, UNLIMITED_ROWS) if any(moment.standings.users) else [],
        advice_pane(moment, view, min(width, MAX_WIDTH), UNLIMITED_ROWS) if moment.notices else [],
        note_lines(notes, width),
    ).lines


def _hours(seconds: float) -> str:
    return units.three_digits(seconds / HOUR_S)


def _causes(spend: GpuTime) -> str:
    parts = sorted(((100 * getattr(spend, cause) / spend.gpu_s, cause) for cause in CAUSES), reverse=True)
    return ", ".join(f"{CAUSE_NAMES[cause]} {units.percent(pct)}" for pct, cause in parts if pct >= LEAST_CAUSE_PCT)


def _totals(moment: Moment, width: int) -> list[Line]:
    found, spend = moment.standings, moment.standings.whole.so_far
    if not spend.is_judged:
        return [[("Too little was seen to judge the waste.", "dim")]]
    told = f"~{_hours(spend.wasted_s)} of {_hours(spend.gpu_s)} GPU-hours ({share(spend)})"
    if spend.priced_s:
        paid = "~" * found.uses_list_prices + units.dollars(spend.usd) + " at list prices" * found.uses_list_prices
        told = f"~{units.dollars(spend.wasted_usd)} of {paid}, or {told}"
    unjudged_pct = 100 * spend.unjudged_s / spend.gpu_s
    told += f": {causes}" if (causes := _causes(spend)) else ""
    told += f"; {units.percent(unjudged_pct)} was not judged" * (unjudged_pct >= LEAST_CAUSE_PCT)
    if spend.standby_pct >= LEAST_CAUSE_PCT:
        told += f". Servers waited for requests for another {units.percent(spend.standby_pct)}"
    if (unused := found.unused.so_far).wasted_s >= LEAST_CAUSE_PCT / 100 * spend.gpu_s:
        told += f". GPUs with no known job account for {moment.waste(unused)}{' GPU-hours' * (not unused.priced_s)}"
    return labelled([("Waste  ", "dim")], f"{told}.", width, "bold")


def _figures(moment: Moment, spend: GpuTime) -> list[str]:
    hours = f"~{_hours(spend.wasted_s)}" if spend.is_judged else units.UNKNOWN
    money = f"~{units.dollars(spend.wasted_usd)}" if spend.priced_s and spend.is_judged else units.UNKNOWN
    money += "+" * bool(spend.priced_s and spend.unpriced_waste_s)
    return [*[money] * moment.standings.is_priced, hours, share(spend)]


def _reason(moment: Moment, job: WasteShare, width: int) -> list[Line]:
    """Its main finding, or else where the time went."""
    if (finding := job.finding) is None:
        spend = job.so_far
        told = [f"No finding: {_causes(spend)}"] * ((spend.wasted_pct or 0) >= NOTABLE_PCT)
        if spend.standby_pct >= NOTABLE_PCT:
            told.append(f"As a server it waits for requests {units.percent(spend.standby_pct)} of the time, uncounted")
        return [line for each in told for line in labelled([("      ", "")], each, width, "dim")]
    advice, member = finding.advice, moment.fleet.sessions[finding.host or ""]
    when = f" ({period_of(finding.from_s, finding.until_s, member)})" if finding.until_s else ""
    lines = labelled([(f"    {SYMBOLS[advice.severity]} ", advice.severity)], advice.title + when, width, "bold")
    lines += labelled([("      ", "")], advice.action, width) if advice.action else []
    return lines + [[("      ", ""), (cut(code, width - 6), "code")] for code in (advice.paste or "").splitlines()[:1]]


def _jobs(moment: Moment, width: int) -> Block:
    jobs = [(job, job.account) for job in moment.standings.jobs.values() if job.account]
    headings = ["#", *["Wasted"] * moment.standings.is_priced, "GPU-h", "Share", "GPUs", "Seen"]
    rows = [
        [str(place), *_figures(moment, job.so_far), str(len(each.gpus)), units.elapsed(each.seen_s - each.began_s)]
        for place, (job, each) in enumerate(jobs[:JOBS_SHOWN], 1)
    ]
    heading, *lines = table([f" {headings[0]}", *headings[1:]], rows, left=0)
    shown = f"{JOBS_SHOWN} of {len(jobs):,}; --json has all" * (len(jobs) > JOBS_SHOWN)
    if shown and (dropped := moment.fleet.accounts.jobs_dropped):
        in_all = f"at least {len(jobs):,}" if moment.fleet.users else f"{len(jobs) + dropped:,}"
        shown = f"{JOBS_SHOWN} of {in_all}; --json has {len(jobs):,}"
    block = Block([rule("Jobs, by what they waste", width, shown), [*heading, ("  Job", "dim")]])
    for line, (job, account) in zip(lines, jobs):
        whose = f"{account.user} " * bool(account.user) + f"on {short_list(hosts_of(account))}"
        name = cut(job_name(account), max(width - width_of(line) - len(whose) - 4, 16))
        block.add([fit([*line, (f"  {name}  ", ""), (whose, "dim")], width), *_reason(moment, job, width)])
    return block if jobs else Block()


def _findings(moment: Moment, width: int, ranks_jobs: bool = True) -> Block:
    """Faults, and what else the ranking has not told."""
    told = [job.finding for job in list(moment.standings.jobs.values())[:JOBS_SHOWN] if job.finding and ranks_jobs]
    said = {(finding.advice.rule, finding.host, finding.job) for finding in told}
    faults, others = [], []
    for notice in notices(moment.fleet, moment.standings, ended_too=True):
        finding = notice.finding
        if (
            not finding
            or finding.advice.rule in (*HARDWARE, "straggler")
            or (at_least(notice.severity, "critical") and finding.until_s is None)
        ):
            faults.append(notice)
        elif not any((finding.advice.rule, each.name, finding.job) in said for each in notice.members):
            others.append(notice)
    sections = []
    for name, each in (("Faults", faults), ("Other advice", others)):
        shown = max(NOTICES_SHOWN, len(silences(moment.fleet)))
        note = f"{shown} of {len(each):,}; --json has all" * (len(each) > shown)
        body = stack(*(notice.lines(width, brief=each is others) for notice in each[:shown]))
        sections.append(Block([rule(name, width, note)]).add(body) if each else Block())
    return stack(*sections)


def _users(moment: Moment, width: int) -> list[Line]:
    if not any(moment.standings.users):
        return []
    users = sorted(user_rows(moment).items(), key=lambda item: -moment.standings.weight(item[1].so_far))
    rows = [
        [cut(name, 32), *_figures(moment, user.so_far), _hours(user.so_far.gpu_s)] for name, user in users[:USERS_SHOWN]
    ]
    headings = ["User", *["Wasted"] * moment.standings.is_priced, "GPU-h", "Share", "Of GPU-h"]
    shown = f"{USERS_SHOWN} of {len(users):,}; --json has all" * (len(users) > USERS_SHOWN)
    return [rule("Users", width, shown), *table(headings, rows)]


def summary(fleet: Fleet, notes: Sequence[str], width: int) -> list[Line]:
    """One job on one host has nothing to be ranked against."""
    moment, prose = Moment.of(fleet), min(width, MAX_WIDTH)
    basis = labelled([], BASIS, prose, "dim")
    if len(fleet.sessions) == 1 and len(moment.standings.jobs) <= 1:
        return host_text.summary(fleet.first, notes, width)
    gpus = sum(len(member.tracks) for member in fleet.sessions.values())
    watched = totals.watched(fleet.origin, fleet.duration_s)
    about = f"{units.count(len(fleet.sessions), 'host')}, {units.count(gpus, 'GPU')}, {watched}"
    top = [*chrome.banner(fleet.first, View(), width), rule("Fleet", prose, about)]
    if fleet.origin.interval_unknown:  # waste rests on time
        return stack(top, _findings(moment, prose, ranks_jobs=False), note_lines(notes, width)).lines
    parts = _jobs(moment, prose), _findings(moment, prose), _users(moment, prose)
    return stack([*top, *_totals(moment, prose)], *parts, basis, note_lines(notes, width)).lines
