"""Compute the escape sequences that turn one frame into the next. Only the cells that differ are sent."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, zip_longest
from operator import ne, or_
from typing import NamedTuple

from rich.color import ColorSystem
from rich.style import Style

from gputop.render.lines import Line, fit_to_width, is_narrow
from gputop.render.palette import Appearance

CSI = "\x1b["  # begins an escape sequence
RESET = f"{CSI}m"
# In a row of flags, 1 for a changed cell: a run of changes. It bridges up to three unchanged cells, since moving the
# cursor over them would take more bytes than sending them.
_CHANGED_RUN = re.compile(b"\1(?:\0{0,3}\1)*")


class Pen(NamedTuple):
    """A text style, as the terminal is told it."""

    escape: str  # switches to this style from any other
    has_background: bool  # so even a space shows it


_PLAIN = Pen(RESET, has_background=False)


@cache
def style_of(appearance: Appearance, roles: str) -> Style:
    """Return the Rich style for the palette's roles, such as "selected dim"."""
    return Style.parse(appearance.style(roles))


class PaintedLine(NamedTuple):
    """A line as it was sent to the terminal."""

    source: Line
    text: str
    pens: list[Pen]  # one for each character


class Painter:
    """Remembers what the terminal shows, so that it can send only what changes."""

    def __init__(self, appearance: Appearance, colours: ColorSystem | None) -> None:
        self._appearance, self._colours = appearance, colours
        self._pen_of = cache(self._make_pen)
        self._painted: list[PaintedLine] = []
        self._width = 0
        self._current_pen = _PLAIN

    def forget(self) -> None:
        """Assume nothing about what the terminal shows, so that the next frame is sent whole."""
        self._painted = []

    def patch(self, lines: Sequence[Line], width: int) -> str:
        """Return the escape sequences and text that make the terminal show `lines`, sending only what changed.

        The terminal's text style must be the default beforehand, and is left as the default.
        """
        if (width, len(lines)) != (self._width, len(self._painted)):
            self.forget()
        previous, self._painted, self._width = self._painted, [], width
        output: list[str] = []
        for y, (line, old) in enumerate(zip_longest(lines, previous)):
            if old and old.source == line:
                self._painted.append(old)
                continue
            new = self._lay_out(line)
            self._painted.append(new)
            output += self._patch_line(y, old, new)
        if self._current_pen != _PLAIN:
            self._current_pen = _PLAIN
            output.append(RESET)
        return "".join(output)

    def _make_pen(self, roles: str) -> Pen:
        """Return the escape sequence for named styles such as "selected dim", and whether it sets a background.

        Rich gives a style's codes only wrapped around some text, so this renders a "|" and takes what precedes it.
        """
        style = style_of(self._appearance, roles)
        codes = style.render("|", color_system=self._colours).partition("|")[0].removeprefix(CSI)
        return Pen(f"{CSI}0;{codes}", has_background=bool(style.bgcolor or style.reverse)) if codes else _PLAIN

    def _lay_out(self, line: Line) -> PaintedLine:
        """Return a line padded or cut to the terminal's width, as plain text and the style of each character."""
        spans, pens = fit_to_width(line, self._width), []
        if self._appearance.ascii:
            spans = [(self._appearance.text(text), roles) for text, roles in spans]
        for text, roles in spans:
            pens += [self._pen_of(roles)] * len(text)
        return PaintedLine(line, "".join([text for text, _ in spans]), pens)

    def _patch_line(self, y: int, old: PaintedLine | None, new: PaintedLine) -> Iterator[str]:
        """Yield the cursor moves, style changes and text that turn `old` into `new` on row `y`."""
        x = None
        for start, end in _changed_ranges(old, new):
            if x is None:
                yield f"{CSI}{y + 1};{start + 1}H"  # move to that row and column
            else:
                yield f"{CSI}{start - x}C"  # move right
            x = start
            for pen, run in groupby(new.pens[start:end]):
                text = new.text[x : x + len(list(run))]
                # Spaces look the same in any two styles that have no background, so they need no change of style.
                style_is_visible = pen.has_background or self._current_pen.has_background or not text.isspace()
                if pen != self._current_pen and style_is_visible:
                    self._current_pen = pen
                    yield pen.escape
                yield text
                x += len(text)


def _changed_ranges(old: PaintedLine | None, new: PaintedLine) -> list[tuple[int, int]]:
    """Return the start and end of each run of characters whose text or style differs between the two lines.

    Terminals disagree on how wide some characters are, so a line with one of those is sent whole.
    """
    if old is None or not is_narrow(old.text + new.text):
        return [(0, len(new.text))]
    is_changed = map(ne, old.text, new.text)
    if old.pens != new.pens:
        is_changed = map(or_, is_changed, map(ne, old.pens, new.pens))
    return [run.span() for run in _CHANGED_RUN.finditer(bytes(is_changed))]
