"""Every GPU, the selected one's graphs, the jobs and the advice."""

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.advice import advice_pane, is_worth_showing
from gputop.render.details import details
from gputop.render.gpu_table import gpu_table
from gputop.render.graphs import MAX_ROWS, graphs
from gputop.render.job_table import job_table, table_entries
from gputop.render.lines import Block, beside, stack
from gputop.render.pages.advice import MAX_WIDTH
from gputop.render.pages.page import SIDE_PANE_FROM, Page, host_page, split
from gputop.render.peaks import peaks
from gputop.render.steps import steps_pane
from gputop.render.view import View

MIN_JOBS_ROWS, MIN_ADVICE_ROWS, MIN_GRAPH_ROWS = 3, 6, 5
DETAILS_ROWS = 14
MIN_SERVER_ROWS, MIN_SERVER_HEIGHT = 4, 18


def _without_gpus(session: Session, view: View, job: Job, width: int, height: int) -> Page:
    entries = table_entries(session, view)
    jobs = job_table(session, view, entries, width, min(len(entries) + 2, max(height // 3, MIN_JOBS_ROWS)))
    top = stack(jobs, steps_pane(session, job, min(width, MAX_WIDTH), brief=height < 30))
    return host_page(
        session, stack(top, advice_pane(session, [], min(width, MAX_WIDTH), max(height - len(top) - 1, 2)))
    )


def _servers(session: Session, width: int, rows: int) -> Block:
    """In at most that many rows: a pane each, or else a line each."""
    if not (logs := session.shown_servers()) or rows < 1:
        return Block()
    from gputop.render.server import server_lines, server_pane

    panes = stack(*(server_pane(session, log, width, brief=True) for log in logs))
    if len(panes) <= rows or (len(logs) == 1 and rows >= MIN_SERVER_ROWS):
        return Block(panes.lines[:rows])
    return Block(server_lines(logs, session, width)[:rows])


def overview_page(session: Session, view: View, width: int, height: int) -> Page:
    if not session.tracks and session.servers:
        top = _servers(session, width, height - MIN_ADVICE_ROWS - 1)
        return host_page(session, stack(top, advice_pane(session, [], min(width, MAX_WIDTH), height - len(top) - 1)))
    if not session.tracks and (job := view.job_of(session)):
        return _without_gpus(session, view, job, width, height)
    track = view.track_of(session)
    selected = track.index if track and not view.selected.job else None
    table = gpu_table(session, view, session.tracks, width, max(height - 7, min(height, 9)), selected)
    if session.servers:
        spare = height - len(table) - MIN_JOBS_ROWS - MIN_ADVICE_ROWS - 3
        table = stack(table, _servers(session, width, max(spare, int(height >= MIN_SERVER_HEIGHT))))
    entries = table_entries(session, view)
    room = height - len(table)
    focus = [track] if track else []
    gpus = [each.index for each in focus]
    wanted = len(entries) + 2

    if width >= SIDE_PANE_FROM and room >= MIN_JOBS_ROWS + MIN_ADVICE_ROWS + 3:
        jobs = job_table(session, view, entries, width, min(wanted, max(room // 2 - 1, room - MAX_ROWS - 2)))
        rows = room - len(jobs) - 3 if room > 16 else room - len(jobs) - 2
        main_width, side_width = split(width)
        side = advice_pane(session, gpus, side_width, rows)
        if track and len(side) + len(bars := peaks(focus, side_width)) < rows:
            side = stack(side, bars)
        if track and len(side) + DETAILS_ROWS < rows:
            side = stack(side, details(session, track, side_width)).window(0, rows)
        middle = beside(graphs(session, view, focus, main_width, rows), main_width, side)
        return host_page(session, stack(table, middle, jobs))

    spaced = room >= MIN_JOBS_ROWS + MIN_ADVICE_ROWS + 2
    room -= 2 * spaced
    kept_rows = MIN_ADVICE_ROWS if any(map(is_worth_showing, session.findings.current)) else 2
    jobs_rows = min(wanted, max(room - kept_rows, MIN_JOBS_ROWS), max(room // 2, MIN_JOBS_ROWS + 4))
    jobs = job_table(session, view, entries, width, jobs_rows)
    room -= len(jobs)
    advice = advice_pane(session, gpus, width, max(room // 2, min(room, MIN_ADVICE_ROWS))) if room > 1 else Block()
    graph_rows = room - len(advice) - 1
    charts = graphs(session, view, focus, width, graph_rows) if graph_rows >= MIN_GRAPH_ROWS else Block()
    if room > 1 and not charts:
        advice = advice_pane(session, gpus, width, room)
    if spaced:
        return host_page(session, stack(table, charts, jobs, advice))
    return host_page(session, table.add(jobs).add(advice))
