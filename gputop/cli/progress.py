"""A line of progress on standard error, where that is a terminal."""

import sys
import time
from types import TracebackType

from gputop.render.lines import fit
from gputop.render.meters import bar
from gputop.render.palette import Appearance
from gputop.render.terminal import text_width

BAR_WIDTH = 16
REDRAW_S = 0.2


class Progress:
    """It is wiped at the end. Work that takes less than `after_s` shows none."""

    def __init__(self, look: Appearance, after_s: float = 0) -> None:
        self._look, self._wanted, self._shown = look, sys.stderr.isatty(), False
        self._due = time.monotonic() + after_s

    def __enter__(self) -> "Progress":
        return self

    def show(self, share: float | None, words: str) -> None:
        if self._wanted and (now := time.monotonic()) >= self._due:
            self._due, self._shown = now + REDRAW_S, True
            meter = [] if share is None else [*bar(share, 1, BAR_WIDTH, ""), (" ", "")]
            self._print("".join(text for text, _ in fit([*meter, (words, "")], text_width() - 1)))

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._shown:
            self._print(" " * (text_width() - 1))

    def _print(self, line: str) -> None:
        print(self._look.text(line), end="\r", file=sys.stderr, flush=True)
