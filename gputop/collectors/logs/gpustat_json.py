"""Logs of `gpustat --json`, one document a line or as it prints them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gputop.collectors.logs.cells import MEMORY, Column, Row, row_of, whole, word
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.documents import Cutter, Document, Documents
from gputop.collectors.logs.lines import MAX_DEPTH
from gputop.collectors.logs.sweeps import MAX_GPUS, PID, PROCESS_MEMORY, Builders, Sweep

_GPU = {
    **{name: COLUMNS[name] for name in ("index", "uuid", "name", "temperature.gpu", "fan.speed", "utilization.gpu")},
    **{name: COLUMNS[name] for name in ("power.draw", "enforced.power.limit", "memory.used", "memory.total")},
    "utilization.enc": COLUMNS["utilization.encoder"],
    "utilization.dec": COLUMNS["utilization.decoder"],
}
_PROCESS = {
    "pid": PID,
    "username": word("user", lambda name: None if name == "?" else COLUMNS["name"].convert(name)),
    "gpu_memory_usage": PROCESS_MEMORY,
    "cpu_percent": Column("cpu", {"": 1}),
    "cpu_memory_usage": whole("rss_bytes", MEMORY).meaning("bytes"),
}
_HOST = {"hostname": word("name"), "driver_version": COLUMNS["driver_version"]}
# Up to the next bracket that is not in a string.
_TOKEN = re.compile(r'(?:[^"\[\]{}]+|"[^"\\]*(?:\\.[^"\\]*)*"?){0,100}([\[\]{}])?')
_BRACKET = re.compile(r"[\[\]{}]")
_NEW_DOCUMENT = re.compile(r'\{ ?"(?:hostname|driver_version|query_time|gpus)"')


def _row(entry: Mapping[str, Any], columns: Mapping[str, Column]) -> Row:
    return row_of((column, entry.get(key)) for key, column in columns.items())


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _argv(process: Mapping[str, Any]) -> tuple[str, ...]:
    """gpustat writes ? for a process that it cannot see."""
    words = process.get("full_command") or process.get("command")
    argv = tuple(each for each in (words if isinstance(words, list) else [words]) if isinstance(each, str))
    return () if argv == ("?",) else argv


class GpustatJson(Documents):
    name = "gpustat-json"
    mark = re.compile(r'"query_time"|"utilization\.gpu" ?:')
    host_mark = re.compile(r'"hostname" ?: ?"([^"]{0,300})"')

    def cut(self, line: str, cutter: Cutter) -> Iterator[Document]:
        if cutter.depth and (_NEW_DOCUMENT.match(line) or (line == "{" and cutter.is_indented)):
            cutter.abandon()
        done = 0
        for token in _TOKEN.finditer(line) if _BRACKET.search(line) else ():
            if token[1] == "{" and not cutter.depth:
                cutter.add(line[done : token.start(1)])
                cutter.begin()
                done = token.start(1)
            if token[1] and cutter.begun_at is not None:
                cutter.grow()
                cutter.depth += 1 if token[1] in "[{" else -1
                if cutter.depth > MAX_DEPTH:
                    raise self.too_deep(cutter.number)
                if not cutter.depth:
                    cutter.add(line[done : token.end()])
                    done = token.end()
                    yield cutter.end()
        cutter.add(line[done:])

    def is_furniture(self, text: str) -> bool:
        return not text.strip("[], \t")  # of an array of documents

    def sweep(self, document: Document, builders: Builders) -> Sweep:
        found = json.loads(document.text)
        rows, processes = {}, []
        for position, gpu in enumerate(_objects(found.get("gpus"))[: MAX_GPUS + 1]):  # one more, to be refused
            row = _row(gpu, _GPU)
            index = row["index"] if row.get("index") in range(MAX_GPUS) else position
            rows[index] = row
            processes += [
                _row(each, _PROCESS) | {"gpu": index, "argv": _argv(each)} for each in _objects(gpu.get("processes"))
            ]
        if not rows:
            raise ValueError("no GPU")
        host = _row(found, _HOST)
        builder = builders.of(host.pop("name", None))
        stamp_s = self.times.read(str(found.get("query_time"))) or document.date_s
        return builder.sweep(stamp_s, builder.host(**host), rows, processes)
