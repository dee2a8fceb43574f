"""Logs of `nvidia-smi --query-gpu=... --format=csv`, and any other columns that --columns names."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from gputop.collectors.logs.cells import MEMORY, Column, Row, is_value, number_and_unit, text_column
from gputop.collectors.logs.columns import COLUMNS, column_of, name_and_unit
from gputop.collectors.logs.lines import HOST_LABEL
from gputop.collectors.logs.rows import Cells, Layout, Split, Table, layout_of, splitter
from gputop.collectors.logs.tabular import TabularFormat
from gputop.collectors.logs.unknown_columns import (
    LINES_TRIED,
    MAX_COLUMNS,
    FirstRow,
    first_row_of_numbers,
    needs_columns_error,
)
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.yamlfile import did_you_mean

_SPLITS = {delimiter: splitter(delimiter) for delimiter in ",;\t|"}
_PREFERENCE_BY_NAME = {name: rank for rank, name in enumerate(COLUMNS)}
_DECORATION = re.compile(r'"?sep=.?"?[,;\t]*|[-|: ]+|```\w*')  # for Excel, and of Markdown
_ECHOED_COMMAND = "--query-gpu"  # a shell that prints its commands lists the fields, but not as a header
_QUERY_FIELD = re.compile(f"(?:{'|'.join(map(re.escape, COLUMNS))})" + r"(?: \[\w*%?\])?(?:, |$)")
# If an unread column seems to be one of these, the log is refused: the report would lack it or mix GPUs up.
_VITAL_HEADINGS = {
    "index": r"^(?:gpu|device|dev|card)? ?(?:index|idx|id|no|num|number)?$",
    "timestamp": r"^(?:date ?)?time|stamp|^elapsed|^(?:t|ts|utc|unix|seconds?|secs?)\b|\btime\b",
    "utilization.gpu": r"^(?!.*(?:mem|vram|power)).*(?:util|usage|load|busy)|^sm\b|^gpu (?:%|pct|percent)",
    "memory.used": r"^(?!.*(?:total|free|avail|util|pct|percent|%|load)).*(?:mem|vram|\bfb\b)",
    "power.draw": r"^(?!.*(?:limit|cap|max)).*(?:power|pwr|watt)",
}
_OTHER_HEADING = re.compile(
    r"\b(?:cpu|sys|host|ram|disk|swap|proc|energy|pcie|nvlink|step|epoch|loss|reserved|fan|video)|temp|clock|clk|mhz"
)
# What `gputop export` adds to nvidia-smi's columns. The time that has elapsed counts only where there is no other.
_EXPORTED = {
    "utilization.gpu.mean [%]": COLUMNS["utilization.gpu"],
    "elapsed [s]": COLUMNS["timestamp"],
    "energy [J]": Column("energy_j", {"j": 1}),
    "status": text_column("status", lambda status: status if status in ("lost", "stale") else None),
    "simulated": text_column("simulated"),
    "clock_assumed": text_column("clock_assumed"),
}


def _layout(headings: Sequence[str], split: Split) -> Layout | None:
    """Return which field each heading's column gives, or None if none is a GPU measurement.

    If two columns give the same field, the one whose name comes first in COLUMNS wins.
    """
    preferred_first = sorted(
        enumerate(headings), key=lambda entry: _PREFERENCE_BY_NAME.get(name_and_unit(entry[1])[0], 0)
    )
    columns = [(position, column_of(heading)) for position, heading in preferred_first]
    names = [heading.strip() for heading in headings]
    if "clock_assumed" in names:  # only `gputop export` writes this column
        exported = {name: (names.index(name), column) for name, column in _EXPORTED.items() if name in names}
        elapsed = [exported.pop("elapsed [s]")] if "elapsed [s]" in exported else []
        columns = [*exported.values(), *columns, *elapsed]  # the elapsed time is used only if there is no timestamp
    return layout_of(split, headings, columns)


def _split_single_cell(line: str) -> Cells:
    """Split a CSV line that a spreadsheet kept in one cell, and then saved in quotes."""
    return line.rstrip(";\t").strip('"').split(",")


def _split_with_prefix(prefix_words: int, line: str) -> Cells:
    """Split a CSV line that begins with a time or a host's name, and make those first words a cell of their own."""
    *prefix, rest = line.split(None, prefix_words) or [""]
    return [" ".join(prefix).strip("[]:| "), *rest.split(",")]


