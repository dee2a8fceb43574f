"""Lines of styled text, and blocks of them. Text is never parsed as markup; a style is a role in the palette."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size

Span = tuple[str, str]  # a text and its style
Line = list[Span]
MIN_WRAP_WIDTH = 8
_MAY_BE_WIDE = re.compile("[^ -~°·×–…•★‖─-●⠀-⣿]")  # what gputop itself draws is all one cell wide


def is_narrow(text: str) -> bool:
    """Return whether every character of the text is sure to be one cell wide, on any terminal."""
    return text.isascii() or not _MAY_BE_WIDE.search(text)


def cell_count(text: str) -> int:
    """Return how many terminal cells the text takes. Rich, which is slower, is asked only about unusual characters."""
    return len(text) if text.isascii() or not _MAY_BE_WIDE.search(text) else cell_len(text)


def width_of(line: Line) -> int:
    """Return how many terminal cells the line takes."""
    whole = "".join([text for text, _ in line])
    return len(whole) if is_narrow(whole) else sum(cell_count(text) for text, _ in line)


def truncate(text: str, width: int) -> str:
    """Return the text shortened to at most `width` cells, with an ellipsis if anything was removed."""
    if cell_count(text) <= width:
        return text
    return set_cell_size(text, width - 1) + "…" if width > 0 else ""


def fit_to_width(line: Line, width: int) -> Line:
    """Return a copy of the line that is exactly `width` cells wide: padded with spaces, or cut with an ellipsis."""
    padding = width - width_of(line)
    if padding >= 0:
        return [*line, (" " * padding, "")] if padding else [*line]
    fitted: Line = []
    room = width
    for text, style in line:
        text_width = cell_count(text)
        if text_width > room:
            return [*fitted, (truncate(text, room) if text.strip() else " " * room, style)]
        fitted.append((text, style))
        room -= text_width
    return fitted


def left_and_right(left: Line, right: Line, width: int) -> Line:
    """Return a line of `width` cells with `right` whole at its right edge, and `left` padded or cut before it."""
    room = width - width_of(right)
    return [*fit_to_width(left, room - 1), (" ", ""), *right] if right and room > 1 else fit_to_width(left, width)


def section_title(title: str, width: int, note: str = "", style: str = "heading", value: str = "") -> Line:
    """Return a horizontal line that heads a section: "─ title value ───── note ─". The note needs room to show."""
    left: Line = [("─ ", "faint"), (title, style), (f" {value} " if value else " ", "bold")]
    right: Line = [(f" {note} ", "dim"), ("─", "faint")]
    if not note or width_of(left) + width_of(right) >= width:
        right = []
    dashes = "─" * max(width - width_of(left) - width_of(right), 0)
    return fit_to_width([*left, (dashes, "faint"), *right], width)


@lru_cache(maxsize=512)
def wrap(text: str, width: int) -> tuple[str, ...]:
    """Split the text into rows of at most `width` cells. There is always at least one row."""
    width = max(width, MIN_WRAP_WIDTH)
    rows = textwrap.wrap(text, width, break_on_hyphens=False) or [""]
    return tuple(piece for row in rows for piece in ([row] if cell_count(row) <= width else chop_cells(row, width)))


def wrap_beside_label(label: Line, text: str, width: int, style: str = "") -> list[Line]:
    """Return the label followed by the text, whose further lines are indented to start under its first."""
    indent = width_of(label)
    first_row, *more_rows = wrap(text, width - indent)
    return [[*label, (first_row, style)], *([(" " * indent, ""), (row, style)] for row in more_rows)]


def with_style(line: Line, extra: str) -> Line:
    """Return the line with the style `extra` added under each span's own."""
    return [(text, f"{extra} {style}") for text, style in line]


class MouseTarget(NamedTuple):
    """A rectangle of cells that responds to the mouse, with the action that a click on it triggers."""

    x: int
    y: int
    width: int
    height: int
    action: str
    argument: object = None

    def moved(self, right: int, down: int) -> "MouseTarget":
        """Return the same target, that many cells further right and down."""
        return MouseTarget(self.x + right, self.y + down, self.width, self.height, self.action, self.argument)


@dataclass
class Block:
    """Lines of styled text, with the mouse targets among them."""

    lines: list[Line] = field(default_factory=list)
    targets: list[MouseTarget] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def add(self, part: "Block | Iterable[Line]") -> "Block":
        """Append a block or some lines below this block's own, and return this block."""
        if isinstance(part, Block):
            self.targets += [target.moved(0, len(self.lines)) for target in part.targets]
            part = part.lines
        self.lines += part
        return self

    def window(self, top: int, height: int) -> "Block":
        """Return exactly `height` lines from line `top` on, padded with blank ones, and the targets that they show."""
        height = max(height, 0)
        bottom = top + height
        lines = self.lines[top:bottom]
        targets = []
        for x, y, target_width, target_height, action, argument in self.targets:
            if y + target_height > top and y < bottom:
                visible_top, visible_bottom = max(y, top), min(y + target_height, bottom)
                targets.append(
                    MouseTarget(x, visible_top - top, target_width, visible_bottom - visible_top, action, argument)
                )
        return Block(lines + [[] for _ in range(height - len(lines))], targets)

    def target_at(self, x: int, y: int) -> MouseTarget | None:
        """Return the mouse target at a position. Where several overlap, the one that was added last wins."""
        for target in reversed(self.targets):
            if target.x <= x < target.x + target.width and target.y <= y < target.y + target.height:
                return target
        return None


def stack(*parts: Block | Sequence[Line]) -> Block:
    """Return the parts one below the other, with a blank line between them. Empty parts are skipped."""
    block = Block()
    for part in filter(len, parts):
        if block.lines:
            block.add([[]])
        block.add(part)
    return block


def beside(left: Block, left_width: int, right: Block, gap: int = 3) -> Block:
    """Return two blocks side by side. The left one is given `left_width` cells, and then a gap."""
    blank: Line = []
    line_pairs = zip_longest(left.lines, right.lines, fillvalue=blank)
    return Block(
        [fit_to_width(left_line, left_width + gap) + right_line for left_line, right_line in line_pairs],
        left.targets + [target.moved(left_width + gap, 0) for target in right.targets],
    )
