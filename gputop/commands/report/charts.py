"""The geometry of the page's charts: one chart for each metric, with a plot for each GPU, all on one time axis."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.commands.report.series import Bucket, HostSeries, Stats
from gputop.commands.report.time_axis import TimeAxis
from gputop.rule_list import RULES

WIDTH, HEIGHT = 1000, 100  # of a plot's own SVG coordinates, which are stretched to fit
PLOT_PX_BY_MAX_GPUS = {1: 96, 2: 60, 4: 40, 8: 27}  # the height of each plot
MIN_PLOT_PX = 20
HOVER_AREAS_PER_CHART = 160  # shared among its plots, to bound the page's size
MIN_HOVER_AREAS, MAX_HOVER_AREAS = 20, 80  # of one plot
HEADROOM = 1.25  # above the peak, where the limit is unknown: a plot filled to its top would look like a full card
HOT_C = 80  # below this, a temperature chart tells nothing

Point = tuple[int, int]


class ChartMetric(NamedTuple):
    """A quantity that gets a chart."""

    field: str
    title: str
    hue: str  # a CSS class
    write: Callable[[float | None], str]  # formats a value with its unit
    limit: Callable[[GpuTrack], float | None] = lambda _: 100  # the most that a GPU allows: the top of the scale
    shows_peak: bool = False  # the figure beside its plot is the peak, not the mean
    only_if_throttled: bool = False  # it is charted only if a rule has found throttling
    always_charted_from: float | None = None  # with a peak this high, it is charted even without throttling


def _capacity_bytes(track: GpuTrack) -> float | None:
    """Return the GPU's memory size: the driver's figure, or else the catalog's."""
    return track.gpu.device.memory_total_bytes or (track.card.usable_bytes if track.card else None)


GPU_METRICS = (
    ChartMetric("util_pct", "Utilization", "util", units.percent),
    ChartMetric("memory_used_bytes", "Memory", "memory", units.size, _capacity_bytes, shows_peak=True),
    ChartMetric("power_w", "Power", "power", units.watts, lambda track: track.power_limit_w),
    ChartMetric("sm_active_pct", "SM activity", "counter", units.percent),
    ChartMetric("tensor_pct", "Tensor activity", "counter", units.percent),
    ChartMetric(
        "temperature_c",
        "Temperature",
        "plain",
        partial(units.number, unit=" °C"),
        shows_peak=True,
        only_if_throttled=True,
        always_charted_from=HOT_C,
    ),
    ChartMetric(
        "sm_clock_mhz",
        "SM clock",
        "plain",
        partial(units.number, unit=" MHz"),
        lambda track: track.gpu.device.max_sm_clock_mhz,
        only_if_throttled=True,
    ),
)


class HoverArea(NamedTuple):
    """A part of the time axis, in percent, with the text that shows when the mouse is over it."""

    left: float
    width: float
    text: str
    css_class: str = ""


class Plot(NamedTuple):
    """One row of a chart: a metric over time on one GPU. `area`, `spread`, `line` and `dots` are SVG paths."""

    gpu: int | None  # None for the plot of a job or a server
    figure: str  # the mean or the peak
    area: str = ""  # under the line
    spread: str = ""  # the band from the least to the most
    line: str = ""  # the mean
    dots: str = ""  # readings with no neighbour to draw a line to
    hover_areas: Sequence[HoverArea] = ()


class Chart(NamedTuple):
    """The plots of one metric. They share a scale, so that they can be compared."""

    title: str
    hue: str
    scale: str
    summed_by: str  # what the plots' figures are: "mean" or "peak"
    plot_px: int
    plots: list[Plot]


def _svg_path(points: Sequence[Point]) -> str:
    """Return an SVG path through the points, kept short by using relative moves and one move for a horizontal run."""
    corners = [points[0]]
    for (_, y_before), (x, y), (_, y_after) in zip(points, points[1:], points[2:]):
        if not y_before == y == y_after:
            corners.append((x, y))
    corners.append(points[-1])  # with only one point, this gives the move "0 0", which draws a dot
    moves = " ".join(f"{x - from_x} {y - from_y}" for (from_x, from_y), (x, y) in pairwise(corners))
    start_x, start_y = points[0]
    return f"M{start_x} {start_y}l{moves.replace(' -', '-')}"


def _combined(buckets: Sequence[Bucket], field: str) -> Stats:
    """Return the statistics of one field over all these buckets."""
    return reduce(Stats.plus, (bucket.stats[field] for bucket in buckets))


def _hover_text(buckets: Sequence[Bucket], metric: ChartMetric, axis: TimeAxis) -> str:
    """Write the period of some buckets and the metric in it, such as "14:02:00 to 14:02:30: 61% (0% to 98%)"."""
    began, ended = axis.words(buckets[0].first_s), axis.words(buckets[-1].last_s)
    period = began if began == ended else f"{began} to {ended}"
    stats = _combined(buckets, metric.field)
    mean, least, most = map(metric.write, (stats.mean, stats.least, stats.most))
    return f"{period}: {mean}" if least == most else f"{period}: {mean} ({least} to {most})"


def _hover_areas(buckets: Sequence[Bucket], metric: ChartMetric, axis: TimeAxis, count: int) -> list[HoverArea]:
    """Divide the axis into `count` equal parts, and return a hover area for each part that has readings."""
    buckets_by_part = defaultdict(list)
    for bucket in buckets:
        part = min(int(axis.pct(bucket.first_s) * count / 100), count - 1)
        buckets_by_part[part].append(bucket)
    return [
        HoverArea(round(100 * part / count, 2), round(100 / count, 2), _hover_text(its_buckets, metric, axis))
        for part, its_buckets in buckets_by_part.items()
    ]


