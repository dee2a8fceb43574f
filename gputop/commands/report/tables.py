"""The shapes that the page's parts share."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    kinds: Sequence[str]  # of each column: text, number, code, link, long (it wraps) or aside (a phone hides it)


class Figure(NamedTuple):
    name: str
    value: str
    basis: str


class Slice(NamedTuple):
    use: str
    left: float
    width: float


def table_of(columns: dict[str, str], rows: Sequence[Sequence[str]], dropped: Sequence[str] = ()) -> Table:
    kept = [at for at, heading in enumerate(columns) if heading not in dropped]
    headings, kinds, *cells = ([row[at] for at in kept] for row in (list(columns), list(columns.values()), *rows))
    return Table(headings, cells, kinds)
