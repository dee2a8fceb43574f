"""Logs with a row for each GPU under a header. Rows are parsed a batch at a time, column by column, for speed."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, pairwise, repeat
from operator import attrgetter
from typing import NamedTuple

from gputop import recovery
from gputop.collectors.logs.cells import LOST, PERCENT, REQUIRES_RESET, is_unknown
from gputop.collectors.logs.lines import Batch, Ledger, batches
from gputop.collectors.logs.notation import BAD, Numbers, Readers
from gputop.collectors.logs.numbering import IDENTITIES, MAX_UNNAMED_GPUS, Numbering, Rhythm, rhythm_of
from gputop.collectors.logs.rows import MAX_ROW_CHARS, Cells, Layout, Scanner, Table, by_host
from gputop.collectors.logs.sweeps import NO_CENSUS, Block, Builder, Builders, Format, Sweep
from gputop.collectors.logs.totals import Sums
from gputop.errors import GputopError
from gputop.recording.recording import LogHints
from gputop.recording.source import Source
from gputop.samples import Gpu

ROWS_SURVEYED = 1000


class Rows(NamedTuple):
    """Those that are not yet part of a sweep."""

    indices: list[int]
    stamps: list[float | None]
    gpus: list[Gpu]

    def take_sweeps(self, usual: list[int]) -> tuple[list[float | None], Iterable[tuple[Gpu, ...]]]:
        """A sweep ends when the first GPU, or any other, comes round again. The last may have more to come."""
        size = len(usual)
        end = (len(self.indices) - 1) // size * size
        if self.indices[: end + 1] == sorted(usual) * (end // size) + usual[:1]:
            stamps = self.stamps[:end:size]
            sweeps: Iterable[tuple[Gpu, ...]] = zip(*(self.gpus[at:end:size] for at in range(size)))
        else:
            starts = [0]
            for at, index in enumerate(self.indices):
                if at and (index == usual[0] or index in self.indices[starts[-1] : at]):
                    starts.append(at)
            end, stamps = starts[-1], [self.stamps[at] for at in starts[:-1]]
            sweeps = [_by_index(self.gpus[start:stop]) for start, stop in pairwise(starts)]
        del self.indices[:end], self.stamps[:end], self.gpus[:end]
        return stamps, sweeps


def _by_index(gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
    return tuple(sorted(gpus, key=attrgetter("device.index")))


class RowOrder(NamedTuple):
    """How one host's rows follow each other."""

    rhythm: Rhythm
    gpus: list[int]  # of a sweep, in the log's order


class HostRows:
    """Turns one host's rows into sweeps, during one pass."""

    def __init__(self, builder: Builder, order: RowOrder) -> None:
        self._builder, self._order = builder, order
        self._numbering, self._held, self._sums = Numbering(order.rhythm), Rows([], [], []), Sums()
        self._host = builder.host()

    def add(self, block: Block) -> Iterator[Sweep]:
        held = self._held
        block["index"] = self._numbering.indices(block)
        self._host = self._builder.host(driver=next(filter(None, block.get("driver", ())), None))
        held.indices.extend(block["index"])
        held.stamps.extend(block.get("time_s") or block.get("date_s") or repeat(None, len(block["line"])))
        held.gpus.extend(self._builder.gpus(block))
        self._sums.add(block)
        stamps, gpus = held.take_sweeps(self._order.gpus)
        return zip(stamps, repeat(self._host), gpus, repeat(NO_CENSUS))

    def finish(self, ledger: Ledger) -> Iterator[Sweep]:
        if self._sums.end_the_log:
            ledger.skip("of totals", self._sums.last_line)
            self._held.gpus.pop()
        if self._held.gpus:
            yield self._held.stamps[0], self._host, _by_index(self._held.gpus), NO_CENSUS


