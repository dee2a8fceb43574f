"""The escape sequences that turn one frame into the next. Only the cells that differ are sent."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, zip_longest
from operator import ne, or_
from typing import NamedTuple

from rich.color import ColorSystem
from rich.style import Style

from gputop.render.lines import Line, fit, is_narrow
from gputop.render.palette import Appearance

RESET = "\x1b[m"
_STRETCHES = re.compile(b"\1(?:\0{0,3}\1)*")  # of changed cells. To skip fewer than four saves nothing


class Pen(NamedTuple):
    select: str  # whichever pen came before
    fills: bool  # so that even a space shows it


_PLAIN = Pen(RESET, False)


@cache
def style_of(look: Appearance, roles: str) -> Style:
    return Style.parse(look.style(roles))


class Row(NamedTuple):
    """A line as it was sent, with a pen for each character."""

    line: Line
    text: str
    pens: list[Pen]


class Painter:
    def __init__(self, look: Appearance, colours: ColorSystem | None) -> None:
        self._look, self._colours = look, colours
        self._pen_of = cache(self._new_pen)
        self._rows: list[Row] = []
        self._width = 0
        self._pen = _PLAIN

    def forget(self) -> None:
        """The terminal may show anything, so the next frame is sent whole."""
        self._rows = []

    def patch(self, lines: Sequence[Line], width: int) -> str:
        """It begins and ends with the plain pen, as Textual's own repaints do."""
        if (width, len(lines)) != (self._width, len(self._rows)):
            self.forget()
        before, self._rows, self._width = self._rows, [], width
        parts: list[str] = []
        for y, (line, old) in enumerate(zip_longest(lines, before)):
            self._rows.append(new := old if old and old.line == line else self._row(line))
            if new is not old:
                parts += self._changes(y, old, new)
        ending, self._pen = RESET * (self._pen != _PLAIN), _PLAIN
        return "".join(parts) + ending

    def _new_pen(self, roles: str) -> Pen:
        style = style_of(self._look, roles)
        codes = style.render("|", color_system=self._colours).partition("|")[0].removeprefix("\x1b[")
        return Pen(f"\x1b[0;{codes}", bool(style.bgcolor or style.reverse)) if codes else _PLAIN

    def _row(self, line: Line) -> Row:
        spans, pens = fit(line, self._width), []
        if self._look.ascii:
            spans = [(self._look.text(text), roles) for text, roles in spans]
        for text, roles in spans:
            pens += [self._pen_of(roles)] * len(text)
        return Row(line, "".join([text for text, _ in spans]), pens)

    def _changes(self, y: int, old: Row | None, new: Row) -> Iterator[str]:
        cursor = None
        for start, end in _changed(old, new):
            yield f"\x1b[{y + 1};{start + 1}H" if cursor is None else f"\x1b[{start - cursor}C"
            cursor = start
            for pen, run in groupby(new.pens[start:end]):
                text = new.text[cursor : cursor + len(list(run))]
                if pen != self._pen and (pen.fills or self._pen.fills or not text.isspace()):
                    self._pen = pen
                    yield pen.select
                yield text
                cursor += len(text)


def _changed(old: Row | None, new: Row) -> list[tuple[int, int]]:
    """Terminals disagree on how wide some characters are, so a line with one of those is sent whole."""
    if old is None or not is_narrow(old.text + new.text):
        return [(0, len(new.text))]
    differs = map(ne, old.text, new.text)
    if old.pens != new.pens:
        differs = map(or_, differs, map(ne, old.pens, new.pens))
    return [stretch.span() for stretch in _STRETCHES.finditer(bytes(differs))]
