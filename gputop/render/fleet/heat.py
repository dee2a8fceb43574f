"""The heat map. Each host is a row with a figure for each GPU or, if the rows do not fit, a small tile."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from gputop import units
from gputop.render.advice import SYMBOLS
from gputop.render.fleet.figures import FleetTick
from gputop.render.fleet.heat_cells import FIGURE_WIDTH, METRICS, UNUSED, colour_scale, gpu_cells
from gputop.render.fleet.names import short_names
from gputop.render.fleet.tiles import WASTE_STEP_PCT, Tile, shown_tiles
from gputop.render.fleet.view import FleetView
from gputop.render.lines import (
    Block,
    Line,
    MouseTarget,
    Span,
    cell_count,
    fit_to_width,
    left_and_right,
    truncate,
    width_of,
)

FRAME_ROWS = 2  # the map's heading, and the column titles of rows or the line below tiles
NAME_PADDING = 2  # a host's symbol before its name, and a space after it
WASTE_WIDTH, USER_WIDTH, TILE_GAP = 7, 9, 2
MAX_NAME_WIDTH, MAX_TILE_NAME_WIDTH = 24, 14
MIN_TILE_BODY_WIDTH = 8  # for the status of a silent host
MIN_STATE_WIDTH, READABLE_STATE_WIDTH = 16, 36
# For a row: each width of a GPU's cell, and the columns that must remain for the users and the state. Bars two cells
# wide are kept even if they overrun a narrow row.
_ROW_CELL_WIDTHS = ((FIGURE_WIDTH + 1, 48), (FIGURE_WIDTH, 24), (2, -24))
_SYMBOL_LEGEND: Line = [(f"  {UNUSED} unused  ", "dim"), ("▲", "warning"), ("✖", "critical"), (" trouble ", "dim")]


class _RowLayout(NamedTuple):
    """The widths of the columns of a map with a row for each host."""

    name_width: int
    cell_width: int  # for one GPU
    gpu_count: int  # of the host that has the most
    user_width: int  # with the gap after it; 0 leaves the column out


class _TileLayout(NamedTuple):
    """The widths of the parts of a tile."""

    name_width: int
    cell_width: int  # for one GPU
    gpu_count: int  # of the host that has the most
    waste_width: int  # 0 leaves the waste out

    @property
    def body_width(self) -> int:
        """The width of everything after the name."""
        return max(self.cell_width * self.gpu_count, MIN_TILE_BODY_WIDTH) + self.waste_width

    def columns_in(self, width: int) -> int:
        """Return how many such tiles fit side by side."""
        return (width + TILE_GAP) // (self.name_width + NAME_PADDING + self.body_width + TILE_GAP)


def heat_map(tick: FleetTick, view: FleetView, width: int, height: int) -> Block:
    """Return the heat map of all hosts' GPUs, with a full row for each host if they all fit.

    Otherwise each host is a small tile in a grid, provided that at least two tiles fit side by side.
    """
    tiles, rows = shown_tiles(tick, view), max(height - FRAME_ROWS, 1)
    gpu_count = max(1, *(len(member.tracks) for member in tick.fleet.sessions.values()))
    if len(tiles) > rows:
        layout = _tile_layout(tick, len(tiles), gpu_count, width, rows)
        if layout.columns_in(width) >= 2:
            return _draw_tiles(tick, view, tiles, layout, width, rows)
    return _draw_rows(tick, view, tiles, _row_layout(tick, tiles, gpu_count, width), width, rows)


# Parts that rows and tiles share


def _draw_heading(view: FleetView, width: int, first_shown_index: int, shown_count: int, host_count: int) -> Block:
    """Return the line above the map: the sort order, the hosts in sight and the filter, and then the legend.

    A click on the left part changes the order, and one on the legend changes the metric.
    """
    notes = [f"by {view.sorts['hosts']}"]
    if shown_count < host_count:
        notes.append(f"{first_shown_index + 1}-{first_shown_index + shown_count} of {host_count}")
    if view.host_view.filter:
        notes.append(f"filter: {view.host_view.filter}")
    title: Line = [("─ ", "faint"), ("Hosts", "heading"), (f" {', '.join(notes)} ", "dim")]
    scale = colour_scale(METRICS[view.metric_index])
    has_room_for_symbols = width_of(title + scale + _SYMBOL_LEGEND) + len("───") <= width
    legend = [*scale, *(_SYMBOL_LEGEND if has_room_for_symbols else [(" ", "")]), ("─", "faint")]
    left_width = max(width - width_of(legend), 0)
    left = fit_to_width([*title, ("─" * max(left_width - width_of(title), 0), "faint")], left_width)
    targets = [
        MouseTarget(0, 0, left_width, 1, "press", "full_stop"),
        MouseTarget(left_width, 0, width - left_width, 1, "press", "m"),
    ]
    return Block([left + legend], targets)


def _draw_name(tick: FleetTick, view: FleetView, tile: Tile, width: int) -> Line:
    """Return a host's severity symbol and its name, which is shortened to `width` and highlighted if selected."""
    cache_key = ("names", width)
    if cache_key not in tick.drawn:
        tick.drawn[cache_key] = short_names(tick.fleet.sessions, width)
    name = fit_to_width([(tick.drawn[cache_key][tile.member.name], "" if tile.member.is_answering else "dim")], width)
    if view.is_highlighted("hosts", tile.member.name):
        name = [(text, "chosen") for text, _ in name]
    symbol = (SYMBOLS[tile.severity], tile.severity) if tile.severity else (" ", "")
    return [symbol, *name, (" ", "")]


