"""A fleet's two tables of waste: by job and by user."""

import re
from dataclasses import replace
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.standings import WasteShare
from gputop.render.advice import SYMBOLS
from gputop.render.fleet.figures import FleetTick, share, status_word_of
from gputop.render.fleet.names import short_list
from gputop.render.fleet.view import FleetView
from gputop.render.job_table import without_folders
from gputop.render.lines import Block, Line, MouseTarget, cell_count, section_title, with_style
from gputop.render.progress import PROGRESS_WIDTH, hung_job_ids, progress_summary
from gputop.render.table import Column, fit_columns, heading_line, row_line, table_width

NO_JOB, NO_USER = "(no job known)", "(user unknown)"
NOTABLE_PCT = 10  # waste below this share is dimmed, and its cause is not named unless a finding names it
MIN_JOB_NAME_WIDTH = 20
MIN_USER_NAME_WIDTH, USUAL_USER_NAME_WIDTH = 9, 24  # in the table of users
MAX_OWNER_WIDTH, HOSTS_WIDTH = 12, 16  # in the table of jobs
_INTERPRETER = re.compile(r"^python[\d.]*(?: -[um])* (?=[^-])")


class WasteRow(NamedTuple):
    """One row of a table: a job or a user, and what it wastes."""

    name: str
    waste: WasteShare
    is_placeholder: bool = False  # the row of GPUs with no known job, or of jobs with no known user
    progress: str | None = None


def hosts_of(job: Account) -> list[str]:
    """Return the names of the hosts that a job has run on, in natural order."""
    return sorted({host for host, _job_id in job.parts}, key=units.natural_order)


def job_name(job: Account) -> str:
    """Return a short name for a job: its Slurm id, if any, and its command without the Python interpreter."""
    name = _INTERPRETER.sub("", without_folders(job.name))
    if job.slurm_job and job.slurm_job not in job.name:
        return f"{job.slurm_job} {name}"
    return name


def _name_cell(row: WasteRow) -> Line:
    return [(row.name, "dim" if row.is_placeholder else "")]


def _owner_cell(row: WasteRow) -> Line:
    """Show the user who runs the row's job."""
    job = row.waste.account
    return [(job.user if job and job.user else units.UNKNOWN, "")]


def _hosts_cell(row: WasteRow) -> Line:
    """Show the hosts of the row's job."""
    job = row.waste.account
    return [(short_list(hosts_of(job), HOSTS_WIDTH) if job else "", "dim")]


def _gpu_count_cell(row: WasteRow) -> Line:
    """Show how many GPUs a job or user holds now. With none, a job's row says "ended" and a user's row says 0."""
    if row.waste.gpus:
        return [(f"{row.waste.gpus:,}", "")]
    is_job = row.waste.account is not None
    return [("ended" if is_job else "0", "dim")]


def _cause_cell(row: WasteRow) -> Line:
    """Show in a word why a job wastes GPU time: its main problem, or else where most of the wasted time goes.

    With little waste, an inference server that often waits for requests shows "standby".
    """
    is_running = bool(row.waste.gpus)
    gpu_time = row.waste.now if is_running else row.waste.so_far
    job = row.waste.account
    if job and (finding := job.main_finding(gpu_time, current=is_running)):
        severity = finding.advice.severity
        return [(f"{SYMBOLS[severity]} {status_word_of(finding)}", severity)]
    if (gpu_time.wasted_pct or 0) >= NOTABLE_PCT:
        return [(gpu_time.main_cause or "", "dim")]
    return [("standby" if gpu_time.standby_pct >= NOTABLE_PCT else "", "dim")]


def _progress_cell(row: WasteRow) -> Line:
    return [(row.progress or "", "")]


def _progress_of(tick: FleetTick, account: Account) -> str | None:
    """Return a running job's progress, from the first of its hosts whose output shows steps."""
    for host, job_id in account.parts:
        session = tick.fleet.sessions[host]
        if (job := session.jobs.get(job_id)) and job.progress:
            return progress_summary(job, job.id in hung_job_ids(session))
    return None


def _waste_columns(tick: FleetTick) -> list[Column[WasteRow]]:
    """Return the columns that both tables have: the GPUs held, the waste now, and the waste so far."""

    def waste_now(row: WasteRow) -> Line:
        is_notable = (row.waste.now.wasted_pct or 0) >= NOTABLE_PCT
        return [(tick.waste_text(row.waste.now), "" if is_notable else "dim")]

    def waste_so_far(row: WasteRow) -> Line:
        return [(tick.waste_text(row.waste.so_far), "")]

    now_heading, so_far_heading = tick.headings
    return [
        Column("GPUs", _gpu_count_cell, width=5, priority=2, gap=1),
        Column("Now", waste_now, width=8, priority=0, heading=now_heading, gap=1),
        Column("So far", waste_so_far, width=8, priority=3, heading=so_far_heading, gap=1),
        Column("Share", lambda row: [(share(row.waste.so_far), "dim")], width=5, priority=6, gap=1),
    ]


def _with_name_column(
    title: str, columns: list[Column[WasteRow]], width: int, min_name_width: int, max_name_width: int
) -> list[Column[WasteRow]]:
    """Return the columns that fit in `width`, after a column of names that takes the room they leave."""
    name_column = Column(title, _name_cell, min_name_width, align_left=True, gap=1)
    _, *fitting = fit_columns([name_column, *columns], width)
    room = width - name_column.gap - table_width(fitting)
    return [replace(name_column, width=min(room, max_name_width)), *fitting]


