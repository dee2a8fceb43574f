"""Several hosts as text: one frame, and the summary with its jobs ranked by their waste."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.ledger import CAUSES, GpuTime
from gputop.advisor.accounting.standings import WasteShare
from gputop.advisor.accounting.waste import WASTE_DEFINITION
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.render import chrome
from gputop.render.advice import SYMBOLS, period_of
from gputop.render.all_advice import MAX_WIDTH
from gputop.render.fleet.figures import CAUSE_NAMES, FleetTick, share
from gputop.render.fleet.heat import heat_map
from gputop.render.fleet.names import short_list
from gputop.render.fleet.notices import Notice, is_about_one_place, notices, silent_host_notices
from gputop.render.fleet.summary import advice_pane, title, verdict
from gputop.render.fleet.tables import NOTABLE_PCT, hosts_of, job_name, job_table, user_rows, user_table
from gputop.render.fleet.view import FleetView
from gputop.render.lines import Block, Line, fit_to_width, section_title, stack, truncate, width_of, wrap_beside_label
from gputop.render.table import text_table
from gputop.render.terminal import note_lines
from gputop.render.text_report import host as host_text
from gputop.render.text_report import totals
from gputop.render.text_report.host import UNLIMITED_ROWS
from gputop.render.view import View

JOBS_SHOWN, NOTICES_SHOWN, USERS_SHOWN = 20, 12, 20  # --json has them all
MIN_NAMED_PCT = 1  # a smaller share of the GPU time is not mentioned
MIN_JOB_NAME_WIDTH, MAX_USER_NAME_WIDTH = 16, 32
REASON_INDENT: Line = [(" " * 6, "")]


def frame(fleet: Fleet, notes: Sequence[str], width: int) -> list[Line]:
    """Return the overview of several hosts as text of any height. A single host gets its own overview instead."""
    if len(fleet.sessions) == 1:
        return host_text.frame(fleet.first, View(), notes, width)
    if fleet.origin.interval_unknown:  # the overview is built on waste, which a log without times cannot give
        return summary(fleet, notes, width)
    tick, view = FleetTick.of(fleet), FleetView(is_screen=False)
    return stack(
        [*chrome.banner(fleet.first, view.host_view, width), title(tick, width), verdict(tick, width)],
        heat_map(tick, view, width, UNLIMITED_ROWS),
        job_table(tick, view, width, UNLIMITED_ROWS, ended_too=False),
        user_table(tick, view, width, UNLIMITED_ROWS) if any(tick.waste.users) else [],
        advice_pane(tick, view, min(width, MAX_WIDTH), UNLIMITED_ROWS) if tick.notices else [],
        note_lines(notes, width),
    ).lines


def _hours(seconds: float) -> str:
    return units.three_digits(seconds / units.HOUR_S)


def _causes_text(gpu_time: GpuTime) -> str:
    """List the causes of waste with their shares, the largest first, such as "idle 20%, pauses 4%"."""
    shares = sorted(((100 * getattr(gpu_time, cause) / gpu_time.gpu_s, cause) for cause in CAUSES), reverse=True)
    return ", ".join(f"{CAUSE_NAMES[cause]} {units.percent(pct)}" for pct, cause in shares if pct >= MIN_NAMED_PCT)


def _total_waste_text(gpu_time: GpuTime, uses_list_prices: bool) -> str:
    """Write how much of some GPU time was wasted, in money if it is priced and in GPU-hours, and on what."""
    text = f"~{_hours(gpu_time.wasted_s)} of {_hours(gpu_time.gpu_s)} GPU-hours ({share(gpu_time)})"
    if gpu_time.priced_s:
        paid = f"~{units.dollars(gpu_time.usd)} at list prices" if uses_list_prices else units.dollars(gpu_time.usd)
        text = f"~{units.dollars(gpu_time.wasted_usd)} of {paid}, or {text}"
    if causes := _causes_text(gpu_time):
        text += f": {causes}"
    unjudged_pct = 100 * gpu_time.unjudged_s / gpu_time.gpu_s
    if unjudged_pct >= MIN_NAMED_PCT:
        text += f"; {units.percent(unjudged_pct)} was not judged"
    return text


def _total_waste_lines(tick: FleetTick, width: int) -> list[Line]:
    """Return the paragraph on what the whole fleet has wasted so far."""
    whole, without_job = tick.waste.whole.so_far, tick.waste.unused.so_far
    if not whole.is_judged:
        return [[("Too little was seen to judge the waste.", "dim")]]
    sentences = [_total_waste_text(whole, tick.waste.uses_list_prices)]
    if whole.standby_pct >= MIN_NAMED_PCT:
        sentences.append(f"Servers waited for requests for another {units.percent(whole.standby_pct)}")
    if without_job.wasted_s >= MIN_NAMED_PCT / 100 * whole.gpu_s:
        unit = "" if without_job.priced_s else " GPU-hours"
        sentences.append(f"GPUs with no known job account for {tick.waste_text(without_job)}{unit}")
    return wrap_beside_label([("Waste  ", "dim")], ". ".join(sentences) + ".", width, "bold")


def _waste_headings(tick: FleetTick) -> list[str]:
    """Return the headings of the columns for wasted money (if there are prices), GPU-hours and share."""
    return ["Wasted", "GPU-h", "Share"] if tick.waste.is_priced else ["GPU-h", "Share"]


def _waste_cells(tick: FleetTick, gpu_time: GpuTime) -> list[str]:
    """Return the wasted money if the fleet has prices, the wasted GPU-hours, and their share of all the time."""
    hours = f"~{_hours(gpu_time.wasted_s)}" if gpu_time.is_judged else units.UNKNOWN
    if not tick.waste.is_priced:
        return [hours, share(gpu_time)]
    money = f"~{units.dollars(gpu_time.wasted_usd)}" if gpu_time.priced_s and gpu_time.is_judged else units.UNKNOWN
    if gpu_time.priced_s and gpu_time.unpriced_waste_s:
        money += "+"  # GPUs with no price wasted time too
    return [money, hours, share(gpu_time)]


def _unexplained_waste_lines(gpu_time: GpuTime, width: int) -> list[Line]:
    """For a job in which no rule found a problem, say what its time was wasted on, if that is a notable share.

    An inference server's wait for requests ("standby") is mentioned too, although it is not waste.
    """
    sentences = []
    if (gpu_time.wasted_pct or 0) >= NOTABLE_PCT:
        sentences.append(f"No finding: {_causes_text(gpu_time)}")
    if gpu_time.standby_pct >= NOTABLE_PCT:
        standby = units.percent(gpu_time.standby_pct)
        sentences.append(f"This server waits for requests {standby} of the time, which is not counted as waste")
    return [line for sentence in sentences for line in wrap_beside_label(REASON_INDENT, sentence, width, "dim")]


def _reason_lines(tick: FleetTick, job: WasteShare, width: int) -> list[Line]:
    """Return the lines under a job's row: its main finding with what to do, or else where its time went."""
    finding = job.finding
    if finding is None:
        return _unexplained_waste_lines(job.so_far, width)
    advice, title = finding.advice, finding.advice.title
    if finding.until_s:
        title += f" ({period_of(finding.from_s, finding.until_s, tick.fleet.sessions[finding.host or ''])})"
    lines = wrap_beside_label([(f"    {SYMBOLS[advice.severity]} ", advice.severity)], title, width, "bold")
    if advice.action:
        lines += wrap_beside_label(REASON_INDENT, advice.action, width)
    if advice.paste:
        first_code_line = advice.paste.splitlines()[0]
        lines.append([*REASON_INDENT, (truncate(first_code_line, width - width_of(REASON_INDENT)), "code")])
    return lines


