"""Small pictures made of characters: bars, sparklines, and area graphs in braille."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat

from gputop.render.lines import Line

_LEVELS = "▁▂▃▄▅▆▇"  # no full block, so that rows stay apart
_BRAILLE_BLANK = 0x2800
_DOTS_PER_ROW = 4
# The bits of a braille character that fill its left or right half, from the bottom up, with 0 to 4 dots.
_LEFT_DOTS = (0, 0x40, 0x44, 0x46, 0x47)
_RIGHT_DOTS = (0, 0x80, 0xA0, 0xB0, 0xB8)
_INSIDE = "\0"  # stands for a cell below the curve's edge, until a row is split into spans
_INSIDE_RUNS = re.compile(f"({_INSIDE}+)")


def bar(value: float | None, peak: float | None, width: int, style: str) -> Line:
    """Return a bar of `width` cells, filled to `value` out of `peak`. It is blank if either is unknown."""
    if value is None or not peak:
        return [(" " * width, "")]
    halves = min(round(2 * width * value / peak), 2 * width)
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return [(filled, style), ("·" * (width - len(filled)), "faint")]


def sparkline(values: Sequence[float | None], peak: float) -> str:
    """Return a character for each value, whose height is its share of `peak`. An unknown value is a space."""
    top = len(_LEVELS) - 1
    scale = top / peak
    return "".join(
        [" " if value is None else _LEVELS[top if value > peak else round(value * scale)] for value in values]
    )


@lru_cache(maxsize=4096)
def _braille_column(left_dots: int, right_dots: int, rows: int) -> str:
    """Return one column of an area graph, top first, whose left and right halves are filled that many dots high.

    A cell wholly below the curve gets the placeholder `_INSIDE`, so that it can be coloured apart from the edge.
    """
    characters = []
    for row in reversed(range(rows)):
        dots_below = row * _DOTS_PER_ROW
        left, right = (min(max(dots - dots_below, 0), _DOTS_PER_ROW) for dots in (left_dots, right_dots))
        if min(left_dots, right_dots) > dots_below + _DOTS_PER_ROW:
            characters.append(_INSIDE)
        elif left or right:
            characters.append(chr(_BRAILLE_BLANK + (_LEFT_DOTS[left] | _RIGHT_DOTS[right])))
        else:
            characters.append(" ")
    return "".join(characters)


def area(values: Sequence[float | None], peak: float, height: int, style: str) -> list[Line]:
    """Return a filled graph in braille, `height` rows high, with two values to each column.

    Zero is one dot high, so that it differs from an unknown value, which is blank.
    """
    top = _DOTS_PER_ROW * height
    dots = [0 if value is None else 1 + round((value / peak if value < peak else 1) * (top - 1)) for value in values]
    columns = map(_braille_column, dots[::2], dots[1::2], repeat(height))
    return [_styled_row("".join(row), style) for row in zip(*columns)]


def _styled_row(row: str, style: str) -> Line:
    """Split a row of an area graph into spans: the curve's edge in `style`, and its inside in the darker fill."""
    runs = filter(None, _INSIDE_RUNS.split(row))
    return [("⣿" * len(run), f"{style}-fill") if run[0] == _INSIDE else (run, style) for run in runs]
