"""A line of progress on standard error, where that is a terminal."""

import sys
import time
from types import TracebackType

from gputop.render.lines import fit_to_width
from gputop.render.meters import bar
from gputop.render.palette import Appearance
from gputop.render.terminal import text_width

BAR_WIDTH = 16
REDRAW_EVERY_S = 0.2


class Progress:
    """A context manager that shows one line of progress, and erases it at the end. It shows none before `after_s`."""

    def __init__(self, appearance: Appearance, after_s: float = 0) -> None:
        self._appearance = appearance
        self._is_terminal = sys.stderr.isatty()
        self._has_drawn = False
        self._next_draw_at = time.monotonic() + after_s

    def __enter__(self) -> "Progress":
        return self

    def show(self, share: float | None, words: str) -> None:
        """Draw `words` after a bar that is filled to `share` (0 to 1), unless the line was drawn a moment ago."""
        if not self._is_terminal or time.monotonic() < self._next_draw_at:
            return
        self._next_draw_at = time.monotonic() + REDRAW_EVERY_S
        self._has_drawn = True
        meter = [] if share is None else [*bar(share, 1, BAR_WIDTH, ""), (" ", "")]
        line = fit_to_width([*meter, (words, "")], text_width() - 1)  # a full line would wrap
        self._overwrite_line("".join(text for text, _ in line))

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        """Erase the line, if one was drawn."""
        if self._has_drawn:
            self._overwrite_line(" " * (text_width() - 1))

    def _overwrite_line(self, text: str) -> None:
        """Print the text and return the cursor to the start of the line."""
        print(self._appearance.text(text), end="\r", file=sys.stderr, flush=True)
