"""Read the tables that plain `nvidia-smi` prints, once or with -l."""

import re
from collections.abc import Iterable, Iterator

from gputop.collectors.logs.cells import BoundedCache, Row, integer_column, row_of
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.lines import HOST_LABEL, Batch, Diagnostics, is_blank, too_large
from gputop.collectors.logs.records import (
    GPU_INSTANCE,
    MAX_GPUS,
    MAX_PROCESSES,
    PID,
    PROCESS_MEMORY,
    BuildersByHost,
    LogFormat,
    RawSample,
)
from gputop.recording.snapshot.fleet import MAX_HOSTS

MAX_WIDTH = 200  # the widest table has 91 characters
_BANNER = re.compile(r"NVIDIA-SMI .*(?:Driver|KMD) Version: (\S+)(?: CUDA (?:UMD )?Version: ([\d.]+))?")
# Each is matched against a line in which every run of spaces is one space.
_IDENTITY = re.compile(r"\| ?(\d+) (.+?)(?: (?:On|Off|N/A|ERR!|WDDM|TCC|MCDM))? ?\| ?(\S+) \S+ ?\| ?(\S*) ?\|")
_LOAD = re.compile(r"\| ?(\S+) (\S+) (\S+) (\S+) ?/ (\S+) ?\| ?(?:(\S+) ?/ (\S+)|[^|]*?) ?\| ?(\S+) [^|]*\|")
_MIG_MODE = re.compile(r"\| \| \| (Enabled|Disabled)\*? \|")
_INSTANCE = re.compile(r"\| ?(\d+) (\d+) (\d+) \d+ \| ?(\S+) ?/ (\S+) \| ?(\d+) .*")
_PROCESS = re.compile(r"\| ?(\d+) (?:(\d+|N/A) (?:\d+|N/A) )?(\d+) (?:([CGM](?:\+[CG])?) )?(.+) (\d+MiB|N/A) ?\|")
_STAMPED = re.compile(r"([^|]{8,40}?)\s+(\|.*\||\+-.*\+)")
_EDGES = ("|", "+-")
_LOAD_COLUMNS = [
    COLUMNS[name]
    for name in (
        *("fan.speed", "temperature.gpu", "pstate", "power.draw", "power.limit"),
        *("memory.used", "memory.total", "utilization.gpu"),
    )
]
_IDENTITY_COLUMNS = [COLUMNS[name] for name in ("index", "name", "pci.bus_id", "ecc.errors.uncorrected.volatile.total")]
_INSTANCE_COLUMNS = [
    integer_column("gpu"),
    GPU_INSTANCE,
    integer_column("compute_instance"),
    COLUMNS["memory.used"],
    COLUMNS["memory.total"],
    integer_column("sms"),
]


def _parse_line(line: str) -> tuple[str, Row]:
    """Return which kind of line of nvidia-smi's table this is, and the values in it."""
    line = " ".join(line.split())
    if match := _BANNER.search(line):
        return "banner", row_of([(COLUMNS["driver_version"], match[1])]) | {"cuda": match[2]}
    if match := _LOAD.fullmatch(line):
        return "load", row_of(zip(_LOAD_COLUMNS, match.groups()))
    if match := _IDENTITY.fullmatch(line):
        return "identity", row_of(zip(_IDENTITY_COLUMNS, match.groups()))
    if match := _MIG_MODE.fullmatch(line):
        return "mode", row_of([(COLUMNS["mig.mode.current"], match[1])])
    if match := _INSTANCE.fullmatch(line):
        return "instance", row_of(zip(_INSTANCE_COLUMNS, match.groups()))
    if match := _PROCESS.fullmatch(line):
        row = row_of([(GPU_INSTANCE, match[2]), (PID, match[3]), (PROCESS_MEMORY, match[6])])
        return "process", row | {"gpu": int(match[1]), "type": match[4], "argv": (match[5],)}
    if "rocesses:" in line:  # "Processes:", or "Compute processes:" in old drivers
        return "heading", {}
    return "border" if line.startswith("+-") else "other", {}


class SmiTable:
    """What one printed table says of the GPUs and their processes."""

    def __init__(self, number: int, timestamp_s: float | None, banner: Row) -> None:
        self.number, self.timestamp_s, self.banner = number, timestamp_s, banner
        self.gpus: dict[int, Row] = {}
        self.processes: list[Row] = []
        self._has_process_heading = False
        self.is_closed = False  # a border has followed the heading of the process list
        self._identity: Row = {}  # from a GPU's first line, until its second line comes
        self._latest_gpu: Row = {}

    def add(self, kind: str, row: Row) -> None:
        """Add the values of one line of nvidia-smi's table.

        `kind` comes from `_parse_line`. A GPU has an "identity" line with its index and name, a "load" line with its
        readings, and perhaps a MIG "mode" line. The "heading" is that of the process list.
        """
        if kind == "identity":
            self._identity = row
        # One GPU over the limit is kept, so that the log is later refused instead of losing GPUs silently.
        elif kind == "load" and self._identity.get("index") in range(MAX_GPUS + 1):
            self._latest_gpu = self.gpus[self._identity["index"]] = self._identity | row
            self._identity = {}
        elif kind == "mode":
            self._latest_gpu |= row
        elif kind == "instance" and row["gpu"] in self.gpus:
            instances = self.gpus[row["gpu"]].setdefault("mig", [])
            if len(instances) < MAX_GPUS:
                instances.append({field: value for field, value in row.items() if field != "gpu"})
        elif kind == "process" and len(self.processes) < MAX_PROCESSES:
            self.processes.append(row)
        elif kind == "heading":
            self._has_process_heading = True
        elif kind == "border" and self._has_process_heading:
            self.is_closed = True


