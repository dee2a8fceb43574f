"""What lies under a graph: the time axis, and a band that names the phases and marks the pauses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from math import ceil, floor
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Line

TICK_STEPS_S = (
    *(5, 10, 15, 30),
    *(minutes * units.MINUTE_S for minutes in (1, 2, 5, 10, 30)),
    *(hours * units.HOUR_S for hours in (1, 3, 6, 12)),
    *(days * units.DAY_S for days in (1, 2, 7)),
)
MIN_CELLS_BETWEEN_TICKS = 14
PAUSE = "‖"
MAX_SHARE_OF_COLUMNS_MARKED = 0.5  # more pause marks than this would hide the band and say nothing

Period = tuple[float, float]  # from and until, in Unix seconds


class Stroke(NamedTuple):
    """How one phase of a GPU's load, such as "steady" or "idle", is drawn in the band under a graph."""

    char: str
    style: str
    short_labels: tuple[str, ...]  # for a phase too brief for its name, the longest first


PHASE_STROKES: dict[PhaseName, Stroke] = {  # the least stable first
    "stalled": Stroke("━", "warning", ("└stall", "▲")),
    "warming": Stroke("─", "", ("└warm", "└w")),
    "erratic": Stroke("─", "", ("└e",)),
    "drifting": Stroke("─", "", ("└drift", "└d")),
    "periodic": Stroke("╍", "good", ("└p",)),
    "steady": Stroke("━", "good", ("└s",)),
    "idle": Stroke("·", "dim", ("└i",)),
}
_BLANK = Stroke(" ", "", ())


class Window(NamedTuple):
    """The stretch of time that a graph shows, and the number of columns that it is drawn in."""

    now_s: float
    span_s: float
    columns: int

    @property
    def start_s(self) -> float:
        """The time at the left edge. It is rounded to half a column, as the times of the graph's points are."""
        step_s = self.span_s / (2 * self.columns)
        return ceil(self.now_s / step_s) * step_s - self.span_s

    def coverage(self, periods: Iterable[Period]) -> list[float]:
        """Return for each column the share of its time, from 0 to 1, that these periods cover."""
        covered = [0.0] * self.columns
        start_s, columns_per_s = self.start_s, self.columns / self.span_s
        for from_s, until_s in periods:
            left = max((from_s - start_s) * columns_per_s, 0)
            right = min((until_s - start_s) * columns_per_s, self.columns)
            if right <= left:
                continue
            for column in range(floor(left), ceil(right)):
                is_covered_whole = left <= column <= right - 1
                covered[column] += 1 if is_covered_whole else min(right, column + 1) - max(left, column)
        return covered

    def column_at(self, time_s: float) -> int:
        """Return the column that shows a time. A time outside the window gets the nearest column."""
        column = int((time_s - self.start_s) * (self.columns / self.span_s))
        return min(max(column, 0), self.columns - 1)


