"""The heat map: a row for each host, with a figure for each GPU; or, where those do not fit, a tile with a bar."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import ceil
from operator import itemgetter
from typing import NamedTuple, cast

from gputop import units
from gputop.advisor.fleet.member import FleetHost
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import SYMBOLS
from gputop.render.fleet.figures import Moment
from gputop.render.fleet.names import short_names
from gputop.render.fleet.tiles import SORT_STEP, Tile, is_unused, tiles_of
from gputop.render.fleet.view import FleetView
from gputop.render.lines import Block, Line, Span, Target, cells, cut, ends, fit, width_of
from gputop.render.palette import HEAT_LEVELS
from gputop.samples import Reading

BARS = "▁▃▅▆▇"  # these stay apart in ASCII
UNUSED = "·"
CELL, WASTE_WIDTH, USER_WIDTH, TILE_GAP = 4, 7, 9, 2
LONGEST_NAME, LONGEST_TILE_NAME, SILENCE_WIDTH = 24, 14, 8
SINGLED_OUT = 2  # where more GPUs of a tile are in trouble, they keep their bars
LEAST_STATE_WIDTH, ROOMY_STATE_WIDTH = 16, 36


def _of(value: float | None, peak: float | None) -> float | None:
    return None if value is None or not peak else 100 * value / peak


def _waste_pct(member: FleetHost, track: GpuTrack, _: Reading) -> float | None:
    return member.meters[track.index].now.wasted_pct if track.index in member.meters else None


class Metric(NamedTuple):
    name: str
    hue: str
    value: Callable[[FleetHost, GpuTrack, Reading], float | None]
    low: int = 0
    high: int = 100
    unit: str = "%"

    def level(self, value: float) -> int:
        return max(min(int(HEAT_LEVELS * (value - self.low) / (self.high - self.low)), HEAT_LEVELS - 1), 0)


METRICS = (
    Metric("Utilization", "util", lambda _, __, reading: reading.mean_util_pct),
    Metric("~Waste", "waste", _waste_pct),
    Metric("Memory", "memory", lambda _, t, reading: _of(reading.memory_used_bytes, t.gpu.device.memory_total_bytes)),
    Metric("Power", "power", lambda _, track, reading: _of(reading.power_w, track.power_peak_w)),
    Metric("Tensor cores", "counter", lambda _, __, reading: reading.tensor_pct),
    Metric("Temperature", "waste", lambda _, __, reading: reading.temperature_c, 40, 90, " °C"),
)


def _cell(tile: Tile, track: GpuTrack, metric: Metric, width: int) -> Span:
    reading, severity = track.gpu.reading, tile.flagged.get(track.index)
    value = reading and metric.value(tile.member, track, reading)
    level = metric.level(value or 0)
    if width < CELL:
        if severity and (severity == "critical" or len(tile.flagged) <= SINGLED_OUT or value is None):
            return SYMBOLS[severity] * width, severity
        if value is None or (not level and is_unused(track)):
            return (units.UNKNOWN if value is None else UNUSED) * width, "dim"
        return BARS[level] * width, severity or f"{metric.hue}{level}"
    text = UNUSED if value == 0 and is_unused(track) else units.number(value)
    if severity:
        return f"{SYMBOLS[severity] * (len(text) < 3)}{text} ".rjust(width), f"{severity}-on"
    return f"{text} ".rjust(width), "dim" if value is None else f"{metric.hue}-on{level}"


def _cells(moment: Moment, tile: Tile, metric: Metric, width: int, gpus: int) -> Line:
    if (key := (tile.member.name, metric.name, width)) not in moment.drawn:
        runs = groupby((_cell(tile, track, metric, width) for track in tile.member.tracks), key=itemgetter(1))
        moment.drawn[key] = fit([("".join(text for text, _ in run), style) for style, run in runs], width * gpus)
    return cast(Line, moment.drawn[key])


def _name(moment: Moment, view: FleetView, tile: Tile, width: int) -> Line:
    if (key := ("names", width)) not in moment.drawn:
        moment.drawn[key] = short_names(moment.fleet.sessions, width)
    name = moment.drawn[key][tile.member.name]
    line = fit([(name, "" if tile.member.is_heard else "dim")], width)
    symbol = (SYMBOLS[tile.severity] if tile.severity else " ", tile.severity or "")
    return [
        symbol,
        *([(text, "chosen") for text, _ in line] if view.is_marked("hosts", tile.member.name) else line),
        (" ", ""),
    ]


def _waste(moment: Moment, tile: Tile, width: int) -> Span:
    text = moment.waste(tile.now) if tile.member.is_heard else ""
    return cut(text, width).rjust(width), "" if (tile.now.wasted_pct or 0) >= 100 * SORT_STEP else "dim"


def _state(tile: Tile, width: int) -> Span:
    role = tile.severity if tile.severity in ("critical", "warning") else "" if tile.severity else "dim"
    needed = min(cells(tile.state), ROOMY_STATE_WIDTH) if tile.member.is_heard else cells(tile.state)
    return tile.briefly if tile.briefly and width < needed else tile.state, role


def _legend(metric: Metric) -> Line:
    ramp = [(bar, f"{metric.hue}{level}") for level, bar in enumerate(BARS)]
    marks: Line = [(f"  {UNUSED} unused  ", "dim"), ("▲", "warning"), ("✖", "critical"), (" trouble ", "dim")]
    return [
        (f" {metric.name} ", f"{metric.hue}{HEAT_LEVELS - 1}"),
        (f"{metric.low} ", "dim"),
        *ramp,
        (f" {metric.high}{metric.unit}", "dim"),
        *marks,
    ]


def _heading(view: FleetView, width: int, shown: str) -> Block:
    legend = _legend(METRICS[view.metric])
    about = (
        f"by {view.sorts['hosts']}"
        + f", {shown}" * bool(shown)
        + f", filter: {view.common.filter}" * bool(view.common.filter)
    )
    if width_of(legend) + cells(about) + 12 > width:
        legend = [*legend[:-4], (" ", "")]
    left = max(width - width_of(legend) - 1, 0)
    line = fit(
        [
            ("─ ", "faint"),
            ("Hosts", "heading"),
            (f" {about} ", "dim"),
            ("─" * max(left - cells(about) - 9, 0), "faint"),
        ],
        left,
    )
    targets = [Target(0, 0, left, 1, "press", "full_stop"), Target(left, 0, width - left, 1, "press", "m")]
    return Block([[*line, *legend, ("─", "faint")]], targets)


def _rows(moment: Moment, view: FleetView, tiles: Sequence[Tile], width: int, rows: int, gpus: int) -> Block:
    everyone = moment.fleet.sessions
    name_width, metric = min(max(4, *map(cells, everyone)), LONGEST_NAME, width // 5), METRICS[view.metric]
    fixed = name_width + 2 + WASTE_WIDTH + 3
    cell = next((each for each in (CELL + 1, CELL, 2) if fixed + each * gpus + (each - 3) * 24 <= width), 1)
    has_users = any(tile.users for tile in tiles) and fixed + cell * gpus + USER_WIDTH + LEAST_STATE_WIDTH <= width
    user_width = has_users * (2 + min(max(4, *(cells(t.users) for t in tiles), 0), USER_WIDTH + (width - 80) // 6))
    places = sorted({(at, track.index) for member in everyone.values() for at, track in enumerate(member.tracks)})
    is_numbered = cell >= CELL and len(places) <= gpus  # a job may have other GPUs on each host
    indices = "".join(f"{index} ".rjust(cell) for _, index in places) if is_numbered else "GPUs"
    heading = f" {'Host':<{name_width}} {indices[: cell * gpus]:<{cell * gpus}} {moment.headings[0]:>{WASTE_WIDTH}}  "
    top = view.scroll_to("hosts", position := view.position("hosts"), position, rows, len(tiles))
    shown = f"{top + 1}-{top + rows} of {len(tiles)}" * (len(tiles) > rows)
    block = _heading(view, width, shown).add([[(heading + "User".ljust(user_width) * has_users + "State", "dim")]])
    for tile in tiles[top : top + rows]:
        line, block.targets = (
            _name(moment, view, tile, name_width),
            [*block.targets, Target(0, len(block), width, 1, "host", tile.member.name)],
        )
        if tile.member.is_heard:
            line += [
                *_cells(moment, tile, metric, cell, gpus),
                (" ", ""),
                _waste(moment, tile, WASTE_WIDTH),
                ("  ", ""),
            ]
            line += fit([(cut(tile.users, user_width - 2), "")], user_width)
        block.add([fit([*line, _state(tile, width - width_of(line))], width)])
    view.column_rows = 0
    return block if tiles else block.add([[("  No host matches.", "dim")]])


def _tiled(moment: Moment, view: FleetView, tiles: Sequence[Tile], width: int, rows: int, gpus: int) -> Block | None:
    """In columns, as large as lets them all be seen. None if no two fit side by side."""
    name_width = min(max(map(cells, moment.fleet.sessions)), LONGEST_TILE_NAME)
    forms = [(cell, waste, name_width + 2 + max(cell * gpus, SILENCE_WIDTH) + waste + TILE_GAP) for cell, waste in
             ((CELL, WASTE_WIDTH), (2, WASTE_WIDTH), (1, WASTE_WIDTH), (1, 0))]  # fmt: skip
    cell, waste, step = next((form for form in forms if (width + TILE_GAP) // form[2] * rows >= len(tiles)), forms[-1])
    if (columns := (width + TILE_GAP) // step) < 2:
        return None
    rows = view.column_rows = min(ceil(len(tiles) / columns), rows)
    column, room = view.position("hosts") // rows, step - name_width - 2 - TILE_GAP
    first = rows * view.scroll_to("hosts", column, column, columns, ceil(len(tiles) / rows))
    visible = tiles[first : first + rows * columns]
    shown = f"{first + 1}-{first + len(visible)} of {len(tiles)}" * (len(visible) < len(tiles))
    block, step = Block([[] for _ in range(rows)]), (width + TILE_GAP) // columns
    for place, tile in enumerate(visible):
        (column, row), member = divmod(place, rows), tile.member
        wasted, style = _waste(moment, tile, max(waste - 1, 0))
        body = [*_cells(moment, tile, METRICS[view.metric], cell, gpus), (f" {wasted.lstrip()}", style)]
        if not member.is_heard:
            status = "ended" if member.host.has_left else member.host.status
            told = f"{status} {units.elapsed(member.silent_s)}"
            body = [(told if len(told) <= room else status[:room], tile.severity or "dim")]
        block.lines[row] += fit([*_name(moment, view, tile, name_width), *body], min(step, width - column * step))
        block.targets.append(Target(column * step, row, step - TILE_GAP, 1, "host", member.name))
    tile = tiles[view.position("hosts")]
    about: Line = [(f" {tile.member.name}  ", "bold"), (tile.users + "  " * bool(tile.users), ""), _state(tile, width)]
    aside: Line = [(f"wastes {moment.rate(tile.now)}", "dim")] if tile.now.is_judged else []
    return _heading(view, width, shown).add(block).add([ends(about, aside, width)])


def heat_map(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    tiles, rows = tiles_of(moment, view), max(height - 2, 1)
    gpus = max(max(len(member.tracks) for member in moment.fleet.sessions.values()), 1)
    tiled = _tiled(moment, view, tiles, width, rows, gpus) if len(tiles) > rows else None
    return tiled or _rows(moment, view, tiles, width, rows, gpus)
