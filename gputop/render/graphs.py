"""Graphs of utilization, memory and power over time, each against its limit, with the phases beneath."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.history import READINGS_KEPT, READINGS_PER_BUCKET, History
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Block, Line, MouseTarget, beside, section_title
from gputop.render.meters import area
from gputop.render.metrics import Metric, has_data, metrics_of
from gputop.render.timeline import (
    Window,
    pause_note,
    paused_columns,
    pauses_in,
    phase_band,
    phases_by_column,
    time_axis,
)
from gputop.render.view import View

MIN_ROWS, MIN_WIDTH = 4, 20  # in less room no graph is drawn
MAX_ROWS = 52
MIN_ROWS_TO_STACK = 13
MIN_ROWS_FOR_TIME_AXIS = 16
MIN_ROWS_FOR_MIDDLE_TICK = 7
AXIS_WIDTH = 6
TITLE_CELLS = 24  # a title with its value, and the line around a note
# Side by side, the first graph is about twice as wide as each of the others, since it has the phases.
CELLS_PER_GRAPH = 24
MIN_SMALL_WIDTH = 18
GAP = 2

Values = list[float | None]  # two for each column of a graph, as a braille character is two dots wide


class Caption(NamedTuple):
    """The words beside the graphs."""

    subject: str  # which GPUs and what time: "GPU 0, last 2 min"
    detail: str  # the pauses, or the phase under the mouse

    def within(self, width: int) -> str:
        """Return both parts if they fit in `width`, and otherwise the subject alone."""
        both = f"{self.detail}  {self.subject}"
        return both if self.detail and len(both) <= width else self.subject


def graphs(session: Session, view: View, tracks: Sequence[GpuTrack], width: int, height: int) -> Block:
    """Return graphs of the GPUs' mean: stacked on one time axis where there is room, and otherwise side by side."""
    metrics = [metric for metric in metrics_of(tracks) if any(has_data(metric, track) for track in tracks)]
    height = min(height, MAX_ROWS)
    if not metrics or height < MIN_ROWS or width < MIN_WIDTH:
        return Block()
    if height < MIN_ROWS_TO_STACK:
        metrics = metrics[: max(width // CELLS_PER_GRAPH, 1)]
        if len(metrics) > 1:
            return _side_by_side(session, view, tracks, metrics, width, height)
    return _stacked(session, view, tracks, metrics, width, height)


def _stacked(
    session: Session, view: View, tracks: Sequence[GpuTrack], metrics: Sequence[Metric], width: int, height: int
) -> Block:
    """Return full-width graphs one below the other, and a time axis if there is room.

    The last line is a band that labels the load's phases, such as "warming", "steady" or "idle".
    """
    window = Window(session.time_s, view.span_of(session), width - AXIS_WIDTH)
    series = [_mean_series(tracks, metric, window) for metric in metrics]
    band, caption = _phase_band_and_caption(session, view, tracks, window, series[0])
    footer = [band]
    if height >= MIN_ROWS_FOR_TIME_AXIS:
        footer.insert(0, [("└".rjust(AXIS_WIDTH), "faint"), *time_axis(window)])
    block, rows_left = Block(), height - len(footer)
    for position, (metric, values) in enumerate(zip(metrics, series)):
        rows = ceil(rows_left / (len(metrics) - position))
        note = caption.within(width - TITLE_CELLS) if position == 0 else ""
        block.add(_graph(view, tracks, metric, values, rows, note))
        rows_left -= rows
    return block.add(footer)


def _side_by_side(
    session: Session, view: View, tracks: Sequence[GpuTrack], metrics: Sequence[Metric], width: int, height: int
) -> Block:
    """Return a wide graph of the first metric, and small graphs of the others beside it.

    Under the wide one is a band that labels the load's phases, such as "warming", "steady" or "idle".
    """
    first, *others = metrics
    small_width = max(width // (len(metrics) + 1) - 1, MIN_SMALL_WIDTH)
    first_width = width - len(others) * (small_width + GAP)
    window = Window(session.time_s, view.span_of(session), first_width - AXIS_WIDTH)
    first_values = _mean_series(tracks, first, window)
    block = _graph(view, tracks, first, first_values, height - 1)
    for position, metric in enumerate(others):
        values = _mean_series(tracks, metric, window._replace(columns=small_width - AXIS_WIDTH))
        width_so_far = first_width + position * (small_width + GAP)
        block = beside(block, width_so_far, _graph(view, tracks, metric, values, height - 1), GAP)
    band, caption = _phase_band_and_caption(session, view, tracks, window, first_values)
    caption_width = width - first_width
    return block.add([[*band, (caption.within(caption_width - 1).rjust(caption_width), "dim")]])


def _phase_band_and_caption(
    session: Session, view: View, tracks: Sequence[GpuTrack], window: Window, values: Values
) -> tuple[Line, Caption]:
    """Return the line under the graph of `values` that labels the load's phases ("steady", "idle"), and a caption.

    The caption describes the whole time window or, if the mouse is on the graph, the moment that it points at.
    """
    # There are two values for each column, since a braille character is two dots wide.
    has_reading = [left is not None or right is not None for left, right in zip(values[::2], values[1::2])]
    phases, pauses = phases_by_column(tracks, window, has_reading), pauses_in(tracks, window)
    paused = {column for column in paused_columns(pauses, window) if has_reading[column]}
    band = [(" " * AXIS_WIDTH, ""), *phase_band(phases, paused)]
    gpus = f"GPU {tracks[0].index}" if len(tracks) == 1 else f"mean of {len(tracks)} GPUs"
    if view.pointer is None:
        return band, Caption(f"{gpus}, last {units.duration(window.span_s)}", pause_note(pauses))
    column = _column_at(view.pointer, window.columns)
    clock = units.clock(window.now_s - (1 - view.pointer) * window.span_s, session.host.utc_offset_s)
    phase = "" if phases[column] == "unknown" else phases[column]
    return band, Caption(f"{gpus}, at {clock}", "pause" if column in paused else phase)


def _column_at(pointer: float, columns: int) -> int:
    """Return the column under the mouse, whose position runs from 0 at the left edge to 1 at the right."""
    return min(int(pointer * columns), columns - 1)


def _mean_series(tracks: Sequence[GpuTrack], metric: Metric, window: Window) -> Values:
    """Return the metric's values across the window, averaged over the GPUs."""
    return _pointwise_mean([_series(metric.history(track), metric, window) for track in tracks])


def _series(history: History, metric: Metric, window: Window) -> Values:
    """Return the metric's values across the window, from one history.

    A history keeps its older readings only as one mean for each bucket, dated by the bucket's last reading. Each such
    mean is copied leftwards over the time that its bucket covers, or the graph would show gaps there.
    """
    values = history.series(metric.field, window.now_s, window.span_s, 2 * window.columns)
    if len(history.times) < READINGS_KEPT:
        return values
    step_s = window.span_s / len(values)
    bucketed_points = min(ceil((history.times[0] - window.start_s) / step_s), len(values))
    points_per_bucket = ceil(READINGS_PER_BUCKET * history.interval_s / step_s)
    bucket_mean, bucket_end = None, 0
    for point in reversed(range(bucketed_points)):
        if values[point] is not None:
            bucket_mean, bucket_end = values[point], point
        elif bucket_end - point < points_per_bucket:
            values[point] = bucket_mean
    return values


def _pointwise_mean(series: list[Values]) -> Values:
    """Return the mean of several series at each point, over those whose value there is known."""
    if len(series) == 1:
        return series[0]
    known_at_each_point = ([value for value in point if value is not None] for point in zip(*series))
    return [sum(known) / len(known) if known else None for known in known_at_each_point]


def _graph(
    view: View, tracks: Sequence[GpuTrack], metric: Metric, values: Values, height: int, note: str = ""
) -> Block:
    """Return one graph with its axis, under a title that gives the latest value or the one under the mouse."""
    plot_width = len(values) // 2  # a braille character shows two values
    scale = max(metric.scale(track) for track in tracks)
    rows = area(values, scale, height - 1, metric.style)
    if view.pointer is None:
        (value,) = _pointwise_mean([[metric.value(track, track.gpu.reading)] for track in tracks])
    else:
        column = _column_at(view.pointer, plot_width)
        value = values[2 * column + 1]
        rows = [_with_cursor(row, column) for row in rows]
    value_text = units.UNKNOWN if value is None else metric.digits(value) + metric.unit
    lines = [section_title(metric.title, plot_width + AXIS_WIDTH, note, f"heading {metric.style}", value_text)]
    ticks = _ticks_by_row(metric, scale, len(rows))
    for y, row in enumerate(rows):
        lines.append([(ticks.get(y, "").rjust(AXIS_WIDTH - 1), "dim"), ("┤" if y in ticks else "│", "faint"), *row])
    return Block(lines, [MouseTarget(AXIS_WIDTH, 1, plot_width, height - 1, "graph")])


def _ticks_by_row(metric: Metric, scale: float, row_count: int) -> dict[int, str]:
    """Return the labels of the vertical axis: the top, the bottom, and the middle if a tall graph has a middle row."""
    ticks = {0: metric.digits(scale), row_count - 1: "0"}
    if row_count % 2 == 1 and row_count >= MIN_ROWS_FOR_MIDDLE_TICK:
        ticks[row_count // 2] = metric.digits(scale / 2)
    return ticks


def _with_cursor(row: Line, column: int) -> Line:
    """Return a row of a graph with the character in `column` replaced by the mouse's vertical line."""
    marked: Line = []
    offset = column  # from the start of the span at hand
    for text, style in row:
        if 0 <= offset < len(text):
            marked += [(text[:offset], style), ("│", "bold"), (text[offset + 1 :], style)]
        else:
            marked.append((text, style))
        offset -= len(text)
    return marked
