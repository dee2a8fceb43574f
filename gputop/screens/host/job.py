"""The page of one job."""

from gputop.advisor.findings import Finding
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.advice import card, merge_alike, summary, without_repeats
from gputop.render.all_advice import MAX_WIDTH
from gputop.render.gpu_table import gpu_table
from gputop.render.graphs import graphs
from gputop.render.job_table import command_of, process_entries, process_rows
from gputop.render.lines import Block, Line, beside, fit_to_width, section_title, stack, with_style, wrap_beside_label
from gputop.render.peaks import peaks
from gputop.render.profile import profile_pane
from gputop.render.progress import progress_line
from gputop.render.settings import settings_pane
from gputop.render.steps import steps_pane
from gputop.render.view import Row
from gputop.rule_list import RULES
from gputop.screens.host.page import Heading, HostPage
from gputop.screens.page import MIN_WIDTH_FOR_SIDE_PANE, pane_widths

MIN_GRAPH_ROWS, MIN_WIDE_GRAPH_ROWS = 5, 13
MIN_ROWS_FOR_FULL_STEPS, MIN_ROWS_FOR_FULL_ADVICE = 30, 36
PEAKS_AND_ADVICE_ROWS = 18  # that a narrow page keeps for them. It is fixed, so that new advice does not move a graph
PROFILE_ROWS, NARROW_PROFILE_ROWS = 7, 4  # with the pane's title
ACTION_INDENT = 14  # lines an action up with the title in an advice's summary


def job_heading(session: Session, job: Job) -> Heading:
    """Return the heading of a page about a job: its pid, whether it has ended, and its command."""
    label = f"{job.root.label}, ended" if job.ended_s else job.root.label
    return Heading([(f"{label}  ", "dim"), (command_of(job.root), "bold")], session.tracks_of(job))


def no_job_note(session: Session) -> Block:
    """Return the body of a page that has no job to show."""
    if session.tracks:
        return Block([[("No job is on the selected GPU.", "dim")]])
    return Block([[("The job's graphs and advice appear once it opens a GPU.", "dim")]])


