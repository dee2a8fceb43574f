"""The table of jobs: one row for each, which unfolds into its launcher and its ranks."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.lines import Block, Line, MouseTarget, Span, cell_count, fit_to_width, section_title, with_style
from gputop.render.progress import PROGRESS_WIDTH, hung_job_ids, progress_summary
from gputop.render.table import Column, fit_columns, heading_line, row_line, sort_rows, sort_targets
from gputop.render.view import Row, View
from gputop.samples import Placement, Process, Usage

MARKER_WIDTH = 1  # for the mark of a tagged, folded or unfolded row
MIN_COMMAND_WIDTH = 28
MIN_COMMAND_WIDTH_BESIDE_PROGRESS = 18  # so that both fit in 80 columns
MAX_TEXT_WIDTH = 16
SORTED_PRIORITY = 1  # the column that the table is sorted by is the last to be dropped
HIDDEN_WHEN_EMPTY = ("Progress", "Slurm", "Container")
SIZED_TO_CONTENT = ("User", "GPU", "Slurm")  # their texts change only when the jobs do, so the table stays still
NOT_VISIBLE = "(process not visible from here)"
_PROGRAM_FOLDERS = re.compile(r"(?<!\S)/\S*/s?bin/(?=[^/\s]+(?:\s|$))")
_gpu_instance_and_attribution = attrgetter("gpu", "gpu_instance", "attribution")


class JobRow(NamedTuple):
    """One row of the job table: a whole job, or one of its processes."""

    row: Row
    job: Job
    process: Process
    placements: Sequence[Placement]
    usage: Sequence[Usage]
    prefix: str = ""  # before the command: the tree's branch, the rank and the number of workers
    is_hung: bool = False


def command_of(process: Process) -> str:
    """Return the process's command line or, in brackets, why there is none to show."""
    if process.command is None and (process.traits or process.known_pid is None):
        return f"({process.traits or 'command unknown'})"
    return process.command or NOT_VISIBLE


def without_folders(command: str) -> str:
    """Return the command without the `/…/bin/` before its interpreter and its program, to save room in a table."""
    return _PROGRAM_FOLDERS.sub("", command, count=2)


def _sum_of_known(values: Iterable[float | None]) -> float | None:
    """Return the sum of the values that are not None, or None if all are."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _gpus(entry: JobRow) -> str:
    """Return the row's text for the GPU column, such as "0-3"."""
    return _gpus_text(tuple(map(_gpu_instance_and_attribution, entry.placements)))


@lru_cache(maxsize=256)  # every job's text is needed for the column's width, and most jobs share theirs with others
def _gpus_text(placements: tuple[tuple[int, int | None, str], ...]) -> str:
    """Write the GPUs of (GPU index, MIG instance, how it is known) triples, such as "0-3", or "0:2" for a MIG instance.

    "~0" means that gputop inferred the GPU, and "0?" that the process is only one of several candidates for it.
    """
    text = units.index_ranges([gpu for gpu, _, _ in placements])
    if len(placements) == 1:
        ((_, mig_instance, _),) = placements
        if mig_instance is not None:
            text += f":{mig_instance}"
    attributions = {attribution for _, _, attribution in placements}
    if "candidate" in attributions:
        return f"{text}?"
    return f"~{text}" if "inferred" in attributions else text


def _gpu_memory_bytes(entry: JobRow) -> float | None:
    """Return the row's GPU memory, or None if any part is unknown: a partial sum would pass for the whole."""
    parts = [placement.memory_bytes for placement in entry.placements]
    return None if None in parts else _sum_of_known(parts)


def _mean_util_pct(entry: JobRow) -> float | None:
    """Return the utilization that the row's processes cause, averaged over the GPUs that report it."""
    total_pct = _sum_of_known(placement.util_pct for placement in entry.placements)
    if total_pct is None:
        return None
    return total_pct / len({placement.gpu for placement in entry.placements if placement.util_pct is not None})


