"""The fleet's home page: the heat map of hosts, with the top jobs, users and advice below it."""

from typing import ClassVar

from textual.binding import BindingType

from gputop.render.fleet.heat import heat_map
from gputop.render.fleet.heat_cells import METRICS
from gputop.render.fleet.summary import advice_pane, running_job_count
from gputop.render.fleet.tables import job_table, user_rows, user_table
from gputop.render.lines import Block, beside, stack
from gputop.render.view import Row
from gputop.screens.fleet.page import MIN_ROWS_FOR_BLANK_LINES, FleetPage
from gputop.screens.keys import HEAT_MAP, MOVING, bind
from gputop.screens.page import MIN_WIDTH_FOR_SIDE_PANE, pane_widths

ROWS_BELOW_MAP, SHARE_BELOW_MAP = 8, 0.3  # the larger of these is kept for the tables and the advice
MIN_ROWS_FOR_TABLES = 6  # with fewer below the map, only the advice is shown
TABLE_HEADING_ROWS = 2
MIN_ADVICE_ROWS = 3
ADVICE_CARD_ROWS = 9  # beyond a line for each notice: room for one in full, and for blank lines
MIN_WIDTH_FOR_USERS, USERS_WIDTH = 76, 24  # the table of users stands beside the jobs
MIN_WIDTH_FOR_WIDE_USERS, WIDE_USERS_WIDTH = 110, 38
TABLE_GAP = 2


class HostsPage(FleetPage):
    """Every GPU of every host. Enter opens the selected host in the pages of a single machine."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("right,g", "move_columns(1)", "Move to the next column of tiles", MOVING),
        bind("left,G", "move_columns(-1)", "Move to the previous column of tiles", MOVING),
        bind("m", "next_metric(1)", "Show the next metric on the map", HEAT_MAP, "metric"),
        bind("M", "next_metric(-1)", "Show the previous metric on the map", HEAT_MAP),
        bind("escape", "back", "On the map, clear the filter", HEAT_MAP),
    ]
    FOOTER_KEYS = ("enter", "m", "full_stop", "a", "tab", "slash", "s", "ctrl+p")

    def open_row(self, key: str) -> None:
        """Open the overview of the host with that name."""
        self.open_host(key, Row())

    def action_move_columns(self, columns: int) -> None:
        """Move the selection that many columns right, or left, in the grid of hosts. A plain list has no columns."""
        self.action_move(columns * self.fleet_view.tiles_per_column)

    def action_next_metric(self, step: int) -> None:
        """Show the next metric on the map, or the previous one with a step of -1."""
        self.fleet_view.metric_index = (self.fleet_view.metric_index + step) % len(METRICS)

    def action_back(self) -> None:
        """Clear the filter and the selection, since there is no page to go back to."""
        self.view.filter = ""
        self.fleet_view.sort_from_scratch(self.short_name)

    def draw_body(self, width: int, height: int) -> Block:
        """Return the heat map, and below it as much of the tables and the advice as fits."""
        reserved_rows = max(ROWS_BELOW_MAP, round(height * SHARE_BELOW_MAP)) if height >= 2 * ROWS_BELOW_MAP else 0
        heat = heat_map(self.tick, self.fleet_view, width, height - reserved_rows)
        blank_rows = 1 if height >= MIN_ROWS_FOR_BLANK_LINES else 0
        rows_left = height - len(heat) - blank_rows
        if rows_left <= 1:
            return heat
        if rows_left < MIN_ROWS_FOR_TABLES:
            return heat.add(advice_pane(self.tick, self.fleet_view, width, rows_left))
        if width >= MIN_WIDTH_FOR_SIDE_PANE:
            return stack(heat, self._draw_two_panes(width, rows_left))
        return self._draw_one_column(heat, width, rows_left, blank_rows)

    def _draw_two_panes(self, width: int, height: int) -> Block:
        """Return the table of jobs above the table of users, with the advice beside them.

        The users may take half of the height, or more if the jobs do not need it.
        """
        tick, view = self.tick, self.fleet_view
        main_width, side_width = pane_widths(width)
        rows_jobs_leave = height - running_job_count(tick) - TABLE_HEADING_ROWS - 1
        users_rows = min(len(user_rows(tick)) + TABLE_HEADING_ROWS, max(height // 2 - 1, rows_jobs_leave))
        jobs = job_table(tick, view, main_width, height - users_rows - 1, ended_too=False)
        users = user_table(tick, view, main_width, height - len(jobs) - 1)
        return beside(stack(jobs, users), main_width, advice_pane(tick, view, side_width, height))

    def _draw_one_column(self, heat: Block, width: int, height: int, blank_rows: int) -> Block:
        """Return the heat map, with the tables and the advice in the `height` rows below it.

        `blank_rows` is 1 if the caller has already taken a blank line below the map out of `height`, and else 0. With
        0, the parts get blank lines between them only if the advice has rows to spare.
        """
        tick = self.tick
        wanted_rows = max(running_job_count(tick), len(user_rows(tick)), 1) + TABLE_HEADING_ROWS
        title_and_a_line_each = 1 + max(len(tick.notices), 1)
        advice_rows = min(title_and_a_line_each, max(height // 2, MIN_ADVICE_ROWS))
        tables = self._draw_jobs_beside_users(width, min(wanted_rows, height - blank_rows - advice_rows))
        rows_left = height - len(tables)
        if blank_rows or rows_left >= len(tick.notices) + ADVICE_CARD_ROWS:
            rows_left -= 2 - blank_rows  # `stack` puts a blank line above the tables, and one below
            return stack(heat, tables, advice_pane(tick, self.fleet_view, width, rows_left))
        return heat.add(tables).add(advice_pane(tick, self.fleet_view, width, rows_left))

    def _draw_jobs_beside_users(self, width: int, height: int) -> Block:
        """Return the running jobs, and the users too if any is known and there is room."""
        tick, view = self.tick, self.fleet_view
        if width < MIN_WIDTH_FOR_USERS or not any(tick.waste.users):
            return job_table(tick, view, width, height, ended_too=False)
        users_width = WIDE_USERS_WIDTH if width >= MIN_WIDTH_FOR_WIDE_USERS else USERS_WIDTH
        jobs_width = width - users_width - TABLE_GAP
        jobs = job_table(tick, view, jobs_width, height, ended_too=False)
        return beside(jobs, jobs_width, user_table(tick, view, users_width, height), TABLE_GAP)


PAGE = HostsPage
