"""Lines of styled text, and blocks of them. Text is never parsed as markup; a style is a role in the palette."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size

Span = tuple[str, str]
Line = list[Span]
_MAY_BE_WIDE = re.compile("[^ -~°·×–…•★‖─-●⠀-⣿]")  # what gputop itself draws is all one cell wide


def is_narrow(text: str) -> bool:
    """Each character is one cell wide, on any terminal."""
    return text.isascii() or not _MAY_BE_WIDE.search(text)


def cells(text: str) -> int:
    return len(text) if text.isascii() or not _MAY_BE_WIDE.search(text) else cell_len(text)


def width_of(line: Line) -> int:
    whole = "".join([text for text, _ in line])
    return len(whole) if is_narrow(whole) else sum(cells(text) for text, _ in line)


def cut(text: str, width: int) -> str:
    """At most `width` cells, with an ellipsis if something was lost."""
    return text if cells(text) <= width else set_cell_size(text, width - 1) + "…" if width > 0 else ""


def fit(line: Line, width: int) -> Line:
    """Exactly `width` cells."""
    if (spare := width - width_of(line)) >= 0:
        return [*line, (" " * spare, "")] if spare else [*line]
    fitted: Line = []
    for text, style in line:
        if (taken := cells(text)) > width:
            return [*fitted, (cut(text, width) if text.strip() else " " * width, style)]
        fitted.append((text, style))
        width -= taken
    return fitted


def ends(left: Line, right: Line, width: int) -> Line:
    """`right` is kept whole, at the right edge."""
    room = width - width_of(right)
    return [*fit(left, room - 1), (" ", ""), *right] if right and room > 1 else fit(left, width)


def rule(title: str, width: int, note: str = "", style: str = "heading", value: str = "") -> Line:
    left: Line = [("─ ", "faint"), (title, style), (f" {value} " if value else " ", "bold")]
    right: Line = [(f" {note} ", "dim"), ("─", "faint")] if note and width_of(left) + cells(note) + 4 <= width else []
    return fit([*left, ("─" * max(width - width_of(left) - width_of(right), 0), "faint"), *right], width)


@lru_cache(maxsize=512)
def wrap(text: str, width: int) -> tuple[str, ...]:
    width = max(width, 8)
    rows = textwrap.wrap(text, width, break_on_hyphens=False) or [""]
    return tuple(piece for row in rows for piece in ([row] if cells(row) <= width else chop_cells(row, width)))


def labelled(label: Line, text: str, width: int, style: str = "") -> list[Line]:
    """Text that wraps beside its label."""
    indent = width_of(label)
    return [
        [*(label if i == 0 else [(" " * indent, "")]), (row, style)] for i, row in enumerate(wrap(text, width - indent))
    ]


def with_style(line: Line, extra: str) -> Line:
    return [(text, f"{extra} {style}") for text, style in line]


class Target(NamedTuple):
    """A rectangle that answers the mouse."""

    x: int
    y: int
    width: int
    height: int
    action: str
    argument: object = None

    def moved(self, right: int, down: int) -> "Target":
        return Target(self.x + right, self.y + down, self.width, self.height, self.action, self.argument)


@dataclass
class Block:
    lines: list[Line] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def add(self, part: "Block | Iterable[Line]") -> "Block":
        if isinstance(part, Block):
            self.targets += [target.moved(0, len(self.lines)) for target in part.targets]
            part = part.lines
        self.lines += part
        return self

    def window(self, top: int, height: int) -> "Block":
        """Exactly `height` lines, from `top`."""
        height = max(height, 0)
        lines = self.lines[top : top + height]
        targets = [
            Target(x, max(y - top, 0), across, min(y + down, top + height) - max(y, top), action, argument)
            for x, y, across, down, action, argument in self.targets
            if top - down < y < top + height
        ]
        return Block(lines + [[] for _ in range(height - len(lines))], targets)

    def target_at(self, x: int, y: int) -> Target | None:
        hits = (t for t in reversed(self.targets) if t.x <= x < t.x + t.width and t.y <= y < t.y + t.height)
        return next(hits, None)


def stack(*parts: Block | Sequence[Line]) -> Block:
    """One below the other, a blank line between those that are not empty."""
    block = Block()
    for part in filter(len, parts):
        block.add([[]] if block.lines else []).add(part)
    return block


def beside(left: Block, left_width: int, right: Block, gap: int = 3) -> Block:
    blank: Line = []
    return Block(
        [fit(a, left_width + gap) + b for a, b in zip_longest(left.lines, right.lines, fillvalue=blank)],
        left.targets + [target.moved(left_width + gap, 0) for target in right.targets],
    )
