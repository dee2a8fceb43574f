"""The base of the formats with a row for each GPU under a header. They are parsed by whole columns, for speed."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, pairwise, repeat
from operator import attrgetter
from typing import NamedTuple

from gputop import recovery
from gputop.collectors.logs.cells import LOST, PERCENT, REQUIRES_RESET, Column, is_unknown
from gputop.collectors.logs.lines import Batch, Diagnostics, batches
from gputop.collectors.logs.notation import BAD_CELL, CellReaders, NumberNotation
from gputop.collectors.logs.numbering import GPU_ID_FIELDS, MAX_UNNAMED_GPUS, GpuNumbering, GpuPattern, find_gpu_pattern
from gputop.collectors.logs.records import NO_PROCESSES, Block, BuildersByHost, LogFormat, RawSample, RecordBuilder
from gputop.collectors.logs.rows import MAX_ROW_CHARS, Cells, Layout, RowScanner, Table, by_host
from gputop.collectors.logs.totals import TotalsDetector
from gputop.errors import GputopError
from gputop.recording.recording import LogHints
from gputop.recording.source import Source
from gputop.samples import Gpu

FIRST_ROWS_READ = 1000


class PendingRows(NamedTuple):
    """Parsed rows that have not been grouped into samples yet, as three lists of the same length."""

    indices: list[int]
    timestamps: list[float | None]
    gpus: list[Gpu]

    def take_samples(self, gpu_order: list[int]) -> tuple[list[float | None], Iterable[tuple[Gpu, ...]]]:
        """Remove the rows of all complete samples, and return those samples' timestamps and GPUs.

        A sample is one row for each GPU, and `gpu_order` is the usual order of their indices. The last sample's rows
        are kept, since more of them may come.
        """
        gpu_count = len(gpu_order)
        end = (len(self.indices) - 1) // gpu_count * gpu_count  # where the last sample begins, if none lacks a row
        is_regular = self.indices[: end + 1] == sorted(gpu_order) * (end // gpu_count) + gpu_order[:1]
        if is_regular:  # every sample has every GPU in ascending order, so slices are enough
            timestamps = self.timestamps[:end:gpu_count]
            gpus: Iterable[tuple[Gpu, ...]] = zip(*(self.gpus[offset:end:gpu_count] for offset in range(gpu_count)))
        else:
            starts = self._sample_starts(gpu_order[0])
            end = starts[-1]
            timestamps = [self.timestamps[start] for start in starts[:-1]]
            gpus = [_sorted_by_index(self.gpus[start:stop]) for start, stop in pairwise(starts)]
        del self.indices[:end], self.timestamps[:end], self.gpus[:end]
        return timestamps, gpus

    def _sample_starts(self, first_gpu: int) -> list[int]:
        """Return the rows that begin a sample: those of the first GPU, or of a GPU that the sample already has."""
        starts = [0]
        for position, index in enumerate(self.indices[1:], 1):
            if index == first_gpu or index in self.indices[starts[-1] : position]:
                starts.append(position)
        return starts


def _sorted_by_index(gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
    return tuple(sorted(gpus, key=attrgetter("device.index")))


class RowOrder(NamedTuple):
    """How one host's rows follow each other."""

    pattern: GpuPattern
    gpus: list[int]  # the indices in one sample, in the log's order