class NvidiaSmiCsv(TabularFormat):
    """The CSV format of nvidia-smi, also as spreadsheets save it, and any table that --columns describes."""

    name = "nvidia-smi-csv"
    signature = re.compile(
        r"(?i)utilization.?(?:gpu|mem)|gpu load \[|memory.?(?:used|free)|power.?draw|temperature.?gpu|clocks.\w|_active"
    )

    def header(self, line: str) -> Layout | None:
        """Return the layout if the line is a header, split with the delimiter that gives the most known columns."""
        if not self.signature.search(line) or _ECHOED_COMMAND in line:
            return None
        first_field = _QUERY_FIELD.search(line)  # other text, such as a time or a host's name, may come before it
        if first_field and (layout := self._header_after(line[: first_field.start()], line[first_field.start() :])):
            return layout
        layouts = []
        for split in (*_SPLITS.values(), _split_single_cell):
            headings = split(line)
            if split is not _SPLITS["|"]:  # a Markdown table's rows all end with an empty cell
                while headings and not headings[-1].strip():
                    headings.pop()
            if len(headings) <= MAX_COLUMNS:
                layouts.append(_layout(headings, split))
        return max(filter(None, layouts), key=lambda layout: len(layout.columns), default=None)

    def _header_after(self, prefix: str, header: str) -> Layout | None:
        """Return the layout of a header that has other text before it on its line, or None if that text is unknown.

        The prefix may be a row that was cut short, or the time or host name that another tool adds to every line.
        """
        headings, prefix_cells = header.split(","), prefix.split(", ")
        has_several_cells = len(prefix_cells) > 1
        is_time = prefix.endswith(" ") and self.times.read_line(prefix) is not None
        is_cut_row = prefix[-1:].isdigit() or (has_several_cells and any(map(is_value, prefix_cells)))
        if is_cut_row and not is_time:
            return _layout(headings, _SPLITS[","])
        if has_several_cells:
            return None
        if is_time:
            prefix_heading = "_" if "timestamp" in header else "timestamp"
        elif HOST_LABEL.fullmatch(prefix):
            prefix_heading = "hostname"
        else:
            return None
        return _layout([prefix_heading, *headings], partial(_split_with_prefix, len(prefix.split())))

    def first_layout(self, lines: Sequence[str]) -> Layout:
        """Return the layout that --columns gives, or else that of the first header. Without either, raise an error."""
        names = self.hints.columns
        if not names:
            if not any(map(self.header, filter(self.signature.search, lines))):
                row = first_row_of_numbers(lines)
                raise needs_columns_error(self.source.name, row) if row else GputopError("unknown-format", "")
            return super().first_layout(lines)
        for name in names:
            _require_known_column(name)
        self.has_given_columns = True
        layout = _layout(names, self._split_for(lines[:LINES_TRIED], len(names)))
        if layout is None:
            raise GputopError("bad-columns", "--columns names no measurement, such as utilization.gpu.")
        return layout

    def _split_for(self, lines: Sequence[str], width: int) -> Split:
        """Return the splitter that gives `width` cells for the most lines. Raise an error if `width` is wrong."""
        splits = [*reversed(_SPLITS.values()), _split_single_cell, splitter(" ")]
        matches = Counter({split: sum(len(split(line.rstrip(",;\t"))) == width for line in lines) for split in splits})
        best_split, matching_lines = matches.most_common(1)[0]
        if matching_lines:
            return _SPLITS[","] if width == 1 else best_split
        row = first_row_of_numbers(lines)
        if row and len(row.cells) != width:
            problem = f"--columns names {width} columns, and {self.source.name} has {len(row.cells)}"
            raise GputopError("bad-columns", f"{problem}: {row.listing}.")
        return _SPLITS[","]

    def is_decoration(self, line: str) -> bool:
        """Return whether the line is Excel's `sep=` hint, a Markdown rule or code fence, or the echoed command."""
        return bool(_DECORATION.fullmatch(line)) or (_ECHOED_COMMAND in line and "nvidia-smi" in line)

    def split_again(self, line: str, layout: Layout) -> Cells | None:
        """Split only at commas that a space follows, for a line that also has decimal commas."""
        cells = line.split(", ")
        return cells if len(cells) == len(layout.headings) > 1 else None

    def check(self, table: Table) -> None:
        """Check the header against the first rows, and add a note if columns that may matter are left unread.

        Raise an error that asks for --columns if a memory column has no unit, or an unread heading seems to be a vital
        column under another name. Columns that the user named, or that `gputop export` wrote, are not checked.
        """
        layout = table.layout
        if self.has_given_columns:
            return
        if "clock_assumed" in layout.columns:  # only `gputop export` writes this column
            self._read_export_flags(table)
            return
        read_positions = {position for position, _ in layout.columns.values()}
        unread = [
            name for position, name in enumerate(layout.headings) if position not in read_positions and name.strip()
        ]
        lacks_a_unit = any(
            _has_no_unit(layout.headings[position], table.rows[0][position]) for position in read_positions
        )
        if lacks_a_unit or _hides_vital_column(unread, layout):
            raise needs_columns_error(self.source.name, FirstRow(table.rows[0], list(layout.headings)))
        if unread and "util_pct" not in layout.columns:
            names = ", ".join(printable(heading.strip()[:40]) for heading in unread[:8])
            self.notes.append(f"These columns were not read: {names}. --columns NAME,... names them.")

    def _read_export_flags(self, table: Table) -> None:
        """Note whether a CSV that `gputop export` wrote says that its data is simulated, or its times made up."""
        flags: Row = {}
        for field, (position, _) in table.layout.columns.items():
            if field in ("simulated", "clock_assumed"):
                flags[field] = table.rows[0][position].strip().lower() not in ("false", "")
        self.origin = self.origin._replace(**flags)


