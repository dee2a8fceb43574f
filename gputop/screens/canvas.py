"""The one widget: it paints a Block with the Line API, and repaints only what changed."""

from functools import cache

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gputop.draw.lines import Block, Line, fit, width_of
from gputop.draw.palette import Look


@cache
def _style(look: Look, roles: str) -> Style:
    return Style.parse(look.style(roles))


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, look: Look) -> None:
        super().__init__()
        self.block = Block()
        self._look = look
        self._lines: list[Line] = []
        self._strips: dict[int, Strip] = {}
        self._width = 0

    def show(self, block: Block, width: int) -> None:
        old, self.block, self._lines = self._lines, block, block.lines
        if width != self._width or len(old) != len(block.lines):
            self._width, self._strips = width, {}
            self.refresh()
            return
        changed = [y for y, line in enumerate(block.lines) if line != old[y]]
        for y in changed:
            self._strips.pop(y, None)
        if changed:
            self.refresh(*(Region(0, y, self._changed_width(old[y], block.lines[y]), 1) for y in changed))

    def _changed_width(self, old: Line, new: Line) -> int:
        """Textual sends a line from its left edge, so only an unchanged right end can be saved."""
        old, new = fit(old, self._width), fit(new, self._width)
        while old and new and old[-1] == new[-1]:
            old.pop()
            new.pop()
        return max(width_of(new), 1)

    def render_line(self, y: int) -> Strip:
        if y not in self._strips:
            line, look = fit(self._lines[y] if y < len(self._lines) else [], self._width), self._look
            self._strips[y] = Strip(
                [Segment(look.text(text), _style(look, roles)) for text, roles in line], self._width
            )
        return self._strips[y]

    def render_lines(self, crop: Region) -> list[Strip]:
        """There is no border, padding or tint to add, so Textual's per-line styling pass is skipped."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]
