"""The shapes that the parts of the page share: tables, headline figures, and bars divided into shares."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

# How a column is laid out. "long" text wraps, and an "aside" is hidden on a phone.
ColumnKind = Literal["text", "number", "code", "link", "long", "aside"]


class Table(NamedTuple):
    """A table of text for the templates. `headings` and `kinds` have one item for each column."""

    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    kinds: Sequence[ColumnKind] = ()


class Figure(NamedTuple):
    """A headline number, such as the cost, with a few words on what it rests on."""

    name: str
    value: str
    basis: str


class BarSegment(NamedTuple):
    """One part of a bar that is divided into shares. Its position and width are in percent of the bar."""

    css_class: str
    left: float
    width: float


def bar_segments(shares: Iterable[tuple[str, float]]) -> list[BarSegment]:
    """Lay out (CSS class, percent) pairs side by side, from the left of a bar."""
    segments, left_pct = [], 0.0
    for css_class, pct in shares:
        segments.append(BarSegment(css_class, round(left_pct, 2), round(pct, 2)))
        left_pct += pct
    return segments


def table_of(
    columns: Mapping[str, ColumnKind], rows: Sequence[Sequence[str]], hidden_headings: Sequence[str] = ()
) -> Table:
    """Return a table without the hidden columns. `columns` maps each heading to how its column is laid out."""
    shown = {position: heading for position, heading in enumerate(columns) if heading not in hidden_headings}
    return Table(
        headings=list(shown.values()),
        rows=[[row[position] for position in shown] for row in rows],
        kinds=[columns[heading] for heading in shown.values()],
    )
