"""One job: its graphs, advice and processes; its environment; and the question before a signal."""

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.advice import card, merged, summary
from gputop.render.gpu_table import gpu_table
from gputop.render.graphs import graphs
from gputop.render.job_table import command_of, process_entries, process_rows
from gputop.render.lines import Block, Line, beside, labelled, rule, stack
from gputop.render.pages.advice import MAX_WIDTH
from gputop.render.pages.page import SIDE_PANE_FROM, Page, host_page, split
from gputop.render.peaks import peaks
from gputop.render.steps import steps_pane
from gputop.render.view import View

MIN_GRAPH_ROWS = 5
BRIEF_UNDER_ROWS = 30


def _page(session: Session, job: Job, body: Block) -> Page:
    state = ", ended" if job.ended_s else ""
    return Page(
        [(f"{job.root.label}{state}  ", "dim"), (command_of(job.root), "bold")],
        session.tracks_of(job),
        body,
    )


def _no_job(session: Session) -> Page:
    text = (
        "No job is on the selected GPU."
        if session.tracks
        else "The job's graphs and advice appear once it opens a GPU."
    )
    return host_page(session, Block([[(text, "dim")]]))


def _advice(session: Session, job: Job, width: int, in_full: bool) -> list[Line]:
    gpus = set(job.gpus)
    findings = merged(f for f in session.findings.current if f.job == job.id or (f.job is None and gpus & set(f.gpus)))
    lines = [rule("Advice", width)]
    for finding in findings:
        if in_full and finding.advice.actionable:
            lines += [*card(finding, session, width), []]
            continue
        advice = finding.advice
        speedup = advice.effect.get("speedup") if advice.actionable and "catalog_id" not in advice.suggest else None
        lines += summary(finding, width, [(speedup.as_factor(), "bold")] if speedup else [])
        if advice.actionable and advice.action and "catalog_id" not in advice.suggest:
            indent = [(" " * 14, "")]
            lines += labelled(indent, advice.action, width, "dim") if advice.rule != "precision" or job.server else []
            for code in (advice.paste or "").splitlines():
                lines += labelled(indent, code, width, "code")
    return (
        (lines if lines[-1] else lines[:-1])
        if findings
        else [*lines, [("  None: the job has ended, or is resting beside a busy one.", "dim")]]
    )


def _command(job: Job, width: int) -> list[Line]:
    root = job.root
    facts = {"user": root.user, "Slurm job": job.slurm_job, "container": root.container}
    note = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
    return [rule("Command", width, note), *labelled([(" ", "")], command_of(root), width)]


def _measured(session: Session, job: Job, width: int, brief: bool = False) -> list[Line]:
    """From inside the job: its server's metrics, or its probe's steps."""
    if job.server is None:
        return steps_pane(session, job, width, brief=brief)
    from gputop.render.server import server_pane

    return server_pane(session, job.server, width, brief=brief)


def job_page(session: Session, view: View, width: int, height: int) -> Page:
    job = view.job_of(session)
    tracks = session.tracks_of(job) if job else []
    if job is None or not (tracks or job.steps or job.server):
        return _no_job(session)
    rows = process_rows(session, view, process_entries(job), width).lines
    table = gpu_table(session, view, tracks, width, len(tracks) + 1, None).lines if len(tracks) > 1 else []
    below = stack(_command(job, width), [rule("Processes", width), *rows], table)
    if not tracks:
        width = min(width, MAX_WIDTH)
        return _page(session, job, stack(_measured(session, job, width), _advice(session, job, width, True), below))
    if width >= SIDE_PANE_FROM:
        main_width, side_width = split(width)
        side = stack(_advice(session, job, side_width, in_full=height >= 36), peaks(tracks, side_width))
        steps = _measured(session, job, main_width)
        room = max(max(height - len(below) - 2, len(side)) - len(steps) - bool(steps), 13)
        charts = graphs(session, view, tracks, main_width, room)
        return _page(
            session,
            job,
            stack(beside(stack(charts, steps), main_width, side), below),
        )
    advice, bars = _advice(session, job, width, in_full=False), peaks(tracks, width)
    if job.steps or job.server:  # what is measured inside it comes before what the driver shows
        steps = _measured(session, job, width, brief=height < BRIEF_UNDER_ROWS)
        charts = graphs(session, view, tracks, width, max(height - 19 - len(steps) - len(below), MIN_GRAPH_ROWS))
        return _page(session, job, stack(charts.add(steps), advice, bars, below))
    charts = graphs(session, view, tracks, width, max(height - 18 - len(below), MIN_GRAPH_ROWS))
    return _page(session, job, stack(charts.add(bars), advice, below))


def environment_page(session: Session, view: View, width: int, height: int) -> Page:
    job, process = view.job_of(session), view.process_of(session)
    if job is None or process is None:
        return _no_job(session)
    body = Block([rule("Command", width, process.label), *labelled([(" ", "")], command_of(process), width)])
    body.add([[], rule("Environment", width, "as at its start; secrets are masked")])
    if isinstance(view.environment, str):
        return _page(session, job, body.add(labelled([(" ", "")], view.environment, width, "dim")))
    column = min(max(map(len, view.environment), default=0), width // 3)
    for name, value in sorted(view.environment.items()):
        body.add(labelled([(f" {name:<{column}}  ", "code")], value, width))
    return _page(session, job, body)


def confirm_page(session: Session, view: View, width: int, height: int) -> Page:
    name, processes = view.signal or ("", [])
    body = Block(
        [rule(f"Send {name} to {units.count(len(processes), 'process')}?", width, style="heading warning"), []]
    )
    for process in processes:
        body.add(
            labelled(
                [(f"{process.pid:>8}  ", "bold"), (f"{process.user or '':<8}  ", "dim")], process.command or "", width
            )
        )
    return host_page(session, body)
