"""The bottom line of every page: hints for its keys, or a message."""

from functools import lru_cache
from typing import NamedTuple

from textual.binding import Binding

from gputop.render.lines import Block, Line, MouseTarget, left_and_right, width_of
from gputop.screens.keys import key_name
from gputop.screens.state import FooterMessage

HINT_GAP = "   "


class Hint(NamedTuple):
    """A key and what it does, such as "Esc back"."""

    key: str  # Textual's name for the key that a click on the hint presses
    shown_keys: str
    label: str

    @classmethod
    def of(cls, binding: Binding) -> "Hint":
        """Return the hint for a binding of one key. The binding's description is the label."""
        return cls(binding.key, binding.key_display or key_name(binding.key), binding.description)

    @property
    def spans(self) -> Line:
        """The hint as styled text."""
        return [(self.shown_keys, "key"), (f" {self.label}", "dim")]


def _join_hints(hints: tuple[Hint, ...]) -> Block:
    """Return the hints on one line. A click on one presses its key."""
    line: Line = []
    targets = []
    for hint in hints:
        if line:
            line.append((HINT_GAP, ""))
        targets.append(MouseTarget(width_of(line), 0, width_of(hint.spans), 1, "press", hint.key))
        line += hint.spans
    return Block([line], targets)


@lru_cache(maxsize=8)
def hint_line(optional: tuple[Hint, ...], required: tuple[Hint, ...], width: int, has_more_below: bool) -> Block:
    """Return the footer: as many of the `optional` hints as fit, from the first on, and then the `required` ones."""
    more: Line = [("↓ more", "dim")] if has_more_below else []
    room = width - width_of(more) - 1 if more else width
    while optional and width_of(_join_hints(optional + required).lines[0]) > room:
        optional = optional[:-1]
    hints = _join_hints(optional + required)
    return Block([left_and_right(hints.lines[0], more, width)], hints.targets)


def message_lines(message: FooterMessage, width: int) -> Block:
    """Return a message on as many lines as it needs. It is not wrapped at spaces, so that a path can be copied."""
    starts = range(0, len(message.text), width)
    return Block([[(message.text[start : start + width], message.role)] for start in starts])
