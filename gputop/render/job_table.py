"""One row a job, which unfolds into its launcher, ranks and workers."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.lines import Block, Line, Target, cells, cut, fit, rule, with_style
from gputop.render.view import Row, View
from gputop.samples import Placement, Process, Usage

MIN_COMMAND_WIDTH = 26
_PROGRAM_FOLDERS = re.compile(r"(?<!\S)/\S*/s?bin/(?=[^/\s]+(?:\s|$))")  # the job's own page has the command in full
_WHERE = attrgetter("gpu", "gpu_instance", "attribution")
NOT_VISIBLE = "(a pid not visible here)"


class Entry(NamedTuple):
    """A whole job, or one of its processes."""

    row: Row
    process: Process
    placements: Sequence[Placement]
    usage: Sequence[Usage]
    prefix: str = ""


def command_of(process: Process) -> str:
    """Or why there is none to show."""
    if process.command is None and (process.traits or process.known_pid is None):
        return f"({process.traits or 'known by its labels alone'})"
    return process.command or NOT_VISIBLE


def without_folders(command: str) -> str:
    return _PROGRAM_FOLDERS.sub("", command, count=2)


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _gpus(entry: Entry) -> str:
    return _gpus_text(tuple(map(_WHERE, entry.placements)))


@lru_cache(maxsize=256)
def _gpus_text(places: tuple[tuple[int, int | None, str], ...]) -> str:
    """Every job's is needed for the column's width, and most jobs share theirs with others."""
    marks = {attribution for _, _, attribution in places}
    indices = units.index_ranges([gpu for gpu, _, _ in places])
    instance = places[0][1] if len(places) == 1 else None
    indices += "" if instance is None else f":{instance}"
    return f"{indices}?" if "candidate" in marks else f"~{indices}" if "inferred" in marks else indices


def _memory(entry: Entry) -> float | None:
    """A sum with a part missing would pass for the whole."""
    parts = [placed.memory_bytes for placed in entry.placements]
    return None if None in parts or not parts else sum(filter(None, parts))


def _share(entry: Entry) -> float | None:
    total = _total(placed.util_pct for placed in entry.placements)
    return total and total / len({placed.gpu for placed in entry.placements if placed.util_pct is not None})


class Column(NamedTuple):
    title: str
    width: int
    priority: int  # the highest is dropped first
    value: Callable[[Entry], Any]
    text: Callable[[Any], str] = str
    left: bool = False
    largest_first: bool = True


def _columns(time_s: float) -> list[Column]:
    return [
        Column("PID", 7, 0, lambda e: e.process.known_pid, largest_first=False),
        Column("User", 8, 3, lambda e: e.process.user, left=True, largest_first=False),
        Column("GPU", 4, 1, _gpus, left=True, largest_first=False),
        Column("Util", 4, 4, _share, units.percent),
        Column("Memory", 8, 2, _memory, units.size),
        Column(
            "CPU", 6, 5, lambda e: _total(v for u in e.usage for v in (u.cpu_pct, u.workers_cpu_pct)), "{:.0f}%".format
        ),
        Column("RAM", 8, 7, lambda e: _total(usage.rss_bytes for usage in e.usage), units.size),
        Column("Time", 6, 6, lambda e: e.process.started_s and time_s - e.process.started_s, units.elapsed),
        Column("Slurm", 8, 8, lambda e: e.process.slurm_job, left=True, largest_first=False),
        Column("Container", 12, 9, lambda e: e.process.container, left=True, largest_first=False),
        Column("Command", 0, 0, lambda e: e.process.command or e.process.name, left=True, largest_first=False),
    ]


SORT_KEYS = tuple(column.title for column in _columns(0))


def _matches(job: Job, words: list[str]) -> bool:
    facts = (
        fact
        for p in job.processes
        for fact in (p.known_pid, *p.worker_pids, p.user, p.command, p.name, p.slurm_job, p.container)
    )
    text = " ".join(str(fact) for fact in facts if fact).casefold()
    return all(word in text for word in words)


def process_entries(job: Job) -> list[Entry]:
    entries = []
    for process in job.processes:
        branch = "" if process is job.root else "└ " if process is job.processes[-1] else "├ "
        workers = len(process.worker_pids)
        tags = [f"rank {process.rank}"] * (process.rank is not None) + [f"+{units.count(workers, 'worker')}"] * bool(
            workers
        )
        entries.append(
            Entry(
                Row(job=job.id, pid=process.pid),
                process,
                [placed for placed in job.placements if placed.pid == process.pid],
                [job.usage[process.pid]] if process.pid in job.usage else [],
                branch + "".join(f"{tag} " for tag in tags),
            )
        )
    return entries


def _folds(job: Job) -> bool:
    return len(job.processes) > 1 or bool(job.root.worker_pids)


def table_entries(session: Session, view: View) -> list[Entry]:
    """Filtered, sorted and unfolded as the view says. Unknown values sort last."""
    words = view.filter.casefold().split()
    jobs = [job for job in session.shown_jobs() if not words or _matches(job, words)]
    column = _columns(session.time_s)[SORT_KEYS.index(view.sort)]
    whole = [Entry(Row(job=job.id), job.root, job.placements, list(job.usage.values())) for job in jobs]
    keyed = [(column.value(entry), job, entry) for job, entry in zip(jobs, whole)]
    ordered = sorted(
        (k for k in keyed if k[0] is not None), key=lambda k: k[0], reverse=column.largest_first != view.reverse
    )
    entries = []
    for _, job, entry in ordered + [k for k in keyed if k[0] is None]:
        if _folds(job) and view.tree != (job.id in view.toggled):
            first, *rest = process_entries(job)
            entries += [first._replace(row=entry.row), *rest]
        else:
            entries.append(entry)
    return entries


def _fitting(columns: list[Column], entries: Sequence[Entry], view: View, width: int) -> list[Column]:
    def sized(column: Column) -> Column:
        """Text columns take what they need. They only change when the jobs do."""
        if column.title not in ("User", "GPU", "Slurm"):
            return column
        needed = max((cells(text) for text in set(map(column.value, entries)) if text), default=0)
        return column._replace(width=min(max(needed, len(column.title) + 1), 16))

    optional = ("Slurm", "Container")
    columns = [sized(c) for c in columns if c.title not in optional or any(map(c.value, entries))]
    while len(columns) > 2 and 1 + sum(column.width + 2 for column in columns) + MIN_COMMAND_WIDTH > width:
        columns.remove(
            max(columns, key=lambda column: 0.5 if column.title == view.sort and column.priority else column.priority)
        )
    return columns


def _line(session: Session, view: View, entry: Entry, columns: list[Column], width: int) -> Line:
    job = session.job(entry.row.job)
    folds = entry.row.pid is None and job is not None and _folds(job)
    marker = (
        "*"
        if entry.row in view.tagged
        else ("▾" if view.tree != (entry.row.job in view.toggled) else "▸")
        if folds
        else " "
    )
    line: Line = [(marker, "warning" if marker == "*" else "dim")]
    for column in columns[:-1]:
        value = column.value(entry)
        text = units.UNKNOWN if value is None else column.text(value)
        if column.title == "Memory" and job and job.server and entry.process is job.root:
            value = job.server.now.kv_cache_pct  # what it holds was all taken at its start
            text = f"KV {units.percent(value)}"
        text = cut(text, column.width) + " " * (column.width - cells(text)) if column.left else text.rjust(column.width)
        line.append(
            (
                text + "  ",
                "dim" if value is None or column.priority > 5 else "memory" if column.title == "Memory" else "",
            )
        )
    command = without_folders(entry.process.command or entry.process.name or "")
    line = fit([*line, (entry.prefix, "dim"), (command or command_of(entry.process), "" if command else "dim")], width)
    return with_style(line, "selected") if entry.row == view.selected and view.page == "overview" else line


def process_rows(
    session: Session, view: View, entries: Sequence[Entry], width: int, shown: slice = slice(None)
) -> Block:
    columns = _fitting(_columns(session.time_s), entries, view, width)
    heading: Line = [(" ", "")]
    block, x = Block([heading]), 1
    for column in columns:
        sorts = column.title == view.sort and view.page == "overview"
        title = column.title if column.left else column.title.rjust(column.width)
        title += ("▽" if column.largest_first != view.reverse else "△") if sorts else ""
        heading.append((title.ljust(column.width + 2), "bold" if sorts else "dim"))
        block.targets.append(Target(x, 0, max(column.width, len(title)), 1, "sort_by", column.title))
        x += column.width + 2
    for entry in entries[shown]:
        block.targets += [
            Target(0, len(block), width, 1, "select", entry.row),
            Target(0, len(block), 2, 1, "fold_row", entry.row),
        ]
        block.add([_line(session, view, entry, columns, width)])
    return block


def job_table(session: Session, view: View, entries: Sequence[Entry], width: int, height: int) -> Block:
    """Scrolls the view just enough to keep the selection in sight."""
    rows = max(height - 2, 1)
    position = next((i for i, entry in enumerate(entries) if entry.row == view.selected), None)
    if position is not None:
        view.scroll = min(max(view.scroll, position - rows + 1), position)
    view.scroll = max(min(view.scroll, len(entries) - rows), 0)
    marks = {placed.attribution for entry in entries for placed in entry.placements}
    notes = [
        f"user {','.join(session.users)}" * bool(session.users),
        f"filter: {view.filter}" * bool(view.filter),
        "~ inferred" * ("inferred" in marks),
        "? candidate" * ("candidate" in marks),
        f"{view.scroll + 1}-{view.scroll + rows} of {len(entries)}" * (len(entries) > rows),
    ]
    block = Block([rule("Jobs", width, ", ".join(filter(None, notes)))])
    if entries:
        return block.add(process_rows(session, view, entries, width, slice(view.scroll, view.scroll + rows)))
    return block.add([[("  " + _why_empty(session, view), "dim")]])


def _why_empty(session: Session, view: View) -> str:
    if session.jobs:
        return "No job matches."
    if session.host.name is None:
        return "This log holds no processes."
    if not session.tracks:
        return "No job is running."
    in_use = any(track.phase.name not in ("idle", "unknown") for track in session.tracks)
    return "The driver lists no process, though a GPU is at work." if in_use else "No process is listed on these GPUs."