class Tabular(Format):
    is_given = False

    def __init__(self, source: Source, hints: LogHints, head: Sequence[Batch]) -> None:
        super().__init__(source, hints, head)
        self.layout = self.first_layout([line for batch in head for line in batch.lines if len(line) <= MAX_ROW_CHARS])
        self._numbers = Numbers({}, {})
        self._empty: set[str] = set()  # fields that would be needed in every row, if the log had them in any
        self._orders: dict[str | None, RowOrder] = {}  # by host
        if table := _first_rows(Scanner(self, Ledger(source.name)).tables(head)):
            self.check(table)
            self._survey(table)

    @abstractmethod
    def header(self, line: str) -> Layout | None: ...

    def first_layout(self, lines: Sequence[str]) -> Layout:
        layout = next(filter(None, map(self.header, filter(self.mark.search, lines))), None)
        if layout is None:
            raise GputopError("bad-file", f"{self.source.name} has no column that gputop reads, such as utilization.")
        return layout

    def check(self, table: Table) -> None:
        """Sees the first rows before they are read."""

    def is_furniture(self, line: str) -> bool:
        """A line that the format has beside its headers and rows."""
        return False

    def mended(self, line: str, layout: Layout) -> Cells | None:
        """The cells of a line that seems to have too many or too few."""
        return None

    def _survey(self, table: Table) -> None:
        cells = table.cells()
        columns = {field: table.layout.columns[field][1] for field in cells}
        self._empty = {field for field in (*IDENTITIES, "time_s") if all(map(is_unknown, cells.get(field, "?")))}
        if len(set(cells.get("index", ()))) == len(table.rows) > MAX_UNNAMED_GPUS:  # as pandas numbers rows
            self._empty.add("index")
            self.notes.append("No index in the log comes twice, so that column is taken to count rows and not GPUs.")
        self.times.survey(cells.get("time_s", ()))
        self._numbers = Numbers(cells, columns)
        if percents := [field for field, column in columns.items() if column.units in (PERCENT, {**PERCENT, "": 1})]:
            self._numbers.look_for_fractions(percents, chain(map(cells.__getitem__, percents), self._all(percents)))
        self.notes += self._numbers.notes
        if "host" not in cells:
            self._orders[None] = self._order_in(table)

    def _order_of(self, host_name: str | None, first: Table) -> RowOrder:
        """Hosts may have different numbers of GPUs. Where no column names the GPU, it takes many rows to tell."""
        if host_name not in self._orders:
            if not (first.layout.columns.keys() & IDENTITIES) - self._empty:
                first = _first_rows(table for name, table in by_host(self._tables()) if name == host_name) or first
            self._orders[host_name] = self._order_in(first)
        return self._orders[host_name]

    def _order_in(self, table: Table) -> RowOrder:
        ledger = Ledger(self.source.name)
        block = self._block(table, Readers(self._numbers, ledger), ledger)
        rhythm = rhythm_of(block, sorted(table.starts))
        self.notes += [note for note in rhythm.notes if note not in self.notes]
        indices = Numbering(rhythm).indices(block) or [0]
        rising = sum(later > earlier for earlier, later in pairwise(indices)) >= len(indices) / 2 - 1
        gpus = sorted(set(indices)) if rising and len(set(indices)) > 2 else list(dict.fromkeys(indices))
        return RowOrder(rhythm, gpus)

    def _tables(self) -> Iterator[Table]:
        """Yield the rows of the whole file, in a pass of their own."""
        ledger = Ledger(self.source.name)
        for table in Scanner(self, ledger).tables(batches(self.source, ledger, wait=False)):
            ledger.barren_lines = 0
            yield table

    def _all(self, fields: Sequence[str]) -> Iterator[set[str]]:
        """The distinct cells of these columns, all through the file."""
        for layout, rows, _, _ in self._tables():
            yield {row[at] for field, (at, _) in layout.columns.items() if field in fields for row in rows}

    def host_names(self) -> Iterator[str | None]:
        if "host" in self.layout.columns:
            yield from (name for name, _ in by_host(self._tables()))

    def sweeps(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        builders, readers = Builders(self, ledger), Readers(self._numbers, ledger)
        hosts: dict[str | None, HostRows] = {}
        for name, table in by_host(Scanner(self, ledger).tables(batches)):
            block = self._block(table, readers, ledger)
            if block["line"]:
                ledger.barren_lines = 0
                if name not in hosts:
                    hosts[name] = HostRows(builders.of(name), self._order_of(name, table))
                yield from hosts[name].add(block)
        for host in hosts.values():
            yield from host.finish(ledger)

    def _block(self, table: Table, readers: Readers, ledger: Ledger) -> Block:
        cells, columns = table.cells(), table.layout.columns
        block: Block = {"line": table.numbers}
        unfit: dict[int, str] = {}  # by row: its first field that is wrong
        for field in sorted(cells.keys() - self._empty, key=lambda field: -columns[field][0]):
            at, column = columns[field]
            if field == "time_s":
                values, bad = self.times.read_all(cells[field]), None
            else:
                values, bad = readers.read(column, table.layout.headings[at], cells[field]), BAD
            if (bad is None or field in readers.failed) and bad in values:
                unfit |= {row: field for row, value in enumerate(values) if value is bad}
            block[field] = values
        if table.starts:
            block["date_s"] = list(map(table.starts.get, range(len(table.rows))))
        if readers.saw_lost:
            lines, stated = list(map("".join, table.rows)), block.get("recovery_action") or repeat(None)
            block["absence"] = ["lost" if LOST.search(line) else None for line in lines]
            block["recovery_action"] = [
                action or (recovery.RESET if REQUIRES_RESET in line else None) for action, line in zip(stated, lines)
            ]
        for row, field in sorted(unfit.items()):
            expected = "a time like 2026/01/31 23:59:59" if field == "time_s" else "a value of its kind"
            reason = f"where column {columns[field][0] + 1} is not {expected}"
            ledger.skip(reason, table.numbers[row], example=cells[field][row].strip())
        if not unfit:
            return block
        kept = [row not in unfit for row in range(len(table.rows))]
        return {field: list(compress(values, kept)) for field, values in block.items()}


def _first_rows(tables: Iterator[Table]) -> Table | None:
    first = next(tables, None)
    while first and len(first.rows) < ROWS_SURVEYED and (table := next(tables, None)) and table.layout is first.layout:
        first.starts.update({len(first.rows) + row: date_s for row, date_s in table.starts.items()})
        first.rows.extend(table.rows)
        first.numbers.extend(table.numbers)
    return first
