"""Utilization, memory and power over time, each against its peak, with the phases beneath."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.history import READINGS_KEPT, READINGS_PER_BUCKET, History
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Block, Line, Target, beside, rule
from gputop.render.meters import area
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
from gputop.samples import Reading

STACKED_FROM_ROWS = 13
TIME_AXIS_FROM_ROWS = 16
MAX_ROWS = 52
AXIS_WIDTH = 6
SMALL_WIDTH = 18  # beside the first graph, which is twice as wide since it has the phases
TITLE_CELLS = 24  # a title with its value, and the rule around a note


class Metric(NamedTuple):
    title: str
    field: str
    style: str
    peak: Callable[[GpuTrack], float | None]
    digits: Callable[[float | None], str]
    unit: str

    def history(self, track: GpuTrack) -> History:
        return track.server.history if self is KV_CACHE and track.server else track.history

    def of(self, track: GpuTrack, reading: Reading | None) -> float | None:
        if self is KV_CACHE:
            return track.server.now.kv_cache_pct if track.server else None
        return getattr(reading, self.field, None)

    def scale(self, track: GpuTrack) -> float:
        """Where a log gives no peak, the graph ends at the highest value seen."""
        if peak := self.peak(track):
            return peak
        extremes = track.history.extremes(self.field, 0)
        return (extremes and extremes[1]) or 1


def _memory_peak(track: GpuTrack) -> float | None:
    return track.gpu.device.memory_total_bytes or track.capacity_bytes


UTIL = Metric("Utilization", "util_pct", "util", lambda _: 100, units.number, "%")
MEMORY = Metric("Memory", "memory_used_bytes", "memory", _memory_peak, units.gib, " GiB")
POWER = Metric("Power", "power_w", "power", lambda track: track.power_peak_w, units.number, " W")
KV_CACHE = Metric("KV cache", "util_pct", "memory", lambda _: 100, units.number, "%")
METRICS = (UTIL, MEMORY, POWER)
PHASE_STYLES = {"steady": "good", "periodic": "good", "stalled": "warning", "idle": "dim", "unknown": "dim"}


def metrics_of(tracks: Sequence[GpuTrack]) -> tuple[Metric, ...]:
    """A server's memory is all taken at its start, so the use of its cache is shown instead."""
    return (UTIL, KV_CACHE, POWER) if tracks and all(has_data(KV_CACHE, track) for track in tracks) else METRICS


def has_data(metric: Metric, track: GpuTrack) -> bool:
    if metric is KV_CACHE:
        return track.server is not None and track.server.last.kv_cache_pct is not None
    if metric is MEMORY:
        return track.memory_used_bytes_max is not None
    return (track.util_pct if metric is UTIL else track.power_w).count > 0


