"""Print Markdown tables, and copy printed tables into a page of the docs.

A page names the source of a table in a marker on the line above it:

    <!-- benchmark: fit -->               the whole printed table that has the same header
    <!-- benchmark: fit, these rows -->   only the printed rows whose first cell the page's table has already
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

MARKED_TABLE = re.compile(
    r"^<!-- benchmark: (?P<name>[\w.-]+)(?P<selects_rows>, these rows)? -->\n(?P<table>(?:\|.*\n)+)", re.MULTILINE
)


class TableNotPrinted(Exception):
    """A benchmark's output lacks a table, or some rows, that a page shows."""


class Table(NamedTuple):
    """The lines of a Markdown table."""

    header: str
    alignment: str  # the line of dashes under the header
    rows: list[str]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str, text_columns: int = 1) -> None:
    """Start a table. The first `text_columns` are aligned left, and the others, which hold figures, right."""
    print()
    print_row(*titles)
    print("|" + "---|" * text_columns + "--:|" * (len(titles) - text_columns))


def find_tables(text: str) -> list[Table]:
    """Return every Markdown table in the text."""
    matches = re.findall(r"^(\|.*)\n(\|[-:|]+)\n((?:\|.*\n)*)", text, re.MULTILINE)
    return [Table(header, alignment, rows.splitlines()) for header, alignment, rows in matches]


def _first_cell(row: str) -> str:
    return row.split("|")[1].strip()


def _only_row_named(name: str, rows: Sequence[str]) -> str:
    """Return the one row whose first cell is `name`."""
    matching = [row for row in rows if _first_cell(row) == name]
    if len(matching) != 1:
        raise TableNotPrinted(f"it printed {len(matching)} rows named {name!r}, and the page needs one")
    return matching[0]


def _updated_table(old: Table, printed: Sequence[Table], selects_rows: bool) -> Table:
    """Return a page's table with new rows, taken from all the printed tables that have its header."""
    matching = [table for table in printed if table.header == old.header]
    if not matching:
        raise TableNotPrinted(f"it printed no table with the header {old.header}")
    rows = [row for table in matching for row in table.rows]
    if selects_rows:
        rows = [_only_row_named(_first_cell(row), rows) for row in old.rows]
    elif len(rows) < len(old.rows):
        # A benchmark that fails part of the way through must not shorten the page's table.
        raise TableNotPrinted(f"it printed {len(rows)} of the page's {len(old.rows)} rows under {old.header}")
    return matching[0]._replace(rows=rows)


def update_page(page: str, benchmark_name: str, output: str) -> str:
    """Return the page with each table that is marked as this benchmark's replaced from the benchmark's output."""
    printed = find_tables(output)

    def replace(match: re.Match[str]) -> str:
        if match["name"] != benchmark_name:
            return match[0]
        [old] = find_tables(match["table"])
        new = _updated_table(old, printed, selects_rows=bool(match["selects_rows"]))
        marker = match[0].partition("\n")[0]
        return "\n".join([marker, new.header, new.alignment, *new.rows, ""])

    return MARKED_TABLE.sub(replace, page)