def _shown_note(shown: int, total: int) -> str:
    """Return the note for the title of a list that was cut short, or nothing if it is whole."""
    return f"{shown} of {total:,}; --json has all" if total > shown else ""


def _jobs_shown_note(fleet: Fleet, kept: int) -> str:
    """Return a note such as "20 of 310; --json has 200" for a list of jobs that was cut short, or else "".

    A long recording remembers only `kept` jobs, and just counts the ones that it has dropped.
    """
    dropped = fleet.accounts.jobs_dropped
    if kept <= JOBS_SHOWN or not dropped:
        return _shown_note(JOBS_SHOWN, kept)
    # Under a filter by user the true total is unknown, since the dropped jobs' users were not recorded.
    total = f"at least {kept:,}" if fleet.users else f"{kept + dropped:,}"
    return f"{JOBS_SHOWN} of {total}; --json has {kept:,}"


def _with_job_name(figures: Line, job: Account, width: int) -> Line:
    """Return a row of figures followed by the job's name, its user and its hosts."""
    hosts = f"on {short_list(hosts_of(job))}"
    owner = f"{job.user} {hosts}" if job.user else hosts
    name = truncate(job_name(job), max(width - width_of(figures) - len(owner) - 4, MIN_JOB_NAME_WIDTH))
    return fit_to_width([*figures, (f"  {name}  ", ""), (owner, "dim")], width)


