"""The table of GPUs: one row for each, with meters for utilization, memory and power."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gputop import recovery, units
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import SYMBOLS, is_worth_showing
from gputop.render.lines import Block, Line, MouseTarget, Span, fit_to_width, with_style
from gputop.render.meters import bar, sparkline
from gputop.render.metrics import KV_CACHE, MEMORY, UTIL, Metric, has_data, metrics_of
from gputop.render.table import Column, fit_columns, heading_line, row_line, table_width
from gputop.render.view import Row, View
from gputop.samples import FAULT_SLOWDOWN, THERMAL_SLOWDOWN, MigInstance

INDEX_WIDTH = 3  # a severity symbol and the GPU's index
MAX_NAME_WIDTH = 16
STATE_WIDTH = len("12m02 old")
VALUE_WIDTH = len("79.6")
LIMIT_WIDTH = len("/79.6")
KV_CACHE_WIDTH = len("KV 100%")
MIN_METER_WIDTH = 6
MIN_WIDTH_FOR_SPARKLINE_AND_BAR = 20  # a meter this wide has room for both a sparkline and a bar
BAR_SHARE = 0.4  # of the width of such a meter
SPARKLINE_SPAN_SHARE = 0.2  # of the time that the graphs show
CLOCK_AND_FAN_PRIORITY = 8  # these columns are shown only if they leave `METER_GROWTH_CELLS` for wider meters
METER_GROWTH_CELLS = 24
PHASE_STYLES = {"steady": "good", "periodic": "good", "stalled": "warning", "idle": "dim", "unknown": "dim"}
UNKNOWN_CELL: Line = [(units.UNKNOWN, "dim")]


def gpu_state(track: GpuTrack, time_s: float) -> Span:
    """Return the text and style for the State column: a fault, or else the kind of load, such as "steady"."""
    throttle_mask = track.last_reading.throttle_mask or 0
    if action := track.gpu.health.recovery_action:
        return f"needs {recovery.need_of(action).removeprefix('a ')}", "critical"
    if track.gpu.status == "lost":
        return "lost", "critical"
    if track.gpu.status == "stale":
        return f"{units.elapsed(time_s - track.read_at_s)} old", "warning"
    if throttle_mask & FAULT_SLOWDOWN:
        return "hot" if throttle_mask & THERMAL_SLOWDOWN else "slowed", "warning"
    if track.phase.name == "unknown":
        return "watching", "dim"
    return track.phase.name, PHASE_STYLES.get(track.phase.name, "")


def _dimmed_if_stale(track: GpuTrack, cell: Line) -> Line:
    """Return the cell, dimmed if the GPU has stopped answering, since its figures are then old."""
    return cell if track.gpu.status == "ok" else [(text, "dim") for text, _ in cell]


def _reading_cell(field: str, format_value: Callable[[float], str], style: str = "") -> Callable[[GpuTrack], Line]:
    """Return a cell function that shows one field of a GPU's last reading."""

    def cell(track: GpuTrack) -> Line:
        value = getattr(track.last_reading, field)
        return UNKNOWN_CELL if value is None else _dimmed_if_stale(track, [(format_value(value), style)])

    return cell


def _name_cell(track: GpuTrack) -> Line:
    return _dimmed_if_stale(track, [(track.label, "")])


def _fan_cell(track: GpuTrack) -> Line:
    return [(units.percent(track.gpu.health.fan_pct), "dim")]


def _price_cell(track: GpuTrack) -> Line:
    """Show the GPU's price per hour, dimmed if it is only a list price."""
    if track.price is None:
        return UNKNOWN_CELL
    return _dimmed_if_stale(track, [(track.price.table_text, "dim" if track.price.is_list_price else "")])


def _shows_kv_cache_instead(metric: Metric, track: GpuTrack) -> bool:
    """Return whether the memory column shows this GPU's KV cache, because an inference server reserved its memory."""
    return metric is MEMORY and has_data(KV_CACHE, track)


