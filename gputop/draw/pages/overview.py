"""Every GPU, the selected one's graphs, the jobs and the advice."""

from gputop.advisor.session import Session
from gputop.draw.advice import advice_pane
from gputop.draw.gpu_table import gpu_table
from gputop.draw.graphs import MAX_ROWS, graphs
from gputop.draw.job_table import job_table, table_entries
from gputop.draw.lines import Block, beside, stack
from gputop.draw.pages.page import SIDE_PANE_FROM, Page, host_page, split
from gputop.draw.peaks import peaks
from gputop.draw.view import View

MIN_JOBS_ROWS, MIN_ADVICE_ROWS, MIN_GRAPH_ROWS = 3, 5, 5


def overview_page(session: Session, view: View, width: int, height: int) -> Page:
    track = view.track_of(session)
    selected = track.index if track and not view.selected.job else None
    table = gpu_table(session, view, session.tracks, width, max(height - 7, min(height, 9)), selected)
    entries = table_entries(session, view)
    room = height - len(table)
    focus = [track] if track else []
    gpus = [each.index for each in focus]
    wanted = len(entries) + 2

    if width >= SIDE_PANE_FROM and room >= MIN_JOBS_ROWS + MIN_ADVICE_ROWS + 3:
        jobs = job_table(session, view, entries, width, min(wanted, max(room // 2 - 1, room - MAX_ROWS - 2)))
        rows = room - len(jobs) - 3 if room > 16 else room - len(jobs) - 2
        main_width, side_width = split(width)
        side, bars = advice_pane(session, gpus, side_width, rows), peaks(focus, side_width) if focus else []
        if len(side) + len(bars) < rows:
            side = stack(side, bars)
        middle = beside(graphs(session, view, focus, main_width, rows), main_width, side)
        return host_page(session, stack(table, middle, jobs))

    spaced = room >= MIN_JOBS_ROWS + MIN_ADVICE_ROWS + 2
    room -= 2 * spaced
    jobs_rows = min(wanted, max(room - MIN_ADVICE_ROWS, MIN_JOBS_ROWS), max(room // 2, MIN_JOBS_ROWS + 2))
    jobs = job_table(session, view, entries, width, jobs_rows)
    room -= len(jobs)
    advice_rows = max(room // 2, MIN_ADVICE_ROWS) if room > MIN_ADVICE_ROWS + MIN_GRAPH_ROWS else room
    advice = advice_pane(session, gpus, width, advice_rows) if room > 1 else Block()
    # The graphs keep their height whatever the advice says, so that nothing jumps.
    charts = graphs(session, view, focus, width, room - advice_rows - 1)
    if spaced:
        return host_page(session, stack(table, charts, jobs, advice))
    return host_page(session, table.add(jobs).add(advice))