def _cpu_pct(entry: JobRow) -> float | None:
    """Return the CPU use of the row's processes together with their workers."""
    return _sum_of_known(pct for usage in entry.usage for pct in (usage.cpu_pct, usage.workers_cpu_pct))


def _ram_bytes(entry: JobRow) -> float | None:
    return _sum_of_known(usage.rss_bytes for usage in entry.usage)


def _age_s(time_s: float, entry: JobRow) -> float | None:
    """Return how long the row's process has been running at `time_s`."""
    started_s = entry.process.started_s
    return None if started_s is None else time_s - started_s


def _memory_cell(entry: JobRow) -> Line:
    """Show the row's GPU memory. An inference server reserves its memory at start, so its KV cache is shown instead."""
    server = entry.job.server
    if server and entry.process is entry.job.root:
        used_pct = server.now.kv_cache_pct
        return [(f"KV {units.percent(used_pct)}", "dim" if used_pct is None else "memory")]
    memory_bytes = _gpu_memory_bytes(entry)
    return [(units.size(memory_bytes), "dim" if memory_bytes is None else "memory")]


def _progress(entry: JobRow) -> str | None:
    """Return the text of the Progress column, which only a job's first row has."""
    if entry.job.progress is None or entry.process is not entry.job.root:
        return None
    return progress_summary(entry.job, entry.is_hung)


def _progress_cell(entry: JobRow) -> Line:
    return [(_progress(entry) or "", "critical" if entry.is_hung else "")]


def _progress_order(entry: JobRow) -> float | None:
    """Return the share of its steps that the row's job has taken. A job with no total sorts below the others."""
    progress = entry.job.progress
    if progress is None:
        return None
    return -1 if progress.done_pct is None else progress.done_pct


def _command_or_name(entry: JobRow) -> str | None:
    return entry.process.command or entry.process.name


def _command_cell(entry: JobRow) -> Line:
    """Show the row's place in its job's tree and its command, or else why there is no command."""
    command = without_folders(_command_or_name(entry) or "")
    return [(entry.prefix, "dim"), (command, "") if command else (command_of(entry.process), "dim")]


def _number_column(
    name: str,
    value_of: Callable[[JobRow], Any],
    write: Callable[[Any], str],
    width: int,
    priority: int,
    style: str = "",
) -> Column[JobRow]:
    """Return a right-aligned column that shows `value_of` each row, and sorts the largest first."""

    def cell(entry: JobRow) -> Line:
        value = value_of(entry)
        return [(units.UNKNOWN, "dim") if value is None else (write(value), style)]

    return Column(name, cell, width, priority, sort_value=value_of)


def _text_column(
    name: str, text_of: Callable[[JobRow], str | None], width: int, priority: int, style: str = ""
) -> Column[JobRow]:
    """Return a left-aligned column that shows `text_of` each row, and sorts from A to Z."""
    return replace(_number_column(name, text_of, str, width, priority, style), align_left=True, largest_first=False)


@lru_cache(maxsize=1)  # one frame asks several times
def job_columns(time_s: float) -> dict[str, Column[JobRow]]:
    """Return every column of the job table by its name, from left to right."""
    pid = _number_column("PID", attrgetter("process.known_pid"), str, width=7, priority=0)
    command = _text_column("Command", _command_or_name, MIN_COMMAND_WIDTH, priority=0)
    columns = [
        replace(pid, gap=0, largest_first=False),
        _text_column("User", attrgetter("process.user"), width=8, priority=4),
        _text_column("GPU", _gpus, width=4, priority=2),
        _number_column("Util", _mean_util_pct, units.percent, width=4, priority=5),
        Column("Memory", _memory_cell, width=8, priority=3, sort_value=_gpu_memory_bytes),
        _number_column("CPU", _cpu_pct, "{:.0f}%".format, width=6, priority=6),
        _number_column("RAM", _ram_bytes, units.size, width=8, priority=8, style="dim"),
        _number_column("Time", partial(_age_s, time_s), units.elapsed, width=6, priority=7, style="dim"),
        Column("Progress", _progress_cell, PROGRESS_WIDTH, priority=3, align_left=True, sort_value=_progress_order),
        _text_column("Slurm", attrgetter("process.slurm_job"), width=8, priority=9, style="dim"),
        _text_column("Container", attrgetter("process.container"), width=12, priority=10, style="dim"),
        replace(command, cell=_command_cell, runs_to_edge=True),
    ]
    return {column.name: column for column in columns}