@dataclass(frozen=True)
class MeterCell:
    """Draws the cells of one metric's column: a meter, and then the value."""

    session: Session
    span_s: float  # of the sparkline
    metric: Metric
    limits: set[
        float | None
    ]  # the GPUs' distinct capacities or power limits. If there are several, each row shows its own.
    value_width: int
    meter_width: int = MIN_METER_WIDTH

    def __call__(self, track: GpuTrack) -> Line:
        """Return one GPU's cell, or a dash if the metric was never read for it."""
        if _shows_kv_cache_instead(self.metric, track):
            metric = KV_CACHE
            value = [(f"KV {units.percent(KV_CACHE.value(track, None))}".rjust(self.value_width), "")]
        elif has_data(self.metric, track):
            metric = self.metric
            value = self._value(track)
        else:
            return UNKNOWN_CELL
        meter_width = self.meter_width + self.value_width - sum(len(text) for text, _ in value)
        return _dimmed_if_stale(track, [*self._meter(track, metric, meter_width), (" ", ""), *value])

    def _value(self, track: GpuTrack) -> Line:
        """Return the GPU's latest value, followed by its own limit where the GPUs' limits differ."""
        value = self.metric.value(track, track.last_reading)
        text = self.metric.digits(value).replace(",", "")
        if self.metric.is_percentage and value is not None:
            text += "%"
        if len(self.limits) <= 1:
            return [(text.rjust(self.value_width), "")]
        limit = self.metric.digits(self.metric.peak(track)).replace(",", "")
        return [(text.rjust(self.value_width - LIMIT_WIDTH), ""), (f"/{limit}".ljust(LIMIT_WIDTH), "dim")]

    def _meter(self, track: GpuTrack, metric: Metric, width: int) -> Line:
        """Return a sparkline of the recent past and a bar of the present value.

        A narrow column has only the bar, or only the sparkline for utilization. With no known limit there is no bar.
        """
        value, limit = metric.value(track, track.last_reading), metric.peak(track)
        if limit and width >= MIN_WIDTH_FOR_SPARKLINE_AND_BAR:
            points = int(width * (1 - BAR_SHARE))
            history = self._sparkline(track, metric, points)
            return [history, (" ", ""), *bar(value, limit, width - points - 1, metric.style)]
        if limit and metric is not UTIL:
            return bar(value, limit, width, metric.style)
        return [self._sparkline(track, metric, width)]

    def _sparkline(self, track: GpuTrack, metric: Metric, points: int) -> Span:
        """Return the metric's recent history in `points` cells, each of which covers at least one reading."""
        interval_s = round(track.history.interval_s, 2)  # rounded, or jitter would move the time grid at every tick
        span_s = max(self.span_s, points * interval_s)
        values = metric.history(track).series(metric.field, self.session.time_s, span_s, points)
        return sparkline(values, metric.scale(track)), f"{metric.style}-past"

    def heading(self, width: int) -> str:
        """Return the longest heading that fits, such as "Memory, of 80 GiB", "Mem /80 GiB" or "Memory"."""
        metric = self.metric
        shared_limit = next(iter(self.limits)) if len(self.limits) == 1 else None
        if metric.is_percentage:
            forms = []
        elif shared_limit:
            limit = units.number(shared_limit / units.GIB if metric is MEMORY else shared_limit) + metric.unit
            forms = [f"{metric.title}, of {limit}", f"{metric.title} /{limit}", f"{metric.short_title} /{limit}"]
        else:
            forms = [f"{metric.title},{metric.unit}", f"{metric.short_title},{metric.unit}"]
        return next((form for form in forms if len(form) <= width), metric.title[:width])


def _meter_column(
    session: Session, span_s: float, tracks: Sequence[GpuTrack], metric: Metric, priority: int
) -> Column[GpuTrack]:
    """Return the column of one metric, as a bar or sparkline of the smallest width followed by the value."""
    limits = {metric.peak(track) for track in tracks if has_data(metric, track)}
    value_width = VALUE_WIDTH + LIMIT_WIDTH if len(limits) > 1 else VALUE_WIDTH
    if any(_shows_kv_cache_instead(metric, track) for track in tracks):
        value_width = max(value_width, KV_CACHE_WIDTH)
    cell = MeterCell(session, span_s, metric, limits, value_width)
    return Column(metric.title, cell, MIN_METER_WIDTH + 1 + value_width, priority)


def _state_column(session: Session, tracks: Sequence[GpuTrack]) -> Column[GpuTrack]:
    """Return the State column, which is wider than usual while a GPU needs a reset or the like."""
    recoveries = [gpu_state(track, session.time_s) for track in tracks if track.gpu.health.recovery_action]
    width = max((len(text) for text, _ in recoveries), default=STATE_WIDTH)
    return Column("State", lambda track: [gpu_state(track, session.time_s)], width, priority=2, align_left=True)


def _has_content(column: Column[GpuTrack], tracks: Sequence[GpuTrack]) -> bool:
    """Return whether any GPU has a value for the column. Drawing a bar or sparkline is slow, so its data is checked."""
    if isinstance(column.cell, MeterCell):
        metric = column.cell.metric
        return any(has_data(metric, track) or _shows_kv_cache_instead(metric, track) for track in tracks)
    return any(column.cell(track) != UNKNOWN_CELL for track in tracks)