def _curves(stretch: Sequence[Bucket], field: str, top: float, axis: TimeAxis) -> tuple[list[Point], ...]:
    """Return the SVG points of the means, minima and maxima of consecutive time buckets. The scale ends at `top`."""
    means: list[Point] = []
    lows: list[Point] = []
    highs: list[Point] = []
    for bucket in stretch:
        x = round(axis.pct((bucket.first_s + bucket.last_s) / 2) * WIDTH / 100)
        stats = bucket.stats[field]
        for curve, value in ((means, stats.mean), (lows, stats.least), (highs, stats.most)):
            curve.append((x, round(HEIGHT * (1 - value / top))))  # SVG's y grows downwards
    return means, lows, highs


def plot_of(
    gpu: int | None,
    stretches: list[list[Bucket]],
    metric: ChartMetric,
    top: float,
    axis: TimeAxis,
    hover_area_count: int,
) -> Plot:
    """Return the plot of a metric, on a scale from 0 up to `top`.

    `stretches` has a list of time buckets for each unbroken line. Nothing is drawn between one and the next.
    """
    if not stretches:
        return Plot(gpu, units.UNKNOWN)
    area = spread = line = dots = ""
    for stretch in stretches:
        means, lows, highs = _curves(stretch, metric.field, top, axis)
        path = _svg_path(means)
        if len(stretch) == 1:
            dots += path
        else:
            first_x, _ = means[0]
            line += path
            area += f"{path}V{HEIGHT}H{first_x}z"  # down to the floor, and back to the start
        if lows != highs:
            spread += _svg_path([*highs, *reversed(lows)]) + "z"
    buckets = [bucket for stretch in stretches for bucket in stretch]
    overall = _combined(buckets, metric.field)
    figure = metric.write(overall.most if metric.shows_peak else overall.mean)
    return Plot(gpu, figure, area, spread, line, dots, _hover_areas(buckets, metric, axis, hover_area_count))


def single_plot_chart(
    stretches: list[list[Bucket]], metric: ChartMetric, top: float, scale: str, axis: TimeAxis
) -> Chart:
    """Return the chart of a job's or a server's metric, which has one plot. `scale` says its range in words."""
    plot = plot_of(None, stretches, metric, top, axis, MAX_HOVER_AREAS)
    return Chart(metric.title, metric.hue, scale, "mean", PLOT_PX_BY_MAX_GPUS[1], [plot])


def peak_of(stretches: Sequence[Sequence[Bucket]], field: str) -> float:
    """Return the highest value of a field in a plot's data, which is a list of time buckets for each unbroken line."""
    return max(bucket.stats[field].most for stretch in stretches for bucket in stretch)


def _is_worth_charting(metric: ChartMetric, peak: float, session: Session) -> bool:
    """Return whether a metric gets a chart.

    Those that only explain throttling, such as the clock, get one if throttling was found or their peak is very high.
    """
    if not metric.only_if_throttled:
        return True
    if metric.always_charted_from is not None and peak >= metric.always_charted_from:
        return True
    advised_rules = {finding.advice.rule for finding in session.findings.all if finding.advice.actionable}
    return any(RULES[rule].is_throttling for rule in advised_rules)


def _gpu_chart(
    metric: ChartMetric, stretches_by_gpu: dict[int, list[list[Bucket]]], peak: float, limit: float, axis: TimeAxis
) -> Chart:
    """Return a metric's chart with a plot for each GPU. `limit` is the most that a GPU allows, or 0 if unknown."""
    gpu_count = len(stretches_by_gpu)
    top = max(limit or HEADROOM * peak, peak) or 1
    hover_area_count = min(max(HOVER_AREAS_PER_CHART // gpu_count, MIN_HOVER_AREAS), MAX_HOVER_AREAS)
    plots = [
        plot_of(gpu, stretches, metric, top, axis, hover_area_count) for gpu, stretches in stretches_by_gpu.items()
    ]
    scale = f"0 to {metric.write(top)}" if limit else f"0 to {metric.write(top)}; the limit is not known"
    plot_px = next((px for max_gpus, px in PLOT_PX_BY_MAX_GPUS.items() if gpu_count <= max_gpus), MIN_PLOT_PX)
    return Chart(metric.title, metric.hue, scale, "peak" if metric.shows_peak else "mean", plot_px, plots)


def gpu_charts(session: Session, series: HostSeries, axis: TimeAxis) -> Iterator[Chart]:
    """Yield a chart for each of `GPU_METRICS` that was read and is worth showing."""
    for metric in GPU_METRICS:
        stretches_by_gpu = {track.index: series.stretches(track.index, metric.field) for track in session.tracks}
        peaks = [peak_of(stretches, metric.field) for stretches in stretches_by_gpu.values() if stretches]
        if peaks and _is_worth_charting(metric, max(peaks), session):
            limit = max(metric.limit(track) or 0 for track in session.tracks)
            yield _gpu_chart(metric, stretches_by_gpu, max(peaks), limit, axis)


def phase_band(series: HostSeries, gpu: int, axis: TimeAxis) -> list[HoverArea]:
    """Return a coloured area along the time axis for each of a GPU's phases of work, such as idle or steady."""
    end_s = axis.began_s + axis.span_s
    return [
        HoverArea(
            left=axis.pct(from_s),
            width=round(axis.pct(until_s) - axis.pct(from_s), 2),
            text=f"{phase}, {axis.words(from_s)} to {axis.words(min(until_s, end_s))}",
            css_class=phase,
        )
        for from_s, until_s, phase in series.phases(gpu)
    ]