def graphs(session: Session, view: View, tracks: Sequence[GpuTrack], width: int, height: int) -> Block:
    """Stacked on one time axis where there is room, and otherwise side by side."""
    metrics = [metric for metric in metrics_of(tracks) if any(has_data(metric, track) for track in tracks)]
    height = min(height, MAX_ROWS)
    if not metrics or height < 4 or width < 20:
        return Block()
    stacked = height >= STACKED_FROM_ROWS or len(metrics) == 1
    metrics = metrics if stacked else metrics[: max(width // 24, 1)]
    small = width if stacked else max(width // (len(metrics) + 1) - 1, SMALL_WIDTH)
    first_width = width if stacked else width - (len(metrics) - 1) * (small + 2)
    window = Window(session.time_s, view.span_of(session), first_width - AXIS_WIDTH)
    values = [
        _series(tracks, m, window._replace(columns=small - AXIS_WIDTH) if i else window) for i, m in enumerate(metrics)
    ]
    band, caption = _phases(session, view, tracks, window, values[0])
    if stacked or len(metrics) == 1:
        axis: list[Line] = [[("└".rjust(AXIS_WIDTH), "faint"), *time_axis(window)]] * (height >= TIME_AXIS_FROM_ROWS)
        block, rows = Block(), height - 1 - len(axis)
        for position, metric in enumerate(metrics):
            share = -(-rows // (len(metrics) - position))
            note = "" if position else _fitted(caption, width - TITLE_CELLS)
            block.add(_graph(view, tracks, metric, values[position], share, note))
            rows -= share
        return block.add([*axis, band])

    block = _graph(view, tracks, metrics[0], values[0], height - 1, "")
    for position, metric in enumerate(metrics[1:]):
        left_width = first_width + position * (small + 2)
        block = beside(block, left_width, _graph(view, tracks, metric, values[position + 1], height - 1, ""), gap=2)
    return block.add([[*band, (_fitted(caption, width - first_width - 1).rjust(width - first_width), "dim")]])


def _phases(
    session: Session, view: View, tracks: Sequence[GpuTrack], window: Window, values: Sequence[float | None]
) -> tuple[Line, list[str]]:
    """The band, and the parts of the caption."""
    read = [left is not None or right is not None for left, right in zip(values[::2], values[1::2])]
    names, pauses = phases_by_column(tracks, window, read), pauses_in(tracks, window)
    paused = {column for column in paused_columns(pauses, window) if read[column]}
    whose = f"GPU {tracks[0].index}" if len(tracks) == 1 else f"mean of {len(tracks)} GPUs"
    caption = [f"{whose}, last {units.duration(window.span_s)}", pause_note(pauses)]
    if view.pointer is not None:
        column = _column_at(view.pointer, window.columns)
        clock = units.clock(window.now_s - (1 - view.pointer) * window.span_s, session.host.utc_offset_s)
        caption = [f"{whose}, at {clock}", "pause" if column in paused else names[column].replace("unknown", "")]
    return [(" " * AXIS_WIDTH, ""), *phase_band(names, paused)], caption


def _fitted(caption: list[str], width: int) -> str:
    whole = "  ".join(filter(None, reversed(caption)))
    return whole if len(whole) <= width else caption[0]


def _column_at(pointer: float, columns: int) -> int:
    return min(int(pointer * columns), columns - 1)


def _series(tracks: Sequence[GpuTrack], metric: Metric, window: Window) -> list[float | None]:
    """Two values to a column."""
    return _mean_of([_own_series(metric.history(track), metric, window) for track in tracks])


def _own_series(history: History, metric: Metric, window: Window) -> list[float | None]:
    """The older past is kept as one mean for many readings, dated by the last. It is drawn over all their time."""
    values = history.series(metric.field, window.now_s, window.span_s, 2 * window.columns)
    step_s = window.span_s / len(values)
    old = ceil((history.times[0] - window.start_s) / step_s) if len(history.times) >= READINGS_KEPT else 0
    reach, mean, at = ceil(READINGS_PER_BUCKET * history.interval_s / step_s), None, 0
    for point in reversed(range(min(old, len(values)))):
        if values[point] is not None:
            mean, at = values[point], point
        elif at - point < reach:
            values[point] = mean
    return values


def _mean_of(columns: list[list[float | None]]) -> list[float | None]:
    if len(columns) == 1:
        return columns[0]
    known = ([value for value in values if value is not None] for values in zip(*columns))
    return [sum(values) / len(values) if values else None for values in known]


def _graph(
    view: View, tracks: Sequence[GpuTrack], metric: Metric, values: Sequence[float | None], height: int, note: str
) -> Block:
    plot_width = len(values) // 2
    width = plot_width + AXIS_WIDTH
    scale = max(metric.scale(track) for track in tracks)
    rows = area(values, scale, height - 1, metric.style)
    if view.pointer is None:
        (value,) = _mean_of([[metric.of(track, track.gpu.reading)] for track in tracks])
    else:
        column = _column_at(view.pointer, plot_width)
        value, rows = values[2 * column + 1], [_with_cursor(row, column) for row in rows]
    ticks = {0: metric.digits(scale), len(rows) - 1: "0"} | (
        {len(rows) // 2: metric.digits(scale / 2)} if len(rows) % 2 and len(rows) > 5 else {}
    )
    lines = [
        rule(
            metric.title,
            width,
            note,
            f"heading {metric.style}",
            metric.digits(value) + metric.unit * (value is not None),
        )
    ]
    for y, row in enumerate(rows):
        lines.append([(ticks.get(y, "").rjust(AXIS_WIDTH - 1), "dim"), ("┤" if y in ticks else "│", "faint"), *row])
    return Block(lines, [Target(AXIS_WIDTH, 1, plot_width, height - 1, "graph")])


def _with_cursor(row: Line, column: int) -> Line:
    marked: Line = []
    for text, style in row:
        marked += (
            [(text[:column], style), ("│", "bold"), (text[column + 1 :], style)]
            if 0 <= column < len(text)
            else [(text, style)]
        )
        column -= len(text)
    return marked
