"""The page "Which GPU": the cards that could run the selected job, plotted and ranked."""

from typing import NamedTuple

from gputop.advisor.findings import Choice, Finding, choices
from gputop.advisor.gpu_choice.ranking import Option
from gputop.render.choice_plot import choice_plot
from gputop.render.choice_table import (
    facts_by_importance,
    facts_of,
    footnote,
    gpus_and_period,
    ranked_table,
    spend_name,
)
from gputop.render.lines import Block, Line, MouseTarget, beside, section_title, stack, truncate, wrap_beside_label
from gputop.rule_list import RULES
from gputop.screens.host.page import Heading, HostPage
from gputop.screens.page import MIN_WIDTH_FOR_SIDE_PANE, PANE_GAP, clamp_index, first_row_to_centre

TABLE_WIDTH = 94  # beside the plot
MIN_PLOT_WIDTH, MIN_SIDE_PLOT_WIDTH = 50, 58
MIN_PLOT_ROWS, MAX_PLOT_ROWS = 8, 60
MIN_TABLE_ROWS = 5
TABLE_HEADING_ROWS = 2  # its title line and its column titles
BRIEF_DETAIL_ROWS, FULL_DETAIL_ROWS = 2, 6  # for the selected option
MIN_ROWS_FOR_TWO_PANES = MIN_TABLE_ROWS + FULL_DETAIL_ROWS + 4  # with the footnote and a blank line
LABEL_WIDTH = 8


class Comparison(NamedTuple):
    """A ranking of cards, and the finding that it comes from."""

    finding: Finding
    choice: Choice


class ChoicePage(HostPage):
    """Speed against cost for each card, their ranking, and the details of the selected one."""

    FOOTER_KEYS = ("escape", "down", "a", "g", "s", "tab")
    WHEEL_ROWS = 1

    selected_label: str | None = None  # of the selected option; None follows the advice

    def _is_about_selection(self, finding: Finding) -> bool:
        """Return whether a finding is about the selected job or, if either has no job, about the selected GPU."""
        job, track = self.view.job_of(self.session), self.view.track_of(self.session)
        if job and finding.job:
            return finding.job == job.id
        return track is not None and track.index in finding.gpus

    def _comparison(self) -> Comparison | None:
        """Return the latest comparison of GPU models for the selected job or, if there is none, the selected GPU."""
        every = (Comparison(finding, choice) for finding, choice in choices(self.session.findings.all))
        relevant = (comparison for comparison in every if self._is_about_selection(comparison.finding))
        return max(relevant, key=lambda comparison: comparison.finding.seen_s, default=None)

    def _selected_option(self, choice: Choice) -> Option:
        """Return the option that the user selected, or else the advised one, or else the current card."""
        selected = (option for option in choice.ranking.options if option.label == self.selected_label)
        recommended, current = choice.pick, choice.ranking.stay
        return next(selected, recommended or current)

    def action_move(self, rows: int) -> None:
        """Select another option. If there is nothing to compare, scroll."""
        comparison = self._comparison()
        if comparison is None:
            super().action_move(rows)
            return
        options = comparison.choice.ranking.options
        position = options.index(self._selected_option(comparison.choice))
        self.selected_label = options[clamp_index(position + rows, len(options))].label

    def action_next_gpu(self, step: int) -> None:
        """Select the next or previous GPU, and go back to the advised option for it."""
        super().action_next_gpu(step)
        self.selected_label = None

    def handle_click(self, target: MouseTarget) -> None:
        """Select the option that was clicked in the plot or in the table."""
        if target.action == "option":
            self.selected_label = str(target.argument)
        else:
            super().handle_click(target)

    def heading(self) -> Heading:
        """Name the job that the cards are compared for, or the GPU if there is no comparison."""
        session, track, comparison = self.session, self.view.track_of(self.session), self._comparison()
        if track is None:
            return super().heading()
        title = ("Which GPU  ", "bold")
        if comparison is None:
            return Heading([title, (f"GPU {track.index}, {track.label}", "")], [track])
        finding = comparison.finding
        job = session.job(finding.job)
        command = f"  {job.root.command or ''}" if job else ""
        tracks = [track for track in session.tracks if track.index in finding.gpus]
        return Heading([title, (gpus_and_period(session, finding), ""), (command, "dim")], tracks)

    def draw_body(self, width: int, height: int) -> Block:
        """Return the plot, the table and the details. No height depends on the selection, so that nothing jumps."""
        if self.view.track_of(self.session) is None:
            return Block([[("Cards are compared once a job is on a GPU.", "dim")]])
        comparison = self._comparison()
        if comparison is None:
            return self._draw_why_no_comparison(width)
        choice, selected = comparison.choice, self._selected_option(comparison.choice)
        if width >= MIN_WIDTH_FOR_SIDE_PANE and height >= MIN_ROWS_FOR_TWO_PANES:
            return _draw_two_panes(choice, selected, width, height)
        return _draw_one_column(choice, selected, width, height)

    def _reasons_for_no_comparison(self) -> list[str]:
        """Return why no GPUs were compared: the reason that a rule gave, or that it is muted, or that no job runs."""
        for finding in self.session.findings.current:
            if RULES[finding.advice.rule].chooses_gpu and self._is_about_selection(finding):
                return [text for text in (f"{finding.advice.title}.", finding.advice.action) if text]
        muted = [rule.id for rule in RULES.values() if rule.chooses_gpu and rule.id in self.session.config.mute]
        if muted:
            return [f"The config mutes {' and '.join(muted)}."]
        return ["No job is working on this GPU."]

    def _draw_why_no_comparison(self, width: int) -> Block:
        """Return the body for a GPU that has no ranking: the reason, and what a ranking needs."""
        indent: Line = [(" ", "")]
        lines = [section_title("Nothing to compare", width)]
        for reason in self._reasons_for_no_comparison():
            lines += wrap_beside_label(indent, reason, width)
        explanation = "Cards are compared on a job's usual load, once that is stable."
        if len(self.session.tracks) > 1:
            explanation += " g goes to the next GPU."
        return stack(lines, wrap_beside_label(indent, explanation, width, "dim"))


