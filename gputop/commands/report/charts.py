"""The geometry of the charts: one for each metric, with a lane for each GPU, all on one time axis."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from math import ceil
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.commands.report.series import Bucket, Lane, Series, Spread
from gputop.render.timeline import TICK_STEPS_S

WIDTH, HEIGHT = 1000, 100  # of a lane's own coordinates, which are stretched to fit
LANE_PX = {1: 96, 2: 60, 4: 40, 8: 27}  # by the most GPUs
LEAST_LANE_PX = 20
MOST_TICKS = 7
HOVER_SPOTS = 160  # in one chart, shared among its lanes
HEADROOM = 1.25  # above the peak, where the limit is unknown: a lane filled to its top would look like a full card
HOT_C = 80  # below this, a temperature chart tells nothing
REAL_TIMES_S = (1e8, 1e11)  # a log's clock may count from its start, or from boot


class Metric(NamedTuple):
    field: str
    title: str
    hue: str
    words: Callable[[float | None], str]
    scale: Callable[[GpuTrack], float | None] = lambda _: 100
    by_peak: bool = False  # its lane is summed up by the peak, not the mean


def _capacity_bytes(track: GpuTrack) -> float | None:
    return track.gpu.device.memory_total_bytes or (track.card and track.card.usable_bytes)


_METRICS = (
    Metric("util_pct", "Utilization", "util", units.percent),
    Metric("memory_used_bytes", "Memory", "memory", units.size, _capacity_bytes, by_peak=True),
    Metric("power_w", "Power", "power", units.watts, lambda track: track.power_peak_w),
    Metric("sm_active_pct", "SM activity", "counter", units.percent),
    Metric("tensor_pct", "Tensor activity", "counter", units.percent),
    Metric("temperature_c", "Temperature", "plain", partial(units.number, unit=" °C"), by_peak=True),
    Metric(
        "sm_clock_mhz", "SM clock", "plain", partial(units.number, unit=" MHz"), lambda t: t.gpu.device.max_sm_clock_mhz
    ),
)


class Axis:
    """The session's clock, or else the time since its start."""

    def __init__(self, session: Session) -> None:
        self.began_s, self.span_s, self.assumed = session.began_s, session.duration_s, session.origin.clock_assumed
        self.counts_readings, self.has_date = session.origin.interval_unknown, not session.origin.date_order_unknown
        self.is_dated = not self.assumed and REAL_TIMES_S[0] < session.began_s <= session.time_s < REAL_TIMES_S[1]
        self._zero_s = -session.host.utc_offset_s if self.is_dated else session.began_s
        self._one_day = self.dated(session.began_s, "%F") == self.dated(session.time_s, "%F")

    def pct(self, time_s: float) -> float:
        return round(min(max(100 * (time_s - self.began_s) / self.span_s, 0), 100), 2) if self.span_s > 0 else 50

    def dated(self, time_s: float, form: str) -> str | None:
        return time.strftime(form, time.gmtime(time_s - self._zero_s)) if self.is_dated else None

    def words(self, time_s: float) -> str:
        if self.counts_readings:
            return f"reading {round(time_s - self.began_s) + 1:,}"
        clock = self.dated(time_s, "%H:%M:%S" if self._one_day else "%b %d %H:%M:%S")
        return clock or "~" * self.assumed + units.elapsed(time_s - self.began_s)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        if self.span_s <= 0:
            return [(50, self.words(self.began_s))]
        days_s = 86400 * ceil(self.span_s / MOST_TICKS / 86400)
        step_s = next(step_s for step_s in (1, 2, *TICK_STEPS_S, days_s) if self.span_s / step_s <= MOST_TICKS)
        first_s = self._zero_s + ceil((self.began_s - self._zero_s) / step_s) * step_s
        times = [first_s + n * step_s for n in range(int((self.began_s + self.span_s - first_s) // step_s) + 1)]
        return [(self.pct(time_s), self._tick(time_s, step_s)) for time_s in times or [self.began_s]]

    def _tick(self, time_s: float, step_s: float) -> str:
        midnight = round(time_s - self._zero_s) % 86400 == 0 and self.has_date
        return self.dated(time_s, "%H:%M:%S" if step_s < 60 else "%b %d" if midnight else "%H:%M") or self.words(time_s)


class Spot(NamedTuple):
    """A part of the axis, in percent, with what is shown on hovering over it."""

    left: float
    width: float
    text: str
    kind: str = ""


class Plot(NamedTuple):
    gpu: int | None  # none for a job's
    figure: str
    area: str = ""  # these four are SVG paths
    spread: str = ""
    line: str = ""
    dots: str = ""
    spots: Sequence[Spot] = ()


class Chart(NamedTuple):
    title: str
    hue: str
    scale: str
    summed_by: str
    lane_px: int
    plots: list[Plot]


def _path(points: Sequence[tuple[int, int]]) -> str:
    """In relative steps, and a level stretch as one, which makes it half as long."""
    kept = [b for a, b, c in zip(points, points[1:], [*points[2:], (0, -1)]) if not a[1] == b[1] == c[1]]
    steps = (f"{x - x0} {y - y0}" for (x0, y0), (x, y) in zip([points[0], *kept], kept))
    return f"M{points[0][0]} {points[0][1]}l" + (" ".join(steps).replace(" -", "-") or "0 0")


def _whole(buckets: Sequence[Bucket], field: str) -> Spread:
    return reduce(Spread.plus, (bucket.spreads[field] for bucket in buckets))


def _spots(buckets: Sequence[Bucket], metric: Metric, axis: Axis, count: int) -> Iterator[Spot]:
    groups = defaultdict(list)
    for bucket in buckets:
        groups[min(int(axis.pct(bucket.first_s) * count / 100), count - 1)].append(bucket)
    for place, group in groups.items():
        spread, when = _whole(group, metric.field), dict.fromkeys(map(axis.words, (group[0].first_s, group[-1].last_s)))
        mean, least, most = map(metric.words, (spread.mean, spread.least, spread.most))
        text = f"{' to '.join(when)}: {mean}" + f" ({least} to {most})" * (least != most)
        yield Spot(round(100 * place / count, 2), round(100 / count, 2), text)


def plot_of(gpu: int | None, stretches: list[list[Bucket]], metric: Metric, top: float, axis: Axis, spots: int) -> Plot:
    if not stretches:
        return Plot(gpu, units.UNKNOWN)
    area = band = line = dots = ""
    for stretch in stretches:
        xs = [round(axis.pct((bucket.first_s + bucket.last_s) / 2) * WIDTH / 100) for bucket in stretch]
        spreads = [bucket.spreads[metric.field] for bucket in stretch]
        means, lows, highs = (
            [(x, round(HEIGHT * (1 - getattr(spread, part) / top))) for x, spread in zip(xs, spreads)]
            for part in ("mean", "least", "most")
        )
        if len(stretch) == 1:
            dots += _path(means)
        else:
            line += _path(means)
            area += f"{_path(means)}V{HEIGHT}H{xs[0]}z"
        if lows != highs:
            band += _path([*highs, *reversed(lows)]) + "z"
    buckets = [bucket for stretch in stretches for bucket in stretch]
    whole = _whole(buckets, metric.field)
    figure = metric.words(whole.most if metric.by_peak else whole.mean)
    return Plot(gpu, figure, area, band, line, dots, list(_spots(buckets, metric, axis, spots)))


def charts(session: Session, series: Series, axis: Axis) -> Iterator[Chart]:
    """The lanes of a chart share its scale, so that they can be compared."""
    lanes = [series.lanes[track.index] for track in session.tracks]
    lane_px = next((px for gpus, px in LANE_PX.items() if len(lanes) <= gpus), LEAST_LANE_PX)
    throttled = any(f.advice.actionable and f.advice.rule.endswith("-throttle") for f in session.findings.all)
    for metric in _METRICS:
        stretches = [series.stretches(lane, metric.field) for lane in lanes]
        peak = max((_whole(stretch, metric.field).most for each in stretches for stretch in each), default=None)
        if peak is None or (
            metric.hue == "plain" and not throttled and (metric.field != "temperature_c" or peak < HOT_C)
        ):
            continue
        limit = max(metric.scale(lane.track) or 0 for lane in lanes)
        top = max(limit or HEADROOM * peak, peak) or 1
        spots = max(HOVER_SPOTS // max(len(lanes), 2), 20)
        plots = [plot_of(lane.track.index, each, metric, top, axis, spots) for lane, each in zip(lanes, stretches)]
        scale = f"0 to {metric.words(top)}" + "; the limit is not known" * (not limit)
        yield Chart(metric.title, metric.hue, scale, "peak" if metric.by_peak else "mean", lane_px, plots)


def phase_band(series: Series, lane: Lane, axis: Axis) -> list[Spot]:
    end_s = axis.began_s + axis.span_s
    return [
        Spot(
            axis.pct(start_s),
            round(axis.pct(until_s) - axis.pct(start_s), 2),
            f"{doing}, {axis.words(start_s)} to {axis.words(min(until_s, end_s))}",
            doing,
        )
        for start_s, until_s, doing in series.phases(lane)
    ]
