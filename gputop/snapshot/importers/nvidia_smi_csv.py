"""Logs of `nvidia-smi --query-gpu=... --format=csv`."""

import csv
import io
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.redact import printable
from gputop.samples import Device, Gpu, Health, Host, Origin, Reading, Sample
from gputop.snapshot.importers.columns import COLUMNS, Column, column_name
from gputop.snapshot.recording import MAX_LINE_BYTES, LogHints, open_bytes
from gputop.units import count
from gputop.yamlfile import suggestion

Row = dict[str, Any]
DELIMITERS = ",;\t"
HEADER_WITHIN_LINES = 200
ROWS_INSPECTED = 1000
MAX_GPUS = 16
SWEEP_CONTRAST = 4  # the pause between sweeps over the GPUs is this many times any pause within one
_UNIT_AT_END = re.compile(r"(?:%|W|MiB|MHz|\])\W*$")  # a last line that has lost it may have lost digits too
_LOST = re.compile(r"GPU is lost|GPU requires reset")
_IDENTITIES = ("index", "uuid", "bus_id")
_MEASURES = frozenset(Reading._fields)


class Layout(NamedTuple):
    delimiter: str
    width: int
    columns: list[tuple[int, Column]]
    unread: list[str]

    @property
    def fields(self) -> set[str]:
        return {column.field for _, column in self.columns}


def _layout(names: Sequence[str], delimiter: str) -> Layout:
    found = {column.field: (names.index(name), column) for name, column in reversed(COLUMNS.items()) if name in names}
    return Layout(
        delimiter,
        len(names),
        list(found.values()),
        [printable(name) for name in names if name not in (*COLUMNS, "_", "")],
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return (
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if '"' in line else line.split(delimiter)
    )


def _header(line: str) -> Layout | None:
    for delimiter in DELIMITERS:
        layout = _layout([column_name(cell) for cell in _cells(line, delimiter)], delimiter)
        if layout.fields & _MEASURES:
            return layout
    return None


class CsvLog:
    def __init__(self, path: Path, hints: LogHints) -> None:
        self._path, self._hints = path, hints
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, int] = {}
        self.notes: list[str] = []
        self._given = self._given_layout() if hints.columns else None
        layout = self._given or next(filter(None, map(_header, islice(self._lines(), HEADER_WITHIN_LINES))), None)
        if layout is None:
            raise GputopError(
                "bad-file",
                f"{path} is neither a gputop snapshot nor a CSV log with a header of nvidia-smi's. Save it as UTF-8 if "
                "it is not; name other columns in order, as in --columns timestamp,utilization.gpu,_,memory.used.",
            )
        self._unread = layout.unread
        rows = list(islice(self._rows(), ROWS_INSPECTED))
        if not rows:
            raise GputopError("bad-file", " ".join([f"{path} has no readings.", *self._skips()]))
        self.origin = Origin(clock_assumed="time_s" not in rows[0], log_format="nvidia-smi-csv")
        self._identity = next((field for field in _IDENTITIES if rows[0].get(field) is not None), None)
        self._per_sweep = 1 if self._identity else _rows_per_sweep(rows)
        self._assumptions = self._assumed(rows[0])

    def _given_layout(self) -> Layout:
        names = [column_name(name) for name in self._hints.columns]
        for name in names:
            if name != "_" and name not in COLUMNS:
                raise GputopError(
                    "bad-columns",
                    f"--columns: gputop does not read {name!r}; _ skips a column.{suggestion(name, COLUMNS)}",
                )
        head = "".join(islice(self._lines(), HEADER_WITHIN_LINES))
        layout = _layout(names, next((d for d in ";\t" if head.count(d) >= head.count("\n") > 0), ","))
        if not layout.fields & _MEASURES:
            raise GputopError("bad-columns", "--columns names no measurement, such as utilization.gpu.")
        return layout

    def _assumed(self, row: Row) -> list[str]:
        notes = []
        if self.origin.clock_assumed and not self._hints.interval_s:
            notes.append(
                "The log has no timestamps, so one reading a second is assumed. --interval S gives the real one."
            )
        if "util_pct" not in row and self._unread:
            notes.append(f"These columns were not read: {', '.join(self._unread[:8])}. --columns NAME,... names them.")
        if self._per_sweep > 1:
            notes.append(
                f"The log has no index column. By their timestamps, each {self._per_sweep} rows are as many GPUs."
            )
        if "name" not in row and not self._hints.gpu_name:
            notes.append("The log does not name the GPU, so its peaks and price are unknown. --gpu ID names it.")
        return notes

    def _lines(self) -> Iterator[str]:
        with io.TextIOWrapper(open_bytes(self._path), encoding="utf-8-sig", errors="replace") as file:
            try:
                yield from iter(lambda: file.readline(MAX_LINE_BYTES), "")
            except (OSError, EOFError, zlib.error) as error:
                raise GputopError("cannot-read", f"Cannot read {self._path}: {error}.") from None

    def _rows(self) -> Iterator[Row]:
        self._skipped.clear()
        layout, previous = self._given, ""
        for number, line in enumerate(self._lines(), start=1):
            if not line.strip(DELIMITERS + " \r\n"):
                continue
            try:
                if not line.endswith("\n") and _UNIT_AT_END.search(previous) and not _UNIT_AT_END.search(line):
                    raise ValueError("cut short")
                yield _row(line, layout)
                previous = line
            except (ValueError, csv.Error) as error:
                header = _header(line[:10_000].replace("\0", ""))
                if header:
                    layout = self._given or header
                elif not (self._given and number == 1):  # the author's own header
                    self._skipped[str(error)] += 1
                    self._first_skipped.setdefault(str(error), number)

    def _skips(self) -> list[str]:
        return [
            f"Skipped {count(lines, 'line')} {reason} (first: line {self._first_skipped[reason]:,})."
            for reason, lines in self._skipped.items()
        ]

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        devices: dict[int, Device] = {}
        time_s, shift_s, jumps = 0.0, 0.0, 0
        for number, sweep in enumerate(self._sweeps()):
            first = next(iter(sweep.values()))
            stamp_s = first.get("time_s", number * (self._hints.interval_s or 1)) + shift_s
            if stamp_s < time_s:  # summer time ended, or another run was appended
                shift_s, stamp_s, jumps = shift_s + time_s + 1 - stamp_s, time_s + 1, jumps + 1
            time_s = round(stamp_s, 3)
            gpus = tuple(self._gpu(index, sweep[index], devices) for index in sorted(sweep))
            if time_s > after_s:
                yield Sample(time_s, Host(driver=first.get("driver")), gpus)
        backwards = [f"The clock ran backwards {count(jumps, 'time')}; later rows were moved forward."] if jumps else []
        self.notes = [*self._assumptions, *self._skips(), *backwards]

    def end_s(self) -> float:
        return max(sample.time_s for sample in self.samples())

    def _sweeps(self) -> Iterator[dict[int, Row]]:
        """Rows by GPU index. A sweep ends when a GPU comes round again."""
        sweep: dict[int, Row] = {}
        indices: dict[str, int] = {}
        for number, row in enumerate(self._rows()):
            if self._identity in (None, "index"):
                index = row.get("index") or number % self._per_sweep
            else:
                index = indices.setdefault(row.get(self._identity, ""), len(indices))
            if index in sweep:
                yield sweep
                sweep = {}
            sweep[index] = row
        if sweep:
            yield sweep

    def _gpu(self, index: int, row: Row, devices: dict[int, Device]) -> Gpu:
        device = devices.get(index) or Device(index, name=self._hints.gpu_name)
        known = {
            field: row[field]
            for field in Device._fields[1:]
            if row.get(field) is not None and getattr(device, field) is None
        }
        devices[index] = device = device._replace(**known) if known else device
        if "lost" in row:
            return Gpu(device, status="lost")
        reading = Reading(**{field: row[field] for field in _MEASURES & row.keys()})
        return Gpu(device, reading, Health._make(map(row.get, Health._fields)))


