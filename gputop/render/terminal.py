"""What every command's text output shares: the terminal's width, labelled facts, notes, and printing."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from gputop.privacy.redact import printable
from gputop.render.lines import Line, wrap_beside_label
from gputop.render.palette import Appearance

WIDTH_OFF_TERMINAL = 120
PROSE_WIDTH = 100  # at most: longer lines are hard to read


def text_width() -> int:
    """Return the terminal's width in cells, or a fixed width when the output is not a terminal."""
    return shutil.get_terminal_size((WIDTH_OFF_TERMINAL, 0)).columns


def print_lines(lines: Iterable[Line], appearance: Appearance) -> None:
    """Write the lines to stdout: in colour on a terminal that allows it, and otherwise as plain text."""
    if sys.stdout.isatty() and appearance.colour:
        from rich.console import Console
        from rich.text import Text

        console = Console(soft_wrap=True)
        for line in lines:
            console.print(Text.assemble(*((appearance.text(text), appearance.style(roles)) for text, roles in line)))
    else:
        sys.stdout.writelines(appearance.text("".join(text for text, _ in line)).rstrip() + "\n" for line in lines)


def note_lines(notes: Sequence[str], width: int) -> list[Line]:
    """Return each note wrapped beside the label "Note:", with unprintable characters made harmless."""
    return [line for note in notes for line in wrap_beside_label([("Note: ", "warning")], printable(note), width)]


def fact_lines(facts: Iterable[tuple[str, str | None]], label_cells: int, width: int, style: str = "") -> list[Line]:
    """Return each (label, text) pair with the text wrapped beside the label. A pair with no text is left out."""
    lines = []
    for label, text in facts:
        if text:
            lines += wrap_beside_label([(label.ljust(label_cells), "dim")], text, width, style)
    return lines


def verdict_in_view(lines: list[Line], verdict: list[Line]) -> list[Line]:
    """Return a report's `lines`, with its conclusion repeated at the end if the top would scroll off the terminal."""
    scrolls = sys.stdout.isatty() and len(lines) >= shutil.get_terminal_size().lines
    return [*lines, [], *verdict] if scrolls else lines
