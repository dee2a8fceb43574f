"""An answer that is taller than the terminal scrolls its first lines away, and those are its verdict."""

import shutil
import sys

from gputop.draw.lines import Line


def verdict_in_view(lines: list[Line], verdict: list[Line]) -> list[Line]:
    scrolls = sys.stdout.isatty() and len(lines) >= shutil.get_terminal_size().lines
    return [*lines, [], *verdict] if scrolls else lines