def _row(line: str, layout: Layout | None) -> Row:
    if layout is None:
        raise ValueError("above the header")
    cells = _cells(line, layout.delimiter)
    while len(cells) > layout.width and not cells[-1].strip():
        cells.pop()
    if len(cells) < layout.width:
        raise ValueError(f"with fewer than {layout.width} columns")
    if len(cells) > layout.width:
        raise ValueError(f"with more than {layout.width} columns")
    row: Row = {"lost": True} if _LOST.search(line) else {}
    for position, column in layout.columns:
        try:
            row[column.field] = column.parse(" ".join(cells[position].split()))
        except ValueError:
            expected = "a time like 2026/01/31 23:59:59" if column.field == "time_s" else "a value of its kind"
            raise ValueError(f"where column {position + 1} is not {expected}") from None
    return row


def _rows_per_sweep(rows: Sequence[Row]) -> int:
    """nvidia-smi reads its GPUs within milliseconds of each other, and then rests."""
    times = [row["time_s"] for row in rows if "time_s" in row]
    pauses = [later - earlier for earlier, later in pairwise(times)]
    for size in range(2, MAX_GPUS + 1):
        if len(pauses) >= 2 * size:
            *within, between = (statistics.median(pauses[offset::size]) for offset in range(size))
            rests = pauses[size - 1 :: size]
            regular = sum(pause > SWEEP_CONTRAST * max(within) for pause in rests) >= 0.95 * len(rests)
            if (
                regular
                and between > 0
                and _are_distinct_gpus(rows, size, stamps_coarse=max(within) == 0 and between == 1)
            ):
                return size
    return 1


def _are_distinct_gpus(rows: Sequence[Row], size: int, stamps_coarse: bool) -> bool:
    """With whole-second stamps, one GPU read several times a second has the same rhythm, but the same memory too."""
    if not stamps_coarse:
        return True
    sweeps = [rows[start : start + size] for start in range(0, len(rows), size)]
    return statistics.mean(len({row.get("memory_used_bytes") for row in sweep}) > 1 for sweep in sweeps) > 0.5
