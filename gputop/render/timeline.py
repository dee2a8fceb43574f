"""What lies under a graph: the time axis, and a band that names the phases and marks the pauses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from math import ceil, floor
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Line

TICK_STEPS_S = (
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    1800,
    3600,
    3 * 3600,
    6 * 3600,
    12 * 3600,
    86400,
    2 * 86400,
    7 * 86400,
)
TICK_CELLS = 14  # from one to the next, at the least
PAUSE = "‖"
CROWDED_SHARE = 0.5  # with pauses in more of the columns than this, marks would hide the band and say nothing


class Stroke(NamedTuple):
    char: str
    style: str
    short: tuple[str, ...]  # for a phase too brief for its name


STROKES: dict[PhaseName, Stroke] = {  # the least settled first
    "stalled": Stroke("━", "warning", ("└stall", "▲")),
    "warming": Stroke("─", "", ("└warm", "└w")),
    "erratic": Stroke("─", "", ("└e",)),
    "drifting": Stroke("─", "", ("└drift", "└d")),
    "periodic": Stroke("╍", "good", ("└p",)),
    "steady": Stroke("━", "good", ("└s",)),
    "idle": Stroke("·", "dim", ("└i",)),
}


class Window(NamedTuple):
    """The time that a graph shows, on the same grid as `History.series`."""

    now_s: float
    span_s: float
    columns: int

    @property
    def start_s(self) -> float:
        step_s = self.span_s / (2 * self.columns)
        return ceil(self.now_s / step_s) * step_s - self.span_s

    def shares(self, spans: Iterable[tuple[float, float]]) -> Iterator[tuple[int, float]]:
        """The columns that these times touch, with the share of each that they cover."""
        start_s, scale = self.start_s, self.columns / self.span_s
        for from_s, until_s in spans:
            left, right = max((from_s - start_s) * scale, 0), min((until_s - start_s) * scale, self.columns)
            for column in range(floor(left), ceil(right)) if right > left else ():
                yield column, 1 if left <= column <= right - 1 else min(right, column + 1) - max(left, column)


def time_axis(window: Window) -> Line:
    step_s = next((s for s in TICK_STEPS_S if s * window.columns >= TICK_CELLS * window.span_s), window.span_s)
    line: Line = [(" now", "dim")]
    right = window.columns - 4
    for steps in range(1, int(window.span_s // step_s) + 1):
        text = f" -{_round_duration(steps * step_s)} "
        left = max(round(window.columns * (1 - steps * step_s / window.span_s)) - len(text) // 2, 0)
        if left + len(text) < right:
            line, right = [(text, "dim"), ("─" * (right - left - len(text)), "faint"), *line], left
    return [("─" * right, "faint"), *line]


def _round_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds % length == 0:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def phases_by_column(tracks: Sequence[GpuTrack], window: Window, read: Sequence[bool]) -> list[PhaseName]:
    """What filled most of each column; of several GPUs, the least settled. `read` is false in a hole."""
    each = zip(*(_longest_phases(track, window) for track in tracks))
    return [_least_settled(names) if was_read else "unknown" for names, was_read in zip(each, read)]


@lru_cache(maxsize=256)
def _least_settled(names: tuple[PhaseName, ...]) -> PhaseName:
    return next((name for name in STROKES if name in names), "unknown")


def _longest_phases(track: GpuTrack, window: Window) -> list[PhaseName]:
    spans: dict[PhaseName, list[tuple[float, float]]] = defaultdict(list)
    until_s, start_s = window.now_s + window.span_s, window.start_s
    for from_s, name in reversed(track.phase_changes):
        spans[name].append((from_s, until_s))
        if (until_s := from_s) <= start_s:
            break
    names: list[PhaseName] = ["unknown"] * window.columns
    most = [0.0] * window.columns
    for name, its_spans in spans.items():
        for column, share in enumerate(_covered(window, its_spans)):
            if share > most[column]:
                names[column], most[column] = name, share
    return names


def _covered(window: Window, spans: Iterable[tuple[float, float]]) -> list[float]:
    covered = [0.0] * window.columns
    for column, share in window.shares(spans):
        covered[column] += share
    return covered


def pauses_in(tracks: Sequence[GpuTrack], window: Window) -> list[tuple[float, float]]:
    """Those of a job's ranks overlap, and count once."""
    start_s = window.start_s
    joined: list[tuple[float, float]] = []
    for from_s, until_s in sorted((p.start_s, p.end_s) for t in tracks for p in t.pauses if p.end_s > start_s):
        if joined and from_s <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], until_s)
        else:
            joined.append((from_s, until_s))
    return joined


def paused_columns(pauses: Sequence[tuple[float, float]], window: Window) -> set[int]:
    """Those that are mostly pause and, unless that is most of them, the middle of each pause however short."""
    mostly = {column for column, share in enumerate(_covered(window, pauses)) if share >= 0.5}
    start_s, scale = window.start_s, window.columns / window.span_s
    middles = {min(max(int(((a + b) / 2 - start_s) * scale), 0), window.columns - 1) for a, b in pauses}
    return mostly if len(middles) > CROWDED_SHARE * window.columns else mostly | middles


def pause_note(pauses: Sequence[tuple[float, float]]) -> str:
    total_s = sum(until_s - from_s for from_s, until_s in pauses)
    return f"{PAUSE} {units.count(len(pauses), 'pause')}, {units.duration(total_s)}" if pauses else ""


def phase_band(names: Sequence[PhaseName], paused: set[int]) -> Line:
    """A phase is named at its start, or after a pause that is in the way."""
    line: Line = []
    for name, run in groupby(range(len(names)), names.__getitem__):
        columns = list(run)
        stroke = STROKES.get(name, Stroke(" ", "", ()))
        cells = "".join(PAUSE if column in paused else stroke.char for column in columns)
        if name in STROKES:
            cells = _named(cells, name, stroke)
        line += [
            ("".join(part), "bold" if is_pause else stroke.style) for is_pause, part in groupby(cells, PAUSE.__eq__)
        ]
    return line


def _named(cells: str, name: str, stroke: Stroke) -> str:
    for label in (f"└ {name} ", f"└{name}"):
        if cells.startswith(stroke.char * len(label)):
            return label + cells[len(label) :]
    if stroke.char * (len(name) + 2) in cells:
        return cells.replace(stroke.char * (len(name) + 2), f" {name} ", 1)
    if len(cells) >= 3 * len(name):  # long, and cut up by pauses
        return f"└ {name} " + cells[len(name) + 3 :]
    label = next((label for label in stroke.short if cells.startswith(stroke.char * len(label))), "")
    return label + cells[len(label) :]
