"""The overview: every GPU, the selected one's graphs, the jobs and the advice."""

from typing import ClassVar, cast

from textual.binding import BindingType

from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import advice_pane, is_worth_showing
from gputop.render.all_advice import MAX_WIDTH
from gputop.render.details import details
from gputop.render.gpu_table import gpu_table
from gputop.render.graphs import MAX_ROWS, graphs
from gputop.render.job_table import SORT_KEYS, job_table, table_entries
from gputop.render.lines import Block, MouseTarget, beside, stack
from gputop.render.peaks import peaks
from gputop.render.steps import steps_pane
from gputop.render.view import Row
from gputop.screens.host.page import HostPage
from gputop.screens.keys import JOBS, PAGES, bind
from gputop.screens.page import MIN_WIDTH_FOR_SIDE_PANE, clamp_index, pane_widths

MIN_JOBS_ROWS, MIN_ADVICE_ROWS, MIN_GRAPH_ROWS = 3, 6, 5
JOBS_HEADING_ROWS = 2  # the table's title line and its column titles
USUAL_JOBS_ROWS = 7  # the jobs may take this many, even if that is over half of what is left
EMPTY_ADVICE_ROWS = 2  # kept for the advice when there is nothing to act on
EIGHT_GPU_TABLE_ROWS = 9  # the table of a common host: eight GPUs and a heading
ROWS_BELOW_GPUS = 7  # a longer table of GPUs scrolls, to leave this many for the rest
DETAILS_ROWS = 14
MIN_ROWS_FOR_BOTTOM_GAP = 17  # with this many below the GPUs, a wide page leaves one blank above the footer
MIN_ROWS_FOR_FULL_STEPS = 30
MIN_SERVER_PANE_ROWS = 4
MIN_ROWS_FOR_SERVER_LINE = 18  # a page this high shows a server's line even if the jobs and the advice lose a row