def _draw_waste(tick: FleetTick, tile: Tile, width: int) -> Span:
    """Return a host's current waste, cut to `width`. It is dimmed if it is small."""
    is_notable = (tile.now.wasted_pct or 0) >= WASTE_STEP_PCT
    return truncate(tick.waste_text(tile.now), width), "" if is_notable else "dim"


def _draw_state(tile: Tile, width: int) -> Span:
    """Return the text and style of a host's status, in its short form if `width` would cut off too much.

    The title of some advice still reads well with its end cut off. The error of a host that does not answer ends with
    its cause, so that must fit whole.
    """
    needed_width = (
        min(cell_count(tile.state), READABLE_STATE_WIDTH) if tile.member.is_answering else cell_count(tile.state)
    )
    text = tile.short_state if tile.short_state and width < needed_width else tile.state
    if tile.severity is None:
        return text, "dim"
    return text, tile.severity if tile.severity in ("critical", "warning") else ""


# A row for each host


def _row_layout(tick: FleetTick, tiles: Sequence[Tile], gpu_count: int, width: int) -> _RowLayout:
    """Return the column widths of a heat map with a row for each host.

    Each GPU gets the widest cell that leaves room for the rest of the row. The users get a column if that fits too.
    """
    name_width = min(max(len("Host"), *map(cell_count, tick.fleet.sessions)), MAX_NAME_WIDTH, width // 5)
    room = width - name_width - NAME_PADDING - WASTE_WIDTH - 3  # a space before the waste, and two after it
    cell_width = next(
        (candidate for candidate, width_for_rest in _ROW_CELL_WIDTHS if candidate * gpu_count + width_for_rest <= room),
        1,
    )
    longest_users = max((cell_count(tile.users) for tile in tiles), default=0)
    user_width = 0
    if longest_users and cell_width * gpu_count + USER_WIDTH + MIN_STATE_WIDTH <= room:
        max_user_width = USER_WIDTH + (width - 80) // 6  # it gets a sixth of the columns beyond 80
        user_width = min(max(len("User"), longest_users), max_user_width) + 2
    return _RowLayout(name_width, cell_width, gpu_count, user_width)


def _draw_column_titles(tick: FleetTick, layout: _RowLayout) -> Line:
    """Return the titles above the rows. The cells are numbered only if each column is the same GPU on every host."""
    members = tick.fleet.sessions.values()
    columns = sorted({(column, track.index) for member in members for column, track in enumerate(member.tracks)})
    each_column_is_one_index = len(columns) <= layout.gpu_count
    gpus = "GPUs"
    if layout.cell_width >= FIGURE_WIDTH and each_column_is_one_index:
        gpus = "".join(f"{index} ".rjust(layout.cell_width) for _, index in columns)
    gpus_width, (waste, _so_far) = layout.cell_width * layout.gpu_count, tick.headings
    user = "User".ljust(layout.user_width) if layout.user_width else ""
    text = f" {'Host':<{layout.name_width}} {gpus[:gpus_width]:<{gpus_width}} {waste:>{WASTE_WIDTH}}  {user}State"
    return [(text, "dim")]


def _draw_row(tick: FleetTick, view: FleetView, tile: Tile, layout: _RowLayout, width: int) -> Line:
    """Return a host's name, GPUs, waste, users and state. A host that does not answer has only its name and state."""
    line = _draw_name(tick, view, tile, layout.name_width)
    if tile.member.is_answering:
        waste, waste_style = _draw_waste(tick, tile, WASTE_WIDTH)
        line += gpu_cells(tick, tile, METRICS[view.metric_index], layout.cell_width, layout.gpu_count)
        line += [(" ", ""), (waste.rjust(WASTE_WIDTH), waste_style), ("  ", "")]
        line += fit_to_width([(truncate(tile.users, layout.user_width - 2), "")], layout.user_width)
    return fit_to_width([*line, _draw_state(tile, width - width_of(line))], width)


def _draw_rows(
    tick: FleetTick, view: FleetView, tiles: Sequence[Tile], layout: _RowLayout, width: int, rows: int
) -> Block:
    """Return the map with a row for each host, scrolled to keep the selected one in sight."""
    view.tiles_per_column = 0
    selected = view.position("hosts")
    first = view.scroll_to("hosts", selected, visible_count=rows, total_count=len(tiles))
    visible = tiles[first : first + rows]
    block = _draw_heading(view, width, first, len(visible), len(tiles)).add([_draw_column_titles(tick, layout)])
    for tile in visible:
        block.targets.append(MouseTarget(0, len(block), width, 1, "host", tile.member.name))
        block.add([_draw_row(tick, view, tile, layout, width)])
    return block if tiles else block.add([[("  No host matches.", "dim")]])


# A tile for each host


def _tile_layout(tick: FleetTick, tile_count: int, gpu_count: int, width: int, rows: int) -> _TileLayout:
    """Return the largest size of a host's tile on the heat map at which all hosts fit, or else the smallest size."""
    name_width = min(max(map(cell_count, tick.fleet.sessions)), MAX_TILE_NAME_WIDTH)
    layouts = [_TileLayout(name_width, cell_width, gpu_count, WASTE_WIDTH) for cell_width in (FIGURE_WIDTH, 2, 1)]
    smallest = _TileLayout(name_width, cell_width=1, gpu_count=gpu_count, waste_width=0)
    return next((layout for layout in layouts if layout.columns_in(width) * rows >= tile_count), smallest)


def _draw_tile(tick: FleetTick, view: FleetView, tile: Tile, layout: _TileLayout) -> Line:
    """Return a host's tile on the heat map: its name, a cell for each GPU, and what it wastes.

    A host that does not answer shows its connection's status instead, and for how long if that fits. It shows "ended"
    if the watched job has left it.
    """
    name, member = _draw_name(tick, view, tile, layout.name_width), tile.member
    if member.is_answering:
        waste, waste_style = _draw_waste(tick, tile, max(layout.waste_width - 1, 0))
        gpus = gpu_cells(tick, tile, METRICS[view.metric_index], layout.cell_width, layout.gpu_count)
        return [*name, *gpus, (f" {waste}", waste_style)]
    status = "ended" if member.host.work_has_left else member.host.status
    with_time = f"{status} {units.elapsed(member.silent_s)}"
    text = with_time if len(with_time) <= layout.body_width else status[: layout.body_width]
    return [*name, (text, tile.severity or "dim")]


def _draw_selected_host(tick: FleetTick, tile: Tile, width: int) -> Line:
    """Return the line below the tiles, with what the selected host's tile has no room for."""
    users = f"{tile.users}  " if tile.users else ""
    waste: Line = [(f"wastes {tick.rate(tile.now)}", "dim")] if tile.now.is_judged else []
    return left_and_right([(f" {tile.member.name}  ", "bold"), (users, ""), _draw_state(tile, width)], waste, width)


def _draw_tiles(
    tick: FleetTick, view: FleetView, tiles: Sequence[Tile], layout: _TileLayout, width: int, max_rows: int
) -> Block:
    """Return the map as columns of tiles, filled downwards, and scrolled sideways to keep the selected one in sight."""
    columns, selected = layout.columns_in(width), view.position("hosts")
    rows = view.tiles_per_column = min(ceil(len(tiles) / columns), max_rows)
    first_column = view.scroll_to("hosts", selected // rows, visible_count=columns, total_count=ceil(len(tiles) / rows))
    first = first_column * rows
    visible = tiles[first : first + rows * columns]
    column_width = (width + TILE_GAP) // columns
    grid = Block([[] for _ in range(rows)])
    for position, tile in enumerate(visible):
        column, row = divmod(position, rows)
        x = column * column_width
        grid.lines[row] += fit_to_width(_draw_tile(tick, view, tile, layout), min(column_width, width - x))
        grid.targets.append(MouseTarget(x, row, column_width - TILE_GAP, 1, "host", tile.member.name))
    heading = _draw_heading(view, width, first, len(visible), len(tiles))
    return heading.add(grid).add([_draw_selected_host(tick, tiles[selected], width)])