def _draw_two_panes(choice: Choice, selected: Option, width: int, height: int) -> Block:
    """Return the plot at the left, and the table above the details at the right."""
    table_width = max(min(TABLE_WIDTH, width - MIN_SIDE_PLOT_WIDTH - PANE_GAP), width // 2)
    plot_width = width - table_width - PANE_GAP
    note = _draw_footnote(choice, table_width)
    table_rows = min(len(choice.ranking.options) + TABLE_HEADING_ROWS, height - FULL_DETAIL_ROWS - len(note) - 1)
    table = _draw_table(choice, selected, table_width, table_rows).add(note)
    side = stack(table, _draw_full_details(choice, selected, table_width))
    return beside(choice_plot(choice, selected, plot_width, min(height, MAX_PLOT_ROWS)), plot_width, side)


def _draw_one_column(choice: Choice, selected: Option, width: int, height: int) -> Block:
    """Return the plot, the table and the details below one another. A small page shortens or drops parts."""
    below_table: list[Line] = []
    rows_left = height
    if height >= 2 * (MIN_PLOT_ROWS + FULL_DETAIL_ROWS):
        note = _draw_footnote(choice, width)
        below_table = note + _draw_full_details(choice, selected, width)
        rows_left -= len(note) + FULL_DETAIL_ROWS
    elif height >= MIN_TABLE_ROWS + BRIEF_DETAIL_ROWS:
        below_table = _draw_brief_details(choice, selected, width)
        rows_left -= BRIEF_DETAIL_ROWS
    just_under_half = rows_left * 4 // 9
    table_rows = min(len(choice.ranking.options) + TABLE_HEADING_ROWS, max(just_under_half, MIN_TABLE_ROWS))
    plot_rows = min(rows_left - table_rows, MAX_PLOT_ROWS)
    plot_fits = plot_rows >= MIN_PLOT_ROWS and width >= MIN_PLOT_WIDTH
    body = choice_plot(choice, selected, width, plot_rows) if plot_fits else Block()
    return body.add(_draw_table(choice, selected, width, rows_left - len(body))).add(below_table)


def _draw_footnote(choice: Choice, width: int) -> list[Line]:
    """Return the note below the table, wrapped. It is empty if the ranking needs none."""
    text = footnote(choice.ranking)
    return wrap_beside_label([("  ", "")], text, width, "dim") if text else []


def _draw_table(choice: Choice, selected: Option, width: int, height: int) -> Block:
    """Return the ranked GPU options around the selected one. With under three rows, headings are dropped first."""
    options = choice.ranking.options
    heading_rows = min(max(height - 1, 0), TABLE_HEADING_ROWS)
    option_rows, position = max(height - heading_rows, 1), options.index(selected)
    first = first_row_to_centre(position, option_rows, len(options))
    title = f"By {spend_name(choice.ranking)} to finish the same work"
    table = Block([section_title(title, width, f"{position + 1} of {len(options)}")])
    table.add(ranked_table(choice, options[first : first + option_rows], width, selected))
    dropped_rows = TABLE_HEADING_ROWS - heading_rows
    return table.window(dropped_rows, min(height, len(table) - dropped_rows))


def _fact_label(label: str) -> Line:
    """Return a fact's label, indented and padded so that the facts line up."""
    return [(f"  {label}".ljust(LABEL_WIDTH), "dim")]


def _draw_full_details(choice: Choice, selected: Option, width: int) -> list[Line]:
    """Return the selected option's name and its facts, wrapped, as far as they fit."""
    lines = [section_title(selected.label, width, selected.card.id)]
    for label, text in facts_of(selected, choice):
        lines += wrap_beside_label(_fact_label(label), text, width)
    return lines[:FULL_DETAIL_ROWS]


def _draw_brief_details(choice: Choice, selected: Option, width: int) -> list[Line]:
    """Return the most important facts about the selected option that the table does not give, on a line each."""
    facts = facts_by_importance(selected, choice)
    return [
        [*_fact_label(label), (truncate(text, width - LABEL_WIDTH), "")] for label, text in facts[:BRIEF_DETAIL_ROWS]
    ]


PAGE = ChoicePage
