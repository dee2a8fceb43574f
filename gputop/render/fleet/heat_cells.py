"""The heat map's metrics, and the coloured cell that shows one for each GPU."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, cast

from gputop import units
from gputop.advisor.fleet.host import FleetHost
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import SYMBOLS
from gputop.render.fleet.figures import FleetTick
from gputop.render.fleet.tiles import Tile, is_unused
from gputop.render.lines import Line, Span, fit_to_width
from gputop.render.palette import HEAT_LEVELS
from gputop.samples import Reading

BARS = "▁▃▅▆▇"  # one for each level; they stay distinct in ASCII
UNUSED = "·"
FIGURE_WIDTH = 4  # a narrower cell shows a bar in place of the figure
MAX_WARNING_SYMBOLS = 2  # if more of a host's GPUs have a warning, they keep their bars, in the warning's colour


class Metric(NamedTuple):
    """A quantity that the map can show for each GPU."""

    name: str
    hue: str  # its colour ramp in the palette
    value: Callable[[FleetHost, GpuTrack, Reading], float | None]
    low: int = 0
    high: int = 100
    unit: str = "%"

    def level(self, value: float) -> int:
        """Return the step of the colour ramp that a value falls on, from 0 at `low` to the last at `high`."""
        return max(min(int(HEAT_LEVELS * (value - self.low) / (self.high - self.low)), HEAT_LEVELS - 1), 0)


def _percent_of(value: float | None, peak: float | None) -> float | None:
    """Return `value` as a percentage of `peak`, or None if either is unknown."""
    return None if value is None or not peak else 100 * value / peak


def _waste_pct(member: FleetHost, track: GpuTrack, reading: Reading) -> float | None:
    """Return the share of the GPU's time that is being wasted now, or None if it is unknown."""
    waste_meter = member.meters.get(track.index)
    return None if waste_meter is None else waste_meter.now.wasted_pct


def _memory_pct(member: FleetHost, track: GpuTrack, reading: Reading) -> float | None:
    """Return the share of the GPU's memory that is in use, or None if it is unknown."""
    return _percent_of(reading.memory_used_bytes, track.gpu.device.memory_total_bytes)


METRICS = (
    Metric("Utilization", "util", lambda member, track, reading: reading.mean_util_pct),
    Metric("~Waste", "waste", _waste_pct),
    Metric("Memory", "memory", _memory_pct),
    Metric("Power", "power", lambda member, track, reading: _percent_of(reading.power_w, track.power_limit_w)),
    Metric("Tensor cores", "counter", lambda member, track, reading: reading.tensor_pct),
    Metric("Temperature", "waste", lambda member, track, reading: reading.temperature_c, 40, 90, " °C"),
)


def _bar_cell(tile: Tile, track: GpuTrack, metric: Metric, value: float | None, width: int) -> Span:
    """Return a narrow cell: a bar for the value, or a symbol if the GPU is in trouble, unknown or unused."""
    severity = tile.flagged.get(track.index)
    # If many of a host's GPUs have a warning, they keep their bars, drawn in the warning's colour.
    shows_symbol = severity == "critical" or len(tile.flagged) <= MAX_WARNING_SYMBOLS or value is None
    if severity and shows_symbol:
        return SYMBOLS[severity] * width, severity
    if value is None:
        return units.UNKNOWN * width, "dim"
    level = metric.level(value)
    if level == 0 and is_unused(track):
        return UNUSED * width, "dim"
    return BARS[level] * width, severity or f"{metric.hue}{level}"


def _figure_cell(tile: Tile, track: GpuTrack, metric: Metric, value: float | None, width: int) -> Span:
    """Return one GPU's cell on the heat map, with its value written as a number, and the cell's style.

    The background's colour shows how high the value is or, if the GPU has a problem, how severe that is.
    """
    text = UNUSED if value == 0 and is_unused(track) else units.number(value)
    if severity := tile.flagged.get(track.index):
        has_room_for_symbol = len(text) < FIGURE_WIDTH - 1
        text = SYMBOLS[severity] + text if has_room_for_symbol else text
        style = f"{severity}-on"
    else:
        style = "dim" if value is None else f"{metric.hue}-on{metric.level(value)}"
    return f"{text} ".rjust(width), style


def gpu_cells(tick: FleetTick, tile: Tile, metric: Metric, cell_width: int, gpu_count: int) -> Line:
    """Return a coloured cell for each of a host's GPUs, padded to `gpu_count` cells. They are cached in `tick`."""
    cache_key = (tile.member.name, metric.name, cell_width)
    if cache_key not in tick.drawn:
        draw_cell = _figure_cell if cell_width >= FIGURE_WIDTH else _bar_cell
        spans = []
        for track in tile.member.tracks:
            value = metric.value(tile.member, track, track.gpu.reading) if track.gpu.reading else None
            spans.append(draw_cell(tile, track, metric, value, cell_width))
        # Neighbours of one style are joined, since fewer spans are quicker to paint.
        joined = [("".join(text for text, _ in run), style) for style, run in groupby(spans, key=itemgetter(1))]
        tick.drawn[cache_key] = fit_to_width(joined, cell_width * gpu_count)
    return cast(Line, tick.drawn[cache_key])


def colour_scale(metric: Metric) -> Line:
    """Return the metric's name and its colour ramp, for the map's legend."""
    return [
        (f" {metric.name} ", f"{metric.hue}{HEAT_LEVELS - 1}"),
        (f"{metric.low} ", "dim"),
        *((bar, f"{metric.hue}{level}") for level, bar in enumerate(BARS)),
        (f" {metric.high}{metric.unit}", "dim"),
    ]