def gpu_columns(session: Session, span_s: float, tracks: Sequence[GpuTrack]) -> list[Column[GpuTrack]]:
    """Return every column for which some GPU has a value. Names are shown only if the GPUs are of several models."""
    util, memory, power = metrics_of(tracks)
    columns = [
        _meter_column(session, span_s, tracks, util, priority=0),
        Column("Tensor", _reading_cell("tensor_pct", units.percent, "counter"), width=6, priority=7),
        _meter_column(session, span_s, tracks, memory, priority=1),
        _meter_column(session, span_s, tracks, power, priority=3),
        Column("Temperature", _reading_cell("temperature_c", units.number), width=3, priority=4, heading="°C"),
        Column("Fan", _fan_cell, width=4, priority=9),
        Column("Clock", _reading_cell("sm_clock_mhz", "{:.0f}".format, "dim"), width=4, priority=8, heading="MHz"),
        _state_column(session, tracks),
        Column("Price", _price_cell, width=6, priority=6, heading="$/h"),
    ]
    models = {track.label for track in tracks if track.gpu.device.name}
    if len(models) > 1:
        name_width = min(max(map(len, models)), MAX_NAME_WIDTH)
        columns.insert(0, Column("Name", _name_cell, name_width, priority=5, align_left=True))
    return [column for column in columns if _has_content(column, tracks)]


def _fit_and_widen(columns: list[Column[GpuTrack]], width: int) -> list[Column[GpuTrack]]:
    """Return the columns that fit in `width`. The room that is left goes equally to those with a bar or sparkline."""
    # The least important columns are dropped before the table is full, to leave the bars room to grow.
    columns = fit_columns(columns, width - METER_GROWTH_CELLS, drop_from_priority=CLOCK_AND_FAN_PRIORITY)
    columns = fit_columns(columns, width)
    spare_cells = max(width - table_width(columns), 0)
    meter_count = sum(isinstance(column.cell, MeterCell) for column in columns)
    for position, column in enumerate(columns):
        if isinstance(column.cell, MeterCell):
            growth = spare_cells // meter_count
            grown_width = column.width + growth
            columns[position] = replace(
                column,
                cell=replace(column.cell, meter_width=MIN_METER_WIDTH + growth),
                width=grown_width,
                heading=column.cell.heading(grown_width).ljust(grown_width),  # over the start of the meter
            )
    return columns


def _worst_severities(session: Session) -> dict[int, str]:
    """Return the severity of each GPU's worst current finding, by the GPU's index."""
    severities: dict[int, str] = {}
    for finding in filter(is_worth_showing, session.findings.current):  # they come most severe first
        for index in finding.gpus:
            severities.setdefault(index, finding.advice.severity)
    return severities


def _index_cell(track: GpuTrack, time_s: float, finding_severity: str | None) -> Line:
    """Return the start of a row: a symbol for the GPU's fault or else its worst finding, and its index."""
    _, state_style = gpu_state(track, time_s)
    severity = state_style if state_style in ("critical", "warning") else finding_severity
    symbol = (SYMBOLS[severity], severity) if severity else (" ", "")
    return [symbol, (f"{track.index:>2}", "bold")]


def _mig_row(instance: MigInstance, width: int) -> Line:
    """Return the line under a GPU for one of its MIG instances, with a bar of the instance's memory."""
    used_bytes, total_bytes = instance.memory_used_bytes, instance.memory_total_bytes
    text_cells, max_bar_width = 42, 20
    return [
        (f"   └ MIG {instance.gpu_instance:<2} {instance.profile or '':<9}", "dim"),
        *bar(used_bytes, total_bytes, min(max(width - text_cells, 0), max_bar_width), "memory"),
        (f" {units.gib(used_bytes):>4}", ""),
        (f" of {units.gib(total_bytes)} GiB", "dim"),
    ]


def gpu_table(
    session: Session, view: View, tracks: Sequence[GpuTrack], width: int, height: int, selected: int | None
) -> Block:
    """Return the table in at most `height` lines, scrolled so that the GPU with index `selected` is in sight."""
    if not tracks:
        return Block()
    span_s = view.span_s or SPARKLINE_SPAN_SHARE * view.span_of(session)
    columns = _fit_and_widen(gpu_columns(session, span_s, tracks), width - INDEX_WIDTH)
    severities = _worst_severities(session)
    body, selected_y = Block(), 0
    for track in tracks:
        line = _index_cell(track, session.time_s, severities.get(track.index)) + row_line(columns, track)
        if track.index == selected:
            line, selected_y = with_style(fit_to_width(line, width), "selected"), len(body)
        body.targets.append(MouseTarget(0, len(body), width, 1, "select", Row(gpu=track.index)))
        body.add([line, *(_mig_row(instance, width) for instance in track.gpu.mig)])
    visible_rows = max(min(len(body), height - 1), 1)
    corner = "GPU" if visible_rows == len(body) else " ↑↓"
    top = max(selected_y - visible_rows + 1, 0)
    return Block([[(corner, "dim"), *heading_line(columns)]]).add(body.window(top, visible_rows))
