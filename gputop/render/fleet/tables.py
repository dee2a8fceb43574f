"""Waste by job and by user."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.standings import WasteShare
from gputop.render.advice import SYMBOLS
from gputop.render.fleet.figures import Moment, in_a_word, share
from gputop.render.fleet.names import short_list
from gputop.render.fleet.view import FleetView
from gputop.render.job_table import without_folders
from gputop.render.lines import Block, Line, Span, Target, cells, cut, fit, rule, with_style

NO_JOB, NO_USER = "(no job known)", "(user unknown)"
LEAST_NAME_WIDTH = 20
_INTERPRETER = re.compile(r"^python[\d.]*(?: -[um])* (?=[^-])")
NOTABLE_PCT = 10  # of waste, to name its cause where no finding does


class Column(NamedTuple):
    title: str
    width: int
    priority: int  # the highest is dropped first
    text: Callable[[WasteShare], Span]
    left: bool = False


def hosts_of(account: Account) -> list[str]:
    return sorted({host for host, _ in account.parts}, key=units.natural_order)


def job_name(account: Account) -> str:
    slurm = f"{account.slurm_job} " if account.slurm_job and account.slurm_job not in account.name else ""
    return slurm + _INTERPRETER.sub("", without_folders(account.name))


def _why(standing: WasteShare) -> Span:
    spend = standing.now if standing.gpus else standing.so_far
    if finding := standing.account and standing.account.main_finding(spend, current=bool(standing.gpus)):
        advice = finding.advice
        return f"{SYMBOLS[advice.severity]} {in_a_word(finding)}", advice.severity
    if (spend.wasted_pct or 0) >= NOTABLE_PCT:
        return spend.main_cause or "", "dim"
    return "standby" * (spend.standby_pct >= NOTABLE_PCT), "dim"


def _money(moment: Moment) -> list[Column]:
    now, so_far = moment.headings
    return [
        Column("GPUs", 5, 2, lambda s: (f"{s.gpus:,}", "") if s.gpus else ("ended" if s.account else "0", "dim")),
        Column(now, 8, 0, lambda s: (moment.waste(s.now), "" if (s.now.wasted_pct or 0) >= NOTABLE_PCT else "dim")),
        Column(so_far, 8, 3, lambda s: (moment.waste(s.so_far), "")),
        Column("Share", 5, 6, lambda s: (share(s.so_far), "dim")),
    ]


def _table(
    view: FleetView,
    page: str,
    names: dict[str, str],
    rows: dict[str, WasteShare],
    columns: list[Column],
    size: tuple[int, int],
) -> Block:
    """The name comes first, and takes the room that is left."""
    (width, height), order = size, view.orders[page]
    least = LEAST_NAME_WIDTH if page == "jobs" else min(max(map(cells, names.values()), default=0), 9)
    while len(columns) > 1 and least + 1 + sum(column.width + 1 + column.left for column in columns) > width:
        columns.remove(max(columns, key=lambda column: column.priority))
    name_width, shown = width - 1 - sum(column.width + 1 + column.left for column in columns), max(height - 2, 1)
    name_width = name_width if page == "jobs" else min(name_width, max(24, *map(cells, names.values()), 0))

    def line(name: Span, spans: Sequence[Span]) -> Line:
        parts = fit([(" ", ""), (cut(name[0], name_width), name[1])], name_width + 1)
        for column, (text, style) in zip(columns, spans):
            text = cut(text, column.width)
            parts += (
                fit([("  " + text, style)], column.width + 2)
                if column.left
                else [(text.rjust(column.width + 1), style)]
            )
        return parts

    position = view.position(page) if view.page == page else 0
    top = view.scroll_to(page, position, position, shown, len(order))
    notes = [f"by waste {view.sorts[page]}"] * (view.page == page) + [f"{top + 1}-{top + shown} of {len(order)}"] * (
        len(order) > shown
    )
    block = Block([rule(page.capitalize(), width, ", ".join(notes))], [Target(0, 0, width, 2, "page", page)])
    block.add([line((page[:-1].capitalize(), "dim"), [(column.title, "dim") for column in columns])])
    for key in order[top : top + shown]:
        row = line(
            (names[key], "dim" if key in (NO_JOB, NO_USER) else ""), [column.text(rows[key]) for column in columns]
        )
        block.targets.append(Target(0, len(block), width, 1, page[:-1], key))
        block.add([with_style(row, "selected") if view.is_marked(page, key) else row])
    return block if order else block.add([[("  None matches." if view.common.filter else "  None is known.", "dim")]])


def _sort(moment: Moment, view: FleetView, page: str, rows: dict[str, WasteShare]) -> None:
    def rank(key: str) -> tuple[bool, float]:
        row, is_now = rows[key], view.sorts[page] == "now"
        spend = row.now if is_now and row.gpus else row.so_far
        return is_now and not row.gpus, -float(f"{moment.standings.weight(spend):.2g}")

    view.ordered(page, sorted(sorted(rows), key=rank))


def job_table(moment: Moment, view: FleetView, width: int, height: int, ended_too: bool = True) -> Block:
    accounts = {
        key: each.account for key, each in moment.standings.jobs.items() if each.account and (ended_too or each.gpus)
    }
    if view.common.filter:
        accounts = {k: a for k, a in accounts.items() if view.matches(job_name(a), a.user, *hosts_of(a))}
    rows = {key: moment.standings.jobs[key] for key in accounts}
    _sort(moment, view, "jobs", rows)
    user_width = min(max((cells(each.user or "") for each in accounts.values()), default=0), 12)
    columns = [
        Column("User", max(user_width, 4), 4, lambda s: ((s.account and s.account.user) or units.UNKNOWN, ""), True),
        Column("Hosts", 16, 5, lambda s: (short_list(hosts_of(s.account), 16) if s.account else "", "dim"), True),
        *_money(moment),
        Column("Why", 12, 1, _why, True),
    ]
    names = {key: job_name(account) for key, account in accounts.items()}
    return _table(view, "jobs", names, rows, columns[not user_width :], (width, height))


def user_rows(moment: Moment) -> dict[str, WasteShare]:
    found = moment.standings
    unused = {NO_JOB: found.unused} if found.unused.gpus or found.unused.so_far.gpu_s else {}
    return {user or NO_USER: standing for user, standing in found.users.items()} | unused


def user_table(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    rows = {
        name: standing for name, standing in user_rows(moment).items() if view.page != "users" or view.matches(name)
    }
    _sort(moment, view, "users", rows)
    return _table(view, "users", {name: name for name in rows}, rows, _money(moment), (width, height))