def time_axis(window: Window) -> Line:
    """Return the axis under a graph, such as "── -2 min ──── -1 min ──── now". It is built from right to left."""
    min_step_s = MIN_CELLS_BETWEEN_TICKS * window.span_s / window.columns
    step_s = next((step_s for step_s in TICK_STEPS_S if step_s >= min_step_s), window.span_s)
    line: Line = [(" now", "dim")]
    free_cells = window.columns - len(" now")  # to the left of what `line` holds so far
    for tick in range(1, int(window.span_s // step_s) + 1):
        label = f" -{_in_whole_units(tick * step_s)} "
        tick_x = round(window.columns * (1 - tick * step_s / window.span_s))
        label_x = max(tick_x - len(label) // 2, 0)
        dashes = free_cells - label_x - len(label)
        if dashes > 0:
            line = [(label, "dim"), ("─" * dashes, "faint"), *line]
            free_cells = label_x
    return [("─" * free_cells, "faint"), *line]


def _in_whole_units(seconds: float) -> str:
    """Write a duration in the largest unit that divides it exactly: "2 h", "90 min" or "45 s"."""
    for unit, unit_s in (("d", units.DAY_S), ("h", units.HOUR_S), ("min", units.MINUTE_S)):
        if seconds % unit_s == 0:
            return f"{seconds // unit_s:.0f} {unit}"
    return f"{seconds:.0f} s"


def phases_by_column(tracks: Sequence[GpuTrack], window: Window, has_reading: Sequence[bool]) -> list[PhaseName]:
    """Return the load's phase, such as "steady", for each column of a graph, or "unknown" where nothing was read.

    Where the GPUs are in different phases, the least stable is shown: "stalled" rather than "steady", for example.
    """
    columns = zip(*(_longest_phases(track, window) for track in tracks))
    return [_least_stable(phases) if was_read else "unknown" for phases, was_read in zip(columns, has_reading)]


@lru_cache(maxsize=256)
def _least_stable(names: tuple[PhaseName, ...]) -> PhaseName:
    """Return the least stable of these phases of load. `PHASE_STROKES` has them in order, "stalled" first."""
    return next((name for name in PHASE_STROKES if name in names), "unknown")


def _longest_phases(track: GpuTrack, window: Window) -> list[PhaseName]:
    """Return for each column of a graph the phase, such as "steady" or "idle", in which one GPU spent the most time."""
    longest: list[PhaseName] = ["unknown"] * window.columns
    longest_share = [0.0] * window.columns
    for phase, periods in _periods_by_phase(track, window).items():
        for column, share in enumerate(window.coverage(periods)):
            if share > longest_share[column]:
                longest[column], longest_share[column] = phase, share
    return longest


def _periods_by_phase(track: GpuTrack, window: Window) -> dict[PhaseName, list[Period]]:
    """Return the (from, until) periods that a GPU spent in each phase, such as "steady", back to the window's start."""
    periods: dict[PhaseName, list[Period]] = defaultdict(list)
    start_s = window.start_s
    until_s = window.now_s + window.span_s  # the current phase runs on past the right edge
    for from_s, phase in reversed(track.phase_changes):
        periods[phase].append((from_s, until_s))
        if from_s <= start_s:
            break
        until_s = from_s
    return periods


def pauses_in(tracks: Sequence[GpuTrack], window: Window) -> list[Period]:
    """Return the GPUs' pauses, as for checkpoints, that reach into the window. Overlapping ones are joined."""
    start_s = window.start_s
    pauses = [(pause.start_s, pause.end_s) for track in tracks for pause in track.pauses if pause.end_s > start_s]
    joined: list[Period] = []
    for from_s, until_s in sorted(pauses):
        if joined:
            last_from_s, last_until_s = joined[-1]
            if from_s <= last_until_s:
                joined[-1] = last_from_s, max(last_until_s, until_s)
                continue
        joined.append((from_s, until_s))
    return joined


def paused_columns(pauses: Sequence[Period], window: Window) -> set[int]:
    """Return the graph's columns to mark as paused: those that are at least half pause, and each pause's middle one.

    The middle ones make short pauses visible. They are left out if there are so many that they would hide the rest.
    """
    mostly_paused = {column for column, share in enumerate(window.coverage(pauses)) if share >= 0.5}
    middles = {window.column_at((from_s + until_s) / 2) for from_s, until_s in pauses}
    return mostly_paused if len(middles) > MAX_SHARE_OF_COLUMNS_MARKED * window.columns else mostly_paused | middles


def pause_note(pauses: Sequence[Period]) -> str:
    """Write the number and total length of the pauses, such as "‖ 3 pauses, 45 s", or nothing if there are none."""
    total_s = sum(until_s - from_s for from_s, until_s in pauses)
    return f"{PAUSE} {units.count(len(pauses), 'pause')}, {units.duration(total_s)}" if pauses else ""


def phase_band(phases: Sequence[PhaseName], paused: set[int]) -> Line:
    """Return the line under a graph that labels each run of one phase of load, such as "└ steady ━━━‖━━".

    `phases` has an entry for each column, and the columns in `paused` get the pause mark "‖".
    """
    line: Line = []
    for phase, columns in groupby(range(len(phases)), key=phases.__getitem__):
        stroke = PHASE_STROKES.get(phase, _BLANK)
        segment = "".join(PAUSE if column in paused else stroke.char for column in columns)
        if phase in PHASE_STROKES:
            segment = _with_label(segment, phase, stroke)
        for is_pause, characters in groupby(segment, key=PAUSE.__eq__):
            line.append(("".join(characters), "bold" if is_pause else stroke.style))
    return line


def _with_label(segment: str, phase: str, stroke: Stroke) -> str:
    """Write a phase's name, such as "steady", into its segment of the line under a graph.

    The name goes at the start if that hides no pause mark, or else in the first gap between marks that has room.
    Failing that, a long segment gets the name over its marks, and a short one gets an abbreviation or nothing.
    """

    def is_free_at_start(label: str) -> bool:
        return segment.startswith(stroke.char * len(label))

    full_label, inner_label = f"└ {phase} ", f" {phase} "
    label = next(filter(is_free_at_start, (full_label, f"└{phase}")), None)
    if label is None:
        room_after_a_pause = stroke.char * len(inner_label)
        if room_after_a_pause in segment:
            return segment.replace(room_after_a_pause, inner_label, 1)
        is_long = len(segment) >= 3 * len(phase)  # then the name matters more than the few marks that it hides
        label = full_label if is_long else next(filter(is_free_at_start, stroke.short_labels), "")
    return label + segment[len(label) :]