class JobPage(HostPage):
    """The selected job's progress, graphs, busiest lines, advice, settings, command and processes."""

    FOOTER_KEYS = ("escape", "a", "c", "e", "w", "s", "plus")

    def prepare(self) -> None:
        """Select the job that the user named by pid on the command line, unless another running job is selected."""
        session = self.session
        attached = [job.id for job in session.shown_jobs() if job.id in session.attached]
        if attached and self.view.selected.job not in session.jobs:
            self.view.selected = Row(job=attached[0])
        super().prepare()

    @property
    def opened_job_id(self) -> str | None:
        """The id of the shown job, so that its stacks are sampled."""
        job = self.view.job_of(self.session)
        return job.id if job else None

    def rows_to_signal(self) -> set[Row]:
        """Return the shown job as the target of a signal such as SIGTERM, whatever is tagged on the overview."""
        job = self.view.job_of(self.session)
        return {Row(job=job.id)} if job else super().rows_to_signal()

    def _shown_job(self) -> Job | None:
        """Return the selected job, if there is one."""
        return self.view.job_of(self.session)

    def heading(self) -> Heading:
        """Name the job, or the host if there is no job to show."""
        job = self._shown_job()
        return job_heading(self.session, job) if job else super().heading()

    def draw_body(self, width: int, height: int) -> Block:
        """Return the job's graphs and advice, laid out for the width, above its command and processes."""
        job = self._shown_job()
        if job is None:
            return no_job_note(self.session)
        bottom, progress = self._draw_command_and_processes(job, width), progress_line(self.session, job)
        progress_lines = [fit_to_width([(" ", ""), *with_style(progress, "bold")], width)] if progress else []
        height -= len(progress_lines)
        if not self.session.tracks_of(job):
            top = self._draw_without_gpus(job, min(width, MAX_WIDTH))
        elif width >= MIN_WIDTH_FOR_SIDE_PANE:
            top = self._draw_two_panes(job, width, height, len(bottom))
        else:
            top = self._draw_one_column(job, width, height, len(bottom))
        return stack(Block(progress_lines).add(top), bottom)

    def _draw_without_gpus(self, job: Job, width: int) -> Block:
        """Return what is known of a job that has no GPU to graph."""
        return stack(
            self._draw_steps_or_server(job, width),
            profile_pane(self.session, job, width, PROFILE_ROWS),
            self._draw_advice(job, width, in_full=True),
            settings_pane(self.session, job, width),
        )

    def _draw_two_panes(self, job: Job, width: int, height: int, bottom_rows: int) -> Block:
        """Return the graphs and what was read inside the job on the left, and the advice and bars of use on the right.

        `bottom_rows` of the height are left free for the job's processes.
        """
        tracks, (main_width, side_width) = self.session.tracks_of(job), pane_widths(width)
        advice = self._draw_advice(job, side_width, in_full=height >= MIN_ROWS_FOR_FULL_ADVICE)
        side = stack(advice, peaks(tracks, side_width))
        inside = stack(
            self._draw_steps_or_server(job, main_width),
            profile_pane(self.session, job, main_width, PROFILE_ROWS),
            settings_pane(self.session, job, main_width),
        )
        pane_rows = height - bottom_rows - 2  # a blank line above the processes, and one below
        graph_rows = pane_rows - len(inside) - 1 if inside else max(pane_rows, len(side))
        charts = graphs(self.session, self.view, tracks, main_width, max(graph_rows, MIN_WIDE_GRAPH_ROWS))
        return beside(stack(charts, inside), main_width, side)

    def _draw_one_column(self, job: Job, width: int, height: int, bottom_rows: int) -> Block:
        """Return the graphs, the bars of resource use and the advice, leaving `bottom_rows` for the processes.

        Step timings, a server's metrics, the busiest lines and the settings say more than the bars. If the job
        has any, the bars move to the end.
        """
        session, tracks = self.session, self.session.tracks_of(job)
        advice, peak_bars = self._draw_advice(job, width, in_full=False), peaks(tracks, width)
        graph_rows = height - PEAKS_AND_ADVICE_ROWS - bottom_rows
        inside = [
            *self._draw_steps_or_server(job, width, brief=height < MIN_ROWS_FOR_FULL_STEPS),
            *profile_pane(session, job, width, NARROW_PROFILE_ROWS),
        ]
        settings = settings_pane(session, job, width)
        if inside or settings:
            charts = graphs(session, self.view, tracks, width, max(graph_rows - len(inside) - 1, MIN_GRAPH_ROWS))
            return stack(charts.add(inside), advice, settings, peak_bars)
        charts = graphs(session, self.view, tracks, width, max(graph_rows, MIN_GRAPH_ROWS))
        return stack(charts.add(peak_bars), advice)

    def _draw_steps_or_server(self, job: Job, width: int, brief: bool = False) -> list[Line]:
        """Return the pane of the job's inference server metrics, or else of its training steps. It may be empty."""
        if job.server is None:
            return steps_pane(self.session, job, width, brief=brief)
        from gputop.render.server import server_pane

        return server_pane(self.session, job.server, width, brief=brief)

    def _draw_command_and_processes(self, job: Job, width: int) -> Block:
        """Return the job's full command and its processes, and the table of its GPUs if it has several."""
        session, tracks = self.session, self.session.tracks_of(job)
        facts = {"user": job.root.user, "Slurm job": job.slurm_job, "container": job.root.container}
        note = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
        command = [section_title("Command", width, note), *wrap_beside_label([(" ", "")], command_of(job.root), width)]
        processes = [
            section_title("Processes", width),
            *process_rows(session, self.view, process_entries(job), width).lines,
        ]
        gpus = (
            gpu_table(session, self.view, tracks, width, len(tracks) + 1, selected=None).lines
            if len(tracks) > 1
            else []
        )
        return stack(command, processes, gpus)

    def _draw_advice(self, job: Job, width: int, in_full: bool) -> list[Line]:
        """Return the current findings on the job and its GPUs. With `in_full`, those to act on have their evidence."""
        lines = [section_title("Advice", width)]
        findings = merge_alike(finding for finding in self.session.findings.current if _is_about(finding, job))
        if not findings and job.ended_s is None and not job.gpus:
            return [*lines, [("  None so far: the job is on no GPU.", "dim")]]
        if not findings:
            return [*lines, [("  None: the job has ended, or is idle on a GPU that another job is using.", "dim")]]
        for finding in without_repeats(findings):
            if in_full and finding.advice.actionable:
                lines += [*card(finding, self.session, width), []]
            else:
                lines += _brief_advice(finding, width)
        return lines if lines[-1] else lines[:-1]  # without a trailing blank line


def _is_about(finding: Finding, job: Job) -> bool:
    """Return whether a finding is about the job, or about one of its GPUs and no job in particular."""
    if finding.job is None:
        return not set(job.gpus).isdisjoint(finding.gpus)
    return finding.job == job.id


def _brief_advice(finding: Finding, width: int) -> list[Line]:
    """Return a finding's title and, if it advises a change other than of GPU, the speedup, action and code to paste."""
    advice = finding.advice
    suggests_another_gpu = "catalog_id" in advice.suggest
    if not advice.actionable or suggests_another_gpu:
        return summary(finding, width, [])
    speedup = advice.effect.get("speedup")
    lines = summary(finding, width, [(speedup.as_factor(), "bold")] if speedup else [])
    if not advice.action:
        return lines
    indent: Line = [(" " * ACTION_INDENT, "")]
    code_says_it_all = (
        advice.paste and RULES[advice.rule].is_free_change and not advice.changes_results and not finding.server
    )
    if not code_says_it_all:
        lines += wrap_beside_label(indent, advice.action, width, "dim")
    for code in (advice.paste or "").splitlines():
        lines += wrap_beside_label(indent, code, width, "code")
    return lines


PAGE = JobPage