SORT_KEYS = tuple(job_columns(0))


def _matches_filter(job: Job, words: list[str]) -> bool:
    """Return whether every word is in a pid, user, command, Slurm job or container of the job's processes."""
    facts: list[object] = []
    for process in job.processes:
        facts += process.known_pid, *process.worker_pids, process.user, process.command, process.name
        facts += process.slurm_job, process.container
    text = " ".join(str(fact) for fact in facts if fact).casefold()
    return all(word in text for word in words)


def _tree_prefix(job: Job, process: Process) -> str:
    """Return what stands before a process's command in an unfolded job, such as "├ rank 1 +4 workers "."""
    prefix = ""
    if process is not job.root:
        prefix = "└ " if process is job.processes[-1] else "├ "
    if process.rank is not None:
        prefix += f"rank {process.rank} "
    if process.worker_pids:
        prefix += f"+{units.count(len(process.worker_pids), 'worker')} "
    return prefix


def process_entries(job: Job) -> list[JobRow]:
    """Return a row for each of the job's processes."""
    return [
        JobRow(
            Row(job=job.id, pid=process.pid),
            job,
            process,
            [placement for placement in job.placements if placement.pid == process.pid],
            [job.usage[process.pid]] if process.pid in job.usage else [],
            _tree_prefix(job, process),
        )
        for process in job.processes
    ]


def _can_unfold(job: Job) -> bool:
    """Return whether the job has more than one process, its workers included."""
    return len(job.processes) > 1 or bool(job.root.worker_pids)


def _is_unfolded(job: Job, view: View) -> bool:
    """Return whether the job's processes are listed. `view.tree` is the default; `view.toggled` has the exceptions."""
    return _can_unfold(job) and view.tree != (job.id in view.toggled)


def table_entries(session: Session, view: View) -> list[JobRow]:
    """Return the table's rows: filtered, sorted and unfolded as the view says."""
    words = view.filter.casefold().split()
    jobs = [job for job in session.shown_jobs() if not words or _matches_filter(job, words)]
    hung = hung_job_ids(session) if session.has_progress else ()
    job_entries = [
        JobRow(Row(job=job.id), job, job.root, job.placements, list(job.usage.values()), is_hung=job.id in hung)
        for job in jobs
    ]
    entries = []
    for entry in sort_rows(job_entries, job_columns(session.time_s)[view.sort], view.reverse):
        if _is_unfolded(entry.job, view):
            root, *others = process_entries(entry.job)
            entries += [root._replace(row=entry.row, is_hung=entry.is_hung), *others]  # the first row selects the job
        else:
            entries.append(entry)
    return entries


def _distinct_texts(column: Column[JobRow], entries: Sequence[JobRow]) -> set[str]:
    """Return the different values, other than empty ones, that a text column has in these rows."""
    return set(filter(None, map(column.sort_value, entries))) if column.sort_value else set()


def _visible_columns(time_s: float, entries: Sequence[JobRow], sorted_by: str, width: int) -> list[Column[JobRow]]:
    """Return the columns that have something to show and fit in `width`."""
    columns: list[Column[JobRow]] = []
    for name, column in job_columns(time_s).items():
        if name in HIDDEN_WHEN_EMPTY and column.sort_value and all(column.sort_value(row) is None for row in entries):
            continue
        if name in SIZED_TO_CONTENT:
            title_and_arrow = len(column.title) + 1
            needed = max([title_and_arrow, *map(cell_count, _distinct_texts(column, entries))])
            column = replace(column, width=min(needed, MAX_TEXT_WIDTH))
        if name == "Command" and any(shown.name == "Progress" for shown in columns):
            column = replace(column, width=MIN_COMMAND_WIDTH_BESIDE_PROGRESS)
        if name == sorted_by:
            column = replace(column, priority=min(column.priority, SORTED_PRIORITY))
        columns.append(column)
    return fit_columns(columns, width)


