"""Read a file of scrapes of dcgm-exporter's /metrics page, one after another."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputop.collectors.logs.cells import BoundedCache, Row, looks_cut
from gputop.collectors.logs.dcgm import DCGM_COLUMNS
from gputop.collectors.logs.dcgm_rows import facts_of, new_xids, rows_of
from gputop.collectors.logs.lines import Batch, Diagnostics, is_blank
from gputop.collectors.logs.records import BuildersByHost, LogFormat, ProcessRecords, RawSample, RecordBuilder

MAX_LABELS_CHARS = 10_000
MAX_SERIES = 50_000  # of one scrape: 56 MIG instances with 100 metrics have a tenth of it
Key = tuple[str, int, int | None]  # a metric, a GPU and a MIG instance
_SERIES = re.compile(r"\s*([A-Za-z_:][\w:]*)(?:\{(.*)\})?[ \t]+([-+.\w]+)(?:[ \t]+(\d[\d.]*))?\s*")
_OF_A_POD = re.compile(r'\bpod(?:_name)?="[^"]')
_LABEL = re.compile(r'\b(\w+)="((?:[^"\\]|\\.)*)"?')


def _parse_labels(labels: str) -> Row:
    """Read the text between a series' braces into the host, GPU and MIG instance that it names."""
    return facts_of(_LABEL.findall(labels))


class Series(NamedTuple):
    """One line of a scrape, as the text of its labels and of its value."""

    labels: str
    value: str


class Scrape:
    """The series of one scrape of one host, with the number of its first line and its time, if that is known."""

    def __init__(self, number: int, timestamp_s: float | None) -> None:
        self.number, self.timestamp_s = number, timestamp_s
        self.series: dict[Key, Series] = {}


class DateLine(NamedTuple):
    """A line that `date` printed between two scrapes."""

    number: int = 0
    time_s: float | None = None


class HostScrapes:
    """Gathers one host's series into scrapes. A scrape ends at a date, or when a series comes round again."""

    def __init__(self, builder: RecordBuilder) -> None:
        self.builder = builder
        self.scrape, self.previous_scrape = Scrape(0, None), Scrape(0, None)
        self.xids: dict[int, int] = {}
        self._last_metric = ""

    def add(self, key: Key, series: Series, line_number: int, latest_date: DateLine) -> Scrape | None:
        """Add one line's series to the current scrape. If the line begins a new scrape, return the finished one.

        `key` is its metric, GPU and MIG instance. A new scrape begins after a line that `date` printed, or when a key
        comes again.
        """
        metric = key[0]
        finished = None
        same_key = self.scrape.series.get(key)
        # Pods that share a GPU each have the series, directly after one another and with different labels.
        comes_round_again = same_key is not None and (metric != self._last_metric or same_key.labels == series.labels)
        follows_date = latest_date.number > self.scrape.number
        if follows_date or comes_round_again:
            if self.scrape.series:
                finished = self.previous_scrape = self.scrape
            self.scrape = Scrape(line_number, latest_date.time_s if follows_date else None)
            same_key = None
        if same_key is None or _OF_A_POD.search(same_key.labels):  # the whole GPU's series wins over a pod's
            self.scrape.series[key] = series
        self._last_metric = metric
        return finished

    def seems_cut(self, key: Key, value: str) -> bool:
        """Return whether the file's last value seems cut short, compared with its series in the previous scrape."""
        return key in self.previous_scrape.series and looks_cut(value, [self.previous_scrape.series[key].value])

    def finish(self, diagnostics: Diagnostics) -> Scrape | None:
        """Return the last scrape, unless it lacks series that the one before had, which means that it was cut short."""
        if self.scrape.series.keys() < self.previous_scrape.series.keys():
            diagnostics.skip("of a last scrape that is cut short", self.scrape.number, len(self.scrape.series))
            return None
        return self.scrape if self.scrape.series else None


class DcgmExporter(LogFormat):
    """The format of dcgm-exporter's /metrics page."""

    name = "dcgm-exporter"
    signature = re.compile(r"DCGM_FI_\w{1,80}\{")
    host_pattern = re.compile(r'(?:Hostname|hostname)="([^"]{1,300})"')

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample, still with the log's own timestamp, for each scrape of each host."""
        parsed_labels = BoundedCache(_parse_labels, max_key_chars=MAX_LABELS_CHARS)
        for host, scrape in self._scrapes(batches, diagnostics, parsed_labels):
            rows = rows_of(
                (metric, DCGM_COLUMNS[metric], parsed_labels[labels], value)
                for (metric, _, _), (labels, value) in scrape.series.items()
            )
            if any(row.get("mig") and row["util_pct"] is not None for row in rows.values()):
                diagnostics.note("A MIG GPU has no utilization, so its instances' engine activity is shown instead.")
            host_record = host.builder.host(driver=next(iter(rows.values())).get("driver"))
            timestamp_s, _, gpus, _ = host.builder.raw_sample(scrape.timestamp_s, host_record, rows)
            events = tuple(new_xids(rows, host.xids, diagnostics.note))
            yield timestamp_s, host_record, gpus, ProcessRecords(events=events)

    def _series_lines(
        self, batches: Iterable[Batch], diagnostics: Diagnostics
    ) -> Iterator[tuple[int, re.Match[str], DateLine, bool]]:
        """Yield each known metric's line: its number, its match, the latest date, and whether it has no line end."""
        latest_date = DateLine()
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                match = _SERIES.fullmatch(line) if len(line) <= MAX_LABELS_CHARS else None
                if match:
                    if match[1] in DCGM_COLUMNS:
                        yield number, match, latest_date, batch.is_unterminated
                elif line.startswith(("# HELP", "# TYPE")) or is_blank(line):
                    continue
                elif (date_s := self.times.read_line(line)) is not None:
                    latest_date = DateLine(number, date_s)
                else:
                    diagnostics.skip("cut short" if batch.is_unterminated else "with no metric", number)

    def _scrapes(
        self, batches: Iterable[Batch], diagnostics: Diagnostics, parsed_labels: BoundedCache[str]
    ) -> Iterator[tuple[HostScrapes, Scrape]]:
        """Group the lines into scrapes, and yield each with its host as soon as it is complete."""
        builders = BuildersByHost(self, diagnostics)
        hosts: dict[str | None, HostScrapes] = {}
        host_name = None
        for number, match, latest_date, is_unterminated in self._series_lines(batches, diagnostics):
            metric, labels, value, timestamp = match.groups("")
            facts = parsed_labels[labels]  # the host, the GPU's index and the MIG instance
            host_name = facts.get("host") or host_name
            if host_name not in hosts:
                hosts[host_name] = HostScrapes(builders.of(host_name))
            host = hosts[host_name]
            if facts.get("index") is None or len(host.scrape.series) > MAX_SERIES:
                diagnostics.skip("of no GPU", number)
                continue
            key = metric, facts["index"], facts.get("gpu_instance")
            if is_unterminated and host.seems_cut(key, value):
                diagnostics.skip("cut short", number)
                continue
            if finished := host.add(key, Series(labels, value), number, latest_date):
                yield host, finished
            if timestamp and len(host.scrape.series) == 1:  # a scrape takes the timestamp of its first series
                host.scrape.timestamp_s = self.times.read(timestamp)
        for host in hosts.values():
            if last := host.finish(diagnostics):
                yield host, last
