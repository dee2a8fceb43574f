"""One row a GPU. A narrow terminal drops columns by priority, and never cuts a number."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gputop import recovery, units
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import SYMBOLS, is_worth_showing
from gputop.render.graphs import KV_CACHE, MEMORY, PHASE_STYLES, UTIL, Metric, has_data, metrics_of
from gputop.render.lines import Block, Line, Target, fit, with_style
from gputop.render.meters import bar, sparkline
from gputop.render.view import Row, View
from gputop.samples import FAULT_SLOWDOWN, THERMAL_SLOWDOWN, MigInstance

GAP = 2
MIN_METER, BOTH_METERS_FROM = 6, 20
BAR_SHARE = 0.4
SPARKLINE_SPAN_SHARE = 0.2


class Column(NamedTuple):
    title: str
    width: int
    priority: int  # the highest is dropped first
    cell: Callable[[GpuTrack], Line | None]  # None where this GPU has nothing for it
    metric: Metric | None = None


def state_of(track: GpuTrack, time_s: float) -> tuple[str, str]:
    """A word and its role."""
    mask = track.last_reading.throttle_mask or 0
    if action := track.gpu.health.recovery_action:
        return f"needs {recovery.need_of(action).removeprefix('a ')}", "critical"
    if track.gpu.status == "lost":
        return "lost", "critical"
    if track.gpu.status == "stale":
        return f"{units.elapsed(time_s - track.read_at_s)} old", "warning"
    if mask & FAULT_SLOWDOWN:
        return "hot" if mask & THERMAL_SLOWDOWN else "slowed", "warning"
    if track.phase.name == "unknown":
        return "watching", "dim"
    return track.phase.name, PHASE_STYLES.get(track.phase.name, "")


def _number(title: str, width: int, priority: int, field: str, text: Callable[[float], str], style: str = "") -> Column:
    def cell(track: GpuTrack) -> Line | None:
        value = getattr(track.last_reading, field)
        return None if value is None else [(text(value).rjust(width), style)]

    return Column(title.rjust(width), width, priority, cell)


def _fan(track: GpuTrack) -> Line | None:
    fan_pct = track.gpu.health.fan_pct
    return None if fan_pct is None else [(units.percent(fan_pct).rjust(4), "dim")]


def _price(track: GpuTrack) -> Line | None:
    price = track.price
    return price and [(price.in_a_column.rjust(6), "dim" if price.is_list_price else "")]


def _shown(metric: Metric, track: GpuTrack) -> Metric:
    return KV_CACHE if metric is MEMORY and has_data(KV_CACHE, track) else metric


def _metric_column(metric: Metric, tracks: Sequence[GpuTrack], priority: int) -> Column:
    peaks = {metric.peak(track) for track in tracks if has_data(metric, track)}
    mixed = len(peaks) > 1
    width = max(4 + 5 * mixed, 7 * any(_shown(metric, track) is not metric for track in tracks))
    is_share = metric.unit == "%"

    def cell(track: GpuTrack) -> Line | None:
        if _shown(metric, track) is not metric:
            return [(f"KV {units.percent(KV_CACHE.of(track, None))}".rjust(width), "")]
        value = metric.of(track, track.last_reading)
        digits = (metric.digits(value) + "%" * (is_share and value is not None)).replace(",", "")
        if not has_data(metric, track):
            return None
        return [
            (digits.rjust(width - 5 * mixed), ""),
            (f"/{metric.digits(metric.peak(track)).replace(',', '')}".ljust(5) * mixed, "dim"),
        ]

    peak = None if mixed or is_share else next(iter(peaks), None)
    whole = peak and units.number(peak / (units.GIB if metric is MEMORY else 1))
    of_peak = f", of {whole}{metric.unit}" if peak else "" if is_share else f",{metric.unit}"
    return Column(metric.title + of_peak, MIN_METER + 1 + width, priority, cell, metric)


def _heading(column: Column) -> str:
    """The longest form that fits."""
    title = column.title
    short = title.replace(", of ", " /")
    forms = (title, short, short.replace("Memory", "Mem"), title.partition(",")[0])
    return next((form for form in forms if len(form) <= column.width), title[: column.width]).ljust(column.width)


def _columns(session: Session, tracks: Sequence[GpuTrack], width: int) -> list[Column]:
    util, memory, power = (
        _metric_column(metric, tracks, priority) for metric, priority in zip(metrics_of(tracks), (0, 1, 3))
    )
    labels = {track.label for track in tracks if track.gpu.device.name}
    name_width = min(max(map(len, labels), default=0), 16)
    states = [state_of(track, session.time_s)[0] for track in tracks if track.gpu.health.recovery_action]
    state_width = max(map(len, states), default=9)
    columns = [
        Column("Name", name_width, 5, lambda t: fit([(t.label, "")], name_width) if len(labels) > 1 else None),
        util,
        _number("Tensor", 6, 7, "tensor_pct", units.percent, "counter"),
        memory,
        power,
        _number("°C", 3, 4, "temperature_c", units.number),
        Column(" Fan", 4, 9, _fan),
        _number("MHz", 4, 8, "sm_clock_mhz", "{:.0f}".format, "dim"),
        Column("State", state_width, 2, lambda track: fit([state_of(track, session.time_s)], state_width)),
        Column("$/h".rjust(6), 6, 6, _price),
    ]
    columns = [column for column in columns if any(column.cell(track) for track in tracks)]
    while True:
        spare = width - 3 - sum(GAP + column.width for column in columns)
        # The clock and the fan give way to wider meters.
        if len(columns) <= 1 or spare >= (24 if any(column.priority >= 8 for column in columns) else 0):
            break
        columns.remove(max(columns, key=lambda column: column.priority))
    meters = sum(column.metric is not None for column in columns)
    return [c._replace(width=c.width + max(spare, 0) // meters) if c.metric else c for c in columns]


def _meter(session: Session, span_s: float, track: GpuTrack, metric: Metric, width: int) -> Line:
    value, peak = metric.of(track, track.last_reading), metric.peak(track)
    if width < BOTH_METERS_FROM and metric is not UTIL and peak:
        return bar(value, peak, width, metric.style)
    points = int(width * (1 - BAR_SHARE)) if width >= BOTH_METERS_FROM and peak else width
    span_s = max(span_s, points * round(track.history.interval_s, 2))  # jitter would move the grid at every tick
    spark = sparkline(metric.history(track).series(metric.field, session.time_s, span_s, points), metric.scale(track))
    if points == width:
        return [(spark, f"{metric.style}-past")]
    return [(spark + " ", f"{metric.style}-past"), *bar(value, peak, width - points - 1, metric.style)]


def _row(session: Session, span_s: float, track: GpuTrack, columns: list[Column], severity: str | None) -> Line:
    style = state_of(track, session.time_s)[1]
    severity = style if style in ("critical", "warning") else severity
    line: Line = [(SYMBOLS[severity], severity) if severity else (" ", ""), (f"{track.index:>2}", "bold")]
    for column in columns:
        cell = column.cell(track) or [(units.UNKNOWN.rjust(column.width), "dim")]
        meter_width = column.width - 1 - sum(len(text) for text, _ in cell)
        if column.metric and meter_width > 0:
            cell = [*_meter(session, span_s, track, _shown(column.metric, track), meter_width), (" ", ""), *cell]
        if track.gpu.status != "ok" and column.title != "State":
            cell = [(text, "dim") for text, _ in cell]
        line += [(" " * GAP, ""), *cell]
    return line


def _mig_row(instance: MigInstance, width: int) -> Line:
    used, total = instance.memory_used_bytes, instance.memory_total_bytes
    return [
        (f"   └ MIG {instance.gpu_instance:<2} {instance.profile or '':<9}", "dim"),
        *bar(used, total, min(max(width - 42, 0), 20), "memory"),
        (f" {units.gib(used):>4}", ""),
        (f" of {units.gib(total)} GiB", "dim"),
    ]


def gpu_table(
    session: Session, view: View, tracks: Sequence[GpuTrack], width: int, height: int, selected: int | None
) -> Block:
    """With a heading, in at most `height` lines that keep the selected GPU in sight."""
    if not tracks:
        return Block()
    columns = _columns(session, tracks, width)
    worst = {
        gpu: f.advice.severity for f in reversed(session.findings.current) if is_worth_showing(f) for gpu in f.gpus
    }
    span_s = view.span_s or SPARKLINE_SPAN_SHARE * view.span_of(session)
    body, selected_y = Block(), 0
    for track in tracks:
        line = _row(session, span_s, track, columns, worst.get(track.index))
        if track.index == selected:
            line, selected_y = with_style(fit(line, width), "selected"), len(body)
        body.targets.append(Target(0, len(body), width, 1, "select", Row(gpu=track.index)))
        body.add([line, *(_mig_row(instance, width) for instance in track.gpu.mig)])
    rows = max(min(len(body), height - 1), 1)
    heading = ("GPU" if rows == len(body) else " ↑↓") + "".join(" " * GAP + _heading(column) for column in columns)
    return Block([[(heading, "dim")]]).add(body.window(max(selected_y - rows + 1, 0), rows))
