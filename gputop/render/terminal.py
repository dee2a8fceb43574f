"""What every command's text shares: the width, tables, labelled facts and notes, and printing them."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from gputop.privacy.redact import printable
from gputop.render.lines import Line, cells, labelled
from gputop.render.palette import Appearance

WIDTH_OFF_TERMINAL = 120
PROSE_WIDTH = 100  # at most: longer lines are hard to read


def text_width() -> int:
    return shutil.get_terminal_size((WIDTH_OFF_TERMINAL, 0)).columns


def print_lines(lines: Iterable[Line], look: Appearance) -> None:
    if sys.stdout.isatty() and look.colour:
        from rich.console import Console
        from rich.text import Text

        console = Console(soft_wrap=True)
        for line in lines:
            console.print(Text.assemble(*((look.text(text), look.style(roles)) for text, roles in line)))
    else:
        sys.stdout.writelines(look.text("".join(text for text, _ in line)).rstrip() + "\n" for line in lines)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> list[Line]:
    """The first `left` columns are aligned left, and the others right."""
    widths = [max(map(cells, column)) for column in zip(headings, *rows)]

    def joined(row: Sequence[str]) -> str:
        padded = ((text, " " * (width - cells(text))) for text, width in zip(row, widths))
        return "  ".join(text + pad if i < left else pad + text for i, (text, pad) in enumerate(padded))

    return [[(joined(headings), "dim")], *([(joined(row), "")] for row in rows)]


def note_lines(notes: Sequence[str], width: int) -> list[Line]:
    return [line for note in notes for line in labelled([("Note: ", "warning")], printable(note), width)]


def fact_lines(facts: Iterable[tuple[str, str | None]], label_cells: int, width: int, style: str = "") -> list[Line]:
    """Each text wraps beside its label. One that is empty is left out."""
    stated = (([(label.ljust(label_cells), "dim")], text) for label, text in facts if text)
    return [line for label, text in stated for line in labelled(label, text, width, style)]


def verdict_in_view(lines: list[Line], verdict: list[Line]) -> list[Line]:
    """An answer that is taller than the terminal scrolls its first lines away, and those are its verdict."""
    scrolls = sys.stdout.isatty() and len(lines) >= shutil.get_terminal_size().lines
    return [*lines, [], *verdict] if scrolls else lines