def _marker(entry: JobRow, view: View) -> Span:
    """Return a row's first cell: `*` if the user tagged it for a signal, or else an arrow if it can be unfolded."""
    if entry.row in view.tagged:
        return "*", "warning"
    if entry.row.pid is None and _can_unfold(entry.job):
        return "▾" if _is_unfolded(entry.job, view) else "▸", "dim"
    return " ", "dim"


def process_rows(
    session: Session, view: View, entries: Sequence[JobRow], width: int, shown: slice = slice(None)
) -> Block:
    """Return the heading and the `shown` slice of the rows. The columns are sized for all the rows."""
    columns = _visible_columns(session.time_s, entries, view.sort, width - MARKER_WIDTH)
    on_overview = view.page == "overview"  # the only page where rows are sorted and selected
    heading = heading_line(columns, view.sort if on_overview else None, view.reverse)
    block = Block([fit_to_width([(" " * MARKER_WIDTH, ""), *heading], width)], sort_targets(columns, MARKER_WIDTH))
    for entry in entries[shown]:
        line = fit_to_width([_marker(entry, view), *row_line(columns, entry)], width)
        block.targets += [
            MouseTarget(0, len(block), width, 1, "select", entry.row),
            MouseTarget(0, len(block), 2, 1, "fold_row", entry.row),
        ]
        block.add([with_style(line, "selected") if on_overview and entry.row == view.selected else line])
    return block


def _scroll_to_selection(view: View, entries: Sequence[JobRow], visible_rows: int) -> None:
    """Move `view.scroll` just enough to have the selected row in sight, and no blank rows at the end."""
    position = next((i for i, entry in enumerate(entries) if entry.row == view.selected), None)
    if position is not None:
        view.scroll = min(max(view.scroll, position - visible_rows + 1), position)
    view.scroll = max(min(view.scroll, len(entries) - visible_rows), 0)


def _title_note(session: Session, view: View, entries: Sequence[JobRow], visible_rows: int) -> str:
    """Return the note beside the table's title: the filters, a key to the GPU column's marks, and the rows shown."""
    notes = []
    if session.users:
        notes.append(f"user {','.join(session.users)}")
    if view.filter:
        notes.append(f"filter: {view.filter}")
    attributions = {placement.attribution for entry in entries for placement in entry.placements}
    if "inferred" in attributions:
        notes.append("~ inferred")
    if "candidate" in attributions:
        notes.append("? candidate")
    if len(entries) > visible_rows:
        notes.append(f"{view.scroll + 1}-{view.scroll + visible_rows} of {len(entries)}")
    return ", ".join(notes)


def job_table(session: Session, view: View, entries: Sequence[JobRow], width: int, height: int) -> Block:
    """Return the table under its title, in at most `height` lines. This scrolls `view` to its selected row."""
    visible_rows = max(height - 2, 1)  # the title and the heading take a line each
    _scroll_to_selection(view, entries, visible_rows)
    block = Block([section_title("Jobs", width, _title_note(session, view, entries, visible_rows))])
    if entries:
        return block.add(process_rows(session, view, entries, width, slice(view.scroll, view.scroll + visible_rows)))
    return block.add([[("  " + _why_empty(session), "dim")]])


def _why_empty(session: Session) -> str:
    """Return the sentence that stands in place of a job table with no rows."""
    if session.jobs:  # a filter hides them all
        return "No job matches."
    if session.host.name is None:
        return "This log holds no processes."
    if not session.tracks:
        return "No job is running."
    in_use = any(track.phase.name not in ("idle", "unknown") for track in session.tracks)
    return "The driver lists no process, though a GPU is in use." if in_use else "No process is listed on these GPUs."