class OverviewPage(HostPage):
    """A host's home page. The selection moves through the GPUs, and then through the jobs."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter", "open_selected", "Open the selected GPU or job", PAGES, "open"),
        bind("escape", "back", "On the overview, clear the filter and the tags", JOBS, "fleet"),
        bind("comma,less_than_sign", "next_sort(-1)", "Sort by the previous column", JOBS),
        bind("full_stop,greater_than_sign", "next_sort(1)", "Sort by the next column", JOBS, "sort", ",."),
        bind("r", "reverse_sort", "Reverse the order", JOBS),
        bind("t", "toggle_tree", "Unfold or fold every job's processes", JOBS, "tree"),
        bind("f", "fold_selected", "Unfold or fold the selected job's processes", JOBS),
        bind("space", "tag", "Tag the selected row, to signal several at once", JOBS),
    ]
    FOOTER_KEYS = ("enter", "a", "w", "s", "slash", "t", "tab", "E", "full_stop", "ctrl+p")
    SCROLLS_BODY = False
    WHEEL_ROWS = 1

    _selected_position = 0  # among `_selectable_rows`, when the selected job was last there

    @property
    def _is_one_of_several_hosts(self) -> bool:
        return self.state.fleet is not None and self.state.fleet.has_several_hosts

    def footer_keys(self) -> tuple[str, ...]:
        """Return the usual keys. In a fleet, Esc comes first, since it leads to the other hosts."""
        if self._is_one_of_several_hosts:
            return ("escape", "enter", "a", "w", "slash", "t", "tab", "E", "ctrl+p")
        return self.FOOTER_KEYS

    # The selection

    def _selectable_rows(self) -> list[Row]:
        """Return the rows that the selection moves through: the GPUs, and then the table of jobs."""
        gpu_rows = [Row(gpu=track.index) for track in self.session.tracks]
        return gpu_rows + [entry.row for entry in table_entries(self.session, self.view)]

    def prepare(self) -> None:
        """Keep the selection valid. If a selected process's row is gone, select its job's row, or else a neighbour."""
        super().prepare()
        view = self.view
        if view.selected.gpu is not None:
            return
        rows = self._selectable_rows()
        if not rows:
            return
        if view.selected not in rows:
            whole_job = Row(job=view.selected.job)
            view.selected = whole_job if whole_job in rows else rows[clamp_index(self._selected_position, len(rows))]
        self._selected_position = rows.index(view.selected)

    def action_move(self, rows: int) -> None:
        """Move the selection down by that many rows, or up."""
        if selectable := self._selectable_rows():
            position = selectable.index(self.view.selected) if self.view.selected in selectable else 0
            self.view.selected = selectable[clamp_index(position + rows, len(selectable))]

    # Keys and clicks

    def action_open_selected(self) -> None:
        """Open the page of the selected job, or else of the selected GPU."""
        self.navigation.open("host.job" if self.view.selected.job else "host.gpu")

    def action_back(self) -> None:
        """Clear the filter and the tags. If there are none, return to the fleet that this host belongs to."""
        if self.view.filter or self.view.tagged:
            self.view.filter, self.view.tagged = "", set()
        elif self._is_one_of_several_hosts:
            self.navigation.back()

    def _sort_by(self, column: str) -> None:
        """Sort the jobs by a column. If they are sorted by it already, reverse the order."""
        view = self.view
        view.reverse = not view.reverse if column == view.sort else False
        view.sort = column

    def action_next_sort(self, step: int) -> None:
        """Sort the jobs by the next column, or by the previous one with a step of -1."""
        self._sort_by(SORT_KEYS[(SORT_KEYS.index(self.view.sort) + step) % len(SORT_KEYS)])

    def action_reverse_sort(self) -> None:
        """Reverse the order of the jobs."""
        self._sort_by(self.view.sort)

    def action_toggle_tree(self) -> None:
        """Unfold all jobs or fold them all, and forget those that were folded one by one."""
        self.view.tree, self.view.toggled = not self.view.tree, set()

    def _toggle_fold(self, row: Row) -> None:
        """Unfold the row's job into its processes, or fold it again. A GPU's row is ignored."""
        if row.job:
            self.view.toggled ^= {row.job}

    def action_fold_selected(self) -> None:
        self._toggle_fold(self.view.selected)

    def action_tag(self) -> None:
        """Tag or untag the selected job or process, to signal several at once, and move to the next row."""
        if self.view.selected.job:
            self.view.tagged ^= {self.view.selected}
            self.action_move(1)

    def handle_click(self, target: MouseTarget) -> None:
        """Select or open a row, fold a job, sort by a column, or open the advice."""
        if target.action == "select" and target.argument == self.view.selected:
            self.action_open_selected()
        elif target.action == "select":
            self.view.selected = cast(Row, target.argument)
        elif target.action == "fold_row":
            self._toggle_fold(cast(Row, target.argument))
        elif target.action == "sort_by":
            self._sort_by(str(target.argument))
        elif target.action == "show":
            self.navigation.open(f"host.{target.argument}")
        else:
            super().handle_click(target)

    # Drawing

    def draw_body(self, width: int, height: int) -> Block:
        """Return the table of GPUs above the graphs, the jobs and the advice.

        A host without GPUs shows its inference servers instead, or else a job whose steps gputop is timing.
        """
        session, view = self.session, self.view
        if not session.tracks and session.servers:
            return self._above_advice(self._draw_servers(width, height - MIN_ADVICE_ROWS - 1), width, height)
        if not session.tracks and (job := view.job_of(session)):
            return self._above_advice(self._draw_job_without_gpus(job, width, height), width, height, EMPTY_ADVICE_ROWS)
        track = view.track_of(session)
        top = self._draw_gpus_and_servers(track, width, height)
        rows_left = height - len(top)
        has_room_for_panes = rows_left >= MIN_JOBS_ROWS + MIN_ADVICE_ROWS + 3  # with three blank lines
        if width >= MIN_WIDTH_FOR_SIDE_PANE and has_room_for_panes:
            return stack(top, self._draw_two_panes(track, width, rows_left))
        return self._draw_one_column(top, track, width, rows_left)

    def _above_advice(self, top: Block, width: int, height: int, min_rows: int = 0) -> Block:
        """Return `top`, with the advice in the rows that are left below it."""
        advice_rows = max(height - len(top) - 1, min_rows)
        return stack(top, advice_pane(self.session, [], min(width, MAX_WIDTH), advice_rows))

    def _draw_job_without_gpus(self, job: Job, width: int, height: int) -> Block:
        """Return the table of jobs and one job's step timings, for a host with no GPU that gputop can read."""
        jobs = self._draw_jobs(width, max(height // 3, MIN_JOBS_ROWS))
        return stack(jobs, steps_pane(self.session, job, min(width, MAX_WIDTH), brief=height < MIN_ROWS_FOR_FULL_STEPS))

    def _draw_jobs(self, width: int, max_rows: int) -> Block:
        """Return the table of jobs, no higher than it needs and than `max_rows`."""
        entries = table_entries(self.session, self.view)
        return job_table(self.session, self.view, entries, width, min(len(entries) + JOBS_HEADING_ROWS, max_rows))

    def _draw_gpus_and_servers(self, track: GpuTrack | None, width: int, height: int) -> Block:
        """Return the table of GPUs, and below it the inference servers in the rows that the rest can spare."""
        session = self.session
        highlighted_gpu = track.index if track and not self.view.selected.job else None
        max_rows = max(height - ROWS_BELOW_GPUS, min(height, EIGHT_GPU_TABLE_ROWS))
        table = gpu_table(session, self.view, session.tracks, width, max_rows, highlighted_gpu)
        if not session.servers:
            return table
        spare_rows = height - len(table) - MIN_JOBS_ROWS - MIN_ADVICE_ROWS - 3  # less three blank lines
        min_rows = 1 if height >= MIN_ROWS_FOR_SERVER_LINE else 0
        return stack(table, self._draw_servers(width, max(spare_rows, min_rows)))

    def _draw_servers(self, width: int, max_rows: int) -> Block:
        """Return a pane for each inference server. If those do not fit, return a line for each."""
        servers = self.session.shown_servers()
        if not servers or max_rows < 1:
            return Block()
        from gputop.render.server import server_lines, server_pane

        panes = stack(*(server_pane(self.session, server, width, brief=True) for server in servers))
        if len(panes) <= max_rows or (len(servers) == 1 and max_rows >= MIN_SERVER_PANE_ROWS):
            return Block(panes.lines[:max_rows])
        return Block(server_lines(servers, self.session, width)[:max_rows])

    def _draw_two_panes(self, track: GpuTrack | None, width: int, height: int) -> Block:
        """Return a wide page's lower part: the graphs beside the advice, and the jobs below them.

        The jobs may take half of the height, or all that the graphs cannot use.
        """
        blank_rows = 2  # above and below the panes
        jobs = self._draw_jobs(width, max(height // 2 - 1, height - MAX_ROWS - blank_rows))
        if height >= MIN_ROWS_FOR_BOTTOM_GAP:
            blank_rows += 1
        pane_rows = height - len(jobs) - blank_rows
        main_width, side_width = pane_widths(width)
        charts = graphs(self.session, self.view, [track] if track else [], main_width, pane_rows)
        return stack(beside(charts, main_width, self._draw_side_pane(track, side_width, pane_rows)), jobs)

    def _draw_side_pane(self, track: GpuTrack | None, width: int, height: int) -> Block:
        """Return the advice, and below it the selected GPU's bars of resource use and its details if they fit."""
        pane = advice_pane(self.session, [track.index] if track else [], width, height)
        if track is None:
            return pane
        peak_bars = peaks([track], width)
        if len(pane) + len(peak_bars) < height:
            pane = stack(pane, peak_bars)
        if len(pane) + DETAILS_ROWS < height:
            pane = stack(pane, details(self.session, track, width)).window(0, height)
        return pane

    def _draw_one_column(self, top: Block, track: GpuTrack | None, width: int, height: int) -> Block:
        """Return a narrow page: `top`, and in the `height` rows below it the graphs, the jobs and the advice."""
        blank_rows = 2  # between the parts, if they can be spared
        has_blank_lines = height >= MIN_JOBS_ROWS + MIN_ADVICE_ROWS + blank_rows
        if has_blank_lines:
            height -= blank_rows
        has_advice = any(map(is_worth_showing, self.session.findings.current))
        rows_without_advice = height - (MIN_ADVICE_ROWS if has_advice else EMPTY_ADVICE_ROWS)
        fair_share = max(height // 2, USUAL_JOBS_ROWS)
        jobs = self._draw_jobs(width, min(max(rows_without_advice, MIN_JOBS_ROWS), fair_share))
        charts, advice = self._draw_graphs_and_advice(track, width, height - len(jobs))
        return stack(top, charts, jobs, advice) if has_blank_lines else top.add(jobs).add(advice)

    def _draw_graphs_and_advice(self, track: GpuTrack | None, width: int, height: int) -> tuple[Block, Block]:
        """Share the rows between the graphs and the advice. If the graphs do not fit, the advice gets them all."""
        if height <= 1:
            return Block(), Block()
        tracks, gpus = ([track], [track.index]) if track else ([], [])
        advice = advice_pane(self.session, gpus, width, max(height // 2, min(height, MIN_ADVICE_ROWS)))
        graph_rows = height - len(advice) - 1
        charts = graphs(self.session, self.view, tracks, width, graph_rows) if graph_rows >= MIN_GRAPH_ROWS else Block()
        return charts, advice if charts else advice_pane(self.session, gpus, width, height)


PAGE = OverviewPage
