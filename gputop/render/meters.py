"""Bars, sparklines and braille areas."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat

from gputop.render.lines import Line

_LEVELS = "▁▂▃▄▅▆▇"  # no full block, so that rows stay apart
_LEFT_DOTS = (0, 0x40, 0x44, 0x46, 0x47)
_RIGHT_DOTS = (0, 0x80, 0xA0, 0xB0, 0xB8)
_INSIDE = "\0"  # stands for a cell below the curve's edge, until a row is split into spans
_INSIDE_RUNS = re.compile(f"({_INSIDE}+)")


def bar(value: float | None, peak: float | None, width: int, style: str) -> Line:
    if value is None or not peak:
        return [(" " * width, "")]
    halves = min(round(2 * width * value / peak), 2 * width)
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return [(filled, style), ("·" * (width - len(filled)), "faint")]


def sparkline(values: Sequence[float | None], peak: float) -> str:
    scale, top = (len(_LEVELS) - 1) / peak, len(_LEVELS) - 1
    return "".join(
        [" " if value is None else _LEVELS[top if value > peak else round(value * scale)] for value in values]
    )


@lru_cache(maxsize=4096)
def _column(left: int, right: int, height: int) -> str:
    """One column of cells, top first, for two heights in dots."""
    cells = []
    for base in range(4 * (height - 1), -1, -4):
        dots = _LEFT_DOTS[max(min(left - base, 4), 0)] | _RIGHT_DOTS[max(min(right - base, 4), 0)]
        cells.append(_INSIDE if min(left, right) > base + 4 else chr(0x2800 + dots) if dots else " ")
    return "".join(cells)


def area(values: Sequence[float | None], peak: float, height: int, style: str) -> list[Line]:
    """Two values to a cell. Zero is one dot high, and unknown is blank."""
    top = 4 * height
    dots = [0 if value is None else top if value > peak else 1 + round(value / peak * (top - 1)) for value in values]
    rows = map("".join, zip(*map(_column, dots[::2], dots[1::2], repeat(height))))
    return [
        [
            ("⣿" * len(run), f"{style}-fill") if run[0] == _INSIDE else (run, style)
            for run in _INSIDE_RUNS.split(row)
            if run
        ]
        for row in rows
    ]