def _job_ranking(tick: FleetTick, width: int) -> Block:
    """Return the jobs that have wasted the most, each with the reason under it."""
    jobs = [(job, job.account) for job in tick.waste.jobs.values() if job.account]
    if not jobs:
        return Block()
    rows = []
    for rank, (job, account) in enumerate(jobs[:JOBS_SHOWN], 1):
        seen_for = units.elapsed(account.seen_s - account.began_s)
        rows.append([str(rank), *_waste_cells(tick, job.so_far), str(len(account.gpus)), seen_for])
    heading, *row_lines = text_table([" #", *_waste_headings(tick), "GPUs", "Seen"], rows, left=0)
    title = section_title("Jobs, by what they waste", width, _jobs_shown_note(tick.fleet, len(jobs)))
    block = Block([title, [*heading, ("  Job", "dim")]])
    for figures, (job, account) in zip(row_lines, jobs):
        block.add([_with_job_name(figures, account, width), *_reason_lines(tick, job, width)])
    return block


def _is_fault(notice: Notice) -> bool:
    """Return whether a problem is listed under "Faults" rather than "Other advice".

    Faults are hosts that do not answer, bad hardware, stragglers, and anything critical that is still going on.
    """
    finding = notice.finding
    if finding is None or is_about_one_place(finding):
        return True
    return notice.severity == "critical" and finding.until_s is None


def _repeats(notice: Notice, findings: Sequence[Finding]) -> bool:
    """Return whether one of `findings` is by the notice's rule, about the same job, on one of the notice's hosts."""
    if notice.finding is None:
        return False
    rule_and_job = notice.finding.advice.rule, notice.finding.job
    hosts = {member.name for member in notice.members}
    return any((finding.advice.rule, finding.job) == rule_and_job and finding.host in hosts for finding in findings)


def _notice_section(title: str, listed: Sequence[Notice], limit: int, width: int, brief: bool) -> Block:
    """Return the first `limit` problems, each with its evidence and action, under a title. It is empty without any."""
    if not listed:
        return Block()
    cards = stack(*(notice.lines(width, brief) for notice in listed[:limit]))
    return Block([section_title(title, width, _shown_note(limit, len(listed)))]).add(cards)


def _faults_and_other_advice(tick: FleetTick, width: int, already_shown: Sequence[Finding] = ()) -> Block:
    """Return the faults in full, and then briefly the other advice that is not among `already_shown`."""
    all_notices = notices(tick.fleet, tick.waste, ended_too=True)
    faults = [notice for notice in all_notices if _is_fault(notice)]
    others = [notice for notice in all_notices if not _is_fault(notice) and not _repeats(notice, already_shown)]
    limit = max(NOTICES_SHOWN, len(silent_host_notices(tick.fleet)))  # higher if many hosts do not answer
    return stack(
        _notice_section("Faults", faults, limit, width, brief=False),
        _notice_section("Other advice", others, limit, width, brief=True),
    )


def _user_ranking(tick: FleetTick, width: int) -> list[Line]:
    """Return the table of the users who have wasted the most, or no lines if no user is known."""
    if not any(tick.waste.users):
        return []
    times = {name: waste.so_far for name, waste in user_rows(tick).items()}
    names = sorted(times, key=lambda name: -tick.waste.weight(times[name]))
    rows = [
        [truncate(name, MAX_USER_NAME_WIDTH), *_waste_cells(tick, times[name]), _hours(times[name].gpu_s)]
        for name in names[:USERS_SHOWN]
    ]
    title = section_title("Users", width, _shown_note(USERS_SHOWN, len(names)))
    return [title, *text_table(["User", *_waste_headings(tick), "Total GPU-h"], rows)]


def summary(fleet: Fleet, notes: Sequence[str], width: int, verbose: bool = False) -> list[Line]:
    """Return the summary of a fleet: its waste, its jobs and users ranked by waste, its faults, and other advice."""
    tick, prose_width = FleetTick.of(fleet), min(width, MAX_WIDTH)
    if len(fleet.sessions) == 1 and len(tick.waste.jobs) <= 1:  # there is nothing to rank
        return host_text.summary(fleet.first, notes, width, verbose=verbose)
    gpu_count = sum(len(member.tracks) for member in fleet.sessions.values())
    watched = totals.watched(fleet.origin, fleet.duration_s)
    about = f"{units.count(len(fleet.sessions), 'host')}, {units.count(gpu_count, 'GPU')}, {watched}"
    top = [*chrome.banner(fleet.first, View(), width), section_title("Fleet", prose_width, about)]
    if fleet.origin.interval_unknown:  # without times there is no waste to give
        return stack(top, _faults_and_other_advice(tick, prose_width), note_lines(notes, width)).lines
    ranked_jobs = list(tick.waste.jobs.values())[:JOBS_SHOWN]
    return stack(
        [*top, *_total_waste_lines(tick, prose_width)],
        _job_ranking(tick, prose_width),
        _faults_and_other_advice(tick, prose_width, [job.finding for job in ranked_jobs if job.finding]),
        _user_ranking(tick, prose_width),
        wrap_beside_label([], WASTE_DEFINITION, prose_width, "dim"),
        note_lines(notes, width),
    ).lines