class HostTables:
    """Gathers one host's lines into tables."""

    def __init__(self) -> None:
        self._table, self._previous_table = SmiTable(1, None, {}), SmiTable(1, None, {})
        self._date_s: float | None = None
        self._last_line_number = 0

    def add(self, number: int, date_s: float | None, kind: str, row: Row) -> SmiTable | None:
        """Add one line of nvidia-smi's output. If the line begins a new table, return the finished one.

        `date_s` is any date that was printed before the line. A table begins at a "banner" line, which has the driver's
        version, or when an "identity" line names a GPU that the current table already has.
        """
        self._last_line_number = number
        table, finished = self._table, None
        if date_s is not None:
            self._date_s = date_s
        repeats_a_gpu = kind == "identity" and row["index"] in table.gpus  # a new table without its banner
        if kind == "banner" or repeats_a_gpu:
            if table.gpus:
                finished = self._previous_table = table
            self._table = SmiTable(number, self._date_s, row if kind == "banner" else table.banner)
            self._date_s = None
        elif kind == "identity" and not table.gpus and table.timestamp_s is None:
            table.timestamp_s, self._date_s = self._date_s, None
        self._table.add(kind, row)
        return finished

    def finish(self, diagnostics: Diagnostics) -> SmiTable | None:
        """Return the last table, or None if it has no GPUs or is cut short.

        It is cut short if it lacks its closing border, and the previous table had one or had more GPUs.
        """
        table, previous = self._table, self._previous_table
        is_cut = not table.is_closed and (previous.is_closed or len(table.gpus) < len(previous.gpus))
        if is_cut or (table.banner and not table.gpus):
            lines = min(self._last_line_number - table.number + 1, MAX_PROCESSES)
            diagnostics.skip("of a last table that is cut short", table.number, lines)
            return None
        return table if table.gpus else None


class NvidiaSmiTable(LogFormat):
    """The format of plain `nvidia-smi`."""

    name = "nvidia-smi-table"
    signature = re.compile(r"\| ?NVIDIA-SMI |Pwr:Usage/Cap|MiB / {1,6}\d{1,6}MiB {1,6}\|")
    host_pattern = re.compile(rf'(?m)^"?{HOST_LABEL.pattern}[^|\n]{{0,50}}\| ?NVIDIA-SMI ')

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample, still with the log's own timestamp, for each table that nvidia-smi printed."""
        builders = BuildersByHost(self, diagnostics)
        for host_name, table in self._tables(batches, diagnostics):
            builder = builders.of(host_name)
            host = builder.host(table.banner.get("driver"), table.banner.get("cuda"))
            yield builder.raw_sample(table.timestamp_s, host, table.gpus, table.processes)

    def _lines(
        self, batches: Iterable[Batch], diagnostics: Diagnostics
    ) -> Iterator[tuple[str | None, int, str, float | None]]:
        """Yield each line of the tables as its host, its number, its text, and any date since that host's last line."""
        dates_s: dict[str | None, float] = {}  # by host
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                text, host = line.strip(' \t",;'), None  # a spreadsheet quotes and pads lines
                if not text.startswith(_EDGES) and len(text) <= MAX_WIDTH:
                    host, date_s, text = self._split_prefix(text)
                    if date_s is not None:
                        dates_s[host] = date_s
                if text.startswith(_EDGES) and len(text) <= MAX_WIDTH:
                    yield host, number, text, dates_s.pop(host, None)
                elif (date_s := self.times.read_line(text)) is not None:
                    dates_s[host] = date_s
                elif not is_blank(text):
                    diagnostics.skip("outside the tables", number)

    def _split_prefix(self, text: str) -> tuple[str | None, float | None, str]:
        """Return the host name and the time that tools such as pdsh and `ts` put before a line, and the rest of it."""
        host = None
        if labelled := HOST_LABEL.match(text + " "):
            host, text = labelled[1], text[labelled.end() :]
        stamped = _STAMPED.fullmatch(text)
        if stamped and (date_s := self.times.read_line(stamped[1])) is not None:
            return host, date_s, stamped[2]
        return host, None, text

    def _tables(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[tuple[str | None, SmiTable]]:
        """Group the lines into tables, and yield each with its host's name as soon as it is complete."""
        parsed_lines = BoundedCache(_parse_line)
        hosts: dict[str | None, HostTables] = {}
        for host_name, number, text, date_s in self._lines(batches, diagnostics):
            if host_name not in hosts:
                if len(hosts) > MAX_HOSTS:
                    raise too_large(diagnostics.name, number, f"over {MAX_HOSTS:,} hosts")
                hosts[host_name] = HostTables()
            if finished := hosts[host_name].add(number, date_s, *parsed_lines[text]):
                yield host_name, finished
        for host_name, tables in hosts.items():
            if last := tables.finish(diagnostics):
                yield host_name, last