def _sort_by_waste(tick: FleetTick, view: FleetView, page: str, rows: dict[str, WasteRow]) -> list[str]:
    """Return the rows' keys, the most wasteful first, and record that order in the view.

    The user chooses between the waste now and so far. Under "now", rows that hold no GPU go last, by their waste so
    far.
    """
    by_waste_now = view.sorts[page] == "now"

    def rank(key: str) -> tuple[bool, float]:
        waste = rows[key].waste
        gpu_time = waste.now if by_waste_now and waste.gpus else waste.so_far
        weight = float(f"{tick.waste.weight(gpu_time):.2g}")  # rounded, so that near ties do not swap each tick
        goes_last = by_waste_now and not waste.gpus
        return goes_last, -weight

    return view.stable_order(page, sorted(sorted(rows), key=rank))


class TablePage(NamedTuple):
    """The names that differ between the table of jobs and the table of users, which share their drawing code."""

    name: str  # of its page in a `FleetView`
    title: str
    row_name: str  # what one row is, and the action of a click on it


JOBS, USERS = TablePage("jobs", "Jobs", "job"), TablePage("users", "Users", "user")


def _scrolled_table(
    tick: FleetTick,
    view: FleetView,
    page: TablePage,
    rows: dict[str, WasteRow],
    columns: list[Column[WasteRow]],
    width: int,
    height: int,
) -> Block:
    """Return a table under its title, sorted by waste and scrolled so that the selected row is in sight."""
    keys = _sort_by_waste(tick, view, page.name, rows)
    visible_rows = max(height - 2, 1)  # the title and the heading take a line each
    has_focus = view.page == page.name
    position = view.position(page.name) if has_focus else 0
    top = view.scroll_to(page.name, position, visible_count=visible_rows, total_count=len(keys))
    notes = [f"by waste {view.sorts[page.name]}"] if has_focus else []
    if len(keys) > visible_rows:
        notes.append(f"{top + 1}-{top + visible_rows} of {len(keys)}")
    title = section_title(page.title, width, ", ".join(notes))
    block = Block([title, heading_line(columns)], [MouseTarget(0, 0, width, 2, "page", page.name)])
    for key in keys[top : top + visible_rows]:
        line = row_line(columns, rows[key])
        block.targets.append(MouseTarget(0, len(block), width, 1, page.row_name, key))
        block.add([with_style(line, "selected") if view.is_highlighted(page.name, key) else line])
    if not keys:
        why = f"No {page.row_name} matches." if view.host_view.filter else f"No {page.row_name} is known."
        block.add([[(f"  {why}", "dim")]])
    return block


def job_table(tick: FleetTick, view: FleetView, width: int, height: int, ended_too: bool = True) -> Block:
    """Return the table of wasted GPU time by job, for the jobs that match the user's filter."""
    rows = {}
    owner_width = 0
    for key, waste in tick.waste.jobs.items():
        job = waste.account
        has_ended = not waste.gpus
        if job is None or (has_ended and not ended_too):
            continue
        name = job_name(job)
        if not view.host_view.filter or view.matches(name, job.user, *hosts_of(job)):
            rows[key] = WasteRow(name, waste, progress=_progress_of(tick, job))
            owner_width = max(owner_width, cell_count(job.user or ""))
    columns = [
        Column("Hosts", _hosts_cell, HOSTS_WIDTH, priority=5, align_left=True),
        *_waste_columns(tick),
        Column("Why", _cause_cell, width=12, priority=1, align_left=True),
    ]
    if any(row.progress for row in rows.values()):
        columns.append(Column("Progress", _progress_cell, PROGRESS_WIDTH, priority=7, align_left=True))
    if owner_width:
        owner_width = min(max(owner_width, len("User")), MAX_OWNER_WIDTH)
        columns.insert(0, Column("User", _owner_cell, owner_width, priority=4, align_left=True))
    columns = _with_name_column("Job", columns, width, MIN_JOB_NAME_WIDTH, max_name_width=width)
    return _scrolled_table(tick, view, JOBS, rows, columns, width, height)


def user_rows(tick: FleetTick) -> dict[str, WasteShare]:
    """Return each user's waste by name, with one more entry for the GPUs that have no known job."""
    rows = {user or NO_USER: waste for user, waste in tick.waste.users.items()}
    unused = tick.waste.unused
    if unused.gpus or unused.so_far.gpu_s:
        rows[NO_JOB] = unused
    return rows


def user_table(tick: FleetTick, view: FleetView, width: int, height: int) -> Block:
    """Return the table of users. The view's filter applies only while that table has the focus."""
    rows = {
        name: WasteRow(name, waste, is_placeholder=name in (NO_JOB, NO_USER))
        for name, waste in user_rows(tick).items()
        if view.page != USERS.name or view.matches(name)
    }
    longest_name = max(map(cell_count, rows), default=0)
    min_name_width, max_name_width = min(longest_name, MIN_USER_NAME_WIDTH), max(longest_name, USUAL_USER_NAME_WIDTH)
    columns = _with_name_column("User", _waste_columns(tick), width, min_name_width, max_name_width)
    return _scrolled_table(tick, view, USERS, rows, columns, width, height)
