"""Logs of `nvidia-smi --query-gpu=... --format=csv`, and any other columns that --columns names."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from gputop.collectors.logs.cells import MEMORY, Column, Row, is_value, number_and_unit, word
from gputop.collectors.logs.columns import COLUMNS, column_of, name_and_unit
from gputop.collectors.logs.guess import DELIMITERS, LINES_TRIED, MAX_COLUMNS, name_for, proposal, refusal
from gputop.collectors.logs.lines import HOST_LABEL
from gputop.collectors.logs.rows import Cells, Layout, Split, Table, layout_of, splitter
from gputop.collectors.logs.tabular import Tabular
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.yamlfile import suggestion

_SPLITS = {delimiter: splitter(delimiter) for delimiter in DELIMITERS}
_RANKS = {name: rank for rank, name in enumerate(COLUMNS)}
_FURNITURE = re.compile(r'"?sep=.?"?[,;\t]*|[-|: ]+|```\w*')  # for Excel, and of Markdown
_QUERY_FIELD = re.compile(f"(?:{'|'.join(map(re.escape, COLUMNS))})" + r"(?: \[\w*%?\])?(?:, |$)")
# What a column that is not read must not be, since the report would lack it or mix GPUs up.
_VITAL = ("index", "timestamp", "utilization.gpu", "memory.used", "power.draw")
# What `gputop export` adds to nvidia-smi's columns. The time that has elapsed counts only where there is no other.
_EXPORTED = {
    "utilization.gpu.mean [%]": COLUMNS["utilization.gpu"],
    "elapsed [s]": COLUMNS["timestamp"],
    "energy [J]": Column("energy_j", {"j": 1}),
    "status": word("absence", lambda status: status if status in ("lost", "stale") else None),
    "simulated": word("simulated"),
    "clock_assumed": word("clock_assumed"),
}


def _layout(headings: Sequence[str], split: Split) -> Layout | None:
    ranked = sorted(range(len(headings)), key=lambda at: _RANKS.get(name_and_unit(headings[at])[0], 0))
    columns = [(at, column_of(headings[at])) for at in ranked]
    if "clock_assumed" in (names := [heading.strip() for heading in headings]):
        own = [(names.index(name), column) for name, column in _EXPORTED.items() if name in names]
        columns = sorted(own + columns, key=lambda each: names[each[0]] == "elapsed [s]")
    return layout_of(split, headings, columns)


def _in_one_cell(line: str) -> Cells:
    """As a spreadsheet saves a line that it did not split."""
    return line.rstrip(";\t").strip('"').split(",")


def _after_words(words: int, line: str) -> Cells:
    """The first words of the line are a cell of their own."""
    *first, rest = line.split(None, words) or [""]
    return [" ".join(first).strip("[]:| "), *rest.split(",")]


class NvidiaSmiCsv(Tabular):
    name = "nvidia-smi-csv"
    mark = re.compile(
        r"(?i)utilization.?(?:gpu|mem)|memory.?(?:used|free)|power.?draw|temperature.?gpu|clocks.\w|_active"
    )

    def header(self, line: str) -> Layout | None:
        if not self.mark.search(line):
            return None
        if (field := _QUERY_FIELD.search(line)) and (
            layout := self._behind(line[: field.start()], line[field.start() :])
        ):
            return layout
        layouts = []
        for split in (*_SPLITS.values(), _in_one_cell):
            headings = split(line)
            while headings and not headings[-1].strip() and split is not _SPLITS["|"]:
                headings.pop()
            layouts.append(_layout(headings, split) if len(headings) <= MAX_COLUMNS else None)
        return max(filter(None, layouts), key=lambda layout: len(layout.columns), default=None)

    def _behind(self, start: str, header: str) -> Layout | None:
        """For nvidia-smi's header after a row that was cut short, or after what another tool adds to every line."""
        headings, cells = header.split(","), start.split(", ")
        is_stamp = start.endswith(" ") and self.times.read_line(start) is not None
        if not is_stamp and (start[-1:].isdigit() or (len(cells) > 1 and any(map(is_value, cells)))):
            return _layout(headings, _SPLITS[","])
        if len(cells) > 1 or not (is_stamp or HOST_LABEL.fullmatch(start)):
            return None
        added = "_" if is_stamp and "timestamp" in header else "timestamp" if is_stamp else "hostname"
        return _layout([added, *headings], partial(_after_words, len(start.split())))

    def first_layout(self, lines: Sequence[str]) -> Layout:
        names = self.hints.columns
        if not names:
            if not any(map(self.header, filter(self.mark.search, lines))):
                raise refusal(self.source.name, lines, self.times) or GputopError("unknown-format", "")
            return super().first_layout(lines)
        for heading in names:
            name, unit = name_and_unit(heading)
            if name != "_" and not column_of(heading):
                problem = f"{name} in {unit!r}" if name in COLUMNS else repr(name)
                hint = "" if name in COLUMNS else suggestion(name, COLUMNS)
                raise GputopError("bad-columns", f"--columns: gputop does not read {problem}; _ skips a column.{hint}")
        self.is_given = True
        layout = _layout(names, self._split_for(lines[:LINES_TRIED], len(names)))
        if layout is None:
            raise GputopError("bad-columns", "--columns names no measurement, such as utilization.gpu.")
        return layout

    def _split_for(self, lines: Sequence[str], width: int) -> Split:
        splits = [*reversed(_SPLITS.values()), _in_one_cell, splitter(" ")]
        fits = Counter({split: sum(len(split(line.rstrip(",;\t"))) == width for line in lines) for split in splits})
        split, fitting = fits.most_common(1)[0]
        if not fitting and (found := proposal(lines, self.times)) and len(found.names) != width:
            raise GputopError(
                "bad-columns",
                f"--columns names {width} columns, and {self.source.name} has {len(found.names)}. {found.advice}",
            )
        return _SPLITS[","] if width == 1 or not fitting else split

    def is_furniture(self, line: str) -> bool:
        return bool(_FURNITURE.fullmatch(line))

    def mended(self, line: str, layout: Layout) -> Cells | None:
        """Decimal commas between commas: only the separators have a space."""
        cells = line.split(", ")
        return cells if len(cells) == len(layout.headings) > 1 else None

    def check(self, table: Table) -> None:
        """A header with only some of nvidia-smi's names is its author's own."""
        layout = table.layout
        if self.is_given:
            return
        if "clock_assumed" in layout.columns:
            flags = {
                field: layout.columns[field][0] for field in ("simulated", "clock_assumed") if field in layout.columns
            }
            stated: Row = {field: table.rows[0][at].strip().lower() not in ("false", "") for field, at in flags.items()}
            self.origin = self.origin._replace(**stated)
            return
        read = {at for at, _ in layout.columns.values()}
        unread = [heading for at, heading in enumerate(layout.headings) if at not in read and heading.strip()]
        lacking = {name for name in _VITAL if COLUMNS[name].field not in layout.columns}
        lacking -= {"index"} if {"uuid", "bus_id"} & layout.columns.keys() else set()
        is_own = any(name_for(heading) in lacking for heading in unread if not _is_query_field(heading))
        if is_own or any(_has_no_unit(layout.headings[at], table.rows[0][at]) for at in read):
            lines = ["\t".join(cell.replace("\t", " ") for cell in row) for row in (layout.headings, *table.rows)]
            if error := refusal(self.source.name, lines, self.times):
                raise error
        if unread and "util_pct" not in layout.columns:
            names = ", ".join(printable(heading.strip()[:40]) for heading in unread[:8])
            self.notes.append(f"These columns were not read: {names}. --columns NAME,... names them.")


def _is_query_field(heading: str) -> bool:
    name = name_and_unit(heading)[0]
    return name not in COLUMNS and bool(re.fullmatch(r"\w+(\.\w+)+", name))


def _has_no_unit(heading: str, cell: str) -> bool:
    """A script's own memory_used may be in bytes, MiB or GiB."""
    name, unit = name_and_unit(heading)
    found = number_and_unit(cell)
    return COLUMNS[name].units is MEMORY and name not in heading.lower() and not unit and bool(found and not found[1])
