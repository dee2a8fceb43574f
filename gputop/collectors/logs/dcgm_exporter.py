"""Scrapes of dcgm-exporter's /metrics, one after another."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputop.collectors.logs.cells import Memo, Row, looks_cut
from gputop.collectors.logs.dcgm import BY_METRIC
from gputop.collectors.logs.dcgm_rows import facts_of, new_xids, rows_of
from gputop.collectors.logs.lines import Batch, Ledger, is_blank
from gputop.collectors.logs.sweeps import Builder, Builders, Census, Format, Sweep

MAX_LABELS_CHARS = 10_000
MAX_SERIES = 50_000  # of one scrape: 56 MIG instances with 100 metrics have a tenth of it
Key = tuple[str, int, int | None]  # a metric, a GPU and a MIG instance
_SERIES = re.compile(r"\s*([A-Za-z_:][\w:]*)(?:\{(.*)\})?[ \t]+([-+.\w]+)(?:[ \t]+(\d[\d.]*))?\s*")
_OF_A_POD = re.compile(r'\bpod(?:_name)?="[^"]')
_LABEL = re.compile(r'\b(\w+)="((?:[^"\\]|\\.)*)"?')


def _labelled(labels: str) -> Row:
    return facts_of(_LABEL.findall(labels))


class Series(NamedTuple):
    labels: str
    value: str


class Scrape:
    def __init__(self, number: int, stamp_s: float | None) -> None:
        self.number, self.stamp_s = number, stamp_s
        self.series: dict[Key, Series] = {}


class HostScrapes:
    """Gathers one host's series into scrapes. A scrape ends at a date, or when a series comes round again."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.scrape, self.before = Scrape(0, None), Scrape(0, None)
        self.xids: dict[int, int] = {}
        self._last_metric = ""

    def add(self, key: Key, series: Series, number: int, dated: Scrape) -> Scrape | None:
        """Return the scrape that this series ends, if any. `dated` has the line and the time of the latest date."""
        scrape, finished = self.scrape, None
        known = scrape.series.get(key)
        # Pods that share a GPU each have the series, one after the other.
        comes_round = known is not None and (key[0] != self._last_metric or known.labels == series.labels)
        if dated.number > scrape.number or comes_round:
            if scrape.series:
                finished = self.before = scrape
            scrape = self.scrape = Scrape(number, dated.stamp_s if dated.number > scrape.number else None)
        if key not in scrape.series or _OF_A_POD.search(scrape.series[key].labels):  # or it is the whole GPU's
            scrape.series[key] = series
        self._last_metric = key[0]
        return finished


class DcgmExporter(Format):
    name = "dcgm-exporter"
    mark = re.compile(r"DCGM_FI_\w{1,80}\{")
    host_mark = re.compile(r'(?:Hostname|hostname)="([^"]{1,300})"')

    def sweeps(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        labelled = Memo(_labelled, key_chars=MAX_LABELS_CHARS)
        for host, scrape in self._scrapes(batches, ledger, labelled):
            rows = rows_of(
                (metric, BY_METRIC[metric], labelled[labels], text)
                for (metric, _, _), (labels, text) in scrape.series.items()
            )
            facts = host.builder.host(driver=next(iter(rows.values())).get("driver"))
            stamp_s, _, gpus, _ = host.builder.sweep(scrape.stamp_s, facts, rows)
            yield stamp_s, facts, gpus, Census(events=tuple(new_xids(rows, host.xids, ledger.say)))

    def _scrapes(
        self, batches: Iterable[Batch], ledger: Ledger, labelled: Memo[str]
    ) -> Iterator[tuple[HostScrapes, Scrape]]:
        builders, dated, name = Builders(self, ledger), Scrape(0, None), None
        hosts: dict[str | None, HostScrapes] = {}
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                found = _SERIES.fullmatch(line) if len(line) <= MAX_LABELS_CHARS else None
                if not found:
                    if line.startswith(("# HELP", "# TYPE")) or is_blank(line):
                        continue
                    if (date_s := self.times.read_line(line)) is None:
                        ledger.skip("cut short" if batch.is_open else "with no metric", number)
                    else:
                        dated = Scrape(number, date_s)
                    continue
                metric, labels, value, stamp = found.groups("")
                if metric not in BY_METRIC:
                    continue
                facts = labelled[labels]
                name = facts.get("host") or name
                host = hosts.get(name) or hosts.setdefault(name, HostScrapes(builders.of(name)))
                if facts.get("index") is None or len(host.scrape.series) > MAX_SERIES:
                    ledger.skip("of no GPU", number)
                    continue
                key = metric, facts["index"], facts.get("gpu_instance")
                if batch.is_open and key in host.before.series and looks_cut(value, [host.before.series[key].value]):
                    ledger.skip("cut short", number)
                    continue
                if finished := host.add(key, Series(labels, value), number, dated):
                    yield host, finished
                if stamp and len(host.scrape.series) == 1:
                    host.scrape.stamp_s = self.times.read(stamp)
        for host in hosts.values():
            scrape = host.scrape
            if scrape.series.keys() < host.before.series.keys():
                ledger.skip("of a last scrape that is cut short", scrape.number, len(scrape.series))
            elif scrape.series:
                yield host, scrape
