"""The table that plain `nvidia-smi` prints, once or with -l."""

import re
from collections.abc import Iterable, Iterator

from gputop.collectors.logs.cells import Memo, Row, row_of, whole
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.lines import HOST_LABEL, Batch, Ledger, is_blank, too_large
from gputop.collectors.logs.sweeps import (
    GPU_INSTANCE,
    MAX_GPUS,
    MAX_PROCESSES,
    PID,
    PROCESS_MEMORY,
    Builders,
    Format,
    Sweep,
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
    whole("gpu"),
    GPU_INSTANCE,
    whole("compute_instance"),
    COLUMNS["memory.used"],
    COLUMNS["memory.total"],
    whole("sms"),
]


def _meaning(line: str) -> tuple[str, Row]:
    """What kind of line of the table it is, and what it holds."""
    line = " ".join(line.split())
    if found := _BANNER.search(line):
        return "banner", row_of([(COLUMNS["driver_version"], found[1])]) | {"cuda": found[2]}
    if found := _LOAD.fullmatch(line):
        return "load", row_of(zip(_LOAD_COLUMNS, found.groups()))
    if found := _IDENTITY.fullmatch(line):
        return "identity", row_of(zip(_IDENTITY_COLUMNS, found.groups()))
    if found := _MIG_MODE.fullmatch(line):
        return "mode", row_of([(COLUMNS["mig.mode.current"], found[1])])
    if found := _INSTANCE.fullmatch(line):
        return "instance", row_of(zip(_INSTANCE_COLUMNS, found.groups()))
    if found := _PROCESS.fullmatch(line):
        row = row_of([(GPU_INSTANCE, found[2]), (PID, found[3]), (PROCESS_MEMORY, found[6])])
        return "process", row | {"gpu": int(found[1]), "type": found[4], "argv": (found[5],)}
    return "heading" if "rocesses:" in line else "border" if line.startswith("+-") else "frame", {}


class Frame:
    """One table."""

    def __init__(self, number: int, stamp_s: float | None, banner: Row) -> None:
        self.number, self.stamp_s, self.banner = number, stamp_s, banner
        self.gpus: dict[int, Row] = {}
        self.processes: list[Row] = []
        self.has_heading = self.is_closed = False  # its list of processes
        self._identity: Row = {}
        self._last: Row = {}

    def add(self, kind: str, row: Row) -> None:
        if kind == "identity":
            self._identity = row
        elif kind == "load" and self._identity.get("index") in range(MAX_GPUS + 1):  # one more, to be refused
            self._last = self.gpus[self._identity["index"]] = self._identity | row
            self._identity = {}
        elif kind == "mode":
            self._last |= row
        elif kind == "instance" and row["gpu"] in self.gpus:
            instances = self.gpus[row["gpu"]].setdefault("mig", [])
            instances[MAX_GPUS:] = [{field: value for field, value in row.items() if field != "gpu"}]
        elif kind == "process":
            self.processes[MAX_PROCESSES:] = [row]
        self.has_heading |= kind == "heading"
        self.is_closed |= self.has_heading and kind == "border"


class HostFrames:
    """Gathers one host's lines into tables."""

    def __init__(self) -> None:
        self._frame, self._before = Frame(1, None, {}), Frame(1, None, {})
        self._date_s: float | None = None
        self._number = 0

    def add(self, number: int, date_s: float | None, kind: str, row: Row) -> Frame | None:
        """Return the table before this line, if the line begins another."""
        frame, finished, self._number = self._frame, None, number
        if date_s is not None:
            self._date_s = date_s
        if kind == "banner" or (kind == "identity" and row["index"] in frame.gpus):
            if frame.gpus:
                finished = self._before = frame
            self._frame, self._date_s = Frame(number, self._date_s, row if kind == "banner" else frame.banner), None
        elif kind == "identity" and not frame.gpus and frame.stamp_s is None:
            frame.stamp_s, self._date_s = self._date_s, None
        self._frame.add(kind, row)
        return finished

    def finish(self, ledger: Ledger) -> Frame | None:
        """Return the last table, unless it is cut short."""
        frame, before = self._frame, self._before
        is_cut = not frame.is_closed and (before.is_closed or len(frame.gpus) < len(before.gpus))
        if is_cut or (frame.banner and not frame.gpus):
            lines = min(self._number - frame.number + 1, MAX_PROCESSES)
            ledger.skip("of a last table that is cut short", frame.number, lines)
            return None
        return frame if frame.gpus else None


class NvidiaSmiTable(Format):
    name = "nvidia-smi-table"
    mark = re.compile(r"\| ?NVIDIA-SMI |Pwr:Usage/Cap|MiB / {1,6}\d{1,6}MiB {1,6}\|")
    host_mark = re.compile(rf'(?m)^"?{HOST_LABEL.pattern}[^|\n]{{0,50}}\| ?NVIDIA-SMI ')

    def sweeps(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        builders = Builders(self, ledger)
        for label, frame in self._frames(batches, ledger):
            builder = builders.of(label)
            host = builder.host(frame.banner.get("driver"), frame.banner.get("cuda"))
            yield builder.sweep(frame.stamp_s, host, frame.gpus, frame.processes)

    def _lines(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[tuple[str | None, int, str, float | None]]:
        """Yield the lines of the tables, each with its host, its number and any date since that host's line before."""
        dates_s: dict[str | None, float] = {}  # by label
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                text, label = line.strip(' \t",;'), None  # a spreadsheet quotes and pads lines
                if not text.startswith(_EDGES) and len(text) <= MAX_WIDTH:
                    if found := HOST_LABEL.match(text + " "):
                        text, label = text[found.end() :], found[1]
                    found = _STAMPED.fullmatch(text)  # as by `ts`
                    if found and (date_s := self.times.read_line(found[1])) is not None:
                        text, dates_s[label] = found[2], date_s
                if text.startswith(_EDGES) and len(text) <= MAX_WIDTH:
                    yield label, number, text, dates_s.pop(label, None)
                elif (date_s := self.times.read_line(text)) is not None:
                    dates_s[label] = date_s
                elif not is_blank(text):
                    ledger.skip("outside the tables", number)

    def _frames(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[tuple[str | None, Frame]]:
        meanings = Memo(_meaning)
        hosts: dict[str | None, HostFrames] = {}
        for label, number, text, date_s in self._lines(batches, ledger):
            if label not in hosts:
                if len(hosts) > MAX_HOSTS:
                    raise too_large(ledger.name, number, f"over {MAX_HOSTS:,} hosts")
                hosts[label] = HostFrames()
            if finished := hosts[label].add(number, date_s, *meanings[text]):
                yield label, finished
        for label, frames in hosts.items():
            if last := frames.finish(ledger):
                yield label, last