class HostRows:
    """Groups one host's rows into raw samples, during one pass over a log."""

    def __init__(self, builder: RecordBuilder, order: RowOrder) -> None:
        self._builder, self._order = builder, order
        self._numbering = GpuNumbering(order.pattern)
        self._pending = PendingRows([], [], [])
        self._totals = TotalsDetector()
        self._host = builder.host()

    def add(self, block: Block) -> Iterator[RawSample]:
        """Add parsed rows, given as a column of values for each field, and return the samples that are now complete."""
        block["index"] = self._numbering.indices(block)
        driver = next(filter(None, block.get("driver", ())), None)
        self._host = self._builder.host(driver=driver)
        pending = self._pending
        pending.indices.extend(block["index"])
        pending.timestamps.extend(block.get("time_s") or block.get("date_s") or repeat(None, len(block["line"])))
        pending.gpus.extend(self._builder.gpus(block))
        self._totals.add(block)
        timestamps, gpus = pending.take_samples(self._order.gpus)
        return zip(timestamps, repeat(self._host), gpus, repeat(NO_PROCESSES))

    def finish(self, diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield the last raw sample of the log, without a final row of totals that a spreadsheet may have added."""
        if self._totals.last_row_is_totals:
            diagnostics.skip("of totals", self._totals.last_line)
            self._pending.gpus.pop()
        if self._pending.gpus:
            yield self._pending.timestamps[0], self._host, _sorted_by_index(self._pending.gpus), NO_PROCESSES


class TabularFormat(LogFormat):
    """A format whose log has headers, and under them a row for each GPU in each sample."""

    has_given_columns = False  # whether --columns names the columns, whatever the headers say

    def __init__(self, source: Source, hints: LogHints, head: Sequence[Batch]) -> None:
        """Find the first header, and learn from the first rows how the log writes its numbers and times."""
        super().__init__(source, hints, head)
        self.layout = self.first_layout([line for batch in head for line in batch.lines if len(line) <= MAX_ROW_CHARS])
        self._numbers = NumberNotation({}, {})
        self._ignored_fields: set[str] = set()  # time or GPU id columns that are ignored, because they say nothing
        self._orders: dict[str | None, RowOrder] = {}  # by host
        if table := _first_rows(RowScanner(self, Diagnostics(source.name)).tables(head)):
            self.check(table)
            self._learn_from_first_rows(table)

    @abstractmethod
    def header(self, line: str) -> Layout | None:
        """Return the layout that the line describes, or None if it is not a header."""

    def first_layout(self, lines: Sequence[str]) -> Layout:
        """Return the layout of the first header among these lines, or raise an error if there is none."""
        layout = next(filter(None, map(self.header, filter(self.signature.search, lines))), None)
        if layout is None:
            raise GputopError("bad-file", f"{self.source.name} has no column that gputop reads, such as utilization.")
        return layout

    def check(self, table: Table) -> None:
        """Inspect the first rows before they are parsed. A subclass may add notes or raise an error."""

    def is_decoration(self, line: str) -> bool:
        """Return whether the line is a normal part of the format that is neither a header nor a row."""
        return False

    def split_again(self, line: str, layout: Layout) -> Cells | None:
        """Try another way to split a line that gave the wrong number of cells. Return None if there is none."""
        return None

    def _learn_from_first_rows(self, table: Table) -> None:
        """Learn from the first rows which columns to ignore, how times and numbers are written, and the GPUs' order."""
        cells = table.cells()
        self._ignored_fields = {
            field for field in (*GPU_ID_FIELDS, "time_s") if field in cells and all(map(is_unknown, cells[field]))
        }
        index_counts_rows = len(set(cells.get("index", ()))) == len(table.rows) > MAX_UNNAMED_GPUS
        if index_counts_rows:  # as pandas writes it
            self._ignored_fields.add("index")
            self.notes.append("No index in the log comes twice, so that column is taken to count rows and not GPUs.")
        self.times.learn_form(cells.get("time_s", ()))
        self._learn_number_notation(cells, {field: table.layout.columns[field][1] for field in cells})
        if "host" not in cells:
            self._orders[None] = self._order_in(table)

    def _learn_number_notation(self, cells: dict[str, Sequence[str]], columns: dict[str, Column]) -> None:
        """Learn the log's thousands separators, and whether its percentages are written as fractions."""
        self._numbers = NumberNotation(cells, columns)
        percent_fields = [field for field, column in columns.items() if column.units in (PERCENT, {**PERCENT, "": 1})]
        if percent_fields:
            first_cells = [cells[field] for field in percent_fields]
            self._numbers.detect_fractions(percent_fields, chain(first_cells, self._distinct_cells(percent_fields)))
        self.notes += self._numbers.notes

    def _order_of(self, host_name: str | None, first_table: Table) -> RowOrder:
        """Return how a host's rows are told apart by GPU and ordered, working it out on first use.

        This is done for each host, because hosts may have different numbers of GPUs.
        """
        if host_name not in self._orders:
            gpu_id_fields = (first_table.layout.columns.keys() & GPU_ID_FIELDS) - self._ignored_fields
            if not gpu_id_fields:  # without an index, UUID or bus id, it takes many rows to tell the GPUs apart
                host_tables = (table for name, table in by_host(self._tables()) if name == host_name)
                first_table = _first_rows(host_tables) or first_table
            self._orders[host_name] = self._order_in(first_table)
        return self._orders[host_name]

    def _order_in(self, table: Table) -> RowOrder:
        """Work out from one host's rows how its GPUs are told apart, and in which order a sample lists them."""
        diagnostics = Diagnostics(self.source.name)
        block = self._parse_table(table, CellReaders(self._numbers, diagnostics), diagnostics)
        pattern = find_gpu_pattern(block, sorted(table.starts))
        self.notes += [note for note in pattern.notes if note not in self.notes]
        indices = GpuNumbering(pattern).indices(block) or [0]
        gpus = list(dict.fromkeys(indices))
        mostly_ascends = sum(later > earlier for earlier, later in pairwise(indices)) >= len(indices) / 2 - 1
        if mostly_ascends and len(gpus) > 2:  # the log may begin in the middle of a sample
            gpus.sort()
        return RowOrder(pattern, gpus)

    def _tables(self) -> Iterator[Table]:
        """Yield the rows of the whole file, in a pass of their own."""
        diagnostics = Diagnostics(self.source.name)
        for table in RowScanner(self, diagnostics).tables(batches(self.source, diagnostics, wait=False)):
            diagnostics.skipped_in_a_row = 0
            yield table

    def _distinct_cells(self, fields: Sequence[str]) -> Iterator[set[str]]:
        """Read through the whole file, and yield the distinct cells that these fields have in each part of it."""
        for table in self._tables():
            positions = [position for field, (position, _) in table.layout.columns.items() if field in fields]
            yield {row[position] for position in positions for row in table.rows}

    def host_names(self) -> Iterator[str | None]:
        """Yield the names in the log's hostname column, with repeats, or nothing if it has no such column."""
        if "host" in self.layout.columns:
            yield from (name for name, _ in by_host(self._tables()))

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Parse the rows, and yield each host's samples of all its GPUs, still with the log's own timestamps."""
        builders, readers = BuildersByHost(self, diagnostics), CellReaders(self._numbers, diagnostics)
        hosts: dict[str | None, HostRows] = {}
        for name, table in by_host(RowScanner(self, diagnostics).tables(batches)):
            block = self._parse_table(table, readers, diagnostics)
            if block["line"]:  # the line numbers of the rows that could be parsed
                diagnostics.skipped_in_a_row = 0
                if name not in hosts:
                    hosts[name] = HostRows(builders.of(name), self._order_of(name, table))
                yield from hosts[name].add(block)
        for host in hosts.values():
            yield from host.finish(diagnostics)

    def _parse_table(self, table: Table, readers: CellReaders, diagnostics: Diagnostics) -> Block:
        """Parse a table into a column of values for each field. Rows with a bad cell are skipped."""
        cells = table.cells()
        block, bad_fields = self._parse_columns(table, cells, readers)
        if table.starts:  # the rows that follow a header or a date line, with that date
            block["date_s"] = list(map(table.starts.get, range(len(table.rows))))
        if readers.saw_lost_gpu:
            _mark_lost_gpus(block, table)
        if not bad_fields:
            return block
        for row, field in sorted(bad_fields.items()):
            position, _ = table.layout.columns[field]
            expected = "a time like 2026/01/31 23:59:59" if field == "time_s" else "a value of its kind"
            reason = f"where column {position + 1} is not {expected}"
            diagnostics.skip(reason, table.numbers[row], example=cells[field][row].strip())
        is_good_row = [row not in bad_fields for row in range(len(table.rows))]
        return {field: list(compress(values, is_good_row)) for field, values in block.items()}

    def _parse_columns(
        self, table: Table, cells: dict[str, Sequence[str]], readers: CellReaders
    ) -> tuple[Block, dict[int, str]]:
        """Return the values of each field, and for each row that has bad cells, the field of the leftmost one."""
        columns = table.layout.columns
        block: Block = {"line": table.numbers}
        bad_fields: dict[int, str] = {}
        # Going from right to left lets the leftmost bad cell of a row overwrite the others.
        right_to_left = sorted(cells.keys() - self._ignored_fields, key=lambda field: columns[field][0], reverse=True)
        for field in right_to_left:
            position, column = columns[field]
            if field == "time_s":
                values, bad_value = self.times.read_all(cells[field]), None
            else:
                values, bad_value = readers.read(column, table.layout.headings[position], cells[field]), BAD_CELL
            may_have_bad_cells = field == "time_s" or field in readers.failed
            if may_have_bad_cells and bad_value in values:
                bad_fields |= {row: field for row, value in enumerate(values) if value is bad_value}
            block[field] = values
        return block, bad_fields


def _mark_lost_gpus(block: Block, table: Table) -> None:
    """Set the status and the recovery action of the rows that say that their GPU is lost or needs a reset."""
    lines = list(map("".join, table.rows))
    stated_actions = block.get("recovery_action") or repeat(None)
    block["status"] = ["lost" if LOST.search(line) else None for line in lines]
    block["recovery_action"] = [
        action or (recovery.RESET if REQUIRES_RESET in line else None) for action, line in zip(stated_actions, lines)
    ]


def _first_rows(tables: Iterator[Table]) -> Table | None:
    """Join the first tables into one, until it has FIRST_ROWS_READ rows or the layout changes."""
    joined = next(tables, None)
    while joined and len(joined.rows) < FIRST_ROWS_READ:
        table = next(tables, None)
        if table is None or table.layout is not joined.layout:
            break
        joined.starts.update({len(joined.rows) + row: date_s for row, date_s in table.starts.items()})
        joined.rows.extend(table.rows)
        joined.numbers.extend(table.numbers)
    return joined