def _require_known_column(heading: str) -> None:
    """Raise an error unless this entry of --columns is `_`, or a name and a unit that gputop reads."""
    name, unit = name_and_unit(heading)
    if name == "_" or column_of(heading):
        return
    if name in COLUMNS:
        problem, hint = f"{name} in {unit!r}", ""
    else:
        problem, hint = repr(name), did_you_mean(name, COLUMNS)
    raise GputopError("bad-columns", f"--columns: gputop does not read {problem}; _ skips a column.{hint}")


def _hides_vital_column(unread_headings: Sequence[str], layout: Layout) -> bool:
    """Return whether an unread heading seems to be the author's own name for a vital column that the layout lacks."""
    lacking = {name for name in _VITAL_HEADINGS if COLUMNS[name].field not in layout.columns}
    if "uuid" in layout.columns or "bus_id" in layout.columns:
        lacking.discard("index")
    own_headings = [_words_of(heading) for heading in unread_headings if not _is_query_field(heading)]
    of_the_gpu = [words for words in own_headings if words and not _OTHER_HEADING.search(words)]
    return any(re.search(_VITAL_HEADINGS[name], words) for name in lacking for words in of_the_gpu)


def _words_of(heading: str) -> str:
    """Return a heading such as `gpuUtil_pct` as lower-case words: "gpu util pct"."""
    without_camel_case = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", heading[:100]).lower()
    return " ".join(re.findall(r"[a-z0-9]+|%", without_camel_case))


def _is_query_field(heading: str) -> bool:
    """Return whether a heading has the dotted form of an nvidia-smi field, but is one that gputop does not read."""
    name, _ = name_and_unit(heading)
    return name not in COLUMNS and bool(re.fullmatch(r"\w+(\.\w+)+", name))


def _has_no_unit(heading: str, cell: str) -> bool:
    """Return whether this is a script's own memory column with no unit, which could be in bytes, MiB or GiB."""
    name, heading_unit = name_and_unit(heading)
    is_spelled_as_by_nvidia_smi = name in heading.lower()
    if COLUMNS[name].units is not MEMORY or is_spelled_as_by_nvidia_smi or heading_unit:
        return False
    digits, cell_unit = number_and_unit(cell) or ("", "")
    return bool(digits) and not cell_unit
