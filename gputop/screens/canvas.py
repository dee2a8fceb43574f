"""The one widget: it paints a Block with the Line API, and repaints only what changed."""

from functools import cache
from itertools import takewhile

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gputop.draw.lines import Block, Line, fit, width_of
from gputop.draw.palette import BACKGROUND_ROLES, Look


@cache
def _style(look: Look, roles: str) -> Style:
    return Style.parse(look.style(roles))


def _joined(line: Line) -> Line:
    """Fewer spans are fewer escape sequences. Spaces show no colour, so they join the span before them."""
    joined: Line = []
    for text, roles in line:
        before = joined[-1][1] if joined else None
        if before == roles or (before is not None and text.isspace() and _backdrop(before) == _backdrop(roles)):
            joined[-1] = joined[-1][0] + text, before
        elif text:
            joined.append((text, roles))
    return joined


@cache
def _backdrop(roles: str) -> frozenset[str]:
    return BACKGROUND_ROLES.intersection(roles.split())


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, look: Look) -> None:
        super().__init__()
        self.block = Block()
        self._look = look
        self._painted: dict[int, Line] = {}
        self._width = 0

    def show(self, block: Block, width: int) -> None:
        old, self.block = self.block.lines, block
        resized, self._width = (width, len(block)) != (self._width, len(old)), width
        if resized:
            self._painted = {y: _joined(fit(line, width)) for y, line in enumerate(block.lines)}
            self.refresh()
            return
        regions = []
        for y, line in enumerate(block.lines):
            if line != old[y]:
                before, self._painted[y] = self._painted[y], _joined(fit(line, width))
                regions.append(Region(0, y, _changed_width(before, self._painted[y]), 1))
        if regions:
            self.refresh(*regions)

    def render_line(self, y: int) -> Strip:
        look = self._look
        segments = [Segment(look.text(text), _style(look, roles)) for text, roles in self._painted.get(y, ())]
        return Strip(segments, self._width) if segments else Strip.blank(self.size.width, Style.null())

    def render_lines(self, crop: Region) -> list[Strip]:
        """There is no border, padding or tint to add, so Textual's per-line styling pass is skipped."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]


def _changed_width(old: Line, new: Line) -> int:
    """Textual sends a line from its left edge, so only an unchanged right end can be saved."""
    same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(reversed(old), reversed(new))))
    return max(width_of(new[: len(new) - same]), 1)
