"""Draw a help page: the keys, taken from the pages' bindings, and then notes on the mouse and the symbols."""

from functools import cache

from textual.binding import Binding

from gputop.render.lines import Block, Line, beside, section_title, stack, wrap_beside_label
from gputop.screens.keys import GROUP_ORDER, INTERRUPT_KEY, declared_bindings, keys_by_help
from gputop.screens.navigation import page_class
from gputop.screens.page import PANE_GAP
from gputop.screens.page_list import PageEntry
from gputop.screens.replay import REPLAY_KEYS

Section = list[tuple[str, str]]  # rows of a term, such as a key or a symbol, and its explanation

TERM_WIDTH = 13
MIN_WIDTH_FOR_TWO_COLUMNS, MAX_COLUMN_WIDTH = 130, 80

COMMON_SYMBOLS: Section = [
    ("~", "An estimate, a list price or an inference. Ranges aim to cover 80% of outcomes"),
    ("–", "Unknown. It is never shown as zero"),
    ("✖ ▲ ● ○", "Critical, warning, suggestion, remark"),
]
UTILIZATION = ("Utilization", "The share of time in which any kernel ran, not how much of the chip it used")


@cache
def _key_sections(pages: tuple[PageEntry, ...]) -> dict[str, Section]:
    """Return the help's (keys, explanation) rows by section title, for these pages, Ctrl-C and the replay keys."""
    bindings = [binding for page in pages for binding in declared_bindings(page_class(page.name))]
    by_group: dict[Binding.Group | None, list[Binding]] = {group: [] for group in GROUP_ORDER}
    for binding in (*bindings, INTERRUPT_KEY, *REPLAY_KEYS):
        by_group.setdefault(binding.group, []).append(binding)
    return {
        group.description: [(keys, sentence) for sentence, keys in keys_by_help(members).items()]
        for group, members in by_group.items()
        if group and members
    }


def _draw_section(title: str, rows: Section, width: int) -> list[Line]:
    """Return a section's title, and each term with its explanation wrapped beside it."""
    lines = [section_title(title, width)]
    for term, explanation in rows:
        lines += wrap_beside_label([(f" {term:<{TERM_WIDTH}}", "key")], explanation, width)
    return lines


def draw_help(pages: tuple[PageEntry, ...], notes: dict[str, Section], width: int) -> Block:
    """Return the help for a list of pages, followed by the notes. A wide terminal gets two balanced columns."""
    sections = _key_sections(pages) | notes
    column_width = min((width - PANE_GAP) // 2, MAX_COLUMN_WIDTH) if width >= MIN_WIDTH_FOR_TWO_COLUMNS else width
    drawn = [_draw_section(title, rows, column_width) for title, rows in sections.items()]
    if column_width == width:
        return stack(*drawn)
    splits = ((stack(*drawn[:count]), stack(*drawn[count:])) for count in range(1, len(drawn)))
    left, right = min(splits, key=lambda columns: max(map(len, columns)))
    return beside(left, column_width, right)
