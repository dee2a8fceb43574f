"""Scrapes of dcgm-exporter's /metrics, one after another."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputop.snapshot.importers.cells import Memo, Row, looks_cut
from gputop.snapshot.importers.dcgm import BY_METRIC
from gputop.snapshot.importers.dcgm_rows import facts_of, new_xids, rows_of
from gputop.snapshot.importers.lines import Batch, Ledger, is_blank
from gputop.snapshot.importers.sweeps import MAX_GPUS, Builder, Census, Format, Sweep

MAX_LABELS_CHARS = 10_000
MAX_SERIES = 50_000  # of one scrape: 56 MIG instances with 100 metrics have a tenth of it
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
        self.series: dict[tuple[str, int, int | None], Series] = {}  # by metric, GPU and MIG instance


class DcgmExporter(Format):
    name = "dcgm-exporter"
    mark = re.compile(r"DCGM_FI_\w{1,80}\{")

    def sweeps(self, batches: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        builder, labelled = Builder(self, ledger), Memo(_labelled, key_chars=MAX_LABELS_CHARS)
        xids: dict[int, int] = {}
        for scrape in self._scrapes(batches, ledger, builder, labelled):
            rows = rows_of(
                (metric, BY_METRIC[metric], labelled[labels], text)
                for (metric, _, _), (labels, text) in scrape.series.items()
            )
            first = next(iter(rows.values()))
            stamp_s, host, gpus, _ = builder.sweep(scrape.stamp_s, builder.host(driver=first.get("driver")), rows)
            yield stamp_s, host, gpus, Census(events=tuple(new_xids(rows, xids, ledger.say)))

    def _scrapes(
        self, batches: Iterable[Batch], ledger: Ledger, builder: Builder, labelled: Memo[str]
    ) -> Iterator[Scrape]:
        """A scrape ends at a date, or when a series comes round again."""
        scrape, before, last_metric = Scrape(1, None), Scrape(1, None), ""
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                found = _SERIES.fullmatch(line) if len(line) <= MAX_LABELS_CHARS else None
                if not found:
                    if line.startswith(("# HELP", "# TYPE")) or is_blank(line):
                        continue
                    if (date_s := self.times.read_line(line)) is None:
                        ledger.skip("cut short" if batch.is_open else "with no metric", number)
                        continue
                    if scrape.series:
                        yield (before := scrape)
                    scrape = Scrape(number, date_s)
                    continue
                metric, labels, value, stamp = found.groups("")
                if metric not in BY_METRIC:
                    continue
                facts = labelled[labels]
                if facts.get("index") is None or facts["index"] >= MAX_GPUS or len(scrape.series) > MAX_SERIES:
                    ledger.skip("of no GPU", number)
                    continue
                if builder.is_other_host(facts.get("host"), number):
                    continue
                key = metric, facts["index"], facts.get("gpu_instance")
                if batch.is_open and key in before.series and looks_cut(value, [before.series[key].value]):
                    ledger.skip("cut short", number)
                    continue
                # Pods that share a GPU each have the series, one after the other.
                if key in scrape.series and (metric != last_metric or scrape.series[key].labels == labels):
                    yield (before := scrape)
                    scrape = Scrape(number, None)
                if stamp and not scrape.series:
                    scrape.stamp_s = self.times.read(stamp)
                if key not in scrape.series or _OF_A_POD.search(scrape.series[key].labels):  # or it is the whole GPU's
                    scrape.series[key] = Series(labels, value)
                last_metric = metric
        if scrape.series.keys() < before.series.keys() and scrape.series:
            ledger.skip("of a last scrape that is cut short", scrape.number, len(scrape.series))
        elif scrape.series:
            yield scrape
