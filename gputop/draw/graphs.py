"""Utilization, memory and power over time, each against its peak, with the phases beneath."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from gputop import units
from gputop.advisor.session import Session
from gputop.advisor.track import Track
from gputop.draw.lines import Block, Line, Target, beside, rule
from gputop.draw.meters import area
from gputop.draw.view import View

STACKED_FROM_ROWS = 13
MAX_ROWS = 52
AXIS_WIDTH = 6


class Metric(NamedTuple):
    title: str
    field: str
    style: str
    peak: Callable[[Track], float | None]
    digits: Callable[[float | None], str]
    unit: str

    def scale(self, track: Track) -> float:
        """Where a log gives no peak, the graph ends at the highest value seen."""
        if peak := self.peak(track):
            return peak
        extremes = track.history.extremes(self.field, 0)
        return (extremes and extremes[1]) or 1


def _memory_peak(track: Track) -> float | None:
    return track.gpu.device.memory_total_bytes or track.capacity_bytes


UTIL = Metric("Utilization", "util_pct", "util", lambda _: 100, units.number, "%")
MEMORY = Metric("Memory", "memory_used_bytes", "memory", _memory_peak, units.gib, " GiB")
POWER = Metric("Power", "power_w", "power", lambda track: track.power_peak_w, units.number, " W")
METRICS = (UTIL, MEMORY, POWER)
PHASE_STYLES = {"steady": "good", "periodic": "good", "stalled": "warning", "idle": "dim", "unknown": "dim"}


def has_data(metric: Metric, track: Track) -> bool:
    return {UTIL: track.util_pct.count > 0, MEMORY: track.memory_used_bytes_max is not None}.get(
        metric, track.power_w.count > 0
    )


def graphs(session: Session, view: View, tracks: Sequence[Track], width: int, height: int) -> Block:
    """Stacked on one time axis where there is room, and otherwise side by side."""
    metrics = [metric for metric in METRICS if any(has_data(metric, track) for track in tracks)]
    height = min(height, MAX_ROWS)
    if not metrics or height < 4 or width < 20:
        return Block()
    span_s = view.span_of(session)
    whose = f"GPU {tracks[0].index}" if len(tracks) == 1 else f"mean of {len(tracks)} GPUs"
    when = f"last {units.duration(span_s)}"
    if view.pointer is not None:
        when = f"at {units.clock(session.time_s - (1 - view.pointer) * span_s, session.host.utc_offset_s)}"
    if height >= STACKED_FROM_ROWS or len(metrics) == 1:
        block, rows = Block(), height - 1
        for position, metric in enumerate(metrics):
            share = -(-rows // (len(metrics) - position))
            block.add(_graph(session, view, tracks, metric, width, share, "" if position else f"{whose}, {when}"))
            rows -= share
        return block.add([_phases(tracks[0], session.time_s, span_s, width)])

    metrics = metrics[: max(width // 24, 1)]
    small = (width - 2 * (len(metrics) - 1)) // len(metrics)
    first_width = width - (len(metrics) - 1) * (small + 2)
    block = _graph(session, view, tracks, metrics[0], first_width, height - 1, "")
    for position, metric in enumerate(metrics[1:]):
        left_width = first_width + position * (small + 2)
        block = beside(block, left_width, _graph(session, view, tracks, metric, small, height - 1, ""), gap=2)
    caption = f"{whose}, {when}".rjust(width - first_width)
    return block.add([[*_phases(tracks[0], session.time_s, span_s, first_width), (caption, "dim")]])


def _mean_of(columns: list[list[float | None]]) -> list[float | None]:
    if len(columns) == 1:
        return columns[0]
    known = ([value for value in values if value is not None] for values in zip(*columns))
    return [sum(values) / len(values) if values else None for values in known]


def _graph(
    session: Session, view: View, tracks: Sequence[Track], metric: Metric, width: int, height: int, note: str
) -> Block:
    plot_width = width - AXIS_WIDTH
    span_s = view.span_of(session)
    values = _mean_of([track.history.series(metric.field, session.time_s, span_s, 2 * plot_width) for track in tracks])
    scale = max(metric.scale(track) for track in tracks)
    rows = area(values, scale, height - 1, metric.style)
    if view.pointer is None:
        (value,) = _mean_of([[getattr(track.gpu.reading, metric.field, None)] for track in tracks])
    else:
        column = min(int(view.pointer * plot_width), plot_width - 1)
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


def _phases(track: Track, end_s: float, span_s: float, width: int) -> Line:
    plot_width = width - AXIS_WIDTH
    starts = [time_s for time_s, _ in track.phase_changes]
    at_column = (bisect_right(starts, end_s - span_s * (1 - (x + 1) / plot_width)) for x in range(plot_width))
    line: Line = [(" " * AXIS_WIDTH, "")]
    for position, run in groupby(at_column):
        cells = len(list(run))
        name = track.phase_changes[position - 1][1] if position else "unknown"
        if name == "unknown":
            line.append((" " * cells, ""))
        else:
            label = f"└ {name} " if cells >= len(name) + 3 else "└"
            line += [(label, PHASE_STYLES.get(name, "")), ("─" * (cells - len(label)), "faint")]
    return line
