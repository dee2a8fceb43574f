"""Scrapes of dcgm-exporter's /metrics, one after another."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gputop.samples import Event
from gputop.snapshot.importers.cells import Memo, Row, looks_cut, row_of, whole, word
from gputop.snapshot.importers.columns import COLUMNS
from gputop.snapshot.importers.dcgm import BY_METRIC
from gputop.snapshot.importers.lines import Batch, Ledger, is_blank
from gputop.snapshot.importers.sweeps import GPU_INSTANCE, MAX_GPUS, Builder, Census, Format, Sweep

MAX_LABELS_CHARS = 10_000
MAX_SERIES = 50_000  # of one scrape: 56 MIG instances with 100 metrics have a tenth of it
_SERIES = re.compile(r"\s*([A-Za-z_:][\w:]*)(?:\{(.*)\})?[ \t]+([-+.\w]+)(?:[ \t]+(\d[\d.]*))?\s*")
_LABEL = re.compile(r'\b(\w+)="((?:[^"\\]|\\.)*)"?')
_LABELS = {
    "gpu": COLUMNS["index"],
    "uuid": COLUMNS["uuid"],
    "modelname": COLUMNS["name"],
    "pci_bus_id": COLUMNS["pci.bus_id"],
    "hostname": COLUMNS["hostname"],
    "dcgm_fi_driver_version": COLUMNS["driver_version"],
    "gpu_i_id": GPU_INSTANCE,
    "gpu_i_profile": word("profile"),
    "err_code": whole("last_xid"),
}
_MEMORY_PARTS = ("memory_used_bytes", "memory_free_bytes", "memory_reserved_bytes")


def _labelled(labels: str) -> Row:
    pairs = _LABEL.findall(labels)
    return row_of((_LABELS[name.lower()], value) for name, value in pairs if name.lower() in _LABELS)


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
            rows = _rows(scrape, labelled)
            first = next(iter(rows.values()))
            stamp_s, host, gpus, _ = builder.sweep(scrape.stamp_s, builder.host(driver=first.get("driver")), rows)
            yield stamp_s, host, gpus, Census(events=tuple(_new_xids(rows, xids, ledger)))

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
                scrape.series[key], last_metric = Series(labels, value), metric
        if scrape.series.keys() < before.series.keys() and scrape.series:
            ledger.skip("of a last scrape that is cut short", scrape.number, len(scrape.series))
        elif scrape.series:
            yield scrape


def _rows(scrape: Scrape, labelled: Memo[str]) -> dict[int, Row]:
    """With MIG, power and temperature are the whole GPU's, and memory and activity an instance's."""
    rows: dict[int, Row] = {}
    instances: dict[tuple[int, int], Row] = {}
    for (metric, index, instance), (labels, text) in scrape.series.items():
        facts, column = labelled[labels], BY_METRIC[metric]
        row = rows.setdefault(index, dict(facts))
        if instance is not None:
            row["mig_mode"] = True
            part = instances.setdefault((index, instance), {"gpu_instance": instance, "profile": facts.get("profile")})
            row = part if "_PROF_" in metric or "_FB_" in metric else row
        if row.get(column.field) is None:
            row |= row_of([(column, text)])
    for row in (*rows.values(), *instances.values()):
        if row.get("memory_total_bytes") is None and None not in (sizes := [row.get(field) for field in _MEMORY_PARTS]):
            row["memory_total_bytes"] = sum(filter(None, sizes)) or None
    for (index, _), part in instances.items():
        kept = ("gpu_instance", "profile", "memory_used_bytes", "memory_total_bytes")
        rows[index].setdefault("mig", []).append({field: part.get(field) for field in kept})
    for row in rows.values():
        used = [part["memory_used_bytes"] for part in row.get("mig", ())]
        if used and None not in used and row.get("memory_used_bytes") is None:
            row["memory_used_bytes"] = sum(used)
    return rows


def _new_xids(rows: dict[int, Row], last: dict[int, int], ledger: Ledger) -> Iterator[Event]:
    """The metric holds the latest Xid for good, so only a change is an event."""
    for index, row in rows.items():
        code = row.get("last_xid")
        if code is None:
            last.setdefault(index, 0)
            continue
        if code and index not in last:
            ledger.say(f"GPU {index} had reported Xid {code} at some time before the log began.")
        elif code and code != last[index]:
            yield Event("xid", index, code)
        last[index] = code
